"""From the experts' outputs forward to their weighted sum."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import axes_of, splat_value
from onnx_qmoe.rules.graph.linears import mixes_computed_values
from onnx_qmoe.rules.graph.mismatch import KEEP_INSIDE, Mismatch
from onnx_qmoe.rules.graph.nodes import attribute, data_inputs, describe, op_of, operand, operands, positions, readers
from onnx_qmoe.rules.graph.operators import CUTS, GATHERS, SCATTERS
from onnx_qmoe.rules.graph.shapes import dims, keeps_values, size_along, width
from onnx_qmoe.rules.graph.walks import memoized
from onnx_qmoe.rules.moe.unfusing import FusedSum, hides_a_sum
from onnx_qmoe.rules.moe.weighting import weighting_of
from onnx_qmoe.rules.normalize.moves import is_no_op, keeps_order, only_moves, swaps_tokens_and_features, through_moves
from onnx_qmoe.rules.normalize.picks import pick_of
from onnx_qmoe.rules.normalize.row_indices import gathers_rows, row_origins
from onnx_qmoe.rules.normalize.selection import Selection, Term, selections_in

_ADDEND = -1  # stands among the numbers of the outputs for a term that comes from no expert


class Step(NamedTuple):
    """A node that is linear in the experts' outputs."""

    sums: bool = False
    terms: Sequence[Term] = ()  # what it multiplies them by
    addends: Sequence[ir.Value] = ()  # other values that join the sum
    moves: bool = False


class Applied(NamedTuple):
    """A term that multiplies some of the outputs."""

    term: Term
    outputs: frozenset[int]
    in_place: bool  # they still have the shape that their MLPs gave them


class Combine(NamedTuple):
    """How the experts' outputs become `y`."""

    y: ir.Value
    nodes: tuple[ir.Node, ...] = ()
    applied: tuple[Applied, ...] = ()
    addends: tuple[ir.Value, ...] = ()
    overwritten: tuple[ir.Value, ...] = ()  # values whose rows the experts' outputs replace


class FirstSteps(NamedTuple):
    """What happens to one MLP's output before it joins a sum."""

    terms: list[Term]
    place: int | None  # in a Concat on the way
    gathers: list[ir.Node]


def step_of(node: ir.Node, stream: Collection[ir.Value]) -> Step | None:
    """What the node does to those of its inputs that come from the experts."""
    op, inputs = op_of(node), operands(node)
    others = [value for value in inputs if value not in stream]
    if op in ("Add", "Sum"):
        return Step(sums=True, addends=others)
    if op == "Mul" and len(others) == 1:
        return Step(terms=[Term(others[0])])
    if len(others) == len(inputs) - 1 and mixes_computed_values(node):
        return Step(sums=True, terms=[Term(value) for value in others], moves=True)
    if (only_moves(node) or op in GATHERS or op in CUTS or op == "ReduceSum") and others == inputs[1:]:
        return Step(sums=op == "ReduceSum", moves=not is_no_op(node))
    if op == "Concat":
        return Step(moves=True)
    if op in SCATTERS and inputs[1] not in stream and attribute(node, "reduction", "none") in ("none", "add"):
        addends = [value for value in data_inputs(node) if value not in stream]
        return Step(sums=not addends or attribute(node, "reduction") == "add", addends=addends, moves=True)
    for mask, data in selections_in(node):
        if data in stream and mask.value not in stream:
            addends = [other.data for other in selections_in(node) if other.data not in stream]
            return Step(sums=not addends, terms=[mask], addends=addends)
    return None


def _steps_after(value: ir.Value) -> Iterator[tuple[ir.Value, ir.Node, Step]]:
    """Follow the value through its first linear reader each time. `combine_of` objects to any other, by name."""
    while True:
        for node in readers(value):
            step = step_of(node, (value,))
            if step is not None:
                break
        else:
            return
        yield value, node, step
        value = node.outputs[0]


