"""What a trace freezes: it records the routing of its example wherever Python looked at it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import integer
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.nodes import (
    COMPARISONS,
    GATHERS,
    SCATTERS,
    attribute,
    axis_of,
    describe,
    op_of,
    operand,
    producer_of,
    readers,
)
from onnx_qmoe.rules.graph.plumbing import index_origins, through_moves
from onnx_qmoe.rules.graph.shapes import size_along

EXPORT_AGAIN = (
    "export again with torch.onnx.export(..., dynamo=True), from a loop over every expert that has no `if`, "
    ".item() or .tolist() on the routing; for a transformers model, load it with "
    'experts_implementation="batched_mm", or use `mobius build`'
)
_SHOWN = 8


def listing(numbers: Sequence[int]) -> str:
    shown = ", ".join(map(str, numbers[:_SHOWN]))
    return f"{shown}, ..." if len(numbers) > _SHOWN else shown


def frozen_rows(evidence: str, node: ir.Node) -> Mismatch:
    reason = f"the trace fixed how many tokens each expert gets, so the graph is wrong for other inputs: {evidence}"
    return Mismatch(reason, EXPORT_AGAIN, node)


def frozen_tokens(rows: Sequence[int], node: ir.Node) -> Mismatch:
    reason = (
        "the trace fixed which tokens each expert gets, so the graph is wrong for other inputs: "
        f"{describe(node)} always takes the rows {listing(rows)}"
    )
    return Mismatch(reason, EXPORT_AGAIN, node)


def frozen_hits(hit_list: ir.Node) -> Mismatch:
    reason = (
        "the trace fixed how many experts get a token, so the graph fails on inputs that reach another number, "
        f"such as a single token: it unrolls the list from {describe(hit_list)}"
    )
    return Mismatch(reason, EXPORT_AGAIN, hit_list)


def dropped_experts(classes: int, missing: Sequence[int], node: ir.Node) -> Mismatch:
    reason = (
        f"the router chooses among {classes} experts, but the graph holds {classes - len(missing)} "
        f"(missing: {listing(missing)}): a trace keeps only the experts that its example reached"
    )
    return Mismatch(reason, EXPORT_AGAIN, node)


def dropped_visits(held: int, pairs: int, node: ir.Node) -> Mismatch:
    reason = (
        f"its loop over slots and experts has {held} of {pairs} branches: a trace keeps only those that its example "
        "reached, so the graph is wrong for other inputs"
    )
    return Mismatch(reason, EXPORT_AGAIN, node)


def dropped_hits(classes: int, held: int, hit_list: ir.Node) -> Mismatch:
    reason = (
        f"the router chooses among {classes} experts, but the graph holds {held}: the trace fixed how many experts "
        f"get a token when it unrolled the list from {describe(hit_list)}, and no longer says which these are"
    )
    return Mismatch(reason, EXPORT_AGAIN, hit_list)


def unread_choice(nodes: Sequence[ir.Node]) -> ir.Node | None:
    """The node among these that takes a router's best scores, if nothing asks whose they are."""
    if any(map(_tells_experts_apart, nodes)):
        return None
    for node in nodes:
        if op_of(node) == "TopK" and (integer(operand(node, 1)) or math.inf) < _classes_of(node):
            return node
        if (
            op_of(node) == "ReduceMax"
            and producer_of(node.inputs[0], "Softmax")
            and readers(operand(node, 0)) == [node]
        ):
            return node
    return None


def _tells_experts_apart(node: ir.Node) -> bool:
    if op_of(node) == "TopK":
        return any(readers(ids) or ids.is_graph_output() for ids in node.outputs[1:])
    if op_of(node) in COMPARISONS:  # as with the k-th score; a trace compares sizes too
        return index_origins(node.outputs[0]) != ()
    return op_of(node) in ("ArgMax", "Sub")


def _classes_of(chooser: ir.Node) -> int:
    scores = operand(chooser, 0)
    softmax = producer_of(scores, "Softmax")
    if chooser.op_type == "ReduceMax" and softmax is not None:
        return _classes_of(softmax)
    return size_along(scores, axis_of(chooser)) or 0


def frozen_choice(nodes: Sequence[ir.Node], held: int = 0) -> Mismatch | None:
    """None if the graph is known to hold an expert for every class."""
    node = unread_choice(nodes)
    if node is None or _classes_of(node) <= held:
        return None
    reason = (
        f"the trace fixed which experts run, so the graph is wrong for other inputs: {describe(node)} takes the best "
        f"of {_classes_of(node)} scores, but nothing reads whose they are"
    )
    return Mismatch(reason, EXPORT_AGAIN, node)


def check_repeated_rows(dispatch: Sequence[ir.Node], combine: Sequence[ir.Node]) -> None:
    """For sorted rows, k to a token. TorchScript writes index_add as a scatter that does not add."""
    if any(node.op_type in ("Expand", "Tile") for node in dispatch):
        return
    tokens = {through_moves(operand(node, 1), []) for node in dispatch if op_of(node) in GATHERS}
    for joined, node in itertools.product((node for node in combine if node.op_type == "Concat"), combine):
        overwrites = op_of(node) in SCATTERS and attribute(node, "reduction", "none") == "none"
        if overwrites and len(joined.inputs) > 1 and through_moves(operand(node, 1), []) in tokens:
            reason = f"{describe(node)} keeps only one of each token's k results, where the model meant to add them"
            raise Mismatch(reason, "export again with torch.onnx.export(..., dynamo=True)", node)
