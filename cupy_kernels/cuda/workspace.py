"""One thread's place on a GPU: its stream, its memory, and the pinned buffers that feed them."""

from __future__ import annotations

import contextlib
import functools
import mmap
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import cupy
import numpy as np

from onnx_qmoe.cupy_kernels.coded import Coded
from onnx_qmoe.cupy_kernels.cuda.source import OPTIONS, THREADS
from onnx_qmoe.cupy_kernels.grids.codec import cuda_file
from onnx_qmoe.cupy_kernels.scheme import Parts, Scheme

_MOST_SPARE_BYTES = 6 << 20
_HUGE_PAGE = 2 << 20
compiling = threading.Lock()


@functools.cache
def kernel_in(file: str, name: str, device: int) -> Any:
    """Compile a kernel that has no variants."""
    with compiling, cupy.cuda.Device(device):
        return cupy.RawModule(code=cuda_file(file), options=OPTIONS).get_function(name)


class DeviceMatrix(NamedTuple):
    """A strided matrix in GPU memory. Strides are in bytes."""

    address: int
    strides: tuple[int, ...]
    shape: tuple[int, ...]


def piece_table(matrices: Sequence[Sequence[DeviceMatrix]], rows: int, scheme: Scheme) -> np.ndarray:
    """Describe each part of each matrix as one row, which the kernels read as a `Piece`."""
    table = []
    for index, parts in enumerate(matrices):
        for number, part in enumerate(parts):
            filled = scheme.rows_of_part(number, len(parts), rows)
            table.append((part.address, *part.strides, *part.shape, index, filled.start, filled.step))
    return np.array(table, np.int64)


def _pinned(size: int) -> np.ndarray:
    """Allocate page-locked bytes through NumPy, whose huge pages are quicker to pin and to fill than CUDA's."""
    memory = np.empty(size + 2 * _HUGE_PAGE, np.uint8)
    aligned = memory[-memory.ctypes.data % _HUGE_PAGE :][:size]
    aligned[:: mmap.PAGESIZE] = 0  # or the driver would fault them in, while every other encoder waits
    with contextlib.suppress(cupy.cuda.runtime.CUDARuntimeError):  # pageable memory is only slower
        cupy.cuda.runtime.hostRegister(aligned.ctypes.data, size, 0)
        weakref.finalize(memory, cupy.cuda.runtime.hostUnregister, aligned.ctypes.data).atexit = False
    return aligned


class _PinnedBytes:
    """Page-locked host memory that grows on demand. CuPy's pool would keep every outgrown buffer."""

    def __init__(self) -> None:
        self._bytes = np.empty(0, np.uint8)

    def take(self, size: int) -> np.ndarray:
        if len(self._bytes) < size:
            self._bytes = _pinned(size + min(size // 2, _MOST_SPARE_BYTES))  # pinning again stalls every encoder
        return self._bytes[:size]


class Workspace:
    """A stream, a memory pool and pinned buffers. Its methods raise MemoryError when the GPU is full."""

    takes_codes = True

    def __init__(self, device: int) -> None:
        self._device = device
        with cupy.cuda.Device(device):
            self._stream = cupy.cuda.Stream(non_blocking=True)
        self._pool = cupy.cuda.MemoryPool()
        self._input, self._output = _PinnedBytes(), _PinnedBytes()
        self._staged = np.empty(0, np.uint8)
        self._largest = 0

    def staging(self, size: int) -> np.ndarray:
        with cupy.cuda.Device(self._device):
            if size > self._largest:  # the pool would keep the outgrown buffers beside the new ones
                self._pool.free_all_blocks()
                self._largest = size
            self._staged = self._input.take(size)
        return self._staged

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with cupy.cuda.Device(self._device), self._stream, cupy.cuda.using_allocator(self._pool.malloc):
            yield

    def upload(self, matrices: Sequence[Parts]) -> tuple[Any, list[list[DeviceMatrix]]]:
        """Start copying the staging bytes. What comes first must be kept while the matrices are in use."""
        uploaded = cupy.empty(len(self._staged), cupy.uint8)
        shift = uploaded.data.ptr - self._staged.ctypes.data
        uploaded.data.copy_from_host_async(self._staged.ctypes.data, uploaded.size, self._stream)
        if isinstance(matrices[0][0], Coded):
            return self._expand(matrices, shift)
        return uploaded, [[self._mirror(part, shift) for part in parts] for parts in matrices]

    def _expand(self, matrices: Sequence[Sequence[Coded]], shift: int) -> tuple[Any, list[list[DeviceMatrix]]]:
        """Decode the uploaded codes. The pool reuses their memory only later in this stream."""
        shape = matrices[0][0].codes.shape
        weights = cupy.empty((len(matrices), len(matrices[0]), *shape), np.float32)
        on_device, table = [list[DeviceMatrix]() for _ in matrices], []
        for index, parts in enumerate(matrices):
            for number, part in enumerate(parts):
                out = weights.data.ptr + index * weights.strides[0] + number * weights.strides[1]
                addresses = [array.size and self._mirror(array, shift).address for array in part]
                table.append([*addresses, out, *part.codes.strides, *shape, part.scales.shape[1]])
                on_device[index].append(DeviceMatrix(out, weights.strides[2:], shape))
        expand = kernel_in("cuda/expand.cu", "expand", self._device)
        expand((shape[0], len(table)), (THREADS,), (cupy.asarray(np.array(table, np.int64)),))
        return weights, on_device

    def _mirror(self, part: np.ndarray, shift: int) -> DeviceMatrix:
        (low, high), start = np.lib.array_utils.byte_bounds(part), self._staged.ctypes.data
        if part.size and not start <= low <= high <= start + len(self._staged):
            raise ValueError("a matrix lies outside the encoder's staging bytes")
        return DeviceMatrix(part.ctypes.data + shift, part.strides, part.shape)
