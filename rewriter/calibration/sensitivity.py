"""Measures what quantizing each site does to the model's output, for all sites in one pass.

A short probe goes through the quantized model. At each site it forks: the fork takes the float site's result, and goes
on beside the probe. Forks follow the probe's routing. A flipped route is a large effect with a chance that grows only
as the error does, so it would drown the small sites, and damages would no longer add up.
"""

from __future__ import annotations

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx_ir as ir

from onnx_qmoe.execution.client import Feeds
from onnx_qmoe.execution.metrics import as_logits, capped_norms, kl_divergence, log_softmax, token_weights
from onnx_qmoe.execution.segments import Run
from onnx_qmoe.execution.spilled import Held, token_rows
from onnx_qmoe.machine import thread_count
from onnx_qmoe.ops.site import Site

_NUMBERS_AT_ONCE = 1 << 17
_MOST_DAMAGE = 1e6


class Probes:
    def __init__(self, feeds: Feeds, output: ir.Value) -> None:
        self.base = Run(feeds, [output])
        self.forks: dict[Run, Site] = {}
        self.damage: dict[Site, float] = {}
        self._output = output

    @property
    def runs(self) -> list[Run]:
        return [self.base, *self.forks]

    def fork(self, site: Site) -> Run:
        run = dataclasses.replace(self.base, values=dict(self.base.values))
        self.forks[run] = site
        return run

    def finish(self, run: Run) -> None:
        """The probe itself finishes before its forks, whose outputs go at once."""
        if run not in self.forks or self._output not in run.values:
            return
        ours, theirs = self.base.values[self._output], run.values.pop(self._output)
        with np.errstate(all="ignore"):
            distance = _distance(ours, theirs, are_logits="logits" in (self._output.name or ""))
        if not np.isnan(distance):
            self.damage[self.forks[run]] = min(distance, _MOST_DAMAGE)


def _distance(ours: Held, theirs: Held, are_logits: bool) -> float:
    """The mean KL for logits, else the squared relative error."""
    if ours.shape != theirs.shape or not ours.size:
        return np.nan
    width = ours.shape[-1] if ours.shape else 1
    weights = token_weights(ours.shape)
    are_logits = are_logits and as_logits(token_rows(theirs, slice(1)), np.float32) is not None

    @np.errstate(all="ignore")
    def lost_and_whole(rows: slice) -> tuple[float, float]:
        got, expected = (token_rows(each, rows) for each in (ours, theirs))
        if not are_logits:
            lost, whole = capped_norms(got.astype(np.float64), expected.astype(np.float64), are_logits=False)
            return np.square(lost).sum(), np.square(whole).sum()
        logits, wanted = as_logits(got, np.float32), as_logits(expected, np.float32)
        if logits is None or wanted is None:
            return np.nan, np.nan
        return kl_divergence(log_softmax(wanted), logits) @ weights[rows], weights[rows].sum()

    step = max(1, _NUMBERS_AT_ONCE // width)
    pieces = [slice(first, first + step) for first in range(0, len(weights), step)]
    with ThreadPoolExecutor(thread_count()) as pool:
        lost, whole = np.sum(list(pool.map(lost_and_whole, pieces)), axis=0)
    return float(lost / whole)
