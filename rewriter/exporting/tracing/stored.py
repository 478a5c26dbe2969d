"""A torch tensor that stays in the checkpoint's files until something computes with it."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from onnx_qmoe.io.arrays import read_view, span
from onnx_qmoe.io.lazy import Joined
from onnx_qmoe.rules.graph.views import View

aten = torch.ops.aten
_NUMBERS_AT_ONCE = 1 << 23
_MOST_PIECES = 1024  # of each tensor in a concatenation


def onnx_type(dtype: torch.dtype) -> ir.DataType:
    return ir.tensor_adapters.from_torch_dtype(dtype)


def torch_type(dtype: ir.DataType) -> torch.dtype:
    return ir.tensor_adapters.to_torch_dtype(dtype)


class Stored(torch.Tensor):  # type: ignore[misc]
    """A view of the checkpoint, in the type that it will be read as. Moving its elements reads nothing.

    transformers loads these as it would real tensors, so its own rules rename, stack and tie them.
    """

    source: View
    keys: frozenset[str]  # the checkpoint's tensors that it comes from
    label = ""  # the parameter that it belongs to
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, source: View, keys: frozenset[str], dtype: torch.dtype | None = None, label: str = "") -> Stored:
        tensor = torch.Tensor._make_wrapper_subclass(cls, source.shape, dtype=dtype or torch_type(source.tensor.dtype))
        tensor.source, tensor.keys, tensor.label = source, keys, label
        return tensor

    def __repr__(self) -> str:
        return f"Stored({self.label}, {list(self.shape)})"

    def seen_as(self, source: View, dtype: torch.dtype | None = None) -> Stored:
        return Stored(source, self.keys, dtype or self.dtype, self.label)

    def read(self) -> torch.Tensor:
        array = np.asarray(read_view(self.source))
        bits = torch.from_numpy(array.view(f"i{array.itemsize}"))  # torch takes no bfloat16 from NumPy
        return bits.view(torch_type(self.source.tensor.dtype)).to(self.dtype)

    @classmethod
    def __torch_dispatch__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = kept_on_disk(func, args, kwargs)
        if result is NotImplemented and func.overloadpacket in _IN_PIECES:
            result = _IN_PIECES[func.overloadpacket](*args, **kwargs)
        if result is not NotImplemented:
            return result
        if func._schema.is_mutable and isinstance(args[0], Stored):
            raise NotImplementedError(f"its code changes a weight in place, with {func}")
        args, kwargs = tree_map_only(Stored, Stored.read, (args, kwargs))
        return func(*args, **kwargs)


def kept_on_disk(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Returns the result of an operator that only moves or converts stored elements, or else NotImplemented."""
    if not all(isinstance(each, Stored) for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)):
        return NotImplemented
    if func.overloadpacket in _MOVES:
        return _MOVES[func.overloadpacket](*args, **kwargs)
    if func._can_decompose():
        return func.decompose(*args, **kwargs)
    if func.is_view and func is not aten.view.dtype:
        return _viewed(func, *args, **kwargs)
    return NotImplemented


def _viewed(func: Any, tensor: Stored, *args: Any, **kwargs: Any) -> Any:
    """Lets torch work out the strides of a view."""
    source = tensor.source
    steps = [axis.step for axis in source.axes if isinstance(axis, range)]
    results = func(torch.empty_strided(source.shape, steps, device="meta"), *args, **kwargs)
    if any(not each.numel() or 0 in each.stride() for each in tree_leaves(results)):
        return NotImplemented

    def seen(result: torch.Tensor) -> Stored:
        axes = [range(0, size * step, step) for size, step in zip(result.shape, result.stride(), strict=True)]
        return tensor.seen_as(View(source.tensor, span(source).start + result.storage_offset(), tuple(axes)))

    return tree_map(seen, results)


