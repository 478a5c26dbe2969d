"""How a checkpoint starts, pads, stops and samples, in onnxruntime-genai's words."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from onnx_qmoe.exporting.checkpoint import CONFIG, GENERATION, Checkpoint
from onnx_qmoe.genai.config import token_ids
from onnx_qmoe.genai.samples import Expected

# transformers' defaults.
_SAMPLING = {"do_sample": False, "temperature": 1.0, "top_k": 50, "top_p": 1.0, "repetition_penalty": 1.0}
_SAMPLING |= {"no_repeat_ngram_size": 0}
# Settings that change transformers' answers and are not carried over, with the values that do nothing.
_UNUSED = {"min_p": 0, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "num_beams": 1, "min_new_tokens": 0}
_UNUSED |= dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "stop_strings", "top_h"), 0)


def _settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Older checkpoints have them in config.json."""
    own = checkpoint.holder_of(GENERATION).read(GENERATION) or checkpoint.read(CONFIG)
    return {key: value for key, value in own.items() if value is not None}


def sampling(checkpoint: Checkpoint, vocabulary: int) -> dict[str, Any]:
    own = _settings(checkpoint)
    found = {key: type(usual)(own.get(key, usual)) for key, usual in _SAMPLING.items()}
    return found | {"top_k": min(max(found["top_k"], 0), vocabulary)}


def unused_settings(checkpoint: Checkpoint) -> list[str]:
    own = _settings(checkpoint)
    return [key for key, nothing in _UNUSED.items() if own.get(key) and own[key] != nothing]


def special_tokens(
    checkpoint: Checkpoint, config: Mapping[str, Any], tokenizer: Expected | None, vocabulary: int
) -> dict[str, Any]:
    """A fine-tuned model's end of turn is often named only by its generation config, or by its tokenizer."""
    sources = [config, _settings(checkpoint), tokenizer.ids if tokenizer else {}]

    def ids(name: str) -> list[int]:
        listed = [each for source in sources for each in token_ids(source.get(name))]
        return list(dict.fromkeys(each for each in listed if 0 <= each < vocabulary))

    stops, spare = ids("eos_token_id"), list[int]()
    if tokenizer is not None and tokenizer.size < vocabulary:
        spare = [vocabulary - 1]
    # onnxruntime-genai takes a pad token in a batch for padding, so it should be one that no prompt has.
    pads = [*(each for each in ids("pad_token_id") if each not in stops), *spare, *stops, vocabulary - 1]
    found: dict[str, Any] = {"pad_token_id": pads[0]}
    if ids("bos_token_id"):
        found["bos_token_id"] = ids("bos_token_id")[0]
    if stops:
        found["eos_token_id"] = stops if len(stops) > 1 else stops[0]
    return found
