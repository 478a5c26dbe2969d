"""What can be proved about a router. It stays in the graph; these facts pick the glue that feeds QMoE."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import onnx_ir as ir

from onnx_qmoe.rules.graph.bounds import bounds
from onnx_qmoe.rules.graph.constants import axes_of, constant, is_overridable, overridden, scalar
from onnx_qmoe.rules.graph.mismatch import LEAVE_IN_FLOAT, Mismatch
from onnx_qmoe.rules.graph.nodes import (
    MEASURES,
    attribute,
    axis_of,
    contents_read,
    data_inputs,
    describe,
    op_of,
    op_set,
    operand,
    operands,
    producer_of,
)
from onnx_qmoe.rules.graph.patterns import Piece
from onnx_qmoe.rules.graph.plumbing import (
    INDEX_OPS,
    is_outer_product,
    is_sort,
    keeps_order,
    only_moves,
    picked_index,
    skip,
    through_no_ops,
)
from onnx_qmoe.rules.graph.products import product_of
from onnx_qmoe.rules.graph.shapes import dims, dtype_of, is_last_axis, width
from onnx_qmoe.rules.moe.ids import are_distinct, id_bounds, over_last_axis
from onnx_qmoe.rules.moe.region import is_literal
from onnx_qmoe.rules.moe.routing import Routing
from onnx_qmoe.rules.moe.traces import frozen_choice


class _Normalized(Piece):
    """shares / ReduceSum(shares, last axis) -> weights that sum to 1"""

    root, feeder = "Div", "ReduceSum"

    def pattern(self, op: Any, shares: Any) -> Any:
        return op.Div(shares, op.ReduceSum(shares, _allow_other_inputs=True, _outputs=["total"]))

    def check(self, shares: ir.Value, total: ir.Value, **_: Any) -> bool:
        node = total.producer()
        assert node is not None
        axes = axes_of(node) or []
        return bool(attribute(node, "keepdims", 1)) and len(axes) == 1 and is_last_axis(axes[0], shares)


_NORMALIZED = _Normalized()
_ROUTER_OPS = INDEX_OPS | op_set("ArgMax Softmax Sigmoid Exp Log Sqrt Pow Reciprocal Einsum ReduceMean Hardmax Relu")
_LONGEST_ROUTER = 100  # nodes in a row


def _shares(weights: ir.Value) -> tuple[ir.Value, float | None]:
    """What each token's weights are proportional to, and their sum if that is the same for every token."""
    weights = through_no_ops(weights, [])
    scaled = producer_of(weights, "Mul")
    if scaled is not None:
        gain = scalar(scaled.inputs[1]) or 0
        if 0 < gain < math.inf:
            shares, total = _shares(operand(scaled, 0))
            return shares, total and total * gain
    normalized = _NORMALIZED.match(weights)
    if normalized:
        return through_no_ops(normalized["shares"], []), 1.0
    if over_last_axis(weights, "Softmax"):
        return weights, 1.0
    return weights, None


def _softmax_logits(top: ir.Node, shares: ir.Value) -> ir.Value | None:
    """The logits, if the shares are proportional to the softmax of their top k."""
    after, before = over_last_axis(shares, "Softmax"), over_last_axis(operand(top, 0), "Softmax")
    if after is not None and through_no_ops(operand(after, 0), []) is top.outputs[0]:
        return _unwidened(operand(top, 0))
    if before is not None and shares is top.outputs[0]:
        return _unwidened(operand(before, 0))
    return None


def _widens(node: ir.Node) -> bool:
    return op_of(node) == "Cast" and attribute(node, "to") == ir.DataType.FLOAT and keeps_order(node)


def _unwidened(logits: ir.Value) -> ir.Value:
    """Before any cast to float32, which cannot have changed their order."""
    return skip(_widens, logits, [])


def _may_route(node: ir.Node) -> bool:
    return (op_of(node) in _ROUTER_OPS or is_outer_product(node)) and not product_of(node.outputs[0])


def router_nodes(values: Iterable[ir.Value]) -> list[ir.Node]:
    """What computes these values, back to the nearest products with weights."""
    found: dict[ir.Node, None] = {}
    pending = list(values)
    while pending:
        value = pending.pop()
        node = value.producer()
        if node is None or node in found:
            continue
        found[node] = None
        if _may_route(node) and node.op_type not in MEASURES:
            pending += operands(node)
    return list(found)


def computation_of(values: Sequence[ir.Value], x: ir.Value) -> tuple[set[ir.Node], list[ir.Value]]:
    """The nodes that compute these values from a router's scores and from sizes, and what they start from."""
    follows: dict[ir.Value, bool] = {}

    def follows_a_choice(value: ir.Value, depth: int) -> bool:
        node = value.producer()
        if value not in follows:
            if node is None or value is x or not depth or not _may_route(node):
                follows[value] = False
            elif node.op_type in ("TopK", "ArgMax", *MEASURES) or only_moves(node) or picked_index(value) is not None:
                follows[value] = True
            else:
                data = [source for source in data_inputs(node) if source is not None and not is_literal(source)]
                follows[value] = not data or any(follows_a_choice(source, depth - 1) for source in data)
        return follows[value]

    nodes: set[ir.Node] = set()
    sources: dict[ir.Value, None] = {}
    pending = list(values)
    while pending:
        value = pending.pop()
        node = value.producer()
        if node in nodes or value is x or is_literal(value):
            continue
        if node is None or not follows_a_choice(value, _LONGEST_ROUTER):
            sources[value] = None
        else:
            nodes.add(node)
            if node.op_type not in MEASURES:
                pending += filter(None, contents_read(node))
    return nodes, list(sources)


def expert_choice(nodes: Iterable[ir.Node], experts: int) -> Mismatch | None:
    """If one of these is a TopK along the tokens, for each expert."""
    for node in nodes:
        if op_of(node) != "TopK" or is_sort(node):
            continue
        shape, axis = dims(operand(node, 0)) or (), axis_of(node)
        if experts in shape and -len(shape) <= axis < len(shape) and shape[axis] is None:
            reason = f"its experts pick tokens in {describe(node)}, so nothing shows that each token uses a fixed top k"
            return Mismatch(reason, f"QMoE cannot express expert-choice routing; {LEAVE_IN_FLOAT}", node)
    return None


def check_router(routing: Routing, nodes: Sequence[ir.Node], experts: int) -> None:
    """Raises Mismatch for weights that QMoE cannot take. `nodes` are the router's."""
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
    """A k, a size or an axis. Real numbers that a caller overrides stay live in the router."""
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
    if weights and not bounds(*weights)[0] >= 0:
        signed = next(value for value in weights if not bounds(value)[0] >= 0)
        reason = f"its mixing weights '{signed.name}' can be negative, which QMoE cannot express"
        raise Mismatch(reason, LEAVE_IN_FLOAT, signed.producer())


def with_shortcuts(routing: Routing, experts: int) -> Routing:
    """Adds what is known of the ids, and of weights that come straight from a top k."""
    if routing.kind != "ids":
        return routing
    ids, first = routing.choice, routing.skipped_before
    low, high = id_bounds(ids)
    strays = list(range(first))[:1]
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
