"""GShard's one-hot [.., E, capacity] tensors, which give each token a place in its experts' buffers.

Summed over the places, the combine tensor is the layer's weights, with the capacity in it. That holds if no two tokens
share a place, and if a token is combined only from where it was dispatched to.
"""

from __future__ import annotations

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import filling, scalar
from onnx_qmoe.rules.graph.mismatch import KEEP_INSIDE, Mismatch
from onnx_qmoe.rules.graph.nodes import (
    CASTS,
    COMPARISONS,
    CUTS,
    GATHERS,
    data_inputs,
    describe,
    maker,
    op_of,
    op_set,
    operand,
    operands,
)
from onnx_qmoe.rules.graph.plumbing import index_origins, only_moves, through_moves
from onnx_qmoe.rules.graph.products import product_of
from onnx_qmoe.rules.moe.sparsity import support_along
from onnx_qmoe.rules.moe.zero_tests import tested_for_zero

_DEEPEST = 24
_SPREADS = op_set("Mul And Add Or Sum Einsum ReduceSum ReduceMax Where")
_COUNTING = op_set("Add Sub Mul Einsum ReduceSum Where Clip Min Max Concat") | GATHERS | CUTS | CASTS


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
        if count is not None and any(each.op_type == "CumSum" for each in _counting_nodes(count)):
            found[node] = count
        elif op_of(node) in _SPREADS or only_moves(node) or tested_for_zero(value) or op_of(node) in CASTS | CUTS:
            pending += [source for source in data_inputs(node) if source is not None and source not in seen]
            seen.update(pending)
    return found


def _encoded(node: ir.Node) -> ir.Value | None:
    """OneHot(count), Equal(count, range(capacity)) or Scatter(zeros, count, ones) -> count"""
    if op_of(node) == "OneHot":
        return operand(node, 0)
    if op_of(node) == "ScatterElements" and filling(node.inputs[0]) == 0:
        return operand(node, 1)
    if op_of(node) == "Equal":
        for count, places in (operands(node), operands(node)[::-1]):
            if index_origins(places) == () and scalar(places) is None:
                return count
    return None


def _counting_nodes(count: ir.Value) -> list[ir.Node]:
    """The arithmetic from the CumSums up to the count, and the first node behind it on each path."""
    found: dict[ir.Node, None] = {}
    pending = [count]
    while pending and len(found) < 8 * _DEEPEST:
        node = pending.pop().producer()
        if node is None or node in found:
            continue
        found[node] = None
        if op_of(node) in _COUNTING or only_moves(node):
            pending += filter(None, data_inputs(node))
    return list(found)


def _behind_tests(value: ir.Value) -> ir.Value:
    while True:
        value = through_moves(value, [])
        tested = tested_for_zero(value)
        if tested is None:
            return value
        value = tested[0]


def _factors(value: ir.Value, depth: int = _DEEPEST) -> set[ir.Value]:
    """Values of which each is non-zero wherever this one is."""
    value = _behind_tests(value)
    node = maker(value, "Mul", "And", "Einsum", "Where", "ReduceSum", "ReduceMax", "Add", "Or", "Sum")
    if node is None or not depth or product_of(value):
        return {value}
    sources = list(filter(None, data_inputs(node)))
    if node.op_type == "Where":
        if filling(sources[2]) != 0:
            return {value}
        sources = sources[:2]
    return {factor for source in sources if filling(source) is None for factor in _factors(source, depth - 1)}


def check_places(dispatch: ir.Value, combine: ir.Value) -> None:
    """Raises Mismatch unless nothing but the combine tensor can decide whether a token counts."""
    unmatched = _factors(dispatch) - _factors(combine)
    if unmatched and _behind_tests(dispatch) is not _behind_tests(combine):
        node = min((value.producer() for value in unmatched), key=str)
        what = describe(node) if node else "an input"
        raise Mismatch(f"{what} decides which tokens are dispatched, but not which are combined", KEEP_INSIDE, node)
    limits = [node for factor in _factors(combine) for node in _counting_nodes(factor) if op_of(node) in COMPARISONS]
    for encoding, count in _encodings(combine, _DEEPEST).items():
        for node in _counting_nodes(count):
            if _may_merge_places(node, [limit for limit in limits if limit is not encoding]):
                raise Mismatch(f"{describe(node)} can give two tokens one place in a buffer", KEEP_INSIDE, node)


def _is_counted(value: ir.Value | None) -> bool:
    return value is not None and any(node.op_type == "CumSum" for node in _counting_nodes(value))


def _may_merge_places(node: ir.Node, limits: list[ir.Node]) -> bool:
    """A count may be clipped only if the tokens beyond some limit on it are dropped as well."""
    op = op_of(node)
    if not any(map(_is_counted, data_inputs(node))) or op in COMPARISONS:
        return False
    if op in ("Clip", "Min"):
        return not any(limit.op_type != "Equal" and any(map(_is_counted, limit.inputs)) for limit in limits)
    return op not in _COUNTING and op not in ("OneHot", "CumSum") and not only_moves(node)
