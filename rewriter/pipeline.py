"""load -> find and prove -> plan -> [calibrate] -> quantize and write -> validate -> publish"""

from __future__ import annotations

import dataclasses
import shutil
import tempfile
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from onnx_qmoe.calibration.calibrator import PHASE, Calibrated
from onnx_qmoe.calibration.command import Calibration
from onnx_qmoe.calibration.probing import PROBE_PHASE
from onnx_qmoe.calibration.screening import SCREENING_PHASE
from onnx_qmoe.checks.validation.needs import uncut_bytes, validation_needs
from onnx_qmoe.checks.validation.providers import usable_providers
from onnx_qmoe.checks.validation.samples import Samples
from onnx_qmoe.checks.validation.validator import PHASES, Validator
from onnx_qmoe.command import Command
from onnx_qmoe.execution.feeds import given_feeds
from onnx_qmoe.execution.memory import Memory, MemoryEstimate
from onnx_qmoe.finishing import finish
from onnx_qmoe.genai.card import Origin
from onnx_qmoe.io.folders import SideFiles, Source
from onnx_qmoe.io.load import Loaded, load
from onnx_qmoe.io.metadata import record
from onnx_qmoe.io.output_guards import Destination
from onnx_qmoe.io.staging import require_disk_space
from onnx_qmoe.ops.splice import sharing_weights
from onnx_qmoe.planning.budget import size_limits
from onnx_qmoe.planning.folder import choose_models, sum_up
from onnx_qmoe.planning.limits import shard_note
from onnx_qmoe.planning.plan import Plan
from onnx_qmoe.planning.settings import Settings
from onnx_qmoe.quantization.device import Device
from onnx_qmoe.quantization.writer import write_model
from onnx_qmoe.report.records import Report

_CALIBRATION_WORK, _PROBE_WORK, _SCREENING_WORK = 40, 3, 0.5  # times that of writing the codes
_ADDED_FILES_BYTES = 32 << 10  # the most that a folder's changed config, its card and its record of files take


