"""What the rules find. Nothing here tells which exporter wrote the graph."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable
from typing import Literal, TypeAlias

import onnx_ir as ir

from onnx_qmoe.rules.graph.views import Weight
from onnx_qmoe.rules.moe.region import Region
from onnx_qmoe.rules.moe.routing import Routing

Function: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2", "identity"]

_GATED_NAMES = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu_tanh", "relu": "reglu"}


@dataclasses.dataclass(frozen=True)
class Activation:
    """`f(min(gate, limit)) * (clip(up, -limit, limit) + beta)` if gated, else `f(up)`.

    For "silu", `f(g)` is `g * sigmoid(alpha * g)`.
    """

    function: Function
    gated: bool
    alpha: float = 1.0
    beta: float = 0.0
    limit: float = math.inf

    @property
    def is_swiglu(self) -> bool:
        return self.gated and self.function == "silu"

    def __str__(self) -> str:
        if not self.gated:
            return self.function
        if self.limit < math.inf:
            return f"{_GATED_NAMES[self.function]}_clamped"
        return _GATED_NAMES[self.function]


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Linear:
    """One projection of one expert: some part of an operand that the graph multiplies by."""

    operand: Weight  # [N, K]
    operand_bias: Weight | None = None  # [N]
    rows: slice = dataclasses.field(default_factory=lambda: slice(None))
    columns: slice | None = None  # where one wide operand holds every expert side by side
    gain: float = 1.0  # on the matrix
    bias_gain: float = 1.0

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.operand.shape
        if self.columns is not None:
            columns = len(range(columns)[self.columns])
        return len(range(rows)[self.rows]), columns

    @property
    def matrix(self) -> Weight:
        matrix = self.operand.taken(0, self.rows)
        if self.columns is not None:
            matrix = matrix.taken(1, self.columns)
        if self.gain == 1:
            return matrix
        return matrix.times(self.gain)

    @property
    def bias(self) -> Weight | None:
        if self.operand_bias is None:
            return None
        bias = self.operand_bias.taken(0, self.rows)
        if self.bias_gain == 1:
            return bias
        return bias.times(self.bias_gain)

    @property
    def key(self) -> Hashable:
        """A key that is equal for the same numbers."""
        bias = self.operand_bias and self.operand_bias.key
        return self.operand.key, bias, str(self.rows), str(self.columns), self.gain


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Expert:
    gate: Linear | None
    up: Linear
    down: Linear

    @property
    def linears(self) -> tuple[Linear, ...]:
        if self.gate is None:
            return (self.up, self.down)
        return (self.gate, self.up, self.down)


@dataclasses.dataclass(frozen=True, eq=False)
class Finding:
    """Something in the graph that holds weights."""

    name: str
    aliases: tuple[str, ...]  # the names of its weights, for the user's patterns
    node: ir.Node
    weight_bytes: int

    @property
    def weights_name(self) -> str:
        """The name of its one matrix, or else its own."""
        if not self.aliases:
            return self.name
        return self.aliases[0]


@dataclasses.dataclass(frozen=True, eq=False)
class MoeLayer(Finding):
    """`y = sum over chosen experts e of weight[e] * expert_e(x)`, plus any addends."""

    form: str
    x: ir.Value
    y: ir.Value
    routing: Routing
    experts: tuple[Expert, ...]
    activation: Activation
    dtype: ir.DataType  # what the experts compute in
    addends: tuple[ir.Value, ...] = ()  # terms in the same sum, such as a shared expert
    fallback: ir.Value | None = None  # what a token gets instead if it reaches no expert
    notes: tuple[str, ...] = ()  # what the user should know about how it was read
    runs_every_expert: bool = False  # on every token, in the float graph
    copies_weights: bool = False  # of the chosen experts, for each token
    region: Region | None = None  # what is left to prove; None if the rule accounted for everything

    @property
    def others(self) -> tuple[ir.Value, ...]:
        """What y takes from elsewhere than the experts."""
        return (*self.addends, *filter(None, [self.fallback]))

    @property
    def hidden(self) -> int:
        return self.experts[0].up.shape[1]

    @property
    def intermediate(self) -> int:
        return self.experts[0].up.shape[0]


@dataclasses.dataclass(frozen=True, eq=False)
class Refusal(Finding):
    """Experts that cannot be rewritten: why, and what the user can do."""

    reason: str
    remedy: str


@dataclasses.dataclass(frozen=True, eq=False)
class RoutedAttention(Finding):
    """Routed projections around an attention. They are no MoE MLP, and stay as they are."""
