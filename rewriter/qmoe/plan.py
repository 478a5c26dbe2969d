"""Decides, from shapes alone, what each layer's QMoE node will be."""

from __future__ import annotations

import dataclasses
import math

import onnx_ir as ir

from onnx_qmoe.cupy_kernels.scheme import GROUP, Scheme, Shape
from onnx_qmoe.qmoe import activations
from onnx_qmoe.qmoe.formats import CUDA_EXPERTS, CUDA_LARGEST_K, CUDA_MULTIPLE, PROVIDERS, Precision
from onnx_qmoe.report import Cost
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.moe.layer import Activation, Expert, Linear, MoeLayer
from onnx_qmoe.survey import Entry

_RUN_EVERY_EXPERT = ("masked-loop", "dense")


@dataclasses.dataclass(frozen=True)
class Plan:
    entry: Entry
    layer: MoeLayer
    target: str
    precision: Precision
    scheme: Scheme
    dtype: ir.DataType  # of the node's activations, integer scales and biases
    activation: Activation
    hidden: int  # padded, as is the next
    intermediate: int

    @property
    def shapes(self) -> tuple[Shape, Shape]:
        """[N, K] of fc1 and of fc2."""
        return ((1 + self.activation.gated) * self.intermediate, self.hidden), (self.hidden, self.intermediate)

    def parts(self, expert: Expert) -> tuple[tuple[Linear, ...], tuple[Linear, ...]]:
        """The projections that make up the expert's fc1 and fc2."""
        return (expert.gate or expert.up, expert.up) if self.activation.gated else (expert.up,), (expert.down,)

    @property
    def nbytes(self) -> int:
        return sum(self.scheme.nbytes(len(self.layer.experts), shape) for shape in self.shapes)

    def cost(self) -> Cost:
        layer = self.layer
        experts, k = len(layer.experts), layer.routing.k
        each = len(layer.experts[0].linears) * layer.hidden * layer.intermediate
        run_before = experts if layer.form in _RUN_EVERY_EXPERT else k
        return Cost(
            parameters=each * experts,
            active_parameters=each * k,
            flops_before=2 * each * run_before,
            flops_after=2 * k * sum(map(math.prod, self.shapes)),
            bytes_read_before=layer.weight_bytes * run_before // experts,
            bytes_read_after=self.nbytes * k // experts,
            bytes_before=layer.weight_bytes,
            bytes_after=self.nbytes,
        )


def node_type(source: ir.DataType, target: str, precision: Precision, wide: bool) -> ir.DataType:
    """`wide` asks for more range than float16 has."""
    if target == "cpu" and precision.format.bits != 3:
        return ir.DataType.FLOAT16 if source == ir.DataType.FLOAT16 and not wide else ir.DataType.FLOAT
    if target == "cuda" and (wide or source == ir.DataType.BFLOAT16):
        return ir.DataType.BFLOAT16
    if wide:
        remedy = "use --target cpu or --target cuda" if target == "portable" else "use --format int4"
        raise Mismatch(f"its values do not fit float16, the only type for {precision} on the {target} target", remedy)
    return ir.DataType.FLOAT16


def padded(size: int, target: str, scheme: Scheme) -> int:
    block = 1 if scheme.grid == "fp8" else scheme.block or 1
    if scheme.zero_points and target != "cpu":
        block *= 2  # CUDA misreads them when a row has one block, or for int4 any odd number
    multiple = math.lcm(GROUP if target == "cpu" else CUDA_MULTIPLE, block)
    return -(-size // multiple) * multiple


def plan_layer(entry: Entry, target: str, precision: Precision, search: bool = True, wide: bool = False) -> Plan:
    """Raises Mismatch if the target cannot run the layer."""
    layer, chosen = entry.layer, precision.format
    assert layer is not None
    experts, k = len(layer.experts), layer.routing.k
    if "cuda" in PROVIDERS[target] and (experts not in CUDA_EXPERTS or k > CUDA_LARGEST_K):
        limits = f"{CUDA_EXPERTS[0]} to {CUDA_EXPERTS[-1]} experts and k up to {CUDA_LARGEST_K}"
        raise Mismatch(f"it takes {k} of {experts} experts, and CUDA's QMoE runs {limits}", "use --target cpu")
    activation = activations.for_target(layer.activation, target, integer=chosen.grid == "int")
    if chosen.name == "int3" and (not activation.gated or activation.function != "silu"):
        activation = activations.for_target(layer.activation, "portable")
        if not activation.gated:
            raise Mismatch(f"int3 runs only gated activations, not {layer.activation}", "use --format int4 or int2")
    dtype = node_type(layer.dtype, target, precision, wide)
    scheme = Scheme(
        chosen.grid,
        chosen.bits,
        precision.block,
        precision.zero_points,
        search,
        dtype.numpy(),
        chosen.layout(target) or "raw",
        # Gate first keeps a source's own 128 x 128 blocks whole.
        interleave=chosen.grid != "fp8" or precision.block is None,
    )
    sizes = (padded(size, target, scheme) for size in (layer.hidden, layer.intermediate))
    return Plan(entry, layer, target, precision, scheme, dtype, activation, *sizes)
