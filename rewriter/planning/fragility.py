"""Sites where rounding costs far more than usual, as where one large channel coarsens the others of its block."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from onnx_qmoe.ops.site import MOST_INPUT_ERROR, Replacement
from onnx_qmoe.targets.formats import Precision
from onnx_qmoe.targets.target import Kernel, Target

INPUT_BLOCKS = (16, 32, 64, 128, 256)
_BEARABLE_INPUT_ERROR = 0.08  # Granite's largest is 0.054, in blocks of 128
_BEARABLE_WEIGHT_ERROR = 0.05


class SiteErrors(NamedTuple):
    """Of a site's result, relative, on the inputs that the model gives it."""

    inputs: Mapping[int, float]  # from rounding its input to int8, by the block; empty if that is not known
    weights: float  # from rounding its weights to the planned format; 0 for experts
    fits_float16: bool = False  # whether its input and its result lie well within that type

    def bears(self, kernel: Kernel, target: Target) -> bool:
        """Whether it bears what the kernel does to its input. Below four bits the weights' own error drowns that."""
        block = target.input_block(kernel)
        if block is None or kernel.precision.format.bits < 4:
            return True
        return block in self.inputs and self.inputs[block] <= _BEARABLE_INPUT_ERROR

    def bears_weights_in(self, precision: Precision) -> bool:
        """Rounding to n bits usually costs 1.5 / 2^n."""
        return self.weights <= max(_BEARABLE_WEIGHT_ERROR, 8 / 2**precision.format.bits)


UNMEASURED = SiteErrors({}, 0.0)


def worst_of(errors: Sequence[SiteErrors]) -> SiteErrors:
    """For sites that share their weights."""
    inputs = {block: max(each.inputs[block] for each in errors) for block in errors[0].inputs}
    return SiteErrors(inputs, max(each.weights for each in errors), all(each.fits_float16 for each in errors))


def fastest_borne(planned: Replacement, errors: SiteErrors, plan_in: Callable[[Precision], Replacement]) -> Replacement:
    """`planned` leaves rounding off as far as it can. Where the kernel rounds anyway, another block may not."""
    ruinous = frozenset(block for block, error in errors.inputs.items() if error > MOST_INPUT_ERROR)
    for candidate in _fastest_first(planned, plan_in):
        if errors.bears(candidate.kernel, candidate.target):
            return dataclasses.replace(candidate, ruinous_blocks=ruinous)
    return planned


def _fastest_first(planned: Replacement, plan_in: Callable[[Precision], Replacement]) -> Iterator[Replacement]:
    yield dataclasses.replace(planned, may_round=True)
    yield planned
    precision = planned.precision
    if not planned.site.has_experts:
        return
    blocks = planned.target.blocks(precision.format, precision.zero_points)
    for block in sorted(filter(None, blocks), reverse=True):
        if precision.block is None or block < precision.block:
            yield plan_in(dataclasses.replace(precision, block=block))
    yield plan_in(Precision(precision.format, None))
