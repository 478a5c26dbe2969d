"""The two passes of a short probe, which keep no codes: what rounding costs each site, and its sensitivity."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from onnx_qmoe.calibration.experts import Outcome, Tokens
from onnx_qmoe.calibration.lookups import look_up
from onnx_qmoe.calibration.sequential import Setup
from onnx_qmoe.cupy_kernels.arrays import to_host
from onnx_qmoe.cupy_kernels.fitting import MOST_TOKEN_ENERGY
from onnx_qmoe.execution.metrics import channel_error
from onnx_qmoe.ops.site import Replacement, Site
from onnx_qmoe.planning.budget import Budget
from onnx_qmoe.planning.fragility import INPUT_BLOCKS, SiteErrors
from onnx_qmoe.planning.plan import Plan
from onnx_qmoe.progress import Phase

SCREENING_PHASE, PROBE_PHASE = "measuring what rounding costs", "measuring each site's sensitivity"
_MOST_JUDGED = 32  # tokens
_WELL_WITHIN_FLOAT16 = 2.0**-10, 2.0**13
SCREENED_COPIES = _MOST_JUDGED * (1 + len(INPUT_BLOCKS))  # each goes through a site as it is, and once for every block


def _plainly_rounded(plan: Plan) -> dict[Site, Replacement]:
    """Turns the scale search off. Plain rounding is several times as quick, and ranks the sites alike."""
    rounded = {}
    for each in plan.replacements:
        plain = [part._replace(scheme=dataclasses.replace(part.scheme, search=False)) for part in each.projections]
        rounded[each.site] = dataclasses.replace(each, projections=tuple(plain))
    return rounded


def measure_sensitivity(budget: Budget, setup: Setup) -> dict[Site, float]:
    planned = _plainly_rounded(budget.trial)
    phase = Phase(setup.progress, PROBE_PHASE, sum(each.nbytes for each in planned.values()), "B")

    def fit(site: Site, tokens: Tokens) -> Outcome:
        if site.looks_up:
            outcome = look_up(planned[site], tokens)
        else:
            outcome = setup.fitter(planned[site], tokens).run()
        if budget.plan.settings.method == "gptq":
            _spare_the_sinks(outcome)
        phase.advance(planned[site].nbytes)
        return outcome

    return dataclasses.replace(setup, batches=setup.batches._replace(feeds=[])).run(fit, set(budget.measured))


@np.errstate(all="ignore")
def _spare_the_sinks(outcome: Outcome) -> None:
    """Error feedback all but clears the error of an attention sink's few tokens, which plain rounding makes large."""
    exact, runs = outcome.exact, outcome.quantized
    if not len(exact) or len(runs) % len(exact):
        return
    energy = np.square(exact).sum(axis=1)
    sinks = np.flatnonzero(energy > MOST_TOKEN_ENERGY * np.quantile(energy, 0.9))
    if len(sinks):
        runs.reshape(-1, *exact.shape)[:, sinks] = np.asarray(exact[sinks], runs.dtype, like=runs)


def measure_rounding(plan: Plan, setup: Setup) -> dict[Site, SiteErrors]:
    """Runs the float model, and measures what rounding its input or its weights costs each site that is reached."""
    planned = _plainly_rounded(plan)
    phase = Phase(setup.progress, SCREENING_PHASE, sum(each.nbytes for each in planned.values()), "B")
    errors: dict[Site, SiteErrors] = {}

    def fit(site: Site, tokens: Tokens) -> Outcome:
        if site.looks_up:
            result = look_up(planned[site], tokens.in_float()).exact
        else:
            result, found = _site_errors(planned[site], tokens, setup)
            if found is not None:
                errors[site] = found
        phase.advance(planned[site].nbytes)
        return Outcome(result, result[:0], 0)

    dataclasses.replace(setup, batches=setup.batches._replace(feeds=[setup.batches.probe])).run(fit)
    return errors


def _site_errors(replacement: Replacement, tokens: Tokens, setup: Setup) -> tuple[np.ndarray, SiteErrors | None]:
    """Returns the float result for the tokens that want one, and the errors unless no token reached an expert."""
    usable = np.flatnonzero(tokens.fitted | tokens.held_out)
    judged = usable[:: max(1, math.ceil(len(usable) / _MOST_JUDGED))]
    wanted = np.flatnonzero(tokens.quantized)
    copies = 1 + len(INPUT_BLOCKS)
    order = np.concatenate([wanted, *[judged] * copies])
    blocks = np.repeat([0, 0, *INPUT_BLOCKS], [len(wanted), *[len(judged)] * copies])
    nobody, with_codes = np.zeros((2, len(order)), bool)
    if not replacement.site.has_experts:  # the experts' format is the user's own choice
        with_codes[len(wanted) : len(wanted) + len(judged)] = True
    copied = Tokens(tokens.x[order], tokens.mixing[order], nobody, nobody, with_codes, ~nobody, blocks)
    outcome = setup.fitter(replacement, copied).run()
    result = outcome.exact[: len(wanted)]
    if not len(judged):
        return result, None
    exact, *rounded = np.split(outcome.exact[len(wanted) :], copies)
    inputs = {block: channel_error(each, exact) for block, each in zip(INPUT_BLOCKS, rounded, strict=True)}
    weights = 0.0 if replacement.site.has_experts else channel_error(to_host(outcome.quantized), exact)
    return result, SiteErrors(
        inputs, weights, _fits_float16(to_host(tokens.x)[usable]) and _fits_float16(outcome.exact)
    )


def _fits_float16(rows: np.ndarray) -> bool:
    sizes = np.abs(rows)
    return bool(_WELL_WITHIN_FLOAT16[0] < np.median(sizes) and sizes.max() < _WELL_WITHIN_FLOAT16[1])
