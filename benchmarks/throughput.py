"""The whole command, file to file, against ONNX Runtime's quantizer and a program that only moves the bytes."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.common import COMMAND, Measured, gib, measure, median_seconds, qwen, show
from fixtures.synthetic import TYPES, write_model
from onnx_qmoe.cupy_kernels.cuda.driver import find_driver
from onnx_qmoe.machine import thread_count

CHUNK = 16 << 20
IDLE_CUPY = "import cupy, time; cupy.zeros(1).get(); time.sleep(0.3)"


class Case(NamedTuple):
    form: str
    dtype: str
    share: float = 1  # of the largest input
    method: str = "search"

    @property
    def name(self) -> str:
        layout = "stacked" if self.form == STACKED else "per-expert [in, out]"
        return f"{layout} {self.dtype}, {self.method}{'' if self.share == 1 else ', small'}"


STACKED, LOOPED = "gathered-weights", "masked-loop"
GPU_CASES = [
    Case(STACKED, "fp16"),
    Case(STACKED, "bf16"),
    Case(STACKED, "fp32"),
    Case(LOOPED, "fp16"),
    Case(STACKED, "fp16", share=0.1),
]
CPU_CASES = [
    Case(STACKED, "fp16", method="rtn"),
    Case(STACKED, "fp16", share=0.1, method="rtn"),
    Case(LOOPED, "fp16", share=0.1, method="rtn"),
    Case(STACKED, "fp16", share=0.1),
]


def only_move_bytes(source: Path, target: Path, output_bytes: int) -> float:
    """Seconds to read the input and write as many bytes as the output, on up to 12 threads."""
    total, threads = source.stat().st_size, min(thread_count(), 12)
    share = CHUNK * output_bytes // total

    def move(first: int) -> None:
        buffer = bytearray(CHUNK)
        with source.open("rb", buffering=0) as reading, target.open("r+b", buffering=0) as writing:
            for index in range(first, -(-total // CHUNK), threads):
                reading.seek(index * CHUNK)
                reading.readinto(buffer)
                writing.seek(index * share)
                writing.write(memoryview(buffer)[:share])

    started = time.perf_counter()
    with target.open("wb") as file:
        file.truncate(output_bytes)
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(move, range(threads)))
    return time.perf_counter() - started


def cuda_quantizer_rate(experts: int = 12) -> float | None:
    """Bytes of float16 a second, on a sample of the same experts, prepacked int4 in blocks of 32."""
    try:
        import torch
        from onnxruntime.quantization.cuda_quantizer import CudaQuantizer
    except ImportError:
        return None
    spec = qwen()
    shapes = [(2 * spec.inner, spec.hidden), (spec.hidden, spec.inner)] * experts
    weights = [(torch.randn(shape) * 0.02).half() for shape in shapes]
    seconds = median_seconds(lambda: [CudaQuantizer.qmoe_prepacked_blockwise_quantize(w, 4, 32) for w in weights], 1)
    return sum(w.nbytes for w in weights) / seconds


def gpu_bytes_reader():
    import cupy

    return lambda: -cupy.cuda.runtime.memGetInfo()[0]


@contextlib.contextmanager
def leaving_free(nbytes: int | None) -> Iterator[None]:
    """Takes the rest of the GPU for the block, as if the card were that small."""
    import cupy

    _ballast = nbytes and cupy.cuda.Memory(cupy.cuda.runtime.memGetInfo()[0] - nbytes)
    yield


def run_case(case: Case, folder: Path, gigabytes: float, gpu_bytes) -> tuple[int, Measured, float]:
    """The input's bytes, the median run, and the median time of moving the bytes. The two take turns."""
    spec = qwen(form=case.form, dtype=case.dtype)
    layer_bytes = 3 * spec.experts * spec.hidden * spec.inner * np.dtype(TYPES[case.dtype]).itemsize
    layers = -(-int(case.share * gigabytes * 1e9) // layer_bytes)
    source = write_model(dataclasses.replace(spec, layers=layers), folder / "in" / "model.onnx")
    output, data = folder / "out" / "model.onnx", source.with_name("model.onnx.data")
    command = [*COMMAND, "rewrite", source, "-o", output, "--target", "cuda", "--no-validate", "--method", case.method]
    if hasattr(os, "sync"):
        os.sync()  # so that writing the input back does not compete with the run
    runs, ceilings = [], []
    for _ in range(3 if gpu_bytes else 1):  # the first also compiles the kernels
        runs.append(measure(command, gpu_bytes))
        written = output.with_name(data.name)
        output_bytes = written.stat().st_size
        written.unlink()
        ceilings.append(only_move_bytes(data, written, output_bytes))
        shutil.rmtree(output.parent)
    nbytes = data.stat().st_size
    shutil.rmtree(source.parent)
    return nbytes, sorted(runs)[len(runs) // 2], statistics.median(ceilings)


def main(folder: Path, gigabytes: float, only: str | None = None) -> None:
    gpu_bytes = gpu_bytes_reader() if find_driver() else None
    peer = cuda_quantizer_rate()
    rows = []
    for case in GPU_CASES if gpu_bytes else CPU_CASES:
        if only is not None and only not in case.name:
            continue
        nbytes, run, ceiling = run_case(case, folder, gigabytes, gpu_bytes)
        stream = [at for at, line in run.phases if line.startswith("quantizing")]
        rows.append(
            {
                "weights": case.name,
                "GB": f"{nbytes / 1e9:.1f}",
                "s": f"{run.seconds:.1f}",
                "GB/s": f"{nbytes / run.seconds / 1e9:.2f}",
                "x CudaQuantizer": f"{nbytes / run.seconds / peer:.1f}" if peer else "-",
                "of moving": f"{ceiling / run.seconds:.0%}",
                "before the stream, s": f"{stream[0]:.1f}",
                "stream, s": f"{stream[-1] - stream[0]:.1f}",
                "moving, s": f"{ceiling:.1f}",
                "resident, GiB": gib(run.resident),
                "GPU, GiB": gib(run.gpu) if gpu_bytes else "-",
            }
        )
        print(*rows[-1].values(), sep=" | ", flush=True)
    if not rows:
        sys.exit(f"no case is called '{only}'")
    title = "The whole command" + (f"; CudaQuantizer takes {peer / 1e9:.3f} GB/s" if peer else "")
    show(title, [list(rows[0]), *(list(row.values()) for row in rows)])
    if gpu_bytes:
        idle = measure([sys.executable, "-c", IDLE_CUPY], gpu_bytes)
        print(f"\nAn idle CuPy process: {gib(idle.resident)} GiB resident, {gib(idle.gpu)} GiB on the GPU")
    print(f"`onnx-qmoe --help`: {min(measure([*COMMAND, '--help']).seconds for _ in range(5)):.2f} s")
