"""The expert MLP that every form shares: linear -> activation -> linear, for one expert or for a stack of them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.linears import LinearOp, linear_of
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.nodes import op_of, operands, producer_of, values_behind
from onnx_qmoe.rules.graph.operators import CUTS, GATHERS, LINEAR_OPS, MEASURES
from onnx_qmoe.rules.graph.shapes import width
from onnx_qmoe.rules.graph.walks import NEARBY, memoized
from onnx_qmoe.rules.graph.weights import is_static
from onnx_qmoe.rules.moe.activations import factors_of, match_activation
from onnx_qmoe.rules.moe.combine import FirstSteps, first_steps
from onnx_qmoe.rules.moe.dispatch import Dispatch, dispatch_of
from onnx_qmoe.rules.moe.layer import Activation, Expert
from onnx_qmoe.rules.moe.projections import Projection, blocks_of, first_projection, last_projection
from onnx_qmoe.rules.moe.weighting import weighting_of
from onnx_qmoe.rules.normalize.moves import only_moves, through_expands, through_moves, through_no_ops
from onnx_qmoe.rules.normalize.selection import Term


@dataclasses.dataclass(frozen=True, eq=False)
class ExpertMlp:
    gate: Projection | None
    up: Projection
    down: Projection
    activation: Activation | None  # None: not one that we know
    hidden: ir.Value  # the activation's result
    output: ir.Value
    nodes: tuple[ir.Node, ...]  # from the first linear operators to the output
    terms: tuple[Term, ...] = ()  # routing weights that multiply the activation's result

    @property
    def projections(self) -> tuple[Projection, ...]:
        if self.gate is None:
            return (self.up, self.down)
        return (self.gate, self.up, self.down)

    @functools.cached_property
    def linear_ops(self) -> list[LinearOp]:
        return list(dict.fromkeys(linear for projection in self.projections for linear in projection.linear_ops))

    @property
    def first_ops(self) -> list[LinearOp]:
        return [linear for linear in self.linear_ops if linear not in self.down.linear_ops]

    @property
    def dispatch(self) -> Dispatch:
        """How the tokens reach it."""
        return dispatch_of(self.up.first.data)

    @functools.cached_property
    def following(self) -> FirstSteps:
        """What happens to its output before that joins a sum."""
        return first_steps(self.output)

    @property
    def feature_cuts(self) -> list[ir.Node]:
        """The nodes that separate gate from up."""
        return [node for projection in self.projections for node in projection.cuts]

    @property
    def sums_experts(self) -> bool:
        """Whether its last operator also sums the experts: one wide Linear, or an Einsum that drops their axis."""
        linear = self.down.first
        if not self.terms or linear.selector is not None:
            return False
        if len(self.down.matrices) == 1:
            return all(weighting_of(term).covers_every_expert for term in self.terms)
        if linear.node.op_type != "Einsum":
            return False
        _, letters, result = linear.subscripts
        return len(set(letters) - set(result)) > 1

    def experts(self, classes: int | None = None) -> list[Expert]:
        """The weights of each expert that it holds. `classes` says how many a wide Linear holds."""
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
                node = self.down.first.node
                raise Mismatch("its experts share some of their matrices", "give each expert its own matrices", node)
            firsts.append(linears)
        if self.gate is None:
            return [Expert(None, up, down) for up, down in zip(*firsts, downs, strict=True)]
        return [Expert(gate, up, down) for gate, up, down in zip(*firsts, downs, strict=True)]


def _activation_inputs(node: ir.Node) -> list[ir.Value]:
    if _is_linear_or_attention(node) or node.op_type in MEASURES:
        return []
    if op_of(node) in GATHERS or op_of(node) in CUTS or only_moves(node):
        return operands(node)[:1]
    return [source for source in operands(node) if not is_static(source)]


def _is_linear_or_attention(node: ir.Node | None) -> bool:
    return op_of(node) in LINEAR_OPS or "Attention" in op_of(node)


@memoized
def _nearest_linear_results(value: ir.Value) -> list[ir.Value]:
    """The results of the nearest linear operators before a value, or of one attention. Empty if they are far away."""
    found, passed = [], 0
    for source in values_behind([value], _activation_inputs):
        if linear_of(source):
            found.append(source)
        elif _is_linear_or_attention(source.producer()):
            return [source]
        else:
            passed += 1
        if passed >= NEARBY:
            return []
    return found


def follows_an_attention(value: ir.Value) -> bool:
    return not all(map(linear_of, _nearest_linear_results(value)))


class _Front(NamedTuple):
    """The part of an MLP from its first linear operators to the activation's result."""

    gate: Projection | None
    up: Projection
    activation: Activation
    nodes: list[ir.Node]
    gain: float
    terms: tuple[Term, ...] = ()


