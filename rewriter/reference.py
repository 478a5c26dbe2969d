"""What a MoeLayer computes, in NumPy: the standard that the proof and the validator compare with."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from onnx_qmoe.rules.moe.layer import Activation, Routing


def _erf(values: np.ndarray) -> np.ndarray:
    # Abramowitz and Stegun 7.1.26, good to 1.5e-7.
    t = 1 / (1 + 0.3275911 * np.abs(values))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    return np.sign(values) * (1 - series * np.exp(-values * values))


def activate(activation: Activation, gate: np.ndarray | None, up: np.ndarray) -> np.ndarray:
    """Uses only what CuPy's arrays also answer to."""
    g = up if gate is None else np.minimum(gate, activation.limit)
    with np.errstate(over="ignore", invalid="ignore"):
        match activation.function:
            case "silu":
                result = g / (1 + np.exp(-activation.alpha * g))
            case "gelu":
                result = 0.5 * g * (1 + _erf(g * math.sqrt(0.5)))
            case "gelu_tanh":
                result = 0.5 * g * (1 + np.tanh(math.sqrt(2 / math.pi) * (g + 0.044715 * g * g * g)))
            case "relu":
                result = np.maximum(g, 0)
            case "relu2":
                result = np.square(np.maximum(g, 0))
            case "identity":
                result = g
        return result if gate is None else result * (np.clip(up, -activation.limit, activation.limit) + activation.beta)


class Affine(NamedTuple):
    matrix: np.ndarray  # [N, K]
    bias: np.ndarray | None = None

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        product = rows @ self.matrix.T
        return product if self.bias is None else product + self.bias


class Mlp(NamedTuple):
    """One expert, read into memory."""

    gate: Affine | None
    up: Affine
    down: Affine
    activation: Activation

    def hidden(self, rows: np.ndarray) -> np.ndarray:
        return activate(self.activation, self.gate and self.gate(rows), self.up(rows))

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return self.down(self.hidden(rows))

    def add_share(self, total: np.ndarray, x: np.ndarray, weights: np.ndarray, scales_input: bool = False) -> None:
        """Add this expert's part of the layer's output. `weights` has one entry a token."""
        tokens = np.flatnonzero(weights)
        factor = weights[tokens, None]
        with np.errstate(over="ignore", invalid="ignore"):
            total[tokens] += self(x[tokens] * factor) if scales_input else self(x[tokens]) * factor


def top_k_softmax(logits: np.ndarray, k: int, normalized: bool) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        scores = np.exp(logits - logits.max(axis=1, keepdims=True))
        kept = np.zeros_like(scores)
        chosen = np.argsort(-logits, axis=1, kind="stable")[:, :k]
        np.put_along_axis(kept, chosen, np.take_along_axis(scores, chosen, 1), 1)
        return kept / (kept if normalized else scores).sum(axis=1, keepdims=True)


def mixing_matrix(
    routing: Routing, choice: np.ndarray, weights: np.ndarray | None, experts: int, wraps: bool = False
) -> np.ndarray:
    """The [T, E] weight of each expert for each token. Ids outside [0, E) reach no expert, unless they wrap."""
    if routing.kind == "logits":
        return top_k_softmax(choice.reshape(-1, experts).astype(np.float32), routing.k, routing.normalized)
    factor = np.float32(1) if weights is None else weights.astype(np.float32)
    if routing.kind == "mask":
        return (choice.reshape(-1, experts) != 0) * (factor if weights is None else factor.reshape(-1, experts))
    ids = choice.reshape(-1, routing.k, 1)
    hits = (np.where(ids < 0, ids + experts, ids) if wraps else ids) == np.arange(experts)
    if weights is not None:
        factor = factor.reshape((-1, 1, experts) if routing.by_expert else ids.shape)
    return (hits * factor).sum(axis=1, dtype=np.float32)


def token_errors(got: np.ndarray, expected: np.ndarray, floor: float = 0.0) -> np.ndarray:
    """Each row's relative error; infinite where it is not a number. Rows near zero are judged by the others."""
    got, expected = (array.reshape(-1, array.shape[-1]).astype(np.float64) for array in (got, expected))
    with np.errstate(invalid="ignore", over="ignore"):
        norms = np.linalg.norm(expected, axis=1)
        typical = np.median(norms[norms > 0]) if (norms > 0).any() else 0.0
        errors = np.linalg.norm(got - expected, axis=1) / np.maximum(norms, max(0.01 * typical, floor, 1e-300))
    return np.where(np.isnan(errors), np.inf, errors)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
