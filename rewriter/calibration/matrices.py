"""Reads a projection's weights into NumPy or CuPy, as float32 and zero-padded."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from onnx_qmoe.cupy_kernels.arrays import BFLOAT16, SOURCE_TYPES, Array
from onnx_qmoe.cupy_kernels.cpu.encoder import assemble
from onnx_qmoe.io.arrays import read_view, read_weight
from onnx_qmoe.machine import thread_count
from onnx_qmoe.ops.site import Projection
from onnx_qmoe.quantization.stream import not_finite
from onnx_qmoe.rules.graph.views import Weight

_TRANSPOSED_ROWS = 32  # at a time, which stay in the cache


def read_matrices(projection: Projection, experts: range, rows: range, xp: Any) -> Array:
    """Reads these rows of each expert's matrix, transposed: [experts, K, rows]."""
    count = len(projection.linears[0])
    taken, places, parts = slice(rows.start // count, rows.stop // count), [], []
    for member, expert in enumerate(experts):
        for number, linear in enumerate(projection.linears[expert]):
            if taken.start < linear.shape[0]:  # the last rows may all be padding
                places.append((member, number))
                parts.append(linear.matrix.taken(0, taken))
    stack = xp.zeros((len(experts), projection.shape[1], len(rows)), np.float32)
    arrays: Iterable[Array] = map(read_weight, parts) if xp is np else _upload(parts, xp)
    for (member, number), array in zip(places, arrays, strict=True):
        place = stack[member, : array.shape[1], projection.scheme.rows_of_part(number, count, len(rows))]
        _transpose(_as_floats(array), place[:, : len(array)])
    if not xp.isfinite(stack).all():
        raise not_finite(parts)
    return stack


def read_bias(projection: Projection, expert: int, xp: Any) -> Array:
    """Reads an expert's [N] bias, if it has one."""
    linears = projection.linears[expert]
    if all(linear.bias is None for linear in linears):
        return None
    parts = [np.zeros(0, np.float32) if linear.bias is None else read_weight(linear.bias) for linear in linears]
    return xp.asarray(assemble([part[:, None] for part in parts], (projection.shape[0], 1), projection.scheme)[:, 0])


def _transpose(source: Array, out: Array) -> None:
    if not isinstance(source, np.ndarray) or source.strides[0] < source.strides[1]:
        out[...] = source.T
        return
    for first in range(0, len(source), _TRANSPOSED_ROWS):
        out[:, first : first + _TRANSPOSED_ROWS] = source[first : first + _TRANSPOSED_ROWS].T


def _read_unwidened(weight: Weight) -> np.ndarray:
    """Reads it as it lies in the file, since the GPU widens and transposes far faster than the host."""
    is_plain = len(weight.views) == 1 and weight.values.tensor.dtype.numpy() in SOURCE_TYPES
    if is_plain:
        array = read_view(weight.values)
    else:
        array = read_weight(weight)
    if not array.flags.forc:
        array = array.copy(order="K")
    return array


def _upload(parts: Sequence[Weight], cupy: Any) -> list[Array]:
    """Uploads on many threads, since each matrix is first copied into pinned memory. bfloat16 travels as bits."""
    device, allocator = cupy.cuda.Device().id, cupy.cuda.get_allocator()

    def upload(part: Weight) -> Array:
        array = _read_unwidened(part)
        if array.dtype == BFLOAT16:  # CuPy may lack the type
            array = array.view(np.uint16)
        with cupy.cuda.Device(device), cupy.cuda.using_allocator(allocator):  # each thread has its own
            return cupy.asarray(array, order="C" if array.flags.c_contiguous else "F", blocking=True)

    with ThreadPoolExecutor(thread_count()) as readers:
        return list(readers.map(upload, parts))


def _as_floats(array: Array) -> Array:
    if array.dtype != np.uint16:
        return array
    return (array.astype(np.uint32) << 16).view(np.float32)
