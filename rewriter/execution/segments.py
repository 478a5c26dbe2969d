"""Runs a model as a row of segments, with every run through one segment before the next is needed."""

from __future__ import annotations

import dataclasses
import tempfile
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple, Protocol, Self

import numpy as np
import onnx_ir as ir

from onnx_qmoe.execution.client import Placement, Runtime, RuntimeCrash, RuntimeFailure
from onnx_qmoe.execution.cutting import Cutter, Segment
from onnx_qmoe.execution.room import MemoryBudget
from onnx_qmoe.execution.segment_model import SegmentModel
from onnx_qmoe.execution.spilled import Held
from onnx_qmoe.rules.graph.nodes import producer_of, remembering
from onnx_qmoe.rules.graph.shapes import dtype_of
from onnx_qmoe.targets.target import Provider


@dataclasses.dataclass(eq=False)
class Run:
    """One set of inputs on its way through the model."""

    feeds: Mapping[str, Held]
    wanted: Collection[ir.Value]  # any values of the graph, or of the branches of its Ifs
    follows: Run | None = None  # the run whose caches it takes, as a decode step does
    may_fail: bool = False
    values: dict[ir.Value, Held] = dataclasses.field(default_factory=dict)  # at the end, the wanted ones that ran
    failure: RuntimeFailure | None = None
    position: int = 0


class LoadFailure(RuntimeFailure):
    """No other inputs would help."""


class Caches(NamedTuple):
    """Both go from an output's name to an input's."""

    carried: Mapping[str, str] = {}  # from a run to the one that follows it
    in_place: Mapping[str, str] = {}  # those that share a buffer


_NO_CACHES = Caches()


class Visit(NamedTuple):
    """A run that has reached a delegated node."""

    run: Run
    inputs: Sequence[Held]
    needs_result: bool


class Hook(Protocol):
    """Computes some nodes in the runtime's stead, for all runs at once. Every run goes on to the last of them."""

    resumes_after: ir.Node | None  # the runs then bring the values that they had there

    @property
    def nodes(self) -> Collection[ir.Node]: ...

    def compute(self, node: ir.Node, visits: Sequence[Visit]) -> Sequence[Run]:
        """Put the node's result among each run's values. Returns new runs, which begin at this node."""

    def passed(self, node: ir.Node) -> None:
        """Every run is now past it."""

    def finish(self, run: Run) -> None:
        """It has just left the last segment, so its outputs need not wait for the others'."""


class _Loaded(NamedTuple):
    types: dict[ir.Value, ir.DataType]
    placement: Placement


class Executor:
    """Owns the extra processes, which load the next segments while one runs."""

    def __init__(self, runtime: Runtime, room: MemoryBudget, scratch: Path) -> None:
        self.room, self.scratch = room, scratch.resolve()
        self._runtimes = [runtime]
        self._stopped = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    @property
    def started(self) -> Sequence[Runtime]:
        return self._runtimes

    def runtimes(self, count: int) -> list[Runtime]:
        self._runtimes += [Runtime() for _ in range(count - len(self._runtimes))]
        return self._runtimes[:count]

    def release(self) -> None:
        """Give back the memory of the other processes, and of the first one's session."""
        while len(self._runtimes) > 1:
            self._runtimes.pop().__exit__()
        self._runtimes[0].close()

    def restart(self) -> None:
        """The next session gets a new process: one that has closed a session keeps some of its memory."""
        self._runtimes[0].stop()
        self.release()

    def interrupt(self) -> None:
        """Ends a `run` that another thread is in."""
        self._stopped.set()
        for runtime in self._runtimes:
            runtime.kill()

    def run(
        self,
        model: ir.Model,
        provider: Provider,
        runs: Sequence[Run],
        caches: Caches = _NO_CACHES,
        advance: Callable[[float], None] | None = None,
        whole: bool = False,
        runtime: Runtime | None = None,
        hook: Hook | None = None,
    ) -> Placement:
        """Fill each run's `values`. `advance` is told the share of the model that each segment is.

        `whole` asks for one segment, optimized as a user's session is. With `runtime`, no other process takes part.
        """
        inputs = {value.name: value for value in model.graph.inputs}
        outputs = {value.name: value for value in model.graph.outputs}
        carried = {inputs[past]: outputs[present] for present, past in caches.carried.items() if present in outputs}
        wanted = {value for run in runs for value in run.wanted}
        fed = {name for run in runs for name in run.feeds}
        cutter = Cutter(model, wanted, self.room.footprint(provider), fed, hook.nodes if hook else ())
        segments = cutter.cut(float("inf") if whole else self.room.segment_limit(provider), carried)
        workers = self.room.workers(provider, max((segment.footprint for segment in segments), default=0))
        for run in runs:
            if hook is None or hook.resumes_after is None:
                run.values = {inputs[name]: array for name, array in run.feeds.items() if name in inputs}
            else:
                run.position = 1 + [segment.nodes for segment in segments].index([hook.resumes_after])
        if hook is not None and hook.nodes:  # while it works, it needs the memory that other processes would hold
            workers = 1
        runtimes = [runtime] if runtime else self.runtimes(min(workers, len(segments)) or 1)
        with tempfile.TemporaryDirectory(dir=self.scratch, ignore_cleanup_errors=True) as spills:
            schedule = _Schedule(model, provider, segments, runtimes, Path(spills), self.scratch, self._stopped, whole)
            schedule.carried, schedule.in_place, schedule.advance = carried, caches.in_place, advance
            schedule.hook = hook
            schedule.run(runs)
        for run in runs:
            constants = {v: v.const_value.numpy() for v in run.wanted if v.const_value and v not in run.values}
            run.values = constants | {value: run.values[value] for value in run.wanted if value in run.values}
        return schedule.placement

    def run_whole(
        self, model: ir.Model, file: Path | None, provider: Provider, runs: Sequence[Run], in_place: Mapping[str, str]
    ) -> Placement:
        """`file`, if it holds this model, is loaded as a user would load it. The runs get the model's outputs."""
        if file is None:
            return self.run(model, provider, runs, Caches(in_place=in_place), whole=True)
        runtime, outputs = self._runtimes[0], {value.name: value for value in model.graph.outputs}
        types = {value.name or "": value.dtype.numpy() for value in model.graph.inputs if value.dtype}
        placement = runtime.open(file, provider)
        for run in runs:
            feeds = {name: array for name, array in run.feeds.items() if name in types}  # a pass may drop an input
            results = runtime.run_spilling(feeds, types, in_place, self.scratch)
            run.values = {outputs[name]: array for name, array in results.items()}
        runtime.close()
        return placement


