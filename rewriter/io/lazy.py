"""Tensors that are put together from others as they are read, so that a graph can point into a checkpoint."""

from __future__ import annotations

import bisect
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_qmoe.cupy_kernels.cpu.encoder import widen
from onnx_qmoe.io.arrays import is_strided, read_view, read_weight, span
from onnx_qmoe.io.tensors import Computed, bytes_of, read_bytes
from onnx_qmoe.rules.graph.views import View, Viewed, Weight, listed

_NUMBERS_AT_ONCE = 1 << 21


class Joined(Computed):
    """The elements of several views, one view after the other. Floats of several types become float32."""

    def __init__(self, views: Sequence[View], shape: Sequence[int]) -> None:
        dtype = views[0].tensor.dtype
        if any(view.tensor.dtype != dtype for view in views):
            dtype = ir.DataType.FLOAT
        super().__init__(dtype, shape, views[0].tensor.name)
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

    def stored_form(self, view: View) -> Weight | None:
        stretch = span(view)
        piece, some = next(self.pieces(stretch))
        if len(some) < len(stretch) or not isinstance(piece.tensor, Computed):
            return None
        within = _composed(dataclasses.replace(view, offset=view.offset + some.start - stretch.start), Weight(piece))
        return within and piece.tensor.stored_form(within.values)


class Matrices(Computed):
    """A float32 matrix, or a stack of them, that is computed by rows."""

    def __init__(self, shape: Sequence[int], name: str | None) -> None:
        super().__init__(ir.DataType.FLOAT, shape, name)

    def rows(self, matrix: int, some: slice) -> np.ndarray:
        raise NotImplementedError

    def read_into(self, out: np.ndarray, first: int) -> None:
        height, width = self.shape.numpy()[-2:]
        while len(out):
            matrix, row = divmod(first // width, height)
            count = min(-(-(first % width + len(out)) // width), max(1, _NUMBERS_AT_ONCE // width))
            numbers = self.rows(matrix, slice(row, row + count)).ravel()[first % width :][: len(out)]
            out[: len(numbers)] = numbers
            out, first = out[len(numbers) :], first + len(numbers)


class Dequantized(Matrices):
    """The numbers that a checkpoint's codes and scales stand for."""

    def __init__(self, weight: Weight, name: str | None) -> None:
        super().__init__(weight.shape, name)
        self.weight = weight

    def __reduce__(self) -> tuple[Any, ...]:
        return Dequantized, (self.weight, self.name)

    def rows(self, matrix: int, some: slice) -> np.ndarray:
        return read_weight(matrix_of(self.weight, matrix).taken(0, some))

    def stored_form(self, view: View) -> Weight | None:
        return _composed(view, self.weight)


def matrix_of(weight: Weight, index: int) -> Weight:
    """Returns one matrix of a stack, or the only one."""
    if len(weight.shape) == 2:
        return weight
    return weight.reshaped((math.prod(weight.shape[:-2]), *weight.shape[-2:])).taken(0, index)


def _composed(view: View, whole: Weight) -> Weight | None:
    """Applies a view to `whole` in place of its tensor. Returns None if two of its axes run along one of `whole`."""
    shape, first = whole.shape, view.offset + sum(int(axis[0]) for axis in view.axes)
    if view.shape == shape and not first and _is_one_run(view):
        return whole
    origin = np.array(np.unravel_index(first, shape))[:, None]
    indices = [np.array(np.unravel_index(first + listed(axis) - axis[0], shape)) for axis in view.axes]
    if np.sum([(each != origin).any(axis=1) for each in indices], axis=0).max() > 1:
        return None
    return whole.at(origin[:, 0], indices)


class Converted(Computed, Viewed):
    """A view's elements in another float type."""

    def __init__(self, view: View, dtype: ir.DataType, name: str | None = None) -> None:
        super().__init__(dtype, view.shape, name)
        self.view = view

    def __reduce__(self) -> tuple[Any, ...]:
        return Converted, (self.view, self.dtype, self.name)

    def read_into(self, out: np.ndarray, first: int) -> None:
        _read_flat(self.view, first, out)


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
    if out.dtype != view.tensor.dtype.numpy():
        elements = np.empty(len(out), view.tensor.dtype.numpy())
        _read_flat(view, first, elements)
        with np.errstate(over="ignore"):
            out[:] = widen(elements)
        return
    if _is_one_run(view):
        read_bytes(view.tensor, (span(view).start + first) * out.itemsize, out.nbytes, bytes_of(out))
        return
    width = math.prod(view.shape[1:])
    rows = slice(first // width, -(-(first + len(out)) // width))
    out[:] = read_view(view.taken(0, rows)).ravel()[first % width :][: len(out)]


def runs_of(view: View) -> list[tuple[ir.TensorProtocol, range]] | None:
    """Lists the stretches of tensors that hold a view's elements in their stored order, looking through joins."""
    if storage_order(view) is None:
        return None
    return _runs_of(view.tensor, span(view))


def _runs_of(tensor: ir.TensorProtocol, elements: range) -> list[tuple[ir.TensorProtocol, range]] | None:
    if not isinstance(tensor, Joined):
        return [(tensor, elements)]
    found = []
    for view, some in tensor.pieces(elements):
        runs = _is_one_run(view) and _runs_of(view.tensor, span(view)[some.start : some.stop])
        if not runs:
            return None
        found += runs
    return found
