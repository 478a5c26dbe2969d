"""Runs a model as a row of segments, with every run through one segment before the next is needed."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import tempfile
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, Protocol, Self

import numpy as np
import onnx_ir as ir

from onnx_qmoe.execution.cutting import Cutter, Segment
from onnx_qmoe.execution.memory import MemoryBudget, segment_footprint
from onnx_qmoe.execution.runtime import ALL_CORES, LoadFailure, Placement, Runtime, RuntimeCrash, RuntimeFailure
from onnx_qmoe.execution.serializing import SegmentModel
from onnx_qmoe.execution.spilled import Held
from onnx_qmoe.rules.graph.nodes import operands, producer_of
from onnx_qmoe.rules.graph.shapes import dtype_of
from onnx_qmoe.rules.graph.walks import remembering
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


class Caches(NamedTuple):
    """Both go from an output's name to an input's."""

    carried: Mapping[str, str] = {}  # from a run to the one that follows it
    in_place: Mapping[str, str] = {}  # those that share a buffer


_NO_CACHES = Caches()
_WAVE = 64


class Visit(NamedTuple):
    """A run that has reached a hooked node."""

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


class _Loaded(NamedTuple):
    types: dict[ir.Value, ir.DataType]
    placement: Placement


class Executor:
    """Runs models within a memory budget. It owns the extra processes, which load the next segments while one runs."""

    def __init__(self, runtime: Runtime, budget: MemoryBudget, scratch: Path) -> None:
        self.runtime, self.budget, self.scratch = runtime, budget, scratch.resolve()
        self.runtimes = [runtime]
        self.threads = ALL_CORES  # of each segment's session
        self._stopped = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        """Gives back the memory of the extra processes, and of the first one's session."""
        while len(self.runtimes) > 1:
            self.runtimes.pop().__exit__()
        self.runtime.close()

    def restart(self) -> None:
        """Gives the next session a new process, since one that has closed a session keeps some of its memory."""
        self.runtime.stop()
        self.release()

    def interrupt(self) -> None:
        """Ends a `run` that another thread is in."""
        self._stopped.set()
        for runtime in self.runtimes:
            runtime.kill()

    def run(
        self,
        model: ir.Model,
        provider: Provider,
        runs: Sequence[Run],
        caches: Caches = _NO_CACHES,
        advance: Callable[[float], None] = lambda share: None,
        finish: Callable[[Run], None] = lambda run: None,
        runtime: Runtime | None = None,
        hook: Hook | None = None,
    ) -> Placement:
        """Fills each run's `values`.

        `advance` is told the share of the model that each segment is. `finish` gets each run as it leaves the last
        one, so that its outputs need not wait for the others'. With `runtime`, no other process takes part.
        """
        inputs = {value.name: value for value in model.graph.inputs}
        outputs = {value.name: value for value in model.graph.outputs}
        carried = {inputs[past]: outputs[present] for present, past in caches.carried.items() if present in outputs}
        wanted = {value for run in runs for value in run.wanted}
        fed = {name for run in runs for name in run.feeds}
        hooked = hook.nodes if hook else ()
        cutter = Cutter(model, wanted, functools.partial(segment_footprint, provider), fed, hooked)
        segments = cutter.cut(self.budget.segment_limit(provider), carried)
        workers = self.budget.workers(provider, max((segment.footprint for segment in segments), default=0))
        if hooked:  # while the hook works, it needs the memory that other processes would hold
            workers = 1
        for run in runs:
            if hook is None or hook.resumes_after is None:
                run.values = {inputs[name]: array for name, array in run.feeds.items() if name in inputs}
            else:
                run.position = 1 + [segment.nodes for segment in segments].index([hook.resumes_after])
        runtimes = [runtime] if runtime else self._start(min(workers, len(segments)) or 1)
        with tempfile.TemporaryDirectory(dir=self.scratch, ignore_cleanup_errors=True) as spills:
            sessions = _Sessions(
                model, provider, segments, runtimes, self.threads, Path(spills), self.scratch, self._stopped
            )
            _Schedule(segments, sessions, carried, caches.in_place, advance, finish, hook).run(runs)
        for run in runs:
            constants = {v: v.const_value.numpy() for v in run.wanted if v.const_value and v not in run.values}
            run.values = constants | {value: run.values[value] for value in run.wanted if value in run.values}
        return sessions.placement

    def _start(self, count: int) -> list[Runtime]:
        self.runtimes += [Runtime() for _ in range(count - len(self.runtimes))]
        return self.runtimes[:count]

    def open_whole(
        self, model: ir.Model, file: Path | None, provider: Provider, entries: Mapping[str, str] | None = None
    ) -> Placement:
        """Loads a model in one piece and with the optimizer on, as its users will; from `file`, if one holds it."""
        self.release()
        if file is not None:
            return self.runtime.open(file, provider, entries=entries)
        graph = model.graph
        whole = Segment(list(graph), list(graph.initializers.values()), list(graph.inputs), list(graph.outputs), ())
        types = {value: value.dtype or ir.DataType.UNDEFINED for value in graph.inputs}
        built = SegmentModel(model, whole, types, Path(tempfile.mkdtemp(dir=self.scratch), "whole.data"))
        return self.runtime.open(built.serialized, provider, built.data_folder, entries=entries)

    def run_whole(self, model: ir.Model, feeds: Mapping[str, Held], in_place: Mapping[str, str]) -> dict[str, Held]:
        """Runs the model that `open_whole` has loaded, and returns its outputs by name."""
        types = {value.name or "": value.dtype.numpy() for value in model.graph.inputs if value.dtype}
        taken = {name: array for name, array in feeds.items() if name in types}  # a pass may drop an input
        return self.runtime.run_spilling([taken], types, in_place, self.scratch)[0]


