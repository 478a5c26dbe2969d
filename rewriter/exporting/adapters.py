"""A PEFT LoRA: which ones can be merged, and a weight that has one merged as it is read."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from onnx_qmoe.errors import InputError, RefusedError
from onnx_qmoe.io.arrays import read_weight
from onnx_qmoe.io.lazy import Matrices, matrix_of
from onnx_qmoe.rules.graph.views import View, Weight
from onnx_qmoe.text import first_line

# With these, an adapter is more than a product added to each weight.
_OTHER_VARIANTS = (
    *("alora_invocation_tokens", "use_qalora", "use_bdlora", "arrow_config", "kasa_config", "layer_replication"),
    "monteclora_config",
)
_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "nora")  # the other starts change it


def require_mergeable(settings: Mapping[str, Any], label: str) -> None:
    if not settings:
        raise InputError(f"{label} has no adapter_config.json, so it is no PEFT adapter")
    obstacles = [key for key in _OTHER_VARIANTS if settings.get(key)]
    start = str(settings.get("init_lora_weights", True))
    if start.lower() not in _KEEP_THE_BASE:
        obstacles.append(f"init_lora_weights={start}, which changes the base model")
    if str(settings.get("peft_type")).upper() != "LORA":
        obstacles.insert(0, f"the method {settings.get('peft_type')}")
    for obstacle in obstacles:
        raise RefusedError(
            f"the adapter {label} has {first_line(obstacle, 80)}, and we merge only LoRA and DoRA; merge it with PEFT"
        )


def scaling(settings: Mapping[str, Any], target: str, rank: int) -> float:
    """Returns the factor of the product for a module or a parameter. The first pattern that ends its name counts."""
    patterns = settings.get("alpha_pattern") or {}
    alphas = (alpha for pattern, alpha in patterns.items() if re.match(rf"(.*\.)?({pattern})$", target))
    alpha = next(alphas, patterns.get(target, settings.get("lora_alpha", 8)))
    if settings.get("use_rslora"):
        return alpha / math.sqrt(rank)
    return alpha / rank


class Merged(Matrices):
    """`(base + factor * left @ right) * gains`, for a matrix or for each of a stack."""

    def __init__(self, base: View, left: View, right: View, factor: float, gains: np.ndarray | None = None) -> None:
        super().__init__(base.shape, base.tensor.name)
        self._base, self._left, self._right, self._factor, self._gains = base, left, right, factor, gains

    def __reduce__(self) -> tuple[Any, ...]:
        return Merged, (self._base, self._left, self._right, self._factor, self._gains)

    def rows(self, matrix: int, some: slice) -> np.ndarray:
        base, left, right = (matrix_of(Weight(view), matrix) for view in (self._base, self._left, self._right))
        rows = (np.float32(self._factor) * read_weight(left.taken(0, some))) @ read_weight(right)
        rows += read_weight(base.taken(0, some))
        if self._gains is not None:
            rows *= np.broadcast_to(self._gains, base.shape)[some]
        return rows


class WithRows(Matrices):
    """A table of which some rows are replaced."""

    def __init__(self, base: View, numbers: np.ndarray, new: View) -> None:
        super().__init__(base.shape, base.tensor.name)
        self._base, self._numbers, self._new = base, numbers, new

    def __reduce__(self) -> tuple[Any, ...]:
        return WithRows, (self._base, self._numbers, self._new)

    def rows(self, matrix: int, some: slice) -> np.ndarray:
        rows = read_weight(Weight(self._base.taken(0, some))).copy()
        inside = np.flatnonzero((some.start <= self._numbers) & (self._numbers < some.stop))
        if len(inside):
            rows[self._numbers[inside] - some.start] = read_weight(Weight(self._new.taken(0, inside)))
        return rows
