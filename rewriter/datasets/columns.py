"""Chooses the column that holds the text."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from onnx_qmoe.datasets import turns
from onnx_qmoe.datasets.record import listed, plain_name
from onnx_qmoe.errors import InputError, UsageError

TEXT = "text"
_TEXT_NAMES = (TEXT, "content", "body", "message", "sentence", "document", "comment", "prompt")
USUAL_NAMES = frozenset((*_TEXT_NAMES, *turns.COLUMNS))

# What these hold may have spaces, as "Ann Lee" and "3 May 2024" do, but is not the text.
_METADATA_WORDS = (*turns.SPEAKER_KEYS, "to", "cc", "name", "id", "type", "label", "category", "date", "time", "at")
_METADATA = re.compile(rf"(.*[ _-])?({'|'.join(_METADATA_WORDS)})")
_WORD = re.compile(r"[^\W\d]{2}")
_MOST_LABEL_WORDS = 3
_LEAST_ROWS_A_LABEL = 5
_MOST_METADATA_WORDS = 8


def choose_column(rows: Sequence[Mapping[str, Any]], file: Path, text_column: str | None) -> str | None:
    """Chooses the column to read, or returns None where each row gives its `text` or its chat."""
    columns: dict[str, list[Any]] = defaultdict(list)
    for row in rows:
        for name, cell in row.items():
            columns[name].append(cell)
    names = list(columns)
    if not names:
        return None
    if text_column is not None:
        if plain_name(text_column) not in names:
            raise UsageError(f"--text-column: {file} has no column '{text_column}'; it has {listed(names)}")
        return plain_name(text_column)
    if any(map(turns.in_row, rows)):
        return None
    if any(map(_is_prose, _texts(columns.get(TEXT, [])))):
        return None

    candidates = _candidates(columns)
    if TEXT in names:
        # It is empty, a flag or single words, so it yields only to prose in the same rows.
        with_text = [row for row in rows if TEXT in row]
        rivals = [name for name in candidates if name != TEXT and any(row.get(name) for row in with_text)]
        if not rivals:
            return None
        candidates = [TEXT, *rivals]
    if len(candidates) == 1:
        return candidates[0]
    cause = "none has prose"
    if candidates:
        cause = f"the text may be in {listed(candidates)}"
    raise InputError(f"{file} has the columns {listed(names)}, and {cause}; name the one to use with --text-column")


def _candidates(columns: Mapping[str, list[Any]]) -> list[str]:
    """Lists the columns with prose; failing those, those with labels or a usual name, or the only one."""
    texts = {name: _texts(cells) for name, cells in columns.items()}
    prose = [name for name in columns if any(map(_is_prose, texts[name]))]
    prose = [name for name in prose if not _is_metadata(name, texts[name])]
    prose = [name for name in prose if not _is_figures(columns[name])]
    main = [name for name in prose if not _is_labels(columns[name], texts[name])]
    if main:
        return main
    usual = [name for name in columns if name in _TEXT_NAMES and texts[name]]
    if prose or usual:
        return list(dict.fromkeys(prose + usual))
    if len(columns) == 1:
        [name] = columns
        if any(map(_WORD.search, texts[name])) and not _is_metadata(name, texts[name]):
            return [name]
    return []


def _texts(cells: Sequence[Any]) -> list[str]:
    texts = (turns.text_in(cell).strip() for cell in cells if isinstance(cell, (str, list, Mapping)))
    return list(filter(None, texts))


def _is_prose(text: str) -> bool:
    """Whether it has several words, unlike an id, a date or an address."""
    start = text[:200]
    if len(start.split()) > 1 and _WORD.search(text):
        return True
    # The scripts that put no spaces between words have no case either.
    return not start.isascii() and any(unicodedata.category(char) == "Lo" for char in start)


def _is_metadata(name: str, texts: Sequence[str]) -> bool:
    """Whether it says who wrote the text, when, or of what kind it is."""
    if not _METADATA.fullmatch(name):
        return False
    return all(len(text.split()) <= _MOST_METADATA_WORDS for text in texts)


def _is_figures(cells: Sequence[Any]) -> bool:
    """Whether it holds numbers or dates, with at most a short remark such as "see note" here and there."""
    filled = [str(cell) for cell in cells if cell is not None and cell != ""]
    worded = [cell for cell in filled if _WORD.search(cell)]
    if len(worded) * 2 >= len(filled):
        return False
    return all(len(cell.split()) <= _MOST_LABEL_WORDS for cell in worded)


def _is_labels(cells: Sequence[Any], texts: Sequence[str]) -> bool:
    """Whether it holds a few short values many times over, or lists of tags."""
    lists = [cell for cell in cells if isinstance(cell, list)]
    if lists and not any(map(turns.is_chat, lists)):
        return all(len(turns.text_in(item).split()) <= _MOST_LABEL_WORDS for cell in lists for item in cell)
    if len(set(texts)) * _LEAST_ROWS_A_LABEL > len(texts):
        return False
    return all(len(text.split()) <= _MOST_LABEL_WORDS for text in texts)
