"""bfloat16 to float32, for a provider that lacks it."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnx_qmoe.io.tensors import all_nodes, replace_tensors, tensors_of
from onnx_qmoe.rules.graph.nodes import attribute, graphs_of

FLOAT, BFLOAT16 = ir.DataType.FLOAT, ir.DataType.BFLOAT16


def has_bfloat16(model: ir.Model) -> bool:
    types = {value.dtype for value in model.graph.inputs} | {tensor.dtype for tensor in tensors_of(model)}
    return BFLOAT16 in types or any(attribute(n, "to") == BFLOAT16 for n in all_nodes(model))


def in_float32(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.LazyTensor(lambda: ir.Tensor(tensor.numpy().astype(np.float32)), FLOAT, ir.Shape(tensor.shape.numpy()))


def widen_bfloat16(model: ir.Model) -> bool:
    """bfloat16 becomes float32 throughout, for a provider that has hardly any kernels for it."""
    changed = False

    replace_tensors(model, lambda tensor: in_float32(tensor) if tensor.dtype == BFLOAT16 else tensor)
    values = [value for graph in graphs_of(model.graph) for value in (*graph.inputs, *graph.initializers.values())]
    for node in all_nodes(model):
        values += node.outputs
        for name in ("to", "dtype", "output_dtype"):
            if attribute(node, name) == BFLOAT16:
                node.attributes[name], changed = ir.AttrInt64(name, int(FLOAT)), True
    for value in values:
        if value.dtype == BFLOAT16:
            value.dtype, changed = FLOAT, True
    return changed
