"""Without calibration data: measures each site's damage on a short probe, and spends the budget. It keeps no codes."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from onnx_qmoe.calibration.data import Batches
from onnx_qmoe.calibration.experts import Outcome, SiteFitter, Tokens
from onnx_qmoe.calibration.lookups import look_up
from onnx_qmoe.calibration.partitioning import PartitionedGraph
from onnx_qmoe.calibration.sequential import SequentialPass
from onnx_qmoe.calibration.store import Store
from onnx_qmoe.calibration.workspace import Workspace
from onnx_qmoe.execution.segments import Executor
from onnx_qmoe.ops.site import Replacement, Site
from onnx_qmoe.planning.budget import Budget, spend_budget
from onnx_qmoe.planning.plan import Plan
from onnx_qmoe.progress import Phase, ProgressCallback

PROBE_PHASE = "measuring each site's damage"


def probe(
    plan: Plan,
    budget: Budget,
    partitioned: PartitionedGraph,
    batches: Batches,
    executor: Executor,
    in_place: Mapping[str, str],
    workspace: Workspace,
    progress: ProgressCallback | None,
) -> None:
    """Changes the plan. Plain rounding is several times as quick as the search, and ranks the sites alike."""
    rounded = {each.site: without_search(each) for each in plan.replacements}
    phase = Phase(progress, PROBE_PHASE, sum(each.nbytes for each in rounded.values()), "B")

    def fit(site: Site, tokens: Tokens) -> Outcome:
        replacement = rounded[site]
        if site.looks_up:
            outcome = look_up(replacement, tokens)
        else:
            fitter = SiteFitter(replacement, tokens, "rtn", workspace, executor.scratch)
            outcome = fitter.run(lambda *_: None, lambda _: None)
        phase.advance(replacement.nbytes)
        return outcome

    store = Store(executor.scratch, lasting=False)
    sweep = SequentialPass(partitioned, batches, set(budget.measured), fit, store, executor.scratch)
    spend_budget(plan, budget, sweep.run(executor, in_place))


def without_search(replacement: Replacement) -> Replacement:
    plain = (each._replace(scheme=dataclasses.replace(each.scheme, search=False)) for each in replacement.projections)
    return dataclasses.replace(replacement, projections=tuple(plain))
