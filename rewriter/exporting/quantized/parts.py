"""What the formats share: finding a weight's tensors, and laying its scales over its codes."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import onnx_ir as ir

from onnx_qmoe.cupy_kernels.arrays import E8M0, values_of
from onnx_qmoe.io.codes import Codes, Coding
from onnx_qmoe.io.lazy import Joined
from onnx_qmoe.rules.graph.views import View

Settings = Mapping[str, Any]
E2M1 = values_of(ml_dtypes.float4_e2m1fn, 4)
MXFP4, NVFP4 = Coding("mxfp4", E2M1), Coding("nvfp4", E2M1)
_POWERS = Coding("e8m0", values_of(E8M0))
_INTEGERS = {bits: Coding(f"int{bits}", np.arange(1 << bits, dtype=np.float32)) for bits in range(1, 9)}
_CENTRED = {bits: dataclasses.replace(each, values=each.values - 2 ** (bits - 1)) for bits, each in _INTEGERS.items()}


class Announced(NamedTuple):
    """The grid that a config leads us to expect, by which sizes are estimated before the download."""

    coding: Coding
    block: int | None
    has_zero_points: bool = False


@dataclasses.dataclass
class Tensors:
    """A checkpoint's tensors that no format has taken yet."""

    left: dict[str, ir.TensorProtocol]

    def take(self, *names: str) -> ir.TensorProtocol | None:
        """Takes the first of these that there is."""
        for name in filter(self.left.__contains__, names):
            return self.left.pop(name)
        return None

    def need(self, *names: str) -> ir.TensorProtocol:
        tensor = self.take(*names)
        if tensor is None:
            raise ValueError(f"'{names[0]}' is missing")
        return tensor


def integers(bits: int, is_centred: bool = False) -> Coding:
    if bits not in _INTEGERS:
        raise ValueError(f"its shapes give codes of {bits} bits")
    return (_CENTRED if is_centred else _INTEGERS)[bits]


def along_rows(packed: ir.TensorProtocol, coding: Coding, count: int | None = None) -> View:
    """Returns codes that are packed along the last axis: all, or the first `count` of each row."""
    *outer, words = packed.shape.numpy()
    width, spare_bits = divmod(words * packed.dtype.bitwidth, coding.bits)
    if spare_bits or (count or 0) > width:
        raise ValueError(f"the rows of '{packed.name}' do not hold its codes")
    return View.of(Codes(packed, coding, (*outer, width))).taken(len(outer), slice(count))


def along_columns(packed: ir.TensorProtocol, coding: Coding, count: int | None = None) -> View:
    """Returns codes that are packed along the last axis but one, with those two axes swapped."""
    words = swapped(View.of(packed))
    return along_rows(Joined([words], words.shape), coding, count)


def swapped(view: View) -> View:
    rank = len(view.shape)
    return view.transposed([*range(rank - 2), rank - 1, rank - 2])


def scale_numbers(scales: ir.TensorProtocol) -> View:
    """Returns scales as numbers. Plain bytes are e8m0's powers of two."""
    if scales.dtype == ir.DataType.UINT8:
        return View.of(Codes(scales, _POWERS, scales.shape.numpy()))
    return View.of(scales)


def over_blocks(factors: View, shape: Sequence[int], blocks: Collection[int] = ()) -> View:
    """Repeats each scale or zero point over its block. Only the config's `blocks` may end short."""
    own = factors.shape
    if len(own) == 2 * len(shape):  # with an axis of 1 for the inside of each block
        own = own[::2]
    if len(own) < len(shape):
        if shape[-1] == shape[-2] and own[-1:] == (shape[-1],) and len(shape) > 2:
            raise ValueError("its scales may run along either side of its square matrices")
        own = (*own, *[1] * (len(shape) - len(own)))
        if len(shape) > 2 and own[-2] == shape[-1] != shape[-2]:
            own = (*own[:-2], 1, own[-2])
    sizes = [_block(size, count, blocks) for size, count in zip(shape, own, strict=True)]
    return factors.reshaped(own).spread(shape, sizes)


def _block(size: int, count: int, named: Collection[int]) -> int:
    if count in (1, size):
        return size // count
    fitting = {block for block in named if block > 0 and -(-size // block) == count}
    if len(fitting) == 1:
        return fitting.pop()
    if fitting or size % count:
        raise ValueError(f"its {count} scales along {size} weights leave the block's size open")
    return size // count
