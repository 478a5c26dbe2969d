"""The model that calibration runs: the graph itself with its experts in int8, and taps on its MoE layers.

int8 is within a thousandth of a nat of the float model. Unlike that, it runs only the chosen experts,
takes a fraction of the memory, and never copies a matrix for each token.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from onnx_qmoe.command import Command
from onnx_qmoe.errors import InputError
from onnx_qmoe.files.load import ModelLike, load
from onnx_qmoe.machine import Device
from onnx_qmoe.qmoe.formats import FORMATS, Precision
from onnx_qmoe.qmoe.plan import plan_layer
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.nodes import remembering
from onnx_qmoe.rules.graph.shapes import dtype_of
from onnx_qmoe.runtime.client import Feeds, RuntimeFailure
from onnx_qmoe.runtime.feeds import FeedMaker
from onnx_qmoe.runtime.models import why_no_cuda
from onnx_qmoe.runtime.session import LayerTaps, Session, Traffic
from onnx_qmoe.runtime.taps import Taps
from onnx_qmoe.splice import Splice
from onnx_qmoe.survey import survey
from onnx_qmoe.writer import write_model

# Per channel, the CPU keeps its activations in float, so it adds no noise of its own to a measurement.
_PRECISION = Precision(FORMATS["int8"], None)


class Proxy:
    def __init__(
        self,
        source: ModelLike,
        layers: Collection[int],
        wide: Collection[int],
        provider: str,
        device: Device,
        command: Command,
        scratch: Path,
    ) -> None:
        loaded = load(source)
        model, entries = loaded.model, [e for e in survey(loaded.model, command.prover).accepted if e.index in layers]
        plans = [plan_layer(entry, provider, _PRECISION, search=False, wide=entry.index in wide) for entry in entries]
        in_place = FeedMaker(model, loaded.path and loaded.path.parent).in_place
        names = [value.name or "" for value in model.graph.outputs]
        self.output = next((name for name in names if "logits" in name), names[0])
        self._taps = Taps(model)
        self._layers: dict[int, LayerTaps] = {}
        self._nudges: dict[int, str] = {}
        self.final_layers: set[int] = set()  # those whose result is the model's output, which no nudge reaches
        with remembering():
            for plan in (plan for plan in plans if self._taps.reaches(plan.layer.y)):
                layer, index = plan.layer, plan.entry.index
                self._layers[index] = LayerTaps(self._taps, layer, plan.entry.proof.wraps)
                self._nudges[index] = self._taps.nudge(layer.y, dtype_of(layer.y) or layer.dtype, layer.hidden)
                self.final_layers |= {index} if layer.y.name == self.output else set()
        splice = Splice(model, device)
        splice.apply(plans)
        write_model(model, splice.jobs, scratch / "proxy.onnx", device, None)
        self.session = Session(command.runtime, model, provider, in_place).open(scratch)

    @property
    def idle_feeds(self) -> Feeds:
        return self._taps.feeds()

    def traffic(self, feeds: Feeds) -> dict[int, Traffic]:
        """For each layer that ran."""
        wanted = list(dict.fromkeys(name for taps in self._layers.values() for name in taps.names))
        outputs = self.session.run(feeds | self.idle_feeds, wanted) if wanted else {}
        return {index: found for index, taps in self._layers.items() if (found := taps.read(outputs)) is not None}

    def nudged(self, feeds: Feeds, changes: Mapping[int, np.ndarray]) -> np.ndarray:
        """The model's main output, with these [T, H] changes to some layers' results."""
        added = self._taps.feeds({self._nudges[index]: change for index, change in changes.items()})
        output = self.session.run(feeds | added, [self.output])[self.output].astype(np.float32)
        return sum((changes[index].reshape(output.shape) for index in self.final_layers & changes.keys()), output)


def open_proxy(
    source: ModelLike, layers: Collection[int], wide: Collection[int], device: Device, command: Command, scratch: Path
) -> Proxy:
    if device.gpu is not None and why_no_cuda(command.runtime) is None:
        try:
            return Proxy(source, layers, wide, "cuda", device, command, scratch)
        except (RuntimeFailure, Mismatch):
            pass  # the CPU runs more, if slowly
    try:
        return Proxy(source, layers, wide, "cpu", device, command, scratch)
    except RuntimeFailure as failure:
        raise InputError(f"calibration has to run the model, which does not load: {failure}") from None
