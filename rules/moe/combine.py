"""From the experts' outputs forward to their weighted sum."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import filling
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.nodes import (
    GATHERS,
    SCATTERS,
    attribute,
    describe,
    maker,
    op_of,
    operand,
    operands,
    positions,
    readers,
)
from onnx_qmoe.rules.graph.plumbing import index_origins, keeps_order, only_moves
from onnx_qmoe.rules.graph.shapes import keeps_values

KEEP_INSIDE = "remove that node from the model, or leave the layer in float with --exclude"


class Step(NamedTuple):
    """A node that is linear in the experts' outputs."""

    sums: bool = False
    factors: Sequence[ir.Value] = ()
    terms: Sequence[ir.Value] = ()  # other values that join the sum


class Combine(NamedTuple):
    y: ir.Value
    nodes: list[ir.Node]
    factors: list[ir.Value]
    addends: list[ir.Value]


def step_of(node: ir.Node, stream: Collection[ir.Value]) -> Step | None:
    """What the node does to those of its inputs that come from the experts."""
    op, inputs = op_of(node), operands(node)
    others = [value for value in inputs if value not in stream]
    if op in ("Add", "Sum"):
        return Step(sums=True, terms=others)
    if op in ("Mul", "MatMul", "Einsum") and len(others) == len(inputs) - 1:
        return Step(sums=op != "Mul", factors=others)
    if (only_moves(node) or op in GATHERS or op in ("Slice", "Split", "ReduceSum")) and others == inputs[1:]:
        return Step(sums=op == "ReduceSum")
    if op == "Concat":
        return Step()
    if op in SCATTERS and inputs[1] not in stream and attribute(node, "reduction", "none") in ("none", "add"):
        terms = [value for value in inputs[::2] if value not in stream]
        return Step(sums=not terms or attribute(node, "reduction") == "add", terms=terms)
    if op == "Where" and inputs[0] not in stream:
        return Step(sums=len(others) == 1, factors=inputs[:1], terms=others[1:])
    return None


def _next_step(value: ir.Value) -> tuple[ir.Node, Step] | None:
    """Any other reader is for `combine_of` to object to, by name."""
    for node in readers(value):
        step = step_of(node, {value})
        if step is not None:
            return node, step
    return None


def first_steps(output: ir.Value) -> tuple[list[ir.Value], int | None]:
    """What multiplies one core's output before it joins a sum, and its place in a Concat on the way."""
    factors: list[ir.Value] = []
    value, place = output, None
    while found := _next_step(value):
        node, step = found
        factors += step.factors
        if node.op_type == "Concat" and len(node.inputs) > 1:
            place = node.inputs.index(value)
        if step.sums:
            break
        value = node.outputs[0]
    return factors, place


def combine_of(outputs: Sequence[ir.Value]) -> Combine:
    """Follow the outputs in the graph's order until they have become one sum."""
    graph = outputs[0].graph
    assert isinstance(graph, ir.Graph)
    order = positions(graph)
    stream: set[ir.Value] = set()
    waiting: dict[ir.Value, set[ir.Node]] = {}
    queue: list[tuple[int, ir.Node]] = []
    found = Combine(outputs[0], [], [], [])

    def enter(value: ir.Value) -> None:
        stream.add(value)
        for node in readers(value):
            waiting.setdefault(value, set()).add(node)
            if node in order:
                heapq.heappush(queue, (order[node], node))

    for output in outputs:
        enter(output)
    while queue:
        _, node = heapq.heappop(queue)
        if found.nodes and node is found.nodes[-1]:
            continue
        step = step_of(node, stream)
        if step is None:
            raise _not_a_sum(node, waiting)
        found.nodes.append(node)
        found.factors.extend(step.factors)
        for term in (term for term in step.terms if filling(term) != 0):
            # `total[rows] += output` reads some rows of a term that the scatter then brings in whole.
            gather = maker(term, *GATHERS)
            if gather is not None and index_origins(operand(gather, 1)):
                found.nodes.insert(-1, gather)
            else:
                found.addends.append(term)
        for value in set(operands(node)) & waiting.keys():
            waiting[value].discard(node)
            if not waiting[value]:
                del waiting[value]
        if step.sums and not waiting:
            return _with_last_touches(found._replace(y=node.outputs[0]))
        for value in node.outputs:
            enter(value)
    raise Mismatch("its experts' outputs are never summed into one value", KEEP_INSIDE, outputs[0].producer())


def _not_a_sum(node: ir.Node, waiting: dict[ir.Value, set[ir.Node]]) -> Mismatch:
    oldest = next(iter(waiting))
    if len(readers(oldest)) > 1:
        return used_elsewhere(oldest, min(waiting[oldest], key=describe))
    return Mismatch(f"{describe(node)} changes the experts' outputs before they are summed", KEEP_INSIDE, node)


def used_elsewhere(value: ir.Value, user: ir.Node | None) -> Mismatch:
    where = f"used by {describe(user)}" if user else "an output of the graph"
    reason = f"its inner value '{value.name}' is also {where}, and QMoE does not give it"
    return Mismatch(reason, "export without that use, or leave the layer in float with --exclude", user)


def _with_last_touches(found: Combine) -> Combine:
    """Take in the Squeeze of a summed axis that was kept, and the Cast back from a float32 sum."""
    last = found.nodes[-1]
    kept_axis = last.op_type == "MatMul" or (last.op_type == "ReduceSum" and attribute(last, "keepdims", 1))
    while not found.y.is_graph_output() and len(found.y.consumers()) == 1:
        node = found.y.consumers()[0]
        inside = node.graph is last.graph and operand(node, 0) is found.y
        if not inside or not (keeps_values(node) or (kept_axis and keeps_order(node))):
            break
        kept_axis = kept_axis and keeps_values(node)
        found = found._replace(y=node.outputs[0], nodes=[*found.nodes, node])
    return found
