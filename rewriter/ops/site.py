"""What an operator implements. Every later step sees only these three classes."""

from __future__ import annotations

import abc
import dataclasses
import functools
import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from onnx_qmoe.cupy_kernels.arrays import Array, Packed, Shape, pack_bits, unpack_bits
from onnx_qmoe.cupy_kernels.layout import decode
from onnx_qmoe.cupy_kernels.scheme import Scheme
from onnx_qmoe.editing.builder import Builder
from onnx_qmoe.io.tensors import leading_part, read_bytes
from onnx_qmoe.numerics.reference import Affine, Traffic
from onnx_qmoe.ops.stored_codes import StoredGrid, global_scale, packed_as_stored, source_coding
from onnx_qmoe.report.records import Cost, Layer
from onnx_qmoe.rules.graph.nodes import attribute
from onnx_qmoe.rules.moe.layer import Finding, Linear
from onnx_qmoe.targets.formats import Precision
from onnx_qmoe.targets.target import Kernel, Provider, Target

ROUNDING = {ir.DataType.FLOAT: 1e-3, ir.DataType.FLOAT16: 1e-2, ir.DataType.BFLOAT16: 4e-2}  # for one token
_ROUNDED_INPUT = 4e-2  # the same, where a kernel rounds its input to int8 or bfloat16
MOST_INPUT_ERROR = 0.15  # what large channels may make of that, before a file counts as wrong


@dataclasses.dataclass(eq=False)
class Site(abc.ABC):
    """A place whose weights we replace: `y = addends + sum over experts e of mixing[e] * expert_e(x)`."""

    kind: ClassVar[str]
    has_experts: ClassVar[bool] = False
    looks_up: ClassVar[bool] = False  # whether x holds numbers of the matrix's rows, and y those rows
    index: int  # among the sites of its kind
    match: Finding
    x: ir.Value
    y: ir.Value
    dtype: ir.DataType
    scales_input: bool = False  # whether the mixing weight multiplies x instead of the expert's output

    @property
    def name(self) -> str:
        return f"{self.kind}{self.index}"

    @property
    def k(self) -> int:
        """The experts that a token reaches."""
        return 1

    @functools.cached_property
    def stored_grid(self) -> StoredGrid | None:
        """The format of its weights, if they are quantized to one of ours already."""
        return None

    @property
    def structure_error(self) -> float | None:
        """The largest error in its proof, or None if the proof needed no run."""
        return None

    @property
    def routes_by_logits(self) -> bool:
        """Whether the original gives logits to a fused operator, which chooses the experts itself."""
        return False

    @property
    def replaced_nodes(self) -> Collection[ir.Node]:
        """The nodes of a whole region that its replacement stands for."""
        return ()

    @property
    def freed_bytes(self) -> int:
        return self.match.weight_bytes

    @property
    @abc.abstractmethod
    def inputs(self) -> Sequence[ir.Value]:
        """Every value that its replacement may read."""

    @property
    @abc.abstractmethod
    def watched(self) -> Sequence[ir.Value]:
        """The values that `traffic` needs."""

    @property
    @abc.abstractmethod
    def columns(self) -> int:
        """The length of one token's row of x."""

    @abc.abstractmethod
    def routed(self, arrays: Mapping[ir.Value, ArrayLike]) -> tuple[np.ndarray, np.ndarray]:
        """Compute x as [T, columns], and the [T, E] mixing weights, from its `inputs`."""

    @abc.abstractmethod
    def result(self, arrays: Mapping[ir.Value, ArrayLike], mixed: np.ndarray) -> np.ndarray:
        """Compute y in the graph's own shape, from its `inputs` and the [T, N] sum over the experts."""

    @abc.abstractmethod
    def traffic(self, arrays: Mapping[ir.Value, np.ndarray]) -> Traffic:
        """Arrange its `watched` values with one row a token."""

    @abc.abstractmethod
    def plan(
        self, target: Target, precision: Precision, search: bool = True, wide: bool = False, narrow_scales: bool = False
    ) -> Replacement:
        """Decide what the site becomes, or raise Mismatch if the target cannot run it.

        `wide` asks for more range than float16 has. `narrow_scales` allows float16 scales beside wider activations.
        """


class Projection(NamedTuple):
    """One stored matrix for each expert. A matrix holds the rows of one linear, or of a gate and an up."""

    prefix: str  # of its tensors' names
    linears: Sequence[Sequence[Linear]]
    shape: Shape  # padded
    scheme: Scheme


class Chain:
    """An expert is a chain of projections."""

    def activate(self, projected: Array) -> Array:
        """Turn the result of one projection into the input of the next."""
        return projected


