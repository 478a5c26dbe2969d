"""load -> find and prove -> plan -> [calibrate] -> quantize and write -> validate -> publish"""

from __future__ import annotations

import dataclasses
from concurrent.futures import Future
from pathlib import Path

from onnx_qmoe.calibration.calibrator import calibrate
from onnx_qmoe.command import Command
from onnx_qmoe.files.claims import Destination
from onnx_qmoe.files.folders import SideFiles, Source
from onnx_qmoe.files.load import load
from onnx_qmoe.files.metadata import record
from onnx_qmoe.files.staging import require_room
from onnx_qmoe.ops.splice import Splice
from onnx_qmoe.planning.folder import choose_models, sum_up
from onnx_qmoe.planning.limits import shard_note
from onnx_qmoe.planning.plan import Plan
from onnx_qmoe.planning.settings import Settings
from onnx_qmoe.quantization.device import Device
from onnx_qmoe.quantization.writer import write_model
from onnx_qmoe.report.records import Report
from onnx_qmoe.runtime.feeds import given_feeds
from onnx_qmoe.validation.validator import Validator


@dataclasses.dataclass
class Pipeline:
    command: Command
    settings: Settings
    device: Future[Device]
    side_files: SideFiles = dataclasses.field(init=False)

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
        with command.publishing(destination) as stage:
            require_room(stage.scratch, side_files.nbytes + sum(plan.output_bytes() for plan in chosen))
            try:
                for plan, part in chosen.items():
                    part.output = str(source.place(plan.loaded, destination.path))
                    self._model(plan, source.place(plan.loaded, stage.result), stage.scratch, part)
            finally:
                sum_up(report, side_files.nbytes)
            side_files.copy_to(stage.result)
            report.notes += side_files.notes + source.provider_warnings(report.options["target"])

    def _model(self, plan: Plan, path: Path, scratch: Path, report: Report) -> None:
        """Again with a wider type, for any layers that float16 cannot hold."""
        while too_narrow := self._attempt(plan, path, scratch, report) - set(plan.wide):
            plan = self._widened(plan, too_narrow | set(plan.wide), report)
        if self.settings.max_shard_size:
            report.notes.append(shard_note(path))
        if report.validation is not None:
            self.command.conclude(report.validation, report)

    def _attempt(self, plan: Plan, path: Path, scratch: Path, report: Report) -> set[int]:
        runtime, progress = self.command.runtime, self.command.progress
        feeds = given_feeds(self.settings.inputs, plan.loaded)
        device = self.device.result()
        device.describe_in(report)

        calibrated = calibrate(plan, device, runtime, scratch, progress)
        plan.describe_in(report)
        calibrated.describe_in(report)

        splice = Splice(plan.loaded.model, plan.replacements, device)
        splice.apply(plan.survey.memos, calibrated.ready)
        record(splice.model, report.options, self.side_files.record)
        report.bytes_after = write_model(
            splice.model, splice.jobs, path, device, progress, self.settings.max_shard_size
        )
        too_narrow = splice.beyond_float16()
        if too_narrow or not self.settings.validate:
            return too_narrow

        validator = Validator(runtime, scratch, progress)
        report.validation = validator.run(plan.loaded, plan.survey, load(path), feeds)
        return validator.beyond_float16

    def _widened(self, old: Plan, wide: set[int], report: Report) -> Plan:
        settings, values = old.settings, f"the values of layer {', '.join(map(str, sorted(wide)))} do not fit float16"
        if settings.target_is_auto and (wider := settings.target.wider):
            report.notes.append(f"{values}, so the target is {wider.name} instead of {settings.target.name}")
            settings = dataclasses.replace(settings, target=wider)
        else:
            report.notes.append(f"{values}, and need a wider type")
        report.validation = None
        plan = self.command.plan(load(old.loaded.source), settings, wide)  # the validator has changed the old graph
        plan.require_go_ahead(report)
        return plan
