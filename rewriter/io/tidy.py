"""Brings a loaded graph into the state that the rules and ONNX Runtime rely on, or says why it cannot."""

from __future__ import annotations

import onnx_ir as ir

from onnx_qmoe.errors import InputError
from onnx_qmoe.rules.graph.nodes import graphs_of
from onnx_qmoe.rules.graph.shapes import dims
from onnx_qmoe.rules.moe.functions import inline_layer_functions
from onnx_qmoe.text import first_line

_FIRST_IR_WITH_PLAIN_INITIALIZERS = 4


def tidy(model: ir.Model, label: str) -> list[str]:
    """Inlines the layers' functions, checks and sorts the nodes, and returns notes on what the user will notice."""
    try:
        inline_layer_functions(model)
    except (ir.passes.PassError, ir.passes.InvariantError, ValueError, RecursionError) as error:
        raise InputError(f"{label}: its local functions cannot be inlined: {first_line(error, 160)}") from None
    graphs = graphs_of(model.graph)
    in_order = [_check_wiring(graph, label) for graph in graphs]
    if not all(in_order) or len(graphs) > 1:  # a subgraph may use what its parent computes later
        try:
            model.graph.sort()
        except ValueError:
            raise InputError(f"{label} has a cycle in its graph, so it cannot run; export the model again") from None
    return _fix_listed_initializers(model)


def _fix_listed_initializers(model: ir.Model) -> list[str]:
    """Removes the initializers from the inputs of an old export, which lists them all without meaning it."""
    listed = [value for value in model.graph.inputs if value.is_initializer()]
    is_old = model.ir_version < _FIRST_IR_WITH_PLAIN_INITIALIZERS
    model.ir_version = max(model.ir_version, _FIRST_IR_WITH_PLAIN_INITIALIZERS)
    every_one = len(listed) == len(model.graph.initializers) and any(len(dims(value) or ()) > 1 for value in listed)
    if not listed or not (is_old or every_one):
        return []
    kept = [value for value in model.graph.inputs if not value.is_initializer()]
    model.graph.inputs.clear()
    model.graph.inputs.extend(kept)
    return [
        f"the model lists every initializer as an input too, as old exports do; those {len(listed)} inputs are "
        "constants now, and can no longer be fed"
    ]


def _check_names(label: str, *names: object) -> None:
    if bytes in map(type, names):  # protobuf hands over as bytes what is not UTF-8
        raise InputError(f"{label} is corrupt: a name in it is not text; download or export the model again")


def _check_wiring(graph: ir.Graph, label: str) -> bool:
    """Raises for a value that nothing computes, and returns whether the nodes are sorted.

    Repeated node names get a suffix, since ONNX Runtime refuses them.
    """
    done: set[ir.Node] = set()
    names: set[str | None] = set()
    in_order = True
    _check_names(label, *(value.name for value in (*graph.inputs, *graph.initializers.values())))
    for node in graph:
        _check_names(label, node.name, node.op_type, node.domain, *(value.name for value in node.outputs))
        if not node.outputs:
            raise InputError(f"{label}: its {node.op_type} node '{node.name}' has no output; export the model again")
        for value in node.inputs:
            if value is None:
                continue
            source = value.producer()
            if source is not None:
                in_order = in_order and (source in done or source.graph is not graph)
            elif value.name and not value.is_graph_input() and not value.is_initializer():
                raise InputError(
                    f"{label}: nothing computes '{value.name}', which a {node.op_type} needs; export again"
                )
        while node.name in names:
            node.name = f"{node.name}_{len(names)}"
        names.add(node.name)
        done.add(node)
    for value in graph.outputs:
        if value.producer() is None and not value.is_graph_input() and not value.is_initializer():
            raise InputError(f"{label}: nothing computes its output '{value.name}'; export the model again")
    return in_order
