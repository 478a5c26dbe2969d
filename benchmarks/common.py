"""Timing and printing that the benchmarks share."""

from __future__ import annotations

import dataclasses
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import psutil

from fixtures.synthetic import Spec

QWEN3_30B = Spec(experts=128, k=8, hidden=2048, inner=768, dtype="fp16", opset=21)
COMMAND = (sys.executable, "-m", "onnx_qmoe")


def qwen(**changes) -> Spec:
    return dataclasses.replace(QWEN3_30B, **changes)


def show(title: str, rows: Sequence[Sequence[object]]) -> None:
    """As a Markdown table; the first row is the header."""
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    print(f"\n### {title}\n", *("| " + " | ".join(map(str, line)) + " |" for line in lines), sep="\n", flush=True)


def median_seconds(work: Callable[[], object], repeats: int, warm_ups: int = 1) -> float:
    times = []
    for _ in range(warm_ups + repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times[warm_ups:])


class Measured(NamedTuple):
    seconds: float
    resident: int  # peak bytes, children included
    private: int  # the same without the page cache
    gpu: int  # peak bytes over what was in use before; 0 unless a reader is given
    phases: list[tuple[float, str]]  # when each progress line appeared


def measure(command: Sequence[object], gpu_bytes: Callable[[], int] | None = None, every: float = 0.02) -> Measured:
    baseline, resident, private, gpu, phases = gpu_bytes() if gpu_bytes else 0, 0, 0, 0, []
    started = time.perf_counter()
    process = psutil.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    reader = threading.Thread(
        target=lambda: phases.extend((time.perf_counter() - started, s.strip()) for s in process.stdout)
    )
    reader.start()
    while process.poll() is None:
        try:
            sizes = [each.memory_info() for each in (process, *process.children())]
        except psutil.Error:
            continue
        resident = max(resident, sum(size.rss for size in sizes))
        private = max(private, sum(size.rss - getattr(size, "shared", 0) for size in sizes))
        gpu = max(gpu, gpu_bytes() - baseline if gpu_bytes else 0)
        time.sleep(every)
    seconds = time.perf_counter() - started
    reader.join()
    if process.returncode:
        sys.exit("\n".join([f"{command} failed:", *(line for _, line in phases)]))
    return Measured(seconds, resident, private, gpu, phases)


def gib(nbytes: float) -> str:
    return f"{nbytes / 2**30:.2f}"
