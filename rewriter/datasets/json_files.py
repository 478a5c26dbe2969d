"""The values of a JSON file."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from pathlib import Path

from onnx_qmoe.datasets.decoding import Start
from onnx_qmoe.datasets.record import Record
from onnx_qmoe.errors import InputError

_DECODER = json.JSONDecoder(strict=False)
_VALUE_START = re.compile(r"[^\s,\ufeff]")
_STRING_OR_MARK = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{},]', re.DOTALL)
_CLOSERS = {"[": "]", "{": "}"}
_MOST_DEPTH = 1000  # which is more than Python parses


@dataclass
class _Container:
    """An array or an object that is still open."""

    closer: str
    end: int  # of its last whole item
    items: int = 0


def parse_json(start: Start, path: Path) -> list[Record]:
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
