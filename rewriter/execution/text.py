"""Text as rows of token ids for one model."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any, Literal

import numpy as np
from tokenizers import Tokenizer

from onnx_qmoe.errors import InputError
from onnx_qmoe.execution.feeds import FeedMaker

logger = logging.getLogger(__name__)

_MOST_CHARACTERS = 1 << 20  # a larger text is sampled before it is tokenized
_PIECES = 64


def built_in_text(purpose: Literal["calibration", "comparison"]) -> str:
    """Reads one of our two texts. They share nothing, so that calibration cannot flatter a comparison."""
    return resources.files(__package__).joinpath(f"{purpose}.txt").read_text(encoding="utf-8")


def nearby_folders(folder: Path | None) -> list[Path]:
    """Lists a model's folder and the one above, where hub repositories keep the tokenizer of an `onnx/` folder."""
    if folder is None:
        return []
    return [folder, folder.absolute().parent]


def find_tokenizer(folder: Path | None) -> Any | None:
    """Loads the tokenizer beside a model, without padding or truncation."""
    for place in nearby_folders(folder):
        file = place / "tokenizer.json"
        if not file.is_file():
            continue
        try:
            settings = json.loads(file.read_bytes()) | {"padding": None, "truncation": None}
            tokenizer = Tokenizer.from_str(json.dumps(settings))
            if hasattr(tokenizer, "compile"):  # tokenizers 1.x
                return tokenizer.compile()
            return tokenizer
        except Exception:  # the library raises nothing more specific
            return None
    return None


def encode(tokenizer: Any, text: str, vocabulary: int | None) -> list[int] | None:
    """Tokenizes a text. Returns None if the tokenizer fails, or gives ids that the model has no embedding for."""
    try:
        ids = list(tokenizer.encode(text).ids)
    except Exception as error:  # such as a word that it has no token for
        logger.warning("the tokenizer fails: %s", error)
        return None
    if vocabulary and max(ids, default=0) >= vocabulary:
        return None
    return ids


@dataclasses.dataclass(frozen=True)
class TokenizedText:
    start: list[int]  # the special token, if any, that begins every sequence
    ids: list[int]

    def __len__(self) -> int:
        return len(self.ids)

    def row(self, first: int, length: int) -> list[int]:
        """Returns the sequence that begins at one place. The text's end may cut it short."""
        return (self.start + self.ids[first : first + self.step(length)])[-length:]

    def step(self, length: int) -> int:
        """Returns how many of the text's tokens a sequence holds."""
        return max(1, length - len(self.start))

    def spread(self, length: int, count: int) -> np.ndarray:
        """Returns [count, length] sequences from evenly spread places."""
        firsts = np.linspace(0, len(self) - self.step(length), count).astype(int)
        return np.array([self.row(first, length) for first in firsts])


def tokenize(documents: Sequence[str], label: str, maker: FeedMaker, folder: Path | None) -> TokenizedText:
    """Passes documents through the tokenizer in the model's `folder`. `label` names them in messages."""
    tokenizer = find_tokenizer(folder)
    if tokenizer is None:
        raise InputError(f"{label} is text, but no usable tokenizer.json lies beside the model; give an .npz file")
    if maker.ids_name is None:
        raise InputError(f"{label} is text, but the model takes no token ids; give an .npz file")
    text = "\n\n".join(documents)
    if len(text) > _MOST_CHARACTERS:
        firsts = range(0, len(text), len(text) // _PIECES + 1)
        text = "\n\n".join(text[first : first + _MOST_CHARACTERS // _PIECES] for first in firsts)
    ids = encode(tokenizer, text, maker.vocabulary)
    if ids is None:
        raise InputError(
            f"the tokenizer beside the model fails on {label}, or gives ids that the model has no embedding for"
        )
    start = start_of_text(tokenizer, maker.vocabulary)
    while start and ids[:1] == start:  # a chat template writes one too
        del ids[0]
    return TokenizedText(start, ids)


def tokenize_built_in(
    purpose: Literal["calibration", "comparison"], maker: FeedMaker, folder: Path | None
) -> TokenizedText | None:
    """Tokenizes one of our texts, if the model can read it."""
    with contextlib.suppress(InputError):
        text = tokenize([built_in_text(purpose)], "the built-in text", maker, folder)
        if len(text) > 1:
            return text
    return None


def start_of_text(tokenizer: Any, vocabulary: int | None) -> list[int]:
    empty, word = (encode(tokenizer, text, vocabulary) or [] for text in ("", "a"))
    if empty[:1] == word[:1]:
        return empty[:1]
    return []
