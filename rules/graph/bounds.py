"""Interval analysis: that mixing weights are never negative, and that ids name real experts."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import constant, fixed_tensor, splat_value
from onnx_qmoe.rules.graph.nodes import (
    CASTS,
    GATHERS,
    RESHAPES,
    attribute,
    axis_of,
    op_of,
    op_set,
    operand,
    operands,
    optional_operand,
)
from onnx_qmoe.rules.graph.plumbing import through_cancelled
from onnx_qmoe.rules.graph.shapes import dtype_of, size_along

Interval = tuple[float, float]

_ANY: Interval = (-math.inf, math.inf)
_POSITIVE: Interval = (0.0, math.inf)
_DEEPEST = 40
_FIXED = {
    **dict.fromkeys(("Softmax", "Sigmoid", "HardSigmoid", "Hardmax"), (0.0, 1.0)),
    **dict.fromkeys(("Exp", "Softplus", "Sqrt", "Relu", "Abs", "ReduceL1", "ReduceL2", "Shape", "Size"), _POSITIVE),
}
_SUBSETS = RESHAPES | GATHERS | CASTS | {"Slice", "Split", "Transpose", "Expand", "Tile", "ReduceMax", "ReduceMin"}
_KEEP_SIGN = op_set("Mul Div Reciprocal ReduceSum ReduceMean CumSum ScatterElements ScatterND Einsum MatMul")
_UNIONS = {
    "Concat": slice(None),
    "Where": slice(1, None),
    "OneHot": slice(2, None),
    "ScatterElements": slice(0, 3, 2),
    "ScatterND": slice(0, 3, 2),
}


def bounds(*values: ir.Value) -> Interval:
    """The least and the greatest number that any of the values can hold."""
    analysis = _Analysis()
    lows, highs = zip(*(analysis.of(value, _DEEPEST) for value in values), strict=True)
    return float(np.min(lows)), float(np.max(highs))


class _Analysis:
    def __init__(self) -> None:
        self._known: dict[ir.Value, Interval] = {}

    def of(self, value: ir.Value, depth: int) -> Interval:
        if value not in self._known:
            self._known[value] = _stored_bounds(value) or _wrapped(self._computed(value, depth - 1), dtype_of(value))
        return self._known[value]

    def _computed(self, value: ir.Value, depth: int) -> Interval:
        node = value.producer()
        if node is None or depth < 0:
            return _ANY
        op, inputs = op_of(node), operands(node)
        if op in _FIXED:
            return _FIXED[op]
        if op == "ArgMax" or (op == "TopK" and value.index() == 1):
            return _index_bounds(node)
        if op in _SUBSETS or op == "TopK":
            return self.of(inputs[0], depth)
        kept = through_cancelled(value)
        if kept is not value and self.of(kept, depth)[0] >= 0:
            return _POSITIVE
        if op == "Clip":
            return self._clipped(node, depth)
        if op == "Range" and self.of(inputs[0], depth)[0] >= 0 and self.of(inputs[2], depth)[0] > 0:
            return _POSITIVE
        if op.startswith("Reduce") or op == "CumSum":
            inputs = inputs[:1]
        sides = [self.of(side, depth) for side in inputs[_UNIONS.get(op, slice(None))]]
        return _combine(op, attribute(node, "reduction", "none"), sides)

    def _clipped(self, node: ir.Node, depth: int) -> Interval:
        interval = self.of(operand(node, 0), depth)
        for pick, index in ((max, 1), (min, 2)):
            limit = optional_operand(node, index)
            if limit is not None:
                interval = _pairwise(pick, interval, self.of(limit, depth))
        return interval


def _wrapped(interval: Interval, dtype: ir.DataType | None) -> Interval:
    """A count or a position overflows a narrow integer type on an input of ordinary length."""
    if dtype is None or not dtype.is_integer() or dtype.bitwidth >= 32:
        return interval
    least, most = float(dtype.min), float(dtype.max)
    if interval[0] < least or interval[1] > most:
        return least, most
    return interval


def _index_bounds(node: ir.Node) -> Interval:
    return 0.0, (size_along(operand(node, 0), axis_of(node)) or math.nan) - 1  # NaN: as many as the router has


def _stored_bounds(value: ir.Value) -> Interval | None:
    if dtype_of(value) == ir.DataType.BOOL:
        return 0.0, 1.0
    tensor = fixed_tensor(value)
    contents = constant(value) if tensor is None else tensor.numpy()
    if contents is not None and contents.size:
        return float(np.min(contents)), float(np.max(contents))
    fill = splat_value(value)
    if fill is None:
        return None
    return fill, fill


def _pairwise(pick: Callable[[float, float], float], left: Interval, right: Interval) -> Interval:
    return pick(left[0], right[0]), pick(left[1], right[1])


def _combine(op: str, reduction: str, sides: list[Interval]) -> Interval:
    if not sides:
        return _ANY
    lows, highs = zip(*sides, strict=True)
    if op in _UNIONS and reduction == "none":
        return min(lows), max(highs)
    if op == "Max":
        return max(lows), max(highs)
    if op == "Min":
        return min(lows), min(highs)
    if op in ("Add", "Sum"):
        return sum(lows), sum(highs)
    if op == "Sub":
        return lows[0] - highs[1], highs[0] - lows[1]
    if op == "Mod" and lows[0] >= 0 and lows[1] > 0:
        return 0.0, highs[1] - 1
    if op == "Pow" and (lows[0] >= 0 or sides[1] == (2, 2)):
        return _POSITIVE
    if op == "Mul" and all(low >= 0 for low in lows) and all(high <= 1 for high in highs):
        return 0.0, 1.0
    if op in _KEEP_SIGN and all(low >= 0 for low in lows):
        return _POSITIVE
    return _ANY
