"""`--calibration auto`: the model writes its own calibration text."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from onnx_qmoe.calibration.data import HELD_OUT_EVERY
from onnx_qmoe.datasets.sequences import start_of_text
from onnx_qmoe.progress import Phase, ProgressCallback
from onnx_qmoe.runtime.client import Feeds, RuntimeFailure
from onnx_qmoe.runtime.feeds import CannotMakeInput, FeedMaker
from onnx_qmoe.runtime.session import Session
from onnx_qmoe.runtime.tokenizer import encode, find_tokenizer

_SEQUENCES, _LENGTH = 96, 128  # many short ones sample quickly, and cover more topics
_ROWS_A_BATCH = 4
_MOST_STEPS = 1024
# Random first tokens lead a model into its rarest registers; half of the sequences start with an ordinary word.
_OPENINGS = "The In A It When This We On After How What As For I If Many There One By To At She Why New".split()  # noqa: SIM905


def _first_tokens(maker: FeedMaker, folder: Path | None, random: np.random.Generator) -> np.ndarray:
    first = random.integers(maker.vocabulary or 2, size=(_SEQUENCES, 1))
    if (tokenizer := find_tokenizer(folder)) is None:
        return first
    start = start_of_text(tokenizer, maker.vocabulary)
    words = [
        ids[len(start)]
        for word in _OPENINGS
        if len(ids := encode(tokenizer, word, maker.vocabulary) or []) > len(start)
    ]
    first[: _SEQUENCES // 2 * bool(words), 0] = np.resize(words, _SEQUENCES // 2 * bool(words))
    return np.hstack([np.full((_SEQUENCES, len(start)), start or 0), random.permutation(first)])


def _continued(
    session: Session, maker: FeedMaker, ids: np.ndarray, added: Feeds, phase: Phase, random: np.random.Generator
) -> np.ndarray:
    """Samples at temperature 1 until the rows are full. The caches stay in the runtime."""
    for position in range(_LENGTH - 1):
        feeds = maker.make(ids[:, position : position + 1], position, with_caches=not position)
        try:
            logits = session.run(feeds | added, ["logits"], maker.carry)["logits"][:, -1, : maker.vocabulary]
        except RuntimeFailure:
            if position < _LENGTH // 8:
                raise
            return ids  # a model with a short context
        if position + 1 == ids.shape[1]:
            noisy = np.nan_to_num(logits.astype(np.float32), nan=-np.inf) - np.log(
                random.standard_exponential(logits.shape, np.float32) + 1e-30
            )
            ids = np.hstack([ids, noisy.argmax(axis=1)[:, None]])
        phase.advance(len(ids))
    return ids


def make_batches(
    session: Session, maker: FeedMaker, folder: Path | None, added: Feeds, progress: ProgressCallback | None
) -> tuple[list[Feeds], str]:
    """The batches, and how they were made."""
    random = np.random.default_rng(0)
    batch, length = maker.batch_shape(_SEQUENCES, 1)
    rows = maker.batch_shape(_ROWS_A_BATCH, 1)[0]
    if maker.has_cache and maker.ids_name and length == 1 and batch <= _SEQUENCES:
        first = _first_tokens(maker, folder, random)[: batch * min(_SEQUENCES // batch, _MOST_STEPS // _LENGTH)]
        phase = Phase(progress, "calibrating: sampling text", len(first) * (_LENGTH - 1), "tokens")
        try:
            groups = [
                _continued(session, maker, ids, added, phase, random) for ids in np.split(first, len(first) // batch)
            ]
            batches = [maker.make(ids[row : row + rows]) for ids in groups for row in range(0, len(ids), rows)]
            return batches, "text that the model wrote"
        except (RuntimeFailure, CannotMakeInput, IndexError, ValueError):
            pass  # it cannot decode, so its inputs are drawn
    count = max(HELD_OUT_EVERY, _SEQUENCES // rows)
    return [maker.make(maker.draw_ids(rows, _LENGTH, random), seed=seed) for seed in range(count)], "random inputs"
