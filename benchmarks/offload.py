"""A `cuda` folder on cards of several sizes: its speed in onnxruntime-genai, and what it really takes of the GPU.

    python -m benchmarks.offload FOLDER CARD [CARD ...] [--option KEY=VALUE]

A card is `all`, a size for `--gpu-memory` such as `8GiB`, or `8GiB-free`: the folder as it is, on a GPU of which the
rest is taken. Each runs in a process of its own, with a prompt as long as the context allows.
"""

from __future__ import annotations

import argparse
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import cupy
import numpy as np

from benchmarks.common import gib, show
from onnx_qmoe.genai.config import GenaiConfig
from onnx_qmoe.genai.tuning import use_in
from onnx_qmoe.planning.offload import plan_offload
from onnx_qmoe.planning.settings import size_option
from onnx_qmoe.targets import TARGETS

DEPTH, DECODED, PROMPT = 256, 96, 1024


def free_bytes() -> int:
    return cupy.cuda.runtime.memGetInfo()[0]


def measured(folder: Path, options: dict[str, str]) -> tuple[float, float, float, int]:
    """Returns the seconds to load, tokens a second for a prompt and for decoding, and the GPU's least free bytes."""
    import onnxruntime_genai as genai

    from onnx_qmoe.genai.conversation import load

    config, started = GenaiConfig(folder), time.perf_counter()
    model, length = load(config, options), config.search["max_length"]
    loading, free = time.perf_counter() - started, []
    tokens = np.random.default_rng(0).integers(10, config.model["vocab_size"] - 1, length).astype(np.int32)

    def seconds(prompt: int, count: int) -> np.ndarray:
        settings = genai.GeneratorParams(model)
        settings.set_search_options(min_length=length, do_sample=True, top_k=50, temperature=1.0, random_seed=0)
        generator, times = genai.Generator(model, settings), [time.perf_counter()]
        generator.append_tokens(tokens[:prompt])
        for _ in range(count):
            generator.generate_next_token()
            generator.get_next_tokens()
            times.append(time.perf_counter())
        free.append(free_bytes())
        return np.diff(times)

    decode = statistics.median(seconds(DEPTH, DECODED)[1:])
    prefill = min(seconds(PROMPT, 1)[0] for _ in range(2))
    seconds(length - 8, 4)
    return loading, PROMPT / prefill, 1 / decode, min(free)


def row(folder: Path, card: str, extra: dict[str, str]) -> list[object]:
    config, options, ballast = GenaiConfig(folder), {}, None
    if card.endswith("-free"):
        ballast = cupy.cuda.Memory(free_bytes() - size_option("card", card.removesuffix("-free")))
    elif card != "all":
        use = use_in(config, None, size_option("card", card))
        options = plan_offload(config.models["decoder"].model, TARGETS["cuda"], use).session_options
    before = free_bytes()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        loading, prefill, decode, free = process.submit(measured, folder, options | extra).result()
    del ballast
    return [card, round(loading), round(prefill), round(decode), gib(before - free)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.offload", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cards", nargs="+", metavar="CARD")
    parser.add_argument("--option", action="append", default=[], metavar="KEY=VALUE", help="A session option.")
    arguments = parser.parse_args()
    extra = dict(option.split("=", 1) for option in arguments.option)
    header = ["Card", "Load, s", f"Prefill of {PROMPT}", f"Decode after {DEPTH}", "GPU, GiB"]
    show("Tokens a second", [header, *(row(arguments.folder, card, extra) for card in arguments.cards)])


if __name__ == "__main__":
    main()
