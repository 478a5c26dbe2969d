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
from onnx_qmoe.ops.site import Replacement
from onnx_qmoe.planning.fragility import UNMEASURED
from onnx_qmoe.planning.plan import Plan
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.targets.formats import FORMATS, Precision

_SAMPLED_ROWS = 16
# Error feedback leaves a linear that every token reaches about half as much of its error as it leaves an expert.
_LEFT_BY_FEEDBACK = 0.5


class Choice(NamedTuple):
    precision: Precision
    nbytes: int  # in the file
    harm: float  # the sensitivity, as a multiple of what the probe measures in the first choice
    rounding: float  # what the kernel's rounding of its input adds, in the same unit
    keeps_codes: bool = False  # then `harm` is only what a measurement sees, which rounds the weights again

    @property
    def total(self) -> float:
        if self.keeps_codes:
            return self.rounding
        return self.harm + self.rounding


def choices(plan: Plan, group: Sequence[Replacement], may_change: bool) -> list[Choice]:
    """Lists the choices for sites that share their weights, first the one to measure them in: a layer's usual one."""
    first = group[0]
    options = [first]
    is_kept = first.keeps_codes and plan.settings.max_size is None
    if may_change and not is_kept and not any(plan.fixed_precision(each.site) for each in group):
        options = _alternatives(plan, group)
    sample = np.nan_to_num(read_weight(first.projections[0].linears[0][-1].matrix.taken(0, slice(_SAMPLED_ROWS))))
    errors = [_squared_error(sample, each) for each in options]
    measured = plan.errors.get(first.site, UNMEASURED)
    gain = measured.weights**2 / _squared_error(sample, first)  # from the weights' squared error to the result's
    if not gain:  # an expert's result passes through two or three rounded matrices
        gain = sum(len(each.linears[0]) for each in first.projections)
    left, found = 1.0, []
    if plan.settings.method == "gptq" and not first.site.has_experts and not all(each.site.looks_up for each in group):
        left = _LEFT_BY_FEEDBACK
    for each, error in zip(options, errors, strict=True):
        nbytes = sum(map(aligned, each.tensor_sizes().values()))
        rounding = measured.inputs.get(each.input_block() or 0, 0.0) ** 2 / (gain * errors[0])
        found.append(Choice(each.precision, nbytes, left * error / errors[0], rounding, each.keeps_codes))
    return found


def _alternatives(plan: Plan, group: Sequence[Replacement]) -> list[Replacement]:
    """Plans the first site in each precision that all of the group decode as fast as their usual one."""
    usual = group[0]
    precisions = usual.target.matmul_precisions()
    if usual.site.has_experts:
        precisions = _layer_precisions(usual)
        if plan.settings.keeps_experts_movable and usual.target.offloads(usual.precision):
            precisions = list(filter(usual.target.offloads, precisions))
    elif usual.keeps_codes:
        precisions = [usual.precision, *precisions]
    found = {}
    for precision in precisions:
        with contextlib.suppress(Mismatch):
            option, *_ = [plan.replacement(each.site, precision) for each in group]
            if _may_replace(option, usual, plan):
                found[option.precision] = option
    return list(found.values())


def _may_replace(option: Replacement, usual: Replacement, plan: Plan) -> bool:
    if not option.can_take_the_place_of(usual) or (usual.may_round and not option.may_round):
        return False
    if option.dtype != usual.dtype and not plan.errors.get(usual.site, UNMEASURED).fits_float16:
        return False
    # Whoever names a size wants the best model for it, even if that reads a prompt more slowly. Not so if the host
    # may have to run the experts, since such a format is slow there in decoding too.
    is_for_a_size = plan.settings.max_size is not None and not plan.settings.keeps_experts_movable
    return is_for_a_size or set(option.warnings()) <= set(usual.warnings())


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


def _squared_error(sample: np.ndarray, option: Replacement) -> float:
    """Averages the squared rounding errors of the projections by their sizes, since each row passes its error on."""
    sizes = [projection.shape[0] * projection.shape[1] for projection in option.projections]
    costs = {scheme: max(rounding_cost(sample, scheme, scheme.search), 1e-4) for _, _, _, scheme in option.projections}
    return float(np.average([costs[projection.scheme] ** 2 for projection in option.projections], weights=sizes))
