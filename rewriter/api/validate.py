"""`onnx_qmoe.validate`."""

from __future__ import annotations

from onnx_qmoe.checks.validation.samples import Samples
from onnx_qmoe.checks.validation.validator import PHASES, Validator
from onnx_qmoe.command import Command
from onnx_qmoe.errors import RefusedError, UsageError
from onnx_qmoe.execution.feeds import given_feeds
from onnx_qmoe.execution.memory import Memory
from onnx_qmoe.genai.folder import GenaiFolder
from onnx_qmoe.io.folders import Source
from onnx_qmoe.io.load import ModelLike
from onnx_qmoe.io.metadata import recorded_options
from onnx_qmoe.io.scratch import scratch_folder
from onnx_qmoe.ops.qmoe.guards import remove_guards
from onnx_qmoe.ops.qmoe.node import qmoe_nodes
from onnx_qmoe.options import FeedMap, PathLike
from onnx_qmoe.planning.settings import report_path, size_option
from onnx_qmoe.progress import ProgressCallback
from onnx_qmoe.proof.analysis import analyse
from onnx_qmoe.quantization.device import choose_device
from onnx_qmoe.report.records import Report
from onnx_qmoe.targets import PROVIDERS, TARGETS, ProviderName


def validate(
    before: ModelLike,
    after: ModelLike,
    *,
    inputs: PathLike | FeedMap | None = None,
    provider: ProviderName | None = None,
    report: PathLike | None = None,
    progress: ProgressCallback | None = None,
    force: bool = False,
    max_memory: int | str | None = None,
) -> Report:
    """Check a QMoE model, from any tool, against the float model that it was made from.

    A fault is an answer, not an exception: read `Report.ok` and `Report.validation`.
    """
    if provider not in (None, *PROVIDERS):
        raise UsageError(f"--provider must be one of {', '.join(PROVIDERS)}, not '{provider}'")
    limit = size_option("max_memory", max_memory)
    with Command("validate", before, report_path(report), progress, raises=False, force=force) as command:
        sources = Source(before), Source(after)
        command.protect(inputs, *(source.folder for source in sources))
        original, quantized = (command.load(source.only_model()) for source in sources)
        command.report.output = None if quantized.path is None else str(quantized.path)
        command.report.bytes_before, command.report.bytes_after = original.nbytes, quantized.nbytes
        if not qmoe_nodes(quantized.model):
            raise RefusedError("AFTER has no QMoE node; give the float model first and the quantized one second")
        remove_guards(original.model)
        samples = Samples(original, analyse(original.model, command.prover), given_feeds(inputs, original))
        device = choose_device("auto")
        memory = Memory(limit, [original, quantized], device.gpu is not None)
        command.progress.expect(PHASES)
        with (
            scratch_folder() as scratch,
            Validator(samples, memory, device, command.runtime, scratch, command.progress) as validator,
        ):
            command.conclude(validator.run(quantized, provider))
            if sources[1].folder is not None:
                target = TARGETS.get(str(recorded_options(quantized.model).get("target")))
                folder = GenaiFolder(
                    sources[1].folder, target or TARGETS[validator.result.provider], command.report, scratch
                )
                folder.try_out(command.runtime, memory, sources[0].folder or scratch, command.progress)
    return command.report
