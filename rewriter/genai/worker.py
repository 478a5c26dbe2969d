"""The calls into onnxruntime-genai. They run in a child process."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime_genai as genai

from onnx_qmoe.genai.config import NAME
from onnx_qmoe.genai.samples import Sample

_GREEDY = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "repetition_penalty": 1.0, "min_length": 0}
_state: dict[str, Any] = {}


def version() -> str:
    return str(genai.__version__)


def _complaint(model_type: str) -> str:
    """What it says of a folder that has this type and no model."""
    with tempfile.TemporaryDirectory() as folder:
        model = {"type": model_type, "context_length": 1, "vocab_size": 1, "decoder": {"filename": "absent.onnx"}}
        Path(folder, NAME).write_text(json.dumps({"model": model}), encoding="utf-8")
        try:
            genai.Model(folder)
        except RuntimeError as error:
            return str(error).replace(folder, "")
    return ""


def has_type(model_type: str) -> bool:
    """It has no list of its types, but it turns all those down alike that it lacks."""
    unknown = "no_such_type"
    return _complaint(model_type) != _complaint(unknown).replace(unknown, model_type)


def load_gpu_libraries() -> None:
    """Those that pip has installed are on no search path."""
    import onnxruntime

    onnxruntime.preload_dlls()


def load(folder: str, on_the_host: bool) -> None:
    _state.clear()
    config = genai.Config(folder)
    # As many threads as plain ONNX Runtime takes, since their number changes how sums are rounded.
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": 0}}}}))
    if on_the_host:
        config.clear_providers()
    else:
        load_gpu_libraries()
    _state["model"] = genai.Model(config)


def encode(folder: str, question: str, as_chat: bool) -> list[int]:
    tokenizer = genai.Tokenizer(folder)
    if as_chat:
        messages = json.dumps([{"role": "user", "content": question}])
        question = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    tokenizer.update_options(add_special_tokens=json.dumps(not as_chat))  # a template has its own BOS
    return [int(token) for token in tokenizer.encode(question)]


def tokenize(folder: str, samples: Sequence[Sample]) -> list[tuple[str, list[int] | None]]:
    """Returns each sample's text and tokens, or else the error and None."""
    tokenizer, results = genai.Tokenizer(folder), list[tuple[str, list[int] | None]]()
    for sample in samples:
        text, tools = sample.text, {"tools": json.dumps(sample.tools)} if sample.tools else {}
        try:
            if sample.messages:
                text = tokenizer.apply_chat_template(json.dumps(sample.messages), add_generation_prompt=True, **tools)
            tokenizer.update_options(add_special_tokens=json.dumps(sample.starts_a_prompt))
            results.append((text, tokenizer.encode(text).tolist()))
        except (RuntimeError, UnicodeError) as error:
            results.append((str(error), None))
    return results


def stop_tokens(folder: str) -> list[int]:
    return [int(token) for token in genai.Tokenizer(folder).eos_token_ids]


def decode(folder: str, tokens: list[int]) -> str:
    return str(genai.Tokenizer(folder).decode(np.array(tokens, np.int32)))


def generate(prompt: list[int], count: int, max_length: int) -> tuple[list[int], list[np.ndarray]]:
    """The new tokens, and the logits that each was chosen from."""
    model = _state.pop("model")
    settings = genai.GeneratorParams(model)
    settings.set_search_options(max_length=max_length, batch_size=1, no_repeat_ngram_size=0, **_GREEDY)
    generator = genai.Generator(model, settings)
    generator.append_tokens(np.array(prompt, np.int32))
    tokens: list[int] = []
    logits = []
    while not generator.is_done() and len(tokens) < count:
        logits.append(np.array(generator.get_logits(), np.float32).reshape(-1))
        generator.generate_next_token()
        tokens.append(int(generator.get_next_tokens()[0]))
    return tokens, logits
