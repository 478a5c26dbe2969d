"""The codes of quantized weights, and the numbers that they stand for."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_qmoe.cupy_kernels.arrays import unpack_bits, values_of
from onnx_qmoe.io.tensors import Computed, read_bytes


@dataclasses.dataclass(frozen=True, eq=False)
class Coding:
    """How codes lie in bytes, low bits first, and what each is worth before any zero point or scale."""

    name: str  # one of our formats' names, where it is that format
    values: np.ndarray  # float32
    order: tuple[int, ...] = (0,)  # where each code of a word lies in it

    @property
    def bits(self) -> int:
        return len(self.values).bit_length() - 1

    @property
    def is_integer(self) -> bool:
        return self.name == f"int{self.bits}"

    def unpack(self, data: np.ndarray) -> np.ndarray:
        """Returns a byte for each code in whole words."""
        codes = unpack_bits(data, self.bits, len(data) * 8 // self.bits)
        if len(self.order) == 1:
            return codes
        return codes.reshape(-1, len(self.order))[:, self.order].ravel()


@functools.cache
def coding_for(dtype: ir.DataType) -> Coding:
    """Returns that of a type of at most one byte."""
    kind = "int" if dtype.is_integer() else "fp"
    return Coding(f"{kind}{dtype.bitwidth}", values_of(dtype.numpy(), dtype.bitwidth))


class Codes(Computed):
    """A byte for each code in the bytes of another tensor."""

    def __init__(self, packed: ir.TensorProtocol, coding: Coding, shape: Sequence[int]) -> None:
        if math.prod(shape) * coding.bits > 8 * packed.nbytes:
            raise ValueError("it has too few codes for its shape")
        super().__init__(ir.DataType.UINT8, shape, packed.name)
        self.packed, self.coding = packed, coding

    def __reduce__(self) -> tuple[Any, ...]:
        return Codes, (self.packed, self.coding, self.shape.numpy())

    def read_into(self, out: np.ndarray, first: int) -> None:
        bits = self.coding.bits
        if bits == self.packed.dtype.bitwidth == 8:
            read_bytes(self.packed, first, len(out), out)
            return
        word = math.lcm(bits * len(self.coding.order), self.packed.dtype.bitwidth)
        start, stop = first * bits // word, -(-(first + len(out)) * bits // word)
        data = read_bytes(self.packed, start * word // 8, (stop - start) * word // 8)
        out[:] = self.coding.unpack(data)[first - start * word // bits :][: len(out)]


def coding_of(tensor: ir.TensorProtocol) -> Coding | None:
    """Returns None for a tensor of wider numbers."""
    if isinstance(tensor, Codes):
        return tensor.coding
    if tensor.dtype.bitwidth > 8:
        return None
    return coding_for(tensor.dtype)
