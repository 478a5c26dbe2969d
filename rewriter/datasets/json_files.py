"""The records of a JSON file: one after another, in an array, under a key, or in an orient of pandas' `to_json`."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnx_qmoe.datasets import turns
from onnx_qmoe.datasets.decoding import Start
from onnx_qmoe.datasets.record import CONTAINER_BYTES, STRING_BYTES, Record, column_names, listed, plain_name
from onnx_qmoe.errors import InputError

_DECODER = json.JSONDecoder(strict=False)
_VALUE_START = re.compile(r"[^\s,\ufeff]")
_STRING = r'"(?:[^"\\]++|\\.)*+"?'
_STRING_OR_OPENER = re.compile(_STRING + r"|[\[{]", re.DOTALL)
_STRING_OR_MARK = re.compile(_STRING + r"|[\[\]{},]", re.DOTALL)
_CLOSERS = {"[": "]", "{": "}"}
_MOST_DEPTH = 1000  # which is more than Python parses


@dataclass
class _Container:
    """An array or an object that is still open."""

    closer: str
    end: int  # of its last whole item
    items: int = 0


def parse_json(start: Start, path: Path, wanted: Collection[str], most_bytes: int) -> list[Record]:
    """Parses the records that fit into `most_bytes` of memory. `wanted` names the columns that may hold the text."""
    start = _cut_to_fit(start, most_bytes)
    return _unpack(_values(start, path), wanted, start.is_cut)


def _cut_to_fit(start: Start, most_bytes: int) -> Start:
    """Cuts the text where its parsed values would fill the memory. Short ones take many times their length."""
    nbytes = 0
    for token in _STRING_OR_OPENER.finditer(start.text):
        if token[0] in _CLOSERS:
            nbytes += CONTAINER_BYTES
        else:
            nbytes += STRING_BYTES
        if nbytes > most_bytes:
            return Start(start.text[: token.end()], is_cut=True)
    return start


def _values(start: Start, path: Path) -> list[Record]:
    """Parses one value after another, whatever the suffix says: tools write lines into .json files too."""
    text = start.text
    if start.is_cut:
        text = _without_cut_item(text)
    records = []
    line, counted, end = 1, 0, 0
    while found := _VALUE_START.search(text, end):
        line += text.count("\n", counted, found.start())
        counted = found.start()
        try:
            value, end = _DECODER.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            if error.pos >= len(text.rstrip()):
                raise InputError(f"{path} ends before its JSON does; it may have been cut short") from None
            cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
            raise InputError(f"{path}, line {error.lineno}: this is not JSON ({cause})") from None
        except (ValueError, RecursionError):
            raise InputError(f"{path}, line {line}: this JSON is nested too deeply, or a number is too long") from None
        records.append(Record(f"{path}, line {line}", value))
    return records


def _without_cut_item(text: str) -> str:
    """Drops the item that the size limit has cut, and closes the brackets around those before it."""
    containers: list[_Container] = []
    end_of_values = 0
    for token in _STRING_OR_MARK.finditer(text):
        mark = token[0]
        if mark in _CLOSERS:
            containers.append(_Container(_CLOSERS[mark], token.end()))
        elif containers and mark == ",":
            containers[-1].end = token.start()
            containers[-1].items += 1
        elif containers and mark == containers[-1].closer:
            containers.pop()
        if not containers and token.end() < len(text):
            end_of_values = token.end()
        if len(containers) > _MOST_DEPTH:
            return text
    if end_of_values or not containers:
        return text[:end_of_values]
    # The records are in the container with the most items; what is open inside it is part of one.
    depth = max(range(len(containers)), key=lambda level: containers[level].items)
    closers = [container.closer for container in reversed(containers[: depth + 1])]
    return text[: containers[depth].end] + "".join(closers)


def _unpack(values: list[Record], wanted: Collection[str], is_cut: bool) -> list[Record]:
    """Turns a file's top-level values into its records."""
    if len(values) == 1:
        place, whole = values[0]
        items = _items(whole, wanted, place, is_cut)
        if items is not None:
            values = _numbered(place, items)
    if _is_grid([record.value for record in values]):
        return _grid_rows(values, wanted)
    records = []
    for place, value in values:
        if _is_array_of(dict, value) and not turns.is_chat(value):  # arrays that were joined
            records += _numbered(place, value)
        else:
            records.append(Record(place, value))
    return records


def _numbered(place: str, items: list[Any]) -> list[Record]:
    return [Record(f"{place}, item {number}", item) for number, item in enumerate(items, 1)]


