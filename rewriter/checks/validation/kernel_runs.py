"""Runs every QMoE node alone, on as many processes as the executor has started."""

from __future__ import annotations

import queue
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from onnx_qmoe.checks.validation.kernel import KernelProbe, run_alone, why_unsupported
from onnx_qmoe.execution.memory import TooLarge
from onnx_qmoe.execution.runtime import Runtime, RuntimeFailure
from onnx_qmoe.execution.segments import Executor
from onnx_qmoe.ops.qmoe.fallbacks import host_has_kernel
from onnx_qmoe.ops.qmoe.node import QmoeNode
from onnx_qmoe.progress import Phase
from onnx_qmoe.report.records import Validation
from onnx_qmoe.targets.formats import Format
from onnx_qmoe.targets.target import Provider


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


def run_kernels(
    probes: Mapping[QmoeNode, KernelProbe],
    providers: Sequence[Provider],
    lacking: Collection[str],
    executor: Executor,
    result: Validation,
    phase: Phase,
) -> None:
    """Gives each probe its outputs, or its failure."""
    idle = queue.SimpleQueue[Runtime]()
    for runtime in executor.runtimes:
        idle.put(runtime)

    def run(found: QmoeNode) -> None:
        runtime = idle.get()
        try:
            usable = [] if found.precision.format.name in lacking else providers
            _run(found, probes[found], usable, executor, runtime, result)
        finally:
            idle.put(runtime)
        phase.advance()

    pool = ThreadPoolExecutor(len(executor.runtimes))
    try:
        list(pool.map(run, probes))
    finally:
        pool.shutdown(cancel_futures=True)


def _run(
    found: QmoeNode,
    probe: KernelProbe,
    providers: Sequence[Provider],
    executor: Executor,
    runtime: Runtime,
    result: Validation,
) -> None:
    for provider in providers:
        if not provider.needs_device and not host_has_kernel(found):
            continue
        try:
            probe.outputs[provider] = run_alone(found, probe, provider, executor, runtime)
        except TooLarge as failure:
            result.skipped.append(f"the QMoE kernel on {provider.label}: {failure}")
        except RuntimeFailure as failure:
            probe.failure = f"it does not run on {provider.name}: {failure}"
            return
    if not probe.outputs:
        chosen = found.precision.format
        what = f"{chosen.name} with {found.activation}" if chosen.in_pypi_builds else chosen.name
        result.stand_ins.append(f"no QMoE kernel has checked {what}: only a float decode of the weights")
