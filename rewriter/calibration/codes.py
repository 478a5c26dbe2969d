"""Quantizes whole sites, expert by expert, and keeps their bytes on disk until the output is written."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from onnx_qmoe.calibration.activations import Tokens
from onnx_qmoe.calibration.experts import Quantized, SiteQuantizer
from onnx_qmoe.cupy_kernels.fitting import SHRINKAGES
from onnx_qmoe.cupy_kernels.scheme import Packed
from onnx_qmoe.errors import UsageError
from onnx_qmoe.machine import thread_count
from onnx_qmoe.ops.site import Replacement, Site
from onnx_qmoe.progress import Phase
from onnx_qmoe.quantization.device import Device
from onnx_qmoe.report.records import LayerCalibration

_CPU_BATCH_BYTES, _GPU_BATCH_BYTES = 400 << 20, 4 << 30  # for the experts that are quantized together
_CPU_BYTES = 2 << 30  # over all threads
_ARRAYS_A_CANDIDATE = 7


class CodeFiles:
    """`measured` are the batches for which the change in each site's result is kept too."""

    def __init__(self, folder: Path, device: Device, method: str, measured: Sequence[int]) -> None:
        self._folder, self._device, self._method, self._measured = folder, device, method, measured

    def _codes(self, site: Site, which: int, expert: int) -> Path:
        return self._folder / f"codes-{site.name}-{which}-{expert}"

    def _change(self, site: Site, batch: int) -> Path:
        return self._folder / f"change-{site.name}-{batch}.npy"

    def packed(self, replacement: Replacement, which: int, expert: int) -> Packed:
        data, arrays = np.fromfile(self._codes(replacement.site, which, expert), np.uint8), {}
        _, _, shape, scheme = replacement.projections[which]
        for name, (dims, dtype) in scheme.arrays(1, shape).items():
            nbytes = math.prod(dims) * dtype.itemsize
            arrays[name], data = data[:nbytes].copy().view(dtype).reshape(dims), data[nbytes:]
        return Packed(**arrays)

    def change(self, site: Site, batch: int) -> np.ndarray | None:
        """[T, H]; None if the site did not run in that batch."""
        return np.load(file) if (file := self._change(site, batch)).exists() else None

    def quantize(self, replacement: Replacement, tokens: Tokens, phase: Phase) -> LayerCalibration:
        site, batches = replacement.site, {b: tokens.batches[b] for b in self._measured if b in tokens.batches}
        measured, improved = np.zeros(len(tokens.x), bool), 0
        change = np.zeros((len(tokens.x), replacement.width), np.float32)
        for rows in batches.values():
            measured[rows] = True
        with (
            self._array_module() as xp,
            contextlib.closing(self._experts(replacement, tokens, measured, xp)) as results,
        ):
            for expert, result in enumerate(results):
                change[result.tokens] += result.change
                improved += result.improved
                for which, packed in enumerate(result.packed):
                    self._codes(site, which, expert).write_bytes(
                        b"".join(map(np.ndarray.tobytes, packed.arrays().values()))
                    )
                phase.advance()
        for batch, rows in batches.items():
            np.save(self._change(site, batch), change[rows])
        counts = np.count_nonzero(tokens.mixing, axis=0).tolist()
        return LayerCalibration(counts, None, improved, len(replacement.projections) * len(counts))

    def _experts(
        self, replacement: Replacement, tokens: Tokens, measured: np.ndarray, xp: Any
    ) -> Generator[Quantized, None, None]:
        each = (
            4
            * _ARRAYS_A_CANDIDATE
            * len(SHRINKAGES)
            * max(k * max(n, k) for _, _, (n, k), _ in replacement.projections)
        )
        experts, step = (
            range(replacement.experts),
            max(1, (_CPU_BATCH_BYTES if xp is np else _GPU_BATCH_BYTES) // each),
        )
        work = functools.partial(_quietly, SiteQuantizer(replacement, tokens, measured, self._method, xp))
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
            yield np
            return
        import cupy

        pool = cupy.cuda.MemoryPool()  # of our own, so that emptying it leaves the host's alone
        with cupy.cuda.Device(self._device.gpu), cupy.cuda.using_allocator(pool.malloc):
            try:
                yield cupy
            except MemoryError:
                raise UsageError("the GPU has no room to calibrate; free some memory, or use --device cpu") from None
            finally:
                pool.free_all_blocks()


def _quietly(quantizer: SiteQuantizer, experts: Sequence[int]) -> list[Quantized]:
    with np.errstate(all="ignore"):  # a candidate that overflows loses on the held-out tokens
        return quantizer.quantize(experts)
