"""RotaryEmbedding(x, cos, sin) or GroupQueryAttention(..., cos, sin) -> the two stored tables, a row a position."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import fixed_tensor
from onnx_qmoe.rules.graph.nodes import nodes_of, op_of, optional_operand, skip
from onnx_qmoe.rules.graph.operators import CASTS, RESHAPES
from onnx_qmoe.rules.matmuls import NODE_TYPES

_COSINE_INPUT = {  # the sines are the next
    "RotaryEmbedding": 1,
    "com.microsoft.RotaryEmbedding": 2,
    "com.microsoft.GroupQueryAttention": 7,
    "com.microsoft.PagedAttention": 8,
}
_PICK_ROWS = RESHAPES | CASTS | {"Gather", "Slice"}


class RotaryTables(NamedTuple):
    cosines: ir.Value
    sines: ir.Value


def find_rotary_tables(model: ir.Model) -> list[RotaryTables]:
    """Find the pairs of stored cosines and sines. No table is in two of them."""
    found: dict[ir.Value, RotaryTables] = {}
    for node in nodes_of(model.graph):
        if op_of(node) not in _COSINE_INPUT:
            continue
        first = _COSINE_INPUT[op_of(node)]
        cosines, sines = (_table_behind(optional_operand(node, index)) for index in (first, first + 1))
        if cosines is None or sines is None or cosines is sines or cosines in found or sines in found:
            continue
        found[cosines] = found[sines] = RotaryTables(cosines, sines)
    return list(dict.fromkeys(found.values()))


def _table_behind(value: ir.Value | None) -> ir.Value | None:
    if value is None:
        return None
    value = skip(lambda node: op_of(node) in _PICK_ROWS, value)
    tensor = fixed_tensor(value)
    if tensor is None or len(tensor.shape) != 2 or tensor.dtype not in NODE_TYPES or value.is_graph_output():
        return None
    return value
