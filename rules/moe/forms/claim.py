"""What a rule says about a core."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir


class Claim(NamedTuple):
    form: str
    choice: ir.Value  # the router's ids, or its dense [.., E] output
    dense: bool = False
    expert: int | None = None  # None: the core holds every expert, in order
    depth: int | None = None  # how many experts the routing has room for, where it says
    nodes: tuple[ir.Node, ...] = ()  # what the rule accounts for
    flaw: tuple[str, str] | None = None  # a reason and a remedy, for a form that is known to be broken
