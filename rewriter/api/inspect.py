"""What a rewrite would do, without reading the weights through."""

from __future__ import annotations

from typing import Unpack

from onnx_qmoe.command import Command
from onnx_qmoe.io.folders import Source
from onnx_qmoe.io.load import ModelLike
from onnx_qmoe.options import Options
from onnx_qmoe.pipeline import load_models, plan_models
from onnx_qmoe.planning.describing import describe_output, describe_selection, sum_up
from onnx_qmoe.planning.planner import select_models
from onnx_qmoe.planning.settings import resolve_options
from onnx_qmoe.progress import ProgressCallback
from onnx_qmoe.report.records import Report


def inspect(model: ModelLike, *, progress: ProgressCallback | None = None, **options: Unpack[Options]) -> Report:
    """Find and prove the MoE layers of a model or a folder, and say what `rewrite` would make of them.

    A refusal is an answer, not an exception: read `Report.ok` and `Report.layers`.
    """
    settings = resolve_options(options, ("plan",))
    with Command("inspect", model, None, progress, raises=False) as command:
        source = Source(model)
        models, settings = load_models(command, settings, source.models)
        selection, report = select_models(source, plan_models(command, settings, models)), command.report
        if source.folder is None and selection.refusal:
            report.bytes_after = selection.rewritten[0].output_bytes()
        parts = describe_selection(selection, source.folder is not None, report)
        for plan, part in zip(selection.rewritten, parts, strict=True):
            output, part.bytes_after = plan.draft()
            describe_output(plan, output, part)
        sum_up(report, sum(plan.loaded.nbytes for plan in selection.carried), selection.carried)
    return command.report
