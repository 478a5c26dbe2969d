"""Launches the kernels with CuPy."""

from __future__ import annotations

import contextlib
import functools
import math
import mmap
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import cupy
import numpy as np

from onnx_qmoe.cupy_kernels.cuda.source import OPTIONS, THREADS, Variant
from onnx_qmoe.cupy_kernels.layout import largest_magnitudes
from onnx_qmoe.cupy_kernels.scheme import Packed, Parts, Scheme, Shape

MOST_PIECES = 65535  # the grid's second dimension
_MOST_SPARE_BYTES = 6 << 20
_HUGE_PAGE = 2 << 20
_compiling = threading.Lock()


class DeviceMatrix(NamedTuple):
    """A strided matrix in GPU memory. Strides are in bytes."""

    address: int
    strides: tuple[int, ...]
    shape: tuple[int, ...]


@functools.cache
def _module(variant: Variant) -> Any:
    return cupy.RawModule(code=variant.source(), options=OPTIONS)


@functools.cache
def _kernel(variant: Variant, name: str, device: int) -> Any:
    with _compiling, cupy.cuda.Device(device):
        return _module(variant).get_function(name)


def _piece_table(matrices: Sequence[Sequence[DeviceMatrix]], rows: int, scheme: Scheme) -> np.ndarray:
    """One `Piece` of tile.cu a row."""
    table = []
    for index, parts in enumerate(matrices):
        for number, part in enumerate(parts):
            filled = scheme.rows_of_part(number, len(parts), rows)
            table.append((part.address, *part.strides, *part.shape, index, filled.start, filled.step))
    return np.array(table, np.int64)


