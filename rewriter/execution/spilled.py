"""Arrays that wait on disk between segments, so that memory does not grow with a model's depth."""

from __future__ import annotations

import math
import tempfile
import weakref
from pathlib import Path
from typing import Self, TypeAlias

import numpy as np

_MAPPED_FROM = 8 << 20  # bytes; each mapping holds a file descriptor


class Spilled:
    """An array in a file. A copy in another process only borrows the file."""

    def __init__(self, array: np.ndarray, folder: Path) -> None:
        self.dtype, self.shape, self.size = array.dtype, array.shape, math.prod(array.shape)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            self.file = file.name
            file.write(array.ravel().view(np.uint8).data)

    def own(self) -> Self:
        """Ties the file's life to this object's."""
        weakref.finalize(self, Path(self.file).unlink, missing_ok=True)
        return self

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        array = np.fromfile(self.file, self.dtype).reshape(self.shape)
        return array.astype(dtype or self.dtype, copy=False)


Held: TypeAlias = np.ndarray | Spilled


def spill(array: np.ndarray, folder: Path) -> Spilled:
    return Spilled(array, folder).own()


def borrowed(array: Held) -> np.ndarray:
    """Returns the array for brief use. A large file is mapped, and so takes no private memory unless written to."""
    if isinstance(array, Spilled) and array.size * array.dtype.itemsize >= _MAPPED_FROM:
        return np.asarray(np.memmap(array.file, array.dtype, mode="c", shape=array.shape))
    return np.asarray(array)


def row_width(array: Held) -> int:
    """Returns the length of the last axis. A scalar is one row of one number."""
    return math.prod(array.shape[-1:])


def token_rows(array: Held, rows: slice) -> np.ndarray:
    """Reads some of the rows along the last axis, and no others."""
    width = row_width(array)
    if isinstance(array, np.ndarray):
        return array.reshape(-1, width)[rows]
    start, stop, _ = rows.indices(array.size // width)
    data = np.fromfile(array.file, array.dtype, (stop - start) * width, offset=start * width * array.dtype.itemsize)
    return data.reshape(-1, width)
