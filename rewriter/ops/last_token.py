"""head(hidden) -> head(each row's last real token), so that a prompt's logits are [batch, 1, vocabulary]."""

from __future__ import annotations

import onnx_ir as ir

from onnx_qmoe.editing.builder import Builder
from onnx_qmoe.editing.copying import live_nodes, remove_made_dead
from onnx_qmoe.rules.graph.nodes import attribute, operand
from onnx_qmoe.rules.graph.shapes import width
from onnx_qmoe.rules.graph.walks import remembering
from onnx_qmoe.rules.graph.weights import is_static

_PREFIX = "last_token/"
_BY_TOKEN = ("Add", "Cast", "Div", "Identity", "Mul", "Tanh")
INT32 = ir.DataType.INT32


def _head(logits: ir.Value) -> list[ir.Node]:
    """Returns the nodes from the logits back to the linear layer that gives them, or none if there is no such row."""
    nodes, node = [], logits.producer()
    while node is not None:
        nodes.append(node)
        varying = [value for value in node.inputs if value is not None and not is_static(value)]
        if node.op_type in ("MatMul", "MatMulNBits") and varying == [node.inputs[0]]:
            return nodes
        if node.op_type not in _BY_TOKEN or len(varying) != 1:
            break
        node = varying[0].producer()
    return []


def _set_tokens(nodes: list[ir.Node], size: int | ir.SymbolicDim) -> None:
    for value in (node.outputs[0] for node in nodes):
        if value.shape is not None:
            value.shape = ir.Shape([value.shape[0], size, value.shape[2]])


@remembering()
def keep_last_token(model: ir.Model) -> None:
    """Changes a decoder of ours. Only a first step has padding, so a row ends at its length or at the step's end."""
    graph, build = model.graph, Builder(model, _PREFIX)
    nodes = _head(graph.outputs[0])
    if not nodes:
        return
    linear, hidden = nodes[-1], operand(nodes[-1], 0)
    attention = next(node for node in graph if node.op_type == "GroupQueryAttention")
    # A shape lies on the host, and copying it over would rule out graph capture, so ones are counted on the device.
    ones = build.op("Expand", build.constant([1], INT32), build.op("Shape", hidden, start=1, end=2))
    last = build.op("Min", operand(attention, 5), build.op("Sub", build.sum(ones, 0), build.constant([1], INT32)))
    columns = attribute(linear, "K") or width(hidden)
    places = build.op("Expand", build.op("Reshape", last, build.constant([-1, 1, 1])), build.constant([1, 1, columns]))
    linear.replace_input_with(0, build.op("GatherElements", hidden, places, axis=1))
    graph.insert_before(linear, build.take_nodes())
    _set_tokens(nodes, 1)


@remembering()
def restore_every_token(model: ir.Model) -> bool:
    """Undoes `keep_last_token`, and returns whether the model had that."""
    nodes = _head(model.graph.outputs[0]) if model.graph.outputs else []
    gather = nodes and operand(nodes[-1], 0).producer()
    if not gather or not (gather.name or "").startswith(_PREFIX):
        return False
    were_live = live_nodes(model)
    nodes[-1].replace_input_with(0, operand(gather, 0))
    remove_made_dead(model, were_live)
    _set_tokens(nodes, ir.SymbolicDim("sequence_length"))
    return True
