"""Codes to bytes and back, and bytes to weights."""

from __future__ import annotations

import dataclasses

import ml_dtypes
import numpy as np

from onnx_qmoe.cupy_kernels.scheme import E4M3, Array, Packed, Scheme, Shape

E2M1_VALUES = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
E4M3_VALUES = np.arange(256, dtype=np.uint8).view(E4M3).astype(np.float32)

# CUTLASS's SM80 layout is one permutation of these axes: rows interleave every 64 columns, and
# columns follow the order in which a tensor core's threads load them.
_SM80_ORDER = (0, 2, 1, 3, 5, 6, 4)


def _sm80_axes(bits: int, columns: int) -> tuple[int, ...]:
    return (-1, 4, columns // 64, 2, 4, 4, 2) if bits == 4 else (-1, 2, columns // 64, 4, 2, 4, 2)


def pack_bits(codes: Array, bits: int) -> Array:
    """Join the codes of the last axis into bytes, low bits first, with zeros to fill the last byte."""
    if bits == 8:
        return codes
    *leading, count = codes.shape
    if bits == 4 and count % 2 == 0:
        pairs = codes.ravel().view(np.uint16).reshape(*leading, count // 2)
        return (pairs | pairs >> 4).astype(np.uint8)
    eights = np.zeros((*leading, -(-count // 8), 8), np.uint8, like=codes)
    eights.reshape(*leading, -1)[..., :count] = codes
    words: Array = sum(eights[..., place, None].astype(np.uint32) << (bits * place) for place in range(8))
    return words.view(np.uint8)[..., :bits].reshape(*leading, -1)[..., : -(-count * bits // 8)].copy()


def unpack_bits(data: np.ndarray, bits: int, count: int) -> np.ndarray:
    if bits == 8:
        return data[..., :count]
    if bits == 4:
        wide = data.astype("<u2", order="C")
        return ((wide | wide << 4) & 0x0F0F).view(np.uint8)[..., :count]
    planes = np.unpackbits(data, axis=-1, count=count * bits, bitorder="little")
    return np.packbits(planes.reshape(*data.shape[:-1], count, bits), axis=-1, bitorder="little")[..., 0]


def pack(codes: Array, scheme: Scheme) -> Array:
    """[..., N, K] unsigned codes as the scheme's bytes."""
    if scheme.layout == "n-packed":
        codes = codes.swapaxes(-1, -2)
    elif scheme.layout == "sm80":
        codes = codes.reshape(_sm80_axes(scheme.bits, codes.shape[-1])).transpose(_SM80_ORDER).reshape(codes.shape)
    return pack_bits(codes, scheme.bits)


def unpack(data: np.ndarray, shape: Shape, scheme: Scheme) -> np.ndarray:
    """The [count, N, K] codes in the scheme's bytes, whatever shape those are declared with."""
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


def decode(packed: Packed, shape: Shape, scheme: Scheme) -> np.ndarray:
    """The [count, N, K] float32 weights that the operator computes with."""
    rows, columns = shape
    codes = unpack(packed.codes, shape, scheme)
    if scheme.grid == "int":
        weights = codes.astype(np.float32)
    else:
        weights = np.ascontiguousarray((E4M3_VALUES if scheme.grid == "fp8" else E2M1_VALUES)[codes])
    with np.errstate(invalid="ignore", over="ignore"):
        if packed.scales is not None and scheme.grid == "fp8":
            assert scheme.block is not None
            weights *= packed.scales.repeat(scheme.block, 1).repeat(scheme.block, 2)[:, :rows, :columns]
        elif packed.scales is not None:
            blocks = weights.reshape(len(weights), rows, -1, scheme.block or columns)
            if packed.zero_points is not None:
                blocks -= unpack_bits(packed.zero_points, scheme.bits, blocks.shape[2])[..., None]
            elif scheme.grid == "int":
                blocks -= scheme.middle_code
            blocks *= packed.scales.astype(np.float32).reshape(*blocks.shape[:3], 1)
        if packed.global_scales is not None:
            weights *= packed.global_scales.reshape(-1, 1, 1)
    return weights


def largest_magnitudes(bits: Array, dtype: np.dtype) -> Array:
    """The bits of each matrix's largest scale. Magnitudes order as their bits do, with NaN on top."""
    sign = 0 if dtype.itemsize == 1 else 1 << (8 * dtype.itemsize - 1)  # one-byte scales are never negative
    return (bits.reshape(len(bits), -1) & ~bits.dtype.type(sign)).max(axis=1)


def largest_scales(packed: Packed) -> np.ndarray:
    """Of each matrix; NaN if one is spoilt."""
    largest = np.ones(len(packed.codes))
    for scales in (packed.scales, packed.global_scales):
        if scales is not None:
            bits = largest_magnitudes(scales.view(f"u{scales.itemsize}"), scales.dtype)
            with np.errstate(invalid="ignore"):
                largest *= bits.view(scales.dtype).astype(np.float32)
    return largest


def rearranged(packed: Packed, parts: int, old: Scheme, old_shape: Shape, scheme: Scheme, shape: Shape) -> Packed:
    """One matrix with the same codes in another layout, padding and order of its gate and up rows."""
    if scheme.grid == "fp8":
        return packed if packed.scales is None else dataclasses.replace(packed, scales=packed.scales.astype(np.float32))
    rows, columns = shape

    def moved(array: np.ndarray, width: int, fill: np.ndarray | float) -> np.ndarray:
        result = np.empty((rows, width), array.dtype)
        result[...] = fill
        for part in range(parts):
            source = array[old.rows_of_part(part, parts, len(array))]
            result[scheme.rows_of_part(part, parts, rows)][: len(source), : source.shape[1]] = source
        return result

    blocks, old_blocks = (size // (scheme.block or size) for size in (columns, old_shape[1]))
    zero: np.ndarray | float = scheme.middle_code if scheme.grid == "int" else 0
    zero_points = None
    if packed.zero_points is not None:
        loose = moved(unpack_bits(packed.zero_points[0], scheme.bits, old_blocks), blocks, zero)
        zero, zero_points = loose.repeat(columns // blocks, axis=1), pack_bits(loose, scheme.bits)[None]
    codes = pack(moved(unpack(packed.codes, old_shape, old)[0], columns, zero), scheme)
    assert packed.scales is not None
    scales = packed.scales.reshape(old_shape[0], -1)
    if scheme.grid == "int":
        with np.errstate(over="ignore"):
            scales = moved(scales.astype(scheme.scale_type), blocks, 0)
    else:
        scales = moved(scales, blocks, scales.min())
    return Packed(codes[None], scales[None], zero_points, packed.global_scales)
