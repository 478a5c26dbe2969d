"""Hands a file to the reader of its form, which its suffix tells."""

from __future__ import annotations

import lzma
import zlib
from collections.abc import Collection
from pathlib import Path

from onnx_qmoe.datasets.arrow_files import read_arrow, read_parquet
from onnx_qmoe.datasets.csv_files import parse_csv
from onnx_qmoe.datasets.decoding import COMPRESSED, read_start
from onnx_qmoe.datasets.json_files import parse_json
from onnx_qmoe.datasets.json_layouts import unpack
from onnx_qmoe.datasets.record import Record
from onnx_qmoe.errors import InputError
from onnx_qmoe.text import first_line

_PLAIN = (".txt", ".text", ".md", ".markdown", ".rst", ".raw")
_JSON = (".json", ".jsonl", ".ndjson")
_CSV = (".csv", ".tsv")
_PARQUET = (".parquet", ".pq")
_ARROW = (".arrow",)
FORMS = ".txt, .md, .json, .jsonl, .ndjson, .csv, .tsv, .parquet or .arrow"


def _form(path: Path) -> str:
    if path.suffix.lower() in COMPRESSED:
        path = path.with_suffix("")
        return path.suffix.lower() or _PLAIN[0]
    return path.suffix.lower()


def is_plain(path: Path) -> bool:
    return _form(path) in _PLAIN


def is_readable(path: Path) -> bool:
    return _form(path) in (*_PLAIN, *_JSON, *_CSV, *_PARQUET, *_ARROW)


def read_records(path: Path, limit: int, wanted: Collection[str]) -> list[Record]:
    """Reads the records within the first `limit` characters. `wanted` names the columns that may hold the text."""
    form = _form(path)
    try:
        if form in _PARQUET:
            return read_parquet(path, limit)
        if form in _ARROW:
            return read_arrow(path, limit)
        start = read_start(path, limit)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or first_line(error)}") from None
    if form in _JSON:
        return unpack(parse_json(start, path), wanted, start.is_cut)
    if form in _CSV:
        return parse_csv(start, path, wanted)
    return [Record(str(path), start.text)]