@dataclasses.dataclass
class _Sessions:
    """Loads each segment into one of the runtimes, ahead of its turn where there are several."""

    model: ir.Model
    provider: Provider
    segments: Sequence[Segment]
    runtimes: Sequence[Runtime]
    threads: int
    weights_folder: Path
    values_folder: Path
    stopped: threading.Event

    def __post_init__(self) -> None:
        self._placements: dict[int, Placement] = {}  # of the segments that ran
        self._ahead: dict[int, Future[_Loaded]] = {}
        self._current: _Loaded | None = None

    @property
    def placement(self) -> Placement:
        parts = self._placements.values()
        return Placement([op for part in parts for op in part.taken], [op for part in parts for op in part.fallen])

    @contextlib.contextmanager
    def loading(self) -> Iterator[ThreadPoolExecutor]:
        """Gives the threads for one pass over the segments."""
        self._ahead = {}
        with ThreadPoolExecutor(len(self.runtimes)) as loaders:
            try:
                yield loaders
            except (RuntimeFailure, OSError):
                raise
            except BaseException:  # such as Ctrl-C: do not wait for what is loading
                for runtime in self.runtimes:
                    runtime.kill()
                raise

    def turn_to(self, index: int, loaders: ThreadPoolExecutor) -> None:
        """Makes a segment the current one, and starts to load those after it."""
        for later in range(index + 1, min(index + len(self.runtimes), len(self.segments))):
            if later in self._ahead:
                continue
            types = _guessed_types(self.segments[later])
            if types:
                self._ahead[later] = loaders.submit(self._load, later, types)
        early, self._current = self._ahead.pop(index, None), None
        if early is not None and early.exception() is None:
            self._current = early.result()

    def close(self) -> None:
        for runtime in self.runtimes:
            runtime.close()

    def _load(self, index: int, types: dict[ir.Value, ir.DataType]) -> _Loaded:
        if self.stopped.is_set():
            raise CancelledError
        slot = index % len(self.runtimes)
        self.runtimes[slot].close()  # it may have mapped the file that is written next
        built = SegmentModel(self.model, self.segments[index], types, self.weights_folder / f"{slot}.data")
        # On the host, packing a float matrix takes as long as 512 tokens through it, and then saves nothing.
        quantized = [node for node in self.segments[index].nodes if node.op_type in ("QMoE", "MatMulNBits")]
        prepack = bool(quantized) or self.provider.free_memory is not None
        # Scales behind a Cast must be folded, as in a user's session: until then another kernel runs.
        optimize = any(producer_of(value, "Cast") for node in quantized for value in node.inputs[2:])
        try:
            # With a memory pattern, a second run of one shape takes a new block for all of its activations.
            placement = self.runtimes[slot].open(
                built.serialized,
                self.provider,
                built.data_folder,
                optimize,
                prepack,
                memory_pattern=False,
                threads=self.threads,
            )
        except RuntimeFailure as failure:
            raise LoadFailure(str(failure)) from failure
        return _Loaded(types, placement)

    def compute(
        self, index: int, wave: Sequence[Mapping[ir.Value, Held]], in_place: Mapping[str, str]
    ) -> list[dict[ir.Value, Held]]:
        """Runs the current segment on each of the inputs, and returns its outputs."""
        types = {value: _type_to_feed(value, array) for value, array in wave[0].items()}
        if self._current is None or self._current.types != types:
            self._current = self._load(index, types)
        self._placements[index] = self._current.placement
        outputs = {value.name or "": value for value in self.segments[index].outputs}
        feeds = [{value.name or "": array for value, array in arrays.items()} for arrays in wave]
        casts = {value.name or "": dtype.numpy() for value, dtype in types.items()}
        shared = {present: past for present, past in in_place.items() if past in casts}
        results = self.runtimes[index % len(self.runtimes)].run_spilling(feeds, casts, shared, self.values_folder)
        return [{outputs[name]: array for name, array in each.items()} for each in results]


