"""Searches a model for MoE layers, and for whatever looks like one but is not."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.linears import LinearOp, linear_of
from onnx_qmoe.rules.graph.mismatch import LEAVE_IN_FLOAT, Mismatch
from onnx_qmoe.rules.graph.naming import identify
from onnx_qmoe.rules.graph.nodes import nodes_of, op_of, operands, readers
from onnx_qmoe.rules.graph.operators import LINEAR_OPS
from onnx_qmoe.rules.graph.shapes import dims, width
from onnx_qmoe.rules.graph.walks import Memos, remembering
from onnx_qmoe.rules.graph.weights import is_static
from onnx_qmoe.rules.moe.assembly import anchors_of, decomposed_layer, fused_layer
from onnx_qmoe.rules.moe.causes import cause_of, unknown_cause
from onnx_qmoe.rules.moe.dispatch import dispatch_of
from onnx_qmoe.rules.moe.expert_order import Member
from onnx_qmoe.rules.moe.forms import FORMS
from onnx_qmoe.rules.moe.forms.match import Match, Miss
from onnx_qmoe.rules.moe.layer import Finding, MoeLayer, Refusal, RoutedAttention
from onnx_qmoe.rules.moe.mlps import ExpertMlp, follows_an_attention, mlps_among
from onnx_qmoe.rules.moe.near_misses import CHOOSERS, NearMiss, near_misses
from onnx_qmoe.rules.moe.routers import router_nodes
from onnx_qmoe.rules.moe.scalar_guards import remove_scalar_guards
from onnx_qmoe.rules.moe.unfusing import FusedSum, unfuse
from onnx_qmoe.rules.normalize.row_indices import is_sort

_OLDEST_OPSET = 13
_OLDEST_READABLE_OPSET = 11  # before it, Slice, TopK and Clip have attributes for inputs
_UNKNOWN_EXPERTS = Mismatch(
    "these weights are routed like experts, but do not form a product, an activation and a product",
    "leave them in float with --exclude",
)


class _Failure(NamedTuple):
    """Linear operators that look like experts, and why they are no layer."""

    mismatch: Mismatch
    linear_ops: list[LinearOp]
    is_vague: bool = False  # no form matched them, so the outline may tell more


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
    """Explain a failed proof by what the outline of the layer shows, such as experts that no rule saw."""
    assert layer.node.graph is not None
    routers = [node for node in router_nodes([layer.routing.choice]) if op_of(node) in CHOOSERS]
    return next(map(cause_of, near_misses(nodes_of(layer.node.graph), routers)), None)


class _Search:
    """One pass over a model. With `by_outline` it matches nothing, and only looks for near misses."""

    def __init__(self, model: ir.Model, by_outline: bool) -> None:
        self._by_outline = by_outline
        self._nodes = nodes_of(model.graph)
        self._by_op: dict[str, list[ir.Node]] = defaultdict(list)
        for node in self._nodes:
            self._by_op[op_of(node)].append(node)
        self._order = {node: position for position, node in enumerate(self._nodes)}
        self._linear_ops: list[LinearOp] = []
        if not by_outline:
            nodes = sorted((node for op in LINEAR_OPS for node in self._by_op[op]), key=self._order.__getitem__)
            self._linear_ops = list(filter(None, (linear_of(node.outputs[0]) for node in nodes)))
        self._layers: list[MoeLayer] = []
        self._failures: list[_Failure] = []
        self._unmatched: dict[ir.Value, dict[ExpertMlp, list[Miss]]] = defaultdict(dict)
        self._matched: set[LinearOp] = set()
        self.fused_sums: list[ir.Node] = []
        for x, members in self._groups():
            self._assemble(x, members)

    def _groups(self) -> Iterator[tuple[ir.Value, list[Member]]]:
        """Group the MLPs that share an input and a router."""
        groups: dict[tuple[ir.Value, ir.Value, object], list[Member]] = defaultdict(list)
        for mlp in mlps_among(self._linear_ops):
            match = _match_form(mlp)
            if isinstance(match, Match):
                groups[mlp.dispatch.x, match.choice, mlp.output.graph].append(Member(mlp, match))
            elif mlp.activation or mlp.down.first.is_stack:
                self._unmatched[mlp.dispatch.x][mlp] = match
        for (x, _, _), members in groups.items():
            [(first, _), *others] = members
            if (
                not others
                and first.activation is None
                and len(first.down.linear_ops) == 1
                and not first.down.first.is_stack
            ):
                continue  # two linear layers with anything between them
            if not members[0].match.soft or _has_an_mlp_for_each_weight(members):
                yield x, members
            else:
                miss = Miss("their weights are not one for each of them")
                self._unmatched[x] |= {member.mlp: [miss] for member in members if member.mlp.activation}

    def _assemble(self, x: ir.Value, members: list[Member]) -> None:
        linear_ops = [linear for member in members for linear in member.mlp.linear_ops]
        self._matched.update(linear_ops)
        try:
            self._layers.append(decomposed_layer(x, members))
        except Mismatch as mismatch:
            self._failures.append(_Failure(mismatch, linear_ops))
        except FusedSum as fused:
            self.fused_sums.append(fused.node)

    def findings(self) -> list[Finding]:
        taken = set(self._matched)
        for misses in self._unmatched.values():
            mlps = _suspects(list(misses))
            if mlps:
                linear_ops = [linear for mlp in mlps for linear in mlp.linear_ops]
                self._failures.append(_Failure(_unknown_routing(misses[mlps[0]]), linear_ops, is_vague=True))
                taken.update(linear_ops)
        findings: list[Finding] = [*self._layers, *map(_fused, self._by_op["com.microsoft.MoE"])]
        left = [linear for linear in self._linear_ops if linear not in taken]
        attention = []
        for group in _routed_linear_ops(left, any(map(is_sort, self._by_op["TopK"]))):
            if any(follows_an_attention(linear.data) for linear in group):
                attention += group
                findings.append(RoutedAttention(**identify(anchors_of(group), group[-1].node)))
            else:
                self._failures.append(_Failure(_UNKNOWN_EXPERTS, group, is_vague=True))
        findings += self._refusals({linear.node for linear in attention})
        return sorted(findings, key=lambda finding: self._order[finding.node])

    def _refusals(self, attention: set[ir.Node]) -> Iterator[Refusal]:
        """Refuse each router that no layer explains, and each other failure."""
        explained = set(
            router_nodes(value for layer in self._layers for value in (layer.routing.choice, *layer.routing.values))
        )
        explained.update(*(layer.region.nodes for layer in self._layers if layer.region))
        choosers = [node for op in CHOOSERS for node in self._by_op[op] if node not in explained]
        spoken_for = attention.union(*(layer.region.linear_ops for layer in self._layers if layer.region))
        spoken_for.update(self._by_op["com.microsoft.MoE"], self._by_op["com.microsoft.QMoE"])
        failures = self._failures
        for found in near_misses(self._nodes, [node for node in choosers if not is_sort(node)]):
            if not spoken_for.isdisjoint(found.nodes):
                continue
            own = [each for each in failures if any(linear.node in found.weights for linear in each.linear_ops)]
            if found.is_soft and self._layers and not own:  # more likely a gate, and no reason to hold the others up
                continue
            spoken_for.update(found.weights)
            failures = [each for each in failures if each not in own]
            if self._by_outline:
                yield _refusal(_UNKNOWN_EXPERTS, found.weights.values(), found.router)
            else:
                yield _refusal_of(found, own)
        for mismatch, linear_ops, _ in failures:
            yield _refusal(mismatch, anchors_of(linear_ops), linear_ops[-1].node)


def _match_form(mlp: ExpertMlp) -> Match | list[Miss]:
    """What the first form that matches says, or why none does."""
    misses = []
    for form in FORMS:
        try:
            answer = form(mlp)
        except Mismatch as mismatch:
            answer = Miss(mismatch.reason, near=True)
        if isinstance(answer, Match):
            return answer
        misses.append(answer)
    return misses


def _has_an_mlp_for_each_weight(members: Sequence[Member]) -> bool:
    """Whether soft weights are a router's, rather than the gates of one MLP."""
    mlp, match = members[0]
    if match.expert is None:
        if mlp.down.first.is_stack or len(mlp.down.linear_ops) > 1:
            return True
        return bool(mlp.terms) and match.classes != width(mlp.down.first.data)  # else a gate for each unit
    count = len({member.mlp.hidden for member in members})  # the linear layers that read one value are no MLP each
    return count > 1 and (match.classes or 0) - 1 <= count


