"""What every reader gives: a value and where it was found."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple


class Record(NamedTuple):
    place: str  # for messages
    value: Any


def plain_name(name: object) -> str:
    """A column's name as it is compared: without case or padding."""
    return str(name).strip().lower()


def column_names(header: Sequence[object]) -> list[str]:
    """A distinct name for each column. One without a name gets its position, from 0, and a repeated one both."""
    names = [plain_name(cell) for cell in header]
    counts = Counter(names)
    for position, name in enumerate(names):
        if not name:
            names[position] = str(position)
        elif counts[name] > 1:
            names[position] = f"{name}.{position}"
    return names


def listed(names: Sequence[str]) -> str:
    """The first few names, for a message."""
    shown = [repr(name[:40]) for name in names[:12]]
    if len(names) > len(shown):
        shown.append("...")
    return ", ".join(shown)
