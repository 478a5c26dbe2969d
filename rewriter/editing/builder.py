"""Writes new nodes into an existing graph."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_qmoe.rules.graph.inference import Dims
from onnx_qmoe.rules.graph.nodes import graphs_of
from onnx_qmoe.rules.graph.shapes import dims, dtype_of

MICROSOFT = "com.microsoft"


def unused_prefix(model: ir.Model, stem: str) -> str:
    """Return a prefix that no name in the model starts with."""
    names: list[str | None] = []
    for graph in graphs_of(model.graph):
        nodes = list(graph)
        names += [*graph.initializers, *(node.name for node in nodes)]
        names += [value.name for node in nodes for value in node.outputs]
    taken = [name for name in names if name and name.startswith(stem)]
    candidates = (f"{stem}{number or ''}/" for number in itertools.count())
    return next(prefix for prefix in candidates if not any(name.startswith(prefix) for name in taken))


class Builder:
    """Records nodes under one name prefix. Casts and reshapes that would do nothing are left out.

    If the model is a copy, `copies` lets the caller speak of the original's values, whose types are known.
    """

    def __init__(self, model: ir.Model, prefix: str, copies: dict[ir.Value, ir.Value] | None = None) -> None:
        self.model, self.prefix = model, prefix
        self._copies = {} if copies is None else copies
        self._tape = ir.tape.Tape()
        self._numbers = itertools.count()
        self._types: dict[ir.Value, ir.DataType | None] = {}
        self._dims: dict[ir.Value, Dims | None] = {}

    def dtype(self, value: ir.Value) -> ir.DataType | None:
        if value in self._types:
            return self._types[value]
        return dtype_of(value)

    def dims(self, value: ir.Value) -> Dims | None:
        if value in self._types:  # it is one of ours
            return self._dims.get(value)
        return dims(value)

    def ops(
        self, op: str, *inputs: ir.Value | None, outputs: int, domain: str = "", **attributes: Any
    ) -> list[ir.Value]:
        """Record a node, and return its outputs. They are taken to have the first input's type."""
        name = f"{self.prefix}{op}_{next(self._numbers)}"
        sources = [value and self._copies.get(value, value) for value in inputs]
        results = [ir.Value(name=f"{name}:{index}") for index in range(outputs)]
        self._tape.op_multi_out(op, sources, attributes, outputs=results, domain=domain, name=name)
        dtype = None
        if inputs and inputs[0] is not None:
            dtype = self.dtype(inputs[0])
        self._types |= dict.fromkeys(results, dtype)
        return results

    def op(self, op: str, *inputs: ir.Value | None, dtype: ir.DataType | None = None, **attributes: Any) -> ir.Value:
        """Record a node with one output. `dtype` is the output's, where that is not the first input's."""
        [result] = self.ops(op, *inputs, outputs=1, **attributes)
        self._types[result] = dtype or self._types[result]
        return result

    def constant(self, contents: Any, dtype: ir.DataType = ir.DataType.INT64) -> ir.Value:
        return self.op("Constant", dtype=dtype, value=ir.tensor(np.asarray(contents, dtype.numpy())))

    def number(self, contents: float) -> ir.Value:
        return self.constant(contents, ir.DataType.FLOAT)

    def initializer(self, name: str, tensor: ir.TensorProtocol) -> ir.Value:
        """Add a tensor to the main graph, where every branch of an If can share it."""
        tensor.name = self.prefix + name
        return ir.tape.Tape(self.model.graph).initializer(tensor)

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        if self.dtype(value) == dtype:
            return value
        result = self.op("Cast", value, dtype=dtype, to=int(dtype))
        self._dims[result] = self.dims(value)
        return result

    def reshape(self, value: ir.Value, shape: Sequence[int]) -> ir.Value:
        """Reshape to sizes with at most one -1, unless the value is known to have them."""
        wanted = tuple(None if size == -1 else size for size in shape)
        known = self.dims(value)
        if known and len(known) == len(wanted) and all(w in (None, k) for w, k in zip(wanted, known, strict=True)):
            return value
        result = self.op("Reshape", value, self.constant(shape))
        self._dims[result] = wanted
        return result

    def sum(self, value: ir.Value, axis: int = -1, keepdims: bool = True) -> ir.Value:
        return self.op("ReduceSum", value, self.constant([axis]), keepdims=int(keepdims))

    def take_nodes(self) -> Sequence[ir.Node]:
        """Hand over the nodes recorded since the last call, for the caller to insert."""
        tape, self._tape = self._tape, ir.tape.Tape()
        for domain in {domain for domain, _ in tape.used_opsets} - {""}:
            self.model.opset_imports.setdefault(domain, 1)
        return tape.nodes

    def replace(self, replaced: ir.Value, new: ir.Value) -> None:
        """Insert the nodes, and give `new` the name, declared type and users of the value that it replaces."""
        old, self._copies[replaced] = self._copies.get(replaced, replaced), new
        producer = old.producer()
        assert producer is not None and producer.graph is not None
        producer.graph.insert_before(producer, self.take_nodes())
        name, old.name = old.name, f"{self.prefix}replaced_{next(self._numbers)}"
        new.name, new.type, new.shape, new.doc_string = name, old.type, old.shape, old.doc_string
        new.metadata_props.update(old.metadata_props)
        ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)

    def replace_stored(self, replaced: ir.Value, new: ir.Value) -> None:
        """Insert the nodes first in the graph of an initializer or a constant, and give `new` its users."""
        old = self._copies[replaced]
        graph = old.graph
        assert isinstance(graph, ir.Graph)
        graph.insert_before(graph[0], self.take_nodes())
        new.type, new.shape = old.type, old.shape
        ir.convenience.replace_all_uses_with(old, new)
        if old.is_initializer():
            del graph.initializers[old.name or ""]
