"""Chooses each site's format by sensitivity per byte."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnx_qmoe.errors import UsageError
from onnx_qmoe.ops.site import Site
from onnx_qmoe.ops.splice import sharing_weights
from onnx_qmoe.planning.choices import Choice, choices
from onnx_qmoe.planning.knapsack import (
    Chosen,
    Options,
    Sensitivity,
    at_the_knee,
    error_of,
    harmless,
    least_bytes,
    within,
)
from onnx_qmoe.planning.plan import Plan
from onnx_qmoe.targets.formats import Precision

DEFAULT_HEADROOM = 0.08  # of the experts' bytes, with calibration
_DENSE_SHARE = 0.125  # of the experts' sensitivity: what all other sites together may add, unless a size decides
_MOST_DEFAULT_BITS = 4.85  # a weight, with the scales
_MOST_DEFAULT_LOSS = 3  # times the error at the knee; a model that loses more in that size keeps its bytes
_LEAST_SENSITIVITY = 1e-12
_MOST_DENSE_SENSITIVITY = 0.005  # of one site in its finest format: a KL, or the square of an error of 7%


class Budget:
    """The choices of one model's sites. Sites that share their weights go by the first. `limit` is for its files."""

    def __init__(self, plan: Plan, limit: int | None = None) -> None:
        self.plan, self._limit = plan, limit
        self._options = _options(plan, layers_may_change=plan.settings.mixes_layers)
        self._groups = {group[0].site: [each.site for each in group] for group in sharing_weights(plan.replacements)}
        self._layers = [site for site in self._options if site.has_experts]
        self._others = [site for site in self._options if not site.has_experts]
        self._trial = {site: options[0] for site, options in self._options.items()}
        self._bytes: int | None = None  # for the codes
        if limit is None:
            self._options |= {site: self._without_a_size(self._options[site]) for site in self._layers}
            return
        self._bytes = limit - plan.bytes_beside_the_codes
        if self._bytes < least_bytes(self._options):
            raise _too_small(plan.bytes_beside_the_codes + least_bytes(self._options), plan)

    def _without_a_size(self, layer: Sequence[Choice]) -> list[Choice]:
        """The knee lies above four bits. The headroom only improves on the usual format."""
        usual = layer[0]
        if self.plan.settings.calibration_is_implied:
            return [each for each in layer if each.precision.format.bits >= usual.precision.format.bits]
        spare = DEFAULT_HEADROOM * self._usual_bytes
        return [each for each in layer if each.harm <= usual.harm and 0 <= each.nbytes - usual.nbytes <= spare]

    @property
    def _usual_bytes(self) -> int:
        return sum(self._options[site][0].nbytes for site in self._layers)

    @property
    def has_a_choice(self) -> bool:
        return any(len(each) > 1 for each in self._options.values())

    @property
    def measured(self) -> list[Site]:
        """The sites whose sensitivity `spend` goes by."""
        if not self.has_a_choice:
            return []
        others = [site for site in self._others if len(self._options[site]) > 1]
        return [site for first in (*self._layers, *others) for site in self._groups[first]]

    @property
    def trial(self) -> Plan:
        """The plan in whose formats the sensitivities are measured."""
        return self.plan.with_formats(self._for_every_site(self._trial))

    def _for_every_site(self, chosen: Mapping[Site, Choice]) -> dict[Site, Precision]:
        return {site: choice.precision for first, choice in chosen.items() for site in self._groups[first]}

    def together(self, sensitivity: Sensitivity) -> dict[Site, float]:
        """Adds up the sensitivities of sites that share their weights."""
        known = {
            first: [sensitivity[site] for site in sites if site in sensitivity] for first, sites in self._groups.items()
        }
        return {first: sum(figures) for first, figures in known.items() if figures}

    def _with_guesses(self, measured: Sensitivity) -> dict[Site, float]:
        return {site: max(measured.get(site, _typical(site, measured)), _LEAST_SENSITIVITY) for site in self._options}

    def _harmful(self, found: Sensitivity) -> list[Site]:
        """Finds the sites outside the experts that change the output much in every format."""
        measured = self.together(found)
        least = {site: min(choice.total for choice in self._options[site]) for site in self._others if site in measured}
        most = _MOST_DENSE_SENSITIVITY
        if self._limit is not None:  # a small size has a price, of which the user knows
            chosen = within(self._options, self._with_guesses(measured), self._bytes or 0)
            most = max(most, _DENSE_SHARE * error_of(chosen, self._with_guesses(measured)))
        firsts = [site for site, share in least.items() if measured[site] * share > most]
        return [site for first in firsts for site in self._groups[first]]

    def spend(self, found: Sensitivity) -> Plan:
        """Returns the plan with each site's best format, and without the sites that bear none."""
        harmful, budget = self._harmful(found), self
        if harmful:
            reasons = dict.fromkeys(harmful, "even int8 weights change the model's output too much")
            budget = Budget(self.plan.leaving_in_float(reasons), self._limit)
        return budget.plan.with_formats(budget._formats(found))

    def _formats(self, found: Sensitivity) -> dict[Site, Precision]:
        """Chooses the formats. A site that it leaves out keeps its usual one."""
        measured = self.together(found)
        sensitivity = self._with_guesses(measured)
        if self._bytes is not None:
            return self._for_every_site(within(self._options, sensitivity, self._bytes))
        known = {site: each for site, each in self._options.items() if site in measured}
        if self.plan.settings.calibration_is_implied:
            return self._for_every_site(self._by_default(known, sensitivity))
        layers = {site: self._options[site] for site in self._layers}
        chosen = within(layers, sensitivity, (1 + DEFAULT_HEADROOM) * self._usual_bytes)
        if any(site in measured for site in layers):
            others = {site: each for site, each in known.items() if not site.has_experts}
            chosen |= harmless(others, sensitivity, _DENSE_SHARE * error_of(chosen, sensitivity))
        return self._for_every_site(chosen)

    def _by_default(self, known: Options, sensitivity: Sensitivity) -> Chosen:
        """Stops at the knee, or before it at the size of the usual 4-bit download if every format is ours to choose."""
        groups, settings = sharing_weights(self.plan.replacements), self.plan.settings
        weights = sum(group[0].weight_count for group in groups)
        chosen, most_bytes = at_the_knee(known, sensitivity, weights), weights * _MOST_DEFAULT_BITS / 8
        is_free = settings.dense == "auto" and not settings.asked and not settings.layer_formats
        if not is_free or any(group[0].keeps_codes for group in groups):
            return chosen
        most_bytes -= sum(group[0].nbytes for group in groups if group[0].site not in known)
        if sum(choice.nbytes for choice in chosen.values()) <= most_bytes:
            return chosen
        smaller = within(known, sensitivity, most_bytes)
        if error_of(smaller, sensitivity) > _MOST_DEFAULT_LOSS * error_of(chosen, sensitivity):
            return chosen
        return smaller


