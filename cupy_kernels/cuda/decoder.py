"""Launches decode.cu."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from onnx_qmoe.cupy_kernels.cuda.source import OPTIONS, text_of
from onnx_qmoe.cupy_kernels.cuda.workspace import Workspace, compiling, piece_table
from onnx_qmoe.cupy_kernels.scheme import E4M3, E8M0, SOURCE_TYPES, Array, Packed, Parts, Scheme, Shape

_THREADS = 128
# In the order of decode.cu's enums.
_GRIDS, _LAYOUTS, _TYPES = ("int", "mxfp4", "nvfp4", "fp8"), ("raw", "sm80", "n-packed"), (*SOURCE_TYPES, E4M3, E8M0)


@functools.cache
def _kernel(device: int) -> Any:
    with compiling, cupy.cuda.Device(device):
        return cupy.RawModule(code=text_of("decode.cu"), options=OPTIONS).get_function("compare")


class CudaDecoder(Workspace):
    """A `Decoder` on a GPU."""

    def to_device(self, array: np.ndarray) -> Array:
        return cupy.asarray(array)

    def compare(
        self, originals: Sequence[Parts], packed: Packed, shape: Shape, scheme: Scheme
    ) -> tuple[Array, np.ndarray]:
        uploaded, on_device = self.upload(originals)
        pieces = piece_table(on_device, shape[0], scheme)
        stored = {name: cupy.asarray(array.reshape(-1).view(np.uint8)) for name, array in packed.arrays().items()}
        piece_rows = shape[0] // len(originals[0])
        description = [  # a `Stored` of decode.cu
            *(stored[name].data.ptr if name in stored else 0 for name in vars(packed)),
            *(*shape, piece_rows, _GRIDS.index(scheme.grid), scheme.bits, scheme.block or shape[1]),
            _LAYOUTS.index(scheme.layout),
            0 if packed.scales is None else _TYPES.index(packed.scales.dtype),
            _TYPES.index(originals[0][0].dtype),
        ]
        decoded = cupy.empty((len(originals), *shape), np.float32)
        sums = cupy.empty((len(originals), shape[0], 3), np.float64)
        arguments = cupy.asarray(np.array(description, np.int64)), cupy.asarray(pieces), decoded, sums
        _kernel(uploaded.device.id)((piece_rows, len(pieces)), (_THREADS,), arguments)
        return decoded, sums.get()
