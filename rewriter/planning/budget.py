"""Chooses each site's format by damage per byte."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnx_qmoe.cupy_kernels.cpu.encoder import rounding_cost
from onnx_qmoe.errors import UsageError
from onnx_qmoe.files.arrays import read_weight
from onnx_qmoe.ops.site import Replacement, Site
from onnx_qmoe.planning.plan import Plan
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.targets.formats import FORMATS, Precision
from onnx_qmoe.text import size

DEFAULT_HEADROOM = 0.08  # of the experts' bytes
_SAMPLED_ROWS = 16


class Choice(NamedTuple):
    precision: Precision
    nbytes: int
    harm: float  # the damage as a multiple of the usual format's: the square of their rounding errors' ratio


def _choices(plan: Plan, group: Sequence[Replacement]) -> list[Choice]:
    """The usual format first. Zero points are slower, so they stay as the user set them."""
    usual, options = group[0], [group[0]]
    formats = sorted(FORMATS.values(), key=lambda chosen: -chosen.bits)
    others = [Precision(each, block, usual.precision.zero_points) for each in formats for block in each.budget_blocks]
    for precision in () if any(plan.fixed_precision(each.site) for each in group) else others:
        with contextlib.suppress(Mismatch):
            if precision != usual.precision and usual.target.runs(precision):
                options.append(plan.replacement(usual.site, precision))
    options = [each for each in options if each.function == usual.function]
    sample = np.nan_to_num(read_weight(usual.projections[0].linears[0][-1].matrix.taken(0, slice(_SAMPLED_ROWS))))
    errors = [max(rounding_cost(sample, each.projections[0].scheme), 1e-4) for each in options]
    return [Choice(o.precision, o.nbytes, (error / errors[0]) ** 2) for o, error in zip(options, errors, strict=True)]


class Budget:
    """Each of the `groups` shares its weights, and goes by its first site. Raises if --max-size cannot be met."""

    def __init__(self, plan: Plan, groups: Sequence[Sequence[Replacement]]) -> None:
        self.usual_bytes = sum(group[0].nbytes for group in groups)
        self._options = {group[0].site: _choices(plan, group) for group in groups}
        if (limit := plan.settings.max_size) is None:
            self._bytes = int(self.usual_bytes * (1 + DEFAULT_HEADROOM))
        else:
            rest = plan.output_bytes(at_most=True) - self.usual_bytes
            least = rest + sum(min(choice.nbytes for choice in each) for each in self._options.values())
            if least > limit:
                raise UsageError(
                    f"--max-size is too small: the model needs {size(least)}; --dense int4 shrinks it further"
                )
            self._bytes = limit - rest
        if (spare := self._bytes - self.usual_bytes) >= 0:
            # The measurements are too noisy to justify making one layer worse for another's sake.
            self._options = {
                site: [c for c in each if c.harm <= 1 and 0 <= c.nbytes - each[0].nbytes <= spare]
                for site, each in self._options.items()
            }

    @property
    def has_a_choice(self) -> bool:
        return any(len(each) > 1 for each in self._options.values())

    @property
    def measured(self) -> Collection[Site]:
        """The sites whose damage `spend` goes by."""
        return self._options.keys() if self.has_a_choice else ()

    def spend(self, damage: Mapping[Site, float]) -> dict[Site, Precision]:
        """Start from each site's smallest choice, and keep taking the step that mends most damage for each byte."""
        typical = float(np.median(list(damage.values()) or [1.0]))
        chosen = {site: min(each, key=lambda choice: choice.nbytes) for site, each in self._options.items()}
        spare = self._bytes - sum(choice.nbytes for choice in chosen.values())
        while steps := [
            (
                max(damage.get(site, typical), 1e-12) * (now.harm - choice.harm) / max(1, choice.nbytes - now.nbytes),
                site,
                choice,
            )
            for site, now in chosen.items()
            for choice in self._options[site]
            if choice.harm < now.harm and choice.nbytes - now.nbytes <= spare
        ]:
            _, site, choice = max(steps, key=lambda step: step[0])
            spare -= choice.nbytes - chosen[site].nbytes
            chosen[site] = choice
        return {site: choice.precision for site, choice in chosen.items()}
