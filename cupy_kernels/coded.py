"""Weights as a quantized checkpoint stores them, whatever its format."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from onnx_qmoe.cupy_kernels.arrays import CACHED_WEIGHTS, FLOAT32


class Coded(NamedTuple):
    """Weight [n, k] is `(values[codes[n, k]] - zeros[tile]) * scales[tile]`, with `tile = rows[n], columns[k]`."""

    codes: np.ndarray  # [N, K] bytes, with any strides
    values: np.ndarray  # float32, as the next two
    scales: np.ndarray
    zeros: np.ndarray  # empty if there are none
    rows: np.ndarray  # int32, rising from 0
    columns: np.ndarray

    @property
    def dtype(self) -> np.dtype:
        return FLOAT32

    @property
    def tile(self) -> tuple[int, int] | None:
        """The rows and columns under one scale, if all tiles are alike."""
        height, width = (size // count for size, count in zip(self.codes.shape, self.scales.shape, strict=True))
        if _is_even(self.rows, height) and _is_even(self.columns, width):
            return height, width
        return None

    @np.errstate(all="ignore")
    def decoded(self) -> np.ndarray:
        """Return the float32 weights. cuda/expand.cu does the same."""
        height, width = self.codes.shape
        scales, zeros = self.scales, self.zeros
        if not _is_even(self.columns, width // scales.shape[1]):
            scales = scales.take(self.columns, axis=1)
            if zeros.size:
                zeros = zeros.take(self.columns, axis=1)
        weights, step = np.empty((height, width), FLOAT32), max(1, CACHED_WEIGHTS // width)
        for first in range(0, height, step):
            some = slice(first, first + step)
            self.values.take(self.codes[some], out=weights[some], mode="wrap")
            tiles = weights[some].reshape(len(self.rows[some]), scales.shape[1], -1)
            if zeros.size:
                tiles -= zeros[self.rows[some], :, None]
            tiles *= scales[self.rows[some], :, None]
        return weights


def _is_even(tiles: np.ndarray, size: int) -> bool:
    return not len(tiles) % size and np.array_equal(tiles, np.arange(len(tiles)) // size)
