"""A checkpoint's tokenizer as transformers loads it, written out so that its files say all of that."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from onnx_qmoe.exporting.checkpoint import VOCABULARIES, Checkpoint
from onnx_qmoe.exporting.tracing import models
from onnx_qmoe.genai import samples
from onnx_qmoe.genai.samples import RARE, SPECIAL, Expected, Sample
from onnx_qmoe.genai.tokenizer import SETTINGS, TEMPLATE, VOCABULARY
from onnx_qmoe.io.needed import read_settings

_MOST_ADDED_TOKENS = 2000
_OLDER_TEMPLATE = "chat_template.json"  # a processor's


def settle_tokenizer(checkpoint: Checkpoint, folder: Path) -> Expected | None:
    """Takes a folder with copies of the tokenizer's files, and no code. Returns None if it has no vocabulary."""
    if not any((folder / name).exists() for name in VOCABULARIES):
        return None
    tokenizer = _load(checkpoint, folder)
    templates = tokenizer.chat_template or read_settings(folder / _OLDER_TEMPLATE).get("chat_template") or {}
    if isinstance(templates, str):
        templates = {"default": templates}
    tokenizer.chat_template = templates if "default" in templates else None
    variables = {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    _write_vocabulary(tokenizer, folder / VOCABULARY)
    _write_settings(tokenizer, variables, folder / SETTINGS)
    _write_templates(templates, folder)
    ids = {"eos_token_id": _stops(tokenizer), "bos_token_id": [tokenizer.bos_token_id]}
    ids["pad_token_id"] = [tokenizer.pad_token_id]
    return Expected([*_texts(tokenizer), *_chats(tokenizer)], templates, variables, ids, len(tokenizer))


def _load(checkpoint: Checkpoint, folder: Path) -> Any:
    with contextlib.suppress(ValueError, ImportError):  # its class is the repository's own, or another package's
        config = models.read_config(checkpoint)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
        if hasattr(tokenizer, "backend_tokenizer"):
            return tokenizer
    return transformers.TokenizersBackend.from_pretrained(folder)


def _write_vocabulary(tokenizer: Any, file: Path) -> None:
    """A tokenizer's class and settings may add tokens to its file's, and change how text is split."""
    backend = tokenizer.backend_tokenizer
    backend.no_padding()
    backend.no_truncation()
    if not file.exists() or tokenizers.Tokenizer.from_file(str(file)).to_str() != backend.to_str():
        backend.save(str(file), pretty=False)


def _write_settings(tokenizer: Any, variables: dict[str, str], file: Path) -> None:
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"} | read_settings(file) | variables
    for key in ("chat_template", "auto_map"):
        settings.pop(key, None)
    around = tokenizer.encode("")
    settings["add_bos_token"] = around[:1] == [tokenizer.bos_token_id] == tokenizer.encode("a")[:1]
    settings["add_eos_token"] = around[-1:] == [tokenizer.eos_token_id] == tokenizer.encode("a")[-1:]
    file.write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _write_templates(templates: dict[str, str], folder: Path) -> None:
    """Leaves one place for each, since transformers and onnxruntime-genai would take different ones of two."""
    (folder / _OLDER_TEMPLATE).unlink(missing_ok=True)
    for name, text in templates.items():
        file = folder / TEMPLATE
        if name != "default":
            file = folder / "additional_chat_templates" / f"{Path(name).name}.jinja"
        file.parent.mkdir(exist_ok=True)
        file.write_text(text, encoding="utf-8", newline="\n")


def _stops(tokenizer: Any) -> list[int]:
    """Lists its end of text, and the special token with which its template ends an answer."""
    stops = [tokenizer.eos_token_id]
    with contextlib.suppress(Exception):  # it has no template, or one that refuses this chat
        text = tokenizer.apply_chat_template([samples.QUESTION, samples.ANSWER], tokenize=False)
        _, found, after = text.rpartition(samples.ANSWER["content"])
        special = {token.content: index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        if found and after.strip() in special:
            stops.append(special[after.strip()])
    return stops


def _texts(tokenizer: Any) -> Iterator[Sample]:
    def known(text: str) -> str:
        unknown = (list[int](), [tokenizer.unk_token_id])
        return "".join(
            c for c in text if c.isspace() or tokenizer.encode(c, add_special_tokens=False)[-1:] not in unknown
        )

    added = [token.content for token in tokenizer.added_tokens_decoder.values()][:_MOST_ADDED_TOKENS]
    marks = [token for token in added if token.strip()]
    texts = [each._replace(text=known(each.text)) for each in samples.TEXTS]
    texts.append(Sample(SPECIAL, "added tokens", "".join(marks)))
    texts.append(Sample(RARE, "text around special tokens", " a".join(marks[:8]) + "b"))
    for each in texts:
        if each.text:
            yield each._replace(tokens=tokenizer.encode(each.text, add_special_tokens=each.starts_a_prompt))


def _chats(tokenizer: Any) -> Iterator[Sample]:
    for each in samples.CHATS:
        with contextlib.suppress(Exception):  # it has no template, or one that refuses such a chat
            text = tokenizer.apply_chat_template(
                list(each.messages), tools=each.tools, tokenize=False, add_generation_prompt=True
            )
            yield each._replace(text=text, tokens=tokenizer.encode(text, add_special_tokens=False))
