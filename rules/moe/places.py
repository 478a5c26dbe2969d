"""GShard's one-hot [.., E, capacity] tensors, which give each token a place in its experts' buffers.

Summed over the places, the combine tensor is the layer's weights, with the capacity in it. That holds if no two tokens
share a place, and if a token is combined only from where it was dispatched to.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import constant, scalar, splat_value
from onnx_qmoe.rules.graph.mismatch import KEEP_INSIDE, Mismatch
from onnx_qmoe.rules.graph.nodes import (
    CASTS,
    CUTS,
    GATHERS,
    data_inputs,
    describe,
    op_of,
    op_set,
    operand,
    operands,
    optional_operand,
    producer_of,
)
from onnx_qmoe.rules.graph.plumbing import (
    index_origins,
    is_outer_product,
    only_moves,
    picked_from,
    picked_index,
    through_moves,
)
from onnx_qmoe.rules.graph.products import product_of
from onnx_qmoe.rules.graph.shapes import dtype_of, largest_exact, width
from onnx_qmoe.rules.moe.ids import is_chosen
from onnx_qmoe.rules.moe.routing import Term
from onnx_qmoe.rules.moe.sparsity import support_along
from onnx_qmoe.rules.moe.weighting import weighting_of
from onnx_qmoe.rules.moe.zero_tests import tested_for_zero

_DEEPEST = 24
_JOINS = op_set("Mul And Add Or Sum Einsum ReduceSum ReduceMax Where")
_SPREADS = _JOINS | CASTS | CUTS
_COUNTING = op_set("Add Sub Mul And Einsum ReduceSum CumSum Where Clip Min Concat") | GATHERS | CASTS


def places_behind(value: ir.Value) -> ir.Value | None:
    """The value before it was moved, if it is built on one-hot encodings of running counts."""
    moves: list[ir.Node] = []
    source = through_moves(value, moves)
    if not _encodings(source, _DEEPEST):
        return None
    candidates = [source, *(node.outputs[0] for node in reversed(moves))]
    return next((each for each in candidates if support_along(each, -2)), source)


def _encodings(value: ir.Value, depth: int) -> dict[ir.Node, ir.Value]:
    """The nodes that turn a running count into a one-hot place, each with its count."""
    found: dict[ir.Node, ir.Value] = {}
    pending, seen = [value], {value}
    while pending and len(seen) < depth * 4:
        value = pending.pop()
        node = value.producer()
        if node is None or product_of(value):
            continue
        count = _encoded(node)
        if count is not None and _is_counted(count):
            found[node] = count
        elif op_of(node) in _SPREADS or is_outer_product(node) or only_moves(node) or tested_for_zero(value):
            pending += [source for source in data_inputs(node) if source is not None and source not in seen]
            seen.update(pending)
    return found


def _encoded(node: ir.Node) -> ir.Value | None:
    """OneHot(count), Equal(count, range(capacity)) or Scatter(zeros, count, ones) -> count"""
    if op_of(node) == "OneHot":
        return operand(node, 0)
    if op_of(node) == "ScatterElements" and splat_value(node.inputs[0]) == 0:
        return operand(node, 1)
    if op_of(node) == "Equal":
        for count, places in (operands(node), operands(node)[::-1]):
            if index_origins(places) == () and scalar(places) is None:
                return count
    return None


def _counting_nodes(count: ir.Value) -> tuple[list[ir.Node], list[ir.Value]]:
    """The sums and products that give a count, and the masks and other values that they start from."""
    nodes: dict[ir.Node, None] = {}
    sources: dict[ir.Value, None] = {}
    pending = [count]
    while pending and len(nodes) < 8 * _DEEPEST:
        value = pending.pop()
        node = value.producer()
        if node in nodes or splat_value(value) is not None:
            continue
        if node is not None and _counts(node, value):
            nodes[node] = None
            pending += operands(node)[:1] if node.op_type in ("Clip", "Min") else filter(None, data_inputs(node))
        else:
            sources[value] = None
    return list(nodes), [*sources, *pending]


def _counts(node: ir.Node, value: ir.Value) -> bool:
    if product_of(value):
        return False
    return op_of(node) in _COUNTING or only_moves(node) or picked_index(value) is not None


def _is_counted(value: ir.Value) -> bool:
    return any(node.op_type == "CumSum" for node in _counting_nodes(value)[0])


def _behind_tests(value: ir.Value) -> ir.Value:
    while True:
        value = through_moves(value, [])
        tested = tested_for_zero(value)
        if tested is not None:
            value = tested[0]
        elif picked_index(value) is not None:
            value = picked_from(value.producer())[0]  # type: ignore[arg-type]
        else:
            return value


def _factors(value: ir.Value, depth: int = _DEEPEST) -> set[ir.Value]:
    """Values of which each is non-zero wherever this one is."""
    value = _behind_tests(value)
    node = value.producer()
    if node is None or not depth or product_of(value) or not (op_of(node) in _JOINS or is_outer_product(node)):
        return {value}
    sources = list(filter(None, data_inputs(node)))
    if node.op_type == "Where":
        if splat_value(sources[2]) != 0:
            return {value}
        sources = sources[:2]
    return {factor for source in sources if splat_value(source) is None for factor in _factors(source, depth - 1)}


def check_places(dispatch: ir.Value, combine: ir.Value) -> None:
    """Raises Mismatch unless nothing but the combine tensor can decide whether a token counts."""
    factors = _factors(dispatch)
    for value in sorted(factors - _factors(combine), key=str):
        raise _because_of(value, "decides which tokens are dispatched, but not which are combined")
    for encoding, count in _encodings(dispatch, _DEEPEST).items():
        nodes, sources = _counting_nodes(count)
        # Whatever changes a token's count must drop that token too, and a clipped count must be beyond a limit.
        suspects = [each for each in sources if _behind_tests(each) not in factors and not _is_routers_mask(each)]
        suspects += [
            node.outputs[0] for node in nodes if node.op_type in ("Clip", "Min") and not _is_beyond(node, factors)
        ]
        suspects += [node.outputs[0] for node in nodes if _merges_counts(node, encoding)]
        suspects += [places for places in _places_compared(encoding, count) if not _are_distinct(places)]
        for value in suspects:
            raise _because_of(value, "can give two tokens one place in an expert's buffer")


def indices_of_counts(dispatch: ir.Value) -> list[ir.Value]:
    """The indices by which tokens look their counts up."""
    counts = _encodings(dispatch, _DEEPEST).values()
    return [operand(node, 1) for count in counts for node in _counting_nodes(count)[0] if node.op_type in GATHERS]


def _merges_counts(node: ir.Node, encoding: ir.Node) -> bool:
    """Whether two counts can come out as one place: by a fraction, by wrapping, or in a type that is too narrow."""
    value = node.outputs[0]
    if not _is_counted(value):
        return False
    if node.op_type in ("Add", "Sub", "Mul"):
        numbers = {splat_value(side) for side in operands(node)}
        if not numbers <= {None, -1, 0, 1}:
            return True
    dtype = dtype_of(value)
    if dtype is None or dtype == ir.DataType.BOOL or dtype.bitwidth >= 32:
        return False
    # A float stops counting where it runs out of digits, which does no harm beyond the last place.
    capacity = width(encoding.outputs[0]) or math.inf
    return dtype.is_integer() or capacity >= largest_exact(dtype)


def _places_compared(encoding: ir.Node, count: ir.Value) -> list[ir.Value]:
    if encoding.op_type != "Equal":
        return []
    return [through_moves(side, []) for side in operands(encoding) if side is not count]


def _are_distinct(places: ir.Value) -> bool:
    listed = constant(places)
    if listed is not None:
        return len(np.unique(listed)) == listed.size
    shift = producer_of(places, "Add", "Sub")
    if shift is not None and scalar(shift.inputs[1]) is not None:
        return _are_distinct(through_moves(operand(shift, 0), []))
    return producer_of(places, "Range") is not None


def _is_routers_mask(value: ir.Value) -> bool:
    found = weighting_of(Term(value))
    return bool(found.masks) and not found.sources and all(is_chosen(mask.choice) for mask in found.masks)


def _because_of(value: ir.Value, what: str) -> Mismatch:
    node = value.producer()
    return Mismatch(f"{describe(node) if node else repr(value.name)} {what}", KEEP_INSIDE, node)


def _is_beyond(clip: ir.Node, factors: set[ir.Value]) -> bool:
    """Whether `count < limit` is among the factors, for a limit that drops every count which the clip lowers."""
    ceiling = optional_operand(clip, 2 if clip.op_type == "Clip" else 1)
    if clip.op_type == "Clip" and clip.inputs[1] is not None and scalar(clip.inputs[1]) != 0:
        return False
    if ceiling is None:
        return True
    base, offset = _with_offset(ceiling)
    for test in filter(None, (producer_of(factor, "Less", "LessOrEqual") for factor in factors)):
        limit_base, limit = _with_offset(operand(test, 1))
        if _is_counted(operand(test, 0)) and limit_base is base and limit - 1 <= offset:
            return True
    return False


def _with_offset(value: ir.Value) -> tuple[ir.Value | None, float]:
    """The value as some size, or none, plus a number."""
    value = through_moves(value, [])
    number, node = scalar(value), producer_of(value, "Add", "Sub")
    if number is not None:
        return None, number
    step = None if node is None else scalar(node.inputs[1])
    if node is None or step is None:
        return value, 0
    base, offset = _with_offset(operand(node, 0))
    return base, offset + (step if node.op_type == "Add" else -step)
