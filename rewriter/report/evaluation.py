"""What `eval` found. The field names are the keys of its JSON, and are kept stable."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from onnx_qmoe.report.records import OutputCheck, as_json


@dataclass
class ModelFigures:
    """What was measured of one model. A figure is None if it was not measured; `error` or `notes` say why."""

    path: str | None
    bytes: int
    kl: float | None = None  # the mean, in nats a token
    kl_standard_error: float | None = None
    kl_p99: float | None = None
    kl_past_first_token: float | None = None
    top1: float | None = None  # a share, from 0 to 1
    perplexity: float | None = None
    relative_error: float | None = None  # of a model that predicts no tokens: that of the worst of `outputs`
    outputs: list[OutputCheck] = field(default_factory=list)
    prefill_tokens_per_second: float | None = None
    decode_tokens_per_second: float | None = None
    peak_memory: int | None = None  # resident bytes of a process that loads and runs it
    gpu_memory: int | None = None
    provider: str | None = None
    stand_ins: list[str] = field(default_factory=list)  # the fallbacks: what ran instead of the file as it is
    notes: list[str] = field(default_factory=list)
    error: str | None = None
    kl_second_half: float | None = None  # of each whole sequence, as llama-perplexity scores it
    perplexity_second_half: float | None = None


@dataclass
class Evaluation:
    original: ModelFigures
    models: list[ModelFigures]  # one for each AFTER, in order
    command: Literal["eval"] = "eval"
    inputs: str | None = None  # in words
    tokens: int = 0  # that were compared
    sequences: int = 0
    notes: list[str] = field(default_factory=list)
    seconds: float = 0.0
    exit_status: int = 0
    error: str | None = None

    @property
    def ok(self) -> bool:
        return self.exit_status == 0

    def to_json(self) -> str:
        return as_json(self)
