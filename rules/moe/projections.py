"""An expert's linear operators with their biases: the first found backwards from the activation, the last forwards."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import integer
from onnx_qmoe.rules.graph.linears import LinearOp, Operand, linear_of, operand_of
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.nodes import describe, op_of, operand, operands, producer_of, readers
from onnx_qmoe.rules.graph.operators import CUTS
from onnx_qmoe.rules.graph.slices import axis_slices
from onnx_qmoe.rules.graph.views import Weight
from onnx_qmoe.rules.moe.activations import Feed
from onnx_qmoe.rules.moe.layer import Linear
from onnx_qmoe.rules.normalize.moves import only_moves, through_moves
from onnx_qmoe.rules.normalize.picks import cutting_nodes
from onnx_qmoe.rules.normalize.row_indices import is_positional


class Bias(NamedTuple):
    node: ir.Node
    slot: int  # which of the node's inputs it is
    operand: Operand


@dataclasses.dataclass(frozen=True, eq=False)
class Projection:
    """One linear operator, or one for each expert joined by Concat, with the bias that follows."""

    linear_ops: tuple[LinearOp, ...]
    bias: Bias | None = None
    rows: slice | int = dataclasses.field(default_factory=lambda: slice(None))  # an integer picks a half
    cuts: tuple[ir.Node, ...] = ()  # what picks those rows
    cut_at_once: bool = False  # they are picked before anything reshapes the result
    gain: float = 1.0  # on its input

    @property
    def first(self) -> LinearOp:
        return self.linear_ops[0]

    @functools.cached_property
    def biases(self) -> list[Bias]:
        found = []
        for linear in self.linear_ops:
            own = linear.bias and operand_of(linear.bias)
            if own:
                found.append(Bias(linear.node, linear.bias_slot or 0, own))
        if self.bias is not None:
            found.append(self.bias)
        return found

    @functools.cached_property
    def matrices(self) -> list[Weight]:
        return [matrix for linear in self.linear_ops for matrix in linear.matrices]

    def linears(self, biased: bool = True) -> list[Linear]:
        matrices = self.matrices
        vectors = [vector for bias in self.biases if biased for vector in bias.operand.vectors]
        node, height = self.first.node, matrices[0].shape[0]
        computed = any(linear.bias is not None and not operand_of(linear.bias) for linear in self.linear_ops)
        if computed or (vectors and (len(vectors) != len(matrices) or vectors[0].shape != (height,))):
            raise Mismatch(
                f"what is added to {describe(node)} is not one bias vector an expert", "merge it into one bias", node
            )
        rows = self.rows
        if isinstance(rows, int):
            rows = self._rows_among(range(height))
        gains = [linear.gain * self.gain for linear in self.linear_ops for _ in linear.matrices]
        parts = itertools.zip_longest(matrices, vectors, gains)
        return [Linear(matrix, vector, rows, gain=gain) for matrix, vector, gain in parts]

    def _rows_among(self, rows: range) -> slice:
        """This projection's share of some rows of a fused gate and up matrix."""
        if isinstance(self.rows, int):
            rows = rows[self.rows * len(rows) // 2 : (self.rows + 1) * len(rows) // 2]
        else:
            rows = rows[self.rows]
        return slice(rows.start, rows.stop, rows.step)

    def row_blocks(self, count: int) -> list[Linear]:
        """Cut one wide projection into those of `count` experts."""
        whole = self.linears()[0]
        rows = range(whole.operand.shape[0])
        if self.cut_at_once:  # gate and up are separated before the experts are
            blocks = [slice(block.start, block.stop, block.step) for block in blocks_of(rows[whole.rows], count)]
        else:
            blocks = [self._rows_among(block) for block in blocks_of(rows, count)]
        return [dataclasses.replace(whole, rows=block) for block in blocks]


def blocks_of(rows: range, count: int) -> list[range]:
    size = len(rows) // count
    return [rows[index * size : (index + 1) * size] for index in range(count)]


def _half(node: ir.Node, value: ir.Value) -> slice | int | None:
    """Which features of a fused gate and up result the node takes. The proof checks the axis and the bounds."""
    if node.op_type == "Slice":
        cut = axis_slices(node)[-1]
        if cut.start is not None and cut.step == 2:
            return slice(cut.start, None, 2)
        return 0 if cut.start == 0 else 1
    if node.op_type == "Split" and len(node.outputs) == 2:
        return value.index()
    if producer_of(node.inputs[0], "SplitToSequence"):
        return (integer(node.inputs[1]) or 0) % 2
    return None


def _bias_of(node: ir.Node | None, data: ir.Value | None = None) -> Bias | None:
    """The first input of the node, other than `data`, that is stored."""
    if node is None:
        return None
    for index, value in enumerate(operands(node)):
        found = operand_of(value)
        if found is not None and value is not data:
            return Bias(node, index, found)
    return None


def _joined_linear_ops(value: ir.Value, feed: Feed, seen: list[ir.Node]) -> tuple[LinearOp, ...]:
    """The operator that gives the value, or those that a Concat joins into it. Empty if anything else does."""
    parts, joined = [value], producer_of(value, "Concat")
    if joined is not None:
        seen.append(joined)
        parts = operands(joined)
    found = []
    for part in parts:
        linear = linear_of(through_moves(part, seen))
        if linear is None or linear.factor:
            return ()
        if linear.node.op_type == "FusedGemm" and linear.node is not feed.fused_into:
            return ()
        found.append(linear)
    return tuple(found)


def first_projection(feed: Feed, seen: list[ir.Node]) -> Projection | None:
    """The gate or up projection that gives this input of the activation."""
    if feed.rows is not None:
        return _some_rows(feed, feed.rows, [], seen)
    value = through_moves(feed.value, seen)
    node = producer_of(value, "Split", "SequenceAt", "Slice")
    rows = None if node is None else _half(node, value)
    if node is None or rows is None:
        return _all_rows(feed, seen)
    cuts = cutting_nodes(node)
    seen += cuts
    return _some_rows(feed._replace(value=operand(cuts[-1], 0)), rows, cuts, seen)


def _some_rows(feed: Feed, rows: slice | int, cuts: list[ir.Node], seen: list[ir.Node]) -> Projection | None:
    whole = _all_rows(feed, seen)
    if whole is None or feed.fused_into is not None:
        return None
    cut_at_once = linear_of(_before_bias(feed.value)) is not None
    return dataclasses.replace(whole, rows=rows, cuts=tuple(cuts), cut_at_once=cut_at_once)


def _all_rows(feed: Feed, seen: list[ir.Node]) -> Projection | None:
    value = through_moves(feed.value, seen)
    if feed.fused_into not in (None, value.producer()):
        bias = _bias_of(feed.fused_into)
        if bias is None:
            return None
    else:
        bias = _bias_of(producer_of(value, "Add"))
        if bias is not None:
            seen.append(bias.node)
            value = through_moves(_before_bias(value), seen)
    linear_ops = _joined_linear_ops(value, feed, seen)
    if not linear_ops:
        return None
    return Projection(linear_ops, bias)


def _through_row_picks(value: ir.Value, seen: list[ir.Node]) -> ir.Value:
    """Go back to the value that one expert's rows were cut from."""
    value = through_moves(value, seen)
    node = producer_of(value, "Gather", *CUTS)
    if node is None or (node.op_type == "Gather" and not is_positional(operand(node, 1))):
        return value
    cuts = cutting_nodes(node)
    seen += cuts
    return through_moves(operand(cuts[-1], 0), seen)


def _bias_after(value: ir.Value, seen: list[ir.Node]) -> Bias | None:
    """The bias that is added to the value, perhaps after it has been moved."""
    moves: list[ir.Node] = []
    following = readers(value)
    while len(following) == 1 and only_moves(following[0]) and following[0].inputs[0] is value:
        moves.append(following[0])
        value = following[0].outputs[0]
        following = readers(value)
    if len(following) != 1 or op_of(following[0]) != "Add":
        return None
    bias = _bias_of(following[0], value)
    if bias is not None:
        seen += [*moves, bias.node]
    return bias


def last_projection(linear: LinearOp, seen: list[ir.Node]) -> tuple[Projection, ir.Value, ir.Value] | None:
    """The projection that starts with this operator, its input and its output. In a Concat only the first does."""
    if linear.node.op_type == "FusedGemm":  # it ends in an activation
        return None
    linear_ops: tuple[LinearOp, ...] = (linear,)
    output = linear.node.outputs[0]
    hidden = through_moves(linear.data, seen)
    concats = [node for node in readers(output) if op_of(node) == "Concat"]
    if concats and producer_of(hidden, "Gather", *CUTS):
        joined = concats[0]
        if joined.inputs[0] is not output:
            return None
        members = tuple(filter(None, map(linear_of, operands(joined))))
        sources = {_through_row_picks(member.data, seen) for member in members}
        if len(members) == len(joined.inputs) and len(sources) == 1:
            linear_ops, hidden, output = members, sources.pop(), joined.outputs[0]
            seen.append(joined)
    bias = _bias_after(output, seen)
    if bias is not None:
        output = bias.node.outputs[0]
    return Projection(linear_ops, bias), hidden, output


def _before_bias(value: ir.Value) -> ir.Value:
    bias = _bias_of(producer_of(value, "Add"))
    if bias is None:
        return value
    return operand(bias.node, 1 - bias.slot)
