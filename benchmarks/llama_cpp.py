"""The whole model beside llama.cpp, on the same tokens: bytes, KL from the float32 export, and speed on this CPU.

    python -m benchmarks.llama_cpp EXPORT_FOLDER MODEL.f16.gguf LLAMA_BIN WORK_FOLDER [ROW ...]

LLAMA_BIN holds llama-quantize, llama-imatrix and llama-bench. The logits come from llama-cpp-python, on that same
build if LLAMA_CPP_LIB_PATH names it. WORK_FOLDER keeps the models and figures, so that a later run adds to them.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import statistics
import subprocess
import sysconfig
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime

import onnx_qmoe
from benchmarks.common import COMMAND, show
from benchmarks.quality import texts
from onnx_qmoe.checks.evaluation.speed import DECODED, PROMPT
from onnx_qmoe.execution.feeds import FeedMaker
from onnx_qmoe.execution.metrics import kl_divergence, log_softmax
from onnx_qmoe.execution.text import built_in_text, find_tokenizer
from onnx_qmoe.io.load import load
from onnx_qmoe.machine import thread_count

LENGTH, SPEED_ROUNDS = 384, 3
CALIBRATION_CHARACTERS = 16000  # of each kind: about 12,000 tokens in all


@dataclasses.dataclass(frozen=True)
class Row:
    """One of llama.cpp's types, or our flags with the size of one."""

    kind: str
    with_text: bool = False
    flags: tuple[str, ...] | None = None


AUTO = ("--dense", "auto")
ROWS = {
    "Q4_K_M": Row("Q4_K_M"),
    "Q4_K_M, text": Row("Q4_K_M", with_text=True),
    "IQ4_XS, text": Row("IQ4_XS", with_text=True),
    "ours": Row("", flags=AUTO),
    "ours at Q4_K_M": Row("Q4_K_M", flags=AUTO),
    "ours at Q4_K_M, auto": Row("Q4_K_M", flags=(*AUTO, "--calibration", "auto")),
    "ours at Q4_K_M, text": Row("Q4_K_M", with_text=True, flags=AUTO),
    "ours at IQ4_XS, text": Row("IQ4_XS", with_text=True, flags=AUTO),
}


