"""What can be proved about a router. It stays in the graph; these facts pick the glue that feeds QMoE."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import onnx_ir as ir

from onnx_qmoe.rules.graph.bounds import bounds
from onnx_qmoe.rules.graph.constants import axes_of, filling, integer, scalar
from onnx_qmoe.rules.graph.mismatch import LEAVE_IN_FLOAT, Mismatch
from onnx_qmoe.rules.graph.nodes import attribute, axis_of, maker, op_of, operand, operands
from onnx_qmoe.rules.graph.patterns import Piece
from onnx_qmoe.rules.graph.plumbing import keeps_order, skip, through_no_ops
from onnx_qmoe.rules.graph.shapes import dims, is_last_axis, width
from onnx_qmoe.rules.moe.layer import ChoiceKind, Routing
from onnx_qmoe.rules.moe.sparsity import most_nonzeros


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


def _over_last_axis(value: ir.Value, *ops: str) -> ir.Node | None:
    node = maker(through_no_ops(value, []), *ops)
    if node is None or not is_last_axis(axis_of(node), operand(node, 0)):
        return None
    return node


def _before_reshapes(value: ir.Value) -> ir.Value:
    return skip(keeps_order, value, [])


def _slots(ids: ir.Value) -> int | None:
    """How many experts each token lists."""
    node = _over_last_axis(ids, "TopK", "ArgMax")
    if node is None:
        return width(ids)
    if node.op_type == "ArgMax":
        return 1
    return integer(operand(node, 1))


def _struck_out(scores: ir.Value) -> set[ir.Value]:
    """The ids whose scores were set to minus infinity."""
    struck = set()
    scatter = maker(scores, "ScatterElements")
    while scatter is not None and (filling(scatter.inputs[2]) or 0) <= -1e4:
        struck.add(_before_reshapes(operand(scatter, 1)))
        scatter = maker(operand(scatter, 0), "ScatterElements")
    return struck


def _are_distinct(ids: ir.Value) -> bool:
    """Ids from one TopK, or from a sparse mixer: each further pick is made with the earlier ones struck out."""
    joined = maker(ids, "Concat")
    if joined is None:
        return _over_last_axis(ids, "TopK") is not None
    picks = [_before_reshapes(part) for part in operands(joined)]
    for index, pick in enumerate(picks):
        node = _over_last_axis(pick, "ArgMax", "TopK")
        if node is None or not _struck_out(operand(node, 0)).issuperset(picks[:index]):
            return False
    return True


def _shares(weights: ir.Value) -> tuple[ir.Value, float | None]:
    """What each token's weights are proportional to, and their sum if that is the same for every token."""
    weights = through_no_ops(weights, [])
    scaled = maker(weights, "Mul")
    if scaled is not None:
        gain = scalar(scaled.inputs[1]) or 0
        if 0 < gain < math.inf:
            shares, total = _shares(operand(scaled, 0))
            return shares, total and total * gain
    normalized = _NORMALIZED.match(weights)
    if normalized:
        return through_no_ops(normalized["shares"], []), 1.0
    if _over_last_axis(weights, "Softmax"):
        return weights, 1.0
    return weights, None


def _softmax_logits(top: ir.Node, shares: ir.Value) -> ir.Value | None:
    """The logits, if the shares are proportional to the softmax of their top k."""
    after, before = _over_last_axis(shares, "Softmax"), _over_last_axis(operand(top, 0), "Softmax")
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


def router_width(choice: ir.Value, kind: ChoiceKind) -> int | None:
    """How many experts the router chooses from."""
    if kind == "mask":
        return width(choice)
    joined = maker(choice, "Concat")
    if joined is not None:
        choice = operand(joined, 0)
    node = _over_last_axis(_before_reshapes(choice), "TopK", "ArgMax")
    if node is None:
        return None
    return width(operand(node, 0))


def routing_of(
    choice: ir.Value, kind: ChoiceKind, weights: ir.Value | None, experts: int, scales_input: bool
) -> Routing:
    node = choice.producer()
    k = most_nonzeros(choice) if kind == "mask" else _slots(choice)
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
    if kind == "mask":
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
