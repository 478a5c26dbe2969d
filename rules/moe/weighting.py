"""From what multiplies or selects an expert's rows back to the router's outputs.

The walk looks through picks, masks and sums over slots, which are linear. It stops at anything else, which
then stays in the graph: so a capacity or a limit on positions is never lost, whatever computes it.
"""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.bounds import bounds
from onnx_qmoe.rules.graph.constants import constant, is_identity, scalar, splat_value
from onnx_qmoe.rules.graph.nodes import GATHERS, memoized, op_of, operand, operands, producer_of
from onnx_qmoe.rules.graph.plumbing import (
    cuts_along_rows,
    index_origins,
    merged_groups,
    only_moves,
    picked_from,
    picked_index,
    row_origins,
    through_moves,
)
from onnx_qmoe.rules.graph.products import product_of
from onnx_qmoe.rules.graph.shapes import dtype_of, size_along, width
from onnx_qmoe.rules.moe.ids import ids_behind, slots_of
from onnx_qmoe.rules.moe.routing import ChoiceKind, Term
from onnx_qmoe.rules.moe.sparsity import Support, support_of
from onnx_qmoe.rules.moe.zero_tests import negation_of, tested_for_zero

_DEEPEST = 8
_MOST_SLOTS = 64
_PRODUCTS = ("Mul", "And", "Einsum", "MatMul")
_SUMS = ("Add", "Sum", "Or")


class Pick(NamedTuple):
    """One fixed index of an axis."""

    place: int
    among: int | None  # the size of the axis
    hit_list: ir.Node | None = None  # if set, the place is in this list of the experts that got a token


class Mask(NamedTuple):
    """Non-zero only where a token uses an expert."""

    choice: ir.Value  # the router's ids, or a sparse [.., E] tensor
    kind: ChoiceKind
    expert: int | None = None  # None: it covers every expert
    classes: int | None = None  # how many a one-hot encoding has room for
    hit_list: ir.Node | None = None  # as in Pick


class Source(NamedTuple):
    """A term that stays in the graph."""

    term: Term
    pick: Pick | None = None  # the one column of it that is used


class Weighting(NamedTuple):
    """A factor, taken apart."""

    masks: tuple[Mask, ...] = ()
    sources: tuple[Source, ...] = ()
    nodes: tuple[ir.Node, ...] = ()
    linear: bool = True  # False if it is more than a product of these, so that it must stay whole

    @property
    def covers_every_expert(self) -> bool:
        if self.masks:
            return self.masks[0].expert is None
        return all(source.pick is None for source in self.sources)


@memoized
def weighting_of(term: Term) -> Weighting:
    if term.test is None:
        return _weighting(term.value, _DEEPEST)
    if term.test == "nonzero":
        return _tested(_weighting(term.value, _DEEPEST))
    nodes: list[ir.Node] = []
    opposite = negation_of(through_moves(term.value, nodes))
    if opposite is not None:
        inner = _weighting(opposite[0], _DEEPEST)
        if inner.masks:
            return _tested(inner)._replace(nodes=(*nodes, *opposite[1], *inner.nodes))
    return Weighting(sources=(Source(term._replace(value=through_moves(term.value, []))),), nodes=tuple(nodes))


def _tested(weighting: Weighting) -> Weighting:
    sources = [Source(Term(term.value, term.test or "nonzero"), pick) for term, pick in weighting.sources]
    return weighting._replace(sources=tuple(sources))


def _weighting(value: ir.Value, depth: int) -> Weighting:
    nodes: list[ir.Node] = []
    picks: list[Pick] = []
    while node := value.producer():
        op = op_of(node)
        pick = _pick_of(node, value) if op in _PICKS else None
        if pick is not None:
            value = picked_from(node)[0]
            picks.append(pick)
            nodes += [node, *filter(None, [producer_of(node.inputs[0], "SplitToSequence")])]
        elif (only_moves(node) and not merged_groups(node)) or (op in GATHERS and row_origins(node)):
            value = operand(node, 0)
            nodes.append(node)
        else:
            break
    found = _whole(value, node, depth)
    if picks:
        found = _picked(found, picks)
    return found._replace(nodes=(*nodes, *found.nodes)) if nodes else found


_PICKS = ("Gather", "Slice", "Split", "SequenceAt")


def _pick_of(node: ir.Node, value: ir.Value) -> Pick | None:
    place = picked_index(value)
    if place is not None:
        return Pick(place, size_along(*picked_from(node)))
    if node.op_type != "Gather":
        return None
    entry = through_moves(operand(node, 1), [])
    place, cut, origins = picked_index(entry), entry.producer(), index_origins(entry)
    if place is None or cut is None or not origins or not cuts_along_rows(cut):
        return None
    return Pick(place, size_along(*picked_from(node)), origins[0])


def _picked(found: Weighting, picks: list[Pick]) -> Weighting:
    """Of picks along slots and along experts, the latter say which expert this is."""
    masks = []
    for mask in found.masks:
        fitting = [pick for pick in picks if None in (pick.among, mask.classes) or pick.among == mask.classes]
        if mask.expert is None and fitting:
            mask = mask._replace(expert=fitting[-1].place, hit_list=fitting[-1].hit_list)
        masks.append(mask)
    sources = tuple(Source(term, pick or picks[-1]) for term, pick in found.sources)
    return found._replace(masks=tuple(masks), sources=sources)


