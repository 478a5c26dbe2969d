"""Reads a QMoE node, whichever tool wrote it."""

from __future__ import annotations

import dataclasses
import functools
import math

import numpy as np
import onnx_ir as ir

from onnx_qmoe.cupy_kernels.layout import decode, pack_bits, unpack_bits
from onnx_qmoe.cupy_kernels.scheme import E4M3, E8M0, Layout, Packed, Scheme, Shape
from onnx_qmoe.files.tensors import read_bytes
from onnx_qmoe.qmoe.emit import INPUTS
from onnx_qmoe.qmoe.formats import FORMATS, Format, Precision
from onnx_qmoe.reference import Affine, Mlp
from onnx_qmoe.rules.graph.constants import stored
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.naming import identify
from onnx_qmoe.rules.graph.nodes import attribute, nodes_of, op_of, operand, operands, optional_operand
from onnx_qmoe.rules.graph.shapes import dtype_of
from onnx_qmoe.rules.graph.views import View, Weight
from onnx_qmoe.rules.moe.forms.fused import activation_of, routing_of
from onnx_qmoe.rules.moe.layer import Activation, Expert, Linear, MoeLayer

_DECODED_AT_ONCE = 16  # experts; one for each thread


def qmoe_nodes(model: ir.Model) -> list[ir.Node]:
    return [node for node in nodes_of(model.graph) if op_of(node) == "com.microsoft.QMoE"]


@dataclasses.dataclass(frozen=True)
class StoredProjection:
    """fc1 or fc2 of every expert."""

    tensors: dict[str, ir.TensorProtocol]
    shape: Shape
    scheme: Scheme

    def _slice(self, name: str, expert: int) -> np.ndarray | None:
        if (tensor := self.tensors.get(name)) is None:
            return None
        nbytes = tensor.nbytes // tensor.shape.numpy()[0]
        fp4_scales = name == "scales" and tensor.dtype == ir.DataType.UINT8
        dtype = (E8M0 if self.scheme.grid == "mxfp4" else E4M3) if fp4_scales else tensor.dtype.numpy()
        return read_bytes(tensor, expert * nbytes, nbytes).view(dtype).reshape(1, *tensor.shape.numpy()[1:])

    def packed(self, expert: int) -> Packed:
        codes, scales, zeros, factor = (
            self._slice(n, expert) for n in ("codes", "scales", "zero_points", "global_scales")
        )
        if zeros is not None and zeros.ndim == 2:  # per channel, they are packed along N
            zeros = pack_bits(unpack_bits(zeros, self.scheme.bits, self.shape[0])[..., None], self.scheme.bits)
        return Packed(codes, scales, zeros, factor)

    def affine(self, expert: int) -> Affine:
        bias = self._slice("bias", expert)
        matrix = decode(self.packed(expert), self.shape, self.scheme)[0]
        return Affine(matrix, None if bias is None else bias[0].astype(np.float32))


@dataclasses.dataclass(frozen=True)
class QmoeNode:
    node: ir.Node
    format: Format
    fc1: StoredProjection
    fc2: StoredProjection
    activation: Activation
    dtype: ir.DataType
    experts: int

    @property
    def k(self) -> int:
        return attribute(self.node, "k", 1)

    @property
    def mark(self) -> int:
        return attribute(self.node, "weights_prepacked", -1)

    @property
    def layout(self) -> Layout:
        return self.fc1.scheme.layout

    @property
    def precision(self) -> Precision:
        return Precision(self.format, self.fc1.scheme.block, self.fc1.scheme.zero_points)

    @property
    def layout_is_unmarked(self) -> bool:
        """Without a mark, CUDA reads int4 and int8 as prepacked and the CPU reads them as raw."""
        return self.format.name in ("int4", "int8") and self.mark == -1 and self.dtype != ir.DataType.FLOAT

    def with_layout(self, layout: Layout) -> QmoeNode:
        fc1, fc2 = (
            dataclasses.replace(p, scheme=dataclasses.replace(p.scheme, layout=layout)) for p in (self.fc1, self.fc2)
        )
        return dataclasses.replace(self, fc1=fc1, fc2=fc2)

    def mlp(self, expert: int) -> Mlp:
        """The decoded expert, with its padding."""
        (matrix, bias), down = self.fc1.affine(expert), self.fc2.affine(expert)
        if not self.activation.gated:
            return Mlp(None, Affine(matrix, bias), down, self.activation)
        halves = (self.fc1.scheme.rows_of_part(part, 2, len(matrix)) for part in (0, 1))
        gate, up = (Affine(matrix[rows], None if bias is None else bias[rows]) for rows in halves)
        return Mlp(gate, up, down, self.activation)

    def as_layer(self) -> MoeLayer:
        """The node as a float layer, whose weights are decoded when they are read."""
        decoded = functools.lru_cache(_DECODED_AT_ONCE)(self.mlp)

        def linear(expert: int, role: str) -> Linear:
            def lazy(field: int) -> Weight | None:
                if (sample := getattr(decoded(0), role)[field]) is None:
                    return None
                shape, dtype = ir.Shape(sample.shape), ir.DataType.FLOAT
                return Weight(
                    View.of(ir.LazyTensor(lambda: ir.Tensor(getattr(decoded(expert), role)[field]), dtype, shape))
                )

            return Linear(lazy(0), lazy(1))  # type: ignore[arg-type]

        gated = self.activation.gated
        experts = (
            Expert(linear(e, "gate") if gated else None, linear(e, "up"), linear(e, "down"))
            for e in range(self.experts)
        )
        return MoeLayer(
            **identify(operands(self.node)[2:], self.node),
            form="qmoe",
            x=operand(self.node, 0),
            y=self.node.outputs[0],
            routing=routing_of(self.node),
            experts=tuple(experts),
            activation=self.activation,
            dtype=self.dtype,
        )


