"""What lies between an expert's two products: `f(gate) * up`, or `f(up)`.

Exporters group the multiplications in every possible way, so the product is flattened into factors
and each factor is looked up on its own.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import scalar
from onnx_qmoe.rules.graph.nodes import attribute, op_of, operand, operands, optional_operand, producer_of
from onnx_qmoe.rules.graph.plumbing import through_no_ops
from onnx_qmoe.rules.moe.gates import GATES
from onnx_qmoe.rules.moe.layer import Activation, Function

_MOST_FACTORS = 8
_NO_BOUND = 65504  # exporters write a type's extreme for a side that is not clipped


class Feed(NamedTuple):
    """A value that enters the activation. ONNX Runtime fuses a bias, or the whole product, into some functions."""

    value: ir.Value
    fused_into: ir.Node | None = None
    rows: int | None = None  # the half of it that a gated operator takes


class Match(NamedTuple):
    activation: Activation
    gate: Feed | None
    up: Feed
    gain: float = 1.0  # a number that multiplies the activation


class _Factor(NamedTuple):
    function: Function
    feed: Feed
    alpha: float = 1.0
    needs: float | None = None  # if set, it is a function only when multiplied by its argument and by this


_FUNCTIONS: dict[str, Function] = {
    "Relu": "relu",
    "Gelu": "gelu",
    "Swish": "silu",
    "com.microsoft.Gelu": "gelu",
    "com.microsoft.BiasGelu": "gelu",
    "com.microsoft.FastGelu": "gelu_tanh",
    "com.microsoft.QuickGelu": "silu",
}


def factors_of(
    value: ir.Value, seen: list[ir.Node], stays_whole: Collection[ir.Value] = (), budget: int = _MOST_FACTORS
) -> list[ir.Value]:
    if value in stays_whole:
        return [value]
    value = through_no_ops(value, seen)
    node = producer_of(value, "Mul", "Pow")
    if node is None or not budget:
        return [value]
    sides = operands(node)
    if node.op_type == "Pow":
        if scalar(node.inputs[1]) != 2:
            return [value]
        sides = [sides[0], sides[0]]
    seen.append(node)
    return [factor for side in sides for factor in factors_of(side, seen, stays_whole, budget // 2)]


def _single_operator(node: ir.Node, seen: list[ir.Node]) -> _Factor:
    seen.append(node)
    feed = Feed(through_no_ops(operand(node, 0), seen))
    if optional_operand(node, 1) is not None:  # a bias
        feed = feed._replace(fused_into=node)
    if attribute(node, "approximate") == "tanh":
        return _Factor("gelu_tanh", feed)
    if node.op_type == "QuickGelu":
        return _Factor("silu", feed, attribute(node, "alpha", 1.702))
    return _Factor(_FUNCTIONS[op_of(node)], feed, attribute(node, "alpha", 1.0))


def _factor(value: ir.Value, seen: list[ir.Node]) -> _Factor | None:
    node = value.producer()
    if node is None:
        return None
    if op_of(node) == "com.microsoft.FusedGemm" and attribute(node, "activation") == "Relu":
        return _Factor("relu", Feed(value, node))
    if op_of(node) in _FUNCTIONS:
        return _single_operator(node, seen)
    clamp = _clamp(node) if op_of(node) in ("Clip", "Max") else None
    if clamp is not None and clamp[1:] == (0, math.inf):
        seen.append(node)
        return _Factor("relu", Feed(through_no_ops(clamp[0], seen)))
    for gate in GATES:
        found = gate.match(value)
        if found:
            seen += found["nodes"]
            feed = Feed(through_no_ops(found["g"], seen))
            return _Factor(gate.function, feed, scalar(found.get("alpha")) or 1.0, gate.factor)
    return None


def _with_scalar(node: ir.Node) -> tuple[ir.Value, float] | None:
    """A binary node's computed operand and its constant one."""
    if len(node.inputs) != 2:
        return None
    for data, other in (node.inputs, node.inputs[::-1]):
        number = scalar(other)
        if data is not None and number is not None:
            return data, number
    return None


def _clamp(node: ir.Node) -> tuple[ir.Value, float, float] | None:
    """What a Clip, Min or Max clamps, and its bounds, if they are constant."""
    if node.op_type == "Clip":
        limits = [-math.inf, math.inf]
        for index, side in enumerate(node.inputs[1:3]):
            number = scalar(side)
            if number is not None:
                limits[index] = number
            elif side is not None:
                return None
        return operand(node, 0), limits[0], limits[1]
    found = _with_scalar(node)
    if found is None:
        return None
    if node.op_type == "Min":
        return found[0], -math.inf, found[1]
    return found[0], found[1], math.inf


