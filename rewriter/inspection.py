"""What a rewrite would do, without reading the weights through."""

from __future__ import annotations

from typing import Unpack

from onnx_qmoe.blueprint import draw_up
from onnx_qmoe.command import Command
from onnx_qmoe.files import folders
from onnx_qmoe.files.load import ModelLike
from onnx_qmoe.folder_report import go_ahead_in_folder, sum_up
from onnx_qmoe.garbage import paused_gc
from onnx_qmoe.options import Options
from onnx_qmoe.progress import ProgressCallback
from onnx_qmoe.report import Report
from onnx_qmoe.settings import settle


def inspect(model: ModelLike, *, progress: ProgressCallback | None = None, **options: Unpack[Options]) -> Report:
    """Find and prove the MoE layers of a model or a folder, and say what `rewrite` would make of them.

    A refusal is an answer, not an exception: read `Report.ok` and `Report.layers`.
    """
    settings = settle(options, ("plan",))
    with Command("inspect", model, None, progress, raises=False) as command, paused_gc():
        report = command.report
        if (folder := folders.as_folder(model)) is None:
            blueprint = draw_up(command.load(model), settings, command.prover)
            report.bytes_after = blueprint.output_bytes()
            blueprint.require_go_ahead(report)
        else:
            every = [draw_up(command.load(path), settings, command.prover) for path in folders.models_in(folder)]
            chosen = go_ahead_in_folder(every, folder, report)
            for blueprint, part in zip(chosen, report.models, strict=True):
                part.bytes_after = blueprint.output_bytes()
            sum_up(report, sum(blueprint.loaded.nbytes for blueprint in every if blueprint not in chosen))
    return command.report
