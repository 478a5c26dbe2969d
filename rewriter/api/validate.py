"""`onnx_qmoe.validate`."""

from __future__ import annotations

from onnx_qmoe.checks.fusions import fuse_and_check
from onnx_qmoe.checks.smoke import try_folder
from onnx_qmoe.checks.validation.providers import recorded_target
from onnx_qmoe.checks.validation.validator import PHASES, Original, Validator
from onnx_qmoe.checks.verdict import Verdict
from onnx_qmoe.command import Command
from onnx_qmoe.errors import RefusedError, UsageError
from onnx_qmoe.execution.memory import Memory
from onnx_qmoe.exporting.export import original_of
from onnx_qmoe.exporting.locating import Request
from onnx_qmoe.genai.folder import GenaiFolder
from onnx_qmoe.io.folders import Source
from onnx_qmoe.io.load import ModelLike
from onnx_qmoe.io.scratch import scratch_folder
from onnx_qmoe.ops.fusing import is_fused
from onnx_qmoe.ops.kv_cache import restore_float_caches
from onnx_qmoe.ops.qmoe.guards import remove_guards
from onnx_qmoe.ops.qmoe.node import qmoe_nodes
from onnx_qmoe.options import FeedMap, PathLike
from onnx_qmoe.planning.settings import report_path, size_option
from onnx_qmoe.progress import ProgressCallback
from onnx_qmoe.proof.analysis import analyse
from onnx_qmoe.proof.prover import Prover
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
    revision: str | None = None,
    adapter: PathLike | None = None,
    progress: ProgressCallback | None = None,
    force: bool = False,
    max_memory: int | str | None = None,
) -> Report:
    """Check a QMoE model, from any tool, against the float model or the checkpoint that it was made from.

    A fault is an answer, not an exception: read `Report.ok` and `Report.validation`.
    """
    if provider not in (None, *PROVIDERS):
        raise UsageError(f"--provider must be one of {', '.join(PROVIDERS)}, not '{provider}'")
    limit, request = size_option("max_memory", max_memory), Request.of(before, revision, adapter)
    with (
        Command("validate", before, report_path(report), progress, raises=False, force=force) as command,
        scratch_folder() as scratch,
    ):
        source = Source(after)
        command.outputs.protect(inputs, source.folder)
        quantized = command.load_for_comparison(source.only_model())
        if restore_float_caches(quantized.model):
            quantized.is_written = False
            command.report.notes.append(
                "its caches are quantized, and were taken as floats; `eval` measures their cost"
            )
        original_source = original_of(command, before, request, quantized, scratch, limit)
        float_model = command.load_for_comparison(original_source.only_model())
        result = command.report
        if quantized.path is not None:
            result.output = str(quantized.path)
        result.bytes_before, result.bytes_after = float_model.nbytes, quantized.nbytes
        if not qmoe_nodes(quantized.model):
            raise RefusedError("AFTER has no QMoE node; give the float model first and the quantized one second")
        remove_guards(float_model.model)
        if any(map(is_fused, quantized.model.graph)) and not any(map(is_fused, float_model.model.graph)):
            fuse_and_check(float_model.model, command.runtime)
        original = Original.of(float_model, analyse(float_model.model, Prover(command.runtime)), inputs)
        device = choose_device("auto")
        memory = Memory(limit, [float_model, quantized], device.gpu is not None)
        command.progress.expect(PHASES)
        resources = command.resources(device, memory, scratch)
        with Validator(original, resources) as validator:
            validation = result.validation = validator.run(quantized, provider).validation
        if source.folder is not None and not validation.failures:
            target = recorded_target(quantized.model) or TARGETS[validation.provider]
            folder = GenaiFolder(source.folder, target, result, scratch)
            try_folder(folder, validation, None if request else original_source.folder or scratch, resources)
        Verdict(validation)
    return command.report