@dataclasses.dataclass(eq=False)
class Replacement(Chain, abc.ABC):
    """What a site will become, decided from shapes alone."""

    site: Site
    target: Target
    precision: Precision
    dtype: ir.DataType  # of the node's activations and biases
    projections: tuple[Projection, ...]
    may_round: bool = dataclasses.field(default=False, kw_only=True)  # its input to int8, where that is faster
    ruinous_blocks: frozenset[int] = dataclasses.field(default=frozenset(), kw_only=True)  # to round its input in

    @property
    def accuracy_level(self) -> int | None:
        """The `accuracy_level` attribute of its node, if that has one."""
        return None

    @property
    def kernel(self) -> Kernel:
        return Kernel(self.precision, self.accuracy_level, self.site.has_experts)

    def input_block(self) -> int | None:
        """Return how many activations its target rounds to int8 together, or None if it rounds none."""
        return self.target.input_block(self.kernel)

    def misreaders(self) -> list[Provider]:
        """List the providers outside its target that would load its node and give garbage."""
        return []

    @abc.abstractmethod
    def declared_shape(self, name: str, dims: tuple[int, ...], projection: Projection) -> tuple[int, ...]:
        """Return the shape with which the operator wants one of a projection's arrays."""

    @abc.abstractmethod
    def emit(self, build: Builder, tensors: Sequence[Mapping[str, ir.Value]]) -> ir.Value:
        """Write its nodes around each projection's tensors, and return the value that replaces y."""

    @property
    def experts(self) -> int:
        return len(self.projections[0].linears)

    @property
    def width(self) -> int:
        """The length of one token's row of y, without padding."""
        return self.projections[-1].linears[0][0].shape[0]

    @property
    def nbytes(self) -> int:
        return sum(each.scheme.nbytes(self.experts, each.shape) for each in self.projections)

    @property
    def weight_count(self) -> int:
        """With padding."""
        return self.experts * sum(math.prod(each.shape) for each in self.projections)

    def tensor_sizes(self) -> dict[str, int]:
        """Return the bytes of its codes, scales and zero points."""
        return {
            prefix + name: math.prod(dims) * dtype.itemsize
            for prefix, _, shape, scheme in self.projections
            for name, (dims, dtype) in scheme.arrays(self.experts, shape).items()
        }

    @property
    def keeps_codes(self) -> bool:
        """Whether the original's codes fit its precision, so that nothing is rounded again."""
        return self.site.stored_grid is not None and self.site.stored_grid.fits(self.precision)

    @functools.cached_property
    def is_exact(self) -> bool:
        """Whether it keeps the codes, and the parts of each matrix need no common factor that they lack."""
        if not self.keeps_codes or not self.projections[0].scheme.codec.scales_whole_matrix:
            return self.keeps_codes
        return all(len({global_scale(each.matrix) for each in parts}) == 1 for parts in self.projections[0].linears)

    @property
    def source_format(self) -> str | None:
        """The name of the format that its weights are stored in, if they are quantized."""
        codings = [source_coding(linear.matrix) for each in self.projections for linear in each.linears[0]]
        return "+".join(dict.fromkeys(coding.name for coding in codings if coding)) or None

    def stored_matrix(self, which: int, expert: int) -> Packed:
        """Repack one expert's matrix of one projection from the original's codes. It needs `keeps_codes`."""
        _, linears, shape, scheme = self.projections[which]
        return packed_as_stored([linear.matrix for linear in linears[expert]], shape, scheme)

    def can_take_the_place_of(self, usual: Replacement) -> bool:
        """Whether it computes the same function, and is not known to decode more slowly."""
        return True

    @property
    def keeps_pace(self) -> bool:
        """Whether its target decodes it at half of int4's speed or more."""
        return self.target.keeps_pace(self.precision.format)

    def warnings(self) -> list[str]:
        """List what makes it slow on its target."""
        return []

    def describe_in(self, row: Layer) -> None:
        """Fill in a layer's row of the report."""
        row.cost, row.dtype = self.cost(), self.dtype.numpy().name
        row.format, row.block_size = self.precision.format.name, self.precision.block or "channel"
        row.zero_points, row.source_dtype = self.precision.zero_points, self.site.dtype.numpy().name
        row.source_format, row.is_exact = self.source_format, self.is_exact

    def cost(self) -> Cost:
        """Return its share of the report's figures for the experts."""
        return Cost()

    @functools.cached_property
    def weights_key(self) -> Hashable:
        """A key that is equal for replacements that can share their tensors, as the branches of an If do."""
        linears = [linear for each in self.projections for parts in each.linears for linear in parts]
        keys = [each.key for each in linears]
        return *[(each.shape, each.scheme) for each in self.projections], *keys


