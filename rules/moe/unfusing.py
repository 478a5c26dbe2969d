"""SkipLayerNormalization(a, b) -> SkipLayerNormalization(a + b, zeros)

An optimizer fuses the last addition of the experts' sum into the norm that follows. The sum must be a value of the
graph before it can be replaced or compared.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnx_qmoe.rules.graph.nodes import operand
from onnx_qmoe.rules.graph.shapes import dtype_of


def unfuse_sum(norm: ir.Node) -> None:
    assert norm.graph is not None
    terms = operand(norm, 0), operand(norm, 1)
    dtype = dtype_of(terms[0]) or dtype_of(operand(norm, 2)) or ir.DataType.FLOAT
    total = ir.node("Add", terms)
    shape = ir.node("Shape", total.outputs)
    zeros = ir.node("ConstantOfShape", shape.outputs, {"value": ir.tensor(np.zeros(1, dtype.numpy()))})
    for node, role in ((total, "sum"), (shape, "shape"), (zeros, "zeros")):
        node.name = node.outputs[0].name = f"{norm.outputs[0].name}/skip_{role}"
    total.outputs[0].type, total.outputs[0].shape = terms[0].type, terms[0].shape
    norm.graph.insert_before(norm, [total, shape, zeros])
    norm.replace_input_with(0, total.outputs[0])
    norm.replace_input_with(1, zeros.outputs[0])
