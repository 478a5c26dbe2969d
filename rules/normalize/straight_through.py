"""a - b + b or a + b - b -> a

A straight-through estimator leaves this behind. Rounding keeps the zeros and the signs of `a`.
"""

from __future__ import annotations

import onnx_ir as ir

from onnx_qmoe.rules.graph.nodes import both_orders, op_of, producer_of, skip


def through_cancelled(value: ir.Value) -> ir.Value:
    last = producer_of(value, "Add", "Sub")
    if last is None:
        return value
    for first, cancelled in _orders(last):
        inner = producer_of(_before_copies(first), "Add", "Sub")
        if inner is None or inner.op_type == last.op_type:
            continue
        for kept, term in _orders(inner):
            if _before_copies(term) is _before_copies(cancelled):
                return kept
    return value


def _orders(node: ir.Node) -> list[tuple[ir.Value, ir.Value]]:
    if node.op_type == "Sub":
        return both_orders(node)[:1]
    return both_orders(node)


def _before_copies(value: ir.Value) -> ir.Value:
    return skip(lambda node: op_of(node) == "Identity", value)
