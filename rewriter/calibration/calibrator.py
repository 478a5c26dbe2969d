"""Calibration's steps for one model: measure the sites, spend the budget, and fit each site in one pass."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from onnx_qmoe.calibration.experts import Method, Outcome, Tokens
from onnx_qmoe.calibration.lookups import look_up
from onnx_qmoe.calibration.measuring import measure_sensitivity
from onnx_qmoe.calibration.sequential import Setup
from onnx_qmoe.calibration.store import Store
from onnx_qmoe.ops.site import Replacement, Site
from onnx_qmoe.ops.splice import Ready, sharing_weights
from onnx_qmoe.planning.budget import Budget
from onnx_qmoe.planning.describing import describe_plan
from onnx_qmoe.planning.plan import Plan
from onnx_qmoe.planning.settings import Settings
from onnx_qmoe.progress import Phase
from onnx_qmoe.report.records import LayerCalibration, Report
from onnx_qmoe.text import plural

PHASE = "calibrating: quantizing"
_SENSITIVITY, _PASSED = "sensitivity", "passed"  # records


@dataclasses.dataclass(frozen=True)
class Calibrated:
    """A plan whose formats are final, with the codes that are `ready`."""

    plan: Plan
    notes: Sequence[str] = ()
    ready: Mapping[Site, Ready] = dataclasses.field(default_factory=dict)
    sites: Mapping[Site, LayerCalibration] = dataclasses.field(default_factory=dict)

    def noting(self, *notes: str) -> Calibrated:
        return dataclasses.replace(self, notes=[*self.notes, *notes])

    def describe_in(self, report: Report) -> None:
        describe_plan(self.plan, report)
        for site, found in self.sites.items():
            if site.has_experts:
                report.layers[site.index].calibration = found
        report.notes += self.notes


class Calibrator:
    """Fits one model to its data. A site that the data never reaches gets plain search."""

    def __init__(self, budget: Budget, store: Store, setup: Setup) -> None:
        self._budget, self._store, self._setup = budget, store, setup

    def run(self) -> Calibrated:
        store, batches, sensitivity = self._store, self._setup.batches, self._sensitivity()
        plan, by_first = self._budget.spend(sensitivity), self._budget.together(sensitivity)
        # Sites that share their weights are calibrated as one, which goes by the first.
        firsts = {each.site: group[0] for group in sharing_weights(plan.replacements) for each in group}
        resumed = {each for each in firsts.values() if store.finished(each)}
        if not store.recorded(_PASSED):
            self._fit_all(plan, firsts, resumed)

        sites, ready = {}, {}
        for site, first in firsts.items():
            found = store.finished(first)
            if found:
                sites[site] = dataclasses.replace(found, damage=by_first.get(first.site))
                ready[site] = functools.partial(store.packed, first)
        data = f"{sum(map(self._setup.maker.token_count, batches.feeds))} tokens of {batches.origin}"
        notes = _notes([found for site, found in sites.items() if firsts[site].site is site], data)
        if resumed:
            notes.append(f"continued from the checkpoint, which had {plural(len(resumed), 'site')} finished")
        return Calibrated(plan, notes, ready, sites)

    def _sensitivity(self) -> dict[Site, float]:
        """It is recorded, since a GPU may not measure the same twice, and the formats follow from it."""
        by_name = self._store.recorded(_SENSITIVITY)
        if by_name is None:
            measured = measure_sensitivity(self._budget, self._setup) if self._budget.has_a_choice else {}
            by_name = {site.name: value for site, value in measured.items()}
            self._store.record(_SENSITIVITY, by_name)
        return {site: by_name[site.name] for site in self._budget.measured if site.name in by_name}

    def _fit_all(self, plan: Plan, firsts: Mapping[Site, Replacement], resumed: Collection[Replacement]) -> None:
        store, setup = self._store, self._setup
        fitted = {each for each in firsts.values() if each not in resumed and not each.site.looks_up}
        phase = Phase(setup.progress, PHASE, sum(each.experts for each in fitted), "experts")

        def in_float(site: Site, tokens: Tokens) -> Outcome:
            every, usual = tokens.in_float(), self._budget.plan.planned(site)
            exact = (look_up(usual, every) if site.looks_up else setup.fitter(usual, every).run()).exact
            return Outcome(exact, exact[:0], 0)

        def fit(site: Site, tokens: Tokens) -> Outcome:
            first = firsts.get(site)
            if first is None:
                return in_float(site, tokens)
            if site.looks_up:
                return look_up(first, tokens)
            fitted_at = f"{first.site.name}-fitted-at"
            if store.recorded(fitted_at) not in (None, site.name):  # its weights have their codes
                return in_float(site, tokens)
            store.record(fitted_at, site.name)
            return self._fit(first, tokens, plan.settings, phase)

        setup.run(fit, store=store)
        store.record(_PASSED, True)
        store.drop_snapshots()

    def _fit(self, replacement: Replacement, tokens: Tokens, settings: Settings, phase: Phase) -> Outcome:
        """Fits a site and stores its codes."""
        store = self._store
        with store.in_background() as later:
            fitter = self._setup.fitter(replacement, tokens, Method(settings.method, settings.effort.tuning_rounds))
            outcome = fitter.run(functools.partial(later, store.write_codes, replacement), phase.advance)
        counts = np.count_nonzero(tokens.mixing[tokens.fitted | tokens.held_out], axis=0).tolist()
        matrices = len(replacement.projections) * replacement.experts
        store.finish(replacement, LayerCalibration(counts, None, outcome.improved, matrices))
        return outcome


def _notes(sites: list[LayerCalibration], data: str) -> list[str]:
    improved, matrices = sum(each.matrices_improved for each in sites), sum(each.matrices for each in sites)
    notes = [f"calibrated on {data}; {improved} of {matrices} matrices beat plain search on held-out tokens"]
    unrouted = sum(each.tokens_per_expert.count(0) for each in sites)
    if unrouted:
        notes.append(f"{unrouted} experts got no token, and lean on their layer's statistics")
    return notes
