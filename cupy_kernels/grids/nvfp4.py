"""NVFP4: e2m1 codes, an e4m3 scale for each block of 16, and a float32 scale for each matrix."""

from __future__ import annotations

import numpy as np

from onnx_qmoe.cupy_kernels.arrays import E4M3, Array, to_host
from onnx_qmoe.cupy_kernels.grids.fp4 import Fp4Codec
from onnx_qmoe.cupy_kernels.grids.minifloat import E4M3_VALUES, FP4, FP8, scale_for_peak

F = np.float32


class Nvfp4Codec(Fp4Codec):
    stored_scale_type = E4M3
    scales_whole_matrix = True
    scale_codes = (1, 126)
    offsets = (0, -2, -1, 1, 2, 3, 4, 5)
    cuda_scales = """
struct Scales {
  static constexpr int OWNED = 16;
  __device__ static float global_scale(u32 peak) { return scale_for_peak(peak, Fp4::largest * Fp8::largest); }
  __device__ static int first_code(u32 peak, float factor) {
    return Fp8::encode(__uint_as_float(peak) * (1 / Fp4::largest) * (1.f / factor));
  }
  __device__ static float value(int code, float factor) {
    return (code < 8 ? code * 0x1p-9f : __uint_as_float((code + (120 << 3)) << 20)) * factor;
  }
};
"""

    def global_scales(self, matrices: Array) -> Array:
        """Return the factor that brings every block's scale into the range of e4m3."""
        return scale_for_peak(np.abs(matrices).max(axis=(1, 2)), FP4.largest * FP8.largest)

    def first_scale_code(self, peak: Array, global_scale: Array) -> Array:
        return FP8.encode(peak * F(1 / FP4.largest) * (F(1) / global_scale)).astype(np.int32)

    def scale_value(self, code: Array, global_scale: Array) -> Array:
        return np.asarray(E4M3_VALUES, like=code)[code] * global_scale

    def stored_scales(self, scales: Array, global_scales: Array) -> np.ndarray:
        return to_host(FP8.encode(scales / global_scales[:, None, None])).view(E4M3)