def _options(plan: Plan, layers_may_change: bool) -> dict[Site, list[Choice]]:
    return {
        group[0].site: choices(plan, group, layers_may_change or not group[0].site.has_experts)
        for group in sharing_weights(plan.replacements)
    }


def _typical(site: Site, measured: Sensitivity) -> float:
    alike = [sensitivity for other, sensitivity in measured.items() if other.kind == site.kind]
    return statistics.median(alike or list(measured.values()) or [1.0])


def _too_small(least: int, plan: Plan) -> UsageError:
    spelt = f"{math.ceil(least / 10**3)}kB"
    if least > 10**8:
        spelt = f"{math.ceil(least / 10**6)}MB"
    message = f"--max-size is too small: the least that works is {spelt}"
    if plan.settings.dense != "auto":
        message += "; --dense auto lets the rest of the model shrink too"
    return UsageError(message)


def size_limits(plans: Sequence[Plan], carried_bytes: int) -> dict[ir.Model, int]:
    """Shares --max-size among the MoE models of one output. Raises if it cannot be met."""
    limit = plans[0].settings.max_size
    if limit is None:
        return {}
    fixed = carried_bytes + sum(plan.bytes_beside_the_codes for plan in plans)
    for plan in (plan for plan in plans if not plan.layers):
        fixed += sum(choices(plan, group, False)[0].nbytes for group in sharing_weights(plan.replacements))
    least = {plan: least_bytes(_options(plan, layers_may_change=True)) for plan in plans if plan.layers}
    spare = limit - fixed - sum(least.values())
    if spare < 0:
        raise _too_small(limit - spare, plans[0])
    return {
        plan.loaded.model: plan.bytes_beside_the_codes + nbytes + spare * nbytes // sum(least.values())
        for plan, nbytes in least.items()
    }
