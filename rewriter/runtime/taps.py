"""Adds outputs that show a model's inner values, and inputs that override them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_qmoe.editing.builder import Builder, unused_prefix
from onnx_qmoe.rules.graph.nodes import nodes_of, op_of, subgraphs_of

FLOAT = ir.DataType.FLOAT


class Override(NamedTuple):
    own: ir.Value  # what the model computes there
    given: str  # the input that replaces it while the switch is on


class Taps:
    """Every tap is float32. One in a branch that did not run comes back empty."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._build = Builder(model, unused_prefix(model, "tap"))
        self._names = (f"{self._build.prefix}{number}" for number in itertools.count())
        self._watched: dict[ir.Value, str] = {}
        self._owners = {
            branch: node for node in nodes_of(model.graph) if op_of(node) == "If" for branch in subgraphs_of(node)
        }
        self._switch: ir.Value | None = None
        self._given: list[str] = []

    def reaches(self, value: ir.Value) -> bool:
        """A value in the body of a loop has no one content to show."""
        graph = value.graph
        while graph in self._owners:
            graph = self._owners[graph].graph
        return graph is self._model.graph

    def watch(self, value: ir.Value) -> str:
        if value not in self._watched:
            graph = value.graph
            assert isinstance(graph, ir.Graph)
            shown = self._append(graph, self._build.op("Cast", value, to=int(FLOAT)))
            while graph in self._owners:
                node = self._owners[graph]
                for branch in (found.value for found in node.attributes.values()):
                    branch.outputs.append(shown if branch is graph else self._append(branch, self._nothing()))
                node.resize_outputs(len(node.outputs) + 1)
                shown, graph = node.outputs[-1], node.graph
                shown.name, shown.dtype = next(self._names), FLOAT
                assert graph is not None
            graph.outputs.append(shown)
            self._watched[value] = shown.name or ""
        return self._watched[value]

    def _nothing(self) -> ir.Value:
        return self._build.constant(np.zeros(0), FLOAT)

    def _append(self, graph: ir.Graph, value: ir.Value) -> ir.Value:
        graph.extend(self._build.take_nodes())
        value.dtype = FLOAT
        return value

    def _input(self, dtype: ir.DataType) -> ir.Value:
        value = ir.Value(name=next(self._names), type=ir.TensorType(dtype))
        self._model.graph.inputs.append(value)
        return value

    def _intercept(self, value: ir.Value, dtype: ir.DataType, change: Callable[[ir.Value], ir.Value]) -> ir.Value:
        """Give the value's users `change(value)` instead. Returns the value as float32."""
        build, producer, graph, users = self._build, value.producer(), value.graph, list(value.uses())
        assert producer is not None and isinstance(graph, ir.Graph)
        own = build.op("Cast", value, dtype=FLOAT, to=int(FLOAT))
        used = build.op("Cast", change(own), to=int(dtype))
        graph.insert_after(producer, build.take_nodes())
        for user, index in users:
            user.replace_input_with(index, used)
        if graph is not self._model.graph and value.is_graph_output():
            graph.outputs[graph.outputs.index(value)], used.dtype = used, dtype
        return own

    def override(self, value: ir.Value, dtype: ir.DataType) -> Override:
        """Its users see the given input instead while the switch is on."""
        switch = self._switch = self._switch or self._input(ir.DataType.BOOL)
        given = self._input(FLOAT)
        own = self._intercept(value, dtype, lambda own: self._build.op("Where", switch, given, own))
        self._given.append(given.name or "")
        return Override(own, self._given[-1])

    def nudge(self, value: ir.Value, dtype: ir.DataType, width: int) -> str:
        """The name of a new input, [T, width] or a scalar, that is added to the value."""
        build, added = self._build, self._input(FLOAT)

        def add(own: ir.Value) -> ir.Value:
            return build.op("Reshape", build.op("Add", build.reshape(own, [-1, width]), added), build.op("Shape", own))

        self._intercept(value, dtype, add)
        self._given.append(added.name or "")
        return self._given[-1]

    def feeds(self, given: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The added inputs: with `given` the switch is on, else off."""
        switch = {self._switch.name or "": np.array(given is not None)} if self._switch else {}
        return dict.fromkeys(self._given, np.zeros((), np.float32)) | dict(given or {}) | switch
