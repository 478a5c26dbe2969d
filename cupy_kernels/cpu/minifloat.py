"""minifloat.cu in NumPy: MXFP4, NVFP4 and FP8. Calibration runs the 4-bit search on CuPy arrays too."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from onnx_qmoe.cupy_kernels.layout import E4M3_VALUES
from onnx_qmoe.cupy_kernels.scheme import E4M3, E8M0, SMALLEST_SCALE, Array, Scheme

F = np.float32


class Minifloat(NamedTuple):
    bits: int
    mantissa_bits: int
    smallest_normal: float
    largest: float

    def _shifter(self, magnitude: np.ndarray) -> np.ndarray:
        """A float whose last bit is worth one step of this type at that magnitude: adding it rounds."""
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
    return np.where(np.isfinite(peak), np.maximum(peak * F(1 / largest), F(SMALLEST_SCALE)), F("nan"))


def global_scales(matrices: Array, scheme: Scheme) -> Array:
    """For each matrix, NVFP4's factor that brings every block's scale into the range of e4m3."""
    if scheme.grid == "mxfp4":
        return np.ones_like(matrices[:, 0, 0])
    return scale_for_peak(np.abs(matrices).max(axis=(1, 2)), FP4.largest * FP8.largest)


def choose_fp4_scales(blocks: Array, factor: Array, scheme: Scheme, importance: Array = None) -> tuple[Array, Array]:
    """The code and the value of each column's scale. `importance`, [..., 1, block], weighs the squared errors."""
    magnitude = np.abs(blocks)
    peak = magnitude.max(axis=-2)
    e4m3_values = np.asarray(E4M3_VALUES, like=blocks)
    if scheme.grid == "mxfp4":
        # The smallest power of two that does not clip: 6 is 1.5 * 2^2.
        first = ((peak.view(np.int32) + 0x3FFFFF) >> 23) - 2
        lowest, highest = 27, 253
    else:
        first = FP8.encode(peak * F(1 / FP4.largest) * (F(1) / factor)).astype(np.int32)
        lowest, highest = 1, 126

    def value_of(code: np.ndarray) -> np.ndarray:
        return (code << 23).view(F) if scheme.grid == "mxfp4" else e4m3_values[code] * factor

    chosen = np.clip(first, lowest, highest)
    if scheme.search:
        per_unit = F(1) / value_of(chosen)
        least = np.full_like(peak, np.inf)
        for offset in scheme.candidates:
            code = np.clip(first + int(offset), lowest, highest)
            scale = value_of(code)
            errors = FP4.squared_error(magnitude * (F(1) / scale)[..., None, :])
            total = errors.sum(axis=-2) if importance is None else (importance @ errors)[..., 0, :]
            error = total * np.square(scale * per_unit)
            chosen, least = np.where(error < least, code, chosen), np.fmin(error, least)
    return np.where(np.isfinite(peak), chosen, 255).astype(np.uint8), value_of(chosen)


def quantize_fp4_blocks(blocks: np.ndarray, factor: np.ndarray, scheme: Scheme) -> tuple[np.ndarray, np.ndarray]:
    """Codes in the shape of `blocks`, and each column's scale."""
    stored, scales = choose_fp4_scales(blocks, factor, scheme)
    return FP4.encode(blocks * (F(1) / scales)), stored.view(E8M0 if scheme.grid == "mxfp4" else E4M3)


def quantize_fp8_tile(tile: np.ndarray, scheme: Scheme) -> tuple[np.ndarray, np.ndarray]:
    """The codes and the one scale of a tile."""
    magnitude = np.abs(tile)
    scale = scale_for_peak(magnitude.max(), FP8.largest)
    if scheme.search:
        errors = [
            FP8.squared_error(magnitude * (F(1) / (scale * F(factor)))).sum(dtype=np.float64) * factor**2
            for factor in scheme.candidates
        ]
        scale = scale * F(scheme.candidates[int(np.argmin(errors))])
    return FP8.encode(tile * (F(1) / scale)), scale
