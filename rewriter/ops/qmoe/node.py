"""Reads a QMoE node, whichever tool wrote it."""

from __future__ import annotations

import dataclasses
import math
import threading
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from onnx_qmoe.cupy_kernels.scheme import Array, Layout, Scheme
from onnx_qmoe.numerics.reference import Affine, Mlp
from onnx_qmoe.ops.qmoe import activations
from onnx_qmoe.ops.qmoe.emit import INPUTS
from onnx_qmoe.ops.qmoe.guards import behind_guards, is_stopped
from onnx_qmoe.ops.qmoe.site import MoeSite, Proof
from onnx_qmoe.ops.site import QuantizedNode, Site, StoredProjection
from onnx_qmoe.rules.graph.constants import stored_before_cast
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.naming import identify
from onnx_qmoe.rules.graph.nodes import attribute, nodes_of, op_of, operand, operands, optional_operand
from onnx_qmoe.rules.graph.shapes import dtype_of
from onnx_qmoe.rules.graph.views import View, Weight
from onnx_qmoe.rules.moe.forms.fused import activation_of, routing_of
from onnx_qmoe.rules.moe.layer import Activation, Expert, Linear, MoeLayer
from onnx_qmoe.targets import HOST
from onnx_qmoe.targets.formats import FORMATS, Format, Precision
from onnx_qmoe.targets.target import LayerSize, NodeFacts, Provider

ROUTER_WEIGHTS = 14  # the node's input


class _LastDecoded(threading.local):
    """An expert's matrices are read one after another, and in pieces."""

    key: tuple[QmoeNode, int] | None = None
    mlp: Mlp


_last_decoded = _LastDecoded()


def qmoe_nodes(model: ir.Model) -> list[ir.Node]:
    return [node for node in nodes_of(model.graph) if op_of(node) == "com.microsoft.QMoE"]


@dataclasses.dataclass(eq=False)
class QmoeNode(QuantizedNode):
    activation: Activation

    @property
    def k(self) -> int:
        return attribute(self.node, "k", 1)

    @property
    def layout(self) -> Layout:
        return self.projections[0].scheme.layout

    @property
    def layout_is_unmarked(self) -> bool:
        """Without a mark, CUDA reads int4 and int8 as prepacked and the CPU reads them as raw."""
        is_marked = attribute(self.node, "weights_prepacked", -1) != -1
        return self.precision.format.name in ("int4", "int8") and not is_marked and self.dtype != ir.DataType.FLOAT

    def with_layout(self, layout: Layout) -> QmoeNode:
        changed = (
            dataclasses.replace(p, scheme=dataclasses.replace(p.scheme, layout=layout)) for p in self.projections
        )
        return dataclasses.replace(self, projections=tuple(changed))

    def marked(self, prepacked: bool) -> QmoeNode:
        """Writes the layout's mark on the node."""
        self.node.attributes["weights_prepacked"] = ir.AttrInt64("weights_prepacked", int(prepacked))
        return read_qmoe(self.node)

    def activate(self, product: Array) -> Array:
        return activations.activate_fused(self.activation, self.projections[0].scheme, product)

    def originals(self, site: Site) -> Sequence[Sequence[Sequence[Linear]]]:
        assert isinstance(site, MoeSite)
        return site.linears(self.activation.gated)

    def roles(self) -> Sequence[Sequence[str]]:
        return [["gate", "up"] if self.activation.gated else ["up"], ["down"]]

    def differences(self, site: Site) -> Iterator[str]:
        assert isinstance(site, MoeSite)
        layer, (hidden, inner) = site.match, self.projections[1].shape
        if self.experts != len(layer.experts):
            yield f"it has {self.experts} experts, and the original {len(layer.experts)}"
        if self.k != layer.routing.k:
            yield f"its k is {self.k}, and the original takes {layer.routing.k} experts a token"
        if hidden < layer.hidden or inner < layer.intermediate:
            yield f"its H and I are {hidden} and {inner}, and the original's {layer.hidden} and {layer.intermediate}"
        if not activations.can_stand_for(self.activation, layer.activation):
            used, original = map(activations.spelt, (self.activation, layer.activation))
            yield f"its activation is {used}, and the original's is {original}"

    def silent_faults(self, providers: Sequence[Provider]) -> Iterator[str]:
        if attribute(self.node, "use_sparse_mixer"):
            yield "use_sparse_mixer=1 is ignored by the providers, which take a plain top-k softmax"
        if optional_operand(self.node, ROUTER_WEIGHTS) is not None:
            yield "its router_weights input is ignored by one provider, and another drops small weights from it"
        yield from self.provider_faults(providers)

    def provider_faults(self, providers: Sequence[Provider]) -> Iterator[str]:
        """Those that the providers' own records list."""
        attributes = {name: each.value for name, each in self.node.attributes.items()}
        columns = tuple(projection.shape[1] for projection in self.projections)
        types = {
            f"fc{number}_{role}": tensor.dtype.numpy().name
            for number, projection in enumerate(self.projections, 1)
            for role, tensor in projection.tensors.items()
        }
        weights = self.experts * sum(math.prod(projection.shape) for projection in self.projections)
        size = LayerSize(self.experts, weights, self.activation.is_swiglu)
        facts = NodeFacts(attributes, self.precision, self.layout, self.dtype.numpy().name, columns, types, size)
        for provider in providers:
            yield from provider.silent_faults(facts)
            if is_stopped(operand(self.node, 1).producer(), provider):
                yield f"its guard keeps it from loading on {provider.label}; `onnx-qmoe repack` changes the target"
            yield from (f"{provider.label} rejects it: {reason}" for reason in provider.rejections(facts))
            detour = provider.detour(self.precision, size)
            if detour and detour.fails:
                yield detour.description

    def rounds_input(self, provider: Provider) -> bool:
        # Where a CPU has them, the other formats take dot products in bfloat16 or through tables.
        is_plain = self.precision.format.name == "int4" or provider not in HOST.providers
        return super().rounds_input(provider) or not is_plain

    def mlp(self, expert: int) -> Mlp:
        """The decoded expert, with its padding."""
        (matrix, bias), down = (projection.affine(expert) for projection in self.projections)
        if not self.activation.gated:
            return Mlp(None, Affine(matrix, bias), down, self.activation)
        halves = (self.projections[0].scheme.rows_of_part(part, 2, len(matrix)) for part in (0, 1))
        gate, up = (Affine(matrix[rows], None if bias is None else bias[rows]) for rows in halves)
        return Mlp(gate, up, down, self.activation)

    def as_site(self, index: int) -> MoeSite:
        """The node as a float layer, whose weights are decoded when they are read."""
        (hidden, inner), has_bias = self.projections[1].shape, ["bias" in each.tensors for each in self.projections]

        def lazy(expert: int, role: str, field: int, *shape: int) -> Weight:
            def decode() -> ir.Tensor:
                if _last_decoded.key != (self, expert):
                    _last_decoded.key, _last_decoded.mlp = (self, expert), self.mlp(expert)
                return ir.Tensor(getattr(_last_decoded.mlp, role)[field])

            return Weight(View.of(ir.LazyTensor(decode, ir.DataType.FLOAT, ir.Shape(shape))))

        def linear(expert: int, role: str) -> Linear:
            shape = (hidden, inner) if role == "down" else (inner, hidden)
            bias = lazy(expert, role, 1, shape[0]) if has_bias[role == "down"] else None
            return Linear(lazy(expert, role, 0, *shape), bias)

        gated = self.activation.gated
        experts = (
            Expert(linear(e, "gate") if gated else None, linear(e, "up"), linear(e, "down"))
            for e in range(self.experts)
        )
        layer = MoeLayer(
            **identify(operands(self.node)[2:], self.node),
            form="qmoe",
            x=operand(self.node, 0),
            y=self.node.outputs[0],
            routing=routing_of(self.node),
            experts=tuple(experts),
            activation=self.activation,
            dtype=self.dtype,
        )
        return MoeSite(index, layer, Proof())


