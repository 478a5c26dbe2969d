"""Runs the float model, and keeps its outputs and what went through its sites."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping

import onnx_ir as ir

from onnx_qmoe.checks.validation.namesakes import Namesakes
from onnx_qmoe.checks.validation.samples import Attempt, Samples
from onnx_qmoe.editing.copying import ModelCopy
from onnx_qmoe.errors import InputError
from onnx_qmoe.execution.client import RuntimeFailure
from onnx_qmoe.execution.feeds import CannotMakeInput
from onnx_qmoe.execution.room import TooLarge
from onnx_qmoe.execution.segments import Caches, Executor, LoadFailure, Run
from onnx_qmoe.execution.spilled import Held
from onnx_qmoe.ops.qmoe.fallbacks import adapt, may_need_stand_in
from onnx_qmoe.targets import HOST
from onnx_qmoe.targets.target import Provider

_SUPPLY = "pass --inputs FEEDS.npz to run it; its layers were checked one by one"


@dataclasses.dataclass(eq=False)
class Step:
    """One run of the original."""

    name: str
    feeds: Mapping[str, Held]
    values: dict[ir.Value, Held]  # without those in a branch that did not run


@dataclasses.dataclass
class Reference:
    watched: Collection[ir.Value]
    steps: list[Step] = dataclasses.field(default_factory=list)
    stand_ins: list[str] = dataclasses.field(default_factory=list)
    skipped: list[str] = dataclasses.field(default_factory=list)


def run_original(
    samples: Samples,
    watched: Collection[ir.Value],
    provider: Provider,
    executor: Executor,
    advance: Callable[[float], None],
) -> Reference:
    """On the host, if the provider fails on it. The original's graph is not changed."""
    reference, original = Reference(watched), samples.loaded.model
    failures: list[RuntimeFailure] = []
    for each in dict.fromkeys([provider, *HOST.providers]):
        model = ModelCopy(original, {}).model if may_need_stand_in(original, each) else original
        stand_ins = [] if model is original else adapt(model, each)
        namesakes = None if model is original else Namesakes(original, model)
        values = {v: namesakes.get(v) or v if namesakes else v for v in (*original.graph.outputs, *watched)}
        try:
            for attempt in samples.attempts():
                try:
                    _run(reference, samples, attempt, model, values, each, executor, advance)
                except (LoadFailure, TooLarge):
                    raise
                except RuntimeFailure as failure:
                    failures.append(failure)
                    continue
                if each is not provider:
                    why = f"{provider.label} fails on it: {failures[0]}"
                    reference.stand_ins.append(f"the original ran on {each.label}, since {why}")
                reference.stand_ins += [f"the original ran as {stand_in}" for stand_in in stand_ins]
                return reference
        except CannotMakeInput as error:
            reference.skipped.append(f"the whole model: {error}; {_SUPPLY}")
            return reference
        except RuntimeFailure as failure:
            failures.append(failure)
    if isinstance(failures[-1], (LoadFailure, TooLarge)):
        reference.skipped.append(f"the whole model: the original does not load: {failures[-1]}")
    elif samples.given is not None:
        raise InputError(f"the original model fails on the given inputs: {failures[-1]}")
    else:
        reference.skipped.append(
            f"the whole model: the original fails on the inputs that we made ({failures[-1]}); {_SUPPLY}"
        )
    return reference


def _run(
    reference: Reference,
    samples: Samples,
    attempt: Attempt,
    model: ir.Model,
    values: Mapping[ir.Value, ir.Value],
    provider: Provider,
    executor: Executor,
    advance: Callable[[float], None],
) -> None:
    maker, wanted = samples.maker, set(values.values())
    runs = [Run(feeds, wanted) for feeds in attempt.prefills]
    decode = None if attempt.decode is None else Run(attempt.decode, wanted, follows=runs[0], may_fail=True)
    executor.run(model, provider, [*runs, *filter(None, [decode])], Caches(maker.carry, maker.in_place), advance)

    def step(name: str, feeds: Mapping[str, Held], run: Run) -> Step:
        return Step(name, feeds, {old: run.values[new] for old, new in values.items() if new in run.values})

    reference.steps = [step("prefill" if maker.has_cache else "run", run.feeds, run) for run in runs]
    if decode is not None and decode.failure is None:
        outputs = {value.name: array for value, array in runs[0].values.items() if value in model.graph.outputs}
        caches = {past: outputs[present] for present, past in maker.carry.items()}
        reference.steps.append(step("decode", {**decode.feeds, **caches}, decode))
    elif maker.has_cache:
        why = "its sizes are fixed" if decode is None else decode.failure
        reference.stand_ins.append(
            f"no decode step, since the original cannot run one ({why}); each QMoE node ran one token alone"
        )
