"""How a number that is computed from sizes, positions or counts grows with the input, and where it can step.

Sums and products without a minus sign hide nothing: if they are right on a short input, they are right on all.
A division, a subtraction and a comparison each make a step, and steps build on each other. So every number carries
the steps of all that went into it: rows / 16 / 16 / 16 has the period 4096.
"""

from __future__ import annotations

import enum
import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.shapes import largest_exact

MOST_ROWS = 1 << 20  # sizes, positions and counts up to this must be exact in their types
LONGEST_SWEEP = 8
_LONGEST_PERIOD = 1 << 62


class Follows(enum.IntEnum):
    """What a number changes with. Each is harder to probe than the one before."""

    NOTHING = 0  # a literal, or a function of the router's choice
    POSITION = 1  # one long input holds every position
    SIZE = 2  # or a count; an input has only one


class Limit(NamedTuple):
    """A step that the probes cannot pass."""

    mismatch: Mismatch
    stays: bool  # the graph keeps it, as it keeps a capacity


class Steps(NamedTuple):
    """From `onset` on, the number repeats its behaviour every `period` rows."""

    period: int = 1
    onset: float = 0
    size_period: int = 1  # the same two, of the steps that can single out one size or count
    size_onset: float = 0
    node: ir.Node | None = None  # the last one that moved the horizon
    limit: Limit | None = None

    @property
    def horizon(self) -> float:
        """How many rows show all that it can do."""
        return self.onset + self.period

    @property
    def sweep(self) -> int:
        """The size up to which each one needs a probe of its own."""
        return math.ceil(self.size_onset) + self.size_period

    @property
    def only_limit(self) -> Steps:
        return Steps(limit=self.limit)

    def slowed(self, factor: int) -> Steps:
        return self._replace(period=min(self.period * factor, _LONGEST_PERIOD))

    def delayed(self, amount: float) -> Steps:
        """Add a step where the number has grown by this amount."""
        return self._replace(onset=self.onset + self.period * max(amount, 0))

    def reaching(self, amount: float) -> Steps:
        """Add a step at this amount, which does not build on the others."""
        return self._replace(onset=max(self.onset, self.period * amount))


_NO_STEPS = Steps()


def merged(*parts: Steps) -> Steps:
    """The steps of a number that all of these went into."""
    parts = tuple(part for part in parts if part != _NO_STEPS)
    if not parts:
        return _NO_STEPS
    if len(parts) == 1:
        return parts[0]
    limits = [part.limit for part in parts if part.limit is not None]
    return Steps(
        min(math.lcm(*(part.period for part in parts)), _LONGEST_PERIOD),
        max(part.onset for part in parts),
        math.lcm(*(part.size_period for part in parts)),
        max(part.size_onset for part in parts),
        max(parts, key=lambda part: part.horizon).node,
        min(limits, key=lambda limit: limit.stays, default=None),
    )


class Growth(NamedTuple):
    """On an input of n rows, each element lies between `least` and `most * n ** degree`."""

    least: float = -math.inf
    most: float = math.inf
    degree: int = 0
    follows: Follows = Follows.NOTHING
    steps: Steps = Steps()
    denominator: int = 1  # it is a multiple of one over this

    @property
    def ceiling(self) -> float:
        if self.degree:
            return math.inf
        return self.most

    @property
    def magnitude(self) -> float:
        return max(self.most, -self.least)

    @property
    def number(self) -> float | None:
        """The one number that it always is."""
        if self.least == self.ceiling and math.isfinite(self.least) and self.steps.limit is None:
            return self.least
        return None

    def within(self, least: float, most: float) -> Growth:
        """Bound the number, and keep its steps."""
        return self._replace(least=least, most=most, degree=0)

    def also(self, *steps: Steps) -> Growth:
        return self._replace(steps=merged(self.steps, *steps))


TRUTH = Growth(0, 1)


def exactly(number: float) -> Growth:
    return Growth(number, number)


def of_literal(contents: np.ndarray) -> Growth:
    if not contents.size:
        return exactly(0)
    numbers = contents.astype(np.float64)
    if not np.isfinite(numbers).all():
        return Growth()
    fractions = set(numbers[numbers % 1 != 0].tolist())
    denominator = max((Fraction(each).denominator for each in fractions), default=1)
    return Growth(float(numbers.min()), float(numbers.max()), denominator=denominator)


def union(*parts: Growth) -> Growth:
    """The growth of a tensor each of whose elements comes from one of these."""
    return Growth(
        min(part.least for part in parts),
        max(part.most for part in parts),
        max(part.degree for part in parts),
        max(part.follows for part in parts),
        merged(*(part.steps for part in parts)),
        math.lcm(*(part.denominator for part in parts)),
    )


def added(left: Growth, right: Growth) -> Growth:
    total = union(left, right)._replace(least=left.least + right.least, most=left.most + right.most)
    if not total.degree:
        return total
    # What lowers a growing number moves the place where it passes zero, and where an index stops wrapping.
    lowered = max((-side.least for side in (left, right) if not side.degree), default=0)
    most = (max(left.most, 0) + max(right.most, 0)) * total.denominator  # a fraction takes up digits too
    return total._replace(most=most, steps=total.steps.delayed(lowered))


def between(total: Growth, part: Growth) -> Growth:
    """The difference of two counts. The probes put all tokens on each expert, so either can be the larger."""
    both = union(total, part)
    return both._replace(least=-part.most, steps=both.steps.reaching(both.most - 1))


def negated(bounded: Growth) -> Growth:
    return bounded._replace(least=-bounded.most, most=-bounded.least)


def multiplied(left: Growth, right: Growth) -> Growth:
    """Multiply two numbers, of which neither may be negative if the other grows."""
    if 0 in (left.number, right.number):
        return exactly(0)
    corners = [a * b if a and b else 0 for a in (left.least, left.most) for b in (right.least, right.most)]
    product = union(left, right)
    steps = product.steps
    if left.degree and right.degree:
        steps = steps._replace(period=left.steps.period).slowed(right.steps.period)
    elif left.degree:  # a fraction is a divisor
        steps = steps.slowed(right.denominator)
    elif right.degree:
        steps = steps.slowed(left.denominator)
    denominator = min(left.denominator * right.denominator, _LONGEST_PERIOD)
    return Growth(min(corners), max(corners), left.degree + right.degree, product.follows, steps, denominator)


def divided(dividend: Growth, divisor: float) -> Growth:
    """Divide by a positive number, without rounding."""
    return multiplied(dividend, Growth(1 / divisor, 1 / divisor, denominator=Fraction(divisor).numerator))


def rounded(growth: Growth) -> Growth:
    """Round to a whole number, in either direction."""
    return growth._replace(least=float(np.floor(growth.least)), most=float(np.ceil(growth.most)), denominator=1)


def fits(growth: Growth, dtype: ir.DataType | None) -> bool:
    """Whether the type neither wraps nor rounds it."""
    largest = largest_exact(dtype)
    smallest = -largest
    if dtype is not None and dtype.is_integer():
        smallest = float(dtype.min)
    return growth.least >= smallest and growth.most <= largest / MOST_ROWS**growth.degree
