"""Writes a layer as one QMoE node and its glue."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from onnx_qmoe.cupy_kernels.scheme import Scheme
from onnx_qmoe.editing.builder import MICROSOFT, Builder
from onnx_qmoe.ops.qmoe.routing import Glue, NodePlan, route
from onnx_qmoe.rules.moe.layer import MoeLayer
from onnx_qmoe.targets.formats import Format

# The node's input for each array of fc1 and of fc2.
INPUTS = {"codes": (2, 5), "scales": (3, 6), "bias": (4, 7), "zero_points": (11, 12), "global_scales": (15, 16)}


def format_attributes(chosen: Format, scheme: Scheme) -> dict[str, Any]:
    """Spell a format and its layout as QMoE's attributes."""
    attributes: dict[str, Any] = {"expert_weight_bits": scheme.bits}
    if scheme.block:
        attributes["block_size"] = scheme.block
    if not scheme.codec.is_integer:
        attributes["quant_type"] = chosen.quant_type
    return attributes | layout_attributes(scheme)


def layout_attributes(scheme: Scheme) -> dict[str, int]:
    """Mark a layout. `weights_prepacked=1` means SM80 for integers, but raw where the default is packed along N."""
    if scheme.codec.is_integer:
        return {"weights_prepacked": int(scheme.layout == "sm80")}
    if scheme.codec.packed_layout == "n-packed" and scheme.layout == "raw":
        return {"weights_prepacked": 1}
    return {}


def shape_source(layer: MoeLayer, index: int) -> ir.Value:
    """Return the value whose shape y has, given the index in a proof's `output_shape`."""
    if layer.region is None:
        return layer.x
    return list(layer.region.dims)[index]


def emit(build: Builder, plan: NodePlan, tensors: Sequence[Mapping[str, ir.Value]]) -> ir.Value:
    """Write the glue, the node and what follows it, and return the value that replaces y."""
    layer = plan.layer
    weights = {INPUTS[name][which]: value for which, each in enumerate(tensors) for name, value in each.items()}
    result_type = build.dtype(layer.y) or layer.dtype
    glue = route(build, plan)
    logits, total = glue.logits, glue.total

    keeps_shape = _takes_x_as_it_is(build, plan, glue)
    if keeps_shape:
        rows, rank = layer.x, len(build.dims(layer.x) or ())
    else:
        rows, rank = build.reshape(layer.x, [-1, layer.hidden]), 2
        if total is not None and glue.rank != 2:
            total = build.reshape(total, [-1, 1])
    if total is None and layer.routing.gain != 1:
        total = build.constant(layer.routing.gain, result_type)
    if total is not None and layer.routing.scales_input:
        rows, total = build.op("Mul", rows, build.cast(total, build.dtype(rows) or layer.dtype)), None

    result = build.cast(_qmoe(build, plan, build.cast(rows, plan.dtype), logits, weights, rank), result_type)
    if total is not None:
        result = _times_total(build, layer, result, total, result_type)
    if not keeps_shape:
        result = _in_output_shape(build, plan, result)
    for addend in layer.addends:
        result = build.op("Add", result, build.cast(addend, result_type))
    return result


def _takes_x_as_it_is(build: Builder, plan: NodePlan, glue: Glue) -> bool:
    """Whether x needs no reshaping there and back. The operator takes [B, S, H] as well as [T, H]."""
    known = build.dims(plan.layer.x) or ()
    if plan.output_shape != 0:
        return False
    if glue.total is not None and glue.rank != len(known):
        return False
    if plan.layer.region is None:  # a fused node took it as it is
        return True
    return len(known) in (2, 3) and known[-1] == plan.layer.hidden


def _times_total(build: Builder, layer: MoeLayer, result: ir.Value, total: ir.Value, dtype: ir.DataType) -> ir.Value:
    """Multiply by each token's total weight, and give a token that reached no expert the layer's fallback."""
    result = build.op("Mul", result, build.cast(total, dtype))
    if layer.fallback is None:
        return result
    dropped = build.op("Equal", total, build.number(0), dtype=ir.DataType.BOOL)
    fallback = build.op("Reshape", build.cast(layer.fallback, dtype), build.op("Shape", result))
    return build.op("Add", result, build.op("Mul", fallback, build.cast(dropped, dtype)))


def _in_output_shape(build: Builder, plan: NodePlan, rows: ir.Value) -> ir.Value:
    shape = plan.output_shape
    if isinstance(shape, int):
        return build.op("Reshape", rows, build.op("Shape", shape_source(plan.layer, shape)))
    if shape == (-1, plan.layer.hidden):
        return rows
    return build.reshape(rows, shape)


def _qmoe(
    build: Builder, plan: NodePlan, rows: ir.Value, logits: ir.Value, weights: Mapping[int, ir.Value], rank: int
) -> ir.Value:
    """Write the node, with a Pad before it and a Slice after it if H is padded."""
    hidden, padding = plan.layer.hidden, plan.hidden - plan.layer.hidden
    if padding and not rank:  # a fused node's input of undeclared rank
        flat = _qmoe(build, plan, build.reshape(rows, [-1, hidden]), logits, weights, 2)
        return build.op("Reshape", flat, build.op("Shape", rows))
    if padding:
        rows = build.op("Pad", rows, build.constant([0] * (2 * rank - 1) + [padding]))
    constants = [weights.get(index) for index in range(2, max(weights) + 1)]
    result = build.op("QMoE", rows, logits, *constants, domain=MICROSOFT, **plan.attributes)
    if not padding:
        return result
    return build.op("Slice", result, *map(build.constant, ([0], [hidden], [-1])))
