"""Calibration's steps in order: run the model, quantize each site, measure its damage, spend the budget."""

from __future__ import annotations

import dataclasses
import functools
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from onnx_qmoe.calibration import sampling
from onnx_qmoe.calibration.activations import ActivationStore, is_held_out
from onnx_qmoe.calibration.codes import CodeFiles
from onnx_qmoe.calibration.data import SEQUENCE_LENGTHS, load_batches, token_count
from onnx_qmoe.calibration.proxy import Proxy, open_proxy
from onnx_qmoe.errors import InputError
from onnx_qmoe.numerics.measures import kl_divergence, log_softmax
from onnx_qmoe.ops.site import Replacement, Site
from onnx_qmoe.ops.splice import Ready, sharing_weights
from onnx_qmoe.planning.budget import Budget
from onnx_qmoe.planning.plan import Plan
from onnx_qmoe.progress import Phase, ProgressCallback
from onnx_qmoe.quantization.device import Device
from onnx_qmoe.report.records import LayerCalibration, Report
from onnx_qmoe.runtime.client import Feeds, Runtime, RuntimeFailure
from onnx_qmoe.runtime.feeds import CannotMakeInput, FeedMaker

_MEASURED_TOKENS = 1024


@dataclasses.dataclass
class Calibrated:
    ready: dict[Site, Ready] = dataclasses.field(default_factory=dict)
    sites: dict[Site, LayerCalibration] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)

    def describe_in(self, report: Report) -> None:
        for site, found in self.sites.items():
            report.layers[site.index].calibration = found
        report.notes += self.notes


def calibrate(
    plan: Plan, device: Device, runtime: Runtime, scratch: Path, progress: ProgressCallback | None
) -> Calibrated:
    """Changes the plan, if some sites get another format."""
    if plan.settings.calibration is None:
        return Calibrated()
    try:
        return _Calibrator(plan, progress).run(device, runtime, Path(tempfile.mkdtemp(dir=scratch)))
    except (RuntimeFailure, CannotMakeInput) as failure:
        raise InputError(f"the model fails on the calibration data: {failure}; give valid feeds as an .npz") from None
    finally:
        runtime.close()