def _whole(value: ir.Value, node: ir.Node | None, depth: int) -> Weighting:
    """For a value that is no move or pick of another."""
    found = None
    if node is not None and depth:
        found = _mask_of_ids(node) or _from_parts(value, node, depth - 1)
    if found is not None and found.masks and (found.masks[0].expert is not None or _is_plain_mask(found)):
        return found
    support = support_of(value)
    if support is not None and not (found and found.linear and _lacks_slots(support)):
        return Weighting((Mask(value, "mask", classes=width(value)),), (Source(Term(value)),))
    return found or Weighting(sources=(Source(Term(value)),))


def _is_plain_mask(found: Weighting) -> bool:
    return found.linear and len({mask.choice for mask in found.masks}) == 1 and all(s.term.test for s in found.sources)


def _lacks_slots(support: Support) -> bool:
    """Whether the tensor is one slot's, or has an axis of slots still, so that it is not yet [tokens, experts]."""
    return support.ids is not None and support.k < (slots_of(support.ids) or 0)


def _mask_of_ids(node: ir.Node) -> Weighting | None:
    """Equal(ids, e), Equal(ids, range(E)), OneHot(ids), Gather(eye, ids) or Scatter(zeros, ids, ones)"""
    op = op_of(node)
    if op == "Equal":
        mask = _compared_ids(node)
    elif op == "OneHot":
        mask = Mask(ids_behind(operand(node, 0)), "ids", classes=int(scalar(node.inputs[1]) or 0) or None)
    elif op == "Gather" and is_identity(operand(node, 0)):
        mask = Mask(ids_behind(operand(node, 1)), "ids", classes=width(operand(node, 0)))
    elif op == "ScatterElements" and splat_value(node.inputs[2]) == 1 and support_of(node.outputs[0]):
        mask = Mask(ids_behind(operand(node, 1)), "ids", classes=width(node.outputs[0]))
    else:
        return None
    return mask and Weighting((mask,), nodes=(node,))


def _compared_ids(equal: ir.Node) -> Mask | None:
    for compared, numbers in (operands(equal), operands(equal)[::-1]):
        listed = constant(numbers)
        if listed is None:
            continue
        ids = ids_behind(compared)
        if not _may_be_ids(ids):
            return None
        hits = producer_of(ids, "NonZero")
        if hits is not None:  # the experts' coordinate of every hit of one mask
            masks = weighting_of(Term(operand(hits, 0), "nonzero")).masks
            return masks[0]._replace(expert=int(listed.item())) if masks and listed.size == 1 else None
        if listed.size == 1:
            return Mask(ids, "ids", int(listed.item()))
        return Mask(ids, "ids", classes=listed.size)
    return None


@memoized
def _may_be_ids(value: ir.Value) -> bool:
    dtype = dtype_of(value)
    return (dtype is None or dtype.is_integer()) and not support_of(value) and index_origins(value) != ()


def _from_parts(value: ir.Value, node: ir.Node, depth: int) -> Weighting | None:
    """If the node masks weights, adds masked ones up or tests them for zero."""
    op, inputs = op_of(node), operands(node)
    if op in ("ReduceSum", "ReduceMax"):
        return _joined([_weighting(inputs[0], depth)], [node])
    if op in _PRODUCTS and not product_of(value):
        return _joined([_weighting(side, depth) for side in inputs], [node])
    if op in _SUMS:
        return _summed(node, depth)
    if op == "Div":
        found = _joined([_weighting(inputs[0], depth)], [node])
        return found and found._replace(linear=False)
    if op == "Where" and splat_value(inputs[2]) == 0:
        return _joined([_weighting(inputs[0], depth), _weighting(inputs[1], depth)], [node])
    if op == "Where" and splat_value(inputs[1]) == 0:
        return _joined([weighting_of(Term(inputs[0], "zero")), _weighting(inputs[2], depth)], [node])
    return _from_test(value, node, depth)


def _from_test(value: ir.Value, node: ir.Node, depth: int) -> Weighting | None:
    tested = tested_for_zero(value)
    if tested is None and op_of(node) == "Equal" and scalar(node.inputs[1]) == 1 and _is_zero_or_one(operand(node, 0)):
        tested = operand(node, 0), [node]
    if tested is None:
        return None
    inner = _tested(_weighting(tested[0], depth))
    if not inner.masks and not (inner.sources[0].pick and bounds(tested[0])[0] >= 0):
        return None
    return inner._replace(nodes=(*tested[1], *inner.nodes))


def _is_zero_or_one(value: ir.Value) -> bool:
    dtype = dtype_of(through_moves(value, []))
    return dtype is not None and not dtype.is_floating_point() and bounds(value) == (0, 1)


def _joined(parts: list[Weighting], nodes: list[ir.Node]) -> Weighting | None:
    """None if no part has a mask: then the nodes are the router's own."""
    masks = tuple(mask for part in parts for mask in part.masks)
    if not masks:
        return None
    sources = tuple(source for part in parts for source in part.sources if splat_value(source.term.value) != 1)
    nodes += [node for part in parts for node in part.nodes]
    return Weighting(masks, sources, tuple(nodes), all(part.linear for part in parts))


def _summed(node: ir.Node, depth: int) -> Weighting | None:
    """A sum over slots, each of them masked. The limit keeps this from walking down a model's residual stream."""
    parts, nodes, pending = [], [node], operands(node)
    while pending:
        term = pending.pop()
        inner = producer_of(term, *_SUMS)
        if inner is not None and len(nodes) < _MOST_SLOTS:
            nodes.append(inner)
            pending += operands(inner)
        elif splat_value(term) != 0:
            parts.append(_weighting(term, depth // 2))
            if not parts[-1].masks:
                return None
    found = _joined(parts, nodes)
    if found is None or len({mask.expert for mask in found.masks}) > 1:
        return None
    if len({frozenset(source.term for source in part.sources) for part in parts}) > 1:
        return found._replace(linear=False)
    return found
