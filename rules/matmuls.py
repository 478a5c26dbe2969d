"""MatMul(x, W) or Gemm(x, W, b) -> a linear layer with one constant matrix, outside the routers."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from onnx_qmoe.rules.graph.linears import linear_of
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.naming import identify
from onnx_qmoe.rules.graph.nodes import describe, nodes_behind, nodes_of, op_of, operands
from onnx_qmoe.rules.graph.operators import LINEAR_OPS, MEASURES
from onnx_qmoe.rules.graph.shapes import dtype_of
from onnx_qmoe.rules.graph.views import Weight
from onnx_qmoe.rules.moe.layer import Finding, MoeLayer

SMALLEST_SIDE = 16  # anything narrower is a gate
NODE_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
STAYS = "it stays in float"


@dataclasses.dataclass(frozen=True, eq=False)
class MatMul(Finding):
    """`y = x @ matrix.T`, plus any bias."""

    x: ir.Value
    y: ir.Value
    matrix: Weight  # [N, K]
    bias: ir.Value | None
    dtype: ir.DataType

    @property
    def is_tied(self) -> bool:
        """Whether an embedding reads the same table."""
        tables = self.node.graph.initializers if self.node.graph else {}
        users = [node for name in self.aliases if name in tables for node in tables[name].consumers()]
        return any(node.op_type == "Gather" for node in users)


def match_matmul(node: ir.Node) -> MatMul:
    """Match a node that multiplies its first input by one constant float matrix, or raise Mismatch."""
    linear = linear_of(node.outputs[0])
    if op_of(node) not in ("MatMul", "Gemm") or linear is None or linear.data_index:
        raise Mismatch(f"{describe(node)} does not multiply its first input by constant weights", STAYS, node)
    if linear.axes not in ("kn", "nk"):
        raise Mismatch(f"{describe(node)} multiplies by a stack of matrices", STAYS, node)
    dtype = dtype_of(linear.weights.anchor)
    if dtype not in NODE_TYPES:
        raise Mismatch(f"{describe(node)} computes in {dtype}", STAYS, node)
    fields = identify([linear.weights.anchor], node)
    return MatMul(**fields, x=linear.data, y=node.outputs[0], matrix=linear.matrices[0], bias=linear.bias, dtype=dtype)


def find_matmuls(model: ir.Model, findings: Sequence[Finding]) -> list[MatMul]:
    """Find the linear layers that are no router, no gate, and no part of one of the `findings`."""
    nodes = nodes_of(model.graph)
    routers = router_nodes(nodes, findings)
    taken = {name for finding in findings for name in finding.aliases}
    found = []
    for node in nodes:
        if node in routers or node.op_type not in ("MatMul", "Gemm"):
            continue
        try:
            matmul = match_matmul(node)
        except Mismatch:
            continue
        if taken.isdisjoint(matmul.aliases) and min(matmul.matrix.shape) >= SMALLEST_SIDE:
            found.append(matmul)
    return found


def router_nodes(nodes: Sequence[ir.Node], findings: Iterable[Finding]) -> set[ir.Node]:
    """The nodes that choose or weight experts, back to the nearest linear operators."""
    scores = [operands(node)[0] for node in nodes if node.op_type in ("TopK", "ArgMax")]
    scores += [operands(node)[1] for node in nodes if node.op_type in ("MoE", "QMoE")]
    for finding in findings:
        if isinstance(finding, MoeLayer):
            scores += finding.routing.values
    return set(nodes_behind(scores, lambda node: op_of(node) not in LINEAR_OPS and op_of(node) not in MEASURES))
