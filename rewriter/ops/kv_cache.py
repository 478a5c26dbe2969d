"""GroupQueryAttention with float caches -> the same with int8 or int4 ones, and a scale for each channel."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_qmoe.editing.builder import Builder
from onnx_qmoe.rules.graph.nodes import attribute, operand, optional_operand
from onnx_qmoe.rules.graph.shapes import width

BITS = {"int8": 8, "int4": 4}
_PAST, _PRESENT, _SCALES = 3, 1, 12  # the places of the keys; those of the values follow
_ATTRIBUTES = ("k_quant_type", "v_quant_type", "kv_cache_bit_width")
_BYTES_A_NODE = 512
_PREFIX, _FLOAT_TYPE = "kv_cache/", "onnx_qmoe.float_type"


def cached_attention(model: ir.Model) -> list[ir.Node]:
    """Lists the nodes whose float caches are the model's inputs and outputs, and which nothing else reads."""

    def owns_caches(node: ir.Node) -> bool:
        pasts, presents = [optional_operand(node, _PAST + n) for n in (0, 1)], node.outputs[_PRESENT : _PRESENT + 2]
        are_fed = all(past and past.is_graph_input() and len(past.uses()) == 1 and width(past) for past in pasts)
        return are_fed and len(presents) == 2 and all(each.is_graph_output() and not each.uses() for each in presents)

    nodes = [node for node in model.graph if node.op_type == "GroupQueryAttention"]
    return [node for node in nodes if not attribute(node, "kv_cache_bit_width") and owns_caches(node)]


def presents_of(node: ir.Node) -> list[ir.Value]:
    return list(node.outputs[_PRESENT : _PRESENT + 2])


def has_quantized_caches(model: ir.Model) -> bool:
    return any(attribute(node, "kv_cache_bit_width") for node in model.graph)


def float_type_of(cache: ir.Value) -> str:
    """Names the type that a cache has, or had before `quantize_caches`."""
    recorded = [node.metadata_props.get(_FLOAT_TYPE) for node in cache.consumers()]
    dtype = next((ir.DataType[name] for name in recorded if name), cache.dtype)
    return dtype.numpy().name if dtype else ""


def scale_bytes(model: ir.Model) -> int:
    """A bound on what `quantize_caches` adds to a file."""
    keys = [(attribute(node, "kv_num_heads"), width(operand(node, _PAST)) or 0) for node in cached_attention(model)]
    return sum(2 * 4 * heads * size + _BYTES_A_NODE for heads, size in keys)


def _retype(node: ir.Node, which: int, dtype: ir.DataType, factor: float) -> None:
    size = int((width(operand(node, _PAST + which)) or 0) * factor)
    for value in (operand(node, _PAST + which), node.outputs[_PRESENT + which]):
        value.type = ir.TensorType(dtype)
        if value.shape is not None:
            value.shape = ir.Shape([*list(value.shape)[:-1], size])


def quantize_caches(model: ir.Model, name: str, scales: Mapping[str | None, np.ndarray] | None = None) -> None:
    """Takes [heads, size] scales for each present key and value. Without them the model serves only for its sizes."""
    bits, build = BITS[name], Builder(model, _PREFIX)
    for number, node in enumerate(cached_attention(model)):
        node.metadata_props[_FLOAT_TYPE] = (operand(node, _PAST).dtype or ir.DataType.FLOAT).name
        node.resize_inputs(max(len(node.inputs), _SCALES + 2))
        for which, present in enumerate(presents_of(node)):
            array = np.ones((1, 1)) if scales is None else scales[present.name]
            tensor = ir.Tensor(array[None, :, None].astype(np.float32))
            node.replace_input_with(_SCALES + which, build.initializer(f"{'kv'[which]}_scale{number}", tensor))
            _retype(node, which, ir.DataType.INT8 if bits == 8 else ir.DataType.UINT8, bits / 8)
        settings: dict[str, Any] = dict(zip(_ATTRIBUTES, ("PER_CHANNEL", "PER_CHANNEL", bits), strict=True))
        node.attributes.update({each.name: each for each in ir.convenience.convert_attributes(settings)})


def restore_float_caches(model: ir.Model) -> bool:
    """Undoes `quantize_caches`, and returns whether the model had that."""
    nodes = [node for node in model.graph if _FLOAT_TYPE in node.metadata_props]
    for node in nodes:
        dtype, bits = ir.DataType[node.metadata_props.pop(_FLOAT_TYPE)], attribute(node, "kv_cache_bit_width")
        for which in (0, 1):
            scale = operand(node, _SCALES + which)
            node.replace_input_with(_SCALES + which, None)
            del model.graph.initializers[scale.name or ""]
            _retype(node, which, dtype, 8 / bits)
        while node.inputs[-1] is None:
            node.resize_inputs(len(node.inputs) - 1)
        for key in _ATTRIBUTES:
            del node.attributes[key]
    return bool(nodes)
