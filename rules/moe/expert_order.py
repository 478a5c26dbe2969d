"""Puts a layer's experts in the router's order, and checks that QMoE can hold them all."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.mismatch import LEAVE_IN_FLOAT, Mismatch
from onnx_qmoe.rules.graph.nodes import describe, op_of, readers
from onnx_qmoe.rules.graph.operators import COMPARISONS
from onnx_qmoe.rules.moe.forms.match import Match
from onnx_qmoe.rules.moe.ids import by_id, classes_of
from onnx_qmoe.rules.moe.layer import Activation, Expert
from onnx_qmoe.rules.moe.mlps import ExpertMlp
from onnx_qmoe.rules.moe.traces import EXPORT_AGAIN, listing


class Member(NamedTuple):
    """One of a layer's MLPs, and what its form says of it."""

    mlp: ExpertMlp
    match: Match


class ExpertOrder(NamedTuple):
    experts: list[Expert]
    activation: Activation
    first: int  # the class of the first expert
    classes: int  # of the router: the experts, and any that it skips
    numbers: list[int | None]  # each member's class; None if it holds every expert
    copies: dict[Hashable, Hashable]  # as in Region


def expert_order(members: Sequence[Member]) -> ExpertOrder:
    activation = _common_activation([member.mlp for member in members])
    match, node = members[0].match, members[0].mlp.down.first.node
    classes = match.classes
    if match.kind == "ids":
        classes = classes_of(match.choice) or classes
    numbers = _numbers([member.match for member in members], classes)
    by_class: dict[int, Expert] = {}
    copies: dict[Hashable, Hashable] = {}
    for member, first in zip(members, numbers, strict=True):
        for number, expert in enumerate(member.mlp.experts(classes), first or 0):
            # A loop over slots visits each expert once for each slot.
            if by_class.setdefault(number, expert) is not expert and not _is_same(by_class[number], expert, copies):
                raise _two_of(number, by_class[number], expert, node)
    classes = classes or max(by_class) + 1
    _check_complete(sorted(by_class), classes, match, node)
    _check_visits(numbers, node)
    experts = [by_class[number] for number in sorted(by_class)]
    check_alike(experts, node)
    if activation.function == "silu" and not activation.gated and activation.alpha != 1:
        experts = [_for_plain_silu(expert, activation.alpha) for expert in experts]
        activation = Activation("silu", False)
    return ExpertOrder(experts, activation, min(by_class), classes, numbers, copies)


def _is_same(first: Expert, other: Expert, copies: dict[Hashable, Hashable]) -> bool:
    """Whether two visits use the same weights. Those that the exporter stored twice are added to `copies`."""
    for one, another in zip(first.linears, other.linears, strict=True):
        if (one.rows, one.columns, one.gain) != (another.rows, another.columns, another.gain):
            return False
        for weight, copy in ((one.operand, another.operand), (one.operand_bias, another.operand_bias)):
            if weight is not None and copy is not None and weight.holds_the_same(copy):
                copies[copy.key] = weight.key
            elif weight is not copy:
                return False
    return True


def _two_of(number: int, first: Expert, other: Expert, node: ir.Node) -> Mismatch:
    if bool(first.up.operand.scales) == bool(other.up.operand.scales):
        return Mismatch(f"several different branches are routed as expert {number}", LEAVE_IN_FLOAT, node)
    reason = f"expert {number} runs once for each slot, and a quantizer has changed its weights for only some of them"
    return Mismatch(reason, "start from the float export", node)


def _numbers(matches: Sequence[Match], classes: int | None) -> list[int | None]:
    """Each match's class, counted from the front."""
    numbers = [match.expert for match in matches]
    if matches[0].ranked:
        order = sorted(range(len(matches)), key=lambda index: numbers[index] or 0)
        return [order.index(index) for index in range(len(matches))]
    return [number + classes if number and classes and number < 0 else number for number in numbers]


