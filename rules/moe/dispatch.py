"""From an expert's first product back to the layer's input."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import splat_value
from onnx_qmoe.rules.graph.nodes import CUTS, GATHERS, memoized, op_of, operands, producer_of, subscripts_of
from onnx_qmoe.rules.graph.plumbing import (
    keeps_order,
    only_moves,
    row_origins,
    selection_of,
    swaps_tokens_and_features,
    through_expands,
    through_moves,
)
from onnx_qmoe.rules.graph.products import mixes_computed_values, product_of
from onnx_qmoe.rules.graph.shapes import dtype_of, width
from onnx_qmoe.rules.graph.weights import is_static
from onnx_qmoe.rules.moe.places import places_behind
from onnx_qmoe.rules.moe.routing import Term
from onnx_qmoe.rules.moe.weighting import weighting_of


class Dispatch(NamedTuple):
    x: ir.Value
    nodes: tuple[ir.Node, ...]
    origins: tuple[ir.Node, ...]  # the sorts, NonZeros and Compresses that choose the rows
    terms: tuple[Term, ...]  # masks and routing weights that multiply the input
    places: ir.Value | None  # a one-hot [.., E, capacity] tensor that puts the tokens into the experts' buffers

    @property
    def selections(self) -> tuple[Term, ...]:
        """The masks that choose the rows."""
        return tuple(Term(selection_of(node), "nonzero") for node in self.origins if node.op_type != "TopK")


class _Step(NamedTuple):
    source: ir.Value
    routes: bool = True  # False for a move, which is dispatch only if something before it repeats or picks rows
    origins: tuple[ir.Node, ...] = ()
    term: Term | None = None
    places: ir.Value | None = None


@memoized
def dispatch_of(value: ir.Value) -> Dispatch:
    nodes: list[ir.Node] = []
    steps: list[_Step] = []
    x, kept = value, 0
    while node := value.producer():
        step = _step_back(node)
        if step is None:
            break
        nodes.append(node)
        steps.append(step)
        if step.routes or (x is value and keeps_order(node) and _same_rows(step.source, value)):
            x, kept = step.source, len(nodes)
        value = step.source
    origins = tuple(dict.fromkeys(origin for step in steps for origin in step.origins))
    terms = tuple(step.term for step in steps if step.term is not None)
    places = next((step.places for step in steps if step.places is not None), None)
    return Dispatch(x, tuple(nodes[:kept]), origins, terms, places)


def _step_back(node: ir.Node) -> _Step | None:
    op, inputs = op_of(node), operands(node)
    if op in GATHERS:
        origins = row_origins(node)
        if origins is None or is_static(inputs[0]):
            return None
        return _Step(inputs[0], origins=origins)
    if op in CUTS or only_moves(node):
        makes_columns = swaps_tokens_and_features(node) and width(inputs[0]) is not None
        return _Step(inputs[0], routes=op in ("Expand", "Tile") or makes_columns)
    if op == "Where" and splat_value(inputs[2]) == 0:
        return _masked(inputs[1], Term(inputs[0], "nonzero"))
    if op == "Where" and splat_value(inputs[1]) == 0:
        return _masked(inputs[2], Term(inputs[0], "zero"))
    if len(inputs) != 2:
        return None
    if op == "Mul":
        return _masked(inputs[0], Term(inputs[1])) or _masked(inputs[1], Term(inputs[0]))
    if op == "Einsum" and _sums_nothing(node):
        return _masked(inputs[0], Term(inputs[1]), None) or _masked(inputs[1], Term(inputs[0]), None)
    if mixes_computed_values(node):
        return _placed(inputs[0], inputs[1]) or _placed(inputs[1], inputs[0])
    return None


def _sums_nothing(einsum: ir.Node) -> bool:
    inputs, result = subscripts_of(einsum)
    return set("".join(inputs)) == set(result)


def _masked(source: ir.Value, term: Term, columns: int | None = 1) -> _Step | None:
    if columns and width(through_expands(term.value)) not in (None, columns):
        return None
    if not weighting_of(term).masks:
        return None
    return _Step(source, term=term)


def _placed(source: ir.Value, factor: ir.Value) -> _Step | None:
    places = places_behind(factor)
    return None if places is None else _Step(source, places=places)


def _same_rows(source: ir.Value, value: ir.Value) -> bool:
    """Whether a reshape or cast's input can stand for its output as the layer's input."""
    dtype, before, after = dtype_of(source), width(source), width(value)
    return (dtype is None or dtype.is_floating_point()) and (before is None or after in (None, 1, before))


def token_mixer(dispatch: Dispatch) -> ir.Node | None:
    """The product of a softmax with the tokens, if that is what the experts' rows are."""
    node = producer_of(through_moves(dispatch.x, []), "MatMul", "Einsum")
    if node is not None and any(producer_of(through_moves(value, []), "Softmax") for value in operands(node)):
        return None if product_of(node.outputs[0]) else node
    return None
