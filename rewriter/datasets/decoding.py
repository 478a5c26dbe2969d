"""The start of a file as text: decompressed, then decoded."""

from __future__ import annotations

import bz2
import gzip
import io
import json
import lzma
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from onnx_qmoe.errors import InputError

COMPRESSED: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_MOST_BYTES_A_CHARACTER = 4


class Start(NamedTuple):
    """As much of a file as is read."""

    text: str
    is_cut: bool


def read_start(path: Path, limit: int) -> Start:
    """Reads the first `limit` characters, with every kind of line end as a newline. Refuses a binary file."""
    most_bytes = (limit + 2) * _MOST_BYTES_A_CHARACTER  # with a byte order mark, and one character to show a cut
    with COMPRESSED.get(path.suffix.lower(), open)(path, "rb") as file:
        data = file.read(most_bytes)
    encoding = _detect_encoding(data)
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding, "surrogatepass").read(limit + 1)
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text, nor in another usual encoding; save it as UTF-8") from None
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text, for it has null bytes; save it as UTF-8")
    if not encoding.startswith("utf"):
        _refuse_corrupt_utf8(data, path)
    # Files that were joined keep their byte order marks.
    return Start(text[:limit].replace("\n\ufeff", "\n").lstrip("\ufeff"), is_cut=len(text) > limit)


def _detect_encoding(data: bytes) -> str:
    import chardet

    found = chardet.detect(
        data,
        max_bytes=len(data) + 1,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        prefer_superset=True,
        compat_names=False,
    )
    # It names none for Unicode with many control codes, or with half of a surrogate pair.
    return found["encoding"] or json.detect_encoding(data)


def _refuse_corrupt_utf8(data: bytes, path: Path) -> None:
    """Raises for UTF-8 with stray bytes, which passes for a code page that would garble every other accent."""
    as_utf8 = data.decode("utf-8", "replace")
    stray = as_utf8.count("\ufffd")
    sound = len(as_utf8) - len(as_utf8.encode("ascii", "ignore")) - stray
    if 0 < stray <= sound:
        line = as_utf8.count("\n", 0, as_utf8.index("\ufffd")) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8, though the rest is; save it all as UTF-8")
