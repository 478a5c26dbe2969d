"""Puts the expert MLPs that share an input and a router together as one MoeLayer."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from onnx_qmoe.rules.graph.linears import LinearOp
from onnx_qmoe.rules.graph.mismatch import LEAVE_IN_FLOAT, Mismatch
from onnx_qmoe.rules.graph.naming import identify
from onnx_qmoe.rules.graph.nodes import FLOAT_TYPES, describe, operand, operands
from onnx_qmoe.rules.graph.shapes import dtype_of
from onnx_qmoe.rules.moe.accounting import CHOICE, REAL, Accounts
from onnx_qmoe.rules.moe.combine import Combine, combine_of
from onnx_qmoe.rules.moe.dispatch import dispatch_of
from onnx_qmoe.rules.moe.expert_order import ExpertOrder, Member, check_alike, expert_order
from onnx_qmoe.rules.moe.forms import fused
from onnx_qmoe.rules.moe.ids import slots_of
from onnx_qmoe.rules.moe.layer import MoeLayer
from onnx_qmoe.rules.moe.mixing import Branch, Mixing, mixing_of
from onnx_qmoe.rules.moe.region import Input, Region, region_of
from onnx_qmoe.rules.moe.routers import check_router, router_nodes, with_shortcuts
from onnx_qmoe.rules.moe.routing import Routing
from onnx_qmoe.rules.moe.steps.horizon import horizon_of
from onnx_qmoe.rules.moe.traces import check_repeated_rows, listing
from onnx_qmoe.rules.normalize.row_indices import is_sort


def anchors_of(linear_ops: Iterable[LinearOp]) -> list[ir.Value]:
    return [part.anchor for linear in linear_ops for part in linear.stored_inputs.values()]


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
    mlps, match = [member.mlp for member in members], members[0].match
    for member in members:
        if member.match.flaw:
            raise member.match.flaw
    order = expert_order(members)
    combine = _combine(members)
    branches = [
        _branch(member, index, number, combine)
        for index, (member, number) in enumerate(zip(members, order.numbers, strict=True))
    ]
    mixing = mixing_of(branches, match, order.classes, x)
    routing = _routing(mixing.routing, order)
    linear_ops = {linear.node: linear for mlp in mlps for linear in mlp.linear_ops}
    last = combine.y.producer()
    assert last is not None
    return MoeLayer(
        **identify(anchors_of(linear_ops.values()), last),
        form=match.form.name,
        runs_every_expert=match.form.runs_every_expert,
        copies_weights=match.form.copies_weights,
        x=x,
        y=combine.y,
        routing=routing,
        experts=tuple(order.experts),
        activation=order.activation,
        dtype=_compute_type(mlps[0].up.first.dtype, last),
        addends=combine.addends,
        fallback=_fallback(combine, branches),
        notes=(*mixing.notes, *_notes_on_skipping(order)),
        region=_accounted_region(x, members, linear_ops, combine, mixing, order),
    )


def _combine(members: Sequence[Member]) -> Combine:
    mlp, match = members[0]
    dispatch = mlp.dispatch
    if len(members) == 1 and mlp.sums_experts:
        return Combine(mlp.output, addends=tuple(bias.operand.anchor for bias in mlp.down.biases))
    for member in members:
        if member.mlp.terms and member.mlp.down.biases:
            node = member.mlp.down.biases[0].node
            raise Mismatch(f"{describe(node)} adds a bias that the router's weights do not reach", LEAVE_IN_FLOAT, node)
    in_slots = match.kind == "ids" and slots_of(match.choice) != 1
    combine = combine_of([member.mlp.output for member in members], in_slots)
    if in_slots and any(map(is_sort, dispatch.origins)) and not dispatch.selections:
        check_repeated_rows(dispatch.nodes, combine.nodes)
    return combine


def _branch(member: Member, index: int, number: int | None, combine: Combine) -> Branch:
    mlp, dispatch = member.mlp, member.mlp.dispatch
    applied = [each for each in combine.applied if index in each.outputs]
    return Branch(
        number,
        dispatch.selections,
        dispatch.terms,
        (*mlp.terms, *(each.term for each in applied)),
        in_place=not dispatch.origins and all(each.in_place for each in applied),
        biased=bool(dispatch.terms) and any(projection.biases for projection in mlp.projections),
    )


def _fallback(combine: Combine, branches: Sequence[Branch]) -> ir.Value | None:
    """The value whose row a token keeps if it reaches no expert. Each expert must then have one mask and no weight."""
    if not combine.overwritten:
        return None
    if len(combine.overwritten) > 1 or any(len(branch.terms) != 1 or not branch.terms[0].test for branch in branches):
        value = combine.overwritten[-1]
        reason = f"tokens that reach no expert keep '{value.name}', and the others are weighted before they replace it"
        raise Mismatch(reason, "apply the router's weights after the loop over the experts", value.producer())
    return combine.overwritten[0]


def _routing(routing: Routing, order: ExpertOrder) -> Routing:
    experts = len(order.experts)
    after = order.classes - order.first - experts
    routing = dataclasses.replace(routing, skipped_before=order.first, skipped_after=after)
    if routing.kind == "mask":
        routing = dataclasses.replace(routing, k=min(routing.k, experts))
    check_router(routing, router_nodes(routing.values), experts)
    return with_shortcuts(routing, experts)


def _notes_on_skipping(order: ExpertOrder) -> list[str]:
    skipped = [number for number in range(order.classes) if not 0 <= number - order.first < len(order.experts)]
    if not skipped:
        return []
    return [f"of its router's {order.classes} classes, no expert serves {listing(skipped)}; any other use stays"]


def _accounted_region(
    x: ir.Value,
    members: Sequence[Member],
    linear_ops: Mapping[ir.Node, LinearOp],
    combine: Combine,
    mixing: Mixing,
    order: ExpertOrder,
) -> Region:
    """Collect the nodes to be replaced, and check that they obey the accounting rule."""
    mlps, hidden = [member.mlp for member in members], order.experts[0].up.shape[1]
    dispatches = [dispatch_of(linear.data) for mlp in mlps for linear in mlp.first_ops]
    dispatched = {node for dispatch in dispatches for node in dispatch.nodes}
    named = {*linear_ops, *combine.nodes, *dispatched, *mixing.named}.union(*(mlp.nodes for mlp in mlps))
    fed = {(node, slot): part for node, linear in linear_ops.items() for slot, part in linear.stored_inputs.items()}
    biases = [bias for mlp in mlps for projection in mlp.projections for bias in projection.biases]
    fed |= {(bias.node, bias.slot): bias.operand for bias in biases if bias.operand.anchor not in combine.addends}
    inputs = {x: Input("x", (hidden,))} | mixing.inputs
    for addend in (*combine.addends, *combine.overwritten):
        if addend.producer() not in dispatched:
            inputs.setdefault(addend, Input("addend", (hidden,)))
    region = region_of([combine.y, *mixing.routing.values], inputs, named, mixing.kept, linear_ops, fed, order.copies)

    given = {value: REAL for value in (*inputs, *mixing.routing.values, mlps[0].dispatch.capacity_slots) if value}
    given |= {value: CHOICE for value in given if not _holds_real_numbers(value)}
    cuts = {node for mlp in mlps for node in mlp.feature_cuts}
    accounts = Accounts(named, mixing.kept, cuts, order.classes)
    accounts.check(region.nodes, given)
    return dataclasses.replace(region, horizon=horizon_of(region, accounts, mixing.routing.k, mixing.indices))


def _holds_real_numbers(value: ir.Value) -> bool:
    dtype = dtype_of(value)
    return dtype is None or dtype.is_floating_point()


def _compute_type(dtype: ir.DataType | None, node: ir.Node) -> ir.DataType:
    if dtype is None or dtype not in FLOAT_TYPES - {ir.DataType.DOUBLE}:
        raise Mismatch(f"its experts compute in {dtype}", "export in float32, float16 or bfloat16", node)
    return dtype
