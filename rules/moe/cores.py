"""The core that every form shares: product -> activation -> product, for one expert or for a stack of them."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import integers
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.nodes import (
    CUTS,
    GATHERS,
    MEASURES,
    describe,
    maker,
    memoized,
    op_of,
    operand,
    operands,
    optional_operand,
    readers,
)
from onnx_qmoe.rules.graph.plumbing import index_origins, only_moves, through_moves
from onnx_qmoe.rules.graph.products import PRODUCTS, Operand, Product, operand_of, product_of
from onnx_qmoe.rules.graph.weights import is_static
from onnx_qmoe.rules.moe.activations import Feed, match_activation
from onnx_qmoe.rules.moe.layer import Activation, Expert, Linear

_LARGEST_ACTIVATION = 48  # nodes


class Bias(NamedTuple):
    node: ir.Node
    slot: int  # which of the node's inputs it is
    operand: Operand


@dataclasses.dataclass(frozen=True, eq=False)
class Projection:
    """One product, or one an expert joined by Concat, with the bias that follows."""

    products: tuple[Product, ...]
    bias: Bias | None = None
    rows: slice | int | None = None  # an integer picks a half

    @property
    def biases(self) -> list[Bias]:
        own = [(product.node, product.bias and operand_of(product.bias)) for product in self.products]
        return [Bias(node, 2, found) for node, found in own if found] + ([self.bias] if self.bias else [])

    def linears(self) -> list[Linear]:
        matrices = [matrix for product in self.products for matrix in product.matrices]
        vectors = [vector for bias in self.biases for vector in bias.operand.vectors]
        node, height = self.products[0].node, matrices[0].shape[0]
        computed = any(product.bias is not None and not operand_of(product.bias) for product in self.products)
        if computed or (vectors and (len(vectors) != len(matrices) or vectors[0].shape != (height,))):
            raise Mismatch(
                f"what is added to {describe(node)} is not one bias vector an expert", "merge it into one bias", node
            )
        rows = self.rows if isinstance(self.rows, slice) else slice(None)
        if isinstance(self.rows, int):
            rows = slice(self.rows * height // 2, (self.rows + 1) * height // 2)
        return [Linear(matrix, vectors[e] if vectors else None, rows) for e, matrix in enumerate(matrices)]


@dataclasses.dataclass(frozen=True, eq=False)
class Core:
    gate: Projection | None
    up: Projection
    down: Projection
    activation: Activation | None  # None: not one that we know
    hidden: ir.Value  # the activation's result
    output: ir.Value
    nodes: tuple[ir.Node, ...]  # from the first products to the output

    @property
    def projections(self) -> tuple[Projection, ...]:
        return (self.up, self.down) if self.gate is None else (self.gate, self.up, self.down)

    @property
    def products(self) -> list[Product]:
        return list(dict.fromkeys(product for projection in self.projections for product in projection.products))

    @property
    def first_products(self) -> list[Product]:
        return [product for product in self.products if product not in self.down.products]

    def experts(self) -> list[Expert]:
        ups, downs = self.up.linears(), self.down.linears()
        gates = [None] * len(ups) if self.gate is None else self.gate.linears()
        if not len(gates) == len(ups) == len(downs):
            node = self.down.products[0].node
            raise Mismatch("its experts share some of their matrices", "give each expert its own matrices", node)
        return [Expert(gate, up, down) for gate, up, down in zip(gates, ups, downs, strict=True)]


def _half(value: ir.Value) -> tuple[slice | int, list[ir.Node]] | None:
    """Which features of a fused gate and up product the value takes. The proof checks the axis and the bounds."""
    if (node := maker(value, "Split")) and len(node.outputs) == 2:
        return value.index() or 0, [node]
    if (node := maker(value, "SequenceAt")) and (split := maker(node.inputs[0], "SplitToSequence")):
        return (integers(node.inputs[1]) or [0])[0] % 2, [node, split]
    if node := maker(value, "Slice"):
        starts, steps = integers(operand(node, 1)), integers(optional_operand(node, 4))
        if starts and steps and steps[-1] == 2:
            return slice(starts[-1], None, 2), [node]
        return int(not starts or starts[-1] != 0), [node]
    return None


def _bias_of(node: ir.Node, data: ir.Value | None = None) -> Bias | None:
    for index, value in enumerate(operands(node)):
        if value is not data and (found := operand_of(value)):
            return Bias(node, index, found)
    return None


def _first_projection(feed: Feed, seen: list[ir.Node]) -> Projection | None:
    value, rows, bias = through_moves(feed.value, seen), None, None
    if half := _half(value):
        rows, nodes = half
        seen += nodes
        value = through_moves(operand(nodes[-1], 0), seen)
    if feed.fused_into is not None and feed.fused_into is not value.producer():
        if rows is not None or not (bias := _bias_of(feed.fused_into)):
            return None
    elif (add := maker(value, "Add")) and (bias := _bias_of(add)):
        seen.append(add)
        value = through_moves(operand(add, 1 - bias.slot), seen)
    joined = maker(value, "Concat")
    seen += [joined] if joined else []
    products = [product_of(through_moves(part, seen)) for part in (operands(joined) if joined else [value])]
    if not all(p and (p.node.op_type != "FusedGemm" or p.node is feed.fused_into) for p in products):
        return None
    return Projection(tuple(filter(None, products)), bias, rows)


@memoized
def upstream(value: ir.Value) -> tuple[tuple[Product, ...], bool]:
    """The nearest products before a value, and whether an attention comes first. Empty if they are far away."""
    found: list[Product] = []
    pending, seen = [value], {value}
    while pending and len(seen) - len(found) < _LARGEST_ACTIVATION:
        value = pending.pop()
        node = value.producer()
        if product := product_of(value):
            found.append(product)
        elif node is not None and (op_of(node) in PRODUCTS or "Attention" in node.op_type):
            return (), True
        elif node is not None and node.op_type not in MEASURES:
            data = operands(node)[:1] if op_of(node) in GATHERS | CUTS or only_moves(node) else operands(node)
            if node.op_type == "Concat" and all(map(product_of, data)):
                found += filter(None, map(product_of, data))
                continue
            pending += [source for source in data if source not in seen and not is_static(source)]
            seen.update(pending)
    return (() if pending else tuple(found)), False


def _through_row_picks(value: ir.Value, seen: list[ir.Node]) -> ir.Value:
    """Back to the value that one expert's rows were cut from."""
    value = through_moves(value, seen)
    node = maker(value, "Gather", *CUTS)
    if node is None or (node.op_type == "Gather" and index_origins(operand(node, 1)) != ()):
        return value
    cuts = [node, *filter(None, [maker(node.inputs[0], "SplitToSequence")])]
    seen += cuts
    return through_moves(operand(cuts[-1], 0), seen)


