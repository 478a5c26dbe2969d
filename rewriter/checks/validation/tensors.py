"""Compares the tensors that a rewrite should leave alone, a chunk at a time, and finds lost biases."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_qmoe.checks.validation.namesakes import QUANTIZED
from onnx_qmoe.editing.copying import live_nodes
from onnx_qmoe.io.tensors import byte_range
from onnx_qmoe.machine import thread_count
from onnx_qmoe.ops.site import ROUNDING
from onnx_qmoe.report.summary import percent
from onnx_qmoe.rules.graph.constants import stored
from onnx_qmoe.rules.graph.nodes import FLOAT_TYPES

_CHUNK_ELEMENTS = 1 << 20
_LARGEST_NARROWED = 1e4  # converters to float16 may clip here
# The inputs that an operator adds to its result.
_ADDED = {
    "Add": (0, 1),
    "Sub": (0, 1),
    "Gemm": (2,),
    "Conv": (2,),
    "LayerNormalization": (2,),
    "SkipLayerNormalization": (3, 4),
    "SkipSimplifiedLayerNormalization": (3,),
    "BiasGelu": (1,),
    "FastGelu": (1,),
    "MatMulNBits": (5,),
}
_HOLDING_CODES = (*QUANTIZED, "QMoE")
_BIAS_ROUNDING = 0.01


@dataclasses.dataclass
class Difference:
    """Something outside the sites in which the two models differ."""

    message: str
    is_in_glue: bool = False  # two rewrites of one model need not have the same
    is_a_changed_weight: bool = False  # which no pass that restructures a graph explains
    unread_row_error: float = 0.0  # in a table, of which a run reads only some rows
    is_a_rounded_matrix: bool = False


@dataclasses.dataclass(eq=False)
class TensorPair:
    """Two tensors that have the same place in the two graphs."""

    subject: str
    old: ir.TensorProtocol
    new: ir.TensorProtocol
    is_in_glue: bool
    are_namesakes: bool = False
    is_table: bool = False


class Row(NamedTuple):
    """A row along the last axis, and its relative error, which is infinite for a type that is no float."""

    error: float
    number: int


def tensor_differences(pairs: Sequence[TensorPair]) -> Iterator[Difference]:
    """Yields a difference for each pair whose shapes, types or numbers are not the same."""
    comparable = [pair for pair in pairs if _are_comparable(pair.old, pair.new)]
    worst = dict(zip(comparable, worst_rows([(pair.old, pair.new) for pair in comparable]), strict=True))
    for pair in pairs:
        old, new = pair.old, pair.new
        if pair not in worst:
            yield Difference(f"{pair.subject} is {new.dtype} {new.shape}, not {old.dtype} {old.shape}", pair.is_in_glue)
            continue
        row, rounding = worst[pair], max(ROUNDING.get(each.dtype, 0) for each in (old, new))
        if row is not None and (old.dtype == new.dtype or row.error > rounding):
            yield _changed_numbers(pair, row)
        elif old.dtype != new.dtype:
            yield Difference(f"{pair.subject} is rounded to {new.dtype}", pair.is_in_glue)


def _changed_numbers(pair: TensorPair, row: Row) -> Difference:
    is_matrix = sum(size > 1 for size in pair.old.shape.numpy()) > 1
    difference = Difference(f"{pair.subject} differs", pair.is_in_glue, is_a_rounded_matrix=is_matrix)
    if pair.old.dtype not in FLOAT_TYPES:
        return difference
    difference.is_a_changed_weight = pair.are_namesakes
    difference.message += f" by {percent(row.error)}"
    if len(pair.old.shape) > 1:
        difference.message += f" in row {row.number}"
    if pair.is_table:
        difference.unread_row_error = row.error
    return difference


def _are_comparable(old: ir.TensorProtocol, new: ir.TensorProtocol) -> bool:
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


def lost_biases(before: ir.Model, after: ir.Model, replaced: Collection[ir.Node]) -> Iterator[str]:
    """Names the biases that `after` lacks, unless it has a new vector into which a pass may have put them.

    A run may not show one, since it can move the outputs by less than quantizing does.
    """
    old = _vectors(live_nodes(before))
    new = _vectors(live_nodes(after))
    known, kept = _BySize(old.values()), _BySize(new.values())
    longest_new = max((len(vector) for vector in new.values() if vector not in known), default=0)
    for value, vector in old.items():
        is_added = any(index in _ADDED.get(node.op_type, ()) and node not in replaced for node, index in value.uses())
        if is_added and len(vector) > longest_new and vector not in kept:
            yield value.name or ""


def _vectors(nodes: Collection[ir.Node]) -> dict[ir.Value, np.ndarray]:
    """Reads the stored vectors that these nodes read, but for zeros, shapes, and what belongs to quantized weights."""
    found = {}
    for node in nodes:
        for index, value in enumerate(node.inputs):
            holds_codes = node.op_type in _HOLDING_CODES and index not in _ADDED.get(node.op_type, ())
            if value is None or holds_codes:
                continue
            tensor = stored(value)
            if tensor is None or tensor.dtype not in (*FLOAT_TYPES, ir.DataType.INT32):
                continue
            if 1 < tensor.size == max(tensor.shape.numpy(), default=0) and tensor.numpy().any():
                found[value] = tensor.numpy().astype(np.float64).ravel()
    return dict(sorted(found.items(), key=lambda item: item[0].name or ""))


class _BySize:
    """A set of vectors, in which one is found even after rounding to a narrower type."""

    def __init__(self, vectors: Collection[np.ndarray]) -> None:
        sizes = {len(vector) for vector in vectors}
        self._stacks = {size: np.stack([each for each in vectors if len(each) == size]) for size in sizes}

    def __contains__(self, vector: np.ndarray) -> bool:
        stack = self._stacks.get(len(vector))
        return stack is not None and bool(np.isclose(stack, vector, _BIAS_ROUNDING, 1e-7).all(axis=1).any())
