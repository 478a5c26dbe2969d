"""What a trace freezes: it records the routing of its example wherever Python looked at it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import integer
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.nodes import GATHERS, SCATTERS, attribute, axis_of, describe, op_of, operand, readers
from onnx_qmoe.rules.graph.plumbing import through_moves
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


def frozen_choice(nodes: Iterable[ir.Node], held: int) -> Mismatch | None:
    """If one of these is a TopK whose indices nothing reads, although it has more classes than there are experts."""
    for node in nodes:
        if op_of(node) == "TopK" and len(node.outputs) > 1 and not readers(node.outputs[1]):
            classes = size_along(operand(node, 0), axis_of(node)) or 0
            if held == integer(operand(node, 1)) and held < classes:
                reason = (
                    f"the trace fixed which experts run: {describe(node)} chooses among {classes}, but nothing reads "
                    f"its choice, and the graph holds the {held} that the example chose"
                )
                return Mismatch(reason, EXPORT_AGAIN, node)
    return None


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
