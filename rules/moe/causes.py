"""Why something that looks like an MoE layer is none that QMoE can run, where its outline tells."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import integers, is_overridable, overridden
from onnx_qmoe.rules.graph.mismatch import KEEP_INSIDE, LEAVE_IN_FLOAT, Mismatch
from onnx_qmoe.rules.graph.nodes import (
    CUTS,
    GATHERS,
    SCATTERS,
    describe,
    nodes_of,
    op_of,
    op_set,
    operand,
    operands,
    producer_of,
    readers,
    subgraphs_of,
)
from onnx_qmoe.rules.graph.plumbing import INDEX_OPS, index_origins, only_moves, skip, through_moves
from onnx_qmoe.rules.graph.products import PRODUCTS, product_of
from onnx_qmoe.rules.graph.shapes import dims
from onnx_qmoe.rules.graph.weights import is_static
from onnx_qmoe.rules.moe.cores import Core, core_ending_in
from onnx_qmoe.rules.moe.dispatch import dispatch_of, token_mixer
from onnx_qmoe.rules.moe.lookalikes import Lookalike, blender_of
from onnx_qmoe.rules.moe.routers import expert_choice
from onnx_qmoe.rules.moe.traces import frozen_choice, frozen_tokens

_QUANTIZED_ACTIVATIONS = op_set(
    "QuantizeLinear DynamicQuantizeLinear MatMulInteger QLinearMatMul QGemm DynamicQuantizeMatMul MatMulIntegerToFloat"
)


def cause_of(found: Lookalike) -> Mismatch | None:
    return next(filter(None, (cause(found) for cause in _CAUSES)), None)


def unknown_cause(found: Lookalike) -> Mismatch:
    """What was seen, and where matching stopped."""
    cores = _cores(found)
    seen = (
        f"{describe(found.router)} routes among {found.classes} classes to {len(found.weights)} products with weights"
    )
    if not cores:
        node = list(found.weights)[-1]
        stop = f"{describe(node)} does not end a product, an activation that QMoE has and a product"
        return Mismatch(f"{seen}, but {stop}", LEAVE_IN_FLOAT, node)
    x = dispatch_of(cores[0].up.products[0].data).x
    candidates = [x.producer(), *readers(cores[0].output)]
    node = next((each for each in candidates if each and each in found.nodes), cores[0].down.products[0].node)
    stop = f"how {describe(node)} routes their rows"
    if node in readers(cores[0].output):
        stop = f"what {describe(node)} does to their outputs"
    return Mismatch(f"{seen}, but no rule knows {stop}", LEAVE_IN_FLOAT, node)


def _overridable_constant(found: Lookalike) -> Mismatch | None:
    for node in found.nodes:
        for value in filter(is_overridable, operands(node)):
            return overridden(value, node)
    return None


def _control_flow(found: Lookalike) -> Mismatch | None:
    for node in found.nodes:
        if any(inner in found.weights for graph in subgraphs_of(node) for inner in nodes_of(graph)):
            remedy = "export without torch.jit.script, from a plain Python loop over every expert that has no `if`"
            return Mismatch(f"its experts are inside {describe(node)}, apart from their router", remedy, node)
    return None


def _blended_weights(found: Lookalike) -> Mismatch | None:
    node = blender_of(found)
    if node is None:
        return None
    reason = f"{describe(node)} averages its experts' weights, and QMoE can only average their outputs"
    return Mismatch(reason, LEAVE_IN_FLOAT, node)


def _convolutions(found: Lookalike) -> Mismatch | None:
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


def _quantized_activations(found: Lookalike) -> Mismatch | None:
    for node in found.nodes:
        if node.op_type not in _QUANTIZED_ACTIVATIONS or is_static(operand(node, 0)):
            continue
        if node in found.weights or operand(node, 0).producer() in found.weights:
            reason = f"its experts' activations are quantized too, at {describe(node)}, and QMoE quantizes only weights"
            return Mismatch(reason, "start from the float export, or from one with only its weights quantized", node)
    return None


def _unknown_products(found: Lookalike) -> Mismatch | None:
    for node in found.weights:
        if node.op_type == "MatMulBnb4":
            remedy = "change the order: run OnnxQMoERewrite on the float model first, and OnnxBnb4Quantization after it"
            return Mismatch(
                "its experts are already NF4 or FP4, as MatMulBnb4 nodes, and QMoE has neither", remedy, node
            )
        if op_of(node) not in PRODUCTS:
            return Mismatch(
                f"its experts are {node.op_type} nodes, whose weights we cannot read",
                "start from the float export",
                node,
            )
    return None


def _frozen_tokens(found: Lookalike) -> Mismatch | None:
    for product in filter(None, (product_of(node.outputs[0]) for node in found.weights)):
        for node in dispatch_of(product.data).nodes:
            rows = integers(node.inputs[1]) if op_of(node) in GATHERS else None
            if rows is not None and len(rows) > 1 and rows != sorted(rows * 2)[: len(rows)]:
                return frozen_tokens(rows, node)
    return None


def _cores(found: Lookalike) -> list[Core]:
    products = filter(None, (product_of(node.outputs[0]) for node in found.weights))
    return [core for core in map(core_ending_in, products) if core and core.activation]


def _frozen_choice(found: Lookalike) -> Mismatch | None:
    return frozen_choice(found.nodes)


def _mixed_tokens(found: Lookalike) -> Mismatch | None:
    for core in _cores(found):
        node = token_mixer(dispatch_of(core.up.products[0].data))
        if node is not None and node in found.nodes:
            reason = f"{describe(node)} mixes the tokens before its experts see them, as Soft MoE does"
            return Mismatch(reason, f"QMoE runs experts on single tokens; {LEAVE_IN_FLOAT}", node)
    return None


def _scattered_rows(found: Lookalike) -> Mismatch | None:
    for core in _cores(found):
        rows = skip(lambda node: only_moves(node) or op_of(node) in CUTS | {"Gather"}, core.up.products[0].data, [])
        node = producer_of(rows, *SCATTERS)
        if node is not None and node in found.nodes:
            reason = f"{describe(node)} writes the tokens into buffers, and nothing shows that none replaces another"
            remedy = "loop over the experts instead, and apply any capacity to the router's weights, where it is kept"
            return Mismatch(reason, remedy, node)
    return None


def _unknown_index(found: Lookalike) -> Mismatch | None:
    for core in _cores(found):
        gather = producer_of(through_moves(dispatch_of(core.up.products[0].data).x, []), *GATHERS)
        node = None if gather is None else _stranger_behind(operand(gather, 1))
        if node is not None:
            reason = f"{describe(node)} computes which rows its experts take, and no rule knows that operator there"
            return Mismatch(reason, KEEP_INSIDE, node)
    return None


def _stranger_behind(index: ir.Value) -> ir.Node | None:
    """A node that is no index operator, though it works only on rows, sizes and literals."""
    pending, seen = [index], {index}
    while pending:
        value = pending.pop()
        node = value.producer()
        if node is None or index_origins(value) is not None or op_of(node) in ("TopK", "ArgMax"):
            continue
        if op_of(node) not in INDEX_OPS and all(index_origins(source) is not None for source in operands(node)):
            return node
        if not product_of(value):
            pending += [source for source in operands(node) if source not in seen]
            seen.update(pending)
    return None


def _low_rank_adapters(found: Lookalike) -> Mismatch | None:
    pairs = []
    for product in filter(None, (product_of(node.outputs[0]) for node in found.weights)):
        first = product_of(through_moves(product.data, []))
        if first and first.node in found.weights and first.node.op_type != "FusedGemm":
            pairs.append((first.node, product.node))
    if not pairs:
        return None
    names = " and ".join(map(describe, pairs[0]))
    if 2 * len(pairs) == len(found.weights):
        return Mismatch(f"its experts are two products with no activation, as {names} are", LEAVE_IN_FLOAT, pairs[0][1])
    remedy = "merge the adapters first, with PEFT's merge_and_unload(), and export again"
    return Mismatch(f"{names} are a low-rank branch in an expert, as unmerged LoRA is", remedy, pairs[0][1])


def _expert_choice(found: Lookalike) -> Mismatch | None:
    return expert_choice(found.nodes, found.classes)


def _normalization(found: Lookalike) -> Mismatch | None:
    for node in found.nodes:
        if ("Normalization" in node.op_type or node.op_type == "ReduceMean") and found.depths[node] == 1:
            return Mismatch(
                f"its experts normalise inside, at {describe(node)}, and QMoE's do not", LEAVE_IN_FLOAT, node
            )
    return None


def _not_two_layers(found: Lookalike) -> Mismatch | None:
    deepest = max(found.weights, key=found.depths.__getitem__)
    layers = found.depths[deepest]
    if found.is_linear:
        reason = f"its experts are one product each, such as {describe(deepest)}, and QMoE's are two"
        return Mismatch(reason, LEAVE_IN_FLOAT, deepest)
    if layers <= 2:
        return None
    reason = f"its experts have {layers} layers of weights, up to {describe(deepest)}, and QMoE's have two"
    return Mismatch(reason, LEAVE_IN_FLOAT, deepest)


_CAUSES: tuple[Callable[[Lookalike], Mismatch | None], ...] = (
    _overridable_constant,
    _control_flow,
    _blended_weights,
    _convolutions,
    _quantized_activations,
    _unknown_products,
    _frozen_tokens,
    _frozen_choice,
    _mixed_tokens,
    _expert_choice,
    _scattered_rows,
    _unknown_index,
    _low_rank_adapters,
    _not_two_layers,
    _normalization,
)
