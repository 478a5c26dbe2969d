"""Which of a folder's models get rewritten, and the folder's report from theirs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from onnx_qmoe.errors import RefusedError
from onnx_qmoe.io.folders import Source
from onnx_qmoe.ops.qmoe.node import qmoe_nodes
from onnx_qmoe.planning.plan import Plan
from onnx_qmoe.planning.sizes import bytes_by_part
from onnx_qmoe.report.records import Cost, Report


def choose_models(source: Source, plans: list[Plan], report: Report) -> dict[Plan, Report]:
    """Each model that gets rewritten, with the report that describes it. Raises if one is refused."""
    if source.folder is None:
        plans[0].require_go_ahead(report)
        return {plans[0]: report}
    with_experts = [plan for plan in plans if any(not layer.excluded for layer in plan.analysis.layers)]
    partial = plans[0].settings.allow_partial and any(plan.layers for plan in with_experts)
    chosen = {
        plan: Report(report.command, str(plan.loaded.path)) for plan in with_experts if plan.layers or not partial
    }
    refusable = list(chosen) or plans[:1]
    if chosen and plans[0].settings.dense == "auto":
        chosen |= {plan: Report(report.command, str(plan.loaded.path)) for plan in plans if _is_a_dense_part(plan)}
    for plan, part in chosen.items():
        plan.describe_in(part)
    report.models = list(chosen.values())
    sum_up(report, 0)
    report.notes += [
        f"{each.loaded.path} stays in float: {each.refusal()}" for each in with_experts if each not in chosen
    ]
    for plan in refusable:
        if reason := plan.refusal():
            raise RefusedError(f"{source.place(plan.loaded, Path())}: {reason}", report)
    return chosen


def _is_a_dense_part(plan: Plan) -> bool:
    """Such as a vision encoder."""
    return bool(plan.replacements) and not plan.analysis.layers and not qmoe_nodes(plan.loaded.model)


def sum_up(report: Report, carried_bytes: int, carried: Sequence[Plan] = ()) -> None:
    """Fill a folder's report from those of its models. The `carried` ones are copied as they are."""
    if not (parts := report.models):
        return
    report.layers = [layer for part in parts for layer in part.layers]
    report.cost = sum((part.cost for part in parts), Cost())
    report.dense_matrices = sum(part.dense_matrices for part in parts)
    report.dense = [site for part in parts for site in part.dense]
    sizes = [Counter(part.bytes_by_part) for part in parts]
    sizes += [bytes_by_part(plan.loaded.model, plan.float_experts) for plan in carried]
    report.bytes_by_part = dict(sum(sizes, Counter()))
    loaded = [*(part.bytes_loaded or 0 for part in parts), *(plan.loaded.nbytes for plan in carried)]
    report.bytes_loaded = sum(loaded) if all(part.bytes_loaded for part in parts) else None
    report.bytes_before = carried_bytes + sum(part.bytes_before for part in parts)
    report.bytes_after = carried_bytes + sum(part.bytes_after or 0 for part in parts)
    report.notes = list(dict.fromkeys([*report.notes, *(note for part in parts for note in part.notes)]))
    for part in (part for part in parts if part.layers):
        report.options, report.device = part.options, part.device or report.device
    ranks = ("passed", "partial", "failed")
    checked = [part.validation for part in parts if part.validation is not None]
    report.validation = max(checked, key=lambda validation: ranks.index(validation.verdict), default=None)