def _unreadable(node: ir.Node, reason: str) -> Mismatch:
    return Mismatch(reason, "write the node again from the float model", node)


def read_node(node: ir.Node) -> QmoeNode:
    """Raises Mismatch for a node that does not hold together. An unmarked layout is taken to be raw."""
    quant_type, bits = attribute(node, "quant_type", "int"), attribute(node, "expert_weight_bits", 4)
    chosen = next(
        (f for f in FORMATS.values() if f.quant_type == quant_type and (f.grid != "int" or f.bits == bits)), None
    )
    if chosen is None:
        raise _unreadable(node, f"quant_type '{quant_type}' with {bits} bits is no format that QMoE has")
    if optional_operand(node, 8) is not None:
        raise _unreadable(node, "it has separate fc3 weights, which the CPU refuses and we do not read")
    activation = activation_of(node)
    fc1, fc2 = (_read_projection(node, chosen, which) for which in (0, 1))
    (first, hidden), (last, inner) = fc1.shape, fc2.shape
    experts = {tensor.shape.numpy()[0] for each in (fc1, fc2) for tensor in each.tensors.values()}
    if (first, hidden) != ((1 + activation.gated) * inner, last) or len(experts) != 1:
        raise _unreadable(node, f"its weights {fc1.shape} and {fc2.shape} do not fit each other and its activation")
    dtype = dtype_of(operand(node, 0)) or (fc1.tensors["scales"].dtype if chosen.grid == "int" else ir.DataType.FLOAT16)
    return QmoeNode(node, chosen, fc1, fc2, activation, dtype, experts.pop())


def _read_projection(node: ir.Node, chosen: Format, which: int) -> StoredProjection:
    tensors = {}
    for name, positions in INPUTS.items():
        if (value := optional_operand(node, positions[which])) is not None:
            if (tensor := stored(value)) is None or not tensor.size or not len(tensor.shape):
                raise _unreadable(node, f"its input '{value.name}' is not a stored tensor")
            tensors[name] = tensor
    codes, scales = tensors.get("codes"), tensors.get("scales")
    if codes is None or len(codes.shape) != 3 or (chosen.grid != "fp8" and (scales is None or len(scales.shape) < 2)):
        raise _unreadable(node, f"its fc{which + 1} lacks three-dimensional weights or their scales")
    bits = attribute(node, f"fc{which + 1}_expert_weight_bits", chosen.bits)
    rows = (codes if chosen.grid == "fp8" or scales is None else scales).shape.numpy()[1]
    shape = rows, math.prod(codes.shape.numpy()[1:]) * 8 // (bits or 1) // rows
    block, mark = attribute(node, "block_size", 0), attribute(node, "weights_prepacked", -1)
    layout: Layout = "raw"
    if chosen.grid in ("mxfp4", "nvfp4"):
        block, layout = chosen.default_block, "raw" if mark == 1 else "n-packed"
    elif chosen.grid == "int" and mark == 1 and bits in (4, 8):
        layout = "sm80"
    scale_type = scales.dtype.numpy() if scales is not None else np.dtype(np.float32)
    interleave = attribute(node, "swiglu_fusion", 0) != 2
    block = block if block and block > 0 else None
    scheme = Scheme(chosen.grid, bits, block, "zero_points" in tensors, False, scale_type, layout, interleave)
    projection = StoredProjection(tensors, shape, scheme)
    try:
        if bits not in (2, 3, 4, 8) or projection.affine(0).matrix.shape != shape:
            raise ValueError
        if "bias" in tensors and tensors["bias"].shape.numpy()[1:] != (rows,):
            raise ValueError
    except (ValueError, AssertionError):
        raise _unreadable(node, f"the sizes of its fc{which + 1} tensors do not fit its attributes") from None
    return projection