def sequences(export: Path) -> dict[str, np.ndarray]:
    """`same` is of the calibration's kinds, from other topics. `other` is eval's text, and `legal` Python's licence."""
    tokenizer = find_tokenizer(export)

    def rows(text: str, count: int) -> np.ndarray:
        ids = tokenizer.encode(text).ids
        return np.array([ids[first : first + LENGTH] for first in np.linspace(0, len(ids) - LENGTH, count, dtype=int)])

    return {
        "same": np.concatenate([rows(text[len(text) // 4 : -len(text) // 4], 2) for text in texts(1)]),
        "other": rows(built_in_text("comparison"), 6),
        "legal": rows(Path(sysconfig.get_path("stdlib"), "LICENSE.txt").read_text(encoding="utf-8"), 3),
    }


def onnx_logits(folder: Path, rows: np.ndarray) -> Iterator[np.ndarray]:
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(folder / "model.onnx", options, providers=["CPUExecutionProvider"])
    maker = FeedMaker(load(folder / "model.onnx").model, folder)
    for row in rows:
        yield session.run(["logits"], maker.make(row[None]))[0][0]


def gguf_logits(file: Path, rows: np.ndarray) -> Iterator[np.ndarray]:
    from llama_cpp import Llama

    threads = {"n_threads": thread_count(), "n_threads_batch": thread_count()}
    model = Llama(str(file), n_ctx=LENGTH, logits_all=True, verbose=False, **threads)
    for row in rows:
        model.reset()
        model.eval(row.tolist())
        yield model.scores[: len(row)]


@dataclasses.dataclass
class Bench:
    export: Path
    gguf: Path
    tools: Path
    work: Path

    def __post_init__(self) -> None:
        self.work.mkdir(parents=True, exist_ok=True)
        self.kinds, self.text = sequences(self.export), self.work / "calibration.txt"
        self.rows = np.concatenate(list(self.kinds.values()))
        self.text.write_text("\n\n".join(kind[:CALIBRATION_CHARACTERS] for kind in texts(0)), encoding="utf-8")
        self.references = [self.work / f"float-{zlib.crc32(row.tobytes()):08x}.npy" for row in self.rows]
        if missing := [number for number, file in enumerate(self.references) if not file.exists()]:
            for number, logits in zip(missing, onnx_logits(self.export, self.rows[missing]), strict=True):
                np.save(self.references[number], log_softmax(logits))

    def tool(self, name: str, *arguments: object) -> str:
        return subprocess.run(
            [self.tools / name, *map(str, arguments)], check=True, capture_output=True
        ).stdout.decode()

    def path(self, name: str) -> Path:
        return self.work / name.replace(",", "").replace(" ", "-")

    def make(self, name: str) -> None:
        row, output, matrix = ROWS[name], self.path(name), self.work / "imatrix.gguf"
        if row.flags is not None:
            flags = [*row.flags, *(["--calibration", self.text] if row.with_text else [])]
            if row.kind:
                peer = self.figures(f"{row.kind}, text" if row.with_text else row.kind)
                flags += ["--max-size", str(peer["bytes"])]
            subprocess.run(
                [*COMMAND, "rewrite", self.export, "-o", output, "--target", "cpu", "--force", *flags], check=True
            )
            return
        if row.with_text and not matrix.exists():
            self.tool("llama-imatrix", "-m", self.gguf, "-f", self.text, "-o", matrix, "-t", thread_count())
        self.tool("llama-quantize", *(["--imatrix", matrix] if row.with_text else []), self.gguf, output, row.kind)

    def quality(self, output: Path) -> dict[str, float]:
        logits = onnx_logits(output, self.rows) if output.is_dir() else gguf_logits(output, self.rows)
        divergences, agreements = [], []
        for file, got in zip(self.references, logits, strict=True):
            expected = np.load(file)
            divergences.append(kl_divergence(expected, log_softmax(got)))
            agreements.append(expected.argmax(axis=1) == got.argmax(axis=1))
        kl = np.array(divergences, np.float64)
        by_kind = np.split(kl, np.cumsum([len(rows) for rows in self.kinds.values()])[:-1])
        figures = {kind: each.mean() for kind, each in zip(self.kinds, by_kind, strict=True)}
        return figures | {"all": kl.mean(), "past token 0": kl[:, 1:].mean(), "top-1": float(np.mean(agreements))}

    def figures(self, name: str) -> dict[str, float]:
        output = self.path(name)
        kept = output.with_suffix(".json")
        if not kept.exists():
            started = time.perf_counter()
            self.make(name)
            seconds = time.perf_counter() - started
            nbytes = sum(file.stat().st_size for file in (output.iterdir() if output.is_dir() else [output]))
            kept.write_text(json.dumps({"bytes": nbytes, "seconds": seconds} | self.quality(output)))
        return json.loads(kept.read_text())

    def speed(self, output: Path) -> tuple[float, float]:
        """Tokens a second for a prompt, and for the tokens after it."""
        if output.is_dir():
            [found] = onnx_qmoe.evaluate(output, output, inputs={"input_ids": self.rows[:1]}, max_memory="8GiB").models
            return found.prefill_tokens_per_second, found.decode_tokens_per_second
        common = "-m", output, "-t", thread_count(), "-r", 3, "-o", "json"
        tests = ("-p", PROMPT, "-n", 0), ("-p", 0, "-n", DECODED, "-d", PROMPT)
        prefill, decode = (json.loads(self.tool("llama-bench", *common, *test))[0]["avg_ts"] for test in tests)
        return prefill, decode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("export", "gguf", "tools", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"some of: {'; '.join(ROWS)}")
    parser.add_argument("--no-speed", action="store_true")
    arguments = parser.parse_intermixed_args()
    bench = Bench(arguments.export, arguments.gguf, arguments.tools, arguments.work)
    table, kinds = {}, ["all", *bench.kinds, "past token 0"]
    for name in arguments.rows or ROWS:
        found = bench.figures(name)
        table[name] = [name, f"{found['bytes'] / 1e6:.1f}", *(f"{found[kind]:.4f}" for kind in kinds)]
        table[name] += [f"{found['top-1']:.1%}", f"{found['seconds']:.0f}"]
        print(*table[name], sep=" | ", flush=True)
    header = ["", "MB", *(f"KL, {kind}" for kind in kinds), "top-1", "made in, s"]
    if not arguments.no_speed:  # the models take turns, since a machine's pace drifts
        rounds = [{name: bench.speed(bench.path(name)) for name in table} for _ in range(SPEED_ROUNDS)]
        header += ["prefill, tokens/s", "decode, tokens/s"]
        for name, row in table.items():
            row += [f"{statistics.median(each[name][which] for each in rounds):.0f}" for which in (0, 1)]
    show(f"KL in nats a token on {len(bench.rows)} x {LENGTH} tokens", [header, *table.values()])


if __name__ == "__main__":
    main()
