"""GShard's one-hot [.., E, capacity] tensors, which give each token a capacity slot in its experts' buffers.

Summed over the slots, the combine tensor is the layer's weights, with the capacity in it. That holds if no two tokens
share a slot, and if a token is combined only from where it was dispatched to.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator

import numpy as np
import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import constant, scalar, splat_value
from onnx_qmoe.rules.graph.linears import linear_of
from onnx_qmoe.rules.graph.mismatch import KEEP_INSIDE, Mismatch
from onnx_qmoe.rules.graph.nodes import (
    data_inputs,
    describe_source,
    op_of,
    operand,
    operands,
    optional_operand,
    producer_of,
    values_behind,
)
from onnx_qmoe.rules.graph.operators import CASTS, CUTS, GATHERS, op_set
from onnx_qmoe.rules.graph.shapes import dtype_of, largest_exact, width
from onnx_qmoe.rules.graph.walks import NEARBY, memoized
from onnx_qmoe.rules.moe.ids import is_chosen
from onnx_qmoe.rules.moe.sparsity import support_along
from onnx_qmoe.rules.moe.weighting import weighting_of
from onnx_qmoe.rules.normalize.moves import only_moves, through_moves
from onnx_qmoe.rules.normalize.one_hot import OneHot, one_hot_of
from onnx_qmoe.rules.normalize.picks import pick_of
from onnx_qmoe.rules.normalize.selection import Term, selections_in, terms_multiplied
from onnx_qmoe.rules.normalize.zero_tests import nonzero_test

_JOINS = op_set("Add Or Sum Einsum ReduceSum ReduceMax")
_SPREADS = _JOINS | CASTS | CUTS
_COUNTING = op_set("Mul And Add Sub Einsum ReduceSum CumSum Concat") | GATHERS | CASTS


def capacity_slots_behind(value: ir.Value) -> ir.Value | None:
    """The value before it was moved, if it is built on one-hot encodings of running counts."""
    moves: list[ir.Node] = []
    source = through_moves(value, moves)
    nearby = itertools.islice(values_behind([source], _spread_from), 2 * NEARBY)
    if not any(one_hot.off == 0 for one_hot in _encoded_counts(nearby).values()):
        return None
    for candidate in (source, *(node.outputs[0] for node in reversed(moves))):
        if support_along(candidate, -2):
            return candidate
    return source


def check_capacity_slots(dispatch: ir.Value, combine: ir.Value) -> None:
    """Raise Mismatch unless nothing but the combine tensor can decide whether a token counts."""
    factors = _factors(dispatch)
    for value in sorted(factors - _factors(combine), key=str):
        raise _because_of(value, "decides which tokens are dispatched, but not which are combined")
    for encoded, one_hot in _encoded_counts(values_behind([dispatch], _spread_from)).items():
        for value in _causes_of_collisions(one_hot, width(encoded), factors):
            raise _because_of(value, "can give two tokens one place in an expert's buffer")


def indices_of_counts(dispatch: ir.Value) -> list[ir.Value]:
    """The indices by which tokens look their counts up."""
    one_hots = _encoded_counts(values_behind([dispatch], _spread_from)).values()
    values = values_behind([one_hot.indices for one_hot in one_hots], _counted_from)
    return [operand(node, 1) for node in (producer_of(value, *GATHERS) for value in values) if node is not None]


def _because_of(value: ir.Value, what: str) -> Mismatch:
    return Mismatch(f"{describe_source(value)} {what}", KEEP_INSIDE, value.producer())


def _encoded_counts(values: Iterable[ir.Value]) -> dict[ir.Value, OneHot]:
    """Those of the values that are one-hot encodings of running counts."""
    found = {}
    for value in values:
        one_hot = one_hot_of(value)
        if one_hot is not None and one_hot.column is None and _is_counted(one_hot.indices):
            found[value] = one_hot
    return found


def _spread_from(node: ir.Node) -> list[ir.Value]:
    """The inputs through which a one-hot encoding can reach the node's result."""
    result = node.outputs[0]
    if linear_of(result):
        return []
    combines = op_of(node) in _SPREADS or terms_multiplied(node) or selections_in(node)
    if combines or only_moves(node) or nonzero_test(result):
        return data_inputs(node)
    return []


