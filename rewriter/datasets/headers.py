"""Tells the row that names a table's columns from the titles above it and the data below."""

from __future__ import annotations

import re
import statistics
from collections.abc import Collection, Sequence
from typing import NamedTuple

from onnx_qmoe.datasets.record import plain_name

MOST_TITLE_ROWS = 20
_MOST_TITLE_BLOCK_ROWS = 3
_NAME = re.compile(r"#|[^\W\d][\w.:/()-]{0,39}( [\w/()-]+){0,2}(?<![.:])")


class Row(NamedTuple):
    line: int
    cells: list[str]


def is_name(cell: str) -> bool:
    """Whether a header could have this cell: up to three words that are no number or sentence, or nothing."""
    return not cell or _NAME.fullmatch(cell) is not None


def is_split(rows: Sequence[Row]) -> bool:
    """Whether most rows have several cells. In prose, a space follows the comma."""
    split = [cells for _, cells in rows if len(cells) > 1 and cells[1][:1].strip()]
    return len(split) > len(rows) / 2


def find_header(rows: Sequence[Row], wanted: Collection[str]) -> Row:
    """The header among a table's first rows. Where there is none, an empty one at line 0."""
    rows = _without_title_block(rows, wanted)
    if _heads_one_column(rows[1:], wanted) and not _names_wanted_column(rows[0], rows, wanted):
        return rows[1]
    width = statistics.mode(map(_width, reversed(rows)))
    first_full = next(row for row in rows if _width(row) >= width)

    candidates = []
    for row in rows[:MOST_TITLE_ROWS]:
        has_wanted = _names_wanted_column(row, rows, wanted)
        # Below a full row, which would be a title as wide as the table, both signs are needed.
        if row.line > first_full.line and not (has_wanted and _is_names(row)):
            continue
        if has_wanted or _is_names(row):
            candidates.append(((_width(row), has_wanted), row))
    if candidates:
        return max(candidates, key=lambda candidate: candidate[0])[1]
    if is_split(rows):
        return Row(0, [""] * len(first_full.cells))
    return Row(0, [""])


def _without_title_block(rows: Sequence[Row], wanted: Collection[str]) -> Sequence[Row]:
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


def _is_sentence(row: Row) -> bool:
    """Whether its commas are punctuation, with a space after each."""
    return len(row.cells) > 1 and all(cell.startswith(" ") for cell in row.cells[1:])


def _heads_one_column(rows: Sequence[Row], wanted: Collection[str]) -> bool:
    """Whether the first row is a wanted name alone, over rows of one cell."""
    if len(rows) < 2 or len(rows[0].cells) > 1:
        return False
    return _names_wanted_column(rows[0], rows, wanted) and not is_split(rows[1:])


def _width(row: Row) -> int:
    """Counts up to the last filled cell, since a spreadsheet pads its titles with empty ones."""
    return max(number for number, cell in enumerate(row.cells, 1) if cell.strip())


def _is_names(row: Row) -> bool:
    filled = [cell.strip() for cell in row.cells if cell.strip()]
    if filled == [str(number) for number in range(len(filled))]:  # pandas numbers the columns that have no names
        return True
    return all(map(is_name, filled))


def _names_wanted_column(row: Row, rows: Sequence[Row], wanted: Collection[str]) -> bool:
    """Whether a cell has a wanted name. One that comes again in its column is a value, such as the type "text"."""
    for position, cell in enumerate(row.cells):
        if plain_name(cell) not in wanted:
            continue
        column = [other.cells[position : position + 1] for other in rows if other.cells != row.cells]
        if [cell] not in column:
            return True
    return False
