"""Rounding to the 4-bit and 8-bit floats, which several grids share. It mirrors minifloat.cu."""

from __future__ import annotations

from typing import NamedTuple

import ml_dtypes
import numpy as np

from onnx_qmoe.cupy_kernels.arrays import E4M3, SMALLEST_SCALE, values_of

F = np.float32
E2M1_VALUES = values_of(ml_dtypes.float4_e2m1fn, bits=4)
E4M3_VALUES = values_of(E4M3)


class Minifloat(NamedTuple):
    bits: int
    mantissa_bits: int
    smallest_normal: float
    largest: float

    def _shifter(self, magnitude: np.ndarray) -> np.ndarray:
        """Return a float whose last bit is worth one step of this type at that magnitude: adding it rounds."""
        exponent = np.maximum(magnitude, F(self.smallest_normal)).view(np.int32) & 0x7F800000
        return (exponent + ((23 - self.mantissa_bits) << 23)).view(F)

    def nearest(self, magnitude: np.ndarray) -> np.ndarray:
        clipped = np.minimum(magnitude, F(self.largest))
        shifter = self._shifter(clipped)
        return (clipped + shifter) - shifter

    def squared_error(self, magnitude: np.ndarray) -> np.ndarray:
        return np.square(magnitude - self.nearest(magnitude))

    def encode(self, values: np.ndarray) -> np.ndarray:
        clipped = np.fmin(np.abs(values), F(self.largest))
        shifter = self._shifter(clipped)
        first = self._shifter(np.zeros(1, F)).view(np.int32)[0]
        steps = (clipped + shifter).view(np.int32) - shifter.view(np.int32)
        codes = steps + ((shifter.view(np.int32) - first) >> (23 - self.mantissa_bits))
        return codes.astype(np.uint8) | (((values < 0) & (codes != 0)).view(np.uint8) << (self.bits - 1))


FP4 = Minifloat(bits=4, mantissa_bits=1, smallest_normal=1.0, largest=6.0)
FP8 = Minifloat(bits=8, mantissa_bits=3, smallest_normal=2.0**-6, largest=448.0)


def scale_for_peak(peak: np.ndarray, largest: float) -> np.ndarray:
    """Return the scale that maps a peak to `largest`, or NaN if the peak is not finite."""
    return np.where(np.isfinite(peak), np.maximum(peak * F(1 / largest), F(SMALLEST_SCALE)), F("nan"))
