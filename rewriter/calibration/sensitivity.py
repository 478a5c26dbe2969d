"""Measures what quantizing each site does to the model's output, for all sites in one pass.

A short probe goes through the quantized model. At each site it forks: the fork takes the float site's result, and goes
on beside the probe. Forks follow the probe's routing. A flipped route is a large effect with a chance that grows only
as the error does, so it would drown the small sites, and sensitivities would no longer add up.
"""

from __future__ import annotations

import dataclasses

import numpy as np
import onnx_ir as ir

from onnx_qmoe.execution.metrics import (
    capped_norms,
    in_blocks,
    kl_divergence,
    log_probabilities,
    token_weights,
)
from onnx_qmoe.execution.runtime import Feeds
from onnx_qmoe.execution.segments import Run
from onnx_qmoe.execution.spilled import Held, row_width, token_rows
from onnx_qmoe.ops.site import Site

_MOST_SENSITIVITY = 1e6


class Probes:
    def __init__(self, feeds: Feeds, output: ir.Value) -> None:
        self.base = Run(feeds, [output])
        self.forks: dict[Run, Site] = {}
        self.sensitivity: dict[Site, float] = {}
        self._output = output

    @property
    def runs(self) -> list[Run]:
        return [self.base, *self.forks]

    def fork(self, site: Site) -> Run:
        run = dataclasses.replace(self.base, values=dict(self.base.values))
        self.forks[run] = site
        return run

    def finish(self, run: Run) -> None:
        """Compares a fork's output with the probe's, which finishes first, and then drops it."""
        if run not in self.forks or self._output not in run.values:
            return
        ours, theirs = self.base.values[self._output], run.values.pop(self._output)
        with np.errstate(all="ignore"):
            distance = _distance(ours, theirs, are_logits="logits" in (self._output.name or ""))
        if not np.isnan(distance):
            self.sensitivity[self.forks[run]] = min(distance, _MOST_SENSITIVITY)


def _distance(ours: Held, theirs: Held, are_logits: bool) -> float:
    """Returns the mean KL for logits, and else the squared relative error."""
    if ours.shape != theirs.shape or not ours.size:
        return np.nan
    weights = token_weights(ours.shape)
    are_logits = are_logits and log_probabilities(token_rows(theirs, slice(1)), np.float32) is not None

    @np.errstate(all="ignore")
    def lost_and_whole(rows: slice) -> tuple[float, float]:
        got, expected = (token_rows(each, rows) for each in (ours, theirs))
        if not are_logits:
            lost, whole = capped_norms(got.astype(np.float64), expected.astype(np.float64), are_logits=False)
            return np.square(lost).sum(), np.square(whole).sum()
        own, wanted = log_probabilities(got, np.float32), log_probabilities(expected, np.float32)
        if own is None or wanted is None:
            return np.nan, np.nan
        return kl_divergence(wanted, own) @ weights[rows], weights[rows].sum()

    lost, whole = np.sum(in_blocks(lost_and_whole, len(weights), row_width(ours)), axis=0)
    return float(lost / whole)
