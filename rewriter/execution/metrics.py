"""How far two results are apart."""

from __future__ import annotations

import math

import ml_dtypes
import numpy as np

USUAL_LENGTH = 512  # of a sequence, in tokens: every mean over tokens is one over such sequences
_MASKING = 100  # times the row's largest number
_CAP = 8  # times the median size
_SAMPLED_COLUMNS = 1024


def relative_errors(lost: np.ndarray, norms: np.ndarray, floor: float = 0.0) -> np.ndarray:
    """From each row's norms; infinite where one is not a number. Rows near zero are judged by the others."""
    with np.errstate(invalid="ignore", over="ignore"):
        typical = np.median(norms[norms > 0]) if (norms > 0).any() else 0.0
        errors = lost / np.maximum(norms, max(0.01 * typical, floor, 1e-300))
    return np.where(np.isnan(errors), np.inf, errors)


def token_errors(got: np.ndarray, expected: np.ndarray, floor: float = 0.0) -> np.ndarray:
    """The relative error of each row along the last axis."""
    got, expected = (array.reshape(-1, array.shape[-1]).astype(np.float64) for array in (got, expected))
    with np.errstate(invalid="ignore", over="ignore"):
        difference = got - expected
        return relative_errors(
            np.sqrt(np.vecdot(difference, difference)), np.sqrt(np.vecdot(expected, expected)), floor
        )


@np.errstate(all="ignore")
def channel_error(got: np.ndarray, expected: np.ndarray) -> float:
    """The relative error of [T, N] results, in which every token and every channel counts alike.

    A norm and its weights may make the small ones as large as the others.
    """
    sizes = np.linalg.norm(expected.astype(np.float64), axis=1, keepdims=True)
    kept = np.isfinite(sizes[:, 0]) & (sizes[:, 0] > 0)
    whole = np.square(expected[kept] / sizes[kept]).sum(axis=0)
    if not whole.any():
        return 0.0
    lost = np.square((got[kept] - expected[kept]) / sizes[kept]).sum(axis=0)
    return float(np.nan_to_num(np.sqrt(np.mean(lost[whole > 0] / whole[whole > 0])), nan=np.inf, posinf=np.inf))


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def kl_divergence(expected: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """Nats for each token, from the `expected` log-probabilities. It is NaN where either holds a NaN."""
    shares = np.exp(expected)
    with np.errstate(invalid="ignore"):  # both may mask an entry with minus infinity
        return np.maximum(np.vecdot(shares, np.where(shares > 0, expected - log_softmax(logits), 0)), 0)


@np.errstate(all="ignore")
def as_logits(rows: np.ndarray, dtype: type[np.floating]) -> np.ndarray | None:
    """The logits of the distribution that each row holds. None for one score, or scores that are each a probability."""
    if rows.shape[-1] < 2:
        return None
    wide = rows.astype(dtype)
    if not (wide.min() >= 0 and wide.max() <= 1 and wide.any()):
        return wide
    if np.abs(wide.sum(axis=-1) - 1).max() > 0.02:
        return None
    # A probability of 0 is one that was too small for its type.
    least = ml_dtypes.finfo(np.float16 if rows.dtype == np.float16 else np.float32).smallest_subnormal
    return np.log(np.maximum(wide, float(least)))


def token_weights(shape: tuple[int, ...]) -> np.ndarray:
    """For [rows, length, ...] of short rows: weights with which a first token counts as in a sequence of usual length.

    An attention sink can make it by far the worst.
    """
    weights = np.ones(math.prod(shape[:-1]))
    if len(shape) == 3 and 1 < shape[1] < USUAL_LENGTH:
        weights[:: shape[1]] = (shape[1] - 1) / (USUAL_LENGTH - 1)
    return weights


@np.errstate(all="ignore")
def masked_alike(got: np.ndarray, expected: np.ndarray, are_logits: bool) -> np.ndarray:
    """The entries of [T, N] that both rule out, with minus infinity or a number far below the row's largest."""
    top = expected.max(axis=1, keepdims=True)
    threshold = np.where(np.isfinite(top), -_MASKING * np.maximum(np.abs(top), 1), np.nan)
    both = (expected <= threshold) & (got <= threshold)
    if are_logits or not both.any():
        return both
    return both & np.isclose(got, expected, rtol=0.01)


@np.errstate(all="ignore")
def capped_norms(got: np.ndarray, expected: np.ndarray, are_logits: bool) -> tuple[np.ndarray, np.ndarray]:
    """The norms of each row's error and of the row, in which no mask, offset or huge entry hides the other entries.

    An entry far above the usual size counts by its relative error, and logits count from their middle.
    """
    is_masked = masked_alike(got, expected, are_logits)
    lost, whole = got - expected, expected
    sampled = slice(None, None, max(1, expected.shape[1] // _SAMPLED_COLUMNS))
    if are_logits:
        whole = expected - _medians(expected[:, sampled], is_masked[:, sampled], 0)
    sizes = np.abs(whole)
    cap = _CAP * _medians(sizes[:, sampled], is_masked[:, sampled] | (sizes[:, sampled] == 0), np.inf)
    factors = np.where(sizes > cap, cap / sizes, 1)
    lost, whole = (np.where(is_masked, 0, each * factors).astype(np.float64) for each in (lost, whole))
    return np.sqrt(np.vecdot(lost, lost)), np.sqrt(np.vecdot(whole, whole))


def _medians(rows: np.ndarray, left_out: np.ndarray, otherwise: float) -> np.ndarray:
    """[T, 1]: of each row's other entries, if it has any."""
    ordered, counts = np.sort(np.where(left_out, np.inf, rows), axis=1), (~left_out).sum(axis=1, keepdims=True)
    return np.where(counts > 0, np.take_along_axis(ordered, counts // 2, axis=1), otherwise).astype(rows.dtype)
