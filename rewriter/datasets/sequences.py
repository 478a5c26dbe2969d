"""Text as rows of token ids for one model."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnx_qmoe.errors import InputError
from onnx_qmoe.execution.feeds import FeedMaker
from onnx_qmoe.execution.tokenizer import encode, find_tokenizer

_MOST_CHARACTERS = 1 << 20  # a larger text is sampled before it is tokenized
_PIECES = 64


def start_of_text(tokenizer: Any, vocabulary: int | None) -> list[int]:
    """The special tokens, if any, that the tokenizer puts first."""
    empty, word = (encode(tokenizer, text, vocabulary) or [] for text in ("", "a"))
    return empty[:1] if empty[:1] == word[:1] else []


class TokenizedText:
    """Documents, through the tokenizer in the model's `folder`. `label` names them in messages."""

    def __init__(self, documents: Sequence[str], label: str, maker: FeedMaker, folder: Path | None) -> None:
        self._label, self._maker = label, maker
        tokenizer = find_tokenizer(folder)
        if tokenizer is None:
            raise InputError(f"{label} is text, but no usable tokenizer.json lies beside the model; give an .npz file")
        if maker.ids_name is None:
            raise InputError(f"{label} is text, but the model takes no token ids; give an .npz file")
        text = "\n\n".join(documents)
        if len(text) > _MOST_CHARACTERS:
            starts = range(0, len(text), len(text) // _PIECES + 1)
            text = "\n\n".join(text[start : start + _MOST_CHARACTERS // _PIECES] for start in starts)
        ids = encode(tokenizer, text, maker.vocabulary)
        if ids is None:
            raise InputError(
                f"the tokenizer beside the model fails on {label}, or gives ids that the model has no embedding for"
            )
        self.start = start_of_text(tokenizer, maker.vocabulary)
        while self.start and ids[:1] == self.start:  # a chat template writes one too
            del ids[0]
        self.ids = ids

    def __len__(self) -> int:
        return len(self.ids)

    def batches(self, length: int, most_tokens: int) -> list[np.ndarray]:
        """Sequences from evenly spread places, each [1, length] unless the model fixes its own sizes."""
        batch, length = self._maker.batch_shape(1, length)
        new = max(1, length - len(self.start))
        count = min(len(self) // new, max(batch, most_tokens // length)) // batch * batch
        if count == 0:
            raise InputError(f"{self._label} has only {len(self)} tokens, of {batch * new} at least; add more text")
        firsts = np.linspace(0, len(self) - new, count).astype(int)
        rows = np.array([(self.start + self.ids[first : first + new])[-length:] for first in firsts])
        return np.split(rows, count // batch)
