"""Runs the float model on a short probe, and measures at each site what rounding its input or its weights costs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from onnx_qmoe.calibration.data import Batches
from onnx_qmoe.calibration.experts import Outcome, SiteFitter, Tokens
from onnx_qmoe.calibration.lookups import look_up
from onnx_qmoe.calibration.partitioning import PartitionedGraph
from onnx_qmoe.calibration.probing import without_search
from onnx_qmoe.calibration.sequential import SequentialPass
from onnx_qmoe.calibration.store import Store
from onnx_qmoe.calibration.workspace import Workspace
from onnx_qmoe.execution.client import RuntimeFailure
from onnx_qmoe.execution.metrics import channel_error
from onnx_qmoe.execution.segments import Executor
from onnx_qmoe.ops.site import Replacement, Site
from onnx_qmoe.planning.fragility import INPUT_BLOCKS, SiteErrors
from onnx_qmoe.planning.plan import Plan
from onnx_qmoe.progress import Phase, ProgressCallback
from onnx_qmoe.targets.target import Target

SCREENING_PHASE = "measuring what rounding costs"
_MOST_JUDGED = 32  # tokens
SCREENED_COPIES = _MOST_JUDGED * (1 + len(INPUT_BLOCKS))  # each goes through a site as it is, and once for every block


def screen(
    plan: Plan,
    targets: Sequence[Target],
    attempts: Sequence[Batches],
    executor: Executor,
    in_place: Mapping[str, str],
    workspace: Workspace,
    progress: ProgressCallback | None,
) -> dict[Site, SiteErrors]:
    """The errors of each site that the probe reaches, from the first target and attempt that run."""
    failures = []
    for target in targets:
        partitioned = PartitionedGraph(plan, target.providers[0])
        for batches in attempts:
            try:
                return _screen(plan, partitioned, batches, executor, in_place, workspace, progress)
            except RuntimeFailure as failure:
                failures.append(failure)
    raise failures[-1]


def _screen(
    plan: Plan,
    partitioned: PartitionedGraph,
    batches: Batches,
    executor: Executor,
    in_place: Mapping[str, str],
    workspace: Workspace,
    progress: ProgressCallback | None,
) -> dict[Site, SiteErrors]:
    planned = {each.site: without_search(each) for each in plan.replacements}
    phase = Phase(progress, SCREENING_PHASE, sum(each.nbytes for each in planned.values()), "B")
    errors: dict[Site, SiteErrors] = {}

    def fit(site: Site, tokens: Tokens) -> Outcome:
        if site.looks_up:
            result = look_up(planned[site], tokens._replace(exact=tokens.quantized)).exact
        else:
            result, found = _measure(planned[site], tokens, workspace, executor)
            if found is not None:
                errors[site] = found
        phase.advance(planned[site].nbytes)
        return Outcome(result, result[:0], 0)

    only_the_probe = batches._replace(feeds=[batches.probe])
    store = Store(executor.scratch, lasting=False)
    SequentialPass(partitioned, only_the_probe, (), fit, store, executor.scratch).run(executor, in_place)
    return errors


def _measure(
    replacement: Replacement, tokens: Tokens, workspace: Workspace, executor: Executor
) -> tuple[np.ndarray, SiteErrors | None]:
    """The float result for the tokens that want one, and the errors unless no token reached an expert."""
    usable = np.flatnonzero(tokens.fitted | tokens.held_out)
    judged = usable[:: max(1, -(-len(usable) // _MOST_JUDGED))]
    wanted = np.flatnonzero(tokens.quantized)
    blocks = np.repeat([0, 0, *INPUT_BLOCKS], [len(wanted), *[len(judged)] * (1 + len(INPUT_BLOCKS))])
    order = np.concatenate([wanted, *[judged] * (1 + len(INPUT_BLOCKS))])
    nobody, is_plain = np.zeros(len(order), bool), np.zeros(len(order), bool)
    # The experts' format is the user's own choice, so only the other weights are rounded.
    rounds_weights = not replacement.site.has_experts
    is_plain[len(wanted) : len(wanted) + len(judged)] = rounds_weights
    copies = Tokens(tokens.x[order], tokens.mixing[order], nobody, nobody, is_plain, ~nobody, blocks)
    fitter = SiteFitter(replacement, copies, "rtn", workspace, executor.scratch)
    outcome = fitter.run((lambda *_: None) if rounds_weights else None, lambda _: None)
    result = outcome.exact[: len(wanted)]
    if not len(judged):
        return result, None
    exact, *rounded = np.split(outcome.exact[len(wanted) :], 1 + len(INPUT_BLOCKS))
    inputs = {block: channel_error(each, exact) for block, each in zip(INPUT_BLOCKS, rounded, strict=True)}
    weights = channel_error(outcome.quantized, exact) if rounds_weights else 0.0
    return result, SiteErrors(inputs, weights)