def _unreadable(node: ir.Node, reason: str) -> Mismatch:
    return Mismatch(reason, "write the node again from the float model", node)


def read_qmoe(node: ir.Node) -> QmoeNode:
    """Raises Mismatch for a node that does not hold together. An unmarked layout is taken to be raw."""
    quant_type, bits = attribute(node, "quant_type", "int"), attribute(node, "expert_weight_bits", 4)
    chosen = next(
        (f for f in FORMATS.values() if f.quant_type == quant_type and (f.grid != "int" or f.bits == bits)), None
    )
    if chosen is None:
        raise _unreadable(node, f"quant_type '{quant_type}' with {bits} bits is no format that QMoE has")
    if optional_operand(node, 8) is not None:
        raise _unreadable(node, "it has separate fc3 weights, which we do not read")
    activation = activation_of(node)
    fc1, fc2 = (_read_projection(node, chosen, which) for which in (0, 1))
    (first, hidden), (last, inner) = fc1.shape, fc2.shape
    experts = {tensor.shape.numpy()[0] for each in (fc1, fc2) for tensor in each.tensors.values()}
    if (first, hidden) != ((1 + activation.gated) * inner, last) or len(experts) != 1:
        raise _unreadable(node, f"its weights {fc1.shape} and {fc2.shape} do not fit each other and its activation")
    dtype = dtype_of(operand(node, 0)) or (chosen.grid == "int" and dtype_of(operand(node, 3))) or ir.DataType.FLOAT16
    precision = Precision(chosen, fc1.scheme.block, fc1.scheme.zero_points)
    return QmoeNode(node, precision, dtype, (fc1, fc2), behind_guards(operand(node, 1)), activation)


def _read_projection(node: ir.Node, chosen: Format, which: int) -> StoredProjection:
    tensors = {}
    for name, positions in INPUTS.items():
        if (value := optional_operand(node, positions[which])) is not None:
            if (tensor := stored_before_cast(value)) is None or not tensor.size or not len(tensor.shape):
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
    projection = StoredProjection(tensors, codes.shape.numpy()[0], shape, scheme)
    try:
        if bits not in (2, 3, 4, 8) or not _sizes_fit(projection):
            raise ValueError
        if "bias" in tensors and tensors["bias"].shape.numpy()[1:] != (rows,):
            raise ValueError
    except (ValueError, AssertionError):
        raise _unreadable(node, f"the sizes of its fc{which + 1} tensors do not fit its attributes") from None
    return projection


def _sizes_fit(projection: StoredProjection) -> bool:
    """Raises ValueError where an array cannot take its shape."""
    scheme, columns = projection.scheme, projection.shape[1]
    wanted = scheme.arrays(1, projection.shape).keys() - {"global_scales"}
    has_whole_blocks = scheme.grid == "fp8" or not columns % (scheme.block or 1)
    fits_layout = scheme.layout != "sm80" or not (columns % 64 or projection.shape[0] % (16 // scheme.bits))
    return (
        has_whole_blocks and fits_layout and wanted == projection.packed(range(1)).arrays().keys() - {"global_scales"}
    )
