"""What a rule says about a core."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.shapes import width
from onnx_qmoe.rules.graph.weights import is_static
from onnx_qmoe.rules.moe.ids import is_chosen
from onnx_qmoe.rules.moe.routing import ChoiceKind, Term
from onnx_qmoe.rules.moe.weighting import Mask, weighting_of


class Claim(NamedTuple):
    form: str
    choice: ir.Value  # the router's ids, or its weights for every expert
    kind: ChoiceKind = "ids"
    expert: int | None = None  # None: the core holds every expert, in order
    classes: int | None = None  # how many the routing has room for, where it says
    ranked: bool = False  # `expert` only orders the cores
    places: bool = False  # `choice` is a one-hot [.., E, capacity] tensor
    soft: bool = False  # nothing shows that the weights are sparse, or even that they route
    hit_list: ir.Node | None = None  # if set, `expert` is a place in this list of the experts that got a token
    flaw: Mismatch | None = None  # for a form that is known to be broken


class Miss(NamedTuple):
    """Why a core is not of this form."""

    reason: str
    near: bool = False  # it has the form's outline


def routing_mask(terms: Iterable[Term]) -> Mask | None:
    """Of the masks in these terms, the router's: a padding mask can look like one."""
    masks = [mask for term in terms for mask in weighting_of(term).masks]
    if len(masks) > 1:
        masks.sort(key=lambda mask: (mask.kind == "ids" and not is_chosen(mask.choice), mask.expert is None))
    return next(iter(masks), None)


def claim_by_mask(form: str, mask: Mask, place: int | None) -> Claim:
    """A mask of all experts leaves it to the core's `place` among the stacked outputs to say which it is."""
    if mask.expert is not None:
        place = mask.expert
    return Claim(form, mask.choice, mask.kind, place, mask.classes, hit_list=mask.hit_list)


def claim_by_weights(form: str, terms: Iterable[Term], place: int | None) -> Claim | None:
    """For weights that no top k makes sparse: one column of an [.., E] tensor, or all of it."""
    for term in terms:
        for source in weighting_of(term).sources:
            value, pick = source.term.value, source.pick
            if (width(value) or 0) > 1 and not is_static(value):
                return Claim(form, value, "mask", place if pick is None else pick.place, width(value), soft=True)
    return None
