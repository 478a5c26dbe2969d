"""Cuts any graph into segments that each fit in memory.

A cut is the set of values alive between two nodes in topological order, so it needs no knowledge of transformers.
What follows from the weights alone never crosses one: each segment that needs it computes it.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.nodes import attribute, graphs_of, op_of, operand, subgraphs_of
from onnx_qmoe.rules.graph.operators import op_set

Footprint = Callable[[ir.TensorProtocol], float]  # the memory that a tensor takes once it is loaded
Guard = tuple[tuple[ir.Value, bool], ...]  # the conditions of the Ifs that lead somewhere

_MOST_NODES = 2000  # in a segment: the time that the runtime takes to load one grows with their square
_APART = 1 << 20  # a cut between an input and the output that belongs with it counts as this many values
_CARRIED_TYPES = op_set("FLOAT FLOAT16 BFLOAT16 DOUBLE BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64")
_MAKE_SEQUENCES = op_set("SplitToSequence SequenceConstruct SequenceEmpty SequenceInsert SequenceErase Optional")


@dataclasses.dataclass(eq=False)
class Segment:
    """Nodes that run in one session. A segment without any gives an If the results of its branch."""

    nodes: list[ir.Node]
    weights: list[ir.Value]
    inputs: list[ir.Value]
    outputs: list[ir.Value]
    guard: Guard
    footprint: float = 0.0
    last_read: list[ir.Value] = dataclasses.field(default_factory=list)  # the inputs that no later segment needs


class _Step(NamedTuple):
    node: ir.Node | None
    sources: Sequence[ir.Value]  # those that differ from run to run
    constants: Sequence[ir.Value]
    results: Sequence[ir.Value]
    guard: Guard


def reachable_graphs(model: ir.Model) -> set[ir.Graph]:
    """Finds the graphs whose values a run can keep, which a loop's body is not."""
    graphs = [model.graph]
    for graph in graphs:
        graphs += [branch for node in graph if node.op_type == "If" for branch in subgraphs_of(node)]
    return set(graphs)


def _sources(node: ir.Node) -> list[ir.Value]:
    """Lists a node's inputs, with what its subgraphs take from outside."""
    found = [value for value in node.inputs if value is not None and value.name]
    if node.attributes.data:
        graphs = dict.fromkeys(each for graph in subgraphs_of(node) for each in graphs_of(graph))
        used = [value for graph in graphs for value in (*graph.outputs, *(v for n in graph for v in n.inputs))]
        found += dict.fromkeys(v for v in used if v is not None and v.name and v.graph not in graphs)
    return found


def _held_tensors(node: ir.Node) -> Iterator[ir.TensorProtocol]:
    for found in node.attributes.data.values():
        if found.type == ir.AttributeType.TENSOR:
            yield found.value
    for graph in subgraphs_of(node):
        yield from (value.const_value for value in graph.initializers.values() if value.const_value is not None)
        for inner in graph:
            yield from _held_tensors(inner)


def _can_cross(value: ir.Value) -> bool:
    """Whether NumPy can hold it between two sessions."""
    if value.type is None:
        return op_of(value.producer()) not in _MAKE_SEQUENCES
    return isinstance(value.type, ir.TensorType) and value.type.dtype.name in _CARRIED_TYPES


