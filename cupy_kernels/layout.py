"""Codes to bytes and back, and bytes to weights."""

from __future__ import annotations

import dataclasses

import numpy as np

from onnx_qmoe.cupy_kernels.arrays import Array, Packed, Shape, pack_bits, unpack_bits
from onnx_qmoe.cupy_kernels.scheme import Scheme

# CUTLASS's SM80 layout is one permutation of these axes: rows interleave every 64 columns, and
# columns follow the order in which a tensor core's threads load them.
_SM80_ORDER = (0, 2, 1, 3, 5, 6, 4)
_SM80_COLUMNS = 64


def _sm80_axes(bits: int, columns: int) -> tuple[int, ...]:
    return -1, 16 // bits, columns // _SM80_COLUMNS, bits // 2, 16 // bits, 4, 2


def sm80_multiples(bits: int) -> Shape:
    """Return what N and K must be multiples of in the SM80 layout."""
    return 16 // bits, _SM80_COLUMNS


def pack(codes: Array, scheme: Scheme) -> Array:
    """Lay [..., N, K] unsigned codes out as the scheme's bytes."""
    if scheme.layout == "n-packed":
        codes = codes.swapaxes(-1, -2)
    elif scheme.layout == "sm80":
        codes = codes.reshape(_sm80_axes(scheme.bits, codes.shape[-1])).transpose(_SM80_ORDER).reshape(codes.shape)
    return pack_bits(codes, scheme.bits)


def unpack(data: np.ndarray, shape: Shape, scheme: Scheme) -> np.ndarray:
    """Return the [count, N, K] codes in the scheme's bytes, whatever shape those are declared with."""
    rows, columns = shape
    data = data.view(np.uint8)
    if scheme.layout == "n-packed":
        return unpack_bits(data.reshape(-1, columns, rows // 2), 4, rows).swapaxes(1, 2)
    codes = unpack_bits(data.reshape(-1, rows, columns * scheme.bits // 8), scheme.bits, columns)
    if scheme.layout == "sm80":
        axes = _sm80_axes(scheme.bits, columns)
        stored = codes.reshape([axes[axis] for axis in _SM80_ORDER])
        return stored.transpose(np.argsort(_SM80_ORDER)).reshape(codes.shape)
    return codes


@np.errstate(invalid="ignore", over="ignore")
def decode(packed: Packed, shape: Shape, scheme: Scheme) -> np.ndarray:
    """Return the [count, N, K] float32 weights that the operator computes with."""
    weights = scheme.codec.decode(unpack(packed.codes, shape, scheme), packed)
    if packed.global_scales is not None:
        weights *= packed.global_scales.reshape(-1, 1, 1)
    return weights


def largest_magnitudes(bits: Array, dtype: np.dtype) -> Array:
    """Return the bits of each matrix's largest scale. Magnitudes order as their bits do, with NaN on top."""
    bits = bits.reshape(len(bits), -1)
    if dtype.itemsize > 1:  # one-byte scales are never negative
        bits = bits & ~bits.dtype.type(1 << (8 * dtype.itemsize - 1))
    return bits.max(axis=1)


def largest_scales(packed: Packed) -> np.ndarray:
    """Return the largest scale of each matrix, or NaN where a scale is NaN."""
    largest = np.ones(len(packed.codes))
    for scales in (packed.scales, packed.global_scales):
        if scales is not None:
            bits = largest_magnitudes(scales.view(f"u{scales.itemsize}"), scales.dtype)
            with np.errstate(invalid="ignore"):
                largest *= bits.view(scales.dtype).astype(np.float32)
    return largest


def rearranged(packed: Packed, parts: int, old: Scheme, old_shape: Shape, scheme: Scheme, shape: Shape) -> Packed:
    """Move the codes of one matrix to another layout, padding and order of its gate and up rows."""
    if packed.scales is None:
        return packed
    if scheme.codec.has_tiles:  # these have only the one layout
        return dataclasses.replace(packed, scales=packed.scales.astype(np.float32))
    rows, columns = shape

    def moved(array: np.ndarray, width: int, fill: np.ndarray | float) -> np.ndarray:
        result = np.empty((rows, width), array.dtype)
        result[...] = fill
        for part in range(parts):
            source = array[old.rows_of_part(part, parts, len(array))]
            result[scheme.rows_of_part(part, parts, rows)][: len(source), : source.shape[1]] = source
        return result

    blocks, old_blocks = (size // (scheme.block or size) for size in (columns, old_shape[1]))
    zero: np.ndarray | float = scheme.codec.zero_code
    zero_points = None
    if packed.zero_points is not None:
        loose = moved(unpack_bits(packed.zero_points[0], scheme.bits, old_blocks), blocks, zero)
        zero, zero_points = loose.repeat(columns // blocks, axis=1), pack_bits(loose, scheme.bits)[None]
    codes = pack(moved(unpack(packed.codes, old_shape, old)[0], columns, zero), scheme)
    scales = packed.scales.reshape(old_shape[0], -1)
    if scheme.codec.is_integer:
        with np.errstate(over="ignore"):
            scales = moved(scales.astype(scheme.scale_type), blocks, 0)
    else:
        scales = moved(scales, blocks, scales.min())
    return Packed(codes[None], scales[None], zero_points, packed.global_scales)
