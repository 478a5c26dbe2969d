"""Cuts a job's weights into chunks, and reads one into a thread's staging bytes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from onnx_qmoe.cupy_kernels.scheme import FLOAT32, SOURCE_TYPES, Staging
from onnx_qmoe.io.arrays import is_compact, is_strided, over, read_view, read_weight, span
from onnx_qmoe.io.tensors import read_bytes
from onnx_qmoe.quantization.jobs import Job
from onnx_qmoe.rules.graph.views import Weight

HELD_FOR_A_CHUNK = 8  # times its bytes: with its weights in float32, and its codes
_MOST_MATRICES = 1024  # in one chunk
_ROW_MULTIPLE = 128
_ALIGNMENT = 256


class Chunk(NamedTuple):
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
    """The type in which the kernel can take the stored bytes; None if they have to be decoded first."""
    parts = [part for matrix in job.matrices for part in matrix]
    types = {part.values.tensor.dtype for part in parts}
    direct = len(types) == 1 and all(len(part.views) == 1 and is_strided(part.values) for part in parts)
    return dtype if direct and (dtype := types.pop().numpy()) in SOURCE_TYPES else None


def chunks_of(job: Job, limit: int, some: range | None = None) -> Iterator[Chunk]:
    """Of all its matrices, or of `some`."""
    some = range(len(job.matrices)) if some is None else some
    rows, parts = job.shape[0], job.matrices[0]
    real_rows = len(parts) * parts[0].shape[0]
    row_bytes = parts[0].shape[1] * (parts[0].values.tensor.dtype.bitwidth // 8 if len(parts[0].views) == 1 else 4)
    nbytes = real_rows * max(row_bytes, 1)
    if nbytes <= limit or not job.scheme.can_be_cut or job.ready:
        step = min(max(1, limit // nbytes), _MOST_MATRICES)
        for first in range(some.start, some.stop, step):
            matrices = range(first, min(first + step, some.stop))
            yield Chunk(job, matrices, range(rows), nbytes * len(matrices))
        return
    step = max(1, limit // max(row_bytes, 1) // _ROW_MULTIPLE) * _ROW_MULTIPLE
    for index in some:
        for first in range(0, real_rows, step):
            stop = first + step if first + step < real_rows else rows  # the last chunk takes the padding
            yield Chunk(job, range(index, index + 1), range(first, stop), (min(stop, real_rows) - first) * row_bytes)


class _Pieces:
    """Hands out aligned pieces of the staging bytes."""

    def __init__(self, workspace: Staging, sizes: Sequence[int]) -> None:
        self._free = workspace.staging(sum(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes))

    def take(self, size: int) -> np.ndarray:
        piece, self._free = self._free[:size], self._free[-(-size // _ALIGNMENT) * _ALIGNMENT :]
        return piece


def _reads(parts: Sequence[Weight], direct: bool) -> list[tuple[Sequence[Weight], range | None]]:
    """Groups of parts, each with the one stretch of a tensor that holds it, or None to gather it."""

    def stretch(group: Sequence[Weight]) -> range | None:
        spans = [span(part.values) for part in group]
        whole = range(min(each.start for each in spans), max(each.stop for each in spans))
        one_tensor = all(part.values.tensor is group[0].values.tensor for part in group)
        return (
            whole if one_tensor and is_compact(whole, sum(math.prod(part.shape) for part in group) * 5 // 8) else None
        )

    if direct and len(parts) > 1 and (together := stretch(parts)):
        return [(parts, together)]
    return [([part], stretch([part]) if direct else None) for part in parts]


def stage(chunk: Chunk, workspace: Staging, stored_type: np.dtype | None) -> list[list[np.ndarray]]:
    dtype = stored_type or FLOAT32
    reads = [_reads(chunk.parts(index), stored_type is not None) for index in chunk.matrices]
    counts = [len(stretch) if stretch else math.prod(group[0].shape) for each in reads for group, stretch in each]
    staging = _Pieces(workspace, [count * dtype.itemsize for count in counts])
    matrices: list[list[np.ndarray]] = [[] for _ in reads]
    for arrays, each in zip(matrices, reads, strict=True):
        for group, stretch in each:
            view = group[0].values
            if stretch:
                nbytes = len(stretch) * dtype.itemsize
                data = read_bytes(view.tensor, stretch.start * dtype.itemsize, nbytes, staging.take(nbytes))
                arrays += [over(part.values, data.view(dtype), stretch.start) for part in group]
                continue
            row_step, column_step = (abs(int(axis[-1] - axis[0])) // len(axis) for axis in view.axes)
            piece = staging.take(math.prod(view.shape) * dtype.itemsize).view(dtype)
            arrays.append(piece.reshape(view.shape, order="F" if row_step < column_step else "C"))
            if stored_type is None:
                arrays[-1][...] = read_weight(group[0])
            else:
                read_view(view, arrays[-1])
    return matrices
