"""sum over e of D[:, e] * expert_e(x) -> every expert runs on every token, and D weights them.

The experts may be a loop, a stack of outputs, a batched MatMul, an Einsum or one wide Linear. D may scale their
inputs or their hidden units instead of their outputs. If it is not zero outside a top k, k is E.
"""

from __future__ import annotations

from onnx_qmoe.rules.moe.dispatch import token_mixer
from onnx_qmoe.rules.moe.forms.match import DENSE, Match, Miss, match_by_mask, match_by_weights, routing_mask
from onnx_qmoe.rules.moe.mlps import ExpertMlp


def match(mlp: ExpertMlp) -> Match | Miss:
    terms, place = [*mlp.dispatch.terms, *mlp.terms], None
    if not mlp.sums_experts:
        terms, place = terms + mlp.following.terms, mlp.following.place
    mask = routing_mask(terms)
    if mask is not None:
        return match_by_mask(DENSE, mask, place)
    if token_mixer(mlp.dispatch):
        return Miss("their rows are mixtures of tokens")
    return match_by_weights(DENSE, terms, place) or Miss("no [tokens, experts] tensor weights them")
