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
from collections.abc import Iterator
from importlib import resources
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.common import COMMAND, gib, measure, show
from benchmarks.quality import LENGTH, evaluation_ids, texts
from benchmarks.throughput import gpu_bytes_reader
from onnx_qmoe.cupy_kernels.cuda.driver import find_driver
from onnx_qmoe.files.load import load
from onnx_qmoe.numerics.measures import kl_divergence, log_softmax
from onnx_qmoe.runtime.feeds import FeedMaker
from onnx_qmoe.runtime.tokenizer import find_tokenizer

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
        "mixed": resources.files("onnx_qmoe.calibration") / "builtin.txt",
    }
    kinds = {"same": evaluation_ids(folder)}
    for name, file in others.items():
        ids = list(find_tokenizer(folder).encode(file.read_text(encoding="utf-8")).ids)
        kinds[name] = np.array(ids[: 3 * LENGTH]).reshape(3, LENGTH)
    return kinds


def logits_of(model: Path, rows: np.ndarray) -> Iterator[np.ndarray]:
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    maker = FeedMaker(load(model).model, model.parent)
    for row in rows:
        yield session.run(["logits"], maker.make(row[None]))[0][0]


def quality(folder: Path, quantized: Path, cache: Path) -> dict[str, str]:
    kinds = sequences(folder)
    rows = np.concatenate(list(kinds.values()))
    files = [cache / f"float-{number}.npy" for number in range(len(rows))]
    if not files[-1].exists():
        for file, logits in zip(files, logits_of(folder / "model.onnx", rows), strict=True):
            np.save(file, log_softmax(logits))
    divergences, agreements = [], []
    for file, logits in zip(files, logits_of(quantized, rows), strict=True):
        expected = np.load(file)
        divergences.append(kl_divergence(expected, logits))
        agreements.append(expected.argmax(axis=1) == logits.argmax(axis=1))
    kl = dict(zip(kinds, np.split(np.array(divergences), np.cumsum([*map(len, kinds.values())])[:-1]), strict=True))
    figures = {f"KL, {name}": f"{each.mean():.4f}" for name, each in kl.items()}
    figures["same, past token 0"] = f"{kl['same'][:, 1:].mean():.4f}"
    figures["same, standard error"] = f"{kl['same'].std() / kl['same'].size ** 0.5:.4f}"
    return figures | {"same, top-1": f"{np.mean(agreements[: len(kinds['same'])]):.1%}"}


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
    parser.add_argument("--keep", type=Path, help="a folder that keeps the float model's logits for the next run")
    arguments = parser.parse_intermixed_args()
    table = []
    with tempfile.TemporaryDirectory() as name:
        cache, output = arguments.keep or Path(name), Path(name, "out")
        cache.mkdir(parents=True, exist_ok=True)
        (text := Path(name, "text.txt")).write_text("\n\n".join(kind[:40000] for kind in texts(0)), encoding="utf-8")
        for row in arguments.rows or ROWS:
            flags = [str(text) if flag == "TEXT" else flag for flag in ROWS[row]]
            if arguments.cost_only:
                figures = cost(arguments.folder, output, flags, on_gpu=find_driver() is not None)
            else:
                figures = cost(arguments.folder, output, [*flags, "--target", "cpu", "--device", "cpu"], on_gpu=False)
                figures |= quality(arguments.folder, output / "model.onnx", cache)
                figures |= {"KL, mixed": "-"} if row == "auto" else {}
            table.append({"": row} | figures)
            print(table[-1], flush=True)
            shutil.rmtree(output)
    show("Calibration", [list(table[0]), *(list(row.values()) for row in table)])


if __name__ == "__main__":
    main()
