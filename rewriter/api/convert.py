"""`onnx_qmoe.convert`: find -> check -> download -> export, and then the steps of `rewrite`."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Unpack

from onnx_qmoe.command import Command
from onnx_qmoe.errors import InputError, OutputError, RefusedError
from onnx_qmoe.execution.child import ChildFailure
from onnx_qmoe.exporting.checkpoint import CONFIG, Checkpoint, local_checkpoint
from onnx_qmoe.exporting.exporter import Exporter
from onnx_qmoe.exporting.generation_settings import add_stop_tokens, limit_context, limit_length
from onnx_qmoe.exporting.needs import Outline, require_disks, require_memory
from onnx_qmoe.exporting.overflow import overflows
from onnx_qmoe.exporting.rehearsal import Choice, Rehearsal
from onnx_qmoe.genai import package
from onnx_qmoe.genai.card import REPOSITORY, Origin, hub_name
from onnx_qmoe.genai.config import GenaiConfig
from onnx_qmoe.io.earlier import record_export
from onnx_qmoe.io.folders import Source, files_in
from onnx_qmoe.io.load import Loaded
from onnx_qmoe.io.output_guards import Destination, listing, without_detours
from onnx_qmoe.io.staging import Stage, check_writable, staged
from onnx_qmoe.options import CONVERT_DEFAULTS, Options, PathLike
from onnx_qmoe.pipeline import plan_models, rewrite_source
from onnx_qmoe.planning.auto_target import AutoTarget
from onnx_qmoe.planning.settings import Settings, resolve_options
from onnx_qmoe.progress import Phase, ProgressCallback
from onnx_qmoe.quantization.device import choose_device
from onnx_qmoe.report.records import Report
from onnx_qmoe.targets.target import PLAIN_EXPORT, Export, Provider
from onnx_qmoe.text import size

_HUB_ADDRESS = re.compile(r"^(https?://)?(huggingface\.co|hf\.co)/|/(tree/main/?)?$")
_CACHE_FOLDER = re.compile(r"models--(.+?)--(.+)")
_LISTED_FILES = 20


def convert(
    model: PathLike,
    output: PathLike,
    *,
    keep_export: PathLike | None = None,
    progress: ProgressCallback | None = None,
    **options: Unpack[Options],
) -> Report:
    """Make a folder that onnxruntime-genai loads from a Hugging Face name or a local checkpoint.

    Raises a QMoEError, and leaves no output, unless all went well. It runs no code from the model's repository.
    """
    given: dict[str, Any] = CONVERT_DEFAULTS | options
    settings = resolve_options(given)
    with Command("convert", model, settings.report, progress, force=settings.force) as command:
        destination = Destination(without_detours(Path(output)), True, settings.force, bool(settings.max_shard_size))
        kept = None
        if keep_export is not None:
            kept = Destination(without_detours(Path(keep_export)), True, settings.force)
        settings, notes = AutoTarget(settings, command.runtime, command.background).for_one_provider(_is_served)
        command.report.notes += notes
        _Conversion(command, settings, destination, kept).run(model)
    return command.report


def _is_served(provider: Provider) -> bool:
    """Whether onnxruntime-genai has the provider here, or may once it is installed."""
    return package.has_provider(provider) or not package.is_installed()


@dataclasses.dataclass
class _Conversion:
    command: Command
    settings: Settings
    destination: Destination
    kept: Destination | None

    def run(self, model: PathLike) -> None:
        command, settings = self.command, self.settings
        local = self._local(model)
        self._check_files(local)
        with ThreadPoolExecutor(1) as background, self._stage() as stage:
            device = background.submit(choose_device, settings.device)
            with Exporter(stage.scratch) as exporter:
                device.result()  # a missing GPU is reported before anything is fetched
                Phase(command.progress, "checking the model")
                checkpoint = local or exporter.find(_HUB_ADDRESS.sub("", os.fspath(model)))
                checkpoint.private = settings.private_files
                origin = self._export(exporter, checkpoint, stage)
            folder = stage.result
            if self.kept is not None:
                folder = self._keep(stage, self.kept)
            rewrite_source(command, settings, device, Source(folder), self.destination, origin)

    def _keep(self, stage: Stage, kept: Destination) -> Path:
        """Publishes the export, which then stays even if a later step fails. Returns a folder that holds it alone."""
        record_export(stage.result)
        stage.sync()
        files = stage.files()
        guard = self.command.outputs.check(kept, files)
        stage.publish(guard.stale(files))
        stage.commit()
        notes = self.command.report.notes
        notes.append(f"the float export is kept in {kept.path}")
        others = set(files_in(kept.path)) - set(files)
        if not others:
            return kept.path
        notes.append(
            f"{kept.path} also holds files that are not from this export, and are not in the output; move any of "
            f"another model away before you use that folder: {listing(others, kept.path, _LISTED_FILES)}"
        )
        alone = stage.scratch / "export"
        for file in files:
            _link(file, alone / file.relative_to(kept.path))
        return alone

    @staticmethod
    def _local(model: PathLike) -> Checkpoint | None:
        """Reads a local checkpoint. Returns None for a name on the Hub."""
        if Path(model).exists():
            checkpoint = local_checkpoint(Path(model))
            checkpoint.require_float_experts()
            checkpoint.measure()
            return checkpoint
        name = _HUB_ADDRESS.sub("", os.fspath(model))
        if not REPOSITORY.fullmatch(name if "/" in name else f"owner/{name}"):
            raise InputError(f"{model} does not exist, and is no Hugging Face name such as OWNER/MODEL")
        return None

    def _check_files(self, local: Checkpoint | None) -> None:
        """Raises for whatever is wrong with the outputs and the other inputs, before the download."""
        command, settings, output = self.command, self.settings, self.destination.path.resolve()
        for file in (settings.inputs, settings.calibration):
            if isinstance(file, (str, os.PathLike)) and file != "auto" and not Path(file).exists():
                raise InputError(f"{file} does not exist; check the path")
        command.outputs.protect(settings.inputs, settings.calibration, local and local.folder)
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

    def _export(self, exporter: Exporter, checkpoint: Checkpoint, stage: Stage) -> Origin:
        command, settings, report = self.command, self.settings, self.command.report
        try:
            outline = exporter.outline(checkpoint)
            require_memory(checkpoint, outline, settings.max_memory)
            rehearsal = Rehearsal(exporter, command.runtime, stage.scratch.absolute(), self._refusal, report.notes)
            choice = rehearsal.choose_export(checkpoint, settings.target.exports)
            origin = Origin(_base_model(checkpoint), exporter.front_matter(checkpoint), sum(checkpoint.sizes.values()))
            self._write_export(exporter, checkpoint, outline, choice.export, stage)
            if self._overflows(choice.export, stage):
                report.notes.append(f"the model's values do not fit {choice.export.dtype}, so the export is wider")
                shutil.rmtree(stage.result)
                wider = [how for how in settings.target.exports if how.dtype == PLAIN_EXPORT.dtype]
                choice = rehearsal.choose_export(checkpoint, wider)
                self._write_export(exporter, checkpoint, outline, choice.export, stage)
        except ChildFailure as failure:
            raise InputError(f"mobius cannot export {checkpoint.label}: {failure}") from None
        self._adjust(GenaiConfig(stage.result), checkpoint, choice)
        report.notes.append(
            f"the sizes before are those of mobius's {choice.export.dtype} export; "
            f"the checkpoint has {size(origin.checkpoint_bytes or 0)}"
        )
        return origin

    def _write_export(
        self, exporter: Exporter, checkpoint: Checkpoint, outline: Outline, how: Export, stage: Stage
    ) -> None:
        bits = self.settings.precision.format.bits
        require_disks(checkpoint, outline, how, bits, stage.scratch, self.destination.path)
        if checkpoint.absent:
            exporter.download(checkpoint, self.command.progress)
            checkpoint.absent = []
        checkpoint.measure()
        exporter.export(checkpoint, how, stage.result.absolute(), self.command.progress)
        exporter.stop()  # the next steps need its memory

    def _overflows(self, how: Export, stage: Stage) -> bool:
        command, settings = self.command, self.settings
        if how.dtype == PLAIN_EXPORT.dtype or not settings.validate:
            return False
        Phase(command.progress, f"exporting: checking the range of {how.dtype}")
        decoder = GenaiConfig(stage.result).models["decoder"]
        return overflows(decoder, settings.target, command.runtime, settings.max_memory, stage.scratch)

    def _adjust(self, config: GenaiConfig, checkpoint: Checkpoint, choice: Choice) -> None:
        add_stop_tokens(config, checkpoint)
        limit_context(config, choice.longest_context)
        limit_length(config, choice.export)
        config.save()
        self.command.report.config_changes += config.changes

    def _refusal(self, tiny_model: Loaded) -> str | None:
        """Says why the tiny model cannot be rewritten. The layers that the user names are the real model's."""
        lenient = self.settings.allow_partial or bool(self.settings.exclude)
        settings = dataclasses.replace(
            self.settings, exclude=(), layer_formats=(), max_size=None, allow_partial=lenient
        )
        [plan] = plan_models(self.command, settings, [tiny_model])
        if not plan.analysis.layers:
            raise RefusedError(f"{self.command.report.input} has no MoE layer")
        return plan.refusal()


def _link(file: Path, link: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    try:
        link.hardlink_to(file)
    except OSError:  # the file system has no links
        shutil.copyfile(file, link)


def _base_model(checkpoint: Checkpoint) -> str | None:
    snapshots = checkpoint.folder.resolve().parent
    cached = _CACHE_FOLDER.fullmatch(snapshots.parent.name)
    if checkpoint.repository is not None:
        name = checkpoint.repository
    elif snapshots.name == "snapshots" and cached:
        name = "/".join(cached.groups())
    else:
        return hub_name(checkpoint.read(CONFIG).get("_name_or_path"), checkpoint.folder)
    if not REPOSITORY.fullmatch(name):
        return None
    return name
