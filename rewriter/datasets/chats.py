"""The text that a model would see for a chat."""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from onnx_qmoe.datasets.turns import Chat
from onnx_qmoe.errors import InputError
from onnx_qmoe.text import first_line

_MOST_SECONDS = 20


def render(chats: Sequence[Chat], model_folder: Path | None) -> list[str]:
    """Renders each chat with the model's template. Without one, or if it refuses, the turns become paragraphs."""
    plain = ["\n\n".join(turn["content"] for turn in chat) for chat in chats]
    if not chats or model_folder is None:
        return plain
    found = _find_template(model_folder)
    if found is None:
        return plain
    file, template, special_tokens = found
    command = [sys.executable, "-P", str(Path(__file__).with_name("sandbox.py"))]
    request = json.dumps([template, special_tokens, chats])
    try:
        done = subprocess.run(command, input=request, capture_output=True, text=True, timeout=_MOST_SECONDS)
    except subprocess.TimeoutExpired:
        raise InputError(f"the chat template in {file} does not end; give plain text instead of chats") from None
    if done.returncode:
        raise InputError(f"the chat template in {file} fails ({first_line(done.stderr, 120)}); give plain text instead")
    return [text or fallback for text, fallback in zip(json.loads(done.stdout), plain, strict=True)]


def _find_template(folder: Path) -> tuple[Path, str, dict[str, str]] | None:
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
