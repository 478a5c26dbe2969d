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

from onnx_qmoe.rules.graph.constants import constant, integers, splat_value
from onnx_qmoe.rules.graph.inference import sizes_in
from onnx_qmoe.rules.graph.mismatch import KEEP_INSIDE, LEAVE_IN_FLOAT, Mismatch
from onnx_qmoe.rules.graph.nodes import (
    attribute,
    axis_of,
    data_inputs,
    describe,
    is_choice,
    op_of,
    operand,
    operands,
    optional_operand,
    readers,
    skip,
)
from onnx_qmoe.rules.graph.operators import CASTS, COMPARISONS, CUTS, GATHERS, MEASURES, RESHAPES, SCATTERS, op_set
from onnx_qmoe.rules.graph.shapes import dims, dtype_of, size_along
from onnx_qmoe.rules.graph.slices import TO_THE_END, axis_slices
from onnx_qmoe.rules.graph.walks import memoized
from onnx_qmoe.rules.moe.bounds import bounds
from onnx_qmoe.rules.moe.traces import frozen_rows
from onnx_qmoe.rules.normalize.moves import keeps_order, only_moves

# What a value depends on, as bits.
REAL, CHOICE, SIZE, POSITION, COUNT = 1, 2, 4, 8, 16
_RAGGED = 32  # its number of rows depends on the routing
EXTENT = SIZE | POSITION | COUNT

REACHED = 2  # every probe passes a threshold as small as this
REMOVE_LIMIT = "apply that limit to the router's weights instead, where it is kept; or " + LEAVE_IN_FLOAT
_ARITHMETIC = op_set("Add Sub Mul Div Mod Neg Sum")
_SUMS = op_set("ReduceSum CumSum")
_NEEDS_A_LOOK = CUTS | GATHERS | SCATTERS | MEASURES | COMPARISONS | CASTS | {"NonZero"}


