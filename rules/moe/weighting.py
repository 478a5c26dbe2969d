"""From what multiplies or selects an expert's rows back to the router's outputs.

The walk looks through picks, masks and sums over slots, which are linear. It stops at anything else, which
then stays in the graph: so a capacity or a limit on positions is never lost, whatever computes it.
"""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import scalar, splat_value
from onnx_qmoe.rules.graph.linears import linear_of
from onnx_qmoe.rules.graph.nodes import axis_of, data_inputs, op_of, operand, operands, producer_of, values_behind
from onnx_qmoe.rules.graph.operators import LINEAR_OPS
from onnx_qmoe.rules.graph.shapes import dtype_of, size_along, width
from onnx_qmoe.rules.graph.walks import memoized
from onnx_qmoe.rules.moe.bounds import bounds, is_zero_or_one
from onnx_qmoe.rules.moe.ids import ids_behind, slots_of
from onnx_qmoe.rules.moe.routing import ChoiceKind
from onnx_qmoe.rules.moe.sparsity import Support, support_of
from onnx_qmoe.rules.normalize.moves import merged_groups, only_moves, through_moves
from onnx_qmoe.rules.normalize.one_hot import one_hot_of
from onnx_qmoe.rules.normalize.picks import cuts_along_rows, pick_of
from onnx_qmoe.rules.normalize.row_indices import gathers_rows, index_origins, is_positional
from onnx_qmoe.rules.normalize.selection import Term, terms_multiplied
from onnx_qmoe.rules.normalize.zero_tests import ZeroTest, nonzero_test, zero_test

_SUMS = ("Add", "Sum", "Or")


class Place(NamedTuple):
    """One fixed index of an axis."""

    place: int
    among: int | None  # the size of the axis
    hit_list: ir.Node | None = None  # if set, the place is in this list of the experts that got a token


class Mask(NamedTuple):
    """A factor that is non-zero only where a token uses an expert."""

    choice: ir.Value  # the router's ids, or a sparse [.., E] tensor
    kind: ChoiceKind
    expert: int | None = None  # None: it covers every expert
    classes: int | None = None  # how many a one-hot encoding has room for
    hit_list: ir.Node | None = None  # as in Place


class Source(NamedTuple):
    """A term that stays in the graph."""

    term: Term
    pick: Place | None = None  # the one column of it that is used


class Weighting(NamedTuple):
    """A factor, taken apart into masks and the terms that they select from."""

    masks: tuple[Mask, ...] = ()
    sources: tuple[Source, ...] = ()
    nodes: frozenset[ir.Node] = frozenset()
    is_product: bool = True  # False if it is more than a product of these, so that it must stay whole

    @property
    def covers_every_expert(self) -> bool:
        if self.masks:
            return self.masks[0].expert is None
        return all(source.pick is None for source in self.sources)

    def including(self, *nodes: ir.Node) -> Weighting:
        return self._replace(nodes=self.nodes.union(nodes))


@memoized
def weighting_of(term: Term) -> Weighting:
    if term.test is None:
        return _of_value(term.value)
    if term.test == "nonzero":
        return _tested(weighting_of(Term(term.value)))
    moves: list[ir.Node] = []
    value = through_moves(term.value, moves)
    test = zero_test(value)
    if test is not None and weighting_of(Term(test.tested)).masks:
        return weighting_of(Term(test.tested, "nonzero")).including(*moves, *test.nodes)
    return Weighting(sources=(Source(Term(value, "zero")),)).including(*moves)


def _tested(weighting: Weighting) -> Weighting:
    """The same masks and sources, where it matters only whether they are zero."""
    sources = [Source(Term(term.value, term.test or "nonzero"), pick) for term, pick in weighting.sources]
    return weighting._replace(sources=tuple(sources))


def _of_value(value: ir.Value) -> Weighting:
    node, pick = value.producer(), pick_of(value)
    if node is None:
        return _whole(value)
    if pick is not None:
        return _picked(weighting_of(Term(pick.source)), Place(pick.place, pick.among)).including(*pick.nodes)
    hit = _place_in_hit_list(node)
    if hit is not None:
        return _picked(weighting_of(Term(operand(node, 0))), hit).including(node)
    if gathers_rows(node) or (only_moves(node) and not merged_groups(node)):
        return weighting_of(Term(operand(node, 0))).including(node)
    return _whole(value)


def _place_in_hit_list(node: ir.Node) -> Place | None:
    """Read Gather(a, NonZero(hits)[i]), as a trace unrolls a loop over the experts that got a token."""
    if op_of(node) != "Gather":
        return None
    entry = through_moves(operand(node, 1))
    pick, origins = pick_of(entry), index_origins(entry)
    if pick is None or not origins or not cuts_along_rows(pick.nodes[0]):
        return None
    return Place(pick.place, size_along(operand(node, 0), axis_of(node)), origins[0])


def _picked(found: Weighting, pick: Place) -> Weighting:
    """Apply a pick. One along the experts, as opposed to the slots, says which expert a mask is for."""
    masks = []
    for mask in found.masks:
        if mask.expert is None and (None in (pick.among, mask.classes) or pick.among == mask.classes):
            mask = mask._replace(expert=pick.place, hit_list=pick.hit_list)
        masks.append(mask)
    sources = tuple(Source(term, earlier or pick) for term, earlier in found.sources)
    return found._replace(masks=tuple(masks), sources=sources)


