"""The figures for one output of two models, token by token. Logits are large, so they are read a few rows at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from onnx_qmoe.cupy_kernels.cpu.encoder import widen
from onnx_qmoe.execution.metrics import (
    as_logits,
    capped_norms,
    kl_divergence,
    log_softmax,
    masked_alike,
    relative_errors,
    token_weights,
)
from onnx_qmoe.execution.spilled import Held, token_rows
from onnx_qmoe.machine import thread_count
from onnx_qmoe.report.records import OutputCheck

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
    kl: np.ndarray  # NaN where the rows hold no distribution
    same_top: np.ndarray
    capped_lost: np.ndarray
    capped_whole: np.ndarray


@np.errstate(all="ignore")
def _block(are_logits: bool, task: tuple[Held, Held, slice]) -> _Figures:
    *sides, rows = task
    stored = [token_rows(side, rows) for side in sides]
    got, expected = (widen(each) for each in stored)
    capped = capped_norms(got, expected, are_logits)
    kl, same_top = _agreement(*stored) if are_logits else np.full((2, len(got)), np.nan)
    is_masked = masked_alike(got, expected, are_logits)
    non_finite = np.zeros(len(got))
    squares = np.vecdot(got, got), np.vecdot(expected, expected)
    if is_masked.any() or not 1e-20 < np.max(squares) < 1e30:  # not finite, or out of float32's range when squared
        usable = np.isfinite(expected) & np.isfinite(got) & ~is_masked
        non_finite = (~usable & ~is_masked).sum(axis=1)
        got, expected = (np.where(usable, side, 0).astype(np.float64) for side in (got, expected))
        squares = np.vecdot(got, got), np.vecdot(expected, expected)
    difference = got - expected
    lost, largest = np.vecdot(difference, difference), np.abs(difference, out=difference).max(axis=1)
    return _Figures(*squares, np.vecdot(got, expected), lost, largest, non_finite, kl, same_top, *capped)


def _agreement(got: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """[2, T]: the KL, and whether the likeliest entry is the same. A row that is not finite agrees in nothing."""
    logits, wanted = as_logits(got, np.float32), as_logits(expected, np.float32)
    if logits is None or wanted is None:
        return np.full((2, len(got)), np.nan)
    is_finite = np.isfinite(logits.max(axis=1)) & np.isfinite(wanted.max(axis=1))
    kl = np.where(is_finite, kl_divergence(log_softmax(wanted), logits), np.inf)
    return np.stack([kl, is_finite & (logits.argmax(axis=1) == wanted.argmax(axis=1))])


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
        self._shapes = [expected.shape for _, expected in pairs]
        self._tokens = _Figures(*(np.concatenate(each).astype(np.float64) for each in zip(*blocks, strict=True)))
        self.errors = relative_errors(self._tokens.capped_lost, self._tokens.capped_whole)  # what verdicts go by

    def check(self, step: str, name: str, of_short_rows: bool = False) -> OutputCheck:
        """`of_short_rows` says that the rows stand for sequences of the usual length."""
        tokens = self._tokens
        errors = relative_errors(np.sqrt(tokens.lost_squares), np.sqrt(tokens.expected_squares))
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
        if check.non_finite:
            check.relative_error = check.worst_token_error = check.largest_difference = math.inf
            check.median_token_error = float(np.median(np.where(tokens.non_finite, np.inf, errors)))
            check.cosine = check.worst_token_cosine = math.nan
        if not np.isnan(tokens.kl).any():
            weights = np.concatenate(list(map(token_weights, self._shapes))) if of_short_rows else None
            check.kl, check.worst_token_kl = float(np.average(tokens.kl, weights=weights)), float(tokens.kl.max())
            check.top1_agreement = float(np.average(tokens.same_top, weights=weights))
        return check