def _check_complete(held: list[int], classes: int, match: Match, node: ir.Node) -> None:
    """Refuse a graph that lacks some of its router's experts."""
    facts = f"the router chooses among {classes} experts, but the graph holds {len(held)}"
    if held[0] < 0 or held[-1] >= classes:
        raise Mismatch(facts, LEAVE_IN_FLOAT, node)
    missing, hits = sorted(set(range(classes)) - set(held)), match.hit_list
    if missing and hits is not None:
        cause = f"the trace fixed how many experts get a token when it unrolled the list from {describe(hits)}"
        raise Mismatch(f"{facts}: {cause}, and no longer says which these are", EXPORT_AGAIN, hits)
    if missing and not _are_skip_classes(held, missing, match):
        cause = "a trace keeps only the experts that its example reached"
        raise Mismatch(f"{facts} (missing: {listing(missing)}): {cause}", EXPORT_AGAIN, node)


def _check_visits(numbers: list[int | None], node: ir.Node) -> None:
    """Refuse a loop over slots and experts that lacks some of its pairs."""
    visits = Counter(numbers).values()
    if len(set(visits)) > 1:
        facts = f"its loop over slots and experts has {len(numbers)} of {len(visits) * max(visits)} branches"
        cause = "a trace keeps only those that its example reached, so the graph is wrong for other inputs"
        raise Mismatch(f"{facts}: {cause}", EXPORT_AGAIN, node)


def _are_skip_classes(held: list[int], missing: list[int], match: Match) -> bool:
    """Whether the missing classes mean "no expert", as opposed to experts that a trace dropped.

    The graph computes the same either way. A stack cannot have lost any, a class that the graph still asks for was
    not dropped, and an even number of experts with one class more is by design; anything else is more likely a
    broken trace, which the user must hear of.
    """
    if held[-1] - held[0] >= len(held):
        return False
    if match.expert is None or (len(missing) == 1 and len(held) % 2 == 0):
        return True
    return match.kind == "ids" and _asked_for(match.choice, len(held) + len(missing)) >= set(missing)


def _asked_for(ids: ir.Value, classes: int) -> set[int]:
    """The classes for which some comparison of the ids holds, as `ids >= E` does for LongCat's identity experts."""
    found: set[int] = set()
    for node in readers(ids):
        if op_of(node) in COMPARISONS and readers(node.outputs[0]):
            table = by_id(node.outputs[0], ids, classes)
            if table is not None and not table.all():
                found.update(table.nonzero()[0].tolist())
    return found


def _for_plain_silu(expert: Expert, alpha: float) -> Expert:
    """Fold QuickGELU's alpha into the weights: g * sigmoid(alpha * g) is silu(alpha * g) / alpha."""
    up = dataclasses.replace(expert.up, gain=expert.up.gain * alpha, bias_gain=alpha)
    return Expert(None, up, dataclasses.replace(expert.down, gain=expert.down.gain / alpha))


def _common_activation(mlps: Sequence[ExpertMlp]) -> Activation:
    usual = Counter(mlp.activation for mlp in mlps).most_common(1)[0][0]
    for mlp in mlps:
        node = mlp.hidden.producer() or mlp.down.first.node
        if mlp.activation is None:
            reason = f"what ends in {describe(node)} is not an activation that QMoE has"
            raise Mismatch(reason, LEAVE_IN_FLOAT, node)
        if usual is not None and mlp.activation != usual:
            raise Mismatch(f"the activation at {describe(node)} differs from the other experts'", LEAVE_IN_FLOAT, node)
    assert usual is not None
    return usual


def check_alike(experts: Sequence[Expert], node: ir.Node) -> None:
    inner, outer = experts[0].up.shape
    for number, expert in enumerate(experts):
        shapes = [linear.shape for linear in expert.linears]
        if shapes != [(inner, outer)] * (len(shapes) - 1) + [(outer, inner)] or not inner * outer:
            reason = f"expert {number}'s matrices are {shapes}; QMoE needs [I, H] and [H, I], the same for every expert"
            raise Mismatch(reason, LEAVE_IN_FLOAT, node)
