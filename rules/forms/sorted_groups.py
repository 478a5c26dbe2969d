"""Gather(x, argsort(ids) / k) -> the rows are sorted by expert, and each expert takes its run of them."""

from __future__ import annotations

from onnx_qmoe.rules.constants import constant
from onnx_qmoe.rules.cores import Core
from onnx_qmoe.rules.dispatch import Dispatch
from onnx_qmoe.rules.forms.claim import Claim
from onnx_qmoe.rules.graph import operand, optional_operand
from onnx_qmoe.rules.masks import ids_behind
from onnx_qmoe.rules.plumbing import is_sort

_BAKED = (
    "the trace fixed how many tokens each expert gets, so the graph is wrong for any other input",
    "export again with `mobius build`, or with transformers.exporters.OnnxExporter",
)


def claim(core: Core, dispatch: Dispatch) -> Claim | None:
    sort = next(filter(is_sort, dispatch.origins), None)
    if sort is None:
        return None
    splits = [node for node in dispatch.nodes if node.op_type.startswith("Split")]
    baked = any(constant(optional_operand(node, 1)) is not None for node in splits)
    return Claim("sorted-groups", ids_behind(operand(sort, 0)), flaw=_BAKED if baked else None)
