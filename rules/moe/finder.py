"""Searches a model for MoE layers, and for whatever looks like one but is not."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import onnx_ir as ir

from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.naming import identify
from onnx_qmoe.rules.graph.nodes import Memos, nodes_of, op_of, operands, readers, remembering
from onnx_qmoe.rules.graph.plumbing import is_sort
from onnx_qmoe.rules.graph.products import PRODUCTS, Product, product_of
from onnx_qmoe.rules.graph.shapes import dims
from onnx_qmoe.rules.graph.weights import is_static
from onnx_qmoe.rules.moe.assembly import Member, anchors_of, decomposed_layer, fused_layer
from onnx_qmoe.rules.moe.combine import first_steps
from onnx_qmoe.rules.moe.cores import Core, core_ending_in, upstream
from onnx_qmoe.rules.moe.dispatch import Dispatch, dispatch_of
from onnx_qmoe.rules.moe.forms import RULES
from onnx_qmoe.rules.moe.forms.claim import Claim, Miss
from onnx_qmoe.rules.moe.layer import Finding, Refusal, RoutedAttention

_UNKNOWN_EXPERTS = Mismatch(
    "these weights are routed like experts, but do not form a product, an activation and a product",
    "leave them in float with --exclude",
)


def find(model: ir.Model, memos: Memos | None = None) -> list[Finding]:
    """Every finding, in the order in which the model runs. The nodes must be sorted."""
    with remembering(memos):
        nodes = nodes_of(model.graph)
        ops = list(zip(map(op_of, nodes), nodes, strict=True))
        findings = [_fused(node) for op, node in ops if op == "com.microsoft.MoE"]
        products = [product_of(node.outputs[0]) for op, node in ops if op in PRODUCTS and node.outputs]
        findings += _decomposed(list(filter(None, products)), any(op == "TopK" and is_sort(node) for op, node in ops))
        order = {node: position for position, node in enumerate(nodes)}
        return sorted(findings, key=lambda finding: order[finding.node])


def _refusal(mismatch: Mismatch, anchors: Iterable[ir.Value], node: ir.Node) -> Refusal:
    fields: dict[str, Any] = identify(anchors, node) | {"node": mismatch.node or node}
    return Refusal(**fields, reason=mismatch.reason, remedy=mismatch.remedy)


def _fused(node: ir.Node) -> Finding:
    try:
        return fused_layer(node)
    except Mismatch as mismatch:
        return _refusal(mismatch, filter(is_static, operands(node)[2:]), node)


def _claim(core: Core, dispatch: Dispatch) -> Claim | list[Miss]:
    """What the first form that matches says, or why none does."""
    misses = []
    for rule in RULES:
        answer = rule(core, dispatch)
        if isinstance(answer, Claim):
            return answer
        misses.append(answer)
    return misses


def _unknown_routing(misses: Iterable[Miss]) -> Mismatch:
    reasons = "; ".join(miss.reason for miss in misses)
    return Mismatch(
        f"these look like experts, but nothing shows that each token uses a fixed top k of them: {reasons}",
        "QMoE cannot express expert-choice, threshold or soft routing; leave the layer in float with --exclude",
    )


def _decomposed(products: Sequence[Product], reorders_rows: bool) -> Iterator[Finding]:
    groups: dict[tuple[ir.Value, ir.Value, object], list[Member]] = defaultdict(list)
    unclaimed: dict[ir.Value, list[Core]] = defaultdict(list)
    misses: dict[Core, list[Miss]] = {}
    cores = list(filter(None, map(core_ending_in, products)))
    first = {product for core in cores if core.activation for product in core.first_products}
    for core in cores:
        if core.activation is None and core.down.products[0] in first:
            continue
        dispatch = dispatch_of(core.up.products[0].data)
        claim = _claim(core, dispatch)
        if isinstance(claim, Claim):
            groups[dispatch.x, claim.choice, core.output.graph].append(Member(core, claim))
        elif core.activation or _is_stack(core.down.products[0]):
            unclaimed[dispatch.x].append(core)
            misses[core] = claim

    taken: set[Product] = set()
    for (x, _, _), members in groups.items():
        cores = [member.core for member in members]
        taken.update(product for core in cores for product in core.products)
        try:
            yield decomposed_layer(x, members)
        except Mismatch as mismatch:
            yield _refusal(mismatch, anchors_of(cores), cores[-1].down.products[-1].node)
    claimed_inputs = {x for x, _, _ in groups}
    for x, candidates in unclaimed.items():
        cores = _suspects(candidates, beside_a_layer=x in claimed_inputs)
        if cores:
            taken.update(product for core in cores for product in core.products)
            yield _refusal(_unknown_routing(misses[cores[0]]), anchors_of(cores), cores[-1].down.products[-1].node)
    yield from _routed_products([product for product in products if product not in taken], reorders_rows)


def _is_stack(product: Product) -> bool:
    shape = dims(product.weights.anchor) or ()
    return len(shape) > 2 and any(size != 1 for size in shape[:-2])


def _suspects(cores: list[Core], beside_a_layer: bool) -> list[Core]:
    """Of the unclaimed cores on one input, those that look like experts rather than plain or shared MLPs."""
    stacks = [core for core in cores if _is_stack(core.down.products[0]) and _is_stack(core.up.products[0])]
    if stacks:
        return stacks
    weighted = [
        core
        for core in cores
        if dispatch_of(core.up.products[0].data).origins or not all(map(is_static, first_steps(core.output)[0]))
    ]
    if len(weighted) < 2 + beside_a_layer:  # beside a layer, two gated MLPs are its shared experts
        return []
    return weighted


def _joined_with_its_like(product: Product) -> ir.Node | None:
    """The Concat that joins equal products on different rows, as sorted experts' are, however they were routed."""
    for node in readers(product.node.outputs[0]):
        if op_of(node) != "Concat" or len(node.inputs) < 3:
            continue
        members = list(filter(None, map(product_of, operands(node))))
        on_different_rows = len({member.data for member in members}) == len(node.inputs)
        if on_different_rows and len({dims(member.weights.anchor) for member in members}) == 1:
            return node
    return None


def _routed_products(products: Sequence[Product], reorders_rows: bool) -> Iterator[Finding]:
    """Leftover products whose rows or matrices are chosen at run time, grouped by what chooses them."""
    groups: dict[object, list[Product]] = defaultdict(list)
    for product in products:
        dispatch = dispatch_of(product.data)
        if product.weights.selector is not None and _is_stack(product):
            groups[product.weights.selector].append(product)
        elif dispatch.origins:
            origin = dispatch.origins[0]
            groups[dispatch.x if origin.op_type == "NonZero" else origin].append(product)
        elif reorders_rows and (joined := _joined_with_its_like(product)):
            groups[joined].append(product)
    for group in groups.values():
        anchors, node = [product.weights.anchor for product in group], group[-1].node
        if len(group) == 1 and not _is_stack(group[0]):
            continue
        if any(upstream(product.data)[1] for product in group):
            yield RoutedAttention(**identify(anchors, node))
        else:
            yield _refusal(_UNKNOWN_EXPERTS, anchors, node)
