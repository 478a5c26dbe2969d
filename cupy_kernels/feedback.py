"""Rounding that knows its inputs: an importance-weighted scale search, and GPTQ's error feedback.

Everything is batched over matrices, and runs on CuPy and NumPy arrays alike. The feedback is in its
LDL form (Chee et al., QuIP), which equals GPTQ (Frantar et al.) and needs no inverse.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from onnx_qmoe.cupy_kernels.cpu.integer import choose_scales, reciprocal, to_steps
from onnx_qmoe.cupy_kernels.layout import pack, pack_bits
from onnx_qmoe.cupy_kernels.scheme import CACHED_WEIGHTS, Array, Packed, Scheme

_PANELS = (128, 16)  # columns whose errors are fed forward in one product; most of the work is then large products


class Grid(NamedTuple):
    """Each block's scale and zero point, as [B, K / block, N]."""

    scales: Array
    zeros: Array

    def spread(self, columns: int) -> Grid:
        return Grid(*(array.repeat(columns // array.shape[1], axis=1) for array in self))


class Rounded(NamedTuple):
    """Matrices are [B, K, N] here, so that a column of weights is contiguous."""

    steps: Array
    grid: Grid

    def weights(self) -> Array:
        count, _, rows = self.steps.shape
        blocks = self.steps.reshape(count, self.grid.scales.shape[1], -1, rows)
        return (blocks * self.grid.scales[:, :, None]).reshape(self.steps.shape)

    def member(self, index: int) -> Rounded:
        return Rounded(self.steps[index : index + 1], Grid(*(array[index : index + 1] for array in self.grid)))

    def packed(self, scheme: Scheme) -> Packed:
        """On the host."""
        codes = (self.steps + self.grid.spread(self.steps.shape[1]).zeros).astype(np.uint8)
        codes, scales, zeros = (to_host(array.swapaxes(1, 2).copy()) for array in (codes, *self.grid))
        zero_points = pack_bits(zeros.astype(np.uint8), scheme.bits) if scheme.zero_points else None
        with np.errstate(over="ignore"):
            return Packed(pack(codes, scheme), scales.astype(scheme.scale_type), zero_points)


def to_host(array: Array) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.get()


def fit_grid(weights: Array, scheme: Scheme, importance: Array = None) -> Grid:
    """`importance` is [B, K]: how much an error in each column costs. Without it, this is the encoders' own search."""
    count, columns, rows = weights.shape
    block = scheme.block or columns
    blocks = weights.reshape(-1, block, rows)
    scales, zeros = np.empty_like(blocks[:, 0]), np.empty_like(blocks[:, 0])
    step = max(1, CACHED_WEIGHTS // (block * rows)) if isinstance(weights, np.ndarray) else len(blocks)
    for first in range(0, len(blocks), step):
        some = slice(first, first + step)
        costs = None if importance is None else importance.reshape(-1, block)[some].T.repeat(rows, axis=1)
        scale, zero = choose_scales(
            blocks[some].swapaxes(0, 1).reshape(block, -1), scheme, costs, unshrunk=costs is None
        )
        scales[some], zeros[some] = scale.reshape(-1, rows), zero.reshape(-1, rows) if scheme.zero_points else zero
    return Grid(scales.reshape(count, -1, rows), zeros.reshape(count, -1, rows))


def round_to_nearest(weights: Array, grid: Grid, scheme: Scheme) -> Rounded:
    blocks = weights.reshape(*grid.scales.shape[:2], -1, weights.shape[2])
    zeros = grid.zeros[:, :, None] if scheme.zero_points else np.float32(scheme.middle_code)
    return Rounded(to_steps(blocks, reciprocal(grid.scales)[:, :, None], zeros, scheme).reshape(weights.shape), grid)


def _feedback_matrix(hessians: Array, shrinkage: Array) -> Array:
    """[B, K, K], lower triangular: how much of each earlier column's error a column takes over."""
    columns = hessians.shape[1]
    diagonal = np.arange(columns, like=hessians)
    spread = np.sqrt(hessians[:, diagonal, diagonal])
    # As correlations, the factorisation is well conditioned in float32 however large an input is.
    correlations = hessians / spread[:, :, None] / spread[:, None, :]
    correlations[:, diagonal, diagonal] += shrinkage[:, None]
    upper = np.linalg.cholesky(correlations[:, ::-1, ::-1].copy())[:, ::-1, ::-1] * spread[:, :, None]
    return (upper / upper[:, diagonal, diagonal][:, None, :]).swapaxes(1, 2).copy()


def round_with_feedback(weights: Array, hessians: Array, shrinkage: Array, grid: Grid, scheme: Scheme) -> Rounded:
    """Round column by column, the most important first, and let the later ones make up for the errors.

    `hessians` are the inputs' [B, K, K] second moments, with a positive diagonal. `shrinkage` [B] adds
    that share of the diagonal again, which distrusts correlations seen in few tokens.
    """
    count, columns, _ = weights.shape
    members, diagonal = np.arange(count, like=weights)[:, None], np.arange(columns, like=weights)
    order = np.argsort(-hessians[:, diagonal, diagonal], axis=1, kind="stable")
    feedback = _feedback_matrix(hessians[members[:, :, None], order[:, :, None], order[:, None, :]], shrinkage)
    blocks = order // (scheme.block or columns)
    original, ratios = weights[members, order], reciprocal(grid.scales)
    targets, errors, steps = original.copy(), np.empty_like(original), np.empty_like(original)

    def sweep(first: int, stop: int, panels: tuple[int, ...]) -> None:
        if not panels:
            own = members, blocks[:, first:stop]
            scales, own_ratios, zeros = grid.scales[own], ratios[own], grid.zeros[own]
        for start in range(first, stop, panels[0] if panels else 1):
            panel = slice(start, min(start + (panels[0] if panels else 1), stop))
            if start > first:
                targets[:, panel] += feedback[:, panel, first:start] @ errors[:, first:start]
            if panels:
                sweep(panel.start, panel.stop, panels[1:])
                continue
            zero = zeros[:, start - first] if scheme.zero_points else np.float32(scheme.middle_code)
            steps[:, start] = rounded = to_steps(targets[:, start], own_ratios[:, start - first], zero, scheme)
            errors[:, start] = original[:, start] - rounded * scales[:, start - first]

    sweep(0, columns, _PANELS)
    return Rounded(steps[members, np.argsort(order, axis=1)], grid)