def _items(whole: Any, wanted: Collection[str], place: str, is_cut: bool) -> list[Any] | None:
    """Returns the records in a file's only value, or None if it is itself one."""
    if isinstance(whole, list):
        return whole
    if not isinstance(whole, dict) or not whole or _is_record(whole, wanted):
        return None
    values = list(whole.values())
    if _are_numbers(whole) and not _is_array_of(dict, values):  # a Series
        return values
    if isinstance(whole.get("columns"), list) and _is_array_of(list, whole.get("data")):  # orient="split"
        return [dict(zip(column_names(whole["columns"]), row, strict=False)) for row in whole["data"] if row]
    if whole.keys() == {"name", "index", "data"} and isinstance(whole["data"], list):  # and so for a Series
        return whole["data"]

    columns = _columns(whole, wanted)
    if columns is not None:
        if is_cut and not _has_wanted(columns, wanted):
            cause = f"is stored by column, and too large to read past {listed(list(columns))}"
            raise InputError(f"{place}: this {cause}; name one with --text-column, or save it as JSON Lines")
        return _transposed(columns, wanted)
    if _is_table_of_objects(values):  # orient="index"
        return values
    return _wrapped(whole, wanted, place, is_cut)


def _is_record(whole: dict[str, Any], wanted: Collection[str]) -> bool:
    """Whether it has a text or a chat of its own."""
    row = {plain_name(name): value for name, value in whole.items()}
    if turns.is_turn(row):
        return True
    for name in row.keys() & wanted:
        if turns.is_chat(row[name]):
            return True
        is_remark = name in ("message", "comment") and len(wanted) > 1  # as in {"message": "OK", "data": [...]}
        if isinstance(row[name], str) and not is_remark:
            return True
    return False


def _columns(whole: dict[str, Any], wanted: Collection[str]) -> dict[str, dict[Any, Any]] | None:
    """Returns each column's cells by their row's label, if the values are columns."""
    values = list(whole.values())
    if all(isinstance(value, list) for value in values):
        if any(_is_array_of(dict, value) or _is_grid(value) for value in values):
            return None
        if len(set(map(len, values))) > 1 and not _has_wanted(whole, wanted):
            return None
        return {name: dict(enumerate(cells)) for name, cells in whole.items()}
    if _is_table_of_objects(values) and _is_by_column(whole, wanted):
        return whole
    return None


def _transposed(columns: dict[str, dict[Any, Any]], wanted: Collection[str]) -> list[Any]:
    """Turns columns into rows. A wanted column is in each, even if the size limit has cut it short."""
    blank = {name: None for name in columns if plain_name(name) in wanted}
    rows: dict[Any, dict[str, Any]] = defaultdict(blank.copy)
    for name, cells in columns.items():
        for label, cell in cells.items():
            rows[label][name] = cell
    return list(rows.values())


def _is_table_of_objects(values: list[Any]) -> bool:
    """Whether they are objects with keys in common, unlike a file's data and its metadata."""
    if not all(isinstance(value, dict) for value in values):
        return False
    if len(values) == 1:
        return not any(isinstance(cell, list) and not turns.is_chat(cell) for cell in values[0].values())
    return not values[0].keys().isdisjoint(values[1])


def _is_by_column(whole: dict[str, dict[str, Any]], wanted: Collection[str]) -> bool:
    """Tells orient="columns" from orient="index"."""
    inner = next(iter(whole.values()))
    if _has_wanted(whole, wanted) != _has_wanted(inner, wanted):
        return _has_wanted(whole, wanted)
    if _are_numbers(whole) != _are_numbers(inner):
        return _are_numbers(inner)
    return len(inner) >= len(whole)


def _wrapped(whole: dict[str, Any], wanted: Collection[str], place: str, is_cut: bool) -> list[Any] | None:
    """Returns the records under the largest key, as in {"version": 1, "data": [...]}, and in other splits."""
    largest = max(whole.values(), key=lambda value: len(str(value)))
    if not _is_array_of(dict, largest):
        return _items(largest, wanted, place, is_cut)
    splits = [value for value in whole.values() if _is_array_of(dict, value)]
    return [item for split in splits if _keys(split) == _keys(largest) for item in split]


def _keys(records: list[Any]) -> set[str]:
    return set(next(filter(None, records), ()))


def _is_grid(rows: list[Any]) -> bool:
    """Whether they are arrays of plain cells and of one length, as with orient="values"."""
    if not rows or not all(isinstance(row, list) for row in rows):
        return False
    if len(set(map(len, rows))) > 1:
        return False
    return not any(isinstance(cell, dict) for row in rows for cell in row)


def _grid_rows(rows: list[Record], wanted: Collection[str]) -> list[Record]:
    """Names the cells by their position, or by the first row if that is a header."""
    first = rows[0].value
    header = [""] * len(first)
    is_all_names = all(isinstance(cell, str) and len(cell.split()) == 1 for cell in first)
    if is_all_names and _has_wanted(first, wanted):
        header, rows = first, rows[1:]
    names = column_names(header)
    return [Record(place, dict(zip(names, cells, strict=True))) for place, cells in rows]


def _is_array_of(kind: type, value: Any) -> bool:
    """Whether it has items of this kind, and nothing else but nulls."""
    if not isinstance(value, list):
        return False
    return {type(item) for item in value if item is not None} == {kind}


def _has_wanted(names: Iterable[Any], wanted: Collection[str]) -> bool:
    return any(plain_name(name) in wanted for name in names)


def _are_numbers(names: Iterable[str]) -> bool:
    return all(name.isdigit() for name in names)
