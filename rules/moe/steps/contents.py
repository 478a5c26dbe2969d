"""How the contents of a node's result grow, where those are no real numbers. Raises Mismatch for a limit."""

from __future__ import annotations

import functools
import math

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import axes_of, fill_of, is_a_range, scalar
from onnx_qmoe.rules.graph.inference import element_count
from onnx_qmoe.rules.graph.nodes import (
    attribute,
    axis_of,
    both_orders,
    data_inputs,
    op_of,
    operand,
    optional_operand,
    producer_of,
    skip,
)
from onnx_qmoe.rules.graph.operators import CASTS, CUTS, GATHERS, MEASURES, SCATTERS
from onnx_qmoe.rules.graph.shapes import dims, dtype_of, size_along
from onnx_qmoe.rules.moe.accounting import CHOICE, COUNT, EXTENT, POSITION, REAL, SIZE, decides
from onnx_qmoe.rules.moe.steps import arithmetic
from onnx_qmoe.rules.moe.steps.growth import TRUTH, Follows, Growth, between, exactly, merged, of_literal, union
from onnx_qmoe.rules.moe.steps.ledger import Ledger
from onnx_qmoe.rules.moe.steps.lengths import mask_steps, range_length
from onnx_qmoe.rules.moe.steps.token_axes import Axes, axes_measured, is_token_axis
from onnx_qmoe.rules.normalize.moves import is_no_op, only_moves

_FEATURES = 2048  # stands for the unknown length of an axis that may be the features': beyond the probes' reach


def growth_of(ledger: Ledger, node: ir.Node, value: ir.Value) -> Growth:
    op = node.op_type
    axes = axes_measured(value) if ledger.depends_on(value) & SIZE else None
    if axes is not None and op in MEASURES:
        return _size(ledger, axes)
    if axes is not None:
        return _size(ledger, axes).also(ledger.limit_in(node))
    if op == "NonZero" or (op == "TopK" and value.index() == 1):
        return _positions(ledger, node)
    if ledger.depends_on(*data_inputs(node)) & REAL:  # a test for zero, or a router's choice
        return chosen(ledger, value).also(ledger.limit_in(node))
    if op in CASTS:
        return arithmetic.cast(node, ledger.contents(operand(node, 0)))
    if op in arithmetic.ELEMENTWISE:
        return _elementwise(ledger, node)
    if op == "Range":
        return _range(ledger, node)
    if op in GATHERS or op in CUTS or op == "TopK":
        return _taken(ledger, node)
    if op in SCATTERS:
        return _scattered(ledger, node)
    if op in ("CumSum", "ReduceSum"):
        return _sum(ledger, node)
    if op in ("ReduceMin", "ReduceMax", "ReduceProd"):
        return _reduced(node, ledger.contents(operand(node, 0)))
    return _laid_out(ledger, node)


def chosen(ledger: Ledger, value: ir.Value) -> Growth:
    """The growth of a value that the router gives."""
    if dtype_of(value) == ir.DataType.BOOL:
        return TRUTH
    if ledger.depends_on(value) & REAL:
        return Growth()
    return Growth(0, ledger.classes)


def _size(ledger: Ledger, axes: Axes) -> Growth:
    sizes = [_length(ledger, axes.tensor, axis) for axis in axes.numbers]
    size = union(exactly(1), *sizes) if len(sizes) != 1 else sizes[0]
    if axes.multiplied:  # the open axes of one tensor share its rows between them
        fixed = math.prod(each.most for each in sizes if not each.degree)
        most = fixed * max((each.most for each in sizes if each.degree), default=1)
        if not size.degree:
            return size._replace(least=most, most=most)
        size = size._replace(least=0, most=most)
    if not size.degree:
        return size
    return size.also(ledger.lengths(axes.tensor).steps)


def _length(ledger: Ledger, tensor: ir.Value, axis: int) -> Growth:
    fixed = size_along(tensor, axis)
    if fixed is not None:
        return exactly(fixed)
    most = ledger.lengths(tensor).span
    if is_token_axis(tensor, axis, ledger.outside):
        most = 1
    elif ledger.depends_on(tensor) & REAL or tensor in ledger.outside:
        most = _FEATURES
    return Growth(0, most, 1, Follows.SIZE)


