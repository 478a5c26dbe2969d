"""A router's expert ids: where they come from, how many a token has, and which numbers they can be."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import integer, scalar, splat_value
from onnx_qmoe.rules.graph.nodes import attribute, data_inputs, is_choice, op_of, operand, operands, producer_of
from onnx_qmoe.rules.graph.operators import CASTS, RESHAPES
from onnx_qmoe.rules.graph.shapes import dims, dtype_of, width
from onnx_qmoe.rules.graph.walks import memoized
from onnx_qmoe.rules.moe.bounds import Interval, bounds
from onnx_qmoe.rules.normalize.moves import only_moves, over_last_axis, through_reshapes
from onnx_qmoe.rules.normalize.picks import pick_of
from onnx_qmoe.rules.normalize.row_indices import gathers_rows, is_positional, is_sort
from onnx_qmoe.rules.normalize.selection import MINUS_INFINITY, is_background, selections_in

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
_MAPS = {*_ELEMENTWISE, *RESHAPES, *CASTS, "Clip"}


@memoized
def ids_behind(value: ir.Value) -> ir.Value:
    """The router's [.., k] ids, before they were flattened, clipped, cut into slots or sorted."""
    node, pick = value.producer(), pick_of(value)
    if pick is not None:
        return ids_behind(pick.source)
    if node is not None and _rearranges(node, value):
        return ids_behind(operand(node, 0))
    return value


def _rearranges(node: ir.Node, value: ir.Value) -> bool:
    if op_of(node) == "Clip":  # one that redirects a skip class is part of the router
        return not bounds(operand(node, 0))[1] > bounds(value)[1]
    return only_moves(node) or gathers_rows(node) or (value.index() == 0 and is_sort(node))


def ids_among_positions(index: ir.Value) -> ir.Value | None:
    """The ids in an index such as `ids * T + arange(T)` or `stack(arange(T), ids)`, if it has any."""
    if is_positional(index):
        return None
    ids = ids_behind(index)
    if any(scalar(part) is None and is_positional(part) for part in _parts_of(ids)):
        return _only_ids_in(ids)
    return ids


def _parts_of(index: ir.Value) -> list[ir.Value]:
    node = index.producer()
    if node is None:
        return []
    if op_of(node) in ("Add", "Mul", "Concat"):
        return operands(node)
    return [selection.data for selection in selections_in(node)]


@memoized
def _only_ids_in(index: ir.Value) -> ir.Value:
    """The one part of the index that is no position, or else the index itself."""
    found = {_only_ids_in(ids_behind(part)) for part in _parts_of(index) if not is_positional(part)}
    if len(found) != 1:
        return index
    return found.pop()


def slots_of(ids: ir.Value) -> int | None:
    """How many experts each token lists."""
    top = over_last_axis(ids, "TopK")
    if top is not None:
        return integer(operand(top, 1))
    if over_last_axis(ids, "ArgMax") or over_last_axis(_mapped_from(ids) or ids, "ArgMax"):
        return 1
    hashed = producer_of(ids, "Mod")
    if hashed is not None and dims(ids) == (None, None) and operand(hashed, 0).is_graph_input():  # of the token ids
        return 1
    return width(ids)


def classes_of(ids: ir.Value) -> int | None:
    """How many classes the router chooses from."""
    node = over_last_axis(through_reshapes(_first_part(ids)), "TopK", "ArgMax")
    if node is None:
        return None
    return width(operand(node, 0))


def is_chosen(ids: ir.Value) -> bool:
    """Whether these are a router's picks, rather than a padding mask or a count."""
    return _mapped_from(_first_part(ids)) is not None


def _first_part(ids: ir.Value) -> ir.Value:
    """Look through a Concat of several picks, or a Slice that keeps some of them."""
    node = producer_of(ids, "Concat", "Slice")
    if node is None:
        return ids
    return operand(node, 0)


def _struck_out(scores: ir.Value) -> set[ir.Value]:
    """The ids whose scores were set to minus infinity."""
    struck = set()
    scatter = producer_of(scores, "ScatterElements")
    while scatter is not None and is_background(splat_value(scatter.inputs[2]), MINUS_INFINITY):
        struck.add(through_reshapes(operand(scatter, 1)))
        scatter = producer_of(operand(scatter, 0), "ScatterElements")
    return struck


def are_distinct(ids: ir.Value) -> bool:
    """Whether the ids come from one TopK, or each further pick is made with the earlier ones struck out."""
    joined, cut = producer_of(ids, "Concat"), producer_of(ids, "Slice")
    if cut is not None:
        return are_distinct(operand(cut, 0))
    if joined is None:
        return over_last_axis(ids, "TopK") is not None
    picks = [through_reshapes(part) for part in operands(joined)]
    for index, pick in enumerate(picks):
        node = over_last_axis(pick, "ArgMax", "TopK")
        if node is None or not _struck_out(operand(node, 0)).issuperset(picks[:index]):
            return False
    return True


def id_bounds(ids: ir.Value) -> Interval:
    """Bound the ids: exactly, where each is a function of one pick, as when a skip class is mapped to expert 0."""
    source = _mapped_from(ids)
    if source is None:
        return bounds(ids)
    mapped = by_id(ids, source, classes_of(source) or 0)
    if mapped is None or not mapped.size:
        return bounds(ids)
    return float(mapped.min()), float(mapped.max())


@memoized
def _mapped_from(value: ir.Value) -> ir.Value | None:
    """The indices of a TopK or an ArgMax that the value is an elementwise function of."""
    node = value.producer()
    if is_choice(value):
        return value
    if node is None or op_of(node) not in _MAPS:
        return None
    for source in reversed(data_inputs(node)):
        found = _mapped_from(source)
        if found is not None:
            return found
    return None


@memoized
def by_id(value: ir.Value, ids: ir.Value, classes: int) -> np.ndarray | None:
    """Tabulate the value for each id, if each of its elements is a function of one id alone."""
    if ids in (value, ids_behind(value)):
        return np.arange(classes)
    number, node = splat_value(value), value.producer()
    if number is not None:
        return np.array(number)
    if node is None:
        return None
    if only_moves(node) or op_of(node) in CASTS:
        return _in_type_of(value, by_id(operand(node, 0), ids, classes))
    function = _ELEMENTWISE.get(op_of(node))
    if function is None or len(node.inputs) != getattr(function, "nin", 3) or attribute(node, "fmod"):
        return None
    if any(by_id(source, ids, classes) is None for source in operands(node)):
        return None
    with np.errstate(all="ignore"):
        return _in_type_of(value, function(*(by_id(source, ids, classes) for source in operands(node))))


def _in_type_of(value: ir.Value, numbers: Any) -> np.ndarray | None:
    dtype = dtype_of(value)
    if dtype is None or numbers is None or not np.isfinite(numbers).all():
        return None
    return np.asarray(numbers).astype(dtype.numpy()).astype(np.float64)
