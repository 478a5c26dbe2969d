"""analyse -> plan -> calibrate -> write -> validate -> publish

Each step returns a value. The report is written to, and no step reads it.
"""

from __future__ import annotations

import dataclasses
import functools
import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

from onnx_qmoe.calibration.caches import cache_batches, quantize_written_caches
from onnx_qmoe.calibration.calibration import Calibration, expected_phases
from onnx_qmoe.checks.fusions import fuse_and_check
from onnx_qmoe.checks.smoke import try_folder
from onnx_qmoe.checks.validation.validator import PHASES, Original, estimate_validation
from onnx_qmoe.checks.verdict import Verdict
from onnx_qmoe.command import Command
from onnx_qmoe.errors import RefusedError
from onnx_qmoe.execution.memory import Memory, MemoryEstimate, Resources, uncut_bytes
from onnx_qmoe.execution.placement import usable_providers
from onnx_qmoe.genai.card import Origin, is_our_card
from onnx_qmoe.genai.config import GenaiConfig
from onnx_qmoe.genai.folder import GenaiFolder
from onnx_qmoe.genai.tuning import advice, offload_advice
from onnx_qmoe.io.folders import Source, genai_decoder
from onnx_qmoe.io.load import Loaded, ModelLike, load
from onnx_qmoe.io.output_guards import Destination
from onnx_qmoe.io.staging import Stage, require_disk_space
from onnx_qmoe.ops.kv_cache import scale_bytes
from onnx_qmoe.options import OPTIONS
from onnx_qmoe.planning.auto_target import AutoTarget
from onnx_qmoe.planning.budget import size_limits
from onnx_qmoe.planning.describing import (
    add_notes,
    describe_output,
    describe_plan,
    describe_selection,
    sum_up,
    worst_validation,
)
from onnx_qmoe.planning.fitting import fitted, use_of
from onnx_qmoe.planning.offload import plan_offload
from onnx_qmoe.planning.plan import Plan
from onnx_qmoe.planning.planner import make_plan, select_models, widened
from onnx_qmoe.planning.settings import Settings
from onnx_qmoe.progress import Phase
from onnx_qmoe.proof.analysis import analyse
from onnx_qmoe.proof.prover import Prover
from onnx_qmoe.publishing import Outputs
from onnx_qmoe.quantization.device import Device
from onnx_qmoe.quantization.writer import write_float_model
from onnx_qmoe.report.records import Report
from onnx_qmoe.writing import Draft, ModelFile, TooNarrow, judge, write_and_validate

_ADDED_FILES_BYTES = 32 << 10  # the most that a folder's changed config, its card and its record of files take


class Own(NamedTuple):
    """What comes with an export that `convert` made."""

    origin: Origin
    finish: Callable[[GenaiConfig], None]  # for the folder, once its models are validated


def load_models(
    command: Command, settings: Settings, sources: Iterable[ModelLike | Loaded]
) -> tuple[list[Loaded], Settings]:
    """Reads the models, with `--dense` fuses their norms, and meanwhile finds this machine's target."""
    target = AutoTarget(settings, command.runtime, command.background)
    models = [command.load(source) for source in sources]
    for loaded in models:
        if settings.dense and loaded.is_written:
            fuse_and_check(loaded.model, command.runtime)
    settings, notes = target.on_this_machine()
    command.report.notes += notes
    return models, settings


def plan_models(command: Command, settings: Settings, models: Iterable[Loaded]) -> list[Plan]:
    """Finds and proves the sites of each model, and plans them."""
    prover, plans = Prover(command.runtime), []
    for loaded in models:
        if genai_decoder(loaded.folder):
            settings = dataclasses.replace(settings, may_offload=True)
        Phase(command.progress, "finding and proving MoE layers")
        plans.append(make_plan(loaded, analyse(loaded.model, prover, settings.exclude, settings.dense), settings))
    return fitted(plans)


