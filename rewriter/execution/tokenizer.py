"""The tokenizer that lies beside a model."""

from __future__ import annotations

import json
import logging
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

logger = logging.getLogger(__name__)


def find_tokenizer(folder: Path | None) -> Any | None:
    """In the model's folder, or one up, where hub repositories keep it for an `onnx/` folder."""
    for place in () if folder is None else (folder, folder.absolute().parent):
        if (file := place / "tokenizer.json").is_file():
            try:
                return _load(file)
            except Exception:  # the library raises nothing more specific
                return None
    return None


def _load(file: Path) -> Any:
    """Without padding or truncation, under the interface of either tokenizers 0.x or 1.x."""
    settings = json.loads(file.read_text(encoding="utf-8-sig")) | {"padding": None, "truncation": None}
    tokenizer = Tokenizer.from_str(json.dumps(settings))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def encode(tokenizer: Any, text: str, vocabulary: int | None) -> list[int] | None:
    """None if the tokenizer gives ids that the model has no embedding for."""
    try:
        ids = list(tokenizer.encode(text).ids)
    except Exception as error:  # such as a word that it has no token for
        logger.warning("the tokenizer fails: %s", error)
        return None
    return ids if max(ids, default=0) < (vocabulary or 2**63) else None
