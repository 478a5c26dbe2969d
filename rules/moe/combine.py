"""From the experts' outputs forward to their weighted sum."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import axes_of, splat_value
from onnx_qmoe.rules.graph.mismatch import KEEP_INSIDE, Mismatch
from onnx_qmoe.rules.graph.nodes import (
    CUTS,
    GATHERS,
    SCATTERS,
    attribute,
    describe,
    memoized,
    op_of,
    operand,
    operands,
    positions,
    producer_of,
    readers,
)
from onnx_qmoe.rules.graph.plumbing import (
    is_no_op,
    keeps_order,
    only_moves,
    picked_from,
    picked_index,
    row_origins,
    swaps_tokens_and_features,
    through_moves,
)
from onnx_qmoe.rules.graph.products import mixes_computed_values
from onnx_qmoe.rules.graph.shapes import dims, keeps_values, size_along, width
from onnx_qmoe.rules.moe.routing import Term, Test
from onnx_qmoe.rules.moe.unfusing import FusedSum, hides_a_sum
from onnx_qmoe.rules.moe.weighting import weighting_of

_ADDEND = 1  # in a set of branches, as bits: a term that comes from no expert


class Step(NamedTuple):
    """A node that is linear in the experts' outputs."""

    sums: bool = False
    terms: Sequence[Term] = ()  # what it multiplies them by
    addends: Sequence[ir.Value] = ()  # other values that join the sum
    moves: bool = False


class Applied(NamedTuple):
    """A term that multiplies the outputs of some cores."""

    term: Term
    cores: int  # bit i + 1 stands for output i
    in_place: bool  # the outputs still have the shape that their cores gave them


class Combine(NamedTuple):
    y: ir.Value
    nodes: list[ir.Node]
    applied: list[Applied]
    addends: list[ir.Value]
    overwritten: list[ir.Value]  # values whose rows the experts' outputs replace


class FirstSteps(NamedTuple):
    """What happens to one core's output before it joins a sum."""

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
        addends = [value for value in inputs[::2] if value not in stream]
        return Step(sums=not addends or attribute(node, "reduction") == "add", addends=addends, moves=True)
    if op == "Where" and inputs[0] not in stream:
        test: Test = "nonzero" if inputs[1] in stream else "zero"
        return Step(sums=len(others) == 1, terms=[Term(inputs[0], test)], addends=others[1:])
    return None


def _next_step(value: ir.Value) -> tuple[ir.Node, Step] | None:
    """Any other reader is for `combine_of` to object to, by name."""
    for node in readers(value):
        step = step_of(node, (value,))
        if step is not None:
            return node, step
    return None


@memoized
def first_steps(output: ir.Value) -> FirstSteps:
    found = FirstSteps([], None, [])
    while following := _next_step(output):
        node, step = following
        found.terms.extend(step.terms)
        if node.op_type == "Concat" and len(node.inputs) > 1:
            found = found._replace(place=node.inputs.index(output))
        if node.op_type in GATHERS:
            found.gathers.append(node)
        if step.sums:
            break
        output = node.outputs[0]
    return found


