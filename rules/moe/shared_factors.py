"""sum over slots of one-hot(ids) * w * ... -> the few router outputs that every expert applies under its own mask"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import constant, scalar
from onnx_qmoe.rules.graph.mismatch import LEAVE_IN_FLOAT, Mismatch
from onnx_qmoe.rules.graph.shapes import dims
from onnx_qmoe.rules.moe.branches import (
    Branch,
    Mixing,
    as_test,
    factor_of,
    k_of,
    notes_on,
    required_slots,
    shapeless,
    sources_of,
    weights_among,
)
from onnx_qmoe.rules.moe.forms.claim import Claim
from onnx_qmoe.rules.moe.ids import by_id
from onnx_qmoe.rules.moe.region import Input
from onnx_qmoe.rules.moe.routing import Factor, Routing, Term
from onnx_qmoe.rules.moe.sparsity import support_of
from onnx_qmoe.rules.moe.weighting import Source, weighting_of


class Shared(NamedTuple):
    """What all the branches apply, each under its own mask."""

    ids: ir.Value | None
    terms: list[Term]


def shared_terms(branches: Sequence[Branch], claim: Claim, classes: int) -> Shared | None:
    """None if the branches differ, or if one is no plain product."""
    choices = set()
    if claim.kind == "ids":
        choices.add(claim.choice)
    for branch in branches:
        for weighting in map(weighting_of, branch.terms):
            if not weighting.linear or any(mask.expert not in (None, branch.expert) for mask in weighting.masks):
                return None
            choices.update(mask.choice for mask in weighting.masks if mask.kind == "ids")
    first = sources_of(branches[0].terms)
    if len(choices) > 1 or any(_outline(sources_of(branch.terms)) != _outline(first) for branch in branches[1:]):
        return None
    terms = [as_test(source.term) for source in first.values()]
    if not choices:
        return Shared(None, terms)
    ids = choices.pop()
    return Shared(ids, [term for term in terms if not _holds_for_experts(term, ids, classes)])


def _outline(sources: dict[object, Source]) -> set[object]:
    return {(key, source.term.test) for key, source in sources.items()}


def _holds_for_experts(term: Term, ids: ir.Value, classes: int) -> bool:
    """Whether this is a test such as `ids < E`, which no expert's id fails."""
    if term.test is None:
        return False
    table = by_id(term.value, ids, classes)
    return table is not None and bool(((table != 0) == (term.test == "nonzero")).all())


def _factors_by_slot(branches: Sequence[Branch], ids: ir.Value, terms: Sequence[Term], classes: int) -> list[Factor]:
    picks = {source.term.value: source.pick for source in sources_of(branches[-1].terms).values()}
    weights = [term for term in terms if term.test is None and scalar(term.value) is None]
    factors = []
    for term in terms:
        pick = picks.get(term.value)
        by_class = pick is not None and pick.place == branches[-1].expert and len(branches) == classes
        by_slot = weights == [term] or by_id(term.value, ids, classes) is not None
        factors.append(factor_of(term, required_slots(ids), classes, by_class, by_slot))
    return factors


def from_factors(branches: Sequence[Branch], claim: Claim, classes: int, shared: Shared) -> Mixing:
    ids, notes, inputs = shared.ids, notes_on([]), {}
    if ids is not None:
        routing = Routing(
            "ids", ids, required_slots(ids), tuple(_factors_by_slot(branches, ids, shared.terms, classes))
        )
        inputs[ids] = Input("ids", (routing.k,))
    else:
        factors = [Factor((term,), classes=classes) for term in shared.terms if term.value is claim.choice]
        factors += [factor_of(term, 1, classes) for term in shared.terms if term.value is not claim.choice]
        supports = [support_of(claim.choice)]
        routing, notes = Routing("mask", claim.choice, k_of(supports, classes), tuple(factors)), notes_on(supports)
    for factor in routing.factors:
        value = factor.terms[0].value
        if constant(value) is not None:
            continue
        if len(routing.factors) > 1 and factor.slots == factor.classes == 1 and dims(value) is None:
            raise shapeless(value)
        inputs[value] = _input_for(factor, routing)
    named = {node for branch in branches for term in branch.terms for node in weighting_of(term).nodes}
    routing = dataclasses.replace(routing, scales_input=_scales_input(branches, routing.k))
    return Mixing(routing, inputs, named, set(), notes)


def _input_for(factor: Factor, routing: Routing) -> Input:
    [(value, test)] = factor.terms
    tail = tuple(size for size in (factor.slots, factor.classes) if size > 1) or (1,)
    if value is routing.choice or (factor.slots == 1 and _is_within(value, routing)):
        return Input("sparse weights", tail)
    if test == "zero":
        return Input("inverted mask", tail)
    return Input("weights", tail)


def _is_within(value: ir.Value, routing: Routing) -> bool:
    """Whether the value is zero outside the routing's choice."""
    support = support_of(value)
    if support is None or support.ids is None:
        return False
    if routing.kind == "ids":
        return support.ids is routing.choice
    chosen = support_of(routing.choice)
    return chosen is not None and support.ids is chosen.ids


def factors_line_up(routing: Routing) -> bool:
    """Whether the factors have the same token axes, so that none is broadcast over another's."""
    factors = [factor for factor in routing.factors if scalar(factor.terms[0].value) is None]
    if len(factors) < 2 and all(factor.slots == routing.k or factor.classes > 1 for factor in factors):
        return True
    shapes = [dims(value) for value in (routing.choice, *(factor.terms[0].value for factor in factors))]
    return None not in shapes and len({(shape[:1], shape.count(None)) for shape in shapes if shape is not None}) == 1


def _scales_input(branches: Sequence[Branch], k: int) -> bool:
    on_input = weights_among(branches[0].on_input)
    if not on_input:
        return False
    node = on_input[0].producer()
    if k > 1:
        reason = f"the router's weights scale the experts' inputs, which one QMoE can express only for k=1, not k={k}"
        raise Mismatch(reason, LEAVE_IN_FLOAT, node)
    if weights_among(branches[0].on_output):
        raise Mismatch("the router's weights scale both the experts' inputs and their outputs", LEAVE_IN_FLOAT, node)
    return True
