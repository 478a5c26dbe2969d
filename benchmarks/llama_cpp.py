"""`convert` beside llama.cpp at each of its sizes, on the same tokens: bytes, KL from float32, and speed on this CPU.

    python -m benchmarks.llama_cpp CHECKPOINT LLAMA_SOURCE LLAMA_BIN WORK [ROW ...] [--picture FILE.svg]

LLAMA_BIN holds llama-quantize, llama-imatrix and llama-bench. The logits come from llama-cpp-python, on that same
build if LLAMA_CPP_LIB_PATH names it. WORK keeps the models and figures, so that a later run adds to them.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import statistics
import subprocess
import sys
import sysconfig
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.answering import Feeder
from benchmarks.common import COMMAND, show
from benchmarks.quality import texts
from onnx_qmoe.execution.feeds import FeedMaker
from onnx_qmoe.execution.metrics import kl_divergence, log_softmax
from onnx_qmoe.execution.text import TokenizedText, built_in_text, find_tokenizer
from onnx_qmoe.genai import conversation
from onnx_qmoe.genai.config import GenaiConfig
from onnx_qmoe.genai.hosting import cpu_options, decoder_threads
from onnx_qmoe.io.load import load, serialize
from onnx_qmoe.machine import thread_count
from onnx_qmoe.ops.last_token import restore_every_token

LENGTH, WARMING, PROMPT, DECODED, SPEED_ROUNDS = 384, 8, 256, 48, 2
PYTHON_CHARACTERS = 16000  # of each kind: about 12,000 tokens in all
BUILT_IN_SEQUENCES = 256, 48  # the length and the number of those that `convert` takes for Granite
SIZES = ("IQ2_M", "IQ3_XXS", "Q3_K_M", "IQ4_XS", "Q4_K_M", "Q5_K_M")


@dataclasses.dataclass(frozen=True)
class Row:
    """One of llama.cpp's types, or our flags with the size of one."""

    kind: str | None
    text: str | None  # that calibrates it
    flags: tuple[str, ...] | None = None


ROWS = {
    **{kind: Row(kind, "python") for kind in SIZES},
    **{f"ours at {kind}": Row(kind, "python", ("--effort", "best", "--no-validate")) for kind in SIZES},
    "Q4_K_M, built-in text": Row("Q4_K_M", "built-in"),
    "ours, no flags": Row(None, None, ()),
    "ours, fast": Row(None, None, ("--effort", "fast")),
}


