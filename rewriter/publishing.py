"""What a command writes: guards its inputs against it, and publishes it last."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from onnx_qmoe.checks.verdict import Verdict
from onnx_qmoe.errors import OutputError
from onnx_qmoe.io.load import Loaded
from onnx_qmoe.io.output_guards import Destination, OutputGuard, ReportGuard, without_detours
from onnx_qmoe.io.staging import Stage, staged
from onnx_qmoe.report.records import Report

_READ_BESIDE_A_MODEL = ("config.json", "genai_config.json", "tokenizer.json")


class Outputs:
    """One command's output and report file. `render` gives the report's text, as a page or as JSON."""

    def __init__(self, report_file: Path | None, force: bool, render: Callable[[bool], str]) -> None:
        self._report_file = report_file and without_detours(report_file)
        self._force, self._render = force, render
        self._inputs: set[Path] = set()
        self._report_guard: ReportGuard | None = None
        self._guards: dict[Destination, OutputGuard] = {}

    def protect(self, *files: Any) -> None:
        """Marks files as inputs, which nothing may overwrite. What is no path is passed over."""
        self._inputs.update(Path(file).resolve() for file in files if isinstance(file, (str, os.PathLike)))

    def protect_model(self, loaded: Loaded) -> None:
        self.protect(*loaded.files)
        if loaded.folder is not None:
            self.protect(*(loaded.folder / name for name in _READ_BESIDE_A_MODEL))
        self.check_report()

    def check_report(self) -> None:
        """Raises unless the report may be written. Until then, a failure leaves none."""
        if self._report_file is not None:
            self._report_guard = ReportGuard(self._report_file, self._force, self._inputs)

    def check(self, destination: Destination, files: Collection[Path] = ()) -> OutputGuard:
        """Raises unless the output may be written, and in it these files."""
        if destination not in self._guards:
            self._guards[destination] = OutputGuard(destination, self._inputs)
        if self._report_file and self._report_file.resolve().is_relative_to(destination.path.resolve()):
            raise OutputError(f"the report {self._report_file} would be replaced by the output; choose another name")
        self._guards[destination].require_free(files)
        return self._guards[destination]

    @contextlib.contextmanager
    def staging(self, destination: Destination) -> Iterator[Stage]:
        """Gives the hidden place where an output is built. Nothing of it stays unless the block calls `publish`."""
        self.check(destination)
        with staged(destination.path) as stage:
            stage.writeback.start()
            yield stage

    def publish(self, stage: Stage, destination: Destination, verdict: Verdict, report: Report) -> None:
        """Moves the output and the report to their places. Only a model that has a verdict gets here."""
        report.validation = verdict.validation
        stage.sync()
        guard, files = self._guards[destination], stage.files()
        stale = guard.stale(files)
        report.output = str(destination.path)
        report.notes += guard.notes({*files, *stale})
        with self.reporting():
            guard.require_free(files)
            stage.publish(stale)

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Writes the report before the block, and publishes it afterwards. Only the first call does."""
        guard, self._report_guard = self._report_guard, None
        if guard is None:
            yield
            return
        with staged(guard.path) as stage:
            stage.result.write_text(self._render(guard.path.suffix.lower() == ".html"), encoding="utf-8")
            stage.sync()
            guard.require_free()
            yield
            stage.publish()
