"""The calibration set as batches of feeds: the user's text or feeds, or our own text."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnx_qmoe.datasets.documents import read_documents
from onnx_qmoe.errors import InputError
from onnx_qmoe.execution.feeds import CannotMakeInput, FeedMaker
from onnx_qmoe.execution.runtime import Feeds
from onnx_qmoe.execution.samples import drawn_feeds, read_given, read_npz, split_rows
from onnx_qmoe.execution.text import TokenizedText, tokenize, tokenize_built_in
from onnx_qmoe.planning.plan import Plan

_USUAL_LEAST_TOKENS = 1 << 13
HELD_OUT_EVERY = 12  # batches
SEQUENCE_LENGTH = 256
_SHORTER_LENGTHS = (128, 32)  # for a model that fails on the longer
_FEWEST_BATCHES = 2 * HELD_OUT_EVERY  # of several rows each
_FEWEST_TOKENS = 16
_PROBE_TOKENS = 8192  # over all measured sites, unless that leaves each too few
PROBE_LENGTH, _MOST_PROBE_ROWS = 64, 4


class Limits(NamedTuple):
    """The most that a calibration set holds."""

    tokens: int
    rows: int = 1  # sequences of a text in one batch


class Batches(NamedTuple):
    feeds: Sequence[Feeds]  # none without calibration
    origin: str
    probe: Feeds  # held-out tokens, on which each site's sensitivity is measured


def is_held_out(batch: int, batches: int) -> bool:
    """Whether a batch is held out. Whole ones are, since neighbouring tokens are alike."""
    return batches > 1 and batch % HELD_OUT_EVERY == min(HELD_OUT_EVERY, batches) // 2


def of_feeds(feeds: Sequence[Feeds], origin: str) -> Batches:
    return Batches(feeds, origin, feeds[min(HELD_OUT_EVERY, len(feeds)) // 2])


def most_measured_sites(plan: Plan) -> int:
    if plan.settings.dense == "auto":
        return len(plan.replacements)
    return len(plan.layers)


def enough_tokens(plan: Plan, most: int) -> int:
    """Returns how many tokens of a text are taken."""
    columns = [max(each.projections[-1].shape) * each.experts // each.site.k for each in plan.layers]
    return min(most, max(_USUAL_LEAST_TOKENS, plan.settings.effort.tokens_a_column * max(columns, default=0)))


def load_batches(plan: Plan, maker: FeedMaker, most: Limits) -> list[Batches]:
    """Returns attempts that ask ever less of the model. There are none if it is to read our own text, and cannot."""
    source, folder = plan.settings.calibration, plan.loaded.folder
    if source is None or not plan.layers:
        return [each._replace(feeds=[]) for each in _probes(plan, maker, most)]
    if source == "auto":
        return _of_our_text(plan, maker, most)
    if not isinstance(source, str):
        return [_of_given(source, "calibration", maker, most.tokens)]
    if not is_text(source):
        return [_of_given([read_npz(source)], source, maker, most.tokens)]
    documents = read_documents(Path(source), plan.settings.text_column, folder)
    return _of_text(tokenize(documents, source, maker, folder), source, "the given data", maker, plan, most)


def is_text(source: object) -> bool:
    return isinstance(source, str) and Path(source).suffix.lower() != ".npz"


def _probes(plan: Plan, maker: FeedMaker, most: Limits) -> list[Batches]:
    attempts = _of_our_text(plan, maker, most)
    if attempts or plan.settings.inputs is None or not plan.layers:
        return attempts
    label, arrays = read_given(plan.settings.inputs)
    return [_of_given([arrays], label, maker, most.tokens)]


def _of_our_text(plan: Plan, maker: FeedMaker, most: Limits) -> list[Batches]:
    text = tokenize_built_in("calibration", maker, plan.loaded.folder)
    if text is not None:
        with contextlib.suppress(InputError):
            return _of_text(text, "auto", "the built-in text", maker, plan, most)
    return []


def _of_text(text: TokenizedText, label: str, origin: str, maker: FeedMaker, plan: Plan, most: Limits) -> list[Batches]:
    longest, tokens = max(_FEWEST_TOKENS, len(text) // HELD_OUT_EVERY), enough_tokens(plan, most.tokens)
    rows = min(most.rows, max(1, min(tokens, len(text)) // (_FEWEST_BATCHES * SEQUENCE_LENGTH)))
    shapes = [(rows, SEQUENCE_LENGTH), *((1, length) for length in _SHORTER_LENGTHS)]
    cuts = [_cut(text, label, maker, (count, min(length, longest)), tokens) for count, length in shapes]
    try:
        attempts = [of_feeds([maker.make(ids) for ids in batches], origin) for batches in cuts]
        attempts[0] = attempts[0]._replace(probe=maker.make(_probe_ids(cuts[0], maker, plan)))
    except CannotMakeInput as error:
        raise InputError(f"calibration: {error}; give feeds in an .npz file") from None
    return attempts


def _cut(
    text: TokenizedText, label: str, maker: FeedMaker, shape: tuple[int, int], most_tokens: int
) -> list[np.ndarray]:
    """Cuts batches of that shape, unless the model fixes its own. Each has rows from all over the text."""
    rows, length = maker.batch_shape(*shape)
    batches = min(len(text) // text.step(length), max(rows, most_tokens // length)) // rows
    if batches == 0:
        raise InputError(f"{label} has only {len(text)} tokens, of {rows * text.step(length)} at least; add more text")
    sequences = text.spread(length, batches * rows)
    return [sequences[first::batches].copy() for first in range(batches)]


def _probe_ids(batches: Sequence[np.ndarray], maker: FeedMaker, plan: Plan) -> np.ndarray:
    """Takes the beginnings of several sequences, since a sequence's first token may decide much."""
    held_out = [ids for number, ids in enumerate(batches) if is_held_out(number, len(batches))]
    rows = np.concatenate(held_out or batches)
    tokens = _PROBE_TOKENS // max(1, most_measured_sites(plan))
    count = min(len(rows), _MOST_PROBE_ROWS, max(1, tokens // PROBE_LENGTH))
    count, length = maker.batch_shape(count, PROBE_LENGTH)
    return rows[np.linspace(0, len(rows) - 1, count).astype(int), :length]


def _of_given(samples: Sequence[Any], label: str, maker: FeedMaker, most_tokens: int) -> Batches:
    """Cuts the user's feeds along their first axis into runs of about one sequence's worth of tokens."""
    batches, tokens = [], 0
    for sample in samples:
        if not isinstance(sample, Mapping) or not sample:
            raise InputError("each item of calibration must map input names to arrays")
        arrays = read_given(sample).arrays
        count, length = (*maker.leading(arrays).shape, 1, 1)[:2]
        rows = max(1, min(SEQUENCE_LENGTH // max(1, length), count // HELD_OUT_EVERY))
        for feeds in split_rows(arrays, maker, rows):
            if tokens < most_tokens:
                batches.append(maker.complete(feeds, label))
                tokens += maker.token_count(batches[-1])
    if not tokens:
        raise InputError(f"{label} holds no tokens")
    return of_feeds(batches, "the given data")


def drawn_probe(maker: FeedMaker) -> Batches:
    return Batches([], "random inputs", drawn_feeds(maker, 1, PROBE_LENGTH, runs=1)[0])
