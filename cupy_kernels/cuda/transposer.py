"""Launches transpose.cu."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from onnx_qmoe.cupy_kernels.arrays import SOURCE_TYPES, Array
from onnx_qmoe.cupy_kernels.cuda.source import THREADS
from onnx_qmoe.cupy_kernels.cuda.workspace import Workspace, kernel_in, piece_table
from onnx_qmoe.cupy_kernels.scheme import Parts, Scheme


class CudaTransposer(Workspace):
    def fill(self, stack: Array, matrices: Sequence[Parts], scheme: Scheme, after: Any) -> None:
        """Put views of the staging bytes into a contiguous [B, K, N] stack of zeros, once the event `after` is past."""
        with self.active():
            _uploaded, on_device = self.upload(matrices)
            pieces, (_, columns, rows) = cupy.asarray(piece_table(on_device, stack.shape[2], scheme)), stack.shape
            sizes = map(np.int32, (columns, rows, SOURCE_TYPES.index(matrices[0][0].dtype)))
            self._stream.wait_event(after)
            kernel = kernel_in("cuda/transpose.cu", "transpose", self._device)
            kernel((columns, len(pieces)), (THREADS,), (pieces, stack, *sizes))
            self._stream.synchronize()
