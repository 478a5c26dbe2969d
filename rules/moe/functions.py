"""Inlines the local functions that hide parts of a layer. The others stay as they are."""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from onnx_qmoe.rules.graph.nodes import nodes_of, op_of
from onnx_qmoe.rules.graph.operators import LINEAR_OPS, op_set

# A function in one of these domains is a fallback for a kernel that ONNX Runtime has.
_RUNTIME_DOMAINS = ("", "com.microsoft")
_LAYER_OPS = LINEAR_OPS | op_set(
    "com.microsoft.MoE TopK ArgMax NonZero OneHot ScatterND ScatterElements GatherND Sigmoid Erf Tanh Relu Gelu "
    "Swish Softmax"
)


def inline_layer_functions(model: ir.Model) -> None:
    candidates = {key: function for key, function in model.functions.items() if key[0] not in _RUNTIME_DOMAINS}
    chosen: set[ir.OperatorIdentifier] = set()
    while found := {
        key
        for key, function in candidates.items()
        if key not in chosen
        and any(op_of(node) in _LAYER_OPS or node.op_identifier() in chosen for node in nodes_of(function))
    }:
        chosen |= found
    if chosen:
        InlinePass(criteria=lambda function: function.identifier() in chosen)(model)