def rewrite_source(
    command: Command,
    settings: Settings,
    device: Future[Device],
    source: Source,
    destination: Destination,
    own: Own | None = None,
) -> None:
    """Runs every step for a model or a folder."""
    outputs, report = command.outputs, command.report
    models, settings = load_models(command, settings, source.models)
    if settings.device not in ("auto", "cpu"):
        device.result()  # a missing GPU is reported before anything else
    outputs.check(destination)
    selection = select_models(source, plan_models(command, settings, models))
    parts, plans = describe_selection(selection, source.folder is not None, report), selection.rewritten

    side_files = source.side_files([plan.loaded for plan in plans], models, destination.is_sharded)
    graphs = [source.place(plan.loaded, destination.path) for plan in plans]
    outputs.check(destination, [*graphs, *side_files.places(destination.path)])
    carried_bytes = side_files.nbytes
    if source.folder is not None:
        carried_bytes += _ADDED_FILES_BYTES
    if settings.kv_cache:
        carried_bytes += sum(scale_bytes(plan.loaded.model) for plan in plans)
    calibration = Calibration(plans, size_limits(plans, carried_bytes), device.result(), command.runtime, models)
    memory = Memory(settings.max_memory, models, uses_cupy=device.result().gpu is not None)
    memory.budget(*(estimate for plan in plans for estimate in _look_ahead(command, plan, calibration, memory)))
    for sentence in calibration.announcements(plans):
        command.progress.notify(sentence)

    with (
        calibration.checkpointed([source.folder, destination.path], command.progress),
        outputs.staging(destination) as stage,
    ):
        require_disk_space(stage.scratch, side_files.nbytes + sum(map(disk_bytes, plans)))
        resources, results = command.resources(device.result(), memory, stage.scratch), []
        try:
            for plan, part, graph in zip(plans, parts, graphs, strict=True):
                part.output = str(graph)
                file = ModelFile(source.place(plan.loaded, stage.result), settings.max_shard_size, side_files.record)
                results.append(_rewrite_model(plan, calibration, file, resources, part))
        finally:
            sum_up(report, side_files.nbytes, selection.carried)
        side_files.copy_to(stage.result)
        for loaded in [plan.loaded for plan in selection.carried if not plan.loaded.is_written]:
            write_float_model(loaded.model, source.place(loaded, stage.result), command.progress)
        report.notes += side_files.notes
        verdict = _finish(command, results, source, destination, stage, resources, own)
        outputs.publish(stage, destination, verdict, report)


def _original(plan: Plan) -> Original | None:
    """Returns what a model is validated against, unless validation is off."""
    if not plan.settings.validate:
        return None
    if not plan.layers:  # the user's inputs are for the models with experts
        return Original.of(plan.loaded, plan.analysis, None)
    return Original.of(plan.loaded, plan.analysis, plan.settings.inputs)


def _look_ahead(command: Command, plan: Plan, calibration: Calibration, memory: Memory) -> list[MemoryEstimate]:
    """Announces a model's steps, and estimates their memory, so that too small a limit is refused before the first."""
    phases = [*expected_phases(plan), ("quantizing", 1)]
    if plan.settings.kv_cache and plan.layers:
        cache_batches(plan)  # which raises if there is no text
    if plan.settings.validate:
        phases += PHASES
    command.progress.expect((name, share * plan.loaded.nbytes) for name, share in phases)
    return [*calibration.estimate_memory(plan), *estimate_writing(command, plan, memory.limit is not None)]


def estimate_writing(command: Command, plan: Plan, with_validation: bool = True) -> list[MemoryEstimate]:
    estimates, original = [MemoryEstimate(uncut_bytes(plan.replacements))], _original(plan)
    if original is not None and with_validation:
        providers, _ = usable_providers(command.runtime, plan.settings.target.providers)
        estimates += estimate_validation(original.samples, plan.replacements, providers)
    return estimates


