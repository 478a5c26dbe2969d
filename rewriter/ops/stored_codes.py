"""Weights that are integers with scales already, moved into a scheme that holds them without rounding."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_qmoe.cupy_kernels.arrays import Packed, Shape, pack_bits
from onnx_qmoe.cupy_kernels.layout import pack
from onnx_qmoe.cupy_kernels.scheme import Scheme
from onnx_qmoe.io.arrays import read_view
from onnx_qmoe.rules.graph.views import View, Weight, listed
from onnx_qmoe.targets.formats import FORMATS, Precision


class StoredGrid(NamedTuple):
    """The narrowest integer format that holds some weights as they are."""

    bits: int
    block: int | None  # None: one scale a row
    zero_points: bool

    @property
    def precision(self) -> Precision:
        return Precision(FORMATS[f"int{self.bits}"], self.block, self.zero_points)

    def fits(self, precision: Precision) -> bool:
        """Whether the precision holds such weights without rounding."""
        bits, codec = precision.format.bits, precision.format.codec
        if not codec.is_integer or not codec.signed_scales or bits < self.bits:
            return False
        if self.zero_points and not precision.zero_points and bits == self.bits:
            return False
        if self.block is None:
            return True
        return precision.block is not None and self.block % precision.block == 0


def stored_grid(weights: Iterable[Weight]) -> StoredGrid | None:
    """Find the format of weights that are all [N, K] integers with blocks along K, or else return None.

    It reads only zero points, until one is off centre.
    """
    bits, block, zero_points = 0, 0, False
    runs: dict[int, tuple[object, int]] = {}  # the experts share their axes
    for weight in weights:
        dtype, zero = weight.values.tensor.dtype, weight.zero
        if not dtype.is_integer() or dtype.bitwidth > 8 or not weight.scales:
            return None
        if zero is not None and zero.tensor.dtype.is_floating_point():
            return None
        for axis in (view.axes[1] for view in weight.views[1:]):
            if id(axis) not in runs:
                runs[id(axis)] = axis, int(np.gcd.reduce(np.flatnonzero(np.diff(listed(axis))) + 1))
            block = math.gcd(block, runs[id(axis)][1])
        bits = max(bits, dtype.bitwidth)
        zero_points = zero_points or not _is_centred(weight)
    return StoredGrid(bits, block or None, zero_points)


def _unsigned_offset(dtype: ir.DataType) -> int:
    """Return what must be added to integers of this type to make unsigned codes of them."""
    if dtype.is_signed():
        return 1 << (dtype.bitwidth - 1)
    return 0


def _is_centred(weight: Weight) -> bool:
    dtype, zero = weight.values.tensor.dtype, weight.zero
    middle = (1 << (dtype.bitwidth - 1)) - _unsigned_offset(dtype)
    if zero is None:
        return middle == 0
    if zero.tensor.size == 1:
        zero = View.of(zero.tensor)  # without its broadcast
    return bool((read_view(zero).astype(np.int16) == middle).all())


def packed_as_stored(parts: Sequence[Weight], shape: Shape, scheme: Scheme) -> Packed:
    """Pack one matrix's parts, with the codes that they have, in a scheme that their `StoredGrid` fits."""
    rows, columns = shape
    block = scheme.block or columns
    codes = np.full(shape, scheme.middle_code, np.uint8)
    zeros = np.full((rows, columns // block), scheme.middle_code, np.uint8)
    scales = np.zeros(zeros.shape, np.float32)
    for number, part in enumerate(parts):
        height, width = part.shape
        own_rows, starts = scheme.rows_of_part(number, len(parts), rows), np.arange(0, width, block)
        unsigned = _unsigned_offset(part.values.tensor.dtype)
        zero = np.full((height, len(starts)), unsigned, np.int16)
        if part.zero is not None:
            zero += read_view(part.zero.taken(1, starts)).astype(np.int16)
        values = read_view(part.values).astype(np.int16) + np.int16(unsigned)
        if scheme.zero_points:
            zeros[own_rows][:height, : len(starts)] = zero
        elif (zero != scheme.middle_code).any():
            values += (scheme.middle_code - zero).repeat(block, axis=1)[:, :width]
        codes[own_rows][:height] = zeros[own_rows][:height].repeat(block, axis=1)
        codes[own_rows][:height, :width] = values
        factors = [read_view(view.taken(1, starts)).astype(np.float32) for view in part.scales]
        scales[own_rows][:height, : len(starts)] = math.prod(factors)
    with np.errstate(over="ignore"):
        narrowed = scales.astype(scheme.scale_type)
    zero_points = None
    if scheme.zero_points:
        zero_points = pack_bits(zeros, scheme.bits)[None]
    return Packed(pack(codes, scheme)[None], narrowed[None], zero_points)
