"""Changes a private copy of a model so that a provider that cannot run its fused nodes runs the same function."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_qmoe.cupy_kernels.layout import pack, unpack
from onnx_qmoe.editing.builder import Builder, unused_prefix
from onnx_qmoe.editing.copying import live_nodes, remove_made_dead
from onnx_qmoe.io.arrays import read_mlp
from onnx_qmoe.numerics.reference import Mlp
from onnx_qmoe.ops.qmoe.emit import INPUTS
from onnx_qmoe.ops.qmoe.guards import remove_guards
from onnx_qmoe.ops.qmoe.node import QmoeNode, read_qmoe
from onnx_qmoe.ops.site import StoredProjection
from onnx_qmoe.ops.widening import has_bfloat16, widen_bfloat16
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.nodes import attribute, nodes_of, op_of, operand, operands, optional_operand, remembering
from onnx_qmoe.rules.moe.activations import match_activation
from onnx_qmoe.rules.moe.assembly import fused_layer
from onnx_qmoe.rules.moe.layer import Activation
from onnx_qmoe.targets import HOST
from onnx_qmoe.targets.target import Provider

FLOAT, BFLOAT16 = ir.DataType.FLOAT, ir.DataType.BFLOAT16
UNPACKED = "an unpacked copy"
DECODED = "a float decode of its weights"
SPELT_OUT = "a copy with its MoE nodes spelt out"
_FUSED = ("MoE", "QMoE", "SwiGLU")


def _host_has(activation: Activation, node: ir.Node) -> bool:
    if not activation.gated:
        return activation.function != "relu2"
    return attribute(node, "activation_type") == "swiglu" and attribute(node, "swiglu_fusion") == 1


def host_has_kernel(found: QmoeNode) -> bool:
    """Whether the host's QMoE can run the node, once unpacked and widened."""
    fc1, fc2 = (projection.scheme.bits for projection in found.projections)
    alike = fc1 == fc2 and (fc1, found.dtype) != (3, BFLOAT16)
    return alike and HOST.runs(found.precision) and _host_has(found.activation, found.node)


def may_need_stand_in(model: ir.Model, provider: Provider) -> bool:
    if provider in HOST.providers and any(node.op_type in _FUSED for node in nodes_of(model.graph)):
        return True
    return "bfloat16" not in provider.types and has_bfloat16(model)


def adapt(model: ir.Model, provider: Provider, decode: bool = False) -> list[str]:
    """What had to be done. `decode` replaces the formats that the PyPI builds lack on any provider."""
    done: list[str] = []
    was_guarded = provider in HOST.providers and remove_guards(model, [provider])
    with remembering():
        were_live, build = live_nodes(model), Builder(model, unused_prefix(model, "stand_in"))
        for node in [node for node in nodes_of(model.graph) if node.op_type in _FUSED][::-1]:
            with contextlib.suppress(Mismatch):  # the runtime will say what it makes of the node
                done += _adapt_node(build, node, provider in HOST.providers, decode)
        if done:
            remove_made_dead(model, were_live)
    if was_guarded and not done:
        done.append("a copy without its guard")
    if "bfloat16" not in provider.types and widen_bfloat16(model):
        done.append("a float32 copy")
    return list(dict.fromkeys(done))


