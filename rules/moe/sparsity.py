"""Proves that a routing tensor is non-zero for at most k experts a token."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.bounds import bounds
from onnx_qmoe.rules.graph.constants import axes_of, constant, integer, integers, is_identity, scalar, splat_value
from onnx_qmoe.rules.graph.nodes import (
    CASTS,
    COMPARISONS,
    RESHAPES,
    attribute,
    axis_of,
    memoized,
    op_of,
    operand,
    operands,
    optional_operand,
    producer_of,
    subscripts_of,
)
from onnx_qmoe.rules.graph.plumbing import (
    is_outer_product,
    keeps_order,
    merged_groups,
    picked_from,
    picked_index,
    skip,
    through_cancelled,
    through_no_ops,
)
from onnx_qmoe.rules.graph.shapes import dims, dtype_of, is_last_axis, size_along, width
from onnx_qmoe.rules.moe.ids import ids_behind, over_last_axis, slots_of
from onnx_qmoe.rules.moe.zero_tests import negation_of, tested_for_zero

_DEEPEST = 16
_MOST_TIED = 32  # the largest k that QMoE takes everywhere
_MINUS_INFINITY = -1e4  # what models write for it; its exponential is 0 in every type


class Support(NamedTuple):
    k: int
    ids: ir.Value | None = None  # it is zero but for these experts
    ties: bool = False  # it keeps whatever reaches the k-th score, which is more than k where scores are equal
    widened: bool = False  # those scores tie often, so k has room for the experts that do

    def times(self, count: int | None) -> Support | None:
        return None if count is None else self._replace(k=self.k * count)


@memoized
def support_of(value: ir.Value) -> Support | None:
    """Of a [.., E] tensor."""
    return support_along(value, -1)


def support_along(value: ir.Value, axis: int, depth: int = _DEEPEST) -> Support | None:
    """At how many places of this negative axis the value is anywhere non-zero, for one index of the axes before it."""
    value = through_cancelled(value)
    node = value.producer()
    if node is None or not depth:
        return None
    op, depth = op_of(node), depth - 1
    tested = tested_for_zero(value)
    if tested is not None:
        return support_along(tested[0], axis, depth)
    if op in CASTS or op == "Identity":
        return support_along(operand(node, 0), axis, depth)
    if op in ("Mul", "And", "Div") or is_outer_product(node):
        return _narrowest(_of_factor(side, value, axis, depth) for side in operands(node)[: 1 + (op != "Div")])
    if op in ("Add", "Sum", "Or", "Max"):
        return _of_sum(node, axis, depth)
    if op == "Where":
        return _kept(node, axis, 0, depth) or _of_sum(node, axis, depth)
    if op == "Einsum":
        return _of_einsum(node, axis, depth)
    if op in ("ReduceSum", "ReduceMax"):
        return _of_reduction(node, axis, depth)
    if axis == -1 and merged_groups(node):  # each group chooses among its own experts
        support = support_along(operand(node, 0), axis, depth)
        return support and support._replace(ids=None).times(merged_groups(node))
    if op in RESHAPES or op in ("Transpose", "Expand") or picked_index(value) is not None:
        return _of_move(node, value, axis, depth)
    if op == "Equal" and axis != -1 and bounds(operand(node, 1))[0] > 0:  # places that are counted from 1
        return _of_factor(operand(node, 0), value, axis, depth)
    if axis != -1:
        return None
    if op in ("Slice", "Split"):  # as when a skip class is cut off
        support = support_along(operand(node, 0), axis, depth)
        return support and support._replace(ids=None)
    if op in ("Sigmoid", "Exp") or (op == "Softmax" and is_last_axis(axis_of(node), value)):
        return _above_minus_infinity(operand(node, 0), depth)
    if op == "ScatterElements":
        return _scattered(node, 0)
    if op == "Hardmax" and is_last_axis(axis_of(node), value):
        return Support(1)
    return _one_hot(node) or _reaching_the_kth(value)


def _narrowest(supports: Iterable[Support | None]) -> Support | None:
    return min(filter(None, supports), key=lambda support: (support.k, support.ties), default=None)


def _is_background(value: ir.Value, background: float) -> bool:
    fill = splat_value(value)
    return fill is not None and (fill == background or fill <= background < 0)


def _of_factor(factor: ir.Value, result: ir.Value, axis: int, depth: int) -> Support | None:
    """A sparse factor keeps a result sparse only if it is not broadcast along the experts."""
    support = support_along(factor, axis, depth)
    if support is None or (size_along(factor, axis) == 1 and size_along(result, axis) != 1):
        return None
    return support


def _of_sum(node: ir.Node, axis: int, depth: int) -> Support | None:
    supports = []
    for term in operands(node)[::-1][: len(node.inputs) - (node.op_type == "Where")]:
        if splat_value(term) == 0:
            continue
        support = _of_factor(term, node.outputs[0], axis, depth)
        if support is None:
            return None
        supports.append(support)
    if not supports:
        return None
    sources = {support.ids for support in supports}
    ids = sources.pop() if len(sources) == 1 else None
    ties, widened = any(each.ties for each in supports), any(each.widened for each in supports)
    return Support(sum(support.k for support in supports), ids, ties, widened)


def _kept(where: ir.Node, axis: int, background: float, depth: int) -> Support | None:
    """Where(mask, value, background), or the same with the mask negated"""
    condition, result = operand(where, 0), where.outputs[0]
    if _is_background(operand(where, 2), background):
        return _of_factor(condition, result, axis, depth)
    if not _is_background(operand(where, 1), background):
        return None
    opposite = negation_of(condition)
    if opposite is not None:
        return _of_factor(opposite[0], result, axis, depth)
    return _reaching_the_kth(condition, negated=True) if axis == -1 else None


def _above_minus_infinity(value: ir.Value, depth: int) -> Support | None:
    node = through_no_ops(value, []).producer()
    if node is None or not depth:
        return None
    if op_of(node) == "ScatterElements":
        return _scattered(node, _MINUS_INFINITY)
    if op_of(node) == "Where":
        return _kept(node, -1, _MINUS_INFINITY, depth - 1)
    if op_of(node) == "Mul" and _is_background(operand(node, 1), _MINUS_INFINITY):  # a mask of the losers
        losers, complement = operand(node, 0), producer_of(operand(node, 0), "Sub")
        if complement is not None and scalar(complement.inputs[0]) == 1:
            return support_along(operand(complement, 1), -1, depth - 1)
        return _reaching_the_kth(losers, negated=True)
    if op_of(node) == "Add":
        return _narrowest(_above_minus_infinity(side, depth - 1) for side in operands(node))
    return None


def _scattered(node: ir.Node, background: float) -> Support | None:
    """ScatterElements(background, ids, values) along the experts"""
    ids = operand(node, 1)
    if not _is_background(operand(node, 0), background):
        return None
    if not any(is_last_axis(axis_of(node), source) for source in operands(node)):
        return None
    slots = slots_of(ids) if over_last_axis(ids, "TopK") else width(ids)
    return Support(slots, ids_behind(ids)) if slots else None


def _from_the_end(axes: list[int] | None, rank: int) -> list[int] | None:
    if not axes or (not rank and max(axes) >= 0):
        return None
    return sorted(axis - rank if axis >= 0 else axis for axis in axes)


def _of_reduction(node: ir.Node, axis: int, depth: int) -> Support | None:
    """A sum over the slots adds their supports up. One over a later axis changes nothing."""
    source = operand(node, 0)
    summed = _from_the_end(axes_of(node), len(dims(source) or ()))
    if summed is None or len(summed) > 1:
        return None
    if not attribute(node, "keepdims", 1) and summed[0] >= axis:
        axis -= 1
    support = support_along(source, axis, depth)
    if support is None or summed[0] == axis:
        return None
    if summed[0] > axis:
        return support
    return support.times(size_along(source, summed[0]))


def _of_move(node: ir.Node, value: ir.Value, axis: int, depth: int) -> Support | None:
    source, op = operand(node, 0), op_of(node)
    before, after = dims(source), dims(value)
    if before is None or after is None or len(after) < -axis or after[axis] in (None, 1):
        return None
    if op == "Transpose":
        order = attribute(node, "perm", range(len(before))[::-1])
        if min(order[axis:]) < order[axis]:  # an axis from before the experts' would come after it
            return None
        return support_along(source, order[axis] - len(before), depth)
    if op == "Expand":
        return _of_factor(source, value, axis, depth)
    trailing = after[axis:]
    while trailing[-1] == 1:
        trailing = trailing[:-1]
    if before[-len(trailing) :] != trailing or (None in trailing and op not in ("Unsqueeze", "Gather")):
        return None
    if op not in RESHAPES and picked_from(node)[1] % len(before) >= len(before) - len(trailing):
        return None
    return support_along(source, -len(trailing), depth)


def _of_einsum(node: ir.Node, axis: int, depth: int) -> Support | None:
    inputs, result = subscripts_of(node)
    if len(result) < -axis or "." in result[axis:]:
        return None
    found = []
    for letters, source in zip(inputs, operands(node), strict=True):
        place = letters.find(result[axis])
        if place < 0 or set(letters[:place]) & set(result[axis:]):
            continue
        support = support_along(source, place - len(letters), depth)
        for index, letter in enumerate(letters[:place]):
            if support is not None and letter not in result:
                support = support.times(size_along(source, index - len(letters)))
        found.append(support)
    return _narrowest(found)


def _one_hot(node: ir.Node) -> Support | None:
    op = op_of(node)
    if op == "OneHot":
        values = constant(operand(node, 2))
        if values is not None and values[0] == 0 and is_last_axis(axis_of(node), node.outputs[0]):
            return Support(1, ids_behind(operand(node, 0)))
    if op == "Gather" and is_identity(operand(node, 0)) and axis_of(node) == 0:
        return Support(1, ids_behind(operand(node, 1)))
    if op != "Equal":
        return None
    for ids, numbers in (operands(node), operands(node)[::-1]):
        listed = constant(through_no_ops(numbers, []))
        if listed is None or not listed.ndim or width(ids) != 1:
            continue
        if 1 < listed.shape[-1] == len(set(listed.flat)) == listed.size:
            return Support(1, ids_behind(ids))
    return None


def _reaching_the_kth(value: ir.Value, negated: bool = False) -> Support | None:
    """scores >= their k-th largest, or scores > the next -> k non-zeros"""
    node = producer_of(through_no_ops(value, []), "Not", *COMPARISONS)
    if node is None:
        return None
    if node.op_type == "Not":
        return _reaching_the_kth(operand(node, 0), not negated)
    op = _NEGATED.get(node.op_type) if negated else node.op_type
    left, right = operands(node)
    for scores, threshold, test in ((left, right, op), (right, left, _MIRRORED.get(op or ""))):
        rank = _rank_among(threshold, scores)
        if rank is None:
            continue
        if test == "GreaterOrEqual" or (test == "Equal" and rank == 1):
            return _with_ties(rank, scores)
        if test == "Greater" and rank > 1:
            return Support(rank - 1)
    return None


def _with_ties(rank: int, scores: ir.Value) -> Support:
    """Scores of 16 bits are equal for some tokens of any text, so every expert that may tie needs a slot."""
    passed: list[ir.Node] = []
    source = skip(_keeps_ties, scores, passed)
    types = {dtype_of(value) for value in (source, *(node.outputs[0] for node in passed))}
    if types.isdisjoint((ir.DataType.FLOAT16, ir.DataType.BFLOAT16)):
        return Support(rank, ties=True)
    room = min(width(scores) or _MOST_TIED, _MOST_TIED)
    return Support(max(rank, room), ties=True, widened=True)


def _keeps_ties(node: ir.Node) -> bool:
    if op_of(node) in ("Mul", "Div"):
        return scalar(node.inputs[1]) is not None
    return keeps_order(node) or op_of(node) in ("Softmax", "LogSoftmax", "Sigmoid")


_NEGATED = {"Less": "GreaterOrEqual", "LessOrEqual": "Greater", "Greater": "LessOrEqual", "GreaterOrEqual": "Less"}
_MIRRORED = {"Less": "Greater", "LessOrEqual": "GreaterOrEqual", "Equal": "Equal"}


def _spreads_a_threshold(node: ir.Node) -> bool:
    return keeps_order(node) or op_of(node) == "Expand"


def _rank_among(threshold: ir.Value, scores: ir.Value) -> int | None:
    """n, if the threshold is each token's n-th largest score."""
    node, scores = skip(_spreads_a_threshold, threshold, []).producer(), through_no_ops(scores, [])
    if node is None or not node.inputs:
        return None
    op, source = op_of(node), through_no_ops(operand(node, 0), [])
    axes = [axis_of(node)] if op in ("Gather", "TopK") else _axes_cut_or_reduced(node)
    if len(axes) != 1 or not is_last_axis(axes[0], source):
        return None
    if source is scores:
        is_maximum = op == "TopK" and attribute(node, "largest", 1) and integer(operand(node, 1)) == 1
        return 1 if is_maximum or op == "ReduceMax" else None
    top = over_last_axis(source, "TopK")
    if top is None or source.index() != 0 or through_no_ops(operand(top, 0), []) is not scores:
        return None
    count, classes = integer(operand(top, 1)) or width(source), width(scores)
    largest = attribute(top, "largest", 1)
    if count is None or classes is None:
        return None
    if op == "ReduceMin" and largest:
        return count
    picks = integers(optional_operand(node, 1)) or []
    if op not in ("Gather", "Slice") or len(picks) != 1 or not attribute(top, "sorted", 1):
        return None
    place = picks[0] % count
    return place + 1 if largest else classes - place


def _axes_cut_or_reduced(node: ir.Node) -> list[int]:
    if op_of(node) == "Slice" and width(node.outputs[0]) == 1:
        return integers(optional_operand(node, 3)) or []
    if op_of(node) in ("ReduceMin", "ReduceMax"):
        return axes_of(node) or []
    return []
