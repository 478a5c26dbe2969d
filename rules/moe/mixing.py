"""From what selects and multiplies each core's rows to the layer's effective [tokens, experts] weights.

Usually every expert applies the same few router outputs under its own mask, and those are the factors. Otherwise
each expert's weight stays in the graph as it is, and becomes a column. Either way no factor is left out.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.bounds import bounds
from onnx_qmoe.rules.graph.constants import constant, scalar
from onnx_qmoe.rules.graph.mismatch import KEEP_INSIDE, LEAVE_IN_FLOAT, Mismatch
from onnx_qmoe.rules.graph.nodes import GATHERS, describe, maker, operand
from onnx_qmoe.rules.graph.plumbing import keeps_order, row_origins, skip, through_expands, through_moves
from onnx_qmoe.rules.graph.shapes import dims, dtype_of, size_along, width
from onnx_qmoe.rules.moe.forms.claim import Claim
from onnx_qmoe.rules.moe.ids import by_id, is_chosen, slots_of
from onnx_qmoe.rules.moe.places import check_places, places_behind
from onnx_qmoe.rules.moe.region import Input
from onnx_qmoe.rules.moe.routers import computation_of
from onnx_qmoe.rules.moe.routing import Column, Factor, Routing, Term, Test
from onnx_qmoe.rules.moe.sparsity import Support, support_along, support_of
from onnx_qmoe.rules.moe.weighting import Source, weighting_of


class Branch(NamedTuple):
    """What decides how much one core counts."""

    expert: int | None  # its class; None if it holds every expert
    selections: tuple[Term, ...]  # the masks that choose its rows
    on_input: tuple[Term, ...]
    on_output: tuple[Term, ...]
    in_place: bool  # no node moves its output before the last term is applied
    biased: bool

    @property
    def terms(self) -> tuple[Term, ...]:
        return (*self.selections, *self.on_input, *self.on_output)


class Mixing(NamedTuple):
    routing: Routing
    inputs: dict[ir.Value, Input]  # what the miniature is fed
    named: set[ir.Node]  # what the formula accounts for
    kept: set[ir.Node]  # nodes that stay, and that the miniature runs too
    notes: tuple[str, ...] = ()


def mixing_of(branches: Sequence[Branch], claim: Claim, classes: int, x: ir.Value) -> Mixing:
    shared = _shared_sources(branches, claim, classes)
    one_each = all(branch.expert is not None for branch in branches) and not claim.ranked
    if shared is not None:
        mixing = _from_factors(branches, claim, classes, *shared)
        if not one_each or branches[0].selections or _line_up(mixing.routing):
            return mixing
    if not one_each:
        raise _unshared(branches)
    return _from_columns(branches, claim, classes, x)


def _unshared(branches: Sequence[Branch]) -> Mismatch:
    value = branches[-1].terms[-1].value if branches[-1].terms else None
    node = value and value.producer()
    what = f"what ends in {describe(node)}" if node else "its weighting"
    return Mismatch(f"{what} is no product of router outputs that every expert shares", KEEP_INSIDE, node or None)


def _as_test(term: Term) -> Term:
    """Numbers that can only be 0 or 1 are a mask."""
    dtype = dtype_of(term.value)
    if term.test is None and dtype is not None and not dtype.is_floating_point() and bounds(term.value) == (0, 1):
        return Term(term.value, "nonzero")
    return term


def _sources(terms: Sequence[Term]) -> dict[object, Source]:
    """By the value, or by the number that it is. A mask adds nothing to the weights that it is the mask of."""
    found: dict[object, Source] = {}
    for term in terms:
        for source in weighting_of(term).sources:
            value, test = source.term
            key = _key_of(value, test)
            if key not in found or test is None:
                found[key] = source
    return found


def _key_of(value: ir.Value, test: Test | None) -> object:
    number = scalar(value)
    return (value if number is None else number), test == "zero"


def _shared_sources(
    branches: Sequence[Branch], claim: Claim, classes: int
) -> tuple[ir.Value | None, list[Source]] | None:
    """The ids, if there are any, and the terms, if all branches have the same."""
    choices = {claim.choice} if claim.kind == "ids" else set()
    first = _sources(branches[0].terms)
    for branch in branches:
        for weighting in map(weighting_of, branch.terms):
            if not weighting.linear or any(mask.expert not in (None, branch.expert) for mask in weighting.masks):
                return None
            choices.update(mask.choice for mask in weighting.masks if mask.kind == "ids")
    ids = choices.pop() if choices else None
    if choices or any(_outline(_sources(branch.terms)) != _outline(first) for branch in branches[1:]):
        return None
    return ids, [
        source for source in first.values() if ids is None or not _holds_for_experts(source.term, ids, classes)
    ]


def _outline(sources: dict[object, Source]) -> set[object]:
    return {(key, source.term.test) for key, source in sources.items()}


def _holds_for_experts(term: Term, ids: ir.Value, classes: int) -> bool:
    """Whether this is a test such as `ids < E`, which no expert's id fails."""
    term = _as_test(term)
    table = by_id(term.value, ids, classes) if term.test else None
    return table is not None and bool(((table != 0) == (term.test == "nonzero")).all())


