"""MatMul(x, W) or Gemm(x, W, b) -> a product with one constant matrix, outside the routers."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.naming import identify
from onnx_qmoe.rules.graph.nodes import MEASURES, describe, nodes_of, op_of, operands
from onnx_qmoe.rules.graph.products import PRODUCTS, product_of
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
    """Raises Mismatch unless the node multiplies its first input by one constant float matrix."""
    product = product_of(node.outputs[0])
    if op_of(node) not in ("MatMul", "Gemm") or product is None or product.data_index:
        raise Mismatch(f"{describe(node)} does not multiply its first input by constant weights", STAYS, node)
    if product.axes not in ("kn", "nk"):
        raise Mismatch(f"{describe(node)} multiplies by a stack of matrices", STAYS, node)
    dtype = dtype_of(product.weights.anchor)
    if dtype not in NODE_TYPES:
        raise Mismatch(f"{describe(node)} computes in {dtype}", STAYS, node)
    fields = identify([product.weights.anchor], node)
    return MatMul(
        **fields, x=product.data, y=node.outputs[0], matrix=product.matrices[0], bias=product.bias, dtype=dtype
    )


def find_matmuls(model: ir.Model, findings: Sequence[Finding]) -> list[MatMul]:
    """Those that are no router, no gate, and no part of one of the `findings`."""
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
    """The nearest products before anything that chooses or weights experts."""
    pending = [operands(node)[0] for node in nodes if node.op_type in ("TopK", "ArgMax")]
    pending += [operands(node)[1] for node in nodes if node.op_type in ("MoE", "QMoE")]
    for finding in findings:
        if isinstance(finding, MoeLayer):
            pending += finding.routing.values
    seen: set[ir.Node] = set()
    while pending:
        source = pending.pop().producer()
        if source is None or source in seen:
            continue
        seen.add(source)
        if op_of(source) not in PRODUCTS | MEASURES:
            pending += operands(source)
    return seen