class Launch:
    """The kernels that quantize some matrices, ready to run on the current stream."""

    def __init__(
        self, matrices: Sequence[Sequence[DeviceMatrix]], source_type: np.dtype, shape: Shape, scheme: Scheme
    ) -> None:
        row_stride, column_stride = matrices[0][0].strides
        self._variant = Variant.fitting(scheme, source_type, abs(row_stride) < abs(column_stride), shape[1])
        self._shape = shape
        self._piece_rows = shape[0] // len(matrices[0])
        self._pieces = cupy.asarray(_piece_table(matrices, shape[0], scheme))
        if len(self._pieces) > MOST_PIECES:
            raise ValueError(f"at most {MOST_PIECES} matrices fit one launch")
        self.specs = scheme.arrays(len(matrices), shape)
        # Bytes, since CuPy lacks some of the scales' types.
        self.outputs = {
            name: cupy.empty(math.prod(dims) * dtype.itemsize, cupy.uint8) for name, (dims, dtype) in self.specs.items()
        }

    def run(self) -> None:
        if self._variant.scheme.grid == "int":
            self._run_integer()
        else:
            self._run_minifloat()

    def _over_tiles(self, name: str, *arrays: Any, whole_rows: bool = False) -> None:
        rows, columns = self._variant.tile
        tiles = -(-self._piece_rows // rows) * (1 if whole_rows else -(-self._shape[1] // columns))
        arguments = (self._pieces, *map(np.int32, (self._piece_rows, *self._shape)), *arrays)
        kernel = _kernel(self._variant, name, self._pieces.device.id)
        kernel((tiles, len(self._pieces)), (THREADS,), arguments)

    def _over_bytes(self, name: str, source: Any, sizes: Sequence[int], out: Any) -> None:
        kernel = _kernel(self._variant, name, out.device.id)
        kernel((-(-out.size // 256),), (256,), (source, *map(np.int32, sizes), np.int64(out.size), out))

    def _run_integer(self) -> None:
        scheme, out = self._variant.scheme, self.outputs
        blocks = self.specs["scales"][0]
        loose = cupy.empty(blocks if scheme.zero_points else 0, cupy.uint8)
        self._over_tiles("quantize", out["codes"], out["scales"], loose, whole_rows=scheme.block is None)
        if scheme.zero_points:
            self._over_bytes("pack_zero_points", loose, blocks[-1:], out["zero_points"])

    def _run_minifloat(self) -> None:
        scheme, out = self._variant.scheme, self.outputs
        region_scales = out["global_scales"] if "global_scales" in out else out["scales"]
        peaks = cupy.zeros(region_scales.size // 4, cupy.uint32)
        errors = cupy.zeros((len(peaks), len(scheme.candidates)), cupy.uint64)
        if scheme.grid != "mxfp4":
            self._over_tiles("find_peaks", peaks)
        if scheme.grid == "fp8" and scheme.search:
            self._over_tiles("score_regions", peaks, errors)
        codes = cupy.empty_like(out["codes"]) if scheme.layout == "n-packed" else out["codes"]
        self._over_tiles("quantize", peaks, errors, codes, out.get("scales", region_scales), region_scales)
        if scheme.layout == "n-packed":
            self._over_bytes("pack_along_rows", codes, self._shape, out["codes"])


def resident_matrices(stack: Any) -> list[list[DeviceMatrix]]:
    """The matrices of an [E, N, K] CuPy array, with any strides."""
    addresses = (stack.data.ptr + index * stack.strides[0] for index in range(len(stack)))
    return [[DeviceMatrix(address, stack.strides[1:], stack.shape[1:])] for address in addresses]


def quantize_resident(stack: Any, source_type: np.dtype, shape: Shape, scheme: Scheme) -> Packed | None:
    """Quantize an array where it is. None if a scale is not finite. Types that CuPy lacks come as their bits."""
    with stack.device:
        launch = Launch(resident_matrices(stack), source_type, shape, scheme)
        launch.run()
        arrays = {}
        for name, (dims, dtype) in launch.specs.items():
            bits = launch.outputs[name].view(f"u{dtype.itemsize}").reshape(dims)
            if name.endswith("scales") and not np.isfinite(largest_magnitudes(bits, dtype).get().view(dtype)).all():
                return None
            arrays[name] = bits.view(dtype) if dtype.type in (np.float16, np.float32) else bits
        return Packed(**arrays)


def _pinned(size: int) -> np.ndarray:
    """NumPy asks for huge pages, which are quicker to pin and to fill than the pages of CUDA's own allocator."""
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


class CudaEncoder:
    """An `Encoder` with its own stream and pinned buffers. Raises MemoryError when the GPU has no room."""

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

    def quantize(self, matrices: Sequence[Parts], shape: Shape, scheme: Scheme) -> Packed:
        with cupy.cuda.Device(self._device), self._stream, cupy.cuda.using_allocator(self._pool.malloc):
            uploaded = cupy.empty(len(self._staged), cupy.uint8)
            shift = uploaded.data.ptr - self._staged.ctypes.data
            on_device = [[self._mirror(part, shift) for part in parts] for parts in matrices]
            launch = Launch(on_device, matrices[0][0].dtype, shape, scheme)
            uploaded.data.copy_from_host_async(self._staged.ctypes.data, uploaded.size, self._stream)
            launch.run()
            return self._download(launch)

    def _mirror(self, part: np.ndarray, shift: int) -> DeviceMatrix:
        (low, high), start = np.lib.array_utils.byte_bounds(part), self._staged.ctypes.data
        if part.size and not start <= low <= high <= start + len(self._staged):
            raise ValueError("a matrix lies outside the encoder's staging bytes")
        return DeviceMatrix(part.ctypes.data + shift, part.strides, part.shape)

    def _download(self, launch: Launch) -> Packed:
        free = self._output.take(sum(array.size + 16 for array in launch.outputs.values()))
        arrays = {}
        for name, (dims, dtype) in launch.specs.items():
            array = launch.outputs[name]
            array.data.copy_to_host_async(free.ctypes.data, array.size, self._stream)
            arrays[name], free = free[: array.size].view(dtype).reshape(dims), free[-(-array.size // 16) * 16 :]
        self._stream.synchronize()
        return Packed(**arrays)
