"""The tokenizer that lies beside a model."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer


def find_tokenizer(folder: Path | None) -> Any | None:
    """In the model's folder, or one up, where hub repositories keep it for an `onnx/` folder."""
    for place in () if folder is None else (folder, folder.absolute().parent):
        if (file := place / "tokenizer.json").is_file():
            try:
                return Tokenizer.from_file(str(file))
            except Exception:  # the library raises nothing more specific
                return None
    return None


def encode(tokenizer: Any, text: str, vocabulary: int | None) -> list[int] | None:
    """None if the tokenizer gives ids that the model has no embedding for."""
    try:
        ids = list(tokenizer.encode(text).ids)
    except Exception:
        return None
    return ids if max(ids, default=0) < (vocabulary or 2**63) else None
