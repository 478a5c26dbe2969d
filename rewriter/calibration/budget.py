"""Chooses each layer's format by damage per byte."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnx_qmoe.blueprint import Blueprint
from onnx_qmoe.errors import UsageError
from onnx_qmoe.files.arrays import read_weight
from onnx_qmoe.qmoe.formats import FORMATS, Precision
from onnx_qmoe.qmoe.plan import Plan
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.text import size
from onnx_qmoe.validation.weights import rounding_cost

DEFAULT_HEADROOM = 0.08  # of the experts' bytes
# Widths and blocks that run as fast as each other. Zero points do not, so they stay as the user set them.
_BLOCKS = {"int8": (128, 32), "int4": (32, 64, 128), "int3": (32, 128), "int2": (32, 128)}
_SAMPLED_ROWS = 16


class Choice(NamedTuple):
    precision: Precision
    nbytes: int
    harm: float  # the damage as a multiple of the usual format's: the square of their rounding errors' ratio


def _choices(blueprint: Blueprint, group: Sequence[Plan]) -> list[Choice]:
    """The usual format first."""
    usual, plans = group[0], [group[0]]
    others = [
        Precision(FORMATS[name], block, usual.precision.zero_points) for name in _BLOCKS for block in _BLOCKS[name]
    ]
    for precision in () if any(blueprint.fixed_precision(plan.entry) for plan in group) else others:
        with contextlib.suppress(Mismatch):
            if precision != usual.precision and precision.runs_on(usual.target):
                plans.append(blueprint.plan(usual.entry, precision))
    plans = [plan for plan in plans if plan.activation == usual.activation]
    sample = np.nan_to_num(read_weight(usual.layer.experts[0].up.matrix.taken(0, slice(_SAMPLED_ROWS))))
    errors = [max(rounding_cost(sample, plan.scheme), 1e-4) for plan in plans]
    return [Choice(p.precision, p.nbytes, (error / errors[0]) ** 2) for p, error in zip(plans, errors, strict=True)]


class Budget:
    """`groups` are the layers that share their weights. Raises at once if --max-size cannot be met."""

    def __init__(self, blueprint: Blueprint, groups: Mapping[int, Sequence[Plan]]) -> None:
        self.usual_bytes = sum(plans[0].nbytes for plans in groups.values())
        self._options = {index: _choices(blueprint, plans) for index, plans in groups.items()}
        if (limit := blueprint.settings.max_size) is None:
            self._bytes = int(self.usual_bytes * (1 + DEFAULT_HEADROOM))
        else:
            rest = blueprint.output_bytes(at_most=True) - self.usual_bytes
            least = rest + sum(min(choice.nbytes for choice in each) for each in self._options.values())
            if least > limit:
                raise UsageError(
                    f"--max-size is too small: the model needs {size(least)}; --dense int4 shrinks it further"
                )
            self._bytes = limit - rest
        if (spare := self._bytes - self.usual_bytes) >= 0:
            # The measurements are too noisy to justify making one layer worse for another's sake.
            self._options = {
                index: [c for c in each if c.harm <= 1 and 0 <= c.nbytes - each[0].nbytes <= spare]
                for index, each in self._options.items()
            }

    @property
    def has_a_choice(self) -> bool:
        return any(len(each) > 1 for each in self._options.values())

    def spend(self, damage: Mapping[int, float]) -> dict[int, Precision]:
        """Start from each layer's smallest choice, and keep taking the step that mends most damage for each byte."""
        typical = float(np.median(list(damage.values()) or [1.0]))
        chosen = {index: min(each, key=lambda choice: choice.nbytes) for index, each in self._options.items()}
        spare = self._bytes - sum(choice.nbytes for choice in chosen.values())
        while steps := [
            (
                max(damage.get(index, typical), 1e-12) * (now.harm - choice.harm) / max(1, choice.nbytes - now.nbytes),
                index,
                choice,
            )
            for index, now in chosen.items()
            for choice in self._options[index]
            if choice.harm < now.harm and choice.nbytes - now.nbytes <= spare
        ]:
            _, index, choice = max(steps, key=lambda step: step[0])
            spare -= choice.nbytes - chosen[index].nbytes
            chosen[index] = choice
        return {index: choice.precision for index, choice in chosen.items()}
