"""Whether onnxruntime-genai can use a folder's tokenizer, and the prompt that it makes."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from onnx_qmoe.execution.child import ChildFailure
from onnx_qmoe.execution.text import find_tokenizer
from onnx_qmoe.genai.config import GenaiConfig
from onnx_qmoe.genai.package import Genai
from onnx_qmoe.io.needed import read_settings

VOCABULARY, SETTINGS, TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
QUESTION, OPENING = "What is the capital of France?", "The capital of France is"
_NEEDED = (VOCABULARY, SETTINGS)
MOST_SECONDS = 60  # a chat template is a program
_SAMPLE = "It's 1,234 km from Zürich to the sea.\n\n  def f(x): return x**2  # 東京"
# Many tokenizers have a class that onnxruntime-genai lacks. These are its byte-level one, and two in the manner of
# SentencePiece, of which only the first cuts text into words.
CLASSES = ("GPT2Tokenizer", "LlamaTokenizer", "GemmaTokenizer")


class Prompt(NamedTuple):
    text: str | None
    tokens: list[int]


def missing_tokenizer(folder: Path) -> list[str]:
    """Gives a note if the folder lacks one of the tokenizer's files."""
    missing = [name for name in _NEEDED if not (folder / name).is_file()]
    if not missing:
        return []
    return [
        f"the folder has no {' or '.join(missing)}, so onnxruntime-genai takes token ids but no text; "
        "copy the tokenizer's files from the original model"
    ]


def has_chat_template(folder: Path) -> bool:
    return (folder / TEMPLATE).is_file() or bool(read_settings(folder / SETTINGS).get("chat_template"))


def _encode(genai: Genai, folder: Path, text: str, as_chat: bool = False) -> list[int]:
    with genai.within(MOST_SECONDS):
        return genai.ask("encode", str(folder.absolute()), text, as_chat)


def _sample(folder: Path) -> Prompt:
    """Tokenizes what tokenizer.json can spell of a sample text. If that file cannot be read, there are no tokens."""
    tokenizer: Any = find_tokenizer(folder)

    def tokens(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False).ids)

    with contextlib.suppress(Exception):  # the library raises nothing more specific
        text = "".join(
            char for char in _SAMPLE if tokens(char) and tokenizer.decode(tokens(char)).strip() == char.strip()
        )
        return Prompt(text, tokens(text))
    return Prompt(OPENING, [])


def _fault(genai: Genai, folder: Path, sample: Prompt) -> str | None:
    """Says what onnxruntime-genai gets wrong about the sample, or returns None if it makes the right tokens."""
    expected = sample.tokens
    try:
        tokens = _encode(genai, folder, sample.text or OPENING)
    except ChildFailure as failure:
        return f"cannot load the tokenizer ({failure})"
    if expected and not any(tokens[start : start + len(expected)] == expected for start in range(3)):
        return "splits text into other tokens than the model's tokenizer.json does"
    return None


def fix_tokenizer(genai: Genai, folder: Path, changes: list[str]) -> list[str]:
    """Gives the tokenizer a class with which onnxruntime-genai makes the right tokens, or else returns a warning."""
    sample = _sample(folder)
    fault = _fault(genai, folder, sample)
    if fault is None:
        return []
    file, settings = folder / SETTINGS, read_settings(folder / SETTINGS)
    warning = f"onnxruntime-genai {fault}; make the token ids with the tokenizers package instead"
    if not sample.tokens or not settings:
        return [warning]
    original = file.read_bytes()
    for name in CLASSES:
        file.write_text(json.dumps(settings | {"tokenizer_class": name}, indent=2) + "\n", encoding="utf-8")
        if _fault(genai, folder, sample) is None:
            old = json.dumps(settings.get("tokenizer_class"))
            changes.append(f'{SETTINGS} tokenizer_class: {old} -> "{name}", with which it makes the right tokens')
            return []
    file.write_bytes(original)
    return [warning]


def _prompt_texts(folder: Path) -> list[tuple[str, bool]]:
    """Lists the texts to try, each with whether it goes through the chat template."""
    if missing_tokenizer(folder):
        return []
    if has_chat_template(folder):
        return [(QUESTION, True), (OPENING, False)]
    return [(OPENING, False)]


def make_prompt(genai: Genai, config: GenaiConfig, notes: list[str]) -> Prompt:
    """Makes a question in the model's chat template, or else the start of a sentence, or else a few token ids."""
    folder, vocabulary = config.folder, config.model.get("vocab_size")
    if not isinstance(vocabulary, int) or vocabulary < 1:
        vocabulary = 1
    failures = []
    for text, as_chat in _prompt_texts(folder):
        try:
            tokens = _encode(genai, folder, text, as_chat)
        except ChildFailure as failure:
            failures.append(failure)
            continue
        notes += [f"onnxruntime-genai cannot apply the chat template: {failure}" for failure in failures]
        if tokens and max(tokens) < vocabulary and config.length_for(2 * len(tokens)) >= 2 * len(tokens):
            return Prompt(text, tokens)
    return Prompt(None, [token % vocabulary for token in (11, 23, 5, 47, 31, 17)])