@dataclasses.dataclass
class Pipeline:
    command: Command
    settings: Settings
    device: Future[Device]
    origin: Origin | None = None  # of an export that `convert` made
    side_files: SideFiles = dataclasses.field(init=False)
    memory: Memory = dataclasses.field(init=False)
    calibration: Calibration = dataclasses.field(init=False)

    def run(self, source: Source, destination: Destination) -> None:
        command, report = self.command, self.command.report
        models, self.settings = command.load_for(self.settings, source.models)
        if self.settings.device not in ("auto", "cpu"):
            self.device.result()  # a missing GPU is reported before anything else
        command.check(destination)
        plans = [command.plan(loaded, self.settings) for loaded in models]
        chosen = choose_models(source, plans, report)
        side_files = self.side_files = source.side_files(
            [plan.loaded for plan in chosen], models, destination.is_sharded
        )
        graphs = [source.place(plan.loaded, destination.path) for plan in chosen]
        command.check(destination, [*graphs, *side_files.places(destination.path)])
        limits = size_limits(list(chosen), side_files.nbytes + _ADDED_FILES_BYTES * (source.folder is not None))
        self.calibration = Calibration(self.settings, chosen, limits, self.device.result(), command.runtime)
        self._share_memory(chosen, models)
        checkpoint = self.calibration.checkpointed([source.folder, destination.path], command.progress)
        with checkpoint, command.publishing(destination) as stage:
            require_disk_space(stage.scratch, side_files.nbytes + sum(map(self._disk_bytes, chosen)))
            try:
                for plan, part in chosen.items():
                    part.output = str(source.place(plan.loaded, destination.path))
                    self._model(plan, source.place(plan.loaded, stage.result), stage.scratch, part)
            finally:
                sum_up(report, side_files.nbytes, [plan for plan in plans if plan not in chosen])
            side_files.copy_to(stage.result)
            report.notes += side_files.notes
            finish(command, self.settings, stage, source.folder, self.memory, self.origin, destination)

    def _disk_bytes(self, plan: Plan) -> int:
        """Calibration's codes wait beside the output, unless a checkpoint has them."""
        keeps_codes = self.settings.calibration is not None and self.settings.checkpoint is None
        return plan.output_bytes() + keeps_codes * sum(group[0].nbytes for group in sharing_weights(plan.replacements))

    def _samples(self, plan: Plan) -> Samples:
        """The user's inputs are for the models with experts."""
        return Samples(
            plan.loaded, plan.analysis, given_feeds(self.settings.inputs, plan.loaded) if plan.layers else None
        )

    def _share_memory(self, plans: Collection[Plan], models: Collection[Loaded]) -> None:
        """Refuses a limit that is too small for any step, before the first begins."""
        self.memory = Memory(self.settings.max_memory, models, self.device.result().gpu is not None)
        needs = [MemoryEstimate(uncut_bytes(plan.replacements)) for plan in plans]
        for plan in plans:
            phases = [("quantizing", 1), *(PHASES if self.settings.validate else ())]
            if self.settings.calibration is not None and plan.layers:
                phases.insert(0, (PHASE, _CALIBRATION_WORK))
            elif self.settings.measures and plan.layers:
                phases.insert(0, (PROBE_PHASE, _PROBE_WORK))
            if plan.may_round:
                phases.insert(0, (SCREENING_PHASE, _SCREENING_WORK))
            needs += self.calibration.needs(plan)
            self.command.progress.expect((name, share * plan.loaded.nbytes) for name, share in phases)
            if self.settings.validate and self.memory.limit is not None:
                providers, _ = usable_providers(self.command.runtime, plan.settings.target.providers)
                needs += validation_needs(self._samples(plan), plan.replacements, providers)
        self.memory.room(*needs)

    def _model(self, plan: Plan, path: Path, scratch: Path, report: Report) -> None:
        """Again with a wider type, for any layers that float16 cannot hold."""
        notes = list(report.notes)
        while too_narrow := self._attempt(plan, path, scratch, report) - set(plan.wide):
            report.notes = list(notes)  # the others spoke of what was discarded
            plan = self._widened(plan, too_narrow | set(plan.wide), report)
        if self.settings.max_shard_size:
            report.notes.append(shard_note(path))
        if report.validation is not None:
            self.command.conclude(report.validation, report)

    def _attempt(self, plan: Plan, path: Path, scratch: Path, report: Report) -> set[int]:
        runtime, progress = self.command.runtime, self.command.progress
        samples = self._samples(plan) if self.settings.validate else None
        device = dataclasses.replace(self.device.result(), room=self.memory.room().host)
        device.describe_in(report)

        codes = Path(tempfile.mkdtemp(dir=scratch))
        calibrated = self.calibration.run(plan, self.memory, codes, progress)
        plan.describe_in(report)
        calibrated.describe_in(report)

        if samples is None:
            too_narrow = self._write(plan, calibrated, path, device, report)
            shutil.rmtree(codes, ignore_errors=True)
            return too_narrow
        with (
            ThreadPoolExecutor(1) as background,
            Validator(samples, self.memory, device, runtime, scratch, progress) as validator,
        ):
            validator.begin(plan.replacements)
            too_narrow = self._write(plan, calibrated, path, device, report)
            background.submit(shutil.rmtree, codes, ignore_errors=True)  # it takes a second for every few gigabytes
            if too_narrow:
                return too_narrow
            report.validation = validator.run(load(path))
            return validator.beyond_float16

    def _write(self, plan: Plan, calibrated: Calibrated, path: Path, device: Device, report: Report) -> set[int]:
        splice = plan.spliced(device, calibrated.ready)
        plan.describe_output(splice.model, report)
        record(splice.model, report.options, self.side_files.record)
        report.bytes_after = write_model(
            splice.model, splice.jobs, path, device, self.command.progress, self.settings.max_shard_size
        )
        return splice.beyond_float16()

    def _widened(self, old: Plan, wide: set[int], report: Report) -> Plan:
        settings, values = old.settings, f"the values of layer {', '.join(map(str, sorted(wide)))} do not fit float16"
        if settings.target_is_auto and (wider := settings.target.wider):
            report.notes.append(f"{values}, so the target is {wider.name} instead of {settings.target.name}")
            settings = dataclasses.replace(settings, target=wider)
        else:
            report.notes.append(f"{values}, and need a wider type")
        report.validation = None
        plan = Plan(old.loaded, old.analysis, settings, wide)
        plan.require_go_ahead(report)
        return plan
