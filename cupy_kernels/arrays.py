"""Array types, bit packing, and helpers that serve NumPy and CuPy alike."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal, TypeAlias

import ml_dtypes
import numpy as np

Array: TypeAlias = Any  # a NumPy or a CuPy array
Layout: TypeAlias = Literal["raw", "sm80", "n-packed"]
Shape: TypeAlias = tuple[int, int]
Specs: TypeAlias = dict[str, tuple[tuple[int, ...], np.dtype]]  # the shape and type of each array of a `Packed`

BYTE = np.dtype(np.uint8)
FLOAT32 = np.dtype(np.float32)
FLOAT16 = np.dtype(np.float16)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)
E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)
SOURCE_TYPES = (FLOAT32, FLOAT16, BFLOAT16)

GROUP = 32  # weights a GPU thread owns; K is always padded to a multiple of it
SMALLEST_SCALE = 2.0**-100  # its reciprocal is still finite
# Weights in one NumPy pass: few enough to stay in cache, enough for threads to spend their time outside the GIL.
CACHED_WEIGHTS = 1 << 17


@dataclasses.dataclass(frozen=True)
class Packed:
    """Quantized matrices. A weight that is not finite, or too large for the scale's type, spoils its scale."""

    codes: Array
    scales: Array | None = None
    zero_points: Array | None = None
    global_scales: Array | None = None

    def arrays(self) -> dict[str, Array]:
        return {name: array for name, array in vars(self).items() if array is not None}


def to_host(array: Array) -> np.ndarray:
    if isinstance(array, np.ndarray):
        return array
    return array.get()


def values_of(dtype: Any, bits: int = 8) -> np.ndarray:
    """Return the float32 value of each code of a type that fits one byte."""
    return np.arange(1 << bits, dtype=np.uint8).view(dtype).astype(np.float32)


def reciprocal(scale: Array) -> Array:
    """Return 1 / scale, and 0 where the scale is 0."""
    zero, one = np.float32(0), np.float32(1)
    return np.where(scale == 0, zero, one / np.where(scale == 0, one, scale))


def block_sums(left: Array, right: Array, importance: Array) -> Array:
    """Sum `left * right` down each column of [..., block, count], weighted by any [..., 1, block] `importance`."""
    if importance is not None:
        return (importance @ (left * right))[..., 0, :]
    if isinstance(left, np.ndarray):
        return np.einsum("...ij,...ij->...j", left, right)
    return (left * right).sum(axis=-2)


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
