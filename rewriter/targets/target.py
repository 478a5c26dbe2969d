"""What a provider's QMoE runs rightly, and what follows for a file that must run on several."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from onnx_qmoe.targets.formats import FORMATS, Block, Format, Precision

Layout = Literal["raw", "sm80", "n-packed"]


_HIDDEN_MULTIPLE = 64  # for every target: WebGPU would load any other H, and drop the end of each row


class LayerSize(NamedTuple):
    experts: int
    weights: int  # of all experts, with padding
    is_swiglu: bool


@dataclasses.dataclass(frozen=True)
class DirectKernel:
    """The SwiGLU layers that a format's own kernel takes. Any other is dequantized whole, on every call."""

    blocks: tuple[Block, ...]
    scratch_bytes: int  # for the 16-bit copy; a larger one is an error

    def obstacle(self, precision: Precision, size: LayerSize) -> str | None:
        if not size.is_swiglu:
            return "any activation but SwiGLU"
        if precision.zero_points:
            return "zero points"
        if precision.block not in self.blocks:
            return f"blocks of {precision.block}"
        return None


class Detour(NamedTuple):
    """A provider dequantizes a layer on every call."""

    description: str
    fails: bool


class NodeFacts(NamedTuple):
    """What shows, without a run, whether a provider rejects a QMoE node or computes it wrongly."""

    attributes: Mapping[str, Any]
    precision: Precision
    layout: Layout
    dtype: str
    columns: tuple[int, ...]  # K of fc1 and of fc2
    tensor_types: Mapping[str, str]  # by role, such as fc1_bias
    size: LayerSize


class Kernel(NamedTuple):
    """What decides whether a provider rounds a node's input."""

    precision: Precision
    accuracy_level: int | None
    has_experts: bool


@dataclasses.dataclass(frozen=True)
class Support:
    """How a provider runs one format."""

    blocks: tuple[Block, ...]
    zero_point_blocks: tuple[Block, ...] = ()
    layouts: tuple[Layout, ...] = ("raw",)  # the best one first
    types: tuple[str, ...] | None = None  # where the format has fewer than its provider
    default_block: int | None = None  # where the format's own is not among the blocks
    slow: str | None = None
    slow_with_zero_points: str | None = None
    direct: DirectKernel | None = None  # where that takes only some layers
    keeps_pace: bool = True  # whether it decodes at half of int4's speed or more, on every processor
    offloaded_blocks: tuple[Block, ...] = ()  # in which its best layout can leave the device, without zero points


_UNSUPPORTED = Support((), layouts=())


class Limits(NamedTuple):
    """Sizes that every device accepts. Many accept more, so exceeding one is only a warning."""

    experts: int
    tensor_bytes: int
    file_bytes: int


@dataclasses.dataclass(frozen=True)
class Serving:
    """How a provider generates tokens fastest."""

    package: str | None = None  # the build of onnxruntime-genai that has it, unless that needs a plugin
    graph_capture: str | None = None  # the provider option that records one decode step and replays it
    capturable: frozenset[str] = frozenset()  # operators that stay on the device, with sizes that no value decides
    matmul_options: Mapping[str, str] = dataclasses.field(default_factory=dict)  # of a session with MatMulNBits
    matmul_multiple: int = 1  # of K, in each of them: the kernels that those options select fail on any other


class Export(NamedTuple):
    """How `convert` writes the float graph."""

    dtype: str
    attention_dtype: str
    caches_latents: bool = False  # of latent attention, which takes heads of some 600 numbers


FLOAT16_EXPORT, FLOAT32_EXPORT = Export("float16", "float16"), Export("float32", "float32")


