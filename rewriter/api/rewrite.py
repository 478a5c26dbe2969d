"""`onnx_qmoe.rewrite`. ONNX, ONNX Runtime and CUDA each take up to a second to start, so they start together."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Unpack

from onnx_qmoe.execution.runtime import Runtime
from onnx_qmoe.options import Options, PathLike
from onnx_qmoe.planning.settings import resolve_options
from onnx_qmoe.progress import ProgressCallback
from onnx_qmoe.quantization.device import choose_device, start_gpu
from onnx_qmoe.report.records import Report

if TYPE_CHECKING:
    from onnx_qmoe.io.load import ModelLike


def rewrite(
    model: ModelLike,
    output: PathLike | None = None,
    *,
    progress: ProgressCallback | None = None,
    **options: Unpack[Options],
) -> Report:
    """Rewrite the MoE layers of a model file, a model folder or a model in memory, and write the result.

    Raises a QMoEError, and leaves no output, unless all went well. The input is never changed.
    """
    with Runtime() as runtime, ThreadPoolExecutor(1) as background:
        background.submit(start_gpu, str(options.get("device") or "auto"))
        from onnx_qmoe.command import Command
        from onnx_qmoe.io.folders import Source
        from onnx_qmoe.pipeline import rewrite_source

        settings = resolve_options(options)
        with Command("rewrite", model, settings.report, progress, runtime=runtime, force=settings.force) as command:
            source = Source(model, settings.private_files)
            device = background.submit(choose_device, settings.device)
            command.outputs.protect(settings.inputs, settings.calibration, source.folder)
            destination = source.destination(output, settings.force, settings.max_shard_size is not None)
            rewrite_source(command, settings, device, source, destination)
    return command.report
