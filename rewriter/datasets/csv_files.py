"""The rows of a CSV or TSV file, each by its columns' names."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from onnx_qmoe.datasets.decoding import Start
from onnx_qmoe.datasets.headers import MOST_TITLE_ROWS, Row, find_header, is_name, is_split
from onnx_qmoe.datasets.record import Record, column_names, plain_name
from onnx_qmoe.errors import InputError

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # which no decoded text has
_SAMPLE_CHARACTERS = 1 << 16
_SAMPLE_ROWS = 200


def parse_csv(start: Start, path: Path, wanted: Collection[str]) -> list[Record]:
    """Parses the rows under the header. `wanted` names the columns that may hold the text."""
    usual_limit = csv.field_size_limit(len(start.text) + 1)
    try:
        return _records(start, path, wanted)
    finally:
        csv.field_size_limit(usual_limit)


def _records(start: Start, path: Path, wanted: Collection[str]) -> list[Record]:
    delimiter = _sniff_delimiter(_sample(start.text, wanted))
    reader = csv.reader(io.StringIO(start.text), delimiter=delimiter)
    rows = (Row(reader.line_num, cells) for cells in reader if "".join(cells).strip())
    first_rows = list(itertools.islice(rows, _SAMPLE_ROWS))
    if not first_rows:
        return []
    header = find_header(first_rows, wanted)
    names = column_names(header.cells)
    if len(names) == 1:
        if is_split([row for row in first_rows if row.line > header.line]):
            raise InputError(f"{path}, line {header.line}: one name stands over several columns; name each of them")
        delimiter = _NO_DELIMITER  # so its commas need no quotes

    repeated_header = [cell.lstrip(" ") for cell in header.cells]  # as in files that were joined
    wanted_names = [name for name in names if name in wanted]
    records = []
    for line, cells in _rows_below(header.line, start, delimiter, path):
        if "".join(cells[len(names) :]).strip():
            counts = f"{len(cells)} cells under a header of {len(names)}"
            raise InputError(f"{path}, line {line}: there are {counts}; put quotes around text that has {delimiter!r}")
        if not cells or cells == repeated_header:
            continue
        row: dict[str, str | None] = dict(zip(names, cells, strict=False))
        for name in wanted_names:  # the row may end before them
            row.setdefault(name, None)
        records.append(Record(f"{path}, line {line}", row))
    return records


def _sample(text: str, wanted: Collection[str]) -> str:
    """The line that names a wanted column, whose punctuation cannot be that of prose; else the file's start."""
    start = text[:_SAMPLE_CHARACTERS]
    for line in start.split("\n")[:MOST_TITLE_ROWS]:
        cells = [plain_name(cell).strip('"') for cell in re.split(f"[{_DELIMITERS}]", line)]
        others = [cell for cell in cells if cell not in wanted]
        if len(cells) > 1 and len(others) < len(cells) and all(map(is_name, others)):
            return line
    return start


def _sniff_delimiter(sample: str) -> str:
    """The delimiter that CleverCSV finds to give the most regular rows."""
    # Its Sniffer also scores the cells' types, which favours cutting prose at its commas.
    from clevercsv.detect_pattern import pattern_score
    from clevercsv.dialect import SimpleDialect

    return max(_DELIMITERS, key=lambda delimiter: pattern_score(sample, SimpleDialect(delimiter, '"', "")))


def _rows_below(header_line: int, start: Start, delimiter: str, path: Path) -> Iterator[Row]:
    """Parses strictly, since a stray quote would swallow the rows after it. A row that the limit cuts is dropped."""
    lines = io.StringIO(start.text)
    below = itertools.islice(lines, header_line, None)
    reader = csv.reader(below, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = header_line + 1
    try:
        for cells in reader:
            if start.is_cut and lines.tell() == len(start.text):
                return
            yield Row(line, cells)
            line = header_line + reader.line_num + 1
    except csv.Error:
        if start.is_cut and lines.tell() == len(start.text):
            return
        cause = "a cell starts with a quote but does not end with one"
        raise InputError(f"{path}, line {line}: {cause}; put quotes around it, and double those inside") from None
