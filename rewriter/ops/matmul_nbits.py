"""MatMul(x, W) -> MatMulNBits(x, codes, scales). A Gemm's bias becomes an Add."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from onnx_qmoe.cupy_kernels.arrays import GROUP
from onnx_qmoe.cupy_kernels.scheme import Scheme
from onnx_qmoe.editing.builder import MICROSOFT, Builder
from onnx_qmoe.numerics.reference import Traffic
from onnx_qmoe.ops.site import ROUNDING, Projection, QuantizedNode, Replacement, Site, StoredProjection
from onnx_qmoe.ops.stored_codes import StoredGrid, stored_grid
from onnx_qmoe.rules.graph.constants import stored
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.nodes import attribute, optional_operand
from onnx_qmoe.rules.graph.views import Weight
from onnx_qmoe.rules.matmuls import MatMul
from onnx_qmoe.rules.moe.layer import Linear
from onnx_qmoe.targets.formats import Precision, integer_format
from onnx_qmoe.targets.target import Target

_BLOCKS = (16, 32, 64, 128, 256)
_USUAL_BLOCK = 32


class MatMulSite(Site):
    kind = "dense"
    match: MatMul

    def __init__(self, index: int, match: MatMul) -> None:
        super().__init__(index, match, match.x, match.y, match.dtype)

    @functools.cached_property
    def stored_grid(self) -> StoredGrid | None:
        if self.match.is_tied:  # the embedding reads the same codes, and takes no zero points
            return None
        return stored_grid([self.match.matrix])

    @property
    def freed_bytes(self) -> int:
        if self.match.is_tied:  # the embedding keeps the table in the file
            return 0
        return self.match.matrix.nbytes

    @property
    def inputs(self) -> Sequence[ir.Value]:
        return list(filter(None, (self.x, self.match.bias)))

    @property
    def watched(self) -> Sequence[ir.Value]:
        return [self.y, *self.inputs]

    @property
    def columns(self) -> int:
        return self.match.matrix.shape[1]

    def routed(self, arrays: Mapping[ir.Value, ArrayLike]) -> tuple[np.ndarray, np.ndarray]:
        x = np.asarray(arrays[self.x]).reshape(-1, self.columns)
        return x, np.ones((len(x), 1), np.float32)

    def result(self, arrays: Mapping[ir.Value, ArrayLike], mixed: np.ndarray) -> np.ndarray:
        y = mixed.reshape(*np.shape(arrays[self.x])[:-1], mixed.shape[1])
        if self.match.bias is None:
            return y
        return y + np.asarray(arrays[self.match.bias], np.float32)

    def traffic(self, arrays: Mapping[ir.Value, np.ndarray]) -> Traffic:
        x, mixing = self.routed(arrays)
        bias = np.zeros((), np.float32)
        if self.match.bias is not None:
            bias = arrays[self.match.bias]
        return Traffic(x, mixing, arrays[self.y], np.broadcast_to(bias, (len(x), self.match.matrix.shape[0])))

    def plan(
        self, target: Target, precision: Precision, search: bool = True, wide: bool = False, narrow_scales: bool = False
    ) -> Replacement:
        # The scales are never narrowed: behind a Cast that is not folded, the CPU's MatMulNBits gives zeros.
        precision, projection = blockwise(self.match.matrix, precision, self.dtype, search)
        return MatMulReplacement(self, target, precision, self.dtype, (projection,))


def blockwise(matrix: Weight, asked: Precision, dtype: ir.DataType, search: bool) -> tuple[Precision, Projection]:
    """Plan one matrix in the asked blocks if MatMulNBits can take them, and else in the usual ones."""
    (rows, columns), block = matrix.shape, asked.block or 0
    # The operator pads K to a whole block, and the kernels to a whole group: the two must agree.
    if block not in _BLOCKS or (columns + -columns % block) % GROUP:
        block = _USUAL_BLOCK
    scheme = Scheme(asked.format.grid, asked.format.bits, block, asked.zero_points, search, dtype.numpy())
    projection = Projection("", [[Linear(matrix)]], (rows, columns + -columns % block), scheme)
    return Precision(asked.format, block, asked.zero_points), projection


class MatMulReplacement(Replacement):
    site: MatMulSite

    @property
    def accuracy_level(self) -> int | None:
        if not self.may_round:
            return None
        return self.target.matmul_accuracy_level

    def declared_shape(self, name: str, dims: tuple[int, ...], projection: Projection) -> tuple[int, ...]:
        if name != "codes":
            return dims[1:]
        blocks = projection.shape[1] // (self.precision.block or 1)
        return dims[1], blocks, dims[2] // blocks

    def emit(self, build: Builder, tensors: Sequence[Mapping[str, ir.Value]]) -> ir.Value:
        return self.with_bias(build, self.linear(build, tensors, self.width))

    def linear(self, build: Builder, tensors: Sequence[Mapping[str, ir.Value]], rows: int) -> ir.Value:
        attributes: dict[str, Any] = {
            "K": self.site.columns,
            "N": rows,
            "bits": self.precision.format.bits,
            "block_size": self.precision.block,
        }
        if self.accuracy_level:
            attributes["accuracy_level"] = self.accuracy_level
        return build.op("MatMulNBits", self.site.x, *tensors[0].values(), domain=MICROSOFT, **attributes)

    def with_bias(self, build: Builder, linear: ir.Value) -> ir.Value:
        bias = self.site.match.bias
        if bias is None:
            return linear
        return build.op("Add", linear, bias)


class MatMulNBitsNode(QuantizedNode):
    def originals(self, site: Site) -> Sequence[Sequence[Sequence[Linear]]]:
        assert isinstance(site, MatMulSite)
        return [[[Linear(site.match.matrix)]]]

    def roles(self) -> Sequence[Sequence[str]]:
        return [["weight"]]

    def differences(self, site: Site) -> Iterator[str]:
        if (self.projections[0].shape[0], attribute(self.node, "K")) != self.originals(site)[0][0][0].shape:
            yield "it has other sizes than the matrix that it replaces"


def read_matmul_nbits(node: ir.Node, rows: range | None = None) -> MatMulNBitsNode:
    """Read a node, or only some `rows` of it. One that is prepacked or has group indices raises Mismatch."""
    values = {name: optional_operand(node, index) for index, name in enumerate(("codes", "scales", "zero_points"), 1)}
    constants = {name: stored(value) for name, value in values.items() if value is not None}
    tensors = {name: tensor for name, tensor in constants.items() if tensor is not None}
    chosen, block = integer_format(attribute(node, "bits", 4)), attribute(node, "block_size")
    unread = Mismatch("it is not in MatMulNBits' plain form", "its output alone is judged", node)
    if attribute(node, "weight_prepacked") or optional_operand(node, 4) or not chosen or not block:
        raise unread
    if "scales" not in tensors or tensors["scales"].dtype not in ROUNDING:
        raise unread
    precision, dtype = Precision(chosen, block, values["zero_points"] is not None), tensors["scales"].dtype
    scheme = Scheme(chosen.grid, chosen.bits, block, precision.zero_points, False, dtype.numpy())
    shape = attribute(node, "N", 0), -(-attribute(node, "K", 0) // block) * block
    sizes = {name: (math.prod(dims), kind) for name, (dims, kind) in scheme.arrays(1, shape).items()}
    if sizes != {name: (tensor.size, tensor.dtype.numpy()) for name, tensor in tensors.items()}:
        raise unread
    projection = StoredProjection(tensors, 1, shape, scheme)
    if rows is not None:
        if not 0 <= rows.start < rows.stop <= shape[0]:
            raise unread
        projection = projection.cut(rows)
    return MatMulNBitsNode(node, precision, dtype, (projection,), None)
