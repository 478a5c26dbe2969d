"""The rows of Parquet files, and of the Arrow files that Hugging Face's `save_to_disk` writes."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from onnx_qmoe.datasets.record import Record
from onnx_qmoe.errors import InputError
from onnx_qmoe.text import first_line

_ROWS_AT_A_TIME = 64


def read_parquet(path: Path, limit: int) -> list[Record]:
    """Reads about `limit` bytes of the columns that have strings."""
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as handle:
            file = pyarrow.parquet.ParquetFile(handle, buffer_size=1 << 20, pre_buffer=False)
            batches = file.iter_batches(_ROWS_AT_A_TIME, columns=_string_columns(file.schema_arrow))
            return _rows(batches, path, limit)
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise InputError(f"cannot read {path} as Parquet: {first_line(error, 120)}") from None


def read_arrow(path: Path, limit: int) -> list[Record]:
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
            return _rows(batches, path, limit)
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise InputError(f"cannot read {path} as an Arrow stream: {first_line(error, 120)}") from None


def _string_columns(schema: Any) -> list[str]:
    """Leaves out images and sound, which are most of some files."""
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


def _rows(batches: Iterable[Any], path: Path, limit: int) -> list[Record]:
    records: list[Record] = []
    for batch in batches:
        if batch.num_columns == 0:
            break
        for row in batch.to_pylist():
            records.append(Record(f"{path}, row {len(records) + 1}", row))
        limit -= batch.nbytes
        if limit <= 0:
            break
    return records
