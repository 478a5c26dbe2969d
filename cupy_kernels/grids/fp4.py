"""What the grids of e2m1 codes share. They differ only in their one-byte scales."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from onnx_qmoe.cupy_kernels.arrays import FLOAT32, Array, Layout, Shape, Specs
from onnx_qmoe.cupy_kernels.grids.codec import BlockCodec, Kernels, cuda_file
from onnx_qmoe.cupy_kernels.grids.minifloat import E2M1_VALUES, FP4

F = np.float32
_NAN_CODE = 255


class Fp4Codec(BlockCodec):
    values = E2M1_VALUES
    cuda_nearest_step = """
__device__ __forceinline__ float nearest_step(float units, float) {
  const float magnitude = fminf(fabsf(units), 6.f);
  const float spacing = magnitude < 2.f ? 0.5f : magnitude < 4.f ? 1.f : 2.f;
  return copysignf(rintf(magnitude / spacing) * spacing, units);
}
"""

    scale_codes: ClassVar[tuple[int, int]]  # the lowest and the highest that a scale may have
    offsets: ClassVar[tuple[int, ...]]  # from `first_scale_code`, which the search tries
    cuda_scales: ClassVar[str]  # the `Scales` of fp4.cu

    @abc.abstractmethod
    def first_scale_code(self, peak: Array, global_scale: Array) -> Array:
        """Return the int32 code of the scale that fits a block's peak."""

    @abc.abstractmethod
    def scale_value(self, code: Array, global_scale: Array) -> Array:
        """Return the float32 scale of a code, including the global scale."""

    @property
    def packed_layout(self) -> Layout:
        return "n-packed"

    @property
    def candidates(self) -> tuple[float, ...]:
        if not self.search:
            return (0,)
        return self.offsets

    def scale_specs(self, count: int, shape: Shape) -> Specs:
        return super().scale_specs(count, shape) | {"global_scales": ((count,), FLOAT32)}

    def encode_blocks(self, blocks: np.ndarray, global_scale: Array) -> tuple[np.ndarray, np.ndarray, Array]:
        chosen, peak = self._choose_scale_codes(blocks, global_scale, None)
        stored = np.where(np.isfinite(peak), chosen, _NAN_CODE).astype(np.uint8)
        codes = FP4.encode(blocks * (F(1) / self.scale_value(chosen, global_scale)))
        return codes, stored.view(self.stored_scale_type), None

    def choose_scales(self, blocks: Array, global_scales: Array, importance: Array) -> tuple[Array, Array]:
        chosen, _ = self._choose_scale_codes(blocks, global_scales, importance)
        return self.scale_value(chosen, global_scales), None

    def _choose_scale_codes(self, blocks: Array, global_scale: Array, importance: Array) -> tuple[Array, Array]:
        """Return the code of each block's best scale, and the block's peak."""
        magnitude = np.abs(blocks)
        peak = magnitude.max(axis=-2)
        first = self.first_scale_code(peak, global_scale)
        chosen = np.clip(first, *self.scale_codes)
        if not self.search:
            return chosen, peak
        per_unit = F(1) / self.scale_value(chosen, global_scale)
        least = np.full_like(peak, np.inf)
        for offset in self.offsets:
            code = np.clip(first + offset, *self.scale_codes)
            scale = self.scale_value(code, global_scale)
            errors = FP4.squared_error(magnitude * (F(1) / scale)[..., None, :])
            error = _weighted_sums(errors, importance) * np.square(scale * per_unit)
            chosen, least = np.where(error < least, code, chosen), np.fmin(error, least)
        return chosen, peak

    def nearest_steps(self, weights: Array, ratios: Array, zeros: Array, out: Array = None) -> Array:
        steps = np.multiply(weights, ratios, out=out)
        return np.copysign(FP4.nearest(np.abs(steps)), steps, out=steps)

    def codes_of(self, steps: Array, zeros: Array) -> Array:
        return FP4.encode(steps)

    def cuda_source(self) -> str:
        return "\n".join([cuda_file("grids/minifloat.cu"), self.cuda_scales, cuda_file("grids/fp4.cu")])

    def cuda_constants(self) -> dict[str, int]:
        lowest, highest = self.scale_codes
        return {"REGION": 0, "LOWEST_SCALE_CODE": lowest, "HIGHEST_SCALE_CODE": highest}

    def launch(self, kernels: Kernels, out: Mapping[str, Array]) -> None:
        peaks = kernels.zeros(kernels.specs["global_scales"][0], np.uint32)
        if self.scales_whole_matrix:
            kernels.over_tiles("find_peaks", peaks)
        kernels.over_tiles("quantize", peaks, out["codes"], out["scales"], out["global_scales"])


def _weighted_sums(errors: Array, importance: Array) -> Array:
    if importance is None:
        return errors.sum(axis=-2)
    return (importance @ errors)[..., 0, :]
