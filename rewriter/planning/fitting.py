"""Holds a plan to `--gpu-memory`, `--context` and `--kv-cache` before any work."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from onnx_qmoe.errors import UsageError
from onnx_qmoe.io.folders import genai_lengths
from onnx_qmoe.io.metadata import recorded_options
from onnx_qmoe.ops.kv_cache import cached_attention, quantize_caches
from onnx_qmoe.planning.offload import Use, plan_offload, usual_context
from onnx_qmoe.planning.plan import Plan
from onnx_qmoe.planning.planner import make_plan
from onnx_qmoe.planning.settings import Settings
from onnx_qmoe.quantization.device import choose_device
from onnx_qmoe.report.records import Offload


def planned_context(model: ir.Model, folder: Path | None, asked: int | None) -> int:
    """Returns the tokens that the cache gets room for. Many folders name the whole context, which few users run."""
    longest, usual = genai_lengths(folder)
    if asked is None:
        if usual and (usual != longest or usual == recorded_options(model).get("context")):
            return usual
        return min(filter(None, (longest, usual_context(model))))
    if longest and asked > longest:
        raise UsageError(f"--context: this model takes at most {longest} tokens")
    return asked


def use_of(model: ir.Model, folder: Path | None, settings: Settings, other_models: int = 0) -> Use:
    return Use(planned_context(model, folder, settings.context), settings.gpu_memory, settings.all_logits, other_models)


def foreseen(plan: Plan, other_models: int, draft: ir.Model | None = None) -> Offload | None:
    """Estimates what the output takes of a GPU, and raises if the card is too small. It may change the `draft`."""
    settings = plan.settings
    if not settings.target.can_offload:
        return None
    model = draft or plan.spliced(choose_device("cpu")).model
    if settings.kv_cache:
        quantize_caches(model, settings.kv_cache)
    return plan_offload(model, settings.target, use_of(model, plan.loaded.folder, settings, other_models))


def bytes_beside(plan: Plan, plans: Sequence[Plan]) -> int:
    return sum(other.output_bytes() for other in plans if other is not plan)


def fitted(plans: Sequence[Plan]) -> list[Plan]:
    return [_fitted(plan, plans) if plan.layers and not plan.refusal() else plan for plan in plans]


def _fitted(plan: Plan, plans: Sequence[Plan]) -> Plan:
    """Gives up a source's codes if only others can leave a small card, and frees the budget on a large one."""
    settings, model = plan.settings, plan.loaded.model
    planned_context(model, plan.loaded.folder, settings.context)
    if settings.kv_cache and not cached_attention(model):
        raise UsageError("--kv-cache needs float caches in GroupQueryAttention, and this model has none")
    if settings.gpu_memory is None:
        return plan
    beside = bytes_beside(plan, plans)
    try:
        offload = foreseen(plan, beside)
    except UsageError:
        if not any(each.keeps_codes for each in plan.layers):
            raise
        movable = _planned_again(plan, dataclasses.replace(settings, must_offload=True))
        foreseen(movable, beside)
        return movable
    if offload and offload.whole_gpu_bytes + offload.movable_bytes <= settings.gpu_memory:  # also in int8
        return _planned_again(plan, dataclasses.replace(settings, may_offload=False))
    return plan


def _planned_again(plan: Plan, settings: Settings) -> Plan:
    return make_plan(plan.loaded, plan.analysis, settings, plan.wide, plan.notes)
