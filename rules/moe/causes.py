"""Why something that looks like an MoE layer is none that QMoE can run, where its outline tells."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import integers, is_overridable, overridden
from onnx_qmoe.rules.graph.linears import linear_of
from onnx_qmoe.rules.graph.mismatch import KEEP_INSIDE, LEAVE_IN_FLOAT, Mismatch
from onnx_qmoe.rules.graph.nodes import (
    describe,
    nodes_behind,
    nodes_of,
    op_of,
    operand,
    operands,
    producer_of,
    readers,
    skip,
    subgraphs_of,
)
from onnx_qmoe.rules.graph.operators import CUTS, GATHERS, INDEX_OPS, LINEAR_OPS, SCATTERS, op_set
from onnx_qmoe.rules.graph.shapes import dims
from onnx_qmoe.rules.graph.weights import is_static
from onnx_qmoe.rules.moe.dispatch import dispatch_of, token_mixer
from onnx_qmoe.rules.moe.mlps import ExpertMlp, mlp_ending_in
from onnx_qmoe.rules.moe.near_misses import NearMiss, blender_of
from onnx_qmoe.rules.moe.routers import expert_choice
from onnx_qmoe.rules.moe.traces import frozen, frozen_choice, listing
from onnx_qmoe.rules.normalize.moves import only_moves, through_moves
from onnx_qmoe.rules.normalize.row_indices import index_origins

_QUANTIZED_ACTIVATIONS = op_set(
    "QuantizeLinear DynamicQuantizeLinear MatMulInteger QLinearMatMul QGemm DynamicQuantizeMatMul MatMulIntegerToFloat"
)


def cause_of(found: NearMiss) -> Mismatch | None:
    """The first of the known causes that applies."""
    for cause in _CAUSES:
        mismatch = cause(found)
        if mismatch is not None:
            return mismatch
    return None


def unknown_cause(found: NearMiss) -> Mismatch:
    """Say what was seen, and where matching stopped."""
    node, problem = _where_matching_stopped(found)
    seen = f"routes among {found.classes} classes to {len(found.weights)} products with weights"
    return Mismatch(f"{describe(found.router)} {seen}, but {problem}", LEAVE_IN_FLOAT, node)


def _where_matching_stopped(found: NearMiss) -> tuple[ir.Node, str]:
    mlps = _mlps(found)
    if not mlps:
        node = list(found.weights)[-1]
        return node, f"{describe(node)} does not end a product, an activation that QMoE has and a product"
    router = mlps[0].dispatch.x.producer()
    users = [node for node in readers(mlps[0].output) if node in found.nodes]
    if router is None or router not in found.nodes:
        if users:
            return users[0], f"no rule knows what {describe(users[0])} does to their outputs"
        router = mlps[0].down.first.node
    return router, f"no rule knows how {describe(router)} routes their rows"


def _mlps(found: NearMiss) -> list[ExpertMlp]:
    return list(filter(None, map(mlp_ending_in, found.linear_ops)))


def _overridable_constant(found: NearMiss) -> Mismatch | None:
    for node in found.nodes:
        for value in filter(is_overridable, operands(node)):
            return overridden(value, node)
    return None


def _control_flow(found: NearMiss) -> Mismatch | None:
    for node in found.nodes:
        if any(inner in found.weights for graph in subgraphs_of(node) for inner in nodes_of(graph)):
            remedy = "export without torch.jit.script, from a plain Python loop over every expert that has no `if`"
            return Mismatch(f"its experts are inside {describe(node)}, apart from their router", remedy, node)
    return None


def _blended_weights(found: NearMiss) -> Mismatch | None:
    node = blender_of(found)
    if node is None:
        return None
    reason = f"{describe(node)} averages its experts' weights, and QMoE can only average their outputs"
    return Mismatch(reason, LEAVE_IN_FLOAT, node)


def _convolutions(found: NearMiss) -> Mismatch | None:
    kernels = {node: (dims(anchor) or ())[2:] for node, anchor in found.weights.items() if "Conv" in node.op_type}
    for node, kernel in kernels.items():
        if set(kernel) != {1}:
            size = "x".join(map(str, kernel))
            reason = f"its experts are convolutions of size {size}, which mix neighbouring positions; QMoE cannot"
            return Mismatch(reason, LEAVE_IN_FLOAT, node)
    for node in kernels:
        remedy = "write them and their router as nn.Linear on the input with its channels moved last, and export again"
        return Mismatch("its experts are 1x1 convolutions, with the channels first", remedy, node)
    return None


def _quantized_activations(found: NearMiss) -> Mismatch | None:
    for node in found.nodes:
        if node.op_type not in _QUANTIZED_ACTIVATIONS or is_static(operand(node, 0)):
            continue
        if node in found.weights or operand(node, 0).producer() in found.weights:
            reason = f"its experts' activations are quantized too, at {describe(node)}, and QMoE quantizes only weights"
            return Mismatch(reason, "start from the float export, or from one with only its weights quantized", node)
    return None


def _unreadable_weights(found: NearMiss) -> Mismatch | None:
    for node in found.weights:
        if node.op_type == "MatMulBnb4":
            reason = "its experts are already NF4 or FP4, as MatMulBnb4 nodes, and QMoE has neither"
            remedy = "change the order: run OnnxQMoERewrite on the float model first, and OnnxBnb4Quantization after it"
            return Mismatch(reason, remedy, node)
        if op_of(node) not in LINEAR_OPS:
            reason = f"its experts are {node.op_type} nodes, whose weights we cannot read"
            return Mismatch(reason, "start from the float export", node)
    return None


def _frozen_tokens(found: NearMiss) -> Mismatch | None:
    gathers = [node for linear in found.linear_ops for node in dispatch_of(linear.data).nodes if op_of(node) in GATHERS]
    for node in gathers:
        rows = integers(node.inputs[1]) or []
        if len(rows) > 1 and rows != sorted(rows * 2)[: len(rows)]:
            evidence = f"{describe(node)} always takes the rows {listing(rows)}"
            return frozen("which tokens each expert gets", evidence, node)
    return None


def _mixed_tokens(found: NearMiss) -> Mismatch | None:
    for mlp in _mlps(found):
        node = token_mixer(mlp.dispatch)
        if node is not None and node in found.nodes:
            reason = f"{describe(node)} mixes the tokens before its experts see them, as Soft MoE does"
            return Mismatch(reason, f"QMoE runs experts on single tokens; {LEAVE_IN_FLOAT}", node)
    return None


def _scattered_rows(found: NearMiss) -> Mismatch | None:
    for mlp in _mlps(found):
        rows = skip(lambda node: only_moves(node) or op_of(node) in CUTS | {"Gather"}, mlp.up.first.data)
        node = producer_of(rows, *SCATTERS)
        if node is not None and node in found.nodes:
            reason = f"{describe(node)} writes the tokens into buffers, and nothing shows that none replaces another"
            remedy = "loop over the experts instead, and apply any capacity to the router's weights, where it is kept"
            return Mismatch(reason, remedy, node)
    return None


def _unknown_index(found: NearMiss) -> Mismatch | None:
    gathers = [producer_of(through_moves(mlp.dispatch.x), *GATHERS) for mlp in _mlps(found)]
    indices = [operand(gather, 1) for gather in reversed(gathers) if gather is not None]
    for node in nodes_behind(indices, _may_hide_an_index):
        works_on_indices = all(index_origins(source) is not None for source in operands(node))
        if _may_hide_an_index(node) and op_of(node) not in INDEX_OPS and works_on_indices:
            reason = f"{describe(node)} computes which rows its experts take, and no rule knows that operator there"
            return Mismatch(reason, KEEP_INSIDE, node)
    return None


def _may_hide_an_index(node: ir.Node) -> bool:
    """Whether the node's result is neither a known index nor a router's."""
    result = node.outputs[0]
    return index_origins(result) is None and op_of(node) not in ("TopK", "ArgMax") and not linear_of(result)


def _low_rank_adapters(found: NearMiss) -> Mismatch | None:
    pairs = []
    for linear in found.linear_ops:
        first = linear_of(through_moves(linear.data))
        if first and first.node in found.weights and first.node.op_type != "FusedGemm":
            pairs.append((first.node, linear.node))
    if not pairs:
        return None
    names = " and ".join(map(describe, pairs[0]))
    if 2 * len(pairs) == len(found.weights):
        return Mismatch(f"its experts are two products with no activation, as {names} are", LEAVE_IN_FLOAT, pairs[0][1])
    remedy = "merge the adapters first, with PEFT's merge_and_unload(), and export again"
    return Mismatch(f"{names} are a low-rank branch in an expert, as unmerged LoRA is", remedy, pairs[0][1])


def _normalization(found: NearMiss) -> Mismatch | None:
    for node in found.nodes:
        if ("Normalization" in node.op_type or node.op_type == "ReduceMean") and found.depths[node] == 1:
            reason = f"its experts normalise inside, at {describe(node)}, and QMoE's do not"
            return Mismatch(reason, LEAVE_IN_FLOAT, node)
    return None


def _not_two_layers(found: NearMiss) -> Mismatch | None:
    deepest = max(found.weights, key=found.depths.__getitem__)
    layers = found.depths[deepest]
    if found.is_linear:
        reason = f"its experts are one product each, such as {describe(deepest)}, and QMoE's are two"
        return Mismatch(reason, LEAVE_IN_FLOAT, deepest)
    if layers <= 2:
        return None
    reason = f"its experts have {layers} layers of weights, up to {describe(deepest)}, and QMoE's have two"
    return Mismatch(reason, LEAVE_IN_FLOAT, deepest)


_CAUSES: tuple[Callable[[NearMiss], Mismatch | None], ...] = (
    _overridable_constant,
    _control_flow,
    _blended_weights,
    _convolutions,
    _quantized_activations,
    _unreadable_weights,
    _frozen_tokens,
    lambda found: frozen_choice(found.nodes),
    _mixed_tokens,
    lambda found: expert_choice(found.nodes, found.classes),
    _scattered_rows,
    _unknown_index,
    _low_rank_adapters,
    _not_two_layers,
    _normalization,
)
