"""Tokens a second in onnxruntime-genai and in llama-bench, measured alike.

Both start each round from a cache of DEPTH tokens, feed random tokens, fetch the logits, and leave out a first round.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime_genai as genai

from benchmarks.common import measure
from benchmarks.throughput import gpu_bytes_reader
from onnx_qmoe.genai.config import GenaiConfig

DEPTH, DECODED, PROMPT, ROUNDS = 256, 64, 1024, 2
_CAPTURING = 3  # steps
HEADER = [f"Prefill of {PROMPT}", "Decode"]


class Speeds(NamedTuple):
    prefill: int
    decode: int


class Feeder:
    """Feeds a model sequences of random tokens."""

    def __init__(self, model: Any, config: GenaiConfig, length: int) -> None:
        self._model, self._settings = model, genai.GeneratorParams(model)
        self._settings.set_search_options(max_length=length)
        self._random, self._vocabulary = np.random.default_rng(0), config.model["vocab_size"]
        self._generator: Any = None

    def start(self, depth: int = DEPTH) -> None:
        """Begins a sequence. Its last tokens go in one by one, since the first such steps capture the CUDA graph."""
        self._generator = None  # two caches may not fit
        self._generator = genai.Generator(self._model, self._settings)
        self.seconds(1, depth - _CAPTURING)
        self.seconds(_CAPTURING, 1)

    def seconds(self, steps: int, tokens: int) -> float:
        ids = self._random.integers(10, self._vocabulary - 1, (steps, tokens), np.int32)  # past the special ones
        started = time.perf_counter()
        for step in ids:
            self._generator.append_tokens(step)
            self._generator.get_logits()
        return time.perf_counter() - started

    def _generating(self) -> float:
        self._generator.generate_next_token()  # from logits that are there already
        started = time.perf_counter()
        for _ in range(DECODED):
            self._generator.generate_next_token()
            self._generator.get_next_tokens()
        return time.perf_counter() - started

    def _pace(self, tokens: int, seconds: Callable[[], float]) -> int:
        times = []
        for _ in range(1 + ROUNDS):
            self.start()
            times.append(seconds())
        return round(ROUNDS * tokens / sum(times[1:]))

    def speeds(self) -> Speeds:
        prefill = self._pace(PROMPT, lambda: self.seconds(1, PROMPT))
        return Speeds(prefill, self._pace(DECODED, lambda: self.seconds(DECODED, 1)))

    def generation(self) -> int:
        """The pace of its own greedy answer, whose logits stay on the GPU. Fair only where every expert is there."""
        return self._pace(DECODED, self._generating)


def llama_bench(binary: Path, gguf: Path, *flags: object) -> tuple[list[int], int]:
    """Returns the pace of each test, and the most that it took of the GPU. Pinned weights stream faster than mapped."""
    usual = ["-ngl", 99, "-fa", "on", "-lm", "none", "-ub", PROMPT, "-p", PROMPT, "-d", DEPTH, "-o", "jsonl"]
    run = measure([binary, "-m", gguf, *usual, *flags], gpu_bytes_reader(), every=0.05)
    return [round(json.loads(line)["avg_ts"]) for _, line in run.phases if line.startswith("{")], run.gpu


def llama_speeds(binary: Path, gguf: Path, *flags: object) -> tuple[Speeds, int]:
    paces, gpu_bytes = llama_bench(binary, gguf, "-n", DECODED, "-r", ROUNDS, *flags)
    return Speeds(*paces), gpu_bytes
