"""The nodes that a rewrite replaces, and the check that the rules have accounted for them.

Values that carry x or the mixing weights may pass only through nodes that a rule has named: products,
the activation, and moves and sums that are linear. All other nodes must compute indices or shapes.
So what is left for the proof to test is wiring, which random inputs do test.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Mapping

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import constant, filling, stored
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.nodes import MEASURES, contents_read, describe, op_of, operand
from onnx_qmoe.rules.graph.plumbing import INDEX_OPS
from onnx_qmoe.rules.graph.products import Operand, Product
from onnx_qmoe.rules.graph.shapes import Dims, dims, dtype_of
from onnx_qmoe.rules.graph.weights import is_static
from onnx_qmoe.rules.moe.combine import KEEP_INSIDE, used_elsewhere

_LONGEST_DETOUR = 12  # nodes between the region and a Shape of one of its values


@dataclasses.dataclass(frozen=True, eq=False)
class Region:
    nodes: tuple[ir.Node, ...]  # in an order that depends on the wiring alone
    inputs: tuple[ir.Value, ...]  # x first
    measured: tuple[ir.Value, ...]  # outside values of which only the shape is used
    products: Mapping[ir.Node, Product]
    operands: Mapping[tuple[ir.Node, int], Operand]  # the weights and biases, by the input that they feed
    feature_cuts: Collection[ir.Node]  # the nodes that separate gate from up
    dims: Mapping[ir.Value, Dims | None]  # of the inputs and the measured values
    dtypes: Mapping[ir.Value, ir.DataType | None]


def is_literal(value: ir.Value) -> bool:
    """Whether the miniature holds the value as a constant."""
    return stored(value) is not None or (constant(value) is not None and op_of(value.producer()) != "CastLike")


class _Walk:
    def __init__(self, inputs: Iterable[ir.Value], fed: Mapping[tuple[ir.Node, int], Operand]) -> None:
        self.inputs, self.fed = dict.fromkeys(inputs), fed
        self.nodes: dict[ir.Node, None] = {}
        self.measured: dict[ir.Value, None] = {}

    def sources(self, node: ir.Node) -> list[ir.Value]:
        found = []
        for index, value in enumerate(contents_read(node)):
            if (node, index) in self.fed:
                value = self.fed[node, index].selector
            if value is not None and value not in self.inputs and not is_literal(value):
                found.append(value)
        return found

    def comes_from_inside(self, value: ir.Value, named: Collection[ir.Node], depth: int = _LONGEST_DETOUR) -> bool:
        node = value.producer()
        if node in named or node in self.nodes or op_of(node) in MEASURES:
            return True
        if node is None or not depth or op_of(node) not in INDEX_OPS:
            return False
        return all(self.comes_from_inside(source, named, depth - 1) for source in self.sources(node))

    def is_only_measured(self, value: ir.Value, named: Collection[ir.Node]) -> bool:
        if value in self.inputs or constant(value) is not None:
            return False
        return is_static(value) or not self.comes_from_inside(value, named)

    def collect(self, y: ir.Value, named: Collection[ir.Node]) -> None:
        """Depth first, without recursion: a sum over 512 experts is 512 nodes deep."""
        stack: list[tuple[ir.Value, bool]] = [(y, False)]
        while stack:
            value, expanded = stack.pop()
            node = value.producer()
            if node in self.nodes:
                continue
            if node is None or not (node in named or op_of(node) in INDEX_OPS):
                what = describe(node) if node else f"the input '{value.name}'"
                raise Mismatch(f"{what} takes part in it, besides the router and the experts", KEEP_INSIDE, node)
            if expanded:
                self.nodes[node] = None
                continue
            stack.append((value, True))
            if node.op_type in MEASURES and self.is_only_measured(operand(node, 0), named):
                self.measured[operand(node, 0)] = None
            else:
                stack += [(source, False) for source in self.sources(node)[::-1] if source.producer() not in self.nodes]


def region_of(
    y: ir.Value,
    inputs: list[ir.Value],
    carriers: list[ir.Value],
    named: set[ir.Node],
    products: Mapping[ir.Node, Product],
    fed: Mapping[tuple[ir.Node, int], Operand],
    feature_cuts: Collection[ir.Node],
) -> Region:
    """`carriers` are the inputs that hold real numbers; `named` are the nodes that the rules account for."""
    walk = _Walk(inputs, fed)
    walk.collect(y, named)
    carrying = set(carriers)
    inner: set[ir.Value] = set()
    for node in walk.nodes:
        contents = contents_read(node)
        if node in products or not inner.isdisjoint(contents):
            inner.update(node.outputs)
        if node.op_type not in MEASURES and not carrying.isdisjoint(contents):
            if node not in named and not _tests_for_zero(node):
                raise Mismatch(f"{describe(node)} is not part of any expert's computation", KEEP_INSIDE, node)
            if dtype_of(node.outputs[0]) != ir.DataType.BOOL and node.op_type != "NonZero":
                carrying.update(node.outputs)
    _check_nothing_leaks([value for node in walk.nodes for value in node.outputs if value in inner], y, walk.nodes)
    outside = [*walk.inputs, *walk.measured]
    return Region(
        tuple(walk.nodes),
        tuple(walk.inputs),
        tuple(walk.measured),
        products,
        fed,
        feature_cuts,
        {value: dims(value) for value in outside},
        {value: dtype_of(value) for value in outside},
    )


def _tests_for_zero(node: ir.Node) -> bool:
    return node.op_type == "NonZero" or (node.op_type == "Greater" and filling(node.inputs[1]) == 0)


def _check_nothing_leaks(inner: list[ir.Value], y: ir.Value, nodes: Collection[ir.Node]) -> None:
    for value in inner:
        if value is y:
            continue
        if value.is_graph_output():
            raise used_elsewhere(value, None)
        for user in value.consumers():
            if user not in nodes and _matters(user):
                raise used_elsewhere(value, user)


def _matters(node: ir.Node) -> bool:
    """Whether anything uses the node; unoptimized exports leave dead ones."""
    pending, seen = [node], {node}
    while pending and len(seen) < 4 * _LONGEST_DETOUR:
        outputs = pending.pop().outputs
        if any(value.is_graph_output() for value in outputs):
            return True
        pending += [user for value in outputs for user in value.consumers() if user not in seen]
        seen.update(pending)
    return bool(pending)
