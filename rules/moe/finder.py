"""Searches a model for MoE layers, and for whatever looks like one but is not."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.mismatch import LEAVE_IN_FLOAT, Mismatch
from onnx_qmoe.rules.graph.naming import identify
from onnx_qmoe.rules.graph.nodes import Memos, nodes_of, op_of, operands, readers, remembering
from onnx_qmoe.rules.graph.plumbing import is_sort
from onnx_qmoe.rules.graph.products import PRODUCTS, Product, product_of
from onnx_qmoe.rules.graph.shapes import dims, width
from onnx_qmoe.rules.graph.weights import is_static
from onnx_qmoe.rules.moe.assembly import anchors_of, decomposed_layer, fused_layer
from onnx_qmoe.rules.moe.causes import cause_of, unknown_cause
from onnx_qmoe.rules.moe.combine import first_steps
from onnx_qmoe.rules.moe.cores import Core, core_ending_in, upstream
from onnx_qmoe.rules.moe.dispatch import Dispatch, dispatch_of
from onnx_qmoe.rules.moe.forms import RULES
from onnx_qmoe.rules.moe.forms.claim import Claim, Miss
from onnx_qmoe.rules.moe.layer import Finding, MoeLayer, Refusal, RoutedAttention
from onnx_qmoe.rules.moe.lookalikes import CHOOSERS, Lookalike, lookalikes
from onnx_qmoe.rules.moe.roster import Member
from onnx_qmoe.rules.moe.routers import router_nodes
from onnx_qmoe.rules.moe.scalar_guards import remove_scalar_guards
from onnx_qmoe.rules.moe.unfusing import FusedSum, unfuse

_OLDEST_OPSET = 13
_OLDEST_READABLE_OPSET = 11  # before it, Slice, TopK and Clip have attributes for inputs
_UNKNOWN_EXPERTS = Mismatch(
    "these weights are routed like experts, but do not form a product, an activation and a product",
    "leave them in float with --exclude",
)


class _Failure(NamedTuple):
    """Products that look like experts, and why they are no layer."""

    mismatch: Mismatch
    products: list[Product]
    is_vague: bool = False  # no form claimed them, so the outline may tell more


def find(model: ir.Model, memos: Memos | None = None) -> list[Finding]:
    """Every finding, in the order in which the model runs. The nodes must be sorted.

    The graph stays as it is, unless the sum of a layer has to be taken out of another operator or an If.
    """
    opset = model.opset_imports.get("", 0)
    with remembering(memos):
        search = _Search(model, by_outline=opset < _OLDEST_READABLE_OPSET)
        if opset < _OLDEST_OPSET:
            return [_too_old(found, opset) for found in search.findings()]
        for node in dict.fromkeys(search.fused_sums):
            unfuse(node)
        if not search.fused_sums:
            findings = search.findings()
            if not any(isinstance(found, Refusal) for found in findings) or not remove_scalar_guards(model.graph):
                return findings
    if memos is not None:
        memos.clear()
    return find(model, memos)


def cause_behind(layer: MoeLayer) -> Mismatch | None:
    """For a match that fails its proof: what its outline shows, such as experts that no rule saw."""
    assert layer.node.graph is not None
    routers = [node for node in router_nodes([layer.routing.choice]) if op_of(node) in CHOOSERS]
    return next(map(cause_of, lookalikes(nodes_of(layer.node.graph), routers)), None)


class _Search:
    """`by_outline`: only look for what has the outline of a layer."""

    def __init__(self, model: ir.Model, by_outline: bool) -> None:
        self._by_outline = by_outline
        self._nodes = nodes_of(model.graph)
        self._by_op: dict[str, list[ir.Node]] = defaultdict(list)
        self._products: list[Product] = []
        for node in self._nodes:
            op = op_of(node)
            self._by_op[op].append(node)
            product = product_of(node.outputs[0]) if op in PRODUCTS and not by_outline else None
            if product is not None:
                self._products.append(product)
        self._layers: list[MoeLayer] = []
        self._failures: list[_Failure] = []
        self._unclaimed: dict[ir.Value, dict[Core, list[Miss]]] = defaultdict(dict)
        self._claimed: set[Product] = set()
        self.fused_sums: list[ir.Node] = []
        for x, members in self._groups():
            self._assemble(x, members)

    def _groups(self) -> Iterator[tuple[ir.Value, list[Member]]]:
        """The cores that share an input and a router."""
        groups: dict[tuple[ir.Value, ir.Value, object], list[Member]] = defaultdict(list)
        cores = list(filter(None, map(core_ending_in, self._products)))
        first = {product for core in cores if core.activation for product in core.first_products}
        for core in cores:
            if core.activation is None and core.down.products[0] in first:
                continue
            dispatch = dispatch_of(core.up.products[0].data)
            claim = _claim(core, dispatch)
            if isinstance(claim, Claim):
                groups[dispatch.x, claim.choice, core.output.graph].append(Member(core, dispatch, claim))
            elif core.activation or core.down.products[0].is_stack:
                self._unclaimed[dispatch.x][core] = claim
        for (x, _, _), members in groups.items():
            if not members[0].claim.soft or _has_a_core_for_each_weight(members):
                yield x, members
            else:
                miss = Miss("their weights are not one for each of them")
                self._unclaimed[x] |= {member.core: [miss] for member in members if member.core.activation}

    def _assemble(self, x: ir.Value, members: list[Member]) -> None:
        products = [product for member in members for product in member.core.products]
        self._claimed.update(products)
        try:
            self._layers.append(decomposed_layer(x, members))
        except Mismatch as mismatch:
            self._failures.append(_Failure(mismatch, products))
        except FusedSum as fused:
            self.fused_sums.append(fused.node)

    def findings(self) -> list[Finding]:
        taken = set(self._claimed)
        for misses in self._unclaimed.values():
            cores = _suspects(list(misses))
            if cores:
                products = [product for core in cores for product in core.products]
                self._failures.append(_Failure(_unknown_routing(misses[cores[0]]), products, is_vague=True))
                taken.update(products)
        findings: list[Finding] = [*self._layers, *map(_fused, self._by_op["com.microsoft.MoE"])]
        left = [product for product in self._products if product not in taken]
        attention = []
        for group in _routed_products(left, any(map(is_sort, self._by_op["TopK"]))):
            if any(upstream(product.data)[1] for product in group):
                attention += group
                findings.append(RoutedAttention(**identify(anchors_of(group), group[-1].node)))
            else:
                self._failures.append(_Failure(_UNKNOWN_EXPERTS, group, is_vague=True))
        findings += self._refusals({product.node for product in attention})
        order = {node: position for position, node in enumerate(self._nodes)}
        return sorted(findings, key=lambda finding: order[finding.node])

    def _refusals(self, attention: set[ir.Node]) -> Iterator[Refusal]:
        """One for each router that no layer explains, and one for each other failure."""
        explained = set(
            router_nodes(value for layer in self._layers for value in (layer.routing.choice, *layer.routing.values))
        )
        explained.update(*(layer.region.nodes for layer in self._layers if layer.region))
        choosers = [node for op in CHOOSERS for node in self._by_op[op] if node not in explained]
        spoken_for = attention.union(*(layer.region.products for layer in self._layers if layer.region))
        spoken_for.update(self._by_op["com.microsoft.MoE"], self._by_op["com.microsoft.QMoE"])
        failures = self._failures
        for found in lookalikes(self._nodes, [node for node in choosers if not is_sort(node)]):
            if not spoken_for.isdisjoint(found.nodes):
                continue
            own = [each for each in failures if any(product.node in found.weights for product in each.products)]
            if found.is_soft and self._layers and not own:  # more likely a gate, and no reason to hold the others up
                continue
            spoken_for.update(found.weights)
            failures = [each for each in failures if each not in own]
            yield _outline_only(found) if self._by_outline else _refusal_of(found, own)
        for mismatch, products, _ in failures:
            yield _refusal(mismatch, anchors_of(products), products[-1].node)


def _claim(core: Core, dispatch: Dispatch) -> Claim | list[Miss]:
    """What the first form that matches says, or why none does."""
    misses = []
    for rule in RULES:
        try:
            answer = rule(core, dispatch)
        except Mismatch as mismatch:
            answer = Miss(mismatch.reason, near=True)
        if isinstance(answer, Claim):
            return answer
        misses.append(answer)
    return misses


def _has_a_core_for_each_weight(members: Sequence[Member]) -> bool:
    """Whether soft weights are a router's, rather than the gates of one MLP."""
    core, _, claim = members[0]
    if claim.expert is None:
        if core.down.products[0].is_stack or len(core.down.products) > 1:
            return True
        return bool(core.terms) and claim.classes != width(core.down.products[0].data)  # else a gate for each unit
    return len(members) > 1 and (claim.classes or 0) - 1 <= len(members)


