"""Calibration's steps in order: run the model, quantize each layer, measure its damage, spend the budget."""

from __future__ import annotations

import dataclasses
import functools
import tempfile
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

import numpy as np

from onnx_qmoe.blueprint import Blueprint
from onnx_qmoe.calibration import sampling
from onnx_qmoe.calibration.activations import ActivationStore, is_held_out
from onnx_qmoe.calibration.budget import Budget
from onnx_qmoe.calibration.data import SEQUENCE_LENGTHS, load_batches, token_count
from onnx_qmoe.calibration.layers import LayerFiles
from onnx_qmoe.calibration.proxy import Proxy, open_proxy
from onnx_qmoe.command import Command
from onnx_qmoe.errors import InputError
from onnx_qmoe.files.load import ModelLike
from onnx_qmoe.machine import Device
from onnx_qmoe.progress import Phase
from onnx_qmoe.qmoe.plan import Plan
from onnx_qmoe.reference import log_softmax
from onnx_qmoe.report import LayerCalibration, Report
from onnx_qmoe.runtime.client import Feeds, RuntimeFailure
from onnx_qmoe.runtime.feeds import CannotMakeInput, FeedMaker
from onnx_qmoe.splice import Ready, weights_key

_MEASURED_TOKENS = 1024
_LARGEST_SHIFT = 60  # of a logit; its exponential fits float32


@dataclasses.dataclass
class Calibrated:
    ready: dict[int, Ready] = dataclasses.field(default_factory=dict)
    layers: dict[int, LayerCalibration] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)

    def describe_in(self, report: Report) -> None:
        for layer in report.layers:
            layer.calibration = self.layers.get(layer.index)
        report.notes += self.notes


def calibrate(source: ModelLike, blueprint: Blueprint, device: Device, command: Command, scratch: Path) -> Calibrated:
    """Changes the blueprint's plans, if some layers get another format."""
    if blueprint.settings.calibration is None:
        return Calibrated()
    try:
        return _Calibrator(blueprint, command).run(source, device, Path(tempfile.mkdtemp(dir=scratch)))
    except (RuntimeFailure, CannotMakeInput) as failure:
        raise InputError(f"the model fails on the calibration data: {failure}; give valid feeds as an .npz") from None
    finally:
        command.runtime.close()


