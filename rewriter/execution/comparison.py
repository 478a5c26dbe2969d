"""The figures for one output of two models, token by token. Logits are large, so they are read a few rows at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from onnx_qmoe.cupy_kernels.cpu.encoder import widen
from onnx_qmoe.execution.metrics import (
    capped_norms,
    in_blocks,
    kl_divergence,
    log_probabilities,
    masked_alike,
    relative_errors,
    token_weights,
)
from onnx_qmoe.execution.spilled import Held, row_width, token_rows
from onnx_qmoe.report.records import OutputCheck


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


@np.errstate(all="ignore")
def _figures(are_logits: bool, sides: tuple[Held, Held], rows: slice) -> _Figures:
    stored = [token_rows(side, rows) for side in sides]
    got, expected = (widen(each) for each in stored)
    kl, same_top = np.full((2, len(got)), np.nan)
    if are_logits:
        kl, same_top = _agreement(*stored)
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
    return _Figures(*squares, np.vecdot(got, expected), lost, largest, non_finite, kl, same_top)


def _capped_norms(are_logits: bool, sides: tuple[Held, Held], rows: slice) -> tuple[np.ndarray, np.ndarray]:
    got, expected = (widen(token_rows(side, rows)) for side in sides)
    return capped_norms(got, expected, are_logits)


def _agreement(got: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Returns [2, T]: the KL, and whether the likeliest entry is the same. A row with a NaN agrees in nothing."""
    ours, theirs = log_probabilities(got, np.float32), log_probabilities(expected, np.float32)
    if ours is None or theirs is None:
        return np.full((2, len(got)), np.nan)
    is_finite = np.isfinite(ours.max(axis=1)) & np.isfinite(theirs.max(axis=1))
    kl = np.where(is_finite, kl_divergence(theirs, ours), np.inf)
    return np.stack([kl, is_finite & (ours.argmax(axis=1) == theirs.argmax(axis=1))])


class Comparison:
    """Compares what each run got with what it should have. Each pair has one shape, and is not empty."""

    def __init__(self, pairs: Sequence[tuple[Held, Held]], are_logits: bool = False) -> None:
        self._pairs, self._are_logits = pairs, are_logits

    def _by_token(self, measure: Callable[[bool, tuple[Held, Held], slice], Sequence[np.ndarray]]) -> list[np.ndarray]:
        """Measures every pair block by block, and joins the blocks' figures."""
        blocks = []
        for pair in self._pairs:
            width = row_width(pair[0])
            blocks += in_blocks(functools.partial(measure, self._are_logits, pair), pair[0].size // width, width)
        return [np.concatenate(each).astype(np.float64) for each in zip(*blocks, strict=True)]

    @functools.cached_property
    def errors(self) -> np.ndarray:
        """The relative error of each token that verdicts go by. It is infinite where a value is not finite."""
        lost, whole = self._by_token(_capped_norms)
        return relative_errors(lost, whole)

    def check(self, step: str, name: str, of_short_rows: bool = False) -> OutputCheck:
        """Sums the figures up. `of_short_rows` says that the rows stand for sequences of the usual length."""
        tokens = _Figures(*self._by_token(_figures))
        errors = relative_errors(np.sqrt(tokens.lost_squares), np.sqrt(tokens.expected_squares))
        sizes = tokens.got_squares * tokens.expected_squares
        cosines = np.where(sizes > 0, tokens.products / np.sqrt(np.maximum(sizes, 1e-300)), errors == 0)
        total = np.sqrt(tokens.got_squares.sum() * tokens.expected_squares.sum())
        cosine = float(not errors.any())
        if total:
            cosine = min(1.0, float(tokens.products.sum() / total))
        check = OutputCheck(
            step=step,
            name=name,
            tokens=len(errors),
            relative_error=float(np.sqrt(tokens.lost_squares.sum() / (tokens.expected_squares.sum() or 1))),
            median_token_error=float(np.median(errors)),
            worst_token_error=float(errors.max()),
            cosine=cosine,
            worst_token_cosine=min(1.0, float(cosines.min())),
            largest_difference=float(tokens.largest_difference.max()),
            non_finite=int(tokens.non_finite.sum()),
        )
        if check.non_finite:
            check.relative_error = check.worst_token_error = check.largest_difference = math.inf
            check.median_token_error = float(np.median(np.where(tokens.non_finite, np.inf, errors)))
            check.cosine = check.worst_token_cosine = math.nan
        if not np.isnan(tokens.kl).any():
            weights = None
            if of_short_rows:
                weights = np.concatenate([token_weights(expected.shape) for _, expected in self._pairs])
            check.kl, check.worst_token_kl = float(np.average(tokens.kl, weights=weights)), float(tokens.kl.max())
            check.top1_agreement = float(np.average(tokens.same_top, weights=weights))
        return check
