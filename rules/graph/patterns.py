"""Read-only onnxscript patterns for the fixed-size pieces of a layer."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import onnx_ir as ir
from onnxscript.rewriter import pattern

from onnx_qmoe.rules.graph.nodes import operands, producer_of

# The matcher wants a model, and never reads it.
_NO_MODEL = ir.Model(ir.Graph([], [], nodes=[]), ir_version=10)


class Pattern:
    """An onnxscript pattern in which the operands of each Add and Mul match in either order.

    `root` is its last operator and `feeder` one that feeds it. Asking for them first spares most calls of the matcher.
    """

    def __init__(self, root: str, feeder: str, build: Callable[..., Any]) -> None:
        self._root, self._feeder = root, feeder
        self._orders = pattern.RewriteRule(build, lambda *_, **__: None).commute()

    def matches(self, value: ir.Value) -> Iterator[pattern.MatchResult]:
        """Each way in which the pattern produces the value."""
        node = producer_of(value, self._root)
        if node is None or node.graph is None or not any(producer_of(each, self._feeder) for each in operands(node)):
            return iter(())
        results = (order.match(_NO_MODEL, node.graph, node, check_nodes_are_removable=False) for order in self._orders)
        return filter(None, results)
