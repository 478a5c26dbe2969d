"""Ranks, fixed sizes and element types, where the file does not declare them.

ONNX's own inference stops at the first contrib operator and needs a second copy of the graph. This
one pass knows only the operators around a router, and says None for the rest.
"""

from __future__ import annotations

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import stored
from onnx_qmoe.rules.graph.inference import Dims, infer, sizes_in
from onnx_qmoe.rules.graph.nodes import (
    CASTS,
    COMPARISONS,
    attribute,
    memoized,
    op_of,
    op_set,
    operand,
    optional_operand,
)

_BOOLEAN = op_set("Not And Or Xor IsNaN IsInf") | COMPARISONS
_INDEXING = frozenset({"ArgMax", "ArgMin", "NonZero", "Shape", "Size"})
_SIGNIFICANT_BITS = {ir.DataType.BFLOAT16: 8, ir.DataType.FLOAT16: 11, ir.DataType.FLOAT: 24, ir.DataType.DOUBLE: 53}
_TYPED_BY_INPUT = {"GatherBlockQuantized": 2, "Where": 1, "OneHot": 2, "CastLike": 1, "DequantizeLinear": 1}


def _declared(value: ir.Value) -> Dims | None:
    tensor = stored(value)
    if tensor is not None:
        return tuple(tensor.shape.numpy())
    if value.shape is None:
        return None
    return tuple(size if isinstance(size, int) and size >= 0 else None for size in value.shape)


def dims(value: ir.Value) -> Dims | None:
    """One entry an axis: its size where that is fixed."""
    declared = _declared(value)
    if _has_width(declared) or not isinstance(value.graph, ir.Graph):
        return declared
    return _inferred(value.graph).get(value, declared)


def _has_width(shape: Dims | None) -> bool:
    """Some tools declare a rank and no size, and then inference may know more."""
    return shape is not None and (not shape or shape[-1] is not None)


def size_along(value: ir.Value, axis: int) -> int | None:
    known = dims(value) or ()
    return known[axis] if -len(known) <= axis < len(known) else None


def width(value: ir.Value) -> int | None:
    return size_along(value, -1)


def is_last_axis(axis: int, value: ir.Value) -> bool:
    known = dims(value)
    return axis == -1 or (known is not None and axis == len(known) - 1)


def dtype_of(value: ir.Value) -> ir.DataType | None:
    """The answer is kept for every value on the way back, which may lead through the whole model."""
    known, passed = _types_in(value.graph), []
    found: ir.Value | ir.DataType | None = value
    while isinstance(found, ir.Value):
        if found in known:
            found = known[found]
            break
        passed.append(found)
        found = _type_or_its_source(found)
    for each in passed:
        known[each] = found
    return found


@memoized
def _types_in(graph: object) -> dict[ir.Value, ir.DataType | None]:
    return {}


def _type_or_its_source(value: ir.Value) -> ir.Value | ir.DataType | None:
    tensor, node, declared = stored(value), value.producer(), value.dtype
    if tensor is not None:
        return tensor.dtype
    if declared is not None or node is None or node.op_type in ("If", "Loop", "Scan") or not node.inputs:
        return declared
    op = node.op_type
    if op == "Cast" or "output_dtype" in node.attributes.data:
        return ir.DataType(attribute(node, "to", attribute(node, "output_dtype")))
    if op in _INDEXING or (op == "TopK" and value.index() == 1):
        return ir.DataType.INT64
    if op in _BOOLEAN:
        return ir.DataType.BOOL
    if op == "ConstantOfShape":
        return getattr(attribute(node, "value"), "dtype", ir.DataType.FLOAT)
    return optional_operand(node, _TYPED_BY_INPUT.get(op, 0))


def largest_exact(dtype: ir.DataType | None) -> float:
    """The type holds every whole number from zero to this one."""
    if dtype in _SIGNIFICANT_BITS:
        return 2 ** _SIGNIFICANT_BITS[dtype]
    if dtype is None:
        return largest_exact(ir.DataType.INT64)
    return float(dtype.max) if dtype.is_integer() else 1


def keeps_values(node: ir.Node) -> bool:
    """Whether this is a cast that at most rounds: to a float type, or between integer types."""
    if op_of(node) not in CASTS:
        return False
    before, after = dtype_of(operand(node, 0)), dtype_of(node.outputs[0])
    if after is None or after.bitwidth < 16:
        return after == before == ir.DataType.BOOL  # a trace casts every mask again
    return after.is_floating_point() or (before is not None and not before.is_floating_point())


def _merged(declared: Dims | None, inferred: Dims | None) -> Dims | None:
    if declared is None:
        return inferred
    if inferred is None or len(inferred) != len(declared):
        return declared
    return tuple(size or other for size, other in zip(declared, inferred, strict=True))


@memoized
def _inferred(graph: ir.Graph) -> dict[ir.Value, Dims | None]:
    found: dict[ir.Value, Dims | None] = {}

    def lookup(value: ir.Value) -> Dims | None:
        if value not in found:
            found[value] = _declared(value) if value.graph is graph else dims(value)
        return found[value]

    for node in graph:
        outputs = node.outputs
        if not node.inputs or not outputs:
            continue
        declared = None if outputs[0].shape is None else _declared(outputs[0])
        if _has_width(declared):
            continue
        try:
            result = found[outputs[0]] = _merged(declared, infer(node, lookup))
        except (IndexError, TypeError, ValueError):  # an axis out of range: the runtime will say so
            result = found[outputs[0]] = declared
        if len(outputs) > 1 and (node.op_type in ("TopK", "Split") or node.op_type.startswith("Skip")):
            found.update(dict.fromkeys(outputs, result))
    return found


def fixed_sizes(value: ir.Value | None) -> list[int] | None:
    """What the value holds, if that is only the sizes of axes that are fixed."""
    sizes = None if value is None else sizes_in(value, dims)
    if sizes is None or None in sizes:
        return None
    return list(filter(None, sizes))
