"""The shape of one node's result. Only the operators around a router are known; the rest give None."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import TypeAlias

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import axes_of, integer, integers, stored
from onnx_qmoe.rules.graph.nodes import (
    COMPARISONS,
    RESHAPES,
    attribute,
    axis_of,
    op_of,
    op_set,
    operand,
    operands,
    optional_operand,
    producer_of,
    subscripts_of,
)

Dims: TypeAlias = tuple[int | None, ...]
Lookup: TypeAlias = Callable[[ir.Value], Dims | None]
SAME_SHAPE = op_set(
    "Cast CastLike Identity Softmax LogSoftmax Hardmax Sigmoid Softplus Relu Gelu Tanh Erf Exp Log Sqrt Neg Abs Not "
    "Floor Ceil Sign Clip Reciprocal CumSum Dropout ScatterElements ScatterND QuantizeLinear DequantizeLinear "
    "LayerNormalization RMSNormalization SimplifiedLayerNormalization SkipLayerNormalization BatchNormalization "
    "SkipSimplifiedLayerNormalization QuickGelu FastGelu BiasGelu Swish SwiGLU GeGLU LeakyRelu MoE QMoE GatedAdd"
)
BROADCASTING = op_set("Add Sub Mul Div Pow Max Min Sum Mod Where And Or Xor") | COMPARISONS


def _broadcast_size(sizes: Dims) -> int | None:
    for size in sizes:
        if size not in (1, None):
            return size
    return None if None in sizes else 1


@functools.lru_cache(maxsize=1024)
def _broadcast(*shapes: Dims) -> Dims:
    columns = itertools.zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1)
    return tuple(map(_broadcast_size, columns))[::-1]


def sizes_in(value: ir.Value, lookup: Lookup) -> Dims | None:
    """The contents of a shape vector, with None for each computed entry."""
    listed, node = integers(value), value.producer()
    if listed is not None:
        return tuple(size if size > 0 else None for size in listed)
    sizes = None if node is None else _computed_sizes(node, lookup)
    if sizes is not None:
        return sizes
    known = lookup(value)
    if known is None or None in known or math.prod(filter(None, known)) >= 64:
        return None
    return (None,) * math.prod(filter(None, known))


def _with(shape: Dims, axis: int, *sizes: int | None) -> Dims:
    axis = range(len(shape))[axis]
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def _computed_sizes(node: ir.Node, lookup: Lookup) -> Dims | None:
    op = op_of(node)
    if op == "Shape":
        known = lookup(operand(node, 0))
        return known and known[attribute(node, "start", 0) : attribute(node, "end")]
    if op == "Concat":
        parts = [sizes_in(part, lookup) for part in operands(node)]
        if None in parts:
            return None
        return tuple(size for part in parts for size in part or ())
    if op in RESHAPES or op == "Cast":
        return sizes_in(operand(node, 0), lookup)
    if op == "Where" and producer_of(node.inputs[0], "Equal"):  # how a trace turns the -1 of an expand into 1
        return sizes_in(operand(node, 2), lookup)
    if op not in ("Gather", "Slice"):
        return None
    whole, picks = sizes_in(operand(node, 0), lookup), integers(operand(node, 1))
    if whole is None or picks is None:
        return None
    if op == "Gather":
        return tuple(whole[pick] for pick in picks)
    stops = integers(operand(node, 2))
    return stops and whole[picks[0] : stops[0] : integer(optional_operand(node, 4))]  # type: ignore[return-value]


def infer(node: ir.Node, lookup: Lookup) -> Dims | None:
    op, shapes = node.op_type, [lookup(value) for value in node.inputs if value is not None]
    if op in BROADCASTING:
        return _infer_broadcast(node, shapes)
    if op == "ConstantOfShape":
        return sizes_in(operand(node, 0), lookup)
    if op == "Reshape":
        return _infer_reshape(node, shapes[0], lookup)
    if op in ("Gemm", "FusedGemm") and shapes[1]:
        return (None, shapes[1][1 - attribute(node, "transB", 0)])
    if op in ("Gemm", "FusedGemm", "Flatten"):
        return (None, None)
    first = shapes[0]
    if op == "Range":
        return (None,)
    if op == "NonZero":
        return (len(first or ()) or None, None)
    if op == "Shape":
        return (None if first is None else len(sizes_in(node.outputs[0], lookup) or ()),)
    if op in SAME_SHAPE or first is None:
        return first
    if op == "Expand":
        target = sizes_in(operand(node, 1), lookup)
        return None if target is None else _broadcast(target, first)
    if op == "Tile":
        times = sizes_in(operand(node, 1), lookup) or (None,) * len(first)
        return tuple(size and count and size * count for size, count in zip(first, times, strict=True))
    if op == "TopK":
        return _with(first, axis_of(node), (sizes_in(operand(node, 1), lookup) or (None,))[0])
    if op == "Concat":
        return _infer_concat(node, first, shapes)
    if op == "Einsum":
        return _infer_einsum(node, shapes)
    if op in ("MatMul", "MatMulInteger", "Gather", "GatherND", "GatherElements", "Conv"):
        return None if shapes[1] is None else _infer_from_two(node, first, shapes[1])
    return _infer_from_one(node, first)


def _infer_reshape(node: ir.Node, before: Dims | None, lookup: Lookup) -> Dims | None:
    """A trace flattens the last axes as Concat(Slice(Shape(x), 0, n), -1)."""
    after, joined = sizes_in(operand(node, 1), lookup), producer_of(node.inputs[1], "Concat")
    if not before or not after or joined is None or [integers(part) for part in joined.inputs[1:]] != [[-1]]:
        return after
    cut, merged = producer_of(joined.inputs[0], "Slice"), before[len(after) - 1 :]
    if cut is None or integers(cut.inputs[1]) != [0] or optional_operand(cut, 4) is not None or None in merged:
        return after
    shape = producer_of(cut.inputs[0], "Shape")
    if shape is None or shape.attributes or shape.inputs[0] is not node.inputs[0]:
        return after
    return (*after[:-1], math.prod(filter(None, merged)))


def _infer_broadcast(node: ir.Node, shapes: list[Dims | None]) -> Dims | None:
    known = [shape for shape in shapes if shape is not None]
    if len(known) == len(shapes):
        return _broadcast(*known)
    # An operand of unknown rank is taken to be no larger than another computed one.
    if any(shape is not None and stored(value) is None for value, shape in zip(operands(node), shapes, strict=True)):
        return _broadcast(*known, (None,) * max(map(len, known)))
    return None


def _infer_concat(node: ir.Node, first: Dims, shapes: list[Dims | None]) -> Dims:
    axis, total = attribute(node, "axis"), 0
    for shape in shapes:
        if not shape or shape[axis] is None:
            return _with(first, axis, None)
        total += shape[axis]
    return _with(first, axis, total)


def _infer_einsum(node: ir.Node, shapes: list[Dims | None]) -> Dims | None:
    inputs, result = subscripts_of(node)
    sizes: dict[str, Dims] = {}
    for letters, shape in zip(inputs, shapes, strict=True):
        if shape is None:
            return None
        for letter in letters:
            count = len(shape) - len(letters[letters.index(letter) + 1 :]) if letter == "." else 1
            sizes[letter], shape = _broadcast(sizes.get(letter, ()), shape[:count]), shape[count:]
    return tuple(size for letter in result for size in sizes.get(letter, ()))


def _infer_slice(node: ir.Node, shape: Dims) -> Dims:
    starts, stops = integers(operand(node, 1)), integers(operand(node, 2))
    axes = integers(optional_operand(node, 3)) or range(len(starts or shape))
    steps = integers(optional_operand(node, 4)) or [1] * len(axes)
    for index, axis in enumerate(axes):
        size = shape[axis]
        if size and starts and stops:
            shape = _with(shape, axis, len(range(size)[starts[index] : stops[index] : steps[index]]))
        else:
            shape = _with(shape, axis, None)
    return shape


def _infer_split(node: ir.Node, shape: Dims) -> Dims:
    """All the outputs share the answer, so it gives a size only if they are equal."""
    axis, listed, parts = axis_of(node), optional_operand(node, 1), len(node.outputs)
    sizes, whole = set(integers(listed) or ()), shape[axis]
    if listed is None and whole and whole % parts == 0:
        sizes = {whole // parts}
    return _with(shape, axis, sizes.pop() if len(sizes) == 1 else None)


def _infer_from_two(node: ir.Node, first: Dims, second: Dims) -> Dims | None:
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


def _infer_from_one(node: ir.Node, first: Dims) -> Dims | None:
    op = node.op_type
    if op == "Split":
        return _infer_split(node, first)
    if op == "Slice":
        return _infer_slice(node, first)
    if op in ("MatMulNBits", "MatMulBnb4"):
        return (*first[:-1], attribute(node, "N"))
    if op == "Compress" and "axis" in node.attributes:
        return _with(first, axis_of(node), None)
    if op == "Transpose":
        return tuple(first[axis] for axis in attribute(node, "perm", range(len(first))[::-1]))
    if op == "OneHot" and axis_of(node) in (-1, len(first)):
        return (*first, integer(operand(node, 1)))
    if op == "ArgMax":
        return _reduced(first, [axis_of(node)], attribute(node, "keepdims", 1))
    if op not in ("Unsqueeze", "Squeeze") and not op.startswith("Reduce"):
        return None
    axes = axes_of(node)
    if not axes:
        return None
    if op == "Unsqueeze":
        rank, kept = len(first) + len(axes), iter(first)
        return tuple(1 if axis in axes or axis - rank in axes else next(kept, None) for axis in range(rank))
    return _reduced(first, axes, op != "Squeeze" and attribute(node, "keepdims", 1))


def _reduced(shape: Dims, axes: list[int], keepdims: bool) -> Dims:
    sizes: list[int | None] = []
    for axis, size in enumerate(shape):
        if axis not in axes and axis - len(shape) not in axes:
            sizes.append(size)
        elif keepdims:
            sizes.append(1)
    return tuple(sizes)
