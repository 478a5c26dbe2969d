"""Feeds a language model step by step, with its caches staying in the runtime."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_qmoe.execution.feeds import FeedMaker
from onnx_qmoe.execution.runtime import Feeds, Runtime
from onnx_qmoe.execution.segments import Run


class Decoder:
    """One batch of sequences, of which `past` tokens have gone through the model."""

    def __init__(self, maker: FeedMaker, past: int = 0) -> None:
        self._maker, self.past = maker, past

    def feeds(self, ids: np.ndarray, given: Mapping[str, Any] | None = None) -> Feeds:
        """Makes the inputs for the next [B, S] tokens. Only the first step's have caches."""
        feeds = self._maker.make(ids, self.past, given, with_caches=self.past == 0)
        self.past += ids.shape[1]
        return feeds

    def step(
        self, runtime: Runtime, ids: np.ndarray, given: Mapping[str, Any] | None = None, logits: str = "logits"
    ) -> np.ndarray:
        """Runs the open model on the next tokens, and returns the [B, vocabulary] logits of the last."""
        outputs = runtime.run(self.feeds(ids, given), self._maker.in_place, [logits], self._maker.carry)
        return outputs[logits][:, -1]


def two_steps(model: ir.Model, maker: FeedMaker, ids: np.ndarray, logits: ir.Value) -> tuple[Run, Run]:
    """Runs a sequence through the caches. In a first step, CUDA attends to keys that it has not yet quantized."""
    decoder = Decoder(maker)
    caches = [value for value in model.graph.outputs if value.name in maker.carry]
    first = Run(decoder.feeds(ids[:, :1]), [logits, *caches])
    return first, Run(decoder.feeds(ids[:, 1:]), [logits], follows=first)
