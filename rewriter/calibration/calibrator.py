"""Calibration's steps for one model: fit and measure every site in one pass, spend the budget, fit what it changed."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from onnx_qmoe.calibration.data import Batches
from onnx_qmoe.calibration.experts import Outcome, SiteFitter, Tokens
from onnx_qmoe.calibration.lookups import look_up
from onnx_qmoe.calibration.partitioning import PartitionedGraph
from onnx_qmoe.calibration.sequential import SequentialPass
from onnx_qmoe.calibration.store import Store
from onnx_qmoe.calibration.workspace import Workspace
from onnx_qmoe.execution.feeds import FeedMaker
from onnx_qmoe.execution.segments import Executor
from onnx_qmoe.ops.qmoe.site import MoeSite
from onnx_qmoe.ops.site import Replacement, Site
from onnx_qmoe.ops.splice import Ready, sharing_weights
from onnx_qmoe.planning.budget import Budget, spend_budget
from onnx_qmoe.planning.plan import Plan
from onnx_qmoe.progress import Phase, ProgressCallback
from onnx_qmoe.report.records import LayerCalibration, Report
from onnx_qmoe.text import plural

PHASE = "calibrating: quantizing"
_DAMAGE = "damage"


@dataclasses.dataclass
class Calibrated:
    ready: dict[Site, Ready] = dataclasses.field(default_factory=dict)
    sites: dict[Site, LayerCalibration] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)

    def describe_in(self, report: Report) -> None:
        for site, found in self.sites.items():
            if isinstance(site, MoeSite):
                report.layers[site.index].calibration = found
        report.notes += self.notes


@dataclasses.dataclass
class Calibrator:
    """Changes the plan, if some sites get another format. A site that the data never reaches gets plain search."""

    plan: Plan
    budget: Budget
    store: Store
    workspace: Workspace
    scratch: Path
    progress: ProgressCallback | None

    def __post_init__(self) -> None:
        # Sites that share their weights are calibrated as one, which goes by the first.
        self._first = {each.site: group[0] for group in sharing_weights(self.plan.replacements) for each in group}
        self._usual = list(dict.fromkeys(self._first.values()))

    def run(self, partitioned: PartitionedGraph, batches: Batches, executor: Executor, maker: FeedMaker) -> Calibrated:
        resumed = [each for each in self._usual if self.store.finished(each)]
        damage = self._fit_and_measure(partitioned, batches, executor, maker.in_place, resumed)
        spend_budget(self.plan, self.budget, damage)
        final = {each.site: each for each in self.plan.replacements}
        reached = [final[each.site] for each in self._usual if each.site in final and self.store.finished(each)]
        changed = [each for each in reached if not self.store.finished(each)]
        if changed:
            phase = Phase(self.progress, f"{PHASE} in other formats", sum(each.experts for each in changed), "experts")
            for each in changed:
                self._fit(each, self.store.tokens(each.site), phase)

        result, by_first = Calibrated(), self.budget.together(damage)
        for site, first in self._first.items():
            found = self.store.finished(final[first.site]) if first.site in final else None
            if found is not None:
                result.sites[site] = dataclasses.replace(found, damage=by_first.get(first.site))
                result.ready[site] = functools.partial(self.store.packed, final[first.site])
        data = f"{sum(map(maker.token_count, batches.feeds))} tokens of {batches.origin}"
        result.notes = _notes([result.sites[each.site] for each in reached], data)
        if resumed:
            result.notes.append(f"continued from the checkpoint, which had {plural(len(resumed), 'site')} finished")
        return result

    def _fit_and_measure(
        self,
        partitioned: PartitionedGraph,
        batches: Batches,
        executor: Executor,
        in_place: Mapping[str, str],
        resumed: list[Replacement],
    ) -> dict[Site, float]:
        recorded = self.store.recorded(_DAMAGE)
        if recorded is not None:
            return {site: recorded[site.name] for site in self._first if site.name in recorded}
        fitted = [each for each in self._usual if each not in resumed and not each.site.looks_up]
        phase = Phase(self.progress, PHASE, sum(each.experts for each in fitted), "experts")
        measured = set(self.budget.measured)

        def fit(site: Site, tokens: Tokens) -> Outcome:
            first = self._first[site]
            if site.looks_up:
                return look_up(first, tokens)
            fitted_at = f"{first.site.name}-fitted-at"
            if self.store.recorded(fitted_at) not in (None, site.name):  # its weights have their codes
                fitter = SiteFitter(first, tokens._replace(exact=tokens.quantized), "rtn", self.workspace, self.scratch)
                exact = fitter.run(None, lambda _: None).exact
                return Outcome(exact, exact[tokens.exact[tokens.quantized]], 0)
            self.store.record(fitted_at, site.name)
            return self._fit(first, tokens, phase, partitioned.result_type(site) if site in measured else None)

        damage = SequentialPass(partitioned, batches, measured, fit, self.store, self.scratch).run(executor, in_place)
        self.store.record(_DAMAGE, {site.name: value for site, value in damage.items()})
        self.store.drop_snapshots()
        return damage

    def _fit(self, replacement: Replacement, tokens: Tokens, phase: Phase, keep_as: np.dtype | None = None) -> Outcome:
        """With `keep_as`, the tokens are stored in that type, for fitting the site again."""
        with self.store.in_background() as later:
            if keep_as is not None:
                later(self.store.keep_tokens, replacement.site, tokens, keep_as)
            fitter = SiteFitter(replacement, tokens, self.plan.settings.method, self.workspace, self.scratch)
            outcome = fitter.run(functools.partial(later, self.store.write_codes, replacement), phase.advance)
        counts = np.count_nonzero(tokens.mixing[tokens.fitted | tokens.held_out], axis=0).tolist()
        matrices = len(replacement.projections) * replacement.experts
        self.store.finish(replacement, LayerCalibration(counts, None, outcome.improved, matrices))
        return outcome


def _notes(sites: list[LayerCalibration], data: str) -> list[str]:
    improved, matrices = sum(each.matrices_improved for each in sites), sum(each.matrices for each in sites)
    notes = [f"calibrated on {data}; {improved} of {matrices} matrices beat plain search on held-out tokens"]
    if unrouted := sum(each.tokens_per_expert.count(0) for each in sites):
        notes.append(f"{unrouted} experts got no token, and lean on their layer's statistics")
    return notes
