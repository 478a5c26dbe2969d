"""The core that every form shares: product -> activation -> product, for one expert or for a stack of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.nodes import CUTS, GATHERS, MEASURES, memoized, op_of, operands, producer_of
from onnx_qmoe.rules.graph.plumbing import only_moves, through_expands, through_moves, through_no_ops
from onnx_qmoe.rules.graph.products import PRODUCTS, Product, product_of
from onnx_qmoe.rules.graph.shapes import width
from onnx_qmoe.rules.graph.weights import is_static
from onnx_qmoe.rules.moe.activations import factors_of, match_activation
from onnx_qmoe.rules.moe.dispatch import dispatch_of
from onnx_qmoe.rules.moe.layer import Activation, Expert
from onnx_qmoe.rules.moe.projections import Projection, blocks_of, first_projection, last_projection
from onnx_qmoe.rules.moe.routing import Term
from onnx_qmoe.rules.moe.weighting import weighting_of

_LARGEST_ACTIVATION = 48  # nodes


@dataclasses.dataclass(frozen=True, eq=False)
class Core:
    gate: Projection | None
    up: Projection
    down: Projection
    activation: Activation | None  # None: not one that we know
    hidden: ir.Value  # the activation's result
    output: ir.Value
    nodes: tuple[ir.Node, ...]  # from the first products to the output
    terms: tuple[Term, ...] = ()  # routing weights that multiply the activation's result

    @property
    def projections(self) -> tuple[Projection, ...]:
        if self.gate is None:
            return (self.up, self.down)
        return (self.gate, self.up, self.down)

    @property
    def products(self) -> list[Product]:
        return list(dict.fromkeys(product for projection in self.projections for product in projection.products))

    @property
    def first_products(self) -> list[Product]:
        return [product for product in self.products if product not in self.down.products]

    @property
    def feature_cuts(self) -> list[ir.Node]:
        """The nodes that separate gate from up."""
        return [node for projection in self.projections for node in projection.cuts]

    @property
    def sums_experts(self) -> bool:
        """Whether its last product adds the experts up as well: one wide Linear, or an Einsum that drops their axis."""
        product = self.down.products[0]
        if not self.terms or product.selector is not None:
            return False
        if len(self.down.matrices) == 1:
            return all(weighting_of(term).covers_every_expert for term in self.terms)
        if product.node.op_type != "Einsum":
            return False
        _, letters, result = product.subscripts
        return len(set(letters) - set(result)) > 1

    def experts(self, classes: int | None = None) -> list[Expert]:
        """`classes` says how many experts a wide Linear holds."""
        downs = self.down.linears(biased=not self.sums_experts)
        if len(downs) == 1 and classes and self.sums_experts:
            blocks = blocks_of(range(downs[0].shape[1]), classes)
            downs = [dataclasses.replace(downs[0], columns=slice(block.start, block.stop)) for block in blocks]
        firsts = []
        for projection in self.projections[:-1]:
            linears = projection.linears()
            if len(linears) == 1 < len(downs) and linears[0].shape[0] == len(downs) * downs[0].shape[1]:
                linears = projection.row_blocks(len(downs))
            if len(linears) != len(downs):
                node = self.down.products[0].node
                raise Mismatch("its experts share some of their matrices", "give each expert its own matrices", node)
            firsts.append(linears)
        if self.gate is None:
            return [Expert(None, up, down) for up, down in zip(*firsts, downs, strict=True)]
        return [Expert(gate, up, down) for gate, up, down in zip(*firsts, downs, strict=True)]


def _data_inputs(node: ir.Node) -> list[ir.Value]:
    if op_of(node) in GATHERS | CUTS or only_moves(node):
        return operands(node)[:1]
    return operands(node)


@memoized
def upstream(value: ir.Value) -> tuple[tuple[Product, ...], bool]:
    """The nearest products before a value, and whether an attention comes first. Empty if they are far away."""
    found: list[Product] = []
    pending, seen = [value], {value}
    while pending:
        if len(seen) - len(found) >= _LARGEST_ACTIVATION:
            return (), False
        value = pending.pop()
        node, product = value.producer(), product_of(value)
        if product is not None:
            found.append(product)
        elif node is not None and (op_of(node) in PRODUCTS or "Attention" in node.op_type):
            return (), True
        elif node is not None and node.op_type not in MEASURES:
            data = _data_inputs(node)
            if node.op_type == "Concat" and all(map(product_of, data)):
                found += filter(None, map(product_of, data))
                continue
            pending += [source for source in data if source not in seen and not is_static(source)]
            seen.update(pending)
    return tuple(found), False


class _Front(NamedTuple):
    """From the first products to the activation's result."""

    gate: Projection | None
    up: Projection
    activation: Activation
    nodes: list[ir.Node]
    gain: float
    terms: tuple[Term, ...] = ()