def first_steps(output: ir.Value) -> FirstSteps:
    terms: list[Term] = []
    place, gathers = None, []
    for value, node, step in _steps_after(output):
        terms += step.terms
        if node.op_type == "Concat" and len(node.inputs) > 1:
            place = node.inputs.index(value)
        if node.op_type in GATHERS:
            gathers.append(node)
        if step.sums:
            break
    return FirstSteps(terms, place, gathers)


def combine_of(outputs: Sequence[ir.Value], in_slots: bool) -> Combine:
    """Follow the outputs until they have become one sum. `in_slots`: a token may have a row for each of its experts."""
    stream = _Stream(outputs)
    reordered = None  # with one expert a token, putting the rows back in order is all there is to do
    for node in stream.readers_in_order():
        step = step_of(node, stream.held)
        if step is None:
            if (reordered is None or in_slots) and hides_a_sum(node, stream.held):
                raise FusedSum(node)
            if reordered is None:
                raise stream.refusal_at(node)
            break
        stream.take(node, step)
        y = node.outputs[0]
        if stream.has_readers_besides(node):
            continue
        is_a_buffer = in_slots and _ADDEND not in stream.held[y] and _slots_are_summed_later(y)
        if step.sums and not is_a_buffer:
            return _with_last_touches(stream.ending_in(y))
        if step.sums or node.op_type in GATHERS | SCATTERS or (reordered and keeps_order(node)):
            reordered = stream.ending_in(y)
    if reordered is None:
        raise Mismatch("its experts' outputs are never summed into one value", KEEP_INSIDE, outputs[0].producer())
    return reordered


class _Stream:
    """The values that come from the experts' outputs, and what has been done to them so far."""

    def __init__(self, outputs: Sequence[ir.Value]) -> None:
        graph = outputs[0].graph
        assert isinstance(graph, ir.Graph)
        self.held: dict[ir.Value, frozenset[int]] = {}  # which of the outputs each value holds
        self._order = positions(graph)
        self._moved: set[ir.Value] = set()
        self._waiting: dict[ir.Value, set[ir.Node]] = {}  # the readers that have not been taken yet
        self._queue: list[tuple[int, ir.Node]] = []
        self._nodes: list[ir.Node] = []
        self._applied: list[Applied] = []
        self._addends: dict[ir.Value, None] = {}
        self._overwritten: list[ir.Value] = []
        for index, output in enumerate(outputs):
            self._enter(output, frozenset([index]))

    def _enter(self, value: ir.Value, held: frozenset[int]) -> None:
        self.held[value] = held
        for node in _true_readers(value):
            self._waiting.setdefault(value, set()).add(node)
            if node in self._order:
                heapq.heappush(self._queue, (self._order[node], node))

    def readers_in_order(self) -> Iterator[ir.Node]:
        while self._queue:
            _, node = heapq.heappop(self._queue)
            if node.outputs[0] not in self.held:
                yield node

    def has_readers_besides(self, node: ir.Node) -> bool:
        """Whether anything other than this node's result is still to be read."""
        return any(value.producer() is not node for value in self._waiting)

    def ending_in(self, y: ir.Value) -> Combine:
        return Combine(y, tuple(self._nodes), tuple(self._applied), tuple(self._addends), tuple(self._overwritten))

    def take(self, node: ir.Node, step: Step) -> None:
        """Account for the node, and enter its results."""
        inputs = [value for value in operands(node) if value in self.held]
        held = frozenset[int]().union(*(self.held[value] for value in inputs))
        for value in self._waiting.keys() & inputs:
            self._waiting[value].discard(node)
            if not self._waiting[value]:
                del self._waiting[value]
        self._nodes.append(node)
        if step.moves or not self._moved.isdisjoint(inputs):
            self._moved.update(node.outputs)
        if step.terms:
            self._apply(node, step, held)
        addends = [addend for addend in step.addends if splat_value(addend) != 0]
        if step.sums or _ADDEND in held:
            self._add(addends)
        else:
            self._overwritten += addends
        if addends:
            held |= {_ADDEND}
        for value in node.outputs:
            self._enter(value, held)

    def _apply(self, node: ir.Node, step: Step, held: frozenset[int]) -> None:
        terms = step.terms
        if step.sums and selections_in(node):
            term, held = self._newly_selected(*selections_in(node))
            terms = [term]
        if _ADDEND in held and all(splat_value(addend) == 0 for addend in step.addends):
            raise Mismatch(f"{describe(node)} weights another term along with the experts' outputs", KEEP_INSIDE, node)
        self._applied += [Applied(term, held, node.outputs[0] not in self._moved) for term in terms]

    def _newly_selected(self, first: Selection, second: Selection) -> tuple[Term, frozenset[int]]:
        """Of a choice between the sum so far and the sum with one more output, find that output and its mask."""
        only_second_masks = weighting_of(second.mask).masks and not weighting_of(first.mask).masks
        if only_second_masks or self.held[first.data] <= self.held[second.data]:
            first, second = second, first
        return first.mask, self.held[first.data] - self.held[second.data]

    def _add(self, addends: Sequence[ir.Value]) -> None:
        for addend in addends:
            node = addend.producer()
            # `total[rows] += output` reads some rows of a term that the scatter then brings in whole.
            if node is not None and gathers_rows(node):
                self._nodes.insert(-1, node)
            else:
                self._addends[addend] = None

    def refusal_at(self, node: ir.Node) -> Mismatch:
        oldest, users = next(iter(self._waiting.items()))
        if len(readers(oldest)) > 1:
            return used_elsewhere(oldest, min(users, key=describe))
        return Mismatch(f"{describe(node)} changes the experts' outputs before they are summed", KEEP_INSIDE, node)


