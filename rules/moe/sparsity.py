"""Proves that an [.., E] routing tensor has at most k non-zeros for each token."""

from __future__ import annotations

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import axes_of, constant, filling
from onnx_qmoe.rules.graph.nodes import CASTS, attribute, axis_of, maker, memoized, op_of, operand, operands
from onnx_qmoe.rules.graph.plumbing import through_no_ops
from onnx_qmoe.rules.graph.shapes import dims, is_last_axis, width

_DEEPEST = 8
_MINUS_INFINITY = -1e4  # what models write for it; its exponential is 0 in every type


@memoized
def most_nonzeros(value: ir.Value) -> int | None:
    return _most_differing(value, False, _DEEPEST)


def _is_background(value: ir.Value, from_infinity: bool) -> bool:
    fill = filling(value)
    if fill is not None and from_infinity:
        return fill <= _MINUS_INFINITY
    return fill == 0


def _most_differing(value: ir.Value, from_infinity: bool, depth: int) -> int | None:
    """How many entries of a row can differ from 0, or from minus infinity."""
    node = value.producer()
    if node is None or not depth:
        return None
    op, inputs = op_of(node), operands(node)
    if op in CASTS or op == "Identity":
        return _most_differing(inputs[0], from_infinity, depth - 1)
    if op == "ScatterElements" and _is_background(inputs[0], from_infinity):
        along_experts = any(is_last_axis(axis_of(node), source) for source in inputs)
        return width(inputs[1]) if along_experts else None
    if op == "Where":
        return _most_kept(node, from_infinity, depth - 1)
    if from_infinity:
        return None
    if op in ("Sigmoid", "Exp") or (op == "Softmax" and is_last_axis(axis_of(node), value)):
        return _most_differing(inputs[0], True, depth - 1)
    if op == "Div":
        return _most_in_factor(inputs[0], value, depth - 1)
    if op in ("Mul", "And"):
        return min(filter(None, (_most_in_factor(side, value, depth - 1) for side in inputs)), default=None)
    if op in ("ReduceSum", "ReduceMax"):
        return _most_over_slots(node, depth - 1)
    if _is_one_hot(node):
        return 1
    return None


def _most_kept(where: ir.Node, from_infinity: bool, depth: int) -> int | None:
    condition, result = operand(where, 0), where.outputs[0]
    if _is_background(operand(where, 2), from_infinity):
        return _most_in_factor(condition, result, depth)
    negation = maker(condition, "Not")
    if negation is not None and _is_background(operand(where, 1), from_infinity):
        return _most_in_factor(operand(negation, 0), result, depth)
    return None


def _most_over_slots(node: ir.Node, depth: int) -> int | None:
    """For a sum or a maximum over the slots of a [.., k, E] tensor."""
    summed = dims(operand(node, 0)) or ()
    if len(summed) < 3 or attribute(node, "keepdims", 1) or axes_of(node) not in ([-2], [len(summed) - 2]):
        return None
    return (_most_differing(operand(node, 0), False, depth) or 0) * (summed[-2] or 0) or None


def _most_in_factor(factor: ir.Value, result: ir.Value, depth: int) -> int | None:
    """A sparse factor keeps a result sparse only if it is not broadcast along the experts."""
    most = _most_differing(factor, False, depth)
    if most is None or (width(factor) == 1 and width(result) != 1):
        return None
    return most


def _is_one_hot(node: ir.Node) -> bool:
    if op_of(node) == "OneHot":
        values = constant(operand(node, 2))
        return values is not None and values[0] == 0 and is_last_axis(axis_of(node), node.outputs[0])
    if op_of(node) != "Equal":
        return False
    for ids, numbers in (operands(node), operands(node)[::-1]):
        listed = constant(through_no_ops(numbers, []))
        if listed is not None and listed.ndim and 1 < listed.shape[-1] == len(set(listed.flat)) == listed.size:
            return width(ids) == 1
    return False
