"""What a command found and did. The field names are the keys of the JSON report, and are kept stable."""

from __future__ import annotations

import dataclasses
import json
import math
from dataclasses import dataclass, field
from typing import Any, Literal

from onnx_qmoe.targets import PROVIDERS
from onnx_qmoe.version import __version__

REPORT_VERSION = 1


@dataclass
class Cost:
    """The size and the work of the experts of one layer, or of all layers."""

    parameters: int = 0
    active_parameters: int = 0  # for each token
    flops_before: int = 0  # for each token; forms that run every expert pay for all of them
    flops_after: int = 0
    bytes_read_before: int = 0  # for each token
    bytes_read_after: int = 0
    bytes_before: int = 0
    bytes_after: int = 0

    def __add__(self, other: Cost) -> Cost:
        return Cost(*map(sum, zip(dataclasses.astuple(self), dataclasses.astuple(other), strict=True)))


@dataclass
class LayerCalibration:
    tokens_per_expert: list[int]
    damage: float | None  # its sensitivity: the harm of quantizing it alone in the usual format, if measured
    matrices_improved: int = 0  # those where the calibrated result beat plain search on held-out tokens
    matrices: int = 0


@dataclass
class Layer:
    index: int
    name: str
    status: Literal["accepted", "refused", "excluded"]
    node: str
    cost: Cost
    form: str | None = None
    experts: int | None = None
    top_k: int | None = None
    hidden: int | None = None
    intermediate: int | None = None
    activation: str | None = None
    padded_hidden: int | None = None
    padded_intermediate: int | None = None
    format: str | None = None
    block_size: int | str | None = None
    zero_points: bool | None = None
    dtype: str | None = None  # of the QMoE node's activations
    substitute_error: float | None = None  # if the target lacks the activation and its substitute is inexact
    skipped_probes: list[str] = field(default_factory=list)
    calibration: LayerCalibration | None = None
    reason: str | None = None
    remedy: str | None = None
    source_dtype: str | None = None  # what the experts computed in
    down_format: str | None = None  # where fc2 has another than `format`
    source_format: str | None = None  # if the experts were quantized already
    is_exact: bool = False  # whether they keep the source's codes and scales


@dataclass
class DenseSite:
    """One stored matrix outside the experts. A `tied` one serves an embedding and a linear ("product")."""

    name: str
    kind: Literal["product", "embedding", "tied"]
    format: str
    block_size: int | None
    zero_points: bool
    bytes_before: int
    bytes_after: int
    source_format: str | None = None
    is_exact: bool = False


@dataclass
class Failure:
    check: Literal["structure", "node", "kernel", "quantization", "wiring", "model", "generation"]
    message: str
    layer: int | None = None
    expert: int | None = None


@dataclass
class LayerCheck:
    """The relative errors of one layer. One is None if its check was not run."""

    index: int
    name: str
    structure: float | None = None  # the original nodes against the recognised layer, in float
    kernel: float | None = None  # the QMoE node against its own decoded weights
    quantization: list[float] = field(default_factory=list)  # each expert's weights
    expected_quantization: float | None = None  # what plain rounding to the format costs
    wiring: float | None = None  # the layer inside the model against its decoded weights and the original routing
    output: float | None = None  # the layer's output against the original's, on the same input
    routing_flips: int | None = None  # tokens that choose other experts once earlier layers are quantized
    float16_headroom: float | None = None  # in a wider model: how many times its largest value fits into float16


@dataclass
class OutputCheck:
    """One output in one step. A token is a row along the last axis."""

    step: str
    name: str
    tokens: int
    relative_error: float
    median_token_error: float
    worst_token_error: float
    cosine: float
    worst_token_cosine: float
    largest_difference: float
    non_finite: int  # in either model, apart from what both mask with minus infinity
    kl: float | None = None  # nats a token; this and the next two are for logits only
    worst_token_kl: float | None = None
    top1_agreement: float | None = None


