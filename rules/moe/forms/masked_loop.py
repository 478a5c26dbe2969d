"""expert_e(x) * sum(w * (ids == e)) -> every expert runs on every token, and a mask keeps the chosen ones."""

from __future__ import annotations

from onnx_qmoe.rules.moe.combine import first_steps
from onnx_qmoe.rules.moe.cores import Core
from onnx_qmoe.rules.moe.dispatch import Dispatch
from onnx_qmoe.rules.moe.forms.claim import Claim, Miss, claim_by_mask, routing_mask


def claim(core: Core, dispatch: Dispatch) -> Claim | Miss:
    following = first_steps(core.output)
    mask = None if core.terms else routing_mask(following.terms)
    if mask is None or mask.kind != "ids":
        return Miss("their outputs are not masked by expert ids")
    return claim_by_mask("masked-loop", mask, following.place)
