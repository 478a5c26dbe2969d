"""The command as users type it, with validation, on models that do not fit the memory that it takes."""

from __future__ import annotations

import shutil
from pathlib import Path

from benchmarks.common import COMMAND, Measured, gib, measure, qwen, show
from benchmarks.throughput import gpu_bytes_reader, only_move_bytes
from fixtures.build_large import build
from fixtures.synthetic import write_model

QWEN3_30B = Path(__file__).parents[1] / "fixtures" / "real-size" / "qwen3-30b-a3b-mobius_cuda-fp16"
HEADER = ["s", "private, GiB", "GPU, GiB", "verdict", "phases, s"]


def figures(run: Measured) -> list[str]:
    starts = [(at, line) for at, line in run.phases if line.startswith(("reading", "finding", "quantiz", "validating"))]
    starts = [(at, line) for at, line in starts if not any(character.isdigit() for character in line)]
    ends = [*(at for at, _ in starts[1:]), run.seconds]
    phases = "; ".join(
        f"{line.removeprefix('validating: ')} {end - at:.1f}" for (at, line), end in zip(starts, ends, strict=True)
    )
    verdict = next(line.split(maxsplit=1)[1] for _, line in run.phases if line.startswith("validation "))
    return [f"{run.seconds:.1f}", gib(run.private), gib(run.gpu), verdict, phases]


def on_a_gpu(folder: Path, source: Path | None) -> None:
    """`source` is the built model, which may lie on another disk than `folder`, or in memory."""
    import cupy

    source, output = source or build(QWEN3_30B, folder / "in"), folder / "out" / "model.onnx"
    rows, data = [["", *HEADER]], output.with_name("model.onnx.data")
    for name, flags in {
        "--no-validate": ["--no-validate"],
        "default": [],
        "default, 4 GiB free on the GPU": [],
    }.items():
        taken = cupy.empty(cupy.cuda.runtime.memGetInfo()[0] - (4 << 30) if "free" in name else 0, cupy.uint8)
        rows.append([name, *figures(measure([*COMMAND, "rewrite", source, "-o", output, *flags], gpu_bytes_reader()))])
        print(*rows[-1], sep=" | ", flush=True)
        output_bytes = data.stat().st_size
        data.unlink()
        if flags:
            seconds = only_move_bytes(source.with_name(data.name), data, output_bytes)
            rows.append(["only moving the bytes", f"{seconds:.1f}", *["-"] * 4])
        shutil.rmtree(output.parent)
        del taken
    show("Qwen3-30B-A3B's graph, 61 GB", rows)


def on_the_cpu(folder: Path) -> None:
    rows = [["layers of 0.3 GB", *HEADER]]
    for layers in (2, 20):
        source = write_model(qwen(layers=layers, experts=32), folder / "in" / "model.onnx")
        command = [*COMMAND, "rewrite", source, "-o", folder / "out" / "model.onnx", "--max-memory", "2GiB"]
        rows.append([layers, *figures(measure([*command, "--device", "cpu", "--target", "portable"]))])
        print(*rows[-1], sep=" | ", flush=True)
        for made in ("in", "out"):
            shutil.rmtree(folder / made)
    show("On the CPU under --max-memory 2GiB", rows)
