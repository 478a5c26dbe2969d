"""Changes a private copy of a model so that a provider that cannot run it runs the same function."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnx_qmoe.builder import Builder, live_nodes, remove_made_dead, unused_prefix
from onnx_qmoe.cupy_kernels.layout import pack, unpack
from onnx_qmoe.files.arrays import read_mlp
from onnx_qmoe.files.tensors import all_nodes, replace_tensors
from onnx_qmoe.qmoe.emit import INPUTS
from onnx_qmoe.qmoe.node import QmoeNode, StoredProjection, read_node
from onnx_qmoe.reference import Mlp
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.nodes import attribute, graphs_of, nodes_of, op_of, operand, optional_operand, remembering
from onnx_qmoe.rules.moe.assembly import fused_layer
from onnx_qmoe.rules.moe.layer import Activation

FLOAT, BFLOAT16 = ir.DataType.FLOAT, ir.DataType.BFLOAT16
UNPACKED = "an unpacked twin"
WIDENED = "a float32 twin"
DECODED = "a float decode of its weights"
SPELT_OUT = "a twin with its MoE nodes spelt out"


def _cpu_has(activation: Activation, node: ir.Node) -> bool:
    if not activation.gated:
        return activation.function != "relu2"
    return attribute(node, "activation_type") == "swiglu" and attribute(node, "swiglu_fusion") == 1


def cpu_has_kernel(found: QmoeNode) -> bool:
    """Whether the CPU's QMoE can run the node, once unpacked and widened."""
    alike = found.fc1.scheme.bits == found.fc2.scheme.bits and (found.format.bits, found.dtype) != (3, BFLOAT16)
    return alike and found.precision.runs_on("cpu") and _cpu_has(found.activation, found.node)


def adapt(model: ir.Model, provider: str, decode: bool = False) -> list[str]:
    """What had to be done. `decode` replaces the formats that the PyPI builds lack on CUDA too."""
    done: list[str] = []
    with remembering():
        were_live, build = live_nodes(model), Builder(model, unused_prefix(model, "twin"))
        for node in [node for node in nodes_of(model.graph) if node.op_type in ("MoE", "QMoE")][::-1]:
            try:
                done += _adapt_node(build, node, provider, decode)
            except Mismatch:
                continue  # the runtime will say what it makes of the node
        if done:
            remove_made_dead(model, were_live)
    if provider == "cpu" and _widen(model):
        done.append(WIDENED)
    return list(dict.fromkeys(done))


def _adapt_node(build: Builder, node: ir.Node, provider: str, decode: bool) -> list[str]:
    if op_of(node) == "com.microsoft.MoE" and provider == "cpu":
        layer = fused_layer(node)
        if _cpu_has(layer.activation, node) and optional_operand(node, 6) is None and layer.routing.normalized:
            return []
        _spell_out(build, node, len(layer.experts), lambda e: read_mlp(layer.experts[e], layer.activation), layer.dtype)
        return [SPELT_OUT]
    if op_of(node) != "com.microsoft.QMoE":
        return []
    found = read_node(node)
    if not cpu_has_kernel(found) if provider == "cpu" else decode and not found.format.in_pypi_builds:
        _spell_out(build, node, found.experts, found.mlp, found.dtype)
        return [DECODED]
    if provider != "cpu" or found.layout == "raw":
        return []
    for position, projection in zip(INPUTS["codes"], (found.fc1, found.fc2), strict=True):
        codes = projection.tensors["codes"]
        rows, columns = projection.shape
        raw_shape = (found.experts, rows, columns * projection.scheme.bits // 8)
        shape = ir.Shape(codes.shape.numpy() if found.layout == "n-packed" else raw_shape)
        raw = ir.LazyTensor(functools.partial(_unpacked, projection, found.experts, shape), codes.dtype, shape)
        node.replace_input_with(position, build.initializer(f"{len(build.model.graph.initializers)}", raw))
    node.attributes["weights_prepacked"] = ir.AttrInt64("weights_prepacked", int(found.layout == "n-packed"))
    return [UNPACKED]


def _unpacked(projection: StoredProjection, experts: int, shape: ir.Shape) -> ir.Tensor:
    raw = dataclasses.replace(projection.scheme, layout="raw")
    matrices = (unpack(projection.packed(e).codes, projection.shape, projection.scheme) for e in range(experts))
    return ir.Tensor(np.concatenate([pack(codes, raw) for codes in matrices]).reshape(shape.numpy()))


def _widen(model: ir.Model) -> bool:
    """bfloat16 becomes float32 throughout; the CPU provider has hardly any bfloat16 kernels."""
    changed = False

    def widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if tensor.dtype != BFLOAT16:
            return tensor
        return ir.LazyTensor(
            lambda: ir.Tensor(tensor.numpy().astype(np.float32)), FLOAT, ir.Shape(tensor.shape.numpy())
        )

    replace_tensors(model, widened)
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
    ids = build.node("TopK", logits, build.constant([attribute(node, "k", 1)]), outputs=2, axis=-1).outputs[1]
    weights = build.op("GatherElements", scores, ids, axis=-1)
    if attribute(node, "normalize_routing_weights"):
        weights = build.op("Div", weights, build.sum(weights))
    mixing = build.op("ScatterElements", build.op("Mul", scores, build.number(0)), ids, weights, axis=-1)
    result = build.op("Einsum", project(hidden, "down"), mixing, equation="eth,te->th")
    build.replace(node.outputs[0], build.op("Reshape", build.cast(result, dtype), build.op("Shape", x)))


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
