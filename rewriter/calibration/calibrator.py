"""Calibration's steps for one model: fit and measure every site in one pass, spend the budget, fit what it changed."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from onnx_qmoe.calibration.experts import Outcome, Tokens
from onnx_qmoe.calibration.lookups import look_up
from onnx_qmoe.calibration.sequential import Setup
from onnx_qmoe.calibration.store import Store
from onnx_qmoe.ops.site import Replacement, Site
from onnx_qmoe.ops.splice import Ready, sharing_weights
from onnx_qmoe.planning.budget import Budget
from onnx_qmoe.planning.describing import describe_plan
from onnx_qmoe.planning.plan import Plan
from onnx_qmoe.progress import Phase
from onnx_qmoe.report.records import LayerCalibration, Report
from onnx_qmoe.text import plural

PHASE = "calibrating: quantizing"
_SENSITIVITY = "sensitivity"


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
        trial = budget.trial
        self._method = trial.settings.method
        # Sites that share their weights are calibrated as one, which goes by the first.
        self._first = {each.site: group[0] for group in sharing_weights(trial.replacements) for each in group}
        self._usual = list(dict.fromkeys(self._first.values()))

    def run(self) -> Calibrated:
        store, batches = self._store, self._setup.batches
        resumed = [each for each in self._usual if store.finished(each)]
        sensitivity = self._fit_and_measure(resumed)
        plan = self._budget.spend(sensitivity)
        final = {each.site: each for each in plan.replacements}
        reached = [final[each.site] for each in self._usual if each.site in final and store.finished(each)]
        self._fit_again([each for each in reached if not store.finished(each)])

        sites, ready, by_first = {}, {}, self._budget.together(sensitivity)
        for site, first in self._first.items():
            found = first.site in final and store.finished(final[first.site])
            if found:
                sites[site] = dataclasses.replace(found, damage=by_first.get(first.site))
                ready[site] = functools.partial(store.packed, final[first.site])
        data = f"{sum(map(self._setup.maker.token_count, batches.feeds))} tokens of {batches.origin}"
        notes = _notes([sites[each.site] for each in reached], data)
        if resumed:
            notes.append(f"continued from the checkpoint, which had {plural(len(resumed), 'site')} finished")
        return Calibrated(plan, notes, ready, sites)

    def _fit_and_measure(self, resumed: Collection[Replacement]) -> dict[Site, float]:
        store, setup = self._store, self._setup
        recorded = store.recorded(_SENSITIVITY)
        if recorded is not None:
            return {site: recorded[site.name] for site in self._first if site.name in recorded}
        fitted = [each for each in self._usual if each not in resumed and not each.site.looks_up]
        phase = Phase(setup.progress, PHASE, sum(each.experts for each in fitted), "experts")
        measured = set(self._budget.measured)

        def fit(site: Site, tokens: Tokens) -> Outcome:
            first = self._first[site]
            if site.looks_up:
                return look_up(first, tokens)
            fitted_at = f"{first.site.name}-fitted-at"
            if store.recorded(fitted_at) not in (None, site.name):  # its weights have their codes
                exact = setup.fitter(first, tokens._replace(exact=tokens.quantized)).run(None, lambda _: None).exact
                return Outcome(exact, exact[tokens.exact[tokens.quantized]], 0)
            store.record(fitted_at, site.name)
            if site in measured:
                return self._fit(first, tokens, phase, keep_as=setup.partitioned.result_type(site))
            return self._fit(first, tokens, phase)

        sensitivity = setup.run(fit, measured, store)
        store.record(_SENSITIVITY, {site.name: value for site, value in sensitivity.items()})
        store.drop_snapshots()
        return sensitivity

    def _fit_again(self, changed: Sequence[Replacement]) -> None:
        if not changed:
            return
        experts = sum(each.experts for each in changed)
        phase = Phase(self._setup.progress, f"{PHASE} in other formats", experts, "experts")
        for each in changed:
            self._fit(each, self._store.tokens(each.site), phase)

    def _fit(self, replacement: Replacement, tokens: Tokens, phase: Phase, keep_as: np.dtype | None = None) -> Outcome:
        """Fits a site and stores its codes. With `keep_as`, its tokens are stored in that type, to fit it again."""
        store = self._store
        with store.in_background() as later:
            if keep_as is not None:
                later(store.keep_tokens, replacement.site, tokens, keep_as)
            fitter = self._setup.fitter(replacement, tokens, self._method)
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