def mlps_among(linear_ops: Sequence[LinearOp]) -> list[ExpertMlp]:
    """The MLPs that end in these operators, including those whose activation is unknown."""
    known = {linear: mlp_ending_in(linear) for linear in linear_ops}
    first_ops = {linear for mlp in filter(None, known.values()) for linear in mlp.first_ops}
    last_ops = {linear for mlp in filter(None, known.values()) for linear in mlp.down.linear_ops}
    found = []
    for linear, mlp in known.items():
        if mlp is None and linear not in first_ops:
            mlp = _unknown_mlp_ending_in(linear)
            if mlp is not None and not last_ops.isdisjoint(mlp.first_ops):  # it spans the gap between two layers
                continue
        if mlp is not None:
            found.append(mlp)
    return found


def mlp_ending_in(linear: LinearOp) -> ExpertMlp | None:
    """The MLP whose last projection starts with this operator."""
    seen: list[ir.Node] = []
    last = last_projection(linear, seen)
    if last is None:
        return None
    down, hidden, output = last
    front = _front(hidden)
    if front is None:
        return None
    down, terms = dataclasses.replace(down, gain=front.gain), front.terms
    if linear.factor is not None:
        terms = (*terms, Term(linear.factor))
    return ExpertMlp(front.gate, front.up, down, front.activation, hidden, output, (*front.nodes, *seen), terms)


def _unknown_mlp_ending_in(linear: LinearOp) -> ExpertMlp | None:
    """Take whatever lies between this operator and the nearest ones before it for an activation."""
    last = last_projection(linear, [])
    if last is None:
        return None
    down, hidden, output = last
    before = tuple(filter(None, map(linear_of, _nearest_linear_results(hidden))))
    if not before:
        return None
    return ExpertMlp(None, Projection(before), down, None, hidden, output, ())


def _front_of(factors: Sequence[ir.Value], seen: list[ir.Node], terms: tuple[Term, ...] = ()) -> _Front | None:
    found = match_activation(factors, seen)
    if found is None:
        return None
    gate, up = None, first_projection(found.up, seen)
    if found.gate is not None:
        gate = first_projection(found.gate, seen)
    if up is None or (found.activation.gated and gate is None):
        return None
    return _Front(gate, up, found.activation, seen, found.gain, terms)


@memoized
def _routing_weights(hidden: ir.Value) -> tuple[ir.Value, ...]:
    """Those factors of the value that are masked by a router, or are spread over the hidden units."""
    node = producer_of(through_no_ops(hidden), "Mul")
    if node is None:
        return ()
    found: list[ir.Value] = []
    for side in operands(node):
        columns = width(through_expands(side))
        is_weight = columns == 1 or _is_repeated(side) or (columns is None and weighting_of(Term(side)).masks)
        if not is_weight:
            found += _routing_weights(side)
        elif not is_static(side):
            found.append(side)
    return tuple(dict.fromkeys(found))


def _is_repeated(value: ir.Value) -> bool:
    moves: list[ir.Node] = []
    through_moves(value, moves)
    return any(node.op_type in ("Expand", "Tile", "Unsqueeze") for node in moves)


def _weighted_front(hidden: ir.Value) -> _Front | None:
    """Match an activation among whose factors are routing weights."""
    weights = _routing_weights(hidden)
    if not weights:
        return None
    seen: list[ir.Node] = []
    factors = [factor for factor in factors_of(hidden, seen, weights) if factor not in weights]
    if len(factors) == 1:
        factors = factors_of(through_moves(factors[0], seen), seen)
    return _front_of(factors, seen, tuple(map(Term, weights)))


def _masked_front(hidden: ir.Value) -> _Front | None:
    """Match an activation whose result is masked in one of the ways that an expert's input can be."""
    masking = dispatch_of(hidden)
    if not masking.terms or masking.origins or masking.capacity_slots:
        return None
    seen = list(masking.nodes)
    return _front_of(factors_of(through_moves(masking.x, seen), seen), seen, masking.terms)


@memoized
def _front(hidden: ir.Value) -> _Front | None:
    seen: list[ir.Node] = []
    return _front_of(factors_of(hidden, seen), seen) or _weighted_front(hidden) or _masked_front(hidden)