class Accounts:
    """What each value of a region depends on. The rules account for the `named` nodes; the `kept` stay in the graph."""

    def __init__(
        self, named: Collection[ir.Node], kept: Collection[ir.Node], feature_cuts: Collection[ir.Node], classes: int
    ) -> None:
        self.named, self._kept, self.feature_cuts, self.classes = named, kept, feature_cuts, classes
        self.given: Mapping[ir.Value, int] = {}
        self._dependencies: dict[ir.Value | None, int] = {}
        self._deciders: dict[ir.Value | None, Mismatch] = {}  # for kept values that hold a limit

    def check(self, nodes: Iterable[ir.Node], given: Mapping[ir.Value, int]) -> None:
        """Raise Mismatch at the node that breaks the rule. `given` has the region's inputs and the routing's values."""
        self.given = given
        self._dependencies.update(given.items())
        for node in nodes:
            if node in self._kept:
                self._follow_kept(node, given)
                continue
            if self._deciders and node.op_type not in MEASURES:
                self._check_no_decider(node)
            held = self.of(*node.inputs)
            if held & (EXTENT | _RAGGED) or node not in self.named or node.op_type in _NEEDS_A_LOOK:
                held = self._of_result(node)
            elif held & REAL:
                held = REAL
            self._dependencies.update(dict.fromkeys(node.outputs, held))
            if node.op_type == "TopK":
                self._dependencies[node.outputs[1]] = _ragged_like(POSITION, held)

    def _follow_kept(self, node: ir.Node, given: Mapping[ir.Value, int]) -> None:
        """Sort the results of a node that stays. A limit is safe here, if it reaches the experts only as a weight."""
        deciders = [self._deciders[value] for value in node.inputs if value in self._deciders]
        held = REAL
        try:
            if node.op_type in MEASURES or not any(self.of(value) & REAL for value in data_inputs(node)):
                held = self._of_result(node)
            elif any(self.of(value) & EXTENT for value in data_inputs(node)):
                raise decides(node, "multiplies by")
        except Mismatch as mismatch:
            deciders.append(mismatch)
        for value in (value for value in node.outputs if value not in given):
            self._dependencies[value] = CHOICE if is_choice(value) else held
            if deciders and node.op_type not in MEASURES:
                self._deciders[value] = deciders[0]

    def _check_no_decider(self, node: ir.Node) -> None:
        for value in node.inputs:
            if value in self._deciders:
                raise self._deciders[value]

    def of(self, *values: ir.Value | None) -> int:
        """What these values depend on."""
        held = 0
        for value in values:
            held |= self._dependencies.get(value, 0)
        return held

    def _of_result(self, node: ir.Node) -> int:
        """What the node's result depends on."""
        op, held = op_of(node), self.of(*data_inputs(node))
        if op in MEASURES:
            return SIZE
        if op in CUTS or op == "Pad":
            return held | self._cut(node)
        if op in GATHERS or op in SCATTERS:
            held = self._indexed(node, held)
        if op == "NonZero" or (op == "Range" and held & COUNT and not held & REAL):
            return POSITION | _RAGGED
        if held & REAL:
            return self._real(node, held)
        if op == "Range":
            return POSITION
        if op in _SUMS and node not in self.named:
            return _counted(held)
        if held & EXTENT and (op in COMPARISONS or op in CASTS) and dtype_of(node.outputs[0]) == ir.DataType.BOOL:
            return _ragged_like(CHOICE, held)  # which the probes see both true and false
        return held

    def _real(self, node: ir.Node, held: int) -> int:
        """What the result of a node on real numbers depends on."""
        op = op_of(node)
        if _tests_for_zero(node):
            return _ragged_like(CHOICE, held)
        if not (node in self.named or only_moves(node) or op in GATHERS or not readers(node.outputs[0])):
            raise Mismatch(f"{describe(node)} is not part of any expert's computation", KEEP_INSIDE, node)
        if held & EXTENT:
            raise decides(node, "weights tokens by")
        if held & _RAGGED and _fixes_the_rows(node):
            raise frozen_rows(f"{describe(node)} gives them the shape {integers(node.inputs[1])}", node)
        if op == "Concat" or op in SCATTERS or op.startswith("Reduce"):
            return REAL
        return held & (REAL | _RAGGED)

    def _indexed(self, node: ir.Node, held: int) -> int:
        """What the result of a gather or a scatter depends on."""
        index = self.of(node.inputs[1])
        if node.op_type == "Compress":
            if not index & CHOICE or index & EXTENT:
                raise decides(node, "selects rows by")
            return held | _RAGGED
        if node.op_type in SCATTERS:
            if held & REAL or attribute(node, "reduction", "none") != "add":
                return (held or index) & ~_RAGGED
            return _counted(held | index)
        if not held and splat_value(node.inputs[0]) is not None:
            return index & _RAGGED
        return _ragged_like(held or index, index)

    def _cut(self, node: ir.Node) -> int:
        """Check that a cut is no limit, and return _RAGGED if the length of its piece depends on the routing."""
        op, limits = node.op_type, self.of(*node.inputs[1:3])
        if op == "SequenceAt" or (op == "Split" and not limits & COUNT):
            return 0
        if op == "Split":  # the pieces add up to the whole, or the node fails
            return _RAGGED
        if limits & COUNT and not limits & POSITION and op != "Pad":  # between cumulated counts
            return _RAGGED
        if node in self.feature_cuts and _cuts_one_axis(node):
            return 0
        if not limits and _is_reached(node, max(self.classes + 1, REACHED), self.of(node.inputs[0]) & EXTENT == COUNT):
            return 0
        by_sizes = op == "Slice" and limits == SIZE
        if by_sizes and (_only_updates_a_scatter(node.outputs[0]) or _is_a_chunk(node)):
            return 0
        if limits:
            raise decides(node, "takes its bounds from")
        reason = f"{describe(node)} cuts an axis of open size at a fixed place, so it may decide which tokens count"
        raise Mismatch(reason, REMOVE_LIMIT, node)


