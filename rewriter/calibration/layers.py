"""Quantizes whole layers, expert by expert, and keeps their bytes on disk until the output is written."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from onnx_qmoe.calibration.activations import Tokens
from onnx_qmoe.calibration.experts import SHRINKAGES, LayerQuantizer, Quantized
from onnx_qmoe.cupy_kernels.scheme import Packed
from onnx_qmoe.errors import UsageError
from onnx_qmoe.machine import Device, thread_count
from onnx_qmoe.progress import Phase
from onnx_qmoe.qmoe.plan import Plan
from onnx_qmoe.report import LayerCalibration

_CPU_BATCH_BYTES, _GPU_BATCH_BYTES = 400 << 20, 4 << 30  # for the experts that are quantized together
_CPU_BYTES = 2 << 30  # over all threads
_ARRAYS_A_CANDIDATE = 7


class LayerFiles:
    """`measured` are the batches for which the change in each layer's result is kept too."""

    def __init__(self, folder: Path, device: Device, method: str, measured: Sequence[int]) -> None:
        self._folder, self._device, self._method, self._measured = folder, device, method, measured

    def _codes(self, layer: int, which: int, expert: int) -> Path:
        return self._folder / f"codes-{layer}-{which}-{expert}"

    def _change(self, layer: int, batch: int) -> Path:
        return self._folder / f"change-{layer}-{batch}.npy"

    def packed(self, plan: Plan, which: int, expert: int) -> Packed:
        data, arrays = np.fromfile(self._codes(plan.entry.index, which, expert), np.uint8), {}
        for name, (dims, dtype) in plan.scheme.arrays(1, plan.shapes[which]).items():
            nbytes = math.prod(dims) * dtype.itemsize
            arrays[name], data = data[:nbytes].copy().view(dtype).reshape(dims), data[nbytes:]
        return Packed(**arrays)

    def change(self, layer: int, batch: int) -> np.ndarray | None:
        """[T, H]; None if the layer did not run in that batch."""
        return np.load(file) if (file := self._change(layer, batch)).exists() else None

    def quantize(self, plan: Plan, tokens: Tokens, phase: Phase) -> LayerCalibration:
        index, batches = plan.entry.index, {b: tokens.batches[b] for b in self._measured if b in tokens.batches}
        measured, change, improved = np.zeros(len(tokens.x), bool), np.zeros_like(tokens.x), 0
        for rows in batches.values():
            measured[rows] = True
        with self._array_module() as xp, contextlib.closing(self._experts(plan, tokens, measured, xp)) as results:
            for expert, result in enumerate(results):
                change[result.tokens] += result.change
                improved += result.improved
                for which, packed in enumerate(result.packed):
                    self._codes(index, which, expert).write_bytes(
                        b"".join(map(np.ndarray.tobytes, packed.arrays().values()))
                    )
                phase.advance()
        for batch, rows in batches.items():
            np.save(self._change(index, batch), change[rows])
        counts = np.count_nonzero(tokens.mixing, axis=0).tolist()
        return LayerCalibration(counts, None, improved, 2 * len(counts))

    def _experts(self, plan: Plan, tokens: Tokens, measured: np.ndarray, xp: Any) -> Generator[Quantized, None, None]:
        each = 4 * _ARRAYS_A_CANDIDATE * len(SHRINKAGES) * max(k * max(n, k) for n, k in plan.shapes)
        experts, step = (
            range(len(plan.layer.experts)),
            max(1, (_CPU_BATCH_BYTES if xp is np else _GPU_BATCH_BYTES) // each),
        )
        work = functools.partial(_quietly, LayerQuantizer(plan, tokens, measured, self._method, xp))
        pool = ThreadPoolExecutor(max(1, min(thread_count(), _CPU_BYTES // (each * step))))
        try:
            groups = [experts[first : first + step] for first in experts[::step]]
            for results in pool.map(work, groups) if xp is np else map(work, groups):
                yield from results
        finally:
            pool.shutdown(cancel_futures=True)

    @contextlib.contextmanager
    def _array_module(self) -> Iterator[Any]:
        if self._device.gpu is None:
            with threadpool_limits(1):  # groups of experts run side by side instead
                yield np
            return
        import cupy

        with cupy.cuda.Device(self._device.gpu):
            try:
                yield cupy
            except MemoryError:
                raise UsageError("the GPU has no room to calibrate; free some memory, or use --device cpu") from None
            finally:
                cupy.get_default_memory_pool().free_all_blocks()


def _quietly(quantizer: LayerQuantizer, experts: Sequence[int]) -> list[Quantized]:
    with np.errstate(all="ignore"):  # a candidate that overflows loses on the held-out tokens
        return quantizer.quantize(experts)
