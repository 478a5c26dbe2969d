"""Copies a model without what a rewrite is about to replace, and removes what else the rewrite leaves unused."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from onnx_qmoe.rules.graph.nodes import graphs_of, subgraphs_of

# Nodes that are about to be replaced, each with the values that its replacement may read instead of its inputs.
Cuts = Mapping[ir.Node, Sequence[ir.Value]]
_MODEL_FIELDS = (
    "ir_version", "producer_name", "producer_version", "domain", "model_version", "doc_string", "device_configurations"
)  # fmt: skip


def live_nodes(model: ir.Model, cuts: Cuts | None = None) -> set[ir.Node]:
    """Find the nodes that the model's outputs depend on."""
    cuts = cuts or {}
    live: set[ir.Node] = set()
    pending: list[ir.Value | None] = list(model.graph.outputs)
    while pending:
        value = pending.pop()
        if value is None:
            continue
        node = value.producer()
        if node is None or node in live:
            continue
        live.add(node)
        pending += cuts.get(node, node.inputs)
        if node.attributes.data:
            pending += [output for graph in subgraphs_of(node) for output in graph.outputs]
    return live


def _made_dead(were_live: Iterable[ir.Node], live: set[ir.Node]) -> set[ir.Node]:
    """Find the nodes that are no longer live, and the dead nodes that use their outputs."""
    doomed = {node for node in were_live if node not in live}
    pending = list(doomed)
    while pending:
        for value in pending.pop().outputs:
            for user, _ in value.uses():
                if user not in doomed and user not in live:
                    doomed.add(user)
                    pending.append(user)
    return doomed


def _remove_if_unused(values: Iterable[ir.Value]) -> None:
    for value in values:
        if value.is_initializer() and not (value.uses() or value.is_graph_output() or value.is_graph_input()):
            owner = value.graph
            assert owner is not None and value.name is not None
            del owner.initializers[value.name]


def remove_made_dead(model: ir.Model, were_live: Iterable[ir.Node]) -> None:
    """Remove the nodes and weights that were live and are no longer."""
    doomed = _made_dead(were_live, live_nodes(model))
    sources = {source for node in doomed for source in node.inputs if source is not None}
    for graph in graphs_of(model.graph):
        graph.remove([node for node in graph if node in doomed])
    for node in doomed:  # so that the values that stay do not list them as users
        for index in range(len(node.inputs)):
            node.replace_input_with(index, None)
    _remove_if_unused(sources)


class ModelCopy:
    """A copy of a model without whatever only the cut nodes need. It shares the original's tensors."""

    def __init__(self, original: ir.Model, cuts: Cuts) -> None:
        self.values: dict[ir.Value, ir.Value] = {}  # the copy of each of the original's
        self._cuts = cuts
        self._skipped = _made_dead(live_nodes(original), live_nodes(original, cuts))
        functions = [
            ir.Function(*each.identifier(), graph=self._graph(each.graph), attributes=list(each.attributes.values()))
            for each in original.functions.values()
        ]
        self.model = ir.Model(
            self._graph(original.graph),
            functions=functions,
            metadata_props=dict(original.metadata_props),
            **{name: getattr(original, name) for name in _MODEL_FIELDS},
        )
        _remove_if_unused([copied for value, copied in self.values.items() if value.uses()])

    def _value(self, value: ir.Value) -> ir.Value:
        if value not in self.values:
            self.values[value] = ir.Value(
                name=value.name,
                type=copy.copy(value.type),
                shape=value.shape,
                doc_string=value.doc_string,
                const_value=value.const_value,
                metadata_props=dict(value.metadata_props),
            )
            self.values[value].meta.update(value.meta)
        return self.values[value]

    def _attribute(self, found: ir.Attr) -> ir.Attr:
        if found.is_ref():
            return found
        if found.type == ir.AttributeType.GRAPH:
            return ir.AttrGraph(found.name, self._graph(found.value), found.doc_string)
        if found.type == ir.AttributeType.GRAPHS:
            return ir.AttrGraphs(found.name, list(map(self._graph, found.value)), found.doc_string)
        return found

    def _node(self, node: ir.Node) -> ir.Node:
        return ir.Node(
            node.domain,
            node.op_type,
            [value and self._value(value) for value in self._cuts.get(node, node.inputs)],
            list(map(self._attribute, node.attributes.values())),
            overload=node.overload,
            outputs=list(map(self._value, node.outputs)),
            version=node.version,
            name=node.name,
            doc_string=node.doc_string,
            metadata_props=dict(node.metadata_props),
            device_configurations=node.device_configurations,
        )

    def _graph(self, graph: ir.Graph) -> ir.Graph:
        nodes = [self._node(node) for node in graph if node not in self._skipped]
        inputs, outputs = (list(map(self._value, values)) for values in (graph.inputs, graph.outputs))
        return ir.Graph(
            inputs,
            outputs,
            nodes=nodes,
            initializers=[self._value(v) for v in graph.initializers.values() if v in self.values or not v.uses()],
            doc_string=graph.doc_string,
            opset_imports=dict(graph.opset_imports),
            name=graph.name,
            metadata_props=dict(graph.metadata_props),
        )


def take_over(model: ir.Model, other: ir.Model) -> None:
    """Move another model's contents into this one, whose graph object its owner may still hold."""
    graph, source = model.graph, other.graph
    nodes, inputs, outputs, weights = list(source), [*source.inputs], [*source.outputs], dict(source.initializers)
    for emptied in (graph, source):
        emptied.inputs.clear()
        emptied.outputs.clear()
        emptied.initializers.clear()
        emptied.remove(list(emptied))
    graph.inputs.extend(inputs)
    graph.initializers.update(weights)
    graph.extend(nodes)
    graph.outputs.extend(outputs)
    graph.opset_imports.update(source.opset_imports)
    model.functions.clear()
    model.functions.update(other.functions)
    model.ir_version = other.ir_version
