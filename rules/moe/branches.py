"""What selects and multiplies one core's rows, and the questions that every reading of it asks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.bounds import bounds
from onnx_qmoe.rules.graph.constants import scalar
from onnx_qmoe.rules.graph.mismatch import KEEP_INSIDE, LEAVE_IN_FLOAT, Mismatch
from onnx_qmoe.rules.graph.nodes import describe
from onnx_qmoe.rules.graph.shapes import dims, dtype_of, width
from onnx_qmoe.rules.moe.ids import slots_of
from onnx_qmoe.rules.moe.region import Input
from onnx_qmoe.rules.moe.routing import Factor, Routing, Term
from onnx_qmoe.rules.moe.sparsity import Support, support_of
from onnx_qmoe.rules.moe.weighting import Source, weighting_of


class Branch(NamedTuple):
    """What decides how much one core counts."""

    expert: int | None  # its class; None if it holds every expert
    selections: tuple[Term, ...]  # the masks that choose its rows
    on_input: tuple[Term, ...]
    on_output: tuple[Term, ...]
    in_place: bool  # no node moves its output before the last term is applied
    biased: bool

    @property
    def terms(self) -> tuple[Term, ...]:
        return (*self.selections, *self.on_input, *self.on_output)


class Mixing(NamedTuple):
    routing: Routing
    inputs: dict[ir.Value, Input]  # what the miniature is fed
    named: set[ir.Node]  # what the formula accounts for
    kept: set[ir.Node]  # nodes that stay, and that the miniature runs too
    notes: tuple[str, ...] = ()
    indices: tuple[ir.Value, ...] = ()  # kept values in which a limit would give two tokens one place


def unshared(branches: Sequence[Branch]) -> Mismatch:
    usual = Counter(len(sources_of(branch.terms)) for branch in branches).most_common(1)[0][0]
    odd = next((branch for branch in branches if len(sources_of(branch.terms)) > usual), branches[-1])
    values = [source.term.value for source in sources_of(odd.terms).values()] or [term.value for term in odd.terms]
    for node in filter(None, (value.producer() for value in reversed(values))):
        reason = f"{describe(node)} decides how much its tokens count, and is no weight for each token and expert"
        return Mismatch(reason, KEEP_INSIDE, node)
    return Mismatch("its experts are not weighted alike", LEAVE_IN_FLOAT)


def as_test(term: Term) -> Term:
    """Numbers that can only be 0 or 1 are a mask."""
    dtype = dtype_of(term.value)
    if term.test is None and dtype is not None and not dtype.is_floating_point() and bounds(term.value) == (0, 1):
        return Term(term.value, "nonzero")
    return term


def sources_of(terms: Sequence[Term]) -> dict[object, Source]:
    """By the value, or by the number that it is. A mask adds nothing to the weights that it is the mask of."""
    found: dict[object, Source] = {}
    for term in terms:
        for source in weighting_of(term).sources:
            value, test = source.term
            key = scalar(value) or value, test == "zero"
            if key not in found or test is None:
                found[key] = source
    return found


def factor_of(term: Term, slots: int, classes: int, by_class: bool = False, is_weight: bool = False) -> Factor:
    """What the term's last axes run over, by their sizes. `by_class` breaks the tie if k is E."""
    shape = list(dims(term.value) or [None])
    if dims(term.value) == ():
        return Factor((term,))
    while len(shape) > 1 and shape[-1] == 1:
        shape.pop()
    if slots > 1 and len(shape) > 2 and shape[-2:] == [slots, classes]:
        return Factor((term,), slots, classes)
    if support_of(term.value) or (shape[-1] == classes and (by_class or slots != classes)):
        return Factor((term,), classes=classes)
    if shape[-1] == slots or (is_weight and width(term.value) != 1):
        return Factor((term,), slots)
    return Factor((term,))


def shapeless(value: ir.Value) -> Mismatch:
    reason = f"'{value.name}' takes part in its weights, and its shape is not known"
    return Mismatch(reason, "run onnx.shape_inference on the model first", value.producer())


def required_slots(ids: ir.Value) -> int:
    slots = slots_of(ids)
    if not slots:
        reason = "the number of experts a token uses is not fixed"
        raise Mismatch(reason, "export with a constant top-k over the experts", ids.producer())
    return slots


def k_of(supports: Sequence[Support | None], classes: int) -> int:
    return min(classes, sum(classes if support is None else support.k for support in supports))


def notes_on(supports: Sequence[Support | None]) -> tuple[str, ...]:
    if None in supports:
        return ("no top k limits its weights, so every expert still runs on every token",)
    if any(support and support.widened for support in supports):
        return (
            "it keeps every expert that ties with the k-th of its 16-bit scores, so QMoE's k is larger, and slower",
        )
    if any(support and support.ties for support in supports):
        return ("it keeps every expert that reaches the k-th score; where scores tie exactly, QMoE keeps only k",)
    return ()


def weights_among(terms: Sequence[Term]) -> list[ir.Value]:
    return [source.term.value for source in sources_of(terms).values() if as_test(source.term).test is None]