class _Walk:
    """Follows the outputs in the graph's order."""

    def __init__(self, outputs: Sequence[ir.Value]) -> None:
        graph = outputs[0].graph
        assert isinstance(graph, ir.Graph)
        self.order = positions(graph)
        self.cores: dict[ir.Value, int] = {}  # which of them each value holds, as bits
        self.moved: set[ir.Value] = set()
        self.waiting: dict[ir.Value, list[ir.Node]] = {}
        self.queue: list[tuple[int, ir.Node]] = []
        self.found = Combine(outputs[0], [], [], [], [])
        for index, output in enumerate(outputs):
            self.enter(output, 2 << index)

    def enter(self, value: ir.Value, cores: int) -> None:
        self.cores[value] = cores
        users = [node for node in readers(value) if not _is_only_measured(node)]
        if users:
            self.waiting[value] = users
        for node in users:
            if node in self.order:
                heapq.heappush(self.queue, (self.order[node], node))

    def take(self, node: ir.Node, step: Step) -> int:
        """Account for the node, and say which cores its result holds."""
        found, held, moved = self.found, 0, step.moves
        for value in operands(node):
            held |= self.cores.get(value, 0)
            moved = moved or value in self.moved
            if node in self.waiting.get(value, ()):
                self.waiting[value].remove(node)
                if not self.waiting[value]:
                    del self.waiting[value]
        found.nodes.append(node)
        if step.terms:
            self._apply(node, step, held, not moved)
        if moved:
            self.moved.update(node.outputs)
        overwrites = not step.sums and not held & _ADDEND
        for addend in (addend for addend in step.addends if splat_value(addend) != 0):
            held |= _ADDEND
            if overwrites:
                found.overwritten.append(addend)
            else:
                self._add(addend)
        return held

    def _apply(self, node: ir.Node, step: Step, held: int, in_place: bool) -> None:
        terms = step.terms
        if node.op_type == "Where" and step.sums:  # it chooses between the sum so far and the sum with one more
            chosen, other = (self.cores[operand(node, index)] for index in (1, 2))
            held, negated = chosen & ~other, Term(operand(node, 0), "zero")
            if not held or (weighting_of(negated).masks and not weighting_of(terms[0]).masks):
                held, terms = other & ~chosen, [negated]
        if held & _ADDEND and all(splat_value(addend) == 0 for addend in step.addends):
            raise Mismatch(f"{describe(node)} weights another term along with the experts' outputs", KEEP_INSIDE, node)
        self.found.applied.extend(Applied(term, held, in_place) for term in terms)

    def _add(self, addend: ir.Value) -> None:
        # `total[rows] += output` reads some rows of a term that the scatter then brings in whole.
        gather = producer_of(addend, *GATHERS)
        if gather is not None and row_origins(gather):
            self.found.nodes.insert(-1, gather)
        elif addend not in self.found.addends:
            self.found.addends.append(addend)


def _is_only_measured(node: ir.Node) -> bool:
    """A trace cuts the running sum only to take the shape of the piece."""
    return node.op_type == "Slice" and not readers(node.outputs[0]) and not node.outputs[0].is_graph_output()


def combine_of(outputs: Sequence[ir.Value], in_slots: bool) -> Combine:
    """Follow the outputs until they have become one sum. `in_slots`: a token may have a row for each of its experts."""
    walk = _Walk(outputs)
    ordered: Combine | None = None  # with one expert a token, putting the rows back in order is all there is to do
    while walk.queue:
        _, node = heapq.heappop(walk.queue)
        found = walk.found
        if found.nodes and node is found.nodes[-1]:
            continue
        step = step_of(node, walk.cores)
        if step is None:
            if (ordered is None or in_slots) and hides_a_sum(node, walk.cores):
                raise FusedSum(node)
            if ordered is not None:
                break
            raise _not_a_sum(node, walk)
        held, y = walk.take(node, step), node.outputs[0]
        if not walk.waiting:
            if step.sums and not (in_slots and not held & _ADDEND and _slots_are_summed_later(y)):
                return _with_last_touches(found._replace(y=y))
            if step.sums or node.op_type in GATHERS | SCATTERS or (ordered and keeps_order(node)):
                ordered = Combine(y, list(found.nodes), list(found.applied), list(found.addends), found.overwritten)
        for value in node.outputs:
            walk.enter(value, held)
    if ordered is None:
        raise Mismatch("its experts' outputs are never summed into one value", KEEP_INSIDE, outputs[0].producer())
    return ordered


def _slots_are_summed_later(value: ir.Value) -> bool:
    """Whether this is only a buffer with a row for each slot."""
    while not value.is_graph_output():
        users = [node for node in readers(value) if not _is_only_measured(node)]
        if len(users) > 1:
            return all(picked_index(node.outputs[0]) is not None and size_along(*picked_from(node)) for node in users)
        step = step_of(users[0], (value,)) if users else None
        if step is None or users[0].op_type in ("Add", "Sum", "Concat"):
            return False
        if users[0].op_type == "ReduceSum":
            return all(size_along(value, axis) or not dims(value) for axis in axes_of(users[0]) or [0])
        if users[0].op_type in GATHERS | SCATTERS:
            return bool(row_origins(users[0]))
        if step.sums:
            return any(_has_slots(term.value) for term in step.terms)
        value = users[0].outputs[0]
    return False


def _has_slots(weights: ir.Value) -> bool:
    return width(through_moves(weights, [])) is not None or not dims(weights)


def _not_a_sum(node: ir.Node, walk: _Walk) -> Mismatch:
    oldest = next(iter(walk.waiting))
    if len(readers(oldest)) > 1:
        return used_elsewhere(oldest, min(walk.waiting[oldest], key=describe))
    return Mismatch(f"{describe(node)} changes the experts' outputs before they are summed", KEEP_INSIDE, node)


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
        found = found._replace(y=node.outputs[0], nodes=[*found.nodes, node])
    return found
