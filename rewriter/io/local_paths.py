"""The paths that transformers leaves in the configs that it saves, and that give away a user's name and folders."""

from __future__ import annotations

import json
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from onnx_qmoe.io.needed import read_settings

_CONFIGS = (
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


def without_local_paths(file: Path) -> bytes | None:
    """The content for an upload of a config that has such paths. None for a file that can be copied as it is."""
    if file.name not in _CONFIGS:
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
