"""The CUDA source of one kernel variant. Needs no CuPy, so a machine without a GPU can compile it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import numpy as np

from onnx_qmoe.cupy_kernels.arrays import GROUP, SOURCE_TYPES
from onnx_qmoe.cupy_kernels.grids.codec import cuda_file
from onnx_qmoe.cupy_kernels.grids.integer import IntegerCodec
from onnx_qmoe.cupy_kernels.scheme import Scheme, block_codec

OPTIONS = ("--std=c++17",)
THREADS = 256
PANEL = GROUP  # columns that one launch of the feedback kernel rounds
FACTORED_ROWS = 64  # of a Hessian, that are factorised at a time
_LONGEST_SHORT_ROW = 1024


@dataclasses.dataclass(frozen=True)
class Variant:
    scheme: Scheme
    source_type: np.dtype
    transposed: bool  # whether the source is contiguous along N
    long_rows: bool = False

    @classmethod
    def fitting(cls, scheme: Scheme, source_type: np.dtype, transposed: bool, columns: int) -> Variant:
        return cls(scheme, source_type, transposed, scheme.block is None and columns > _LONGEST_SHORT_ROW)

    @property
    def tile(self) -> tuple[int, int]:
        """The rows and columns that one thread block takes at a time."""
        threads_a_row = self.scheme.codec.threads_a_row(self.transposed, self.long_rows)
        return THREADS // threads_a_row, GROUP * threads_a_row

    @property
    def resident_tiles(self) -> int:
        """How many thread blocks a multiprocessor should hold, which caps their registers."""
        if self.scheme.block is None:
            return 3
        if self.scheme.search or self.scheme.zero_points:
            return 4
        return 5

    def source(self) -> str:
        scheme, codec = self.scheme, self.scheme.codec
        constants = {
            "GROUP": GROUP,
            "THREADS": THREADS,
            "TILE_ROWS": self.tile[0],
            "TILE_COLUMNS": self.tile[1],
            "SOURCE_TYPE": SOURCE_TYPES.index(self.source_type),
            "TRANSPOSED": self.transposed,
            "RESIDENT_TILES": self.resident_tiles,
            "BITS": scheme.bits,
            "BLOCK": scheme.block or 0,
            "SM80": scheme.layout == "sm80",
            "SEARCH": scheme.search,
            "CANDIDATE_COUNT": len(codec.candidates),
        }
        lines = _declarations(constants | codec.cuda_constants())
        return "\n".join([*lines, _candidates(codec.candidates), cuda_file("cuda/tile.cu"), codec.cuda_source()])


@dataclasses.dataclass(frozen=True)
class FeedbackVariant:
    scheme: Scheme

    def source(self) -> str:
        scheme = self.scheme
        constants = {"THREADS": THREADS, "PANEL": PANEL, "BITS": scheme.bits, "ZERO_POINTS": scheme.zero_points}
        return "\n".join(
            [*_declarations(constants), block_codec(scheme).cuda_nearest_step, cuda_file("cuda/feedback.cu")]
        )


@dataclasses.dataclass(frozen=True)
class SearchVariant:
    scheme: Scheme

    def source(self) -> str:
        codec = self.scheme.codec
        assert isinstance(codec, IntegerCodec)
        lines = _declarations({"THREADS": THREADS, "PANEL": PANEL, "BITS": codec.bits} | codec.cuda_constants())
        return "\n".join([*lines, _candidates(codec.weighted_candidates), cuda_file("cuda/search.cu")])


@dataclasses.dataclass(frozen=True)
class FactorVariant:
    def source(self) -> str:
        return "\n".join([*_declarations({"FACTORED_ROWS": FACTORED_ROWS}), cuda_file("cuda/factor.cu")])


AnyVariant: TypeAlias = Variant | FeedbackVariant | SearchVariant | FactorVariant


def _candidates(values: Iterable[float]) -> str:
    listed = ", ".join(f"{float(np.float32(value)).hex()}f" for value in values)
    return f"#define CANDIDATES {{{listed}}}"


def _declarations(constants: Mapping[str, int]) -> list[str]:
    return [f"constexpr int {name} = {int(value)};" for name, value in constants.items()]