def _unknown_routing(misses: Sequence[Miss]) -> Mismatch:
    nearest = next((miss for miss in misses if miss.near), misses[-1])
    return Mismatch(
        f"these look like experts, but nothing shows that each token uses a fixed top k of them: {nearest.reason}",
        f"QMoE cannot express expert-choice routing, or slots that mix tokens; {LEAVE_IN_FLOAT}",
    )


def _refusal_of(found: NearMiss, failures: Sequence[_Failure]) -> Refusal:
    cause, last = cause_of(found), list(found.weights)[-1]
    if cause is None and len(failures) == 1 and not failures[0].is_vague:
        return _refusal(failures[0].mismatch, anchors_of(failures[0].linear_ops), last)
    return _refusal(cause or unknown_cause(found), found.weights.values(), last)


def _refusal(mismatch: Mismatch, anchors: Iterable[ir.Value], node: ir.Node) -> Refusal:
    fields: dict[str, Any] = identify(anchors, node) | {"node": mismatch.node or node}
    return Refusal(**fields, reason=mismatch.reason, remedy=mismatch.remedy)


def _fused(node: ir.Node) -> Finding:
    try:
        return fused_layer(node)
    except Mismatch as mismatch:
        return _refusal(mismatch, filter(is_static, operands(node)[2:]), node)


