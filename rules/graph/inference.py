"""The shape of one node's result. Only the operators around a router are known; the rest give None."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import TypeAlias

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import axes_of, integer, integers, splat_value, stored
from onnx_qmoe.rules.graph.nodes import (
    attribute,
    axis_of,
    both_orders,
    op_of,
    operand,
    operands,
    optional_operand,
    producer_of,
    subscripts_of,
)
from onnx_qmoe.rules.graph.operators import BROADCASTING, RESHAPES, SAME_SHAPE
from onnx_qmoe.rules.graph.slices import TO_THE_END, AxisSlice, axis_slices

Dims: TypeAlias = tuple[int | None, ...]
Lookup: TypeAlias = Callable[[ir.Value], Dims | None]

_HIGHEST_RANK = 63


def element_count(shape: Dims | None) -> int | None:
    """The product of the sizes, if all of them are fixed."""
    if shape is None or None in shape:
        return None
    return math.prod(size for size in shape if size is not None)


def sizes_in(value: ir.Value, lookup: Lookup) -> Dims | None:
    """The contents of a shape vector, with None for each computed entry."""
    listed = integers(value)
    if listed is not None:
        return tuple(size if size > 0 else None for size in listed)
    sizes = _computed_sizes(value.producer(), lookup)
    if sizes is not None:
        return sizes
    rank = element_count(lookup(value))
    if rank is None or rank > _HIGHEST_RANK:
        return None
    return (None,) * rank


def _computed_sizes(node: ir.Node | None, lookup: Lookup) -> Dims | None:
    if node is None:
        return None
    op = op_of(node)
    if op == "Shape":
        known = lookup(operand(node, 0))
        return known and known[attribute(node, "start", 0) : attribute(node, "end")]
    if op == "Concat":
        parts = [sizes_in(part, lookup) for part in operands(node)]
        if None in parts:
            return None
        return tuple(size for part in parts for size in part or ())
    if op in RESHAPES or (op == "Cast" and ir.DataType(attribute(node, "to")).bitwidth >= 32):
        return sizes_in(operand(node, 0), lookup)
    if op == "Where" and _replaces_minus_one(node):
        return sizes_in(operand(node, 2), lookup)
    if op not in ("Gather", "Slice"):
        return None
    whole, picks = sizes_in(operand(node, 0), lookup), integers(operand(node, 1))
    if whole is None or picks is None:
        return None
    if op == "Gather":
        return tuple(whole[pick] for pick in picks)
    cut = axis_slices(node)[0]
    if _sliced_size(len(whole), cut) is None:
        return None
    return whole[cut.start : cut.stop : cut.step]


def _replaces_minus_one(node: ir.Node) -> bool:
    """Whether this is Where(sizes == -1, 1, sizes), which a trace puts before an Expand."""
    equal = producer_of(node.inputs[0], "Equal")
    return equal is not None and any(a is node.inputs[2] and splat_value(b) == -1 for a, b in both_orders(equal))


def infer(node: ir.Node, lookup: Lookup) -> Dims | None:
    """The shape of the node's first output. `lookup` gives those of its inputs."""
    op = node.op_type
    if op in BROADCASTING:
        return _elementwise(node, lookup)
    first = lookup(operand(node, 0))
    if op in SAME_SHAPE:
        return first
    if op == "Reshape":
        return _reshape(node, first, lookup)
    if op == "ConstantOfShape":
        return sizes_in(operand(node, 0), lookup)
    if op in ("Gemm", "FusedGemm"):
        weights = lookup(operand(node, 1)) or (None, None)
        return (None, weights[1 - attribute(node, "transB", 0)])
    if op == "Flatten":
        return (None, None)
    if op == "Range":
        return (None,)
    if op == "NonZero":
        return (len(first or ()) or None, None)
    if first is None:
        return (None,) if op == "Shape" else None
    if op in _FROM_TWO_SHAPES:
        second = lookup(operand(node, 1))
        if second is None:
            return None
        return _from_two_shapes(node, first, second)
    if op.startswith("Reduce"):
        return _reduced(first, axes_of(node), attribute(node, "keepdims", 1))
    if op in _RULES:
        return _RULES[op](node, first, lookup)
    return _from_attributes(node, first)


