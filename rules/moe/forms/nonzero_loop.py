"""Gather(x, NonZero(mask_e)) -> each expert runs on the tokens that chose it."""

from __future__ import annotations

from onnx_qmoe.rules.graph.nodes import operand
from onnx_qmoe.rules.moe.cores import Core
from onnx_qmoe.rules.moe.dispatch import Dispatch
from onnx_qmoe.rules.moe.forms.claim import Claim
from onnx_qmoe.rules.moe.masks import mask_of


def claim(core: Core, dispatch: Dispatch) -> Claim | None:
    for node in dispatch.origins:
        if node.op_type == "NonZero" and (mask := mask_of(operand(node, 0))) and mask.expert is not None:
            return Claim("nonzero-loop", mask.choice, mask.dense, mask.expert, mask.depth, mask.nodes)
    return None