def _adapt_node(build: Builder, node: ir.Node, on_host: bool, decode: bool) -> list[str]:
    if op_of(node) == "com.microsoft.MoE" and on_host:
        layer = fused_layer(node)
        if _host_has(layer.activation, node) and optional_operand(node, 6) is None and layer.routing.normalized:
            return []
        _spell_out(build, node, len(layer.experts), lambda e: read_mlp(layer.experts[e], layer.activation), layer.dtype)
        return [SPELT_OUT]
    if op_of(node) == "com.microsoft.SwiGLU" and on_host:
        _spell_out_swiglu(build, node)
        return ["a copy with its SwiGLU nodes spelt out"]
    if op_of(node) != "com.microsoft.QMoE":
        return []
    found = read_qmoe(node)
    if (on_host and not host_has_kernel(found)) or (decode and not found.precision.format.in_pypi_builds):
        _spell_out(build, node, found.experts, found.mlp, found.dtype)
        return [DECODED]
    if not on_host or found.layout == "raw":
        return []
    for position, projection in zip(INPUTS["codes"], found.projections, strict=True):
        codes = projection.tensors["codes"]
        rows, columns = projection.shape
        raw_shape = (found.experts, rows, columns * projection.scheme.bits // 8)
        shape = ir.Shape(codes.shape.numpy() if found.layout == "n-packed" else raw_shape)
        raw = ir.LazyTensor(functools.partial(_unpacked, projection, shape), codes.dtype, shape)
        node.replace_input_with(position, build.initializer(f"{len(build.model.graph.initializers)}", raw))
    node.attributes["weights_prepacked"] = ir.AttrInt64("weights_prepacked", int(found.layout == "n-packed"))
    return [UNPACKED]


def _unpacked(projection: StoredProjection, shape: ir.Shape) -> ir.Tensor:
    raw = dataclasses.replace(projection.scheme, layout="raw")
    codes = np.empty(shape.numpy(), np.uint8)
    for expert in range(projection.experts):
        matrix = unpack(projection.packed(range(expert, expert + 1)).codes, projection.shape, projection.scheme)
        codes[expert] = pack(matrix, raw).reshape(codes.shape[1:])
    return ir.Tensor(codes)


def _spell_out(build: Builder, node: ir.Node, experts: int, mlp_of: Callable[[int], Mlp], dtype: ir.DataType) -> None:
    """A fused node as plain float32 operators that run every expert."""
    first, x = mlp_of(0), operand(node, 0)

    def project(rows: ir.Value, role: str) -> ir.Value:
        for field, op in (("matrix", "MatMul"), ("bias", "Add")):

            def stack(field: str = field) -> ir.Tensor:
                arrays = [getattr(getattr(mlp_of(expert), role), field) for expert in range(experts)]
                return ir.Tensor(np.stack([array.T if array.ndim == 2 else array[None] for array in arrays]))

            if (sample := getattr(getattr(first, role), field)) is not None:
                shape = ir.Shape([experts, *(sample.T.shape if sample.ndim == 2 else (1, len(sample)))])
                name = str(len(build.model.graph.initializers))
                rows = build.op(op, rows, build.initializer(name, ir.LazyTensor(stack, FLOAT, shape)))
        return rows

    rows = build.reshape(build.cast(x, FLOAT), [-1, first.up.matrix.shape[1]])
    hidden = _activate(build, first.activation, first.gate and project(rows, "gate"), project(rows, "up"))
    scores = build.op("Softmax", logits := build.cast(operand(node, 1), FLOAT), axis=-1)
    ids = build.ops("TopK", logits, build.constant([attribute(node, "k", 1)]), outputs=2, axis=-1)[1]
    weights = build.op("GatherElements", scores, ids, axis=-1)
    if attribute(node, "normalize_routing_weights"):
        weights = build.op("Div", weights, build.sum(weights))
    mixing = build.op("ScatterElements", build.op("Mul", scores, build.number(0)), ids, weights, axis=-1)
    result = build.op("Einsum", project(hidden, "down"), mixing, equation="eth,te->th")
    build.replace(node.outputs[0], build.op("Reshape", build.cast(result, dtype), build.op("Shape", x)))


def _spell_out_swiglu(build: Builder, node: ir.Node) -> None:
    found = match_activation(node.outputs, [])
    assert found is not None
    halves = [build.cast(value, FLOAT) for value in operands(node)]
    if len(halves) == 1:
        count: dict[str, Any] = {"num_outputs": 2} if build.model.opset_imports[""] >= 18 else {}
        halves = build.ops("Split", halves[0], outputs=2, axis=-1, **count)
    result = _activate(build, found.activation, *halves)
    build.replace(node.outputs[0], build.op("CastLike", result, operand(node, 0)))


def _activate(build: Builder, activation: Activation, gate: ir.Value | None, up: ir.Value) -> ir.Value:
    g = up if gate is None else build.op("Min", gate, build.number(activation.limit))
    if activation.function == "silu":
        g = build.op("Mul", g, build.op("Sigmoid", build.op("Mul", g, build.number(activation.alpha))))
    elif activation.function == "gelu_tanh":
        g = build.op("FastGelu", g, domain="com.microsoft")
    elif activation.function != "identity":
        g = build.op("Relu", g)
        g = build.op("Mul", g, g) if activation.function == "relu2" else g
    if gate is None:
        return g
    if activation.limit < math.inf:
        up = build.op("Clip", up, build.number(-activation.limit), build.number(activation.limit))
    return build.op("Mul", g, build.op("Add", up, build.number(activation.beta)))
