"""A file as records: the rows of a table, the values of a JSON file, or one plain text."""

from __future__ import annotations

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from onnx_qmoe.errors import InputError
from onnx_qmoe.text import first_line

_COMPRESSED: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_PLAIN = (".txt", ".text", ".md", ".markdown", ".rst", ".raw")
_JSON = (".json", ".jsonl", ".ndjson")
_TABLES = (".csv", ".tsv")
_PARQUET = (".parquet", ".pq")
FORMS = ".txt, .md, .json, .jsonl, .ndjson, .csv, .tsv or .parquet"

_DELIMITERS = ",;\t|"
_MOST_TITLE_ROWS = 20
_PARQUET_ROWS = 64  # that are decoded at a time
_WRAPPER = re.compile(r"\s*\{[^\[]*\[")  # as in {"data": [ ...
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")  # files that were joined keep their byte order marks


class Record(NamedTuple):
    place: str  # for messages
    value: Any


class _Start(NamedTuple):
    """As much of a file as is read."""

    text: str
    is_cut: bool


def _form(path: Path) -> str:
    if path.suffix.lower() in _COMPRESSED:
        path = path.with_suffix("")
        return path.suffix.lower() or _PLAIN[0]
    return path.suffix.lower()


def is_plain(path: Path) -> bool:
    return _form(path) in _PLAIN


def is_readable(path: Path) -> bool:
    return _form(path) in (*_PLAIN, *_JSON, *_TABLES, *_PARQUET)


def read_records(path: Path, limit: int, known_columns: Collection[str]) -> list[Record]:
    """Those within the first `limit` characters. A table's header is the row that has one of the `known_columns`."""
    form = _form(path)
    try:
        if form in _PARQUET:
            return list(_parquet_rows(path, limit))
        start = _read_start(path, limit)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or first_line(error)}") from None
    if form in _JSON:
        return list(_json_values(start, path))
    if form in _TABLES:
        return _table_rows(start, path, known_columns)
    return [Record(str(path), start.text)]


def _read_start(path: Path, limit: int) -> _Start:
    not_text = InputError(f"{path} is not UTF-8 text; save it as UTF-8")
    with _COMPRESSED.get(path.suffix.lower(), open)(path, "rb") as file:
        reader = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), errors="surrogatepass")
        try:
            start = _Start(reader.read(limit), is_cut=bool(reader.read(1)))
        except UnicodeError:
            raise not_text from None
    if "\0" in start.text:
        raise not_text
    return start


def _json_values(start: _Start, path: Path) -> Iterator[Record]:
    """One after another, in an array or not, whatever the suffix says: tools write lines into .json files too."""
    text, decoder = start.text, json.JSONDecoder(strict=False)
    position, line, counted = _skip_separators(text, 0), 1, 0
    in_array = text.startswith("[", position) and not re.match(r"\s*\[.*\]\s*\n\s*\[", text)
    position += in_array
    while (position := _skip_separators(text, position)) < len(text):
        line, counted = line + text.count("\n", counted, position), position
        if in_array and text[position] == "]":
            in_array, position = False, position + 1
            continue
        try:
            value, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            if not start.is_cut or not _runs_to_the_end(error, text):
                raise InputError(f"{path}, line {line}: this is not JSON ({first_line(error, 80)})") from None
            wrapper = _WRAPPER.match(text)
            if wrapper is None or position > wrapper.end() or in_array:
                return
            in_array, position = True, wrapper.end()
            continue
        yield Record(f"{path}, line {line}", value)
    if in_array and not start.is_cut:
        raise InputError(f"{path} ends before its JSON array does; it may have been cut short")


def _skip_separators(text: str, position: int) -> int:
    found = _BETWEEN_VALUES.match(text, position)
    assert found is not None
    return found.end()


def _runs_to_the_end(error: Exception, text: str) -> bool:
    """Whether the fault lies in the last line that was read, which the limit has cut."""
    return isinstance(error, json.JSONDecodeError) and "\n" not in text[error.pos :].rstrip()


def _table_rows(start: _Start, path: Path, known_columns: Collection[str]) -> list[Record]:
    usual_limit = csv.field_size_limit(len(start.text) + 1)
    try:
        delimiter, skipped = _find_header(start.text, known_columns)
        reader = csv.reader(io.StringIO(start.text), delimiter=delimiter)
        rows = [(reader.line_num, row) for row in itertools.islice(reader, skipped, None)]
    finally:
        csv.field_size_limit(usual_limit)
    if not rows:
        return []
    header, records = rows[0][1], []
    for line, row in rows[1 : len(rows) - start.is_cut]:
        if len(header) == 1:
            row = [delimiter.join(row)]
        if any(cell.strip() for cell in row[len(header) :]):
            counts = f"{len(row)} cells under a header of {len(header)}"
            raise InputError(f"{path}, line {line}: there are {counts}; put quotes around text that has '{delimiter}'")
        if row != header:
            records.append(Record(f"{path}, line {line}", dict(itertools.zip_longest(header, row[: len(header)]))))
    return records


def _find_header(text: str, known_columns: Collection[str]) -> tuple[str, int]:
    """The delimiter, and how many rows lie above the header. Without a known column, it is the first widest row."""
    candidates = []
    for delimiter in _DELIMITERS:
        rows = itertools.islice(csv.reader(io.StringIO(text), delimiter=delimiter), _MOST_TITLE_ROWS)
        is_first = True
        for number, row in enumerate(rows):
            names = [cell.strip().lower() for cell in row if cell.strip()]
            is_known = any(name in known_columns for name in names)
            if is_known or (names and is_first):
                candidates.append(((is_known, -number * is_known, len(row)), delimiter, number))
                is_first = False
    _, delimiter, number = max(candidates, key=lambda candidate: candidate[0], default=((), ",", 0))
    return delimiter, number


def _parquet_rows(path: Path, limit: int) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as handle:
            file = pyarrow.parquet.ParquetFile(handle, buffer_size=1 << 20, pre_buffer=False)
            # Images and sound are most of some files.
            textual = [column.path.split(".")[0] for column in file.schema if column.logical_type.type == "STRING"]
            numbers = itertools.count(1)
            for batch in file.iter_batches(_PARQUET_ROWS, columns=list(dict.fromkeys(textual))):
                for row in batch.to_pylist():
                    yield Record(f"{path}, row {next(numbers)}", row)
                limit -= batch.nbytes
                if limit <= 0:
                    return
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise InputError(f"cannot read {path} as Parquet: {first_line(error, 120)}") from None
