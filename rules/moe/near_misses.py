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
from onnx_qmoe.rules.graph.linears import LinearOp, linear_of, operand_of
from onnx_qmoe.rules.graph.nodes import attribute, axis_of, data_inputs, op_of, operand, operands, readers, subgraphs_of
from onnx_qmoe.rules.graph.operators import INDEX_OPS, LINEAR_OPS, MEASURES
from onnx_qmoe.rules.graph.shapes import dims, size_along, width
from onnx_qmoe.rules.graph.walks import NEARBY, walk
from onnx_qmoe.rules.graph.weights import is_static
from onnx_qmoe.rules.moe.traces import unread_choice
from onnx_qmoe.rules.normalize.moves import through_moves
from onnx_qmoe.rules.normalize.row_indices import is_positional

CHOOSERS = ("TopK", "ArgMax", "Softmax", "Sigmoid")
_SOFT = ("Softmax", "Sigmoid")
_MOST_CLASSES = 4096
_MOST_SOFT_CLASSES = 128  # a wider sigmoid is an activation
_MOST_JOINS = 8


class NearMiss(NamedTuple):
    """A router that no layer explains, and the weights that its result meets."""

    router: ir.Node  # one of the CHOOSERS
    classes: int
    nodes: list[ir.Node]  # from the router and the layer's input to where they have become one value, in order
    weights: dict[ir.Node, ir.Value]  # the stored matrix or stack of each node that has one
    depths: dict[ir.Node | None, int]  # how many of those lie in a row up to each node

    @property
    def linear_ops(self) -> list[LinearOp]:
        return list(filter(None, (linear_of(node.outputs[0]) for node in self.weights)))

    @property
    def is_soft(self) -> bool:
        return self.router.op_type in _SOFT

    @property
    def is_linear(self) -> bool:
        """Whether neither an activation nor other weights follow the weights."""
        later = [node for node in self.nodes if self.depths[node]]
        return all(self.depths[node] == 1 and op_of(node) in INDEX_OPS | LINEAR_OPS for node in later)


def _multiplies_matrices(node: ir.Node) -> bool:
    """Whether this is a MatMul, a Gemm, a Conv or an Einsum, or any of their fused and quantized kin."""
    return any(word in node.op_type for word in ("MatMul", "Gemm", "Conv", "Einsum"))


def weights_of(node: ir.Node) -> ir.Value | None:
    if not _multiplies_matrices(node):
        return None
    if node.op_type == "MatMulBnb4":  # its codes are one flat row
        return operand(node, 1)
    for value in operands(node):
        stored_part = operand_of(value) or operand_of(through_moves(value))
        if stored_part is not None and len(_matrix_shape(node, stored_part.anchor)) > 1:
            return stored_part.anchor
    return None


def _matrix_shape(node: ir.Node, anchor: ir.Value) -> Dims:
    """The shape of the node's weights. An operator on packed codes has it in its attributes."""
    if attribute(node, "N") and attribute(node, "K"):
        return attribute(node, "N"), attribute(node, "K")
    return dims(anchor) or ()


def near_misses(nodes: Sequence[ir.Node], choosers: Sequence[ir.Node]) -> Iterator[NearMiss]:
    """Yield a near miss for each router that has experts. `choosers` are the CHOOSERS that no layer explains."""
    by_gate: dict[ir.Node, list[ir.Node]] = {}
    for node in choosers:
        if _is_activation(node) or not 1 < (_classes(node) or 0) <= _MOST_CLASSES:
            continue
        gate = _gate_of(node)
        if gate is not None:
            by_gate.setdefault(gate, []).append(node)
    if not by_gate:
        return
    search = _Search(nodes, {gate for gate, routers in by_gate.items() if routers[0].op_type != "Sigmoid"})
    for gate, routers in by_gate.items():
        found = search.around(gate, routers)
        if found is not None:
            yield found


def _is_activation(node: ir.Node) -> bool:
    """Whether this is a Sigmoid that is part of a SiLU, or too wide to be a router."""
    if node.op_type != "Sigmoid":
        return False
    is_silu = any(user.op_type == "Mul" and node.inputs[0] in user.inputs for user in readers(node.outputs[0]))
    return is_silu or (_classes(node) or 0) > _MOST_SOFT_CLASSES


def _classes(router: ir.Node) -> int | None:
    scores = operand(router, 0)
    if router.op_type == "Sigmoid":
        return width(scores) if width(scores) != 1 else size_along(scores, 1)
    return size_along(scores, axis_of(router))


