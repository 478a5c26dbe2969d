"""How far two results are apart."""

from __future__ import annotations

import numpy as np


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
    """Nats for each token, from the `expected` log-probabilities."""
    shares = np.exp(expected)
    with np.errstate(invalid="ignore"):  # both may mask an entry with minus infinity
        return np.vecdot(shares, np.where(shares > 0, expected - log_softmax(logits), 0))
