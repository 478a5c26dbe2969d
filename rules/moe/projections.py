"""An expert's products with their biases, found from the activation backwards and from the last product forwards."""

from __future__ import annotations

import dataclasses
import itertools
from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import integers
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.nodes import CUTS, describe, op_of, operand, operands, optional_operand, producer_of, readers
from onnx_qmoe.rules.graph.plumbing import index_origins, only_moves, through_moves
from onnx_qmoe.rules.graph.products import Operand, Product, operand_of, product_of
from onnx_qmoe.rules.graph.views import Weight
from onnx_qmoe.rules.moe.activations import Feed
from onnx_qmoe.rules.moe.layer import Linear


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
    cuts: tuple[ir.Node, ...] = ()  # what picks those rows
    cut_at_once: bool = False  # they are picked before anything reshapes the product
    gain: float = 1.0  # on its input

    @property
    def biases(self) -> list[Bias]:
        found = []
        for product in self.products:
            own = product.bias and operand_of(product.bias)
            if own:
                found.append(Bias(product.node, product.bias_slot or 0, own))
        if self.bias is not None:
            found.append(self.bias)
        return found

    @property
    def matrices(self) -> list[Weight]:
        return [matrix for product in self.products for matrix in product.matrices]

    def linears(self, biased: bool = True) -> list[Linear]:
        matrices = self.matrices
        vectors = [vector for bias in self.biases if biased for vector in bias.operand.vectors]
        node, height = self.products[0].node, matrices[0].shape[0]
        computed = any(product.bias is not None and not operand_of(product.bias) for product in self.products)
        if computed or (vectors and (len(vectors) != len(matrices) or vectors[0].shape != (height,))):
            raise Mismatch(
                f"what is added to {describe(node)} is not one bias vector an expert", "merge it into one bias", node
            )
        rows = self.rows if isinstance(self.rows, slice) else slice(None)
        if isinstance(self.rows, int):
            rows = self._rows_among(range(height))
        gains = [product.gain * self.gain for product in self.products for _ in product.matrices]
        parts = itertools.zip_longest(matrices, vectors, gains)
        return [Linear(matrix, vector, rows, gain=gain) for matrix, vector, gain in parts]

    def _rows_among(self, rows: range) -> slice:
        """Gate's or up's share of some rows of the operand."""
        if isinstance(self.rows, int):
            rows = rows[self.rows * len(rows) // 2 : (self.rows + 1) * len(rows) // 2]
        elif self.rows is not None:
            rows = rows[self.rows]
        return slice(rows.start, rows.stop, rows.step)

    def row_blocks(self, count: int) -> list[Linear]:
        """One wide projection as `count` experts' own."""
        whole = self.linears()[0]
        rows = range(whole.operand.shape[0])
        if self.cut_at_once:  # gate and up are separated before the experts are
            blocks = [slice(block.start, block.stop, block.step) for block in blocks_of(rows[whole.rows], count)]
        else:
            blocks = [self._rows_among(block) for block in blocks_of(rows, count)]
        return [dataclasses.replace(whole, rows=block) for block in blocks]


def blocks_of(rows: range, count: int) -> list[range]:
    size = len(rows) // count
    return [rows[index * size : (index + 1) * size] for index in range(count)]


def _half(value: ir.Value) -> tuple[slice | int, list[ir.Node]] | None:
    """Which features of a fused gate and up product the value takes. The proof checks the axis and the bounds."""
    node = producer_of(value, "Split", "SequenceAt", "Slice")
    if node is None:
        return None
    if node.op_type == "Slice":
        starts, steps = integers(operand(node, 1)), integers(optional_operand(node, 4))
        if starts and steps and steps[-1] == 2:
            return slice(starts[-1], None, 2), [node]
        return int(not starts or starts[-1] != 0), [node]
    if node.op_type == "Split" and len(node.outputs) == 2:
        return value.index() or 0, [node]
    split = producer_of(node.inputs[0], "SplitToSequence")
    if split is None:
        return None
    return (integers(node.inputs[1]) or [0])[0] % 2, [node, split]


def _bias_of(node: ir.Node | None, data: ir.Value | None = None) -> Bias | None:
    if node is None:
        return None
    for index, value in enumerate(operands(node)):
        found = value is not data and operand_of(value)
        if found:
            return Bias(node, index, found)
    return None


def _joined_products(value: ir.Value, feed: Feed, seen: list[ir.Node]) -> tuple[Product, ...]:
    """The product that gives the value, or those that a Concat joins into it. Empty if anything else does."""
    parts, joined = [value], producer_of(value, "Concat")
    if joined is not None:
        seen.append(joined)
        parts = operands(joined)
    products = []
    for part in parts:
        product = product_of(through_moves(part, seen))
        if (
            product is None
            or product.factor
            or (product.node.op_type == "FusedGemm" and product.node is not feed.fused_into)
        ):
            return ()
        products.append(product)
    return tuple(products)


def first_projection(feed: Feed, seen: list[ir.Node]) -> Projection | None:
    value = feed.value
    rows: slice | int | None = feed.rows
    cuts: list[ir.Node] = []
    half = _half(through_moves(value, seen)) if rows is None else None
    if half is not None:
        rows, cuts = half
        seen += cuts
        value = operand(cuts[-1], 0)
    cut_at_once = rows is not None and product_of(_before_bias(value)) is not None
    value = through_moves(value, seen)
    if feed.fused_into is not None and feed.fused_into is not value.producer():
        bias = _bias_of(feed.fused_into)
        if rows is not None or bias is None:
            return None
    else:
        bias = _bias_of(producer_of(value, "Add"))
        if bias is not None:
            seen.append(bias.node)
            value = through_moves(operand(bias.node, 1 - bias.slot), seen)
    products = _joined_products(value, feed, seen)
    if not products:
        return None
    return Projection(products, bias, rows, tuple(cuts), cut_at_once)


def _through_row_picks(value: ir.Value, seen: list[ir.Node]) -> ir.Value:
    """Back to the value that one expert's rows were cut from."""
    value = through_moves(value, seen)
    node = producer_of(value, "Gather", *CUTS)
    if node is None or (node.op_type == "Gather" and index_origins(operand(node, 1)) != ()):
        return value
    cuts = [node, *filter(None, [producer_of(node.inputs[0], "SplitToSequence")])]
    seen += cuts
    return through_moves(operand(cuts[-1], 0), seen)


def _bias_after(value: ir.Value, seen: list[ir.Node]) -> Bias | None:
    """The bias that is added to the value, perhaps after it has been moved."""
    moves: list[ir.Node] = []
    following = readers(value)
    while len(following) == 1 and only_moves(following[0]) and following[0].inputs[0] is value:
        moves.append(following[0])
        value = following[0].outputs[0]
        following = readers(value)
    if len(following) != 1 or op_of(following[0]) != "Add":
        return None
    bias = _bias_of(following[0], value)
    if bias is not None:
        seen += [*moves, bias.node]
    return bias


def last_projection(product: Product, seen: list[ir.Node]) -> tuple[Projection, ir.Value, ir.Value] | None:
    """The projection that starts with this product, its input and its output. None for a later one of a Concat."""
    products: tuple[Product, ...] = (product,)
    output = product.node.outputs[0]
    hidden = through_moves(product.data, seen)
    joined = next((node for node in readers(output) if op_of(node) == "Concat"), None)
    if joined is not None and producer_of(hidden, "Gather", *CUTS):
        if joined.inputs[0] is not output:
            return None
        members = tuple(filter(None, map(product_of, operands(joined))))
        sources = {_through_row_picks(member.data, seen) for member in members}
        if len(members) == len(joined.inputs) and len(sources) == 1:
            products, hidden, output = members, sources.pop(), joined.outputs[0]
            seen.append(joined)
    bias = _bias_after(output, seen)
    if bias is not None:
        output = bias.node.outputs[0]
    return Projection(products, bias), hidden, output


def _before_bias(value: ir.Value) -> ir.Value:
    bias = _bias_of(producer_of(value, "Add"))
    return value if bias is None else operand(bias.node, 1 - bias.slot)
