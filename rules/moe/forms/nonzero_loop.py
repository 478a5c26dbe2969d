"""Gather(x, NonZero(mask_e)) -> each expert runs on the tokens that chose it."""

from __future__ import annotations

from onnx_qmoe.rules.moe.cores import Core
from onnx_qmoe.rules.moe.dispatch import Dispatch
from onnx_qmoe.rules.moe.forms.claim import Claim, Miss, claim_by_mask, claim_by_weights, routing_mask


def claim(core: Core, dispatch: Dispatch) -> Claim | Miss:
    selections = dispatch.selections
    mask = routing_mask(selections)
    if mask is None:
        found = claim_by_weights("nonzero-loop", selections, None)
    else:
        found = claim_by_mask("nonzero-loop", mask, None)
    if found is None or found.expert is None:
        return Miss("their rows are not the NonZero of one expert's mask", near=bool(selections))
    return found
