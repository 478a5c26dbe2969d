"""Tensors that are put together from others as they are read, so that a graph can point into a checkpoint."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_qmoe.cupy_kernels.cpu.encoder import widen
from onnx_qmoe.io.arrays import is_strided, read_view, span
from onnx_qmoe.io.tensors import Computed, FileTensor, bytes_of, read_bytes
from onnx_qmoe.rules.graph.views import View, Viewed


class Joined(Computed):
    """The elements of several views of one type, one view after the other."""

    def __init__(self, views: Sequence[View], shape: Sequence[int]) -> None:
        super().__init__(views[0].tensor.dtype, shape, views[0].tensor.name)
        self.views = views
        self._starts = [0, *itertools.accumulate(math.prod(view.shape) for view in views)]

    def __reduce__(self) -> tuple[Any, ...]:
        return Joined, (self.views, self.shape.numpy())

    def pieces(self, elements: range) -> Iterator[tuple[View, range]]:
        """Yields the views that hold these elements, each with the numbers of its own among them."""
        for index in range(bisect.bisect_right(self._starts, elements.start) - 1, len(self.views)):
            start, stop = self._starts[index : index + 2]
            if start >= elements.stop:
                return
            yield self.views[index], range(max(elements.start, start) - start, min(elements.stop, stop) - start)

    def read_into(self, out: np.ndarray, first: int) -> None:
        for view, some in self.pieces(range(first, first + len(out))):
            _read_flat(view, some.start, out[: len(some)])
            out = out[len(some) :]


class Converted(Computed, Viewed):
    """A view's elements in another float type."""

    def __init__(self, view: View, dtype: ir.DataType, name: str | None = None) -> None:
        super().__init__(dtype, view.shape, name)
        self.view = view

    def __reduce__(self) -> tuple[Any, ...]:
        return Converted, (self.view, self.dtype, self.name)

    def read_into(self, out: np.ndarray, first: int) -> None:
        stored = self.view.tensor.dtype
        if stored == self.dtype:
            _read_flat(self.view, first, out)
            return
        elements = np.empty(len(out), stored.numpy())
        _read_flat(self.view, first, elements)
        with np.errstate(over="ignore"):
            out[:] = widen(elements)


def storage_order(view: View) -> list[int] | None:
    """Returns the order of its axes in which a view is one run of its tensor's elements, if there is one."""
    if not is_strided(view) or len(span(view)) != math.prod(view.shape):
        return None
    steps = [axis.step for axis in view.axes if isinstance(axis, range)]
    if min(steps, default=1) < 0:
        return None
    return sorted(range(len(steps)), key=lambda axis: -steps[axis])


def _is_one_run(view: View) -> bool:
    order = storage_order(view)
    if order is None:
        return False
    long_axes = [axis for axis in order if view.shape[axis] > 1]
    return long_axes == sorted(long_axes)


def _read_flat(view: View, first: int, out: np.ndarray) -> None:
    """Fills `out` with a view's elements in row-major order, from number `first` on."""
    if _is_one_run(view):
        read_bytes(view.tensor, (span(view).start + first) * out.itemsize, out.nbytes, bytes_of(out))
        return
    width = math.prod(view.shape[1:])
    rows = slice(first // width, -(-(first + len(out)) // width))
    out[:] = read_view(view.taken(0, rows)).ravel()[first % width :][: len(out)]


def file_runs(tensor: ir.TensorProtocol, elements: range) -> list[FileTensor] | None:
    """Returns flat tensors in files that hold these elements in order, or None if some are computed."""
    if isinstance(tensor, FileTensor):
        return [tensor.run_of(elements)]
    if not isinstance(tensor, Joined):
        return None
    found: list[FileTensor] = []
    for view, some in tensor.pieces(elements):
        runs = _is_one_run(view) and file_runs(view.tensor, span(view)[some.start : some.stop])
        if not runs:
            return None
        found += runs
    return found
