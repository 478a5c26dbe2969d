"""What lies between an expert's two products: `f(gate) * up`, or `f(up)`.

Exporters group the multiplications in every possible way, so the product is flattened into factors
and each factor is looked up on its own.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import is_about, scalar
from onnx_qmoe.rules.graph.nodes import attribute, maker, op_of, operand, operands, optional_operand
from onnx_qmoe.rules.graph.patterns import Piece
from onnx_qmoe.rules.graph.plumbing import through_no_ops
from onnx_qmoe.rules.moe.layer import Activation

_MOST_FACTORS = 8
_NO_BOUND = 65504  # exporters write a type's extreme for a side that is not clipped
_CUBIC, _TANH_SCALE = 0.044715, math.sqrt(2 / math.pi)


class Feed(NamedTuple):
    """A value that enters the activation. ONNX Runtime fuses a bias, or the whole product, into some functions."""

    value: ir.Value
    fused_into: ir.Node | None = None


class Match(NamedTuple):
    activation: Activation
    gate: Feed | None
    up: Feed


class _Factor(NamedTuple):
    function: Any
    feed: Feed
    alpha: float = 1.0
    needs: float | None = None  # if set, it is a function only when multiplied by its argument and by this


def _tanh_constants(one: ir.Value, scale: ir.Value, cubic: ir.Value, three: ir.Value | None = None, **_: Any) -> bool:
    cubed = three is None or is_about(three, 3)
    return cubed and is_about(one, 1) and is_about(scale, _TANH_SCALE) and is_about(cubic, _CUBIC)


# Factors that make a function once multiplied by `g` and by the number given.
_GATES = (
    (
        "silu",
        1.0,
        Piece("Sigmoid", lambda op, g, alpha: op.Sigmoid(op.Mul(g, alpha)), lambda g, alpha: bool(scalar(alpha))),
    ),
    ("silu", 1.0, Piece("Sigmoid", lambda op, g: op.Sigmoid(g))),
    (
        "gelu",
        0.5,
        Piece(
            "Add",
            lambda op, g, root, one: op.Add(op.Erf(op.Div(g, root)), one),
            lambda g, root, one: is_about(root, math.sqrt(2)) and is_about(one, 1),
        ),
    ),
    (
        "gelu",
        0.5,
        Piece(
            "Add",
            lambda op, g, root, one: op.Add(op.Erf(op.Mul(g, root)), one),
            lambda g, root, one: is_about(root, math.sqrt(0.5)) and is_about(one, 1),
        ),
    ),
    *(
        ("gelu_tanh", 0.5, Piece("Add", spelling, _tanh_constants))
        for spelling in (
            lambda op, g, one, scale, cubic, three: op.Add(
                op.Tanh(op.Mul(scale, op.Add(g, op.Mul(cubic, op.Pow(g, three))))), one
            ),
            lambda op, g, one, scale, cubic: op.Add(
                op.Tanh(op.Mul(scale, op.Add(g, op.Mul(cubic, op.Mul(g, op.Mul(g, g)))))), one
            ),
        )
    ),
)

_FUNCTIONS = {
    "Relu": "relu",
    "Gelu": "gelu",
    "Swish": "silu",
    "com.microsoft.Gelu": "gelu",
    "com.microsoft.BiasGelu": "gelu",
    "com.microsoft.FastGelu": "gelu_tanh",
    "com.microsoft.QuickGelu": "silu",
}


def _flatten(value: ir.Value, seen: list[ir.Node], budget: int = _MOST_FACTORS) -> list[ir.Value]:
    value = through_no_ops(value, seen)
    node = maker(value, "Mul", "Pow")
    if node is None or not budget or (node.op_type == "Pow" and scalar(node.inputs[1]) != 2):
        return [value]
    seen.append(node)
    sides = operands(node) if node.op_type == "Mul" else [operand(node, 0)] * 2
    return [factor for side in sides for factor in _flatten(side, seen, budget // 2)]


def _factor(value: ir.Value, seen: list[ir.Node]) -> _Factor | None:
    node = value.producer()
    if node is None:
        return None
    if op_of(node) == "com.microsoft.FusedGemm":
        return _Factor("relu", Feed(value, node)) if attribute(node, "activation") == "Relu" else None
    if function := _FUNCTIONS.get(op_of(node)):
        seen.append(node)
        feed = Feed(through_no_ops(operand(node, 0), seen), node if optional_operand(node, 1) is not None else None)
        alpha = attribute(node, "alpha", 1.702 if node.op_type == "QuickGelu" else 1.0)
        return _Factor("gelu_tanh" if attribute(node, "approximate") == "tanh" else function, feed, alpha)
    for function, needs, piece in _GATES:
        if found := piece.match(value):
            seen += found["nodes"]
            return _Factor(function, Feed(through_no_ops(found["g"], seen)), scalar(found.get("alpha")) or 1.0, needs)
    return None


def _with_scalar(node: ir.Node | None) -> tuple[ir.Value, float] | None:
    """A binary node's computed operand and its constant one."""
    for data, number in (node.inputs, node.inputs[::-1]) if node is not None and len(node.inputs) == 2 else ():
        if data is not None and (found := scalar(number)) is not None:
            return data, found
    return None


