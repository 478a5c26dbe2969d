"""Runs the float model, and keeps its outputs and what went through its sites."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence

import onnx_ir as ir

from onnx_qmoe.checks.validation.namesakes import Namesakes
from onnx_qmoe.editing.copying import ModelCopy
from onnx_qmoe.errors import InputError
from onnx_qmoe.execution.feeds import CannotMakeInput
from onnx_qmoe.execution.memory import TooLarge
from onnx_qmoe.execution.placement import first_that_runs, with_fallbacks
from onnx_qmoe.execution.runtime import LoadFailure, RuntimeFailure
from onnx_qmoe.execution.samples import ShortSamples, Steps
from onnx_qmoe.execution.segments import Caches, Executor, Run
from onnx_qmoe.execution.spilled import Held
from onnx_qmoe.ops.qmoe.fallbacks import adapt, may_need_fallback
from onnx_qmoe.targets.target import Provider

_SUPPLY = "pass --inputs FEEDS.npz to run it; its layers were checked one by one"


@dataclasses.dataclass(eq=False)
class Step:
    """One run of the original."""

    name: str
    feeds: Mapping[str, Held]
    values: dict[ir.Value, Held]  # without those in a branch that did not run


@dataclasses.dataclass(frozen=True)
class Reference:
    """What the original gave. It has no steps if it could not be run."""

    watched: Collection[ir.Value]
    steps: Sequence[Step] = ()
    fallbacks: Sequence[str] = ()
    skipped: Sequence[str] = ()


def run_original(
    samples: ShortSamples,
    watched: Collection[ir.Value],
    provider: Provider,
    executor: Executor,
    advance: Callable[[float], None],
) -> Reference:
    """Runs the original on the provider, or on its fallback if that fails. Its graph is not changed."""
    try:
        success = first_that_runs(
            with_fallbacks(provider), samples.attempts, lambda each: _Placed(samples, watched, each, executor, advance)
        )
    except CannotMakeInput as error:
        return Reference(watched, skipped=[f"the whole model: {error}; {_SUPPLY}"])
    except (LoadFailure, TooLarge) as failure:
        return Reference(watched, skipped=[f"the whole model: the original does not load: {failure}"])
    except RuntimeFailure as failure:
        if samples.given is not None:
            raise InputError(f"the original model fails on the given inputs: {failure}") from None
        why = f"the original fails on the inputs that we made ({failure})"
        return Reference(watched, skipped=[f"the whole model: {why}; {_SUPPLY}"])
    reference = success.result
    if success.provider is provider:
        return reference
    moved = f"the original ran on {success.provider.label}, since {provider.label} fails on it: {success.failures[0]}"
    return dataclasses.replace(reference, fallbacks=[moved, *reference.fallbacks])


class _Placed:
    """The original, or a copy of it that one provider can run."""

    def __init__(
        self,
        samples: ShortSamples,
        watched: Collection[ir.Value],
        provider: Provider,
        executor: Executor,
        advance: Callable[[float], None],
    ) -> None:
        self._maker, self._watched, self._provider = samples.maker, watched, provider
        self._executor, self._advance = executor, advance
        self._model = original = samples.loaded.model
        self._values = {value: value for value in (*original.graph.outputs, *watched)}  # the original's to this model's
        self._fallbacks: list[str] = []
        if may_need_fallback(original, provider):
            self._model = ModelCopy(original, {}).model
            self._fallbacks = [f"the original ran as {each}" for each in adapt(self._model, provider)]
            namesakes = Namesakes(original, self._model)
            self._values = {value: namesakes.get(value) or value for value in self._values}

    def __call__(self, attempt: Steps) -> Reference:
        maker, wanted = self._maker, set(self._values.values())
        prefills = [Run(feeds, wanted) for feeds in attempt.prefills]
        decodes = []
        if attempt.decode is not None:
            decodes.append(Run(attempt.decode, wanted, follows=prefills[0], may_fail=True))
        caches = Caches(maker.carry, maker.in_place)
        self._executor.run(self._model, self._provider, [*prefills, *decodes], caches, self._advance)
        if not maker.has_cache:
            return Reference(self._watched, [self._step("run", run, {}) for run in prefills], self._fallbacks)
        steps = [self._step("prefill", run, {}) for run in prefills]
        if not decodes:
            return self._without_decode(steps, "its sizes are fixed")
        if decodes[0].failure is not None:
            return self._without_decode(steps, str(decodes[0].failure))
        outputs = {value.name: value for value in self._model.graph.outputs}
        pasts = {past: prefills[0].values[outputs[present]] for present, past in maker.carry.items()}
        return Reference(self._watched, [*steps, self._step("decode", decodes[0], pasts)], self._fallbacks)

    def _without_decode(self, steps: Sequence[Step], why: str) -> Reference:
        note = f"no decode step, since the original cannot run one ({why}); each QMoE node ran one token alone"
        return Reference(self._watched, steps, [note, *self._fallbacks])

    def _step(self, name: str, run: Run, pasts: Mapping[str, Held]) -> Step:
        values = {old: run.values[new] for old, new in self._values.items() if new in run.values}
        return Step(name, {**run.feeds, **pasts}, values)
