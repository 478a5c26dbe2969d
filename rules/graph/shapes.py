"""Ranks, fixed sizes and element types, where the file does not declare them.

ONNX's own inference stops at the first contrib operator and needs a second copy of the graph. This
one pass knows only the operators around a router, and says None for the rest.
"""

from __future__ import annotations

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import stored
from onnx_qmoe.rules.graph.inference import Dims, element_count, infer
from onnx_qmoe.rules.graph.nodes import attribute, op_of, operand, optional_operand
from onnx_qmoe.rules.graph.operators import CASTS, COMPARISONS, op_set
from onnx_qmoe.rules.graph.walks import memoized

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


@memoized
def dims(value: ir.Value) -> Dims | None:
    """The value's shape, with None for each size that is not fixed."""
    declared = _declared(value)
    if _has_width(declared) or not isinstance(value.graph, ir.Graph):
        return declared
    return _inferred(value.graph).get(value, declared)


def _has_width(shape: Dims | None) -> bool:
    """Whether the last size is fixed. Some tools declare a rank and no size, and then inference may know more."""
    return shape is not None and (not shape or shape[-1] is not None)


def size_along(value: ir.Value, axis: int | None) -> int | None:
    known = dims(value) or ()
    if axis is None or not -len(known) <= axis < len(known):
        return None
    return known[axis]


def width(value: ir.Value) -> int | None:
    return size_along(value, -1)


def is_last_axis(axis: int | None, value: ir.Value) -> bool:
    known = dims(value)
    return axis == -1 or (known is not None and axis == len(known) - 1)


@memoized
def dtype_of(value: ir.Value | None) -> ir.DataType | None:
    if value is None:
        return None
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
    return dtype_of(optional_operand(node, _TYPED_BY_INPUT.get(op, 0)))


def largest_exact(dtype: ir.DataType | None) -> float:
    """The number up to which the type holds every whole number."""
    if dtype in _SIGNIFICANT_BITS:
        return 2 ** _SIGNIFICANT_BITS[dtype]
    if dtype is None:
        return largest_exact(ir.DataType.INT64)
    if dtype.is_integer():
        return float(dtype.max)
    return 1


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
            found[outputs[0]] = _merged(declared, infer(node, lookup))
        except (IndexError, TypeError, ValueError):  # an axis out of range: the runtime will say so
            found[outputs[0]] = declared
        if len(outputs) > 1 and (node.op_type in ("TopK", "Split") or node.op_type.startswith("Skip")):
            found.update(dict.fromkeys(outputs, found[outputs[0]]))
    return found


def has_fixed_shape(value: ir.Value) -> bool:
    """Whether the value has axes, and all their sizes are fixed."""
    shape = dims(value)
    return bool(shape) and element_count(shape) is not None
