"""From what selects and multiplies each MLP's rows to the layer's effective [tokens, experts] weights.

Usually every expert applies the same few router outputs under its own mask, and those are the factors. Otherwise the
weights stay in the graph as it computes them: a column for each expert, or a one-hot combine tensor. Either way no
factor is left out.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import constant, scalar
from onnx_qmoe.rules.graph.mismatch import KEEP_INSIDE, LEAVE_IN_FLOAT, Mismatch
from onnx_qmoe.rules.graph.nodes import describe, operand
from onnx_qmoe.rules.graph.shapes import dims, size_along, width
from onnx_qmoe.rules.moe.bounds import is_zero_or_one
from onnx_qmoe.rules.moe.capacity import capacity_slots_behind, check_capacity_slots, indices_of_counts
from onnx_qmoe.rules.moe.forms.match import Match
from onnx_qmoe.rules.moe.ids import by_id, is_chosen, slots_of
from onnx_qmoe.rules.moe.region import Input
from onnx_qmoe.rules.moe.routers import computation_of
from onnx_qmoe.rules.moe.routing import Column, Factor, Routing
from onnx_qmoe.rules.moe.sparsity import Support, support_along, support_of
from onnx_qmoe.rules.moe.weighting import Source, Weighting, weighting_of
from onnx_qmoe.rules.normalize.moves import through_expands, through_moves, through_reshapes
from onnx_qmoe.rules.normalize.row_indices import gathers_rows
from onnx_qmoe.rules.normalize.selection import Term


class Branch(NamedTuple):
    """What decides how much one MLP counts."""

    expert: int | None  # its class; None if it holds every expert
    selections: tuple[Term, ...]  # the masks that choose its rows
    on_input: tuple[Term, ...]
    on_output: tuple[Term, ...]
    in_place: bool  # no node moves its output before the last term is applied
    biased: bool

    @property
    def terms(self) -> tuple[Term, ...]:
        return (*self.selections, *self.on_input, *self.on_output)

    @property
    def weightings(self) -> list[Weighting]:
        return [weighting_of(term) for term in self.terms]


class Mixing(NamedTuple):
    routing: Routing
    inputs: dict[ir.Value, Input]  # what the reduced subgraph is fed
    named: set[ir.Node]  # what the formula accounts for
    kept: set[ir.Node]  # nodes that stay, and that the reduced subgraph runs too
    notes: tuple[str, ...] = ()
    indices: tuple[ir.Value, ...] = ()  # kept values in which a limit would give two tokens one capacity slot


def mixing_of(branches: Sequence[Branch], match: Match, classes: int, x: ir.Value) -> Mixing:
    if match.has_capacity_slots:
        return _from_capacity_slots(branches, match, classes, x)
    has_columns = not match.ranked and all(branch.expert is not None for branch in branches)
    if _share_their_factors(branches, match):
        mixing = _from_factors(branches, match, classes)
        if not has_columns or branches[0].selections or _factors_line_up(mixing.routing):
            return mixing
    if not has_columns:
        raise _unshared(branches)
    return _from_columns(branches, match, classes, x)


# Factors that all the experts share


def _id_tensors(branches: Sequence[Branch], match: Match) -> set[ir.Value]:
    masks = [mask for branch in branches for weighting in branch.weightings for mask in weighting.masks]
    found = {mask.choice for mask in masks if mask.kind == "ids"}
    if match.kind == "ids":
        found.add(match.choice)
    return found


def _share_their_factors(branches: Sequence[Branch], match: Match) -> bool:
    """Whether each branch is a plain product of the same terms, under its own mask of the same ids."""
    for branch in branches:
        for weighting in branch.weightings:
            if not weighting.is_product or any(mask.expert not in (None, branch.expert) for mask in weighting.masks):
                return False
    outlines = {frozenset((key, each.term.test) for key, each in _sources(branch.terms).items()) for branch in branches}
    return len(outlines) == 1 and len(_id_tensors(branches, match)) <= 1


def _from_factors(branches: Sequence[Branch], match: Match, classes: int) -> Mixing:
    terms = [_as_test(source.term) for source in _sources(branches[0].terms).values()]
    id_tensors, inputs = _id_tensors(branches, match), {}
    supports: list[Support | None] = []
    if id_tensors:
        routing = _routing_by_ids(branches, id_tensors.pop(), terms, classes)
        inputs[routing.choice] = Input("ids", (routing.k,))
    else:
        factors = [Factor((term,), classes=classes) for term in terms if term.value is match.choice]
        factors += [_factor_of(term, 1, classes) for term in terms if term.value is not match.choice]
        supports = [support_of(match.choice)]
        routing = Routing("mask", match.choice, _k_of(supports, classes), tuple(factors))
    for factor in routing.factors:
        value = factor.terms[0].value
        if constant(value) is not None:
            continue
        if len(routing.factors) > 1 and factor.slots == factor.classes == 1 and dims(value) is None:
            raise _shapeless(value)
        inputs[value] = _input_for(factor, routing)
    named = {node for branch in branches for weighting in branch.weightings for node in weighting.nodes}
    routing = dataclasses.replace(routing, scales_input=_scales_input(branches[0], routing.k))
    return Mixing(routing, inputs, named, set(), _notes_on(supports))


def _routing_by_ids(branches: Sequence[Branch], ids: ir.Value, terms: Sequence[Term], classes: int) -> Routing:
    """The sum over the slots of one-hot(ids) times the terms."""
    slots, last = _required_slots(ids), branches[-1]
    terms = [term for term in terms if not _holds_for_experts(term, ids, classes)]
    picks = {source.term.value: source.pick for source in _sources(last.terms).values()}
    weights = [term for term in terms if term.test is None and scalar(term.value) is None]
    factors = []
    for term in terms:
        pick = picks.get(term.value)
        by_class = pick is not None and pick.place == last.expert and len(branches) == classes
        by_slot = weights == [term] or by_id(term.value, ids, classes) is not None
        factors.append(_factor_of(term, slots, classes, by_class, by_slot))
    return Routing("ids", ids, slots, tuple(factors))


def _holds_for_experts(term: Term, ids: ir.Value, classes: int) -> bool:
    """Whether this is a test such as `ids < E`, which no expert's id fails."""
    if term.test is None:
        return False
    table = by_id(term.value, ids, classes)
    if table is None:
        return False
    if term.test == "zero":
        return not table.any()
    return bool(table.all())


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


