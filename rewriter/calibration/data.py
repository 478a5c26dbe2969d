"""The user's calibration data, as batches of feeds."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from onnx_qmoe.datasets.documents import read_documents
from onnx_qmoe.datasets.sequences import TokenizedText
from onnx_qmoe.errors import InputError
from onnx_qmoe.planning.settings import Settings
from onnx_qmoe.runtime.client import Feeds
from onnx_qmoe.runtime.feeds import CannotMakeInput, FeedMaker, read_npz

MOST_TOKENS = 1 << 14
SEQUENCE_LENGTHS = (512, 128, 32)
HELD_OUT_EVERY = 6  # sequences
_FEWEST_TOKENS = 16


def _from_text(text: TokenizedText, maker: FeedMaker, longest: int) -> list[Feeds]:
    length = min(longest, max(_FEWEST_TOKENS, len(text) // HELD_OUT_EVERY))
    try:
        return [maker.make(ids) for ids in text.batches(length, MOST_TOKENS)]
    except CannotMakeInput as error:
        raise InputError(f"calibration: {error}; give feeds in an .npz file") from None


def _in_batches(feeds: Mapping[str, Any], maker: FeedMaker) -> Iterator[Mapping[str, Any]]:
    """Cuts many samples along their first axis into runs of about one sequence's worth of tokens."""
    shapes = [np.shape(array) for array in feeds.values()]
    if not shapes or any(len(shape) < 2 or shape[0] != shapes[0][0] for shape in shapes):
        yield feeds
        return
    rows = maker.batch_shape(
        max(1, min(SEQUENCE_LENGTHS[0] // max(1, shapes[0][1]), shapes[0][0] // HELD_OUT_EVERY)), 1
    )[0]
    for first in range(0, shapes[0][0], rows):
        yield {name: np.asarray(array)[first : first + rows] for name, array in feeds.items()}


def token_count(feeds: Feeds, maker: FeedMaker) -> int:
    shape = feeds[maker.ids_name].shape if maker.ids_name else next(iter(feeds.values())).shape[:-1]
    return math.prod(shape)


def load_batches(
    settings: Settings, maker: FeedMaker, folder: Path | None, longest: int = SEQUENCE_LENGTHS[0]
) -> list[Feeds]:
    source = settings.calibration
    if isinstance(source, str) and Path(source).suffix.lower() != ".npz":
        documents = read_documents(Path(source), settings.text_column, folder)
        return _from_text(TokenizedText(documents, source, maker, folder), maker, longest)
    label, samples = (source, [read_npz(source)]) if isinstance(source, str) else ("calibration", source)
    batches, tokens = [], 0
    for sample in samples:
        if not isinstance(sample, Mapping) or not sample:
            raise InputError("each item of calibration must map input names to arrays")
        for feeds in _in_batches(sample, maker):
            if tokens < MOST_TOKENS:
                batches.append(maker.complete(feeds, label))
                tokens += token_count(batches[-1], maker)
    if not tokens:
        raise InputError(f"{label} holds no tokens")
    return batches