def disk_bytes(plan: Plan) -> int:
    if plan.settings.calibration is not None and plan.settings.checkpoint is None:
        return plan.output_bytes() + plan.code_bytes  # calibration's codes wait beside the output
    return plan.output_bytes()


class _Rewritten(NamedTuple):
    plan: Plan
    path: Path
    verdict: Verdict


def _rewrite_model(
    plan: Plan, calibration: Calibration, file: ModelFile, resources: Resources, report: Report
) -> _Rewritten:
    """Calibrates, writes and validates one model, and again with a wider type if float16 cannot hold some layers."""
    resources.device.describe_in(report)
    codes = Path(tempfile.mkdtemp(dir=resources.scratch))
    calibrated = calibration.run(plan, dataclasses.replace(resources, scratch=codes))
    final = calibrated.plan
    splice = functools.partial(final.spliced, ready=calibrated.ready)
    draft = Draft(final.replacements, splice, final.settings.recorded(), _original(final), spent=codes)
    written = write_and_validate(draft, file, resources)
    if isinstance(written, TooNarrow) or written.too_narrow - plan.wide:
        wider = widened(plan, written.too_narrow)
        describe_plan(wider, report)
        refusal = wider.refusal()
        if refusal:
            raise RefusedError(refusal)
        return _rewrite_model(wider, calibration, file, resources, report)
    calibrated.describe_in(report)
    describe_output(final, written.model, report)
    verdict = judge(written, draft, file, report)
    if final.settings.kv_cache and final.layers:
        quantize_written_caches(final, file.path, resources, report)
    return _Rewritten(final, file.path, verdict)


def _finish(
    command: Command,
    results: Sequence[_Rewritten],
    source: Source,
    destination: Destination,
    stage: Stage,
    resources: Resources,
    own: Own | None,
) -> Verdict:
    """Gives the output its session options, a trial in onnxruntime-genai and a card. Returns the verdict on it all."""
    report = command.report
    last = [each for each in results if each.plan.layers][-1]
    settings = last.plan.settings
    validation = worst_validation(each.verdict.validation for each in results)
    folder = None
    if source.folder is not None:
        folder = GenaiFolder(stage.result, settings.target, report, stage.scratch)
        if own is not None and folder.config is not None:
            own.finish(folder.config)
        folder.fix(settings.context, settings.gpu_memory, is_ours=own is not None)
    if own is not None:  # the export will be gone
        for part, result in zip(report.models, results, strict=True):
            part.input = result.path.relative_to(stage.result).as_posix()
    if folder is None or folder.config is None:
        written = {each.path: load(each.path).model for each in results}
        add_notes(report, (line for model in written.values() for line in advice(model, settings.target)))
        if settings.target.can_offload:
            decoder = written[last.path]
            report.offload = plan_offload(decoder, settings.target, use_of(decoder, None, settings))
            add_notes(report, offload_advice(report.offload))
        return Verdict(validation, is_waived=not settings.validate)
    if validation is not None:
        try_folder(folder, validation, None if own else source.folder, resources)
    verdict = Verdict(validation, is_waived=not settings.validate)
    defaults = {"format", "block_size", "zero_points"} - settings.asked  # naming one would change other choices
    if settings.calibration_is_implied:
        defaults |= {"calibration", "method"}
    options = {name: value for name, value in settings.recorded().items() if name in OPTIONS.keys() - defaults}
    folder.write_card(
        own and own.origin, options, functools.partial(_is_the_users, command.outputs, stage, destination)
    )
    report.bytes_after = sum(file.stat().st_size for file in stage.result.rglob("*") if file.is_file())
    return verdict


def _is_the_users(outputs: Outputs, stage: Stage, destination: Destination, name: str) -> bool:
    """Whether the output has such a file, and it is neither our card nor an earlier run's untouched copy."""
    path = destination.path / name
    if not os.path.lexists(path) or is_our_card(path):
        return False
    return path not in outputs.check(destination).stale(set(stage.files()) - {path})
