"""What a grid implements."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any, ClassVar, Protocol

import numpy as np

from onnx_qmoe.cupy_kernels.arrays import (
    BYTE,
    CACHED_WEIGHTS,
    FLOAT16,
    Array,
    Layout,
    Packed,
    Shape,
    Specs,
    pack_bits,
    unpack_bits,
)


def cuda_file(path: str) -> str:
    """Read a file below cupy_kernels/, marked so that the compiler's messages name it."""
    text = resources.files("onnx_qmoe.cupy_kernels").joinpath(path).read_text(encoding="utf-8")
    return f'#line 1 "{path}"\n{text}'


class Kernels(Protocol):
    """The compiled kernels of one codec, bound to the matrices that they quantize."""

    specs: Specs

    def empty(self, shape: int | tuple[int, ...], dtype: Any) -> Array: ...

    def zeros(self, shape: int | tuple[int, ...], dtype: Any) -> Array: ...

    def over_tiles(self, name: str, *arrays: Array, whole_rows: bool = False) -> None:
        """Run a kernel with one thread block for each tile of the matrices, or for each band of whole rows."""

    def over_bytes(self, name: str, source: Array, sizes: Sequence[int], out: Array) -> None:
        """Run a kernel with one thread for each byte of `out`."""


@dataclasses.dataclass(frozen=True)
class Codec(abc.ABC):
    """Turns weights into one grid's codes and scales, and back. It knows nothing of how the codes are laid out."""

    bits: int
    block: int | None
    zero_points: bool = False
    search: bool = True
    scale_type: np.dtype = FLOAT16  # unless the grid has a type of its own

    values: ClassVar[np.ndarray]  # of each code, before any zero point and scale
    code_type: ClassVar[np.dtype] = BYTE  # what a model declares the codes as
    is_integer: ClassVar[bool] = False  # evenly spaced values, with scales of the `scale_type`
    has_tiles: ClassVar[bool] = False  # a scale covers a square tile or a matrix, rather than a part of one row
    scales_whole_matrix: ClassVar[bool] = False  # a row's scales depend on other rows

    @property
    def can_be_calibrated(self) -> bool:
        return isinstance(self, BlockCodec)

    @property
    def zero_code(self) -> int:
        """The code of the weight 0 where there are no zero points."""
        return 0

    @property
    def signed_scales(self) -> bool:
        """Whether a scale may be negative."""
        return False

    @property
    def packed_layout(self) -> Layout | None:
        """The layout that the codes can have besides the raw one."""
        return None

    @property
    def column_multiple(self) -> int:
        """What K must be a multiple of, so that no scale covers a partial block."""
        return 1

    @property
    @abc.abstractmethod
    def candidates(self) -> tuple[float, ...]:
        """What the search tries for each scale, in a unit that the grid chooses."""

    @abc.abstractmethod
    def scale_specs(self, count: int, shape: Shape) -> Specs:
        """Describe the arrays, other than the codes, of `count` matrices."""

    @abc.abstractmethod
    def encode(self, matrix: np.ndarray, out: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the [N, K] codes of a float32 matrix, and fill in its scales and zero points in `out`."""

    @abc.abstractmethod
    def decode(self, codes: np.ndarray, packed: Packed) -> np.ndarray:
        """Return the float32 weights of [count, N, K] codes, before any global scale."""

    @abc.abstractmethod
    def cuda_source(self) -> str:
        """Return the kernels that do what `encode` does. They follow cuda/tile.cu."""

    @abc.abstractmethod
    def cuda_constants(self) -> dict[str, int]:
        """Return the constants that `cuda_source` needs beyond those that every grid gets."""

    @abc.abstractmethod
    def launch(self, kernels: Kernels, out: Mapping[str, Array]) -> None:
        """Run the kernels of `cuda_source`, which fill the byte arrays in `out`."""

    def threads_a_row(self, transposed: bool, long_rows: bool) -> int:
        """Choose how many threads of a thread block share one row."""
        return 8


class BlockCodec(Codec):
    """A grid with a scale for each block of a row.

    Blocks run down the columns of [..., block, count] arrays, so that every reduction adds whole rows. Calibration
    calls the methods from `global_scales` on with CuPy arrays too.
    """

    cuda_nearest_step: ClassVar[str]  # `nearest_steps` as a device function for cuda/feedback.cu

    @property
    def column_multiple(self) -> int:
        return self.block or 1

    @property
    @abc.abstractmethod
    def stored_scale_type(self) -> np.dtype: ...

    def scale_specs(self, count: int, shape: Shape) -> Specs:
        rows, columns = shape
        blocks = columns // (self.block or columns)
        specs: Specs = {"scales": ((count, rows, blocks), self.stored_scale_type)}
        if self.zero_points:
            specs["zero_points"] = (count, rows, -(-blocks * self.bits // 8)), BYTE
        return specs

    def encode(self, matrix: np.ndarray, out: Mapping[str, np.ndarray]) -> np.ndarray:
        columns = matrix.shape[1]
        block = self.block or columns
        codes = np.empty(matrix.shape, np.uint8)
        if "global_scales" in out:
            out["global_scales"][...] = self.global_scales(matrix[None])[0]
        step = max(1, CACHED_WEIGHTS // columns)
        for first in range(0, len(matrix), step):
            rows = slice(first, first + step)
            blocks = matrix[rows].reshape(-1, block).T.copy()
            block_codes, scales, zeros = self.encode_blocks(blocks, out.get("global_scales"))
            codes[rows].reshape(-1, block)[...] = block_codes.T
            out["scales"][rows] = scales.reshape(-1, columns // block)
            if self.zero_points:
                out["zero_points"][rows] = pack_bits(zeros.reshape(-1, columns // block), self.bits)
        return codes

    def decode(self, codes: np.ndarray, packed: Packed) -> np.ndarray:
        assert packed.scales is not None
        count, rows, columns = codes.shape
        blocks = self.look_up(codes).reshape(count, rows, -1, self.block or columns)
        if packed.zero_points is not None:
            blocks -= unpack_bits(packed.zero_points, self.bits, blocks.shape[2])[..., None]
        elif self.zero_code:
            blocks -= self.zero_code
        blocks *= packed.scales.astype(np.float32).reshape(*blocks.shape[:3], 1)
        return blocks.reshape(codes.shape)

    def look_up(self, codes: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(self.values[codes])

    @abc.abstractmethod
    def encode_blocks(self, blocks: np.ndarray, global_scale: Array) -> tuple[np.ndarray, np.ndarray, Array]:
        """Return the codes of `blocks`, which may be overwritten, and each block's stored scale and zero point."""

    def global_scales(self, matrices: Array) -> Array:
        """Return the factor that all scales of each matrix share, or None if the grid has none."""
        return None

    @abc.abstractmethod
    def choose_scales(self, blocks: Array, global_scales: Array, importance: Array) -> tuple[Array, Array]:
        """Return each block's float32 scale and zero point that give the least squared error.

        `importance`, [..., 1, block], weights the errors. With None the result is that of `encode_blocks`.
        """

    @abc.abstractmethod
    def nearest_steps(self, weights: Array, ratios: Array, zeros: Array, out: Array = None) -> Array:
        """Round weights to the grid, in units of their scales, whose reciprocals are `ratios`."""

    @abc.abstractmethod
    def codes_of(self, steps: Array, zeros: Array) -> Array:
        """Return the codes of what `nearest_steps` gave."""

    @abc.abstractmethod
    def stored_scales(self, scales: Array, global_scales: Array) -> np.ndarray:
        """Convert [count, N, blocks] scales that `choose_scales` gave to their stored type, on the host."""
