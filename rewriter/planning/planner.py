"""Makes the first plan for each model, and a wider one where float16 turns out too narrow."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onnx_qmoe.errors import RefusedError
from onnx_qmoe.io.arrays import read_weight
from onnx_qmoe.io.folders import Source
from onnx_qmoe.io.load import Loaded
from onnx_qmoe.ops.qmoe.node import qmoe_nodes
from onnx_qmoe.planning import auto_target
from onnx_qmoe.planning.candidates import Analysis
from onnx_qmoe.planning.plan import Plan
from onnx_qmoe.planning.settings import Settings
from onnx_qmoe.rules.graph.mismatch import Mismatch

_SAMPLED_ROWS = 16
_SAFE_SCALES = 2.0**-17, 2.0**6  # in float16, with room for outliers


def make_plan(
    loaded: Loaded,
    analysis: Analysis,
    settings: Settings,
    wide: frozenset[int] = frozenset(),
    notes: Sequence[str] = (),
) -> Plan:
    """Settles the target, and refuses the layers that it cannot run."""

    def mismatches(under: Settings) -> dict[int, Mismatch]:
        found, trial = {}, Plan(loaded, analysis, under, wide)
        for site in layers:
            try:
                trial.planned(site)
            except Mismatch as mismatch:
                found[site.index] = mismatch
        return found

    def obstacle(under: Settings) -> str | None:
        return next((mismatch.reason for mismatch in mismatches(under).values()), None)

    layers = [site for site in analysis.sites if site.has_experts]
    settings, reasons = auto_target.for_model(settings, layers, obstacle)
    candidates = list(map(copy.copy, analysis.layers))
    for index, mismatch in mismatches(settings).items():
        candidates[index].refuse(mismatch)
    return Plan(loaded, dataclasses.replace(analysis, layers=candidates), settings, wide, (*notes, *reasons))


def widened(plan: Plan, too_narrow: Collection[int]) -> Plan:
    """Plans again, with a wider type or target for the layers whose values do not fit float16."""
    wide = plan.wide.union(too_narrow)
    values = f"the values of layer {', '.join(map(str, sorted(wide)))} do not fit float16"
    if wide == plan.wide:
        raise RefusedError(f"{values}, nor the wider type that they got; leave those layers in float with --exclude")
    wider = auto_target.wider_settings(plan.settings)
    if wider is None:
        return make_plan(plan.loaded, plan.analysis, plan.settings, wide, [f"{values}, and need a wider type"])
    note = f"{values}, so the target is {wider.target.name} instead of {plan.settings.target.name}"
    return make_plan(plan.loaded, plan.analysis, wider, wide, [note])


def likely_too_narrow(plan: Plan) -> set[int]:
    """Finds the layers whose scales may not fit float16, from a sample. It is for a graph that gets no second try."""
    found = set()
    for layer in plan.layers:
        for _, linears, _, scheme in layer.projections:
            if scheme.scale_type == layer.dtype.numpy():
                continue
            sample = read_weight(linears[0][-1].matrix.taken(0, slice(_SAMPLED_ROWS)))
            if not _SAFE_SCALES[0] < np.abs(sample).max() / scheme.middle_code < _SAFE_SCALES[1]:
                found.add(layer.site.index)
    return found


class Selection(NamedTuple):
    """What becomes of the models of one source."""

    rewritten: list[Plan]
    carried: list[Plan]  # copied as they are
    notes: list[str]
    refusal: str | None


def select_models(source: Source, plans: Sequence[Plan]) -> Selection:
    """Chooses the models that get rewritten: those with experts, and with `--dense auto` a folder's others too."""
    if source.folder is None:
        return Selection(list(plans), [], [], plans[0].refusal())
    settings = plans[0].settings
    with_experts = [plan for plan in plans if any(not layer.excluded for layer in plan.analysis.layers)]
    chosen = with_experts
    if settings.allow_partial and any(plan.layers for plan in with_experts):
        chosen = [plan for plan in with_experts if plan.layers]
    notes = [f"{plan.loaded.path} stays in float: {plan.refusal()}" for plan in with_experts if plan not in chosen]
    refused = [plan for plan in chosen or plans[:1] if plan.refusal()]
    refusal = None
    if refused:
        refusal = f"{source.place(refused[0].loaded, Path())}: {refused[0].refusal()}"
    if chosen and settings.dense == "auto":
        chosen = [*chosen, *filter(_is_a_dense_part, plans)]
    return Selection(chosen, [plan for plan in plans if plan not in chosen], notes, refusal)


def _is_a_dense_part(plan: Plan) -> bool:
    """Whether a model has weights to quantize but no experts, as a vision encoder does."""
    return bool(plan.replacements) and not plan.analysis.layers and not qmoe_nodes(plan.loaded.model)
