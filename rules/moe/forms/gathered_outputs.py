"""Gather(stack of expert_e(x), ids) -> every expert runs on every token, and each token takes its k results."""

from __future__ import annotations

from onnx_qmoe.rules.graph.nodes import operand
from onnx_qmoe.rules.moe.forms.match import DENSE, Match, Miss
from onnx_qmoe.rules.moe.ids import ids_among_positions
from onnx_qmoe.rules.moe.mlps import ExpertMlp
from onnx_qmoe.rules.normalize.row_indices import row_origins


def match(mlp: ExpertMlp) -> Match | Miss:
    for gather in mlp.following.gathers:
        if mlp.terms or row_origins(gather) is not None:
            continue
        ids = ids_among_positions(operand(gather, 1))
        if ids is not None:
            return Match(DENSE, ids, expert=mlp.following.place)
    return Miss("their outputs are not gathered by expert ids", near=bool(mlp.following.gathers))
