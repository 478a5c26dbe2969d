"""One sequence in onnxruntime-genai that is brought to each new prompt by reading as little as it can."""

from __future__ import annotations

import importlib
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime_genai as genai

from onnx_qmoe.genai import popularity
from onnx_qmoe.genai.config import GenaiConfig, token_ids
from onnx_qmoe.genai.resident import has_resident_graph, resident_name
from onnx_qmoe.genai.tuning import selected_provider
from onnx_qmoe.genai.worker import load_gpu_libraries
from onnx_qmoe.planning.offload import is_offload_option
from onnx_qmoe.targets import PROVIDERS

CHUNK = 1024  # tokens of a prompt that are read at once, which bounds their activations


def load(config: GenaiConfig, session_options: Mapping[str, str | int]) -> Any:
    """With any offload option, the graph that offloads stands in for the resident one, whose profile cannot be undone.

    That also suits a conversation: the resident graph stops for seconds at each new size of prompt, to choose kernels.
    """
    provider = PROVIDERS.get(selected_provider(config))
    if provider is not None and provider.plugin:
        library = importlib.import_module(provider.plugin).get_library_path()
        genai.register_execution_provider_library(provider.runtime_name, library)
    elif provider is not None and provider.needs_device:
        load_gpu_libraries()
    settings = genai.Config(os.fspath(config.folder))
    decoder, options = config.file(config.decoder), dict(session_options)
    if decoder and has_resident_graph(config) and any(map(is_offload_option, options)):
        graph = decoder.read_bytes()  # which has to outlive the loading
        settings.add_model_data(resident_name(config), graph)
        if popular := config.decoder["session_options"].get(popularity.KEY):  # bytes have no folder to look in
            options[popularity.KEY] = os.fspath(decoder.parent / popular)
    settings.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
    return genai.Model(settings)


class Conversation:
    def __init__(self, model: Any, config: GenaiConfig, search: Mapping[str, Any]) -> None:
        self._model, self._settings = model, genai.GeneratorParams(model)
        self._settings.set_search_options(**search, batch_size=1, num_beams=1, num_return_sequences=1)
        self._limit = search["max_length"]
        # Keys and values go back to any token, and a recurrent state only to a snapshot.
        self._is_recurrent = any(word in json.dumps(config.decoder) for word in ("conv", "recurrent"))
        self._stops = token_ids(config.model.get("eos_token_id"))
        self._generator: Any = None
        self._snapshot = 0
        self._is_behind = False  # whether its last token has not gone through the model

    @property
    def is_full(self) -> bool:
        return self._generator.token_count() >= self._limit

    def read(self, tokens: Sequence[int], settled: int, is_stopped: Callable[[], bool]) -> int:
        """Makes these the sequence, and returns how many had to be read. Later prompts share the `settled` first."""
        start = self._go_back(tokens)
        ends = {*range(start + CHUNK, len(tokens), CHUNK), len(tokens)}
        if self._is_recurrent and start < settled < len(tokens):
            ends.add(settled)
        position = start
        for end in sorted(ends):
            if is_stopped():
                break
            self._generator.append_tokens(np.array(tokens[position:end], np.int32))
            position = end
            if self._is_recurrent and end == settled:
                self._generator.snapshot_state()
                self._snapshot = end
        return position - start

    def _go_back(self, tokens: Sequence[int]) -> int:
        """Cuts the sequence to what it shares with the tokens, or starts a new one. Returns its length."""
        generator = self._generator
        if generator is not None and not self.is_full:
            if self._is_behind:  # appending would pass over that token
                generator.get_logits()
            seen = generator.get_sequence(0).tolist()
            shared = len(os.path.commonprefix([seen, list(tokens[:-1])]))  # noqa: RUF071, since these are no paths
            if self._is_recurrent and shared < len(seen):
                shared = self._snapshot if self._snapshot <= shared else 0
            if shared and _rewinds(generator, shared):
                self._is_behind = False
                return shared
        self._generator = generator = None  # two caches may not fit
        self._generator, self._snapshot, self._is_behind = genai.Generator(self._model, self._settings), 0, False
        return 0

    def answer(self) -> Iterator[int]:
        """Yields tokens until a stop token, which it leaves out, or until the context is full."""
        generator = self._generator
        while not self.is_full:
            generator.generate_next_token()
            self._is_behind = not generator.is_done()
            token = int(generator.get_next_tokens()[0])
            if token in self._stops:
                return
            yield token


def _rewinds(generator: Any, length: int) -> bool:
    try:
        generator.rewind_to(length)
    except RuntimeError:  # some caches cannot
        return False
    return True