def _last_projection(product: Product, seen: list[ir.Node]) -> tuple[Projection, ir.Value, ir.Value] | None:
    """The projection that starts with this product, its input and its output. None for a later one of a Concat."""
    products: tuple[Product, ...] = (product,)
    output = product.node.outputs[0]
    hidden = through_moves(product.data, seen)
    joined = next((node for node in readers(output) if op_of(node) == "Concat"), None)
    if joined is not None and maker(hidden, "Gather", *CUTS):
        if joined.inputs[0] is not output:
            return None
        members = tuple(filter(None, map(product_of, operands(joined))))
        sources = {_through_row_picks(member.data, seen) for member in members}
        if len(members) == len(joined.inputs) and len(sources) == 1:
            products, hidden, output = members, sources.pop(), joined.outputs[0]
            seen.append(joined)
    moves: list[ir.Node] = []
    value = output
    while len(following := readers(value)) == 1 and only_moves(following[0]) and following[0].inputs[0] is value:
        moves.append(following[0])
        value = following[0].outputs[0]
    if len(following) == 1 and op_of(following[0]) == "Add" and (bias := _bias_of(following[0], value)):
        seen += [*moves, bias.node]
        return Projection(products, bias), hidden, bias.node.outputs[0]
    return Projection(products), hidden, output


def core_ending_in(product: Product) -> Core | None:
    """The core whose last projection starts with this product."""
    seen: list[ir.Node] = []
    if product.node.op_type == "FusedGemm" or not (last := _last_projection(product, seen)):
        return None
    down, hidden, output = last
    if front := _front(hidden):
        gate, up, activation, nodes = front
        return Core(gate, up, down, activation, hidden, output, (*nodes, *seen))
    before, _ = upstream(hidden)
    return Core(None, Projection(before), down, None, hidden, output, ()) if before else None


@memoized
def _front(hidden: ir.Value) -> tuple[Projection | None, Projection, Activation, list[ir.Node]] | None:
    seen: list[ir.Node] = []
    if not (found := match_activation(hidden, seen)):
        return None
    gate, up = found.gate and _first_projection(found.gate, seen), _first_projection(found.up, seen)
    return (gate, up, found.activation, seen) if up and (gate or not found.gate) else None
