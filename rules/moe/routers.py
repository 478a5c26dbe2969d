"""What can be proved about a router. It stays in the graph; these facts pick the glue that feeds QMoE."""

from __future__ import annotations

import dataclasses
import math

import onnx_ir as ir

from onnx_qmoe.rules.graph.bounds import bounds
from onnx_qmoe.rules.graph.constants import axes_of, filling, integer, scalar
from onnx_qmoe.rules.graph.mismatch import LEAVE_IN_FLOAT, Mismatch
from onnx_qmoe.rules.graph.nodes import attribute, maker, operand, operands
from onnx_qmoe.rules.graph.patterns import Piece
from onnx_qmoe.rules.graph.plumbing import keeps_order, through_no_ops
from onnx_qmoe.rules.graph.shapes import dims, is_last_axis, width
from onnx_qmoe.rules.moe.layer import Routing
from onnx_qmoe.rules.moe.sparsity import most_nonzeros

_DIVIDED_BY_SUM = Piece(
    "Div",
    lambda op, top, total: op.Div(top, total),
    lambda top, total: _is_row_sum(total, top),
)


def _is_row_sum(total: ir.Value, of: ir.Value) -> bool:
    node = maker(total, "ReduceSum")
    if node is None or node.inputs[0] is not of or not attribute(node, "keepdims", 1):
        return False
    axes = axes_of(node) or []
    return len(axes) == 1 and is_last_axis(axes[0], of)


def _over_last_axis(value: ir.Value, op: str) -> ir.Node | None:
    node = maker(through_no_ops(value, []), op)
    if node is None or not is_last_axis(attribute(node, "axis", 0 if op == "ArgMax" else -1), operand(node, 0)):
        return None
    return node


def _before_reshapes(value: ir.Value) -> ir.Value:
    while (node := value.producer()) is not None and keeps_order(node):
        value = operand(node, 0)
    return value


def _slots(ids: ir.Value) -> int | None:
    """How many experts each token lists."""
    if top := _over_last_axis(ids, "TopK"):
        return integer(operand(top, 1))
    return 1 if _over_last_axis(ids, "ArgMax") else width(ids)


def _are_distinct(ids: ir.Value) -> bool:
    """Ids from one TopK, or from a sparse mixer: each further pick is made with the earlier ones struck out."""
    joined = maker(ids, "Concat")
    if joined is None:
        return _over_last_axis(ids, "TopK") is not None
    picks = [_before_reshapes(part) for part in operands(joined)]
    for index, pick in enumerate(picks):
        node = _over_last_axis(pick, "ArgMax") or _over_last_axis(pick, "TopK")
        if node is None:
            return False
        struck, scores = set(), operand(node, 0)
        while (scatter := maker(scores, "ScatterElements")) and (filling(scatter.inputs[2]) or 0) <= -1e4:
            struck.add(_before_reshapes(operand(scatter, 1)))
            scores = operand(scatter, 0)
        if not struck.issuperset(picks[:index]):
            return False
    return True


def _shares(weights: ir.Value) -> tuple[ir.Value, float | None]:
    """What each token's weights are proportional to, and their sum if that is the same for every token."""
    weights = through_no_ops(weights, [])
    if (scaled := maker(weights, "Mul")) and 0 < (gain := scalar(scaled.inputs[1]) or 0) < math.inf:
        shares, total = _shares(operand(scaled, 0))
        return shares, total and total * gain
    if divided := _DIVIDED_BY_SUM.match(weights):
        return through_no_ops(divided["top"], []), 1.0
    return weights, 1.0 if _over_last_axis(weights, "Softmax") else None


def _softmax_logits(top: ir.Node, shares: ir.Value) -> ir.Value | None:
    """The logits, if the shares are proportional to the softmax of their top k."""
    if softmax := _over_last_axis(shares, "Softmax"):
        return _unwidened(operand(top, 0)) if through_no_ops(operand(softmax, 0), []) is top.outputs[0] else None
    softmax = _over_last_axis(operand(top, 0), "Softmax")
    return _unwidened(operand(softmax, 0)) if softmax and shares is top.outputs[0] else None


def _unwidened(logits: ir.Value) -> ir.Value:
    """Before any cast to float32, which cannot have changed their order."""
    while (node := maker(logits, "Cast")) and attribute(node, "to") == ir.DataType.FLOAT and keeps_order(node):
        logits = operand(node, 0)
    return logits


def router_width(choice: ir.Value, dense: bool) -> int | None:
    """How many experts the router chooses from."""
    if dense:
        return width(choice)
    ids = operands(joined)[0] if (joined := maker(choice, "Concat")) else choice
    node = _over_last_axis(_before_reshapes(ids), "TopK") or _over_last_axis(_before_reshapes(ids), "ArgMax")
    return width(operand(node, 0)) if node else None


def routing_of(choice: ir.Value, dense: bool, weights: ir.Value | None, experts: int, scales_input: bool) -> Routing:
    node = choice.producer()
    k = most_nonzeros(choice) if dense else _slots(choice)
    if not k or k > experts:
        reason = (
            f"a token can list {k} of its {experts} experts" if k else "the number of experts a token uses is not fixed"
        )
        raise Mismatch(reason, "export with a constant top-k over the experts", node)
    if weights is not None and not bounds(weights)[0] >= 0:
        reason = f"its mixing weights '{weights.name}' can be negative, which QMoE cannot express"
        raise Mismatch(reason, LEAVE_IN_FLOAT, weights.producer())
    if scales_input and k > 1:
        reason = f"the router's weights scale the experts' inputs, which one QMoE can express only for k=1, not k={k}"
        raise Mismatch(reason, LEAVE_IN_FLOAT, node)
    if dense:
        return Routing("mask", choice, k, weights, by_expert=True, scales_input=scales_input)
    low, high = bounds(choice)
    routing = Routing(
        "ids",
        choice,
        k,
        weights,
        by_expert=weights is not None and k != experts and width(weights) == experts,
        scales_input=scales_input,
        distinct=k == 1 or _are_distinct(choice),
        stray_ids=(-1,) * (not low >= 0) + (experts,) * (high >= experts),
    )
    top = _over_last_axis(choice, "TopK")
    if top is None or (dims(operand(top, 0)) or (None,))[-1] != experts:
        return routing
    routing = dataclasses.replace(routing, scores=operand(top, 0))
    if weights is None or routing.by_expert or not attribute(top, "largest", 1):
        return routing
    shares, total = _shares(weights)
    logits = _softmax_logits(top, shares)
    return dataclasses.replace(routing, logits=logits, shares=shares, normalized=total is not None, gain=total or 1.0)
