"""What mobius leaves out of genai_config.json, or sets to more than a machine has."""

from __future__ import annotations

import numpy as np

from onnx_qmoe.exporting.checkpoint import Checkpoint
from onnx_qmoe.genai.config import GenaiConfig
from onnx_qmoe.targets.target import Export
from onnx_qmoe.text import size

_CACHE_BYTES, _LEAST_LENGTH = 1 << 30, 4096


def _listed(ids: object) -> list[int]:
    return [each for each in (ids if isinstance(ids, list) else [ids]) if isinstance(each, int)]


def add_stop_tokens(config: GenaiConfig, checkpoint: Checkpoint) -> None:
    """A chat model's end of turn is often in generation_config.json alone."""
    own = _listed(config.model.get("eos_token_id"))
    wanted = _listed(checkpoint.read("generation_config.json").get("eos_token_id"))
    usable = [each for each in dict.fromkeys(own + wanted) if 0 <= each < config.model["vocab_size"]]
    if usable != own:
        config.put(config.model, "eos_token_id", usable, "model", "the tokens that end an answer")


def limit_length(config: GenaiConfig, how: Export) -> None:
    """A shared cache is allocated at once, for max_length tokens."""
    decoder, length = config.decoder, config.search["max_length"]
    values = 2 * decoder["num_hidden_layers"] * decoder["num_key_value_heads"] * decoder["head_size"]
    bytes_a_token = values * np.dtype(how.dtype).itemsize
    fitting = max(_LEAST_LENGTH, _CACHE_BYTES // bytes_a_token // _LEAST_LENGTH * _LEAST_LENGTH)
    if config.search.get("past_present_share_buffer") and fitting < length:
        config.put_search(
            "max_length", fitting, f"or each generator would start by taking {size(length * bytes_a_token)}"
        )


def limit_context(config: GenaiConfig, longest: int | None) -> None:
    if longest is not None and longest < config.model["context_length"]:
        config.put(config.model, "context_length", longest, "model", "since mobius leaves out the sliding window")
        config.put_search("max_length", min(longest, config.search["max_length"]))