@dataclasses.dataclass(frozen=True, eq=False)
class Provider:
    """What one of ONNX Runtime's execution providers can do."""

    name: str
    label: str  # in a sentence
    runtime_name: str
    accelerator: str  # Olive's word
    formats: Mapping[str, Support]
    types: tuple[str, ...]  # of QMoE's activations; the first serves a model whose own type is not among them
    multiple: int  # of H and I
    silent_faults: Callable[[NodeFacts], Iterator[str]]
    rejections: Callable[[NodeFacts], Iterator[str]] = lambda _: iter(())  # of formats that we may be unable to run
    fallback: Provider | None = None  # runs a model where this one cannot; None for one that every machine has
    experts: range = range(1, 1 << 31)
    largest_k: int = 1 << 31
    extra_activations: frozenset[str] = frozenset()  # beyond SwiGLU and the plain relu, gelu, silu and identity
    plain_activations: bool = True
    unusable_types: frozenset[str] = frozenset()  # of a model, since nothing around QMoE would run either
    unusable_attributes: frozenset[tuple[str, str]] = frozenset()  # (operator, attribute): set, they stop a session
    fewest_hidden_blocks: int = 1
    pairs_zero_point_blocks: bool = False  # whether a row needs an even number of blocks
    normalizes_heads: bool = False  # whether its GroupQueryAttention takes the norms of queries and keys
    quantizes_caches: bool = False  # whether that takes keys and values in int8 and int4
    breaks_ties_as_top_k: bool = False
    widens_log: bool = False  # whether a float16 Log is computed in float32
    has_constant_of_shape: bool = True  # one node that it leaves to the CPU rules out graph capture
    input_block: Callable[[Kernel], int | None] = lambda _: None  # the activations that it rounds to int8 together
    narrows_input: Callable[[Format], bool] = lambda _: False  # whether a QMoE may round it, besides `input_block`
    own_identity: str | None = None  # an operator that passes its input on, and that no other provider has
    takes_unknown_reductions: bool = False  # of a ScatterND, for none; the others refuse to load it
    refuses_column_major_pooling: bool = False
    packs_when_loading: bool = False  # into a layout of its own, with float32 scales
    takes_float16_scales: bool = False  # behind a Cast, for a float32 QMoE node
    # What a budget may choose for MatMulNBits and GatherBlockQuantized. The first int8 is for a site never measured.
    matmul_precisions: tuple[Precision, ...] = (Precision(FORMATS["int4"], 32), Precision(FORMATS["int8"], 32))
    matmul_accuracy_level: int | None = None  # the providers that do not ask for one ignore it
    mixed_widths: frozenset[tuple[str, str]] = frozenset()  # the formats of fc1 and fc2 that have a fast kernel
    limits: Limits | None = None
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)  # defaults for the runtime's process
    plugin: str | None = None  # the module that brings it, unless it is part of ONNX Runtime
    device: str = "cpu"  # where ONNX Runtime keeps its tensors
    free_memory: Callable[[], int] | None = None  # of its own; None if it uses the host's
    options: Mapping[str, str] = dataclasses.field(default_factory=dict)
    why_absent: Callable[[], str | None] = lambda: None  # what shows without starting the runtime
    installation: str = ""  # the remedy if it does not start
    serving: Serving = Serving()

    @property
    def needs_device(self) -> bool:
        return self.fallback is not None

    @property
    def prepacks(self) -> bool:
        """Whether it has a layout of its own, and reads weights that carry no mark as packed in it."""
        return any(support.layouts[0] != "raw" for support in self.formats.values())

    def support(self, chosen: Format) -> Support:
        return self.formats.get(chosen.name, _UNSUPPORTED)

    def blocks(self, chosen: Format, zero_points: bool) -> tuple[Block, ...]:
        if zero_points:
            return self.support(chosen).zero_point_blocks
        return self.support(chosen).blocks

    def types_for(self, chosen: Format) -> tuple[str, ...]:
        return self.support(chosen).types or self.types

    def runs(self, precision: Precision) -> bool:
        if precision.down and (precision.format.name, precision.down.name) not in self.mixed_widths:
            return False
        return precision.block in self.blocks(precision.format, precision.zero_points)

    def routes(self, experts: int, k: int) -> bool:
        """Whether its QMoE can choose k of that many experts."""
        return experts in self.experts and k <= self.largest_k

    def misreads(self, node: NodeFacts) -> bool:
        """Whether it loads the node, and then gives garbage."""
        if node.precision.format.name not in self.formats:
            return False
        # Some of the CPU's kernels for packed weights take types that its others refuse.
        if node.dtype not in self.types and node.layout == "raw":
            return False
        return any(self.silent_faults(node))

    def detour(self, precision: Precision, size: LayerSize) -> Detour | None:
        """Say why it would dequantize such a layer on every call, if it would."""
        direct = self.support(precision.format).direct
        if direct is None:
            return None
        obstacle = direct.obstacle(precision, size)
        if obstacle is None:
            return None
        description = f"with {obstacle}, {self.label} dequantizes a whole {precision.format.name} layer on every call"
        if 2 * size.weights > direct.scratch_bytes:
            return Detour(f"{description}, and fails if that takes over {direct.scratch_bytes / 2**30:g} GiB", True)
        return Detour(f"{description}, which is slow", False)


def _shared(lists: Iterable[tuple[Any, ...]]) -> list[Any]:
    first, *others = lists
    return [item for item in first if all(item in other for other in others)]