def _ancestors(node: ir.Node) -> Iterator[ir.Node]:
    """Yield the node and those shortly before it, the nearest first."""
    found = [node]
    for each in found:
        if len(found) < NEARBY and each.op_type not in MEASURES:
            sources = [value.producer() for value in data_inputs(each) if not is_static(value)]
            found += [source for source in dict.fromkeys(sources) if source is not None and source not in found]
        yield each


def _gate_of(router: ir.Node) -> ir.Node | None:
    """The linear operator that gives the router's scores. An attention's scores come from no weights."""
    for node in _ancestors(router):
        if weights_of(node):
            return node
        if _multiplies_matrices(node):
            break
    return None


class _Search:
    def __init__(self, nodes: Sequence[ir.Node], gates: Collection[ir.Node]) -> None:
        self._gates = gates
        self._order = {node: position for position, node in enumerate(nodes)}
        self._owners = {graph: node for node in nodes if node.attributes.data for graph in subgraphs_of(node)}

    def around(self, gate: ir.Node, routers: Sequence[ir.Node]) -> NearMiss | None:
        before = set(_ancestors(gate))
        inside: set[ir.Node] = set()
        router = max(routers, key=lambda node: (_classes(node), node.op_type not in _SOFT))
        for joined in itertools.islice(self._joins(gate, routers), _MOST_JOINS):
            inside.update(_between(before | inside, joined))
            nodes = sorted(inside, key=self._order.__getitem__)
            weights = {node: anchor for node in nodes for anchor in [weights_of(node)] if anchor is not None}
            found = NearMiss(router, _classes(router) or 0, nodes, weights, _depths(nodes, weights))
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


def _between(before: Collection[ir.Node], last: ir.Node) -> list[ir.Node]:
    """The nodes from `last` back to those `before`, with their subgraphs."""

    def is_inside(node: ir.Node) -> bool:
        return node not in before and node.op_type not in MEASURES

    def step(node: ir.Node) -> list[ir.Node | None]:
        if not is_inside(node):
            return []
        return [*(value.producer() for value in operands(node)), *itertools.chain(*subgraphs_of(node))]

    return list(filter(is_inside, walk([last], step)))


def _depths(nodes: Sequence[ir.Node], weighted: Collection[ir.Node]) -> dict[ir.Node | None, int]:
    depths: dict[ir.Node | None, int] = {}
    for node in nodes:
        depths[node] = max((depths.get(value.producer(), 0) for value in data_inputs(node)), default=0)
        if node in weighted:
            depths[node] += 1
    return depths


def _is_data(value: ir.Value) -> bool:
    return constant(value) is None and splat_value(value) is None and not is_positional(value)


def blender_of(found: NearMiss) -> ir.Node | None:
    """The node that averages the experts' matrices by the router's weights, if a later one multiplies by the result."""
    users = [node for node in found.nodes if _multiplies_matrices(node) and node not in found.weights]
    for source in (through_moves(value).producer() for node in users for value in operands(node)):
        if source is None or source not in found.weights:
            continue
        if size_along(found.weights[source], 0) == found.classes and _reads(source, found.router):
            return source
    return None


def _reads(node: ir.Node, router: ir.Node) -> bool:
    return any(through_moves(value).producer() is router for value in operands(node))


def _has_experts(found: NearMiss) -> bool:
    """Whether the weights come in as many copies as the router has classes. A trace may have dropped some."""
    shapes, classes = list(itertools.starmap(_matrix_shape, found.weights.items())), found.classes
    side_by_side = max(Counter(zip(shapes, map(found.depths.get, found.weights), strict=True)).values(), default=0)
    stacks = [shape for shape in shapes if len(shape) == 3 and shape[0] == classes]
    if len(shapes) < 2:
        return bool(stacks) and found.is_linear and not found.is_soft
    unread = unread_choice(found.nodes)
    if unread is not None and (unread is found.router or _reads(unread, found.router)):
        return True
    if found.is_soft:
        return len(stacks) > 1 or side_by_side >= classes
    wide = [shape for shape in shapes if any(size and size > classes and not size % classes for size in shape)]
    is_one_wide_mlp = found.router.op_type == "TopK" and len(wide) == len(shapes) <= 3
    return bool(stacks) or is_one_wide_mlp or side_by_side >= max(2, classes // 4)
