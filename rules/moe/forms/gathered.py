"""MatMul(Gather(W, ids), x) -> each token's rows meet their experts' own matrices."""

from __future__ import annotations

from onnx_qmoe.rules.moe.cores import Core
from onnx_qmoe.rules.moe.dispatch import Dispatch
from onnx_qmoe.rules.moe.forms.claim import Claim
from onnx_qmoe.rules.moe.masks import ids_behind


def claim(core: Core, dispatch: Dispatch) -> Claim | None:
    selectors = [projection.products[0].weights.selector for projection in core.projections]
    if selectors[-1] is None or None in selectors or dispatch.origins:
        return None
    return Claim("gathered-weights", ids_behind(selectors[-1]))
