"""Finds the text in a file's records, or in those of a folder's files."""

from __future__ import annotations

import contextlib
import random
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from onnx_qmoe.datasets import chats, turns
from onnx_qmoe.datasets.columns import TEXT, USUAL_NAMES, choose_column
from onnx_qmoe.datasets.files import read_records, text_files
from onnx_qmoe.datasets.record import Record, listed, plain_name, within_memory
from onnx_qmoe.datasets.turns import Chat
from onnx_qmoe.errors import InputError

MOST_CHARACTERS = 8 << 20  # that are read, of a file or of all of a folder's files together
MOST_PARSED_BYTES = 64 << 20  # of memory for one file's records
_MOST_RENDERED_CHARACTERS = 2 << 20  # twice what is tokenized, since the length is only estimated
_FEW_CHATS = 2048  # up to this many are rendered without an estimate
_TRIAL_CHATS = 64


def read_documents(path: Path, text_column: str | None = None, model_folder: Path | None = None) -> list[str]:
    """Reads the texts in a file or a folder. Chats go through the template in `model_folder`, if it has one."""
    files = text_files(path)
    found: list[str | Chat] = []
    for file in files:
        try:
            found += _documents(_records(file, MOST_CHARACTERS // len(files), text_column), file, text_column)
        except RecursionError:
            raise InputError(f"{file} has values that are nested too deeply") from None
    texts = list(filter(None, map(_tidied, _as_texts(found, model_folder))))
    if not texts:
        raise InputError(f"{path} holds no text; of a large file, only the first {MOST_CHARACTERS:,} characters count")
    return texts


def _records(file: Path, limit: int, text_column: str | None) -> list[Record]:
    wanted = USUAL_NAMES
    if text_column is not None:
        wanted = frozenset([plain_name(text_column)])
    with contextlib.closing(read_records(file, wanted, limit, MOST_PARSED_BYTES)) as records:
        normalized = (Record(place, _normalized(value)) for place, value in records)
        return list(within_memory(normalized, MOST_PARSED_BYTES))


def _as_texts(documents: Sequence[str | Chat], model_folder: Path | None) -> list[str]:
    """Renders a sample of the chats, and keeps their order among the texts."""
    texts = {position: each for position, each in enumerate(documents) if isinstance(each, str)}
    found = {position: each for position, each in enumerate(documents) if not isinstance(each, str)}
    sampled = sorted(random.Random(0).sample(list(found), _sample_size(list(found.values()), model_folder)))
    texts.update(zip(sampled, chats.render([found[position] for position in sampled], model_folder), strict=True))
    return [texts[position] for position in sorted(texts)]


def _sample_size(found: Sequence[Chat], model_folder: Path | None) -> int:
    """Counts the chats that are worth rendering. A few are tried, to see how much the template adds to each."""
    if len(found) <= _FEW_CHATS:
        return len(found)
    trial = found[:: len(found) // _TRIAL_CHATS]
    added = sum(map(len, chats.render(trial, model_folder))) - _content_length(trial)
    length = _content_length(found) + added * len(found) // len(trial)
    return len(found) * _MOST_RENDERED_CHARACTERS // max(length, _MOST_RENDERED_CHARACTERS)


def _content_length(found: Sequence[Chat]) -> int:
    return sum(len(turn["content"]) for chat in found for turn in chat)


def _tidied(text: str) -> str:
    """Normalizes the text and its line ends, and replaces half of a surrogate pair, which no tokenizer takes."""
    whole = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return unicodedata.normalize("NFC", whole).replace("\r\n", "\n").replace("\r", "\n").strip()


def _documents(records: Sequence[Record], file: Path, text_column: str | None) -> Iterator[str | Chat]:
    """Yields the text or the chat of each record that has one."""
    if text_column is None:
        records = turns.grouped(records) or records
    column = choose_column([value for _, value in records if isinstance(value, Mapping)], file, text_column)
    for place, value in records:
        if isinstance(value, Mapping):
            value = _cell(value, column, place)
        if isinstance(value, str):
            yield value
        elif turns.is_chat(value):
            yield turns.to_chat(value, place)
        elif isinstance(value, (list, Mapping)) and value:
            yield _nested_text(value, place)


def _normalized(value: Any) -> Any:
    """Gives a row plain column names, and parses the chats in its cells."""
    if not isinstance(value, Mapping):
        return value
    return {name: turns.parsed(cell) for name, cell in turns.named(value).items()}


def _cell(row: Mapping[str, Any], column: str | None, place: str) -> Any:
    """Returns what the row has in `column`; without one, its `text` or its chat."""
    if column is not None:
        return row.get(column)
    found = row.get(TEXT) or turns.in_row(row)
    if found:
        return found
    for name in turns.CHAT_COLUMNS:
        if isinstance(row.get(name), list):  # its turns name nobody
            return row[name]
        if row.get(name):
            raise InputError(f"{place}: '{name}' holds chats in other rows, but not in this one")
    others = [name for name, value in row.items() if isinstance(value, str) and value.strip()]
    if others and row.keys().isdisjoint((TEXT, *turns.COLUMNS)):
        raise InputError(f"{place} has neither 'text' nor a chat, but {listed(others)}; choose with --text-column")
    return None


def _nested_text(value: list[Any] | Mapping[str, Any], place: str) -> str:
    """Joins the text of a list of lines or of parts, or of an object."""
    refusal = InputError(f"{place}: this is neither text nor a chat; name another column with --text-column")
    text = turns.text_in(value)
    if isinstance(value, Mapping):
        if not text and any(value.values()):
            raise refusal
    elif any(isinstance(item, (int, float)) for item in value):  # such as token ids
        raise refusal
    return text
