"""The files that go with one model, for a tool that moves the model without its folder."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path

from onnx_qmoe.genai.config import NAME, GenaiConfig
from onnx_qmoe.io.load import is_inside
from onnx_qmoe.io.needed import is_of_a_repository, needed_files, without_local_paths

_SEARCHED = ("*", "*chat_templates/*", "licen[cs]es/*", "LICEN[CS]ES/*")


def companions(model: Path, private: Collection[Path]) -> dict[Path, Path]:
    """Finds the files that a rewrite of the model's folder would copy for it, by their names within that folder.

    The folder may be any project's, so its README stays and most of its subfolders are not searched.
    """
    path = model.absolute()
    folder = path.parent
    files = [file for pattern in _SEARCHED for file in folder.glob(pattern)]
    if not _is_the_only_model_of_the_config(path):
        files = [file for file in files if file.name != NAME]
    needed = needed_files(folder, files, [path], private)
    if not any(file.name.startswith(("tokenizer", NAME)) for file in needed):
        return {}  # then a config.json or a licence may as well be another project's
    found = {}
    for file in sorted(needed):
        real = file.resolve()
        if real == path.resolve() or is_of_a_repository(file):
            continue
        if real.is_file() and is_inside(real, folder.resolve()):
            found[file.relative_to(folder)] = file
    return found


def _is_the_only_model_of_the_config(model: Path) -> bool:
    try:
        config = GenaiConfig(model.parent)
    except (OSError, ValueError):
        return False
    named = config.file(config.decoder)
    return list(config.parts) == ["decoder"] and named is not None and named.samefile(model)


def copy_new(files: Mapping[Path, Path], folder: Path) -> list[Path]:
    """Copies each file to its name in the folder, but never over one that is there. Returns the copies."""
    copies = []
    for name, file in files.items():
        target = folder / name
        if not file.is_file() or target.exists():
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        content = without_local_paths(file)
        if content is None:
            shutil.copyfile(file, target)
        else:
            target.write_bytes(content)
        copies.append(target)
    return copies


def rename_decoder(folder: Path, name: str) -> None:
    """Points the folder's config at another file, if the decoder is its only model."""
    with contextlib.suppress(ValueError):  # whoever reads it next says so
        config = GenaiConfig(folder)
        if list(config.parts) == ["decoder"]:
            config.put(config.decoder, "filename", name, "decoder")
            config.save()
