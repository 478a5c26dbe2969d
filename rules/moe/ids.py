"""A router's expert ids: where they come from, how many a token has, and which numbers they can be."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_qmoe.rules.graph.bounds import Interval, bounds
from onnx_qmoe.rules.graph.constants import integer, scalar, splat_value
from onnx_qmoe.rules.graph.nodes import (
    CASTS,
    GATHERS,
    RESHAPES,
    attribute,
    axis_of,
    data_inputs,
    memoized,
    op_of,
    operand,
    operands,
    producer_of,
)
from onnx_qmoe.rules.graph.plumbing import (
    index_origins,
    is_sort,
    keeps_order,
    only_moves,
    picked_from,
    picked_index,
    row_origins,
    skip,
    through_no_ops,
)
from onnx_qmoe.rules.graph.shapes import dims, dtype_of, is_last_axis, width

_DEEPEST = 12
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Equal": np.equal,
    "Less": np.less,
    "Greater": np.greater,
    "LessOrEqual": np.less_equal,
    "GreaterOrEqual": np.greater_equal,
    "Not": np.logical_not,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Mod": np.mod,
    "Min": np.minimum,
    "Max": np.maximum,
    "Where": np.where,
}


@memoized
def ids_behind(value: ir.Value) -> ir.Value:
    """The router's [.., k] ids, before they were flattened, clipped, cut into slots or sorted."""
    while node := value.producer():
        if picked_index(value) is not None:
            value = picked_from(node)[0]
        elif _rearranges(node, value):
            value = operand(node, 0)
        else:
            break
    return value


def _rearranges(node: ir.Node, value: ir.Value) -> bool:
    if op_of(node) in GATHERS:
        return bool(row_origins(node))
    if op_of(node) == "Clip":  # one that redirects a skip class is part of the router
        return not bounds(operand(node, 0))[1] > bounds(value)[1]
    return only_moves(node) or (value.index() == 0 and is_sort(node))


def ids_among_positions(index: ir.Value, depth: int = _DEEPEST) -> ir.Value | None:
    """The ids in an index such as `ids * T + arange(T)` or `stack(arange(T), ids)`. None if it has none."""
    if index_origins(index) == ():
        return None
    ids = ids_behind(index)
    node = producer_of(ids, "Add", "Mul", "Concat", "Where")
    if node is None or not depth:
        return ids
    parts = operands(node)[node.op_type == "Where" :]
    found = {ids_among_positions(part, depth - 1) for part in parts}
    computed = any(scalar(part) is None and index_origins(part) == () for part in parts)
    if len(found - {None}) == 1 and (computed or depth < _DEEPEST):
        return (found - {None}).pop()
    return ids


def over_last_axis(value: ir.Value, *ops: str) -> ir.Node | None:
    """The node that gives the value, if it is one of these and works along the last axis."""
    node = producer_of(through_no_ops(value, []), *ops)
    if node is None or not is_last_axis(axis_of(node), operand(node, 0)):
        return None
    return node


def _before_reshapes(value: ir.Value) -> ir.Value:
    return skip(keeps_order, value, [])


def slots_of(ids: ir.Value) -> int | None:
    """How many experts each token lists."""
    node = over_last_axis(ids, "TopK", "ArgMax")
    if node is not None:
        return 1 if node.op_type == "ArgMax" else integer(operand(node, 1))
    source = _mapped_from(ids)
    if source is not None and over_last_axis(source, "ArgMax"):
        return 1
    hashed = producer_of(ids, "Mod")
    if hashed is not None and dims(ids) == (None, None) and operand(hashed, 0).is_graph_input():  # of the token ids
        return 1
    return width(ids)


def classes_of(ids: ir.Value) -> int | None:
    """How many classes the router chooses from."""
    joined = producer_of(ids, "Concat", "Slice")
    if joined is not None:
        ids = operand(joined, 0)
    node = over_last_axis(_before_reshapes(ids), "TopK", "ArgMax")
    if node is None:
        return None
    return width(operand(node, 0))


