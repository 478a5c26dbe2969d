"""What a quantizer is asked for and what it returns; the kernels and the twin share every constant here."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, Protocol, TypeAlias

import ml_dtypes
import numpy as np

Array: TypeAlias = Any  # a NumPy or a CuPy array
Grid: TypeAlias = Literal["int", "mxfp4", "nvfp4", "fp8"]
Layout: TypeAlias = Literal["raw", "sm80", "n-packed"]
Shape: TypeAlias = tuple[int, int]
# One output matrix: a single [N, K] array, or a gate and an up array whose rows it combines.
Parts: TypeAlias = Sequence[Array]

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

# For each width: how many candidates lie below the nominal reach, their spacing, and the spacing above it.
_SEARCH_SPACING = {2: (3, 0.2, 0.25), 3: (3, 1 / 3, 0.25), 4: (3, 1 / 3, 0.3), 8: (6, 1.0, 0.3)}
# A longer block has a rarer peak, so clipping more of it pays.
_CLIPPING_BY_BLOCK = {16: 0.8, 32: 1.0, 64: 1.3, 128: 1.8, 256: 2.4, None: 5.0}


@dataclasses.dataclass(frozen=True)
class Scheme:
    """How one weight tensor is stored. Blocks run along K; fp8's are square."""

    grid: Grid = "int"
    bits: int = 4
    block: int | None = 32  # None: one scale a row, or for fp8 one a matrix
    zero_points: bool = False
    search: bool = True
    scale_type: np.dtype = FLOAT16
    layout: Layout = "raw"
    interleave: bool = True  # gate and up rows alternate; otherwise up follows gate

    @property
    def top_code(self) -> int:
        return 2**self.bits - 1

    @property
    def middle_code(self) -> int:
        return 2 ** (self.bits - 1)

    @property
    def signed_scales(self) -> bool:
        """A negative scale gives the peak the longer side of the grid. The operator forbids it for int3."""
        return not self.zero_points and self.bits != 3

    @property
    def smallest_scale(self) -> float:
        return 2.0**-24 if self.scale_type == FLOAT16 else SMALLEST_SCALE

    @property
    def needs_whole_matrix(self) -> bool:
        """Whether rows depend on each other, so that a matrix cannot be quantized in pieces."""
        return self.grid in ("nvfp4", "fp8") or self.layout == "n-packed"

    @property
    def can_be_cut(self) -> bool:
        """Whether some rows of a matrix are a matrix of the same scheme, with the same parts."""
        return self.interleave and not self.needs_whole_matrix

    @property
    def nominal_reach(self) -> int:
        """How many integer steps a block's extent covers with no search."""
        return self.top_code if self.zero_points else self.middle_code

    @property
    def candidates(self) -> tuple[float, ...]:
        """What the search tries: reaches for int, offsets of the scale's code for fp4, scale factors for fp8."""
        if self.grid == "mxfp4":
            return (0, -1) if self.search else (0,)
        if self.grid == "nvfp4":
            return (0, -2, -1, 1, 2, 3, 4, 5) if self.search else (0,)
        if self.grid == "fp8":
            return tuple(2 ** (step / 8) for step in range(8 if self.search else 1))
        below, down, up = _SEARCH_SPACING[self.bits]
        up *= _CLIPPING_BY_BLOCK[self.block]
        if self.zero_points:  # both ends clip
            below, down, up = 2, down, up * 1.5
        offsets = [step * (down if step < 0 else up) for step in range(-below, 8 - below)]
        # The odd factor keeps 16-bit weights off exact rounding ties, where the GPU and NumPy would differ.
        return tuple((self.nominal_reach + offset) * 1.00003 for offset in offsets)

    def arrays(self, count: int, shape: Shape) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
        """The shape and type of each array of a `Packed` that holds `count` matrices."""
        rows, columns = shape
        byte = np.dtype(np.uint8)
        code_shape = (columns, rows // 2) if self.layout == "n-packed" else (rows, columns * self.bits // 8)
        arrays: dict[str, tuple[tuple[int, ...], np.dtype]] = {"codes": ((count, *code_shape), byte)}
        if self.grid == "fp8":
            if self.block is None:
                return arrays | {"global_scales": ((count,), FLOAT32)}
            return arrays | {"scales": ((count, -(-rows // self.block), -(-columns // self.block)), FLOAT32)}
        blocks = columns // (self.block or columns)
        scale_type = {"int": self.scale_type, "mxfp4": E8M0, "nvfp4": E4M3}[self.grid]
        arrays["scales"] = ((count, rows, blocks), scale_type)
        if self.zero_points:
            arrays["zero_points"] = ((count, rows, -(-blocks * self.bits // 8)), byte)
        if self.grid != "int":
            arrays["global_scales"] = ((count,), FLOAT32)
        return arrays

    def nbytes(self, count: int, shape: Shape) -> int:
        return sum(math.prod(dims) * dtype.itemsize for dims, dtype in self.arrays(count, shape).values())

    def rows_of_part(self, part: int, parts: int, rows: int) -> slice:
        """Which of an output matrix's rows one of its parts fills."""
        if self.interleave:
            return slice(part, rows, parts)
        return slice(part * rows // parts, (part + 1) * rows // parts, 1)


@dataclasses.dataclass(frozen=True)
class Packed:
    """Quantized matrices. A weight that is not finite, or too large for the scale's type, spoils its scale."""

    codes: Array
    scales: Array | None = None
    zero_points: Array | None = None
    global_scales: Array | None = None

    def arrays(self) -> dict[str, Array]:
        return {name: array for name, array in vars(self).items() if array is not None}


class Staging(Protocol):
    def staging(self, size: int) -> np.ndarray:
        """Bytes to read the weights into; they stay valid until the next call."""


class Encoder(Staging, Protocol):
    """One thread's quantizer. Encoders that run side by side overlap reading, transfers, kernels and writing."""

    def quantize(self, matrices: Sequence[Parts], shape: Shape, scheme: Scheme) -> Packed:
        """Quantize views of the staging bytes, zero-padded to `shape`. The result is valid until the next call."""


class Decoder(Staging, Protocol):
    """One thread's reader of stored weights. It shares no arithmetic with the encoders, which it checks."""

    def active(self) -> AbstractContextManager[None]:
        """The block in which its arrays are made and used."""

    def to_device(self, array: np.ndarray) -> Array: ...

    def compare(
        self, originals: Sequence[Parts], packed: Packed, shape: Shape, scheme: Scheme
    ) -> tuple[Array, np.ndarray]:
        """The decoded [count, N, K] weights, and three sums for each row, from views of the staging bytes.

        The sums are the original's squares, the difference's squares, and the products of the two.
        """
