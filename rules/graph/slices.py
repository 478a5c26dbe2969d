"""The bounds of a Slice, axis by axis."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import integers
from onnx_qmoe.rules.graph.nodes import operand, optional_operand
from onnx_qmoe.rules.graph.walks import memoized

TO_THE_END = 2**31 - 1  # what exporters write, at least, for an open slice


class AxisSlice(NamedTuple):
    """What a Slice takes of one axis. A field is None if it is computed at run time."""

    axis: int | None
    start: int | None
    stop: int | None
    step: int | None

    @property
    def spans_the_axis(self) -> bool:
        return self.start == 0 and self.stop is not None and self.stop >= TO_THE_END

    @property
    def takes_one(self) -> bool:
        return self.start is not None and self.stop == self.start + 1


@memoized
def axis_slices(node: ir.Node) -> list[AxisSlice]:
    starts, stops = integers(operand(node, 1)), integers(operand(node, 2))
    axes, steps = integers(optional_operand(node, 3)), integers(optional_operand(node, 4))
    count = len(starts or stops or axes or [0])
    if optional_operand(node, 3) is None:
        axes = list(range(count))
    if optional_operand(node, 4) is None:
        steps = [1] * count
    rows = itertools.zip_longest(range(count), axes or (), starts or (), stops or (), steps or ())
    return [AxisSlice(*row[1:]) for row in rows]
