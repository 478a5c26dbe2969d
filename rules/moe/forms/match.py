"""What a form says about an expert MLP."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.shapes import width
from onnx_qmoe.rules.graph.weights import is_static
from onnx_qmoe.rules.moe.ids import is_chosen
from onnx_qmoe.rules.moe.routing import ChoiceKind
from onnx_qmoe.rules.moe.weighting import Mask, weighting_of
from onnx_qmoe.rules.normalize.selection import Term


class Form(NamedTuple):
    """A way of routing tokens, and what it costs the float graph."""

    name: str
    runs_every_expert: bool = False  # on every token
    copies_weights: bool = False  # of the chosen experts, for each token


DENSE = Form("dense", runs_every_expert=True)


class Match(NamedTuple):
    """Which value routes the tokens to an MLP, and which expert that is."""

    form: Form
    choice: ir.Value  # the router's ids, or its weights for every expert
    kind: ChoiceKind = "ids"
    expert: int | None = None  # None: the MLP holds every expert, in order
    classes: int | None = None  # how many the routing has room for, where it says
    ranked: bool = False  # `expert` only orders the MLPs
    has_capacity_slots: bool = False  # `choice` is a one-hot [.., E, capacity] tensor
    soft: bool = False  # nothing shows that the weights are sparse, or even that they route
    hit_list: ir.Node | None = None  # if set, `expert` is a place in this list of the experts that got a token
    flaw: Mismatch | None = None  # for a form that is known to be broken


class Miss(NamedTuple):
    """Why an MLP is not of this form."""

    reason: str
    near: bool = False  # it has the form's outline


def routing_mask(terms: Iterable[Term]) -> Mask | None:
    """Choose the router's mask among those in these terms, where a padding mask can look like one."""
    masks = [mask for term in terms for mask in weighting_of(term).masks]
    routers = [mask for mask in masks if mask.kind != "ids" or is_chosen(mask.choice)]
    return min(routers or masks, key=lambda mask: mask.expert is None, default=None)


def match_by_mask(form: Form, mask: Mask, place: int | None) -> Match:
    """Match by a mask. If that covers all experts, the MLP's `place` among the stacked outputs says which it is."""
    if mask.expert is not None:
        place = mask.expert
    return Match(form, mask.choice, mask.kind, place, mask.classes, hit_list=mask.hit_list)


def match_by_weights(form: Form, terms: Iterable[Term], place: int | None) -> Match | None:
    """Match by weights that no top k makes sparse: one column of an [.., E] tensor, or all of it."""
    for term in terms:
        for source in weighting_of(term).sources:
            value, pick = source.term.value, source.pick
            if (width(value) or 0) <= 1 or is_static(value):
                continue
            if pick is not None:
                place = pick.place
            return Match(form, value, "mask", place, width(value), soft=True)
    return None
