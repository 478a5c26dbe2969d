"""Which files go with a model: what it needs to run, and its licences. Anything else in a folder may be private."""

from __future__ import annotations

import contextlib
import fnmatch
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any

from onnx_qmoe.io.licences import is_licence
from onnx_qmoe.io.load import is_inside

# Patterns are matched in lower case, against the end of a path.
_TOKENIZERS = (
    *("tokenizer.json", "*[-_]tokenizer.json", "*tokenizer_config.json", "tokenizer_module.json", "tekken.json"),
    *("special_tokens_map.json", "added_tokens.json", "added_tokens.txt", "merges.txt", "bpe.codes"),
    *("vocab.json", "vocab.txt", "vocab.bpe", "vocab-???.json", "entity_vocab.json", "target_vocab.json"),
    *("*token*.model", "*piece*.model", "tokenizer.model.v[0-9]*", "*.spm", "*.tiktoken", "*.tokenizer"),
)
_PROCESSORS = ("*processor_config.json", "*processor.json", "*feature_extract*.json")
_TEMPLATES = ("chat_template*.jinja", "chat_template*.json", "*templates/*.jinja", "*chat_templates/*.json")
_ADAPTERS = (
    *("*.onnx_adapter", "adapter_config.json", "adapter_model.bin", "*adapter*.safetensors", "*adapter*.npz"),
    *("*adapter*/*.safetensors", "*adapter*/*.npz"),
)
_CONFIGS = (
    *("genai_config.json", "generation_config.json", "inference_model.json", "scheduler_config.json"),
    *("config_sentence_transformers.json", "sentence_bert_config.json", "[0-9]_*/config.json"),
)
_ANYWHERE = (*_TOKENIZERS, *_PROCESSORS, *_TEMPLATES, *_ADAPTERS, *_CONFIGS)
_OF_A_REPOSITORY = (
    *("readme", "readme.md", "readme.txt", "readme.rst", "readme[._-]??.md", "readme[._-]??[_-]??.md"),
    ".gitattributes",
)
# Other programs use these names too, so they count only beside a model or one of the files above.
_BESIDE_A_MODEL = (
    *("config.json", "ort_config.json", "mtp_config.json", "quantize_config.json", "quantization_config.json"),
    *("configuration.json", "model_index.json", "modules.json", "labels.txt", "labels.json"),
    *("*.model", "dict.txt", "encoder.json", "normalizer.json", "byte_maps.json", "vocabulary.json"),
    *("*.jinja", "*.jinja2", "chat_template.txt"),
    *_OF_A_REPOSITORY,
)
_READ_BY_NAME = ("genai_config.json", "config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")

_NAMING_FILES = ("genai_config.json", "*tokenizer_config.json", *_PROCESSORS)
_KEY_OF_NO_FILE = re.compile(r"(_token|_tokens|_tokens_decoder|name_or_path)$")
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.(\w*)\s+import\s+(\w*)", re.MULTILINE)

# transformers saves local paths in these, which give away a user's name and folders.
_CONFIGS_WITH_PATHS = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "preprocessor_config.json",
    "processor_config.json",
)
# Where the model was loaded from. transformers sets each of them again when it loads the folder.
_ORIGINS = (
    "_name_or_path",
    "name_or_path",
    "cache_dir",
    "special_tokens_map_file",
    "tokenizer_file",
    "vocab_file",
    "merges_file",
)


def _matches(name: PurePath, patterns: Collection[str]) -> bool:
    if name.name.startswith(".") and name.name not in patterns:
        return False
    for pattern in patterns:
        parts = pattern.split("/")
        ending = [part.lower() for part in name.parts[-len(parts) :]]
        if len(ending) == len(parts) and all(map(fnmatch.fnmatchcase, ending, parts)):
            return True
    return False


def is_of_a_repository(name: PurePath) -> bool:
    """Whether the file describes the folder, and is no part of the model."""
    return _matches(name, _OF_A_REPOSITORY)


def is_private(file: Path, private: Collection[Path], folder: Path) -> bool:
    """Whether a file of the model's `folder` is one of the `private` paths or lies in one, by any name or link."""
    if file.parent == folder and file.name in _READ_BY_NAME:
        return False
    if not file.exists():
        return False
    subfolders = [parent for parent in file.parents if len(parent.parts) > len(folder.parts)]
    places = [file, *subfolders, *file.resolve().parents]
    for path in private:
        if not path.exists() or folder.resolve().is_relative_to(path.resolve()):
            continue  # a folder that holds the whole model singles out none of its files
        if any(map(path.samefile, places)):
            return True
    return False


