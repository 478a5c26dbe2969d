"""The accounting rule: nothing that a rewrite removes may decide whether, or how much, a token counts.

A probe finds only the limits that it reaches, so this must hold on paper. Each value of a region is sorted by what
it depends on.

- Real numbers, which are x and the weights, pass only through nodes that a rule has named, and through moves.
- What depends on the router's choice alone is a function of a slot and an expert, and the probes cover every pair.
- Sizes, positions and counts may shape, index and move rows, with sums and products: a polynomial that is right at
  the probes' sizes is right at all. Anything with a kink could hide a threshold, and needs one of the reasons below.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import filling, integers
from onnx_qmoe.rules.graph.mismatch import KEEP_INSIDE, LEAVE_IN_FLOAT, Mismatch
from onnx_qmoe.rules.graph.nodes import (
    CASTS,
    COMPARISONS,
    CUTS,
    GATHERS,
    MEASURES,
    SCATTERS,
    attribute,
    contents_read,
    data_inputs,
    describe,
    op_of,
    op_set,
    operand,
    optional_operand,
    readers,
)
from onnx_qmoe.rules.graph.plumbing import is_no_op, only_moves
from onnx_qmoe.rules.graph.shapes import dtype_of, fixed_sizes, size_along
from onnx_qmoe.rules.moe.thresholds import (
    ARITHMETIC,
    REACHED,
    cut_axes,
    extremes,
    is_reached,
    is_regular_table,
    is_small,
    only_updates_a_scatter,
    sizes_are_fixed,
)
from onnx_qmoe.rules.moe.traces import frozen_rows

# What a value depends on, as bits.
REAL, CHOICE, SIZE, POSITION, COUNT = 1, 2, 4, 8, 16
_SCALED = 32  # a literal number went into it
_SIGNED = 64  # it can cross zero at a size that no probe reaches
_RAGGED = 128  # its number of rows depends on the routing
_EXTENT = SIZE | POSITION | COUNT

_KINKED = COMPARISONS | op_set("Min Max Clip Abs Sign Floor Ceil OneHot NonZero ReduceMin ReduceMax")
_SUMS = op_set("ReduceSum CumSum")
_REMOVE_LIMIT = "apply that limit to the router's weights instead, where it is kept; or " + LEAVE_IN_FLOAT


class Accounts:
    """`named`: the nodes that the rules account for. `kept`: those that stay in the graph."""

    def __init__(
        self, named: Collection[ir.Node], kept: Collection[ir.Node], feature_cuts: Collection[ir.Node], classes: int
    ) -> None:
        self._named, self._kept, self._feature_cuts = named, kept, feature_cuts
        self._largest_period = max(classes + 1, REACHED)
        self._sorts: dict[ir.Value | None, int] = {}
        self._deciders: dict[ir.Value | None, Mismatch] = {}  # for kept values that hold a limit

    def check(self, nodes: Iterable[ir.Node], given: Mapping[ir.Value, int]) -> None:
        """Raises Mismatch, naming the node. `given` sorts the region's inputs and the routing's values."""
        sorts = self._sorts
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
            if held > REAL | CHOICE or node not in self._named or node.op_type in _NEEDS_A_LOOK:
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
            if node.op_type in MEASURES or not any(self._of(value) & REAL for value in data_inputs(node)):
                held = self._sort(node)
            elif any(self._of(value) & _EXTENT for value in data_inputs(node)):
                raise _decides(node, "multiplies by")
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

    def _of(self, *values: ir.Value | None) -> int:
        held = 0
        for value in values:
            held |= self._sorts.get(value, 0)
        return held

    def _sort(self, node: ir.Node) -> int:
        """What the node's result depends on."""
        op, held = op_of(node), self._of(*data_inputs(node))
        if op in MEASURES:
            return SIZE
        if op in CUTS or op == "Pad":
            return held | self._cut(node)
        if op in GATHERS or op in SCATTERS:
            held = self._indexed(node, held)
        if held & REAL:
            return self._real(node, held)
        if op == "NonZero":
            self._check_kink(node, held)
            return POSITION | _RAGGED
        if op == "Range":
            return POSITION | (_RAGGED if held & COUNT else 0) | self._arithmetic(node) & _SIGNED
        if op == "TopK" and held & CHOICE and held & _EXTENT and held & _SCALED:
            raise _decides(node, "sorts by a fixed multiple of ids and by")
        if op in _SUMS and node not in self._named:
            return held & ~(CHOICE | _RAGGED) | COUNT
        if held & _EXTENT and (op in _KINKED or op in CASTS):
            self._check_kink(node, held)
            if dtype_of(node.outputs[0]) == ir.DataType.BOOL:  # which the probes see both true and false
                return CHOICE | held & _RAGGED
        if held & _EXTENT and (op in ARITHMETIC or op in ("Concat", "Where")):
            return held | self._arithmetic(node)
        return held

    def _real(self, node: ir.Node, held: int) -> int:
        op = op_of(node)
        if op == "NonZero":
            return POSITION | _RAGGED
        if _tests_for_zero(node):
            return CHOICE | held & _RAGGED
        if not (node in self._named or only_moves(node) or op in GATHERS or not readers(node.outputs[0])):
            raise Mismatch(f"{describe(node)} is not part of any expert's computation", KEEP_INSIDE, node)
        if held & _EXTENT:
            raise _decides(node, "weights tokens by")
        shape = integers(node.inputs[1]) if op in ("Reshape", "Expand") and held & _RAGGED else None
        if shape and min(shape) > (op == "Expand") and (op == "Reshape" or len(shape) > 1):
            raise frozen_rows(f"{describe(node)} gives them the shape {shape}", node)
        if op == "Concat" or op in SCATTERS or op.startswith("Reduce"):
            return REAL
        return held & (REAL | _RAGGED)

    def _indexed(self, node: ir.Node, held: int) -> int:
        index = self._of(node.inputs[1])
        if node.op_type == "Compress":
            if not index & CHOICE or index & _EXTENT:
                raise _decides(node, "selects rows by")
            return held | _RAGGED
        if node.op_type in SCATTERS:
            if held & REAL or attribute(node, "reduction", "none") != "add":
                return (held or index) & ~_RAGGED
            return (held | index) & ~(CHOICE | _RAGGED) | COUNT
        if not held and filling(node.inputs[0]) is not None:
            return index & _RAGGED
        if not held and index & _EXTENT and not is_regular_table(operand(node, 0)):
            raise _decides(node, "looks up a table by")
        return (held or index) & ~_RAGGED | index & _RAGGED

    def _arithmetic(self, node: ir.Node) -> int:
        """What its literal operands, and subtraction, add to a size, a position or a count."""
        op, found = node.op_type, 0
        if op in ("Div", "Mod") and self._of(node.inputs[1]) & _EXTENT and not self._is_token_axis(operand(node, 1)):
            raise _decides(node, "takes its divisor from")
        for index, value in enumerate(node.inputs):
            literal = None if self._of(value) else extremes(value)
            if literal is None or literal == (0, 0):
                continue
            if literal != (1, 1) or op not in ("Mul", "Div"):
                found |= _SCALED
            if op in ("Div", "Mod") and index == 1 and literal[1] > self._largest_period:
                raise _decides(node, f"divides by {literal[1]:g}")
            if literal[0] < -REACHED or (op == "Mul" and literal[0] < 0):
                found |= _SIGNED
        if op == "Neg" or (op == "Sub" and not is_small(node.inputs[1])):
            found |= _SIGNED
        return found

    def _is_token_axis(self, divisor: ir.Value) -> bool:
        """Whether a computed divisor is one that the probes vary, or one as small as k or E."""
        fixed = fixed_sizes(divisor)
        return self._of(divisor) == SIZE and max(fixed or [0]) <= self._largest_period

    def _check_kink(self, node: ir.Node, held: int) -> None:
        """Allowed against a threshold that every probe passes, as in a floor division or a wrapped index."""
        op = node.op_type
        if not held & _EXTENT or (is_no_op(node) and op not in CASTS) or not readers(node.outputs[0]):
            return
        if op in CASTS:
            dtype = dtype_of(node.outputs[0])
            if dtype != ir.DataType.BOOL and (dtype is None or dtype.bitwidth < 32):
                raise _decides(node, "rounds")
            if dtype != ir.DataType.BOOL:
                return
        varying = [value for value in contents_read(node) if self._of(value)]
        thresholds = [value for value in contents_read(node) if value is not None and value not in varying]
        if op in ("OneHot", "ReduceMin", "ReduceMax") or len(varying) > 1 or held & _SIGNED:
            raise _decides(node, "compares")
        names_an_expert = op == "Equal" and node in self._named and held & _EXTENT == POSITION
        if not names_an_expert and not all(map(is_small, thresholds)):
            raise _decides(node, "compares")

    def _cut(self, node: ir.Node) -> int:
        """A cut may be no narrower than its bounds say, and the bounds no limit. Says whether the piece is ragged."""
        op = node.op_type
        limits = self._of(*node.inputs[1:3]) if op != "SequenceAt" else 0
        if op == "Split" or op == "SequenceAt":  # the pieces add up to the whole, or the node fails
            return _RAGGED if limits & COUNT else 0
        if limits & COUNT and not limits & (_SCALED | POSITION) and op != "Pad":  # between cumulated counts
            return _RAGGED
        if node in self._feature_cuts and cut_axes(node) == 1:
            return 0
        if not limits and is_reached(node, self._largest_period, self._of(node.inputs[0]) & _EXTENT == COUNT):
            return 0
        by_sizes = op == "Slice" and limits & ~(_SCALED | _SIGNED) == SIZE
        if by_sizes and (only_updates_a_scatter(node.outputs[0]) or self._is_a_chunk(node)):
            return 0
        if limits:
            raise _decides(node, "takes its bounds from")
        reason = f"{describe(node)} cuts an axis of open size at a fixed place, so it may decide which tokens count"
        raise Mismatch(reason, _REMOVE_LIMIT, node)

    def _is_a_chunk(self, node: ir.Node) -> bool:
        """Whether its bounds are fractions of its own axis, which is the experts' or the slots'."""
        axes = integers(optional_operand(node, 3)) or [0]
        return all(size_along(operand(node, 0), axis) for axis in axes) and sizes_are_fixed(node.inputs[1:3])


_NEEDS_A_LOOK = CUTS | GATHERS | SCATTERS | MEASURES | COMPARISONS | CASTS | {"NonZero"}


def _decides(node: ir.Node, how: str) -> Mismatch:
    reason = f"{describe(node)} {how} a size, a position or a count, so it may decide which tokens count"
    return Mismatch(reason, _REMOVE_LIMIT, node)


def _tests_for_zero(node: ir.Node) -> bool:
    if node.op_type in CASTS:
        return dtype_of(node.outputs[0]) == ir.DataType.BOOL
    return node.op_type in ("Greater", "Equal") and filling(node.inputs[1]) == 0
