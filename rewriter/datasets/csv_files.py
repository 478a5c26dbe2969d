"""The rows of a CSV or TSV file, each by its columns' names."""

from __future__ import annotations

import csv
import io
import itertools
import re
import statistics
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from onnx_qmoe.datasets.decoding import Start
from onnx_qmoe.datasets.record import Record, column_names, plain_name
from onnx_qmoe.errors import InputError

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # which no decoded text has
_SAMPLE_CHARACTERS = 1 << 16
_SAMPLE_ROWS = 200
_MOST_TITLE_ROWS = 20
_MOST_TITLE_BLOCK_ROWS = 3
_NAME = re.compile(r"#|[^\W\d][\w.:/()-]{0,39}( [\w/()-]+){0,2}(?<![.:])")


class _Row(NamedTuple):
    line: int
    cells: list[str]


def parse_csv(start: Start, path: Path, wanted: Collection[str]) -> Iterator[Record]:
    """Parses the rows under the header. `wanted` names the columns that may hold the text."""
    usual_limit = csv.field_size_limit(len(start.text) + 1)
    try:
        yield from _records(start, path, wanted)
    finally:
        csv.field_size_limit(usual_limit)


def _records(start: Start, path: Path, wanted: Collection[str]) -> Iterator[Record]:
    delimiter = _sniff_delimiter(_sample(start.text, wanted))
    lines = io.StringIO(start.text)
    reader = csv.reader(lines, delimiter=delimiter)
    rows = (_Row(reader.line_num, cells) for cells in reader if "".join(cells).strip())
    first_rows = list(itertools.islice(rows, _SAMPLE_ROWS))
    lines.close()  # it holds a copy of the text
    if not first_rows:
        return
    header = _find_header(first_rows, wanted)
    names = column_names(header.cells)
    if len(names) == 1:
        if _is_split([row for row in first_rows if row.line > header.line]):
            raise InputError(f"{path}, line {header.line}: one name stands over several columns; name each of them")
        delimiter = _NO_DELIMITER  # so its commas need no quotes

    repeated_header = [cell.lstrip(" ") for cell in header.cells]  # as in files that were joined
    wanted_names = [name for name in names if name in wanted]
    for line, cells in _rows_below(header.line, start, delimiter, path):
        if "".join(cells[len(names) :]).strip():
            counts = f"{len(cells)} cells under a header of {len(names)}"
            raise InputError(f"{path}, line {line}: there are {counts}; put quotes around text that has {delimiter!r}")
        if not cells or cells == repeated_header:
            continue
        row: dict[str, str | None] = dict(zip(names, cells, strict=False))
        for name in wanted_names:  # the row may end before them
            row.setdefault(name, None)
        yield Record(f"{path}, line {line}", row)


def _sample(text: str, wanted: Collection[str]) -> str:
    """Picks the text to find the delimiter in: the line that names a wanted column, or else the file's start."""
    start = text[:_SAMPLE_CHARACTERS]
    for line in start.split("\n")[:_MOST_TITLE_ROWS]:
        cells = [plain_name(cell).strip('"') for cell in re.split(f"[{_DELIMITERS}]", line)]
        others = [cell for cell in cells if cell not in wanted]
        if len(cells) > 1 and len(others) < len(cells) and all(map(_is_name, others)):
            return line
    return start


def _sniff_delimiter(sample: str) -> str:
    """Returns the delimiter that CleverCSV finds to give the most regular rows."""
    # Its Sniffer also scores the cells' types, which favours cutting prose at its commas.
    from clevercsv.detect_pattern import pattern_score
    from clevercsv.dialect import SimpleDialect

    return max(_DELIMITERS, key=lambda delimiter: pattern_score(sample, SimpleDialect(delimiter, '"', "")))


