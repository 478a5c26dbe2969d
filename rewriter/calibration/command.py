"""Calibration for one command: its data, its memory and its checkpoint, and where each model runs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnx_qmoe.calibration import checkpoint, sampling
from onnx_qmoe.calibration.calibrator import Calibrated, Calibrator
from onnx_qmoe.calibration.data import Batches, load_batches, measured_sites
from onnx_qmoe.calibration.partitioning import PartitionedGraph
from onnx_qmoe.calibration.probing import probe
from onnx_qmoe.calibration.screening import SCREENED_COPIES, screen
from onnx_qmoe.calibration.store import Store
from onnx_qmoe.calibration.workspace import expert_bytes, open_workspace, site_bytes
from onnx_qmoe.errors import InputError, QMoEError, UsageError
from onnx_qmoe.execution.client import Runtime, RuntimeFailure
from onnx_qmoe.execution.cutting import Cutter
from onnx_qmoe.execution.feeds import CannotMakeInput, FeedMaker
from onnx_qmoe.execution.memory import Memory, MemoryEstimate
from onnx_qmoe.execution.models import why_unusable
from onnx_qmoe.execution.room import TooLarge, footprint
from onnx_qmoe.execution.segments import Executor, LoadFailure
from onnx_qmoe.options import flag
from onnx_qmoe.planning.budget import Budget
from onnx_qmoe.planning.plan import Plan
from onnx_qmoe.planning.settings import Settings
from onnx_qmoe.progress import Phase, ProgressCallback
from onnx_qmoe.quantization.device import Device
from onnx_qmoe.targets import HOST, PREPACKING
from onnx_qmoe.targets.target import Target
from onnx_qmoe.version import __version__

_BYTES_A_TOKEN = 256 << 10  # of a run's activations, beside the model's outputs
_BYTES_A_LOGIT = 12


class _Model:
    """What stays the same when a model is planned again."""

    def __init__(self, plan: Plan, number: int) -> None:
        self.number, self.maker = number, FeedMaker(plan.loaded.model, plan.loaded.folder)
        self.attempts = load_batches(plan, self.maker)


def _explained(failure: Exception) -> QMoEError:
    if isinstance(failure, TooLarge):
        return UsageError(f"calibration has no room to run the model: {failure}")
    if isinstance(failure, LoadFailure):
        return InputError(f"calibration has to run the model, which does not load: {failure}")
    return InputError(f"the model fails on the calibration data: {failure}; give valid feeds as an .npz")


class Calibration:
    """Reads the calibration set at once, so that a bad file is refused before any work."""

    def __init__(
        self,
        settings: Settings,
        plans: Collection[Plan],
        limits: Mapping[ir.Model, int],
        device: Device,
        runtime: Runtime,
    ) -> None:
        """`limits` are the models' shares of --max-size."""
        self._settings, self._limits, self._device, self._runtime = settings, limits, device, runtime
        calibrated = [plan for plan in plans if plan.may_round or (plan.layers and settings.measures)]
        self._models = {plan.loaded.model: _Model(plan, number) for number, plan in enumerate(calibrated)}
        self._checkpoint: checkpoint.Checkpoint | None = None

    @functools.cached_property
    def _targets(self) -> list[Target]:
        """Where to run what lies between the sites. The host runs more, if slowly."""
        if self._device.gpu is not None and why_unusable(self._runtime, PREPACKING.providers[0]) is None:
            return [PREPACKING, HOST]
        return [HOST]

    def needs(self, plan: Plan) -> list[MemoryEstimate]:
        if plan.loaded.model not in self._models:
            return []
        model, provider = self._models[plan.loaded.model], self._targets[0].providers[0]
        tokens, probed, run = sampling.SAMPLED_TOKENS, sampling.SAMPLED_RUN, sampling.SAMPLED_RUN
        if self._settings.calibration is None or not plan.layers:
            tokens = 0
        if model.attempts:
            counts = list(map(model.maker.token_count, model.attempts[0].feeds))
            probed = model.maker.token_count(model.attempts[0].probe)
            tokens, run = sum(counts), max([probed, *counts])
        if self._settings.measures and plan.layers:
            tokens += probed * (measured_sites(plan) + 1)
        tokens = max(tokens, probed + SCREENED_COPIES)
        fitting = 0
        for each in plan.replacements:
            matrix = max(projection.scheme.nbytes(1, projection.shape) for projection in each.projections)
            on_host = expert_bytes(each, tokens) if self._device.gpu is None else site_bytes(each, tokens)
            fitting = max(fitting, site_bytes(each, tokens) + on_host, 2 * matrix)
        partitioned = PartitionedGraph(plan, provider)
        heaviest = Cutter(partitioned.model, (), functools.partial(footprint, provider)).heaviest()
        activations = run * _BYTES_A_TOKEN + probed * _BYTES_A_LOGIT * (model.maker.vocabulary or 0)
        return [MemoryEstimate(math.ceil(fitting), provider, heaviest, activations)]

    @contextlib.contextmanager
    def checkpointed(self, models: Collection[Path | None], progress: ProgressCallback | None) -> Iterator[None]:
        """`models` are the input folder and the output."""
        folder = self._settings.checkpoint
        if folder is None or self._settings.calibration is None:
            yield
            return
        for place in filter(None, models):
            if folder.resolve().is_relative_to(place.resolve()):
                raise UsageError(f"--checkpoint: {folder} would become part of the model {place}; name another folder")
        Phase(progress, "calibrating: checking the checkpoint")
        identity: dict[str, Any] = {
            "version of onnx-qmoe": __version__,
            "model": list(map(checkpoint.model_digest, self._models)),
            "calibration set": [checkpoint.data_digest(each.attempts) for each in self._models.values()],
            "--device": self._device.gpu is not None,
            **{flag(name): value for name, value in self._settings.recorded().items()},
        }
        with checkpoint.claimed(folder, identity) as self._checkpoint:
            yield

    def run(self, plan: Plan, memory: Memory, scratch: Path, progress: ProgressCallback | None) -> Calibrated:
        """Changes the plan, if some sites get another format. `scratch` is empty, and holds the codes afterwards."""
        notes = []
        if self._settings.checkpoint and self._settings.calibration is None:
            notes.append("--checkpoint keeps calibration's work, and there is none without --calibration")
        if plan.loaded.model not in self._models:
            return Calibrated(notes=notes)
        if plan.may_round:
            notes += self.screen(plan, memory, scratch, progress)
        if not (plan.layers and self._settings.measures):
            return Calibrated(notes=notes)
        usual = sum(each.nbytes for each in plan.layers)
        result = self._spend(plan, memory, scratch, progress)
        if growth := sum(each.nbytes for each in plan.layers) / usual - 1:
            notes.append(f"mixed formats change the experts' size by {growth:+.1%}; --max-size sets that budget")
        result.notes += notes
        return result

    def screen(self, plan: Plan, memory: Memory, scratch: Path, progress: ProgressCallback | None) -> list[str]:
        """Lets the sites that bear it round their inputs, and returns notes."""
        model, room = self._models[plan.loaded.model], memory.room(*self.needs(plan))
        try:
            attempts = model.attempts or [sampling.drawn_probe(model.maker)]
            with Executor(self._runtime, room, scratch) as executor, open_workspace(self._device, room.host) as space:
                errors = screen(plan, self._targets, attempts, executor, model.maker.in_place, space, progress)
        except (RuntimeFailure, CannotMakeInput) as failure:
            cause = f"the model did not run, so what int8 activations cost is not known: {failure}"
            return [f"slower kernels are used, since {cause}; --inputs FEEDS.npz gives it inputs"]
        if not plan.layers and model.maker.ids_name is None:  # noise says little of what pictures or sound do to it
            errors = {site: each._replace(inputs={}) for site, each in errors.items()}
        plan.heed(errors)
        return []

    def _spend(self, plan: Plan, memory: Memory, scratch: Path, progress: ProgressCallback | None) -> Calibrated:
        budget = Budget(plan, self._limits.get(plan.loaded.model))
        is_probe = self._settings.calibration is None
        if is_probe and not budget.has_a_choice:
            return Calibrated()
        Phase(progress, f"{'measuring' if is_probe else 'calibrating'}: preparing the model")
        room = memory.room(*self.needs(plan))
        self._device = dataclasses.replace(self._device, room=room.host)
        with Executor(self._runtime, room, scratch) as executor:
            try:
                return self._first_that_runs(plan, budget, executor, progress)
            except (RuntimeFailure, CannotMakeInput) as failure:
                if not is_probe:
                    raise _explained(failure) from None
                plan.choose(budget.spend({}))
                note = f"the formats follow a rule and no measurement, since the model did not run: {failure}"
                return Calibrated(notes=[f"{note}; --calibration FEEDS.npz gives it inputs"])

    def _first_that_runs(
        self, plan: Plan, budget: Budget, executor: Executor, progress: ProgressCallback | None
    ) -> Calibrated:
        model = self._models[plan.loaded.model]
        failures: list[RuntimeFailure] = []
        attempts = model.attempts or [
            sampling.make_batches(plan, model.maker, self._targets[0], self._device, executor, progress)
        ]
        for target in self._targets:
            partitioned = PartitionedGraph(plan, target.providers[0])
            for batches in attempts:
                plan.choose(budget.trial)
                try:
                    result = self._attempt(plan, budget, target, partitioned, batches, executor, progress)
                    if failures and batches.feeds:
                        where = f"calibration ran the model on {partitioned.provider.label}"
                        result.notes.append(f"{where}, in {len(batches.feeds)} runs, after a failure: {failures[0]}")
                    return result
                except (LoadFailure, TooLarge) as failure:
                    failures.append(failure)
                    break
                except RuntimeFailure as failure:
                    failures.append(failure)
        raise failures[-1]

    def _attempt(
        self,
        plan: Plan,
        budget: Budget,
        runs_on: Target,
        partitioned: PartitionedGraph,
        batches: Batches,
        executor: Executor,
        progress: ProgressCallback | None,
    ) -> Calibrated:
        maker = self._models[plan.loaded.model].maker
        with open_workspace(self._device, executor.room.host) as workspace:
            if batches.feeds:
                store = self._store(plan, runs_on, batches, executor.scratch)
                calibrator = Calibrator(plan, budget, store, workspace, executor.scratch, progress)
                return calibrator.run(partitioned, batches, executor, maker)
            probe(plan, budget, partitioned, batches, executor, maker.in_place, workspace, progress)
        tokens = f"{maker.token_count(batches.probe)} tokens of {batches.origin}"
        return Calibrated(notes=[f"the formats follow each site's damage on {tokens}; --calibration does better still"])

    def _store(self, plan: Plan, runs_on: Target, batches: Batches, scratch: Path) -> Store:
        """Each attempt has its own, and so has each set of formats to start from."""
        number, digest = self._models[plan.loaded.model].number, checkpoint.data_digest([batches])
        name = f"model{number}-{plan.settings.target.name}{len(plan.wide)}-on-{runs_on.name}-{digest[:12]}"
        name += f"-{checkpoint.formats_digest(plan.replacements)[:12]}"
        if self._checkpoint is None:
            return Store(scratch / name, lasting=False)
        return self._checkpoint.store(number, name)
