"""The effective [tokens, experts] weights of a layer, as a formula over values that stay in the graph."""

from __future__ import annotations

import dataclasses
from typing import Literal, NamedTuple, TypeAlias

import onnx_ir as ir

from onnx_qmoe.rules.normalize.selection import Term

ChoiceKind: TypeAlias = Literal["ids", "mask", "logits"]


class Factor(NamedTuple):
    """The product of some terms, read as [rows, slots, classes].

    A size of 1 is broadcast. With fewer rows than tokens, each row stands for a sequence.
    """

    terms: tuple[Term, ...]
    slots: int = 1
    classes: int = 1
    by_capacity_slot: bool = False  # it has one more axis at the end, of capacity slots, which is summed


class Column(NamedTuple):
    """A weight that the graph computes for one expert alone."""

    expert: int
    factors: tuple[Factor, ...]


@dataclasses.dataclass(frozen=True)
class Routing:
    """Which experts each token uses, and with what weight.

    By `kind`, the weights are
    - "ids": one-hot(`choice` [.., k]) times the factors, summed over the slots;
    - "mask": the product of the factors, or else the columns, with at most k non-zeros a row;
    - "logits": the softmax of the top k of `choice` [.., E].
    """

    kind: ChoiceKind
    choice: ir.Value
    k: int
    factors: tuple[Factor, ...] = ()  # never negative, as the columns are not
    columns: tuple[Column, ...] = ()
    skipped_before: int = 0  # the router's first classes, which reach no expert
    skipped_after: int = 0
    scales_input: bool = False  # the weight multiplies the expert's input instead of its output
    distinct: bool = True  # no token lists an expert twice
    stray_ids: tuple[int, ...] = ()  # ids that a token might list, and that name no expert
    # The rest is known only of a plain top k, and lets shorter glue do.
    weights: ir.Value | None = None  # the only factor, one number a slot
    normalized: bool = False  # each token's weights sum to `gain`
    gain: float = 1.0
    shares: ir.Value | None = None  # the weights before they were normalised or scaled
    scores: ir.Value | None = None  # some [.., E] tensor, for its shape
    logits: ir.Value | None = None  # if the weights are proportional to the softmax of the top k of these

    @property
    def values(self) -> tuple[ir.Value, ...]:
        """All the values that the weights are computed from."""
        factors = [*self.factors, *(factor for column in self.columns for factor in column.factors)]
        values = [term.value for factor in factors for term in factor.terms]
        if self.kind != "mask":
            values.insert(0, self.choice)
        return tuple(dict.fromkeys(values))
