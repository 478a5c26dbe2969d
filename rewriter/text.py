"""Numbers and names as people read them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from decimal import Decimal

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def printable(text: str) -> str:
    """Spells out control characters, so that text from a model cannot drive a terminal."""
    return "".join(map(_printable_character, text))


def _printable_character(char: str) -> str:
    if char.isprintable():
        return char
    return repr(char)[1:-1]


def first_line(error: BaseException | str, limit: int = 300) -> str:
    """Puts a message on one line, and cuts out its middle if it is longer than `limit`."""
    line = " ".join(str(error).split()) or type(error).__name__
    if len(line) <= limit:
        return line
    return f"{line[: limit // 3]} ... {line[-limit * 2 // 3 :]}"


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
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 6000:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def plural(count: int, noun: str) -> str:
    if count == 1:
        return f"1 {noun}"
    return f"{count} {noun}s"


def some_names(names: Iterable[str]) -> str:
    """Lists the first few names in quotes, and says how many more there are."""
    distinct = list(dict.fromkeys(names))
    listed = ", ".join(f"'{name}'" for name in distinct[:3])
    if len(distinct) > 3:
        listed += f" and {len(distinct) - 3} more"
    return listed


def parse_size(text: str) -> int | None:
    """Reads a size such as 12GB, 1.5 GiB or 800m as bytes. Returns None for anything else."""
    found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([kmgt]i?|)b?\s*", text.lower())
    if found is None:
        return None
    number, unit = found.groups()
    return int(Decimal(number) * _UNITS[unit])
