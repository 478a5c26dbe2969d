"""Streams a node's written weights past their originals, and works out what they make of some tokens."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Self

import numpy as np

from onnx_qmoe.cupy_kernels.arrays import Array, to_host
from onnx_qmoe.cupy_kernels.scheme import Decoder
from onnx_qmoe.execution.memory import MemoryBudget
from onnx_qmoe.io.handles import keeping_open
from onnx_qmoe.numerics.reference import rounded_to_int8
from onnx_qmoe.ops.site import QuantizedNode, Site, StoredProjection
from onnx_qmoe.quantization.chunks import HELD_FOR_A_CHUNK, chunks_of, source_type, stage
from onnx_qmoe.quantization.device import Device
from onnx_qmoe.quantization.jobs import Job, matrices_of

_CHUNK_BYTES, _GPU_CHUNK_BYTES = 8 << 20, 48 << 20  # of the originals
_GROUP_BYTES = 1 << 20  # on the CPU only tiny experts go together, since each is padded to the busiest one's tokens


class Tokens(NamedTuple):
    x: np.ndarray  # [T, K], padded as the node's input is
    mixing: np.ndarray  # [T, E]: the weight of each expert's output
    input_block: int | None = None  # in which each projection takes its input rounded to int8


class Decoded(NamedTuple):
    sums: list[np.ndarray]  # for each projection, [E, N, 3]: see `Decoder.compare`
    output: np.ndarray  # [T, N]
    typical: np.ndarray  # [T]: each token's smallest mean magnitude at any stage of its experts
    largest: np.ndarray  # [T]: and its largest magnitude


class _Group(NamedTuple):
    """What some neighbouring experts gave."""

    sums: list[np.ndarray]
    tokens: list[np.ndarray]  # for each expert, those that use it
    outputs: np.ndarray  # [experts, most tokens, N]
    sizes: np.ndarray  # [2, experts, most tokens]


class DecodingPool:
    """Threads that each keep a decoder, so that reading, transfers and kernels overlap."""

    def __init__(self, device: Device, budget: MemoryBudget, least: float) -> None:
        """`least` is what one thread needs for matrices that cannot be cut."""
        self._device, self._local = device, threading.local()
        self._chunk_bytes, self._group_bytes, nbytes = _CHUNK_BYTES, _GROUP_BYTES, budget.host
        if device.gpu is not None:
            self._chunk_bytes = self._group_bytes = _GPU_CHUNK_BYTES
        if device.gpu is not None and budget.gpu:
            nbytes = min(budget.gpu, 3 * budget.host)  # the decoded weights, two thirds of it, stay on the GPU
        fitting = nbytes // max(least, HELD_FOR_A_CHUNK * self._chunk_bytes)
        self._pool = ThreadPoolExecutor(int(max(1, min(device.threads, fitting))))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def decode(self, found: QuantizedNode, site: Site, tokens: Tokens) -> Decoded:
        """Compares a node's weights with the site's, and sends the tokens through them."""
        jobs = [
            Job(matrices_of(linears, stored.scheme), stored.shape, stored.scheme)
            for linears, stored in zip(found.originals(site), found.projections, strict=True)
        ]
        types = [source_type(job) for job in jobs]
        step = min(len(next(chunks_of(job, self._group_bytes)).matrices) for job in jobs)
        groups = [range(first, min(first + step, found.experts)) for first in range(0, found.experts, step)]
        results = self._pool.map(lambda experts: self._group(found, jobs, types, tokens, experts), groups)
        return _mix(results, found, tokens)

    @keeping_open()
    @np.errstate(all="ignore")
    def _group(
        self, found: QuantizedNode, jobs: Sequence[Job], types: Sequence[np.dtype | None], given: Tokens, experts: range
    ) -> _Group:
        if not hasattr(self._local, "decoder"):
            self._local.decoder = self._device.decoder()
        decoder: Decoder = self._local.decoder
        tokens = [np.flatnonzero(given.mixing[:, expert]) for expert in experts]
        padded = np.zeros((len(experts), max(1, *map(len, tokens)), given.x.shape[1]), np.float32)
        for rows, chosen in zip(padded, tokens, strict=True):
            rows[: len(chosen)] = given.x[chosen]
        sums: list[np.ndarray] = []
        with decoder.active():
            stages = [decoder.to_device(padded)]
            for job, dtype, stored in zip(jobs, types, found.projections, strict=True):
                if sums:
                    stages.append(_by_row(found.activate, stages[-1]))
                if given.input_block is not None:
                    stages[-1] = _by_row(functools.partial(rounded_to_int8, block=given.input_block), stages[-1])
                projected, own_sums = self._project(stages[-1], job, dtype, stored, experts)
                stages.append(projected)
                sums.append(own_sums)
            return _Group(sums, tokens, to_host(stages[-1]), to_host(_sizes(stages)))

    def _project(
        self, x: Array, job: Job, dtype: np.dtype | None, stored: StoredProjection, experts: range
    ) -> tuple[Array, np.ndarray]:
        """Returns [experts, tokens, K] inputs times the decoded weights, and the sums of `Decoder.compare`."""
        decoder: Decoder = self._local.decoder
        outputs, sums = [], []
        for chunk in chunks_of(job, self._chunk_bytes, experts):
            packed, shape = stored.packed(experts, chunk.rows), (len(chunk.rows), job.shape[1])
            decoded, chunk_sums = decoder.compare(stage(chunk, decoder, dtype), packed, shape, job.scheme)
            outputs.append(x @ decoded.swapaxes(1, 2))
            sums.append(chunk_sums)
        output = outputs[0]
        if len(outputs) > 1:
            output = np.concatenate(outputs, axis=2)
        bias = stored.bias(experts)
        if bias is not None:
            output += decoder.to_device(bias[:, None])
        return output, np.concatenate(sums, axis=1)


def _by_row(function: Callable[[Array], Array], stack: Array) -> Array:
    """Applies a function of [T, N] to [experts, tokens, N]."""
    return function(stack.reshape(-1, stack.shape[2])).reshape(*stack.shape[:2], -1)


def _sizes(stages: Sequence[Array]) -> Array:
    """Returns each token's smallest mean magnitude and its largest magnitude, over the stages."""
    magnitudes = [np.abs(each) for each in stages]
    typical = np.stack([each.mean(axis=2) for each in magnitudes]).min(axis=0)
    return np.stack([typical, np.stack([each.max(axis=2) for each in magnitudes]).max(axis=0)])


@np.errstate(all="ignore")
def _mix(groups: Iterator[_Group], found: QuantizedNode, given: Tokens) -> Decoded:
    """Adds up the experts' outputs by their mixing weights."""
    count, expert = len(given.x), 0
    output = np.zeros((count, found.projections[-1].shape[0]), np.float32)
    typical, largest, sums = np.full(count, math.inf), np.zeros(count), []
    for group in groups:
        sums.append(group.sums)
        for member, tokens in enumerate(group.tokens):
            output[tokens] += group.outputs[member, : len(tokens)] * given.mixing[tokens, expert, None]
            typical[tokens] = np.fmin(typical[tokens], group.sizes[0, member, : len(tokens)])
            largest[tokens] = np.maximum(largest[tokens], group.sizes[1, member, : len(tokens)])
            expert += 1
    largest = np.nan_to_num(largest, nan=math.inf, posinf=math.inf)
    return Decoded([np.concatenate(each) for each in zip(*sums, strict=True)], output, typical, largest)
