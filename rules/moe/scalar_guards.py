"""If(rank(a) == 0, ..., else a) -> a

TorchScript puts an If before and after each scatter_reduce, in case its operands are scalars.
"""

from __future__ import annotations

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import scalar
from onnx_qmoe.rules.graph.nodes import attribute, nodes_of, op_of, operand, producer_of, skip
from onnx_qmoe.rules.graph.shapes import dims


def remove_scalar_guards(graph: ir.Graph) -> bool:
    """Remove the guards from the graph, and return whether there were any."""
    removed = False
    for node in nodes_of(graph):
        if op_of(node) != "If":
            continue
        test, passed = _rank_test(node), _passed_on(attribute(node, "else_branch"))
        if not test or not passed or any(value.is_graph_output() for value in node.outputs):
            continue
        ir.convenience.replace_all_uses_with(node.outputs, passed)
        for dead in nodes_of([node]):
            dead.resize_inputs(0)
        for dead in (node, *test):
            if dead.graph is not None and not any(value.uses() or value.is_graph_output() for value in dead.outputs):
                dead.graph.remove(dead, safe=True)
        removed = True
    return removed


def _rank_test(guard: ir.Node) -> list[ir.Node]:
    """The nodes of Equal(Size(Shape(a)), 0), the last first, if `a` is known to have axes."""
    test = [guard]
    for op in ("Equal", "Size", "Shape"):
        node = producer_of(test[-1].inputs[0], op)
        if node is None or node.attributes:
            return []
        test.append(node)
    tested = operand(test[-1], 0)
    tested = skip(lambda node: op_of(node) == "ScatterElements" and not dims(node.outputs[0]), tested)
    if not dims(tested) or scalar(test[1].inputs[1]) != 0:
        return []
    return test[1:]


def _passed_on(branch: ir.Graph) -> list[ir.Value]:
    """The outer values that the branch gives, if it does nothing else."""
    copies = filter(None, (producer_of(value, "Identity") for value in branch.outputs))
    outer = [operand(copy, 0) for copy in copies if operand(copy, 0).graph is not branch]
    if len(outer) != len(branch.outputs):
        return []
    return outer
