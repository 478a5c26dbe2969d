"""What every command does around its own work: keep a report, run a child process, publish, and clean up."""

from __future__ import annotations

import contextlib
import logging
import os
import time
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

from onnx_qmoe.errors import OutputError, QMoEError, ValidationError
from onnx_qmoe.execution.client import Runtime
from onnx_qmoe.io.load import Loaded, ModelLike, load
from onnx_qmoe.io.output_guards import Destination, OutputGuard, ReportGuard, without_detours
from onnx_qmoe.io.scratch import clear_abandoned_scratch
from onnx_qmoe.io.staging import Stage, staged
from onnx_qmoe.planning.auto_target import AutoTarget
from onnx_qmoe.planning.plan import Plan
from onnx_qmoe.planning.settings import Settings
from onnx_qmoe.progress import Forecast, Phase, ProgressCallback
from onnx_qmoe.proof.analysis import analyse
from onnx_qmoe.proof.prover import Prover
from onnx_qmoe.report.page import render_page
from onnx_qmoe.report.records import Report, Validation
from onnx_qmoe.report.summary import where

logger = logging.getLogger(__name__)

_READ_BESIDE_A_MODEL = ("config.json", "genai_config.json", "tokenizer.json")


def _paths(values: Iterable[Any]) -> list[Path]:
    return [Path(value) for value in values if isinstance(value, (str, os.PathLike))]


def private_files(settings: Settings) -> list[Path]:
    """The files and folders that belong to a run, and not to its model."""
    paths = _paths([settings.inputs, settings.report, settings.checkpoint])
    if isinstance(settings.calibration, str) and settings.calibration == "auto":
        return paths
    return paths + _paths([settings.calibration])


class Command:
    """With `raises` off, a refusal or a failed validation ends the block and is left in the report."""

    def __init__(
        self,
        name: Any,
        source: ModelLike,
        report_file: Path | None,
        progress: ProgressCallback | None,
        raises: bool = True,
        runtime: Runtime | None = None,
        force: bool = False,
    ) -> None:
        self.report = Report(name, os.fspath(source) if isinstance(source, (str, os.PathLike)) else None)
        self.progress = Forecast(progress)
        self._inputs: set[Path] = set()
        self._report_file = report_file and without_detours(report_file)
        self._raises, self._force = raises, force
        self._report_guard: ReportGuard | None = None
        self._claims: dict[Destination, OutputGuard] = {}
        self._started = time.perf_counter()
        self.runtime = runtime or Runtime()
        self.prover = Prover(self.runtime)
        self._background = ThreadPoolExecutor(1)

    def __enter__(self) -> Self:
        clear_abandoned_scratch()
        return self

    def load(self, source: ModelLike) -> Loaded:
        Phase(self.progress, "reading the graph")
        loaded = load(source)
        self.protect(*loaded.files, *(loaded.folder / name for name in _READ_BESIDE_A_MODEL if loaded.folder))
        self.guard_report()
        return loaded

    def guard_report(self) -> None:
        if self._report_file is not None:
            self._report_guard = ReportGuard(self._report_file, self._force, self._inputs)

    def load_for(self, settings: Settings, sources: Iterable[ModelLike]) -> tuple[list[Loaded], Settings]:
        """The models, and the settings with their final target."""
        target = AutoTarget(settings, self.runtime, self._background)
        models = [self.load(source) for source in sources]
        return models, target.settings(self.report)

    def plan(self, loaded: Loaded, settings: Settings) -> Plan:
        Phase(self.progress, "finding and proving MoE layers")
        found = analyse(loaded.model, self.prover, settings.exclude, settings.dense)
        return Plan(loaded, found, settings)

    def check(self, destination: Destination, files: Collection[Path] = ()) -> OutputGuard:
        """Raises unless the output may be written, and in it these files."""
        if destination not in self._claims:
            self._claims[destination] = OutputGuard(destination, self._inputs)
        if self._report_file and self._report_file.resolve().is_relative_to(destination.path.resolve()):
            raise OutputError(f"the report {self._report_file} would be replaced by the output; choose another name")
        self._claims[destination].require_free(files)
        return self._claims[destination]

    @contextlib.contextmanager
    def publishing(self, destination: Destination) -> Iterator[Stage]:
        """The output appears, with the report, only if the block ends well."""
        claim = self.check(destination)
        with staged(destination.path) as stage:
            stage.writeback.start()
            yield stage
            stage.sync()
            files = stage.files()
            stale = claim.stale(files)
            self.report.output = str(destination.path)
            self.report.notes += claim.notes({*files, *stale})
            with self._reporting():
                claim.require_free(files)
                stage.publish(stale)

    def protect(self, *files: Any) -> None:
        """Mark files as inputs, which nothing may overwrite."""
        self._inputs.update(path.resolve() for path in _paths(files))

    def conclude(self, validation: Validation, report: Report | None = None) -> None:
        """Record a validation, and raise if it failed."""
        report = report or self.report
        report.validation = validation
        if validation.failures:
            raise ValidationError(f"validation failed: {where(validation.failures[0])}", report)

    def report_text(self, is_page: bool) -> str:
        return render_page(self.report) if is_page else self.report.to_json()

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        """The report is written before the block, and appears after it."""
        self.report.seconds = time.perf_counter() - self._started
        claim, self._report_guard = self._report_guard, None
        if claim is None:
            yield
            return
        with staged(claim.path) as stage:
            stage.result.write_text(self.report_text(claim.path.suffix.lower() == ".html"), encoding="utf-8")
            stage.sync()
            claim.require_free()
            yield
            stage.publish()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        self._background.shutdown()
        self.runtime.__exit__()
        is_answer = isinstance(error, QMoEError) and error.exit_status != 2
        if isinstance(error, QMoEError) and is_answer:
            self.report.exit_status, self.report.error = error.exit_status, str(error)
            error.report = self.report
            if self.report.command in ("rewrite", "repack", "convert"):
                self.report.output = self.report.bytes_after = None
        if error is None or is_answer:
            with self._reporting():
                pass
        for note in self.report.notes:
            logger.info("%s", note)
        return is_answer and not self._raises
