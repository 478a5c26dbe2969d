"""Calibration's steps in order: run the model, quantize each layer, measure its damage, spend the budget."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import tempfile
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from onnx_qmoe.blueprint import Blueprint
from onnx_qmoe.calibration import budget, sampling
from onnx_qmoe.calibration.activations import ActivationStore, is_held_out
from onnx_qmoe.calibration.data import load_batches, token_count
from onnx_qmoe.calibration.experts import SHRINKAGES, LayerQuantizer, Quantized
from onnx_qmoe.calibration.proxy import Proxy, open_proxy
from onnx_qmoe.command import Command
from onnx_qmoe.cupy_kernels.scheme import Packed
from onnx_qmoe.errors import InputError, UsageError
from onnx_qmoe.files.arrays import read_weight
from onnx_qmoe.files.load import ModelLike
from onnx_qmoe.machine import Device, thread_count
from onnx_qmoe.progress import Phase
from onnx_qmoe.qmoe.plan import Plan
from onnx_qmoe.reference import log_softmax
from onnx_qmoe.report import LayerCalibration, Report
from onnx_qmoe.rules.layer import Mismatch
from onnx_qmoe.runtime.client import Feeds, RuntimeFailure
from onnx_qmoe.runtime.feeds import CannotMakeInput, FeedMaker
from onnx_qmoe.splice import Ready, weights_key
from onnx_qmoe.text import size
from onnx_qmoe.validation.weights import rounding_cost

_MEASURED_TOKENS = 2048
_BATCH_BYTES = {False: 400 << 20, True: 4 << 30}  # for the experts that are quantized together, on a CPU and a GPU
_ARRAYS_A_CANDIDATE = 7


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
        return _Calibrator(source, blueprint, device, command, Path(tempfile.mkdtemp(dir=scratch))).run()
    except (RuntimeFailure, CannotMakeInput) as failure:
        raise InputError(f"the model does not run on the calibration data: {failure}; give valid feeds in an .npz file") from None
    finally:
        command.runtime.close()


class _Calibrator:
    def __init__(self, source: ModelLike, blueprint: Blueprint, device: Device, command: Command, scratch: Path) -> None:
        self.source, self.blueprint, self.device, self.command, self.scratch = source, blueprint, device, command, scratch
        self.settings, self.result = blueprint.settings, Calibrated()
        by_weights: dict[Hashable, list[Plan]] = {}
        for plan in blueprint.plans:
            by_weights.setdefault(weights_key(plan), []).append(plan)
        # Layers that share their weights are calibrated as one, under the first one's number.
        self.groups = {plans[0].entry.index: plans for plans in by_weights.values()}
        self.measured: list[int] = []
        self.ran_as: dict[int, int] = {}  # which of a group's layers the data reached

    def run(self) -> Calibrated:
        blueprint, path = self.blueprint, self.blueprint.loaded.path
        folder, source = path and path.parent, self.settings.calibration
        maker = FeedMaker(blueprint.loaded.model, folder)
        batches, origin = ([], "") if source == "auto" else (load_batches(source, maker, folder), "the given data")
        self._spend(dict.fromkeys(self.groups, 1.0))  # an impossible budget fails before the work
        Phase(self.command.progress, "calibrating: preparing the model")
        layers = [plan.entry.index for plan in blueprint.plans]
        proxy = open_proxy(self.source, layers, blueprint.wide, self.device, self.command, self.scratch)
        if not batches:
            batches, origin = sampling.make_batches(proxy.session, maker, folder, proxy.idle_feeds, self.command.progress)
        counts = [token_count(feeds, maker) for feeds in batches]
        held_out = [batch for batch in range(len(batches)) if is_held_out(batch, len(batches))] or [0]
        self.measured = held_out[: max(1, _MEASURED_TOKENS // max(counts))]

        store = self._collect(proxy, batches, counts)
        self._quantize([plans[0] for index, plans in self.groups.items() if index in store], store, "calibrating: quantizing")
        damage = self._measure(proxy, batches) if self._has_a_choice() else {}
        for index, value in damage.items():
            self.result.layers[index].damage = value
        before = {index: plans[0] for index, plans in self.groups.items()}
        chosen = self._spend(damage) if damage or self.settings.max_size else {}
        blueprint.make_plans({plan.entry.index: chosen[i] for i, plans in self.groups.items() if i in chosen for plan in plans})
        changed = [p for p in blueprint.plans if p.entry.index in before and p.precision != before[p.entry.index].precision]
        self._quantize([plan for plan in changed if plan.entry.index in store], store, "calibrating: quantizing in other formats")
        self._conclude(sum(counts), origin, sum(plan.nbytes for plan in before.values()))
        return self.result

    def _collect(self, proxy: Proxy, batches: Sequence[Feeds], counts: Sequence[int]) -> ActivationStore:
        store = ActivationStore(self.scratch, len(batches))
        phase = Phase(self.command.progress, "calibrating: running the model", sum(counts), "tokens")
        for batch, (feeds, count) in enumerate(zip(batches, counts, strict=True)):
            traffic = proxy.traffic(feeds)
            for index, plans in self.groups.items():
                if plan := next((plan for plan in plans if plan.entry.index in traffic), None):
                    self.ran_as[index] = plan.entry.index
                    store.add(index, batch, traffic[plan.entry.index], plan.layer.routing.scales_input, feeds.get("attention_mask"))
            phase.advance(count)
        return store

    @contextlib.contextmanager
    def _arrays(self) -> Iterator[Any]:
        if self.device.gpu is None:
            with threadpool_limits(1):  # batches of experts run side by side instead
                yield np
            return
        import cupy

        with cupy.cuda.Device(self.device.gpu):
            try:
                yield cupy
            except MemoryError:
                raise UsageError("the GPU has no room to calibrate; free some of its memory, or use --device cpu") from None
            finally:
                cupy.get_default_memory_pool().free_all_blocks()

    def _quantize(self, plans: Sequence[Plan], store: ActivationStore, name: str) -> None:
        if not plans:
            return
        on_gpu = self.device.gpu is not None
        phase = Phase(self.command.progress, name, sum(len(plan.layer.experts) for plan in plans), "experts")
        with self._arrays() as xp:
            for plan in plans:
                index, experts, tokens = plan.entry.index, range(len(plan.layer.experts)), store.load(plan.entry.index)
                measured = np.zeros(len(tokens.x), bool)
                for batch in self.measured:
                    measured[tokens.batches.get(batch, slice(0))] = True
                quantizer = LayerQuantizer(plan, tokens, measured, self.settings.method, xp)
                each = 4 * _ARRAYS_A_CANDIDATE * len(SHRINKAGES) * max(k * max(n, k) for n, k in plan.shapes)
                step = max(1, _BATCH_BYTES[on_gpu] // each)
                work = functools.partial(_quietly, quantizer)
                parts = [experts[first : first + step] for first in experts[::step]]
                change, improved = np.zeros_like(tokens.x), 0
                pool = ThreadPoolExecutor(max(1, min(thread_count(), 4 * _BATCH_BYTES[False] // (each * step))))
                try:
                    results = (result for part in (map if on_gpu else pool.map)(work, parts) for result in part)
                    for expert, result in enumerate(results):
                        change[result.tokens] += result.change
                        improved += result.improved
                        for which, packed in enumerate(result.packed):
                            self._file(index, which, expert).write_bytes(b"".join(a.tobytes() for a in packed.arrays().values()))
                        phase.advance()
                finally:
                    pool.shutdown(cancel_futures=True)
                np.savez(self.scratch / f"change-{index}.npz", **{str(b): change[tokens.batches[b]] for b in self.measured if b in tokens.batches})
                damage = self.result.layers[index].damage if index in self.result.layers else None
                counts = np.count_nonzero(tokens.mixing, axis=0).tolist()
                self.result.layers[index] = LayerCalibration(counts, damage, improved, 2 * len(experts))
                for member in self.groups[index]:
                    self.result.ready[member.entry.index] = functools.partial(self._stored, plan)

    def _file(self, layer: int, which: int, expert: int) -> Path:
        return self.scratch / f"codes-{layer}-{which}-{expert}"

    def _stored(self, plan: Plan, which: int, expert: int) -> Packed:
        data, arrays = np.fromfile(self._file(plan.entry.index, which, expert), np.uint8), {}
        for name, (dims, dtype) in plan.scheme.arrays(1, plan.shapes[which]).items():
            nbytes = math.prod(dims) * dtype.itemsize
            arrays[name], data = data[:nbytes].copy().view(dtype).reshape(dims), data[nbytes:]
        return Packed(**arrays)

    def _measure(self, proxy: Proxy, batches: Sequence[Feeds]) -> dict[int, float]:
        """What each layer's quantization alone does to the model's output: KL, or else the squared relative error."""
        layers = list(self.result.layers)
        phase = Phase(self.command.progress, "calibrating: measuring each layer's damage", len(layers) * len(self.measured), "runs")
        damage, are_logits = dict.fromkeys(layers, 0.0), "logits" in proxy.output
        for batch in self.measured:
            base = proxy.nudged(batches[batch], {})
            base = log_softmax(base) if are_logits else base
            shares = np.exp(base) if are_logits else None
            for index in layers:
                with np.load(self.scratch / f"change-{index}.npz") as changes:
                    change = changes.get(str(batch))
                if change is not None:
                    output = proxy.nudged(batches[batch], {self.ran_as[index]: change})
                    with np.errstate(all="ignore"):
                        if shares is None:
                            harm = np.square(output - base).sum() / np.square(base).sum()
                        else:
                            harm = np.nansum(shares * (base - log_softmax(output)), axis=-1).mean()
                    damage[index] += max(0.0, float(np.nan_to_num(harm, posinf=1e6))) / len(self.measured)
                phase.advance()
        return damage

    def _choices(self, index: int, damage: float) -> list[budget.Choice]:
        """Damage in another format is taken to scale as the square of that format's rounding error."""
        blueprint, usual = self.blueprint, self.groups[index][0]
        plans = [usual]
        if not any(blueprint.fixed_precision(plan.entry) for plan in self.groups[index]):
            for precision in budget.alternatives(usual.precision, usual.target)[1:]:
                with contextlib.suppress(Mismatch):
                    plans.append(blueprint.plan(usual.entry, precision))
        plans = [plan for plan in plans if plan.activation == usual.activation]
        sample = np.nan_to_num(read_weight(usual.layer.experts[0].up.matrix.taken(0, slice(16))))
        errors = [max(rounding_cost(sample, plan.scheme), 1e-4) for plan in plans]
        return [budget.Choice(p.precision, p.nbytes, damage * (error / errors[0]) ** 2) for p, error in zip(plans, errors, strict=True)]

    @functools.cached_property
    def _budget(self) -> int:
        """For the experts' bytes."""
        usual = sum(plans[0].nbytes for plans in self.groups.values())
        if self.settings.max_size is None:
            return int(usual * (1 + budget.DEFAULT_HEADROOM))
        return self.settings.max_size - (self.blueprint.output_bytes(at_most=True) - usual)

    def _options(self, damage: dict[int, float]) -> dict[int, list[budget.Choice]]:
        typical = float(np.median(list(damage.values()) or [1.0]))
        options = {index: self._choices(index, max(damage.get(index, typical), 1e-12)) for index in self.groups}
        if sum(choices[0].nbytes for choices in options.values()) > self._budget:
            return options
        # The measurements are too noisy to justify making one layer worse for another's sake.
        return {index: [c for c in choices if c.damage <= choices[0].damage and c.nbytes >= choices[0].nbytes] for index, choices in options.items()}

    def _has_a_choice(self) -> bool:
        options = self._options({})
        spare = self._budget - sum(choices[0].nbytes for choices in options.values())
        return spare < 0 or any(c.nbytes - choices[0].nbytes <= spare for choices in options.values() for c in choices[1:])

    def _spend(self, damage: dict[int, float]) -> dict[int, Any]:
        options = self._options(damage)
        if (chosen := budget.allocate(options, self._budget)) is None:
            least = (self.settings.max_size or 0) - self._budget + sum(min(c.nbytes for c in each) for each in options.values())
            raise UsageError(f"--max-size is too small: the model needs about {size(least)}; --dense int4 shrinks the rest of it")
        return {index: choice.precision for index, choice in chosen.items()}

    def _conclude(self, tokens: int, origin: str, usual_bytes: int) -> None:
        layers, notes = self.result.layers.values(), self.result.notes
        improved = f"{sum(each.matrices_improved for each in layers)} of {sum(each.matrices for each in layers)} matrices"
        notes.append(f"calibrated on {tokens} tokens of {origin}; {improved} beat plain search on held-out tokens")
        if unrouted := sum(each.tokens_per_expert.count(0) for each in layers):
            notes.append(f"{unrouted} experts got no token, and lean on their layer's statistics")
        if (spent := sum(plan.nbytes for plan in self.blueprint.distinct_plans())) != usual_bytes:
            notes.append(f"mixed formats change the experts' size by {spent / usual_bytes - 1:+.1%}; --max-size sets that budget")
        for index, plans in self.groups.items():
            for plan in plans[1:] if index in self.result.layers else ():
                self.result.layers[plan.entry.index] = self.result.layers[index]


def _quietly(quantizer: LayerQuantizer, experts: Sequence[int]) -> list[Quantized]:
    with np.errstate(all="ignore"):  # a candidate that overflows loses on the held-out tokens
        return quantizer.quantize(experts)