def is_chosen(ids: ir.Value) -> bool:
    """Whether these are a router's picks, rather than a padding mask or a count."""
    first = producer_of(ids, "Concat", "Slice")
    return _mapped_from(ids if first is None else operand(first, 0)) is not None


def _struck_out(scores: ir.Value) -> set[ir.Value]:
    """The ids whose scores were set to minus infinity."""
    struck = set()
    scatter = producer_of(scores, "ScatterElements")
    while scatter is not None and (splat_value(scatter.inputs[2]) or 0) <= -1e4:
        struck.add(_before_reshapes(operand(scatter, 1)))
        scatter = producer_of(operand(scatter, 0), "ScatterElements")
    return struck


def are_distinct(ids: ir.Value) -> bool:
    """Ids from one TopK, or from a sparse mixer: each further pick is made with the earlier ones struck out."""
    joined, cut = producer_of(ids, "Concat"), producer_of(ids, "Slice")
    if cut is not None:
        return are_distinct(operand(cut, 0))
    if joined is None:
        return over_last_axis(ids, "TopK") is not None
    picks = [_before_reshapes(part) for part in operands(joined)]
    for index, pick in enumerate(picks):
        node = over_last_axis(pick, "ArgMax", "TopK")
        if node is None or not _struck_out(operand(node, 0)).issuperset(picks[:index]):
            return False
    return True


def id_bounds(ids: ir.Value) -> Interval:
    """Exact where each id is a function of one pick alone, as when a skip class is mapped to expert 0."""
    source = _mapped_from(ids)
    classes = None if source is None else classes_of(source)
    if source is not None and classes:
        mapped = by_id(ids, source, classes)
        if mapped is not None:
            return float(mapped.min()), float(mapped.max())
    return bounds(ids)


def by_id(value: ir.Value, ids: ir.Value, classes: int) -> np.ndarray | None:
    """If each element of the value is a function of one id alone: what it is for each id."""
    return _mapped(value, ids, np.arange(classes), _DEEPEST)


def _mapped_from(value: ir.Value, depth: int = _DEEPEST) -> ir.Value | None:
    """The indices of a TopK or an ArgMax that the value is an elementwise function of."""
    node = value.producer()
    if node is None or not depth:
        return None
    if node.op_type == "ArgMax" or (node.op_type == "TopK" and value.index() == 1):
        return value
    if op_of(node) not in _ELEMENTWISE and op_of(node) not in RESHAPES | CASTS | {"Clip"}:
        return None
    for source in data_inputs(node)[::-1]:
        found = source and _mapped_from(source, depth - 1)
        if found:
            return found
    return None


def _mapped(value: ir.Value | None, source: ir.Value, picks: np.ndarray, depth: int) -> np.ndarray | None:
    """What the value is for each of these picks."""
    if value is None:
        return None
    if source in (value, ids_behind(value)):
        return picks
    number, node = splat_value(value), value.producer()
    if number is not None:
        return np.array(number)
    if node is None or not depth:
        return None
    inputs = [_mapped(each, source, picks, depth - 1) for each in data_inputs(node)]
    if not inputs or any(each is None for each in inputs):
        return None
    if only_moves(node) or op_of(node) in CASTS:
        return _in_type_of(value, inputs[0])
    function = _ELEMENTWISE.get(op_of(node))
    if function is None or len(inputs) != getattr(function, "nin", 3) or attribute(node, "fmod"):
        return None
    with np.errstate(all="ignore"):
        return _in_type_of(value, function(*inputs))


def _in_type_of(value: ir.Value, numbers: Any) -> np.ndarray | None:
    dtype = dtype_of(value)
    if dtype is None or not np.isfinite(numbers).all():
        return None
    return np.asarray(numbers).astype(dtype.numpy()).astype(np.float64)
