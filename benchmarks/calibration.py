"""What calibration costs and gains, through the command line with its validation.

    python -m benchmarks.calibration EXPORT_FOLDER [ROW ...]    # a trained float32 export, with its tokenizer.json
    python -m benchmarks.calibration EXPORT_FOLDER --cost-only  # any export, on this machine's best device

KL is taken on three kinds of text. `same` is that of benchmarks.quality: of the calibration text's kinds, from other
topics. `legal` is Python's licence. `mixed` is the built-in text, which `auto` calibrates on and so is not judged on.
"""

from __future__ import annotations

import argparse
import json
import resource
import shutil
import sysconfig
import tempfile
from importlib import resources
from pathlib import Path

import numpy as np

import onnx_qmoe
from benchmarks.common import COMMAND, gib, measure, show
from benchmarks.quality import LENGTH, evaluation_ids, texts
from benchmarks.throughput import gpu_bytes_reader
from onnx_qmoe.cupy_kernels.cuda.driver import find_driver
from onnx_qmoe.execution.text import find_tokenizer

ROWS = {
    "none": [],
    "auto": ["--calibration", "auto"],
    "text": ["--calibration", "TEXT"],
    "text, pure int4": ["--calibration", "TEXT", "--layer-format", "*=int4"],
    "text, dense int4": ["--calibration", "TEXT", "--dense", "int4"],
}


def sequences(folder: Path) -> dict[str, np.ndarray]:
    others = {
        "legal": Path(sysconfig.get_path("stdlib"), "LICENSE.txt"),
        "mixed": resources.files("onnx_qmoe.execution") / "calibration.txt",
    }
    kinds = {"same": evaluation_ids(folder)}
    for name, file in others.items():
        ids = list(find_tokenizer(folder).encode(file.read_text(encoding="utf-8")).ids)
        kinds[name] = np.array(ids[: 3 * LENGTH]).reshape(3, LENGTH)
    return kinds


def quality(folder: Path, outputs: list[Path]) -> list[dict[str, str]]:
    rows: list[dict[str, str]] = [{} for _ in outputs]
    for kind, ids in sequences(folder).items():
        models = onnx_qmoe.evaluate(folder, outputs, inputs={"input_ids": ids}, provider="cpu").models
        for row, model in zip(rows, models, strict=True):
            row[f"KL, {kind}"] = f"{model.kl:.4f}"
            if kind == "same":
                row["past token 0"] = f"{model.kl_past_first_token:.4f}"
                row["standard error"], row["top-1"] = f"{model.kl_standard_error:.4f}", f"{model.top1:.1%}"
    return rows


def cost(folder: Path, output: Path, flags: list[str], on_gpu: bool) -> dict[str, str]:
    report = output.with_suffix(".json")
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [*COMMAND, "rewrite", folder, "-o", output, "--report", report, "--force", *flags]
    measured = measure(
        command, gpu_bytes_reader() if on_gpu else None, every=0.2
    )  # looking more often costs a tenth of a core
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(*(f"{seconds:6.1f} s  {line}" for seconds, line in measured.phases), sep="\n")
    found = json.loads(report.read_text(encoding="utf-8"))
    return {
        "s": f"{measured.seconds:.0f}",
        "CPU s": f"{after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime:.0f}",
        "private GiB": gib(measured.private),
        "resident GiB": gib(measured.resident),
        "GPU GiB": gib(measured.gpu),
        "MB": f"{found['bytes_after'] / 1e6:.0f}",
        "in int8": ", ".join(str(layer["index"]) for layer in found["layers"] if layer["format"] == "int8"),
        "verdict": found["validation"]["verdict"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"some of: {'; '.join(ROWS)}")
    parser.add_argument("--cost-only", action="store_true", help="measure no quality")
    arguments = parser.parse_intermixed_args()
    table = []
    with tempfile.TemporaryDirectory() as name:
        (text := Path(name, "text.txt")).write_text("\n\n".join(kind[:40000] for kind in texts(0)), encoding="utf-8")
        rows = arguments.rows or list(ROWS)
        outputs = [Path(name, f"out{number}") for number in range(len(rows))]
        for row, output in zip(rows, outputs, strict=True):
            flags = [str(text) if flag == "TEXT" else flag for flag in ROWS[row]]
            if arguments.cost_only:
                figures = cost(arguments.folder, output, flags, on_gpu=find_driver() is not None)
                shutil.rmtree(output)
            else:
                figures = cost(arguments.folder, output, [*flags, "--target", "cpu", "--device", "cpu"], on_gpu=False)
            table.append({"": row} | figures)
            print(table[-1], flush=True)
        if not arguments.cost_only:
            for entry, figures in zip(table, quality(arguments.folder, outputs), strict=True):
                entry |= figures | ({"KL, mixed": "-"} if entry[""] == "auto" else {})
    show("Calibration", [list(table[0]), *(list(row.values()) for row in table)])


if __name__ == "__main__":
    main()
