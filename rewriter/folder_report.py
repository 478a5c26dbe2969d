"""The decision and the report for a folder, from those for its models."""

from __future__ import annotations

from pathlib import Path

from onnx_qmoe.blueprint import Blueprint
from onnx_qmoe.errors import RefusedError
from onnx_qmoe.report import Cost, Report


def go_ahead_in_folder(every: list[Blueprint], folder: Path, report: Report) -> list[Blueprint]:
    """The folder's models that get rewritten; `report.models` describes them. Raises if one is refused."""
    with_experts = [each for each in every if any(not entry.excluded for entry in each.survey.entries)]
    partial = every[0].settings.allow_partial and any(each.plans for each in with_experts)
    chosen = [each for each in with_experts if each.plans or not partial]
    for each in chosen:
        report.models.append(Report(report.command, str(each.loaded.path)))
        each.describe_in(report.models[-1])
    sum_up(report, 0)
    report.notes += [
        f"{each.loaded.path} stays in float: {each.refusal()}" for each in with_experts if each not in chosen
    ]
    for each in chosen or every[:1]:
        if reason := each.refusal():
            path = each.loaded.path
            raise RefusedError(f"{path and path.relative_to(folder)}: {reason}", report)
    return chosen


def sum_up(report: Report, carried_bytes: int) -> None:
    """Fill a folder's report from those of its models."""
    parts = report.models
    report.layers = [layer for part in parts for layer in part.layers]
    report.cost = sum((part.cost for part in parts), Cost())
    report.dense_matrices = sum(part.dense_matrices for part in parts)
    report.bytes_before = carried_bytes + sum(part.bytes_before for part in parts)
    report.bytes_after = carried_bytes + sum(part.bytes_after or 0 for part in parts)
    report.notes = list(dict.fromkeys([*report.notes, *(note for part in parts for note in part.notes)]))
    for part in parts:
        report.options, report.device = part.options, part.device or report.device
    ranks = ("passed", "partial", "failed")
    checked = [part.validation for part in parts if part.validation is not None]
    report.validation = max(checked, key=lambda validation: ranks.index(validation.verdict), default=None)
