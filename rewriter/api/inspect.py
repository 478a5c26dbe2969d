"""What a rewrite would do, without reading the weights through."""

from __future__ import annotations

from typing import Unpack

from onnx_qmoe.command import Command
from onnx_qmoe.io.folders import Source
from onnx_qmoe.io.load import ModelLike
from onnx_qmoe.options import Options
from onnx_qmoe.planning.folder import choose_models, sum_up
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
        models, settings = command.load_for(settings, source.models)
        plans = [command.plan(loaded, settings) for loaded in models]
        if source.folder is None and plans[0].refusal():
            command.report.bytes_after = plans[0].output_bytes()
        chosen = choose_models(source, plans, command.report)
        for plan, part in chosen.items():
            output, part.bytes_after = plan.draft()
            plan.describe_output(output, part)
        carried = [plan for plan in plans if plan not in chosen]
        sum_up(command.report, sum(plan.loaded.nbytes for plan in carried), carried)
    return command.report
