"""Gather(table, ids) -> GatherBlockQuantized(codes, ids, scales). A tied head's MatMulNBits reads the same tensors."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from onnx_qmoe.cupy_kernels.scheme import Scheme
from onnx_qmoe.editing.builder import MICROSOFT, Builder
from onnx_qmoe.numerics.reference import Traffic
from onnx_qmoe.ops.matmul_nbits import blockwise
from onnx_qmoe.ops.site import ROUNDING, Projection, QuantizedNode, Replacement, Site, StoredProjection
from onnx_qmoe.rules.embeddings import Embedding
from onnx_qmoe.rules.graph.constants import stored
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.nodes import attribute, operand, optional_operand, producer_of
from onnx_qmoe.rules.moe.layer import Linear
from onnx_qmoe.targets.formats import Precision, integer_format
from onnx_qmoe.targets.target import Target


class EmbeddingSite(Site):
    kind = "embedding"
    looks_up = True
    match: Embedding

    def __init__(self, index: int, match: Embedding) -> None:
        super().__init__(index, match, match.ids, match.y, match.dtype)

    @property
    def inputs(self) -> Sequence[ir.Value]:
        return [self.x]

    @property
    def watched(self) -> Sequence[ir.Value]:
        return [self.y, self.x]

    @property
    def columns(self) -> int:
        return 1

    def routed(self, arrays: Mapping[ir.Value, ArrayLike]) -> tuple[np.ndarray, np.ndarray]:
        ids = np.asarray(arrays[self.x]).reshape(-1, 1)
        return ids, np.ones((len(ids), 1), np.float32)

    def result(self, arrays: Mapping[ir.Value, ArrayLike], mixed: np.ndarray) -> np.ndarray:
        return mixed.reshape(*np.shape(arrays[self.x]), mixed.shape[1])

    def traffic(self, arrays: Mapping[ir.Value, np.ndarray]) -> Traffic:
        ids, mixing = self.routed(arrays)
        return Traffic(ids, mixing, arrays[self.y], np.zeros((len(ids), self.match.matrix.shape[1]), np.float32))

    def plan(
        self, target: Target, precision: Precision, search: bool = True, wide: bool = False, narrow_scales: bool = False
    ) -> Replacement:
        if precision.zero_points:
            raise Mismatch("MatMulNBits and GatherBlockQuantized pack zero points differently", "leave them out")
        precision, projection = blockwise(self.match.matrix, precision, self.dtype, search)
        return EmbeddingReplacement(self, target, precision, self.dtype, (projection,))


class EmbeddingReplacement(Replacement):
    site: EmbeddingSite

    @property
    def width(self) -> int:
        return self.site.match.matrix.shape[1]

    def declared_shape(self, name: str, dims: tuple[int, ...], projection: Projection) -> tuple[int, ...]:
        return dims[1:]

    def emit(self, build: Builder, tensors: Sequence[Mapping[str, ir.Value]]) -> ir.Value:
        codes, scales, ids = tensors[0]["codes"], tensors[0]["scales"], self.site.x
        padded = self.projections[0].shape[1]
        # A head's codes have an axis of blocks. Reshaping them instead of the result would make the runtime copy them.
        if codes.shape is not None and len(codes.shape) == 3:
            rows = self._gather(build, codes, build.op("Unsqueeze", scales, build.constant([2])), quantize_axis=2)
            rows = build.op("Reshape", rows, _shape_of_rows(build, ids, padded))
        else:
            rows = self._gather(build, codes, scales, quantize_axis=1)
        if padded == self.width:
            return rows
        return build.op("Slice", rows, *map(build.constant, ([0], [self.width], [-1])))

    def _gather(self, build: Builder, codes: ir.Value, scales: ir.Value, quantize_axis: int) -> ir.Value:
        attributes: dict[str, Any] = {"bits": self.precision.format.bits, "block_size": self.precision.block}
        attributes |= {"gather_axis": 0, "quantize_axis": quantize_axis}
        inputs = codes, self.site.x, scales
        return build.op("GatherBlockQuantized", *inputs, dtype=self.dtype, domain=MICROSOFT, **attributes)


def _shape_of_rows(build: Builder, ids: ir.Value, width: int) -> ir.Value:
    known = build.dims(ids)
    if known is not None:
        return build.constant([0] * len(known) + [width])
    return build.op("Concat", build.op("Shape", ids), build.constant([width]), axis=0)


class GatherNode(QuantizedNode):
    def originals(self, site: Site) -> Sequence[Sequence[Sequence[Linear]]]:
        assert isinstance(site, EmbeddingSite)
        return [[[Linear(site.match.matrix)]]]

    def roles(self) -> Sequence[Sequence[str]]:
        return [["embedding"]]

    def differences(self, site: Site) -> Iterator[str]:
        (rows, columns), own = self.originals(site)[0][0][0].shape, self.projections[0].shape
        if own[0] != rows or own[1] < columns:
            yield "it has other sizes than the table that it replaces"


def read_gather(node: ir.Node) -> GatherNode:
    """Read a node of bytes in blocks along the last axis, with no zero points. Any other raises Mismatch."""
    unread = Mismatch("it is not in GatherBlockQuantized's plain form", "its output alone is judged", node)
    scales_input = operand(node, 2)
    if unsqueeze := producer_of(scales_input, "Unsqueeze"):
        scales_input = operand(unsqueeze, 0)
    codes, scales = stored(operand(node, 0)), stored(scales_input)
    chosen, block = integer_format(attribute(node, "bits", 4)), attribute(node, "block_size")
    if codes is None or scales is None or not chosen or not block or optional_operand(node, 3) is not None:
        raise unread
    rank = len(codes.shape)
    if codes.dtype != ir.DataType.UINT8 or scales.dtype not in ROUNDING or rank < 2:
        raise unread
    if attribute(node, "gather_axis", 0) or attribute(node, "quantize_axis", 1) not in (-1, rank - 1):
        raise unread
    rows, *others = codes.shape.numpy()
    shape = rows, math.prod(others) * 8 // chosen.bits
    if shape[1] % block or scales.size * block != math.prod(shape):
        raise unread
    scheme = Scheme(chosen.grid, chosen.bits, block, False, False, scales.dtype.numpy())
    projection = StoredProjection({"codes": codes, "scales": scales}, 1, shape, scheme)
    return GatherNode(node, Precision(chosen, block), scales.dtype, (projection,), None)
