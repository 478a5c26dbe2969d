"""The model that calibration runs: the graph itself with its experts in int8, and taps on its sites.

int8 is within a thousandth of a nat of the float model. Unlike that, it runs only the chosen experts,
takes a fraction of the memory, and never copies a matrix for each token.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnx_qmoe.errors import InputError
from onnx_qmoe.numerics.reference import Traffic
from onnx_qmoe.ops.qmoe.stand_ins import adapt
from onnx_qmoe.ops.site import Replacement, Site
from onnx_qmoe.ops.splice import Splice
from onnx_qmoe.planning.plan import Plan
from onnx_qmoe.quantization.device import Device
from onnx_qmoe.quantization.writer import write_model
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.nodes import remembering
from onnx_qmoe.rules.graph.shapes import dtype_of
from onnx_qmoe.runtime.client import Feeds, Runtime, RuntimeFailure
from onnx_qmoe.runtime.feeds import FeedMaker
from onnx_qmoe.runtime.models import why_unusable
from onnx_qmoe.runtime.session import Session
from onnx_qmoe.runtime.taps import Taps
from onnx_qmoe.targets import HOST, PREPACKING
from onnx_qmoe.targets.formats import FORMATS, Precision
from onnx_qmoe.targets.target import Target

# Per channel, the CPU keeps its activations in float, so it adds no noise of its own to a measurement.
_PRECISION = Precision(FORMATS["int8"], None)


class Proxy:
    def __init__(
        self,
        plan: Plan,
        watched: Sequence[Replacement],
        target: Target,
        device: Device,
        runtime: Runtime,
        scratch: Path,
    ) -> None:
        original, sites = plan.loaded.model, [layer.site for layer in plan.layers]
        splice = Splice(
            original, [site.plan(target, _PRECISION, False, site.index in plan.wide) for site in sites], device
        )
        copies, names = splice.copy.values, [value.name or "" for value in original.graph.outputs]
        self.output = next((name for name in names if "logits" in name), names[0])
        self._taps = Taps(splice.model)
        self._watched: dict[ir.Value, str] = {}
        self._nudges: dict[Site, str] = {}
        with remembering(plan.survey.memos):
            for each in (each for each in watched if self._taps.reaches(copies[each.site.y])):
                site = each.site
                self._watched |= {value: self._taps.watch(copies[value]) for value in site.watched}
                self._nudges[site] = self._taps.nudge(copies[site.y], dtype_of(site.y) or site.dtype, each.width)
        splice.apply(plan.survey.memos)
        write_model(splice.model, splice.jobs, scratch / "proxy.onnx", device, None)
        adapt(splice.model, provider := target.providers[0])
        self.session = Session(
            runtime, splice.model, provider, FeedMaker(original, plan.loaded.folder).in_place, scratch
        )

    @property
    def idle_feeds(self) -> Feeds:
        return self._taps.feeds()

    def traffic(self, feeds: Feeds) -> dict[Site, Traffic]:
        """For each site that ran."""
        outputs = self.session.run(feeds | self.idle_feeds, list(self._watched.values()))
        arrays = {value: outputs[name] for value, name in self._watched.items()}
        return {site: site.traffic(arrays) for site in self._nudges if arrays[site.y].size}

    def nudged(self, feeds: Feeds, changes: Mapping[Site, np.ndarray]) -> np.ndarray:
        """The model's main output, with these [T, H] changes to some sites' results."""
        added = self._taps.feeds({self._nudges[site]: change for site, change in changes.items()})
        output = self.session.run(feeds | added, [self.output])[self.output].astype(np.float32)
        final = [change for site, change in changes.items() if site.y.name == self.output]  # no nudge reaches these
        return sum((change.reshape(output.shape) for change in final), output)


def open_proxy(plan: Plan, watched: Sequence[Replacement], device: Device, runtime: Runtime, scratch: Path) -> Proxy:
    if device.gpu is not None and why_unusable(runtime, PREPACKING.providers[0]) is None:
        with contextlib.suppress(RuntimeFailure, Mismatch):  # the host runs more, if slowly
            return Proxy(plan, watched, PREPACKING, device, runtime, scratch)
    try:
        return Proxy(plan, watched, HOST, device, runtime, scratch)
    except RuntimeFailure as failure:
        raise InputError(f"calibration has to run the model, which does not load: {failure}") from None
