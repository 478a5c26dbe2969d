"""Gather(a, i), Slice(a, i, i + 1), output i of Split(a) or SequenceAt(SplitToSequence(a), i) -> a[i]"""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import integers
from onnx_qmoe.rules.graph.nodes import axis_of, operand, producer_of
from onnx_qmoe.rules.graph.shapes import dims, size_along
from onnx_qmoe.rules.graph.slices import axis_slices


class Pick(NamedTuple):
    """One fixed row, column or piece of a tensor."""

    source: ir.Value
    axis: int | None
    place: int
    nodes: list[ir.Node]

    @property
    def among(self) -> int | None:
        """The size of the axis."""
        return size_along(self.source, self.axis)


def pick_of(value: ir.Value) -> Pick | None:
    node = producer_of(value, "Gather", "Slice", "Split", "SequenceAt")
    if node is None:
        return None
    nodes = cutting_nodes(node)
    source = operand(nodes[-1], 0)
    if node.op_type == "Slice":
        picks = [(cut.axis, cut.start or 0) for cut in axis_slices(node) if cut.takes_one]
    elif node.op_type == "Split":
        picks = [(axis_of(node), value.index() or 0)]
    else:
        picks = [(axis_of(nodes[-1]), place) for place in integers(operand(node, 1)) or ()]
    if len(picks) != 1:
        return None
    return Pick(source, *picks[0], nodes)


def cutting_nodes(node: ir.Node) -> list[ir.Node]:
    """The node, followed by the SplitToSequence that it reads, if any. The last of them reads the whole tensor."""
    split = producer_of(node.inputs[0], "SplitToSequence")
    if split is None:
        return [node]
    return [node, split]


def cuts_along_rows(node: ir.Node) -> bool:
    """Whether a cut or a pick takes entries of a list of rows, as opposed to one coordinate of them all."""
    node = cutting_nodes(node)[-1]
    source = operand(node, 0)
    axes: list[int | None] = [axis_of(node)]
    if node.op_type == "Slice":
        axes = [cut.axis for cut in axis_slices(node)]
    if producer_of(source, "NonZero"):
        return axes in ([1], [-1])
    return axes == [0] or (axes == [-1] and len(dims(source) or ()) == 1)
