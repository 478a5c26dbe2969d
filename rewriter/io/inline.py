"""Parses a graph file and leaves the weights that are inside it on the disk, to be read as external data is.

protobuf would copy them all into memory, and cannot say where a field lies. So this walks the few messages that are
large enough to hold weights, and protobuf parses the rest.
"""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import onnx
from google.protobuf.message import DecodeError

OWN_FILE = "<the graph file>"  # the location of such a tensor; the file's real name need not be UTF-8
_SMALL_FILE = 64 << 20  # protobuf alone is quicker
_SMALL_FIELD = 1 << 14
_DEEPEST = 100  # as in protobuf
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_TENSOR = onnx.TensorProto
_TOWARDS_WEIGHTS = frozenset({"graph", "functions", "initializer", "node", "attribute", "t", "g", "graphs"})


class _Field(NamedTuple):
    number: int
    start: int  # of its tag
    content: int  # after its length; `end` if it has none
    end: int

    @property
    def is_large(self) -> bool:
        return self.end - self.content >= _SMALL_FIELD


def parse_without_weights(path: Path) -> onnx.ModelProto:
    """Parses a model, whose large tensors point into the file if that is large. Raises DecodeError if it is bad."""
    if path.stat().st_size < _SMALL_FILE:
        return onnx.ModelProto.FromString(path.read_bytes())
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return onnx.ModelProto.FromString(_without_weights(data, 0, len(data), onnx.ModelProto.DESCRIPTOR, 0))


def _without_weights(data: mmap.mmap, start: int, end: int, kind: Any, depth: int) -> bytes:
    """Copies one message, with a reference in place of the data of each large tensor in it."""
    if depth > _DEEPEST:
        raise DecodeError
    if kind is _TENSOR.DESCRIPTOR:
        return _as_external(data, start, end)
    pieces, done = [], start
    for field in _fields(data, start, end):
        if not field.is_large:
            continue
        declared = kind.fields_by_number.get(field.number)
        if declared is not None and declared.message_type is not None and declared.name in _TOWARDS_WEIGHTS:
            inner = _without_weights(data, field.content, field.end, declared.message_type, depth + 1)
            tag = _as_varint(field.number << 3 | _DELIMITED)
            pieces += [data[done : field.start], tag, _as_varint(len(inner)), inner]
            done = field.end
    return b"".join([*pieces, data[done:end]])


def _as_external(data: mmap.mmap, start: int, end: int) -> bytes:
    """Makes a tensor external if it has raw data, or packed float32 numbers, which have the same bytes."""
    numbers = (_TENSOR.RAW_DATA_FIELD_NUMBER, _TENSOR.FLOAT_DATA_FIELD_NUMBER)
    payloads = [field for field in _fields(data, start, end) if field.number in numbers]
    if len(payloads) != 1 or not payloads[0].is_large:
        return data[start:end]
    [field] = payloads
    tensor = _TENSOR.FromString(data[start : field.start] + data[field.end : end])
    is_raw = field.number == _TENSOR.RAW_DATA_FIELD_NUMBER and tensor.data_type != _TENSOR.STRING
    if tensor.data_location == _TENSOR.EXTERNAL or not (is_raw or tensor.data_type == _TENSOR.FLOAT):
        return data[start:end]
    tensor.data_location = _TENSOR.EXTERNAL
    del tensor.external_data[:]
    for key, value in {"location": OWN_FILE, "offset": field.content, "length": field.end - field.content}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor.SerializeToString()


def _fields(data: mmap.mmap, start: int, end: int) -> Iterator[_Field]:
    while start < end:
        tag, content = _read_varint(data, start, end)
        if tag & 7 == _DELIMITED:
            length, content = _read_varint(data, content, end)
            stop = content + length
        elif tag & 7 == _VARINT:
            content = stop = _read_varint(data, content, end)[1]
        elif tag & 7 in _FIXED_BYTES:
            content = stop = content + _FIXED_BYTES[tag & 7]
        else:
            raise DecodeError
        if stop > end or not tag >> 3:
            raise DecodeError
        yield _Field(tag >> 3, start, content, stop)
        start = stop


def _read_varint(data: mmap.mmap, start: int, end: int) -> tuple[int, int]:
    """Reads a number, and returns it with the position after it."""
    number = 0
    for at in range(start, min(end, start + 10)):
        number |= (data[at] & 127) << 7 * (at - start)
        if data[at] < 128:
            return number, at + 1
    raise DecodeError


def _as_varint(number: int) -> bytes:
    if number < 128:
        return bytes([number])
    return bytes([number & 127 | 128]) + _as_varint(number >> 7)
