"""Puts the cores that share an input and a router together as one MoeLayer."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from onnx_qmoe.rules.graph.mismatch import LEAVE_IN_FLOAT, Mismatch
from onnx_qmoe.rules.graph.naming import identify
from onnx_qmoe.rules.graph.nodes import FLOAT_TYPES, describe, operand, operands
from onnx_qmoe.rules.graph.plumbing import is_sort
from onnx_qmoe.rules.graph.products import Product
from onnx_qmoe.rules.graph.shapes import dtype_of
from onnx_qmoe.rules.moe.accounting import CHOICE, REAL, Accounts
from onnx_qmoe.rules.moe.branches import Branch, Mixing
from onnx_qmoe.rules.moe.combine import Combine, combine_of
from onnx_qmoe.rules.moe.dispatch import dispatch_of
from onnx_qmoe.rules.moe.forms import fused
from onnx_qmoe.rules.moe.ids import slots_of
from onnx_qmoe.rules.moe.layer import MoeLayer
from onnx_qmoe.rules.moe.mixing import mixing_of
from onnx_qmoe.rules.moe.region import Input, Region, region_of
from onnx_qmoe.rules.moe.roster import Member, Roster, check_alike, roster_of
from onnx_qmoe.rules.moe.routers import check_router, router_nodes, with_shortcuts
from onnx_qmoe.rules.moe.routing import Routing
from onnx_qmoe.rules.moe.steps.horizon import horizon_of
from onnx_qmoe.rules.moe.traces import check_repeated_rows, listing


def anchors_of(products: Iterable[Product]) -> list[ir.Value]:
    return [part.anchor for product in products for part in product.stored_inputs.values()]


def fused_layer(node: ir.Node) -> MoeLayer:
    experts, activation = fused.experts_of(node)
    routing = fused.routing_of(node)
    if not 0 < routing.k <= len(experts):
        raise Mismatch(f"it takes {routing.k} of {len(experts)} experts", "correct its attribute k", node)
    check_alike(experts, node)
    return MoeLayer(
        **identify(operands(node)[2:], node),
        form="fused-moe",
        x=operand(node, 0),
        y=node.outputs[0],
        routing=routing,
        experts=tuple(experts),
        activation=activation,
        dtype=_compute_type(dtype_of(operand(node, 2)), node),
    )


def decomposed_layer(x: ir.Value, members: Sequence[Member]) -> MoeLayer:
    cores, claim = [member.core for member in members], members[0].claim
    for member in members:
        if member.claim.flaw:
            raise member.claim.flaw
    roster = roster_of(members)
    combine = _combine(members)
    branches = [
        _branch(member, index, number, combine)
        for index, (member, number) in enumerate(zip(members, roster.numbers, strict=True))
    ]
    mixing = mixing_of(branches, claim, roster.classes, x)
    routing = _routing(mixing.routing, roster)
    products = {product.node: product for core in cores for product in core.products}
    last = combine.y.producer()
    assert last is not None
    return MoeLayer(
        **identify(anchors_of(products.values()), last),
        form=claim.form,
        x=x,
        y=combine.y,
        routing=routing,
        experts=tuple(roster.experts),
        activation=roster.activation,
        dtype=_compute_type(cores[0].up.products[0].dtype, last),
        addends=tuple(combine.addends),
        fallback=_fallback(combine, branches),
        notes=(*mixing.notes, *_notes_on_skipping(roster)),
        region=_accounted_region(x, members, products, combine, mixing, roster),
    )


def _combine(members: Sequence[Member]) -> Combine:
    core, dispatch, claim = members[0]
    if len(members) == 1 and core.sums_experts:
        return Combine(core.output, [], [], [bias.operand.anchor for bias in core.down.biases], [])
    for member in members:
        if member.core.terms and member.core.down.biases:
            node = member.core.down.biases[0].node
            raise Mismatch(f"{describe(node)} adds a bias that the router's weights do not reach", LEAVE_IN_FLOAT, node)
    in_slots = claim.kind == "ids" and slots_of(claim.choice) != 1
    combine = combine_of([member.core.output for member in members], in_slots)
    if in_slots and any(map(is_sort, dispatch.origins)) and not dispatch.selections:
        check_repeated_rows(dispatch.nodes, combine.nodes)
    return combine


def _branch(member: Member, index: int, number: int | None, combine: Combine) -> Branch:
    core, dispatch = member.core, member.dispatch
    applied = [each for each in combine.applied if each.cores >> index & 2]
    return Branch(
        number,
        dispatch.selections,
        dispatch.terms,
        (*core.terms, *(each.term for each in applied)),
        in_place=not dispatch.origins and all(each.in_place for each in applied),
        biased=bool(dispatch.terms) and any(projection.biases for projection in core.projections),
    )


def _fallback(combine: Combine, branches: Sequence[Branch]) -> ir.Value | None:
    """A token keeps its old row exactly if it has no weight, provided that one mask is all there is to an expert."""
    if not combine.overwritten:
        return None
    if len(combine.overwritten) > 1 or any(len(branch.terms) != 1 or not branch.terms[0].test for branch in branches):
        value = combine.overwritten[-1]
        reason = f"tokens that reach no expert keep '{value.name}', and the others are weighted before they replace it"
        raise Mismatch(reason, "apply the router's weights after the loop over the experts", value.producer())
    return combine.overwritten[0]


def _routing(routing: Routing, roster: Roster) -> Routing:
    experts = len(roster.experts)
    after = roster.classes - roster.first - experts
    routing = dataclasses.replace(routing, skipped_before=roster.first, skipped_after=after)
    if routing.kind == "mask":
        routing = dataclasses.replace(routing, k=min(routing.k, experts))
    check_router(routing, router_nodes(routing.values), experts)
    return with_shortcuts(routing, experts)


def _notes_on_skipping(roster: Roster) -> list[str]:
    skipped = [number for number in range(roster.classes) if not 0 <= number - roster.first < len(roster.experts)]
    if not skipped:
        return []
    return [f"of its router's {roster.classes} classes, no expert serves {listing(skipped)}; any other use stays"]


def _accounted_region(
    x: ir.Value,
    members: Sequence[Member],
    products: Mapping[ir.Node, Product],
    combine: Combine,
    mixing: Mixing,
    roster: Roster,
) -> Region:
    cores, hidden = [member.core for member in members], roster.experts[0].up.shape[1]
    dispatches = [dispatch_of(product.data) for core in cores for product in core.first_products]
    dispatched = {node for dispatch in dispatches for node in dispatch.nodes}
    named = {*products, *combine.nodes, *dispatched, *mixing.named}.union(*(core.nodes for core in cores))
    fed = {(node, slot): part for node, product in products.items() for slot, part in product.stored_inputs.items()}
    for projection in (projection for core in cores for projection in core.projections):
        fed |= {
            (bias.node, bias.slot): bias.operand
            for bias in projection.biases
            if bias.operand.anchor not in combine.addends
        }
    inputs = {x: Input("x", (hidden,))} | mixing.inputs
    for addend in (*combine.addends, *combine.overwritten):
        if addend.producer() not in dispatched:
            inputs.setdefault(addend, Input("addend", (hidden,)))
    region = region_of([combine.y, *mixing.routing.values], inputs, named, mixing.kept, products, fed, roster.copies)

    given = {value: REAL for value in (*inputs, *mixing.routing.values, members[0].dispatch.places) if value}
    given |= {value: CHOICE for value in given if not _holds_real_numbers(value)}
    cuts = {node for core in cores for node in core.feature_cuts}
    accounts = Accounts(named, mixing.kept, cuts, roster.classes)
    accounts.check(region.nodes, given)
    return dataclasses.replace(region, horizon=horizon_of(region, accounts, mixing.routing.k, mixing.indices))


def _holds_real_numbers(value: ir.Value) -> bool:
    dtype = dtype_of(value)
    return dtype is None or dtype.is_floating_point()


def _compute_type(dtype: ir.DataType | None, node: ir.Node) -> ir.DataType:
    if dtype is None or dtype not in FLOAT_TYPES - {ir.DataType.DOUBLE}:
        raise Mismatch(f"its experts compute in {dtype}", "export in float32, float16 or bfloat16", node)
    return dtype
