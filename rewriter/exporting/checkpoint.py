"""A Hugging Face checkpoint on this disk: its config, its weights' files and the files that go with them."""

from __future__ import annotations

import dataclasses
import itertools
import json
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from onnx_qmoe.errors import InputError, RefusedError
from onnx_qmoe.exporting.adapters import require_mergeable
from onnx_qmoe.exporting.quantized.methods import entries, unknown_method
from onnx_qmoe.exporting.tensors import tensors_in
from onnx_qmoe.genai.card import REPOSITORY, Published, hub_name
from onnx_qmoe.io.licences import FOLDERS, is_licence
from onnx_qmoe.io.load import is_inside
from onnx_qmoe.io.needed import is_private
from onnx_qmoe.io.tensors import FileTensor
from onnx_qmoe.text import first_line

CONFIG, INDEX, WEIGHTS, CARD = "config.json", "model.safetensors.index.json", "model.safetensors", "README.md"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREPROCESSOR, PROCESSOR, GENERATION = "preprocessor_config.json", "processor_config.json", "generation_config.json"
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_TOKENIZER_FILES = (
    *(*VOCABULARIES, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
_QUANTIZATION_FILES = (
    "quantize_config.json",
    "quant_config.json",
    "hf_quant_config.json",
)  # older than the config's entry
_SMALL_FILES = (
    *(CONFIG, ADAPTER_CONFIG, INDEX, CARD, GENERATION, PREPROCESSOR, PROCESSOR),
    *_QUANTIZATION_FILES,
)
_POINTERS = ("auto_map", "attn_implementation", "experts_implementation", "fusion_config", "transformers_weights")
_QUANTIZATION = ("quantization_config", "compression_config", "quantization")
_CACHE_FOLDER = re.compile(r"models--(.+?)--(.+)")
_COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclasses.dataclass
class Checkpoint:
    """A whole model, or a PEFT adapter for one."""

    label: str  # as the user named it
    folder: Path
    repository: str | None = None  # if it is fetched from the Hub
    sizes: dict[str, int] = dataclasses.field(default_factory=dict)  # of the weights' files
    offered: Sequence[str] = ()  # the files that the Hub lists
    absent: list[str] = dataclasses.field(default_factory=list)  # those still to be downloaded
    private: list[Path] = dataclasses.field(default_factory=list)  # the run's own files, which may lie in its folder
    is_adapter: bool = False
    adapter: Checkpoint | None = None  # which is merged into it

    def read(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        file = self.folder / name
        try:
            return dict(json.loads(file.read_bytes())) if file.exists() else {}
        except (OSError, ValueError, TypeError, RecursionError) as error:
            raise InputError(f"cannot read {name} of {self.label}: {first_line(error, 100)}") from None

    @property
    def parts(self) -> list[Checkpoint]:
        return [self, *filter(None, [self.adapter])]

    @property
    def nbytes(self) -> int:
        return sum(sum(part.sizes.values()) for part in self.parts)

    @property
    def absent_bytes(self) -> int:
        return sum(part.sizes[name] for part in self.parts for name in part.absent)

    @property
    def is_downloaded(self) -> bool:
        return not any(part.absent for part in self.parts)

    def published(self) -> Published | None:
        """Returns its name on the Hub, and its commit if it lies in the Hub's cache."""
        snapshot = self.folder.resolve()
        cached = snapshot.parent.name == "snapshots" and _CACHE_FOLDER.fullmatch(snapshot.parent.parent.name)
        if not cached:
            name = hub_name(self.read(CONFIG).get("_name_or_path"), self.folder)
            return Published(name) if name else None
        name = self.repository or "/".join(cached.groups())
        if not REPOSITORY.fullmatch(name):
            return None
        return Published(name, snapshot.name if _COMMIT.fullmatch(snapshot.name) else None)

    def offers(self, name: str) -> bool:
        return name in self.offered or (self.folder / name).is_file()

    def holder_of(self, name: str) -> Checkpoint:
        """Returns the part whose file of this name counts."""
        return next((part for part in reversed(self.parts) if part.has(name)), self)

    def tokenizer_files(self) -> dict[str, Path]:
        """An adapter's files replace the model's, and all of those if it has a vocabulary."""
        files: dict[str, Path] = {}
        for part in self.parts:
            paths = [file for pattern in _TOKENIZER_FILES for file in part.folder.glob(pattern)]
            names = list(filter(part.has, (file.relative_to(part.folder).as_posix() for file in paths)))
            if not set(names).isdisjoint(VOCABULARIES):
                files = {}
            files |= {name: part.folder / name for name in names}
        return files

    def has(self, name: str) -> bool:
        """A file of the run's own does not count, nor a link out of the folder, since what we copy gets uploaded."""
        if is_private(self.folder / name, self.private, self.folder):
            return False
        file = (self.folder / name).resolve()
        return file.is_file() and is_inside(file, self.folder.resolve())

    def licences(self) -> list[str]:
        files = [*self.folder.glob("*"), *self.folder.glob("*/*")]
        names = sorted(file.relative_to(self.folder).as_posix() for file in files)
        return [name for name in names if is_own_licence(name) and self.has(name)]

    def quantization(self) -> dict[str, Any]:
        """Returns the settings of its quantization, from wherever they are, or nothing."""
        found = [value for key, value in entries(self.read(CONFIG)) if key in _QUANTIZATION and value]
        files = (content.get("quantization") or content for content in map(self.read, _QUANTIZATION_FILES))
        settings = next(filter(None, itertools.chain(found, files)), {})
        if not isinstance(settings, dict):
            return {"quant_method": settings}
        return settings

    def require_readable(self) -> None:
        """Raises for what its config alone tells."""
        if self.is_adapter:
            require_mergeable(self.read(ADAPTER_CONFIG), self.label)
            return
        config, settings = self.read(CONFIG), self.quantization()
        if not isinstance(config.get("model_type"), str):
            raise InputError(f"{self.label} has no {CONFIG} with a model_type, so it is no transformers checkpoint")
        method = settings and unknown_method(settings)
        if method:
            raise RefusedError(
                f"{self.label} is quantized with {first_line(method, 80)}, which we do not read; convert the model "
                "that it was made from"
            )
        counts = [value for key, value in entries(config) if "expert" in key]
        if "moe" not in config["model_type"] and not any(count not in (None, 0, 1) for count in counts):
            raise no_experts(self.label, config["model_type"])

    def plain_config(self) -> dict[str, Any]:
        """Returns the config without its pointers to code and kernels, and a quantization that our views undo."""
        return _plain(self.read(CONFIG))

    def stored_tensors(self) -> dict[str, FileTensor]:
        return {name: each for file in self.weight_files() for name, each in tensors_in(self.folder / file).items()}

    def weight_files(self) -> list[str]:
        """Names the files that transformers would load."""
        if self.is_adapter:
            return [ADAPTER_WEIGHTS]
        chosen = self.read(CONFIG).get("transformers_weights")
        if not isinstance(chosen, str):
            chosen = INDEX if (self.folder / INDEX).is_file() and not self.offers(WEIGHTS) else WEIGHTS
        names = [self._inside(chosen, CONFIG)]
        if chosen.endswith(".index.json"):
            listed = self.read(chosen).get("weight_map")
            if not isinstance(listed, dict) or not listed:
                raise InputError(f"{chosen} of {self.label} is missing or lists no weights; download it again")
            names = [self._inside(name, chosen) for name in sorted(set(map(str, listed.values())))]
        return names

    def _inside(self, name: str, source: str) -> str:
        path = PurePosixPath(name.replace("\\", "/"))
        if path.is_absolute() or ".." in path.parts or ":" in name:
            raise InputError(f"{source} of {self.label} names '{name}', which is outside its folder")
        return name

    def no_weights(self, name: str) -> InputError:
        remedy = "download it again"
        if name in (WEIGHTS, ADAPTER_WEIGHTS):
            remedy = "only safetensors are read, since loading a .bin or .pt file can run code; save it as those"
        return InputError(f"{self.label} has no {name}; {remedy}")

    def measure(self) -> None:
        """Raises unless each of the weights' files is here, and whole."""
        for name in self.weight_files():
            file = self.folder / name
            if not file.is_file():
                raise self.no_weights(name)
            self.sizes[name] = file.stat().st_size
            tensors_in(file)


def _plain(settings: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in settings.items() if key.lstrip("_") not in (*_POINTERS, *_QUANTIZATION)}
    return kept | {key: _plain(value) for key, value in kept.items() if isinstance(value, dict)}


def no_experts(label: str, family: str) -> RefusedError:
    return RefusedError(
        f"{label} is a {family} model with no experts, so QMoE has no use; onnxruntime-genai's builder takes such "
        "models: python -m onnxruntime_genai.models.builder"
    )


def goes_with_the_weights(name: str) -> bool:
    """Whether one of a repository's files is a small one that we may read."""
    patterns = (*_SMALL_FILES, *_TOKENIZER_FILES, "*.safetensors.index.json")
    return any(fnmatchcase(name, pattern) for pattern in patterns) or is_own_licence(name)


def is_own_licence(name: str) -> bool:
    """Whether a checkpoint's file is a licence at its top, or in its folder of licences."""
    path = PurePosixPath(name)
    return is_licence(path) and str(path.parent).lower() in (".", *FOLDERS)
