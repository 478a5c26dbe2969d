"""An MoE layer as a site, and the QMoE node that it becomes."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from onnx_qmoe.cupy_kernels.arrays import FLOAT16, Array, Shape
from onnx_qmoe.cupy_kernels.scheme import Scheme
from onnx_qmoe.editing.builder import Builder
from onnx_qmoe.numerics.mixing import from_elsewhere, mixing_matrix
from onnx_qmoe.numerics.reference import Traffic
from onnx_qmoe.ops.qmoe import activations, emit
from onnx_qmoe.ops.qmoe.routing import NodePlan
from onnx_qmoe.ops.site import Projection, Replacement, Site
from onnx_qmoe.ops.stored_codes import StoredGrid, stored_grid
from onnx_qmoe.report.records import Cost, Layer
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.moe.layer import Activation, Linear, MoeLayer
from onnx_qmoe.targets import PROVIDERS, TARGETS, target_that, use_target_that
from onnx_qmoe.targets.formats import Precision
from onnx_qmoe.targets.target import Detour, LayerSize, NodeFacts, Provider, Target


@dataclasses.dataclass(frozen=True)
class Proof:
    """What running a layer's reduced subgraph showed."""

    error: float | None = None  # the largest over all probes; None if the rule was its own proof
    skipped: tuple[str, ...] = ()  # probes on which the original itself raises
    # y's shape: these sizes, or that of entry n of the region's inputs and measured values; 0 is x.
    output_shape: tuple[int, ...] | int = 0
    wraps: bool = False  # whether a negative id counts from the last expert
    by_sequence: bool = False  # whether one routing serves all the tokens of a sequence


class MoeSite(Site):
    kind = "layer"
    has_experts = True
    match: MoeLayer

    def __init__(self, index: int, match: MoeLayer, proof: Proof) -> None:
        super().__init__(index, match, match.x, match.y, match.dtype, match.routing.scales_input)
        self.proof = proof

    @property
    def k(self) -> int:
        return self.match.routing.k

    @functools.cached_property
    def stored_grid(self) -> StoredGrid | None:
        return stored_grid(linear.matrix for expert in self.match.experts for linear in expert.linears)

    @property
    def structure_error(self) -> float | None:
        return self.proof.error

    @property
    def routes_by_logits(self) -> bool:
        return self.match.routing.kind == "logits"

    @property
    def replaced_nodes(self) -> Collection[ir.Node]:
        if self.match.region is None:
            return ()
        return self.match.region.nodes

    @property
    def inputs(self) -> Sequence[ir.Value]:
        if self.match.region is None:
            return self.watched[1:]
        return [*self.watched[1:], *self.match.region.dims]

    @property
    def watched(self) -> Sequence[ir.Value]:
        return list(dict.fromkeys((self.y, self.x, *self.match.routing.values, *self.match.others)))

    @property
    def columns(self) -> int:
        return self.match.hidden

    def routed(self, arrays: Mapping[ir.Value, ArrayLike]) -> tuple[np.ndarray, np.ndarray]:
        layer, x = self.match, np.asarray(arrays[self.x]).reshape(-1, self.columns)
        routing = {value: np.asarray(arrays[value]) for value in layer.routing.values}
        return x, mixing_matrix(layer.routing, routing, len(x), len(layer.experts), self.proof.wraps)

    def result(self, arrays: Mapping[ir.Value, ArrayLike], mixed: np.ndarray) -> np.ndarray:
        layer, shape = self.match, self.proof.output_shape
        if isinstance(shape, int):
            shape = np.shape(arrays[emit.shape_source(layer, shape)])
        if not layer.others:
            return mixed.reshape(shape)
        others = {value: np.asarray(arrays[value], np.float32) for value in layer.others}
        rest = from_elsewhere(layer, others | {self.y: mixed.reshape(shape)}, self.routed(arrays)[1])
        return (mixed + rest).reshape(shape)

    def traffic(self, arrays: Mapping[ir.Value, np.ndarray]) -> Traffic:
        x, mixing = self.routed(arrays)
        return Traffic(x, mixing, arrays[self.y], from_elsewhere(self.match, arrays, mixing))

    def linears(self, gated: bool) -> Sequence[Sequence[Sequence[Linear]]]:
        """List what each expert's fc1 and fc2 hold. A plain activation that runs gated has its one linear twice."""
        experts = self.match.experts
        second = [(each.down,) for each in experts]
        if gated:
            return [[(each.gate or each.up, each.up) for each in experts], second]
        return [[(each.up,) for each in experts], second]

    def plan(
        self, target: Target, precision: Precision, search: bool = True, wide: bool = False, narrow_scales: bool = False
    ) -> QmoeReplacement:
        layer, chosen = self.match, precision.format
        _check_counts(len(layer.experts), layer.routing.k, target)
        _check_type(layer.dtype, target)
        activation = activations.for_target(layer.activation, target, chosen)
        dtype = _node_type(layer.dtype, target, precision, wide)
        scale_type = dtype.numpy()
        if narrow_scales and not wide and all(each.takes_float16_scales for each in target.providers):
            scale_type = FLOAT16
        layout = target.layout(chosen) or "raw"
        scheme = Scheme(chosen.grid, chosen.bits, precision.block, precision.zero_points, search, scale_type, layout)
        projections = self._projections(target, precision, scheme, activation.gated)
        replacement = QmoeReplacement(self, target, precision, dtype, projections, activation)
        if not wide and any(_leaves_float32_to(target, each) for each in replacement.misreaders()):
            return self.plan(target, precision, search, wide=True)
        replacement.check_detours()
        return replacement

    def _projections(self, target: Target, precision: Precision, scheme: Scheme, gated: bool) -> tuple[Projection, ...]:
        first, second = self.linears(gated)
        has_fc1_bias = any(each.operand_bias for parts in first for each in parts)
        fc1_scheme = dataclasses.replace(scheme, interleave=target.interleaves(precision, has_fc1_bias))
        fc2_scheme = dataclasses.replace(fc1_scheme, bits=(precision.down or precision.format).bits)
        hidden = target.padded_hidden(self.match.hidden, precision)
        inner = target.padded(self.match.intermediate, precision)
        return (
            Projection("fc1_", first, (len(first[0]) * inner, hidden), fc1_scheme),
            Projection("fc2_", second, (hidden, inner), fc2_scheme),
        )


