"""GPTQ's error feedback (Frantar et al.), in the LDL form (Chee et al., QuIP), which needs no inverse.

Everything is batched over [B, K, N] matrices, in NumPy or CuPy. All but a thin panel is done by matrix products.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from onnx_qmoe.cupy_kernels.arrays import Array, reciprocal
from onnx_qmoe.cupy_kernels.cuda.source import FACTORED_ROWS, PANEL
from onnx_qmoe.cupy_kernels.rounding import Rounded, Scaling, empty_scaling, fit_scales, has_a_search_kernel
from onnx_qmoe.cupy_kernels.scheme import Scheme, block_codec

WIDE_PANEL = 128  # columns that take the errors of all earlier ones in one product


class Feedback(NamedTuple):
    """Columns are rounded from the last in `order`, which has the most energy, to the first."""

    order: Array  # [B, K]
    shares: Array  # [B, K, K] in that order; above the diagonal, how much a column takes over of another's error
    costs: Array  # [B, K] in that order: what is left to pay for a column's squared error


def _reordered(matrices: Array, order: Array) -> Array:
    return matrices[np.arange(len(order), like=order)[:, None], order]


def _has_short_blocks(scheme: Scheme) -> bool:
    """Whether a panel holds whole blocks. Their scales are then searched in the sweep, on what is really rounded."""
    return scheme.block is not None and scheme.block <= PANEL


def _rising(energy: Array, together: int) -> Array:
    """Order [B, K] columns by their energy, but keep each run of `together` in one piece."""
    runs = energy.reshape(len(energy), -1, together)
    outer = np.argsort(runs.sum(axis=2), axis=1)
    return (outer[:, :, None] * together + np.argsort(_reordered(runs, outer), axis=2)).reshape(energy.shape)


def factorize(hessians: Array, scheme: Scheme) -> Feedback:
    """Order the columns and factorise the inputs' positive definite [B, K, K] second moments."""
    energy = hessians.diagonal(axis1=1, axis2=2)
    order = _rising(energy, (_has_short_blocks(scheme) and scheme.block) or energy.shape[1])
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
    return Feedback(order, upper, np.square(pivots))


def _cholesky(matrices: Array) -> None:
    """Put R, of RᵀR, in the upper triangles. By blocks, since NumPy's own widens to float64 and CuPy's is slow."""
    for first in range(0, matrices.shape[1], FACTORED_ROWS):
        some = slice(first, first + FACTORED_ROWS)
        rows = matrices[:, some, first:]
        if first:
            rows -= matrices[:, :first, some].swapaxes(1, 2) @ matrices[:, :first, first:]
        rows[...] = _inverse_factors(rows[:, :, :FACTORED_ROWS]) @ rows


def _inverse_factors(matrices: Array) -> Array:
    if isinstance(matrices, np.ndarray):
        return np.linalg.inv(np.linalg.cholesky(matrices))
    from onnx_qmoe.cupy_kernels.cuda import launch

    return launch.inverse_factors(matrices)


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


def take_errors(sweep: Sweep, first: int, stop: int, end: int) -> None:
    """Give the columns from `first` to `stop` their shares of the errors in those from there to `end`."""
    if stop == end:
        return
    if isinstance(sweep.targets, np.ndarray) or stop - first > PANEL:
        sweep.targets[:, first:stop] += sweep.shares[:, first:stop, stop:end] @ sweep.errors[:, stop:end]
        return
    from onnx_qmoe.cupy_kernels.cuda import launch

    launch.take_errors(sweep, first, end)


def round_columns(sweep: Sweep, first: int) -> None:
    """Round the `PANEL` columns from `first` on, whose targets hold the errors of all other columns."""
    if isinstance(sweep.targets, np.ndarray):
        middle, stop = first + PANEL // 2, first + PANEL
        round_panel(sweep, middle, stop)
        take_errors(sweep, first, middle, stop)
        round_panel(sweep, first, middle)
        return
    from onnx_qmoe.cupy_kernels.cuda import launch

    launch.round_panel(sweep, first)


class _PanelSearch:
    """Gives the blocks of a panel their scales, once the errors of the earlier panels are known."""

    def __init__(self, sweep: Sweep, costs: Array) -> None:
        count, columns = costs.shape
        panels = np.arange(columns // PANEL, like=costs)
        square = sweep.shares.reshape(count, len(panels), PANEL, len(panels), PANEL)[:, panels, :, panels]
        within = square * np.asarray(np.tri(PANEL, dtype=np.float32).T, like=costs)  # [panels, B, PANEL, PANEL]
        self._sweep, self._inverses = sweep, np.linalg.inv(within)
        self._importance = costs.reshape(count, -1, 1, PANEL).swapaxes(0, 1) @ np.square(within)
        self._importance /= self._importance.max(axis=3, keepdims=True)

    def __call__(self, first: int) -> None:
        targets, errors, _, blocks, scaling, scheme = self._sweep
        some, panel = slice(first, first + PANEL), first // PANEL
        if has_a_search_kernel(targets, scheme):
            from onnx_qmoe.cupy_kernels.cuda import launch

            launch.search_panel(self._sweep, self._inverses[panel], self._importance[panel], first)
            return
        best = errors[:, some] + self._inverses[panel] @ (targets[:, some] - errors[:, some])
        found = fit_scales(best, scheme, self._importance[panel], scaling.global_scales)
        places = np.arange(len(blocks), like=blocks)[:, None], blocks[:, first : some.stop : scheme.block]
        scaling.scales[places] = found.scales
        if scheme.zero_points:
            scaling.zeros[places] = found.zeros


def round_with_feedback(weights: Array, feedback: Feedback, scheme: Scheme) -> Rounded:
    """Round column by column, and let the later ones make up for the errors."""
    columns, back = weights.shape[1], np.argsort(feedback.order, axis=1)
    if _has_short_blocks(scheme):
        scaling = empty_scaling(weights, scheme)
    else:
        scaling = fit_scales(weights, scheme, _reordered(feedback.costs / feedback.costs.max(axis=1)[:, None], back))
    targets = _reordered(weights, feedback.order)
    errors = targets.copy()
    sweep = Sweep(targets, errors, feedback.shares, feedback.order // (scheme.block or columns), scaling, scheme)
    search = _has_short_blocks(scheme) and _PanelSearch(sweep, feedback.costs)
    for wide_first in reversed(range(0, columns, WIDE_PANEL)):
        wide_stop = min(wide_first + WIDE_PANEL, columns)
        take_errors(sweep, wide_first, wide_stop, columns)
        for first in reversed(range(wide_first, wide_stop, PANEL)):
            take_errors(sweep, first, first + PANEL, wide_stop)
            if search:
                search(first)
            round_columns(sweep, first)
    return Rounded(_reordered(targets, back), scaling)
