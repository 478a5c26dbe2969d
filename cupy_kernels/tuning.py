"""Coordinate descent on rounded matrices: each block's scale, and then each code, with all the others held.

Error feedback decides a column before the later ones are known. Here every choice is made again, and none can raise
the error that the Hessian measures. Matrices are [B, K, N], in NumPy or CuPy.
"""

from __future__ import annotations

import numpy as np

from onnx_qmoe.cupy_kernels.arrays import Array
from onnx_qmoe.cupy_kernels.cuda.source import PANEL
from onnx_qmoe.cupy_kernels.feedback import WIDE_PANEL, Sweep, round_columns, take_errors
from onnx_qmoe.cupy_kernels.grids.integer import IntegerCodec
from onnx_qmoe.cupy_kernels.rounding import Rounded
from onnx_qmoe.cupy_kernels.scheme import Scheme


def tune(weights: Array, rounded: Rounded, hessians: Array, scheme: Scheme, rounds: int) -> None:
    """Improve `rounded` in place."""
    errors, codec = weights - rounded.weights(), scheme.codec
    for _ in range(rounds):
        if isinstance(codec, IntegerCodec):  # the others' scales are too coarse to move
            _tune_scales(errors, rounded, hessians, codec)
        _tune_codes(errors, rounded, hessians, scheme)


def _tune_scales(errors: Array, rounded: Rounded, hessians: Array, codec: IntegerCodec) -> None:
    columns, scales = errors.shape[1], rounded.scaling.scales
    block = columns // scales.shape[1]
    for first in range(0, columns, max(block, WIDE_PANEL)):
        wide = slice(first, min(first + max(block, WIDE_PANEL), columns))
        pulls = hessians[:, wide] @ errors
        for start in range(first, wide.stop, block):
            some, own = slice(start, start + block), slice(start - first, start - first + block)
            steps, old = rounded.steps[:, some], scales[:, start // block]
            answers = hessians[:, start : wide.stop, some] @ steps
            best = old + (steps * pulls[:, own]).sum(axis=1) / (steps * answers[:, :block]).sum(axis=1)
            new = codec.round_scales(best)
            new = np.where(np.isfinite(new) & (np.sign(new) == np.sign(old)), new, old)
            change = (new - old)[:, None]
            errors[:, some] -= steps * change
            pulls[:, own.start :] -= answers * change
            old[...] = new


def _tune_codes(errors: Array, rounded: Rounded, hessians: Array, scheme: Scheme) -> None:
    """A column's best value is its present one plus its share of all errors, which is a sweep of feedback again."""
    count, columns, _ = errors.shape
    shares = hessians / hessians.diagonal(axis1=1, axis2=2)[:, :, None]
    blocks = np.tile(np.arange(columns, like=errors) // (scheme.block or columns), (count, 1))
    targets, changes = rounded.steps, rounded.weights()
    sweep = Sweep(targets, changes, shares, blocks, rounded.scaling, scheme)
    for wide_first in reversed(range(0, columns, WIDE_PANEL)):
        wide = slice(wide_first, min(wide_first + WIDE_PANEL, columns))
        targets[:, wide] = changes[:, wide] + shares[:, wide] @ errors
        for first in reversed(range(wide_first, wide.stop, PANEL)):
            take_errors(sweep, first, first + PANEL, wide.stop)
            round_columns(sweep, first)
        errors[:, wide] += changes[:, wide]
