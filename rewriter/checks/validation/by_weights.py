"""Pairs quantized linears with the original's by their weights, where no name tells.

Two exports may also join q, k and v differently. The parts then get values of their own, in the private copies.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_qmoe.checks.validation.weights import likeness
from onnx_qmoe.editing.builder import Builder, unused_prefix
from onnx_qmoe.io.arrays import read_weight
from onnx_qmoe.ops.embedding import GatherNode
from onnx_qmoe.ops.matmul_nbits import read_matmul_nbits
from onnx_qmoe.rules.embeddings import Embedding, match_embedding
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.nodes import attribute, nodes_of
from onnx_qmoe.rules.matmuls import MatMul, match_matmul

_ALIKE = 0.6  # a squared cosine: two-bit codes keep more than that
_COMPARED_ROWS = 4


class Part(NamedTuple):
    """Some rows of a quantized linear, and the linear of the original's that they stand for."""

    rows: range
    output: ir.Value
    original: MatMul


class UnpairedLinears:
    """The original's linears and embeddings that nothing stands for yet."""

    def __init__(self, before: ir.Model, after: ir.Model, taken: Collection[ir.Node]) -> None:
        self._before, self._after = before, after
        self._next_row: dict[MatMul, int] = {}
        self._beginnings: dict[MatMul, np.ndarray] = {}
        self._embeddings: list[Embedding] = []
        for node in (node for node in nodes_of(before.graph) if node not in taken):
            with contextlib.suppress(Mismatch):
                if node.op_type == "Gather":
                    self._embeddings.append(match_embedding(node))
                elif node.op_type in ("MatMul", "Gemm"):
                    self._next_row[match_matmul(node)] = 0

    def table_of(self, lookup: GatherNode) -> list[Embedding]:
        """Takes the one embedding that the lookup stands for, if there is one."""
        stored = lookup.projections[0]
        rows = np.unique(np.linspace(0, stored.shape[0] - 1, _COMPARED_ROWS).astype(int))
        for each in self._embeddings:
            is_as_long = each.matrix.shape[0] == stored.shape[0]
            if is_as_long and likeness(stored.decoded_rows(rows), read_weight(each.matrix.taken(0, rows))) > _ALIKE:
                self._embeddings.remove(each)
                return [each]
        return []

    def parts_of(self, node: ir.Node, output: ir.Value, rows: range) -> list[Part]:
        """Takes the linears that these rows of a MatMulNBits stand for, or none unless all the rows are found."""
        stored, columns = read_matmul_nbits(node).projections[0], attribute(node, "K")
        found: list[tuple[range, MatMul, int]] = []
        first = rows.start
        while first < rows.stop:
            decoded = stored.decoded_rows(np.arange(first, min(first + _COMPARED_ROWS, rows.stop)))
            used = [linear for _, linear, _ in found]
            candidates = [each for each in self._next_row if each.matrix.shape[1] == columns and each not in used]
            best = max(candidates, key=lambda each: likeness(decoded, self._beginning(each)), default=None)
            if best is None or likeness(decoded, self._beginning(best)) < _ALIKE:
                return []
            count = min(rows.stop - first, best.matrix.shape[0] - self._next_row[best])
            found.append((range(first, first + count), best, self._next_row[best]))
            first += count
        outputs = self._split(output, [len(own) for own, _, _ in found])
        return [
            Part(own, value, self._take(linear, range(start, start + len(own))))
            for (own, linear, start), value in zip(found, outputs, strict=True)
        ]

    def _beginning(self, linear: MatMul) -> np.ndarray:
        """Reads the first of a linear's rows that are still unpaired."""
        if linear not in self._beginnings:
            first = self._next_row[linear]
            self._beginnings[linear] = read_weight(linear.matrix.taken(0, slice(first, first + _COMPARED_ROWS)))
        return self._beginnings[linear]

    def _take(self, linear: MatMul, rows: range) -> MatMul:
        """Makes those rows a linear of their own, without the bias, which a quantized node's result lacks too."""
        del self._beginnings[linear]
        self._next_row[linear] = rows.stop
        if rows.stop == linear.matrix.shape[0]:
            del self._next_row[linear]
        if len(rows) == linear.matrix.shape[0] and linear.bias is None:
            return linear
        build, y = Builder(self._before, unused_prefix(self._before, "part")), linear.y
        if linear.bias is not None:
            y = build.op("Sub", y, linear.bias)
        y = build.op("Slice", y, *map(build.constant, ([rows.start], [rows.stop], [-1])))
        y.dtype = linear.dtype
        _insert_after(linear.y, build)
        return dataclasses.replace(linear, y=y, matrix=linear.matrix.taken(0, slice(rows.start, rows.stop)), bias=None)

    def _split(self, output: ir.Value, widths: list[int]) -> list[ir.Value]:
        """Gives each part of the output a value of its own, which teacher forcing can override."""
        if len(widths) == 1:
            return [output]
        build, users = Builder(self._after, unused_prefix(self._after, "qmoe")), list(output.uses())
        parts = build.ops("Split", output, build.constant(widths), outputs=len(widths), axis=-1)
        whole = build.op("Concat", *parts, axis=-1)
        _insert_after(output, build)
        for user, index in users:
            user.replace_input_with(index, whole)
        return parts


def _insert_after(value: ir.Value, build: Builder) -> None:
    node = value.producer()
    assert node is not None and node.graph is not None
    node.graph.insert_after(node, build.take_nodes())
