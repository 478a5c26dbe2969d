"""One command's life: it lends a report, a runtime and its outputs to the work, and ends them whatever happens."""

from __future__ import annotations

import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

from onnx_qmoe.errors import QMoEError, RefusedError, ValidationError
from onnx_qmoe.execution.memory import Memory, Resources
from onnx_qmoe.execution.runtime import Runtime
from onnx_qmoe.io.load import Loaded, ModelLike, load
from onnx_qmoe.io.scratch import clear_abandoned_scratch
from onnx_qmoe.ops.last_token import restore_every_token
from onnx_qmoe.progress import Forecast, Phase, ProgressCallback
from onnx_qmoe.publishing import Outputs
from onnx_qmoe.quantization.device import Device
from onnx_qmoe.report.page import render_page
from onnx_qmoe.report.records import Report

logger = logging.getLogger(__name__)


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
        self.report = Report(name, None)
        if isinstance(source, (str, os.PathLike)):
            self.report.input = os.fspath(source)
        self.progress = Forecast(progress)
        self.outputs = Outputs(report_file, force, self.report_text)
        self.runtime = runtime or Runtime()
        self.background = ThreadPoolExecutor(1)
        self._raises = raises
        self._started = time.perf_counter()

    def __enter__(self) -> Self:
        clear_abandoned_scratch()
        return self

    def load(self, source: ModelLike | Loaded) -> Loaded:
        """Reads a model, whose files nothing may then overwrite."""
        if not isinstance(source, Loaded):
            Phase(self.progress, "reading the graph")
            source = load(source)
        self.outputs.protect_model(source)
        return source

    def load_for_comparison(self, source: ModelLike | Loaded) -> Loaded:
        """Reads a model, which gives the logits of every token again if `convert` has kept only the last's."""
        loaded = self.load(source)
        if restore_every_token(loaded.model):
            loaded.is_written = False
        return loaded

    def resources(self, device: Device, memory: Memory, scratch: Path) -> Resources:
        return Resources(self.runtime, device, memory, scratch, self.progress)

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def report_text(self, is_page: bool) -> str:
        self.report.seconds = self.seconds
        if is_page:
            return render_page(self.report)
        return self.report.to_json()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        self.background.shutdown()
        self.runtime.__exit__()
        self.report.seconds = self.report.seconds or self.seconds
        is_answer = isinstance(error, (RefusedError, ValidationError))
        if isinstance(error, QMoEError) and is_answer:
            self.report.exit_status, self.report.error = error.exit_status, str(error)
            error.report = self.report
            if self.report.command in ("rewrite", "repack", "convert"):
                self.report.output = self.report.bytes_after = None
        if error is None or is_answer:
            with self.outputs.reporting():
                pass
        for note in self.report.notes:
            logger.info("%s", note)
        return is_answer and not self._raises