def _with(shape: Dims, axis: int, *sizes: int | None) -> Dims:
    """The shape with these sizes in place of one axis."""
    axis = range(len(shape))[axis]
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def _broadcast_size(sizes: Dims) -> int | None:
    for size in sizes:
        if size not in (1, None):
            return size
    if None in sizes:
        return None
    return 1


@functools.lru_cache(maxsize=1024)
def _broadcast(*shapes: Dims) -> Dims:
    columns = itertools.zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1)
    return tuple(map(_broadcast_size, columns))[::-1]


def _elementwise(node: ir.Node, lookup: Lookup) -> Dims | None:
    inputs = operands(node)
    known = [shape for shape in map(lookup, inputs) if shape is not None]
    if len(known) == len(inputs):
        return _broadcast(*known)
    # An operand of unknown rank is taken to be no larger than another computed one.
    if any(lookup(value) is not None and stored(value) is None for value in inputs):
        return _broadcast(*known, (None,) * max(map(len, known)))
    return None


def _reshape(node: ir.Node, before: Dims | None, lookup: Lookup) -> Dims | None:
    after = sizes_in(operand(node, 1), lookup)
    if before and after and _flattens_last_axes(node):
        return (*after[:-1], element_count(before[len(after) - 1 :]))
    return after


def _flattens_last_axes(reshape: ir.Node) -> bool:
    """Whether this is Reshape(x, Concat(Slice(Shape(x), 0, n), -1)), as a trace writes it."""
    joined = producer_of(reshape.inputs[1], "Concat")
    if joined is None or [integers(part) for part in joined.inputs[1:]] != [[-1]]:
        return False
    cut = producer_of(joined.inputs[0], "Slice")
    if cut is None or integers(cut.inputs[1]) != [0] or optional_operand(cut, 4) is not None:
        return False
    shape = producer_of(cut.inputs[0], "Shape")
    return shape is not None and not shape.attributes and shape.inputs[0] is reshape.inputs[0]


def _expand(node: ir.Node, shape: Dims, lookup: Lookup) -> Dims | None:
    target = sizes_in(operand(node, 1), lookup)
    if target is None:
        return None
    return _broadcast(target, shape)


def _tile(node: ir.Node, shape: Dims, lookup: Lookup) -> Dims:
    times = sizes_in(operand(node, 1), lookup) or (None,) * len(shape)
    return tuple(map(element_count, zip(shape, times, strict=True)))


def _top_k(node: ir.Node, shape: Dims, lookup: Lookup) -> Dims:
    k = sizes_in(operand(node, 1), lookup) or (None,)
    return _with(shape, axis_of(node), k[0])


def _concat(node: ir.Node, first: Dims, lookup: Lookup) -> Dims:
    axis, total = axis_of(node), 0
    for shape in map(lookup, operands(node)):
        if not shape or shape[axis] is None:
            return _with(first, axis, None)
        total += shape[axis] or 0
    return _with(first, axis, total)


def _einsum(node: ir.Node, _: Dims, lookup: Lookup) -> Dims | None:
    if "->" not in attribute(node, "equation"):
        return None
    inputs, result = subscripts_of(node)
    sizes: dict[str, Dims] = {}
    for letters, shape in zip(inputs, map(lookup, operands(node)), strict=True):
        if shape is None:
            return None
        under_ellipsis = len(shape) - len(letters) + 1
        for letter in letters:
            count = under_ellipsis if letter == "." else 1
            sizes[letter] = _broadcast(sizes.get(letter, ()), shape[:count])
            shape = shape[count:]
    return tuple(size for letter in result for size in sizes.get(letter, ()))


