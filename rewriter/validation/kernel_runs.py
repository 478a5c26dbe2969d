"""Runs every QMoE node alone, on as many processes as the executor has started."""

from __future__ import annotations

import queue
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from onnx_qmoe.ops.qmoe.node import QmoeNode
from onnx_qmoe.ops.qmoe.stand_ins import host_has_kernel
from onnx_qmoe.report.records import Validation
from onnx_qmoe.runtime.client import Runtime, RuntimeFailure
from onnx_qmoe.runtime.room import TooLarge
from onnx_qmoe.runtime.segments import Executor
from onnx_qmoe.targets import HOST
from onnx_qmoe.targets.formats import Format
from onnx_qmoe.targets.target import Provider
from onnx_qmoe.validation.kernel import KernelProbe, run_alone, why_unsupported


def lacking_formats(formats: Iterable[Format], provider: Provider, executor: Executor, result: Validation) -> set[str]:
    """Those that this build of the runtime has no kernel for."""
    lacking: set[str] = set()
    for chosen in formats:
        if chosen.in_pypi_builds or chosen.name not in provider.formats:
            continue
        if why := why_unsupported(chosen, provider, executor):
            result.stand_ins.append(f"the installed ONNX Runtime cannot run {chosen.name}: {why}")
            lacking.add(chosen.name)
    return lacking


class KernelRuns:
    def __init__(
        self, providers: Sequence[Provider], lacking: Collection[str], executor: Executor, result: Validation
    ) -> None:
        self._providers, self._lacking, self._executor, self._result = providers, lacking, executor, result
        self._pool = ThreadPoolExecutor(len(executor.started))
        self._idle = queue.SimpleQueue[Runtime]()
        for runtime in executor.started:
            self._idle.put(runtime)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def start(self, found: QmoeNode, probe: KernelProbe) -> Future[None]:
        """The probe has its outputs once the future is done."""

        def run() -> None:
            runtime = self._idle.get()
            try:
                self._run(found, probe, runtime)
            finally:
                self._idle.put(runtime)

        return self._pool.submit(run)

    def _run(self, found: QmoeNode, probe: KernelProbe, runtime: Runtime) -> None:
        chosen = found.precision.format
        for provider in self._providers:
            if chosen.name in self._lacking or (provider in HOST.providers and not host_has_kernel(found)):
                continue
            try:
                probe.outputs[provider] = run_alone(found, probe, provider, self._executor, runtime)
            except TooLarge as failure:
                self._result.skipped.append(f"the QMoE kernel on {provider.label}: {failure}")
            except RuntimeFailure as failure:
                probe.failure = f"it does not run on {provider.name}: {failure}"
                return
        if not probe.outputs:
            what = f"{chosen.name} with {found.activation}" if chosen.in_pypi_builds else chosen.name
            self._result.stand_ins.append(f"no QMoE kernel has checked {what}: only a float decode of the weights")
