"""Renders chats with a model's template, which is a stranger's program.

Jinja's sandbox keeps it from Python and from files. A child process of its own bounds its time and memory.
"""

from __future__ import annotations

import datetime
import json
import math
import re
import sys
from typing import Any, NoReturn

from jinja2.sandbox import ImmutableSandboxedEnvironment

if sys.platform == "linux":
    import resource

_MOST_BYTES = 1 << 30
_MOST_CHARACTERS = 32 << 20
_TODAY = datetime.date(2025, 1, 1)  # so that every run gives the same bytes
_TRAINING_MARK = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class TurnedDown(Exception):
    """The template's own refusal of one chat, such as for the order of its roles."""


def _turn_down(message: str) -> NoReturn:
    raise TurnedDown(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def environment(today: datetime.date = _TODAY) -> ImmutableSandboxedEnvironment:
    """Makes one that reads templates as transformers does."""
    made = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    made.filters["tojson"] = _to_json
    made.globals |= {"raise_exception": _turn_down, "strftime_now": today.strftime}
    return made


def without_training_marks(source: str) -> str:
    """Puts a block that does nothing in place of each, since a block takes the white space around it."""
    return _TRAINING_MARK.sub(lambda mark: f"{mark[1]}{'endif' if mark[2] else 'if true'}{mark[3]}", source)


def prompt(source: str, special_tokens: dict[str, str], chat: Any, awaits_answer: bool) -> str:
    """Renders one chat, with today's date."""
    _limit_memory()
    template = environment(datetime.datetime.now()).from_string(without_training_marks(source))
    return template.render(
        messages=chat, tools=None, documents=None, add_generation_prompt=awaits_answer, **special_tokens
    )


def render(source: str, special_tokens: dict[str, str], chats: list[Any], seconds: float) -> list[str]:
    _limit_memory()
    _limit_time(math.ceil(seconds))
    template = environment().from_string(without_training_marks(source))
    texts, left = [], _MOST_CHARACTERS
    for chat in chats:
        text = ""
        if chat and left > 0:
            try:
                text = template.render(messages=chat, add_generation_prompt=False, **special_tokens)[:left]
            except TurnedDown:
                text = ""
        texts.append(text)
        left -= len(text)
    return texts


def _limit_memory() -> None:
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))


def _limit_time(seconds: int) -> None:
    """The system ends it even inside one long operation, where no thread of ours could."""
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_CPU, (2 * seconds, 2 * seconds))