def core_ending_in(product: Product) -> Core | None:
    """The core whose last projection starts with this product."""
    if product.node.op_type == "FusedGemm":
        return None
    seen: list[ir.Node] = []
    last = last_projection(product, seen)
    if last is None:
        return None
    down, hidden, output = last
    front = _front(hidden)
    if front is not None:
        down = dataclasses.replace(down, gain=front.gain)
        terms = (*front.terms, *map(Term, filter(None, [product.factor])))
        return Core(front.gate, front.up, down, front.activation, hidden, output, (*front.nodes, *seen), terms)
    before, _ = upstream(hidden)
    if not before:
        return None
    return Core(None, Projection(before), down, None, hidden, output, ())


def _front_of(factors: Sequence[ir.Value], seen: list[ir.Node]) -> _Front | None:
    found = match_activation(factors, seen)
    if found is None:
        return None
    gate, up = found.gate and first_projection(found.gate, seen), first_projection(found.up, seen)
    if up is None or (found.gate and not gate):
        return None
    return _Front(gate, up, found.activation, seen, found.gain)


def _routing_weights(hidden: ir.Value, depth: int = 3) -> list[ir.Value]:
    """Those factors of the value that are masked by a router, or are spread over the hidden units."""
    node = producer_of(through_no_ops(hidden, []), "Mul")
    found = []
    for side in operands(node) if node is not None and depth else ():
        columns = width(through_expands(side))
        if columns == 1 or _is_repeated(side) or (columns is None and weighting_of(Term(side)).masks):
            found += [side] * (not is_static(side))
        else:
            found += _routing_weights(side, depth - 1)
    return found


def _is_repeated(value: ir.Value) -> bool:
    moves: list[ir.Node] = []
    through_moves(value, moves)
    return any(node.op_type in ("Expand", "Tile", "Unsqueeze") for node in moves)


def _weighted_front(hidden: ir.Value) -> _Front | None:
    """For an activation among whose factors are routing weights."""
    weights = _routing_weights(hidden)
    if not weights:
        return None
    seen: list[ir.Node] = []
    factors = [factor for factor in factors_of(hidden, seen, weights) if factor not in weights]
    if len(factors) == 1:
        factors = factors_of(through_moves(factors[0], seen), seen)
    front = _front_of(factors, seen)
    return front and front._replace(terms=tuple(map(Term, weights)))


def _masked_front(hidden: ir.Value) -> _Front | None:
    """For an activation that is masked as an input can be: by Where, or by an Einsum."""
    masking = dispatch_of(hidden)
    if not masking.terms or masking.origins or masking.places:
        return None
    seen = list(masking.nodes)
    front = _front_of(factors_of(through_moves(masking.x, seen), seen), seen)
    return front and front._replace(terms=masking.terms)


@memoized
def _front(hidden: ir.Value) -> _Front | None:
    seen: list[ir.Node] = []
    return _front_of(factors_of(hidden, seen), seen) or _weighted_front(hidden) or _masked_front(hidden)
