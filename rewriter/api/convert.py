"""`onnx_qmoe.convert`: find -> check -> download -> trace, and then the steps of `rewrite`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import shutil
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Literal, Unpack

from onnx_qmoe.calibration.calibration import Calibration
from onnx_qmoe.command import Command
from onnx_qmoe.errors import InputError, OutputError, RefusedError, UsageError
from onnx_qmoe.exporting.checkpoint import CONFIG, Checkpoint, no_experts
from onnx_qmoe.exporting.export import Exporting, FloatExport, notes_on, opened
from onnx_qmoe.exporting.locating import Request
from onnx_qmoe.exporting.needs import require_disks, require_memory
from onnx_qmoe.exporting.text import Text
from onnx_qmoe.genai import package
from onnx_qmoe.genai.config import GenaiConfig
from onnx_qmoe.io.earlier import record_export
from onnx_qmoe.io.folders import files_in
from onnx_qmoe.io.output_guards import Destination, listing, without_detours
from onnx_qmoe.io.staging import Stage, check_writable, staged
from onnx_qmoe.ops.last_token import keep_last_token
from onnx_qmoe.options import CONVERT_DEFAULTS, Options, PathLike
from onnx_qmoe.pipeline import Own, disk_bytes, plan_models, rewrite_source
from onnx_qmoe.planning.auto_target import AutoTarget
from onnx_qmoe.planning.plan import Plan
from onnx_qmoe.planning.settings import Settings, resolve_options
from onnx_qmoe.progress import ProgressCallback
from onnx_qmoe.quantization.device import Device, choose_device
from onnx_qmoe.quantization.writer import write_graph
from onnx_qmoe.report.records import Report
from onnx_qmoe.targets.target import Provider

_LISTED_FILES = 20


def convert(
    model: PathLike,
    output: PathLike,
    *,
    revision: str | None = None,
    adapter: PathLike | None = None,
    keep_export: PathLike | None = None,
    logits: Literal["last", "all"] = "last",
    progress: ProgressCallback | None = None,
    **options: Unpack[Options],
) -> Report:
    """Make a folder that onnxruntime-genai loads from a Hugging Face name, a local checkpoint or an adapter.

    Raises a QMoEError, and leaves no output, unless all went well. It runs no code from the model's repository.
    """
    if logits not in ("last", "all"):
        raise UsageError(f"--logits must be last or all, not '{logits}'")
    given: dict[str, Any] = CONVERT_DEFAULTS | options
    settings = dataclasses.replace(resolve_options(given), all_logits=logits == "all")
    with Command("convert", model, settings.report, progress, force=settings.force) as command:
        destination = Destination(without_detours(Path(output)), True, settings.force, bool(settings.max_shard_size))
        kept = None
        if keep_export is not None:
            kept = Destination(without_detours(Path(keep_export)), True, settings.force)
        _Conversion(command, for_one_provider(command, settings), destination, kept).run(
            Request(model, revision, adapter)
        )
    return command.report


def for_one_provider(command: Command, settings: Settings) -> Settings:
    """Resolves `--target auto` for a folder, which selects one provider."""
    settings, notes = AutoTarget(settings, command.runtime, command.background).for_one_provider(_is_served)
    command.report.notes += notes
    return settings


def _is_served(provider: Provider) -> bool:
    """Whether onnxruntime-genai has the provider here, or may once it is installed."""
    return package.has_provider(provider) or not package.is_installed()


@dataclasses.dataclass
class _Conversion:
    command: Command
    settings: Settings
    destination: Destination
    kept: Destination | None

    def run(self, request: Request) -> None:
        command, settings = self.command, self.settings
        self._check_files(request.local_folders())
        require_memory(settings.max_memory)
        device = command.background.submit(choose_device, settings.device)
        with self._stage() as stage:
            if settings.device not in ("auto", "cpu"):
                device.result()  # a missing GPU is reported before anything is fetched
            with opened(
                command, request, settings.target, stage.scratch, settings.exclude, settings.private_files
            ) as exporting:
                self._check_files([part.folder for part in exporting.checkpoint.parts])
                origin = exporting.origin()
                export = self._export(exporting, stage, device)
            if self.kept is not None:
                self._keep(export, stage, self.kept)
            finish = functools.partial(self._finish, exporting.text, stage.scratch)
            rewrite_source(command, settings, device, export.source(), self.destination, Own(origin, finish))

    def _finish(self, text: Text, scratch: Path, config: GenaiConfig) -> None:
        """Validation has seen the logits of every token, which the decoder now stops computing."""
        if not self.settings.all_logits:
            decoder = config.models["decoder"]
            keep_last_token(decoder.model)
            write_graph(decoder)
        text.check(config, scratch)

    def _export(self, exporting: Exporting, stage: Stage, device: Future[Device]) -> FloatExport:
        settings, checkpoint, notes = self.settings, exporting.checkpoint, self.command.report.notes
        exporting.text.is_strict = settings.validate
        exporting.text.mend(stage.scratch)
        export = exporting.export(settings.target.exports[0])
        if not checkpoint.is_downloaded:
            self._look_ahead(checkpoint, export, stage, device)
        exporting.check_tiny_model()
        if not checkpoint.is_downloaded:
            exporting.download()
            export = exporting.export(settings.target.exports[0])
        if settings.validate:
            export = exporting.checked(export, settings.max_memory)
        notes += notes_on(export.traced, checkpoint)
        return export

    def _look_ahead(self, checkpoint: Checkpoint, blank: FloatExport, stage: Stage, device: Future[Device]) -> None:
        """Raises for whatever the download would not mend."""
        plans = plan_models(self.command, self.settings, blank.models)
        _require_experts(checkpoint, plans)
        wanted = [
            ("the download", checkpoint.folder, checkpoint.absent_bytes),
            ("the output", self.destination.path, sum(map(disk_bytes, plans))),
        ]
        if self.kept is not None:
            wanted.append(("the float export", stage.scratch, sum(loaded.nbytes for loaded in blank.models)))
        require_disks(checkpoint.label, wanted)
        if self.settings.calibration is not None:
            plans = [plan for plan in plans if plan.layers]
            calibration = Calibration(plans, {}, device.result(), self.command.runtime, blank.models)
            for sentence in calibration.announcements(plans):
                self.command.progress.notify(sentence)

    def _keep(self, export: FloatExport, stage: Stage, kept: Destination) -> None:
        """Publishes the export, which then stays even if a later step fails."""
        shutil.copytree(export.folder, stage.result)
        export.write_models(stage.result, self.command.progress)
        record_export(stage.result)
        stage.sync()
        files = stage.files()
        guard = self.command.outputs.check(kept, files)
        stage.publish(guard.stale(files))
        stage.commit()
        notes = self.command.report.notes
        notes.append(f"the float export is kept in {kept.path}")
        others = set(files_in(kept.path)) - set(files)
        if others:
            notes.append(
                f"{kept.path} also holds files that are not from this export, and are not in the output; move any of "
                f"another model away before you use that folder: {listing(others, kept.path, _LISTED_FILES)}"
            )

    def _check_files(self, folders: list[Path]) -> None:
        """Raises for whatever is wrong with the outputs and the other inputs, before the download."""
        command, settings, output = self.command, self.settings, self.destination.path.resolve()
        for file in (settings.inputs, settings.calibration):
            if isinstance(file, (str, os.PathLike)) and file != "auto" and not Path(file).exists():
                raise InputError(f"{file} does not exist; check the path")
        command.outputs.protect(settings.inputs, settings.calibration, *folders)
        command.outputs.check_report()
        command.outputs.check(self.destination)
        if self.kept is not None:
            export = self.kept.path.resolve()
            if export.is_relative_to(output) or output.is_relative_to(export):
                raise OutputError("--keep-export and the output must be two folders, neither inside the other")
            command.outputs.check(self.kept)

    @contextlib.contextmanager
    def _stage(self) -> Iterator[Stage]:
        """Gives the export its place on the output's disk, where the next run clears what a killed one left."""
        output = self.destination.path
        places = [output.with_name(f"{output.name}.export")]
        if output.is_dir():
            places.append(output / ".export")
        if self.kept is not None:
            places.append(self.kept.path)
        for unused in places[:-1]:  # a run that was killed may have had its export there
            with contextlib.suppress(OutputError):
                check_writable(unused)
        with staged(places[-1]) as stage:
            if self.kept is not None:
                stage.writeback.start()
            yield stage


def _require_experts(checkpoint: Checkpoint, plans: list[Plan]) -> None:
    with_experts = [plan for plan in plans if plan.analysis.layers]
    if not with_experts:
        raise no_experts(checkpoint.label, checkpoint.read(CONFIG)["model_type"])
    for refusal in filter(None, (plan.refusal() for plan in with_experts)):
        raise RefusedError(refusal)
