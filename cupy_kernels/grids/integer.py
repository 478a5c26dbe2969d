"""Integers of 2, 3, 4 or 8 bits with a float scale, and optionally a zero point, for each block."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import numpy as np

from onnx_qmoe.cupy_kernels.arrays import (
    BFLOAT16,
    BYTE,
    FLOAT16,
    GROUP,
    SMALLEST_SCALE,
    SOURCE_TYPES,
    Array,
    Layout,
    block_sums,
    reciprocal,
    to_host,
    values_of,
)
from onnx_qmoe.cupy_kernels.grids.codec import BlockCodec, Kernels, cuda_file

F = np.float32

# For each width: how many candidates lie below the nominal reach, their spacing, and the spacing above it.
_SEARCH_SPACING = {2: (3, 0.2, 0.25), 3: (3, 1 / 3, 0.25), 4: (3, 1 / 3, 0.3), 8: (6, 1.0, 0.3)}
# A longer block has a rarer peak, so clipping more of it pays.
_CLIPPING_BY_BLOCK = {16: 0.8, 32: 1.0, 64: 1.3, 128: 1.8, 256: 2.4, None: 5.0}


class IntegerCodec(BlockCodec):
    values = values_of(BYTE)
    is_integer = True
    cuda_nearest_step = """
__device__ __forceinline__ float nearest_step(float units, float zero) {
  return fminf(fmaxf(rintf(units), -zero), float((1 << BITS) - 1) - zero);
}
"""

    @property
    def zero_code(self) -> int:
        return 2 ** (self.bits - 1)

    @property
    def top_code(self) -> int:
        return 2**self.bits - 1

    @property
    def packed_layout(self) -> Layout | None:
        if self.bits in (4, 8):
            return "sm80"
        return None

    @property
    def stored_scale_type(self) -> np.dtype:
        return self.scale_type

    @property
    def signed_scales(self) -> bool:
        # A negative scale gives the peak the longer side of the grid. QMoE forbids it for int3.
        return not self.zero_points and self.bits != 3

    @property
    def smallest_scale(self) -> float:
        if self.scale_type == FLOAT16:
            return 2.0**-24
        return SMALLEST_SCALE

    @property
    def nominal_reach(self) -> int:
        """How many steps a block's extent covers when there is no search."""
        if self.zero_points:
            return self.top_code
        return self.zero_code

    @property
    def candidates(self) -> tuple[float, ...]:
        """The reaches that the search tries."""
        below, down, up = _SEARCH_SPACING[self.bits]
        up *= _CLIPPING_BY_BLOCK[self.block]
        if self.zero_points:  # both ends clip
            below, up = 2, up * 1.5
        offsets = [step * down for step in range(-below, 0)] + [step * up for step in range(8 - below)]
        # The odd factor keeps 16-bit weights off exact rounding ties, where the GPU and NumPy would differ.
        return tuple((self.nominal_reach + offset) * 1.00003 for offset in offsets)

    @property
    def weighted_candidates(self) -> tuple[float, ...]:
        """Those that calibration tries. With few steps, the best scale is easily missed."""
        usual = self.candidates
        if self.bits > 3:
            return usual
        if self.signed_scales:  # a lone peak may be better off on the shorter side
            return (*usual, *(-reach for reach in usual))
        return (*usual, *((low + high) / 2 for low, high in itertools.pairwise(usual)))

    def look_up(self, codes: np.ndarray) -> np.ndarray:
        return codes.astype(F)

    def encode_blocks(self, blocks: np.ndarray, global_scale: Array) -> tuple[np.ndarray, np.ndarray, Array]:
        scale, zero = self.choose_scales(blocks, None, None)
        steps = self.nearest_steps(blocks, reciprocal(scale), zero, out=blocks)
        steps += zero
        return steps.astype(np.uint8), scale.astype(self.scale_type), np.asarray(zero).astype(np.uint8)

    def nearest_steps(self, weights: Array, ratios: Array, zeros: Array, out: Array = None) -> Array:
        steps = np.multiply(weights, ratios, out=out)
        np.rint(steps, out=steps)
        if not np.ndim(zeros):
            return steps.clip(-zeros, F(self.top_code) - zeros, out=steps)
        np.maximum(steps, -zeros, out=steps)  # `clip` is not vectorised for bounds that vary
        return np.minimum(steps, F(self.top_code) - zeros, out=steps)

    def codes_of(self, steps: Array, zeros: Array) -> Array:
        return (steps + zeros).astype(np.uint8)

    def stored_scales(self, scales: Array, global_scales: Array) -> np.ndarray:
        if self.scale_type == BFLOAT16:  # CuPy may lack the type
            scales = to_host(scales)
        with np.errstate(over="ignore"):
            return to_host(scales.astype(self.scale_type))

    def choose_scales(self, blocks: Array, global_scales: Array, importance: Array) -> tuple[Array, Array]:
        low, high = np.minimum(blocks.min(axis=-2), F(0)), np.maximum(blocks.max(axis=-2), F(0))
        extent = self._extent(low, high)
        is_empty, is_finite = extent == 0, np.isfinite(low) & np.isfinite(high)
        extent = _at_least(extent, SMALLEST_SCALE)
        per_extent = F(1) / extent
        scale = extent * F(1 / self.nominal_reach)
        zero = self._zero_point(low, per_extent * F(self.nominal_reach), self.nominal_reach)
        if self.search:
            scale, zero = self._search(blocks, importance, low, per_extent, scale, zero)
        stored = self.round_scales(np.where(is_finite, scale, F("nan")))
        return np.where(is_empty, F(0), stored), zero  # only an all-zero block gets 0, so that an underflow shows

    def _extent(self, low: Array, high: Array) -> Array:
        """Return the length that `nominal_reach` steps must cover."""
        if self.zero_points:
            return high - low
        if self.signed_scales:
            peak: Array = np.where(high > -low, high, low)
            return -peak
        return np.maximum(-low, high * F(self.zero_code / (self.zero_code - 1)))

    def _zero_point(self, low: Array, ratio: Array, reach: float) -> Array:
        """Return the code of 0 that clips both ends of the block alike."""
        if not self.zero_points:
            return F(self.zero_code)
        return np.clip(np.rint(-low * ratio - (F(reach) - F(self.top_code)) * F(0.5)), 0, self.top_code)

    def _search(
        self, blocks: Array, importance: Array, low: Array, per_extent: Array, scale: Array, zero: Array
    ) -> tuple[Array, Array]:
        """Round with each candidate, refit its scale by least squares, and keep the one that explains most."""
        best = np.full_like(scale, -np.inf)
        steps = np.empty_like(blocks)
        for reach in self.candidates if importance is None else self.weighted_candidates:
            ratio = per_extent * F(reach)
            candidate_zero = self._zero_point(low, ratio, reach)
            self.nearest_steps(blocks, _over_block(ratio), _over_block(candidate_zero), out=steps)
            if self.bits == 8:  # the candidates differ by less than float32 resolves, so sum what is left instead
                residual = blocks * _over_block(ratio) - steps
                overlap = block_sums(steps, residual, importance)
                correction = overlap / block_sums(steps, steps, importance)
                merit = (overlap * correction - block_sums(residual, residual, importance)) / F(reach**2)
                refit = (1 + correction) / ratio
            else:
                overlap = block_sums(steps, blocks, importance)
                refit = overlap / block_sums(steps, steps, importance)
                merit = (overlap * per_extent) * (refit * per_extent)
            better = merit > best
            best, scale = np.where(better, merit, best), np.where(better, refit, scale)
            if self.zero_points:
                zero = np.where(better, candidate_zero, zero)
        if importance is None and self.bits < 8:
            # A least-squares scale shrinks its block by the squared error, which adds up over a model's layers.
            np.multiply(blocks, _over_block(per_extent), out=steps)
            scale = np.where(best > 0, scale * (block_sums(steps, steps, None) / best), scale)
        return scale, zero

    def round_scales(self, scale: Array) -> Array:
        """Round float32 scales to values that the scale's type holds, and never to 0."""
        scale = _at_least(scale, self.smallest_scale)
        if self.scale_type != BFLOAT16:
            return scale.astype(self.scale_type).astype(F)
        bits = scale.view(np.uint32)  # by hand, since CuPy may lack bfloat16
        return np.where(np.isnan(scale), scale, ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).view(F))

    def cuda_source(self) -> str:
        return cuda_file("grids/integer.cu")

    def cuda_constants(self) -> dict[str, int]:
        return {
            "SCALE_TYPE": SOURCE_TYPES.index(self.scale_type),
            "ZERO_POINTS": self.zero_points,
            "SIGNED_SCALES": self.signed_scales,
        }

    def threads_a_row(self, transposed: bool, long_rows: bool) -> int:
        if transposed and self.block:
            return max(4, self.block // GROUP)  # a tall tile reads whole cache lines
        if not transposed and long_rows:
            return 32  # with few rows, they are still in the cache when their scale is known
        return super().threads_a_row(transposed, long_rows)

    def launch(self, kernels: Kernels, out: Mapping[str, Array]) -> None:
        blocks = kernels.specs["scales"][0]
        loose_zeros = kernels.empty(blocks if self.zero_points else 0, np.uint8)
        kernels.over_tiles("quantize", out["codes"], out["scales"], loose_zeros, whole_rows=self.block is None)
        if self.zero_points:
            kernels.over_bytes("pack_zero_points", loose_zeros, blocks[-1:], out["zero_points"])


def _at_least(values: Array, floor: float) -> Array:
    return np.copysign(np.maximum(np.abs(values), F(floor)), values)


def _over_block(values: Array) -> Array:
    """Give one value a block the axis along which it broadcasts."""
    if not values.ndim:
        return values
    return values[..., None, :]
