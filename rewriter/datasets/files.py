"""Which files hold the text, and the reader for each, which its suffix tells."""

from __future__ import annotations

import itertools
import lzma
import zlib
from collections.abc import Collection, Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

from onnx_qmoe.datasets.csv_files import parse_csv
from onnx_qmoe.datasets.decoding import COMPRESSED, read_start
from onnx_qmoe.datasets.json_files import parse_json
from onnx_qmoe.datasets.record import Record
from onnx_qmoe.errors import InputError
from onnx_qmoe.text import first_line

_PLAIN = (".txt", ".text", ".md", ".markdown", ".rst", ".raw")
_JSON = (".json", ".jsonl", ".ndjson")
_CSV = (".csv", ".tsv")
_PARQUET = (".parquet", ".pq")
_ARROW = (".arrow",)
_FORMS = ".txt, .md, .json, .jsonl, .ndjson, .csv, .tsv, .parquet or .arrow"
_MOST_FILES = 256
_DESCRIPTIONS = ("readme", "license", "dataset_info", "dataset_infos", "dataset_dict")
_ROWS_AT_A_TIME = 64


def text_files(path: Path) -> list[Path]:
    """Lists the file itself, or an even sample of the text files in a folder."""
    if not path.is_dir():
        if path.exists() and not _is_readable(path):
            raise InputError(f"cannot tell what {path} holds; text comes as {_FORMS}, or as a folder of these")
        return [path]
    visible = [file for file in path.rglob("*") if not any(p.startswith(".") for p in file.relative_to(path).parts)]
    files = sorted(file for file in visible if _is_readable(file) and file.is_file())
    if not all(map(_is_plain, files)):
        files = [file for file in files if not _describes_data_set(file)]
    if not files:
        raise InputError(f"{path} holds no {_FORMS} file")
    return files[:: -(-len(files) // _MOST_FILES)]


def _describes_data_set(file: Path) -> bool:
    if file.name == "state.json":
        return file.with_name("dataset_info.json").exists()
    return file.stem.lower() in _DESCRIPTIONS


def _form(path: Path) -> str:
    if path.suffix.lower() in COMPRESSED:
        path = path.with_suffix("")
        return path.suffix.lower() or _PLAIN[0]
    return path.suffix.lower()


def _is_plain(path: Path) -> bool:
    return _form(path) in _PLAIN


def _is_readable(path: Path) -> bool:
    return _form(path) in (*_PLAIN, *_JSON, *_CSV, *_PARQUET, *_ARROW)


def read_records(path: Path, wanted: Collection[str], limit: int, most_bytes: int) -> Generator[Record, None, None]:
    """Yields the records within the first `limit` characters, and parses at most `most_bytes` of them at once.

    `wanted` names the columns that may hold the text.
    """
    form = _form(path)
    try:
        if form in _PARQUET:
            yield from _read_parquet(path, limit)
        elif form in _ARROW:
            yield from _read_arrow(path, limit)
        elif form in _JSON:
            yield from parse_json(read_start(path, limit), path, wanted, most_bytes)
        elif form in _CSV:
            yield from parse_csv(read_start(path, limit), path, wanted)
        else:
            yield Record(str(path), read_start(path, limit).text)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or first_line(error)}") from None


def _read_parquet(path: Path, limit: int) -> Iterator[Record]:
    """Reads about `limit` bytes of the columns that have strings."""
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as handle:
            file = pyarrow.parquet.ParquetFile(handle, buffer_size=1 << 20, pre_buffer=False)
            batches = file.iter_batches(_ROWS_AT_A_TIME, columns=_string_columns(file.schema_arrow))
            yield from _rows(batches, path, limit)
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise InputError(f"cannot read {path} as Parquet: {first_line(error, 120)}") from None


def _read_arrow(path: Path, limit: int) -> Iterator[Record]:
    """Reads about `limit` bytes of the columns that have strings."""
    import pyarrow

    try:
        with pyarrow.memory_map(str(path)) as handle:
            stream = pyarrow.ipc.open_stream(handle)
            columns = _string_columns(stream.schema)
            batches = (
                batch.select(columns).slice(first, _ROWS_AT_A_TIME)
                for batch in stream
                for first in range(0, batch.num_rows, _ROWS_AT_A_TIME)
            )
            yield from _rows(batches, path, limit)
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise InputError(f"cannot read {path} as an Arrow stream: {first_line(error, 120)}") from None


def _string_columns(schema: Any) -> list[str]:
    """Names the columns with text in them. That leaves out images and sound, which are most of some files."""
    return [field.name for field in schema if _has_strings(field.type)]


def _has_strings(data_type: Any) -> bool:
    import pyarrow

    if pyarrow.types.is_dictionary(data_type):
        return _has_strings(data_type.value_type)
    if isinstance(data_type, pyarrow.BaseExtensionType):
        return _has_strings(data_type.storage_type)
    if data_type in (pyarrow.string(), pyarrow.large_string(), pyarrow.string_view()):
        return True
    fields = [data_type.field(number) for number in range(data_type.num_fields)]
    if {field.name for field in fields} == {"bytes", "path"}:  # how Hugging Face stores an image or a sound
        return False
    return any(_has_strings(field.type) for field in fields)


def _rows(batches: Iterable[Any], path: Path, limit: int) -> Iterator[Record]:
    numbers = itertools.count(1)
    for batch in batches:
        if batch.num_columns == 0:
            return
        for row in batch.to_pylist():
            yield Record(f"{path}, row {next(numbers)}", row)
        limit -= batch.nbytes
        if limit <= 0:
            return
