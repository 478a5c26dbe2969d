"""Compares tensors a chunk at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_qmoe.io.tensors import byte_range
from onnx_qmoe.machine import thread_count
from onnx_qmoe.rules.graph.nodes import FLOAT_TYPES

_CHUNK_ELEMENTS = 1 << 20
_LARGEST_NARROWED = 1e4  # converters to float16 may clip here


class Row(NamedTuple):
    """A row along the last axis, and its relative error, which is infinite for a type that is no float."""

    error: float
    number: int


def are_comparable(old: ir.TensorProtocol, new: ir.TensorProtocol) -> bool:
    return old.shape.numpy() == new.shape.numpy() and (old.dtype == new.dtype or {old.dtype, new.dtype} <= FLOAT_TYPES)


def worst_rows(pairs: Sequence[tuple[ir.TensorProtocol, ir.TensorProtocol]]) -> list[Row | None]:
    """Finds the row that differs most in each pair of tensors, or None where the two have the same bytes."""
    worst: list[Row | None] = [None] * len(pairs)
    chunks = []
    for number, (old, new) in enumerate(pairs):
        if old.dtype == ir.DataType.STRING:
            if not np.array_equal(old.numpy(), new.numpy()):
                worst[number] = Row(math.inf, 0)
        elif old.size:
            comparison = _Comparison(old, new)
            chunks += [(number, comparison, start) for start in range(0, old.size, comparison.step)]
    with ThreadPoolExecutor(thread_count()) as pool:
        rows = pool.map(lambda chunk: chunk[1].worst_row(chunk[2]), chunks)
        for (number, _, _), row in zip(chunks, rows, strict=True):
            if row is not None:
                worst[number] = max(row, worst[number] or row)
    return worst


class _Comparison:
    def __init__(self, old: ir.TensorProtocol, new: ir.TensorProtocol) -> None:
        self._old, self._new = old, new
        self._width = (1, *old.shape.numpy())[-1]
        self.step = _CHUNK_ELEMENTS
        if old.dtype in FLOAT_TYPES and self._width < _CHUNK_ELEMENTS:
            self.step -= _CHUNK_ELEMENTS % self._width

    def _bytes(self, tensor: ir.TensorProtocol, start: int) -> np.ndarray:
        first, last = (min(at * tensor.dtype.bitwidth // 8, tensor.nbytes) for at in (start, start + self.step))
        return byte_range(tensor, first, last)

    def worst_row(self, start: int) -> Row | None:
        old, new = self._old, self._new
        old_bytes, new_bytes = self._bytes(old, start), self._bytes(new, start)
        if old.dtype == new.dtype and np.array_equal(old_bytes, new_bytes):
            return None
        if old.dtype not in FLOAT_TYPES:
            return Row(math.inf, start // self._width)
        with np.errstate(all="ignore"):
            expected = old_bytes.view(old.dtype.numpy()).astype(np.float32)
            expected = expected.reshape(-1, min(self._width, len(expected)))
            got = new_bytes.view(new.dtype.numpy()).astype(np.float32).reshape(expected.shape)
            if old.dtype != new.dtype:
                expected, got = (array.clip(-_LARGEST_NARROWED, _LARGEST_NARROWED) for array in (expected, got))
            is_same = (got == expected) | (np.isnan(got) & np.isnan(expected))
            distances = np.linalg.norm(np.where(is_same, 0, got - expected), axis=1)
            sizes = np.linalg.norm(np.nan_to_num(expected, posinf=0, neginf=0), axis=1)
            # A row of almost nothing, such as padding, is measured against its neighbours.
            errors = np.nan_to_num(distances / np.maximum(sizes, max(np.median(sizes) / 10, 1e-6)), nan=math.inf)
        return Row(float(errors.max()), start // self._width + int(errors.argmax()))
