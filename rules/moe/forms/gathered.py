"""MatMul(Gather(W, ids), x) -> each token's rows meet their experts' own matrices."""

from __future__ import annotations

import onnx_ir as ir

from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.nodes import describe, producer_of
from onnx_qmoe.rules.moe.forms.match import Form, Match, Miss
from onnx_qmoe.rules.moe.ids import ids_behind
from onnx_qmoe.rules.moe.mlps import ExpertMlp
from onnx_qmoe.rules.moe.traces import EXPORT_AGAIN


def match(mlp: ExpertMlp) -> Match | Miss:
    selector = mlp.down.first.selector
    if selector is None or any(projection.first.selector is None for projection in mlp.projections):
        return Miss("their matrices are not gathered by expert ids")
    found = Match(Form("gathered-weights", copies_weights=True), ids_behind(selector))
    hit_list = producer_of(found.choice, "NonZero")
    if hit_list is not None:  # the experts that got a token, unrolled
        return found._replace(flaw=_frozen_hits(hit_list))
    return found


def _frozen_hits(hit_list: ir.Node) -> Mismatch:
    reason = (
        "the trace fixed how many experts get a token, so the graph fails on inputs that reach another number, "
        f"such as a single token: it unrolls the list from {describe(hit_list)}"
    )
    return Mismatch(reason, EXPORT_AGAIN, hit_list)
