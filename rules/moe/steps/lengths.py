"""Where the shape of a node's result steps. A Slice of the last rows is a Max, and one with a stride a Div."""

from __future__ import annotations

import math

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import constant, integers, is_a_range
from onnx_qmoe.rules.graph.inference import sizes_in
from onnx_qmoe.rules.graph.nodes import axis_of, operand, operands, optional_operand
from onnx_qmoe.rules.graph.operators import COMPARISONS, GATHERS, SCATTERS, op_set
from onnx_qmoe.rules.graph.shapes import dims, size_along
from onnx_qmoe.rules.graph.slices import TO_THE_END, axis_slices
from onnx_qmoe.rules.graph.walks import memoized
from onnx_qmoe.rules.moe.accounting import CHOICE, COUNT, decides
from onnx_qmoe.rules.moe.steps import arithmetic
from onnx_qmoe.rules.moe.steps.growth import Growth, Steps, between, merged, union
from onnx_qmoe.rules.moe.steps.ledger import Ledger

TAKE_A_SHAPE = op_set("Reshape Expand Tile ConstantOfShape Split SplitToSequence")
_TAKE_LENGTHS = TAKE_A_SHAPE | op_set("Slice Pad TopK OneHot")


@memoized
def range_length(ledger: Ledger, node: ir.Node) -> Growth:
    """The growth of the length of a Range whose inputs are in the ledger."""
    start, stop, stride = ledger.inputs(node)
    if ledger.are_counts(operand(node, 1), operand(node, 0)):
        length = between(stop, start)
    else:
        length = arithmetic.subtract(node, stop, start)
    if not length.follows and stride.number:
        return length.within(0, length.magnitude / abs(stride.number))
    return arithmetic.divide(node, length, stride)


def mask_steps(ledger: Ledger, node: ir.Node) -> Steps:
    """The steps of the mask that a NonZero or a Compress tests."""
    return arithmetic.is_nonzero(node, ledger.inputs(node)[-1]).steps


def length_steps(ledger: Ledger, node: ir.Node, steps: Steps) -> Steps:
    """The steps in the lengths of the node's result, given those in its inputs' lengths."""
    op = node.op_type
    if op == "Range":
        return range_length(ledger, node).steps
    if op in ("NonZero", "Compress"):
        return merged(steps, mask_steps(ledger, node))
    if op in _TAKE_LENGTHS:
        arguments = operands(node) if op == "ConstantOfShape" else operands(node)[1:]
        steps = merged(steps, *(ledger.contents(value).steps for value in arguments))
    if node in ledger.accounts.feature_cuts:
        return steps
    if op == "Slice":
        return _sliced(ledger, node, steps)
    if op == "Pad":
        return steps.delayed(ledger.contents(operand(node, 1)).magnitude)
    if op.startswith("Split") and size_along(operand(node, 0), axis_of(node)) is None:
        return steps.slowed(_period_of_split(node))
    return steps


def _sliced(ledger: Ledger, node: ir.Node, steps: Steps) -> Steps:
    """Add the steps of a Slice, which stops at the end of its axis and so compares each bound with a length."""
    for bound in operands(node)[1:3]:
        if ledger.depends_on(bound) and integers(bound) is None and not _is_a_size(ledger, bound):
            steps = steps.reaching(ledger.contents(bound).magnitude - 1)
    for axis, start, stop, stride in axis_slices(node):
        if size_along(operand(node, 0), axis) is not None:
            continue
        if stride is None:
            raise decides(node, "takes a computed stride over")
        distances = [abs(bound) for bound in (start, stop) if bound and abs(bound) < TO_THE_END]
        steps = steps.delayed(max(distances, default=0)).slowed(abs(stride))
    return steps


def _is_a_size(ledger: Ledger, bound: ir.Value) -> bool:
    """Whether the bound comes from sizes alone, which the accounting allows only where it drops nothing."""
    return not ledger.depends_on(bound) & (COUNT | CHOICE)


def _period_of_split(node: ir.Node) -> int:
    """The number by which a split divides its axis, unless it is given each piece's length."""
    given = optional_operand(node, 1)
    if given is None:
        return len(node.outputs)
    sizes = constant(given)
    if sizes is None or sizes.ndim:
        return 1
    return max(int(sizes), 1)


def span_of(ledger: Ledger, node: ir.Node) -> float:
    """How many elements of its result are there on any input."""
    op = node.op_type
    if op == "Range":
        length = range_length(ledger, node)
        if length.degree:
            return 1
        return length.most
    if op == "ConstantOfShape":
        return _fixed_elements(ledger, operand(node, 0))
    spans = [ledger.lengths(value).span for value in operands(node)]
    if op == "Expand":
        return max(spans[0], _fixed_elements(ledger, operand(node, 1)))
    if op == "Tile":
        return spans[0] * _fixed_elements(ledger, operand(node, 1))
    if op == "Concat":
        sizes = [size_along(part, axis_of(node)) or 0 for part in operands(node)]
        return max(sum(span if span > 1 else size for span, size in zip(spans, sizes, strict=True)), 1)
    if _is_one_hot(ledger, node, max(spans)):
        return 1
    if op == "OneHot":
        return spans[0] * ledger.contents(operand(node, 1)).most
    if op in arithmetic.ELEMENTWISE or op in GATHERS:
        return max(spans)
    return spans[0]


def _fixed_elements(ledger: Ledger, shape: ir.Value) -> float:
    return max(math.prod(filter(None, sizes_in(shape, dims) or ())), ledger.contents(shape).most)


def _is_one_hot(ledger: Ledger, node: ir.Node, span: float) -> bool:
    """Whether its fixed axes are the slots' and the experts', along which the probes cover every pair."""
    if span > ledger.k * (ledger.classes + 1):
        return False
    if node.op_type in SCATTERS:
        return bool(ledger.depends_on(node.inputs[1]) & CHOICE) and ledger.contents(operand(node, 0)).number is not None
    if node.op_type not in COMPARISONS and node.op_type != "OneHot":
        return False
    sides = operands(node)[:2]
    if not ledger.depends_on(*sides) & CHOICE or union(*map(ledger.contents, sides)).ceiling > ledger.classes + 1:
        return False
    return all(constant(side) is None or is_a_range(side) or ledger.lengths(side).span == 1 for side in sides)