def _leaves_float32_to(target: Target, provider: Provider) -> bool:
    """Whether the provider, which has no float32 QMoE, would hand such a node to one of the target's."""
    return "float32" not in provider.types and provider.fallback in target.providers


def _check_counts(experts: int, k: int, target: Target) -> None:
    for provider in target.providers:
        if not provider.routes(experts, k):
            limits = f"{provider.experts[0]} to {provider.experts[-1]} experts and k up to {provider.largest_k}"
            reason = f"it takes {k} of {experts} experts, and QMoE on {provider.label} runs {limits}"
            raise Mismatch(reason, use_target_that(lambda other: all(p.routes(experts, k) for p in other.providers)))


def _check_type(source: ir.DataType, target: Target) -> None:
    name = source.numpy().name
    for provider in target.providers:
        if name in provider.unusable_types:
            reason = f"it computes in {name}, which {provider.label} does not have"
            raise Mismatch(reason, f"export the model in {' or '.join(provider.types)}")


def _node_type(source: ir.DataType, target: Target, precision: Precision, wide: bool) -> ir.DataType:
    """Choose the type of QMoE's activations: the model's own if the target has it. `wide` rules out float16."""

    def types(of: Target) -> list[ir.DataType]:
        return [ir.DataType.from_numpy(np.dtype(n)) for n in of.types(precision.format) if not wide or n != "float16"]

    usable = types(target)
    if source in usable:
        return source
    if usable:
        return usable[0]
    others = [f"--target {other.name}" for other in TARGETS.values() if other.runs(precision) and types(other)]
    reason = f"its values do not fit float16, the only type for {precision} on the {target.name} target"
    raise Mismatch(reason, f"use {' or '.join(others) or '--format int4'}")


def declared_shape(name: str, dims: tuple[int, ...], shape: Shape, scheme: Scheme) -> tuple[int, ...]:
    """Return the shape with which QMoE wants one of a scheme's arrays."""
    if name == "codes" and scheme.codec.packed_layout == "n-packed":  # even if they are raw
        return dims[0], shape[1], shape[0] // 2
    if name != "codes" and len(dims) == 3 and scheme.block is None:
        return dims[0], math.prod(dims[1:])
    return dims


