"""Where a model's bytes go, in its file and once it is loaded."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator

import onnx_ir as ir

from onnx_qmoe.ops.rotary import read_table
from onnx_qmoe.rules.graph.constants import stored
from onnx_qmoe.rules.graph.nodes import graphs_of, nodes_of, readers
from onnx_qmoe.rules.graph.operators import op_set
from onnx_qmoe.rules.graph.walks import remembering
from onnx_qmoe.rules.graph.weights import is_static
from onnx_qmoe.rules.matmuls import router_nodes
from onnx_qmoe.rules.rotary import find_rotary_tables
from onnx_qmoe.targets.target import Target

# A tensor with several readers counts for the first of these.
_PART_OF_READER = {
    "QMoE": "experts",
    "GatherBlockQuantized": "embeddings",
    "MatMulNBits": "products",
    "Gather": "float_embeddings",
    "MatMul": "float_products",
    "Gemm": "float_products",
}
_PACKING = op_set("QMoE MatMulNBits")


def _stored_values(model: ir.Model) -> Iterator[tuple[ir.Value, ir.TensorProtocol]]:
    for graph in graphs_of(model.graph):
        constants = (node.outputs[0] for node in graph if node.op_type == "Constant")
        for value in (*graph.initializers.values(), *constants):
            tensor = stored(value)
            if tensor is not None and tensor.dtype != ir.DataType.STRING:
                yield value, tensor


def _final_readers(value: ir.Value) -> Iterator[ir.Node]:
    """Yields the nodes that read a stored value, past transposes and the like."""
    for node in readers(value):
        if not is_static(node.outputs[0]):
            yield node
            continue
        for output in node.outputs:
            yield from _final_readers(output)


def bytes_by_part(model: ir.Model, float_experts: Collection[str]) -> Counter[str]:
    """Adds up the tensors of each part. `float_experts` name those of the layers that stay as they are."""
    parts: Counter[str] = Counter()
    with remembering():
        routers = router_nodes(nodes_of(model.graph), [])
        tables = {table for pair in find_rotary_tables(model) for table in pair}
        for value, tensor in _stored_values(model):
            if value.name in float_experts:
                parts["float_experts"] += tensor.nbytes
            elif value in tables:
                parts["rotary_tables"] += tensor.nbytes
            elif len(tensor.shape) > 1:
                part = _part_read_by(list(_final_readers(value)), routers)
                if part is not None:
                    parts[part] += tensor.nbytes
    return parts


def _part_read_by(nodes: Collection[ir.Node], routers: Collection[ir.Node]) -> str | None:
    if nodes and all(node in routers for node in nodes):
        return "routers"
    operators = {node.op_type for node in nodes}
    return next((part for operator, part in _PART_OF_READER.items() if operator in operators), None)


def loaded_bytes(model: ir.Model, target: Target) -> int:
    """Estimates the weights in a session of the target's first provider, without activations and caches."""
    provider, total = target.providers[0], 0
    with remembering():
        for value, tensor in _stored_values(model):
            operators = {node.op_type for node in _final_readers(value)}
            is_packed = provider.packs_when_loading and not operators.isdisjoint(_PACKING)
            total += tensor.nbytes
            if is_packed and tensor.dtype == ir.DataType.FLOAT16:  # it widens the scales
                total += tensor.nbytes
            if is_packed and "GatherBlockQuantized" in operators:  # which needs the table as it was
                total += tensor.nbytes
        for node in nodes_of(model.graph):
            value = node.outputs[0]
            table = read_table(value)
            if value.dtype and table is not None:
                total += int(math.prod(table.shape) * value.dtype.itemsize)
    return total