def _factor(term: Term, slots: int, classes: int, by_class: bool = False, is_weight: bool = False) -> Factor:
    """What the term's last axes run over, by their sizes. `by_class` breaks the tie if k is E."""
    shape = list(dims(term.value) or [None])
    if dims(term.value) == ():
        return Factor((term,))
    while len(shape) > 1 and shape[-1] == 1:
        shape.pop()
    if slots > 1 and len(shape) > 2 and shape[-2:] == [slots, classes]:
        return Factor((term,), slots, classes)
    if support_of(term.value) or (shape[-1] == classes and (by_class or slots != classes)):
        return Factor((term,), classes=classes)
    if shape[-1] == slots or (is_weight and width(term.value) != 1):
        return Factor((term,), slots)
    return Factor((term,))


def _from_factors(
    branches: Sequence[Branch], claim: Claim, classes: int, ids: ir.Value | None, sources: Sequence[Source]
) -> Mixing:
    named = {node for branch in branches for term in branch.terms for node in weighting_of(term).nodes}
    slots = 1 if ids is None else _slots(ids)
    last_picks = {source.term.value: source.pick for source in _sources(branches[-1].terms).values()}
    weights = [
        source.term for source in sources if _as_test(source.term).test is None and scalar(source.term.value) is None
    ]
    factors, inputs = [], {}
    for term in (source.term for source in sources):
        pick = last_picks.get(term.value)
        by_class = ids is None or (pick is not None and pick.place == branches[-1].expert and len(branches) == classes)
        by_slot = weights == [term] or (ids is not None and by_id(term.value, ids, classes) is not None)
        factor = _factor(_as_test(term), slots, classes, by_class, by_slot)
        if term.value is claim.choice:
            factor = factor._replace(slots=1, classes=classes)
        factors.append(factor)
        if constant(term.value) is None:
            if len(sources) > 1 and dims(term.value) is None and not factor.slots * factor.classes > 1:
                raise _shapeless(term.value)
            inputs[term.value] = _input_for(factor, ids, claim.choice)
    if ids is None:
        support = support_of(claim.choice)
        routing, notes = Routing("mask", claim.choice, _k_of([support], classes), tuple(factors)), _notes_on([support])
    else:
        routing, notes = Routing("ids", ids, slots, tuple(factors)), ()
        inputs = {ids: Input("ids", (slots,))} | inputs
    routing = dataclasses.replace(routing, scales_input=_scales_input(branches, routing.k))
    return Mixing(routing, inputs, named, set(), notes)


def _input_for(factor: Factor, ids: ir.Value | None, choice: ir.Value) -> Input:
    value, tail = factor.terms[0].value, tuple(size for size in (factor.slots, factor.classes) if size > 1)
    support, chosen = support_of(value), ids or getattr(support_of(choice), "ids", None)
    within_choice = support is not None and factor.slots == 1 and support.ids is not None and support.ids is chosen
    if within_choice or (ids is None and value is choice):
        return Input("sparse weights", tail)
    return Input("inverted mask" if factor.terms[0].test == "zero" else "weights", tail or (1,))


def _shapeless(value: ir.Value) -> Mismatch:
    reason = f"'{value.name}' takes part in its weights, and its shape is not known"
    return Mismatch(reason, "run onnx.shape_inference on the model first", value.producer())


def _slots(ids: ir.Value) -> int:
    slots = slots_of(ids)
    if not slots:
        reason = "the number of experts a token uses is not fixed"
        raise Mismatch(reason, "export with a constant top-k over the experts", ids.producer())
    return slots


def _k_of(supports: Sequence[Support | None], classes: int) -> int:
    return min(classes, sum(classes if support is None else support.k for support in supports))


def _notes_on(supports: Sequence[Support | None]) -> tuple[str, ...]:
    if None in supports:
        return ("no top k limits its weights, so every expert still runs on every token",)
    if any(support and support.ties for support in supports):
        return ("it keeps every expert that reaches the k-th score; where scores tie exactly, QMoE keeps only k",)
    return ()


def _line_up(routing: Routing) -> bool:
    """Whether the factors have the same token axes, so that none is broadcast over another's."""
    factors = [factor for factor in routing.factors if scalar(factor.terms[0].value) is None]
    if len(factors) < 2 and all(factor.slots == routing.k or factor.classes > 1 for factor in factors):
        return True
    values = [routing.choice, *(factor.terms[0].value for factor in factors)]
    return len({tuple(size for size in dims(value) or (0,) if size is None) for value in values}) == 1 and all(
        (dims(value) or ())[:1] == (dims(values[0]) or ())[:1] for value in values
    )


def _weights_among(terms: Sequence[Term]) -> list[ir.Value]:
    return [source.term.value for source in _sources(terms).values() if _as_test(source.term).test is None]


