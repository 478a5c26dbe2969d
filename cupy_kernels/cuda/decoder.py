"""Launches decode.cu."""

from __future__ import annotations

from collections.abc import Sequence

import cupy
import numpy as np

from onnx_qmoe.cupy_kernels.arrays import SOURCE_TYPES, Array, Packed, Shape, values_of
from onnx_qmoe.cupy_kernels.cuda.workspace import Workspace, kernel_in, piece_table
from onnx_qmoe.cupy_kernels.scheme import Parts, Scheme

_THREADS = 128
_LAYOUTS = ("raw", "sm80", "n-packed")  # in the order of decode.cu's enum
_ADDRESSES = ("codes", "scales", "zero_points", "global_scales", "code_values", "scale_values")  # as in its `Stored`


class CudaDecoder(Workspace):
    """A `Decoder` on a GPU."""

    def to_device(self, array: np.ndarray) -> Array:
        return cupy.asarray(array)

    def compare(
        self, originals: Sequence[Parts], packed: Packed, shape: Shape, scheme: Scheme
    ) -> tuple[Array, np.ndarray]:
        uploaded, on_device = self.upload(originals)
        pieces = piece_table(on_device, shape[0], scheme)
        codec, piece_rows = scheme.codec, shape[0] // len(originals[0])
        arrays, scale_type = packed.arrays() | {"code_values": codec.values}, 0
        if packed.scales is not None and packed.scales.itemsize == 1:
            arrays["scale_values"] = values_of(packed.scales.dtype)
        elif packed.scales is not None:
            scale_type = SOURCE_TYPES.index(packed.scales.dtype)
        stored = {name: cupy.asarray(array.reshape(-1).view(np.uint8)) for name, array in arrays.items()}
        addresses = {name: array.data.ptr for name, array in stored.items()}
        block_rows = 1
        if codec.has_tiles:
            block_rows = scheme.block or shape[0]
        description = [  # a `Stored` of decode.cu
            *(addresses.get(name, 0) for name in _ADDRESSES),
            *(*shape, piece_rows, scheme.bits, scheme.block or shape[1], block_rows, codec.zero_code),
            _LAYOUTS.index(scheme.layout),
            scale_type,
            SOURCE_TYPES.index(originals[0][0].dtype),
        ]
        decoded = cupy.empty((len(originals), *shape), np.float32)
        sums = cupy.empty((len(originals), shape[0], 3), np.float64)
        arguments = cupy.asarray(np.array(description, np.int64)), cupy.asarray(pieces), decoded, sums
        kernel_in("cuda/decode.cu", "compare", uploaded.device.id)((piece_rows, len(pieces)), (_THREADS,), arguments)
        return decoded, sums.get()
