"""The factors that make an activation function once they are multiplied by their argument `g`."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import is_about, scalar
from onnx_qmoe.rules.graph.patterns import Piece
from onnx_qmoe.rules.moe.layer import Function


class Gate(Piece):
    """`factor * g * gate(g)` is `function(g)`."""

    function: ClassVar[Function]
    factor: ClassVar[float] = 1.0


class Sigmoid(Gate):
    """Sigmoid(g) -> silu(g) / g"""

    root, function = "Sigmoid", "silu"

    def pattern(self, op: Any, g: Any) -> Any:
        return op.Sigmoid(g)


class ScaledSigmoid(Gate):
    """Sigmoid(alpha * g) -> silu(g, alpha) / g"""

    root, feeder, function = "Sigmoid", "Mul", "silu"

    def pattern(self, op: Any, g: Any, alpha: Any) -> Any:
        return op.Sigmoid(op.Mul(g, alpha))

    def check(self, alpha: ir.Value, **_: Any) -> bool:
        return bool(scalar(alpha))


class ErfOfQuotient(Gate):
    """Erf(g / sqrt(2)) + 1 -> 2 * gelu(g) / g"""

    root, feeder, function, factor = "Add", "Erf", "gelu", 0.5

    def pattern(self, op: Any, g: Any, root: Any, one: Any) -> Any:
        return op.Add(op.Erf(op.Div(g, root)), one)

    def check(self, root: ir.Value, one: ir.Value, **_: Any) -> bool:
        return is_about(root, math.sqrt(2)) and is_about(one, 1)


class ErfOfProduct(Gate):
    """Erf(g * sqrt(1 / 2)) + 1 -> 2 * gelu(g) / g"""

    root, feeder, function, factor = "Add", "Erf", "gelu", 0.5

    def pattern(self, op: Any, g: Any, root: Any, one: Any) -> Any:
        return op.Add(op.Erf(op.Mul(g, root)), one)

    def check(self, root: ir.Value, one: ir.Value, **_: Any) -> bool:
        return is_about(root, math.sqrt(0.5)) and is_about(one, 1)


class TanhOfPower(Gate):
    """Tanh(sqrt(2 / pi) * (g + 0.044715 * g ** 3)) + 1 -> 2 * gelu_tanh(g) / g"""

    root, feeder, function, factor = "Add", "Tanh", "gelu_tanh", 0.5

    def pattern(self, op: Any, g: Any, one: Any, scale: Any, cubic: Any, three: Any) -> Any:
        return op.Add(op.Tanh(op.Mul(scale, op.Add(g, op.Mul(cubic, op.Pow(g, three))))), one)

    def check(self, one: ir.Value, scale: ir.Value, cubic: ir.Value, three: ir.Value, **_: Any) -> bool:
        return is_about(three, 3) and _are_gelu_constants(one, scale, cubic)


class TanhOfProduct(Gate):
    """Tanh(sqrt(2 / pi) * (g + 0.044715 * g * g * g)) + 1 -> 2 * gelu_tanh(g) / g"""

    root, feeder, function, factor = "Add", "Tanh", "gelu_tanh", 0.5

    def pattern(self, op: Any, g: Any, one: Any, scale: Any, cubic: Any) -> Any:
        return op.Add(op.Tanh(op.Mul(scale, op.Add(g, op.Mul(cubic, op.Mul(g, op.Mul(g, g)))))), one)

    def check(self, one: ir.Value, scale: ir.Value, cubic: ir.Value, **_: Any) -> bool:
        return _are_gelu_constants(one, scale, cubic)


class TanhOfFactors(Gate):
    """Tanh(g * sqrt(2 / pi) * (1 + 0.044715 * g * g)) + 1 -> 2 * gelu_tanh(g) / g"""

    root, feeder, function, factor = "Add", "Tanh", "gelu_tanh", 0.5

    def pattern(self, op: Any, g: Any, one: Any, scale: Any, cubic: Any, unit: Any) -> Any:
        return op.Add(op.Tanh(op.Mul(op.Mul(g, scale), op.Add(op.Mul(op.Mul(g, cubic), g), unit))), one)

    def check(self, one: ir.Value, scale: ir.Value, cubic: ir.Value, unit: ir.Value, **_: Any) -> bool:
        return is_about(unit, 1) and _are_gelu_constants(one, scale, cubic)


def _are_gelu_constants(one: ir.Value, scale: ir.Value, cubic: ir.Value) -> bool:
    return is_about(one, 1) and is_about(scale, math.sqrt(2 / math.pi)) and is_about(cubic, 0.044715)


GATES = (ScaledSigmoid(), Sigmoid(), ErfOfQuotient(), ErfOfProduct(), TanhOfPower(), TanhOfProduct(), TanhOfFactors())
