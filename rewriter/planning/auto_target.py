"""What `--target auto` means here. A GPU counts only if ONNX Runtime runs on it."""

from __future__ import annotations

from concurrent.futures import Executor

from onnx_qmoe.cupy_kernels.cuda.driver import find_driver
from onnx_qmoe.execution.client import Runtime
from onnx_qmoe.execution.models import why_unusable
from onnx_qmoe.planning.settings import Settings
from onnx_qmoe.report.records import Report
from onnx_qmoe.targets import PREPACKING


class AutoTarget:
    """Asks in the background, while the graph loads. The runtime is busy until `settings` returns."""

    def __init__(self, settings: Settings, runtime: Runtime, background: Executor) -> None:
        self._settings = settings
        self._obstacle = None
        if settings.target_is_auto:
            self._obstacle = background.submit(why_unusable, runtime, PREPACKING.providers[0])

    def settings(self, report: Report) -> Settings:
        if self._obstacle is None:
            return self._settings
        obstacle = self._obstacle.result()
        if obstacle is None:
            return self._settings.for_a_gpu()
        if find_driver() and self._settings.target is not PREPACKING:
            report.notes.append(f"--target auto did not pick {PREPACKING.name}, since {obstacle}")
        return self._settings
