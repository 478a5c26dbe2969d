"""From a mask or a weight that one expert sees back to the router's outputs."""

from __future__ import annotations

from typing import Any, NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import constant, filling, scalar
from onnx_qmoe.rules.graph.nodes import CASTS, GATHERS, maker, memoized, op_of, operand, operands
from onnx_qmoe.rules.graph.patterns import Piece
from onnx_qmoe.rules.graph.plumbing import index_origins, only_moves, picked_index, skip, through_moves
from onnx_qmoe.rules.graph.shapes import dtype_of
from onnx_qmoe.rules.moe.layer import ChoiceKind
from onnx_qmoe.rules.moe.sparsity import most_nonzeros


class _IsPositive(Piece):
    """Greater(tested, 0) -> a mask of where `tested` is non-zero"""

    root = "Greater"

    def pattern(self, op: Any, tested: Any, zero: Any) -> Any:
        return op.Greater(tested, zero)

    def check(self, zero: ir.Value, **_: Any) -> bool:
        return scalar(zero) == 0


class _IsNonZero(Piece):
    """Not(Equal(tested, 0)) -> a mask of where `tested` is non-zero"""

    root, feeder = "Not", "Equal"

    def pattern(self, op: Any, tested: Any, zero: Any) -> Any:
        return op.Not(op.Equal(tested, zero))

    def check(self, zero: ir.Value, **_: Any) -> bool:
        return scalar(zero) == 0


_IS_POSITIVE, _IS_NON_ZERO = _IsPositive(), _IsNonZero()


class Mask(NamedTuple):
    """Non-zero where a token uses an expert."""

    choice: ir.Value
    kind: ChoiceKind
    expert: int | None  # None: it covers every expert
    binary: bool  # False if it carries an [.., E] tensor's own values
    nodes: tuple[ir.Node, ...]
    depth: int | None = None  # how many experts a one-hot encoding has room for


def _keeps_ids(node: ir.Node) -> bool:
    return only_moves(node) or op_of(node) == "Clip" or picked_index(node.outputs[0]) is not None


@memoized
def ids_behind(value: ir.Value) -> ir.Value:
    """The router's [.., k] ids, before they were flattened, clipped or cut into slots."""
    return skip(_keeps_ids, value, [])


def _picked_expert(node: ir.Node, value: ir.Value) -> int | None:
    """The fixed index that the node picks, or, for a Gather by the list of experts that got a token, which entry."""
    place = picked_index(value)
    if place is not None or op_of(node) != "Gather":
        return place
    entry = through_moves(operand(node, 1), [])
    return picked_index(entry) if index_origins(entry) else None


def _compared_ids(equal: ir.Node, expert: int | None, nodes: list[ir.Node]) -> Mask | None:
    """Equal(ids, e), or Equal(ids, range(E)) -> the mask of expert e, or of all"""
    for ids, numbers in (operands(equal), operands(equal)[::-1]):
        dtype, listed = dtype_of(ids_behind(ids)), constant(numbers)
        if listed is None or (dtype is not None and not dtype.is_integer()):
            continue
        if listed.size == 1:
            return Mask(ids_behind(ids), "ids", int(listed.item()), True, (*nodes, equal))
        return Mask(ids_behind(ids), "ids", expert, True, (*nodes, equal), listed.size)
    return None


@memoized
def mask_of(value: ir.Value) -> Mask | None:
    nodes: list[ir.Node] = []
    expert, binary = None, False
    while node := value.producer():
        op = op_of(node)
        if op == "Equal":
            return _compared_ids(node, expert, nodes)
        if op == "OneHot":
            depth = int(scalar(node.inputs[1]) or 0) or None
            return Mask(ids_behind(operand(node, 0)), "ids", expert, True, (*nodes, node), depth)
        test = _IS_POSITIVE.match(value) or _IS_NON_ZERO.match(value)
        if test:
            nodes += test["nodes"]
            value, binary = test["tested"], True
            continue
        place = _picked_expert(node, value)
        if place is not None:
            expert = place
        elif op in CASTS and dtype_of(value) == ir.DataType.BOOL:
            binary = True
        elif not only_moves(node):
            if most_nonzeros(value):
                return Mask(value, "mask", expert, binary, tuple(nodes))
            if op not in ("ReduceSum", "ReduceMax"):
                return None
        nodes.append(node)
        value = operand(node, 0)
    return None


class Weighting(NamedTuple):
    """A factor on the experts' outputs, taken apart."""

    weights: tuple[ir.Value, ...]
    masks: tuple[Mask, ...]
    nodes: tuple[ir.Node, ...]


@memoized
def weighting_of(value: ir.Value) -> Weighting:
    """Follow a factor back through picks, masks and sums over slots, all of them linear in the weights."""
    nodes: list[ir.Node] = []
    while True:
        mask, node = mask_of(value), value.producer()
        if mask is not None and mask.binary:
            return Weighting((), (mask,), (*nodes, *mask.nodes))
        if mask is not None:
            return Weighting((mask.choice,), (mask,), (*nodes, *mask.nodes))
        if node is None or not _spreads(node, value):
            break
        nodes.append(node)
        value = operand(node, 0)
    if node is not None:
        parts = [weighting_of(side) for side in _masked_sides(node)]
        if parts and (node.op_type in ("Mul", "Where") or all(part.masks for part in parts)):
            return _together(parts, [*nodes, node])
    if dtype_of(value) == ir.DataType.BOOL:
        return Weighting((), (), tuple(nodes))
    return Weighting((value,), (), tuple(nodes))


def _spreads(node: ir.Node, value: ir.Value) -> bool:
    if only_moves(node) or picked_index(value) is not None:
        return True
    return op_of(node) in GATHERS and bool(index_origins(operand(node, 1)))


def _together(parts: list[Weighting], nodes: list[ir.Node]) -> Weighting:
    weights = tuple(weight for part in parts for weight in part.weights)
    masks = tuple(mask for part in parts for mask in part.masks)
    return Weighting(weights, masks, (*nodes, *(node for part in parts for node in part.nodes)))


def _is_binary(value: ir.Value) -> bool:
    mask = mask_of(value)
    return mask is not None and mask.binary


def _masked_sides(node: ir.Node) -> list[ir.Value]:
    """The inputs to follow if the node masks weights or adds masked ones up; else nothing."""
    op, inputs = op_of(node), operands(node)
    if op == "Mul" and any(map(_is_binary, inputs)):
        return inputs
    if op == "Where" and filling(inputs[2]) == 0 and mask_of(inputs[0]):
        return inputs[:2]
    if op == "ReduceSum":
        return inputs[:1]
    if op not in ("Add", "Sum"):
        return []
    terms = [term for term in inputs if filling(term) != 0]
    # Looking at one term first keeps this from walking down a model's residual stream.
    last = terms and maker(through_moves(terms[-1], []), "Mul", "Where")
    if last and _masked_sides(last):
        return terms
    return []