def _unknown_routing(misses: Sequence[Miss]) -> Mismatch:
    nearest = next((miss for miss in misses if miss.near), misses[-1])
    return Mismatch(
        f"these look like experts, but nothing shows that each token uses a fixed top k of them: {nearest.reason}",
        f"QMoE cannot express expert-choice routing, or slots that mix tokens; {LEAVE_IN_FLOAT}",
    )


def _outline_only(found: Lookalike) -> Refusal:
    return _refusal(_UNKNOWN_EXPERTS, found.weights.values(), found.router)


def _refusal_of(found: Lookalike, failures: Sequence[_Failure]) -> Refusal:
    cause, last = cause_of(found), list(found.weights)[-1]
    if cause is None and len(failures) == 1 and not failures[0].is_vague:
        return _refusal(failures[0].mismatch, anchors_of(failures[0].products), last)
    return _refusal(cause or unknown_cause(found), found.weights.values(), last)


def _refusal(mismatch: Mismatch, anchors: Iterable[ir.Value], node: ir.Node) -> Refusal:
    fields: dict[str, Any] = identify(anchors, node) | {"node": mismatch.node or node}
    return Refusal(**fields, reason=mismatch.reason, remedy=mismatch.remedy)


def _fused(node: ir.Node) -> Finding:
    try:
        return fused_layer(node)
    except Mismatch as mismatch:
        return _refusal(mismatch, filter(is_static, operands(node)[2:]), node)


