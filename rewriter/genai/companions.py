"""The files that go with one model, for a tool that moves the model without its folder."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterable
from pathlib import Path

from onnx_qmoe.files.load import is_inside
from onnx_qmoe.genai.config import NAME, GenaiConfig

_PATTERNS = (
    *("tokenizer.*", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"),
    *("chat_template.*", "config.json", "generation_config.json", "*processor_config.json", "LICENSE*", "NOTICE*"),
)


def companions(model: Path) -> list[Path]:
    """By their names, since the folder may hold anything. A genai_config.json must name this model and no other."""
    folder = model.absolute().parent
    files = [file for pattern in _PATTERNS for file in sorted(folder.glob(pattern))]
    with contextlib.suppress(OSError, ValueError):
        config = GenaiConfig(folder)
        if list(config.parts) == ["decoder"] and (named := config.file(config.decoder)) and named.samefile(model):
            files.append(folder / NAME)
    if not any(file.name.startswith(("tokenizer", NAME)) for file in files):
        return []  # then a config.json or a licence may as well be another project's
    return [file for file in files if file.is_file() and is_inside(file.resolve(), folder.resolve())]


def copy_new(files: Iterable[Path], folder: Path) -> list[Path]:
    """The first of each name, and never over a file that is there. Returns the copies."""
    copies = []
    for file in files:
        if file.is_file() and not (folder / file.name).exists():
            copies.append(Path(shutil.copyfile(file, folder / file.name)))
    return copies


def rename_decoder(folder: Path, name: str) -> None:
    with contextlib.suppress(ValueError):  # whoever reads it next says so
        config = GenaiConfig(folder)
        if list(config.parts) == ["decoder"]:
            config.put(config.decoder, "filename", name, "decoder")
            config.save()
