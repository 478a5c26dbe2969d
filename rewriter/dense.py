"""The constant MatMuls outside the experts, as MatMulNBits."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import onnx_ir as ir

from onnx_qmoe.builder import MICROSOFT, Builder
from onnx_qmoe.cupy_kernels.scheme import Scheme
from onnx_qmoe.jobs import Job
from onnx_qmoe.qmoe.formats import FORMATS, accuracy_level
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.naming import identify
from onnx_qmoe.rules.graph.nodes import MEASURES, nodes_of, op_of, operands
from onnx_qmoe.rules.graph.products import PRODUCTS, Product, product_of
from onnx_qmoe.rules.graph.shapes import dtype_of
from onnx_qmoe.rules.moe.layer import MoeLayer
from onnx_qmoe.settings import Settings
from onnx_qmoe.survey import Survey

_SMALLEST_SIDE = 16  # anything narrower is a gate
_BLOCK = 32
_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


@dataclasses.dataclass(frozen=True)
class DensePlan:
    product: Product
    scheme: Scheme
    weights: frozenset[str]
    target: str

    def job(self) -> Job:
        matrix = self.product.matrices[0]
        rows, columns = matrix.shape
        return Job([[matrix]], (rows, -(-columns // _BLOCK) * _BLOCK), self.scheme)

    @property
    def nbytes(self) -> int:
        return self.scheme.nbytes(1, self.job().shape)


def _routers(nodes: Iterable[ir.Node], found: Survey) -> set[ir.Node]:
    """The nearest products before anything that chooses or weights experts."""
    pending = [operands(node)[0] for node in nodes if node.op_type in ("TopK", "ArgMax")]
    pending += [operands(node)[1] for node in nodes if node.op_type in ("MoE", "QMoE")]
    for layer in (entry.finding for entry in found.entries if isinstance(entry.finding, MoeLayer)):
        pending += filter(None, (layer.routing.choice, layer.routing.weights))
    seen: set[ir.Node] = set()
    while pending:
        node = pending.pop().producer()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [] if op_of(node) in PRODUCTS | MEASURES else operands(node)
    return seen


def plain_matrix(node: ir.Node) -> Product | None:
    """The product, if the node multiplies its first input by one constant matrix."""
    product = product_of(node.outputs[0]) if op_of(node) in ("MatMul", "Gemm") else None
    try:
        return (
            product
            if product and not product.data_index and product.axes in ("kn", "nk") and product.matrices
            else None
        )
    except Mismatch:
        return None


def plan_dense(model: ir.Model, found: Survey, settings: Settings) -> list[DensePlan]:
    assert settings.dense is not None
    bits, search, exclude = FORMATS[settings.dense].bits, settings.method != "rtn", settings.exclude
    nodes = nodes_of(model.graph)
    routers = _routers(nodes, found)
    experts: Collection[str] = {name for entry in found.entries for name in entry.finding.aliases}
    plans = []
    for node in nodes:
        if node in routers or not (product := plain_matrix(node)):
            continue
        names, dtype = identify([product.weights.anchor], node)["aliases"], dtype_of(product.weights.anchor)
        excluded = any(name in experts or any(fnmatchcase(name, pattern) for pattern in exclude) for name in names)
        if not excluded and dtype in _TYPES and min(product.matrices[0].shape) >= _SMALLEST_SIDE:
            scheme = Scheme(bits=bits, block=_BLOCK, search=search, scale_type=dtype.numpy())
            plans.append(DensePlan(product, scheme, frozenset(names), settings.target))
    return plans


def declare_dense(build: Builder, job: Job, fill: Callable[[Job], None]) -> list[ir.Value]:
    (_, rows, _), byte = job.scheme.arrays(1, job.shape)["codes"]
    blocks = job.shape[1] // _BLOCK
    codes = job.declare("codes", (rows, blocks, _BLOCK * job.scheme.bits // 8), byte, fill)
    scales = job.declare("scales", (rows, blocks), job.scheme.scale_type, fill)
    return [build.initializer("codes", codes), build.initializer("scales", scales)]


def emit_dense(build: Builder, plan: DensePlan, weights: Sequence[ir.Value]) -> None:
    product = plan.product
    rows, columns = product.matrices[0].shape
    attributes: dict[str, Any] = {"K": columns, "N": rows, "bits": plan.scheme.bits, "block_size": _BLOCK}
    attributes |= accuracy_level(plan.target, plan.scheme)
    result = build.op("MatMulNBits", product.data, *weights, domain=MICROSOFT, **attributes)
    if product.bias is not None:
        result = build.op("Add", result, product.bias)
    build.replace(product.node.outputs[0], result)
