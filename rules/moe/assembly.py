"""Puts the cores that share an input and a router together as one MoeLayer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.mismatch import LEAVE_IN_FLOAT, Mismatch
from onnx_qmoe.rules.graph.naming import identify
from onnx_qmoe.rules.graph.nodes import FLOAT_TYPES, describe, operand, operands
from onnx_qmoe.rules.graph.products import Operand
from onnx_qmoe.rules.graph.shapes import dtype_of
from onnx_qmoe.rules.moe.combine import combine_of
from onnx_qmoe.rules.moe.cores import Core
from onnx_qmoe.rules.moe.dispatch import dispatch_of
from onnx_qmoe.rules.moe.forms import fused
from onnx_qmoe.rules.moe.forms.claim import Claim
from onnx_qmoe.rules.moe.layer import Activation, Expert, MoeLayer
from onnx_qmoe.rules.moe.masks import weighting_of
from onnx_qmoe.rules.moe.region import region_of
from onnx_qmoe.rules.moe.routers import router_width, routing_of

_EXPORT_EVERY_EXPERT = (
    "a trace keeps only the experts that its example visits; export again with `mobius build`, with "
    "transformers.exporters.OnnxExporter, or with an example long enough to reach every expert"
)


class Member(NamedTuple):
    core: Core
    claim: Claim


def anchors_of(cores: Iterable[Core]) -> list[ir.Value]:
    return [product.weights.anchor for core in cores for product in core.products]


def fused_layer(node: ir.Node) -> MoeLayer:
    experts, activation = fused.experts_of(node)
    routing = fused.routing_of(node)
    if not 0 < routing.k <= len(experts):
        raise Mismatch(f"it takes {routing.k} of {len(experts)} experts", "correct its attribute k", node)
    _check_alike(experts, node)
    return MoeLayer(
        **identify(operands(node)[2:], node),
        form="fused-moe",
        x=operand(node, 0),
        y=node.outputs[0],
        routing=routing,
        experts=tuple(experts),
        activation=activation,
        dtype=_compute_type(operand(node, 2), node),
    )


def decomposed_layer(x: ir.Value, members: Sequence[Member]) -> MoeLayer:
    cores, claim = [member.core for member in members], members[0].claim
    if claim.flaw:
        raise Mismatch(*claim.flaw, cores[0].up.products[0].node)
    activation = _common_activation(cores)
    experts = _in_order(members)
    _check_alike(experts, cores[0].down.products[0].node)
    products = {product.node: product for core in cores for product in core.products}
    dispatches = [dispatch_of(product.data) for core in cores for product in core.first_products]
    combine = combine_of([core.output for core in cores])
    last = combine.nodes[-1]

    input_factors = list(dict.fromkeys(factor for dispatch in dispatches for factor in dispatch.factors))
    weightings = [weighting_of(factor) for factor in (*input_factors, *combine.factors)]
    weights = list(dict.fromkeys(value for weighting in weightings for value in weighting.weights))
    if len(weights) > 1:
        reason = f"its experts are weighted by '{weights[0].name}' and also by '{weights[1].name}'"
        raise Mismatch(reason, "multiply the factors together in the router", weights[1].producer() or last)
    scales_input = any(weighting_of(factor).weights for factor in input_factors)
    routing = routing_of(claim.choice, claim.kind, next(iter(weights), None), len(experts), scales_input)

    dispatched = {node for dispatch in dispatches for node in dispatch.nodes}
    named = {*products, *combine.nodes, *dispatched}
    named.update(*(each.core.nodes + each.claim.nodes for each in members), *(each.nodes for each in weightings))
    fed: dict[tuple[ir.Node, int], Operand] = {(n, 1 - p.data_index): p.weights for n, p in products.items()}
    for projection in (projection for core in cores for projection in core.projections):
        fed.update({(bias.node, bias.slot): bias.operand for bias in projection.biases})
    outer_terms = [term for term in combine.addends if term.producer() not in dispatched]
    carriers = [x, *weights, *outer_terms]
    if routing.kind == "mask":
        carriers.append(routing.choice)
    inputs = list(dict.fromkeys([x, routing.choice, *carriers]))
    cuts = {node for core in cores if core.up.rows is not None for node in core.nodes if node.op_type == "Slice"}
    return MoeLayer(
        **identify(anchors_of(cores), last),
        form=claim.form,
        x=x,
        y=combine.y,
        routing=routing,
        experts=tuple(experts),
        activation=activation,
        dtype=_compute_type(cores[0].up.products[0].weights.anchor, last),
        addends=tuple(combine.addends),
        region=region_of(combine.y, inputs, carriers, named, products, fed, cuts),
    )


def _compute_type(weights: ir.Value, node: ir.Node) -> ir.DataType:
    dtype = dtype_of(weights)
    if dtype is None or dtype not in FLOAT_TYPES - {ir.DataType.DOUBLE}:
        raise Mismatch(f"its experts compute in {dtype}", "export in float32, float16 or bfloat16", node)
    return dtype


def _common_activation(cores: Sequence[Core]) -> Activation:
    usual = Counter(core.activation for core in cores).most_common(1)[0][0]
    for core in cores:
        node = core.hidden.producer() or core.down.products[0].node
        if core.activation is None:
            reason = f"what ends in {describe(node)} is not an activation that QMoE has"
            raise Mismatch(reason, LEAVE_IN_FLOAT, node)
        if usual is not None and core.activation != usual:
            raise Mismatch(f"the activation at {describe(node)} differs from the other experts'", LEAVE_IN_FLOAT, node)
    assert usual is not None
    return usual


def _in_order(members: Sequence[Member]) -> list[Expert]:
    numbered = [
        (index + (claim.expert or 0), expert) for core, claim in members for index, expert in enumerate(core.experts())
    ]
    by_number, claim = dict(numbered), members[0].claim
    node = members[0].core.down.products[0].node
    if len(by_number) < len(numbered):
        twice = Counter(number for number, _ in numbered).most_common(1)[0][0]
        raise Mismatch(f"several branches are routed as expert {twice}", LEAVE_IN_FLOAT, node)
    count = router_width(claim.choice, claim.kind) or claim.depth or max(by_number) + 1
    if sorted(by_number) != list(range(count)):
        reason = f"the router chooses among {count} experts, but the graph holds {len(by_number)}"
        missing = [str(number) for number in range(count) if number not in by_number]
        if not missing:
            raise Mismatch(reason, LEAVE_IN_FLOAT, node)
        listed = ", ".join(missing[:8]) + (", ..." if len(missing) > 8 else "")
        raise Mismatch(f"{reason} (missing: {listed})", _EXPORT_EVERY_EXPERT, node)
    return [by_number[number] for number in range(count)]


def _check_alike(experts: Sequence[Expert], node: ir.Node) -> None:
    inner, outer = experts[0].up.shape
    for number, expert in enumerate(experts):
        shapes = [linear.shape for linear in expert.linears]
        if shapes != [(inner, outer)] * (len(shapes) - 1) + [(outer, inner)] or not inner * outer:
            reason = f"expert {number}'s matrices are {shapes}; QMoE needs [I, H] and [H, I], the same for every expert"
            raise Mismatch(reason, LEAVE_IN_FLOAT, node)
