"""Chooses each site's format by sensitivity per byte."""

from __future__ import annotations

import math
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence

import onnx_ir as ir

from onnx_qmoe.errors import UsageError
from onnx_qmoe.ops.site import Site
from onnx_qmoe.ops.splice import sharing_weights
from onnx_qmoe.planning.choices import Choice, choices
from onnx_qmoe.planning.plan import Plan
from onnx_qmoe.targets.formats import Precision

DEFAULT_HEADROOM = 0.08  # of the experts' bytes, with calibration
_DENSE_SHARE = 0.125  # of the experts' sensitivity: what all other sites together may add, unless a size decides
_LEAST_SENSITIVITY = 1e-12
_MOST_DENSE_SENSITIVITY = 0.005  # of one site in its finest format: a KL, or the square of an error of 7%

Options = Mapping[Site, Sequence[Choice]]
Sensitivity = Mapping[Site, float]


class Budget:
    """The choices of one model's sites. Sites that share their weights go by the first. `limit` is for its files."""

    def __init__(self, plan: Plan, limit: int | None = None) -> None:
        self._plan, self._limit = plan, limit
        self._options = _options(plan, layers_may_change=limit is not None or plan.settings.calibration is not None)
        self._groups = {group[0].site: [each.site for each in group] for group in sharing_weights(plan.replacements)}
        self._layers = [site for site in self._options if site.has_experts]
        self._others = [site for site in self._options if not site.has_experts]
        self._trial = {site: options[0] for site, options in self._options.items()}
        self._bytes: int | None = None  # for the codes
        spare = DEFAULT_HEADROOM * self._first_bytes(self._layers)
        if limit is not None:
            self._bytes = limit - plan.bytes_beside_the_codes
            if self._bytes < _least_bytes(self._options):
                raise _too_small(plan.bytes_beside_the_codes + _least_bytes(self._options), plan)
            spare = self._bytes - self._first_bytes(self._options)
        # While the experts fit as they are, the measurements are too noisy to make one worse for another's sake.
        if limit is None or (spare >= 0 and not any(len(self._options[site]) > 1 for site in self._others)):
            for site in self._layers:
                first = self._options[site][0]
                self._options[site] = [
                    each for each in self._options[site] if each.harm <= 1 and 0 <= each.nbytes - first.nbytes <= spare
                ]
            if plan.settings.calibration is not None:
                self._trial |= self._likely_choices()

    def _likely_choices(self) -> dict[Site, Choice]:
        """Finds what most layers get if all are as sensitive. Starting there saves fitting each twice."""
        if not self._layers:
            return {}
        guess = self._formats({})
        likely = statistics.mode(guess[site] for site in self._layers)
        return {
            site: choice
            for site in self._layers
            for choice in self._options[site]
            if choice.precision == likely and _has_the_same_bits(choice, self._options[site][0])
        }

    def _first_bytes(self, sites: Collection[Site]) -> int:
        return sum(self._options[site][0].nbytes for site in sites)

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
        return self._plan.with_formats(self._for_every_site(self._trial))

    def _for_every_site(self, chosen: Mapping[Site, Choice]) -> dict[Site, Precision]:
        return {site: choice.precision for first, choice in chosen.items() for site in self._groups[first]}

    def together(self, sensitivity: Sensitivity) -> dict[Site, float]:
        """Adds up the sensitivities of sites that share their weights, and scales them to the usual format."""
        known = {
            first: [sensitivity[site] for site in sites if site in sensitivity] for first, sites in self._groups.items()
        }
        return {first: sum(figures) / self._trial[first].harm for first, figures in known.items() if figures}

    def _with_guesses(self, measured: Sensitivity) -> dict[Site, float]:
        return {site: max(measured.get(site, _typical(site, measured)), _LEAST_SENSITIVITY) for site in self._options}

    def _harmful(self, found: Sensitivity) -> list[Site]:
        """Finds the sites outside the experts that change the output much in every format."""
        measured = self.together(found)
        least = {site: min(choice.total for choice in self._options[site]) for site in self._others if site in measured}
        most = _MOST_DENSE_SENSITIVITY
        if self._limit is not None:  # a small size has a price, of which the user knows
            chosen = _within(self._options, self._with_guesses(measured), self._bytes or 0)
            most = max(most, _DENSE_SHARE * _total(chosen, self._with_guesses(measured)))
        firsts = [site for site, share in least.items() if measured[site] * share > most]
        return [site for first in firsts for site in self._groups[first]]

    def spend(self, found: Sensitivity) -> Plan:
        """Returns the plan with each site's best format, and without the sites that bear none."""
        harmful, budget = self._harmful(found), self
        if harmful:
            reasons = dict.fromkeys(harmful, "even int8 weights change the model's output too much")
            budget = Budget(self._plan.leaving_in_float(reasons), self._limit)
        return budget._plan.with_formats(budget._formats(found))

    def _formats(self, found: Sensitivity) -> dict[Site, Precision]:
        """Chooses the formats. A site that it leaves out keeps its usual one."""
        measured = self.together(found)
        sensitivity = self._with_guesses(measured)
        if self._bytes is not None:
            return self._for_every_site(_within(self._options, sensitivity, self._bytes))
        layers = {site: self._options[site] for site in self._layers}
        chosen = _within(layers, sensitivity, (1 + DEFAULT_HEADROOM) * self._first_bytes(layers))
        if any(site in measured for site in layers):
            others = {site: self._options[site] for site in self._others if site in measured}
            chosen |= _harmless(others, sensitivity, _DENSE_SHARE * _total(chosen, sensitivity))
        return self._for_every_site(chosen)