def needed_files(folder: Path, files: Iterable[Path], models: Collection[Path], private: Collection[Path]) -> set[Path]:
    """Selects those of `files` that go with the `models` in `folder`, and the files that these name.

    `private` are the run's own files and folders, such as its calibration text. They go only where a config names them.
    """
    names = [file.relative_to(folder) for file in files]
    for model in models:  # a folder that holds a model singles out none of its files
        private = [path for path in private if not model.parent.resolve().is_relative_to(path.resolve())]

    def public(chosen: Iterable[Path]) -> set[Path]:
        return {name for name in chosen if not is_private(folder / name, private, folder)}

    needed = public(name for name in names if _matches(name, _ANYWHERE))
    homes = {name.parent for name in needed}
    homes.update(*(model.relative_to(folder).parents for model in models))
    needed |= public(name for name in names if name.parent in homes and _matches(name, _BESIDE_A_MODEL))
    needed |= public(filter(is_licence, names))
    found = {folder / name for name in needed}
    for name in needed:
        found.update(_named_by(folder / name, folder))
    return found


def _named_by(file: Path, folder: Path) -> Iterator[Path]:
    """Yields the files in `folder` that a config names, or that hold the classes that it names."""
    names_files = _matches(file, _NAMING_FILES)
    if not names_files and file.name != "config.json":
        return
    if not is_inside(file.resolve(), folder.resolve()):
        return
    settings = read_settings(file)
    if names_files:
        for text in _strings(settings):
            yield from _file_at(file.parent / text, folder)
    modules = {reference.rpartition(".")[0] for reference in _classes(settings.get("auto_map"))}
    yield from _code(modules, file.parent, folder)


def read_settings(file: Path) -> dict[str, Any]:
    """Reads a file's JSON object, or returns an empty one if it holds none."""
    with contextlib.suppress(OSError, ValueError, RecursionError):
        if file.is_file():
            settings = json.loads(file.read_bytes())
            if isinstance(settings, dict):
                return settings
    return {}


def _strings(value: Any) -> Iterator[str]:
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, list):
            waiting += value
        elif isinstance(value, dict):
            waiting += [each for key, each in value.items() if not _KEY_OF_NO_FILE.search(key)]


def _file_at(path: Path, folder: Path) -> list[Path]:
    """Lists the file at `path` as a walk of `folder` would spell it, or nothing if `folder` has no such file."""
    with contextlib.suppress(OSError, ValueError):  # most strings are no names, and some are too long for one
        file = folder / Path(os.path.normpath(path.absolute())).relative_to(os.path.normpath(folder.absolute()))
        if file.is_file():
            return [file]
    return []


def _classes(auto_map: Any) -> Iterator[str]:
    """Yields each `module.Class` of an auto_map but the model's own, which the ONNX graph replaces."""
    if isinstance(auto_map, dict):
        auto_map = [value for key, value in auto_map.items() if not key.startswith("AutoModel")]
    return _strings(auto_map)


def _code(modules: set[str], home: Path, folder: Path) -> Iterator[Path]:
    """Yields the modules' files and those that they import from beside them, without running any."""
    done: set[str] = set()
    while modules - done:
        module = min(modules - done)
        done.add(module)
        for file in _file_at(home / f"{module}.py", folder):
            yield file
            with contextlib.suppress(OSError):  # copying it will say so
                imports = _RELATIVE_IMPORT.findall(file.read_text(encoding="utf-8", errors="replace"))
                modules |= {source or imported for source, imported in imports}


def without_local_paths(file: Path) -> bytes | None:
    """Returns a config's content without its local paths, or None if the file can be copied as it is."""
    if file.name not in _CONFIGS_WITH_PATHS:
        return None
    settings = read_settings(file)
    cleaned = _cleaned(settings)
    if json.dumps(cleaned) == json.dumps(settings):  # as text, in which a NaN equals itself
        return None
    return json.dumps(cleaned, indent=2).encode() + b"\n"


def _cleaned(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _cleaned(each) for key, each in value.items() if not _is_a_local_origin(key, each)}


def _is_a_local_origin(key: str, value: Any) -> bool:
    if key not in _ORIGINS or not isinstance(value, str):
        return False
    return value.startswith("~") or PurePosixPath(value).is_absolute() or PureWindowsPath(value).is_absolute()