def _factors_line_up(routing: Routing) -> bool:
    """Whether the factors have the same token axes, so that none is broadcast over another's."""
    factors = [factor for factor in routing.factors if scalar(factor.terms[0].value) is None]
    if len(factors) < 2 and all(factor.slots == routing.k or factor.classes > 1 for factor in factors):
        return True
    shapes = [dims(value) for value in (routing.choice, *(factor.terms[0].value for factor in factors))]
    return None not in shapes and len({(shape[:1], shape.count(None)) for shape in shapes if shape is not None}) == 1


def _scales_input(branch: Branch, k: int) -> bool:
    """Whether the weights multiply the experts' inputs. Raises Mismatch if QMoE cannot do that."""
    on_input = _weights_among(branch.on_input)
    if not on_input:
        return False
    node = on_input[0].producer()
    if k > 1:
        reason = f"the router's weights scale the experts' inputs, which one QMoE can express only for k=1, not k={k}"
        raise Mismatch(reason, LEAVE_IN_FLOAT, node)
    if _weights_among(branch.on_output):
        raise Mismatch("the router's weights scale both the experts' inputs and their outputs", LEAVE_IN_FLOAT, node)
    return True


# Weights that stay in the graph


def _from_columns(branches: Sequence[Branch], match: Match, classes: int, x: ir.Value) -> Mixing:
    slots = 1
    if match.kind == "ids":
        slots = _required_slots(match.choice)
    columns = [Column(branch.expert or 0, _own_factors(branch, slots, classes)) for branch in branches]
    shared = [factor for factor in columns[0].factors if all(factor in column.factors for column in columns)]
    columns = [Column(e, tuple(factor for factor in factors if factor not in shared)) for e, factors in columns]
    if not all(column.factors and all(factor.classes == 1 for factor in column.factors) for column in columns):
        raise _unshared(branches)
    supports = _supports_of_columns(branches, match)
    routing = Routing("mask", match.choice, _k_of(supports, classes), tuple(shared), tuple(columns))
    return _with_its_computation(routing, match, classes, x)._replace(notes=_notes_on(supports))


