"""The factors that make an activation function once they are multiplied by their argument `g`.

Sigmoid(alpha * g)                             -> silu(g) / g
Erf(g / sqrt(2)) + 1                           -> 2 * gelu(g) / g
Tanh(sqrt(2 / pi) * (g + 0.044715 * g^3)) + 1  -> 2 * gelu_tanh(g) / g
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import is_about, with_scalar
from onnx_qmoe.rules.graph.nodes import operand, producer_of
from onnx_qmoe.rules.graph.patterns import Pattern
from onnx_qmoe.rules.moe.layer import Function


class Gate(NamedTuple):
    """`factor * g` times the gate is `function(g)`."""

    function: Function
    g: ir.Value
    nodes: Sequence[ir.Node]
    factor: float = 1.0
    alpha: float = 1.0


def _erf_of_quotient(op: Any, g: Any, sqrt_2: Any, one: Any) -> Any:
    return op.Add(op.Erf(op.Div(g, sqrt_2)), one)


def _erf_of_product(op: Any, g: Any, sqrt_half: Any, one: Any) -> Any:
    return op.Add(op.Erf(op.Mul(g, sqrt_half)), one)


def _tanh_of_power(op: Any, g: Any, one: Any, scale: Any, cubic: Any, three: Any) -> Any:
    return op.Add(op.Tanh(op.Mul(scale, op.Add(g, op.Mul(cubic, op.Pow(g, three))))), one)


def _tanh_of_product(op: Any, g: Any, one: Any, scale: Any, cubic: Any) -> Any:
    return op.Add(op.Tanh(op.Mul(scale, op.Add(g, op.Mul(cubic, op.Mul(g, op.Mul(g, g)))))), one)


def _tanh_of_factors(op: Any, g: Any, one: Any, scale: Any, cubic: Any, unit: Any) -> Any:
    return op.Add(op.Tanh(op.Mul(op.Mul(g, scale), op.Add(op.Mul(op.Mul(g, cubic), g), unit))), one)


# What each variable of these patterns must hold. Exporters round the numbers to their own type.
_CONSTANTS = {
    "one": 1,
    "unit": 1,
    "three": 3,
    "sqrt_2": math.sqrt(2),
    "sqrt_half": math.sqrt(0.5),
    "scale": math.sqrt(2 / math.pi),
    "cubic": 0.044715,
}
_GELUS: dict[Pattern, Function] = {
    Pattern("Add", "Erf", _erf_of_quotient): "gelu",
    Pattern("Add", "Erf", _erf_of_product): "gelu",
    Pattern("Add", "Tanh", _tanh_of_power): "gelu_tanh",
    Pattern("Add", "Tanh", _tanh_of_product): "gelu_tanh",
    Pattern("Add", "Tanh", _tanh_of_factors): "gelu_tanh",
}


def gate_of(value: ir.Value) -> Gate | None:
    sigmoid = producer_of(value, "Sigmoid")
    if sigmoid is not None:
        return _sigmoid_gate(sigmoid)
    for pattern, function in _GELUS.items():
        for found in pattern.matches(value):
            if all(is_about(found.bindings[name], _CONSTANTS[name]) for name in found.bindings.keys() & _CONSTANTS):
                return Gate(function, found.bindings["g"], found.nodes, factor=0.5)
    return None


def _sigmoid_gate(sigmoid: ir.Node) -> Gate:
    scaling = producer_of(sigmoid.inputs[0], "Mul")
    scaled = with_scalar(scaling)
    if scaling is None or scaled is None or scaled[1] == 0:
        return Gate("silu", operand(sigmoid, 0), [sigmoid])
    return Gate("silu", scaled[0], [sigmoid, scaling], alpha=scaled[1])
