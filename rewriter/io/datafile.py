"""The output's data files. Every offset follows from shapes, so threads fill them in any order."""

from __future__ import annotations

import ctypes
import dataclasses
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnx_qmoe.io.handles import opened_at
from onnx_qmoe.io.staging import data_path
from onnx_qmoe.io.tensors import FileTensor, byte_range, bytes_of, is_on_disk, replace_tensors

INLINE_BELOW = 1024  # bytes; shape inference must find small constants in the graph itself
# As ONNX Runtime's own files. It maps them on Windows too, where it starts each view at the 64 KiB boundary below.
ALIGNMENT = 4096
_COPY_BYTES = 32 << 20


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


class Pending(ir.LazyTensor):
    """A tensor that the quantizer has yet to produce. Once laid out, `place` says where it goes."""

    __slots__ = ("place",)
    place: FileTensor | np.ndarray

    def write(self, start: int, array: np.ndarray) -> None:
        data = bytes_of(array)
        assert start + len(data) <= self.nbytes
        if isinstance(self.place, np.ndarray):
            bytes_of(self.place)[start : start + len(data)] = data
        else:
            _write(self.place, start, data)


def _write(tensor: FileTensor, start: int, data: np.ndarray) -> None:
    with opened_at(tensor.file, (tensor.offset or 0) + start, "r+") as file:
        while len(data):
            data = data[file.write(data.data) :]


@dataclasses.dataclass(frozen=True)
class Copy:
    """A piece of a tensor that we do not change."""

    source: ir.TensorProtocol
    target: FileTensor
    start: int
    nbytes: int

    def run(self) -> None:
        start, stop = self.start, self.start + self.nbytes
        if isinstance(self.source, FileTensor):
            start += self._within_the_kernel(self.source)
        if start < stop:
            _write(self.target, start, byte_range(self.source, start, stop))

    def _within_the_kernel(self, source: FileTensor) -> int:
        """Copies as much as the operating system will from file to file, and returns the number of bytes."""
        if not hasattr(os, "copy_file_range"):
            return 0
        offsets = [(tensor.offset or 0) + self.start for tensor in (source, self.target)]
        try:
            with source.file.open("rb") as reading, self.target.file.open("r+b") as writing:
                return os.copy_file_range(reading.fileno(), writing.fileno(), self.nbytes, *offsets)
        except OSError:  # not between these file systems; a real fault shows again in the plain copy
            return 0


class DataFile:
    """Moves a model's large tensors to one file, and lists the copies that this takes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.sizes = {path: 0}
        self.copies: list[Copy] = []
        self._placed: dict[int, tuple[ir.TensorProtocol, Path, int]] = {}

    @property
    def nbytes(self) -> int:
        return sum(self.sizes.values())

    def lay_out(self, model: ir.Model) -> None:
        replace_tensors(model, self.place)

    def place(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        """Gives the tensor a place in a file, unless it stays in the graph. Returns what the graph should hold."""
        if tensor.dtype == ir.DataType.STRING or (tensor.nbytes < INLINE_BELOW and not isinstance(tensor, Pending)):
            if is_on_disk(tensor):
                return ir.Tensor(tensor.numpy(), tensor.dtype, name=tensor.name)
            return tensor
        if id(tensor) in self._placed:
            _, file, offset = self._placed[id(tensor)]
            return FileTensor(file, offset, tensor)
        file = self._file_for(tensor.nbytes)
        offset = self._next_offset(file)
        target = FileTensor(file, offset, tensor)
        self._placed[id(tensor)] = tensor, file, offset  # holding the tensor keeps its id unique
        self.sizes[file] = offset + tensor.nbytes
        if isinstance(tensor, Pending):
            tensor.place = target
        else:
            self.copies += _pieces(tensor, target)
        return target

    def _file_for(self, nbytes: int) -> Path:
        return self.path

    def _next_offset(self, file: Path) -> int:
        return aligned(self.sizes.get(file, 0))

    def create(self) -> None:
        for path, nbytes in self.sizes.items():
            with path.open("wb") as file:
                file.truncate(nbytes)
                _reserve(file.fileno(), nbytes)


class Shards(DataFile):
    """Spreads the tensors over several files. One above `most_bytes` gets a file to itself."""

    def __init__(self, model_path: Path, most_bytes: int) -> None:
        super().__init__(data_path(model_path, 0))
        self._model_path, self._most_bytes = model_path, most_bytes

    def _file_for(self, nbytes: int) -> Path:
        for file, taken in self.sizes.items():
            if not taken or self._next_offset(file) + nbytes <= self._most_bytes:
                return file
        return data_path(self._model_path, len(self.sizes))


def _reserve(descriptor: int, nbytes: int) -> None:
    """Reserves the file's blocks, to make writes faster. If this fails, the writes show whether the disk is full."""
    if sys.platform == "linux" and sys.maxsize > 2**32:
        # os.posix_fallocate would write the whole file on a file system that cannot reserve.
        ctypes.CDLL(None).fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(nbytes))


def _pieces(source: ir.TensorProtocol, target: FileTensor) -> Iterator[Copy]:
    step = _COPY_BYTES
    if not (is_on_disk(source) or isinstance(source, ir.Tensor)):  # any other is produced whole for each piece
        step = source.nbytes
    for start in range(0, source.nbytes, step):
        yield Copy(source, target, start, min(step, source.nbytes - start))


def is_mappable(tensor: object) -> bool:
    """Whether the runtime can map it. Inside a graph file it may start at any byte, and kernels need it aligned."""
    if not isinstance(tensor, FileTensor) or tensor.nbytes < INLINE_BELOW:
        return False
    return (tensor.offset or 0) % max(1, tensor.dtype.bitwidth // 8) == 0
