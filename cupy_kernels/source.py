"""The CUDA source of one kernel variant. Needs no CuPy, so a machine without a GPU can compile it."""

from __future__ import annotations

import dataclasses
from importlib import resources

import numpy as np

from onnx_qmoe.cupy_kernels.scheme import SOURCE_TYPES, Scheme

OPTIONS = ("--std=c++17",)
TILE_ROWS, TILE_COLUMNS, THREADS = 32, 256, 256  # as in tile.cu


@dataclasses.dataclass(frozen=True)
class Variant:
    scheme: Scheme
    source_type: np.dtype
    transposed: bool  # whether the source is contiguous along N

    @property
    def resident_tiles(self) -> int:
        """How many thread blocks a multiprocessor should hold, which caps their registers."""
        if self.scheme.search or self.scheme.zero_points:
            return 4
        return 2 if self.scheme.block is None else 5

    def source(self) -> str:
        scheme = self.scheme
        constants = {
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
        lines = [f"constexpr int {name} = {int(value)};" for name, value in constants.items()]
        candidates = ", ".join(f"{float(np.float32(value)).hex()}f" for value in scheme.candidates)
        lines.append(f"#define CANDIDATES {{{candidates}}}")
        for name in ("tile.cu", "integer.cu" if scheme.grid == "int" else "minifloat.cu"):
            lines += [f'#line 1 "{name}"', resources.files(__package__).joinpath(name).read_text(encoding="utf-8")]
        return "\n".join(lines)
