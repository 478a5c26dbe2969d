"""MXFP4: e2m1 codes, and a power of two for each block of 32."""

from __future__ import annotations

import numpy as np

from onnx_qmoe.cupy_kernels.arrays import E8M0, Array, to_host
from onnx_qmoe.cupy_kernels.grids.fp4 import Fp4Codec


class Mxfp4Codec(Fp4Codec):
    stored_scale_type = E8M0
    scale_codes = (27, 253)
    offsets = (0, -1)
    cuda_scales = """
struct Scales {
  static constexpr int OWNED = 32;
  __device__ static float global_scale(u32) { return 1.f; }
  __device__ static int first_code(u32 peak, float) { return int((peak + 0x3FFFFF) >> 23) - 2; }
  __device__ static float value(int code, float) { return __uint_as_float(code << 23); }
};
"""

    def global_scales(self, matrices: Array) -> Array:
        return np.ones_like(matrices[:, 0, 0])

    def first_scale_code(self, peak: Array, global_scale: Array) -> Array:
        # The smallest power of two that does not clip: 6 is 1.5 * 2^2.
        return ((peak.view(np.int32) + 0x3FFFFF) >> 23) - 2

    def scale_value(self, code: Array, global_scale: Array) -> Array:
        return (code << 23).view(np.float32)

    def stored_scales(self, scales: Array, global_scales: Array) -> np.ndarray:
        return to_host((scales.view(np.int32) >> 23).astype(np.uint8)).view(E8M0)