def _rows_below(header_line: int, start: Start, delimiter: str, path: Path) -> Iterator[_Row]:
    """Parses strictly, since a stray quote would swallow the rows after it. A row that the limit cuts is dropped."""
    lines = io.StringIO(start.text)
    below = itertools.islice(lines, header_line, None)
    reader = csv.reader(below, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = header_line + 1
    try:
        for cells in reader:
            if start.is_cut and lines.tell() == len(start.text):
                return
            yield _Row(line, cells)
            line = header_line + reader.line_num + 1
    except csv.Error:
        if start.is_cut and lines.tell() == len(start.text):
            return
        cause = "a cell starts with a quote but does not end with one"
        raise InputError(f"{path}, line {line}: {cause}; put quotes around it, and double those inside") from None


def _is_name(cell: str) -> bool:
    """Whether a header could have this cell: up to three words that are no number or sentence, or nothing."""
    return not cell or _NAME.fullmatch(cell) is not None


def _is_split(rows: Sequence[_Row]) -> bool:
    """Whether most rows have several cells. In prose, a space follows the comma."""
    split = [cells for _, cells in rows if len(cells) > 1 and cells[1][:1].strip()]
    return len(split) > len(rows) / 2


def _find_header(rows: Sequence[_Row], wanted: Collection[str]) -> _Row:
    """Tells the header from the titles above it and the data below. Without one, makes an empty one at line 0."""
    rows = _without_title_block(rows, wanted)
    if _heads_one_column(rows[1:], wanted) and not _names_wanted_column(rows[0], rows, wanted):
        return rows[1]
    width = statistics.mode(map(_width, reversed(rows)))
    first_full = next(row for row in rows if _width(row) >= width)

    candidates = []
    for row in rows[:_MOST_TITLE_ROWS]:
        has_wanted = _names_wanted_column(row, rows, wanted)
        # Below a full row, which would be a title as wide as the table, both signs are needed.
        if row.line > first_full.line and not (has_wanted and _is_names(row)):
            continue
        if has_wanted or _is_names(row):
            candidates.append(((_width(row), has_wanted), row))
    if candidates:
        return max(candidates, key=lambda candidate: candidate[0])[1]
    if _is_split(rows):
        return _Row(0, [""] * len(first_full.cells))
    return _Row(0, [""])


def _without_title_block(rows: Sequence[_Row], wanted: Collection[str]) -> Sequence[_Row]:
    """Drops the first few lines if they end in a blank one or a sentence, and a header with data follows."""
    for number, row in enumerate(rows[:_MOST_TITLE_BLOCK_ROWS]):
        below = rows[number + 1 :]
        if len(below) < 2 or _names_wanted_column(row, rows, wanted):
            break
        has_gap = below[0].line > row.line + 1
        ends_sentences = _is_sentence(row) and not _is_sentence(below[0])
        if not has_gap and not ends_sentences:
            continue
        if _is_names(below[0]) and not _is_names(below[1]):
            return below
        break
    return rows


def _is_sentence(row: _Row) -> bool:
    """Whether its commas are punctuation, with a space after each."""
    return len(row.cells) > 1 and all(cell.startswith(" ") for cell in row.cells[1:])


def _heads_one_column(rows: Sequence[_Row], wanted: Collection[str]) -> bool:
    """Whether the first row is a wanted name alone, over rows of one cell."""
    if len(rows) < 2 or len(rows[0].cells) > 1:
        return False
    return _names_wanted_column(rows[0], rows, wanted) and not _is_split(rows[1:])


def _width(row: _Row) -> int:
    """Counts up to the last filled cell, since a spreadsheet pads its titles with empty ones."""
    return max(number for number, cell in enumerate(row.cells, 1) if cell.strip())


def _is_names(row: _Row) -> bool:
    filled = [cell.strip() for cell in row.cells if cell.strip()]
    if filled == [str(number) for number in range(len(filled))]:  # pandas numbers the columns that have no names
        return True
    return all(map(_is_name, filled))


def _names_wanted_column(row: _Row, rows: Sequence[_Row], wanted: Collection[str]) -> bool:
    """Whether a cell has a wanted name. One that comes again in its column is a value, such as the type "text"."""
    for position, cell in enumerate(row.cells):
        if plain_name(cell) not in wanted:
            continue
        column = [other.cells[position : position + 1] for other in rows if other.cells != row.cells]
        if [cell] not in column:
            return True
    return False