def _suspects(cores: list[Core]) -> list[Core]:
    """Of the unclaimed cores on one input, those that look like experts rather than plain or shared MLPs."""
    stacks = [core for core in cores if core.down.products[0].is_stack and core.up.products[0].is_stack]
    on_some_rows = [core for core in cores if dispatch_of(core.up.products[0].data).origins]
    weighted = [core for core in cores if not all(is_static(term.value) for term in first_steps(core.output).terms)]
    if stacks:
        return stacks
    if len(on_some_rows) > 1:
        return on_some_rows
    return weighted if len(weighted) > 2 else []  # two may be gated MLPs, as shared experts are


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


def _routed_products(products: Sequence[Product], reorders_rows: bool) -> Iterator[list[Product]]:
    """Leftover products whose rows or matrices are chosen at run time, grouped by what chooses them."""
    groups: dict[object, list[Product]] = defaultdict(list)
    for product in products:
        dispatch = dispatch_of(product.data)
        if product.selector is not None and product.is_stack:
            groups[product.selector].append(product)
        elif dispatch.origins:
            origin = dispatch.origins[0]
            groups[dispatch.x if origin.op_type == "NonZero" else origin].append(product)
        elif reorders_rows and (joined := _joined_with_its_like(product)):
            groups[joined].append(product)
    return (group for group in groups.values() if len(group) > 1 or group[0].is_stack)


def _too_old(found: Finding, opset: int) -> Refusal:
    remedy = f"export with opset {_OLDEST_OPSET} or later, or convert the model with onnx.version_converter"
    return Refusal(found.name, found.aliases, found.node, found.weight_bytes, f"the model uses opset {opset}", remedy)
