"""Interval analysis: that mixing weights are never negative, and that ids name real experts."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import constant, filling, stored
from onnx_qmoe.rules.graph.nodes import CASTS, GATHERS, RESHAPES, attribute, op_of, operands, optional_operand
from onnx_qmoe.rules.graph.shapes import dims, dtype_of

Interval = tuple[float, float]

_ANY: Interval = (-math.inf, math.inf)
_POSITIVE: Interval = (0.0, math.inf)
_DEEPEST = 40
_FIXED = {
    **dict.fromkeys(("Softmax", "Sigmoid", "HardSigmoid", "Hardmax"), (0.0, 1.0)),
    **dict.fromkeys(("Exp", "Softplus", "Sqrt", "Relu", "Abs", "ReduceL1", "ReduceL2", "Shape", "Size"), _POSITIVE),
}
_SUBSETS = RESHAPES | GATHERS | CASTS | {"Slice", "Split", "Transpose", "Expand", "Tile", "ReduceMax", "ReduceMin"}
_UNIONS = {"Concat": slice(None), "Where": slice(1, None), "OneHot": slice(2, None), "ScatterElements": slice(0, 3, 2)}


def bounds(value: ir.Value) -> Interval:
    known: dict[ir.Value, Interval] = {}

    def of(source: ir.Value, depth: int) -> Interval:
        if source not in known:
            known[source] = _stored_bounds(source) or (computed(source, depth - 1) if depth else _ANY)
        return known[source]

    def computed(source: ir.Value, depth: int) -> Interval:
        node = source.producer()
        if node is None:
            return _ANY
        op, inputs = op_of(node), operands(node)
        if op in _FIXED:
            return _FIXED[op]
        if op == "ArgMax" or (op == "TopK" and source.index() == 1):
            shape, axis = dims(inputs[0]) or (), attribute(node, "axis", 0 if op == "ArgMax" else -1)
            size = shape[axis] if -len(shape) <= axis < len(shape) else None
            return 0.0, size - 1 if size else math.nan  # NaN: as many as the router has
        if op in _SUBSETS or op == "TopK":
            return of(inputs[0], depth)
        if op == "Clip":
            low, high = of(inputs[0], depth)
            floor, ceiling = (optional_operand(node, index) for index in (1, 2))
            low, high = (low, high) if floor is None else _pairwise(max, (low, high), of(floor, depth))
            return (low, high) if ceiling is None else _pairwise(min, (low, high), of(ceiling, depth))
        sides = [of(side, depth) for side in inputs[_UNIONS.get(op, slice(1 if op.startswith("Reduce") else None))]]
        return _combine(op, attribute(node, "reduction", "none"), sides)

    return of(value, _DEEPEST)


def _stored_bounds(value: ir.Value) -> Interval | None:
    if dtype_of(value) == ir.DataType.BOOL:
        return 0.0, 1.0
    tensor = stored(value)
    contents = tensor.numpy() if tensor is not None else constant(value)
    if contents is not None and contents.size:
        return float(np.min(contents)), float(np.max(contents))
    fill = filling(value)
    return None if fill is None else (fill, fill)


def _pairwise(pick: Callable[[float, float], float], left: Interval, right: Interval) -> Interval:
    return pick(left[0], right[0]), pick(left[1], right[1])


def _combine(op: str, reduction: str, sides: list[Interval]) -> Interval:
    if not sides:
        return _ANY
    lows, highs = zip(*sides, strict=True)
    if op in _UNIONS and reduction == "none":
        return min(lows), max(highs)
    if op in ("Max", "Min"):
        return (max(lows), max(highs)) if op == "Max" else (min(lows), min(highs))
    if op in ("Add", "Sum"):
        return sum(lows), sum(highs)
    if op == "Sub":
        return lows[0] - highs[1], highs[0] - lows[1]
    if op == "Mod" and lows[0] >= 0 and lows[1] > 0:
        return 0.0, highs[1] - 1
    if op == "Pow":
        return _POSITIVE if lows[0] >= 0 or sides[1] == (2, 2) else _ANY
    keeps_sign = op in ("Mul", "Div", "Reciprocal", "ReduceSum", "ReduceMean", "ScatterElements")
    return _POSITIVE if keeps_sign and all(low >= 0 for low in lows) else _ANY
