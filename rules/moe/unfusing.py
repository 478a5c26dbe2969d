"""Spells out a node that hides the experts' sum.

    SkipLayerNormalization(a, b) -> SkipLayerNormalization(a + b, zeros)
    ReduceMean(a)                -> ReduceSum(a) / n

The sum must be a value of the graph before it can be replaced or compared.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import axes_of
from onnx_qmoe.rules.graph.nodes import attribute, op_of, operand, optional_operand
from onnx_qmoe.rules.graph.shapes import dtype_of, is_last_axis, size_along


class FusedSum(Exception):
    """The search must run again once this node is spelt out."""

    def __init__(self, node: ir.Node) -> None:
        self.node = node


def hides_a_sum(node: ir.Node, stream: Collection[ir.Value]) -> bool:
    """Whether the node adds up the experts' outputs on its way. `stream` holds the values that come from them."""
    if op_of(node) == "ReduceMean":
        return _averaged(node) is not None
    return node.op_type.startswith("Skip") and all(value in stream for value in node.inputs[:2])


def _averaged(mean: ir.Node) -> int | None:
    """How many rows it averages, if that is fixed."""
    source, axes = operand(mean, 0), axes_of(mean) or []
    if len(axes) != 1 or is_last_axis(axes[0], source):
        return None
    return size_along(source, axes[0])


def unfuse(node: ir.Node) -> None:
    first = operand(node, 0)
    dtype = (dtype_of(first) or dtype_of(optional_operand(node, 2) or first) or ir.DataType.FLOAT).numpy()
    if node.op_type == "ReduceMean":
        axes, count = np.array(axes_of(node), np.int64), np.array(_averaged(node), dtype)
        inputs = [first, _before(node, "axes", "Constant", (), {"value": ir.tensor(axes)})]
        total = _before(node, "sum", "ReduceSum", inputs, {"keepdims": attribute(node, "keepdims", 1)})
        node.op_type = "Div"
        node.attributes.clear()
        node.resize_inputs(2)
        second = _before(node, "count", "Constant", (), {"value": ir.tensor(count)})
    else:
        total = _before(node, "skip_sum", "Add", node.inputs[:2])
        total.type, total.shape = first.type, first.shape
        shape, zero = _before(node, "skip_shape", "Shape", [total]), ir.tensor(np.zeros(1, dtype))
        second = _before(node, "skip_zeros", "ConstantOfShape", [shape], {"value": zero})
    node.replace_input_with(0, total)
    node.replace_input_with(1, second)


def _before(
    node: ir.Node, role: str, op: str, inputs: Sequence[ir.Value | None], attributes: Mapping[str, Any] | None = None
) -> ir.Value:
    assert node.graph is not None
    added = ir.node(op, inputs, attributes)
    added.name = added.outputs[0].name = f"{node.outputs[0].name}/{role}"
    node.graph.insert_before(node, added)
    return added.outputs[0]
