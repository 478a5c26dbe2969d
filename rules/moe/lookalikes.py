"""Finds what looks like an MoE layer by its outline alone: a router whose result meets several like weights."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import constant, splat_value
from onnx_qmoe.rules.graph.inference import Dims
from onnx_qmoe.rules.graph.nodes import (
    MEASURES,
    attribute,
    axis_of,
    data_inputs,
    op_of,
    operand,
    operands,
    readers,
    subgraphs_of,
)
from onnx_qmoe.rules.graph.plumbing import INDEX_OPS, index_origins, through_moves
from onnx_qmoe.rules.graph.products import PRODUCTS, operand_of
from onnx_qmoe.rules.graph.shapes import dims, size_along, width
from onnx_qmoe.rules.graph.weights import is_static
from onnx_qmoe.rules.moe.traces import unread_choice

CHOOSERS = ("TopK", "ArgMax", "Softmax", "Sigmoid")
_SOFT = ("Softmax", "Sigmoid")
_WEIGHTED = ("MatMul", "Gemm", "Conv", "Einsum")  # and their fused and quantized kin
_NEAR = 48  # nodes between a router's product and its choice, or its input and the experts'
_MOST_CLASSES = 4096
_MOST_SOFT_CLASSES = 128  # a wider sigmoid is an activation
_MOST_JOINS = 8


class Lookalike(NamedTuple):
    router: ir.Node  # one of the CHOOSERS
    classes: int
    nodes: list[ir.Node]  # from the router and the layer's input to where they have become one value, in order
    weights: dict[ir.Node, ir.Value]  # the stored matrix or stack of each node that has one
    depths: dict[ir.Node | None, int]  # how many of those lie in a row up to each node

    @property
    def is_soft(self) -> bool:
        return self.router.op_type in _SOFT

    @property
    def is_linear(self) -> bool:
        """Whether neither an activation nor other weights follow the weights."""
        later = [node for node in self.nodes if self.depths[node]]
        return all(self.depths[node] == 1 and op_of(node) in INDEX_OPS | PRODUCTS for node in later)


def weights_of(node: ir.Node) -> ir.Value | None:
    if not any(word in node.op_type for word in _WEIGHTED):
        return None
    if node.op_type == "MatMulBnb4":  # its codes are one flat row
        return operand(node, 1)
    for value in operands(node):
        stored_part = operand_of(value) or operand_of(through_moves(value, []))
        if stored_part is not None and len(_matrix_shape(node, stored_part.anchor)) > 1:
            return stored_part.anchor
    return None


def _matrix_shape(node: ir.Node, anchor: ir.Value) -> Dims:
    """An operator on packed codes has it in its attributes."""
    if attribute(node, "N") and attribute(node, "K"):
        return attribute(node, "N"), attribute(node, "K")
    return dims(anchor) or ()


def lookalikes(nodes: Sequence[ir.Node], choosers: Sequence[ir.Node]) -> Iterator[Lookalike]:
    """`choosers` are the nodes of those operators that no accepted layer explains."""
    by_gate: dict[ir.Node, list[ir.Node]] = {}
    for node in choosers:
        most = _MOST_SOFT_CLASSES if node.op_type == "Sigmoid" else _MOST_CLASSES
        gate = None if _is_silu(node) else _gate_of(node)
        if gate is not None and 1 < (_classes(node) or 0) <= most:
            by_gate.setdefault(gate, []).append(node)
    if not by_gate:
        return
    search = _Search(nodes, {gate for gate, routers in by_gate.items() if routers[0].op_type != "Sigmoid"})
    for gate, routers in by_gate.items():
        found = search.around(gate, routers)
        if found is not None:
            yield found


def _is_silu(node: ir.Node) -> bool:
    users = readers(node.outputs[0])
    return node.op_type == "Sigmoid" and any(user.op_type == "Mul" and node.inputs[0] in user.inputs for user in users)


def _classes(router: ir.Node) -> int | None:
    scores = operand(router, 0)
    if router.op_type == "Sigmoid":
        return width(scores) if width(scores) != 1 else size_along(scores, 1)
    return size_along(scores, axis_of(router))


def _ancestors(node: ir.Node) -> Iterator[ir.Node]:
    """The nearest first."""
    found = [node]
    for each in found:
        if len(found) < _NEAR and each.op_type not in MEASURES:
            sources = [value.producer() for value in data_inputs(each) if value is not None and not is_static(value)]
            found += [source for source in dict.fromkeys(sources) if source is not None and source not in found]
        yield each


def _gate_of(router: ir.Node) -> ir.Node | None:
    """The product that gives the router's scores. An attention's has no weights."""
    for node in _ancestors(router):
        if any(word in node.op_type for word in _WEIGHTED):
            return node if weights_of(node) else None
    return None


class _Search:
    def __init__(self, nodes: Sequence[ir.Node], gates: Collection[ir.Node]) -> None:
        self._gates = gates
        self._order = {node: position for position, node in enumerate(nodes)}
        self._owners = {graph: node for node in nodes if node.attributes.data for graph in subgraphs_of(node)}

    def around(self, gate: ir.Node, routers: Sequence[ir.Node]) -> Lookalike | None:
        before = set(_ancestors(gate))
        inside: set[ir.Node] = set()
        router = max(routers, key=lambda node: (_classes(node), node.op_type not in _SOFT))
        for joined in itertools.islice(self._joins(gate, routers), _MOST_JOINS):
            self._collect(joined, before, inside)
            nodes = sorted(inside, key=self._order.__getitem__)
            weights = {node: anchor for node in nodes for anchor in [weights_of(node)] if anchor is not None}
            found = Lookalike(router, _classes(router) or 0, nodes, weights, _depths(nodes, weights))
            if _has_experts(found) or blender_of(found):
                return found
        return None

    def _in_graph_of(self, gate: ir.Node, node: ir.Node) -> ir.Node | None:
        """The node, or the If or Loop beside the gate that holds it."""
        while node.graph is not gate.graph:
            if node.graph not in self._owners:
                return None
            node = self._owners[node.graph]
        return node

    def _joins(self, gate: ir.Node, routers: Sequence[ir.Node]) -> Iterator[ir.Node]:
        """The nodes at which all that follows from the routers is one value, once it has met something else."""
        reached, queue = set(routers), sorted((self._order[node], node) for node in routers)
        has_met = False
        while queue:
            _, node = heapq.heappop(queue)
            if node in self._gates:
                return
            strangers = [value for value in operands(node) if value.producer() not in reached]
            has_met = has_met or bool(subgraphs_of(node)) or (node not in routers and any(map(_is_data, strangers)))
            if has_met and not queue:
                yield node
                has_met = False
            for reader in (reader for value in node.outputs for reader in readers(value)):
                following = self._in_graph_of(gate, reader)
                if following is not None and following not in reached:
                    reached.add(following)
                    heapq.heappush(queue, (self._order[following], following))

    def _collect(self, last: ir.Node, before: Collection[ir.Node], inside: set[ir.Node]) -> None:
        pending = [last]
        while pending:
            node = pending.pop()
            if node in inside or node in before or node.op_type in MEASURES:
                continue
            inside.add(node)
            pending += filter(None, (value.producer() for value in operands(node)))
            pending += [inner for graph in subgraphs_of(node) for inner in graph]


def _depths(nodes: Sequence[ir.Node], weighted: Collection[ir.Node]) -> dict[ir.Node | None, int]:
    depths: dict[ir.Node | None, int] = {}
    for node in nodes:
        depths[node] = max((depths.get(value.producer(), 0) for value in data_inputs(node) if value), default=0)
        depths[node] += node in weighted
    return depths


def _is_data(value: ir.Value) -> bool:
    return constant(value) is None and splat_value(value) is None and index_origins(value) != ()


def blender_of(found: Lookalike) -> ir.Node | None:
    """The product that averages the experts' matrices by the router's weights, if a later product uses the result."""
    for node in found.nodes:
        if any(word in node.op_type for word in _WEIGHTED) and node not in found.weights:
            for source in (through_moves(value, []).producer() for value in operands(node)):
                shape = dims(found.weights[source]) if source in found.weights else None
                if source is not None and shape and shape[0] == found.classes and _reads(source, found.router):
                    return source
    return None


def _reads(node: ir.Node, router: ir.Node) -> bool:
    return any(through_moves(value, []).producer() is router for value in operands(node))


def _has_experts(found: Lookalike) -> bool:
    """Whether the weights come in as many copies as the router has classes. A trace may have dropped some."""
    shapes, classes = list(itertools.starmap(_matrix_shape, found.weights.items())), found.classes
    side_by_side = max(Counter(zip(shapes, map(found.depths.get, found.weights), strict=True)).values(), default=0)
    stacks = sum(len(shape) == 3 and shape[0] == classes for shape in shapes)
    if len(shapes) < 2:
        return bool(stacks) and found.is_linear and not found.is_soft
    unread = unread_choice(found.nodes)
    if unread is not None and (unread is found.router or _reads(unread, found.router)):
        return True
    if found.is_soft:
        return stacks > 1 or side_by_side >= classes
    wide = [shape for shape in shapes if any(size and size > classes and not size % classes for size in shape)]
    is_one_wide_mlp = found.router.op_type == "TopK" and len(wide) == len(shapes) <= 3
    return bool(stacks) or is_one_wide_mlp or side_by_side >= max(2, classes // 4)