def _reshaped(tensor: Stored, shape: Sequence[int]) -> Any:
    if isinstance(shape, torch.dtype):
        return NotImplemented
    try:
        return _viewed(aten.view.default, tensor, shape)
    except (RuntimeError, ValueError):  # no strides describe it
        return tensor.seen_as(View.of(Joined([tensor.source], tensor.shape))).view(shape)


def _converted(tensor: Stored, dtype: torch.dtype | None = None, **_: Any) -> Any:
    if dtype not in (None, tensor.dtype) and not (dtype.is_floating_point and tensor.dtype.is_floating_point):
        return NotImplemented
    return tensor.seen_as(tensor.source, dtype)


def _concatenated(tensors: Sequence[Stored], dim: int = 0) -> Any:
    first, axis = tensors[0], dim % tensors[0].ndim
    if len({each.dtype.is_floating_point or each.dtype for each in tensors}) > 1:
        return NotImplemented
    if math.prod(first.shape[:axis]) > _MOST_PIECES:
        return _concatenated([each.transpose(0, axis) for each in tensors]).transpose(0, axis)
    shape = torch.cat([torch.empty(each.shape, device="meta") for each in tensors], axis).shape
    views = []
    for indices in itertools.product(*map(range, shape[:axis])):
        views += [functools.reduce(lambda view, index: view.taken(0, index), indices, each.source) for each in tensors]
    keys = frozenset().union(*(each.keys for each in tensors))
    dtype = first.dtype if all(each.dtype == first.dtype for each in tensors) else torch.float32
    return Stored(View.of(Joined(views, shape)), keys, dtype, first.label)


def _stacked(tensors: Sequence[Stored], dim: int = 0) -> Any:
    axis = dim % (tensors[0].ndim + 1)
    shape = [*tensors[0].shape[:axis], 1, *tensors[0].shape[axis:]]
    return _concatenated([each.seen_as(each.source.reshaped(shape)) for each in tensors], axis)


def slabs(tensor: Stored) -> Sequence[Stored]:
    return tensor.split(max(1, _NUMBERS_AT_ONCE // math.prod(tensor.shape[1:])))


def _linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
    if not isinstance(weight, Stored):
        return NotImplemented
    y = torch.cat([torch.nn.functional.linear(x, rows.read()) for rows in slabs(weight)], dim=-1)
    if bias is None:
        return y
    return y + bias


def _matmul(x: torch.Tensor, weight: torch.Tensor) -> Any:
    if not isinstance(weight, Stored) or weight.ndim != 2:
        return NotImplemented
    pieces = slabs(weight)
    parts = x.split([len(rows) for rows in pieces], dim=-1)
    return sum(part @ rows.read() for part, rows in zip(parts, pieces, strict=True))


def _batched_matmul(x: torch.Tensor, weights: torch.Tensor) -> Any:
    return torch.stack([rows @ weight for rows, weight in zip(x, weights, strict=True)])


def _embedding(table: torch.Tensor, ids: torch.Tensor, *_: Any) -> Any:
    if not isinstance(table, Stored):
        return NotImplemented
    return torch.stack([table[row].read() for row in ids.ravel().tolist()]).unflatten(0, ids.shape)


def _equal(one: torch.Tensor, other: torch.Tensor) -> Any:
    if not (isinstance(one, Stored) and isinstance(other, Stored)) or not one.ndim or one.shape != other.shape:
        return NotImplemented
    return all(torch.equal(a.read(), b.read()) for a, b in zip(slabs(one), slabs(other), strict=True))


_MOVES: dict[Any, Callable[..., Any]] = {aten.cat: _concatenated, aten.stack: _stacked}
_MOVES |= dict.fromkeys((aten.alias, aten.detach, aten.clone, aten._to_copy), _converted)
_MOVES |= dict.fromkeys((aten.view, aten._unsafe_view, aten.reshape), _reshaped)
# These read a large operand a piece at a time.
_IN_PIECES: dict[Any, Callable[..., Any]] = {
    aten.linear: _linear,
    aten.matmul: _matmul,
    aten.bmm: _batched_matmul,
    aten.embedding: _embedding,
    aten.equal: _equal,
}
