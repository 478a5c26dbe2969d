"""How far two results are apart."""

from __future__ import annotations

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import ml_dtypes
import numpy as np

from onnx_qmoe.machine import thread_count

USUAL_LENGTH = 512  # of a sequence, in tokens: every mean over tokens is one over such sequences
_MASKING = 100  # times the row's largest number
_CAP = 8  # times the median size
_SAMPLED_COLUMNS = 1024
_NUMBERS_AT_ONCE = 1 << 17
_MOST_THREADS = 8

Result = TypeVar("Result")


def in_blocks(work: Callable[[slice], Result], rows: int, width: int) -> list[Result]:
    """Works through rows a few at a time and on several threads, since logits are large."""
    step = max(1, _NUMBERS_AT_ONCE // width)
    blocks = [slice(first, first + step) for first in range(0, rows, step)]
    if len(blocks) == 1:
        return [work(blocks[0])]
    with ThreadPoolExecutor(min(thread_count(), _MOST_THREADS)) as pool:
        return list(pool.map(work, blocks))


def relative_errors(lost: np.ndarray, norms: np.ndarray, floor: float = 0.0) -> np.ndarray:
    """Divides each row's error by its norm, with NaN as infinite. Rows near zero are judged by the others' size."""
    with np.errstate(invalid="ignore", over="ignore"):
        typical = 0.0
        if (norms > 0).any():
            typical = np.median(norms[norms > 0])
        errors = lost / np.maximum(norms, max(0.01 * typical, floor, 1e-300))
    return np.where(np.isnan(errors), np.inf, errors)


def row_norms(rows: np.ndarray) -> np.ndarray:
    """Returns the length of each row, in float64 so that its squares stay in range."""
    wide = rows.astype(np.float64, copy=False)
    return np.sqrt(np.vecdot(wide, wide))


@np.errstate(invalid="ignore", over="ignore")
def token_errors(got: np.ndarray, expected: np.ndarray, floor: float = 0.0) -> np.ndarray:
    """Returns the relative error of each row along the last axis."""
    got, expected = (array.reshape(-1, array.shape[-1]).astype(np.float64) for array in (got, expected))
    return relative_errors(row_norms(got - expected), row_norms(expected), floor)


@np.errstate(all="ignore")
def channel_error(got: np.ndarray, expected: np.ndarray) -> float:
    """Returns the relative error of [T, N] results, in which every token and every channel counts alike.

    A norm and its weights may make the small ones as large as the others.
    """
    sizes = row_norms(expected)
    kept = np.isfinite(sizes) & (sizes > 0)
    got, expected, weights = got[kept], expected[kept], sizes[kept] ** -2
    whole = weights @ np.square(expected, dtype=np.float64)
    if not whole.any():
        return 0.0
    lost = weights @ np.square(got - expected, dtype=np.float64)
    return float(np.nan_to_num(np.sqrt(np.mean(lost[whole > 0] / whole[whole > 0])), nan=np.inf, posinf=np.inf))


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


@np.errstate(all="ignore")
def log_probabilities(rows: np.ndarray, dtype: type[np.floating]) -> np.ndarray | None:
    """Reads each row, of logits or probabilities, as a distribution. Returns None for scores that do not compete."""
    if rows.shape[-1] < 2:
        return None
    wide = rows.astype(dtype, copy=False)
    if not (wide.min() >= 0 and wide.max() <= 1 and wide.any()):
        return log_softmax(wide)
    if np.abs(wide.sum(axis=-1) - 1).max() > 0.02:
        return None
    # A probability of 0 is one that was too small for its type.
    least = ml_dtypes.finfo(np.float16 if rows.dtype == np.float16 else np.float32).smallest_subnormal
    return log_softmax(np.log(np.maximum(wide, float(least))))


@np.errstate(all="ignore")
def kl_divergence(expected: np.ndarray, got: np.ndarray) -> np.ndarray:
    """Returns KL(expected || got) in nats for each row of log-probabilities, or NaN where either holds a NaN."""
    shares = np.exp(expected)
    return np.maximum(np.vecdot(shares, np.where(shares > 0, expected - got, 0)), 0)


def token_weights(shape: tuple[int, ...]) -> np.ndarray:
    """Weights the tokens of [rows, length, ...] so that a short row's first counts as in a sequence of usual length.

    An attention sink can make it by far the worst.
    """
    weights = np.ones(math.prod(shape[:-1]))
    if len(shape) == 3 and 1 < shape[1] < USUAL_LENGTH:
        weights[:: shape[1]] = (shape[1] - 1) / (USUAL_LENGTH - 1)
    return weights


@np.errstate(all="ignore")
def masked_alike(got: np.ndarray, expected: np.ndarray, are_logits: bool) -> np.ndarray:
    """Marks the entries of [T, N] that both rule out, with minus infinity or a number far below the row's largest."""
    top = expected.max(axis=1, keepdims=True)
    threshold = np.where(np.isfinite(top), -_MASKING * np.maximum(np.abs(top), 1), np.nan)
    both = (expected <= threshold) & (got <= threshold)
    if are_logits or not both.any():
        return both
    return both & np.isclose(got, expected, rtol=0.01)


@np.errstate(all="ignore")
def capped_norms(got: np.ndarray, expected: np.ndarray, are_logits: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns the norms of each row's error and of the row, such that no mask, offset or huge entry hides the rest.

    An entry far above the usual size counts by its relative error, and logits count from their middle.
    """
    is_masked = masked_alike(got, expected, are_logits)
    lost, whole = got - expected, expected
    sampled = slice(None, None, max(1, expected.shape[1] // _SAMPLED_COLUMNS))
    if are_logits:
        whole = expected - _medians(expected[:, sampled], is_masked[:, sampled], 0)
    sizes = np.abs(whole)
    cap = _CAP * _medians(sizes[:, sampled], is_masked[:, sampled] | (sizes[:, sampled] == 0), np.inf)
    factors = np.fmin(cap / sizes, 1)
    lost *= factors
    sizes *= factors
    if is_masked.any():
        lost[is_masked] = sizes[is_masked] = 0
    return row_norms(lost), row_norms(sizes)


def _medians(rows: np.ndarray, left_out: np.ndarray, otherwise: float) -> np.ndarray:
    """Returns the [T, 1] medians of the entries that are not left out, or `otherwise` for a row without any."""
    ordered, counts = np.sort(np.where(left_out, np.inf, rows), axis=1), (~left_out).sum(axis=1, keepdims=True)
    return np.where(counts > 0, np.take_along_axis(ordered, counts // 2, axis=1), otherwise).astype(rows.dtype)
