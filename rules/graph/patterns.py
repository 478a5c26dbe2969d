"""Read-only onnxscript patterns for the fixed-size pieces of a layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import onnx_ir as ir
from onnxscript.rewriter import pattern

from onnx_qmoe.rules.graph.nodes import op_of

Bindings = dict[str, Any]

# The matcher wants a model, and never reads it.
_NO_MODEL = ir.Model(ir.Graph([], [], nodes=[]), ir_version=10)


class Piece:
    """As onnxscript's `PatternBase`, and the operands of each Add and Mul match in either order.

    A subclass has the methods `pattern` and, if it needs one, `check`.
    """

    # The pattern's last operator and one that feeds it. Asking for them first spares most calls of the matcher.
    root: ClassVar[str]
    feeder: ClassVar[str | None] = None
    pattern: Callable[..., Any]

    def __init__(self) -> None:
        self._orders = pattern.RewriteRule(self.pattern, lambda *_, **__: None).commute()

    def check(self, *_: Any, **__: Any) -> bool:
        return True

    def match(self, value: ir.Value) -> Bindings | None:
        """What the pattern's variables stand for, and its `nodes`, if it produces the value and passes the check."""
        node = value.producer()
        if node is None or op_of(node) != self.root or node.graph is None:
            return None
        if self.feeder and not any(source and op_of(source.producer()) == self.feeder for source in node.inputs):
            return None
        for order in self._orders:
            found = order.match(_NO_MODEL, node.graph, node, check_nodes_are_removable=False)
            if found and self.check(**found.bindings):
                return {**found.bindings, "nodes": list(found.nodes)}
        return None
