"""The figures for one output of two models, token by token. Logits are large, so they are read a few rows at a time."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from onnx_qmoe.cupy_kernels.cpu.encoder import widen
from onnx_qmoe.machine import thread_count
from onnx_qmoe.numerics.measures import kl_divergence, log_softmax, relative_errors
from onnx_qmoe.report.records import OutputCheck
from onnx_qmoe.runtime.spilled import Held, token_rows

_NUMBERS_AT_ONCE = 1 << 18
_MOST_THREADS = 8


class _Figures(NamedTuple):
    """One entry a token."""

    got_squares: np.ndarray
    expected_squares: np.ndarray
    products: np.ndarray
    lost_squares: np.ndarray
    largest_difference: np.ndarray
    non_finite: np.ndarray
    kl: np.ndarray
    same_top: np.ndarray


@np.errstate(all="ignore")
def _block(are_logits: bool, task: tuple[Held, Held, slice]) -> _Figures:
    *sides, rows = task
    got, expected = logits = [widen(token_rows(side, rows)) for side in sides]
    non_finite = np.zeros(len(got))
    squares = np.vecdot(got, got), np.vecdot(expected, expected)
    if not 1e-20 < np.max(squares) < 1e30:  # something is masked, not finite, or out of float32's range when squared
        finite = np.isfinite(expected)
        usable, non_finite = finite & np.isfinite(got), (finite & ~np.isfinite(got)).sum(axis=1)
        logits = [np.where(usable, side, np.float32(-1e30)) for side in logits]
        got, expected = (np.where(usable, side, 0).astype(np.float64) for side in (got, expected))
        squares = np.vecdot(got, got), np.vecdot(expected, expected)
    kl = same_top = np.zeros(len(got))
    if are_logits:
        kl, same_top = kl_divergence(log_softmax(logits[1]), logits[0]), np.equal(*(x.argmax(axis=1) for x in logits))
    difference = got - expected
    lost, largest = np.vecdot(difference, difference), np.abs(difference, out=difference).max(axis=1)
    return _Figures(*squares, np.vecdot(got, expected), lost, largest, non_finite, kl, same_top)


class Comparison:
    """`pairs` hold what each run got and what it should have, in equal shapes that are not empty."""

    def __init__(self, pairs: Sequence[tuple[Held, Held]], are_logits: bool = False) -> None:
        tasks = []
        for got, expected in pairs:
            width = got.shape[-1] if got.shape else 1
            step = max(1, _NUMBERS_AT_ONCE // width)
            tasks += [(got, expected, slice(first, first + step)) for first in range(0, got.size // width, step)]
        measure = functools.partial(_block, are_logits)
        if len(tasks) == len(pairs):
            blocks = list(map(measure, tasks))
        else:
            with ThreadPoolExecutor(min(thread_count(), _MOST_THREADS)) as pool:
                blocks = list(pool.map(measure, tasks))
        self._are_logits = are_logits
        self._tokens = _Figures(*(np.concatenate(each).astype(np.float64) for each in zip(*blocks, strict=True)))
        self.errors = relative_errors(np.sqrt(self._tokens.lost_squares), np.sqrt(self._tokens.expected_squares))

    def check(self, step: str, name: str) -> OutputCheck:
        tokens, errors = self._tokens, self.errors
        sizes = tokens.got_squares * tokens.expected_squares
        cosines = np.where(sizes > 0, tokens.products / np.sqrt(np.maximum(sizes, 1e-300)), errors == 0)
        total = np.sqrt(tokens.got_squares.sum() * tokens.expected_squares.sum())
        check = OutputCheck(
            step=step,
            name=name,
            tokens=len(errors),
            relative_error=float(np.sqrt(tokens.lost_squares.sum() / (tokens.expected_squares.sum() or 1))),
            median_token_error=float(np.median(errors)),
            worst_token_error=float(errors.max()),
            cosine=min(1.0, float(tokens.products.sum() / total)) if total else float(not errors.any()),
            worst_token_cosine=min(1.0, float(cosines.min())),
            largest_difference=float(tokens.largest_difference.max()),
            non_finite=int(tokens.non_finite.sum()),
        )
        if self._are_logits:
            check.kl, check.worst_token_kl = float(tokens.kl.mean()), float(tokens.kl.max())
            check.top1_agreement = float(tokens.same_top.mean())
        return check
