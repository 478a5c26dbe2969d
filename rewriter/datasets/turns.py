"""Chats in their common shapes: OpenAI's, ShareGPT's, Gemini's, Alpaca's, and one turn a record."""

from __future__ import annotations

import ast
import contextlib
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from onnx_qmoe.datasets.record import Record, listed, plain_name
from onnx_qmoe.errors import InputError

Chat: TypeAlias = list[dict[str, str]]  # each turn's role and content

CHAT_COLUMNS = ("messages", "conversations", "conversation", "contents")
COLUMNS = (*CHAT_COLUMNS, "instruction")
SPEAKER_KEYS = ("role", "from", "speaker", "sender", "author")
_CONTENT_KEYS = ("content", "value", "text", "parts", "message", "body", "utterance")
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **{role: role for role in ("system", "developer", "tool", "function")},
}
_CHAT_ID = re.compile(r"(conversation|conv|chat|dialog|dialogue|thread|session)[ _-]?(id)?")
_ENCODED_TURNS = re.compile(r"\s*\[\s*\{")
_MOST_LITERAL_CHARACTERS = 1 << 20  # Python's parser may need several hundred times as much memory


def named(row: Mapping[Any, Any]) -> dict[str, Any]:
    """Returns the row under its columns' plain names."""
    return {plain_name(name): value for name, value in row.items()}


def is_turn(value: Any) -> bool:
    """Whether it has the role of a chat, and something that was said."""
    if not isinstance(value, Mapping):
        return False
    turn = named(value)
    return _speaker(turn) in _ROLES and not turn.keys().isdisjoint(_CONTENT_KEYS)


def is_chat(value: Any) -> bool:
    """Whether it is a list of turns, whoever speaks. Gemini's may name nobody."""
    if not isinstance(value, list) or not any(value):
        return False
    turns = list(filter(None, value))
    if not all(isinstance(turn, Mapping) for turn in turns):
        return False
    return all(_speaker(turn) or turn.get("parts") for turn in map(named, turns))


def parsed(cell: Any) -> Any:
    """Parses a cell that spells out turns, in JSON or as pandas prints them. Any other cell stays as it is."""
    if not isinstance(cell, str) or not _ENCODED_TURNS.match(cell):
        return cell
    for parse in (json.loads, _python_literal):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            value = parse(cell)
            if is_chat(value):
                return value
    return cell


def _python_literal(cell: str) -> Any:
    if len(cell) > _MOST_LITERAL_CHARACTERS:
        return None
    with warnings.catch_warnings(action="ignore"):  # of unknown escapes
        return ast.literal_eval(cell.replace("}\n {", "}, {"))  # NumPy prints no commas


def in_row(row: Mapping[str, Any]) -> list[Any] | None:
    """Returns the turns of a record that has them under a usual name, or is one of Alpaca's instructions."""
    for column in CHAT_COLUMNS:
        if is_chat(row.get(column)):
            return row[column]
    answer = row.get("output", row.get("response"))
    if "instruction" not in row or answer is None:
        return None
    request = "\n\n".join(str(row[name]) for name in ("instruction", "input", "context") if row.get(name))
    return [{"role": "user", "content": request}, {"role": "assistant", "content": answer}]


def grouped(records: Sequence[Record]) -> list[Record] | None:
    """Joins records that are one turn each into chats. Returns None if they are anything else."""
    records = [record for record in records if record.value and not _is_blank(record.value)]
    if not all(is_turn(record.value) for record in records):
        return None
    if len({_speaker(record.value) for record in records}) < 2:
        return None
    chats: list[Record] = []
    latest: dict[str, list[Any]] = {}  # by id
    for place, turn in records:
        chat_id = str([value for name, value in turn.items() if _CHAT_ID.fullmatch(name)])
        if chat_id not in latest or _starts_again(latest[chat_id], turn):
            latest[chat_id] = []
            chats.append(Record(place, latest[chat_id]))
        latest[chat_id].append(turn)
    return chats


def _is_blank(value: Any) -> bool:
    return isinstance(value, Mapping) and not any(value.values())


def _starts_again(chat: Sequence[Mapping[str, Any]], turn: Mapping[str, Any]) -> bool:
    return _speaker(turn) == "system" and _speaker(chat[-1]) != "system"


def to_chat(turns: Sequence[Mapping[str, Any] | None], place: str) -> Chat:
    """Gives the turns the roles and keys that chat templates expect. Those without text are left out."""
    chat = []
    for turn in map(named, filter(None, turns)):
        content = text_in(turn)
        if content:
            role = _speaker(turn) or "user"
            chat.append({"role": _ROLES.get(role, role), "content": content})
        elif turn.keys().isdisjoint((*_CONTENT_KEYS, "tool_calls", "function_call")) and len(turn) > 1:
            raise InputError(f"{place}: a turn has {listed(list(turn))}, but none of {listed(_CONTENT_KEYS)}")
    return chat


def text_in(value: Any) -> str:
    """Returns the text of a turn or of its parts. Images, sound and calls of tools have none."""
    if isinstance(value, list):
        return "\n".join(filter(None, map(text_in, value)))
    if isinstance(value, Mapping):
        texts = (text_in(value.get(key)) for key in _CONTENT_KEYS)
        return next(filter(None, texts), "")
    if value is None or value != value:  # pandas has NaN for nothing
        return ""
    return str(value)


def _speaker(turn: Mapping[str, Any]) -> str:
    for key in SPEAKER_KEYS:
        speaker = turn.get(key)
        if isinstance(speaker, Mapping):  # as in ChatGPT's export
            speaker = speaker.get("role")
        if speaker is not None and speaker != "":
            return plain_name(speaker)
    return ""
