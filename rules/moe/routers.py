"""What can be proved about a router. It stays in the graph; these facts pick the glue that feeds QMoE."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import axes_of, constant, is_overridable, overridden, scalar
from onnx_qmoe.rules.graph.linears import linear_of
from onnx_qmoe.rules.graph.mismatch import LEAVE_IN_FLOAT, Mismatch
from onnx_qmoe.rules.graph.nodes import (
    attribute,
    axis_of,
    contents_read,
    data_inputs,
    describe,
    nodes_behind,
    op_of,
    operand,
    operands,
    producer_of,
    skip,
    values_behind,
)
from onnx_qmoe.rules.graph.operators import INDEX_OPS, MEASURES, op_set
from onnx_qmoe.rules.graph.shapes import dims, dtype_of, is_last_axis, width
from onnx_qmoe.rules.graph.walks import memoized
from onnx_qmoe.rules.moe.bounds import bounds
from onnx_qmoe.rules.moe.ids import are_distinct, id_bounds
from onnx_qmoe.rules.moe.region import is_literal
from onnx_qmoe.rules.moe.routing import Routing
from onnx_qmoe.rules.moe.traces import frozen_choice
from onnx_qmoe.rules.normalize.moves import keeps_order, only_moves, over_last_axis, through_no_ops
from onnx_qmoe.rules.normalize.picks import pick_of
from onnx_qmoe.rules.normalize.row_indices import is_sort
from onnx_qmoe.rules.normalize.selection import is_outer_product

_ROUTER_OPS = INDEX_OPS | op_set("ArgMax Softmax Sigmoid Exp Log Sqrt Pow Reciprocal Einsum ReduceMean Hardmax Relu")


def _normalized_from(weights: ir.Value) -> ir.Value | None:
    """Find the shares in `shares / ReduceSum(shares)` along the last axis."""
    division = producer_of(weights, "Div")
    if division is None:
        return None
    shares, total = operand(division, 0), producer_of(division.inputs[1], "ReduceSum")
    if total is None or total.inputs[0] is not shares or not attribute(total, "keepdims", 1):
        return None
    axes = axes_of(total) or []
    if len(axes) != 1 or not is_last_axis(axes[0], shares):
        return None
    return shares


def _shares(weights: ir.Value) -> tuple[ir.Value, float | None]:
    """What each token's weights are proportional to, and their sum if that is the same for every token."""
    weights = through_no_ops(weights)
    scaled = producer_of(weights, "Mul")
    if scaled is not None:
        gain = scalar(scaled.inputs[1]) or 0
        if 0 < gain < math.inf:
            shares, total = _shares(operand(scaled, 0))
            return shares, total and total * gain
    normalized = _normalized_from(weights)
    if normalized is not None:
        return through_no_ops(normalized), 1.0
    if over_last_axis(weights, "Softmax"):
        return weights, 1.0
    return weights, None


def _softmax_logits(top: ir.Node, shares: ir.Value) -> ir.Value | None:
    """The logits, if the shares are proportional to the softmax of their top k."""
    after, before = over_last_axis(shares, "Softmax"), over_last_axis(operand(top, 0), "Softmax")
    if after is not None and through_no_ops(operand(after, 0)) is top.outputs[0]:
        return _unwidened(operand(top, 0))
    if before is not None and shares is top.outputs[0]:
        return _unwidened(operand(before, 0))
    return None


def _widens(node: ir.Node) -> bool:
    return op_of(node) == "Cast" and attribute(node, "to") == ir.DataType.FLOAT and keeps_order(node)


def _unwidened(logits: ir.Value) -> ir.Value:
    """The logits before any cast to float32, which cannot have changed their order."""
    return skip(_widens, logits)


def _may_route(node: ir.Node) -> bool:
    return (op_of(node) in _ROUTER_OPS or is_outer_product(node)) and not linear_of(node.outputs[0])


def router_nodes(values: Iterable[ir.Value]) -> list[ir.Node]:
    """The nodes that compute these values, back to the nearest linear operators."""
    return list(nodes_behind(values, lambda node: _may_route(node) and node.op_type not in MEASURES))


@memoized
def _follows_a_choice(value: ir.Value, x: ir.Value) -> bool:
    """Whether the value is computed from a router's choice or from sizes, as opposed to its scores."""
    node = value.producer()
    if node is None or value is x or not _may_route(node):
        return False
    if node.op_type in ("TopK", "ArgMax", *MEASURES) or only_moves(node) or pick_of(value):
        return True
    data = [source for source in data_inputs(node) if not is_literal(source)]
    return not data or any(_follows_a_choice(source, x) for source in data)


