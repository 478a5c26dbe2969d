"""What `--target auto` means. The formats narrow it down first, then this machine, and then the model."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from onnx_qmoe.cupy_kernels.cuda.driver import find_driver
from onnx_qmoe.execution.placement import why_unusable
from onnx_qmoe.execution.runtime import Runtime
from onnx_qmoe.ops.site import Site
from onnx_qmoe.planning.quantized_sources import grid_to_keep, lossless_precision
from onnx_qmoe.planning.settings import Settings, require
from onnx_qmoe.targets import default_target
from onnx_qmoe.targets.target import Provider


class AutoTarget:
    """Tries the GPU in the background, while the graph loads. The runtime is busy until a target is chosen."""

    def __init__(self, settings: Settings, runtime: Runtime, background: ThreadPoolExecutor) -> None:
        self._settings = settings
        self._gpu = default_target([], gpu_runs=True)
        self._obstacle: Future[str | None] | None = None
        if settings.target_is_auto:
            self._obstacle = background.submit(why_unusable, runtime, self._gpu.providers[0])

    def on_this_machine(self) -> tuple[Settings, list[str]]:
        """Chooses the GPU's target if ONNX Runtime runs on it. Returns the settings, and why a GPU was passed over."""
        settings = self._settings
        if self._obstacle is None:
            return settings, []
        obstacle = self._obstacle.result()
        if obstacle is None:
            require(self._gpu, *settings.precisions)
            return dataclasses.replace(settings, target=self._gpu), []
        if find_driver() and not settings.target.needs_device:
            return settings, [f"--target auto did not pick {self._gpu.name}, since {obstacle}"]
        return settings, []

    def for_one_provider(self, is_served: Callable[[Provider], bool]) -> tuple[Settings, list[str]]:
        """Fixes the target of a folder, which selects one provider: the one that onnxruntime-genai will use here."""
        settings, notes = self.on_this_machine()
        settings, target = dataclasses.replace(settings, may_offload=True), settings.target
        if not settings.target_is_auto:
            return settings, notes
        if target.needs_device and not self._settings.target.needs_device and not is_served(target.providers[0]):
            notes = [f"--target auto did not pick {target.name}, which takes {target.providers[0].serving.package}"]
            target = self._settings.target
        return dataclasses.replace(settings, target=target.wider or target, target_is_auto=False), notes


def wider_settings(settings: Settings) -> Settings | None:
    """Returns the settings for the target that `auto` moves to where this one lacks a type or a format."""
    if not settings.target_is_auto or settings.target.wider is None:
        return None
    return dataclasses.replace(settings, target=settings.target.wider)


def for_model(
    settings: Settings, sites: Sequence[Site], obstacle: Callable[[Settings], str | None]
) -> tuple[Settings, list[str]]:
    """Gives up running everywhere if that saves requantizing a layer, or refusing one for an `obstacle`."""
    wider = wider_settings(settings)
    if wider is None:
        return settings, []
    if not _keeps_grids(settings, sites) and _keeps_grids(wider, sites):
        return wider, []
    reason = obstacle(settings)
    if reason is None or obstacle(wider) is not None:
        return settings, []
    return wider, [f"the target is {wider.target.name}, not {settings.target.name}: {reason}"]


def _keeps_grids(settings: Settings, sites: Sequence[Site]) -> bool:
    return all(lossless_precision(site, settings) for site in sites if grid_to_keep(site, settings))