def _scales_input(branches: Sequence[Branch], k: int) -> bool:
    on_input = _weights_among(branches[0].on_input)
    if not on_input:
        return False
    node = on_input[0].producer()
    if k > 1:
        reason = f"the router's weights scale the experts' inputs, which one QMoE can express only for k=1, not k={k}"
        raise Mismatch(reason, LEAVE_IN_FLOAT, node)
    if _weights_among(branches[0].on_output):
        raise Mismatch("the router's weights scale both the experts' inputs and their outputs", LEAVE_IN_FLOAT, node)
    return True


def _from_columns(branches: Sequence[Branch], claim: Claim, classes: int, x: ir.Value) -> Mixing:
    slots = slots_of(claim.choice) or 1 if claim.kind == "ids" else 1
    columns = [Column(branch.expert or 0, _own_factors(branch, slots, classes)) for branch in branches]
    shared = [factor for factor in columns[0].factors if all(factor in column.factors for column in columns)]
    columns = [Column(e, tuple(factor for factor in factors if factor not in shared)) for e, factors in columns]
    if not all(column.factors and all(factor.classes == 1 for factor in column.factors) for column in columns):
        raise _unshared(branches)
    supports = _supports_of_columns(branches, claim)
    routing = Routing("mask", claim.choice, _k_of(supports, classes), tuple(shared), tuple(columns))
    return _with_its_computation(routing, routing.values, claim, classes, x)._replace(notes=_notes_on(supports))


def _own_factors(branch: Branch, slots: int, classes: int) -> tuple[Factor, ...]:
    if branch.on_input and (branch.biased or _weights_among(branch.on_input)):
        raise _unshared([branch._replace(on_output=())])
    if not branch.selections:
        if not branch.in_place or not branch.terms:
            raise _unshared([branch])
        return (Factor(tuple(term._replace(value=through_expands(term.value)) for term in branch.terms)),)
    masks = [Term(skip(keeps_order, term.value, []), "nonzero") for term in branch.selections]
    weights = [term._replace(value=_before_its_rows(term.value)) for term in (*branch.on_input, *branch.on_output)]
    return tuple(_factor(term, slots, classes) for term in dict.fromkeys(masks + weights))


def _before_its_rows(value: ir.Value) -> ir.Value:
    """The tensor of all tokens from which one expert's rows were gathered."""
    while True:
        gather = maker(through_moves(value, []), *GATHERS)
        if gather is None or not row_origins(gather):
            return skip(keeps_order, value, [])
        value = operand(gather, 0)


def _supports_of_columns(branches: Sequence[Branch], claim: Claim) -> list[Support | None]:
    """One for each choice that can give an expert a weight."""
    choices = {claim.choice: claim.kind}
    for branch in branches:
        for weighting in map(weighting_of, branch.terms):
            if any(mask.choice is claim.choice for mask in weighting.masks):
                own = [mask for mask in weighting.masks if mask.expert == branch.expert and mask.kind == "ids"]
                choices |= {mask.choice: mask.kind for mask in own if is_chosen(mask.choice)}
    return [Support(_slots(choice)) if kind == "ids" else support_of(choice) for choice, kind in choices.items()]


def mixing_by_places(branches: Sequence[Branch], claim: Claim, classes: int, x: ir.Value) -> Mixing:
    """For one-hot dispatch: the combine tensor, summed over its places, and whatever else multiplies the outputs."""
    terms = branches[0].terms
    places = [found for found in (places_behind(term.value) for term in terms) if found is not None]
    if len(places) != 1 or any(branch.terms != terms or branch.on_input for branch in branches):
        raise _unshared(branches)
    check_places(claim.choice, places[0])
    if size_along(places[0], -2) != classes:
        raise _shapeless(places[0])
    others = [term._replace(value=through_moves(term.value, [])) for term in terms if not places_behind(term.value)]
    factors = [Factor((Term(places[0]),), classes=classes, by_place=True), *(_factor(t, 1, classes) for t in others)]
    support = support_along(places[0], -2)
    routing = Routing("mask", places[0], _k_of([support], classes), tuple(factors))
    mixing = _with_its_computation(routing, (*routing.values, claim.choice), claim, classes, x)
    return mixing._replace(notes=_notes_on([support]))


def _with_its_computation(
    routing: Routing, values: Sequence[ir.Value], claim: Claim, classes: int, x: ir.Value
) -> Mixing:
    """The miniature then runs the router from its scores on, which shows the true shapes, and that k is right."""
    nodes, sources = computation_of(values, x)
    inputs = {}
    for value in sources:
        if value is claim.choice and claim.kind == "ids":
            inputs[value] = Input("ids", (_slots(value),))
        elif dims(value) is None and len(sources) > 1:
            raise _shapeless(value)
        elif dims(value) is None or width(value) == classes:
            inputs[value] = Input("scores", (classes,))
        else:
            inputs[value] = Input("weights", (width(value) or 1,))
    return Mixing(routing, inputs, set(), nodes)
