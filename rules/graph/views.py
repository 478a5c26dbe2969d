"""Lazy views of stored tensors: which stored element each index of a view means."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

# The offset that each index along an axis adds. Nearly always a range, which costs no memory.
Axis: TypeAlias = "range | np.ndarray"

_LONGEST_LISTED_AXIS = 1 << 22


def _simplest(offsets: np.ndarray) -> Axis:
    """The offsets as a range, if they are evenly spaced."""
    step = int(offsets[1] - offsets[0]) if len(offsets) > 1 else 1
    if len(offsets) and step and (np.diff(offsets) == step).all():
        return range(int(offsets[0]), int(offsets[-1]) + step, step)
    return offsets


def listed(axis: Axis) -> np.ndarray:
    if isinstance(axis, range):
        return np.arange(axis.start, axis.stop, axis.step)
    return axis


class Unpacked(ir.LazyTensor):
    """The bytes of another tensor, read as narrower numbers, low bits first."""

    __slots__ = ("packed",)

    def __init__(self, packed: ir.TensorProtocol, dtype: ir.DataType, shape: Sequence[int]) -> None:
        def unpack() -> ir.TensorProtocol:
            return ir.PackedTensor(packed.numpy().ravel(), dtype, shape=shape)

        super().__init__(unpack, dtype, ir.Shape(shape), name=packed.name)
        self.packed = packed


class Viewed:
    """A tensor that has the numbers of a view of another, up to the rounding to its own type."""

    view: View


@functools.lru_cache(maxsize=256)
def _repeated(axis: range, size: int, block: int) -> Axis:
    """Repeat each offset over its block. It is cached, since every expert's scales repeat alike."""
    return _simplest(listed(axis)[np.arange(size) // block])


def _merge(outer: Axis, inner: Axis) -> Axis:
    if isinstance(outer, range) and isinstance(inner, range) and outer.step == inner.step * len(inner):
        start = outer.start + inner.start
        return range(start, start + outer.step * len(outer), inner.step)
    if len(outer) * len(inner) > _LONGEST_LISTED_AXIS:
        raise ValueError("a reshape scatters it too finely")
    return _simplest((listed(outer)[:, None] + listed(inner)).ravel())


def _split(axis: Axis, inner_size: int) -> tuple[Axis, Axis]:
    if isinstance(axis, range):
        return axis[::inner_size], range(0, axis.step * inner_size, axis.step)
    table = axis.reshape(-1, inner_size)
    if (table != table[:, :1] + (table[0] - table[0, 0])).any():
        raise ValueError("a reshape cuts across its stored order")
    return _simplest(table[:, 0]), _simplest(table[0] - table[0, 0])


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class View:
    """Element [i, j, ...] is element `offset + axes[0][i] + axes[1][j] + ...` of the flattened tensor."""

    tensor: ir.TensorProtocol
    offset: int
    axes: tuple[Axis, ...]

    @classmethod
    def of(cls, tensor: ir.TensorProtocol) -> View:
        if isinstance(tensor, Viewed):
            return tensor.view
        axes, stride = [], 1
        for size in reversed(tensor.shape.numpy()):
            axes.append(range(0, size * stride, stride))
            stride *= size or 1
        return cls(tensor, 0, tuple(reversed(axes)))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes))

    @property
    def key(self) -> tuple[object, ...]:
        """A key that is equal for views of the same elements."""
        return (id(self.tensor), self.offset, *(a if isinstance(a, range) else hash(a.tobytes()) for a in self.axes))

    def transposed(self, order: Sequence[int]) -> View:
        if sorted(order) != list(range(len(self.axes))):
            raise ValueError("a transpose does not fit its rank")
        return View(self.tensor, self.offset, tuple(self.axes[axis] for axis in order))

    def taken(self, axis: int, index: int | slice | np.ndarray) -> View:
        """Index one axis as NumPy does: an integer removes the axis."""
        axes = list(self.axes)
        if isinstance(index, int):
            return View(self.tensor, self.offset + int(axes.pop(axis)[index]), tuple(axes))
        offsets = axes[axis]
        if isinstance(offsets, range) and isinstance(index, slice):
            axes[axis] = offsets[index]
        else:
            axes[axis] = _simplest(listed(offsets)[index])
        return View(self.tensor, self.offset, tuple(axes))

    def at(self, origin: np.ndarray, paths: Sequence[np.ndarray]) -> View:
        """Make an axis of each [rank, size] path of indices from `origin`. No two may move along the same axis."""
        own = list(map(listed, self.axes))
        start = sum(int(axis[index]) for axis, index in zip(own, origin, strict=True))
        offsets = [np.sum([axis[steps] for axis, steps in zip(own, path, strict=True)], axis=0) for path in paths]
        return View(self.tensor, self.offset + start, tuple(_simplest(each - start) for each in offsets))

    def reshaped(self, shape: Sequence[int]) -> View:
        if math.prod(shape) != math.prod(self.shape) or 0 in shape:
            raise ValueError("a reshape does not fit its size")
        offset = self.offset + sum(int(axis[0]) for axis in self.axes if len(axis) == 1)
        unused = [axis for axis in self.axes if len(axis) > 1]
        axes: list[Axis] = []
        for size in reversed(shape):
            axis = unused.pop() if size > 1 else range(1)
            while len(axis) % size:
                axis = _merge(unused.pop(), axis)
            if len(axis) > size:
                outer, axis = _split(axis, size)
                unused.append(outer)
            axes.append(axis)
        return View(self.tensor, offset, tuple(reversed(axes)))

    def spread(self, shape: Sequence[int], blocks: Sequence[int] | None = None) -> View:
        """Repeat each element over its block of `shape`; without `blocks`, broadcast."""
        view = self.reshaped((1,) * (len(shape) - len(self.axes)) + self.shape)
        if blocks is None:
            blocks = [size if own == 1 else 1 for own, size in zip(view.shape, shape, strict=True)]
        axes = []
        for axis, size, block in zip(view.axes, shape, blocks, strict=True):
            if len(axis) != -(-size // block):
                raise ValueError("its scales do not fit its shape")
            if block == 1:
                axes.append(axis)
            elif isinstance(axis, range):
                axes.append(_repeated(axis, size, block))
            else:
                axes.append(axis[np.arange(size) // block])
        return View(view.tensor, view.offset, tuple(axes))


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Weight:
    """A constant operand: `(values - zero) * scales[0] * scales[1] * ...`, all of one shape."""

    values: View
    zero: View | None = None
    scales: tuple[View, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def views(self) -> tuple[View, ...]:
        if self.zero is None:
            return (self.values, *self.scales)
        return (self.values, *self.scales, self.zero)

    @property
    def key(self) -> tuple[object, ...]:
        return tuple(view.key for view in self.views)

    @property
    def nbytes(self) -> int:
        """The bytes that it takes up in the file, without its scales."""
        return math.prod(self.shape) * self.values.tensor.dtype.bitwidth // 8

    def _each(self, change: Callable[[View], View]) -> Weight:
        return Weight(change(self.values), self.zero and change(self.zero), tuple(map(change, self.scales)))

    def transposed(self, order: Sequence[int]) -> Weight:
        return self._each(lambda view: view.transposed(order))

    def taken(self, axis: int, index: int | slice | np.ndarray) -> Weight:
        return self._each(lambda view: view.taken(axis, index))

    def at(self, origin: np.ndarray, paths: Sequence[np.ndarray]) -> Weight:
        return self._each(lambda view: view.at(origin, paths))

    def reshaped(self, shape: Sequence[int]) -> Weight:
        return self._each(lambda view: view.reshaped(shape))

    def holds_the_same(self, other: Weight) -> bool:
        """Whether the two have the same numbers. It reads both, unless they are views of the same tensors."""
        if [view.key[1:] for view in self.views] != [view.key[1:] for view in other.views]:
            return False
        tensors = [(mine.tensor, theirs.tensor) for mine, theirs in zip(self.views, other.views, strict=True)]
        return all(a is b or (a.dtype == b.dtype and a.tobytes() == b.tobytes()) for a, b in tensors)

    def times(self, number: float) -> Weight:
        return Weight(self.values, self.zero, (*self.scales, filled(number, "float32", self.shape)))


@functools.lru_cache(maxsize=256)
def filled(number: float, dtype: str, shape: tuple[int, ...]) -> View:
    """A view in which every element is this number."""
    return View.of(ir.Tensor(np.full(1, number, dtype), name=f"the number {number:g}")).spread(shape)
