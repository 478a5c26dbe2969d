"""Reads a QMoE node, whichever tool wrote it."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import threading
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnx_qmoe.cupy_kernels.arrays import FLOAT32, Array, Layout, Shape
from onnx_qmoe.cupy_kernels.layout import sm80_multiples
from onnx_qmoe.cupy_kernels.scheme import Scheme
from onnx_qmoe.numerics.reference import Mlp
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
from onnx_qmoe.rules.graph.walks import remembering
from onnx_qmoe.rules.moe.forms.fused import activation_of, routing_of
from onnx_qmoe.rules.moe.layer import Activation, Expert, Linear, MoeLayer
from onnx_qmoe.targets.formats import FORMATS, Format, Precision
from onnx_qmoe.targets.target import LayerSize, NodeFacts, Provider

# Positions among the node's inputs.
_FC3_WEIGHTS = 8
ROUTER_WEIGHTS = 14


class _LastDecoded(threading.local):
    """Each thread's last decoded expert, whose matrices are read one after another and in pieces."""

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
        # Without a mark, CUDA reads int4 and int8 as prepacked and the CPU reads them as raw.
        if self.precision.format.codec.packed_layout != "sm80" or self.dtype == ir.DataType.FLOAT:
            return False
        return attribute(self.node, "weights_prepacked", -1) == -1

    def with_layout(self, layout: Layout) -> QmoeNode:
        changed = (
            dataclasses.replace(p, scheme=dataclasses.replace(p.scheme, layout=layout)) for p in self.projections
        )
        return dataclasses.replace(self, projections=tuple(changed))

    def marked(self, prepacked: bool) -> QmoeNode:
        """Write the layout's mark on the node, and read the node again."""
        self.node.attributes["weights_prepacked"] = ir.AttrInt64("weights_prepacked", int(prepacked))
        return read_qmoe(self.node)

    def activate(self, projected: Array) -> Array:
        return activations.activate_fused(self.activation, self.projections[0].scheme, projected)

    def originals(self, site: Site) -> Sequence[Sequence[Sequence[Linear]]]:
        assert isinstance(site, MoeSite)
        return site.linears(self.activation.gated)

    def roles(self) -> Sequence[Sequence[str]]:
        if self.activation.gated:
            return [["gate", "up"], ["down"]]
        return [["up"], ["down"]]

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
        """Say what the providers' own records hold against the node."""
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
        return super().rounds_input(provider) or provider.narrows_input(self.precision.format)

    def mlp(self, expert: int) -> Mlp:
        """Decode one expert, with its padding."""
        fc1, down = (projection.affine(expert) for projection in self.projections)
        if not self.activation.gated:
            return Mlp(None, fc1, down, self.activation)
        gate, up = (fc1.rows(self.projections[0].scheme.rows_of_part(part, 2, len(fc1.matrix))) for part in (0, 1))
        return Mlp(gate, up, down, self.activation)

    def _lazy_linear(self, expert: int, role: str, stored: StoredProjection, shape: Shape) -> Linear:
        def lazy(field: str, *dims: int) -> Weight:
            def decode() -> ir.Tensor:
                if _last_decoded.key != (self, expert):
                    _last_decoded.key, _last_decoded.mlp = (self, expert), self.mlp(expert)
                return ir.Tensor(getattr(getattr(_last_decoded.mlp, role), field))

            return Weight(View.of(ir.LazyTensor(decode, ir.DataType.FLOAT, ir.Shape(dims))))

        if "bias" in stored.tensors:
            return Linear(lazy("matrix", *shape), lazy("bias", shape[0]))
        return Linear(lazy("matrix", *shape))

    def _lazy_expert(self, expert: int) -> Expert:
        fc1, fc2 = self.projections
        hidden, inner = fc2.shape
        up = self._lazy_linear(expert, "up", fc1, (inner, hidden))
        down = self._lazy_linear(expert, "down", fc2, (hidden, inner))
        if not self.activation.gated:
            return Expert(None, up, down)
        return Expert(self._lazy_linear(expert, "gate", fc1, (inner, hidden)), up, down)

    def as_site(self, index: int) -> MoeSite:
        """Present the node as a float layer, whose weights are decoded when they are read."""
        layer = MoeLayer(
            **identify(operands(self.node)[2:], self.node),
            form="qmoe",
            x=operand(self.node, 0),
            y=self.node.outputs[0],
            routing=routing_of(self.node),
            experts=tuple(map(self._lazy_expert, range(self.experts))),
            activation=self.activation,
            dtype=self.dtype,
        )
        return MoeSite(index, layer, Proof())


def _unreadable(node: ir.Node, reason: str) -> Mismatch:
    return Mismatch(reason, "write the node again from the float model", node)


