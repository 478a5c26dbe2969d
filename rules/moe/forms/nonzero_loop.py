"""Gather(x, NonZero(mask_e)) -> each expert runs on the tokens that chose it."""

from __future__ import annotations

from onnx_qmoe.rules.graph.nodes import operand
from onnx_qmoe.rules.moe.cores import Core
from onnx_qmoe.rules.moe.dispatch import Dispatch
from onnx_qmoe.rules.moe.forms.claim import Claim, Miss
from onnx_qmoe.rules.moe.masks import mask_of


def claim(core: Core, dispatch: Dispatch) -> Claim | Miss:
    for node in dispatch.origins:
        mask = node.op_type == "NonZero" and mask_of(operand(node, 0))
        if mask and mask.expert is not None:
            return Claim("nonzero-loop", mask.choice, mask.kind, mask.expert, mask.depth, mask.nodes)
    return Miss("their rows are not the NonZero of one expert's mask")