class _Calibrator:
    def __init__(self, plan: Plan, progress: ProgressCallback | None) -> None:
        self.plan, self.progress, self.result = plan, progress, Calibrated()
        self.folder, self.maker = plan.loaded.folder, FeedMaker(plan.loaded.model, plan.loaded.folder)
        # Sites that share their weights are calibrated as one, which goes by the first.
        self.groups = {group[0].site: group for group in sharing_weights(plan.layers)}
        self.ran_as: dict[Site, Site] = {}  # which of a group's sites the data reached

    def run(self, device: Device, runtime: Runtime, scratch: Path) -> Calibrated:
        plan, data, progress = self.plan, self.plan.settings.calibration, self.progress
        given = None if data == "auto" else load_batches(plan.settings, self.maker, self.folder)
        budget = Budget(plan, list(self.groups.values()))
        Phase(progress, "calibrating: preparing the model")
        proxy = open_proxy(plan, [each for group in self.groups.values() for each in group], device, runtime, scratch)
        if given is None:
            batches, origin = sampling.make_batches(proxy.session, self.maker, self.folder, proxy.idle_feeds, progress)
        else:
            batches, origin = self._within_the_context(proxy, given), "the given data"
        counts = [token_count(feeds, self.maker) for feeds in batches]
        held_out = [batch for batch in range(len(batches)) if is_held_out(batch, len(batches))] or [0]
        measured = held_out[: max(1, _MEASURED_TOKENS // max(counts))]

        store = self._collect(proxy, batches, counts, scratch)
        files = CodeFiles(scratch, device, plan.settings.method, measured)
        self._quantize([group[0] for group in self.groups.values()], store, files, "calibrating: quantizing")
        if budget.has_a_choice:
            damage = self._measure(proxy, {batch: batches[batch] for batch in measured}, files)
            chosen = budget.spend(damage)
            plan.choose({each.site: chosen[first] for first, group in self.groups.items() for each in group})
            changed = [each for each in self._firsts() if each.precision != self.groups[each.site][0].precision]
            self._quantize(changed, store, files, "calibrating: quantizing in other formats")
            for site, value in damage.items():
                self.result.sites[site].damage = value
        self._add_notes(f"{sum(counts)} tokens of {origin}", budget.usual_bytes)
        return self.result

    def _firsts(self) -> list[Replacement]:
        return [each for each in self.plan.replacements if each.site in self.groups]

    def _within_the_context(self, proxy: Proxy, batches: list[Feeds]) -> list[Feeds]:
        """Text is cut into shorter sequences for a model that fails on long ones."""
        for length in SEQUENCE_LENGTHS[1:]:
            try:
                proxy.nudged(batches[0], {})
                break
            except RuntimeFailure:
                batches = load_batches(self.plan.settings, self.maker, self.folder, length)
        return batches

    def _collect(self, proxy: Proxy, batches: Sequence[Feeds], counts: Sequence[int], scratch: Path) -> ActivationStore:
        store = ActivationStore(scratch, len(batches))
        phase = Phase(self.progress, "calibrating: running the model", sum(counts), "tokens")
        for batch, (feeds, count) in enumerate(zip(batches, counts, strict=True)):
            traffic = proxy.traffic(feeds)
            for first, group in self.groups.items():
                if ran := next((each.site for each in group if each.site in traffic), None):
                    self.ran_as[first] = ran
                    store.add(first, batch, traffic[ran], feeds.get("attention_mask"))
            phase.advance(count)
        return store

    def _quantize(self, firsts: Sequence[Replacement], store: ActivationStore, files: CodeFiles, name: str) -> None:
        """A site that the data never reached is left to the plain search."""
        if not (firsts := [first for first in firsts if first.site in store]):
            return
        phase = Phase(self.progress, name, sum(first.experts for first in firsts), "experts")
        for first in firsts:
            found = files.quantize(first, store.load(first.site), phase)
            for member in self.groups[first.site]:
                self.result.sites[member.site] = found
                self.result.ready[member.site] = functools.partial(files.packed, first)

    def _measure(self, proxy: Proxy, batches: dict[int, Feeds], files: CodeFiles) -> dict[Site, float]:
        """What each site's quantization alone does to the model's output."""
        damage = dict.fromkeys(self.ran_as, 0.0)
        phase = Phase(self.progress, "calibrating: measuring damage", len(damage) * len(batches), "runs")
        for batch, feeds in batches.items():
            distance = _distance_from(proxy.nudged(feeds, {}), are_logits="logits" in proxy.output)
            for site, ran_as in self.ran_as.items():
                if (change := files.change(site, batch)) is not None:
                    with np.errstate(all="ignore"):
                        harm = np.nan_to_num(distance(proxy.nudged(feeds, {ran_as: change})), posinf=1e6)
                    damage[site] += max(0.0, float(harm)) / len(batches)
                phase.advance()
        return damage

    def _add_notes(self, data: str, usual_bytes: int) -> None:
        layers, notes = [self.result.sites[site] for site in self.ran_as], self.result.notes
        improved, matrices = sum(each.matrices_improved for each in layers), sum(each.matrices for each in layers)
        notes.append(f"calibrated on {data}; {improved} of {matrices} matrices beat plain search on held-out tokens")
        if unrouted := sum(each.tokens_per_expert.count(0) for each in layers):
            notes.append(f"{unrouted} experts got no token, and lean on their layer's statistics")
        if growth := sum(each.nbytes for each in self._firsts()) / usual_bytes - 1:
            notes.append(f"mixed formats change the experts' size by {growth:+.1%}; --max-size sets that budget")


def _distance_from(base: np.ndarray, are_logits: bool) -> Callable[[np.ndarray], float]:
    """KL for logits, else the squared relative error."""
    if not are_logits:
        return lambda output: np.square(output - base).sum() / np.square(base).sum()
    expected = log_softmax(base)
    return lambda output: kl_divergence(expected, output).mean()