def _unclamped(value: ir.Value, seen: list[ir.Node]) -> tuple[ir.Value, float, float]:
    """What is clamped, and the bounds."""
    low, high = -math.inf, math.inf
    while node := maker(value, "Clip", "Min", "Max"):
        if node.op_type == "Clip":
            sides = zip((optional_operand(node, 1), optional_operand(node, 2)), (-math.inf, math.inf), strict=True)
            bottom, top = (default if side is None else scalar(side) for side, default in sides)
            inner = operand(node, 0)
        elif found := _with_scalar(node):
            inner, bound = found
            bottom, top = (-math.inf, bound) if node.op_type == "Min" else (bound, math.inf)
        else:
            break
        if bottom is None or top is None:
            break
        seen.append(node)
        value, low, high = through_no_ops(inner, seen), max(low, bottom), min(high, top)
    return value, low if low > -_NO_BOUND else -math.inf, high if high < _NO_BOUND else math.inf


def _gated(factor: _Factor, up: ir.Value, seen: list[ir.Node]) -> Match | None:
    beta = 0.0
    if found := _with_scalar(shift := maker(up, "Add")):
        assert shift is not None
        seen.append(shift)
        up, beta = through_no_ops(found[0], seen), found[1]
    gate, gate_low, limit = _unclamped(factor.feed.value, seen)
    up, up_low, up_high = _unclamped(up, seen)
    clamped_before_bias = factor.feed.fused_into is not None and gate is not factor.feed.value
    if (gate_low, up_low, up_high) != (-math.inf, -limit, limit) or limit <= 0 or clamped_before_bias:
        return None
    activation = Activation(factor.function, True, factor.alpha, beta, limit)
    return Match(activation, factor.feed._replace(value=gate), Feed(up))


def match_activation(value: ir.Value, seen: list[ir.Node]) -> Match | None:
    """The activation that gives this value. Every node that it accounts for is added to `seen`."""
    number, functions, plain = 1.0, [], []
    for part in _flatten(value, seen):
        if (found := scalar(part)) is not None:
            number *= found
        elif factor := _factor(part, seen):
            functions.append(factor)
        else:
            plain.append(part)
    if len(functions) == 2 and functions[0] == functions[1] and functions[0].function == "relu" and not plain:
        functions = [functions[0]._replace(function="relu2")]
    if len(functions) != 1 or number != (functions[0].needs or 1.0):
        return None
    factor = functions[0]
    if factor.needs:
        if factor.feed.value not in plain:
            return None
        plain.remove(factor.feed.value)
    if not plain:
        return Match(Activation(factor.function, False, factor.alpha), None, factor.feed)
    return _gated(factor, plain[0], seen) if len(plain) == 1 else None