def _counted_from(node: ir.Node) -> list[ir.Value]:
    """The inputs that go into a count, if the node is part of the counting."""
    op, result = op_of(node), node.outputs[0]
    if linear_of(result) or splat_value(result) is not None:
        return []
    if op in ("Clip", "Min"):
        return [operand(node, 0)]
    if op in _COUNTING or selections_in(node) or only_moves(node) or pick_of(result):
        return data_inputs(node)
    return []


def _is_counted(value: ir.Value) -> bool:
    return any(producer_of(each, "CumSum") for each in values_behind([value], _counted_from))


def _behind_tests(value: ir.Value) -> ir.Value:
    """Look through moves, picks and tests for non-zero."""
    value = through_moves(value)
    test, pick = nonzero_test(value), pick_of(value)
    if test is not None:
        return _behind_tests(test.tested)
    if pick is not None:
        return _behind_tests(pick.source)
    return value


@memoized
def _factors(value: ir.Value) -> frozenset[ir.Value]:
    """The values that this one is multiplied and summed from."""
    value = _behind_tests(value)
    node = value.producer()
    if node is None or linear_of(value):
        return frozenset([value])
    terms = terms_multiplied(node)
    if op_of(node) in _JOINS:
        terms = [Term(source) for source in data_inputs(node)]
    if not terms or any(term.test == "zero" for term in terms):
        return frozenset([value])
    return frozenset().union(*(_factors(term.value) for term in terms if splat_value(term.value) is None))


def _causes_of_collisions(one_hot: OneHot, capacity: int | None, factors: Collection[ir.Value]) -> Iterator[ir.Value]:
    """Yield each value that can give two tokens the same slot."""
    for value in values_behind([one_hot.indices], _counted_from):
        node = value.producer()
        if splat_value(value) is not None:
            continue
        if node is None or not _counted_from(node):
            # Whatever changes a token's count must drop that token too.
            if _behind_tests(value) not in factors and not _is_routers_mask(value):
                yield value
        elif _merges_counts(node, capacity) or (node.op_type in ("Clip", "Min") and not _is_beyond(node, factors)):
            yield value
    if one_hot.classes is not None and not _are_distinct(through_moves(one_hot.classes)):
        yield through_moves(one_hot.classes)


def _merges_counts(node: ir.Node, capacity: int | None) -> bool:
    """Whether two counts can come out as one slot: by a fraction, by wrapping, or in a type that is too narrow."""
    value = node.outputs[0]
    if not _is_counted(value):
        return False
    if node.op_type in ("Add", "Sub", "Mul") and not set(map(splat_value, operands(node))) <= {None, -1, 0, 1}:
        return True
    dtype = dtype_of(value)
    if dtype is None or dtype == ir.DataType.BOOL or dtype.bitwidth >= 32:
        return False
    # A float stops counting where it runs out of digits, which does no harm beyond the last slot.
    return dtype.is_integer() or capacity is None or capacity >= largest_exact(dtype)


def _are_distinct(slots: ir.Value) -> bool:
    listed = constant(slots)
    if listed is not None:
        return len(np.unique(listed)) == listed.size
    return producer_of(_with_offset(slots)[0], "Range") is not None


def _is_routers_mask(value: ir.Value) -> bool:
    found = weighting_of(Term(value))
    return bool(found.masks) and not found.sources and all(is_chosen(mask.choice) for mask in found.masks)


def _is_beyond(clip: ir.Node, factors: Collection[ir.Value]) -> bool:
    """Whether `count < limit` is among the factors, for a limit that drops every count which the clip lowers."""
    floor, ceiling = None, optional_operand(clip, 1)
    if clip.op_type == "Clip":
        floor, ceiling = optional_operand(clip, 1), optional_operand(clip, 2)
    if floor is not None and scalar(floor) != 0:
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
    """Read the value as some size, or none, plus a number."""
    value = through_moves(value)
    number, node = scalar(value), producer_of(value, "Add", "Sub")
    if number is not None:
        return None, number
    if node is None:
        return value, 0
    step = scalar(node.inputs[1])
    if step is None:
        return value, 0
    base, offset = _with_offset(operand(node, 0))
    if node.op_type == "Sub":
        return base, offset - step
    return base, offset + step
