"""The kernels' NumPy twin: the quantizer on machines without a GPU, and the oracle in tests."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np

from onnx_qmoe.cupy_kernels import layout
from onnx_qmoe.cupy_kernels.cpu import integer, minifloat
from onnx_qmoe.cupy_kernels.scheme import CACHED_WEIGHTS, FLOAT16, GROUP, Packed, Parts, Scheme, Shape

_HALF_VALUES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


def widen(array: np.ndarray) -> np.ndarray:
    """As float32. A table is faster than NumPy's own conversion from float16."""
    if array.dtype != FLOAT16:
        return array.astype(np.float32, copy=False)
    if array.ndim == 2 and array.strides[0] < array.strides[1]:
        return widen(array.T).T
    return _HALF_VALUES.take(array.view(np.uint16), mode="wrap")


def assemble(parts: Parts, shape: Shape, scheme: Scheme) -> np.ndarray:
    """The float32 matrix that the parts make, zero-padded."""
    matrix = np.zeros(shape, np.float32)
    for index, part in enumerate(parts):
        rows = matrix[scheme.rows_of_part(index, len(parts), shape[0])][: len(part), : part.shape[1]]
        step = max(1, CACHED_WEIGHTS // shape[1])
        for first in range(0, len(part), step):
            rows[first : first + step] = widen(part[first : first + step])
    return matrix


class HostWorkspace:
    def __init__(self) -> None:
        self._staging = np.empty(0, np.uint8)

    def staging(self, size: int) -> np.ndarray:
        if len(self._staging) < size:
            self._staging = np.empty(size, np.uint8)
        return self._staging[:size]


class NumpyEncoder(HostWorkspace):
    """An `Encoder` on one CPU core."""

    def quantize(self, matrices: Sequence[Parts], shape: Shape, scheme: Scheme) -> Packed:
        out = {name: np.empty(*spec) for name, spec in scheme.arrays(len(matrices), shape).items()}
        with np.errstate(all="ignore"):
            for index, parts in enumerate(matrices):
                quantize = _quantize_tiles if scheme.grid == "fp8" else _quantize_rows
                codes = quantize(assemble(parts, shape, scheme), scheme, {n: a[index, ...] for n, a in out.items()})
                out["codes"][index] = layout.pack(codes, scheme)
        return Packed(**out)


def _quantize_rows(matrix: np.ndarray, scheme: Scheme, out: dict[str, np.ndarray]) -> np.ndarray:
    columns = matrix.shape[1]
    block = scheme.block or columns
    codes = np.empty(matrix.shape, np.uint8)
    if scheme.grid != "int":
        out["global_scales"][...] = minifloat.global_scales(matrix[None], scheme)[0]
    step = max(1, CACHED_WEIGHTS // columns)
    for first in range(0, len(matrix), step):
        rows = slice(first, first + step)
        blocks = matrix[rows].reshape(-1, block).T.copy()
        if scheme.grid == "int":
            block_codes, scales, zeros = integer.quantize_blocks(blocks, scheme)
            if scheme.zero_points:
                out["zero_points"][rows] = layout.pack_bits(zeros.reshape(-1, columns // block), scheme.bits)
        else:
            block_codes, scales = minifloat.quantize_fp4_blocks(blocks, out["global_scales"], scheme)
        codes[rows].reshape(-1, block)[...] = block_codes.T
        out["scales"][rows] = scales.reshape(-1, columns // block)
    return codes


def _quantize_tiles(matrix: np.ndarray, scheme: Scheme, out: dict[str, np.ndarray]) -> np.ndarray:
    scales = out["scales"] if scheme.block else out["global_scales"].reshape(1, 1)
    side = scheme.block or max(matrix.shape)
    codes = np.empty(matrix.shape, np.uint8)
    for row, column in itertools.product(*map(range, scales.shape)):
        tile = np.s_[row * side : (row + 1) * side, column * side : (column + 1) * side]
        codes[tile], scales[row, column] = minifloat.quantize_fp8_tile(matrix[tile], scheme)
    return codes


def plainly_rounded(matrix: np.ndarray, scheme: Scheme) -> np.ndarray:
    plain = dataclasses.replace(scheme, search=False, layout="raw")
    multiple = math.lcm(GROUP, scheme.block or 1)
    shape = len(matrix), -(-matrix.shape[1] // multiple) * multiple
    return layout.decode(NumpyEncoder().quantize([[matrix]], shape, plain), shape, plain)[0, :, : matrix.shape[1]]


def rounding_cost(matrix: np.ndarray, scheme: Scheme) -> float:
    """The relative error of plain rounding to the scheme."""
    rounded = plainly_rounded(matrix, scheme)
    with np.errstate(all="ignore"):
        return float(
            np.linalg.norm((rounded - matrix).astype(np.float64)) / (np.linalg.norm(matrix.astype(np.float64)) or 1)
        )
