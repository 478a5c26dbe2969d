"""The formats that a budget may give one site, with what each costs in bytes and in error."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnx_qmoe.cupy_kernels.cpu.encoder import rounding_cost
from onnx_qmoe.io.arrays import read_weight
from onnx_qmoe.io.datafile import aligned
from onnx_qmoe.ops.qmoe.site import MoeSite, QmoeReplacement
from onnx_qmoe.ops.site import Replacement
from onnx_qmoe.planning.fragility import UNMEASURED
from onnx_qmoe.planning.plan import Plan
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.targets.formats import FORMATS, Precision

_SAMPLED_ROWS = 16


class Choice(NamedTuple):
    precision: Precision
    nbytes: int  # in the file
    harm: float  # the damage as a multiple of the first choice's: the square of their rounding errors' ratio
    rounding: float  # what the kernel's rounding of its input adds, in the same unit

    @property
    def total(self) -> float:
        return self.harm + self.rounding


def choices(plan: Plan, group: Sequence[Replacement], may_change: bool) -> list[Choice]:
    """For sites that share their weights. The first is the usual one."""
    first = group[0]
    options = [first]
    if may_change and not any(plan.fixed_precision(each.site) for each in group):
        is_layer = isinstance(first.site, MoeSite)
        options = _runnable(plan, group, _layer_precisions(first) if is_layer else first.target.matmul_precisions())
        options = [each for each in options if _is_as_good(each, first) and (each.may_round or not first.may_round)]
        options = list({each.precision: each for each in options}.values())
    sample = np.nan_to_num(read_weight(first.projections[0].linears[0][-1].matrix.taken(0, slice(_SAMPLED_ROWS))))
    errors = [_squared_error(sample, each) for each in options]
    measured = plan.errors.get(first.site, UNMEASURED)
    # From the weights' squared error to the result's. An expert's passes through two or three rounded matrices.
    gain = measured.weights**2 / _squared_error(sample, first) or sum(
        len(each.linears[0]) for each in first.projections
    )
    found = []
    for each, error in zip(options, errors, strict=True):
        nbytes = sum(map(aligned, each.tensor_sizes().values()))
        rounding = measured.inputs.get(each.input_block() or 0, 0.0) ** 2 / (gain * errors[0])
        found.append(Choice(each.precision, nbytes, error / errors[0], rounding))
    return found


def _layer_precisions(usual: Replacement) -> list[Precision]:
    formats = sorted(FORMATS.values(), key=lambda chosen: -chosen.bits)
    zero_points = dict.fromkeys([usual.precision.zero_points, True])
    plain = [Precision(each, block, zeros) for each in formats for block in each.budget_blocks for zeros in zero_points]
    mixed = [
        dataclasses.replace(each, down=down)
        for each in plain
        for down in formats
        if down.bits > each.format.bits and not each.zero_points
    ]
    others = [each for each in (*plain, *mixed) if usual.target.runs(each)]
    return list(dict.fromkeys([usual.precision, *others]))


def _runnable(plan: Plan, group: Sequence[Replacement], precisions: Sequence[Precision]) -> list[Replacement]:
    found = []
    for precision in precisions:
        with contextlib.suppress(Mismatch):
            planned = [plan.replacement(each.site, precision) for each in group]
            found.append(planned[0])
    return found


def _is_as_good(option: Replacement, usual: Replacement) -> bool:
    """Whether it computes the same function in the same type, and brings no warning of slowness that is new."""
    if not isinstance(option, QmoeReplacement) or not isinstance(usual, QmoeReplacement):
        return True
    warnings = [{*each.target.warnings(each.precision), *each.detours()} for each in (option, usual)]
    return (option.activation, option.dtype) == (usual.activation, usual.dtype) and warnings[0] <= warnings[1]


def _squared_error(sample: np.ndarray, option: Replacement) -> float:
    """Each stored row of fc1 and fc2 passes its error on alike, so the two count by their weights."""
    sizes = [projection.shape[0] * projection.shape[1] for projection in option.projections]
    costs = {scheme: max(rounding_cost(sample, scheme), 1e-4) for _, _, _, scheme in option.projections}
    return float(np.average([costs[projection.scheme] ** 2 for projection in option.projections], weights=sizes))
