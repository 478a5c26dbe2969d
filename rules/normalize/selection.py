"""Where(mask, a, 0), Where(mask, 0, a), Cast(mask) * a, And(mask, a) or an outer product -> a product of two terms

Any other Where(mask, a, b) is the sum of two such products.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import splat_value
from onnx_qmoe.rules.graph.nodes import op_of, operand, operands
from onnx_qmoe.rules.graph.shapes import size_along, width

MINUS_INFINITY = -1e4  # what models write for it; its exponential is 0 in every type


class Term(NamedTuple):
    """A value that multiplies: its own numbers, or 1 where it passes the test and 0 elsewhere."""

    value: ir.Value
    test: Literal["nonzero", "zero"] | None = None


class Selection(NamedTuple):
    """`data` where the mask passes its test."""

    mask: Term
    data: ir.Value


def selections_in(node: ir.Node) -> list[Selection]:
    """The alternatives that the node chooses between, if it does so by a mask."""
    if op_of(node) != "Where":
        return []
    condition, chosen, other = operands(node)
    return [Selection(Term(condition, "nonzero"), chosen), Selection(Term(condition, "zero"), other)]


def selection_over(node: ir.Node, background: float) -> Selection | None:
    """What the node selects, if all else becomes the background: zero or MINUS_INFINITY."""
    alternatives = selections_in(node)
    for kept, dropped in zip(alternatives, reversed(alternatives), strict=True):
        if is_background(splat_value(dropped.data), background):
            return kept
    return None


def is_background(number: float | None, background: float) -> bool:
    """Whether the number is the background. Anything below MINUS_INFINITY serves as that."""
    return number is not None and (number == background or number <= background < 0)


def terms_multiplied(node: ir.Node) -> list[Term]:
    """The terms of which the node is the elementwise product; empty if it is none."""
    if op_of(node) in ("Mul", "And") or is_outer_product(node):
        return [Term(value) for value in operands(node)]
    selection = selection_over(node, 0)
    if selection is None:
        return []
    return [selection.mask, Term(selection.data)]


def is_outer_product(node: ir.Node) -> bool:
    """Whether this is MatMul([.., n, 1], [.., 1, m]), which sums nothing."""
    return op_of(node) == "MatMul" and width(operand(node, 0)) == size_along(operand(node, 1), -2) == 1
