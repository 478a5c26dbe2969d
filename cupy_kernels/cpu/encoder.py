"""The quantizer on machines without a GPU, and the kernels' reference in tests."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from onnx_qmoe.cupy_kernels import layout
from onnx_qmoe.cupy_kernels.arrays import CACHED_WEIGHTS, FLOAT16, GROUP, Packed, Shape
from onnx_qmoe.cupy_kernels.scheme import Parts, Scheme

with np.errstate(invalid="ignore"):  # Arm flags the signalling NaNs
    _HALF_VALUES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


def widen(array: np.ndarray) -> np.ndarray:
    """Convert to float32. A table is faster than NumPy's own conversion from float16."""
    if array.dtype != FLOAT16:
        return array.astype(np.float32, copy=False)
    if array.ndim == 2 and array.strides[0] < array.strides[1]:
        return widen(array.T).T
    return _HALF_VALUES.take(array.view(np.uint16), mode="wrap")


def assemble(parts: Parts, shape: Shape, scheme: Scheme) -> np.ndarray:
    """Combine the parts into one zero-padded float32 matrix."""
    matrix = np.zeros(shape, np.float32)
    for index, part in enumerate(parts):
        rows = matrix[scheme.rows_of_part(index, len(parts), shape[0])][: len(part), : part.shape[1]]
        step = max(1, CACHED_WEIGHTS // shape[1])
        for first in range(0, len(part), step):
            rows[first : first + step] = widen(part[first : first + step])
    return matrix


class HostWorkspace:
    takes_codes = False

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
                own = {name: array[index, ...] for name, array in out.items()}
                codes = scheme.codec.encode(assemble(parts, shape, scheme), own)
                out["codes"][index] = layout.pack(codes, scheme)
        return Packed(**out)


def plainly_rounded(matrix: np.ndarray, scheme: Scheme, search: bool = False) -> np.ndarray:
    """Return the weights that rounding to nearest decodes to."""
    plain = dataclasses.replace(scheme, search=search, layout="raw")
    multiple = math.lcm(GROUP, scheme.block or 1)
    shape = len(matrix), -(-matrix.shape[1] // multiple) * multiple
    return layout.decode(NumpyEncoder().quantize([[matrix]], shape, plain), shape, plain)[0, :, : matrix.shape[1]]


def rounding_cost(matrix: np.ndarray, scheme: Scheme, search: bool = False) -> float:
    """Return the relative error of plain rounding to the scheme."""
    rounded = plainly_rounded(matrix, scheme, search)
    with np.errstate(all="ignore"):
        return float(
            np.linalg.norm((rounded - matrix).astype(np.float64)) / (np.linalg.norm(matrix.astype(np.float64)) or 1)
        )
