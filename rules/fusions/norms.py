"""x * rsqrt(mean(x * x) + epsilon) * weight -> an RMS norm; and Norm(a + b) -> one node with the sum as well."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import axes_of, fixed_tensor, scalar, with_scalar
from onnx_qmoe.rules.graph.nodes import attribute, both_orders, op_of, operand, operands, producer_of, readers, skip
from onnx_qmoe.rules.graph.shapes import dims, dtype_of, is_last_axis, keeps_values, width
from onnx_qmoe.rules.matmuls import NODE_TYPES

NORMS = ("SimplifiedLayerNormalization", "RMSNormalization")


class RmsNorm(NamedTuple):
    x: ir.Value
    y: ir.Value  # of x's type
    weight: ir.TensorProtocol | None
    epsilon: float


class SkipNorm(NamedTuple):
    addition: ir.Node
    norm: ir.Node


def find_rms_norms(graph: ir.Graph) -> Iterator[RmsNorm]:
    """Find the RMS norms over the last axis that are spelt out, each with the casts and the weight around it."""
    for node in graph:
        for wide, epsilon in _normalized_by(node):
            x = skip(lambda cast: op_of(cast) == "Cast" and keeps_values(cast), wide)
            found = _with_its_tail(x, node.outputs[0], epsilon) or _with_its_tail(wide, node.outputs[0], epsilon)
            if found is not None:
                yield found


def _normalized_by(node: ir.Node) -> Iterator[tuple[ir.Value, float]]:
    """What the node divides by its root mean square, and the epsilon."""
    candidates: list[tuple[ir.Value, ir.Value | None]] = []
    if op_of(node) == "Div":
        candidates = [(operand(node, 0), _under(operand(node, 1), "Sqrt"))]
    elif op_of(node) == "Mul":
        candidates = [(x, _under_inverse_root(factor)) for x, factor in both_orders(node)]
    for x, variance in candidates:
        shifted = with_scalar(producer_of(variance, "Add"))
        if shifted is not None and _is_mean_square(shifted[0], x):
            yield x, shifted[1]


def _under(value: ir.Value | None, op: str) -> ir.Value | None:
    node = producer_of(value, op)
    if node is None:
        return None
    return operand(node, 0)


def _under_inverse_root(value: ir.Value) -> ir.Value | None:
    power, quotient = producer_of(value, "Pow"), producer_of(value, "Div")
    if power is not None and scalar(power.inputs[1]) == -0.5:
        return operand(power, 0)
    if quotient is not None and scalar(quotient.inputs[0]) == 1:
        return _under(operand(quotient, 1), "Sqrt")
    return _under(_under(value, "Reciprocal"), "Sqrt")


def _is_mean_square(value: ir.Value, x: ir.Value) -> bool:
    mean = producer_of(value, "ReduceMean")
    if mean is None or not attribute(mean, "keepdims", 1):
        return False
    axes, square = axes_of(mean) or [], producer_of(operand(mean, 0), "Mul", "Pow")
    if len(axes) != 1 or not is_last_axis(axes[0], x) or square is None or square.inputs[0] is not x:
        return False
    if square.op_type == "Pow":
        return scalar(square.inputs[1]) == 2
    return square.inputs[1] is x


def _with_its_tail(x: ir.Value, normalized: ir.Value, epsilon: float) -> RmsNorm | None:
    """The longest run of casts and one weight behind the norm that ends in x's type."""
    if dtype_of(x) not in NODE_TYPES or width(x) is None or len(dims(x) or ()) < 2:
        return None
    found, y, weight = None, normalized, None
    while True:
        if dtype_of(y) == dtype_of(x):
            found = RmsNorm(x, y, weight, epsilon)
        following = readers(y)
        if len(following) != 1 or y.is_graph_output():
            return found
        [node] = following
        if op_of(node) == "Mul" and weight is None:
            weight = _vector(node, y, width(x))
            if weight is None:
                return found
        elif op_of(node) != "Cast" or dtype_of(node.outputs[0]) not in (dtype_of(x), ir.DataType.FLOAT):
            return found
        y = node.outputs[0]


def _vector(product: ir.Node, y: ir.Value, size: int | None) -> ir.TensorProtocol | None:
    tensors = [fixed_tensor(value) for value in operands(product) if value is not y]
    return next((each for each in tensors if each is not None and each.shape.numpy() == (size,)), None)


def is_last_axis_norm(node: ir.Node | None) -> bool:
    if node is None or op_of(node) not in NORMS or len(node.outputs) > 1:
        return False
    x, weight = operands(node)
    is_plain = attribute(node, "stash_type", 1) == 1 and dtype_of(x) == dtype_of(weight)
    return is_plain and is_last_axis(attribute(node, "axis", -1), x) and dims(weight) == (width(x),)


def find_skip_norms(graph: ir.Graph) -> Iterator[SkipNorm]:
    """Find the norms of a sum of two [batch, tokens, width] values. No sum is in two of them."""
    for node in graph:
        if op_of(node) != "Add" or node.outputs[0].is_graph_output():
            continue
        one, other = (value.shape for value in operands(node))
        if one is None or len(one) != 3 or one.has_unknown_dim() or one != other:
            continue
        norms = [reader for reader in readers(node.outputs[0]) if reader.graph is graph and is_last_axis_norm(reader)]
        if norms and norms[0].inputs[0] is node.outputs[0]:
            yield SkipNorm(node, norms[0])
