"""Interval analysis, which shows that mixing weights are never negative and that ids name real experts."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import constant, fixed_tensor, splat_value
from onnx_qmoe.rules.graph.nodes import (
    attribute,
    axis_of,
    data_inputs,
    is_choice,
    op_of,
    operand,
    operands,
    optional_operand,
)
from onnx_qmoe.rules.graph.operators import CASTS, GATHERS, RESHAPES, SCATTERS, op_set
from onnx_qmoe.rules.graph.shapes import dtype_of, keeps_values, size_along
from onnx_qmoe.rules.graph.walks import memoized
from onnx_qmoe.rules.normalize.selection import selections_in
from onnx_qmoe.rules.normalize.straight_through import through_cancelled

Interval = tuple[float, float]

_ANY: Interval = (-math.inf, math.inf)
_POSITIVE: Interval = (0.0, math.inf)
_FIXED = {
    **dict.fromkeys(("Softmax", "Sigmoid", "HardSigmoid", "Hardmax"), (0.0, 1.0)),
    **dict.fromkeys(("Exp", "Softplus", "Sqrt", "Relu", "Abs", "ReduceL1", "ReduceL2", "Shape", "Size"), _POSITIVE),
}
_SUBSETS = RESHAPES | GATHERS | CASTS | op_set("Slice Split Transpose Expand Tile ReduceMax ReduceMin TopK")
_KEEP_SIGN = SCATTERS | op_set("Mul Div Reciprocal ReduceSum ReduceMean CumSum Einsum MatMul")
_ARITHMETIC = op_set("Max Min Add Sum Sub Mod Pow")


@memoized
def bounds(value: ir.Value) -> Interval:
    """The least and the greatest number that the value can hold."""
    return _stored_bounds(value) or _wrapped(_computed_bounds(value), dtype_of(value))


def is_zero_or_one(value: ir.Value) -> bool:
    dtype = dtype_of(value)
    return dtype is not None and not dtype.is_floating_point() and bounds(value) == (0, 1)


def _stored_bounds(value: ir.Value) -> Interval | None:
    if dtype_of(value) == ir.DataType.BOOL:
        return 0.0, 1.0
    tensor = fixed_tensor(value)
    contents = constant(value) if tensor is None else tensor.numpy()
    if contents is not None and contents.size:
        return float(np.min(contents)), float(np.max(contents))
    number = splat_value(value)
    if number is None:
        return None
    return number, number


def _wrapped(interval: Interval, dtype: ir.DataType | None) -> Interval:
    """Allow for an integer type that wraps: a narrow one, which a count overflows, or one without a sign."""
    if dtype is None or not dtype.is_integer() or (dtype.bitwidth >= 32 and dtype.is_signed()):
        return interval
    least, most = float(dtype.min), float(dtype.max)
    if interval[0] < least or interval[1] > most:
        return least, most
    return interval


def _computed_bounds(value: ir.Value) -> Interval:
    node = value.producer()
    if node is None:
        return _ANY
    op, inputs = op_of(node), operands(node)
    if op in _FIXED:
        return _FIXED[op]
    if is_choice(value):
        return 0.0, (size_along(inputs[0], axis_of(node)) or math.nan) - 1  # NaN: as many as the router has
    if op in CASTS and not keeps_values(node):  # it may drop a fraction
        low, high = bounds(inputs[0])
        return float(np.floor(low)), float(np.ceil(high))
    if op in _SUBSETS:
        return bounds(inputs[0])
    uncancelled = through_cancelled(value)
    if uncancelled is not value and bounds(uncancelled)[0] >= 0:
        return _POSITIVE
    if op == "Clip":
        return _clipped(node)
    if op == "Range" and bounds(inputs[0])[0] >= 0 and bounds(inputs[2])[0] > 0:
        return _POSITIVE
    alternatives = _alternatives(node)
    if alternatives:
        lows, highs = zip(*map(bounds, alternatives), strict=True)
        return min(lows), max(highs)
    if op in _KEEP_SIGN:
        return _of_sign_keeping(node)
    if op in _ARITHMETIC:
        return _of_arithmetic(node)
    return _ANY


def _alternatives(node: ir.Node) -> list[ir.Value]:
    """The inputs from one of which each element of the result is copied."""
    op = op_of(node)
    if op == "Concat" or (op in SCATTERS and attribute(node, "reduction", "none") == "none"):
        return data_inputs(node)
    if op == "OneHot":
        return [operand(node, 2)]
    return [selection.data for selection in selections_in(node)]


def _clipped(node: ir.Node) -> Interval:
    low, high = bounds(operand(node, 0))
    for pick, index in ((max, 1), (min, 2)):
        limit = optional_operand(node, index)
        if limit is not None:
            low, high = pick(low, bounds(limit)[0]), pick(high, bounds(limit)[1])
    return low, high


def _of_sign_keeping(node: ir.Node) -> Interval:
    sides = data_inputs(node)[::-1]  # signed weights settle it, and end the walk at the router's gate
    if not all(bounds(side)[0] >= 0 for side in sides):
        return _ANY
    if node.op_type == "Mul" and all(bounds(side)[1] <= 1 for side in sides):
        return 0.0, 1.0
    return _POSITIVE


def _of_arithmetic(node: ir.Node) -> Interval:
    op, sides = node.op_type, [bounds(side) for side in operands(node)]
    lows, highs = zip(*sides, strict=True)
    if op == "Max":
        return max(lows), max(highs)
    if op == "Min":
        return min(lows), min(highs)
    if op in ("Add", "Sum"):
        return sum(lows), sum(highs)
    if op == "Sub":
        return lows[0] - highs[1], highs[0] - lows[1]
    if op == "Mod" and lows[0] >= 0 and lows[1] > 0:
        dtype = dtype_of(node.outputs[0])
        if dtype is None or dtype.is_floating_point():
            return 0.0, highs[1]
        return 0.0, highs[1] - 1
    if op == "Pow" and (lows[0] >= 0 or sides[1] == (2, 2)):
        return _POSITIVE
    return _ANY
