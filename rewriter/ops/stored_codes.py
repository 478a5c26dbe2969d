"""Weights that are codes with scales already, moved into a scheme that holds them without rounding."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from onnx_qmoe.cupy_kernels.arrays import E4M3, Packed, Shape, pack_bits
from onnx_qmoe.cupy_kernels.layout import pack
from onnx_qmoe.cupy_kernels.scheme import Scheme
from onnx_qmoe.io.arrays import as_stored, is_coded, read_coded, read_numbers, read_tiles, span, tile_starts
from onnx_qmoe.io.codes import Coding, coding_of
from onnx_qmoe.rules.graph.views import Weight
from onnx_qmoe.targets.formats import FORMATS, Format, Precision

_LARGEST_E4M3_POWER = 256


class StoredGrid(NamedTuple):
    """The narrowest format that holds some weights as they are."""

    format: Format
    block: int | None  # None: one scale a row
    zero_points: bool

    @property
    def precision(self) -> Precision:
        return Precision(self.format, self.block, self.zero_points)

    def fits(self, precision: Precision) -> bool:
        """Whether the precision holds such weights without rounding."""
        own, other = self.format, precision.format
        if not own.codec.is_integer:  # a power of two for 32 weights is also one for each 16 of them
            return other.grid == own.grid or (own.grid, other.grid) == ("mxfp4", "nvfp4")
        if not other.codec.is_integer or not other.codec.signed_scales or other.bits < own.bits:
            return False
        if self.zero_points and not precision.zero_points and other.bits == own.bits:
            return False
        if self.block is None:
            return True
        return precision.block is not None and self.block % precision.block == 0


def source_coding(weight: Weight) -> Coding | None:
    """Return how a matrix is stored, if it is quantized."""
    stored = as_stored(weight)
    if not is_coded(stored):
        return None
    return coding_of(stored.values.tensor)


def stored_grid(weights: Iterable[Weight]) -> StoredGrid | None:
    """Find the format of [N, K] weights that are all codes with blocks along K, or else return None.

    It reads only zero points, until one is off centre.
    """
    formats, block, zero_points = set[Format](), 0, False
    for weight in map(as_stored, weights):
        coding = source_coding(weight)
        if coding is None or coding.name not in FORMATS or FORMATS[coding.name].codec.has_tiles:
            return None
        if weight.zero is not None and weight.zero.tensor.dtype.is_floating_point():
            return None
        formats.add(FORMATS[coding.name])
        block = math.gcd(block, int(np.gcd.reduce(np.flatnonzero(tile_starts(weight, 1)))))
        zero_points = zero_points or (coding.is_integer and not _is_centred(weight, coding))
    widest = max(formats, key=lambda each: each.bits)
    if len({each.grid for each in formats}) > 1:
        return None
    if widest.codec.is_integer:
        return StoredGrid(widest, block or None, zero_points)
    if block % (widest.default_block or 1):
        return None
    return StoredGrid(widest, widest.default_block, False)


def _is_centred(weight: Weight, coding: Coding) -> bool:
    middle = coding.values.min() + len(coding.values) // 2
    if weight.zero is None:
        return middle == 0
    return bool((read_tiles(weight).zeros == middle).all())


def global_scale(weight: Weight) -> float:
    """Return the product of the scales that cover the whole matrix."""
    constants = [view for view in as_stored(weight).scales if len(span(view)) == 1]
    return math.prod(float(read_numbers(view.taken(0, 0).taken(0, slice(1)))[0]) for view in constants)


def packed_as_stored(parts: Sequence[Weight], shape: Shape, scheme: Scheme) -> Packed:
    """Pack one matrix's parts, with the codes that they have, in a scheme that their `StoredGrid` fits."""
    (rows, columns), codec = shape, scheme.codec
    block, parts = scheme.block or columns, list(map(as_stored, parts))
    codes = np.full(shape, codec.zero_code, np.uint8)
    zeros = np.full((rows, columns // block), codec.zero_code, np.uint8)
    scales = np.zeros(zeros.shape, np.float32)
    for number, part in enumerate(parts):
        coded, (height, width) = read_coded(part), part.shape
        own_rows, tiles = scheme.rows_of_part(number, len(parts), rows), np.ix_(coded.rows, coded.columns[::block])
        scales[own_rows][:height, : tiles[1].size] = coded.scales[tiles]
        own = coded.codes
        if codec.is_integer:
            lowest = coded.values.min()
            own = own ^ np.uint8(coded.values.argmin())  # from two's complement, if they are in that
            zero = np.full((height, tiles[1].size), -lowest, np.int16)
            if coded.zeros.size:
                zero += coded.zeros[tiles].astype(np.int16)
            if scheme.zero_points:
                zeros[own_rows][:height, : zero.shape[1]] = zero
                codes[own_rows][:height] = zeros[own_rows][:height].repeat(block, axis=1)
            elif (zero != codec.zero_code).any():
                own = own + (codec.zero_code - zero).repeat(block, axis=1)[:, :width]
        codes[own_rows][:height, :width] = own
    if not codec.is_integer:
        return Packed(pack(codes, scheme)[None], **_fp4_scales(parts, scales, scheme))
    with np.errstate(over="ignore"):
        narrowed = scales.astype(scheme.scale_type)
    zero_points = None
    if scheme.zero_points:
        zero_points = pack_bits(zeros, scheme.bits)[None]
    return Packed(pack(codes, scheme)[None], narrowed[None], zero_points)


def _fp4_scales(parts: Sequence[Weight], scales: np.ndarray, scheme: Scheme) -> dict[str, np.ndarray]:
    """Split scales into one for the matrix and a byte for each block. The parts must share the former."""
    _, dtype = scheme.codec.scale_specs(1, (1, scheme.block or 1))["scales"]
    shared, coding = max(map(global_scale, parts)), source_coding(parts[0])
    if dtype != E4M3:
        scales = np.maximum(scales, 2.0**-100)  # e8m0 has no zero
    elif coding is not None and coding.name != "nvfp4":
        shared = float(scales.max()) / _LARGEST_E4M3_POWER
    with np.errstate(all="ignore"):
        return {"scales": (scales / (shared or 1)).astype(dtype)[None], "global_scales": np.array([shared], np.float32)}
