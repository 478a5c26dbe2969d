"""Looking through nodes that move values without changing them."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import constant, integers
from onnx_qmoe.rules.graph.nodes import (
    CASTS,
    MEASURES,
    RESHAPES,
    attribute,
    maker,
    memoized,
    op_of,
    op_set,
    operand,
    operands,
    optional_operand,
)
from onnx_qmoe.rules.graph.shapes import keeps_values

_MOVES = RESHAPES | {"Transpose", "Expand", "Tile"}
TO_THE_END = 2**31 - 1  # what exporters write, at least, for an open slice

# What may compute indices, masks and shapes inside a region. The proof checks what they add up to.
INDEX_OPS = (RESHAPES | MEASURES) | op_set(
    "Add Sub Mul Div Mod Neg Abs Sign Floor Ceil Min Max Clip Sum Where Cast CastLike CumSum Range OneHot Equal "
    "Less Greater LessOrEqual GreaterOrEqual And Or Xor Not NonZero TopK Compress ConstantOfShape Gather GatherND "
    "GatherElements ScatterND ScatterElements Slice Split Concat Expand Tile Transpose Pad ReduceSum ReduceMax "
    "ReduceMin ReduceProd SplitToSequence SequenceAt"
)


def is_no_op(node: ir.Node) -> bool:
    """Whether the node passes its first input on, in the same shape."""
    op = op_of(node)
    if op in CASTS:
        return keeps_values(node)
    if op == "Transpose":
        return list(attribute(node, "perm", [1])) == list(range(len(attribute(node, "perm", []))))
    if op == "Slice":
        starts, stops, steps = (integers(optional_operand(node, index)) for index in (1, 2, 4))
        unit_steps = optional_operand(node, 4) is None or set(steps or ()) == {1}
        return set(starts or ()) == {0} and min(stops or [0]) >= TO_THE_END and unit_steps
    return op == "Identity" or (op in ("Concat", "Max", "Min", "Sum") and len(node.inputs) == 1)


def keeps_order(node: ir.Node) -> bool:
    """Whether the node passes its first input on, at most reshaped."""
    return op_of(node) in RESHAPES or is_no_op(node)


def only_moves(node: ir.Node) -> bool:
    """Whether the node rearranges or repeats its first input."""
    return op_of(node) in _MOVES or is_no_op(node)


def skip(passes: Callable[[ir.Node], bool], value: ir.Value, seen: list[ir.Node]) -> ir.Value:
    """Back along first inputs while the nodes pass the test. Each of them is added to `seen`."""
    node = value.producer()
    while node is not None and passes(node):
        seen.append(node)
        value = operand(node, 0)
        node = value.producer()
    return value


def through_no_ops(value: ir.Value, seen: list[ir.Node]) -> ir.Value:
    return skip(is_no_op, value, seen)


def through_moves(value: ir.Value, seen: list[ir.Node]) -> ir.Value:
    return skip(only_moves, value, seen)


def picked_index(value: ir.Value) -> int | None:
    """If the value is one fixed row or column of its producer's first input, which one."""
    node = maker(value, "Gather", "Slice", "Split")
    if node is None:
        return None
    if node.op_type == "Split":
        return value.index()
    picks = integers(operand(node, 1)) or []
    if node.op_type == "Slice":
        stops = integers(operand(node, 2)) or []
        picks = [start for start, stop in zip(picks, stops, strict=False) if stop == start + 1]
    return picks[0] if len(picks) == 1 else None


def is_sort(node: ir.Node) -> bool:
    """A TopK that orders expert ids. A router's TopK takes the largest."""
    return op_of(node) == "TopK" and not attribute(node, "largest", 1)


@memoized
def index_origins(index: ir.Value) -> tuple[ir.Node, ...] | None:
    """The sorts and NonZeros that a row index is computed from; None if other data goes into it."""
    found: dict[ir.Node, None] = {}
    pending, seen = [index], {index}
    while pending:
        value = pending.pop()
        node = value.producer()
        if constant(value) is not None or maker(value, "Range", *MEASURES):
            continue
        if node is None or op_of(node) not in INDEX_OPS or (node.op_type == "TopK" and not is_sort(node)):
            return None
        if node.op_type in ("TopK", "NonZero"):
            found[node] = None
        else:
            pending += [source for source in operands(node) if source not in seen]
            seen.update(pending)
    return tuple(found)
