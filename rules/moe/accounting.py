"""The accounting rule: nothing that a rewrite removes may decide whether, or how much, a token counts.

A probe finds only the limits that it reaches, so this must hold on paper. Each value of a region is sorted by what
it depends on.

- Real numbers, which are x and the weights, pass only through nodes that a rule has named, and through moves.
- What depends on the router's choice alone is a function of a slot and an expert, and the probes cover every pair.
- Sizes, positions and counts may shape, index and move rows, but weight none, and a cut by them needs one of the
  reasons below. steps/ then follows their arithmetic, in which a threshold could hide.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import integers, splat_value
from onnx_qmoe.rules.graph.mismatch import KEEP_INSIDE, Mismatch
from onnx_qmoe.rules.graph.nodes import (
    CASTS,
    COMPARISONS,
    CUTS,
    GATHERS,
    MEASURES,
    SCATTERS,
    attribute,
    data_inputs,
    describe,
    op_of,
    op_set,
    operand,
    optional_operand,
    readers,
)
from onnx_qmoe.rules.graph.plumbing import only_moves
from onnx_qmoe.rules.graph.shapes import dtype_of, size_along
from onnx_qmoe.rules.moe.thresholds import (
    REACHED,
    REMOVE_LIMIT,
    cut_axes,
    decides,
    is_reached,
    only_updates_a_scatter,
    sizes_are_fixed,
)
from onnx_qmoe.rules.moe.traces import frozen_rows

# What a value depends on, as bits.
REAL, CHOICE, SIZE, POSITION, COUNT = 1, 2, 4, 8, 16
_RAGGED = 32  # its number of rows depends on the routing
EXTENT = SIZE | POSITION | COUNT

_SUMS = op_set("ReduceSum CumSum")


class Accounts:
    """`named`: the nodes that the rules account for. `kept`: those that stay in the graph."""

    def __init__(
        self, named: Collection[ir.Node], kept: Collection[ir.Node], feature_cuts: Collection[ir.Node], classes: int
    ) -> None:
        self.named, self._kept, self.feature_cuts, self.classes = named, kept, feature_cuts, classes
        self.given: Mapping[ir.Value, int] = {}
        self._sorts: dict[ir.Value | None, int] = {}
        self._deciders: dict[ir.Value | None, Mismatch] = {}  # for kept values that hold a limit

    def check(self, nodes: Iterable[ir.Node], given: Mapping[ir.Value, int]) -> None:
        """Raises Mismatch, naming the node. `given` sorts the region's inputs and the routing's values."""
        self.given, sorts = given, self._sorts
        sorts.update(given.items())
        for node in nodes:
            held = 0
            for value in node.inputs:
                held |= sorts.get(value, 0)
            if node in self._kept:
                self._follow_kept(node, given)
                continue
            if self._deciders and node.op_type not in MEASURES:
                self._check_no_decider(node)
            if held > REAL | CHOICE or node not in self.named or node.op_type in _NEEDS_A_LOOK:
                held = self._sort(node)
            elif held & REAL:
                held = REAL
            for value in node.outputs:
                sorts[value] = held
            if node.op_type == "TopK":
                sorts[node.outputs[1]] = POSITION | held & _RAGGED

    def _follow_kept(self, node: ir.Node, given: Mapping[ir.Value, int]) -> None:
        """A limit is safe here, as long as it reaches the experts through the weights alone."""
        decider = next(filter(None, map(self._deciders.get, node.inputs)), None)
        held = REAL
        try:
            if node.op_type in MEASURES or not any(self.of(value) & REAL for value in data_inputs(node)):
                held = self._sort(node)
            elif any(self.of(value) & EXTENT for value in data_inputs(node)):
                raise decides(node, "multiplies by")
        except Mismatch as mismatch:
            decider = decider or mismatch
        for value in (value for value in node.outputs if value not in given):
            is_choice = node.op_type == "ArgMax" or (node.op_type == "TopK" and value.index() == 1)
            self._sorts[value] = CHOICE if is_choice else held
            if decider is not None and node.op_type not in MEASURES:
                self._deciders[value] = decider

    def _check_no_decider(self, node: ir.Node) -> None:
        for value in node.inputs:
            if value in self._deciders:
                raise self._deciders[value]

    def of(self, *values: ir.Value | None) -> int:
        """What these values depend on."""
        held = 0
        for value in values:
            held |= self._sorts.get(value, 0)
        return held

    def _sort(self, node: ir.Node) -> int:
        """What the node's result depends on."""
        op, held = op_of(node), self.of(*data_inputs(node))
        if op in MEASURES:
            return SIZE
        if op in CUTS or op == "Pad":
            return held | self._cut(node)
        if op in GATHERS or op in SCATTERS:
            held = self._indexed(node, held)
        if held & REAL:
            return self._real(node, held)
        if op == "NonZero":
            return POSITION | _RAGGED
        if op == "Range":
            return POSITION | (_RAGGED if held & COUNT else 0)
        if op in _SUMS and node not in self.named:
            return held & ~(CHOICE | _RAGGED) | COUNT
        if held & EXTENT and (op in COMPARISONS or op in CASTS) and dtype_of(node.outputs[0]) == ir.DataType.BOOL:
            return CHOICE | held & _RAGGED  # which the probes see both true and false
        return held

    def _real(self, node: ir.Node, held: int) -> int:
        op = op_of(node)
        if op == "NonZero":
            return POSITION | _RAGGED
        if _tests_for_zero(node):
            return CHOICE | held & _RAGGED
        if not (node in self.named or only_moves(node) or op in GATHERS or not readers(node.outputs[0])):
            raise Mismatch(f"{describe(node)} is not part of any expert's computation", KEEP_INSIDE, node)
        if held & EXTENT:
            raise decides(node, "weights tokens by")
        shape = integers(node.inputs[1]) if op in ("Reshape", "Expand") and held & _RAGGED else None
        if shape and min(shape) > (op == "Expand") and (op == "Reshape" or len(shape) > 1):
            raise frozen_rows(f"{describe(node)} gives them the shape {shape}", node)
        if op == "Concat" or op in SCATTERS or op.startswith("Reduce"):
            return REAL
        return held & (REAL | _RAGGED)

    def _indexed(self, node: ir.Node, held: int) -> int:
        index = self.of(node.inputs[1])
        if node.op_type == "Compress":
            if not index & CHOICE or index & EXTENT:
                raise decides(node, "selects rows by")
            return held | _RAGGED
        if node.op_type in SCATTERS:
            if held & REAL or attribute(node, "reduction", "none") != "add":
                return (held or index) & ~_RAGGED
            return (held | index) & ~(CHOICE | _RAGGED) | COUNT
        if not held and splat_value(node.inputs[0]) is not None:
            return index & _RAGGED
        return (held or index) & ~_RAGGED | index & _RAGGED

    def _cut(self, node: ir.Node) -> int:
        """A cut may be no narrower than its bounds say, and the bounds no limit. Says whether the piece is ragged."""
        op = node.op_type
        limits = self.of(*node.inputs[1:3]) if op != "SequenceAt" else 0
        if op == "Split" or op == "SequenceAt":  # the pieces add up to the whole, or the node fails
            return _RAGGED if limits & COUNT else 0
        if limits & COUNT and not limits & POSITION and op != "Pad":  # between cumulated counts
            return _RAGGED
        if node in self.feature_cuts and cut_axes(node) == 1:
            return 0
        if not limits and is_reached(node, max(self.classes + 1, REACHED), self.of(node.inputs[0]) & EXTENT == COUNT):
            return 0
        by_sizes = op == "Slice" and limits == SIZE
        if by_sizes and (only_updates_a_scatter(node.outputs[0]) or self._is_a_chunk(node)):
            return 0
        if limits:
            raise decides(node, "takes its bounds from")
        reason = f"{describe(node)} cuts an axis of open size at a fixed place, so it may decide which tokens count"
        raise Mismatch(reason, REMOVE_LIMIT, node)

    def _is_a_chunk(self, node: ir.Node) -> bool:
        """Whether its bounds are fractions of its own axis, which is the experts' or the slots'."""
        axes = integers(optional_operand(node, 3)) or [0]
        return all(size_along(operand(node, 0), axis) for axis in axes) and sizes_are_fixed(node.inputs[1:3])


_NEEDS_A_LOOK = CUTS | GATHERS | SCATTERS | MEASURES | COMPARISONS | CASTS | {"NonZero"}


def _tests_for_zero(node: ir.Node) -> bool:
    if node.op_type in CASTS:
        return dtype_of(node.outputs[0]) == ir.DataType.BOOL
    return node.op_type in ("Greater", "Equal") and splat_value(node.inputs[1]) == 0
