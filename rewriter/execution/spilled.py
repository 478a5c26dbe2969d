"""Arrays that wait on disk between segments, so that memory does not grow with a model's depth."""

from __future__ import annotations

import math
import tempfile
import weakref
from pathlib import Path
from typing import TypeAlias

import numpy as np


class Spilled:
    """Its file goes when it does."""

    def __init__(self, file: str, dtype: np.dtype, shape: tuple[int, ...]) -> None:
        self.file, self.dtype, self.shape, self.size = file, dtype, shape, math.prod(shape)
        weakref.finalize(self, Path(file).unlink, missing_ok=True)

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        array = np.fromfile(self.file, self.dtype).reshape(self.shape)
        return array.astype(dtype or self.dtype, copy=False)


Held: TypeAlias = np.ndarray | Spilled


def spill(array: np.ndarray, folder: Path) -> Spilled:
    with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
        spilled = Spilled(file.name, array.dtype, array.shape)
        file.write(array.ravel().view(np.uint8).data)
    return spilled


def token_rows(array: Held, rows: slice) -> np.ndarray:
    """Some of its rows along the last axis; the others are not read."""
    width = array.shape[-1] if array.shape else 1
    if isinstance(array, np.ndarray):
        return array.reshape(-1, width)[rows]
    start, stop, _ = rows.indices(array.size // width)
    data = np.fromfile(array.file, array.dtype, (stop - start) * width, offset=start * width * array.dtype.itemsize)
    return data.reshape(-1, width)
