"""Numbers and names as people read them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from decimal import Decimal

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def printable(text: str) -> str:
    """Text from a model, with control characters spelt out so that it cannot drive a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def first_line(error: BaseException | str, limit: int = 300) -> str:
    line = " ".join(str(error).split()) or type(error).__name__
    return line if len(line) <= limit else f"{line[: limit // 3]} ... {line[-limit * 2 // 3 :]}"


def quantity(count: float, unit: str = "") -> str:
    prefix = ""
    for larger in ("k", "M", "G", "T"):
        if abs(count) < 999.5:
            break
        count, prefix = count / 1000, larger
    return f"{count:.3g} {prefix}{unit}".rstrip()


def size(nbytes: float) -> str:
    return quantity(nbytes, "B")


def duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def some_names(names: Iterable[str]) -> str:
    """The first few in quotes, and how many more there are."""
    distinct = list(dict.fromkeys(names))
    listed = ", ".join(f"'{name}'" for name in distinct[:3])
    return f"{listed} and {len(distinct) - 3} more" if len(distinct) > 3 else listed


def parse_size(text: str) -> int | None:
    """Bytes, from the likes of 12GB, 1.5 GiB or 800m."""
    found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([kmgt]i?)?b?\s*", text.lower())
    return int(Decimal(found[1]) * _UNITS[found[2] or ""]) if found else None
