"""Equal(i, range(n)), Gather(eye(n), i) or ScatterElements(off, i, on) -> OneHot(i, n, [off, on])

Equal(i, e) is read as column e of such a tensor.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import constant, integer, scalar, splat_value
from onnx_qmoe.rules.graph.nodes import axis_of, both_orders, op_of, operand, operands
from onnx_qmoe.rules.graph.shapes import is_last_axis, width
from onnx_qmoe.rules.normalize.moves import over_last_axis, through_no_ops
from onnx_qmoe.rules.normalize.row_indices import is_positional


class OneHot(NamedTuple):
    """A tensor that is `on` at the classes that `indices` list, and `off` elsewhere. None stands for unknown."""

    indices: ir.Value
    depth: int | None = None  # how many classes it has room for
    hits: int | None = None  # at most this many entries along the last axis are on
    off: float | None = 0
    on: float | None = 1
    classes: ir.Value | None = None  # what an Equal compares the indices with
    column: int | None = None  # if set, the tensor holds this one class only


def one_hot_of(value: ir.Value) -> OneHot | None:
    node = value.producer()
    if node is None or op_of(node) not in _SPELLINGS:
        return None
    return _SPELLINGS[op_of(node)](node)


def _from_operator(node: ir.Node) -> OneHot:
    values = constant(operand(node, 2))
    if values is None:
        return OneHot(operand(node, 0), off=None, on=None)
    off, on = map(float, values)
    found = OneHot(operand(node, 0), int(scalar(node.inputs[1]) or 0) or None, off=off, on=on)
    if not is_last_axis(axis_of(node), node.outputs[0]):
        return found
    return found._replace(hits=1)


def _from_identity_matrix(gather: ir.Node) -> OneHot | None:
    matrix = constant(operand(gather, 0))
    if matrix is None or matrix.ndim != 2 or not np.array_equal(matrix, np.eye(len(matrix))):
        return None
    if axis_of(gather) != 0:
        return OneHot(operand(gather, 1), len(matrix))
    return OneHot(operand(gather, 1), len(matrix), hits=1)


def _from_scatter(node: ir.Node) -> OneHot:
    background, index, updates = operands(node)
    found = OneHot(index, off=splat_value(background), on=splat_value(updates))
    top = over_last_axis(index, "TopK")
    hits = width(index) if top is None else integer(operand(top, 1))
    if not hits or not any(is_last_axis(axis_of(node), source) for source in operands(node)):
        return found
    return found._replace(depth=width(node.outputs[0]), hits=hits)


def _from_comparison(equal: ir.Node) -> OneHot | None:
    for index, classes in both_orders(equal):
        if not is_positional(classes):
            continue
        found, listed = OneHot(index, classes=classes), constant(through_no_ops(classes))
        if listed is None:
            return found
        if not np.isfinite(listed).all():
            return None
        if listed.size == 1:
            return found._replace(column=int(listed.item()))
        if width(index) == 1 and listed.shape[-1] == listed.size == len(np.unique(listed)):
            return found._replace(depth=listed.size, hits=1)
        return found._replace(depth=listed.size)
    return None


_SPELLINGS = {
    "OneHot": _from_operator,
    "Gather": _from_identity_matrix,
    "ScatterElements": _from_scatter,
    "Equal": _from_comparison,
}
