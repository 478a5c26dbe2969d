"""MatMul(Gather(W, ids), x) -> each token's rows meet their experts' own matrices."""

from __future__ import annotations

from onnx_qmoe.rules.graph.nodes import producer_of
from onnx_qmoe.rules.moe.cores import Core
from onnx_qmoe.rules.moe.dispatch import Dispatch
from onnx_qmoe.rules.moe.forms.claim import Claim, Miss
from onnx_qmoe.rules.moe.ids import ids_behind
from onnx_qmoe.rules.moe.traces import frozen_hits


def claim(core: Core, dispatch: Dispatch) -> Claim | Miss:
    selector = core.down.products[0].selector
    if selector is None or any(projection.products[0].selector is None for projection in core.projections):
        return Miss("their matrices are not gathered by expert ids")
    found = Claim("gathered-weights", ids_behind(selector))
    hit_list = producer_of(found.choice, "NonZero")
    if hit_list is not None:  # the experts that got a token, unrolled
        return found._replace(flaw=frozen_hits(hit_list))
    return found
