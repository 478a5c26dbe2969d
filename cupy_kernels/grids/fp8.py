"""FP8: e4m3 codes, and a float32 scale for each square tile or for each matrix."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping

import numpy as np

from onnx_qmoe.cupy_kernels.arrays import E4M3, FLOAT32, Array, Packed, Shape, Specs
from onnx_qmoe.cupy_kernels.grids.codec import Codec, Kernels, cuda_file
from onnx_qmoe.cupy_kernels.grids.minifloat import E4M3_VALUES, FP8, scale_for_peak

F = np.float32


class Fp8Codec(Codec):
    values = E4M3_VALUES
    code_type = E4M3
    has_tiles = True
    scales_whole_matrix = True

    @property
    def candidates(self) -> tuple[float, ...]:
        """The factors on the peak's scale that the search tries."""
        if not self.search:
            return (1.0,)
        return tuple(2 ** (step / 8) for step in range(8))

    @property
    def _scales_name(self) -> str:
        if self.block is None:
            return "global_scales"
        return "scales"

    def scale_specs(self, count: int, shape: Shape) -> Specs:
        if self.block is None:
            return {"global_scales": ((count,), FLOAT32)}
        rows, columns = shape
        return {"scales": ((count, -(-rows // self.block), -(-columns // self.block)), FLOAT32)}

    def encode(self, matrix: np.ndarray, out: Mapping[str, np.ndarray]) -> np.ndarray:
        scales = np.atleast_2d(out[self._scales_name])
        side = self.block or max(matrix.shape)
        codes = np.empty(matrix.shape, np.uint8)
        for row, column in itertools.product(*map(range, scales.shape)):
            tile = np.s_[row * side : (row + 1) * side, column * side : (column + 1) * side]
            scales[row, column] = scale = self._choose_scale(np.abs(matrix[tile]))
            codes[tile] = FP8.encode(matrix[tile] * (F(1) / scale))
        return codes

    def _choose_scale(self, magnitude: np.ndarray) -> np.ndarray:
        scale = scale_for_peak(magnitude.max(), FP8.largest)
        if self.search:
            errors = [
                FP8.squared_error(magnitude * (F(1) / (scale * F(factor)))).sum(dtype=np.float64) * factor**2
                for factor in self.candidates
            ]
            scale = scale * F(self.candidates[int(np.argmin(errors))])
        return scale

    def decode(self, codes: np.ndarray, packed: Packed) -> np.ndarray:
        weights = np.ascontiguousarray(self.values[codes])
        if packed.scales is not None:
            _, rows, columns = codes.shape
            weights *= packed.scales.repeat(self.block, 1).repeat(self.block, 2)[:, :rows, :columns]
        return weights

    def cuda_source(self) -> str:
        return "\n".join([cuda_file("grids/minifloat.cu"), cuda_file("grids/fp8.cu")])

    def cuda_constants(self) -> dict[str, int]:
        return {"REGION": self.block or 0}

    def launch(self, kernels: Kernels, out: Mapping[str, Array]) -> None:
        regions = math.prod(kernels.specs[self._scales_name][0])
        peaks = kernels.zeros(regions, np.uint32)
        errors = kernels.zeros((regions, len(self.candidates)), np.uint64)
        kernels.over_tiles("find_peaks", peaks)
        if self.search:
            kernels.over_tiles("score_regions", peaks, errors)
        kernels.over_tiles("quantize", peaks, errors, out["codes"], out[self._scales_name])
