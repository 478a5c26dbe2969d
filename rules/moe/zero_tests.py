"""The ways to ask whether a mask or a weight is zero."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import scalar
from onnx_qmoe.rules.graph.nodes import attribute, op_of, operand, producer_of
from onnx_qmoe.rules.graph.patterns import Piece
from onnx_qmoe.rules.graph.plumbing import skip
from onnx_qmoe.rules.graph.shapes import dtype_of


class _AgainstZero(Piece):
    def check(self, zero: ir.Value, **_: Any) -> bool:
        return scalar(zero) == 0


class _IsPositive(_AgainstZero):
    """Greater(tested, 0) -> true where `tested`, which is never negative, is non-zero"""

    root = "Greater"

    def pattern(self, op: Any, tested: Any, zero: Any) -> Any:
        return op.Greater(tested, zero)


class _IsNonZero(_AgainstZero):
    """Not(Equal(tested, 0)) -> true where `tested` is non-zero"""

    root, feeder = "Not", "Equal"

    def pattern(self, op: Any, tested: Any, zero: Any) -> Any:
        return op.Not(op.Equal(tested, zero))


class _IsZero(_AgainstZero):
    """Equal(tested, 0) -> false where `tested` is non-zero"""

    root = "Equal"

    def pattern(self, op: Any, tested: Any, zero: Any) -> Any:
        return op.Equal(tested, zero)


_IS_POSITIVE, _IS_NON_ZERO, _IS_ZERO = _IsPositive(), _IsNonZero(), _IsZero()


def tested_for_zero(value: ir.Value) -> tuple[ir.Value, list[ir.Node]] | None:
    """If the value is true where another is non-zero: that other, and the nodes between them."""
    node = producer_of(value, "Cast", "Greater", "Not")
    if node is None:
        return None
    if node.op_type == "Cast":
        return (operand(node, 0), [node]) if attribute(node, "to") == ir.DataType.BOOL else None
    found = _IS_POSITIVE.match(value) or _IS_NON_ZERO.match(value)
    return found and (found["tested"], found["nodes"])  # type: ignore[return-value]


def negation_of(value: ir.Value) -> tuple[ir.Value, list[ir.Node]] | None:
    """If the value is false where another is non-zero: that other, and the nodes between them."""
    nodes: list[ir.Node] = []
    value = skip(_keeps_truth, value, nodes)
    negation, found = producer_of(value, "Not"), _IS_ZERO.match(value)
    if negation is not None:
        return operand(negation, 0), [*nodes, negation]
    return found and (found["tested"], nodes + found["nodes"])  # type: ignore[return-value]


def _keeps_truth(node: ir.Node) -> bool:
    return op_of(node) == "Identity" or (op_of(node) == "Cast" and dtype_of(operand(node, 0)) == ir.DataType.BOOL)
