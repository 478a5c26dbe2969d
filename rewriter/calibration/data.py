"""The calibration set: the user's text or feeds, or our own text, as batches of feeds."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnx_qmoe.datasets.documents import read_documents
from onnx_qmoe.datasets.sequences import TokenizedText
from onnx_qmoe.errors import InputError
from onnx_qmoe.execution.client import Feeds
from onnx_qmoe.execution.feeds import CannotMakeInput, FeedMaker, read_npz
from onnx_qmoe.planning.plan import Plan

MOST_TOKENS = 1 << 14
_USUAL_LEAST_TOKENS = 1 << 13
_TOKENS_A_COLUMN = 3  # for the average expert; twice as many lower its error by a twentieth
HELD_OUT_EVERY = 12  # batches
PROBE_TOKENS = 8192  # over all measured sites, unless that leaves each too few
_SEQUENCE_LENGTHS = (256, 128, 32)  # the shorter ones are for a model that fails on the longer
_FEWEST_TOKENS = 16
PROBE_LENGTH, _MOST_PROBE_ROWS = 64, 4


class Batches(NamedTuple):
    feeds: Sequence[Feeds]
    origin: str
    probe: Feeds  # held-out tokens, on which each site's damage is measured


def is_held_out(batch: int, batches: int) -> bool:
    """Whole batches are held out, since neighbouring tokens are alike."""
    return batches > 1 and batch % HELD_OUT_EVERY == min(HELD_OUT_EVERY, batches) // 2


def of_feeds(feeds: Sequence[Feeds], origin: str) -> Batches:
    return Batches(feeds, origin, feeds[min(HELD_OUT_EVERY, len(feeds)) // 2])


def measured_sites(plan: Plan) -> int:
    """At most."""
    return len(plan.replacements if plan.settings.dense == "auto" else plan.layers)


def _enough_tokens(plan: Plan) -> int:
    layers = [each.site.match for each in plan.layers]
    wanted = max(
        (max(each.hidden, each.intermediate) * len(each.experts) // each.routing.k for each in layers), default=0
    )
    return min(MOST_TOKENS, max(_USUAL_LEAST_TOKENS, _TOKENS_A_COLUMN * wanted))


def load_batches(plan: Plan, maker: FeedMaker) -> list[Batches]:
    """Each asks less of the model than the one before. There are none if the model cannot read our own text.

    Without calibration, they hold only a probe.
    """
    settings, folder = plan.settings, plan.loaded.folder
    source = settings.calibration if plan.layers else None
    if source is not None and not isinstance(source, str):
        return [_given(source, "calibration", maker)]
    if source is None or source == "auto":
        with contextlib.suppress(InputError):
            own = resources.files(__package__).joinpath("builtin.txt").read_text(encoding="utf-8")
            attempts = _of_text(TokenizedText([own], "auto", maker, folder), "the built-in text", maker, plan)
            return attempts if source else [each._replace(feeds=[]) for each in attempts]
        if source is None and settings.inputs is not None and plan.layers:
            given = settings.inputs if isinstance(settings.inputs, Mapping) else read_npz(settings.inputs)
            label = "inputs" if given is settings.inputs else os.fspath(settings.inputs)
            return [_given([given], label, maker)._replace(feeds=[])]
        return []
    if Path(source).suffix.lower() == ".npz":
        return [_given([read_npz(source)], source, maker)]
    documents = read_documents(Path(source), settings.text_column, folder)
    return _of_text(TokenizedText(documents, source, maker, folder), "the given data", maker, plan)


def _of_text(text: TokenizedText, origin: str, maker: FeedMaker, plan: Plan) -> list[Batches]:
    longest = max(_FEWEST_TOKENS, len(text) // HELD_OUT_EVERY)
    try:
        cuts = [text.batches(min(length, longest), _enough_tokens(plan)) for length in _SEQUENCE_LENGTHS]
        attempts = [of_feeds([maker.make(ids) for ids in batches], origin) for batches in cuts]
        attempts[0] = attempts[0]._replace(probe=maker.make(_probe_ids(cuts[0], maker, measured_sites(plan))))
    except CannotMakeInput as error:
        raise InputError(f"calibration: {error}; give feeds in an .npz file") from None
    return attempts


def _probe_ids(batches: Sequence[np.ndarray], maker: FeedMaker, sites: int) -> np.ndarray:
    """The beginnings of several sequences, since a sequence's first token may decide much."""
    held_out = [ids for number, ids in enumerate(batches) if is_held_out(number, len(batches))]
    rows = np.concatenate(held_out or batches)
    count = min(len(rows), _MOST_PROBE_ROWS, max(1, PROBE_TOKENS // sites // PROBE_LENGTH))
    count, length = maker.batch_shape(count, PROBE_LENGTH)
    return rows[np.linspace(0, len(rows) - 1, count).astype(int), :length]


def _given(samples: Sequence[Any], label: str, maker: FeedMaker) -> Batches:
    batches, tokens = [], 0
    for sample in samples:
        if not isinstance(sample, Mapping) or not sample:
            raise InputError("each item of calibration must map input names to arrays")
        for feeds in _in_batches(sample, maker):
            if tokens < MOST_TOKENS:
                batches.append(maker.complete(feeds, label))
                tokens += maker.token_count(batches[-1])
    if not tokens:
        raise InputError(f"{label} holds no tokens")
    return of_feeds(batches, "the given data")


def _in_batches(feeds: Mapping[str, Any], maker: FeedMaker) -> Iterator[Mapping[str, Any]]:
    """Cuts many samples along their first axis into runs of about one sequence's worth of tokens."""
    shapes = [np.shape(array) for array in feeds.values()]
    are_alike = all(len(shape) > 1 and shape[0] == shapes[0][0] for shape in shapes)
    if not are_alike or not all(map(maker.leads_with_the_batch, feeds)):
        yield feeds
        return
    samples, length = shapes[0][:2]
    rows, _ = maker.batch_shape(max(1, min(_SEQUENCE_LENGTHS[0] // max(1, length), samples // HELD_OUT_EVERY)), 1)
    for first in range(0, samples, rows):
        yield {name: np.asarray(array)[first : first + rows] for name, array in feeds.items()}