def _slice(node: ir.Node, shape: Dims, _: Lookup) -> Dims:
    for cut in axis_slices(node):
        if cut.axis is None or (cut.start is None and optional_operand(node, 3) is None):  # it may cut any axis
            return (None,) * len(shape)
        shape = _with(shape, cut.axis, _sliced_size(shape[cut.axis], cut))
    return shape


def _sliced_size(size: int | None, cut: AxisSlice) -> int | None:
    if not size or cut.start is None or cut.stop is None or cut.step is None:
        return None
    if cut.step < 0 and (cut.start < -size or cut.stop >= TO_THE_END):  # the runtime clamps these unlike Python
        return None
    return len(range(size)[cut.start : cut.stop : cut.step])


def _split(node: ir.Node, shape: Dims, _: Lookup) -> Dims:
    """The shape of all the outputs, which has a size along the axis only if they are equal."""
    axis, listed, parts = axis_of(node), optional_operand(node, 1), len(node.outputs)
    sizes, whole = set(integers(listed) or ()), shape[axis]
    if listed is None and whole and whole % parts == 0:
        return _with(shape, axis, whole // parts)
    if len(sizes) == 1:
        return _with(shape, axis, sizes.pop())
    return _with(shape, axis, None)


def _unsqueeze(node: ir.Node, shape: Dims, _: Lookup) -> Dims | None:
    axes, sizes = axes_of(node), list(shape)
    if not axes:
        return None
    for axis in sorted(axis % (len(shape) + len(axes)) for axis in axes):
        sizes.insert(axis, 1)
    return tuple(sizes)


_RULES: dict[str, Callable[[ir.Node, Dims, Lookup], Dims | None]] = {
    "Expand": _expand,
    "Tile": _tile,
    "TopK": _top_k,
    "Concat": _concat,
    "Einsum": _einsum,
    "Slice": _slice,
    "Split": _split,
    "Unsqueeze": _unsqueeze,
}
_FROM_TWO_SHAPES = ("MatMul", "MatMulInteger", "Gather", "GatherND", "GatherElements", "Conv")


def _from_two_shapes(node: ir.Node, first: Dims, second: Dims) -> Dims | None:
    op = node.op_type
    if op.startswith("MatMul") and min(len(first), len(second)) >= 2:
        return (*_broadcast(first[:-2], second[:-2]), first[-2], second[-1])
    if op == "MatMul" and (len(first), len(second)) == (1, 2):
        return second[1:]
    if op == "Conv":
        return (first[0], second[0], *[None] * (len(first) - 2))
    if op == "Gather":
        return _with(first, axis_of(node), *second)
    if op == "GatherND" and second and second[-1] and not attribute(node, "batch_dims"):
        return (*second[:-1], *first[second[-1] :])
    if op == "GatherElements":
        return second
    return None


def _from_attributes(node: ir.Node, shape: Dims) -> Dims | None:
    op = node.op_type
    if op == "Shape":
        return (len(shape[attribute(node, "start", 0) : attribute(node, "end")]),)
    if op in ("MatMulNBits", "MatMulBnb4"):
        return (*shape[:-1], attribute(node, "N"))
    if op == "Compress" and "axis" in node.attributes:
        return _with(shape, axis_of(node), None)
    if op == "Transpose":
        return tuple(shape[axis] for axis in attribute(node, "perm", range(len(shape))[::-1]))
    if op == "OneHot" and axis_of(node) in (-1, len(shape)):
        return (*shape, integer(operand(node, 1)))
    if op == "ArgMax":
        return _reduced(shape, [axis_of(node)], attribute(node, "keepdims", 1))
    if op == "Squeeze":
        return _reduced(shape, axes_of(node), keepdims=False)
    return None


def _reduced(shape: Dims, axes: list[int] | None, keepdims: bool) -> Dims | None:
    if not axes:
        return None
    sizes: list[int | None] = []
    for axis, size in enumerate(shape):
        if axis not in axes and axis - len(shape) not in axes:
            sizes.append(size)
        elif keepdims:
            sizes.append(1)
    return tuple(sizes)
