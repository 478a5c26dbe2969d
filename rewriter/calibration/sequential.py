"""One pass over the model, in which each site is fitted to what the quantized sites before it produce."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnx_qmoe.calibration.damage import Probes
from onnx_qmoe.calibration.data import HELD_OUT_EVERY, Batches, is_held_out
from onnx_qmoe.calibration.experts import Outcome, Tokens
from onnx_qmoe.calibration.skeleton import Skeleton
from onnx_qmoe.calibration.store import Store
from onnx_qmoe.ops.site import Site
from onnx_qmoe.runtime.segments import Caches, Executor, Run, Visit
from onnx_qmoe.runtime.spilled import spill


@dataclasses.dataclass(eq=False)
class SequentialPass:
    """The executor's delegate for a skeleton's holes."""

    skeleton: Skeleton
    batches: Batches
    measured: Collection[Site]  # those whose damage is wanted
    fit: Callable[[Site, Tokens], Outcome]
    store: Store
    scratch: Path
    resumes_after: ir.Node | None = None

    def __post_init__(self) -> None:
        self._numbers = {Run(feeds, ()): number for number, feeds in enumerate(self.batches.feeds)}
        self._probes = Probes(self.batches.probe, self.skeleton.output)

    @property
    def nodes(self) -> Collection[ir.Node]:
        return self.skeleton.holes

    def run(self, executor: Executor, in_place: Mapping[str, str]) -> dict[Site, float]:
        """Returns the damage of each measured site that the probe reached."""
        self._resume()
        runs = self._runs()
        executor.run(self.skeleton.model, self.skeleton.provider, runs, Caches(in_place=in_place), delegate=self)
        for run in self._runs():
            self.finish(run)
        return self._probes.damage

    def _runs(self) -> list[Run]:
        return [*self._numbers, *(self._probes.runs if self.measured else ())]

    def _resume(self) -> None:
        snapshot = self.store.load_snapshot(self.skeleton.values(), self.scratch)
        if snapshot is None:
            return
        holes = {site.name: node for node, site in self.skeleton.holes.items()}
        self.resumes_after = holes[snapshot.after]
        for name in snapshot.forks:
            self._probes.fork(self.skeleton.holes[holes[name]])
        for run, values in zip(self._runs(), snapshot.values, strict=True):
            run.values = dict(values)

    def compute(self, node: ir.Node, visits: Sequence[Visit]) -> list[Run]:
        site = self.skeleton.holes[node]
        arrays = [dict(zip(site.inputs, visit.inputs, strict=True)) for visit in visits]
        tokens, counts = self._tokens(site, visits, arrays)
        outcome = self.fit(site, tokens)
        result, dtype, forks, first = self.skeleton.results[site], self.skeleton.result_type(site), [], 0
        for visit, inputs, count in zip(visits, arrays, counts, strict=True):
            if not visit.needs_result:
                continue
            endings = [(visit.run, outcome.quantized[first : first + count])]
            if visit.run is self._probes.base and site in self.measured:
                forks.append(self._probes.fork(site))
                endings.append((forks[0], outcome.exact))
            for run, rows in endings:
                with np.errstate(all="ignore"):
                    run.values[result] = spill(site.result(inputs, rows).astype(dtype, copy=False), self.scratch)
            first += count
        return forks

    def passed(self, node: ir.Node) -> None:
        forks = [site.name for site in self._probes.forks.values()]
        self.store.save_snapshot(self.skeleton.holes[node], forks, self._runs(), self.skeleton.values)

    def finish(self, run: Run) -> None:
        self._probes.finish(run)

    def _tokens(self, site: Site, visits: Sequence[Visit], arrays: Sequence[Mapping]) -> tuple[Tokens, list[int]]:
        """Those of all visits in one row, and how many each brought."""
        counts = [inputs[site.x].size // site.columns for inputs in arrays]
        x, mixings = np.empty((sum(counts), site.columns), np.float32), []
        fitted, held_out, quantized, exact = np.zeros((4, len(x)), bool)
        base_mixing = np.empty(0)
        for visit, inputs, stop, count in zip(visits, arrays, np.cumsum(counts), counts, strict=True):
            rows = slice(stop - count, stop)
            x[rows], mixing = site.routed(inputs)
            if visit.run is self._probes.base:
                base_mixing, exact[rows] = mixing, site in self.measured
            elif visit.run in self._probes.forks and mixing.shape == base_mixing.shape:
                mixing = base_mixing
            mixings.append(mixing)
            quantized[rows] = visit.needs_result
            if visit.run in self._numbers:
                fitted[rows], held_out[rows] = self._roles(visit.run, count)
        mixing = np.concatenate(mixings).astype(np.float32, copy=False)
        is_spoilt = ~(np.isfinite(x).all(axis=1) & np.isfinite(mixing).all(axis=1))
        x[is_spoilt] = mixing[is_spoilt] = 0
        if site.scales_input:
            x *= mixing.sum(axis=1, keepdims=True)
            mixing = (mixing != 0).astype(np.float32)
        is_routed = mixing.any(axis=1)
        return Tokens(x, mixing, fitted & is_routed, held_out & is_routed, quantized, exact), counts

    def _roles(self, run: Run, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Which of a batch's tokens are fitted to, and which are held out. Padding is neither."""
        held_out = np.full(count, is_held_out(self._numbers[run], len(self._numbers)))
        if len(self._numbers) == 1:
            held_out[-max(1, count // HELD_OUT_EVERY) :] = True
        mask = np.asarray(run.feeds.get("attention_mask", ())).reshape(-1)
        is_text = mask != 0 if len(mask) == count else np.ones(count, bool)
        return is_text & ~held_out, is_text & held_out