def sequences(checkpoint: Path) -> dict[str, np.ndarray]:
    """`python` is of the calibration's kinds, from other topics. `mixed` is eval's text, and `legal` a licence."""
    tokenizer = find_tokenizer(checkpoint)

    def rows(text: str, count: int) -> np.ndarray:
        return TokenizedText([], tokenizer.encode(text).ids).spread(LENGTH, count)

    return {
        "python": np.concatenate([rows(text[len(text) // 4 :], 1) for text in texts(1)]),
        "mixed": rows(built_in_text("comparison"), 6),
        "legal": rows(Path(sysconfig.get_path("stdlib"), "LICENSE.txt").read_text(encoding="utf-8"), 3),
    }


def calibration_text(name: str, checkpoint: Path) -> str:
    if name == "python":
        return "\n\n".join(kind[:PYTHON_CHARACTERS] for kind in texts(0))
    tokenizer = find_tokenizer(checkpoint)
    rows = TokenizedText([], tokenizer.encode(built_in_text("calibration")).ids).spread(*BUILT_IN_SEQUENCES)
    return "\n\n".join(tokenizer.decode(row.tolist()) for row in rows)


def float_logits(checkpoint: Path, rows: np.ndarray) -> Iterator[np.ndarray]:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    with torch.no_grad():
        for row in rows:
            yield model(torch.tensor(row[None])).logits[0].numpy()


def onnx_logits(folder: Path, rows: np.ndarray) -> Iterator[np.ndarray]:
    model, options = load(folder / "model.onnx").model, onnxruntime.SessionOptions()
    restore_every_token(model)
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder.absolute()))
    graph = serialize(model).SerializeToString()
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    maker = FeedMaker(model, folder)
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


def genai_speed(folder: Path) -> tuple[float, float]:
    """It runs as `chat` would."""
    config = GenaiConfig(folder)
    feeder = Feeder(conversation.load(config, cpu_options(config)), config, 2 * PROMPT)
    feeder.start(WARMING)
    return PROMPT / feeder.seconds(1, PROMPT), DECODED / feeder.seconds(DECODED, 1)


@dataclasses.dataclass
class Bench:
    checkpoint: Path
    source: Path
    tools: Path
    work: Path

    def __post_init__(self) -> None:
        self.work.mkdir(parents=True, exist_ok=True)
        self.kinds = sequences(self.checkpoint)
        self.rows = np.concatenate(list(self.kinds.values()))
        self.references = [self.work / f"float-{zlib.crc32(row.tobytes()):08x}.npy" for row in self.rows]
        if not all(file.exists() for file in self.references):
            for file, logits in zip(self.references, float_logits(self.checkpoint, self.rows), strict=True):
                np.save(file, log_softmax(logits))

    def made(self, output: Path, *command: object) -> float:
        """Runs a command unless its output is there, and returns the seconds that it took."""
        kept = output.with_name(f"{output.name}.seconds")
        if not kept.exists():
            started = time.perf_counter()
            with output.with_name(f"{output.name}.log").open("wb") as log:
                subprocess.run(list(map(str, command)), check=True, stdout=log, stderr=log)
            kept.write_text(str(time.perf_counter() - started))
        return float(kept.read_text())

    def path(self, name: str) -> Path:
        return self.work / name.replace(",", "").replace(" ", "-")

    def text(self, name: str) -> Path:
        file = self.work / f"{name}.txt"
        file.write_text(calibration_text(name, self.checkpoint), encoding="utf-8")
        return file

    def make(self, name: str) -> float:
        """Returns the seconds from the checkpoint to the row's model."""
        row, output = ROWS[name], self.path(name)
        if row.flags is not None:
            flags = list(row.flags)
            if row.kind:
                flags += ["--calibration", self.text(row.text), "--max-size", self.figures(row.kind)["bytes"]]
            return self.made(output, *COMMAND, "convert", self.checkpoint, "-o", output, "--force", *flags)
        whole, matrix, threads = self.work / "f16.gguf", self.work / f"{row.text}.gguf", thread_count()
        converter = sys.executable, self.source / "convert_hf_to_gguf.py", self.checkpoint
        measurer = self.tools / "llama-imatrix", "-m", whole, "-t", threads, "--no-ppl"
        return (
            self.made(whole, *converter, "--outtype", "f16", "--outfile", whole)
            + self.made(matrix, *measurer, "-f", self.text(row.text), "-o", matrix)
            + self.made(output, self.tools / "llama-quantize", "--imatrix", matrix, whole, output, row.kind, threads)
        )

    def quality(self, output: Path) -> dict[str, float]:
        logits = onnx_logits(output, self.rows) if output.is_dir() else gguf_logits(output, self.rows)
        pairs = zip(self.references, logits, strict=True)
        kl = np.array([kl_divergence(np.load(file), log_softmax(got)) for file, got in pairs], np.float64)
        by_kind = np.split(kl, np.cumsum([len(rows) for rows in self.kinds.values()])[:-1])
        figures = {kind: each.mean() for kind, each in zip(self.kinds, by_kind, strict=True)}
        others = np.concatenate(by_kind[1:])
        return figures | {"other kinds": others.mean(), "past token 0": others[:, 1:].mean()}

    def figures(self, name: str) -> dict[str, float]:
        output = self.path(name)
        kept = output.with_suffix(".json")
        if not kept.exists():
            seconds = self.make(name)
            nbytes = sum(file.stat().st_size for file in (output.iterdir() if output.is_dir() else [output]))
            kept.write_text(json.dumps({"bytes": nbytes, "seconds": seconds} | self.quality(output)))
        return json.loads(kept.read_text())

    def speed(self, output: Path) -> tuple[float, float]:
        """Tokens a second for a prompt, and for the tokens after it."""
        if output.is_dir():
            return genai_speed(output)
        common = self.tools / "llama-bench", "-m", output, "-t", decoder_threads(), "-r", 1, "-o", "json"
        tests = ("-p", PROMPT, "-n", 0), ("-p", 0, "-n", DECODED, "-d", PROMPT)
        prefill, decode = (json.loads(subprocess.check_output(list(map(str, common + test)))) for test in tests)
        return prefill[0]["avg_ts"], decode[0]["avg_ts"]


def draw(bench: Bench, file: Path) -> None:
    from matplotlib import pyplot, ticker

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(7, 4), layout="constrained")
    curves = {"llama.cpp, with an importance matrix": "{}", "onnx-qmoe --effort best": "ours at {}"}
    for (label, name), colour in zip(curves.items(), ("#777777", "#0b62c4"), strict=True):
        found = [bench.figures(name.format(kind)) for kind in SIZES]
        points = [(each["bytes"] / 1e6, each["other kinds"]) for each in found]
        axes.plot(*zip(*points, strict=True), "o-", color=colour, label=label)
    for kind in SIZES:
        theirs, ours = bench.figures(kind), bench.figures(f"ours at {kind}")["other kinds"]
        ratio, place = ours / theirs["other kinds"], (theirs["bytes"] / 1e6, max(ours, theirs["other kinds"]))
        colour = "#b3261e" if ratio > 1 else "black"
        axes.annotate(f"{kind}\n{ratio:.2f}", place, (4, 4), textcoords="offset points", fontsize=9, color=colour)
    axes.set(xlabel="MB", ylabel="KL from float32 (lower is better)", yscale="log")
    axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.margins(0.12)
    axes.grid(alpha=0.3)
    axes.legend(title="Labels: our KL over theirs", alignment="left")
    figure.savefig(file, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("checkpoint", "source", "tools", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"some of: {'; '.join(ROWS)}")
    parser.add_argument("--no-speed", action="store_true")
    parser.add_argument("--picture", type=Path, help="Draw the curve there. It needs matplotlib.")
    arguments = parser.parse_intermixed_args()
    bench = Bench(arguments.checkpoint, arguments.source, arguments.tools, arguments.work)
    table, kinds = {}, ["other kinds", "past token 0", *bench.kinds]
    for name in arguments.rows or ROWS:
        found = bench.figures(name)
        table[name] = [name, f"{found['bytes'] / 1e6:.1f}", *(f"{found[kind]:.4f}" for kind in kinds)]
        table[name].append(f"{found['seconds']:.0f}")
        print(*table[name], sep=" | ", flush=True)
    header = ["", "MB", *(f"KL, {kind}" for kind in kinds), "made in, s"]
    if not arguments.no_speed:  # the models take turns, since a machine's pace drifts
        rounds = [{name: bench.speed(bench.path(name)) for name in table} for _ in range(SPEED_ROUNDS)]
        header += ["prefill, tokens/s", "decode, tokens/s"]
        for name, row in table.items():
            row += [f"{statistics.median(each[name][which] for each in rounds):.0f}" for which in (0, 1)]
    show(f"KL in nats a token on {len(bench.rows)} x {LENGTH} tokens", [header, *table.values()])
    if arguments.picture:
        draw(bench, arguments.picture)


if __name__ == "__main__":
    main()
