"""Changes a private copy of a model, so that a provider without its kernels still computes the same function.

A provider that needs no device is the fallback for all the others, so it must be able to run any model.
"""

from __future__ import annotations

import contextlib
import dataclasses

import numpy as np
import onnx_ir as ir

from onnx_qmoe.cupy_kernels.layout import pack, unpack
from onnx_qmoe.cupy_kernels.scheme import Scheme
from onnx_qmoe.editing.builder import Builder, unused_prefix
from onnx_qmoe.editing.copying import live_nodes, remove_made_dead
from onnx_qmoe.io.arrays import read_mlp
from onnx_qmoe.io.tensors import all_nodes, replace_tensors, tensors_of
from onnx_qmoe.ops.fusing import has_head_norms, unfuse_head_norms
from onnx_qmoe.ops.qmoe.emit import INPUTS, layout_attributes
from onnx_qmoe.ops.qmoe.guards import remove_guards
from onnx_qmoe.ops.qmoe.node import QmoeNode, read_qmoe
from onnx_qmoe.ops.qmoe.site import declared_shape
from onnx_qmoe.ops.qmoe.unfusing import unfuse_experts, unfuse_swiglu
from onnx_qmoe.ops.site import StoredProjection
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.nodes import attribute, graphs_of, nodes_of, op_of, optional_operand
from onnx_qmoe.rules.graph.walks import remembering
from onnx_qmoe.rules.moe.assembly import fused_layer
from onnx_qmoe.rules.moe.layer import Activation
from onnx_qmoe.targets import PROVIDERS
from onnx_qmoe.targets.target import Provider

FLOAT, BFLOAT16 = ir.DataType.FLOAT, ir.DataType.BFLOAT16
_FUSED = ("MoE", "QMoE", "SwiGLU")


def has_kernel(provider: Provider, found: QmoeNode) -> bool:
    """Whether a fallback provider's QMoE can run the node, once it is unpacked and widened."""
    fc1, fc2 = found.projections
    if fc1.scheme.bits != fc2.scheme.bits or not provider.runs(found.precision):
        return False
    if found.dtype == BFLOAT16 and "float32" not in provider.types_for(found.precision.format):
        return False
    return _is_common(found.activation, found.node)


def host_has_kernel(found: QmoeNode) -> bool:
    """Whether a provider that needs no device can run the node, once it is unpacked and widened."""
    return any(has_kernel(provider, found) for provider in PROVIDERS.values() if not provider.needs_device)


def _is_common(activation: Activation, node: ir.Node) -> bool:
    """Whether a fused node's activation needs none of a provider's extras."""
    if not activation.gated:
        return activation.function != "relu2"
    return attribute(node, "activation_type") == "swiglu" and attribute(node, "swiglu_fusion") == 1


def may_need_fallback(model: ir.Model, provider: Provider) -> bool:
    """Whether `adapt` might change the model, which must then be copied first."""
    if not provider.needs_device and any(node.op_type in _FUSED for node in nodes_of(model.graph)):
        return True
    if not provider.normalizes_heads and any(map(has_head_norms, nodes_of(model.graph))):
        return True
    return "bfloat16" not in provider.types and has_bfloat16(model)


def adapt(model: ir.Model, provider: Provider, decode: bool = False) -> list[str]:
    """Change the model until the provider can run it, and describe each kind of change.

    `decode` also replaces the formats that the PyPI builds lack, on any provider.
    """
    changes: list[str] = []
    was_guarded = not provider.needs_device and remove_guards(model, [provider])
    with remembering():
        were_live, build = live_nodes(model), Builder(model, unused_prefix(model, "fallback"))
        for node in [node for node in nodes_of(model.graph) if node.op_type in _FUSED][::-1]:
            with contextlib.suppress(Mismatch):  # the runtime will say what it makes of the node
                changes += _adapt_node(build, node, provider, decode)
        for node in filter(has_head_norms, nodes_of(model.graph)):
            if not provider.normalizes_heads:
                unfuse_head_norms(build, node)
                changes.append("a copy with the norms of its attention spelt out")
        if changes:
            remove_made_dead(model, were_live)
    if was_guarded and not changes:
        changes.append("a copy without its guard")
    if "bfloat16" not in provider.types and widen_bfloat16(model):
        changes.append("a float32 copy")
    return list(dict.fromkeys(changes))


def _adapt_node(build: Builder, node: ir.Node, provider: Provider, decode: bool) -> list[str]:
    match op_of(node):
        case "com.microsoft.QMoE":
            return _adapt_qmoe(build, read_qmoe(node), provider, decode)
        case "com.microsoft.MoE" if not provider.needs_device:
            return _adapt_moe(build, node)
        case "com.microsoft.SwiGLU" if not provider.needs_device:
            unfuse_swiglu(build, node)
            return ["a copy with its SwiGLU nodes spelt out"]
    return []


def _adapt_moe(build: Builder, node: ir.Node) -> list[str]:
    layer = fused_layer(node)
    has_fc3 = optional_operand(node, 6) is not None
    if _is_common(layer.activation, node) and layer.routing.normalized and not has_fc3:
        return []
    unfuse_experts(build, node, len(layer.experts), lambda e: read_mlp(layer.experts[e], layer.activation), layer.dtype)
    return ["a copy with its MoE nodes spelt out"]


def _adapt_qmoe(build: Builder, found: QmoeNode, provider: Provider, decode: bool) -> list[str]:
    lacks_kernel = not provider.needs_device and not has_kernel(provider, found)
    if lacks_kernel or (decode and not found.precision.format.in_pypi_builds):
        unfuse_experts(build, found.node, found.experts, found.mlp, found.dtype)
        return ["a float decode of its weights"]
    if provider.needs_device or found.layout == "raw":
        return []
    raw = dataclasses.replace(found.projections[0].scheme, layout="raw")
    for position, projection in zip(INPUTS["codes"], found.projections, strict=True):
        name = str(len(build.model.graph.initializers))
        found.node.replace_input_with(position, build.initializer(name, _unpacked(projection, raw)))
    for name, value in layout_attributes(raw).items():
        found.node.attributes[name] = ir.AttrInt64(name, value)
    return ["an unpacked copy"]


def _unpacked(projection: StoredProjection, raw: Scheme) -> ir.TensorProtocol:
    """Return the projection's codes in the raw layout, as a lazy tensor."""
    dims = declared_shape("codes", raw.arrays(projection.experts, projection.shape)["codes"][0], projection.shape, raw)

    def unpack_all() -> ir.Tensor:
        codes = np.empty(dims, np.uint8)
        for expert in range(projection.experts):
            matrix = unpack(projection.packed(range(expert, expert + 1)).codes, projection.shape, projection.scheme)
            codes[expert] = pack(matrix, raw).reshape(dims[1:])
        return ir.Tensor(codes)

    return ir.LazyTensor(unpack_all, projection.tensors["codes"].dtype, ir.Shape(dims))


def has_bfloat16(model: ir.Model) -> bool:
    types = {value.dtype for value in model.graph.inputs} | {tensor.dtype for tensor in tensors_of(model)}
    return BFLOAT16 in types or any(attribute(n, "to") == BFLOAT16 for n in all_nodes(model))


def in_float32(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.LazyTensor(lambda: ir.Tensor(tensor.numpy().astype(np.float32)), FLOAT, ir.Shape(tensor.shape.numpy()))


def widen_bfloat16(model: ir.Model) -> bool:
    """Turn bfloat16 into float32 throughout the model, and say whether there was any."""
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
