"""The shortest exact glue from a model's own router to QMoE.

QMoE takes the top k of some logits and mixes by their softmax; nothing else works on every provider.
So the glue gives it `log(weight)` for the chosen experts and a floor for the rest, and multiplies the
result by each token's total weight.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_qmoe.editing.builder import Builder, unused_prefix
from onnx_qmoe.editing.copying import live_nodes, remove_made_dead
from onnx_qmoe.ops.qmoe.mixing import MixingWriter
from onnx_qmoe.rules.graph.nodes import attribute, nodes_of, op_of, operand
from onnx_qmoe.rules.moe.layer import MoeLayer
from onnx_qmoe.rules.moe.routing import Routing
from onnx_qmoe.targets.target import Target

FLOAT, FLOAT16, BFLOAT16 = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16
FLOOR = -1e4  # fits float16, and its exponential is 0


class NodePlan(NamedTuple):
    layer: MoeLayer
    wraps: bool  # this and the next two are the proof's
    by_sequence: bool
    output_shape: tuple[int, ...] | int
    target: Target
    dtype: ir.DataType
    hidden: int  # padded
    attributes: dict[str, Any]


class Glue(NamedTuple):
    logits: ir.Value  # [T, E], in the node's type
    total: ir.Value | None  # [.., 1]: each token's total weight, unless that is always the routing's `gain`
    rank: int = 2  # of `total`


def route(build: Builder, plan: NodePlan) -> Glue:
    """Write the logits that make QMoE choose and mix experts as the layer's router does."""
    routing = plan.layer.routing
    if routing.kind == "logits":
        return _from_logits(build, plan)
    scores, weights = routing.scores, routing.weights
    if plan.by_sequence or scores is None or weights is None or not _has_slots(build, routing, weights):
        return _from_matrix(build, MixingWriter(build, plan.layer, plan.wraps, plan.by_sequence).matrix(), plan.dtype)
    total = None
    if not routing.normalized:
        total = build.sum(weights)
    if routing.logits is not None and _keeps_the_choice(build.dtype(routing.logits), plan):
        logits = build.reshape(routing.logits, [-1, len(plan.layer.experts)])
    else:
        logits = _scatter(build, plan, scores, routing.choice, _before_normalizing(build, plan, weights))
    return Glue(build.cast(logits, plan.dtype), total, len(build.dims(weights) or ()))


def _before_normalizing(build: Builder, plan: NodePlan, weights: ir.Value) -> ir.Value:
    """Skip the router's own normalising where that is safe, since QMoE normalises anyway."""
    routing = plan.layer.routing
    if plan.dtype == BFLOAT16:  # too coarse for the larger logarithms of unnormalised weights
        return weights
    if routing.normalized and routing.shares is not None and _has_slots(build, routing, routing.shares):
        return routing.shares
    return weights


def _keeps_the_choice(dtype: ir.DataType | None, plan: NodePlan) -> bool:
    """Whether QMoE picks the same experts from logits of this type as the model does."""
    if plan.layer.routing.kind == "logits":
        return plan.dtype in (dtype, FLOAT)
    # Rounded or clamped logits tie, and a provider may break ties the other way from TopK.
    return dtype == plan.dtype and all(provider.breaks_ties_as_top_k for provider in plan.target.providers)


def _has_slots(build: Builder, routing: Routing, weights: ir.Value) -> bool:
    """Whether the weights are laid out as the ids are."""
    ids, known = build.dims(routing.choice), build.dims(weights)
    return bool(ids and known and len(ids) == len(known) and known[-1] == routing.k)


def _scatter(build: Builder, plan: NodePlan, scores: ir.Value, ids: ir.Value, weights: ir.Value) -> ir.Value:
    """Write [T, E] logits that are log(weights) at the ids, and the floor elsewhere."""
    experts = len(plan.layer.experts)
    # A float16 Log that is computed in float32 gives the same logits without two casts.
    widens = all(provider.widens_log for provider in plan.target.providers)
    dtype = FLOAT
    if widens and build.dtype(weights) == plan.dtype == FLOAT16:
        dtype = FLOAT16
    logs = build.op("Log", build.cast(weights, dtype))
    if 2 * plan.layer.routing.k > experts:  # otherwise k finite logits remain even if every weight is 0
        logs = build.op("Max", logs, build.constant(FLOOR, dtype))
    logits = build.op("ScatterElements", _floor_like(build, scores, dtype, plan.target), ids, logs, axis=-1)
    if len(build.dims(scores) or ()) == 2:
        return logits
    return build.reshape(logits, [-1, experts])


def _floor_like(build: Builder, scores: ir.Value, dtype: ir.DataType, target: Target) -> ir.Value:
    """Write the floor in the scores' shape. It cannot start from `scores * 0`, since scores may be -inf."""
    if all(provider.has_constant_of_shape for provider in target.providers):
        floors = ir.tensor(np.array([FLOOR], dtype.numpy()))
        return build.op("ConstantOfShape", build.op("Shape", scores), dtype=dtype, value=floors)
    floor = build.constant(FLOOR, dtype)
    return build.op("Clip", build.cast(scores, dtype), floor, floor)


def retarget_glue(model: ir.Model, target: Target) -> None:
    """Write the floor again, in glue that was written for a provider with ConstantOfShape."""
    if all(provider.has_constant_of_shape for provider in target.providers):
        return
    build, were_live = Builder(model, unused_prefix(model, "qmoe")), live_nodes(model)
    for node in [node for node in nodes_of(model.graph) if op_of(node) == "ConstantOfShape"]:
        floors, shape = attribute(node, "value"), operand(node, 0).producer()
        if shape is None or op_of(shape) != "Shape" or shape.attributes:
            continue
        is_scattered_into = [op_of(user) for user in node.outputs[0].consumers()] == ["ScatterElements"]
        if is_scattered_into and floors is not None and floors.numpy().item() == FLOOR:
            build.replace(node.outputs[0], _floor_like(build, operand(shape, 0), floors.dtype, target))
    remove_made_dead(model, were_live)


def _from_logits(build: Builder, plan: NodePlan) -> Glue:
    """Write the glue for a fused node, whose logits are [T, E] already."""
    routing = plan.layer.routing
    logits, total = routing.choice, None
    as_they_are = _keeps_the_choice(build.dtype(logits), plan)
    if not (as_they_are and routing.normalized):
        wide = build.cast(logits, FLOAT)
        top, ids = build.ops("TopK", wide, build.constant([routing.k]), outputs=2, axis=-1)
        if not routing.normalized:
            total = build.sum(build.op("GatherElements", build.op("Softmax", wide, axis=-1), ids, axis=-1))
        if not as_they_are:  # rounding them first would pick other experts for some tokens
            logits = _scatter(build, plan, logits, ids, build.op("Softmax", top, axis=-1))
    return Glue(build.cast(logits, plan.dtype), total)


def _from_matrix(build: Builder, mixing: ir.Value, dtype: ir.DataType) -> Glue:
    """Write the glue for any router, from its [T, E] weights."""
    total = build.sum(mixing)
    shares = build.op("Div", mixing, build.op("Max", total, build.number(1e-30)))
    return Glue(build.cast(build.op("Max", build.op("Log", shares), build.number(FLOOR)), dtype), total)