def _ragged_like(held: int, other: int) -> int:
    """The first dependencies, with as many rows as the other value has."""
    return (held & ~_RAGGED) | (other & _RAGGED)


def _counted(held: int) -> int:
    """What a sum over the rows depends on."""
    return (held & ~(CHOICE | _RAGGED)) | COUNT


def _fixes_the_rows(node: ir.Node) -> bool:
    """Whether a Reshape or an Expand gives its result a constant number of rows."""
    if op_of(node) not in ("Reshape", "Expand"):
        return False
    shape = integers(node.inputs[1]) or [0]
    if node.op_type == "Reshape":
        return min(shape) > 0
    return len(shape) > 1 and min(shape) > 1


def _tests_for_zero(node: ir.Node) -> bool:
    if node.op_type in CASTS:
        return dtype_of(node.outputs[0]) == ir.DataType.BOOL
    return node.op_type in ("Greater", "Equal") and splat_value(node.inputs[1]) == 0


def decides(node: ir.Node, how: str) -> Mismatch:
    reason = f"{describe(node)} {how} a size, a position or a count, so it may decide which tokens count"
    return Mismatch(reason, REMOVE_LIMIT, node)


# The reasons why a cut can hide nothing from the probes


def _is_small(value: ir.Value | None) -> bool:
    if value is None or dtype_of(skip(_is_cast, value)) == ir.DataType.BOOL:
        return True
    low, high = bounds(value)
    return low >= -REACHED and high <= REACHED


def _is_cast(node: ir.Node) -> bool:
    return op_of(node) in CASTS and dtype_of(node.outputs[0]) != ir.DataType.BOOL


def _cuts_one_axis(node: ir.Node) -> bool:
    return node.op_type != "Slice" or len([cut for cut in axis_slices(node) if not cut.spans_the_axis]) == 1


def _is_reached(node: ir.Node, largest_index: int, of_counts: bool) -> bool:
    """Whether the probes reach all that literal bounds can do: the axis has a fixed size, or they are small."""
    source = operand(node, 0)
    if node.op_type == "Pad":
        return _is_small(node.inputs[1])
    if node.op_type == "SplitToSequence":
        sizes = optional_operand(node, 1)
        return _is_small(sizes) or size_along(source, axis_of(node)) is not None
    for axis, start, stop, _ in axis_slices(node):
        if size_along(source, axis) is not None:
            continue
        if start is None or stop is None:
            return False
        picks_experts = (of_counts or stop == start + 1) and 0 <= start < stop <= largest_index
        if not picks_experts and any(REACHED < abs(bound) < TO_THE_END for bound in (start, stop)):
            return False
    return True


def _only_updates_a_scatter(value: ir.Value) -> bool:
    """Whether only scatters read the value, as updates. They fail if those are too few, so no cut goes unseen."""
    for node in readers(value):
        is_update = node.op_type in SCATTERS and node.inputs[2] is value and value not in node.inputs[:2]
        if not is_update and not (keeps_order(node) and _only_updates_a_scatter(node.outputs[0])):
            return False
    return bool(readers(value))


def _is_a_chunk(node: ir.Node) -> bool:
    """Whether a Slice's bounds are fractions of its own axis, which is the experts' or the slots'."""
    axes_are_fixed = all(size_along(operand(node, 0), cut.axis) for cut in axis_slices(node))
    return axes_are_fixed and all(map(_is_fixed_size, operands(node)[1:3]))


@memoized
def _is_fixed_size(value: ir.Value) -> bool:
    """Whether the value is arithmetic on literals and on the sizes of fixed axes."""
    node, sizes = value.producer(), sizes_in(value, dims)
    if node is None or constant(value) is not None or (sizes and None not in sizes):
        return True
    return op_of(node) in _ARITHMETIC | RESHAPES | CASTS and all(map(_is_fixed_size, data_inputs(node)))
