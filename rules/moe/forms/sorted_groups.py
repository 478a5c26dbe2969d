"""Gather(x, argsort(ids) / k) -> the rows are sorted by expert, and each expert takes its run of them."""

from __future__ import annotations

from onnx_qmoe.rules.graph.constants import constant
from onnx_qmoe.rules.graph.nodes import operand, optional_operand
from onnx_qmoe.rules.graph.plumbing import is_sort
from onnx_qmoe.rules.moe.cores import Core
from onnx_qmoe.rules.moe.dispatch import Dispatch
from onnx_qmoe.rules.moe.forms.claim import Claim, Miss
from onnx_qmoe.rules.moe.masks import ids_behind

_BAKED = (
    "the trace fixed how many tokens each expert gets, so the graph is wrong for any other input",
    "export again with `mobius build`, or with transformers.exporters.OnnxExporter",
)


def claim(core: Core, dispatch: Dispatch) -> Claim | Miss:
    sort = next(filter(is_sort, dispatch.origins), None)
    if sort is None:
        return Miss("their rows are not sorted by expert")
    found = Claim("sorted-groups", ids_behind(operand(sort, 0)))
    splits = [node for node in dispatch.nodes if node.op_type.startswith("Split")]
    if any(constant(optional_operand(node, 1)) is not None for node in splits):
        return found._replace(flaw=_BAKED)
    return found
