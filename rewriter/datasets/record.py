"""What every reader gives: a value and where it was found."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

# About what a parsed value takes in memory, without its characters.
STRING_BYTES = 64
CONTAINER_BYTES = 256


class Record(NamedTuple):
    place: str  # for messages
    value: Any


def within_memory(records: Iterable[Record], most_bytes: int) -> Iterator[Record]:
    """Yields the first records, until they take `most_bytes` of memory."""
    for record in records:
        yield record
        most_bytes -= _estimated_bytes(record.value)
        if most_bytes <= 0:
            return


def _estimated_bytes(value: Any) -> int:
    nbytes, waiting = 0, [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, str):
            nbytes += STRING_BYTES
        elif isinstance(value, list):
            nbytes += CONTAINER_BYTES
            waiting += value
        elif isinstance(value, dict):
            nbytes += CONTAINER_BYTES
            waiting += value.values()
    return nbytes


def plain_name(name: object) -> str:
    """Normalizes a column's name for comparing: without case or padding."""
    return str(name).strip().lower()


def column_names(header: Sequence[object]) -> list[str]:
    """Names each column distinctly. One without a name gets its position, from 0, and a repeated one both."""
    names = [plain_name(cell) for cell in header]
    counts = Counter(names)
    for position, name in enumerate(names):
        if not name:
            names[position] = str(position)
        elif counts[name] > 1:
            names[position] = f"{name}.{position}"
    return names


def listed(names: Sequence[str]) -> str:
    """Lists the first few names, for a message."""
    shown = [repr(name[:40]) for name in names[:12]]
    if len(names) > len(shown):
        shown.append("...")
    return ", ".join(shown)
