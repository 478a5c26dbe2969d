"""Min(a, high), Max(a, low) or Clip(a, low, high) with constant bounds -> Clamp(a, low, high)"""

from __future__ import annotations

import math
from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import scalar, with_scalar
from onnx_qmoe.rules.graph.nodes import operand, producer_of


class Clamp(NamedTuple):
    node: ir.Node
    data: ir.Value
    low: float = -math.inf
    high: float = math.inf


def clamp_of(value: ir.Value) -> Clamp | None:
    node = producer_of(value, "Clip", "Min", "Max")
    if node is None:
        return None
    if node.op_type == "Clip":
        return _from_clip(node)
    found = with_scalar(node)
    if found is None:
        return None
    data, bound = found
    if node.op_type == "Min":
        return Clamp(node, data, high=bound)
    return Clamp(node, data, low=bound)


def _from_clip(node: ir.Node) -> Clamp | None:
    limits = [-math.inf, math.inf]
    for index, side in enumerate(node.inputs[1:3]):
        number = scalar(side)
        if number is not None:
            limits[index] = number
        elif side is not None:
            return None
    return Clamp(node, operand(node, 0), *limits)