@dataclasses.dataclass(eq=False)
class QmoeReplacement(Replacement):
    site: MoeSite
    activation: Activation

    @property
    def accuracy_level(self) -> int | None:
        if not self.may_round:
            return None
        return self.target.expert_accuracy_level(self.precision)

    @property
    def _size(self) -> LayerSize:
        return LayerSize(self.experts, self.weight_count, self.activation.is_swiglu)

    def _attributes(self) -> dict[str, Any]:
        fc1, fc2 = self.projections
        attributes = {"k": self.site.match.routing.k, "normalize_routing_weights": 1}
        attributes |= activations.attributes(self.activation, fc2.scheme.interleave)
        if self.accuracy_level:
            attributes["accuracy_level"] = self.accuracy_level
        attributes |= emit.format_attributes(self.precision.format, fc1.scheme)
        if self.precision.down:
            attributes["fc2_expert_weight_bits"] = fc2.scheme.bits
        return attributes

    def detours(self) -> list[Detour]:
        return self.target.detours(self.precision, self._size)

    def check_detours(self) -> None:
        """Raise Mismatch if a provider would have to dequantize more of the layer than it can."""
        for detour in self.detours():
            if detour.fails:
                elsewhere = target_that(lambda other: not other.detours(self.precision, self._size))
                raise Mismatch(detour.description, f"use --format int4, or --target {elsewhere.name}")

    @property
    def keeps_pace(self) -> bool:
        return super().keeps_pace and not self.detours()

    def warnings(self) -> list[str]:
        return [*self.target.warnings(self.precision), *(detour.description for detour in self.detours())]

    def can_take_the_place_of(self, usual: Replacement) -> bool:
        assert isinstance(usual, QmoeReplacement)
        return self.activation == usual.activation and self._decodes_slowly <= usual._decodes_slowly

    @property
    def _decodes_slowly(self) -> bool:
        return self.target.slows_decoding(self.precision) or bool(self.detours())

    def misreaders(self) -> list[Provider]:
        layout, columns = self.projections[0].scheme.layout, tuple(each.shape[1] for each in self.projections)
        facts = NodeFacts(self._attributes(), self.precision, layout, self.dtype.numpy().name, columns, {}, self._size)
        others = [each for each in PROVIDERS.values() if each not in self.target.providers]
        found = [each for each in others if each.misreads(facts)]
        stoppable = [each for each in others if each.refuses_column_major_pooling]
        return found + [each for each in stoppable if each.input_block(self.kernel) in self.ruinous_blocks]

    def activate(self, projected: Array) -> Array:
        return activations.activate_fused(self.activation, self.projections[0].scheme, projected)

    def declared_shape(self, name: str, dims: tuple[int, ...], projection: Projection) -> tuple[int, ...]:
        return declared_shape(name, dims, projection.shape, projection.scheme)

    def emit(self, build: Builder, tensors: Sequence[Mapping[str, ir.Value]]) -> ir.Value:
        layer, proof, (fc1, fc2) = self.site.match, self.site.proof, self.projections
        attributes = self._attributes()
        plan = NodePlan(
            layer, proof.wraps, proof.by_sequence, proof.output_shape, self.target, self.dtype, fc2.shape[0], attributes
        )
        if fc1.scheme.codec.is_integer:  # the runtime folds a Cast of the scales when it loads the model
            tensors = [{**each, "scales": build.cast(each["scales"], self.dtype)} for each in tensors]
        return emit.emit(build, plan, tensors)

    def cost(self) -> Cost:
        layer = self.site.match
        experts, k = len(layer.experts), layer.routing.k
        each = len(layer.experts[0].linears) * layer.hidden * layer.intermediate
        run_before = experts if layer.runs_every_expert else k
        return Cost(
            parameters=each * experts,
            active_parameters=each * k,
            flops_before=2 * each * run_before,
            flops_after=2 * k * sum(math.prod(projection.shape) for projection in self.projections),
            bytes_read_before=layer.weight_bytes * run_before // experts,
            bytes_read_after=self.nbytes * k // experts,
            bytes_before=layer.weight_bytes,
            bytes_after=self.nbytes,
        )

    def describe_in(self, row: Layer) -> None:
        super().describe_in(row)
        row.padded_hidden, row.padded_intermediate = self.projections[1].shape
        row.down_format = None
        if self.precision.down:
            row.down_format = self.precision.down.name
        row.substitute_error = activations.substitute_error(self.site.match.activation, self.activation)
        row.skipped_probes = list(self.site.proof.skipped)
