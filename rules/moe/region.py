"""The nodes that a rewrite replaces, with the values that enter them."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import constant, fixed_tensor, is_overridable, overridden
from onnx_qmoe.rules.graph.inference import Dims
from onnx_qmoe.rules.graph.linears import LinearOp, Operand
from onnx_qmoe.rules.graph.mismatch import KEEP_INSIDE, Mismatch
from onnx_qmoe.rules.graph.nodes import contents_read, describe_source, op_of, operand, operands, values_behind
from onnx_qmoe.rules.graph.operators import INDEX_OPS, MEASURES
from onnx_qmoe.rules.graph.shapes import dims, dtype_of
from onnx_qmoe.rules.graph.walks import walk
from onnx_qmoe.rules.graph.weights import is_static
from onnx_qmoe.rules.moe.combine import used_elsewhere


class Input(NamedTuple):
    """What a value that enters a region holds, which says what a probe may put there."""

    role: Literal["x", "addend", "ids", "scores", "weights", "sparse weights", "inverted mask"]
    tail: tuple[int, ...]  # its axes after the tokens'


class Horizon(NamedTuple):
    """How far the probes must go to pass every step in a region's index arithmetic."""

    rows: int
    sweep: int  # each size up to this one needs a probe of its own
    node: ir.Node  # which makes the farthest step


@dataclasses.dataclass(frozen=True, eq=False)
class Region:
    nodes: tuple[ir.Node, ...]  # in an order that depends on the wiring alone
    inputs: Mapping[ir.Value, Input]  # x first
    measured: tuple[ir.Value, ...]  # outside values of which only the shape is used
    kept: Collection[ir.Node]  # those of the nodes that compute the weights, and stay in the graph
    linear_ops: Mapping[ir.Node, LinearOp]
    operands: Mapping[tuple[ir.Node, int], Operand]  # the weights and biases, by the input that they feed
    copies: Mapping[Hashable, Hashable]  # the keys of weights that are stored twice, with the first one's
    dims: Mapping[ir.Value, Dims | None]  # of the inputs and the measured values
    dtypes: Mapping[ir.Value, ir.DataType | None]
    horizon: Horizon | None = None


def is_literal(value: ir.Value) -> bool:
    """Whether the reduced subgraph holds the value as a constant."""
    return fixed_tensor(value) is not None or (constant(value) is not None and op_of(value.producer()) != "CastLike")


class _Collector:
    def __init__(
        self, inputs: Iterable[ir.Value], fed: Mapping[tuple[ir.Node, int], Operand], named: Collection[ir.Node]
    ) -> None:
        self.inputs, self.fed, self.named = dict.fromkeys(inputs), fed, named
        self.nodes: dict[ir.Node, None] = {}
        self.measured: dict[ir.Value, None] = {}

    def sources(self, node: ir.Node) -> list[ir.Value]:
        found = []
        for index, value in enumerate(contents_read(node)):
            if (node, index) in self.fed:
                value = self.fed[node, index].selector
            if value is None or value in self.inputs:
                continue
            if value.producer() in self.named or not is_literal(value):
                found.append(value)
        return found

    def comes_from_inside(self, value: ir.Value) -> bool:
        """Whether index operators alone lead from the region, or from sizes, to the value."""
        producers = (each.producer() for each in values_behind([value], self._detour_from))
        return all(self._is_inside(node) or op_of(node) in INDEX_OPS for node in producers)

    def _is_inside(self, node: ir.Node | None) -> bool:
        return node in self.named or node in self.nodes or op_of(node) in MEASURES

    def _detour_from(self, node: ir.Node) -> list[ir.Value]:
        if self._is_inside(node):
            return []
        return self.sources(node)

    def is_only_measured(self, value: ir.Value) -> bool:
        if value in self.inputs or constant(value) is not None:
            return False
        return is_static(value) or not self.comes_from_inside(value)

    def collect(self, y: ir.Value) -> None:
        """Add the nodes behind y, each after those that it reads."""
        stack: list[tuple[ir.Value, bool]] = [(y, False)]
        while stack:
            value, expanded = stack.pop()
            node = value.producer()
            if node in self.nodes:
                continue
            if node is None or not (node in self.named or op_of(node) in INDEX_OPS):
                raise _stranger(value, node)
            if expanded:
                self.nodes[node] = None
                continue
            stack.append((value, True))
            if node.op_type in MEASURES and self.is_only_measured(operand(node, 0)):
                self.measured[operand(node, 0)] = None
            else:
                stack += [(source, False) for source in self.sources(node)[::-1] if source.producer() not in self.nodes]


def region_of(
    ends: Sequence[ir.Value],
    inputs: Mapping[ir.Value, Input],
    named: set[ir.Node],
    kept: set[ir.Node],
    linear_ops: Mapping[ir.Node, LinearOp],
    fed: Mapping[tuple[ir.Node, int], Operand],
    copies: Mapping[Hashable, Hashable],
) -> Region:
    """Collect the nodes from y, the first of the `ends`, back to the inputs. The rules account for the `named`."""
    collector = _Collector(inputs, fed, named | kept)
    for end in ends:
        if end not in inputs and not is_literal(end):
            collector.collect(end)
    inner: dict[ir.Value | None, None] = {}
    for node in collector.nodes:
        if node in linear_ops or not inner.keys().isdisjoint(contents_read(node)):
            inner.update(dict.fromkeys(node.outputs))
            if node in kept:  # it would keep the float experts alive
                raise used_elsewhere(next(value for value in operands(node) if value in inner), node)
    _check_nothing_leaks(filter(None, inner), ends[0], collector.nodes)
    outside = [*inputs, *collector.measured]
    return Region(
        tuple(collector.nodes),
        inputs,
        tuple(collector.measured),
        kept,
        linear_ops,
        fed,
        copies,
        {value: dims(value) for value in outside},
        {value: dtype_of(value) for value in outside},
    )


def _stranger(value: ir.Value, node: ir.Node | None) -> Mismatch:
    if is_overridable(value):
        return overridden(value)
    return Mismatch(f"{describe_source(value)} takes part in it, besides the router and the experts", KEEP_INSIDE, node)


def _check_nothing_leaks(inner: Iterable[ir.Value], y: ir.Value, nodes: Collection[ir.Node]) -> None:
    for value in inner:
        if value is y:
            continue
        if value.is_graph_output():
            raise used_elsewhere(value, None)
        for user, _ in value.uses():
            if user not in nodes and _matters(user):
                raise used_elsewhere(value, user)


def _matters(node: ir.Node) -> bool:
    """Whether anything uses the node; unoptimized exports leave dead ones."""
    later = walk(node.outputs, lambda value: [result for user in value.consumers() for result in user.outputs])
    return any(value.is_graph_output() for value in later)
