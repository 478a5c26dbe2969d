"""From what selects and multiplies each core's rows to the layer's effective [tokens, experts] weights.

Usually every expert applies the same few router outputs under its own mask, and those are the factors. Otherwise
each expert's weight stays in the graph as it is, and becomes a column. Either way no factor is left out.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_qmoe.rules.moe.branches import Branch, Mixing, unshared
from onnx_qmoe.rules.moe.forms.claim import Claim
from onnx_qmoe.rules.moe.kept_weights import from_columns, from_places
from onnx_qmoe.rules.moe.shared_factors import factors_line_up, from_factors, shared_terms


def mixing_of(branches: Sequence[Branch], claim: Claim, classes: int, x: ir.Value) -> Mixing:
    if claim.places:
        return from_places(branches, claim, classes, x)
    shared = shared_terms(branches, claim, classes)
    one_each = all(branch.expert is not None for branch in branches) and not claim.ranked
    if shared is not None:
        mixing = from_factors(branches, claim, classes, shared)
        if not one_each or branches[0].selections or factors_line_up(mixing.routing):
            return mixing
    if not one_each:
        raise unshared(branches)
    return from_columns(branches, claim, classes, x)
