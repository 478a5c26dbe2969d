"""Gather(table, ids) -> rows of one constant float matrix."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence

import onnx_ir as ir

from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.naming import identify
from onnx_qmoe.rules.graph.nodes import attribute, describe, nodes_of, op_of, operand, producer_of, readers, skip
from onnx_qmoe.rules.graph.shapes import dtype_of
from onnx_qmoe.rules.graph.views import Weight
from onnx_qmoe.rules.graph.weights import is_static, weight_of
from onnx_qmoe.rules.matmuls import NODE_TYPES, SMALLEST_SIDE, STAYS, MatMul, router_nodes
from onnx_qmoe.rules.moe.layer import Finding, MoeLayer

_CHOOSERS = ("TopK", "ArgMax")


@dataclasses.dataclass(frozen=True, eq=False)
class Embedding(Finding):
    """`y = matrix[ids]`"""

    ids: ir.Value
    y: ir.Value
    matrix: Weight  # [rows, K]
    dtype: ir.DataType


def match_embedding(node: ir.Node) -> Embedding:
    """Match a node that picks rows of one constant float matrix at run time, or raise Mismatch."""
    if op_of(node) != "Gather" or not is_static(operand(node, 0)) or is_static(operand(node, 1)):
        raise Mismatch(f"{describe(node)} does not look anything up in a constant table", STAYS, node)
    table = operand(node, 0)
    matrix, dtype = weight_of(table), dtype_of(table)
    if len(matrix.shape) != 2 or attribute(node, "axis", 0) not in (0, -2):
        raise Mismatch(f"{describe(node)} does not take rows of a matrix", STAYS, node)
    if dtype not in NODE_TYPES:
        raise Mismatch(f"{describe(node)} gives {dtype}", STAYS, node)
    return Embedding(**identify([table], node), ids=operand(node, 1), y=node.outputs[0], matrix=matrix, dtype=dtype)


def find_embeddings(
    model: ir.Model, findings: Sequence[Finding], matmuls: Sequence[MatMul], kept: Collection[str]
) -> list[Embedding]:
    """Find the lookups whose table can leave the file: no router, no part of the `findings`, and none in `kept`."""
    nodes = nodes_of(model.graph)
    routers = router_nodes(nodes, findings)
    routers.update(*(each.region.nodes for each in findings if isinstance(each, MoeLayer) and each.region))
    taken = {name for finding in findings for name in finding.aliases} | set(kept)
    found = []
    for node in nodes:
        if node in routers or node.op_type != "Gather":
            continue
        try:
            embedding = match_embedding(node)
        except Mismatch:
            continue
        if len(embedding.matrix.views) > 1 or min(embedding.matrix.shape) < SMALLEST_SIDE:  # quantized, or a gate
            continue
        if taken.isdisjoint(embedding.aliases) and not _is_a_choice(embedding.ids):
            found.append(embedding)
    replaced = {each.node for each in (*found, *matmuls)}
    return [each for each in found if _is_read_only_by(_source(operand(each.node, 0)), replaced)]


def _is_a_choice(ids: ir.Value) -> bool:
    """Whether a router picks the rows, as it does from an identity matrix to make them one-hot."""
    return producer_of(_source(ids, until=_CHOOSERS), *_CHOOSERS) is not None


def _source(value: ir.Value, until: Collection[str] = ()) -> ir.Value:
    """Go back along first inputs to a stored tensor, an input, or the result of one of these operators."""
    return skip(lambda node: bool(node.inputs) and op_of(node) not in until, value)


def _is_read_only_by(value: ir.Value, nodes: Collection[ir.Node]) -> bool:
    for reader in readers(value):
        if reader in nodes:
            continue
        if not all(is_static(output) and _is_read_only_by(output, nodes) for output in reader.outputs):
            return False
    return not value.is_graph_output()
