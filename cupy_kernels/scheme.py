"""What a quantizer is asked for and what it returns."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol, TypeAlias

import numpy as np

from onnx_qmoe.cupy_kernels.arrays import (
    BFLOAT16,
    BYTE,
    CACHED_WEIGHTS,
    E4M3,
    FLOAT16,
    FLOAT32,
    GROUP,
    SOURCE_TYPES,
    Array,
    Layout,
    Packed,
    Shape,
    Specs,
    to_host,
)
from onnx_qmoe.cupy_kernels.grids import GRIDS
from onnx_qmoe.cupy_kernels.grids.codec import BlockCodec, Codec

__all__ = [
    "BFLOAT16", "CACHED_WEIGHTS", "E4M3", "FLOAT16", "FLOAT32", "GROUP", "SOURCE_TYPES",
    "Array", "Decoder", "Encoder", "Layout", "Packed", "Parts", "Scheme", "Shape", "Staging", "to_host",
]  # fmt: skip

# One output matrix: a single [N, K] array, or a gate and an up array whose rows it combines.
Parts: TypeAlias = Sequence[Array]


@dataclasses.dataclass(frozen=True)
class Scheme:
    """How one weight tensor is stored."""

    grid: str = "int"  # a key of GRIDS; ask `codec` for its properties
    bits: int = 4
    block: int | None = 32  # along K, or the side of a tile; None for one scale a row, or a matrix if there are tiles
    zero_points: bool = False
    search: bool = True
    scale_type: np.dtype = FLOAT16
    layout: Layout = "raw"
    interleave: bool = True  # gate and up rows alternate; otherwise up follows gate

    @property
    def codec(self) -> Codec:
        return GRIDS[self.grid](self.bits, self.block, self.zero_points, self.search, self.scale_type)

    @property
    def middle_code(self) -> int:
        return 2 ** (self.bits - 1)

    @property
    def needs_whole_matrix(self) -> bool:
        """Whether rows depend on each other, so that a matrix cannot be quantized in pieces."""
        return self.codec.scales_whole_matrix or self.layout == "n-packed"

    @property
    def can_be_cut(self) -> bool:
        """Whether some rows of a matrix are a matrix of the same scheme, with the same parts."""
        return self.interleave and not self.needs_whole_matrix

    def arrays(self, count: int, shape: Shape) -> Specs:
        """Describe each array of a `Packed` that holds `count` matrices."""
        rows, columns = shape
        if self.layout == "n-packed":
            rows, columns = columns, rows
        return {"codes": ((count, rows, columns * self.bits // 8), BYTE), **self.codec.scale_specs(count, shape)}

    def nbytes(self, count: int, shape: Shape) -> int:
        return sum(math.prod(dims) * dtype.itemsize for dims, dtype in self.arrays(count, shape).values())

    def rows_of_part(self, part: int, parts: int, rows: int) -> slice:
        """Select the rows of an output matrix that one of its parts fills."""
        if self.interleave:
            return slice(part, rows, parts)
        return slice(part * rows // parts, (part + 1) * rows // parts, 1)


def block_codec(scheme: Scheme) -> BlockCodec:
    codec = scheme.codec
    assert isinstance(codec, BlockCodec), "only scales within a row can be calibrated"
    return codec


class Staging(Protocol):
    takes_codes: bool  # whether a part may be a `Coded` of views of its bytes, which it then decodes

    def staging(self, size: int) -> np.ndarray:
        """Return bytes to read the weights into; they stay valid until the next call."""


class Encoder(Staging, Protocol):
    """One thread's quantizer. Encoders that run side by side overlap reading, transfers, kernels and writing."""

    def quantize(self, matrices: Sequence[Parts], shape: Shape, scheme: Scheme) -> Packed:
        """Quantize views of the staging bytes, zero-padded to `shape`. The result is valid until the next call."""


class Decoder(Staging, Protocol):
    """One thread's reader of stored weights. It shares no arithmetic with the encoders, which it checks."""

    def active(self) -> AbstractContextManager[None]:
        """Enter the device, stream and memory pool in which its arrays are made and used."""

    def to_device(self, array: np.ndarray) -> Array: ...

    def compare(
        self, originals: Sequence[Parts], packed: Packed, shape: Shape, scheme: Scheme
    ) -> tuple[Array, np.ndarray]:
        """Decode [count, N, K] weights, and compare each row with originals that are views of the staging bytes.

        A row gets three sums: of the original's squares, the difference's squares, and the products of the two.
        """