class Cutter:
    """Cuts one model. `kept` values come out of their segment.

    `fed` are the initializers that a run overrides.
    Each node of `apart` is a segment by itself, with all its inputs brought to it.
    """

    def __init__(
        self,
        model: ir.Model,
        kept: Collection[ir.Value],
        footprint: Footprint,
        fed: Collection[str] = (),
        apart: Collection[ir.Node] = (),
    ) -> None:
        self._model, self._footprint, self._fed, self._apart = model, footprint, fed, apart
        self._kept = {*kept, *(value for node in apart for value in (*node.outputs, *_sources(node)))}
        self._constant: set[ir.Value] = set()

    def heaviest(self) -> float:
        """Returns the footprint below which the graph cannot be cut."""
        steps = self._steps(self._model.graph, (), 0)
        return max((self._gather([step], {}, {}) for step in steps), default=0.0)

    def cut(self, limit: float, together: Mapping[ir.Value, ir.Value] | None = None) -> list[Segment]:
        """Cuts segments up to a footprint. Where it can, each input of `together` stays with its output."""
        steps = self._needed(self._steps(self._model.graph, (), limit))
        last_read = {value: index for index, step in enumerate(steps) for value in _reads(step)}
        crossing = _crossing(steps, last_read, together or {})
        segments, start = [], 0
        while start < len(steps):
            stop = self._stop(steps, start, limit, crossing)
            segments.append(self._segment(steps[start:stop], last_read, stop))
            start = stop
        return segments

    def _steps(self, graph: ir.Graph, guard: Guard, limit: float) -> list[_Step]:
        """Lays a graph's nodes in one row. An If is opened if it is too large, or holds something that is kept."""
        self._constant.update(value for name, value in graph.initializers.items() if name not in self._fed)
        steps = []
        for node in graph:
            sources = _sources(node)
            changing = [value for value in sources if value not in self._constant]
            step = _Step(node, changing, [v for v in sources if v in self._constant], node.outputs, guard)
            if node in self._apart:
                steps.append(_Step(node, sources, [], node.outputs, guard))
            elif node.op_type == "If" and self._must_open(step, limit):
                steps += self._opened(node, guard, limit)
            elif changing or "Random" in node.op_type or any(map(self._leaves_its_graph, node.outputs)):
                steps.append(step)
            else:
                self._constant.update(node.outputs)
        return steps

    def _leaves_its_graph(self, value: ir.Value) -> bool:
        return value.is_graph_output() or value in self._kept

    def _must_open(self, step: _Step, limit: float) -> bool:
        assert step.node is not None
        inside = {each for branch in subgraphs_of(step.node) for each in graphs_of(branch)}
        return any(value.graph in inside for value in self._kept) or self._gather([step], {}, {}) > limit

    def _opened(self, node: ir.Node, guard: Guard, limit: float) -> list[_Step]:
        condition, steps = operand(node, 0), []
        source = condition.producer()
        if condition in self._constant and source is not None:
            self._constant.difference_update(source.outputs)
            steps.append(_Step(source, [], _sources(source), source.outputs, guard))
        for name, taken in (("then_branch", True), ("else_branch", False)):
            branch, inner = attribute(node, name), (*guard, (condition, taken))
            steps += self._steps(branch, inner, limit)
            steps.append(_Step(None, list(branch.outputs), [], node.outputs, inner))
        return steps

    def _needed(self, steps: Sequence[_Step]) -> list[_Step]:
        needed, kept = set(self._kept), []
        for step in reversed(steps):
            if not needed.isdisjoint(step.results):
                needed.update(_reads(step))
                kept.append(step)
        return kept[::-1]

    def _gather(self, steps: Iterable[_Step], nodes: dict[ir.Node, None], weights: dict[ir.Value, None]) -> float:
        """Add the steps, after the constant nodes and weights that they need. Returns the added footprint."""
        added = 0.0

        def add(node: ir.Node, constants: Iterable[ir.Value]) -> None:
            nonlocal added
            for value in constants:
                source = value.producer()
                if source is not None and source not in nodes:
                    add(source, _sources(source))
                elif source is None and value not in weights and value.const_value is not None:
                    weights[value] = None
                    added += self._footprint(value.const_value)
            nodes[node] = None
            if node.attributes.data:
                added += sum(map(self._footprint, _held_tensors(node)))

        for step in steps:
            if step.node is not None:
                add(step.node, step.constants)
        return added

    def _stop(self, steps: Sequence[_Step], start: int, limit: float, crossing: Sequence[float]) -> int:
        """Finds the end of the segment that begins at `start`: the narrowest cut of those that leave it half full."""
        first, totals, can_be_cut = steps[start], [0.0], False
        nodes: dict[ir.Node, None] = {}
        weights: dict[ir.Value, None] = {}
        for index in itertools.count(start):
            if index == len(steps) or steps[index].guard != first.guard or (index > start and not steps[index].node):
                return index
            if first.node is None or first.node in self._apart:
                return start + 1
            if steps[index].node in self._apart:
                return index
            if index > start and crossing[index] < math.inf:
                can_be_cut = True
            added = self._gather([steps[index]], nodes, weights)
            is_too_heavy = added > 0 and totals[-1] > 0 and totals[-1] + added > limit
            if can_be_cut and (is_too_heavy or len(nodes) > _MOST_NODES):
                break
            totals.append(totals[-1] + added)

        def rank(stop: int) -> tuple[bool, bool, bool, float, int]:
            width = crossing[stop]
            return width == math.inf, width >= _APART, totals[stop - start] < totals[-1] / 2, width, -stop

        return min(range(start + 1, start + len(totals)), key=rank)

    def _segment(self, steps: Sequence[_Step], last_read: Mapping[ir.Value, int], stop: int) -> Segment:
        def is_read_later(value: ir.Value) -> bool:
            return last_read.get(value, 0) >= stop

        guard = steps[0].guard
        if steps[0].node is None:
            segment = Segment([], [], list(steps[0].sources), list(steps[0].results), guard)
        else:
            nodes: dict[ir.Node, None] = {}
            weights: dict[ir.Value, None] = {}
            footprint = self._gather(steps, nodes, weights)
            made = dict.fromkeys(value for step in steps for value in step.results)
            inputs = dict.fromkeys(value for step in steps for value in step.sources if value not in made)
            outputs = [value for value in made if value in self._kept or is_read_later(value)]
            segment = Segment(list(nodes), list(weights), list(inputs), outputs, guard, footprint)
        segment.last_read = [value for value in segment.inputs if not is_read_later(value)]
        return segment


def _reads(step: _Step) -> Iterator[ir.Value]:
    yield from step.sources
    for condition, _ in step.guard:
        yield condition


def _crossing(
    steps: Sequence[_Step], last_read: Mapping[ir.Value, int], together: Mapping[ir.Value, ir.Value]
) -> list[float]:
    """Counts the values that cross the cut before each step. The count is infinite if one cannot."""
    made = {value: index for index, step in enumerate(steps) for value in step.results}
    first_read = {value: index for index, step in reversed(list(enumerate(steps))) for value in step.sources}
    spans = [(made[value], last, 1, not _can_cross(value)) for value, last in last_read.items() if value in made]
    spans += [(first_read[a], made[b], _APART, False) for a, b in together.items() if a in first_read and b in made]
    widths, barriers = [0] * (len(steps) + 2), [0] * (len(steps) + 2)
    for first, last, width, is_barrier in (span for span in spans if span[0] < span[1]):
        for changes, amount in ((widths, width), (barriers, is_barrier)):
            changes[first + 1] += amount
            changes[last + 1] -= amount
    running = zip(itertools.accumulate(widths), itertools.accumulate(barriers), strict=True)
    return [math.inf if barrier else width for width, barrier in running]
