"""What lies between an expert's two linear layers: `f(gate) * up`, or `f(up)`.

Exporters group the multiplications in every possible way, so the product is flattened into factors
and each factor is looked up on its own.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import scalar, with_scalar
from onnx_qmoe.rules.graph.nodes import attribute, op_of, operand, operands, optional_operand, producer_of
from onnx_qmoe.rules.graph.walks import NEARBY
from onnx_qmoe.rules.moe.layer import Activation, Function
from onnx_qmoe.rules.normalize.clamps import clamp_of
from onnx_qmoe.rules.normalize.gates import gate_of
from onnx_qmoe.rules.normalize.moves import through_no_ops

_NO_BOUND = 65504  # exporters write a type's extreme for a side that is not clipped


class Feed(NamedTuple):
    """A value that enters the activation. ONNX Runtime fuses a bias, or the whole Gemm, into some functions."""

    value: ir.Value
    fused_into: ir.Node | None = None
    rows: int | None = None  # the half of it that a gated operator takes


class ActivationMatch(NamedTuple):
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
    "SwiGLU": "silu",
    "GeGLU": "gelu",
    "com.microsoft.Gelu": "gelu",
    "com.microsoft.BiasGelu": "gelu",
    "com.microsoft.FastGelu": "gelu_tanh",
    "com.microsoft.QuickGelu": "silu",
}
_GATED_OPS = ("SwiGLU", "GeGLU", "com.microsoft.SwiGLU")


def factors_of(value: ir.Value, seen: list[ir.Node], stays_whole: Collection[ir.Value] = ()) -> list[ir.Value]:
    """Flatten a tree of multiplications and squares. Its nodes are added to `seen`."""
    factors: list[ir.Value] = []
    pending = [value]
    while pending and len(factors) < NEARBY:
        value = pending.pop()
        if value in stays_whole:
            factors.append(value)
            continue
        value = through_no_ops(value, seen)
        node = value.producer()
        if node is not None and op_of(node) == "Mul":
            pending += reversed(operands(node))
            seen.append(node)
        elif node is not None and op_of(node) == "Pow" and scalar(node.inputs[1]) == 2:
            pending += [operand(node, 0), operand(node, 0)]
            seen.append(node)
        else:
            factors.append(value)
    return factors + pending


def _single_operator(node: ir.Node, feed: Feed) -> _Factor:
    if attribute(node, "approximate") == "tanh":
        return _Factor("gelu_tanh", feed)
    if node.op_type == "QuickGelu":
        return _Factor("silu", feed, attribute(node, "alpha", 1.702))
    return _Factor(_FUNCTIONS[op_of(node)], feed, attribute(node, "alpha", 1.0))


def _factor(value: ir.Value, seen: list[ir.Node]) -> _Factor | None:
    """Read the value as an activation function, or as the gate of one."""
    node, clamp, gate = value.producer(), clamp_of(value), gate_of(value)
    if clamp is not None and (clamp.low, clamp.high) == (0, math.inf):
        seen.append(clamp.node)
        return _Factor("relu", Feed(through_no_ops(clamp.data, seen)))
    if gate is not None:
        seen += gate.nodes
        return _Factor(gate.function, Feed(through_no_ops(gate.g, seen)), gate.alpha, gate.factor)
    if node is None:
        return None
    if op_of(node) == "com.microsoft.FusedGemm" and attribute(node, "activation") == "Relu":
        return _Factor("relu", Feed(value, node))
    if op_of(node) not in _FUNCTIONS or op_of(node) in _GATED_OPS:
        return None
    seen.append(node)
    source = through_no_ops(operand(node, 0), seen)
    if optional_operand(node, 1) is not None:  # a bias
        return _single_operator(node, Feed(source, fused_into=node))
    return _single_operator(node, Feed(source))


def _unclamped(value: ir.Value, seen: list[ir.Node]) -> tuple[ir.Value, float, float]:
    """Look through any clamps, and return what they clamp with its bounds."""
    low, high = -math.inf, math.inf
    while clamp := clamp_of(value):
        seen.append(clamp.node)
        value, low, high = through_no_ops(clamp.data, seen), max(low, clamp.low), min(high, clamp.high)
    if low <= -_NO_BOUND:
        low = -math.inf
    if high >= _NO_BOUND:
        high = math.inf
    return value, low, high


def _unshifted(value: ir.Value, seen: list[ir.Node]) -> tuple[ir.Value, float]:
    """Read the value as another plus a number."""
    shift = producer_of(value, "Add")
    found = with_scalar(shift)
    if shift is None or found is None:
        return value, 0.0
    seen.append(shift)
    return through_no_ops(found[0], seen), found[1]


def _gated_operator(node: ir.Node, seen: list[ir.Node]) -> ActivationMatch | None:
    """Read SwiGLU(gate, up) or GeGLU(gate, up), as their schemas define them."""
    seen.append(node)
    gate, up = through_no_ops(operand(node, 0), seen), optional_operand(node, 1)
    if not node.domain:
        return _gated(_single_operator(node, Feed(gate)), through_no_ops(operand(node, 1), seen), seen)
    alpha, beta = attribute(node, "activation_alpha", 1.0), attribute(node, "activation_beta", 0.0)
    limit = attribute(node, "limit", 0.0)
    if not 0 < limit < _NO_BOUND:
        limit = math.inf
    activation = Activation("silu", True, alpha, beta, limit)
    if up is None:
        return ActivationMatch(activation, Feed(gate, rows=0), Feed(gate, rows=1))
    return ActivationMatch(activation, Feed(gate), Feed(up))


def _gated(factor: _Factor, up: ir.Value, seen: list[ir.Node], gain: float = 1.0) -> ActivationMatch | None:
    up, beta = _unshifted(up, seen)
    gate, gate_low, limit = _unclamped(factor.feed.value, seen)
    up, up_low, up_high = _unclamped(up, seen)
    clamped_before_bias = factor.feed.fused_into is not None and gate is not factor.feed.value
    if (gate_low, up_low, up_high) != (-math.inf, -limit, limit) or limit <= 0 or clamped_before_bias:
        return None
    activation = Activation(factor.function, True, factor.alpha, beta, limit)
    return ActivationMatch(activation, factor.feed._replace(value=gate), Feed(up), gain)


def match_activation(factors: Sequence[ir.Value], seen: list[ir.Node]) -> ActivationMatch | None:
    """The activation that is the product of these. Every node that it accounts for is added to `seen`."""
    if not factors:
        return None
    operator = producer_of(factors[0], *_GATED_OPS)
    if operator is not None and len(factors) == 1:
        return _gated_operator(operator, seen)
    number, functions, plain = 1.0, [], []
    for part in factors:
        constant_factor, function = scalar(part), _factor(part, seen)
        if constant_factor is not None:
            number *= constant_factor
        elif function is not None:
            functions.append(function)
        else:
            plain.append(part)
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
        return ActivationMatch(Activation(factor.function, False, factor.alpha), None, factor.feed, gain)
    if len(plain) > 1:
        return None
    return _gated(factor, plain[0], seen, gain)
