"""Weights that stay in the graph as it computes them: a column for each expert, or a one-hot combine tensor."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_qmoe.rules.graph.nodes import GATHERS, operand, producer_of
from onnx_qmoe.rules.graph.plumbing import keeps_order, row_origins, skip, through_expands, through_moves
from onnx_qmoe.rules.graph.shapes import dims, size_along, width
from onnx_qmoe.rules.moe.branches import (
    Branch,
    Mixing,
    factor_of,
    k_of,
    notes_on,
    required_slots,
    shapeless,
    unshared,
    weights_among,
)
from onnx_qmoe.rules.moe.forms.claim import Claim
from onnx_qmoe.rules.moe.ids import is_chosen
from onnx_qmoe.rules.moe.places import check_places, indices_of_counts, places_behind
from onnx_qmoe.rules.moe.region import Input
from onnx_qmoe.rules.moe.routers import computation_of
from onnx_qmoe.rules.moe.routing import Column, Factor, Routing, Term
from onnx_qmoe.rules.moe.sparsity import Support, support_along, support_of
from onnx_qmoe.rules.moe.weighting import weighting_of


def from_columns(branches: Sequence[Branch], claim: Claim, classes: int, x: ir.Value) -> Mixing:
    slots = 1
    if claim.kind == "ids":
        slots = required_slots(claim.choice)
    columns = [Column(branch.expert or 0, _own_factors(branch, slots, classes)) for branch in branches]
    shared = [factor for factor in columns[0].factors if all(factor in column.factors for column in columns)]
    columns = [Column(e, tuple(factor for factor in factors if factor not in shared)) for e, factors in columns]
    if not all(column.factors and all(factor.classes == 1 for factor in column.factors) for column in columns):
        raise unshared(branches)
    supports = _supports_of_columns(branches, claim)
    routing = Routing("mask", claim.choice, k_of(supports, classes), tuple(shared), tuple(columns))
    return _with_its_computation(routing, routing.values, claim, classes, x)._replace(notes=notes_on(supports))


def _own_factors(branch: Branch, slots: int, classes: int) -> tuple[Factor, ...]:
    if branch.on_input and (branch.biased or weights_among(branch.on_input)):
        raise unshared([branch._replace(on_output=())])
    if not branch.selections:
        if not branch.in_place or not branch.terms:
            raise unshared([branch])
        return (Factor(tuple(term._replace(value=through_expands(term.value)) for term in branch.terms)),)
    masks = [Term(skip(keeps_order, term.value, []), "nonzero") for term in branch.selections]
    weights = [term._replace(value=_before_its_rows(term.value)) for term in (*branch.on_input, *branch.on_output)]
    return tuple(factor_of(term, slots, classes) for term in dict.fromkeys(masks + weights))


def _before_its_rows(value: ir.Value) -> ir.Value:
    """The tensor of all tokens from which one expert's rows were gathered."""
    while True:
        gather = producer_of(through_moves(value, []), *GATHERS)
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
    return [
        Support(required_slots(choice)) if kind == "ids" else support_of(choice) for choice, kind in choices.items()
    ]


def from_places(branches: Sequence[Branch], claim: Claim, classes: int, x: ir.Value) -> Mixing:
    """For one-hot dispatch: the combine tensor, summed over its places, and whatever else multiplies the outputs."""
    terms = branches[0].terms
    places = [found for found in (places_behind(term.value) for term in terms) if found is not None]
    if len(places) != 1 or any(branch.terms != terms or branch.on_input for branch in branches):
        raise unshared(branches)
    check_places(claim.choice, places[0])
    if size_along(places[0], -2) != classes:
        raise shapeless(places[0])
    others = [term._replace(value=through_moves(term.value, [])) for term in terms if not places_behind(term.value)]
    factors = [Factor((Term(places[0]),), classes=classes, by_place=True), *(factor_of(t, 1, classes) for t in others)]
    support = support_along(places[0], -2)
    routing = Routing("mask", places[0], k_of([support], classes), tuple(factors))
    mixing = _with_its_computation(routing, (*routing.values, claim.choice), claim, classes, x)
    return mixing._replace(notes=notes_on([support]), indices=tuple(indices_of_counts(claim.choice)))


def _with_its_computation(
    routing: Routing, values: Sequence[ir.Value], claim: Claim, classes: int, x: ir.Value
) -> Mixing:
    """The miniature then runs the router from its scores on, which shows the true shapes, and that k is right."""
    nodes, sources = computation_of(values, x)
    inputs = {}
    for value in sources:
        if value is claim.choice and claim.kind == "ids":
            inputs[value] = Input("ids", (required_slots(value),))
        elif dims(value) is None and len(sources) > 1:
            raise shapeless(value)
        elif dims(value) is None or width(value) == classes:
            inputs[value] = Input("scores", (classes,))
        else:
            inputs[value] = Input("weights", (width(value) or 1,))
    return Mixing(routing, inputs, set(), nodes)
