"""Calibration for one command: each model's data, its memory, its checkpoint, and which passes it gets."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import onnx_ir as ir

from onnx_qmoe.calibration import checkpoint, data, sampling
from onnx_qmoe.calibration.calibrator import PHASE, Calibrated, Calibrator
from onnx_qmoe.calibration.data import Batches
from onnx_qmoe.calibration.duration import announcement
from onnx_qmoe.calibration.embedding import Embedder, find_embedder
from onnx_qmoe.calibration.measuring import (
    PROBE_PHASE,
    SCREENED_COPIES,
    SCREENING_PHASE,
    measure_rounding,
    measure_sensitivity,
)
from onnx_qmoe.calibration.sequential import PartitionedGraph, Setup
from onnx_qmoe.calibration.store import Store
from onnx_qmoe.calibration.workspace import fitting_bytes, most_tokens, open_workspace
from onnx_qmoe.errors import InputError, UsageError
from onnx_qmoe.execution.feeds import CannotMakeInput, FeedMaker
from onnx_qmoe.execution.memory import (
    ATTENTION_BYTES_A_TOKEN,
    BYTES_A_LOGIT,
    MemoryEstimate,
    Resources,
    TooLarge,
    estimate_run,
)
from onnx_qmoe.execution.placement import Success, first_that_runs, why_unusable, with_fallbacks
from onnx_qmoe.execution.runtime import LoadFailure, Runtime, RuntimeFailure
from onnx_qmoe.execution.segments import Executor
from onnx_qmoe.io.load import Loaded
from onnx_qmoe.options import flag
from onnx_qmoe.planning.budget import Budget
from onnx_qmoe.planning.plan import Plan
from onnx_qmoe.progress import Phase, ProgressCallback
from onnx_qmoe.quantization.device import Device
from onnx_qmoe.targets import default_target
from onnx_qmoe.targets.target import Provider
from onnx_qmoe.version import __version__

_CALIBRATION_WORK, _PROBE_WORK, _SCREENING_WORK = 12, 3, 0.5  # times that of writing the codes
_ROWS_ON_A_GPU = 4  # of a batch; there a single sequence takes less time than sending it

Result = TypeVar("Result")


class _Model(NamedTuple):
    """What stays the same when a model is planned again."""

    number: int
    maker: FeedMaker
    attempts: list[Batches]
    embedder: Embedder | None  # whose feeds the attempts are, if the model takes its output
    tokens: int  # that are wanted, which sampling may make up

    @property
    def reader(self) -> FeedMaker:
        return self.embedder.maker if self.embedder else self.maker

    @property
    def given_tokens(self) -> int:
        return sum(map(self.reader.token_count, self.attempts[0].feeds))

    @property
    def sequels(self) -> int:
        """The tokens that the model is to add to our text."""
        return self.tokens - self.given_tokens if self.attempts else 0


def _is_measured(plan: Plan) -> bool:
    return bool(plan.layers) and plan.settings.measures


def _is_calibrated(plan: Plan) -> bool:
    return bool(plan.layers) and plan.settings.calibration is not None


def expected_phases(plan: Plan) -> Iterator[tuple[str, float]]:
    """Yields the passes that a model will get, each with its work beside that of writing the codes."""
    if plan.may_round:
        yield SCREENING_PHASE, _SCREENING_WORK
    if _is_measured(plan):
        yield PROBE_PHASE, _PROBE_WORK
    if _is_calibrated(plan):
        yield PHASE, _CALIBRATION_WORK


class Calibration:
    """Reads the calibration set at once, so that a bad file is refused before any work."""

    def __init__(
        self,
        plans: Sequence[Plan],
        limits: Mapping[ir.Model, int],
        device: Device,
        runtime: Runtime,
        beside: Sequence[Loaded] = (),
    ) -> None:
        """`limits` are the models' shares of --max-size, and `beside` has the models of their folder."""
        self._settings, self._limits, self._device, self._runtime = plans[0].settings, limits, device, runtime
        self._beside = beside
        self._models: dict[ir.Model, _Model] = {}
        for plan in plans:
            if plan.may_round or _is_measured(plan):
                self._model(plan)
        self._checkpoint: checkpoint.Checkpoint | None = None

    def _model(self, plan: Plan) -> _Model:
        if plan.loaded.model not in self._models:
            self._models[plan.loaded.model] = self._read(plan)
        return self._models[plan.loaded.model]

    def _read(self, plan: Plan) -> _Model:
        maker, embedder, settings = FeedMaker(plan.loaded.model, plan.loaded.folder), None, plan.settings
        if maker.ids_name is None and plan.layers and data.is_text(settings.calibration):
            embedder = find_embedder(plan.loaded, self._beside)
        most = most_tokens(plan, self._device)
        rows = 1 if self._device.gpu is None else _ROWS_ON_A_GPU
        attempts = data.load_batches(plan, embedder.maker if embedder else maker, data.Limits(most, rows))
        model = _Model(len(self._models), maker, attempts, embedder, sampling.SAMPLED_TOKENS * _is_calibrated(plan))
        if not attempts:
            return model._replace(embedder=None)
        if self._may_sample and not embedder:
            return model._replace(tokens=data.enough_tokens(plan, most))
        return model._replace(tokens=model.given_tokens)

    @property
    def _may_sample(self) -> bool:
        return self._settings.effort.samples and self._settings.calibration == "auto" and self._device.gpu is not None

    def announcements(self, plans: Sequence[Plan]) -> list[str]:
        """Says how long each model's calibration will take."""
        models = {plan: self._model(plan) for plan in plans if _is_calibrated(plan)}
        return [announcement(plan, each.tokens, each.sequels, self._device) for plan, each in models.items()]

    @functools.cached_property
    def _providers(self) -> list[Provider]:
        """Those that run what lies between the sites, the fastest first."""
        providers = with_fallbacks(default_target([], gpu_runs=True).providers[0])
        if self._device.gpu is None:
            return providers[-1:]
        return [provider for provider in providers if why_unusable(self._runtime, provider) is None]

    def estimate_memory(self, plan: Plan) -> list[MemoryEstimate]:
        if not plan.may_round and not _is_measured(plan):
            return []
        model = self._model(plan)
        maker, attempts, probed, longest_run = model.reader, model.attempts, sampling.SAMPLED_RUN, sampling.SAMPLED_RUN
        if attempts:
            probed = maker.token_count(attempts[0].probe)
            longest_run = max([probed, *map(maker.token_count, attempts[0].feeds)])
        forked = probed * (data.most_measured_sites(plan) + 1) * _is_measured(plan)
        tokens = max(model.tokens, forked, probed + SCREENED_COPIES)
        fitting = max(fitting_bytes(each, tokens, self._device) for each in plan.replacements)
        activations = longest_run * ATTENTION_BYTES_A_TOKEN + probed * BYTES_A_LOGIT * (maker.vocabulary or 0)
        provider = self._providers[0]
        return [estimate_run(PartitionedGraph(plan, provider).model, provider, activations, host=fitting)]

    @contextlib.contextmanager
    def checkpointed(self, folders: Collection[Path | None], progress: ProgressCallback | None) -> Iterator[None]:
        """Holds `--checkpoint` for the block. It must lie outside the `folders` of the input and the output."""
        folder = self._settings.checkpoint
        if folder is None or self._settings.calibration is None:
            yield
            return
        for place in filter(None, folders):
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
        with checkpoint.opened(folder, identity) as self._checkpoint:
            yield

    def run(self, plan: Plan, resources: Resources) -> Calibrated:
        """Runs the passes that a plan needs. The scratch folder is empty, and holds the codes afterwards."""
        screened = Calibrated(plan)
        if plan.may_round:
            screened = self.screen(plan, resources)
        if self._settings.checkpoint and self._settings.calibration is None:
            screened = screened.noting("--checkpoint keeps calibration's work, and this run has none")
        if not _is_measured(plan):
            return screened
        budget = Budget(screened.plan, self._limits.get(plan.loaded.model))
        result = Calibrated(screened.plan)
        if _is_calibrated(plan):
            result = self._calibrate(budget, resources)
        elif budget.has_a_choice:
            result = self._probe(budget, resources)
        result = result.noting(*screened.notes)
        before, after = (sum(layer.nbytes for layer in each.plan.layers) for each in (screened, result))
        if after == before:
            return result
        growth = f"mixed formats change the experts' size by {after / before - 1:+.1%}"
        return result.noting(f"{growth}; --max-size sets another size")

    def screen(self, plan: Plan, resources: Resources) -> Calibrated:
        """Lets the sites that bear it round their inputs."""
        try:
            errors = self._first_that_runs(plan, resources, functools.partial(measure_rounding, plan)).result
        except (RuntimeFailure, CannotMakeInput) as failure:
            cause = f"the model did not run, so what int8 activations cost is not known: {failure}"
            return Calibrated(plan, [f"slower kernels are used, since {cause}; --inputs FEEDS.npz gives it inputs"])
        if not plan.layers and self._model(plan).maker.ids_name is None:
            # Noise says little of what pictures or sound do to it.
            errors = {site: each._replace(inputs={}) for site, each in errors.items()}
        return Calibrated(plan.with_errors(errors))

    def _probe(self, budget: Budget, resources: Resources) -> Calibrated:
        """Spends the budget by a short probe."""
        Phase(resources.progress, "measuring: preparing the model")
        plan = budget.plan
        try:
            success = self._first_that_runs(plan, resources, functools.partial(measure_sensitivity, budget))
        except (RuntimeFailure, CannotMakeInput) as failure:
            note = f"the formats follow a rule and no measurement, since the model did not run: {failure}"
            return Calibrated(budget.spend({}), [f"{note}; --calibration FEEDS.npz gives it inputs"])
        count = self._model(plan).maker.token_count(success.attempt.probe)
        note = f"the formats follow each site's sensitivity on {count} tokens of {success.attempt.origin}"
        return Calibrated(budget.spend(success.result), [f"{note}; --effort default does better still"])

    def _calibrate(self, budget: Budget, resources: Resources) -> Calibrated:
        """Spends the budget, and fits every site to the data."""
        Phase(resources.progress, "calibrating: preparing the model")
        plan = budget.plan
        way_out = "; --effort fast does without calibration" * plan.settings.calibration_is_implied

        def fit(setup: Setup) -> Calibrated:
            return Calibrator(budget, self._store(plan, setup), setup).run()

        try:
            success = self._first_that_runs(plan, resources, fit, needs_data=True)
        except TooLarge as failure:
            raise UsageError(f"calibration has not enough memory to run the model: {failure}{way_out}") from None
        except LoadFailure as failure:
            raise InputError(f"calibration has to run the model, which does not load: {failure}{way_out}") from None
        except (RuntimeFailure, CannotMakeInput) as failure:
            remedy = way_out or "; give valid feeds as an .npz"
            raise InputError(f"the model fails on the calibration data: {failure}{remedy}") from None
        if not success.failures:
            return success.result
        how = f"on {success.provider.label}, in {len(success.attempt.feeds)} runs"
        return success.result.noting(f"calibration ran the model {how}, after a failure: {success.failures[0]}")

    def _first_that_runs(
        self, plan: Plan, resources: Resources, work: Callable[[Setup], Result], needs_data: bool = False
    ) -> Success[Batches, Result]:
        _, maker, attempts, embedder, tokens = self._model(plan)
        budget = resources.memory.budget(*self.estimate_memory(plan))

        def run(partitioned: PartitionedGraph, batches: Batches) -> Result:
            with open_workspace(resources.device, budget.host) as workspace:
                return work(Setup(partitioned, batches, maker, executor, workspace, resources.progress))

        def place(provider: Provider) -> Callable[[Batches], Result]:
            return functools.partial(run, PartitionedGraph(plan, provider))

        def prepared(batches: Batches) -> Batches:
            if not needs_data:
                batches = batches._replace(feeds=[])
            if embedder is not None:
                return embedder.embedded(batches, maker, executor, self._providers[0])
            if needs_data and self._may_sample:
                return sampler.extended(batches, tokens)
            return batches

        with Executor(resources.runtime, budget, resources.scratch) as executor:
            sampler = sampling.Sampler(plan, maker, self._providers[0], executor, resources)
            if attempts:
                return first_that_runs(self._providers, lambda: map(prepared, attempts), place)
            made_up = sampler.without_text() if needs_data else data.drawn_probe(maker)
            return first_that_runs(self._providers, lambda: [made_up], place)

    def _store(self, plan: Plan, setup: Setup) -> Store:
        """Opens the store of one attempt, with one set of formats to start from."""
        number, batches = self._model(plan).number, checkpoint.data_digest([setup.batches])
        name = f"model{number}-{plan.settings.target.name}{len(plan.wide)}-on-{setup.partitioned.provider.name}"
        name += f"-{batches[:12]}-{checkpoint.formats_digest(plan.replacements)[:12]}"
        if self._checkpoint is None:
            return Store(setup.executor.scratch / name, lasting=False)
        return self._checkpoint.store(number, name)
