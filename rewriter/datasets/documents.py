"""Finds the text in a file's records, or in those of a folder's files."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from onnx_qmoe.datasets import chats, turns
from onnx_qmoe.datasets.columns import TEXT, USUAL_NAMES, choose_column
from onnx_qmoe.datasets.forms import FORMS, is_plain, is_readable, read_records
from onnx_qmoe.datasets.record import Record, listed, plain_name
from onnx_qmoe.datasets.turns import Chat
from onnx_qmoe.errors import InputError

MOST_CHARACTERS = 8 << 20  # that are read, of a file or of all of a folder's files together
_MOST_FILES = 256
_DESCRIPTIONS = ("readme", "license", "dataset_info", "dataset_infos", "dataset_dict")


def read_documents(path: Path, text_column: str | None = None, model_folder: Path | None = None) -> list[str]:
    """Chats go through the template in `model_folder`, if it has one. Rows without text are skipped."""
    files = _files(path)
    wanted = USUAL_NAMES
    if text_column is not None:
        wanted = frozenset([plain_name(text_column)])
    found: list[str | Chat] = []
    for file in files:
        try:
            found += _documents(read_records(file, MOST_CHARACTERS // len(files), wanted), file, text_column)
        except RecursionError:
            raise InputError(f"{file} has values that are nested too deeply") from None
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
    if not all(map(is_plain, files)):
        files = [file for file in files if not _describes_data_set(file)]
    if not files:
        raise InputError(f"{path} holds no {FORMS} file")
    return files[:: -(-len(files) // _MOST_FILES)]


def _describes_data_set(file: Path) -> bool:
    if file.name == "state.json":
        return file.with_name("dataset_info.json").exists()
    return file.stem.lower() in _DESCRIPTIONS


def _tidied(text: str) -> str:
    """No tokenizer takes half of a surrogate pair, which is what cutting an emoji in two leaves."""
    whole = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return unicodedata.normalize("NFC", whole).replace("\r\n", "\n").replace("\r", "\n").strip()


def _documents(records: Sequence[Record], file: Path, text_column: str | None) -> Iterator[str | Chat]:
    """The text or the chat of each record that has one."""
    records = [Record(place, _normalized(value)) for place, value in records]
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
    """A row under plain names, with the chats in its cells parsed."""
    if not isinstance(value, Mapping):
        return value
    return {name: turns.parsed(cell) for name, cell in turns.named(value).items()}


def _cell(row: Mapping[str, Any], column: str | None, place: str) -> Any:
    """What the row has in `column`; without one, its `text` or its chat."""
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
    """The text of a list of lines or of parts, or of an object."""
    refusal = InputError(f"{place}: this is neither text nor a chat; name another column with --text-column")
    text = turns.text_in(value)
    if isinstance(value, Mapping):
        if not text and any(value.values()):
            raise refusal
    elif any(isinstance(item, (int, float)) for item in value):  # such as token ids
        raise refusal
    return text
