"""The whole command, file to file, against ONNX Runtime's quantizer and a program that only moves the bytes."""

from __future__ import annotations

import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.common import COMMAND, gib, measure, median_seconds, qwen, show
from fixtures.synthetic import TYPES, write_model
from onnx_qmoe.cupy_kernels.driver import find_driver
from onnx_qmoe.machine import thread_count

CHUNK = 16 << 20
IDLE_CUPY = "import cupy, time; cupy.zeros(1).get(); time.sleep(0.3)"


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


def main(folder: Path, gigabytes: float, only: str | None = None) -> None:
    on_gpu = find_driver() is not None
    gpu_bytes = gpu_bytes_reader() if on_gpu else None
    stacked, looped = "gathered-weights", "masked-loop"
    if on_gpu:
        cases = [
            (stacked, "fp16", 1, ()),
            (stacked, "fp16", 0.1, ()),
            (looped, "fp16", 1, ()),
            (stacked, "fp32", 1, ()),
            (stacked, "bf16", 1, ()),
        ]
    else:
        cases = [
            (form, "fp16", share, ("--method", method))
            for form, share, method in (
                (stacked, 1, "rtn"),
                (stacked, 0.1, "rtn"),
                (looped, 0.1, "rtn"),
                (stacked, 0.1, "search"),
            )
        ]
    peer = cuda_quantizer_rate()
    rows = [
        ["weights", "input, GB", "s", "GB/s", "x CudaQuantizer", "of moving the bytes", "resident, GiB", "GPU, GiB"]
    ]
    for form, dtype, share, flags in (case for case in cases if only is None or only in " ".join(map(str, case))):
        spec = qwen(form=form, dtype=dtype)
        layer_bytes = 3 * spec.experts * spec.hidden * spec.inner * np.dtype(TYPES[dtype]).itemsize
        source = write_model(
            qwen(form=form, dtype=dtype, layers=-(-int(share * gigabytes * 1e9) // layer_bytes)),
            folder / "in" / "model.onnx",
        )
        output, data = folder / "out" / "model.onnx", source.with_name("model.onnx.data")
        if hasattr(os, "sync"):
            os.sync()  # so that writing the input back does not compete with the run
        runs = []
        for _ in range(3 if on_gpu else 1):  # the first also compiles the kernels
            shutil.rmtree(output.parent, ignore_errors=True)
            runs.append(
                measure(
                    [*COMMAND, "rewrite", source, "-o", output, "--target", "cuda", "--no-validate", *flags], gpu_bytes
                )
            )
        run, nbytes = sorted(runs)[len(runs) // 2], data.stat().st_size
        written = output.with_name("model.onnx.data").stat().st_size
        shutil.rmtree(output.parent)
        ceiling = only_move_bytes(data, source.with_name("moved"), written)
        shutil.rmtree(source.parent)
        name = " ".join(["stacked" if form == stacked else "per-expert [in, out]", dtype, *flags[1:]])
        speedup = f"{nbytes / run.seconds / peer:.1f}" if peer else "-"
        figures = [
            f"{nbytes / 1e9:.1f}",
            f"{run.seconds:.1f}",
            f"{nbytes / run.seconds / 1e9:.2f}",
            speedup,
            f"{ceiling / run.seconds:.0%}",
        ]
        rows.append([name, *figures, gib(run.resident), gib(run.gpu) if on_gpu else "-"])
        profile = (f"{at:.1f} s {line}" for at, line in run.phases if line.startswith(("read", "find", "quant")))
        print(*rows[-1], f"moving: {ceiling:.1f} s", *profile, sep=" | ", flush=True)
    show("The whole command" + (f"; CudaQuantizer takes {peer / 1e9:.3f} GB/s" if peer else ""), rows)
    if on_gpu:
        idle = measure([sys.executable, "-c", IDLE_CUPY], gpu_bytes)
        print(f"\nAn idle CuPy process: {gib(idle.resident)} GiB resident, {gib(idle.gpu)} GiB on the GPU")
    print(f"`onnx-qmoe --help`: {min(measure([*COMMAND, '--help']).seconds for _ in range(5)):.2f} s")
