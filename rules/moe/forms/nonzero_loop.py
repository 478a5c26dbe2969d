"""Gather(x, NonZero(mask_e)) -> each expert runs on the tokens that chose it."""

from __future__ import annotations

from onnx_qmoe.rules.moe.forms.match import Form, Match, Miss, match_by_mask, match_by_weights, routing_mask
from onnx_qmoe.rules.moe.mlps import ExpertMlp


def match(mlp: ExpertMlp) -> Match | Miss:
    selections = mlp.dispatch.selections
    mask = routing_mask(selections)
    if mask is None:
        found = match_by_weights(Form("nonzero-loop"), selections, None)
    else:
        found = match_by_mask(Form("nonzero-loop"), mask, None)
    if found is None or found.expert is None:
        return Miss("their rows are not the NonZero of one expert's mask", near=bool(selections))
    return found
