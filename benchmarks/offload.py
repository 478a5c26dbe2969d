"""A `cuda` folder on cards of several sizes, beside llama.cpp: their speeds, and what they really take of the GPU.

    python -m benchmarks.offload WORK CARD [CARD ...] [--routing NAME] [--llama-bench BINARY] [--option KEY=VALUE]

WORK is where `benchmarks.convert qwen` has left its models. A card is `all`, a size for `--gpu-memory` such as `8GiB`,
or `8GiB-free`: the folder as it is, on a GPU of which the rest is taken. Each runs as `chat` would, in a process of its
own, and ends with a prompt as long as the context. llama.cpp gets as many threads, and the fewest `--n-cpu-moe` layers
that fit with the same context. This takes the gguf package.
"""

from __future__ import annotations

import argparse
import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import cupy

from benchmarks import answering, routing
from benchmarks.answering import DEPTH, PROMPT, Feeder, Speeds, llama_speeds
from benchmarks.common import gib, show
from benchmarks.drawn_gguf import LAYER_BYTES, reroute_gguf
from benchmarks.throughput import leaving_free
from onnx_qmoe.genai.config import GenaiConfig
from onnx_qmoe.genai.conversation import load
from onnx_qmoe.genai.hosting import expert_threads, offload_options
from onnx_qmoe.genai.tuning import use_in
from onnx_qmoe.planning.offload import plan_offload
from onnx_qmoe.planning.settings import size_option
from onnx_qmoe.targets import TARGETS

CUDA = TARGETS["cuda"]


def free_bytes() -> int:
    return cupy.cuda.runtime.memGetInfo()[0]


def measured(folder: Path, card: int | None, extra: dict[str, str]) -> tuple[Speeds, int]:
    """Returns the speeds, and the GPU's free bytes at the end."""
    config = GenaiConfig(folder)
    length = config.search["max_length"]
    feeder = Feeder(load(config, offload_options(config, CUDA, None, card) | extra), config, length)
    speeds = feeder.speeds()
    feeder.start(length - 1)
    return speeds, free_bytes()


def room_on(card: str) -> int:
    return free_bytes() if card == "all" else size_option("card", card.removesuffix("-free"))


def ours(folder: Path, card: str, extra: dict[str, str]) -> list[object]:
    is_taken = card.endswith("-free")
    limit = None if is_taken or card == "all" else room_on(card)
    with (
        leaving_free(room_on(card) if is_taken else None),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        before = free_bytes()
        speeds, free = process.submit(measured, folder, limit, extra).result()
    return ["Ours", *speeds, gib(before - free)]


class LlamaCpp:
    """llama-bench allocates a cache only for its tests, so the rest of our context's is added to what it takes."""

    def __init__(self, binary: Path, gguf: Path, config: GenaiConfig) -> None:
        plan = plan_offload(config.models["decoder"].model, CUDA, use_in(config, None, None))
        self._bench = (binary, gguf, "-t", expert_threads())
        self._rest_of_cache = plan.cache_bytes * (plan.context - DEPTH - PROMPT) // plan.context
        self._whole = self._run(0)

    def _run(self, on_the_cpu: int) -> tuple[Speeds, int]:
        speeds, taken = llama_speeds(*self._bench, "-ncmoe", on_the_cpu)
        return speeds, taken + self._rest_of_cache

    def row(self, card: str) -> list[object]:
        on_the_cpu = max(0, math.ceil((self._whole[1] - room_on(card)) / LAYER_BYTES))
        speeds, taken = self._run(on_the_cpu) if on_the_cpu else self._whole
        return [f"llama.cpp -ncmoe {on_the_cpu}", *speeds, gib(taken)]


def show_row(cells: list[object]) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.offload", description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("cards", nargs="+", metavar="CARD")
    parser.add_argument("--routing", action="append", choices=routing.ROUTINGS, help="Default: each in turn.")
    parser.add_argument("--llama-bench", type=Path)
    parser.add_argument("--option", action="append", default=[], metavar="KEY=VALUE", help="A session option.")
    arguments = parser.parse_args()
    folder, gguf, peer = arguments.work / "qwen-whole.folder", arguments.work / "qwen-whole.gguf", None
    extra = dict(option.split("=", 1) for option in arguments.option)
    if arguments.llama_bench:
        peer = LlamaCpp(arguments.llama_bench, gguf, GenaiConfig(folder))
    show("Tokens a second", [["Routing", "Card", "", *answering.HEADER, "GPU, GiB"]])
    for name in arguments.routing or routing.ROUTINGS:
        routing.reroute(folder, routing.ROUTINGS[name])
        if peer:
            reroute_gguf(gguf, routing.ROUTINGS[name])
        for card in arguments.cards:
            show_row([name, card, *ours(folder, card, extra)])
            if peer:
                show_row([name, card, *peer.row(card)])


if __name__ == "__main__":
    main()
