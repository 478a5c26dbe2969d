"""Finds the text in a file's records, or in those of a folder's files."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from onnx_qmoe.datasets import chats
from onnx_qmoe.datasets.chats import Chat
from onnx_qmoe.datasets.records import FORMS, Record, is_plain, is_readable, read_records
from onnx_qmoe.errors import InputError, UsageError

MOST_CHARACTERS = 8 << 20  # that are read, of a file or of all of a folder's files together
_MOST_FILES = 256
_TEXT = "text"


def read_documents(path: Path, text_column: str | None = None, model_folder: Path | None = None) -> list[str]:
    """Chats go through the template in `model_folder`, if it has one. Rows without text are skipped."""
    files = _files(path)
    known = {_TEXT, *chats.COLUMNS} if text_column is None else {_plain_name(text_column)}
    found: list[str | Chat] = []
    for file in files:
        records = read_records(file, MOST_CHARACTERS // len(files), known)
        found += _documents(_unwrapped(records, known), file, text_column)
    rendered = iter(chats.render([each for each in found if not isinstance(each, str)], model_folder))
    texts = [_tidied(each if isinstance(each, str) else next(rendered)) for each in found]
    if not any(texts):
        raise InputError(f"{path} holds no text; of a large file, only the first {MOST_CHARACTERS:,} characters count")
    return [text for text in texts if text]


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        if path.exists() and not is_readable(path):
            raise InputError(f"cannot tell what {path} holds; text comes as {FORMS}, or as a folder of these")
        return [path]
    visible = [file for file in path.rglob("*") if not any(p.startswith(".") for p in file.relative_to(path).parts)]
    files = sorted(file for file in visible if is_readable(file) and file.is_file())
    if not all(map(is_plain, files)):  # a data set's description is not part of it
        files = [file for file in files if file.stem.lower() != "readme"]
    if not files:
        raise InputError(f"{path} holds no {FORMS} file")
    return files[:: -(-len(files) // _MOST_FILES)]


def _tidied(text: str) -> str:
    """No tokenizer takes half of a surrogate pair, which is what cutting an emoji in two leaves."""
    whole = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return unicodedata.normalize("NFC", whole).replace("\r\n", "\n").replace("\r", "\n").strip()


def _plain_name(name: object) -> str:
    return str(name).strip().lower()


def _unwrapped(records: list[Record], known: set[str]) -> list[Record]:
    """A JSON file may hold its records under one key, as {"data": [...]} does, or be the turns of one chat."""
    values = [record.value for record in records]
    if chats.is_turns(values) and not any(known & set(map(_plain_name, value)) for value in values):
        return [Record(records[0].place, values)]
    if len(records) != 1 or not isinstance(values[0], Mapping):
        return records
    lists = [value for value in values[0].values() if isinstance(value, list) and value]
    if len(lists) != 1 or chats.is_turns(lists[0]):
        return records
    if any(_plain_name(name) in known and isinstance(value, str) for name, value in values[0].items()):
        return records
    return [Record(f"{records[0].place}, item {number}", item) for number, item in enumerate(lists[0], 1)]


def _documents(records: Sequence[Record], file: Path, text_column: str | None) -> Iterator[str | Chat]:
    rows = [_named(record.value) for record in records if isinstance(record.value, Mapping)]
    column = _choose_column(rows, file, text_column)
    for place, value in records:
        if isinstance(value, Mapping):
            value = _text_of(_named(value), column, place)
        if isinstance(value, str):
            yield value
        elif chats.is_turns(value):
            yield chats.from_turns(value)
        elif isinstance(value, list) and all(isinstance(item, str) for item in value):
            yield "\n".join(value)
        elif isinstance(value, (list, Mapping)):
            raise InputError(f"{place}: this is neither text nor a chat; name another column with --text-column")


def _named(row: Mapping[Any, Any]) -> dict[str, Any]:
    return {_plain_name(name): value for name, value in row.items()}


def _choose_column(rows: Sequence[Mapping[str, Any]], file: Path, text_column: str | None) -> str | None:
    """None where the rows go by the usual names."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    if not names:
        return None
    if text_column is not None:
        if _plain_name(text_column) not in names:
            raise UsageError(f"--text-column: {file} has no column '{text_column}'; it has {_listed(names)}")
        return _plain_name(text_column)
    if _TEXT in names or any(map(chats.in_row, rows)):
        return None
    textual = [name for name in names if any(_is_prose(row.get(name)) for row in rows)]
    if len(textual) == 1:
        return textual[0]
    raise InputError(f"{file} has the columns {_listed(textual or names)}; name the one to use with --text-column")


def _is_prose(value: Any) -> bool:
    """Unlike an id, a label or an address. Some scripts put no spaces between words."""
    if isinstance(value, str):
        return len(value.split()) > 1 or not value.isascii()
    return chats.is_turns(value)


def _text_of(row: Mapping[str, Any], column: str | None, place: str) -> Any:
    if column is not None:
        return chats.parsed(row.get(column))
    found = row.get(_TEXT) or chats.in_row(row)
    others = [name for name, value in row.items() if isinstance(value, str) and value.strip()]
    if not found and others and not {_TEXT, *chats.COLUMNS} & set(row):
        raise InputError(f"{place} has neither 'text' nor a chat, but {_listed(others)}; choose with --text-column")
    return found


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:12]) + ", ..." * (len(names) > 12)
