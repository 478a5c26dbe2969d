"""Where a folder's own files show that it will stop, pad, sample or chat otherwise than its checkpoint."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onnx_qmoe.execution.text import find_tokenizer, start_of_text
from onnx_qmoe.genai.config import NAME, GenaiConfig, token_ids
from onnx_qmoe.genai.tokenizer import SETTINGS, TEMPLATE, has_chat_template
from onnx_qmoe.io.needed import read_settings

_GENERATION = "generation_config.json"
_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty")


def faults_of(config: GenaiConfig) -> list[str]:
    """Names each, and changes nothing: the user may have set it."""
    folder, tokenizer = config.folder, find_tokenizer(config.folder)
    asked, settings = read_settings(folder / _GENERATION), read_settings(folder / SETTINGS)
    faults = [*_sampling(config, asked), *_stopping(config, asked, settings, tokenizer), *_templates(folder, settings)]
    if "pad_token_id" not in config.model:
        faults.append(f"{NAME} has no pad_token_id, so token 0 is taken for padding and dropped from a prompt's end")
    if tokenizer is not None and start_of_text(tokenizer, None) and not has_chat_template(folder):
        faults.append(
            "the tokenizer starts a prompt with BOS, and onnxruntime-genai does so only after "
            'update_options(add_special_tokens="true")'
        )
    return faults


def _sampling(config: GenaiConfig, asked: dict[str, Any]) -> Iterator[str]:
    if config.search.get("top_k") == 1:
        yield f"{NAME} has a top_k of 1, so no temperature changes an answer; transformers' default is 50"
    others = [f"{key}={asked[key]}" for key in _SAMPLING if asked.get(key) not in (None, config.search.get(key))]
    if others:
        yield f"{NAME} does not sample as {_GENERATION} asks: {', '.join(others)}"


def _stopping(config: GenaiConfig, asked: dict[str, Any], settings: dict[str, Any], tokenizer: Any) -> Iterator[str]:
    wanted, end = token_ids(asked.get("eos_token_id")), settings.get("eos_token")
    if isinstance(end, dict):
        end = end.get("content")
    if tokenizer is not None and isinstance(end, str):
        wanted += token_ids(tokenizer.token_to_id(end))
    lost = sorted(set(wanted) - set(token_ids(config.model.get("eos_token_id"))))
    if lost:
        yield f"an answer may never stop: add {', '.join(map(str, lost))} to the eos_token_id of {NAME}"


def _templates(folder: Path, settings: dict[str, Any]) -> Iterator[str]:
    inline, file = settings.get("chat_template"), folder / TEMPLATE
    if isinstance(inline, list):
        yield f"onnxruntime-genai cannot read the list of chat templates in {SETTINGS}; move one to {TEMPLATE}"
    elif (
        inline
        and file.is_file()
        and file.read_text(encoding="utf-8-sig", errors="replace").strip() != str(inline).strip()
    ):
        yield f"onnxruntime-genai takes the chat template in {SETTINGS}, and transformers another, in {TEMPLATE}"
