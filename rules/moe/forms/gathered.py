"""MatMul(Gather(W, ids), x) -> each token's rows meet their experts' own matrices."""

from __future__ import annotations

from onnx_qmoe.rules.moe.cores import Core
from onnx_qmoe.rules.moe.dispatch import Dispatch
from onnx_qmoe.rules.moe.forms.claim import Claim, Miss
from onnx_qmoe.rules.moe.masks import ids_behind


def claim(core: Core, dispatch: Dispatch) -> Claim | Miss:
    selectors = [projection.products[0].weights.selector for projection in core.projections]
    if selectors[-1] is None or None in selectors:
        return Miss("their matrices are not gathered by expert ids")
    if dispatch.origins:
        return Miss("both their matrices and their rows are gathered")
    return Claim("gathered-weights", ids_behind(selectors[-1]))
