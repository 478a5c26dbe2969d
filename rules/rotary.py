"""RotaryEmbedding(x, cos, sin) or GroupQueryAttention(..., cos, sin) -> the two stored tables, a row a position."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import fixed_tensor
from onnx_qmoe.rules.graph.nodes import CASTS, RESHAPES, nodes_of, op_of, operand, optional_operand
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
    """No table is in two pairs."""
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
    while value is not None:
        tensor, node = fixed_tensor(value), value.producer()
        if tensor is not None:
            is_table = len(tensor.shape) == 2 and tensor.dtype in NODE_TYPES
            return value if is_table and not value.is_graph_output() else None
        if node is None or op_of(node) not in _PICK_ROWS:
            return None
        value = operand(node, 0)
    return None
