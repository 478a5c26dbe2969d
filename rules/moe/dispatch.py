"""From an expert's first product back to the layer's input."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.nodes import CUTS, GATHERS, memoized, op_of, operand, operands
from onnx_qmoe.rules.graph.plumbing import index_origins, keeps_order, only_moves
from onnx_qmoe.rules.graph.shapes import dtype_of, width
from onnx_qmoe.rules.graph.weights import is_static
from onnx_qmoe.rules.moe.masks import mask_of


class Dispatch(NamedTuple):
    x: ir.Value
    nodes: tuple[ir.Node, ...]
    origins: tuple[ir.Node, ...]  # the sorts and NonZeros that choose the rows
    factors: tuple[ir.Value, ...]  # routing weights that scale the input


@memoized
def dispatch_of(value: ir.Value) -> Dispatch:
    nodes: list[ir.Node] = []
    origins: list[ir.Node] = []
    factors: list[ir.Value] = []
    x, kept = value, 0
    # Splits and transposes belong to the dispatch only if something before them repeats or picks rows.
    while (node := value.producer()) is not None and node.inputs:
        op, source, is_dispatch = op_of(node), operand(node, 0), True
        if op in GATHERS and (found := index_origins(operand(node, 1))) is not None and not is_static(source):
            origins += found
        elif op == "Mul" and (weights := [side for side in operands(node) if mask_of(side)]):
            factors.append(weights[0])
            source = operand(node, int(weights[0] is source))
        elif only_moves(node) or op in CUTS:
            is_dispatch = op in ("Expand", "Tile") or (x is value and keeps_order(node) and _same_rows(source, value))
        else:
            break
        nodes.append(node)
        value = source
        if is_dispatch:
            x, kept = value, len(nodes)
    return Dispatch(x, tuple(nodes[:kept]), tuple(dict.fromkeys(origins)), tuple(factors))


def _same_rows(source: ir.Value, value: ir.Value) -> bool:
    """Whether a reshape or cast's input can stand for its output as the layer's input."""
    dtype, before, after = dtype_of(source), width(source), width(value)
    return (dtype is None or dtype.is_floating_point()) and (before is None or after in (None, 1, before))
