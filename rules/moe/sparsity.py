"""Proves that a dense [.., E] routing tensor has at most k non-zeros for each token."""

from __future__ import annotations

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import axes_of, constant, filling
from onnx_qmoe.rules.graph.nodes import CASTS, attribute, maker, memoized, op_of, operand, operands
from onnx_qmoe.rules.graph.plumbing import through_no_ops
from onnx_qmoe.rules.graph.shapes import dims, is_last_axis, width

_DEEPEST = 8
_MINUS_INFINITY = -1e4  # what models write for it; its exponential is 0 in every type


@memoized
def most_nonzeros(value: ir.Value) -> int | None:
    return _most_differing(value, False, _DEEPEST)


def _most_differing(value: ir.Value, from_infinity: bool, depth: int) -> int | None:
    """How many entries of a row can differ from 0, or from minus infinity."""
    node = value.producer()
    if node is None or not depth:
        return None
    op, inputs = op_of(node), operands(node)

    def is_background(source: ir.Value) -> bool:
        fill = filling(source)
        return fill is not None and (fill <= _MINUS_INFINITY if from_infinity else fill == 0)

    def of(source: ir.Value, infinite: bool = from_infinity) -> int | None:
        return _most_differing(source, infinite, depth - 1)

    if op in CASTS or op == "Identity":
        return of(inputs[0])
    if op == "ScatterElements" and is_background(inputs[0]):
        along_experts = any(is_last_axis(attribute(node, "axis", 0), source) for source in inputs)
        return width(inputs[1]) if along_experts else None
    if op == "Where" and is_background(inputs[2]):
        return _full_width(inputs[0], value) and of(inputs[0], False)
    if op == "Where" and is_background(inputs[1]) and (negation := maker(inputs[0], "Not")):
        return _full_width(inputs[0], value) and of(operand(negation, 0), False)
    if from_infinity:
        return None
    if op in ("Sigmoid", "Exp") or (op == "Softmax" and is_last_axis(attribute(node, "axis", -1), value)):
        return of(inputs[0], True)
    if op in ("Mul", "And", "Div"):
        sides = inputs[:1] if op == "Div" else inputs
        return min(filter(None, (_full_width(side, value) and of(side) for side in sides)), default=None)
    if op in ("ReduceSum", "ReduceMax") and (summed := dims(inputs[0])) and len(summed) > 2:
        over_slots = axes_of(node) in ([-2], [len(summed) - 2]) and not attribute(node, "keepdims", 1)
        return (of(inputs[0]) or 0) * (summed[-2] or 0) or None if over_slots else None
    return 1 if _is_one_hot(node) else None


def _full_width(side: ir.Value, result: ir.Value) -> int | None:
    """A sparse operand keeps a result sparse only if it is not broadcast along the experts."""
    return None if width(side) == 1 and width(result) != 1 else 1


def _is_one_hot(node: ir.Node) -> bool:
    if op_of(node) == "OneHot":
        values = constant(operand(node, 2))
        return values is not None and values[0] == 0 and is_last_axis(attribute(node, "axis", -1), node.outputs[0])
    if op_of(node) != "Equal":
        return False
    for ids, numbers in (operands(node), operands(node)[::-1]):
        listed = constant(through_no_ops(numbers, []))
        if listed is not None and listed.ndim and 1 < listed.shape[-1] == len(set(listed.flat)) == listed.size:
            return width(ids) == 1
    return False
