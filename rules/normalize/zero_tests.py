"""Cast(a, bool), a > 0 or Not(a == 0) -> a != 0;  Not(a) or a == 0 -> its negation

The first holds only where `a` is never negative, which is checked once for all of a layer's weights.
"""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import scalar
from onnx_qmoe.rules.graph.nodes import attribute, both_orders, op_of, operand, producer_of, skip
from onnx_qmoe.rules.graph.shapes import dtype_of


class ZeroTest(NamedTuple):
    tested: ir.Value
    nodes: list[ir.Node]


def nonzero_test(value: ir.Value) -> ZeroTest | None:
    """The test, if the value is true where another is non-zero."""
    node = value.producer()
    op = op_of(node)
    if node is None:
        return None
    if (op == "Cast" and attribute(node, "to") == ir.DataType.BOOL) or (
        op == "Greater" and scalar(node.inputs[1]) == 0
    ):
        return ZeroTest(operand(node, 0), [node])
    if op == "Not":
        return _equal_to_zero(operand(node, 0), [node])
    return None


def zero_test(value: ir.Value) -> ZeroTest | None:
    """The test, if the value is true where another is zero."""
    nodes: list[ir.Node] = []
    value = skip(_keeps_truth, value, nodes)
    negation = producer_of(value, "Not")
    if negation is not None:
        return ZeroTest(operand(negation, 0), [*nodes, negation])
    return _equal_to_zero(value, nodes)


def _equal_to_zero(value: ir.Value, later: list[ir.Node]) -> ZeroTest | None:
    equal = producer_of(value, "Equal")
    if equal is None:
        return None
    for tested, zero in both_orders(equal):
        if scalar(zero) == 0:
            return ZeroTest(tested, [*later, equal])
    return None


def _keeps_truth(node: ir.Node) -> bool:
    return op_of(node) == "Identity" or (op_of(node) == "Cast" and dtype_of(operand(node, 0)) == ir.DataType.BOOL)
