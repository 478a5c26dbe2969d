"""Read-only onnxscript patterns for the fixed-size pieces of a layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
from onnxscript.rewriter import pattern

Bindings = dict[str, Any]

# The matcher wants a model, and never reads it.
_NO_MODEL = ir.Model(ir.Graph([], [], nodes=[]), ir_version=10)


class Piece:
    """A pattern that matches with the operands of each Add and Mul in either order."""

    def __init__(self, root: str, build: Callable[..., Any], check: Callable[..., bool] | None = None) -> None:
        self._root = root
        self._check = check
        self._orders = pattern.RewriteRule(build, lambda *_, **__: None).commute()

    def match(self, value: ir.Value) -> Bindings | None:
        """What the pattern's variables stand for, if it produces the value and passes the check."""
        node = value.producer()
        if node is None or node.op_type != self._root or node.graph is None:
            return None
        for order in self._orders:
            found = order.match(_NO_MODEL, node.graph, node, check_nodes_are_removable=False)
            if found and (self._check is None or self._check(**found.bindings)):
                return {**found.bindings, "nodes": list(found.nodes)}
        return None
