"""Which axes a size is the length of, and whether those are the axes of the layer's tokens."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import constant, integers
from onnx_qmoe.rules.graph.linears import linear_of
from onnx_qmoe.rules.graph.nodes import attribute, op_of, operand, operands
from onnx_qmoe.rules.graph.operators import BROADCASTING, RESHAPES, SAME_SHAPE
from onnx_qmoe.rules.graph.shapes import dims, dtype_of, width
from onnx_qmoe.rules.graph.slices import axis_slices
from onnx_qmoe.rules.graph.walks import memoized, walk
from onnx_qmoe.rules.graph.weights import is_static
from onnx_qmoe.rules.normalize.moves import keeps_order, through_reshapes

_ANY_RANK = 32


class Axes(NamedTuple):
    """The lengths of some axes of one tensor, each taken once."""

    tensor: ir.Value
    numbers: tuple[int, ...]
    multiplied: bool = False  # otherwise they are listed

    @property
    def is_one_number(self) -> bool:
        return self.multiplied or len(self.numbers) == 1


@memoized
def axes_measured(size: ir.Value) -> Axes | None:
    """The axes whose lengths the value holds, if it holds nothing else."""
    node = through_reshapes(size).producer()
    op = op_of(node)
    if node is None or op not in ("Shape", "Size", "Gather", "Slice", "Mul", "ReduceProd"):
        return None
    source = operand(node, 0)
    if op in ("Shape", "Size"):
        every = range(len(dims(source) or range(_ANY_RANK)))
        return Axes(source, tuple(every[attribute(node, "start", 0) : attribute(node, "end")]), op == "Size")
    first = axes_measured(source)
    if first is None:
        return None
    if op == "ReduceProd":
        return first._replace(multiplied=True)
    if op == "Mul":
        return _product(first, axes_measured(operand(node, 1)))
    return _picked(node, first)


def _product(first: Axes, second: Axes | None) -> Axes | None:
    if second is None or second.tensor is not first.tensor or set(first.numbers) & set(second.numbers):
        return None
    if not (first.is_one_number and second.is_one_number):
        return None
    return Axes(first.tensor, first.numbers + second.numbers, multiplied=True)


def _picked(node: ir.Node, listed: Axes) -> Axes | None:
    """The axes that a Gather or a Slice takes from a list of them."""
    picks, count = integers(operand(node, 1)) or [], len(listed.numbers)
    if len(picks) != 1 or listed.multiplied:
        return None
    if node.op_type == "Gather":
        if not -count <= picks[0] < count:
            return None
        return listed._replace(numbers=(listed.numbers[picks[0]],))
    cut = axis_slices(node)[0]
    if cut.stop is None or cut.step != 1:
        return None
    return listed._replace(numbers=listed.numbers[cut.start : cut.stop])


def is_token_axis(tensor: ir.Value, axis: int, outside: Collection[ir.Value]) -> bool:
    """Whether the probes set its length. `outside`: the region's inputs, and the values that it only measures."""
    while tensor not in outside:
        node = tensor.producer()
        if node is None or not keeps_order(node):
            return False
        if width(tensor) is None or width(tensor) != width(operand(node, 0)):
            return False
        tensor, axis = operand(node, 0), 0
    dtype = dtype_of(tensor)
    if dtype is not None and not dtype.is_floating_point():  # token ids have no features
        return True
    return axis == 0 or axis < len(dims(tensor) or ()) - 1


def has_the_tokens_of(value: ir.Value, x: ir.Value) -> bool:
    """Whether the value and x come from one tensor, through nodes that keep its rows."""
    if value.is_graph_input():
        return _shares_a_batch(value, _lineage(x)[-1])
    return not set(_lineage(value)).isdisjoint(walk([x], _row_sources))


def _shares_a_batch(given: ir.Value, origin: ir.Value) -> bool:
    """Whether two inputs share a batch. If x leads back to no input, as behind an attention, any is taken to."""
    if given is origin or not origin.is_graph_input():
        return True
    names = [{size.value for size in each.shape or () if not isinstance(size, int)} for each in (given, origin)]
    return any(names[0] & names[1])


def _lineage(value: ir.Value) -> list[ir.Value]:
    """The value, and one line of those whose rows it has."""
    found = [value]
    while sources := _row_sources(found[-1]):
        found.append(sources[0])
    return found


def _row_sources(value: ir.Value) -> list[ir.Value]:
    node, linear = value.producer(), linear_of(value)
    if linear is not None:
        return [linear.data]
    if node is None:
        return []
    if node.op_type in BROADCASTING:
        return [source for source in operands(node) if constant(source) is None and not is_static(source)]
    if node.op_type in SAME_SHAPE or node.op_type in RESHAPES or node.op_type == "Transpose":
        return [operand(node, 0)]
    if node.op_type == "TopK" and constant(operand(node, 1)) is not None:
        return [operand(node, 0)]
    if node.op_type == "Gather" and is_static(operand(node, 0)):
        return [operand(node, 1)]
    return []