def _guessed_types(segment: Segment) -> dict[ir.Value, ir.DataType]:
    """Infers the types of a segment's inputs. Returns none unless it can tell all of them."""
    with remembering():
        types = {value: dtype_of(value) for value in segment.inputs}
    known = {value: dtype for value, dtype in types.items() if dtype is not None}
    if not segment.nodes or len(known) < len(types):
        return {}
    return known


def _type_to_feed(value: ir.Value, array: Held) -> ir.DataType:
    if value.is_graph_input() and value.dtype:  # a fallback may have changed it
        return value.dtype
    return ir.DataType.from_numpy(array.dtype)


@dataclasses.dataclass
class _Schedule:
    """Visits the segments in order, and again for the runs that had to wait for another's caches."""

    segments: Sequence[Segment]
    sessions: _Sessions
    carried: Mapping[ir.Value, ir.Value]
    in_place: Mapping[str, str]
    advance: Callable[[float], None]
    finish: Callable[[Run], None]
    hook: Hook | None

    def __post_init__(self) -> None:
        self._needed: dict[frozenset[ir.Value], set[ir.Value]] = {}  # by the values that a run wants

    def run(self, runs: Sequence[Run]) -> None:
        self._pass(runs, self.advance)
        if any(run.follows for run in runs):
            self._pass(runs, lambda share: None)
        self.sessions.close()

    def _pass(self, runs: Sequence[Run], advance: Callable[[float], None]) -> None:
        runs = [run for run in runs if run.failure is None]
        total = sum(segment.footprint for segment in self.segments) or 1
        with self.sessions.loading() as loaders:
            for index in range(min((run.position for run in runs), default=0), len(self.segments)):
                self.sessions.turn_to(index, loaders)
                if self._is_hooked(self.segments[index]):
                    runs += self._hand_over(self.segments[index], runs)
                due, size = [run for run in runs if run.position == index and run.failure is None], self._wave(index)
                for first in range(0, len(due), size):
                    self._visit(index, due[first : first + size])
                advance(self.segments[index].footprint / total)

    def _wave(self, index: int) -> int:
        """Returns how many runs visit a segment together. A hook's are many and short, and independent."""
        is_last = index == len(self.segments) - 1  # its outputs may be large, and `finish` drops them
        if self.hook is None or is_last or self.sessions.provider.free_memory is None:
            return 1
        return _WAVE

    def _is_hooked(self, segment: Segment) -> bool:
        return self.hook is not None and len(segment.nodes) == 1 and segment.nodes[0] in self.hook.nodes

    def _needs(self, run: Run, segment: Segment) -> bool:
        """Whether any of its outputs leads to a value that the run wants, or to a hooked node."""
        wanted = frozenset(run.wanted)
        if wanted not in self._needed:
            needed = self._needed[wanted] = set(wanted)
            for each in reversed(self.segments):
                if self._is_hooked(each) or not needed.isdisjoint(each.outputs):
                    needed.update(each.inputs, (condition for condition, _ in each.guard))
        return not self._needed[wanted].isdisjoint(segment.outputs)

    def _takes(self, run: Run, segment: Segment) -> bool:
        """Whether the run goes into the branch that holds the segment."""
        return all(np.asarray(self._value(run, condition)).item() == taken for condition, taken in segment.guard)

    def _value(self, run: Run, value: ir.Value) -> Held | None:
        if value in run.values:
            return run.values[value]
        if run.follows is not None and value in self.carried:
            return run.follows.values.get(self.carried[value])
        if value.const_value is not None:
            return value.const_value.numpy()
        return None

    def _available(self, run: Run, values: Iterable[ir.Value]) -> dict[ir.Value, Held]:
        arrays = {value: self._value(run, value) for value in values}
        return {value: array for value, array in arrays.items() if array is not None}

    def _hand_over(self, segment: Segment, runs: Sequence[Run]) -> Sequence[Run]:
        """Lets the hook compute a node for all runs, and returns the runs that it adds."""
        assert self.hook is not None
        node, visits = segment.nodes[0], []
        for run in runs:
            if not self._takes(run, segment):
                continue
            arrays = self._available(run, operands(node))
            if not all(value in arrays for value in node.inputs):
                raise RuntimeFailure(f"an input of '{node.name}' is not a tensor that can leave the runtime")
            visits.append(Visit(run, [arrays[value] for value in operands(node)], self._needs(run, segment)))
        new: Sequence[Run] = ()
        if visits:
            self.sessions.close()
            new = self.hook.compute(node, visits)
        for run in (*runs, *new):
            self._leave(segment, run)
        self.hook.passed(node)
        return new

    def _visit(self, index: int, wave: Sequence[Run]) -> None:
        segment, inputs, passing = self.segments[index], {}, []
        for run in wave:
            if (self.hook is None or self._needs(run, segment)) and self._takes(run, segment):
                arrays = self._available(run, segment.inputs)
                missing = [value for value in segment.inputs if value not in arrays]
                if missing and run.follows is not None and run.follows.position < len(self.segments):
                    continue  # the next pass brings the caches
                if missing:
                    raise RuntimeFailure(f"nothing gives it the input '{missing[0].name}'")
                inputs[run] = arrays
            passing.append(run)
        if inputs:
            self._compute(index, inputs)
        for run in passing:
            self._leave(segment, run)
            if run.position == len(self.segments):
                self.finish(run)

    def _compute(self, index: int, inputs: Mapping[Run, Mapping[ir.Value, Held]]) -> None:
        segment = self.segments[index]
        if not segment.nodes:
            for run, arrays in inputs.items():
                run.values |= {new: arrays[old] for old, new in zip(segment.inputs, segment.outputs, strict=True)}
            return
        try:
            results = self.sessions.compute(index, list(inputs.values()), self.in_place)
        except (LoadFailure, RuntimeCrash):
            raise
        except RuntimeFailure as failure:
            if not all(run.may_fail for run in inputs):
                raise
            for run in inputs:
                run.failure = failure
            return
        for run, outputs in zip(inputs, results, strict=True):
            run.values |= outputs

    def _leave(self, segment: Segment, run: Run) -> None:
        for value in segment.last_read:
            if value not in run.wanted:
                run.values.pop(value, None)
        run.position += 1
