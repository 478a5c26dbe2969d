"""The text that a model would see for a chat."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from onnx_qmoe.datasets.turns import Chat
from onnx_qmoe.errors import InputError
from onnx_qmoe.execution.child import Child, ChildFailure, ChildTimeout
from onnx_qmoe.text import first_line

_MOST_SECONDS = 20


def render(chats: Sequence[Chat], model_folder: Path | None) -> list[str]:
    """Renders each chat with the model's template. Without one, or if it refuses, the turns become paragraphs."""
    plain = ["\n\n".join(turn["content"] for turn in chat) for chat in chats]
    if not chats or model_folder is None:
        return plain
    found = find_template(model_folder)
    if found is None:
        return plain
    file, template, special_tokens = found
    try:
        with Child() as child, child.within(_MOST_SECONDS):
            texts = child.call(f"{__package__}.sandbox", "render", template, special_tokens, list(chats), _MOST_SECONDS)
    except ChildTimeout:
        raise InputError(f"the chat template in {file} does not end; give plain text instead of chats") from None
    except ChildFailure as failure:
        cause = first_line(failure, 120)
        raise InputError(f"the chat template in {file} fails ({cause}); give plain text instead") from None
    return [text or fallback for text, fallback in zip(texts, plain, strict=True)]


def find_template(folder: Path) -> tuple[Path, str, dict[str, str]] | None:
    """Finds the template beside the tokenizer, and returns its file, its text and the special tokens."""
    for place in (folder, folder.absolute().parent):
        file = place / "tokenizer_config.json"
        try:
            settings = _settings(file)
            tokens = {name: _token(value) for name, value in settings.items() if name.endswith("_token") and value}
            if (place / "chat_template.jinja").is_file():
                file = place / "chat_template.jinja"
                return file, file.read_text(encoding="utf-8-sig"), tokens
            if not settings.get("chat_template"):
                file = place / "chat_template.json"
                settings = _settings(file)
            template = settings.get("chat_template")
            if isinstance(template, list):
                template = {each["name"]: each["template"] for each in template}.get("default")
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise InputError(f"cannot read the chat template from {file}: {first_line(error, 80)}") from None
        if template:
            return file, template, tokens
    return None


def _settings(file: Path) -> dict[str, Any]:
    if not file.is_file():
        return {}
    return json.loads(file.read_bytes())


def _token(value: Any) -> str:
    if isinstance(value, Mapping):
        return str(value.get("content"))
    return str(value)
