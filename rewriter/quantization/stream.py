"""Moves the weights: file -> encoder -> file, in chunks. Each thread runs one encoder, so the stages overlap."""

from __future__ import annotations

import logging
import math
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from onnx_qmoe.cupy_kernels.layout import largest_scales
from onnx_qmoe.cupy_kernels.scheme import FLOAT32, SOURCE_TYPES, Encoder, Packed
from onnx_qmoe.errors import InputError, UsageError
from onnx_qmoe.files.arrays import is_compact, is_strided, over, read_view, read_weight, span
from onnx_qmoe.files.datafile import Copy
from onnx_qmoe.files.handles import keeping_open
from onnx_qmoe.files.tensors import read_bytes
from onnx_qmoe.machine import thread_count
from onnx_qmoe.progress import Phase, ProgressCallback
from onnx_qmoe.quantization.device import Device
from onnx_qmoe.quantization.jobs import Job
from onnx_qmoe.rules.graph.views import Weight
from onnx_qmoe.text import first_line

logger = logging.getLogger(__name__)

CHUNK_BYTES = 32 << 20  # each chunk costs a millisecond or two that no other encoder can overlap
_CPU_CHUNK_BYTES = 8 << 20
_SMALLEST_CHUNK_BYTES = 1 << 20
_BYTES_IN_FLIGHT = 256 << 20  # over all encoders; formats that need whole matrices get fewer encoders
_MOST_GPU_ENCODERS = 8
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


def _source_type(job: Job) -> np.dtype | None:
    """The type in which the kernel can take the stored bytes; None if they have to be decoded first."""
    parts = [part for matrix in job.matrices for part in matrix]
    types = {part.values.tensor.dtype for part in parts}
    direct = len(types) == 1 and all(len(part.views) == 1 and is_strided(part.values) for part in parts)
    return dtype if direct and (dtype := types.pop().numpy()) in SOURCE_TYPES else None


def chunks_of(job: Job, limit: int) -> Iterator[Chunk]:
    rows, parts = job.shape[0], job.matrices[0]
    real_rows = len(parts) * parts[0].shape[0]
    row_bytes = parts[0].shape[1] * (parts[0].values.tensor.dtype.bitwidth // 8 if len(parts[0].views) == 1 else 4)
    nbytes = real_rows * max(row_bytes, 1)
    if nbytes <= limit or job.scheme.needs_whole_matrix or job.ready:
        step = min(max(1, limit // nbytes), _MOST_MATRICES)
        for first in range(0, len(job.matrices), step):
            matrices = range(first, min(first + step, len(job.matrices)))
            yield Chunk(job, matrices, range(rows), nbytes * len(matrices))
        return
    step = max(1, limit // max(row_bytes, 1) // _ROW_MULTIPLE) * _ROW_MULTIPLE
    for index in range(len(job.matrices)):
        for first in range(0, real_rows, step):
            stop = first + step if first + step < real_rows else rows  # the last chunk takes the padding
            yield Chunk(job, range(index, index + 1), range(first, stop), (min(stop, real_rows) - first) * row_bytes)


class _Staging:
    """Hands out aligned pieces of an encoder's staging bytes."""

    def __init__(self, encoder: Encoder, sizes: Sequence[int]) -> None:
        self._free = encoder.staging(sum(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes))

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


def _stage(chunk: Chunk, encoder: Encoder, source_type: np.dtype | None) -> list[list[np.ndarray]]:
    dtype = source_type or FLOAT32
    reads = [_reads(chunk.parts(index), source_type is not None) for index in chunk.matrices]
    counts = [len(stretch) if stretch else math.prod(group[0].shape) for each in reads for group, stretch in each]
    staging = _Staging(encoder, [count * dtype.itemsize for count in counts])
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
            if source_type is None:
                arrays[-1][...] = read_weight(group[0])
            else:
                read_view(view, arrays[-1])
    return matrices


class _Worker(threading.local):
    encoder: Encoder | None = None


class _Run:
    def __init__(self, jobs: Sequence[Job], device: Device, phase: Phase) -> None:
        self.device, self.phase = device, phase
        self.source_types = {job: _source_type(job) for job in jobs if not job.ready}
        self.worker, self.lock = _Worker(), threading.Lock()

    @keeping_open()
    def perform(self, task: Chunk | Copy) -> None:
        if isinstance(task, Copy):
            task.run()
        elif task.job.ready:
            for index in task.matrices:
                self.keep(task.job, index, 0, task.job.ready(index))
        else:
            encoder = self.worker.encoder = self.worker.encoder or self.device.encoder()
            matrices = _stage(task, encoder, self.source_types[task.job])
            packed = encoder.quantize(matrices, (len(task.rows), task.job.shape[1]), task.job.scheme)
            self.keep(task.job, task.matrices.start, task.rows.start, packed)
        self.phase.advance(task.nbytes)

    def keep(self, job: Job, first: int, first_row: int, packed: Packed) -> None:
        largest = largest_scales(packed)
        for index in np.flatnonzero(np.isnan(largest)):
            raise not_finite(job.matrices[first + int(index)])
        with self.lock:
            known = job.largest_scales[first : first + len(largest)]
            np.maximum(known, largest, out=known)
        job.store(first, first_row, packed)


def not_finite(parts: Sequence[Weight]) -> InputError:
    part = next((part for part in parts if not np.isfinite(read_weight(part)).all()), parts[0])
    names = " or ".join(f"'{view.tensor.name}'" for view in part.views)
    return InputError(
        f"tensor {names} holds NaN, infinite or absurdly large weights; check the checkpoint and export again"
    )


def stream(jobs: Sequence[Job], copies: Sequence[Copy], device: Device, progress: ProgressCallback | None) -> None:
    """Fill the jobs' outputs and make the copies. A GPU that runs out of memory gets smaller chunks."""
    limit = _CPU_CHUNK_BYTES if device.gpu is None else CHUNK_BYTES
    encoders = thread_count() if device.gpu is None else min(max(thread_count(), 2), _MOST_GPU_ENCODERS)
    while True:
        chunks = [chunk for job in jobs for chunk in chunks_of(job, limit)]
        tasks: list[Chunk | Copy] = [*copies, *chunks]
        run = _Run(jobs, device, Phase(progress, "quantizing", sum(task.nbytes for task in tasks), "B"))
        fitting = _BYTES_IN_FLIGHT // max((chunk.nbytes for chunk in chunks), default=1)
        pool = ThreadPoolExecutor(max(1, min(encoders, fitting)))
        try:
            for future in [pool.submit(run.perform, task) for task in tasks]:
                future.result()
            return
        except MemoryError as error:
            if limit <= _SMALLEST_CHUNK_BYTES:
                remedy = "free some memory" + ("" if device.gpu is None else ", or use --device cuda:N or --device cpu")
                message = (
                    f"{device.description} is out of memory even for small chunks ({first_line(error, 80)}); {remedy}"
                )
                raise UsageError(message) from None
        finally:
            pool.shutdown(cancel_futures=True)
        limit, encoders = limit // 4, max(1, encoders // 4)
        logger.warning("out of memory; trying again with chunks of %d MiB", limit >> 20)
