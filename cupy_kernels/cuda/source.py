"""The CUDA source of one kernel variant. Needs no CuPy, so a machine without a GPU can compile it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from importlib import resources

import numpy as np

from onnx_qmoe.cupy_kernels.scheme import GROUP, SOURCE_TYPES, Scheme

OPTIONS = ("--std=c++17",)
THREADS = 256
PANEL = GROUP  # columns that one launch of the feedback kernel rounds
_LONGEST_SHORT_ROW = 1024


def text_of(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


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
        scheme, threads_a_row = self.scheme, 8
        if scheme.grid == "int" and self.transposed and scheme.block:
            threads_a_row = max(4, scheme.block // GROUP)  # tall, so that it reads whole cache lines
        elif scheme.grid == "int" and not self.transposed and self.long_rows:
            threads_a_row = 32  # few rows, so that they are still in the cache when their scale is known
        return THREADS // threads_a_row, GROUP * threads_a_row

    @property
    def resident_tiles(self) -> int:
        """How many thread blocks a multiprocessor should hold, which caps their registers."""
        if self.scheme.block is None:
            return 3
        return 4 if self.scheme.search or self.scheme.zero_points else 5

    def source(self) -> str:
        scheme = self.scheme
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
            "CANDIDATE_COUNT": len(scheme.candidates),
        }
        if scheme.grid == "int":
            constants["SCALE_TYPE"] = SOURCE_TYPES.index(scheme.scale_type)
            constants["ZERO_POINTS"] = scheme.zero_points
            constants["SIGNED_SCALES"] = scheme.signed_scales
        else:
            constants["GRID"] = ("mxfp4", "nvfp4", "fp8").index(scheme.grid)
        lines = _declarations(constants)
        candidates = ", ".join(f"{float(np.float32(value)).hex()}f" for value in scheme.candidates)
        lines.append(f"#define CANDIDATES {{{candidates}}}")
        lines += map(_file, ("tile.cu", "integer.cu" if scheme.grid == "int" else "minifloat.cu"))
        return "\n".join(lines)


@dataclasses.dataclass(frozen=True)
class FeedbackVariant:
    scheme: Scheme

    def source(self) -> str:
        scheme = self.scheme
        constants = {"THREADS": THREADS, "PANEL": PANEL, "BITS": scheme.bits}
        constants |= {"FP4": scheme.grid != "int", "ZERO_POINTS": scheme.zero_points}
        return "\n".join([*_declarations(constants), _file("feedback.cu")])


def _declarations(constants: Mapping[str, int]) -> list[str]:
    return [f"constexpr int {name} = {int(value)};" for name, value in constants.items()]


def _file(name: str) -> str:
    return f'#line 1 "{name}"\n{text_of(name)}'
