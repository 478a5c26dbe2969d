"""The command as users type it, with validation, on models that do not fit the memory that it takes."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnxruntime

import onnx_qmoe
from benchmarks.common import COMMAND, Measured, gib, measure, median_seconds, qwen, show
from benchmarks.throughput import gpu_bytes_reader, only_move_bytes
from fixtures.build_large import build
from fixtures.synthetic import write_model

QWEN3_30B = Path(__file__).parents[1] / "fixtures" / "real-size" / "qwen3-30b-a3b-mobius_cuda-fp16"
PROMPT = 256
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
    decoding(folder, source)


class Decoding:
    """One token after a prompt of 256, with the caches updated in place and, on a GPU, as a CUDA graph."""

    def __init__(self, model: Path, entries: Mapping[str, str], device: str = "cuda") -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        for entry in entries.items():
            options.add_session_config_entry(*entry)
        provider = ("CUDAExecutionProvider", {"enable_cuda_graph": 1}) if device == "cuda" else "CPUExecutionProvider"
        self.session = onnxruntime.InferenceSession(model, options, [provider], enable_fallback=False)
        self.binding, values = self.session.io_binding(), {}
        arrays = {"input_ids": np.full((1, 1), 100), "attention_mask": np.ones((1, PROMPT + 1), np.int64)}
        for each in self.session.get_inputs():
            if each.name not in arrays:
                arrays[each.name] = np.zeros((1, each.shape[1], 2 * PROMPT, each.shape[3]), np.float16)
            values[each.name] = onnxruntime.OrtValue.ortvalue_from_numpy(arrays[each.name], device, 0)
            self.binding.bind_ortvalue_input(each.name, values[each.name])
        logits, *presents = self.session.get_outputs()
        values["logits"] = onnxruntime.OrtValue.ortvalue_from_shape_and_type(
            [1, 1, logits.shape[2]], np.float16, device
        )
        self.binding.bind_ortvalue_output("logits", values["logits"])
        for each in presents:
            self.binding.bind_ortvalue_output(each.name, values[each.name.replace("present", "past_key_values")])
        self.values = values

    def milliseconds(self) -> float:
        return 1e3 * median_seconds(lambda: self.session.run_with_iobinding(self.binding), 100, 10)


def decoding(folder: Path, source: Path) -> None:
    output = folder / "dense" / "model.onnx"
    onnx_qmoe.rewrite(source, output, target="cuda", dense="int4", no_validate=True)
    entries = {"none": {}, "ep.cuda.fpa_intb_gemm=1": {"ep.cuda.fpa_intb_gemm": "1"}}
    rows = [[name, f"{Decoding(output, each).milliseconds():.2f}"] for name, each in entries.items()]
    show("Qwen3-30B-A3B's graph with --dense int4", [["session options", "ms a token"], *rows])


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