def _options(plan: Plan, layers_may_change: bool) -> dict[Site, list[Choice]]:
    return {
        group[0].site: choices(plan, group, layers_may_change or not group[0].site.has_experts)
        for group in sharing_weights(plan.replacements)
    }


def _has_the_same_bits(choice: Choice, usual: Choice) -> bool:
    """Whether two choices are as wide. With more bits, the sensitivity would be too small to measure."""
    return (choice.precision.format, choice.precision.down) == (usual.precision.format, usual.precision.down)


def _least_bytes(options: Options) -> int:
    return sum(min(choice.nbytes for choice in each) for each in options.values())


def _typical(site: Site, measured: Sensitivity) -> float:
    alike = [sensitivity for other, sensitivity in measured.items() if other.kind == site.kind]
    return statistics.median(alike or list(measured.values()) or [1.0])


def _total(chosen: Mapping[Site, Choice], sensitivity: Sensitivity) -> float:
    return sum(sensitivity[site] * choice.total for site, choice in chosen.items())


def _upgrades(options: Options, sensitivity: Sensitivity, most_bytes: float) -> Iterator[dict[Site, Choice]]:
    """Yields each site's smallest choice, and then step by step whatever saves most error for each byte."""
    chosen = {site: min(each, key=lambda choice: (choice.nbytes, choice.total)) for site, each in options.items()}
    while True:
        yield chosen
        spare, best, step = most_bytes - sum(choice.nbytes for choice in chosen.values()), 0.0, {}
        for site, now in chosen.items():
            for choice in options[site]:
                growth = choice.nbytes - now.nbytes
                gain = sensitivity[site] * (now.total - choice.total) / max(1, growth)
                if gain > best and growth <= spare:
                    best, step = gain, {site: choice}
        if not step:
            return
        chosen = chosen | step


def _within(options: Options, sensitivity: Sensitivity, most_bytes: float) -> dict[Site, Choice]:
    for chosen in _upgrades(options, sensitivity, most_bytes):
        last = chosen
    return last


def _harmless(options: Options, sensitivity: Sensitivity, bound: float) -> dict[Site, Choice]:
    """Upgrades until the total is within the bound, or nothing is left to upgrade."""
    for chosen in _upgrades(options, sensitivity, math.inf):
        if _total(chosen, sensitivity) <= bound:
            break
    return chosen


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
    least = {plan: _least_bytes(_options(plan, layers_may_change=True)) for plan in plans if plan.layers}
    spare = limit - fixed - sum(least.values())
    if spare < 0:
        raise _too_small(limit - spare, plans[0])
    return {
        plan.loaded.model: plan.bytes_beside_the_codes + nbytes + spare * nbytes // sum(least.values())
        for plan, nbytes in least.items()
    }