def _true_readers(value: ir.Value) -> list[ir.Node]:
    return [node for node in readers(value) if not _is_only_measured(node)]


def _is_only_measured(node: ir.Node) -> bool:
    """Whether this is a Slice of which only the shape is used, as a trace takes of the running sum."""
    return node.op_type == "Slice" and not readers(node.outputs[0]) and not node.outputs[0].is_graph_output()


@memoized
def _slots_are_summed_later(value: ir.Value) -> bool:
    """Whether this is only a buffer with a row for each slot."""
    users = _true_readers(value)
    if value.is_graph_output() or not users:
        return False
    if len(users) > 1:
        picks = [pick_of(node.outputs[0]) for node in users]
        return all(pick is not None and pick.among for pick in picks)
    node = users[0]
    step = step_of(node, (value,))
    if step is None or node.op_type in ("Add", "Sum", "Concat"):
        return False
    if node.op_type == "ReduceSum":
        return not dims(value) or all(size_along(value, axis) for axis in axes_of(node) or [0])
    if node.op_type in GATHERS | SCATTERS:
        return bool(row_origins(node))
    if step.sums:
        return any(width(through_moves(term.value)) is not None or not dims(term.value) for term in step.terms)
    return _slots_are_summed_later(node.outputs[0])


def used_elsewhere(value: ir.Value, user: ir.Node | None) -> Mismatch:
    where = f"used by {describe(user)}" if user else "an output of the graph"
    reason = f"its inner value '{value.name}' is also {where}, and QMoE does not give it"
    return Mismatch(reason, "export without that use, or leave the layer in float with --exclude", user)


def _with_last_touches(found: Combine) -> Combine:
    """Take in the Squeeze of a kept or a column axis, the Transpose back to rows, and the Cast from a float32 sum."""
    last = found.nodes[-1]
    kept_axis = last.op_type == "MatMul" or (last.op_type == "ReduceSum" and attribute(last, "keepdims", 1))
    while not found.y.is_graph_output() and len(found.y.consumers()) == 1:
        node = found.y.consumers()[0]
        inside = node.graph is last.graph and operand(node, 0) is found.y
        drops_an_axis = keeps_order(node) and (kept_axis or node.op_type == "Squeeze" or width(found.y) == 1)
        makes_rows = swaps_tokens_and_features(node) and width(found.y) is None
        if not inside or not (keeps_values(node) or drops_an_axis or makes_rows):
            break
        kept_axis = kept_axis and keeps_values(node)
        found = found._replace(y=node.outputs[0], nodes=(*found.nodes, node))
    return found
