"""Reads a projection's weights into NumPy or CuPy, as float32 and zero-padded."""

from __future__ import annotations

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from onnx_qmoe.cupy_kernels.arrays import Array
from onnx_qmoe.cupy_kernels.cpu.encoder import assemble
from onnx_qmoe.io.arrays import read_weight
from onnx_qmoe.io.handles import keeping_open
from onnx_qmoe.ops.site import Projection
from onnx_qmoe.quantization.chunks import MOST_MATRICES, Chunk, source_type, stage
from onnx_qmoe.quantization.jobs import Job, matrices_of
from onnx_qmoe.quantization.stream import not_finite

_CHUNK_WEIGHTS = 1 << 22  # that one thread brings to the GPU at a time
_TRANSPOSED_ROWS = 32  # at a time, which stay in the cache


def read_matrices(projection: Projection, experts: range, rows: range) -> np.ndarray:
    """Reads these rows of each expert's matrix, transposed: [experts, K, rows]."""
    job = _job(projection, experts)
    stack = np.zeros((len(experts), job.shape[1], len(rows)), np.float32)
    if not _holds_weights(job, rows):
        return stack
    chunk = Chunk(job, range(len(experts)), rows, 0)
    for member in chunk.matrices:
        parts = chunk.parts(member)
        for number, part in enumerate(parts):
            place = stack[member, : part.shape[1], job.scheme.rows_of_part(number, len(parts), len(rows))]
            _transpose(read_weight(part), place[:, : part.shape[0]])
    return _finite(stack, job)


class GpuReader:
    """Reads as the writer does: into pinned memory on several threads, and unwidened."""

    def __init__(self, device: int, pool: ThreadPoolExecutor) -> None:
        self._device, self._pool, self._local = device, pool, threading.local()

    def read_matrices(self, projection: Projection, experts: range, rows: range) -> Array:
        import cupy

        from onnx_qmoe.cupy_kernels.cuda.transposer import CudaTransposer

        job = _job(projection, experts)
        stack = cupy.zeros((len(experts), job.shape[1], len(rows)), np.float32)
        zeroed, stored_type = cupy.cuda.get_current_stream().record(), source_type(job)
        step = min(max(1, _CHUNK_WEIGHTS // stack[0].size), MOST_MATRICES)

        @keeping_open()
        def read(first: int) -> None:
            if not hasattr(self._local, "transposer"):
                self._local.transposer = CudaTransposer(self._device)
            chunk = Chunk(job, range(len(experts))[first : first + step], rows, 0)
            staged = stage(chunk, self._local.transposer, stored_type)
            self._local.transposer.fill(stack[first : first + step], staged, job.scheme, zeroed)

        if _holds_weights(job, rows):
            list(self._pool.map(read, range(0, len(experts), step)))
        return _finite(stack, job)


def _job(projection: Projection, experts: range) -> Job:
    linears = projection.linears[experts.start : experts.stop]
    return Job(matrices_of(linears, projection.scheme), projection.shape, projection.scheme)


def _holds_weights(job: Job, rows: range) -> bool:
    """The last rows may all be padding."""
    return rows.start < sum(part.shape[0] for part in job.matrices[0])


def _finite(stack: Array, job: Job) -> Array:
    if not np.isfinite(stack).all():
        raise not_finite([part for parts in job.matrices for part in parts])
    return stack


def read_bias(projection: Projection, expert: int, xp: Any) -> Array:
    """Reads an expert's [N] bias, if it has one."""
    linears = projection.linears[expert]
    if all(linear.bias is None for linear in linears):
        return None
    parts = [np.zeros(0, np.float32) if linear.bias is None else read_weight(linear.bias) for linear in linears]
    return xp.asarray(assemble([part[:, None] for part in parts], (projection.shape[0], 1), projection.scheme)[:, 0])


def _transpose(source: np.ndarray, out: np.ndarray) -> None:
    if source.strides[0] < source.strides[1]:
        out[...] = source.T
        return
    for first in range(0, len(source), _TRANSPOSED_ROWS):
        out[:, first : first + _TRANSPOSED_ROWS] = source[first : first + _TRANSPOSED_ROWS].T
