"""Moves the weights: file -> encoder -> file, in chunks. Each thread runs one encoder, so the stages overlap."""

from __future__ import annotations

import logging
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from onnx_qmoe.cupy_kernels.arrays import Packed
from onnx_qmoe.cupy_kernels.layout import largest_scales
from onnx_qmoe.cupy_kernels.scheme import Encoder
from onnx_qmoe.errors import InputError, UsageError
from onnx_qmoe.io.arrays import read_weight
from onnx_qmoe.io.datafile import Copy
from onnx_qmoe.io.handles import keeping_open
from onnx_qmoe.progress import Phase, ProgressCallback
from onnx_qmoe.quantization.chunks import HELD_FOR_A_CHUNK, Chunk, chunks_of, source_type, stage
from onnx_qmoe.quantization.device import Device
from onnx_qmoe.quantization.jobs import Job
from onnx_qmoe.rules.graph.views import Weight
from onnx_qmoe.text import first_line

logger = logging.getLogger(__name__)

CHUNK_BYTES = 32 << 20  # each chunk costs a millisecond or two that no other encoder can overlap
_CPU_CHUNK_BYTES = 8 << 20
_SMALLEST_CHUNK_BYTES = 1 << 20
_BYTES_IN_FLIGHT = 256 << 20  # over all encoders; formats that need whole matrices get fewer encoders


class _Worker(threading.local):
    encoder: Encoder | None = None


class _Run:
    def __init__(self, jobs: Sequence[Job], device: Device, phase: Phase) -> None:
        self.device, self.phase = device, phase
        self.source_types = {job: source_type(job) for job in jobs if not job.ready}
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
            matrices = stage(task, encoder, self.source_types[task.job])
            packed = encoder.quantize(matrices, (len(task.rows), task.job.shape[1]), task.job.scheme)
            self.keep(task.job, task.matrices.start, task.rows.start, packed)
        self.phase.advance(task.nbytes)

    def keep(self, job: Job, first: int, first_row: int, packed: Packed) -> None:
        """Write quantized matrices to the job's outputs, and record their largest scales."""
        largest = largest_scales(packed)
        for index in np.flatnonzero(np.isnan(largest)):
            raise not_finite(job.matrices[first + int(index)])
        with self.lock:
            known = job.largest_scales[first : first + len(largest)]
            np.maximum(known, largest, out=known)
        job.store(first, first_row, packed)


def not_finite(parts: Sequence[Weight]) -> InputError:
    """Make the error that names the tensor with the bad weights."""
    part = next((part for part in parts if not np.isfinite(read_weight(part)).all()), parts[0])
    names = " or ".join(f"'{view.tensor.name}'" for view in part.views)
    return InputError(
        f"tensor {names} holds NaN, infinite or absurdly large weights; check the checkpoint and export again"
    )


def stream(jobs: Sequence[Job], copies: Sequence[Copy], device: Device, progress: ProgressCallback | None) -> None:
    """Fill the jobs' outputs and make the copies. A GPU that runs out of memory gets smaller chunks."""
    limit = _CPU_CHUNK_BYTES if device.gpu is None else CHUNK_BYTES
    encoders = device.threads
    while True:
        try:
            _stream_in_chunks(jobs, copies, device, progress, limit, encoders)
            return
        except MemoryError as error:
            if limit <= _SMALLEST_CHUNK_BYTES:
                raise _out_of_memory(device, error) from None
        limit, encoders = limit // 4, max(1, encoders // 4)
        logger.warning("out of memory; trying again with chunks of %d MiB", limit >> 20)


def _stream_in_chunks(
    jobs: Sequence[Job],
    copies: Sequence[Copy],
    device: Device,
    progress: ProgressCallback | None,
    limit: int,
    encoders: int,
) -> None:
    chunks = [chunk for job in jobs for chunk in chunks_of(job, limit)]
    tasks: list[Chunk | Copy] = [*copies, *chunks]
    run = _Run(jobs, device, Phase(progress, "quantizing", sum(task.nbytes for task in tasks), "B"))
    in_flight = min(_BYTES_IN_FLIGHT, device.memory_budget // HELD_FOR_A_CHUNK)
    largest = max((chunk.nbytes for chunk in chunks), default=1)
    pool = ThreadPoolExecutor(max(1, min(encoders, in_flight // largest)))
    try:
        for future in [pool.submit(run.perform, task) for task in tasks]:
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _out_of_memory(device: Device, error: MemoryError) -> UsageError:
    remedy = "free some memory"
    if device.gpu is not None:
        remedy += ", or use --device cuda:N or --device cpu"
    return UsageError(
        f"{device.description} is out of memory even for small chunks ({first_line(error, 80)}); {remedy}"
    )
