"""The answer of a rule that does not match."""

from __future__ import annotations

import onnx_ir as ir

LEAVE_IN_FLOAT = "leave the layer in float with --exclude"
KEEP_INSIDE = "remove that node from the model, or leave the layer in float with --exclude"


class Mismatch(Exception):
    """Why something that holds weights does not fit the rules, and what the user can do."""

    def __init__(self, reason: str, remedy: str, node: ir.Node | None = None) -> None:
        super().__init__(reason)
        self.reason, self.remedy, self.node = reason, remedy, node
