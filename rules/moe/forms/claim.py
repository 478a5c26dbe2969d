"""What a rule says about a core."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.moe.layer import ChoiceKind
from onnx_qmoe.rules.moe.masks import Mask


class Claim(NamedTuple):
    form: str
    choice: ir.Value
    kind: ChoiceKind = "ids"
    expert: int | None = None  # None: the core holds every expert, in order
    depth: int | None = None  # how many experts the routing has room for, where it says
    nodes: tuple[ir.Node, ...] = ()  # what the rule accounts for
    flaw: tuple[str, str] | None = None  # a reason and a remedy, for a form that is known to be broken


class Miss(NamedTuple):
    """Why a core is not of this form."""

    reason: str


def claim_by_mask(form: str, mask: Mask, place: int | None) -> Claim:
    """A mask of all experts leaves it to the core's `place` among the stacked outputs to say which it is."""
    if mask.expert is not None:
        place = mask.expert
    return Claim(form, mask.choice, mask.kind, place, mask.depth)
