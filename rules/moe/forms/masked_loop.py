"""expert_e(x) * sum(w * (ids == e)) -> every expert runs on every token, and a mask keeps the chosen ones."""

from __future__ import annotations

from onnx_qmoe.rules.moe.combine import first_steps
from onnx_qmoe.rules.moe.cores import Core
from onnx_qmoe.rules.moe.dispatch import Dispatch
from onnx_qmoe.rules.moe.forms.claim import Claim, Miss, claim_by_mask
from onnx_qmoe.rules.moe.masks import weighting_of


def claim(core: Core, dispatch: Dispatch) -> Claim | Miss:
    factors, place = first_steps(core.output)
    for factor in factors:
        for mask in weighting_of(factor).masks:
            if mask.kind == "ids":
                return claim_by_mask("masked-loop", mask, place)
    return Miss("their outputs are not masked by expert ids")
