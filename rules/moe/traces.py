"""What a trace freezes: it records the routing of its example wherever Python looked at it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import integer
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.nodes import attribute, axis_of, describe, op_of, operand, producer_of, readers
from onnx_qmoe.rules.graph.operators import COMPARISONS, GATHERS, SCATTERS
from onnx_qmoe.rules.graph.shapes import size_along
from onnx_qmoe.rules.normalize.moves import through_moves
from onnx_qmoe.rules.normalize.row_indices import is_positional

EXPORT_AGAIN = (
    "export again with torch.onnx.export(..., dynamo=True), from a loop over every expert that has no `if`, "
    ".item() or .tolist() on the routing; for a transformers model, load it with "
    'experts_implementation="batched_mm", or use `mobius build`'
)
_SHOWN = 8


def listing(numbers: Sequence[int]) -> str:
    shown = ", ".join(map(str, numbers[:_SHOWN]))
    if len(numbers) > _SHOWN:
        return f"{shown}, ..."
    return shown


def frozen(what: str, evidence: str, node: ir.Node) -> Mismatch:
    return Mismatch(f"the trace fixed {what}, so the graph is wrong for other inputs: {evidence}", EXPORT_AGAIN, node)


def frozen_rows(evidence: str, node: ir.Node) -> Mismatch:
    return frozen("how many tokens each expert gets", evidence, node)


def unread_choice(nodes: Sequence[ir.Node]) -> ir.Node | None:
    """The node among these that takes a router's best scores, if nothing asks whose they are."""
    if any(map(_tells_experts_apart, nodes)):
        return None
    for node in nodes:
        if op_of(node) == "TopK" and (integer(operand(node, 1)) or math.inf) < _classes_of(node):
            return node
        is_best_probability = op_of(node) == "ReduceMax" and producer_of(node.inputs[0], "Softmax")
        if is_best_probability and readers(operand(node, 0)) == [node]:
            return node
    return None


def _tells_experts_apart(node: ir.Node) -> bool:
    if op_of(node) == "TopK":
        return any(readers(ids) or ids.is_graph_output() for ids in node.outputs[1:])
    if op_of(node) in COMPARISONS:  # as with the k-th score; a trace compares sizes too
        return not is_positional(node.outputs[0])
    return op_of(node) in ("ArgMax", "Sub")


def _classes_of(chooser: ir.Node) -> int:
    scores = operand(chooser, 0)
    softmax = producer_of(scores, "Softmax")
    if chooser.op_type == "ReduceMax" and softmax is not None:
        return _classes_of(softmax)
    return size_along(scores, axis_of(chooser)) or 0


def frozen_choice(nodes: Sequence[ir.Node], held: int = 0) -> Mismatch | None:
    """Refuse a router whose choice nothing reads, unless the graph holds an expert for each of its classes."""
    node = unread_choice(nodes)
    if node is None or _classes_of(node) <= held:
        return None
    evidence = f"{describe(node)} takes the best of {_classes_of(node)} scores, but nothing reads whose they are"
    return frozen("which experts run", evidence, node)


def check_repeated_rows(dispatch: Sequence[ir.Node], combine: Sequence[ir.Node]) -> None:
    """Refuse sorted rows, k to a token, that a scatter overwrites. TorchScript exports index_add in this wrong way."""
    if any(node.op_type in ("Expand", "Tile") for node in dispatch):
        return
    tokens = {through_moves(operand(node, 1)) for node in dispatch if op_of(node) in GATHERS}
    for joined, node in itertools.product((node for node in combine if node.op_type == "Concat"), combine):
        overwrites = op_of(node) in SCATTERS and attribute(node, "reduction", "none") == "none"
        if overwrites and len(joined.inputs) > 1 and through_moves(operand(node, 1)) in tokens:
            reason = f"{describe(node)} keeps only one of each token's k results, where the model meant to add them"
            raise Mismatch(reason, "export again with torch.onnx.export(..., dynamo=True)", node)