def _positions(ledger: Ledger, node: ir.Node) -> Growth:
    """The growth of the positions that a NonZero finds, or of a sort's order."""
    if node.op_type == "TopK" and ledger.depends_on(node.inputs[0]) & REAL:
        return chosen(ledger, node.outputs[1]).also(ledger.limit_in(node))
    lengths = ledger.lengths(operand(node, 0))
    steps = mask_steps(ledger, node) if node.op_type == "NonZero" else _sorted(ledger, node).steps
    return Growth(0, lengths.span, 1, Follows.POSITION, merged(steps, lengths.steps))


def _sorted(ledger: Ledger, node: ir.Node) -> Growth:
    """The growth of sorted keys. In one such as `ids * 4096 + position`, one part overtakes the other at some row."""
    keys = ledger.contents(operand(node, 0))
    if not keys.degree:
        return keys
    return keys._replace(steps=keys.steps.delayed(keys.most - 1))


def _elementwise(ledger: Ledger, node: ir.Node) -> Growth:
    inputs, spelt = ledger.inputs(node), _spelt_remainder(ledger, node)
    if spelt is not None:
        return arithmetic.remainder(node, *map(ledger.contents, spelt))
    if node.op_type == "Sub" and ledger.are_counts(operand(node, 0), operand(node, 1)):
        return between(*inputs)
    if _names_an_expert(ledger, node):
        return union(*inputs).within(0, 1)
    return arithmetic.elementwise(node, inputs)


def _spelt_remainder(ledger: Ledger, node: ir.Node) -> tuple[ir.Value, ir.Value] | None:
    """Find a and d in `a - a / d * d` on whole numbers."""
    product, dtype = producer_of(node.inputs[-1], "Mul"), dtype_of(node.outputs[0])
    if node.op_type != "Sub" or product is None or dtype is None or not dtype.is_integer():
        return None
    passes = functools.partial(_changes_nothing, ledger)
    dividend = skip(passes, operand(node, 0))
    for quotient, factor in both_orders(product):
        division = producer_of(skip(passes, quotient), "Div")
        if division is None or skip(passes, operand(division, 0)) is not dividend:
            continue
        divisor = operand(division, 1)
        if divisor is factor or (scalar(divisor) is not None and scalar(divisor) == scalar(factor)):
            return operand(node, 0), divisor
    return None


def _changes_nothing(ledger: Ledger, node: ir.Node) -> bool:
    """Whether the node passes its input on, as when a floor division corrects a positive quotient by 0."""
    if op_of(node) == "Sub":
        return ledger.contents(operand(node, 1)).number == 0
    return is_no_op(node) and dtype_of(node.outputs[0]) == dtype_of(operand(node, 0))


def _names_an_expert(ledger: Ledger, node: ir.Node) -> bool:
    """Whether this is Equal(NonZero(masks)[experts' axis], e)."""
    if node.op_type != "Equal" or node not in ledger.accounts.named:
        return False
    number = min(side.ceiling for side in ledger.inputs(node))
    return ledger.depends_on(*node.inputs) & EXTENT == POSITION and number <= ledger.classes


def _range(ledger: Ledger, node: ir.Node) -> Growth:
    start, stop, stride = ledger.inputs(node)
    if not union(start, stop, stride).follows:
        return union(start, stop)._replace(denominator=union(start, stride).denominator).also(stride.steps)
    steps = merged(start.steps, range_length(ledger, node).steps).reaching(-start.least)
    follows = max(start.follows, Follows.POSITION)
    most, denominator = max(start.most, 0) + stride.most, union(start, stride).denominator
    return Growth(start.least, most, max(start.degree, 1), follows, steps.slowed(stride.denominator), denominator)


def _taken(ledger: Ledger, node: ir.Node) -> Growth:
    """The growth of what an index, a mask or bounds take from a table, which can step at each fixed element."""
    source = operand(node, 0)
    table = _sorted(ledger, node) if node.op_type == "TopK" else ledger.contents(source)
    index = union(exactly(0), *ledger.inputs(node)[1:])
    if table.number is not None:
        return table
    if node.op_type == "Compress":  # a mask that is shorter than the table takes its first rows
        index = index._replace(follows=max(index.follows, Follows.POSITION))
    if not index.follows:
        check_fixed_index(ledger, node)
        return table.also(index.steps)
    if node.op_type == "Gather" and index.least >= 0 and is_a_range(source):
        return index
    span = ledger.lengths(source).span
    if not table.follows and span == 1 and index.steps.horizon == 1:  # the router's choice, in another order
        return table.also(index.steps)
    steps = index.steps.delayed(table.steps.onset + span - 1).slowed(table.steps.period)
    found = table._replace(follows=max(table.follows, Follows.POSITION)).also(steps)
    if span > 1 and index.follows == Follows.SIZE and node.op_type in GATHERS:
        return arithmetic.swept(node, found._replace(follows=Follows.SIZE), "looks up a table by")
    return found


