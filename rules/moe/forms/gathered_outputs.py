"""Gather(stack of expert_e(x), ids) -> every expert runs on every token, and each token takes its k results."""

from __future__ import annotations

from onnx_qmoe.rules.graph.nodes import operand
from onnx_qmoe.rules.graph.plumbing import row_origins
from onnx_qmoe.rules.moe.combine import first_steps
from onnx_qmoe.rules.moe.cores import Core
from onnx_qmoe.rules.moe.dispatch import Dispatch
from onnx_qmoe.rules.moe.forms.claim import Claim, Miss
from onnx_qmoe.rules.moe.ids import ids_among_positions


def claim(core: Core, dispatch: Dispatch) -> Claim | Miss:
    following = first_steps(core.output)
    for gather in following.gathers:
        ids = None if row_origins(gather) is not None else ids_among_positions(operand(gather, 1))
        if ids is not None and not core.terms:
            return Claim("dense", ids, expert=following.place)
    return Miss("their outputs are not gathered by expert ids", near=bool(following.gathers))
