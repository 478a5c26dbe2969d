"""Ranks, fixed sizes and element types, where the file does not declare them.

ONNX's own inference stops at the first contrib operator and needs a second copy of the graph. This
one pass knows only the operators around a router, and says None for the rest.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import TypeAlias

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import axes_of, integer, integers, stored
from onnx_qmoe.rules.graph.nodes import (
    CASTS,
    attribute,
    maker,
    memoized,
    op_of,
    op_set,
    operand,
    operands,
    optional_operand,
)

Dims: TypeAlias = tuple[int | None, ...]
Lookup: TypeAlias = Callable[[ir.Value], Dims | None]

_SAME_SHAPE = op_set(
    "Cast CastLike Identity Softmax LogSoftmax Sigmoid Softplus Relu Gelu Tanh Erf Exp Log Sqrt Neg Abs Not Floor "
    "Clip Reciprocal CumSum Dropout ScatterElements ScatterND DequantizeLinear LayerNormalization "
    "RMSNormalization SimplifiedLayerNormalization SkipLayerNormalization SkipSimplifiedLayerNormalization "
    "QuickGelu"
)
_BROADCASTING = op_set("Add Sub Mul Div Pow Max Min Sum Mod Where And Or Equal Less Greater LessOrEqual")
_BOOLEAN = op_set("Equal Less Greater LessOrEqual GreaterOrEqual Not And Or IsNaN")
_INDEXING = frozenset({"ArgMax", "ArgMin", "NonZero", "Shape", "Size"})
_TYPED_BY_INPUT = {"Where": 1, "OneHot": 2, "CastLike": 1, "DequantizeLinear": 1}


def _declared(value: ir.Value) -> Dims | None:
    tensor = stored(value)
    shape = value.shape if tensor is None else tensor.shape
    return None if shape is None else tuple(size if isinstance(size, int) and size >= 0 else None for size in shape)


def dims(value: ir.Value) -> Dims | None:
    """One entry an axis: its size where that is fixed."""
    declared = _declared(value)
    if declared is not None or not isinstance(value.graph, ir.Graph):
        return declared
    return _inferred(value.graph).get(value)


def width(value: ir.Value) -> int | None:
    known = dims(value)
    return known[-1] if known else None


def is_last_axis(axis: int, value: ir.Value) -> bool:
    known = dims(value)
    return axis == -1 or (known is not None and axis == len(known) - 1)


def dtype_of(value: ir.Value) -> ir.DataType | None:
    """The answer is kept for every value on the way back, which may lead through the whole model."""
    known, passed = _types_in(value.graph), []
    found: ir.Value | ir.DataType | None = value
    while isinstance(found, ir.Value):
        passed.append(found)
        found = known[found] if found in known else _type_or_its_source(found)
    known.update(dict.fromkeys(passed, found))
    return found


@memoized
def _types_in(graph: object) -> dict[ir.Value, ir.DataType | None]:
    return {}


def _type_or_its_source(value: ir.Value) -> ir.Value | ir.DataType | None:
    tensor, node, declared = stored(value), value.producer(), value.dtype
    if tensor is not None:
        return tensor.dtype
    if declared is not None or node is None or (op := node.op_type) in ("If", "Loop", "Scan") or not node.inputs:
        return declared
    if op == "Cast" or "output_dtype" in node.attributes.data:
        return ir.DataType(attribute(node, "to", attribute(node, "output_dtype")))
    if op in _INDEXING or (op == "TopK" and value.index() == 1):
        return ir.DataType.INT64
    if op in _BOOLEAN:
        return ir.DataType.BOOL
    if op == "ConstantOfShape":
        return getattr(attribute(node, "value"), "dtype", ir.DataType.FLOAT)
    return optional_operand(node, _TYPED_BY_INPUT.get(op, 0))


def keeps_values(node: ir.Node) -> bool:
    """Whether this is a cast that at most rounds: to a float type, or between integer types."""
    if op_of(node) not in CASTS:
        return False
    before, after = dtype_of(operand(node, 0)), dtype_of(node.outputs[0])
    if after is None or after.bitwidth < 16:
        return False
    return after.is_floating_point() or (before is not None and not before.is_floating_point())


@memoized
def _inferred(graph: ir.Graph) -> dict[ir.Value, Dims | None]:
    found: dict[ir.Value, Dims | None] = {}

    def lookup(value: ir.Value) -> Dims | None:
        if value not in found:
            found[value] = _declared(value) if value.graph is graph else dims(value)
        return found[value]

    for node in graph:
        outputs = node.outputs
        if node.inputs and outputs and outputs[0].shape is None:
            try:
                result = found[outputs[0]] = _infer(node, lookup)
            except (IndexError, TypeError):  # an axis out of range: the runtime will say so
                result = found[outputs[0]] = None
            if len(outputs) > 1 and (node.op_type in ("TopK", "Split") or node.op_type.startswith("Skip")):
                found.update(dict.fromkeys(outputs, result))
    return found


@functools.lru_cache(maxsize=1024)
def _broadcast(*shapes: Dims) -> Dims:
    columns = itertools.zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1)
    merged = [next((s for s in sizes if s not in (1, None)), None if None in sizes else 1) for sizes in columns]
    return tuple(reversed(merged))


def _sizes(value: ir.Value, lookup: Lookup) -> Dims | None:
    """The contents of a shape vector, with None for each computed entry."""
    if (listed := integers(value)) is not None:
        return tuple(size if size > 0 else None for size in listed)
    if node := maker(value, "Shape"):
        known = lookup(operand(node, 0))
        return None if known is None else known[attribute(node, "start", 0) : attribute(node, "end")]
    if node := maker(value, "Concat"):
        parts = [_sizes(part, lookup) for part in operands(node)]
        return None if None in parts else tuple(size for part in parts for size in part or ())
    known = lookup(value)
    return (None,) * known[0] if known and known[0] is not None and known[0] < 64 else None


def _with(shape: Dims, axis: int, *sizes: int | None) -> Dims:
    axis = range(len(shape))[axis]
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def _infer(node: ir.Node, lookup: Lookup) -> Dims | None:
    op, shapes = node.op_type, [lookup(value) for value in node.inputs if value is not None]
    if op in ("Reshape", "ConstantOfShape"):
        return _sizes(operands(node)[-1], lookup)
    if op == "Expand":
        target = _sizes(operand(node, 1), lookup)
        return None if target is None or shapes[0] is None else _broadcast(target, shapes[0])
    if op in ("Gemm", "FusedGemm", "Flatten"):
        return (None, None if op == "Flatten" or not shapes[1] else shapes[1][1 - attribute(node, "transB", 0)])
    if op in _BROADCASTING:
        known = [shape for shape in shapes if shape is not None]
        if len(known) == len(shapes):
            return _broadcast(*known)
        # An operand of unknown rank is taken to be no larger than another computed one.
        computed = any(s is not None and stored(v) is None for v, s in zip(operands(node), shapes, strict=True))
        return _broadcast(*known, (None,) * max(map(len, known))) if computed else None
    if op == "Shape":
        return (None if shapes[0] is None else len(_sizes(node.outputs[0], lookup) or ()),)
    if op in _SAME_SHAPE or shapes[0] is None:
        return shapes[0]
    return _infer_from_first(node, shapes[0], shapes[1] if len(shapes) > 1 else None, shapes)


def _infer_from_first(node: ir.Node, first: Dims, second: Dims | None, shapes: list[Dims | None]) -> Dims | None:
    op = node.op_type
    if op == "MatMul" and second is not None and min(len(first), len(second)) >= 2:
        return (*_broadcast(first[:-2], second[:-2]), first[-2], second[-1])
    if op == "TopK":
        return _with(first, attribute(node, "axis", -1), integer(operand(node, 1)))
    if op == "Split":
        return _with(first, attribute(node, "axis", 0), None)
    if op == "Slice":
        sliced = integers(optional_operand(node, 3)) or range(len(first))
        return tuple(None if a in sliced or a - len(first) in sliced else size for a, size in enumerate(first))
    if op == "Transpose":
        return tuple(first[axis] for axis in attribute(node, "perm", range(len(first))[::-1]))
    if op == "Concat":
        sizes = [shape[attribute(node, "axis")] if shape else None for shape in shapes]
        return _with(first, attribute(node, "axis"), None if None in sizes else sum(filter(None, sizes)))
    if op == "Gather" and second is not None:
        return _with(first, attribute(node, "axis", 0), *second)
    if op == "GatherND" and second and second[-1] and not attribute(node, "batch_dims"):
        return (*second[:-1], *first[second[-1] :])
    if op == "GatherElements":
        return second
    if op == "OneHot" and attribute(node, "axis", -1) in (-1, len(first)):
        return (*first, integer(operand(node, 1)))
    axes = [attribute(node, "axis", 0)] if op == "ArgMax" else axes_of(node)
    if op == "Unsqueeze" and axes:
        rank, kept = len(first) + len(axes), iter(first)
        return tuple(1 if axis in axes or axis - rank in axes else next(kept, None) for axis in range(rank))
    if (op in ("Squeeze", "ArgMax") or op.startswith("Reduce")) and axes:
        left = (1,) if op != "Squeeze" and attribute(node, "keepdims", 1) else ()
        return tuple(s for a, size in enumerate(first) for s in (left if {a, a - len(first)} & {*axes} else (size,)))
    return None
