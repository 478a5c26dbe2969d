"""Writes ONNX Runtime's fused MoE, QMoE and SwiGLU nodes as plain float32 operators."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_qmoe.editing.builder import MICROSOFT, Builder
from onnx_qmoe.numerics.reference import Affine, Mlp
from onnx_qmoe.rules.graph.nodes import attribute, operand, operands
from onnx_qmoe.rules.moe.activations import match_activation
from onnx_qmoe.rules.moe.layer import Activation

FLOAT = ir.DataType.FLOAT


def unfuse_experts(
    build: Builder, node: ir.Node, experts: int, mlp_of: Callable[[int], Mlp], dtype: ir.DataType
) -> None:
    """Replace an MoE or QMoE node by operators that run every expert. Weights are read when they are needed."""
    first, x = mlp_of(0), operand(node, 0)

    def stacked(role: str, array_of: Callable[[Affine], Any]) -> ir.Value:
        def stack() -> ir.Tensor:
            return ir.Tensor(np.stack([array_of(getattr(mlp_of(expert), role)) for expert in range(experts)]))

        shape = ir.Shape([experts, *array_of(getattr(first, role)).shape])
        return build.initializer(str(len(build.model.graph.initializers)), ir.LazyTensor(stack, FLOAT, shape))

    def project(rows: ir.Value, role: str) -> ir.Value:
        rows = build.op("MatMul", rows, stacked(role, lambda affine: affine.matrix.T))
        if getattr(first, role).bias is None:
            return rows
        return build.op("Add", rows, stacked(role, lambda affine: np.asarray(affine.bias)[None]))

    rows = build.reshape(build.cast(x, FLOAT), [-1, first.up.matrix.shape[1]])
    if first.gate is None:
        hidden = _function(build, first.activation, project(rows, "up"))
    else:
        hidden = _gated(build, first.activation, project(rows, "gate"), project(rows, "up"))
    mixing = _mixing(build, node)
    result = build.op("Einsum", project(hidden, "down"), mixing, equation="eth,te->th")
    build.replace(node.outputs[0], build.op("Reshape", build.cast(result, dtype), build.op("Shape", x)))


def unfuse_swiglu(build: Builder, node: ir.Node) -> None:
    found = match_activation(node.outputs, [])
    assert found is not None
    halves = [build.cast(value, FLOAT) for value in operands(node)]
    if len(halves) == 1:
        count: dict[str, Any] = {}
        if build.model.opset_imports[""] >= 18:
            count["num_outputs"] = 2
        halves = build.ops("Split", halves[0], outputs=2, axis=-1, **count)
    result = _gated(build, found.activation, *halves)
    build.replace(node.outputs[0], build.op("CastLike", result, operand(node, 0)))


def _mixing(build: Builder, node: ir.Node) -> ir.Value:
    """Write the [tokens, experts] weights that a fused node derives from its logits."""
    logits = build.cast(operand(node, 1), FLOAT)
    scores = build.op("Softmax", logits, axis=-1)
    ids = build.ops("TopK", logits, build.constant([attribute(node, "k", 1)]), outputs=2, axis=-1)[1]
    weights = build.op("GatherElements", scores, ids, axis=-1)
    if attribute(node, "normalize_routing_weights"):
        weights = build.op("Div", weights, build.sum(weights))
    return build.op("ScatterElements", build.op("Mul", scores, build.number(0)), ids, weights, axis=-1)


def _gated(build: Builder, activation: Activation, gate: ir.Value, up: ir.Value) -> ir.Value:
    gate = _function(build, activation, build.op("Min", gate, build.number(activation.limit)))
    if activation.limit < math.inf:
        up = build.op("Clip", up, build.number(-activation.limit), build.number(activation.limit))
    return build.op("Mul", gate, build.op("Add", up, build.number(activation.beta)))


def _function(build: Builder, activation: Activation, value: ir.Value) -> ir.Value:
    match activation.function:
        case "identity":
            return value
        case "silu":
            return build.op("Mul", value, build.op("Sigmoid", build.op("Mul", value, build.number(activation.alpha))))
        case "gelu_tanh":
            return build.op("FastGelu", value, domain=MICROSOFT)
        case "relu2":
            positive = build.op("Relu", value)
            return build.op("Mul", positive, positive)
    return build.op("Relu", value)
