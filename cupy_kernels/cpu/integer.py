"""integer.cu in NumPy. Blocks run down the columns of [..., block, count], so that every reduction adds whole rows.

Calibration runs the same functions on CuPy arrays.
"""

from __future__ import annotations

import numpy as np

from onnx_qmoe.cupy_kernels.scheme import BFLOAT16, SMALLEST_SCALE, Array, Scheme

F = np.float32


def _at_least(values: Array, floor: float) -> Array:
    return np.copysign(np.maximum(np.abs(values), F(floor)), values)


def _zero_point(low: Array, ratio: Array, reach: float, scheme: Scheme) -> Array:
    """The code of 0 that clips both ends of the block alike."""
    if not scheme.zero_points:
        return F(scheme.middle_code)
    return np.clip(np.rint(-low * ratio - (F(reach) - F(scheme.top_code)) * F(0.5)), 0, scheme.top_code)


def to_steps(blocks: Array, ratio: Array, zero: Array, scheme: Scheme, out: Array = None) -> Array:
    """Each weight as a whole number of steps from the zero point."""
    steps = np.multiply(blocks, ratio, out=out)
    np.rint(steps, out=steps)
    return steps.clip(-zero, F(scheme.top_code) - zero, out=steps)


def block_sums(left: Array, right: Array, importance: Array) -> Array:
    """Of the products within each block. `importance` is [..., 1, block], or None."""
    if importance is not None:
        return (importance @ (left * right))[..., 0, :]
    if isinstance(left, np.ndarray):
        return np.einsum("...ij,...ij->...j", left, right)
    return (left * right).sum(axis=-2)


def _over_block(values: Array) -> Array:
    return values[..., None, :] if values.ndim else values


def choose_scales(
    blocks: Array, scheme: Scheme, importance: Array = None, unshrunk: bool = False
) -> tuple[Array, Array]:
    """The stored scale, as float32, and the zero point of each column of `blocks`.

    The search minimises the squared error, weighted by `importance` if that is given. A least-squares scale
    shrinks every block by its squared error, which adds up over a model's layers; `unshrunk` undoes that.
    """
    low, high = np.minimum(blocks.min(axis=-2), F(0)), np.maximum(blocks.max(axis=-2), F(0))
    if scheme.zero_points:
        extent = high - low
    elif scheme.signed_scales:
        extent = -np.where(high > -low, high, low)
    else:
        extent = np.maximum(-low, high * F(scheme.middle_code / (scheme.middle_code - 1)))
    empty, spoilt = extent == 0, ~(np.isfinite(low) & np.isfinite(high))
    extent = _at_least(extent, SMALLEST_SCALE)
    per_extent = F(1) / extent
    scale = extent * F(1 / scheme.nominal_reach)
    zero = _zero_point(low, per_extent * F(scheme.nominal_reach), scheme.nominal_reach, scheme)
    if scheme.search:
        best = np.full_like(extent, -np.inf)
        steps = np.empty_like(blocks)
        for reach in scheme.candidates:
            ratio = per_extent * F(reach)
            candidate_zero = _zero_point(low, ratio, reach, scheme)
            to_steps(blocks, _over_block(ratio), _over_block(candidate_zero), scheme, steps)
            if scheme.bits == 8:  # the candidates differ by less than float32 resolves, so sum what is left instead
                residual = blocks * _over_block(ratio) - steps
                overlap = block_sums(steps, residual, importance)
                correction = overlap / block_sums(steps, steps, importance)
                merit = (overlap * correction - block_sums(residual, residual, importance)) / F(reach**2)
                refit = (1 + correction) / ratio
            else:
                overlap = block_sums(steps, blocks, importance)
                refit = overlap / block_sums(steps, steps, importance)
                merit = (overlap * per_extent) * (refit * per_extent)
            better = merit > best
            best, scale = np.where(better, merit, best), np.where(better, refit, scale)
            if scheme.zero_points:
                zero = np.where(better, candidate_zero, zero)
        if unshrunk and scheme.bits < 8:
            np.multiply(blocks, _over_block(per_extent), out=steps)
            scale = np.where(best > 0, scale * (block_sums(steps, steps, importance) / best), scale)
    return store_scales(np.where(spoilt, F("nan"), scale), empty, scheme), zero


def store_scales(scale: Array, empty: Array, scheme: Scheme) -> Array:
    """Round to the scale's type. Only an all-zero block gets 0, so that an underflow shows."""
    stored = _at_least(scale, scheme.smallest_scale)
    if scheme.scale_type == BFLOAT16:  # by hand, since CuPy may lack the type
        bits = stored.view(np.uint32)
        stored = np.where(np.isnan(stored), stored, ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).view(F))
    else:
        stored = stored.astype(scheme.scale_type).astype(F)
    return np.where(empty, F(0), stored)


def reciprocal(scale: Array) -> Array:
    return np.where(scale == 0, F(0), F(1) / np.where(scale == 0, F(1), scale))


def quantize_blocks(blocks: np.ndarray, scheme: Scheme) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Codes in the shape of `blocks`, which is overwritten, and each column's scale and zero point."""
    scale, zero = choose_scales(blocks, scheme, unshrunk=True)
    steps = to_steps(blocks, reciprocal(scale), zero, scheme, blocks)
    steps += zero
    return steps.astype(np.uint8), scale.astype(scheme.scale_type), np.asarray(zero).astype(np.uint8)