def _whole(value: ir.Value) -> Weighting:
    """Take apart a value that is no move or pick of another, unless it serves better as one sparse tensor."""
    found = _from_parts(value)
    if found is not None and _is_plain_mask(found):
        return found
    support = support_of(value)
    if support is None:
        return found or Weighting(sources=(Source(Term(value)),))
    if found is not None and found.is_product and _lacks_slots(support):
        return found
    return Weighting((Mask(value, "mask", classes=width(value)),), (Source(Term(value)),))


def _is_plain_mask(found: Weighting) -> bool:
    """Whether it is one expert's, or holds no weights and follows one choice."""
    if found.masks and found.masks[0].expert is not None:
        return True
    follows_one_choice = len({mask.choice for mask in found.masks}) == 1
    return found.is_product and follows_one_choice and all(source.term.test for source in found.sources)


def _lacks_slots(support: Support) -> bool:
    """Whether the tensor is one slot's, or has an axis of slots still, so that it is not yet [tokens, experts]."""
    return support.ids is not None and support.k < (slots_of(support.ids) or 0)


def _from_parts(value: ir.Value) -> Weighting | None:
    """Take apart a node that makes a mask, applies one, adds masked weights up or tests them for zero."""
    node, mask = value.producer(), _mask_of_ids(value)
    if node is None:
        return None
    if mask is not None:
        return Weighting((mask,)).including(node)
    op, terms = op_of(node), terms_multiplied(node)
    if op in LINEAR_OPS and linear_of(value):
        return None
    if op in ("ReduceSum", "ReduceMax", "Einsum", "MatMul"):
        terms = [Term(source) for source in data_inputs(node)]
    if terms:
        return _joined([weighting_of(term) for term in terms], [node])
    if op in _SUMS:
        return _summed(value)
    if op == "Div":
        return _joined([weighting_of(Term(operand(node, 0)))], [node], is_product=False)
    return _from_test(value)


def _mask_of_ids(value: ir.Value) -> Mask | None:
    one_hot = one_hot_of(value)
    if one_hot is None or (one_hot.off, one_hot.on) != (0, 1):
        return None
    if one_hot.depth is None and one_hot.hits is None and one_hot.column is None:
        return None
    ids = ids_behind(one_hot.indices)
    if one_hot.classes is not None and not _may_be_ids(ids):  # Equal compares other things too
        return None
    hits = producer_of(ids, "NonZero")
    if hits is None:
        return Mask(ids, "ids", one_hot.column, one_hot.depth)
    # These ids are the experts' coordinate of every hit of one mask.
    masks = weighting_of(Term(operand(hits, 0))).masks
    if not masks or one_hot.column is None:
        return None
    return masks[0]._replace(expert=one_hot.column)


@memoized
def _may_be_ids(value: ir.Value) -> bool:
    dtype = dtype_of(value)
    return (dtype is None or dtype.is_integer()) and not support_of(value) and not is_positional(value)


def _from_test(value: ir.Value) -> Weighting | None:
    test, equal = nonzero_test(value), producer_of(value, "Equal")
    if equal is not None and scalar(equal.inputs[1]) == 1 and is_zero_or_one(through_moves(operand(equal, 0))):
        test = ZeroTest(operand(equal, 0), [equal])
    if test is None:
        return None
    inner = weighting_of(Term(test.tested, "nonzero"))
    if inner.masks or (inner.sources[0].pick and bounds(test.tested)[0] >= 0):
        return inner.including(*test.nodes)
    return None


def _joined(parts: list[Weighting], nodes: list[ir.Node], is_product: bool = True) -> Weighting | None:
    """Put the parts together, unless none has a mask: then the nodes are the router's own."""
    masks = dict.fromkeys(mask for part in parts for mask in part.masks)
    if not masks:
        return None
    sources = dict.fromkeys(source for part in parts for source in part.sources if splat_value(source.term.value) != 1)
    is_product = is_product and all(part.is_product for part in parts)
    return Weighting(tuple(masks), tuple(sources), frozenset(nodes).union(*(part.nodes for part in parts)), is_product)


def _summed(total: ir.Value) -> Weighting | None:
    """Take apart a sum over slots, each of which is masked for the same expert."""
    parts, nodes = [], []
    experts: set[int | None] = set()
    for value in values_behind([total], _addends):
        node = producer_of(value, *_SUMS)
        if node is not None:
            nodes.append(node)
        elif splat_value(value) != 0:
            parts.append(weighting_of(Term(value)))
            experts.update(mask.expert for mask in parts[-1].masks)
            if not parts[-1].masks or len(experts) > 1:
                return None
    have_the_same_sources = len({frozenset(source.term for source in part.sources) for part in parts}) == 1
    return _joined(parts, nodes, is_product=have_the_same_sources)


def _addends(node: ir.Node) -> list[ir.Value]:
    if op_of(node) not in _SUMS:
        return []
    return operands(node)
