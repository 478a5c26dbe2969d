"""Weight views as NumPy arrays."""

from __future__ import annotations

import math
import mmap

import numpy as np
import onnx_ir as ir

from onnx_qmoe.cupy_kernels.arrays import unpack_bits
from onnx_qmoe.cupy_kernels.cpu.encoder import widen
from onnx_qmoe.io.tensors import FileTensor, byte_range
from onnx_qmoe.numerics.reference import Affine, Mlp
from onnx_qmoe.rules.graph.views import Unpacked, View, Weight, listed
from onnx_qmoe.rules.moe.layer import Activation, Expert, Linear

_SLAB_BYTES = 8 << 20


def span(view: View) -> range:
    """Returns the stretch of the flattened tensor that holds the view's elements."""
    first = last = view.offset
    for axis in view.axes:
        if isinstance(axis, range):
            first += min(axis[0], axis[-1])
            last += max(axis[0], axis[-1])
        else:
            first += int(axis.min())
            last += int(axis.max())
    return range(first, last + 1)


def is_strided(view: View) -> bool:
    return all(isinstance(axis, range) for axis in view.axes)


def is_compact(stretch: range, elements: int) -> bool:
    """Whether to read a whole stretch for these elements, rather than pick them out."""
    return len(stretch) <= 2 * elements + 4096


def over(view: View, elements: np.ndarray, first: int) -> np.ndarray:
    """Picks the view out of the tensor's flat elements, given from number `first` on. A strided one is no copy."""
    if is_strided(view):
        start = view.offset + sum(axis[0] for axis in view.axes) - first
        strides = [axis.step * elements.itemsize for axis in view.axes if isinstance(axis, range)]
        return np.ndarray(view.shape, elements.dtype, elements.view(np.uint8), start * elements.itemsize, strides)
    # Scales repeat over their blocks, so each is fetched once and then spread.
    distinct, repeats = zip(*(np.unique(listed(axis), return_inverse=True) for axis in view.axes), strict=True)
    array = elements[sum(np.ix_(*distinct)) + view.offset - first]
    for axis, order in enumerate(repeats):
        array = array.take(order, axis)
    return array


def _elements(tensor: ir.TensorProtocol, stretch: range) -> np.ndarray:
    bits, dtype = tensor.dtype.bitwidth, tensor.dtype.numpy()
    start, stop = stretch.start * bits // 8, -(-stretch.stop * bits // 8)
    if isinstance(tensor, Unpacked):
        tensor = tensor.packed
    data = byte_range(tensor, start, stop)
    if bits < 8:
        skipped = stretch.start - start * 8 // bits
        data = unpack_bits(data, bits, skipped + len(stretch))[skipped:]
    return data.view(dtype)


def read_view(view: View, out: np.ndarray | None = None) -> np.ndarray:
    """Reads the view's elements in their stored type."""
    stretch, tensor = span(view), view.tensor
    mappable = isinstance(tensor, FileTensor) and tensor.dtype.bitwidth >= 8 and is_strided(view)
    if not mappable or is_compact(stretch, math.prod(view.shape)):
        array = over(view, _elements(tensor, stretch), stretch.start)
        if out is None:
            return array
        out[...] = array
        return out
    if out is None:
        out = np.empty(view.shape, tensor.dtype.numpy())
    steps = [abs(int(axis[-1] - axis[0])) // max(1, len(axis) - 1) for axis in view.axes]
    outer = steps.index(max(steps))
    count = max(1, _SLAB_BYTES // (steps[outer] * out.itemsize))
    for first in range(0, view.shape[outer], count):
        slab = slice(first, first + count)
        _copy_mapped(view.taken(outer, slab), out[(slice(None),) * outer + (slab,)])
    return out


def _copy_mapped(view: View, out: np.ndarray) -> None:
    """Copies a view from a short-lived mapping of its file, which is cheaper than reading many short runs."""
    tensor, stretch = view.tensor, span(view)
    assert isinstance(tensor, FileTensor)
    start = (tensor.offset or 0) + stretch.start * out.itemsize
    skip = start % mmap.ALLOCATIONGRANULARITY
    with tensor.file.open("rb") as file:
        mapped = mmap.mmap(
            file.fileno(), skip + len(stretch) * out.itemsize, access=mmap.ACCESS_READ, offset=start - skip
        )
    out[...] = over(view, np.frombuffer(mapped, np.uint8, offset=skip).view(out.dtype), stretch.start)


def _as_float32(array: np.ndarray) -> np.ndarray:
    if array.itemsize == 1 and array.dtype.kind not in "iub":  # ml_dtypes converts these one by one
        return np.arange(256, dtype=np.uint8).view(array.dtype).astype(np.float32)[array.view(np.uint8)]
    return widen(array)


def read_weight(weight: Weight) -> np.ndarray:
    """Reads the weight in float32, with its zero points and scales applied."""
    with np.errstate(all="ignore"):
        array = _as_float32(read_view(weight.values))
        if weight.zero is not None:
            array = array - _as_float32(read_view(weight.zero))
        for scale in weight.scales:
            array = array * _as_float32(read_view(scale))
    return array


def are_equal(one: Weight, other: Weight) -> bool:
    """Compares two matrices of one shape, starting with a single row, in which most that differ do."""
    (rows, columns), first, count = one.shape, 0, 1
    while first < rows:
        some = slice(first, first + count)
        if not np.array_equal(read_weight(one.taken(0, some)), read_weight(other.taken(0, some))):
            return False
        first, count = first + count, max(1, _SLAB_BYTES // 4 // columns)
    return True


def read_affine(linear: Linear) -> Affine:
    if linear.bias is None:
        return Affine(read_weight(linear.matrix), None)
    return Affine(read_weight(linear.matrix), read_weight(linear.bias))


def read_mlp(expert: Expert, activation: Activation) -> Mlp:
    gate = None
    if expert.gate is not None:
        gate = read_affine(expert.gate)
    return Mlp(gate, read_affine(expert.up), read_affine(expert.down), activation)