@dataclasses.dataclass(frozen=True)
class StoredProjection:
    """A projection as a file holds it."""

    tensors: dict[str, ir.TensorProtocol]
    experts: int
    shape: Shape
    scheme: Scheme

    def _array(self, name: str, experts: range, rows: range) -> np.ndarray:
        tensor = self.tensors[name]
        each, total = tensor.nbytes // self.experts, self.shape[0]
        start = experts.start * each + rows.start * each // total
        stop = (experts.stop - 1) * each + -(-rows.stop * each // total)
        return read_bytes(tensor, start, stop - start).view(tensor.dtype.numpy())

    def packed(self, experts: range, rows: range | None = None) -> Packed:
        """Read some whole matrices, or some rows of one if the scheme does not need it whole."""
        every_row = range(self.shape[0])
        rows = rows or every_row
        arrays = {name: self._array(name, experts, rows) for name in self.tensors.keys() - {"bias", "global_scales"}}
        if "global_scales" in self.tensors:
            arrays["global_scales"] = self._array("global_scales", experts, every_row)
        if "zero_points" in arrays and self.scheme.block is None:  # per channel, they are packed along N
            loose = unpack_bits(arrays["zero_points"].reshape(len(experts), -1), self.scheme.bits, len(rows))
            arrays["zero_points"] = pack_bits(loose[..., None], self.scheme.bits)
        for name, (dims, dtype) in self.scheme.arrays(len(experts), (len(rows), self.shape[1])).items():
            if name not in arrays:
                continue
            if dtype.itemsize == 1:  # one-byte scales may be declared as plain bytes
                arrays[name] = arrays[name].view(dtype)
            arrays[name] = arrays[name].reshape(dims)
        return Packed(**arrays)

    def bias(self, experts: range) -> np.ndarray | None:
        """Read the [experts, N] biases, if there are any."""
        if "bias" not in self.tensors:
            return None
        return self._array("bias", experts, range(self.shape[0])).astype(np.float32).reshape(len(experts), -1)

    def cut(self, rows: range) -> StoredProjection:
        """Select some rows of a projection that has one matrix, and an axis of rows first."""
        tensors = {name: leading_part(tensor, rows, self.shape[0]) for name, tensor in self.tensors.items()}
        return dataclasses.replace(self, tensors=tensors, shape=(len(rows), self.shape[1]))

    def decoded_rows(self, numbers: np.ndarray) -> np.ndarray:
        """Decode these rows of its first matrix."""
        distinct, places = np.unique(numbers % self.shape[0], return_inverse=True)
        rows = (self.packed(range(1), range(number, number + 1)) for number in distinct.tolist())
        return np.concatenate([decode(row, (1, self.shape[1]), self.scheme)[0] for row in rows])[places]

    def affine(self, expert: int) -> Affine:
        only = range(expert, expert + 1)
        matrix, bias = decode(self.packed(only), self.shape, self.scheme)[0], self.bias(only)
        if bias is None:
            return Affine(matrix)
        return Affine(matrix, bias[0])


@dataclasses.dataclass(eq=False)
class QuantizedNode(Chain, abc.ABC):
    """A replacement read back from a file, whichever tool wrote it."""

    node: ir.Node
    precision: Precision
    dtype: ir.DataType
    projections: tuple[StoredProjection, ...]
    logits: ir.Value | None  # the input whose top `k` choose its experts, if it has several

    @property
    def k(self) -> int:
        return 1

    @property
    def has_experts(self) -> bool:
        return self.logits is not None

    @property
    def layout_is_unmarked(self) -> bool:
        """Whether providers would read its weights in different layouts."""
        return False

    @abc.abstractmethod
    def originals(self, site: Site) -> Sequence[Sequence[Sequence[Linear]]]:
        """List the site's linears that the matrix of each projection and expert should hold."""

    @abc.abstractmethod
    def roles(self) -> Sequence[Sequence[str]]:
        """Name the parts of each projection."""

    @abc.abstractmethod
    def differences(self, site: Site) -> Iterator[str]:
        """Say how its sizes and function depart from the site's."""

    def silent_faults(self, providers: Sequence[Provider]) -> Iterator[str]:
        """Say what these providers would get wrong or reject, where a run may not show it."""
        return iter(())

    def input_block(self, provider: Provider) -> int | None:
        """Return how many activations the provider's kernel may round to int8 together, if any."""
        level = attribute(self.node, "accuracy_level")
        return provider.input_block(Kernel(self.precision, level, self.has_experts))

    def rounds_input(self, provider: Provider) -> bool:
        """Whether the provider's kernel may take its input as int8 or bfloat16."""
        return self.input_block(provider) is not None

    def tolerance(self, provider: Provider) -> float:
        """Return the relative error that the kernel's rounding alone may cause in one token."""
        if self.rounds_input(provider):
            return max(ROUNDING[self.dtype], _ROUNDED_INPUT)
        return ROUNDING[self.dtype]

    @property
    def experts(self) -> int:
        return self.projections[0].experts
