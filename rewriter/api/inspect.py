"""What a rewrite or a conversion would do, without reading the weights through."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any, Unpack

from onnx_qmoe.api.convert import for_one_provider
from onnx_qmoe.calibration.calibration import Calibration
from onnx_qmoe.command import Command
from onnx_qmoe.execution.memory import Memory
from onnx_qmoe.exporting.export import notes_on, opened
from onnx_qmoe.exporting.locating import Request
from onnx_qmoe.exporting.needs import EXPORTER_MEMORY
from onnx_qmoe.io.folders import Source
from onnx_qmoe.io.load import ModelLike
from onnx_qmoe.io.scratch import scratch_folder
from onnx_qmoe.options import CONVERT_DEFAULTS, Options, PathLike
from onnx_qmoe.pipeline import estimate_writing, load_models, plan_models
from onnx_qmoe.planning.describing import describe_output, describe_selection, sum_up
from onnx_qmoe.planning.fitting import bytes_beside, foreseen
from onnx_qmoe.planning.plan import Plan
from onnx_qmoe.planning.planner import select_models
from onnx_qmoe.planning.settings import Settings, resolve_options
from onnx_qmoe.progress import ProgressCallback
from onnx_qmoe.quantization.device import choose_device
from onnx_qmoe.report.records import Report
from onnx_qmoe.text import size


def inspect(
    model: ModelLike,
    *,
    revision: str | None = None,
    adapter: PathLike | None = None,
    progress: ProgressCallback | None = None,
    **options: Unpack[Options],
) -> Report:
    """Say what `rewrite` would make of a model or a folder, or `convert` of a checkpoint or a Hugging Face name.

    No weights are downloaded. A refusal is an answer, not an exception: read `Report.ok` and `Report.layers`.
    """
    with Command("inspect", model, None, progress, raises=False) as command:
        request = Request.of(model, revision, adapter)
        if request is not None:
            given: dict[str, Any] = CONVERT_DEFAULTS | options
            settings = dataclasses.replace(resolve_options(given, ("plan",)), all_logits=False)
            _inspect_checkpoint(command, settings, request)
        else:
            _describe(command, resolve_options(options, ("plan",)), Source(model))
    return command.report


def _describe(command: Command, settings: Settings, source: Source) -> list[Plan]:
    models, settings = load_models(command, settings, source.models)
    plans = plan_models(command, settings, models)
    selection, report = select_models(source, plans), command.report
    if source.folder is None and selection.refusal:
        report.bytes_after = selection.rewritten[0].output_bytes()
    parts = describe_selection(selection, source.folder is not None, report)
    for plan, part in zip(selection.rewritten, parts, strict=True):
        output, part.bytes_after = plan.draft()
        describe_output(plan, output, part)
        if plan.layers:
            report.offload = foreseen(plan, bytes_beside(plan, plans), output)
    sum_up(report, sum(plan.loaded.nbytes for plan in selection.carried), selection.carried)
    if settings.calibration is not None and not selection.refusal:
        calibration = Calibration(selection.rewritten, {}, choose_device("auto"), command.runtime, models)
        report.notes += calibration.announcements(selection.rewritten)
        report.notes.append("the sizes are those of the usual formats; calibration chooses the final ones")
    return [*selection.rewritten]


def _inspect_checkpoint(command: Command, settings: Settings, request: Request) -> None:
    settings, report = for_one_provider(command, settings), command.report
    with (
        scratch_folder() as scratch,
        opened(command, request, settings.target, scratch, settings.exclude) as exporting,
    ):
        exporting.text.mend(scratch)
        export = exporting.export(settings.target.exports[0])
        exporting.check_tiny_model()
        report.notes += notes_on(export.traced, exporting.checkpoint)
        try:
            plans = _describe(command, settings, export.source())
        finally:
            for part in report.models:
                part.input = Path(part.input or "").relative_to(export.folder).as_posix()
        estimates = [each for plan in plans for each in estimate_writing(command, plan)]
        memory = max(
            EXPORTER_MEMORY, Memory(None, export.models, choose_device("auto").gpu is not None).least(*estimates)
        )
    download = exporting.checkpoint.absent_bytes
    report.notes.append(
        f"convert takes it: it downloads {size(download)}, needs {size(download + (report.bytes_after or 0))} of disk "
        f"in all, and at least {size(memory)} of memory"
    )
