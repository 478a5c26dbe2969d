"""Cuts a job's weights into chunks, and reads one into a thread's staging bytes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from onnx_qmoe.cupy_kernels.arrays import FLOAT32, SOURCE_TYPES
from onnx_qmoe.cupy_kernels.coded import Coded
from onnx_qmoe.cupy_kernels.scheme import Parts, Staging
from onnx_qmoe.io.arrays import (
    as_stored,
    is_coded,
    is_compact,
    is_strided,
    over,
    read_tiles,
    read_view,
    read_weight,
    span,
)
from onnx_qmoe.io.codes import Codes
from onnx_qmoe.io.lazy import storage_order
from onnx_qmoe.io.tensors import bytes_of, read_bytes
from onnx_qmoe.quantization.jobs import Job
from onnx_qmoe.rules.graph.views import Weight

HELD_FOR_A_CHUNK = 8  # times its bytes: with its weights in float32, and its codes
MOST_MATRICES = 1024  # in one chunk
_ROW_MULTIPLE = 128
_ALIGNMENT = 256


class Chunk(NamedTuple):
    """Some whole matrices of a job, or some rows of one."""

    job: Job
    matrices: range
    rows: range  # of each padded matrix
    nbytes: int

    def parts(self, index: int) -> list[Weight]:
        parts = self.job.matrices[index]
        if len(self.rows) == self.job.shape[0]:
            return list(parts)
        return [part.taken(0, slice(self.rows.start // len(parts), self.rows.stop // len(parts))) for part in parts]


def source_type(job: Job) -> np.dtype | None:
    """Return the type in which the kernel can take the stored bytes, or None if they have to be decoded first."""
    parts = [part for matrix in job.matrices for part in matrix]
    if is_coded(as_stored(parts[0])):
        return None
    types = {part.values.tensor.dtype for part in parts}
    if len(types) != 1 or not all(len(part.views) == 1 and is_strided(part.values) for part in parts):
        return None
    dtype = types.pop().numpy()
    if dtype not in SOURCE_TYPES:
        return None
    return dtype


def _row_bytes(part: Weight) -> int:
    if len(part.views) > 1:  # it is decoded first
        return part.shape[1] * FLOAT32.itemsize
    return part.shape[1] * (part.values.tensor.dtype.bitwidth // 8)


def chunks_of(job: Job, limit: int, some: range | None = None) -> Iterator[Chunk]:
    """Cut all of a job's matrices, or `some`, into chunks of about `limit` bytes."""
    if some is None:
        some = range(len(job.matrices))
    rows, parts = job.shape[0], job.matrices[0]
    real_rows, row_bytes = len(parts) * parts[0].shape[0], _row_bytes(parts[0])
    nbytes = real_rows * max(row_bytes, 1)
    if nbytes <= limit or not job.scheme.can_be_cut or job.ready:
        step = min(max(1, limit // nbytes), MOST_MATRICES)
        for first in range(some.start, some.stop, step):
            matrices = range(first, min(first + step, some.stop))
            yield Chunk(job, matrices, range(rows), nbytes * len(matrices))
        return
    step = max(1, limit // max(row_bytes, 1) // _ROW_MULTIPLE) * _ROW_MULTIPLE
    bounds = [*range(0, real_rows, step), rows]  # the last chunk takes the padding
    for index in some:
        for first, stop in itertools.pairwise(bounds):
            yield Chunk(job, range(index, index + 1), range(first, stop), (min(stop, real_rows) - first) * row_bytes)


class _Pieces:
    """Hands out aligned pieces of the staging bytes."""

    def __init__(self, workspace: Staging, sizes: Sequence[int]) -> None:
        self._free = workspace.staging(sum(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes))

    def take(self, size: int) -> np.ndarray:
        piece, self._free = self._free[:size], self._free[-(-size // _ALIGNMENT) * _ALIGNMENT :]
        return piece


class _Read(NamedTuple):
    """Parts that are read together."""

    parts: Sequence[Weight]
    stretch: range | None  # the elements of one tensor that hold them all; None for one part that must be gathered

    @property
    def elements(self) -> int:
        if self.stretch:
            return len(self.stretch)
        return math.prod(self.parts[0].shape)


def _stretch(parts: Sequence[Weight]) -> range | None:
    """Find one stretch of one tensor that holds the parts and little else."""
    if any(part.values.tensor is not parts[0].values.tensor for part in parts):
        return None
    spans = [span(part.values) for part in parts]
    whole = range(min(each.start for each in spans), max(each.stop for each in spans))
    if not is_compact(whole, sum(math.prod(part.shape) for part in parts) * 5 // 8):
        return None
    return whole


def _reads(parts: Sequence[Weight], stored_type: np.dtype | None) -> list[_Read]:
    """Plan the fewest reads for one matrix."""
    if stored_type is None:
        return [_Read([part], None) for part in parts]
    together = _Read(parts, _stretch(parts))
    if together.stretch or len(parts) == 1:
        return [together]
    return [_Read([part], _stretch([part])) for part in parts]


def _read_into(piece: np.ndarray, read: _Read, stored_type: np.dtype | None) -> list[np.ndarray]:
    """Fill a piece of the staging bytes, and return a view of it for each part."""
    dtype, view = stored_type or FLOAT32, read.parts[0].values
    if read.stretch:
        data = read_bytes(view.tensor, read.stretch.start * dtype.itemsize, len(piece), piece)
        return [over(part.values, data.view(dtype), read.stretch.start) for part in read.parts]
    row_step, column_step = (abs(int(axis[-1] - axis[0])) // len(axis) for axis in view.axes)
    matrix = piece.view(dtype).reshape(view.shape, order="F" if row_step < column_step else "C")
    if stored_type is None:
        matrix[...] = read_weight(read.parts[0])
    else:
        read_view(view, matrix)
    return [matrix]


def _stage_codes(matrices: Sequence[Sequence[Weight]], workspace: Staging) -> list[list[Coded]]:
    """Read codes and scales into the staging bytes, for a workspace that decodes them."""
    tiles = [[read_tiles(part) for part in parts] for parts in matrices]
    staging = _Pieces(workspace, [array.nbytes for parts in tiles for part in parts for array in part])

    def staged(weight: Weight, blank: Coded) -> Coded:
        codes = staging.take(blank.codes.size)
        if storage_order(weight.values) == [0, 1] and isinstance(weight.values.tensor, Codes):
            read_bytes(weight.values.tensor, span(weight.values).start, len(codes), codes)
        else:
            codes[:] = bytes_of(read_view(weight.values))
        tables = [staging.take(table.nbytes).view(table.dtype).reshape(table.shape) for table in blank[1:]]
        for place, table in zip(tables, blank[1:], strict=True):
            place[...] = table
        return Coded(codes.reshape(weight.shape), *tables)

    return [list(map(staged, *pair)) for pair in zip(matrices, tiles, strict=True)]


def stage(chunk: Chunk, workspace: Staging, stored_type: np.dtype | None) -> Sequence[Parts]:
    """Read a chunk into the staging bytes, and return the parts of each matrix as views of them."""
    if stored_type is None and workspace.takes_codes:
        stored = [list(map(as_stored, chunk.parts(index))) for index in chunk.matrices]
        if all(is_coded(part) for parts in stored for part in parts):
            return _stage_codes(stored, workspace)
    itemsize = (stored_type or FLOAT32).itemsize
    reads = [_reads(chunk.parts(index), stored_type) for index in chunk.matrices]
    staging = _Pieces(workspace, [read.elements * itemsize for each in reads for read in each])
    matrices: list[list[np.ndarray]] = [[] for _ in reads]
    for parts, each in zip(matrices, reads, strict=True):
        for read in each:
            parts += _read_into(staging.take(read.elements * itemsize), read, stored_type)
    return matrices
