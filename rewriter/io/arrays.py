"""Weight views as NumPy arrays."""

from __future__ import annotations

import functools
import math
import mmap

import numpy as np
import onnx_ir as ir

from onnx_qmoe.cupy_kernels.arrays import unpack_bits
from onnx_qmoe.cupy_kernels.coded import Coded
from onnx_qmoe.cupy_kernels.cpu.encoder import widen
from onnx_qmoe.io.codes import coding_of
from onnx_qmoe.io.tensors import Computed, FileTensor, byte_range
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


def read_numbers(view: View) -> np.ndarray:
    """Reads the view's elements in float32."""
    array, coding = read_view(view), coding_of(view.tensor)
    if coding is None:
        return widen(array)
    return coding.values[array.view(np.uint8)]  # ml_dtypes would convert them one by one


def as_stored(weight: Weight) -> Weight:
    """Returns the codes and scales behind a weight that is decoded from a checkpoint, and any other as it is."""
    tensor = weight.values.tensor
    stored = weight.zero is None and isinstance(tensor, Computed) and tensor.stored_form(weight.values)
    if not stored:
        return weight
    return Weight(stored.values, stored.zero, (*stored.scales, *weight.scales))


def is_coded(weight: Weight) -> bool:
    return len(weight.shape) == 2 and bool(weight.scales) and coding_of(weight.values.tensor) is not None


def tile_starts(weight: Weight, axis: int) -> np.ndarray:
    """Marks the rows, or the columns, at which a scale or a zero point changes."""
    is_start = np.zeros(weight.shape[axis], bool)
    is_start[0] = True
    for view in weight.views[1:]:
        offsets = listed(view.axes[axis])
        is_start[1:] |= offsets[1:] != offsets[:-1]
    return is_start


@np.errstate(all="ignore")
def read_tiles(weight: Weight) -> Coded:
    """Reads all of a matrix that `is_coded` but the codes, for which it gives zeros."""
    coding, starts = coding_of(weight.values.tensor), [tile_starts(weight, axis) for axis in (0, 1)]
    assert coding is not None
    corners = weight.taken(0, np.flatnonzero(starts[0])).taken(1, np.flatnonzero(starts[1]))
    zeros = np.empty(0, np.float32)
    if corners.zero is not None:
        zeros = read_numbers(corners.zero)
    scales = functools.reduce(np.multiply, map(read_numbers, corners.scales))
    rows, columns = (np.cumsum(each, dtype=np.int32) - 1 for each in starts)
    return Coded(np.broadcast_to(np.uint8(0), weight.shape), coding.values, scales, zeros, rows, columns)


def read_coded(weight: Weight) -> Coded:
    return read_tiles(weight)._replace(codes=read_view(weight.values).view(np.uint8))


def read_weight(weight: Weight) -> np.ndarray:
    """Reads the weight in float32, with its zero points and scales applied."""
    weight = as_stored(weight)
    if is_coded(weight):
        return read_coded(weight).decoded()
    with np.errstate(all="ignore"):
        array = read_numbers(weight.values)
        if weight.zero is not None:
            array = array - read_numbers(weight.zero)
        for scale in weight.scales:
            array = array * read_numbers(scale)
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
