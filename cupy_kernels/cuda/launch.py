"""Launches the kernels with CuPy."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from onnx_qmoe.cupy_kernels.arrays import Packed, Shape
from onnx_qmoe.cupy_kernels.cuda.source import (
    OPTIONS,
    THREADS,
    AnyVariant,
    FactorVariant,
    FeedbackVariant,
    SearchVariant,
    Variant,
)
from onnx_qmoe.cupy_kernels.cuda.workspace import DeviceMatrix, Workspace, compiling, piece_table
from onnx_qmoe.cupy_kernels.layout import largest_magnitudes
from onnx_qmoe.cupy_kernels.scheme import Parts, Scheme

MOST_PIECES = 65535  # the second dimension of a CUDA launch


@functools.cache
def _module(variant: AnyVariant) -> Any:
    return cupy.RawModule(code=variant.source(), options=OPTIONS)


@functools.cache
def _kernel(variant: AnyVariant, name: str, device: int) -> Any:
    with compiling, cupy.cuda.Device(device):
        return _module(variant).get_function(name)


class Launch:
    """The kernels that quantize some matrices, ready to run on the current stream."""

    def __init__(
        self, matrices: Sequence[Sequence[DeviceMatrix]], source_type: np.dtype, shape: Shape, scheme: Scheme
    ) -> None:
        row_stride, column_stride = matrices[0][0].strides
        self._variant = Variant.fitting(scheme, source_type, abs(row_stride) < abs(column_stride), shape[1])
        self._shape = shape
        self._piece_rows = shape[0] // len(matrices[0])
        self._pieces = cupy.asarray(piece_table(matrices, shape[0], scheme))
        if len(self._pieces) > MOST_PIECES:
            raise ValueError(f"at most {MOST_PIECES} matrices fit one launch")
        self.specs = scheme.arrays(len(matrices), shape)
        # Bytes, since CuPy lacks some of the scales' types.
        self.outputs = {
            name: cupy.empty(math.prod(dims) * dtype.itemsize, cupy.uint8) for name, (dims, dtype) in self.specs.items()
        }

    def run(self) -> None:
        scheme = self._variant.scheme
        if scheme.layout != "n-packed":
            scheme.codec.launch(self, self.outputs)
            return
        k_packed = cupy.empty_like(self.outputs["codes"])
        scheme.codec.launch(self, self.outputs | {"codes": k_packed})
        self.over_bytes("pack_along_rows", k_packed, self._shape, self.outputs["codes"])

    def empty(self, shape: int | tuple[int, ...], dtype: Any) -> Any:
        return cupy.empty(shape, dtype)

    def zeros(self, shape: int | tuple[int, ...], dtype: Any) -> Any:
        return cupy.zeros(shape, dtype)

    def over_tiles(self, name: str, *arrays: Any, whole_rows: bool = False) -> None:
        rows, columns = self._variant.tile
        tiles = -(-self._piece_rows // rows)
        if not whole_rows:
            tiles *= -(-self._shape[1] // columns)
        arguments = (self._pieces, *map(np.int32, (self._piece_rows, *self._shape)), *arrays)
        kernel = _kernel(self._variant, name, self._pieces.device.id)
        kernel((tiles, len(self._pieces)), (THREADS,), arguments)

    def over_bytes(self, name: str, source: Any, sizes: Sequence[int], out: Any) -> None:
        kernel = _kernel(self._variant, name, out.device.id)
        kernel((-(-out.size // 256),), (256,), (source, *map(np.int32, sizes), np.int64(out.size), out))


def resident_matrices(stack: Any) -> list[list[DeviceMatrix]]:
    """Describe the matrices of an [E, N, K] CuPy array, with any strides."""
    addresses = (stack.data.ptr + index * stack.strides[0] for index in range(len(stack)))
    return [[DeviceMatrix(address, stack.strides[1:], stack.shape[1:])] for address in addresses]


def quantize_resident(stack: Any, source_type: np.dtype, shape: Shape, scheme: Scheme) -> Packed | None:
    """Quantize an array on its GPU, or return None if a scale is not finite. Types that CuPy lacks come as bits."""
    with stack.device:
        launch = Launch(resident_matrices(stack), source_type, shape, scheme)
        launch.run()
        arrays = {}
        for name, (dims, dtype) in launch.specs.items():
            bits = launch.outputs[name].view(f"u{dtype.itemsize}").reshape(dims)
            if name.endswith("scales") and not np.isfinite(largest_magnitudes(bits, dtype).get().view(dtype)).all():
                return None
            arrays[name] = bits
            if dtype.type in (np.float16, np.float32):
                arrays[name] = bits.view(dtype)
        return Packed(**arrays)


def _over_rows(variant: AnyVariant, name: str, sweep: Any, arrays: Sequence[Any], *sizes: int) -> None:
    """Run a kernel with a thread for each row of a `Sweep` of contiguous arrays."""
    (count, columns, rows), arrays = sweep.targets.shape, (sweep.targets, sweep.errors, *arrays)
    assert all(array.flags.c_contiguous for array in arrays)
    kernel = _kernel(variant, name, sweep.targets.device.id)
    kernel((-(-rows // THREADS), count), (THREADS,), (*arrays, *map(np.int32, (columns, rows, *sizes))))


def _scales_and_zeros(scaling: Any) -> tuple[Any, Any]:
    """Without zero points, the kernels do not touch the second."""
    return scaling.scales, scaling.scales if scaling.zeros is None else scaling.zeros


def round_panel(sweep: Any, first: int) -> None:
    arrays = sweep.shares, sweep.blocks, *_scales_and_zeros(sweep.scaling)
    _over_rows(FeedbackVariant(sweep.scheme), "round_panel", sweep, arrays, sweep.scaling.scales.shape[1], first)


def take_errors(sweep: Any, first: int, end: int) -> None:
    _over_rows(FeedbackVariant(sweep.scheme), "take_errors", sweep, [sweep.shares], first, end)


def search_panel(sweep: Any, inverses: Any, importance: Any, first: int) -> None:
    arrays = *map(cupy.ascontiguousarray, (inverses, importance)), sweep.blocks, *_scales_and_zeros(sweep.scaling)
    _over_rows(SearchVariant(sweep.scheme), "search_panel", sweep, arrays, sweep.scheme.block, first)


def search_scales(blocks: Any, importance: Any, scaling: Any, scheme: Scheme) -> None:
    """Run search.cu on [count, block, N] weights, and fill in a contiguous `Scaling`."""
    count, block, rows = blocks.shape
    arrays = *map(cupy.ascontiguousarray, (blocks, importance)), *_scales_and_zeros(scaling)
    kernel = _kernel(SearchVariant(scheme), "search_scales", blocks.device.id)
    kernel((count, -(-rows // THREADS)), (THREADS,), (*arrays, np.int32(block), np.int32(rows)))


def inverse_factors(matrices: Any) -> Any:
    """Run factor.cu on [B, size, size] matrices of at most `FACTORED_ROWS` rows."""
    (count, size, _), inverses = matrices.shape, cupy.empty(matrices.shape, np.float32)
    kernel = _kernel(FactorVariant(), "inverse_factors", matrices.device.id)
    kernel((count,), (2 * size,), (cupy.ascontiguousarray(matrices), inverses, np.int32(size)))
    return inverses


class CudaEncoder(Workspace):
    """An `Encoder` on a GPU."""

    def quantize(self, matrices: Sequence[Parts], shape: Shape, scheme: Scheme) -> Packed:
        with self.active():
            _uploaded, on_device = self.upload(matrices)
            launch = Launch(on_device, matrices[0][0].dtype, shape, scheme)
            launch.run()
            return self._download(launch)

    def _download(self, launch: Launch) -> Packed:
        free = self._output.take(sum(array.size + 16 for array in launch.outputs.values()))
        arrays = {}
        for name, (dims, dtype) in launch.specs.items():
            array = launch.outputs[name]
            array.data.copy_to_host_async(free.ctypes.data, array.size, self._stream)
            arrays[name], free = free[: array.size].view(dtype).reshape(dims), free[-(-array.size // 16) * 16 :]
        self._stream.synchronize()
        return Packed(**arrays)
