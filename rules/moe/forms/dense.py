"""sum over e of D[:, e] * expert_e(x) -> every expert runs on every token; D is zero outside the top k.

The experts may be a loop, a stack of outputs, a batched MatMul or an Einsum, and D may scale their
inputs instead of their outputs.
"""

from __future__ import annotations

from onnx_qmoe.rules.moe.combine import first_steps
from onnx_qmoe.rules.moe.cores import Core
from onnx_qmoe.rules.moe.dispatch import Dispatch
from onnx_qmoe.rules.moe.forms.claim import Claim, Miss, claim_by_mask
from onnx_qmoe.rules.moe.masks import weighting_of


def claim(core: Core, dispatch: Dispatch) -> Claim | Miss:
    factors, place = first_steps(core.output)
    for factor in (*dispatch.factors, *factors):
        for mask in weighting_of(factor).masks:
            return claim_by_mask("dense", mask, place)
    return Miss("no factor on them is zero outside a top k")
