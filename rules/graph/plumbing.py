"""Looking through nodes that move values without changing them."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import constant, integers
from onnx_qmoe.rules.graph.nodes import (
    CASTS,
    GATHERS,
    MEASURES,
    RESHAPES,
    SCATTERS,
    attribute,
    axis_of,
    data_inputs,
    memoized,
    op_of,
    op_set,
    operand,
    optional_operand,
    producer_of,
)
from onnx_qmoe.rules.graph.shapes import dims, dtype_of, keeps_values, size_along, width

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
    if op == "Mul":  # a trace writes the alpha of baddbmm
        factor = constant(optional_operand(node, 1))
        return factor is not None and not factor.ndim and bool(factor == 1)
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


def swaps_tokens_and_features(node: ir.Node) -> bool:
    """Whether the node transposes its last two axes, of which only the features' has a fixed size."""
    if op_of(node) != "Transpose":
        return False
    before, after = (dims(value) or () for value in (operand(node, 0), node.outputs[0]))
    return before[-2:].count(None) == 1 and after == (*before[:-2], *before[:-3:-1]) and len(before) > 1


def merged_groups(node: ir.Node) -> int | None:
    """G, if the node reshapes [.., G, n] to [.., G * n], and nothing merely repeated values along n."""
    if op_of(node) not in ("Reshape", "Flatten") or producer_of(node.inputs[0], "Expand", "Tile"):
        return None
    groups, size = size_along(operand(node, 0), -2) or 0, width(operand(node, 0)) or 0
    if min(groups, size) > 1 and width(node.outputs[0]) == groups * size:
        return groups
    return None


def is_outer_product(node: ir.Node) -> bool:
    """MatMul([.., n, 1], [.., 1, m]) sums nothing, and is a Mul."""
    return op_of(node) == "MatMul" and width(operand(node, 0)) == size_along(operand(node, 1), -2) == 1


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


def through_cancelled(value: ir.Value) -> ir.Value:
    """a - b + b or a + b - b -> a, as a straight-through estimator writes it. Rounding keeps a's zeros and signs."""
    last = producer_of(value, "Add", "Sub")
    if last is None:
        return value
    for first, cancelled in _orders(last):
        inner = producer_of(_before_copies(first), "Sub" if last.op_type == "Add" else "Add")
        for kept, term in _orders(inner) if inner is not None else ():
            if _before_copies(term) is _before_copies(cancelled):
                return kept
    return value


def _orders(node: ir.Node) -> list[tuple[ir.Value, ir.Value]]:
    left, right = operand(node, 0), operand(node, 1)
    if node.op_type == "Add":
        return [(left, right), (right, left)]
    return [(left, right)]


def _before_copies(value: ir.Value) -> ir.Value:
    return skip(lambda node: op_of(node) == "Identity", value, [])


def picked_index(value: ir.Value) -> int | None:
    """If the value is one fixed row or column of its producer's first input, which one."""
    node = producer_of(value, "Gather", "Slice", "Split", "SequenceAt")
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
    """A TopK that orders expert ids or rows, not scores."""
    if op_of(node) != "TopK":
        return False
    dtype = dtype_of(through_moves(operand(node, 0), []))
    if dtype is None:
        return not attribute(node, "largest", 1)
    return not dtype.is_floating_point()


def selection_of(origin: ir.Node) -> ir.Value:
    """What a sort orders, or the mask of which a NonZero or a Compress keeps the true places."""
    return operand(origin, int(origin.op_type == "Compress"))


def row_origins(gather: ir.Node) -> tuple[ir.Node, ...] | None:
    """The sorts, NonZeros and Compresses that choose what a gather takes; None if other data does."""
    if gather.op_type == "Compress":
        return (gather,)
    return index_origins(operand(gather, 1))


@memoized
def index_origins(index: ir.Value) -> tuple[ir.Node, ...] | None:
    """The sorts, NonZeros and Compresses that a row index is computed from; None if other data goes into it."""
    found: list[ir.Node] = []
    pending, seen = [index], {index}
    while pending:
        value = pending.pop()
        node = value.producer()
        op = op_of(node)
        if op == "Range" or op in MEASURES or constant(value) is not None:
            continue
        if node is None or op not in INDEX_OPS or (op == "TopK" and not is_sort(node)):
            return None
        if op == "NonZero":
            found.append(node)
        elif op == "TopK":
            found += [node, *(index_origins(operand(node, 0)) or ())]
        elif op in GATHERS and row_origins(node):
            found += [*(row_origins(node) or ()), *(index_origins(operand(node, 0)) or ())]
        else:
            sources = node.inputs if op in GATHERS | SCATTERS else data_inputs(node)
            pending += [source for source in sources if source is not None and source not in seen]
            seen.update(pending)
    return tuple(dict.fromkeys(found))


def picked_from(node: ir.Node) -> tuple[ir.Value, int]:
    """The tensor that a node picks one index from, and the axis."""
    if node.op_type == "SequenceAt":
        node = producer_of(node.inputs[0], "SplitToSequence") or node
    if node.op_type != "Slice":
        return operand(node, 0), axis_of(node)
    starts, stops = integers(operand(node, 1)) or [], integers(operand(node, 2)) or []
    axes = integers(optional_operand(node, 3)) or range(len(starts))
    single = [axis for axis, start, stop in zip(axes, starts, stops, strict=False) if stop == start + 1]
    return operand(node, 0), next(iter(single), 0)


def cuts_along_rows(node: ir.Node) -> bool:
    """Whether a cut or a pick takes entries of a list of rows, as opposed to one coordinate of them all."""
    source, axis = picked_from(node)
    axes = [axis]
    if node.op_type == "Slice":
        axes = integers(optional_operand(node, 3)) or [0]
    if producer_of(source, "NonZero"):
        return axes in ([1], [-1])
    return axes == [0] or (axes == [-1] and len(dims(source) or ()) == 1)


def through_expands(value: ir.Value) -> ir.Value:
    return skip(lambda node: op_of(node) == "Expand" or is_no_op(node), value, [])
