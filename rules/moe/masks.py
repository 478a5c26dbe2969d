"""From a mask or a weight that one expert sees back to the router's outputs."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import constant, filling, scalar
from onnx_qmoe.rules.graph.nodes import CASTS, GATHERS, maker, memoized, op_of, operand, operands
from onnx_qmoe.rules.graph.patterns import Piece
from onnx_qmoe.rules.graph.plumbing import index_origins, only_moves, picked_index, through_moves
from onnx_qmoe.rules.graph.shapes import dtype_of
from onnx_qmoe.rules.moe.sparsity import most_nonzeros

_NON_ZERO_TESTS = (
    Piece("Greater", lambda op, tested, zero: op.Greater(tested, zero), lambda tested, zero: scalar(zero) == 0),
    Piece("Not", lambda op, tested, zero: op.Not(op.Equal(tested, zero)), lambda tested, zero: scalar(zero) == 0),
)


class Mask(NamedTuple):
    """Non-zero where a token uses an expert."""

    choice: ir.Value  # the router's ids, or a dense [.., E] tensor
    dense: bool
    expert: int | None  # None: it covers every expert
    binary: bool  # False if it carries a dense tensor's own values
    nodes: tuple[ir.Node, ...]
    depth: int | None = None  # how many experts a one-hot encoding has room for


@memoized
def ids_behind(value: ir.Value) -> ir.Value:
    """The router's [.., k] ids, before they were flattened, clipped or cut into slots."""
    while (node := value.producer()) is not None:
        if not (only_moves(node) or op_of(node) == "Clip" or picked_index(value) is not None):
            break
        value = operand(node, 0)
    return value


def _hit_list_place(node: ir.Node) -> int | None:
    """For a Gather by an entry of the list of experts that got a token: which entry."""
    entry = through_moves(operand(node, 1), []) if op_of(node) == "Gather" else None
    return picked_index(entry) if entry is not None and index_origins(entry) else None


@memoized
def mask_of(value: ir.Value) -> Mask | None:
    nodes: list[ir.Node] = []
    expert, binary = None, False
    while (node := value.producer()) is not None:
        op = op_of(node)
        if op == "Equal":
            for ids, numbers in (operands(node), operands(node)[::-1]):
                dtype = dtype_of(ids_behind(ids))
                if (listed := constant(numbers)) is not None and (dtype is None or dtype.is_integer()):
                    own, depth = (int(listed.item()), None) if listed.size == 1 else (expert, listed.size)
                    return Mask(ids_behind(ids), False, own, True, (*nodes, node), depth)
            return None
        if op == "OneHot":
            depth = int(scalar(node.inputs[1]) or 0) or None
            return Mask(ids_behind(operand(node, 0)), False, expert, True, (*nodes, node), depth)
        if test := next(filter(None, (piece.match(value) for piece in _NON_ZERO_TESTS)), None):
            nodes += test["nodes"]
            value, binary = test["tested"], True
            continue
        place = picked_index(value)
        place = _hit_list_place(node) if place is None else place
        if place is not None:
            expert = place
        elif op in CASTS and dtype_of(value) == ir.DataType.BOOL:
            binary = True
        elif not only_moves(node) and most_nonzeros(value):
            return Mask(value, True, expert, binary, tuple(nodes))
        elif not only_moves(node) and op not in ("ReduceSum", "ReduceMax"):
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
        if mask := mask_of(value):
            return Weighting(() if mask.binary else (mask.choice,), (mask,), (*nodes, *mask.nodes))
        node = value.producer()
        if node is None or not _spreads(node, value):
            break
        nodes.append(node)
        value = operand(node, 0)
    if node := maker(value, "Mul", "Where", "ReduceSum", "Add", "Sum"):
        sides = _masked_sides(node)
        parts = [weighting_of(side) for side in sides]
        if sides and (node.op_type in ("Mul", "Where") or all(part.masks for part in parts)):
            weights, masks, inner = (tuple(item for part in parts for item in part[field]) for field in range(3))
            return Weighting(weights, masks, (*nodes, node, *inner))  # type: ignore[arg-type]
    return Weighting(() if dtype_of(value) == ir.DataType.BOOL else (value,), (), tuple(nodes))


def _spreads(node: ir.Node, value: ir.Value) -> bool:
    if only_moves(node) or picked_index(value) is not None:
        return True
    return op_of(node) in GATHERS and bool(index_origins(operand(node, 1)))


def _masked_sides(node: ir.Node) -> list[ir.Value]:
    """The inputs to follow if the node masks weights or adds masked ones up; else nothing."""
    inputs = operands(node)
    if node.op_type == "Mul":
        return inputs if any((mask := mask_of(side)) and mask.binary for side in inputs) else []
    if node.op_type == "Where":
        return inputs[:2] if filling(inputs[2]) == 0 and mask_of(inputs[0]) else []
    if node.op_type == "ReduceSum":
        return inputs[:1]
    terms = [term for term in inputs if filling(term) != 0]
    # Looking at one term first keeps this from walking down a model's residual stream.
    return (
        terms if terms and (last := maker(through_moves(terms[-1], []), "Mul", "Where")) and _masked_sides(last) else []
    )
