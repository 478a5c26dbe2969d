"""Proves that a routing tensor is non-zero for at most k experts a token."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import axes_of, integer, integers, scalar, splat_value
from onnx_qmoe.rules.graph.nodes import (
    attribute,
    axis_of,
    op_of,
    operand,
    operands,
    optional_operand,
    producer_of,
    skip,
    subscripts_of,
)
from onnx_qmoe.rules.graph.operators import CASTS, COMPARISONS, RESHAPES
from onnx_qmoe.rules.graph.shapes import dims, dtype_of, is_last_axis, size_along, width
from onnx_qmoe.rules.graph.slices import axis_slices
from onnx_qmoe.rules.graph.walks import memoized
from onnx_qmoe.rules.moe.bounds import bounds
from onnx_qmoe.rules.moe.ids import ids_behind
from onnx_qmoe.rules.normalize.moves import keeps_order, merged_groups, over_last_axis, through_no_ops
from onnx_qmoe.rules.normalize.one_hot import one_hot_of
from onnx_qmoe.rules.normalize.picks import pick_of
from onnx_qmoe.rules.normalize.selection import (
    MINUS_INFINITY,
    Term,
    is_background,
    selection_over,
    selections_in,
    terms_multiplied,
)
from onnx_qmoe.rules.normalize.straight_through import through_cancelled
from onnx_qmoe.rules.normalize.zero_tests import nonzero_test, zero_test

_MOST_TIED = 32  # the largest k that QMoE takes everywhere
_NEGATED = {"Less": "GreaterOrEqual", "LessOrEqual": "Greater", "Greater": "LessOrEqual", "GreaterOrEqual": "Less"}
_MIRRORED = {"Less": "Greater", "LessOrEqual": "GreaterOrEqual", "Equal": "Equal"}


class Support(NamedTuple):
    """A tensor is non-zero at no more than k places of an axis."""

    k: int
    ids: ir.Value | None = None  # it is zero but for these experts
    ties: bool = False  # it keeps whatever reaches the k-th score, which is more than k where scores are equal
    widened: bool = False  # those scores tie often, so k has room for the experts that do
    may_be_empty: bool = False  # a second mask or a cut can leave a row without any


def support_of(value: ir.Value) -> Support | None:
    """Bound the number of non-zeros in each row of a [.., E] tensor."""
    return support_along(value, -1)


@memoized
def support_along(value: ir.Value, axis: int) -> Support | None:
    """At how many places of this negative axis the value is anywhere non-zero, for one index of the axes before it."""
    value = through_cancelled(value)
    node, test = value.producer(), nonzero_test(value)
    if node is None:
        return None
    if test is not None:
        return support_along(test.tested, axis)
    op, terms = op_of(node), terms_multiplied(node)
    if terms:
        return _narrowest(_of_term(term, value, axis) for term in terms)
    if op in CASTS or op in ("Identity", "Div", "Expand"):
        return _of_factor(operand(node, 0), value, axis)
    if op in ("Add", "Sum", "Or", "Max"):
        return _of_sum(operands(node), value, axis)
    if selections_in(node):
        return _of_sum([selection.data for selection in selections_in(node)], value, axis)
    if op == "Einsum":
        return _of_einsum(node, axis)
    if op in ("ReduceSum", "ReduceMax"):
        return _of_reduction(node, axis)
    if axis == -1 and merged_groups(node):  # each group chooses among its own experts
        return _times(_without_ids(support_of(operand(node, 0))), merged_groups(node))
    if op in RESHAPES or op == "Transpose" or pick_of(value):
        return _of_move(node, value, axis)
    if axis == -1:
        return _of_last_axis(node, value)
    if op == "Equal" and bounds(operand(node, 1))[0] > 0:  # capacity slots that are counted from 1
        return _of_factor(operand(node, 0), value, axis)
    return None


def _of_last_axis(node: ir.Node, value: ir.Value) -> Support | None:
    """Handle the operators that make a row sparse in the first place."""
    op = op_of(node)
    if op in ("Slice", "Split"):  # as when a skip class is cut off
        return _narrowest([_without_ids(support_of(operand(node, 0)))])
    if op in ("Sigmoid", "Exp"):
        return _above_minus_infinity(operand(node, 0))
    if over_last_axis(value, "Softmax"):
        support = _above_minus_infinity(operand(node, 0))
        if support is None or support.may_be_empty:  # a row that is all masked out becomes uniform
            return None
        return support
    if over_last_axis(value, "Hardmax"):
        return Support(1)
    return _of_one_hot(value, 0) or _reaching_the_kth(value)


def _narrowest(supports: Iterable[Support | None]) -> Support | None:
    """The support of a product, given those of its factors."""
    known = [support._replace(may_be_empty=True) for support in supports if support is not None]
    return min(known, key=lambda support: (support.k, support.ties), default=None)


def _times(support: Support | None, count: int | None) -> Support | None:
    if support is None or count is None:
        return None
    return support._replace(k=support.k * count)


def _without_ids(support: Support | None) -> Support | None:
    if support is None:
        return None
    return support._replace(ids=None)


def _of_one_hot(value: ir.Value, background: float) -> Support | None:
    one_hot = one_hot_of(value)
    if one_hot is None or one_hot.hits is None or not is_background(one_hot.off, background):
        return None
    return Support(one_hot.hits, ids_behind(one_hot.indices))


def _of_factor(factor: ir.Value, result: ir.Value, axis: int) -> Support | None:
    """The factor's support, which bounds the result's unless the factor is broadcast along the axis."""
    support = support_along(factor, axis)
    if support is None or (size_along(factor, axis) == 1 and size_along(result, axis) != 1):
        return None
    return support


def _of_term(term: Term, result: ir.Value, axis: int) -> Support | None:
    if term.test != "zero":
        return _of_factor(term.value, result, axis)
    test = zero_test(term.value)
    if test is not None:
        return _of_factor(test.tested, result, axis)
    if axis != -1:
        return None
    return _reaching_the_kth(term.value, negated=True)


def _of_sum(addends: list[ir.Value], result: ir.Value, axis: int) -> Support | None:
    supports = []
    for addend in reversed(addends):
        if splat_value(addend) == 0:
            continue
        support = _of_factor(addend, result, axis)
        if support is None:
            return None
        supports.append(support)
    if not supports:
        return None
    counts, sources, ties, widened, empty = zip(*supports, strict=True)
    total = Support(sum(counts), sources[0], any(ties), any(widened), all(empty))
    if len(set(sources)) > 1:
        return _without_ids(total)
    return total


@memoized
def _above_minus_infinity(scores: ir.Value) -> Support | None:
    """Bound the number of scores in a row that are not masked out."""
    scores = through_no_ops(scores)
    node = scores.producer()
    if node is None:
        return None
    selection = selection_over(node, MINUS_INFINITY)
    if selection is not None:
        support = _of_term(selection.mask, scores, -1)
        if support is not None and selection_over(node, -math.inf):  # an empty row then has no softmax to preserve
            return support._replace(may_be_empty=False)
        return support
    if op_of(node) == "Mul" and is_background(splat_value(operand(node, 1)), MINUS_INFINITY):  # a mask of the losers
        losers, complement = operand(node, 0), producer_of(operand(node, 0), "Sub")
        if complement is not None and scalar(complement.inputs[0]) == 1:
            return support_of(operand(complement, 1))
        return _reaching_the_kth(losers, negated=True)
    if op_of(node) == "Add":
        left, right = map(_above_minus_infinity, operands(node))
        if left is None or right is None:
            return left or right
        return _narrowest([left, right])
    return _of_one_hot(scores, MINUS_INFINITY)


def _of_reduction(node: ir.Node, axis: int) -> Support | None:
    """Add up the supports of a sum over the slots. A sum over a later axis changes nothing."""
    source, axes = operand(node, 0), axes_of(node) or []
    if len(axes) != 1:
        return None
    summed = axes[0]
    if summed >= 0:
        summed -= len(dims(source) or ())
    if not attribute(node, "keepdims", 1) and summed >= axis:
        axis -= 1
    if summed >= 0 or summed == axis:
        return None
    if summed > axis:
        return support_along(source, axis)
    return _times(support_along(source, axis), size_along(source, summed))


def _of_move(node: ir.Node, value: ir.Value, axis: int) -> Support | None:
    """Follow the axis through a transpose, a reshape or a pick."""
    source, op = operand(node, 0), op_of(node)
    before, after = dims(source), dims(value)
    if before is None or after is None or size_along(value, axis) in (None, 1):
        return None
    if op == "Transpose":
        order = attribute(node, "perm", range(len(before))[::-1])
        if min(order[axis:]) < order[axis]:  # an axis from before the experts' would come after it
            return None
        return support_along(source, order[axis] - len(before))
    trailing = after[axis:]
    while trailing[-1] == 1:
        trailing = trailing[:-1]
    if before[-len(trailing) :] != trailing or (None in trailing and op not in ("Unsqueeze", "Gather")):
        return None
    pick = pick_of(value)
    if pick is not None and (pick.axis is None or pick.axis % len(before) >= len(before) - len(trailing)):
        return None
    return support_along(source, -len(trailing))


def _of_einsum(node: ir.Node, axis: int) -> Support | None:
    inputs, result = subscripts_of(node)
    if len(result) < -axis or "." in result[axis:]:
        return None
    found = []
    for letters, source in zip(inputs, operands(node), strict=True):
        place = letters.find(result[axis])
        if place < 0 or set(letters[:place]) & set(result[axis:]):
            continue
        support = support_along(source, place - len(letters))
        for index, letter in enumerate(letters[:place]):
            if letter not in result:
                support = _times(support, size_along(source, index - len(letters)))
        found.append(support)
    return _narrowest(found)


def _reaching_the_kth(value: ir.Value, negated: bool = False) -> Support | None:
    """Find k in `scores >= their k-th largest`, or in `scores > the next one`."""
    node = producer_of(through_no_ops(value), "Not", *COMPARISONS)
    if node is None:
        return None
    if node.op_type == "Not":
        return _reaching_the_kth(operand(node, 0), not negated)
    op = node.op_type
    if negated:
        op = _NEGATED.get(op, "")
    left, right = operands(node)
    for scores, threshold, test in ((left, right, op), (right, left, _MIRRORED.get(op, ""))):
        rank = _rank_among(threshold, scores)
        if rank is None:
            continue
        if test == "GreaterOrEqual" or (test == "Equal" and rank == 1):
            return _with_ties(rank, scores)
        if test == "Greater" and rank > 1:
            return Support(rank - 1)
    return None


def _with_ties(rank: int, scores: ir.Value) -> Support:
    """Make room for ties between 16-bit scores, which some tokens of any text have."""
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


def _spreads_a_threshold(node: ir.Node) -> bool:
    return keeps_order(node) or op_of(node) == "Expand"


def _rank_among(threshold: ir.Value, scores: ir.Value) -> int | None:
    """n, if the threshold is each token's n-th largest score."""
    node, scores = skip(_spreads_a_threshold, threshold).producer(), through_no_ops(scores)
    if node is None or not node.inputs:
        return None
    op, source = op_of(node), through_no_ops(operand(node, 0))
    if not _takes_one_column(node):
        return None
    if source is scores:
        is_maximum = op == "TopK" and attribute(node, "largest", 1) and integer(operand(node, 1)) == 1
        if is_maximum or op == "ReduceMax":
            return 1
        return None
    top = over_last_axis(source, "TopK")
    if top is None or source.index() != 0 or through_no_ops(operand(top, 0)) is not scores:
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
    if largest:
        return place + 1
    return classes - place


def _takes_one_column(node: ir.Node) -> bool:
    """Whether the node picks from, or reduces, the last axis alone."""
    op = op_of(node)
    axes: Sequence[int | None] = []
    if op in ("Gather", "TopK"):
        axes = [axis_of(node)]
    elif op in ("ReduceMin", "ReduceMax"):
        axes = axes_of(node) or []
    elif op == "Slice" and width(node.outputs[0]) == 1:
        axes = [cut.axis for cut in axis_slices(node)]
    return len(axes) == 1 and is_last_axis(axes[0], through_no_ops(operand(node, 0)))
