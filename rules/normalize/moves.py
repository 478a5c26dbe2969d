"""Identity(a), a widening Cast(a), a * 1, Reshape(a), Transpose(a), Expand(a) and the like -> a"""

from __future__ import annotations

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import constant
from onnx_qmoe.rules.graph.nodes import attribute, axis_of, op_of, operand, optional_operand, producer_of, skip
from onnx_qmoe.rules.graph.operators import CASTS, RESHAPES
from onnx_qmoe.rules.graph.shapes import dims, is_last_axis, keeps_values, size_along, width
from onnx_qmoe.rules.graph.slices import axis_slices

_MOVES = RESHAPES | {"Transpose", "Expand", "Tile"}


def is_no_op(node: ir.Node) -> bool:
    """Whether the node passes its first input on, in the same shape."""
    op = op_of(node)
    if op in CASTS:
        return keeps_values(node)
    if op == "Mul":  # a trace writes the alpha of baddbmm
        factor = constant(optional_operand(node, 1))
        return factor is not None and not factor.ndim and bool(factor == 1)
    if op == "Transpose":
        order = attribute(node, "perm")
        return order is not None and list(order) == list(range(len(order)))
    if op == "Slice":
        return all(cut.spans_the_axis and cut.step == 1 for cut in axis_slices(node))
    return op == "Identity" or (op in ("Concat", "Max", "Min", "Sum") and len(node.inputs) == 1)


def keeps_order(node: ir.Node) -> bool:
    """Whether the node passes its first input on, at most reshaped."""
    return op_of(node) in RESHAPES or is_no_op(node)


def only_moves(node: ir.Node) -> bool:
    """Whether the node rearranges or repeats its first input."""
    return op_of(node) in _MOVES or is_no_op(node)


def through_no_ops(value: ir.Value, seen: list[ir.Node] | None = None) -> ir.Value:
    return skip(is_no_op, value, seen)


def through_reshapes(value: ir.Value) -> ir.Value:
    return skip(keeps_order, value)


def through_expands(value: ir.Value) -> ir.Value:
    return skip(lambda node: op_of(node) == "Expand" or is_no_op(node), value)


def through_moves(value: ir.Value, seen: list[ir.Node] | None = None) -> ir.Value:
    return skip(only_moves, value, seen)


def over_last_axis(value: ir.Value, *ops: str) -> ir.Node | None:
    """The node that gives the value, if it is one of these and works along the last axis."""
    node = producer_of(through_no_ops(value), *ops)
    if node is None or not is_last_axis(axis_of(node), operand(node, 0)):
        return None
    return node


def swaps_tokens_and_features(node: ir.Node) -> bool:
    """Whether the node transposes its last two axes, of which only the features' has a fixed size."""
    if op_of(node) != "Transpose":
        return False
    before, after = (dims(value) or () for value in (operand(node, 0), node.outputs[0]))
    return len(before) > 1 and before[-2:].count(None) == 1 and after == (*before[:-2], before[-1], before[-2])


def merged_groups(node: ir.Node) -> int | None:
    """G, if the node reshapes [.., G, n] to [.., G * n], and nothing merely repeated values along n."""
    if op_of(node) not in ("Reshape", "Flatten") or producer_of(node.inputs[0], "Expand", "Tile"):
        return None
    groups, size = size_along(operand(node, 0), -2) or 0, width(operand(node, 0)) or 0
    if min(groups, size) > 1 and width(node.outputs[0]) == groups * size:
        return groups
    return None