def _own_factors(branch: Branch, slots: int, classes: int) -> tuple[Factor, ...]:
    if branch.on_input and (branch.biased or _weights_among(branch.on_input)):
        raise _unshared([branch._replace(on_output=())])
    if not branch.selections:
        if not branch.in_place or not branch.terms:
            raise _unshared([branch])
        return (Factor(tuple(term._replace(value=through_expands(term.value)) for term in branch.terms)),)
    masks = [Term(through_reshapes(term.value), "nonzero") for term in branch.selections]
    weights = [term._replace(value=_before_its_rows(term.value)) for term in (*branch.on_input, *branch.on_output)]
    return tuple(_factor_of(term, slots, classes) for term in dict.fromkeys(masks + weights))


def _before_its_rows(value: ir.Value) -> ir.Value:
    """The tensor of all tokens from which one expert's rows were gathered."""
    node = through_moves(value).producer()
    if node is None or not gathers_rows(node):
        return through_reshapes(value)
    return _before_its_rows(operand(node, 0))


def _supports_of_columns(branches: Sequence[Branch], match: Match) -> list[Support | None]:
    """The support of each choice that can give an expert a weight."""
    choices = {match.choice: match.kind}
    for branch in branches:
        for weighting in branch.weightings:
            if any(mask.choice is match.choice for mask in weighting.masks):
                own = [mask for mask in weighting.masks if mask.expert == branch.expert and mask.kind == "ids"]
                choices |= {mask.choice: mask.kind for mask in own if is_chosen(mask.choice)}
    return [Support(_required_slots(each)) if kind == "ids" else support_of(each) for each, kind in choices.items()]


def _from_capacity_slots(branches: Sequence[Branch], match: Match, classes: int, x: ir.Value) -> Mixing:
    """Take the one-hot combine tensor, summed over its capacity slots, times whatever else multiplies the outputs."""
    terms = branches[0].terms
    tensors = list(filter(None, (capacity_slots_behind(term.value) for term in terms)))
    if len(tensors) != 1 or any(branch.terms != terms or branch.on_input for branch in branches):
        raise _unshared(branches)
    [combine] = tensors
    check_capacity_slots(match.choice, combine)
    if size_along(combine, -2) != classes:
        raise _shapeless(combine)
    factors = [Factor((Term(combine),), classes=classes, by_capacity_slot=True)]
    for value, test in terms:
        if not capacity_slots_behind(value):
            factors.append(_factor_of(Term(through_moves(value), test), 1, classes))
    supports = [support_along(combine, -2)]
    routing = Routing("mask", combine, _k_of(supports, classes), tuple(factors))
    mixing = _with_its_computation(routing, match, classes, x, match.choice)
    return mixing._replace(notes=_notes_on(supports), indices=tuple(indices_of_counts(match.choice)))


