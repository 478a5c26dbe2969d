"""Model folders: which models they hold, and which other files belong with them."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from onnx_qmoe.errors import InputError, UsageError
from onnx_qmoe.files.load import ModelLike, is_inside

# The float checkpoint that an export often lies beside, and data files that no model refers to.
_WEIGHT_SUFFIXES = (
    ".onnx_data",
    ".onnx.data",
    ".safetensors",
    ".safetensors.index.json",
    ".gguf",
    ".pt",
    ".pth",
    ".ckpt",
)
_WEIGHT_PATTERNS = ("pytorch_model*.bin*", "*.onnx_data_*", "*.onnx.data.*")


def as_folder(source: ModelLike) -> Path | None:
    return Path(source) if isinstance(source, (str, os.PathLike)) and Path(source).is_dir() else None


def files_in(folder: Path) -> Iterator[Path]:
    """Hidden folders, such as .git and .cache, are not part of a model."""
    for root, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(root, name) for name in sorted(names))


def models_in(folder: Path) -> list[Path]:
    models = [file for file in files_in(folder) if file.suffix.lower() == ".onnx" and not file.name.startswith(".")]
    if not models:
        raise InputError(
            f"{folder} holds no .onnx file; export the model to ONNX first, for example with `mobius build`"
        )
    return models


def only_model(source: ModelLike) -> ModelLike:
    if (folder := as_folder(source)) is None:
        return source
    if len(models := models_in(folder)) > 1:
        raise UsageError(f"{folder} holds {len(models)} models; name one of them, such as {models[0]}")
    return models[0]


def side_files(folder: Path, replaced: Collection[Path], needed: Collection[Path]) -> tuple[list[Path], list[str]]:
    """The files to carry over, and notes on those left. Both collections hold resolved paths."""
    kept, notes = [], []
    for file in files_in(folder):
        real, name = file.resolve(), file.relative_to(folder).as_posix()
        if real in needed:
            kept.append(file)
        elif real in replaced:
            continue
        elif not real.is_file() or not is_inside(real, folder.resolve()):
            notes.append(f"{name} was not copied: it links to something outside the folder")
        elif (file.name.endswith(_WEIGHT_SUFFIXES) and "adapter" not in name) or any(map(file.match, _WEIGHT_PATTERNS)):
            notes.append(f"{name} was not copied: it holds weights that no ONNX model here uses")
        else:
            kept.append(file)
    return kept, notes


def carry_over(files: Collection[Path], folder: Path, destination: Path) -> None:
    """As plain files, ready to upload, even where the source has links or is read-only."""
    for file in files:
        target = destination / file.relative_to(folder)
        if target.exists():
            raise InputError(f"{file} has the name of a rewritten model's data, but is not that; rename it")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)


def provider_warnings(folder: Path, target: str) -> list[str]:
    """Whether genai_config.json asks for a provider that the target cannot serve."""
    try:
        config = json.loads((folder / "genai_config.json").read_text(encoding="utf-8-sig"))
        options = config["model"]["decoder"].get("session_options", {}).get("provider_options", [])
        provider = next((name.lower() for option in options for name in option), "cpu")
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return []
    if provider == target or (target == "portable" and provider in ("cpu", "cuda")):
        return []
    advice = f"use --target {provider}, or change" if provider in ("cpu", "cuda") else "change"
    return [
        f"genai_config.json selects the {provider} provider, which the {target} target does not serve; "
        f"{advice} its provider_options"
    ]
