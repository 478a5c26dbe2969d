"""Chooses scales with the cost of each column's errors in mind, and rounds to them.

Matrices are [B, K, N] here, so that a column of weights is contiguous. NumPy and CuPy arrays serve alike.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from onnx_qmoe.cupy_kernels.arrays import CACHED_WEIGHTS, Array, Packed, pack_bits, reciprocal, to_host
from onnx_qmoe.cupy_kernels.grids.codec import BlockCodec
from onnx_qmoe.cupy_kernels.layout import pack
from onnx_qmoe.cupy_kernels.scheme import Scheme, block_codec


class Scaling(NamedTuple):
    scales: Array  # [B, K / block, N], as the operator will compute with them
    zeros: Array  # likewise, or None without zero points
    global_scales: Array  # [B], or None if the grid has none; `scales` include them

    def blocks_of(self, matrices: Array) -> Array:
        """View [B, K, N] matrices as [B, K / block, block, N]."""
        return matrices.reshape(*self.scales.shape[:2], -1, matrices.shape[2])

    def zeros_of_blocks(self, codec: BlockCodec) -> Array:
        if self.zeros is None:
            return np.float32(codec.zero_code)
        return self.zeros[:, :, None]


class Rounded(NamedTuple):
    steps: Array  # each weight in units of its scale
    scaling: Scaling

    def weights(self) -> Array:
        return (self.scaling.blocks_of(self.steps) * self.scaling.scales[:, :, None]).reshape(self.steps.shape)

    def packed(self, scheme: Scheme) -> Packed:
        """Return the scheme's arrays, on the host."""
        codec, (scales, zeros, global_scales) = block_codec(scheme), self.scaling
        codes = codec.codes_of(self.scaling.blocks_of(self.steps), self.scaling.zeros_of_blocks(codec))
        codes = to_host(pack(_transposed(codes.reshape(self.steps.shape)), scheme))
        scales = codec.stored_scales(_transposed(scales), global_scales)
        if zeros is not None:
            zeros = to_host(pack_bits(_transposed(zeros).astype(np.uint8), scheme.bits))
        if global_scales is not None:
            global_scales = to_host(global_scales)
        return Packed(codes, scales, zeros, global_scales)


def _transposed(matrices: Array) -> Array:
    return matrices.swapaxes(1, 2).copy()


def _part(array: Array, some: slice) -> Array:
    if array is None:
        return None
    return array[some]


def empty_scaling(weights: Array, scheme: Scheme, global_scales: Array = None) -> Scaling:
    scales = np.empty_like(weights[:, :: scheme.block or weights.shape[1]], order="C")
    if global_scales is None:
        global_scales = block_codec(scheme).global_scales(weights)
    return Scaling(scales, np.empty_like(scales) if scheme.zero_points else None, global_scales)


def has_a_search_kernel(weights: Array, scheme: Scheme) -> bool:
    return not isinstance(weights, np.ndarray) and scheme.codec.is_integer and scheme.search


def fit_scales(weights: Array, scheme: Scheme, importance: Array = None, global_scales: Array = None) -> Scaling:
    """Search the scales. `importance`, [B, K], is the cost of an error in each column; None gives the encoders'."""
    codec, (_, columns, rows) = block_codec(scheme), weights.shape
    block, scaling = scheme.block or columns, empty_scaling(weights, scheme, global_scales)
    blocks, factors = weights.reshape(-1, block, rows), None
    if scaling.global_scales is not None:
        factors = scaling.global_scales.repeat(columns // block)[:, None]
    step = len(blocks)
    if isinstance(weights, np.ndarray):
        step = max(1, CACHED_WEIGHTS // (block * rows))
    elif importance is not None and has_a_search_kernel(weights, scheme):
        from onnx_qmoe.cupy_kernels.cuda import launch

        launch.search_scales(blocks, importance, scaling, scheme)
        return scaling
    if importance is not None:
        importance = importance.reshape(-1, 1, block)
    for first in range(0, len(blocks), step):
        some = slice(first, first + step)
        scales, zeros = codec.choose_scales(blocks[some], _part(factors, some), _part(importance, some))
        scaling.scales.reshape(-1, rows)[some] = scales
        if scheme.zero_points:
            scaling.zeros.reshape(-1, rows)[some] = zeros
    return scaling


def round_to_nearest(weights: Array, scaling: Scaling, scheme: Scheme) -> Rounded:
    codec, ratios = block_codec(scheme), reciprocal(scaling.scales)[:, :, None]
    steps = codec.nearest_steps(scaling.blocks_of(weights), ratios, scaling.zeros_of_blocks(codec))
    return Rounded(steps.reshape(weights.shape), scaling)