@dataclasses.dataclass(frozen=True, eq=False)
class Target:
    """Where a file runs. It gets only what every one of its providers has."""

    name: str
    providers: tuple[Provider, ...]
    # QMoE's attribute for the formats, in blocks, that it makes faster; 4 allows int8 dot products.
    accuracy_levels: Mapping[str, int] = dataclasses.field(default_factory=dict)
    auto_rank: int = 0  # `auto` tries 1 first, and never a target of rank 0
    wider: Target | None = None  # what `auto` moves to for values that this target's types cannot hold
    exports: tuple[Export, ...] = (FLOAT32_EXPORT,)  # `convert` takes the first that holds the model's values

    @property
    def needs_device(self) -> bool:
        """Whether a file for it cannot run on a CPU alone."""
        return all(provider.needs_device for provider in self.providers)

    def _supports(self, chosen: Format) -> list[Support]:
        return [provider.support(chosen) for provider in self.providers]

    def layout(self, chosen: Format) -> Layout | None:
        """Return the best layout that all of its providers read, if there is one."""
        return next(iter(_shared(support.layouts for support in self._supports(chosen))), None)

    def blocks(self, chosen: Format, zero_points: bool = False) -> list[Block]:
        if self.layout(chosen) is None:
            return []
        return _shared(provider.blocks(chosen, zero_points) for provider in self.providers)

    def default_block(self, chosen: Format) -> Block:
        for support in self._supports(chosen):
            if support.default_block:
                return support.default_block
        return chosen.default_block

    def runs(self, precision: Precision) -> bool:
        if self.layout(precision.format) is None:
            return False
        return all(provider.runs(precision) for provider in self.providers)

    def keeps_pace(self, chosen: Format) -> bool:
        return all(support.keeps_pace for support in self._supports(chosen))

    def slows_decoding(self, precision: Precision) -> bool:
        if precision.zero_points and any(each.slow_with_zero_points for each in self._supports(precision.format)):
            return True
        return not self.keeps_pace(precision.format)

    @property
    def can_offload(self) -> bool:
        return all(any(each.offloaded_blocks for each in provider.formats.values()) for provider in self.providers)

    def offloads(self, precision: Precision) -> bool:
        """Whether experts in this precision can be kept on the host when the device is too small."""
        if precision.zero_points or precision.down:
            return False
        return all(precision.block in support.offloaded_blocks for support in self._supports(precision.format))

    def types(self, chosen: Format) -> list[str]:
        return _shared(provider.types_for(chosen) for provider in self.providers)

    def padded(self, size: int, precision: Precision) -> int:
        """Round H or I up to what all of its providers accept."""
        block = dataclasses.replace(precision.format.codec, block=precision.block).column_multiple
        if precision.zero_points and any(provider.pairs_zero_point_blocks for provider in self.providers):
            block *= 2
        multiple = math.lcm(block, *(provider.multiple for provider in self.providers))
        return -(-size // multiple) * multiple

    def padded_hidden(self, size: int, precision: Precision) -> int:
        fewest_blocks = max(provider.fewest_hidden_blocks for provider in self.providers)
        if fewest_blocks > 1 and precision.block:
            size = max(size, fewest_blocks * precision.block)
        return self.padded(size + -size % _HIDDEN_MULTIPLE, precision)

    @property
    def matmul_accuracy_level(self) -> int | None:
        return next((each.matmul_accuracy_level for each in self.providers if each.matmul_accuracy_level), None)

    def input_block(self, kernel: Kernel) -> int | None:
        """Return the most activations that one of its providers rounds to int8 together."""
        return max(filter(None, (provider.input_block(kernel) for provider in self.providers)), default=None)

    def matmul_precisions(self) -> list[Precision]:
        """List what all of its providers run fast outside the experts."""
        return _shared(provider.matmul_precisions for provider in self.providers)

    def expert_accuracy_level(self, precision: Precision) -> int | None:
        """Return the `accuracy_level` that makes its QMoE fastest, if one does."""
        if precision.block is None:
            return None
        return self.accuracy_levels.get(precision.format.name)

    def detours(self, precision: Precision, size: LayerSize) -> list[Detour]:
        return list(filter(None, (provider.detour(precision, size) for provider in self.providers)))

    def interleaves(self, precision: Precision, has_fc1_bias: bool) -> bool:
        """Whether gate and up rows alternate. Gate first keeps a source's tiles whole, but allows no fc1 bias."""
        return not precision.format.codec.has_tiles or precision.block is None or has_fc1_bias

    def warnings(self, precision: Precision) -> list[str]:
        """List what makes the precision slow or hard to run here."""
        supports = self._supports(precision.format)
        found = [support.slow for support in supports]
        if precision.zero_points:
            found += [support.slow_with_zero_points for support in supports]
        if not precision.format.in_pypi_builds:
            found.append(f"ONNX Runtime's PyPI builds cannot run {precision.format.name}: it needs a build from source")
        return list(filter(None, found))
