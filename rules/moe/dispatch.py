"""From an expert's first linear operator back to the layer's input."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.linears import linear_of, mixes_computed_values
from onnx_qmoe.rules.graph.nodes import both_orders, op_of, operand, operands, producer_of, subscripts_of
from onnx_qmoe.rules.graph.operators import CUTS, GATHERS
from onnx_qmoe.rules.graph.shapes import dtype_of, width
from onnx_qmoe.rules.graph.walks import memoized
from onnx_qmoe.rules.graph.weights import is_static
from onnx_qmoe.rules.moe.capacity import capacity_slots_behind
from onnx_qmoe.rules.moe.weighting import weighting_of
from onnx_qmoe.rules.normalize.moves import (
    keeps_order,
    only_moves,
    swaps_tokens_and_features,
    through_expands,
    through_moves,
)
from onnx_qmoe.rules.normalize.row_indices import row_origins
from onnx_qmoe.rules.normalize.selection import Term, terms_multiplied


class Dispatch(NamedTuple):
    """How the tokens get from `x` to an expert."""

    x: ir.Value
    nodes: tuple[ir.Node, ...] = ()
    origins: tuple[ir.Node, ...] = ()  # the sorts, NonZeros and Compresses that choose the rows
    terms: tuple[Term, ...] = ()  # masks and routing weights that multiply the input
    capacity_slots: ir.Value | None = None  # a one-hot [.., E, capacity] tensor that puts the tokens into buffers

    @property
    def selections(self) -> tuple[Term, ...]:
        """The masks that choose the rows. Each is the last input of its NonZero or Compress."""
        return tuple(Term(operands(node)[-1], "nonzero") for node in self.origins if node.op_type != "TopK")

    def after(self, earlier: Dispatch) -> Dispatch:
        """The whole way, given the way to this one's `x`."""
        origins = tuple(dict.fromkeys(self.origins + earlier.origins))
        slots = self.capacity_slots or earlier.capacity_slots
        return Dispatch(earlier.x, self.nodes + earlier.nodes, origins, self.terms + earlier.terms, slots)


@memoized
def dispatch_of(value: ir.Value) -> Dispatch:
    found = Dispatch(value)
    moves: list[ir.Node] = []  # they belong to the dispatch only if something before them repeats or picks rows
    while node := value.producer():
        step = _routing_step(node)
        if step is None and not moves and keeps_order(node) and _same_rows(operand(node, 0), value):
            step = Dispatch(operand(node, 0))
        if step is not None:
            found = found.after(step._replace(nodes=(*moves, node)))
            value, moves = step.x, []
        elif op_of(node) in CUTS or only_moves(node):
            moves.append(node)
            value = operand(node, 0)
        else:
            break
    return found


def _routing_step(node: ir.Node) -> Dispatch | None:
    """What the node does, if it picks, repeats or masks the tokens' rows, or puts them into capacity slots."""
    op, inputs = op_of(node), operands(node)
    if op in GATHERS:
        origins = row_origins(node)
        if origins is None or is_static(inputs[0]):
            return None
        return Dispatch(inputs[0], origins=origins)
    if op in ("Expand", "Tile") or (swaps_tokens_and_features(node) and width(inputs[0]) is not None):
        return Dispatch(inputs[0])
    if op == "Einsum" and len(inputs) == 2 and _sums_nothing(node):
        return _masked([Term(value) for value in inputs], per_token=False)
    if len(inputs) == 2 and mixes_computed_values(node):
        return _put_into_slots(node)
    return _masked(terms_multiplied(node), per_token=True)


def _sums_nothing(einsum: ir.Node) -> bool:
    inputs, result = subscripts_of(einsum)
    return set("".join(inputs)) == set(result)


def _masked(terms: list[Term], per_token: bool) -> Dispatch | None:
    """Tell the tokens from the mask that multiplies them. `per_token` requires it to be alike for all features."""
    for data, mask in itertools.permutations(terms, 2):
        if data.test or (per_token and width(through_expands(mask.value)) not in (None, 1)):
            continue
        if weighting_of(mask).masks:
            return Dispatch(data.value, terms=(mask,))
    return None


def _put_into_slots(node: ir.Node) -> Dispatch | None:
    for data, factor in both_orders(node):
        slots = capacity_slots_behind(factor)
        if slots is not None:
            return Dispatch(data, capacity_slots=slots)
    return None


def _same_rows(source: ir.Value, value: ir.Value) -> bool:
    """Whether a reshape or cast's input can stand for its output as the layer's input."""
    dtype, before, after = dtype_of(source), width(source), width(value)
    return (dtype is None or dtype.is_floating_point()) and (before is None or after in (None, 1, before))


def token_mixer(dispatch: Dispatch) -> ir.Node | None:
    """The node that multiplies the tokens by a softmax, if its result is what the experts get."""
    node = producer_of(through_moves(dispatch.x), "MatMul", "Einsum")
    if node is None or linear_of(node.outputs[0]):
        return None
    if not any(producer_of(through_moves(value), "Softmax") for value in operands(node)):
        return None
    return node
