"""Sigmoid(alpha * g) -> silu(g) / g;  Erf(g / sqrt(2)) + 1 -> 2 * gelu(g) / g;  Tanh(...) + 1 -> 2 * gelu_tanh(g) / g

These are the factors that make an activation function once they are multiplied by their argument `g`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import onnx_ir as ir
from onnxscript.rewriter.pattern import RewriteRule

from onnx_qmoe.rules.graph.constants import is_about, with_scalar
from onnx_qmoe.rules.graph.nodes import op_of, operand, operands, producer_of

GatedFunction: TypeAlias = Literal["silu", "gelu", "gelu_tanh"]


class Gate(NamedTuple):
    """`factor * g` times the gate is `function(g)`."""

    function: GatedFunction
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
_NO_MODEL = ir.Model(ir.Graph([], [], nodes=[]), ir_version=10)  # the matcher wants a model, and never reads it


def _in_any_order(*patterns: Callable[..., Any]) -> list[RewriteRule]:
    """Make read-only rules in which the operands of each Add and Mul match in either order."""
    return [rule for pattern in patterns for rule in RewriteRule(pattern, lambda *_, **__: None).commute()]


_GELUS: dict[str, tuple[GatedFunction, list[RewriteRule]]] = {
    "Erf": ("gelu", _in_any_order(_erf_of_quotient, _erf_of_product)),
    "Tanh": ("gelu_tanh", _in_any_order(_tanh_of_power, _tanh_of_product, _tanh_of_factors)),
}


def gate_of(value: ir.Value) -> Gate | None:
    node = producer_of(value, "Sigmoid", "Add")
    if node is None:
        return None
    if node.op_type == "Sigmoid":
        return _sigmoid_gate(node)
    for source in operands(node):  # asking for the Erf or the Tanh first spares most calls of the matcher
        if producer_of(source, *_GELUS):
            return _gelu_gate(node, *_GELUS[op_of(source.producer())])
    return None


def _gelu_gate(node: ir.Node, function: GatedFunction, rules: list[RewriteRule]) -> Gate | None:
    assert node.graph is not None
    for rule in rules:
        found = rule.match(_NO_MODEL, node.graph, node, check_nodes_are_removable=False)
        if found and all(is_about(value, _CONSTANTS[name]) for name, value in found.bindings.items() if name != "g"):
            return Gate(function, found.bindings["g"], found.nodes, factor=0.5)
    return None


def _sigmoid_gate(sigmoid: ir.Node) -> Gate:
    scaling = producer_of(sigmoid.inputs[0], "Mul")
    scaled = with_scalar(scaling)
    if scaling is None or scaled is None or scaled[1] == 0:
        return Gate("silu", operand(sigmoid, 0), [sigmoid])
    return Gate("silu", scaled[0], [sigmoid, scaling], alpha=scaled[1])