@dataclasses.dataclass
class _Schedule:
    """Visits the segments in order, and again for the runs that had to wait for another's caches."""

    model: ir.Model
    provider: Provider
    segments: Sequence[Segment]
    runtimes: Sequence[Runtime]
    weights_folder: Path
    values_folder: Path
    stopped: threading.Event
    optimize: bool
    carried: Mapping[ir.Value, ir.Value] = dataclasses.field(default_factory=dict)
    in_place: Mapping[str, str] = dataclasses.field(default_factory=dict)
    advance: Callable[[float], None] | None = None
    hook: Hook | None = None
    placements: dict[int, Placement] = dataclasses.field(default_factory=dict)
    needed: dict[frozenset[ir.Value], set[ir.Value]] = dataclasses.field(default_factory=dict)

    @property
    def placement(self) -> Placement:
        parts = self.placements.values()
        return Placement([op for part in parts for op in part.taken], [op for part in parts for op in part.fallen])

    def run(self, runs: Sequence[Run]) -> None:
        with ThreadPoolExecutor(len(self.runtimes)) as loaders:
            for _ in range(1 + any(run.follows for run in runs)):
                ahead: dict[int, Future[_Loaded]] = {}
                try:
                    self._pass([run for run in runs if run.failure is None], loaders, ahead)
                except (RuntimeFailure, OSError):
                    raise
                except BaseException:  # such as Ctrl-C: do not wait for what is loading
                    for runtime in self.runtimes:
                        runtime.kill()
                    raise
                finally:
                    wait(ahead.values())
                self.advance = None
        for runtime in self.runtimes:
            runtime.close()

    def _pass(self, runs: list[Run], loaders: ThreadPoolExecutor, ahead: dict[int, Future[_Loaded]]) -> None:
        total = sum(segment.footprint for segment in self.segments) or 1
        for index in range(min((run.position for run in runs), default=0), len(self.segments)):
            for later in range(index + 1, min(index + len(self.runtimes), len(self.segments))):
                if later not in ahead and (types := self._guessed_types(self.segments[later])):
                    ahead[later] = loaders.submit(self._load, later, types)
            loaded = None
            if (early := ahead.pop(index, None)) is not None and early.exception() is None:
                loaded = early.result()
            if self._is_hooked(self.segments[index]):
                runs += self._hand_over(self.segments[index], runs)
            for run in runs:
                if run.position == index and run.failure is None:
                    loaded = self._visit(index, run, loaded)
                    if self.hook is not None and run.position == len(self.segments):
                        self.hook.finish(run)
            if self.advance is not None:
                self.advance(self.segments[index].footprint / total)

    def _is_hooked(self, segment: Segment) -> bool:
        return self.hook is not None and len(segment.nodes) == 1 and segment.nodes[0] in self.hook.nodes

    def _needs(self, run: Run, segment: Segment) -> bool:
        """Whether any of its outputs leads to a value that the run wants, or to a delegated node."""
        wanted = frozenset(run.wanted)
        if wanted not in self.needed:
            needed = self.needed[wanted] = set(wanted)
            for each in reversed(self.segments):
                if self._is_hooked(each) or not needed.isdisjoint(each.outputs):
                    needed.update(each.inputs, (condition for condition, _ in each.guard))
        return not self.needed[wanted].isdisjoint(segment.outputs)

    def _hand_over(self, segment: Segment, runs: Sequence[Run]) -> Sequence[Run]:
        assert self.hook is not None
        node, visits = segment.nodes[0], []
        new: Sequence[Run] = ()
        for run in (run for run in runs if self._takes(run, segment)):
            inputs = [array for value in node.inputs if value and (array := self._value(run, value)) is not None]
            if len(inputs) < len(node.inputs):
                raise RuntimeFailure(f"an input of '{node.name}' is not a tensor that can leave the runtime")
            visits.append(Visit(run, inputs, self._needs(run, segment)))
        if visits:
            self.runtimes[0].close()
            new = self.hook.compute(node, visits)
        for run in (*runs, *new):
            self._leave(segment, run)
        self.hook.passed(node)
        return new

    def _takes(self, run: Run, segment: Segment) -> bool:
        return all(np.asarray(self._value(run, condition)).item() == taken for condition, taken in segment.guard)

    def _leave(self, segment: Segment, run: Run) -> None:
        for value in segment.last_read:
            if value not in run.wanted:
                run.values.pop(value, None)
        run.position += 1

    def _guessed_types(self, segment: Segment) -> dict[ir.Value, ir.DataType] | None:
        with remembering():
            types = {value: dtype for value in segment.inputs if (dtype := dtype_of(value)) is not None}
        return types if segment.nodes and len(types) == len(segment.inputs) else None

    def _load(self, index: int, types: dict[ir.Value, ir.DataType]) -> _Loaded:
        if self.stopped.is_set():
            raise CancelledError
        slot = index % len(self.runtimes)
        self.runtimes[slot].close()  # it may have mapped the file that is written next
        built = SegmentModel(self.model, self.segments[index], types, self.weights_folder / f"{slot}.data")
        # On the host, packing a float matrix takes as long as 512 tokens through it, and then saves nothing.
        quantized = [node for node in self.segments[index].nodes if node.op_type in ("QMoE", "MatMulNBits")]
        prepack = self.optimize or bool(quantized) or self.provider.device != "cpu"
        # Scales behind a Cast must be folded, as in a user's session: until then another kernel runs.
        optimize = self.optimize or any(producer_of(value, "Cast") for node in quantized for value in node.inputs[2:])
        try:
            placement = self.runtimes[slot].open(built.serialized, self.provider, built.data_folder, optimize, prepack)
        except RuntimeFailure as failure:
            raise LoadFailure(str(failure)) from failure
        return _Loaded(types, placement)

    def _value(self, run: Run, value: ir.Value) -> Held | None:
        if value in run.values:
            return run.values[value]
        if run.follows is not None and value in self.carried:
            return run.follows.values.get(self.carried[value])
        return None if value.const_value is None else value.const_value.numpy()

    def _visit(self, index: int, run: Run, loaded: _Loaded | None) -> _Loaded | None:
        segment = self.segments[index]
        if (self.hook is None or self._needs(run, segment)) and self._takes(run, segment):
            arrays = {value: array for value in segment.inputs if (array := self._value(run, value)) is not None}
            if missing := [value for value in segment.inputs if value not in arrays]:
                if run.follows is not None and run.follows.position < len(self.segments):
                    return loaded
                raise RuntimeFailure(f"nothing gives it the input '{missing[0].name}'")
            if segment.nodes:
                loaded = self._compute(index, run, arrays, loaded)
            else:
                run.values |= {new: arrays[old] for old, new in zip(segment.inputs, segment.outputs, strict=True)}
        self._leave(segment, run)
        return loaded

    def _compute(self, index: int, run: Run, arrays: dict[ir.Value, Held], loaded: _Loaded | None) -> _Loaded:
        # The model's own inputs are cast to the types that it declares, which a stand-in may have changed.
        types = {v: (v.is_graph_input() and v.dtype) or ir.DataType.from_numpy(a.dtype) for v, a in arrays.items()}
        if loaded is None or loaded.types != types:
            loaded = self._load(index, types)
        self.placements[index] = loaded.placement
        outputs = {value.name or "": value for value in self.segments[index].outputs}
        feeds = {value.name or "": array for value, array in arrays.items()}
        casts = {value.name or "": dtype.numpy() for value, dtype in types.items()}
        in_place = {present: past for present, past in self.in_place.items() if past in feeds}
        try:
            runtime = self.runtimes[index % len(self.runtimes)]
            results = runtime.run_spilling(feeds, casts, in_place, self.values_folder)
        except RuntimeFailure as failure:
            if not run.may_fail or isinstance(failure, RuntimeCrash):
                raise
            run.failure = failure
        else:
            run.values |= {outputs[name]: array for name, array in results.items()}
        return loaded