def _suspects(mlps: list[ExpertMlp]) -> list[ExpertMlp]:
    """Choose those unmatched MLPs on one input that look like experts, rather than plain or shared MLPs."""
    stacks = [mlp for mlp in mlps if mlp.down.first.is_stack and mlp.up.first.is_stack]
    on_some_rows = [mlp for mlp in mlps if mlp.dispatch.origins]
    weighted = [mlp for mlp in mlps if not all(is_static(term.value) for term in mlp.following.terms)]
    if stacks:
        return stacks
    if len(on_some_rows) > 1:
        return on_some_rows
    if len(weighted) > 2:  # two may be gated MLPs, as shared experts are
        return weighted
    return []


def _joined_with_its_like(linear: LinearOp) -> ir.Node | None:
    """The Concat that joins equal linear operators on different rows, as it joins sorted experts."""
    for node in readers(linear.node.outputs[0]):
        if op_of(node) != "Concat" or len(node.inputs) < 3:
            continue
        members = list(filter(None, map(linear_of, operands(node))))
        on_different_rows = len({member.data for member in members}) == len(node.inputs)
        if on_different_rows and len({dims(member.weights.anchor) for member in members}) == 1:
            return node
    return None


def _routed_linear_ops(linear_ops: Sequence[LinearOp], reorders_rows: bool) -> Iterator[list[LinearOp]]:
    """Group the operators whose rows or matrices are chosen at run time by what chooses them."""
    groups: dict[object, list[LinearOp]] = defaultdict(list)
    for linear in linear_ops:
        dispatch = dispatch_of(linear.data)
        if linear.selector is not None and linear.is_stack:
            groups[linear.selector].append(linear)
        elif dispatch.origins and dispatch.origins[0].op_type == "NonZero":
            groups[dispatch.x].append(linear)
        elif dispatch.origins:
            groups[dispatch.origins[0]].append(linear)
        elif reorders_rows and (joined := _joined_with_its_like(linear)):
            groups[joined].append(linear)
    return (group for group in groups.values() if len(group) > 1 or group[0].is_stack)


def _too_old(found: Finding, opset: int) -> Refusal:
    remedy = f"export with opset {_OLDEST_OPSET} or later, or convert the model with onnx.version_converter"
    return Refusal(found.name, found.aliases, found.node, found.weight_bytes, f"the model uses opset {opset}", remedy)
