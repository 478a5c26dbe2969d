"""The two ways in which samples go through a model. Both hand over each run's outputs as soon as they exist."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import onnx_ir as ir

from onnx_qmoe.checks.evaluation.subject import Subject, Unmeasurable
from onnx_qmoe.execution.client import Feeds, Placement, Runtime
from onnx_qmoe.execution.models import open_model
from onnx_qmoe.execution.segments import Caches, Executor, Run, Visit
from onnx_qmoe.execution.spilled import Held
from onnx_qmoe.io.folders import genai_decoder
from onnx_qmoe.progress import Phase

Take = Callable[[int, Mapping[str, Held]], None]  # a run's number, and its outputs by name
PERCENT = 100


@dataclasses.dataclass
class _Collector:
    """A delegate that computes no node, and only takes what leaves the last segment."""

    numbers: Mapping[Run, int]
    take: Take
    resumes_after: ir.Node | None = None
    nodes: Sequence[ir.Node] = ()

    def compute(self, node: ir.Node, visits: Sequence[Visit]) -> Sequence[Run]:
        return ()

    def passed(self, node: ir.Node) -> None:
        pass

    def finish(self, run: Run) -> None:
        self.take(
            self.numbers[run], {value.name or "": run.values[value] for value in run.wanted if value in run.values}
        )
        run.values.clear()


def _advancing(phase: Phase) -> Callable[[float], None]:
    done = 0.0

    def advance(share: float) -> None:
        nonlocal done
        before, done = done, done + PERCENT * share
        if round(done) > round(before):
            phase.advance(round(done) - round(before))

    return advance


def _check(placement: Placement) -> None:
    if fallen := placement.fallen.count("QMoE"):
        raise Unmeasurable(f"{fallen} of its QMoE nodes fell back to the CPU")


def run_in_segments(subject: Subject, feeds: Sequence[Feeds], executor: Executor, take: Take, phase: Phase) -> None:
    model, in_place = subject.loaded.model, subject.maker.in_place
    wanted = [value for value in model.graph.outputs if value.name in subject.compared or value.name in in_place]
    runs = [Run(each, wanted) for each in feeds]
    collector = _Collector({run: number for number, run in enumerate(runs)}, take)
    _check(executor.run(model, subject.provider, runs, Caches(in_place=in_place), _advancing(phase), hook=collector))


def _session_entries(subject: Subject) -> dict[str, str]:
    """ONNX Runtime's own defaults, and the choices of kernel in genai_config.json. Other entries may write files."""
    configured = genai_decoder(subject.loaded.folder).get("session_options")
    entries = {"session.intra_op.allow_spinning": "1"}
    for name, value in configured.items() if isinstance(configured, dict) else ():
        if name.startswith((f"ep.{subject.provider.name}.", "mlas.")):
            entries[name] = str(value)
    return entries


def open_whole(subject: Subject, executor: Executor) -> Runtime:
    """As a user loads it."""
    [runtime] = executor.runtimes(1)
    entries = _session_entries(subject)
    if subject.loaded.path is None:
        _check(open_model(runtime, subject.loaded.model, subject.provider, executor.scratch, entries))
    else:
        _check(runtime.open(subject.loaded.path, subject.provider, entries=entries))
    return runtime


def run_whole(subject: Subject, feeds: Sequence[Feeds], executor: Executor, take: Take, phase: Phase) -> None:
    """After `open_whole`."""
    [runtime], advance = executor.runtimes(1), _advancing(phase)
    for number, each in enumerate(feeds):
        types = {name: array.dtype for name, array in each.items()}
        take(number, runtime.run_spilling(each, types, subject.maker.in_place, executor.scratch))
        advance(1 / len(feeds))