def _unclamped(value: ir.Value, seen: list[ir.Node]) -> tuple[ir.Value, float, float]:
    """What is clamped, and the bounds."""
    low, high = -math.inf, math.inf
    while node := producer_of(value, "Clip", "Min", "Max"):
        clamp = _clamp(node)
        if clamp is None:
            break
        seen.append(node)
        value, low, high = through_no_ops(clamp[0], seen), max(low, clamp[1]), min(high, clamp[2])
    if low <= -_NO_BOUND:
        low = -math.inf
    if high >= _NO_BOUND:
        high = math.inf
    return value, low, high


def _unshifted(value: ir.Value, seen: list[ir.Node]) -> tuple[ir.Value, float]:
    """What a number is added to, and the number."""
    shift = producer_of(value, "Add")
    found = None if shift is None else _with_scalar(shift)
    if shift is None or found is None:
        return value, 0.0
    seen.append(shift)
    return through_no_ops(found[0], seen), found[1]


def _gated_operator(node: ir.Node, seen: list[ir.Node]) -> Match | None:
    """SwiGLU(gate, up) or GeGLU(gate, up), as their schemas define them"""
    seen.append(node)
    gate, up = through_no_ops(operand(node, 0), seen), optional_operand(node, 1)
    if not node.domain:
        factor = _Factor("silu", Feed(gate), attribute(node, "alpha", 1.0))
        if node.op_type == "GeGLU":
            factor = _Factor(_gelu_of(node), Feed(gate))
        return _gated(factor, through_no_ops(operand(node, 1), seen), seen)
    alpha, beta = attribute(node, "activation_alpha", 1.0), attribute(node, "activation_beta", 0.0)
    limit = attribute(node, "limit", 0.0)
    activation = Activation("silu", True, alpha, beta, limit if 0 < limit < _NO_BOUND else math.inf)
    if up is None:
        return Match(activation, Feed(gate, rows=0), Feed(gate, rows=1))
    return Match(activation, Feed(gate), Feed(up))


def _gelu_of(node: ir.Node) -> Function:
    return "gelu_tanh" if attribute(node, "approximate") == "tanh" else "gelu"


def _gated(factor: _Factor, up: ir.Value, seen: list[ir.Node]) -> Match | None:
    up, beta = _unshifted(up, seen)
    gate, gate_low, limit = _unclamped(factor.feed.value, seen)
    up, up_low, up_high = _unclamped(up, seen)
    clamped_before_bias = factor.feed.fused_into is not None and gate is not factor.feed.value
    if (gate_low, up_low, up_high) != (-math.inf, -limit, limit) or limit <= 0 or clamped_before_bias:
        return None
    activation = Activation(factor.function, True, factor.alpha, beta, limit)
    return Match(activation, factor.feed._replace(value=gate), Feed(up))


def match_activation(factors: Sequence[ir.Value], seen: list[ir.Node]) -> Match | None:
    """The activation that is the product of these. Every node that it accounts for is added to `seen`."""
    operator = producer_of(next(iter(factors), None), "SwiGLU", "GeGLU", "com.microsoft.SwiGLU")
    if operator is not None and len(factors) == 1:
        return _gated_operator(operator, seen)
    number, functions, plain = 1.0, [], []
    for part in factors:
        constant_factor = scalar(part)
        if constant_factor is not None:
            number *= constant_factor
            continue
        function = _factor(part, seen)
        if function is None:
            plain.append(part)
        else:
            functions.append(function)
    if len(functions) == 2 and functions[0] == functions[1] and functions[0].function == "relu" and not plain:
        functions = [functions[0]._replace(function="relu2")]
    if len(functions) != 1 or not 0 < abs(number) < math.inf:
        return None
    factor = functions[0]
    gain = number / (factor.needs or 1.0)
    if factor.needs:
        if factor.feed.value not in plain:
            return None
        plain.remove(factor.feed.value)
    if not plain:
        return Match(Activation(factor.function, False, factor.alpha), None, factor.feed, gain)
    if len(plain) > 1:
        return None
    found = _gated(factor, plain[0], seen)
    return found and found._replace(gain=gain)
