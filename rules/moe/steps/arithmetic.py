"""What each elementwise operator does to the growth of its operands. Raises Mismatch for a step without a bound."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnx_qmoe.rules.graph.nodes import operand
from onnx_qmoe.rules.graph.operators import COMPARISONS
from onnx_qmoe.rules.graph.shapes import dtype_of
from onnx_qmoe.rules.moe.accounting import REACHED, decides
from onnx_qmoe.rules.moe.steps.growth import (
    LONGEST_SWEEP,
    Follows,
    Growth,
    added,
    divided,
    exactly,
    merged,
    multiplied,
    negated,
    rounded,
    union,
)

_MIRRORED = {"Greater": "Less", "GreaterOrEqual": "LessOrEqual"}


def swept(node: ir.Node, growth: Growth, how: str) -> Growth:
    """Ask for a probe of each size, since the step can single out one size or count that no other probe shows."""
    if growth.follows != Follows.SIZE:
        return growth
    if growth.steps.horizon > LONGEST_SWEEP:
        raise decides(node, how)
    return growth._replace(steps=growth.steps._replace(size_period=growth.steps.period, size_onset=growth.steps.onset))


def bent(node: ir.Node, left: Growth, right: Growth) -> Growth:
    """The growth of a number that is either of the two, with a step where one passes the other."""
    both = union(left, right)
    if not both.degree:  # neither grows, so the outcome changes only where they do
        return both
    threshold = right if left.degree else left
    if threshold.ceiling > REACHED:
        raise decides(node, "compares")
    if threshold.ceiling < 0:  # only a subtraction leads there, and that has made its step
        return both
    return swept(node, both._replace(steps=both.steps.delayed(threshold.ceiling + 1)), "compares")


def compared(node: ir.Node, op: str, left: Growth, right: Growth) -> Growth:
    if op in _MIRRORED:
        return compared(node, _MIRRORED[op], right, left)
    if left.least > right.ceiling or (op == "Less" and left.least == right.ceiling):
        return _settled(0, left, right)
    if op == "Equal" and left.ceiling < right.least:
        return _settled(0, left, right)
    if left.ceiling < right.least or (op == "LessOrEqual" and left.ceiling == right.least):
        return _settled(1, left, right)
    if op == "Equal" and left.number is not None and left.number == right.number:
        return _settled(1, left, right)
    return rounded(bent(node, left, right).within(0, 1))


def _settled(outcome: float, *sides: Growth) -> Growth:
    """The outcome that the bounds settle, unless a side holds a limit, whose bounds are not to be trusted."""
    whole = union(*sides)
    if whole.steps.limit is not None:
        return whole.within(0, 1)
    return exactly(outcome)


def is_nonzero(node: ir.Node, growth: Growth) -> Growth:
    return _not(node, compared(node, "Equal", growth, exactly(0)))


def _not(_: ir.Node, truth: Growth) -> Growth:
    return truth.within(1 - truth.most, 1 - truth.least)


def _and(_: ir.Node, left: Growth, right: Growth) -> Growth:
    if 0 in (left.number, right.number):
        return exactly(0)
    return union(left, right).within(min(left.least, right.least), 1)


def _or(node: ir.Node, left: Growth, right: Growth) -> Growth:
    return _not(node, _and(node, _not(node, left), _not(node, right)))


def _xor(node: ir.Node, left: Growth, right: Growth) -> Growth:
    return _not(node, compared(node, "Equal", left, right))


def _where(_: ir.Node, condition: Growth, chosen: Growth, other: Growth) -> Growth:
    if condition.number == 0:
        return other
    if condition.number is not None:
        return chosen
    either = union(chosen, other).also(condition.steps)
    return either._replace(follows=max(either.follows, condition.follows))


def add(node: ir.Node, *terms: Growth) -> Growth:
    total = functools.reduce(added, terms)
    if total.steps.onset > max(term.steps.onset for term in terms):
        return swept(node, total, "subtracts from")
    return total


def _negate(node: ir.Node, growth: Growth) -> Growth:
    if growth.degree:
        raise decides(node, "subtracts")
    return negated(growth)


def subtract(node: ir.Node, left: Growth, right: Growth) -> Growth:
    return add(node, left, _negate(node, right))


def _multiply(node: ir.Node, left: Growth, right: Growth) -> Growth:
    for growing, factor in ((left, right), (right, left)):
        if growing.degree and factor.least < 0:
            raise decides(node, "can change the sign of")
    return multiplied(left, right)


def divide(node: ir.Node, dividend: Growth, divisor: Growth) -> Growth:
    if divisor.follows:
        return _divided_by_size(node, dividend, divisor)
    if divisor.number is None or divisor.number <= 0:
        if dividend.follows:
            raise decides(node, "has no one positive divisor for")
        return Growth().also(dividend.steps, divisor.steps)
    quotient = divided(dividend, divisor.number)
    dtype = dtype_of(node.outputs[0])
    if dtype is not None and dtype.is_floating_point():
        return quotient
    if dividend.number is not None:
        return exactly(math.trunc(dividend.number / divisor.number))
    return rounded(quotient)


def _divided_by_size(node: ir.Node, dividend: Growth, size: Growth) -> Growth:
    """Divide by a size, as a flat index is taken apart. Fixed numbers on either side move the horizon."""
    if size.follows != Follows.SIZE or not size.degree or size.least < 0 or not math.isfinite(size.most):
        raise decides(node, "takes its divisor from")
    steps = merged(dividend.steps, size.steps).slowed(math.ceil(size.most))
    steps = steps.delayed(dividend.magnitude)
    follows = dividend.follows or Follows.SIZE
    return dividend._replace(least=min(dividend.least, 0), follows=follows, steps=steps)


def remainder(node: ir.Node, dividend: Growth, divisor: Growth) -> Growth:
    quotient = divide(node, dividend, divisor)
    if dividend.number is not None and dividend.number >= 0 and divisor.number:
        return exactly(dividend.number % divisor.number).also(dividend.steps, divisor.steps)
    if divisor.least < 0:
        return quotient.within(-math.inf, math.inf)
    least = 0 if dividend.least >= 0 else -divisor.most
    rest = union(dividend, divisor)._replace(least=least, most=divisor.most, degree=divisor.degree)
    rest = rest._replace(follows=quotient.follows, steps=quotient.steps)
    if divisor.follows or not dividend.degree:
        return rest
    return swept(node, rest, "takes a remainder of")


def _smaller(node: ir.Node, left: Growth, right: Growth) -> Growth:
    for low, high in ((left, right), (right, left)):
        if low.ceiling <= high.least:
            return low.also(high.steps.only_limit)
    return bent(node, left, right).within(min(left.least, right.least), min(left.ceiling, right.ceiling))


def _larger(node: ir.Node, left: Growth, right: Growth) -> Growth:
    for low, high in ((left, right), (right, left)):
        if low.ceiling <= high.least:
            return high.also(low.steps.only_limit)
    return bent(node, left, right)._replace(least=max(left.least, right.least))


def _clip(node: ir.Node, growth: Growth, *limits: Growth) -> Growth:
    picks = [pick for pick, value in zip((_larger, _smaller), node.inputs[1:], strict=False) if value is not None]
    for pick, limit in zip(picks, limits, strict=True):
        growth = pick(node, growth, limit)
    return growth


def _abs(node: ir.Node, growth: Growth) -> Growth:
    if growth.least >= 0:
        return growth
    return bent(node, growth, exactly(0))._replace(least=0, most=growth.magnitude)


def _sign(node: ir.Node, growth: Growth) -> Growth:
    least = -1 if growth.least < 0 else 0
    return bent(node, growth, exactly(0)).within(least, 1)


_RULES: dict[str, Callable[..., Growth]] = {
    "Add": add,
    "Sum": add,
    "Sub": subtract,
    "Neg": _negate,
    "Mul": _multiply,
    "Div": divide,
    "Mod": remainder,
    "Floor": lambda _, growth: rounded(growth),
    "Ceil": lambda _, growth: rounded(growth),
    "Abs": _abs,
    "Sign": _sign,
    "Min": lambda node, *sides: functools.reduce(functools.partial(_smaller, node), sides),
    "Max": lambda node, *sides: functools.reduce(functools.partial(_larger, node), sides),
    "Clip": _clip,
    "Not": _not,
    "And": _and,
    "Or": _or,
    "Xor": _xor,
    "Where": _where,
}
ELEMENTWISE = COMPARISONS.union(_RULES)


def elementwise(node: ir.Node, inputs: Sequence[Growth]) -> Growth:
    """The growth of the node's result, from that of each input that is present."""
    if node.op_type in COMPARISONS:
        return compared(node, node.op_type, *inputs)
    return _RULES[node.op_type](node, *inputs)


def cast(node: ir.Node, growth: Growth) -> Growth:
    dtype = dtype_of(node.outputs[0])
    if dtype_of(operand(node, 0)) == ir.DataType.BOOL:
        return growth
    if dtype == ir.DataType.BOOL:
        return is_nonzero(node, growth)
    if dtype is not None and dtype.is_floating_point():
        return growth
    return rounded(growth)
