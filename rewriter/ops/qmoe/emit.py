"""Writes a layer as one QMoE node and its glue."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from onnx_qmoe.cupy_kernels.scheme import Scheme
from onnx_qmoe.editing.builder import MICROSOFT, Builder
from onnx_qmoe.ops.qmoe.routing import NodePlan, route
from onnx_qmoe.targets.formats import Format

# The node's input for each array of fc1 and of fc2.
INPUTS = {"codes": (2, 5), "scales": (3, 6), "bias": (4, 7), "zero_points": (11, 12), "global_scales": (15, 16)}


def format_attributes(chosen: Format, scheme: Scheme) -> dict[str, Any]:
    attributes: dict[str, Any] = {"expert_weight_bits": scheme.bits} | (
        {"block_size": scheme.block} if scheme.block else {}
    )
    if scheme.grid == "int":
        return attributes | {"weights_prepacked": int(scheme.layout == "sm80")}
    k_packed = {"weights_prepacked": 1} if scheme.bits == 4 and scheme.layout == "raw" else {}
    return attributes | {"quant_type": chosen.quant_type} | k_packed


def emit(build: Builder, plan: NodePlan, tensors: Sequence[Mapping[str, ir.Value]]) -> ir.Value:
    layer, shape = plan.layer, plan.output_shape
    weights = {INPUTS[name][which]: value for which, each in enumerate(tensors) for name, value in each.items()}
    result_type = build.dtype(layer.y) or layer.dtype
    logits, total, total_rank = route(build, plan)

    # The operator takes [B, S, H] too, which saves reshaping there and back.
    known = build.dims(layer.x)
    fits = layer.region is None or (known is not None and len(known) in (2, 3) and known[-1] == layer.hidden)
    as_it_is = shape == 0 and fits and (total is None or total_rank == len(known or ()))
    rows = layer.x if as_it_is else build.reshape(layer.x, [-1, layer.hidden])
    if total is not None and not as_it_is and total_rank != 2:
        total = build.reshape(total, [-1, 1])
    if total is None and layer.routing.gain != 1:
        total = build.constant(layer.routing.gain, result_type)

    if total is not None and layer.routing.scales_input:
        rows, total = build.op("Mul", rows, build.cast(total, build.dtype(rows) or layer.dtype)), None
    result = _qmoe(build, plan, build.cast(rows, plan.dtype), logits, weights, len(known or ()) if as_it_is else 2)
    result = build.cast(result, result_type)
    if total is not None:
        result = build.op("Mul", result, build.cast(total, result_type))
    if total is not None and layer.fallback is not None:
        dropped = build.op("Equal", total, build.number(0), dtype=ir.DataType.BOOL)
        old = build.op("Reshape", build.cast(layer.fallback, result_type), build.op("Shape", result))
        result = build.op("Add", result, build.op("Mul", old, build.cast(dropped, result_type)))

    if isinstance(shape, int) and not as_it_is:
        like = list(layer.region.dims)[shape] if layer.region else layer.x
        result = build.op("Reshape", result, build.op("Shape", like))
    elif not isinstance(shape, int) and shape != (-1, layer.hidden):
        result = build.reshape(result, shape)
    for addend in layer.addends:
        result = build.op("Add", result, build.cast(addend, result_type))
    return result


def _qmoe(
    build: Builder, plan: NodePlan, rows: ir.Value, logits: ir.Value, weights: Mapping[int, ir.Value], rank: int
) -> ir.Value:
    hidden, padding = plan.layer.hidden, plan.hidden - plan.layer.hidden
    if padding and not rank:  # a fused node's input of undeclared rank
        flat = _qmoe(build, plan, build.reshape(rows, [-1, hidden]), logits, weights, 2)
        return build.op("Reshape", flat, build.op("Shape", rows))
    if padding:
        rows = build.op("Pad", rows, build.constant([0] * (2 * rank - 1) + [padding]))
    constants = [weights.get(index) for index in range(2, max(weights) + 1)]
    result = build.op("QMoE", rows, logits, *constants, domain=MICROSOFT, **plan.attributes)
    return build.op("Slice", result, *map(build.constant, ([0], [hidden], [-1]))) if padding else result