def _with_its_computation(routing: Routing, match: Match, classes: int, x: ir.Value, *further: ir.Value) -> Mixing:
    """Let the proof run the router from its scores on, which shows the true shapes, and that k is right."""
    nodes, sources = computation_of((*routing.values, *further), x)
    inputs = {}
    for value in sources:
        if value is match.choice and match.kind == "ids":
            inputs[value] = Input("ids", (_required_slots(value),))
        elif dims(value) is None and len(sources) > 1:
            raise _shapeless(value)
        elif dims(value) is None or width(value) == classes:
            inputs[value] = Input("scores", (classes,))
        else:
            inputs[value] = Input("weights", (width(value) or 1,))
    return Mixing(routing, inputs, set(), nodes)


# What both ways ask


def _as_test(term: Term) -> Term:
    """Read numbers that can only be 0 or 1 as a mask."""
    if term.test is None and is_zero_or_one(term.value):
        return Term(term.value, "nonzero")
    return term


def _sources(terms: Sequence[Term]) -> dict[object, Source]:
    """The terms' sources, keyed by the value or by the number that it is. A weight makes its own mask redundant."""
    found: dict[object, Source] = {}
    for term in terms:
        for source in weighting_of(term).sources:
            value, test = source.term
            key = scalar(value) or value, test == "zero"
            if key not in found or test is None:
                found[key] = source
    return found


def _weights_among(terms: Sequence[Term]) -> list[ir.Value]:
    return [source.term.value for source in _sources(terms).values() if _as_test(source.term).test is None]


def _factor_of(term: Term, slots: int, classes: int, by_class: bool = False, is_weight: bool = False) -> Factor:
    """Tell what the term's last axes run over, by their sizes. `by_class` breaks the tie if k is E."""
    if dims(term.value) == ():
        return Factor((term,))
    shape = list(dims(term.value) or [None])
    while len(shape) > 1 and shape[-1] == 1:
        shape.pop()
    if slots > 1 and len(shape) > 2 and shape[-2:] == [slots, classes]:
        return Factor((term,), slots, classes)
    if support_of(term.value) or (shape[-1] == classes and (by_class or slots != classes)):
        return Factor((term,), classes=classes)
    if shape[-1] == slots or (is_weight and width(term.value) != 1):
        return Factor((term,), slots)
    return Factor((term,))


def _required_slots(ids: ir.Value) -> int:
    slots = slots_of(ids)
    if not slots:
        reason = "the number of experts a token uses is not fixed"
        raise Mismatch(reason, "export with a constant top-k over the experts", ids.producer())
    return slots


def _k_of(supports: Sequence[Support | None], classes: int) -> int:
    if None in supports:
        return classes
    return min(classes, sum(support.k for support in supports if support))


def _notes_on(supports: Sequence[Support | None]) -> tuple[str, ...]:
    if None in supports:
        return ("no top k limits its weights, so every expert still runs on every token",)
    if any(support and support.widened for support in supports):
        return (
            "it keeps every expert that ties with the k-th of its 16-bit scores, so QMoE's k is larger, and slower",
        )
    if any(support and support.ties for support in supports):
        return ("it keeps every expert that reaches the k-th score; where scores tie exactly, QMoE keeps only k",)
    return ()


def _unshared(branches: Sequence[Branch]) -> Mismatch:
    """Refuse branches that are not weighted alike, naming the last factor of one that has more than the rest."""
    [(usual, _)] = Counter(len(_sources(branch.terms)) for branch in branches).most_common(1)
    odd = next((branch for branch in branches if len(_sources(branch.terms)) > usual), branches[-1])
    values = [source.term.value for source in _sources(odd.terms).values()] or [term.value for term in odd.terms]
    for node in filter(None, (value.producer() for value in reversed(values))):
        reason = f"{describe(node)} decides how much its tokens count, and is no weight for each token and expert"
        return Mismatch(reason, KEEP_INSIDE, node)
    return Mismatch("its experts are not weighted alike", LEAVE_IN_FLOAT)


def _shapeless(value: ir.Value) -> Mismatch:
    reason = f"'{value.name}' takes part in its weights, and its shape is not known"
    return Mismatch(reason, "run onnx.shape_inference on the model first", value.producer())
