"""Why a bound, a threshold or a table among a region's nodes can hide nothing from the probes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from onnx_qmoe.rules.graph.bounds import Interval, bounds
from onnx_qmoe.rules.graph.constants import constant, integers, splat_value
from onnx_qmoe.rules.graph.mismatch import LEAVE_IN_FLOAT, Mismatch
from onnx_qmoe.rules.graph.nodes import (
    CASTS,
    RESHAPES,
    SCATTERS,
    axis_of,
    data_inputs,
    describe,
    op_of,
    op_set,
    operand,
    optional_operand,
    readers,
)
from onnx_qmoe.rules.graph.plumbing import TO_THE_END, keeps_order, skip
from onnx_qmoe.rules.graph.shapes import dtype_of, fixed_sizes, size_along

REACHED = 2  # every probe passes a threshold as small as this
REMOVE_LIMIT = "apply that limit to the router's weights instead, where it is kept; or " + LEAVE_IN_FLOAT
_ARITHMETIC = op_set("Add Sub Mul Div Mod Neg Sum")


def decides(node: ir.Node, how: str) -> Mismatch:
    reason = f"{describe(node)} {how} a size, a position or a count, so it may decide which tokens count"
    return Mismatch(reason, REMOVE_LIMIT, node)


def _extremes(value: ir.Value | None) -> Interval | None:
    contents = constant(value)
    if contents is not None and contents.size:
        return float(contents.min()), float(contents.max())
    fill = splat_value(value)
    return None if fill is None else (fill, fill)


def _is_small(value: ir.Value | None) -> bool:
    if value is None or dtype_of(skip(_is_cast, value, [])) == ir.DataType.BOOL:
        return True
    low, high = _extremes(value) or bounds(value)
    return low >= -REACHED and high <= REACHED


def _is_cast(node: ir.Node) -> bool:
    return op_of(node) in CASTS and dtype_of(node.outputs[0]) != ir.DataType.BOOL


def is_a_range(table: ir.Value) -> bool:
    """Whether a stored table is 0, 1, 2 and so on."""
    contents = constant(table)
    return contents is not None and np.array_equal(contents.ravel(), np.arange(contents.size))


def _bounds_by_axis(node: ir.Node) -> list[tuple[int, int | None, int | None]]:
    """Of a Slice: each axis that it does not take whole."""
    starts, stops = integers(operand(node, 1)), integers(operand(node, 2))
    axes = integers(optional_operand(node, 3)) or range(len(starts or stops or [0]))
    found = itertools.zip_longest(axes, starts or (), stops or ())
    return [(axis, start, stop) for axis, start, stop in found if start != 0 or stop is None or stop < TO_THE_END]


def cut_axes(node: ir.Node) -> int:
    return len(_bounds_by_axis(node)) if node.op_type == "Slice" else 1


def is_reached(node: ir.Node, largest_index: int, of_counts: bool) -> bool:
    """Whether the probes reach all that literal bounds can do: the axis has a fixed size, or they are small."""
    source = operand(node, 0)
    if node.op_type == "Pad":
        return _is_small(node.inputs[1])
    if node.op_type == "SplitToSequence":
        sizes = optional_operand(node, 1)
        return _is_small(sizes) or size_along(source, axis_of(node)) is not None
    for axis, start, stop in _bounds_by_axis(node):
        if size_along(source, axis) is not None:
            continue
        if start is None or stop is None:
            return False
        picks_experts = (of_counts or stop == start + 1) and 0 <= start < stop <= largest_index
        if not picks_experts and any(REACHED < abs(bound) < TO_THE_END for bound in (start, stop)):
            return False
    return True


def only_updates_a_scatter(value: ir.Value) -> bool:
    """A scatter fails unless it has as many updates as indices, so cutting them drops nothing unseen."""
    for node in readers(value):
        is_update = node.op_type in SCATTERS and node.inputs[2] is value and value not in node.inputs[:2]
        if not is_update and not (keeps_order(node) and only_updates_a_scatter(node.outputs[0])):
            return False
    return bool(readers(value))


def sizes_are_fixed(values: Iterable[ir.Value | None]) -> bool:
    """Whether each is arithmetic on literals and on the sizes of fixed axes."""
    for value in values:
        node = value and value.producer()
        if not node or constant(value) is not None or fixed_sizes(value):
            continue
        if op_of(node) not in _ARITHMETIC | RESHAPES | CASTS or not sizes_are_fixed(data_inputs(node)):
            return False
    return True
