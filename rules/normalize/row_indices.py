"""Compress(a, mask), Gather(a, f(NonZero(mask))) or Gather(a, f(argsort(ids))) -> rows of a, and what chooses them

`f` is any index arithmetic. The NonZeros, Compresses and sorts are called the origins of the rows.
"""

from __future__ import annotations

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import constant
from onnx_qmoe.rules.graph.nodes import attribute, data_inputs, op_of, operand, operands
from onnx_qmoe.rules.graph.operators import GATHERS, INDEX_OPS, MEASURES, SCATTERS
from onnx_qmoe.rules.graph.shapes import dtype_of
from onnx_qmoe.rules.graph.walks import memoized
from onnx_qmoe.rules.normalize.moves import through_moves


def is_sort(node: ir.Node) -> bool:
    """Whether this is a TopK that orders expert ids or rows, not scores."""
    if op_of(node) != "TopK":
        return False
    dtype = dtype_of(through_moves(operand(node, 0)))
    if dtype is None:
        return not attribute(node, "largest", 1)
    return not dtype.is_floating_point()


def is_positional(value: ir.Value) -> bool:
    """Whether the value is computed from sizes, positions and constants alone."""
    return index_origins(value) == ()


def gathers_rows(node: ir.Node) -> bool:
    """Whether the node takes the rows that a mask or a sort chooses."""
    return op_of(node) in GATHERS and bool(row_origins(node))


def row_origins(gather: ir.Node) -> tuple[ir.Node, ...] | None:
    """The sorts, NonZeros and Compresses that choose what a gather takes; None if other data does."""
    if gather.op_type == "Compress":
        return (gather,)
    return index_origins(operand(gather, 1))


@memoized
def index_origins(index: ir.Value) -> tuple[ir.Node, ...] | None:
    """The sorts, NonZeros and Compresses that a row index is computed from; None if other data goes into it."""
    node = index.producer()
    op = op_of(node)
    if op == "Range" or op in MEASURES or constant(index) is not None:
        return ()
    if node is None or op not in INDEX_OPS or (op == "TopK" and not is_sort(node)):
        return None
    if op == "NonZero":
        return (node,)
    if op == "TopK":
        return (node, *(index_origins(operand(node, 0)) or ()))
    if gathers_rows(node):
        return _merged(row_origins(node), index_origins(operand(node, 0)))
    sources = operands(node) if op in GATHERS | SCATTERS else data_inputs(node)
    if any(index_origins(source) is None for source in reversed(sources)):
        return None
    return _merged(*map(index_origins, reversed(sources)))


def _merged(*groups: tuple[ir.Node, ...] | None) -> tuple[ir.Node, ...]:
    return tuple(dict.fromkeys(origin for group in groups for origin in group or ()))
