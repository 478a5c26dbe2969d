"""Writes new nodes into an existing graph, and removes what they replace."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_qmoe.rules.graph.nodes import graphs_of, subgraphs_of
from onnx_qmoe.rules.graph.shapes import Dims, dims, dtype_of

MICROSOFT = "com.microsoft"


def unused_prefix(model: ir.Model, stem: str) -> str:
    """A prefix that no name in the model starts with."""
    names: list[str | None] = []
    for graph in graphs_of(model.graph):
        nodes = list(graph)
        names += [*graph.initializers, *(node.name for node in nodes)]
        names += [value.name for node in nodes for value in node.outputs]
    taken = [name for name in names if name and name.startswith(stem)]
    candidates = (f"{stem}{number or ''}/" for number in itertools.count())
    return next(prefix for prefix in candidates if not any(name.startswith(prefix) for name in taken))


class Builder:
    """Collects nodes under one name prefix. Casts and reshapes that would do nothing are left out."""

    def __init__(self, model: ir.Model, prefix: str) -> None:
        self.model, self.prefix = model, prefix
        self.nodes: list[ir.Node] = []
        self._numbers = itertools.count()
        self._types: dict[ir.Value, ir.DataType | None] = {}
        self._dims: dict[ir.Value, Dims | None] = {}

    def dtype(self, value: ir.Value) -> ir.DataType | None:
        return self._types[value] if value in self._types else dtype_of(value)

    def dims(self, value: ir.Value) -> Dims | None:
        return self._dims.get(value) if value in self._types else dims(value)

    def node(self, op: str, *inputs: ir.Value | None, outputs: int = 1, domain: str = "", **attributes: Any) -> ir.Node:
        name = f"{self.prefix}{op}_{next(self._numbers)}"
        node = ir.node(op, inputs, attributes, domain=domain, num_outputs=outputs, name=name)
        for index, value in enumerate(node.outputs):
            value.name = f"{name}:{index}"
            self._types[value] = self.dtype(inputs[0]) if inputs and inputs[0] is not None else None
        if domain:
            self.model.opset_imports.setdefault(domain, 1)
        self.nodes.append(node)
        return node

    def op(self, op: str, *inputs: ir.Value | None, dtype: ir.DataType | None = None, **attributes: Any) -> ir.Value:
        """`dtype` is the result's, where that is not the first input's."""
        result = self.node(op, *inputs, **attributes).outputs[0]
        self._types[result] = dtype or self._types[result]
        return result

    def constant(self, contents: Any, dtype: ir.DataType = ir.DataType.INT64) -> ir.Value:
        return self.op("Constant", dtype=dtype, value=ir.tensor(np.asarray(contents, dtype.numpy())))

    def number(self, contents: float) -> ir.Value:
        return self.constant(contents, ir.DataType.FLOAT)

    def initializer(self, name: str, tensor: ir.TensorProtocol) -> ir.Value:
        """In the main graph, where every branch of an If can share it."""
        tensor.name = self.prefix + name
        value = ir.Value(name=tensor.name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(tensor.shape.numpy()))
        value.const_value = tensor
        self.model.graph.register_initializer(value)
        return value

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        if self.dtype(value) == dtype:
            return value
        result = self.op("Cast", value, dtype=dtype, to=int(dtype))
        self._dims[result] = self.dims(value)
        return result

    def reshape(self, value: ir.Value, shape: Sequence[int]) -> ir.Value:
        """`shape` holds one -1, or none."""
        wanted = tuple(None if size == -1 else size for size in shape)
        known = self.dims(value)
        if known and len(known) == len(wanted) and all(w in (None, k) for w, k in zip(wanted, known, strict=True)):
            return value
        result = self.op("Reshape", value, self.constant(shape))
        self._dims[result] = wanted
        return result

    def sum(self, value: ir.Value, axis: int = -1, keepdims: bool = True) -> ir.Value:
        return self.op("ReduceSum", value, self.constant([axis]), keepdims=int(keepdims))

    def insert_before(self, node: ir.Node) -> None:
        assert node.graph is not None
        node.graph.insert_before(node, self.nodes)
        self.nodes = []

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Insert the nodes, and give `new` the name, declared type and users of `old`."""
        producer = old.producer()
        assert producer is not None and new.producer() in self.nodes
        self.insert_before(producer)
        name, old.name = old.name, f"{self.prefix}replaced_{next(self._numbers)}"
        new.name, new.type, new.shape, new.doc_string = name, old.type, old.shape, old.doc_string
        new.metadata_props.update(old.metadata_props)
        ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)


def live_nodes(model: ir.Model) -> set[ir.Node]:
    """The nodes that the model's outputs depend on."""
    live: set[ir.Node] = set()
    pending: list[ir.Value | None] = list(model.graph.outputs)
    while pending:
        value = pending.pop()
        node = None if value is None else value.producer()
        if node is not None and node not in live:
            live.add(node)
            pending += node.inputs
            if node.attributes.data:
                pending += [output for graph in subgraphs_of(node) for output in graph.outputs]
    return live


def remove_made_dead(model: ir.Model, were_live: Iterable[ir.Node]) -> None:
    """Remove the nodes and weights that were live and are no longer, and dead nodes that hang on them."""
    live = live_nodes(model)
    doomed = {node for node in were_live if node not in live}
    pending = list(doomed)
    while pending:
        for value in pending.pop().outputs:
            for user, _ in value.uses():
                if user not in doomed:
                    doomed.add(user)
                    pending.append(user)
    kept_inputs = [
        (node, index, source)
        for node in doomed
        for index, source in enumerate(node.inputs)
        if source is not None and source.producer() not in doomed
    ]
    for graph in graphs_of(model.graph):
        graph.remove([node for node in graph if node in doomed])
    for node, index, _ in kept_inputs:  # so that the values that stay do not list them as users
        node.replace_input_with(index, None)
    for value in {source for _, _, source in kept_inputs}:
        if value.is_initializer() and not value.uses() and not value.is_graph_output():
            owner = value.graph
            assert owner is not None and value.name is not None
            if value.is_graph_input():
                owner.inputs.remove(value)
            del owner.initializers[value.name]
