"""expert_e(x) * sum(w * (ids == e)) -> every expert runs on every token, and a mask keeps the chosen ones."""

from __future__ import annotations

from onnx_qmoe.rules.moe.forms.match import Form, Match, Miss, match_by_mask, routing_mask
from onnx_qmoe.rules.moe.mlps import ExpertMlp


def match(mlp: ExpertMlp) -> Match | Miss:
    mask = routing_mask(mlp.following.terms)
    if mlp.terms or mask is None or mask.kind != "ids":
        return Miss("their outputs are not masked by expert ids")
    return match_by_mask(Form("masked-loop", runs_every_expert=True), mask, mlp.following.place)
