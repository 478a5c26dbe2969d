"""A float model running on the best provider that can, and showing what goes through its MoE layers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_qmoe.files.tensors import tensors_of
from onnx_qmoe.reference import mixing_matrix
from onnx_qmoe.rules.moe.layer import MoeLayer
from onnx_qmoe.runtime import standins
from onnx_qmoe.runtime.client import Feeds, Runtime, RuntimeFailure
from onnx_qmoe.runtime.models import free_memory, open_model
from onnx_qmoe.runtime.taps import Taps
from onnx_qmoe.text import size

_MEMORY_OVERHEAD = 1.3  # the CPU provider keeps packed copies, and needs room for activations


class Session:
    """An open model. Feeds are cast to the types that it has now, which a stand-in may have changed."""

    def __init__(self, runtime: Runtime, model: ir.Model, provider: str, in_place: dict[str, str]) -> None:
        self.runtime, self.provider, self._model = runtime, provider, model
        self._in_place = in_place
        self.stand_ins: list[str] = []
        self.is_the_file = False
        self.placed: dict[str, list[str]] = {}

    def open(self, scratch: Path, file: Path | None = None, decode: bool = False) -> Session:
        """`file`, if it holds this very model, is loaded as a user would load it."""
        self.stand_ins = standins.adapt(self._model, self.provider, decode)
        needed = _MEMORY_OVERHEAD * sum(tensor.nbytes for tensor in tensors_of(self._model))
        self.runtime.close()
        if (self.provider == "cpu" or standins.DECODED in self.stand_ins) and needed > (free := free_memory()):
            raise RuntimeFailure(f"it needs about {size(needed)} of memory, and {size(free)} are free")
        self.is_the_file = file is not None and not self.stand_ins
        if file is not None and self.is_the_file:
            self.placed = self.runtime.open(file, self.provider)
        else:
            self.placed = open_model(self.runtime, self._model, self.provider, scratch)
        return self

    def run(self, feeds: Feeds, wanted: Sequence[str] = (), carry: dict[str, str] | None = None) -> Feeds:
        types = {value.name: value.dtype for value in self._model.graph.inputs}
        cast = {n: a.astype(dtype.numpy()) for n, a in feeds.items() if (dtype := types.get(n)) is not None}
        return self.runtime.run(cast, self._in_place, wanted, carry)


def sessions(
    runtime: Runtime,
    model: ir.Model,
    providers: Sequence[str],
    in_place: dict[str, str],
    scratch: Path,
    failures: list[str],
) -> Iterator[Session]:
    """The model on each of these providers that loads it; why one does not is added to `failures`."""
    for provider in providers:
        try:
            session = Session(runtime, model, provider, in_place).open(scratch)
        except RuntimeFailure as failure:
            failures.append(str(failure))
        else:
            yield session


class Traffic(NamedTuple):
    """What went through one layer, a row a token."""

    x: np.ndarray
    mixing: np.ndarray
    y: np.ndarray  # in the graph's own shape
    addend: np.ndarray  # the part of y that does not come from the routed experts


class LayerTaps:
    def __init__(self, taps: Taps, layer: MoeLayer, wraps: bool) -> None:
        self._layer, self._wraps = layer, wraps
        routing = layer.routing
        self._x, self._y, self._choice = map(taps.watch, (layer.x, layer.y, routing.choice))
        self._weights = taps.watch(routing.weights) if routing.weights else None
        self._addends = [taps.watch(addend) for addend in layer.addends]

    @property
    def names(self) -> list[str]:
        return [self._x, self._y, self._choice, *filter(None, [self._weights]), *self._addends]

    def read(self, outputs: Feeds) -> Traffic | None:
        """None if the layer is in a branch that did not run."""
        layer, y = self._layer, outputs[self._y]
        if not y.size:
            return None
        weights = outputs[self._weights] if self._weights else None
        mixing = mixing_matrix(layer.routing, outputs[self._choice], weights, len(layer.experts), self._wraps)
        addend = sum((outputs[name] for name in self._addends), np.zeros_like(y))
        return Traffic(outputs[self._x].reshape(-1, layer.hidden), mixing, y, addend.reshape(-1, layer.hidden))
