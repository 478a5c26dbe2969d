"""Adds inputs that override a model's inner values."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_qmoe.editing.builder import Builder, unused_prefix

FLOAT = ir.DataType.FLOAT


class Override(NamedTuple):
    own: ir.Value  # what the model computes there
    given: str  # the input that replaces it while the switch is on


class Taps:
    """Edits a model so that a switch puts given float32 inputs in the place of some of its values."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._build = Builder(model, unused_prefix(model, "tap"))
        self._names = (f"{self._build.prefix}{number}" for number in itertools.count())
        self._switch: ir.Value | None = None
        self._given: list[str] = []

    def _input(self, dtype: ir.DataType) -> ir.Value:
        value = ir.Value(name=next(self._names), type=ir.TensorType(dtype))
        self._model.graph.inputs.append(value)
        return value

    def override(self, value: ir.Value, dtype: ir.DataType) -> Override:
        """Its users see the given input instead while the switch is on."""
        build, producer, graph, users = self._build, value.producer(), value.graph, list(value.uses())
        assert producer is not None and isinstance(graph, ir.Graph)
        self._switch = self._switch or self._input(ir.DataType.BOOL)
        given = self._input(FLOAT)
        own = build.op("Cast", value, dtype=FLOAT, to=int(FLOAT))
        used = build.op("Cast", build.op("Where", self._switch, given, own), to=int(dtype))
        graph.insert_after(producer, build.take_nodes())
        for user, index in users:
            user.replace_input_with(index, used)
        if graph is not self._model.graph and value.is_graph_output():
            graph.outputs[graph.outputs.index(value)], used.dtype = used, dtype
        self._given.append(given.name or "")
        return Override(own, self._given[-1])

    def feeds(self, given: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Makes the added inputs. With `given` the switch is on, else off."""
        if self._switch is None:
            return {}
        switch = {self._switch.name or "": np.array(given is not None)}
        return dict.fromkeys(self._given, np.zeros((), np.float32)) | dict(given or {}) | switch