class _Calibrator:
    def __init__(self, blueprint: Blueprint, command: Command) -> None:
        self.blueprint, self.command, self.result = blueprint, command, Calibrated()
        self.folder = blueprint.loaded.path and blueprint.loaded.path.parent
        self.maker = FeedMaker(blueprint.loaded.model, self.folder)
        by_weights: dict[Hashable, list[Plan]] = {}
        for plan in blueprint.plans:
            by_weights.setdefault(weights_key(plan), []).append(plan)
        # Layers that share their weights are calibrated as one, under the first one's number.
        self.groups = {plans[0].entry.index: plans for plans in by_weights.values()}
        self.ran_as: dict[int, int] = {}  # which of a group's layers the data reached

    def run(self, source: ModelLike, device: Device, scratch: Path) -> Calibrated:
        blueprint, data, progress = self.blueprint, self.blueprint.settings.calibration, self.command.progress
        given = None if data == "auto" else load_batches(data, self.maker, self.folder)
        budget = Budget(blueprint, self.groups)
        Phase(progress, "calibrating: preparing the model")
        layers = [plan.entry.index for plan in blueprint.plans]
        proxy = open_proxy(source, layers, blueprint.wide, device, self.command, scratch)
        if given is None:
            batches, origin = sampling.make_batches(proxy.session, self.maker, self.folder, proxy.idle_feeds, progress)
        else:
            batches, origin = self._within_the_context(proxy, given), "the given data"
        counts = [token_count(feeds, self.maker) for feeds in batches]
        held_out = [batch for batch in range(len(batches)) if is_held_out(batch, len(batches))] or [0]
        measured = held_out[: max(1, _MEASURED_TOKENS // max(counts))]

        store = self._collect(proxy, batches, counts, scratch)
        files = LayerFiles(scratch, device, blueprint.settings.method, measured)
        self._quantize([plans[0] for plans in self.groups.values()], store, files, "calibrating: quantizing")
        if budget.has_a_choice:
            damage = self._measure(proxy, {batch: batches[batch] for batch in measured}, files)
            chosen = budget.spend(damage)
            blueprint.make_plans({p.entry.index: chosen[index] for index, plans in self.groups.items() for p in plans})
            firsts = [plan for plan in blueprint.plans if plan.entry.index in self.groups]
            changed = [plan for plan in firsts if plan.precision != self.groups[plan.entry.index][0].precision]
            self._quantize(changed, store, files, "calibrating: quantizing in other formats")
            for index, value in damage.items():
                self.result.layers[index].damage = value
        self._add_notes(f"{sum(counts)} tokens of {origin}", budget.usual_bytes)
        return self.result

    def _within_the_context(self, proxy: Proxy, batches: list[Feeds]) -> list[Feeds]:
        """Text is cut into shorter sequences for a model that fails on long ones."""
        for length in SEQUENCE_LENGTHS[1:]:
            try:
                proxy.nudged(batches[0], {})
                break
            except RuntimeFailure:
                batches = load_batches(self.blueprint.settings.calibration, self.maker, self.folder, length)
        return batches

    def _collect(self, proxy: Proxy, batches: Sequence[Feeds], counts: Sequence[int], scratch: Path) -> ActivationStore:
        store = ActivationStore(scratch, len(batches))
        phase = Phase(self.command.progress, "calibrating: running the model", sum(counts), "tokens")
        for batch, (feeds, count) in enumerate(zip(batches, counts, strict=True)):
            traffic = proxy.traffic(feeds)
            for index, plans in self.groups.items():
                if plan := next((plan for plan in plans if plan.entry.index in traffic), None):
                    self.ran_as[index], scales_input = plan.entry.index, plan.layer.routing.scales_input
                    store.add(index, batch, traffic[plan.entry.index], scales_input, feeds.get("attention_mask"))
            phase.advance(count)
        return store

    def _quantize(self, plans: Sequence[Plan], store: ActivationStore, files: LayerFiles, name: str) -> None:
        """A layer that the data never reached is left to the plain search."""
        if not (plans := [plan for plan in plans if plan.entry.index in store]):
            return
        phase = Phase(self.command.progress, name, sum(len(plan.layer.experts) for plan in plans), "experts")
        for plan in plans:
            found = files.quantize(plan, store.load(plan.entry.index), phase)
            for member in self.groups[plan.entry.index]:
                self.result.layers[member.entry.index] = found
                self.result.ready[member.entry.index] = functools.partial(files.packed, plan)

    def _measure(self, proxy: Proxy, batches: dict[int, Feeds], files: LayerFiles) -> dict[int, float]:
        """What each layer's quantization alone does to the model's output."""
        damage = dict.fromkeys(self.ran_as, 0.0)
        phase = Phase(self.command.progress, "calibrating: measuring damage", len(damage) * len(batches), "runs")
        for batch, feeds in batches.items():
            distance = _distance_from(proxy.nudged(feeds, {}), are_logits="logits" in proxy.output)
            for index, ran_as in self.ran_as.items():
                if (change := files.change(index, batch)) is not None:
                    with np.errstate(all="ignore"):
                        harm = np.nan_to_num(distance(proxy.nudged(feeds, {ran_as: change})), posinf=1e6)
                    damage[index] += max(0.0, float(harm)) / len(batches)
                phase.advance()
        return damage

    def _add_notes(self, data: str, usual_bytes: int) -> None:
        layers, notes = [self.result.layers[index] for index in self.ran_as], self.result.notes
        improved, matrices = sum(each.matrices_improved for each in layers), sum(each.matrices for each in layers)
        notes.append(f"calibrated on {data}; {improved} of {matrices} matrices beat plain search on held-out tokens")
        if unrouted := sum(each.tokens_per_expert.count(0) for each in layers):
            notes.append(f"{unrouted} experts got no token, and lean on their layer's statistics")
        if growth := sum(plan.nbytes for plan in self.blueprint.distinct_plans()) / usual_bytes - 1:
            notes.append(f"mixed formats change the experts' size by {growth:+.1%}; --max-size sets that budget")


def _distance_from(base: np.ndarray, are_logits: bool) -> Callable[[np.ndarray], float]:
    """KL for logits, else the squared relative error."""
    if not are_logits:
        return lambda output: np.square(output - base).sum() / np.square(base).sum()
    shares, masked = np.exp(log_softmax(base)), ~np.isfinite(base)

    def divergence(output: np.ndarray) -> float:
        """log E[exp(shift - E[shift])], which needs no second softmax."""
        shift = output - base
        shift[masked] = 0
        shift -= np.vecdot(shares, shift)[..., None]
        return np.log(np.vecdot(shares, np.exp(np.minimum(shift, _LARGEST_SHIFT, out=shift), out=shift))).mean()

    return divergence