def read_qmoe(node: ir.Node, has_data: bool = True) -> QmoeNode:
    """Read a node, or raise Mismatch if it does not hold together. Unmarked integers are taken to be raw.

    Without `has_data` no weight is touched, and so the sizes of its tensors are not checked.
    """
    chosen = _read_format(node)
    if optional_operand(node, _FC3_WEIGHTS) is not None:
        raise _unreadable(node, "it has separate fc3 weights, which we do not read")
    activation = activation_of(node)
    fc1, fc2 = (_read_projection(node, chosen, which) for which in (0, 1))
    for name, projection in {"fc1": fc1, "fc2": fc2}.items():
        if has_data and not _sizes_fit(projection):
            raise _unreadable(node, f"the sizes of its {name} tensors do not fit its attributes")
    hidden, inner = fc2.shape
    parts = 2 if activation.gated else 1
    experts = {tensor.shape.numpy()[0] for each in (fc1, fc2) for tensor in each.tensors.values()}
    if fc1.shape != (parts * inner, hidden) or len(experts) != 1:
        raise _unreadable(node, f"its weights {fc1.shape} and {fc2.shape} do not fit each other and its activation")
    dtype = dtype_of(operand(node, 0))
    if not dtype and chosen.codec.is_integer:  # the scales have the activations' type
        dtype = dtype_of(operand(node, 3))
    precision, logits = Precision(chosen, fc1.scheme.block, fc1.scheme.zero_points), behind_guards(operand(node, 1))
    return QmoeNode(node, precision, dtype or ir.DataType.FLOAT16, (fc1, fc2), logits, activation)


@remembering()
def readable_nodes(model: ir.Model, has_data: bool = True) -> list[QmoeNode]:
    """Read the QMoE nodes that hold together. The runtime will say what it makes of the others."""
    found = []
    for node in qmoe_nodes(model):
        with contextlib.suppress(Mismatch):
            found.append(read_qmoe(node, has_data))
    return found


def _read_format(node: ir.Node) -> Format:
    quant_type, bits = attribute(node, "quant_type", "int"), attribute(node, "expert_weight_bits", 4)
    for chosen in FORMATS.values():
        if chosen.quant_type == quant_type and (chosen.bits == bits or not chosen.codec.is_integer):
            return chosen
    raise _unreadable(node, f"quant_type '{quant_type}' with {bits} bits is no format that QMoE has")


def _read_tensors(node: ir.Node, which: int) -> dict[str, ir.TensorProtocol]:
    tensors = {}
    for name, positions in INPUTS.items():
        value = optional_operand(node, positions[which])
        if value is None:
            continue
        tensor = stored_before_cast(value)
        if tensor is None or not tensor.size or not len(tensor.shape):
            raise _unreadable(node, f"its input '{value.name}' is not a stored tensor")
        tensors[name] = tensor
    return tensors


def _read_scheme(node: ir.Node, chosen: Format, which: int, tensors: Mapping[str, ir.TensorProtocol]) -> Scheme:
    scheme = Scheme(
        chosen.grid,
        bits=attribute(node, f"fc{which + 1}_expert_weight_bits", chosen.bits),
        block=max(attribute(node, "block_size", 0), 0) or None,
        zero_points="zero_points" in tensors,
        search=False,
        scale_type=tensors["scales"].dtype.numpy() if "scales" in tensors else FLOAT32,
        interleave=attribute(node, "swiglu_fusion", 0) != 2,
    )
    packed_layout, is_marked = scheme.codec.packed_layout, attribute(node, "weights_prepacked") == 1
    if packed_layout == "sm80" and is_marked:
        return dataclasses.replace(scheme, layout="sm80")
    if packed_layout == "n-packed":  # the format fixes the block, and the mark means raw
        return dataclasses.replace(scheme, block=chosen.default_block, layout="raw" if is_marked else "n-packed")
    return scheme


def _read_projection(node: ir.Node, chosen: Format, which: int) -> StoredProjection:
    tensors = _read_tensors(node, which)
    codes = tensors.get("codes")
    # Codes may be declared in the shape of another layout. Scales have a row for each row, unless they cover tiles.
    with_rows = codes if chosen.codec.has_tiles else tensors.get("scales")
    if codes is None or len(codes.shape) != 3 or with_rows is None or len(with_rows.shape) < 2:
        raise _unreadable(node, f"its fc{which + 1} lacks three-dimensional weights or their scales")
    scheme, rows = _read_scheme(node, chosen, which, tensors), with_rows.shape.numpy()[1]
    experts, *matrix = codes.shape.numpy()
    return StoredProjection(tensors, experts, (rows, math.prod(matrix) * 8 // (scheme.bits or 1) // rows), scheme)


def _sizes_fit(projection: StoredProjection) -> bool:
    scheme, (rows, columns) = projection.scheme, projection.shape
    if scheme.bits not in (2, 3, 4, 8) or columns % scheme.codec.column_multiple:
        return False
    if scheme.layout == "sm80" and any(np.mod(projection.shape, sm80_multiples(scheme.bits))):
        return False
    if "bias" in projection.tensors and projection.tensors["bias"].shape.numpy()[1:] != (rows,):
        return False
    try:
        found = projection.packed(range(1)).arrays()
    except (ValueError, AssertionError):  # an array cannot take its shape
        return False
    return scheme.arrays(1, projection.shape).keys() - {"global_scales"} == found.keys() - {"global_scales"}