def check_fixed_index(ledger: Ledger, node: ir.Node) -> None:
    """Refuse a far row of an open axis, which is padding on a short input and a token on a long one."""
    if node.op_type not in GATHERS and node.op_type not in SCATTERS:
        return
    index = ledger.contents(operand(node, 1))
    if index.follows or ledger.depends_on(node.inputs[1]) & CHOICE or size_along(operand(node, 0), axis_of(node)):
        return
    if index.magnitude > ledger.reach:
        raise decides(node, f"sets the fixed index {index.magnitude:,.0f} against")


def _scattered(ledger: Ledger, node: ir.Node) -> Growth:
    check_fixed_index(ledger, node)
    data, index, updates = ledger.inputs(node)
    reduction = attribute(node, "reduction", "none")
    if reduction == "add":
        terms = updates.also(index.steps)
        return arithmetic.add(node, data, _total(ledger, terms, operand(node, 2), ledger.depends_on(*node.inputs)))
    either = union(data, updates)
    if reduction != "none":
        either = _reduced(node, either)
    if not index.follows:
        return either.also(index.steps)
    steps = index.steps.delayed(either.steps.onset).slowed(either.steps.period)
    return either._replace(follows=max(either.follows, index.follows)).also(steps)


def _sum(ledger: Ledger, node: ir.Node) -> Growth:
    source = operand(node, 0)
    terms, depends_on = ledger.contents(source), ledger.depends_on(source)
    sizes = [size_along(source, axis) for axis in axes_of(node) or range(len(dims(source) or [0]))]
    if node in ledger.accounts.named and not terms.degree:  # over a token's slots
        return terms.within(min(terms.least, 0) * ledger.k, terms.most * ledger.k)
    count = element_count(tuple(sizes)) or math.inf
    if depends_on & COUNT and count <= ledger.classes + 1:  # the experts' counts add up to the number of rows
        return terms
    if count <= ledger.k or (not depends_on and count < math.inf):
        return terms._replace(least=min(terms.least, 0) * count, most=max(terms.most, 0) * count)
    return _total(ledger, terms, source, depends_on)


def _total(ledger: Ledger, terms: Growth, source: ir.Value, depends_on: int) -> Growth:
    """The growth of a sum of as many terms as the input makes."""
    lengths = ledger.lengths(source)
    repeats = lengths.span
    if depends_on & (CHOICE | COUNT) and repeats <= ledger.classes + 1:  # a token counts for few of the experts
        repeats = 1
    least = 0 if terms.least >= 0 else -math.inf
    steps = merged(terms.steps, lengths.steps).slowed(terms.denominator)
    return Growth(least, max(terms.most, 0) * repeats, terms.degree + 1, Follows.SIZE, steps, terms.denominator)


def _reduced(node: ir.Node, terms: Growth) -> Growth:
    """The growth of the least, the greatest or the product of many numbers."""
    multiplies = node.op_type == "ReduceProd" or attribute(node, "reduction") == "mul"
    is_mask = terms.least >= 0 and terms.ceiling <= 1 and terms.denominator == 1
    if multiplies and not is_mask:
        raise decides(node, "raises a number to the power of")
    if terms.degree:
        raise decides(node, "compares")
    return terms


def _laid_out(ledger: Ledger, node: ir.Node) -> Growth:
    """The growth of the result of an operator that only arranges numbers."""
    op, inputs = node.op_type, ledger.inputs(node)
    if op == "ConstantOfShape":
        return of_literal(fill_of(node))
    if op == "Concat":
        return union(*inputs)
    if op == "Pad":
        fill = optional_operand(node, 2)
        if fill is None:
            return union(inputs[0], exactly(0))
        return union(inputs[0], ledger.contents(fill))
    if op == "OneHot":
        index, depth, values = inputs
        return arithmetic.bent(node, index, depth).also(values.steps).within(values.least, values.ceiling)
    if only_moves(node):
        return inputs[0]
    if union(*inputs).follows:  # only a router, which stays, has any other operator
        raise decides(node, "computes with")
    return Growth().also(ledger.limit_in(node))
