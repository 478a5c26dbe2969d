"""sum over e of D[:, e] * expert_e(x) -> every expert runs on every token, and D weights them.

The experts may be a loop, a stack of outputs, a batched MatMul, an Einsum or one wide Linear. D may scale their
inputs or their hidden units instead of their outputs. If it is not zero outside a top k, k is E.
"""

from __future__ import annotations

from onnx_qmoe.rules.moe.combine import first_steps
from onnx_qmoe.rules.moe.cores import Core
from onnx_qmoe.rules.moe.dispatch import Dispatch, token_mixer
from onnx_qmoe.rules.moe.forms.claim import Claim, Miss, claim_by_mask, claim_by_weights, routing_mask


def claim(core: Core, dispatch: Dispatch) -> Claim | Miss:
    terms, place = [*dispatch.terms, *core.terms], None
    if not core.sums_experts:
        following = first_steps(core.output)
        terms, place = terms + following.terms, following.place
    mask = routing_mask(terms)
    if mask is not None:
        return claim_by_mask("dense", mask, place)
    if token_mixer(dispatch):
        return Miss("their rows are mixtures of tokens")
    return claim_by_weights("dense", terms, place) or Miss("no [tokens, experts] tensor weights them")