@dataclass
class Validation:
    """What validation found. `partial` means that nothing failed, but something in `skipped` was not checked."""

    verdict: Literal["passed", "partial", "failed"] = "failed"
    provider: str = next(name for name, provider in PROVIDERS.items() if not provider.needs_device)
    inputs: str | None = None
    qmoe_nodes: int = 0
    qmoe_nodes_on_gpu: int = 0
    stand_ins: list[str] = field(default_factory=list)  # the fallbacks: what ran instead of the file as it is
    skipped: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    layers: list[LayerCheck] = field(default_factory=list)
    outputs: list[OutputCheck] = field(default_factory=list)
    ran_whole: bool = False  # whether the quantized model was also loaded and run in one piece


@dataclass
class Generation:
    """A few tokens in onnxruntime-genai, beside the same model in plain ONNX Runtime."""

    verdict: Literal["agrees", "not compared", "differs", "does not generate", "does not load", "not tried"]
    reason: str | None = None
    provider: str | None = None
    version: str | None = None  # of onnxruntime-genai
    prompt: str | None = None  # this and the answer need a tokenizer
    answer: str | None = None
    tokens: list[int] = field(default_factory=list)
    same_tokens: int | None = None  # how many of them plain ONNX Runtime picks, given those before


@dataclass
class TextCheck:
    """A converted folder's tokenizer, stop tokens and sampling in onnxruntime-genai, beside transformers'."""

    verdict: Literal["agrees", "differs", "not tried"]
    reason: str | None = None
    version: str | None = None  # of onnxruntime-genai
    same: list[str] = field(default_factory=list)  # the kinds of input that give the same tokens
    differences: list[str] = field(default_factory=list)  # also those that fail no run, as with tools


@dataclass
class Offload:
    """What a `cuda` model takes of a GPU, by estimate, and which experts may stay on the host."""

    context: int  # tokens
    resident_bytes: int  # the weights that are always on the GPU
    movable_bytes: int  # the experts that need not be
    cache_bytes: int
    working_bytes: int  # CUDA itself, and a long prompt's activations
    least_gpu_bytes: int
    whole_gpu_bytes: int  # with every expert on the GPU
    resident_layers: int  # whose format or activation cannot move
    gpu_memory: int | None = None  # if one card was planned for
    experts_on_gpu_bytes: int | None = None  # on that card
    session_options: dict[str, str] = field(default_factory=dict)


@dataclass
class Report:
    command: Literal["rewrite", "inspect", "validate", "repack", "convert"]
    input: str | None = None
    output: str | None = None
    exit_status: int = 0
    error: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    device: str | None = None
    seconds: float = 0.0
    bytes_before: int = 0
    bytes_after: int | None = None  # for `inspect`, an estimate
    cost: Cost = field(default_factory=Cost)
    layers: list[Layer] = field(default_factory=list)
    dense_matrices: int = 0
    notes: list[str] = field(default_factory=list)
    validation: Validation | None = None
    models: list[Report] = field(default_factory=list)  # for a folder: one report for each rewritten model in it
    dense: list[DenseSite] = field(default_factory=list)
    bytes_by_part: dict[str, int] = field(default_factory=dict)  # of the output; what is left is norms, graph and files
    bytes_loaded: int | None = None  # an estimate of its weights in a session
    config_changes: list[str] = field(default_factory=list)  # to genai_config.json and the tokenizer's config
    generation: Generation | None = None
    text: TextCheck | None = None
    offload: Offload | None = None

    @property
    def ok(self) -> bool:
        return self.exit_status == 0

    def to_json(self) -> str:
        return as_json(self)


def as_json(record: Any) -> str:
    """Writes a record as strict JSON, in which a figure that is not finite is null."""
    content = {"report_version": REPORT_VERSION, "onnx_qmoe_version": __version__} | dataclasses.asdict(record)
    return json.dumps(_finite(content), indent=2, allow_nan=False) + "\n"


def _finite(content: Any) -> Any:
    if isinstance(content, dict):
        return {key: _finite(value) for key, value in content.items()}
    if isinstance(content, list):
        return [_finite(value) for value in content]
    if isinstance(content, float) and not math.isfinite(content):
        return None
    return content
