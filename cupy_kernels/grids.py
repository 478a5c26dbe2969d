"""The values that each block of weights may take, and a search for them that knows which errors cost most.

Matrices are [B, K, N] here, so that a column of weights is contiguous. NumPy and CuPy arrays serve alike.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from onnx_qmoe.cupy_kernels.cpu import integer, minifloat
from onnx_qmoe.cupy_kernels.layout import pack, pack_bits
from onnx_qmoe.cupy_kernels.scheme import CACHED_WEIGHTS, E4M3, E8M0, Array, Packed, Scheme

F = np.float32


class Grid(NamedTuple):
    scales: Array  # [B, K / block, N], as the operator will compute with them
    zeros: Array  # likewise, or None without zero points
    global_scales: Array  # [B] for the 4-bit floats, else None; `scales` include them


class Rounded(NamedTuple):
    steps: Array  # each weight in units of its scale
    grid: Grid

    def weights(self) -> Array:
        return (_blocks(self.steps, self.grid) * self.grid.scales[:, :, None]).reshape(self.steps.shape)

    def packed(self, scheme: Scheme) -> Packed:
        """On the host."""
        grid = self.grid
        if scheme.grid == "int":
            codes = (_blocks(self.steps, grid) + _zeros_of_blocks(grid, scheme)).astype(np.uint8)
        else:
            codes = minifloat.FP4.encode(self.steps)
        codes = to_host(pack(codes.reshape(self.steps.shape).swapaxes(1, 2).copy(), scheme))
        scales = grid.scales.swapaxes(1, 2).copy()
        if scheme.grid == "mxfp4":
            exponents = (scales.view(np.int32) >> 23).astype(np.uint8)
            return Packed(codes, to_host(exponents).view(E8M0), None, to_host(grid.global_scales))
        if scheme.grid == "nvfp4":
            relative = minifloat.FP8.encode(scales / grid.global_scales[:, None, None])
            return Packed(codes, to_host(relative).view(E4M3), None, to_host(grid.global_scales))
        zero_points = None
        if scheme.zero_points:
            zero_points = to_host(pack_bits(grid.zeros.swapaxes(1, 2).copy().astype(np.uint8), scheme.bits))
        with np.errstate(over="ignore"):
            return Packed(codes, to_host(scales).astype(scheme.scale_type), zero_points)


def to_host(array: Array) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.get()


def _blocks(matrices: Array, grid: Grid) -> Array:
    return matrices.reshape(*grid.scales.shape[:2], -1, matrices.shape[2])


def _zeros_of_blocks(grid: Grid, scheme: Scheme) -> Array:
    return grid.zeros[:, :, None] if scheme.zero_points else F(scheme.middle_code)


def fit_grid(weights: Array, scheme: Scheme, importance: Array = None) -> Grid:
    """`importance` is [B, K]: how much an error in each column costs. Without it, this is the encoders' own search."""
    count, columns, rows = weights.shape
    block = scheme.block or columns
    blocks = weights.reshape(-1, block, rows)
    scales = np.empty_like(blocks[:, 0])
    zeros = np.empty_like(scales) if scheme.zero_points else None
    global_scales = None
    if scheme.grid != "int":
        global_scales = minifloat.global_scales(weights, scheme)
    step = max(1, CACHED_WEIGHTS // (block * rows)) if isinstance(weights, np.ndarray) else len(blocks)
    for first in range(0, len(blocks), step):
        some = slice(first, first + step)
        costs = None if importance is None else importance.reshape(-1, 1, block)[some]
        if global_scales is not None:
            factors = global_scales.repeat(columns // block)[some, None]
            scales[some] = minifloat.choose_fp4_scales(blocks[some], factors, scheme, costs)[1]
            continue
        scales[some], chosen_zeros = integer.choose_scales(blocks[some], scheme, costs, unshrunk=costs is None)
        if zeros is not None:
            zeros[some] = chosen_zeros
    scales = scales.reshape(count, -1, rows)
    return Grid(scales, None if zeros is None else zeros.reshape(scales.shape), global_scales)


def nearest_steps(weights: Array, ratios: Array, zeros: Array, scheme: Scheme, out: Array = None) -> Array:
    """`ratios` are the scales' reciprocals."""
    if scheme.grid == "int":
        return integer.to_steps(weights, ratios, zeros, scheme, out)
    steps = np.multiply(weights, ratios, out=out)
    return np.copysign(minifloat.FP4.nearest(np.abs(steps)), steps, out=steps)


def round_to_nearest(weights: Array, grid: Grid, scheme: Scheme) -> Rounded:
    ratios = integer.reciprocal(grid.scales)[:, :, None]
    steps = nearest_steps(_blocks(weights, grid), ratios, _zeros_of_blocks(grid, scheme), scheme)
    return Rounded(steps.reshape(weights.shape), grid)
