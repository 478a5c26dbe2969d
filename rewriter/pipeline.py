"""The main job, step by step: load -> find -> plan -> quantize and write -> validate -> publish."""

from __future__ import annotations

import dataclasses
import os
from concurrent.futures import Future
from pathlib import Path

from onnx_qmoe.blueprint import Blueprint, draw_up
from onnx_qmoe.calibration.calibrator import calibrate
from onnx_qmoe.command import Command
from onnx_qmoe.errors import OutputError, UsageError
from onnx_qmoe.files import folders
from onnx_qmoe.files.load import Loaded, ModelLike, load
from onnx_qmoe.files.staging import Stage, check_output, require_room, staged, without_detours
from onnx_qmoe.folder_report import go_ahead_in_folder, sum_up
from onnx_qmoe.machine import Device
from onnx_qmoe.options import PathLike
from onnx_qmoe.progress import Phase
from onnx_qmoe.report import Report
from onnx_qmoe.settings import Settings
from onnx_qmoe.splice import Splice, record
from onnx_qmoe.validation.validator import Validator, given_feeds
from onnx_qmoe.writer import write_model


def default_output(model: ModelLike) -> Path:
    if not isinstance(model, (str, os.PathLike)):
        raise UsageError("a model in memory needs an output path; QMoEPass rewrites one in place")
    path = Path(model)
    if not path.is_dir():
        return path.with_name(f"{path.stem}.qmoe{path.suffix or '.onnx'}") if path.name else path
    path = path.resolve() if path.name in ("", "..") else path
    return path.with_name(f"{path.name}-qmoe")


class Pipeline:
    def __init__(self, command: Command, settings: Settings, device: Future[Device]) -> None:
        self.command, self.settings, self.device = command, settings, device

    def run(self, model: ModelLike, output: PathLike | None) -> None:
        self.command.protect(self.settings.inputs, self.settings.calibration)
        destination = default_output(model) if output is None else without_detours(Path(output))
        if (folder := folders.as_folder(model)) is None:
            self._file(model, destination)
        else:
            self._folder(folder, destination)

    def _draw_up(
        self, loaded: Loaded, settings: Settings | None = None, wide: frozenset[int] = frozenset()
    ) -> Blueprint:
        Phase(self.command.progress, "finding and proving MoE layers")
        return draw_up(loaded, settings or self.settings, self.command.prover, wide)

    def _publish(self, stage: Stage) -> None:
        self.command.report.output = str(stage.output)
        self.command.write_report()  # if this fails, no model is left
        stage.publish()

    def _check_output(self, output: Path, is_folder: bool) -> None:
        check_output(output, self.command.inputs, is_folder=is_folder, force=self.settings.force)
        report = self.settings.report
        if report is not None and report.resolve().is_relative_to(output.resolve()):
            raise OutputError(f"the report {report} would be replaced by the output; choose another name for it")

    def _file(self, source: ModelLike, output: Path) -> None:
        loaded = self.command.load(source)
        if self.settings.device.startswith("cuda"):
            self.device.result()  # a missing GPU is reported before anything else
        self._check_output(output, is_folder=False)
        blueprint = self._draw_up(loaded)
        blueprint.require_go_ahead(self.command.report)
        with staged(output) as stage:
            self._check_output(output, is_folder=False)  # another run may have finished meanwhile
            self._model(source, blueprint, stage.result, stage, self.command.report)
            self._publish(stage)

    def _folder(self, folder: Path, output: Path) -> None:
        report = self.command.report
        self.command.protect(folder)
        if output.resolve().is_relative_to(folder.resolve()) and output.resolve() != folder.resolve():
            raise OutputError(f"{output} is inside the input folder; choose an output beside it")
        self._check_output(output, is_folder=True)
        every = [self._draw_up(self.command.load(path)) for path in folders.models_in(folder)]
        chosen = go_ahead_in_folder(every, folder, report)
        replaced = {file for blueprint in chosen for file in blueprint.loaded.files}
        needed = {file for blueprint in every if blueprint not in chosen for file in blueprint.loaded.files}
        others, notes = folders.side_files(folder, replaced, needed)
        carried = sum(file.stat().st_size for file in others)
        with staged(output) as stage:
            self._check_output(output, is_folder=True)  # another run may have finished meanwhile
            require_room(stage.scratch, carried + sum(blueprint.output_bytes() for blueprint in chosen))
            try:
                for blueprint, part in zip(chosen, report.models, strict=True):
                    path = blueprint.loaded.path
                    assert path is not None
                    part.output = str(output / path.relative_to(folder))
                    self._model(path, blueprint, stage.result / path.relative_to(folder), stage, part)
            finally:
                sum_up(report, carried)
            folders.carry_over(others, folder, stage.result)
            report.notes += notes + folders.provider_warnings(folder, report.options["target"])
            self._publish(stage)

    def _model(self, source: ModelLike, blueprint: Blueprint, path: Path, stage: Stage, report: Report) -> None:
        """Write and validate one model; again with a wider type for any layers that float16 cannot hold."""
        feeds = given_feeds(self.settings.inputs, blueprint.loaded)
        require_room(stage.scratch, blueprint.output_bytes())
        while True:
            too_narrow = self._write(source, blueprint, path, stage, report)
            if not too_narrow and self.settings.validate:
                validator = Validator(self.command, stage.scratch)
                report.validation = validator.run_files(source, path, feeds)
                too_narrow = validator.beyond_float16
            if not too_narrow - set(blueprint.wide):
                break
            blueprint = self._widened(source, blueprint, frozenset({*too_narrow, *blueprint.wide}), report)
        if report.validation is not None:
            self.command.conclude(report.validation, report)

    def _write(self, source: ModelLike, blueprint: Blueprint, path: Path, stage: Stage, report: Report) -> set[int]:
        device, model, progress = self.device.result(), blueprint.loaded.model, self.command.progress
        report.device = device.description
        report.notes += [device.note] if device.note else []
        calibrated = calibrate(source, blueprint, device, self.command, stage.scratch)
        blueprint.describe_in(report)
        calibrated.describe_in(report)
        splice = Splice(model, device, blueprint.survey.memos)
        splice.apply(blueprint.plans, blueprint.dense, calibrated.ready)
        record(model, report.options)
        report.bytes_after = write_model(model, splice.jobs, path, device, progress)
        return splice.beyond_float16()

    def _widened(self, source: ModelLike, old: Blueprint, wide: frozenset[int], report: Report) -> Blueprint:
        settings, layers = old.settings, f"layer {', '.join(map(str, sorted(wide)))}"
        if settings.target_is_auto and settings.target == "portable":
            settings = dataclasses.replace(settings, target="cpu")
            report.notes.append(f"the values of {layers} do not fit float16, so the target is cpu instead of portable")
        else:
            report.notes.append(f"the values of {layers} do not fit float16, and need a wider type")
        report.validation = None
        blueprint = self._draw_up(load(source), settings, wide)
        blueprint.require_go_ahead(report)
        return blueprint