def computation_of(values: Sequence[ir.Value], x: ir.Value) -> tuple[set[ir.Node], list[ir.Value]]:
    """The nodes that compute these values from a router's scores and from sizes, and what they start from."""

    def follow(node: ir.Node) -> Sequence[ir.Value | None]:
        result = node.outputs[0]
        if node.op_type in MEASURES or is_literal(result) or not _follows_a_choice(result, x):
            return ()
        return contents_read(node)

    reached = [value for value in values_behind(values, follow) if value is not x and not is_literal(value)]
    nodes = set(filter(None, (value.producer() for value in reached if _follows_a_choice(value, x))))
    return nodes, [value for value in reached if not _follows_a_choice(value, x)]


def expert_choice(nodes: Iterable[ir.Node], experts: int) -> Mismatch | None:
    """Refuse a TopK among these nodes that runs along the tokens, so that each expert chooses its own."""
    for node in nodes:
        if op_of(node) != "TopK" or is_sort(node):
            continue
        shape, axis = dims(operand(node, 0)) or (), axis_of(node)
        if experts in shape and -len(shape) <= axis < len(shape) and shape[axis] is None:
            reason = f"its experts pick tokens in {describe(node)}, so nothing shows that each token uses a fixed top k"
            return Mismatch(reason, f"QMoE cannot express expert-choice routing; {LEAVE_IN_FLOAT}", node)
    return None


def check_router(routing: Routing, nodes: Sequence[ir.Node], experts: int) -> None:
    """Raise Mismatch for weights that QMoE cannot take. `nodes` are the router's."""
    _check_sizes_are_constant(nodes)
    if routing.kind == "ids" and routing.k > experts:
        reason = f"a token can list {routing.k} of its {experts} experts"
        raise Mismatch(reason, "export with a constant top-k over the experts", routing.choice.producer())
    _check_signs(routing)
    flaw = None
    if routing.kind == "ids":
        flaw = expert_choice(filter(None, [routing.choice.producer()]), experts)
    elif routing.k == experts:
        flaw = expert_choice(nodes, experts) or frozen_choice(nodes, experts)
    if flaw is not None:
        raise flaw


def _check_sizes_are_constant(nodes: Sequence[ir.Node]) -> None:
    """Refuse a k, a size or an axis that a caller can override. Overridden real numbers stay live in the router."""
    for node in nodes:
        for value in filter(is_overridable, operands(node)):
            dtype = dtype_of(value)
            if dtype is not None and dtype.is_integer() and len(dims(value) or ()) < 2:
                raise overridden(value, node)


def _check_signs(routing: Routing) -> None:
    # A shared term that is only tested counts too, since the rules took `value > 0` for `value != 0`.
    weights = [term.value for factor in routing.factors for term in factor.terms]
    own = (term for column in routing.columns for factor in column.factors for term in factor.terms)
    weights += [term.value for term in own if term.test is None]
    for value in weights:
        if not bounds(value)[0] >= 0:
            reason = f"its mixing weights '{value.name}' can be negative, which QMoE cannot express"
            raise Mismatch(reason, LEAVE_IN_FLOAT, value.producer())


def with_shortcuts(routing: Routing, experts: int) -> Routing:
    """Add what is known of the ids, and of weights that come straight from a top k."""
    if routing.kind != "ids":
        return routing
    ids, first = routing.choice, routing.skipped_before
    low, high = id_bounds(ids)
    strays = []
    if first > 0:
        strays.append(0)
    if not low >= 0:
        strays.append(-1)
    if high >= first + experts or routing.skipped_after:
        strays.append(first + experts)
    routing = dataclasses.replace(routing, distinct=routing.k == 1 or are_distinct(ids), stray_ids=tuple(strays))
    top = over_last_axis(ids, "TopK")
    if top is None or width(operand(top, 0)) != experts or len(routing.factors) != 1:
        return routing
    (weights, test), factor = routing.factors[0].terms[0], routing.factors[0]
    if test is not None or (factor.slots, factor.classes) != (routing.k, 1) or constant(weights) is not None:
        return routing
    routing = dataclasses.replace(routing, weights=weights, scores=operand(top, 0))
    if not attribute(top, "largest", 1):
        return routing
    shares, total = _shares(weights)
    logits = _softmax_logits(top, shares)
    return dataclasses.replace(routing, logits=logits, shares=shares, normalized=total is not None, gain=total or 1.0)
