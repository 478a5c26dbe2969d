"""GPTQ's error feedback (Frantar et al.), in the LDL form (Chee et al., QuIP), which needs no inverse.

Everything is batched over [B, K, N] matrices, in NumPy or CuPy. All but a thin panel is done by matrix products.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from onnx_qmoe.cupy_kernels.arrays import Array, reciprocal
from onnx_qmoe.cupy_kernels.cuda.source import PANEL
from onnx_qmoe.cupy_kernels.rounding import Rounded, Scaling, block_codec
from onnx_qmoe.cupy_kernels.scheme import Scheme

_FACTORED_ROWS = 64  # that are factorised at a time
_WIDE_PANEL = 128  # columns that take the errors of all earlier ones in one product
_NUMPY_PANEL = 16


class Feedback(NamedTuple):
    """Columns are rounded from the last in `order`, which has the most energy, to the first."""

    order: Array  # [B, K]
    shares: Array  # [B, K, K] in that order; above the diagonal, how much a column takes over of another's error
    costs: Array  # [B, K] in the matrix's own order: what is left to pay for a column's squared error


def _reordered(matrices: Array, order: Array) -> Array:
    return matrices[np.arange(len(order), like=order)[:, None], order]


def factorize(hessians: Array) -> Feedback:
    """Order the columns and factorise the inputs' positive definite [B, K, K] second moments."""
    energy = hessians.diagonal(axis1=1, axis2=2)
    order = np.argsort(energy, axis=1)
    spread = np.sqrt(_reordered(energy, order))
    upper = np.empty_like(hessians)
    for member, own_order in enumerate(order):
        upper[member] = hessians[member].take(own_order, axis=0).take(own_order, axis=1)
    # As correlations, the factorisation is well conditioned in float32 however large an input is.
    upper /= spread[:, :, None]
    upper /= spread[:, None, :]
    _cholesky(upper)
    upper *= spread[:, None, :]
    pivots = upper.diagonal(axis1=1, axis2=2).copy()
    upper /= pivots[:, :, None]
    return Feedback(order, upper, _reordered(np.square(pivots), np.argsort(order, axis=1)))


def _cholesky(matrices: Array) -> None:
    """Put R, of RᵀR, in the upper triangles. By blocks, since NumPy's own widens to float64 and CuPy's is slow."""
    for first in range(0, matrices.shape[1], _FACTORED_ROWS):
        some = slice(first, first + _FACTORED_ROWS)
        rows = matrices[:, some, first:]
        if first:
            rows -= matrices[:, :first, some].swapaxes(1, 2) @ matrices[:, :first, first:]
        lower = np.linalg.cholesky(rows[:, :, :_FACTORED_ROWS])
        rows[...] = np.linalg.inv(lower) @ rows


class Sweep(NamedTuple):
    """Matrices on their way from weights to steps, with their columns in the feedback's order."""

    targets: Array  # [B, K, N]: the weights plus the errors that they took over; once rounded, the steps
    errors: Array  # [B, K, N]: the weights; once rounded, minus their decoded values
    shares: Array
    blocks: Array  # [B, K]: the block that each column is in
    scaling: Scaling
    scheme: Scheme


def round_panel(sweep: Sweep, first: int, stop: int) -> None:
    """Round these columns one by one, each with the errors of those that went before, as feedback.cu does."""
    targets, errors, shares, blocks, scaling, scheme = sweep
    codec, zero = block_codec(scheme), np.float32(scheme.codec.zero_code)
    scales = _reordered(scaling.scales, blocks[:, first:stop])
    ratios = reciprocal(scales)
    if scheme.zero_points:
        zeros = _reordered(scaling.zeros, blocks[:, first:stop])
    for column in reversed(range(first, stop)):
        target, done = targets[:, column], slice(column + 1, stop)
        if column + 1 < stop:
            target += (shares[:, column, None, done] @ errors[:, done])[:, 0]
        if scheme.zero_points:
            zero = zeros[:, column - first]
        codec.nearest_steps(target, ratios[:, column - first], zero, out=target)
        errors[:, column] -= target * scales[:, column - first]


def _panel_rounder(weights: Array) -> tuple[Callable[[Sweep, int, int], None], int]:
    if isinstance(weights, np.ndarray):
        return round_panel, _NUMPY_PANEL
    from onnx_qmoe.cupy_kernels.cuda import launch

    return launch.round_panel, PANEL


def round_with_feedback(weights: Array, feedback: Feedback, scaling: Scaling, scheme: Scheme) -> Rounded:
    """Round column by column, and let the later ones make up for the errors."""
    columns = weights.shape[1]
    targets = _reordered(weights, feedback.order)
    errors = targets.copy()
    sweep = Sweep(targets, errors, feedback.shares, feedback.order // (scheme.block or columns), scaling, scheme)
    round_thin_panel, thin = _panel_rounder(weights)

    def take_errors(first: int, stop: int, end: int) -> None:
        if stop < end:
            targets[:, first:stop] += feedback.shares[:, first:stop, stop:end] @ errors[:, stop:end]

    for wide_first in reversed(range(0, columns, _WIDE_PANEL)):
        wide_stop = min(wide_first + _WIDE_PANEL, columns)
        take_errors(wide_first, wide_stop, columns)
        for first in reversed(range(wide_first, wide_stop, thin)):
            take_errors(first, first + thin, wide_stop)
            round_thin_panel(sweep, first, first + thin)
    return Rounded(_reordered(targets, np.argsort(feedback.order, axis=1)), scaling)
