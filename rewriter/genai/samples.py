"""The texts and chats on which a folder's tokenizer must give the tokens that transformers gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

PLAIN, SPECIAL, CHAT, TOOLS, RARE = "plain text", "special and added tokens", "chats", "tools", "rare text"
FATAL = (PLAIN, SPECIAL, CHAT)


class Sample(NamedTuple):
    kind: str
    what: str
    text: str = ""  # for a chat, what the template makes of it
    messages: Sequence[Mapping[str, Any]] = ()
    tools: Sequence[Mapping[str, Any]] | None = None
    starts_a_prompt: bool = False  # whether the tokenizer adds its special tokens, such as BOS
    tokens: Sequence[int] = ()


class Expected(NamedTuple):
    """What transformers makes of a checkpoint's tokenizer."""

    samples: Sequence[Sample]
    templates: Mapping[str, str]  # by name
    variables: Mapping[str, str]  # the special tokens that a template is given
    ids: Mapping[str, Sequence[int]]  # under onnxruntime-genai's names, such as eos_token_id
    size: int


def _turn(role: str, content: str, **more: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **more}


_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name"}}, "required": ["city"]}
_TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks it up", "parameters": _CITY}}]
_CALL = {"id": "call12345", "type": "function", "function": {"name": "weather", "arguments": {"city": "Zürich"}}}
QUESTION, ANSWER = _turn("user", "Is it cold in Zürich?"), _turn("assistant", "It is, in January.")
_TURNS = [QUESTION, ANSWER, _turn("user", "And in 東京?\n\nSay why.")]
_RESULT = [_turn("assistant", "", tool_calls=[_CALL]), _turn("tool", "-3 C", name="weather", tool_call_id="call12345")]
TEXTS = (
    Sample(PLAIN, "prose", "The river rose. By morning, 3 of the 12 bridges were closed."),
    Sample(PLAIN, "the start of a prompt", "Rivers", starts_a_prompt=True),
    Sample(PLAIN, "numbers", "It's 1,234 km, or 12345678 cm; I'M sure that they'll agree!"),
    Sample(PLAIN, "code", "def f(x):\n    return x**2  # ok\n\nprint(f(3))"),
    Sample(PLAIN, "other scripts", "Zürich, 東京は日本, Привет, नमस्ते 🙂"),
    Sample(RARE, "text that starts with a space", " and so on"),
    Sample(RARE, "runs of white space", "a\t\tb \r\n\n\n      c  "),
    Sample(RARE, "accents as characters of their own", "cafe\u0301"),
)
CHATS = (
    Sample(CHAT, "one question", messages=[QUESTION]),
    Sample(CHAT, "several turns", messages=_TURNS),
    Sample(CHAT, "a system prompt", messages=[_turn("system", "Be brief."), *_TURNS]),
    Sample(TOOLS, "a list of tools", messages=[QUESTION], tools=_TOOLS),
    Sample(TOOLS, "a tool's result", messages=[QUESTION, *_RESULT], tools=_TOOLS),
)
