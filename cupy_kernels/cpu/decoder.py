"""Decodes stored weights and compares them with their originals in NumPy, as decode.cu does."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import numpy as np

from onnx_qmoe.cupy_kernels.arrays import CACHED_WEIGHTS, Packed, Shape
from onnx_qmoe.cupy_kernels.cpu.encoder import HostWorkspace, widen
from onnx_qmoe.cupy_kernels.layout import decode
from onnx_qmoe.cupy_kernels.scheme import Parts, Scheme

_CACHE_LINE = 16  # floats


def _row_major(rows: np.ndarray) -> np.ndarray:
    """Convert to contiguous float32 rows."""
    if rows.strides[0] >= rows.strides[1]:
        return np.ascontiguousarray(widen(rows))
    # Columns a power of two apart compete for one cache set, so they are first copied to an odd distance.
    columns = np.empty((rows.shape[1], len(rows) + _CACHE_LINE), np.float32)[:, : len(rows)]
    columns[...] = widen(rows.T)
    return np.ascontiguousarray(columns.T)


def row_sums(decoded: np.ndarray, original: np.ndarray) -> np.ndarray:
    """Sum the original's squares, the difference's, and their products, for each row of the padded `decoded`."""
    (rows, columns), sums = original.shape, np.zeros((len(decoded), 3))
    step = max(1, CACHED_WEIGHTS // columns)
    with np.errstate(all="ignore"):
        for first in range(0, rows, step):
            some = slice(first, min(first + step, rows))
            wanted = _row_major(original[some])
            energy = np.vecdot(wanted, wanted)
            if not 1e-20 < energy.max() < 1e30:  # the squares leave float32's range
                wanted = wanted.astype(np.float64)
                energy = np.vecdot(wanted, wanted)
            difference = decoded[some, :columns] - wanted
            sums[some] = np.stack([energy, np.vecdot(difference, difference), np.vecdot(difference, wanted)], axis=1)
        sums[rows:, 1] += np.square(decoded[rows:], dtype=np.float64).sum(axis=1)
        sums[:rows, 1] += np.square(decoded[:rows, columns:], dtype=np.float64).sum(axis=1)
    return sums


class NumpyDecoder(HostWorkspace):
    """A `Decoder` on one CPU core."""

    def active(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def to_device(self, array: np.ndarray) -> np.ndarray:
        return array

    def compare(
        self, originals: Sequence[Parts], packed: Packed, shape: Shape, scheme: Scheme
    ) -> tuple[np.ndarray, np.ndarray]:
        decoded, sums = decode(packed, shape, scheme), np.empty((len(originals), shape[0], 3))
        for index, parts in enumerate(originals):
            for number, part in enumerate(parts):
                rows = scheme.rows_of_part(number, len(parts), shape[0])
                sums[index, rows] = row_sums(decoded[index, rows], part)
        return decoded, sums
