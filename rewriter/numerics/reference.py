"""What a site computes, in NumPy: the standard that the proof and the validator compare with."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from onnx_qmoe.cupy_kernels.arrays import Array
from onnx_qmoe.rules.moe.layer import Activation


def _erf(values: np.ndarray) -> np.ndarray:
    # Abramowitz and Stegun 7.1.26, good to 1.5e-7.
    t = 1 / (1 + 0.3275911 * np.abs(values))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    return np.sign(values) * (1 - series * np.exp(-values * values))


def _function(activation: Activation, g: Array) -> Array:
    match activation.function:
        case "silu":
            return g / (1 + np.exp(-activation.alpha * g))
        case "gelu":
            return 0.5 * g * (1 + _erf(g * math.sqrt(0.5)))
        case "gelu_tanh":
            return 0.5 * g * (1 + np.tanh(math.sqrt(2 / math.pi) * (g + 0.044715 * g * g * g)))
        case "relu":
            return np.maximum(g, 0)
        case "relu2":
            return np.square(np.maximum(g, 0))
        case "identity":
            return g


@np.errstate(over="ignore", invalid="ignore")
def activate(activation: Activation, gate: np.ndarray | None, up: np.ndarray) -> np.ndarray:
    """Apply an activation to NumPy or CuPy arrays. `gate` is None for a plain one."""
    if gate is None:
        return _function(activation, up)
    limit = activation.limit
    return _function(activation, np.minimum(gate, limit)) * (np.clip(up, -limit, limit) + activation.beta)


class Affine(NamedTuple):
    matrix: np.ndarray  # [N, K]
    bias: np.ndarray | None = None

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        if self.bias is None:
            return rows @ self.matrix.T
        return rows @ self.matrix.T + self.bias

    def rows(self, some: slice) -> Affine:
        if self.bias is None:
            return Affine(self.matrix[some])
        return Affine(self.matrix[some], self.bias[some])


class Mlp(NamedTuple):
    """One expert, read into memory."""

    gate: Affine | None
    up: Affine
    down: Affine
    activation: Activation

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        if self.gate is None:
            return self.down(activate(self.activation, None, self.up(rows)))
        return self.down(activate(self.activation, self.gate(rows), self.up(rows)))


class Traffic(NamedTuple):
    """What went through one site, a row a token."""

    x: np.ndarray
    mixing: np.ndarray  # [T, E]; a site without experts has one, of weight 1
    y: np.ndarray  # in the graph's own shape
    addend: np.ndarray  # the part of y that does not come from the site's weights


def add_share(
    total: np.ndarray,
    expert: Callable[[np.ndarray], np.ndarray],
    x: np.ndarray,
    weights: np.ndarray,
    scales_input: bool = False,
) -> None:
    """Add one expert's part of the output. `weights` has one entry a token."""
    tokens = np.flatnonzero(weights)
    factor = weights[tokens, None]
    with np.errstate(over="ignore", invalid="ignore"):
        if scales_input:
            total[tokens] += expert(x[tokens] * factor)
        else:
            total[tokens] += expert(x[tokens]) * factor


def top_k_softmax(logits: np.ndarray, k: int, normalized: bool) -> np.ndarray:
    """Compute the [T, E] softmax weights of the top k experts, which sum to 1 if `normalized`."""
    with np.errstate(invalid="ignore"):
        scores = np.exp(logits - logits.max(axis=1, keepdims=True))
        kept = np.zeros_like(scores)
        chosen = np.argsort(-logits, axis=1, kind="stable")[:, :k]
        np.put_along_axis(kept, chosen, np.take_along_axis(scores, chosen, 1), 1)
        if normalized:
            return kept / kept.sum(axis=1, keepdims=True)
        return kept / scores.sum(axis=1, keepdims=True)


def rounded_to_int8(rows: Array, block: int) -> Array:
    """Round [T, K] activations as a kernel with int8 dot products does: each block has a scale of its own."""
    count, columns = rows.shape
    blocks = np.pad(rows, ((0, 0), (0, -columns % block))).reshape(count, -(-columns // block), block)
    steps = np.maximum(np.abs(blocks).max(axis=2, keepdims=True) / 127, 1e-37)
    return (np.rint(blocks / steps) * steps).reshape(count, blocks.shape[1] * block)[:, :columns]
