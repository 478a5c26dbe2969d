"""The nodes with which the runtime joins, decodes and casts a checkpoint's weight itself, on its own device."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnx_qmoe.io.arrays import read_tiles, span
from onnx_qmoe.io.codes import Codes
from onnx_qmoe.io.datafile import is_mappable
from onnx_qmoe.io.lazy import Converted, Dequantized, Joined, matrix_of, runs_of, storage_order
from onnx_qmoe.io.tensors import FileTensor, file_tensor
from onnx_qmoe.rules.graph.views import View

_EVERY_BYTE = np.arange(256, dtype=np.uint8)


@dataclasses.dataclass
class Assembly:
    prefix: str
    tensors: dict[str, ir.TensorProtocol] = dataclasses.field(default_factory=dict)
    nodes: list[onnx.NodeProto] = dataclasses.field(default_factory=list)

    def given(self, tensor: ir.TensorProtocol) -> str:
        name = f"{self.prefix}/stored{len(self.tensors)}"
        self.tensors[name] = tensor
        return name

    def op(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self.prefix}/{op_type}{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(op_type, inputs, [name], **attributes))
        return name


def is_widened(tensor: ir.TensorProtocol) -> bool:
    """Whether it is a file's matrix in twice the bits. The runtime then holds one copy of it, by `as_it_is_stored`."""
    if not isinstance(tensor, Converted) or not isinstance(tensor.view.tensor, FileTensor):
        return False
    return len(tensor.shape) == 2 and tensor.dtype.bitwidth == 2 * tensor.view.tensor.dtype.bitwidth


def as_it_is_stored(value: ir.Value) -> Converted | None:
    """Returns the transpose of a widened weight, if that is how it is stored and only MatMuls take it."""
    tensor = value.const_value
    if not isinstance(tensor, Converted) or not is_widened(tensor) or storage_order(tensor.view) != [1, 0]:
        return None
    if value.is_graph_output() or any((node.op_type, index) != ("MatMul", 1) for node, index in value.uses()):
        return None
    return Converted(tensor.view.transposed([1, 0]), tensor.dtype, tensor.name)


def assembly(tensor: Converted, name: str) -> Assembly | None:
    """Returns None if some of the tensor must be computed here."""
    order, runs, build = storage_order(tensor.view), runs_of(tensor.view), Assembly(name)
    if order is None or runs is None or len({source.dtype for source, _ in runs}) > 1:
        return None
    row, parts = [tensor.view.shape[axis] for axis in order[1:]], []
    for source, elements in runs:
        part = _rows(build, source, elements, row)
        if part is None:
            return None
        parts.append(part)
    if len(parts) > 1:
        parts = [build.op("Concat", *parts, axis=0)]
    result = build.op("Cast", *parts, to=tensor.dtype)
    if order != sorted(order):
        build.op("Transpose", result, perm=np.argsort(order).tolist())
    build.nodes[-1].output[0] = name
    return build


def _rows(build: Assembly, source: ir.TensorProtocol, elements: range, row: Sequence[int]) -> str | None:
    width = math.prod(row)
    if len(elements) % width:
        return None
    if isinstance(source, FileTensor):
        run = source.run_of(elements)
        if not is_mappable(run):
            return None
        return build.given(file_tensor(run.file, run.offset or 0, run.dtype, [run.size // width, *row], run.name))
    if isinstance(source, Dequantized) and row == [source.shape[-1]] and not elements.start % width:
        return _decoded(build, source, range(elements.start // width, elements.stop // width))
    return None


def _decoded(build: Assembly, source: Dequantized, rows: range) -> str | None:
    """Decodes rows of one matrix whose tiles are all alike."""
    matrix, first = divmod(rows.start, source.shape.numpy()[-2])
    weight = matrix_of(source.weight, matrix).taken(0, slice(first, first + len(rows)))
    tiles = read_tiles(weight)
    if tiles.tile is None or weight.shape[0] != len(rows):
        return None
    (down, across), (height, width) = tiles.scales.shape, tiles.tile
    codes, table = _bytes_and_table(weight.values, tiles.values, (down, height, across, width))
    indices = build.op("Cast", build.given(codes), to=ir.DataType.INT32)
    numbers = build.op("Gather", build.given(ir.Tensor(table)), indices)
    for op_type, factor in (("Sub", tiles.zeros), ("Mul", tiles.scales)):
        if factor.size:
            numbers = build.op(op_type, numbers, build.given(ir.Tensor(factor.reshape(down, 1, across, 1, 1))))
    return build.op("Reshape", numbers, build.given(ir.Tensor(np.array(weight.shape, np.int64))))


def _bytes_and_table(view: View, values: np.ndarray, shape: Sequence[int]) -> tuple[ir.TensorProtocol, np.ndarray]:
    """Returns bytes of codes, in their file if they lie there row by row, and the numbers in each possible byte."""
    codes, stretch = view.tensor, span(view)
    assert isinstance(codes, Codes)
    packed, (count, spare_bits) = codes.packed, divmod(8, codes.coding.bits)
    is_by_bytes = not (spare_bits or count % len(codes.coding.order) or shape[-1] % count or stretch.start % count)
    if not isinstance(packed, FileTensor) or not is_by_bytes or storage_order(view) != [0, 1]:
        return Joined([view], shape), values[:, None]
    offset = (packed.offset or 0) + stretch.start // count
    data = file_tensor(packed.file, offset, ir.DataType.UINT8, [*shape[:-1], shape[-1] // count], packed.name)
    return data, values[codes.coding.unpack(_EVERY_BYTE)].reshape(-1, count)
