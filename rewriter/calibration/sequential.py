"""One pass over the model, in which each site is fitted to what the quantized sites before it produce."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_qmoe.calibration.data import HELD_OUT_EVERY, Batches, is_held_out
from onnx_qmoe.calibration.experts import Outcome, Tokens
from onnx_qmoe.calibration.partitioning import PartitionedGraph
from onnx_qmoe.calibration.sensitivity import Probes
from onnx_qmoe.calibration.store import Store
from onnx_qmoe.execution.segments import Caches, Executor, Run, Visit
from onnx_qmoe.execution.spilled import Held, spill
from onnx_qmoe.machine import thread_count
from onnx_qmoe.ops.qmoe.site import MoeSite
from onnx_qmoe.ops.site import Site

_BYTES_AT_ONCE = 16 << 20


@dataclasses.dataclass(eq=False)
class SequentialPass:
    """The executor's delegate for a skeleton's holes."""

    partitioned: PartitionedGraph
    batches: Batches
    measured: Collection[Site]  # those whose damage is wanted
    fit: Callable[[Site, Tokens], Outcome]
    store: Store
    scratch: Path
    resumes_after: ir.Node | None = None

    def __post_init__(self) -> None:
        self._numbers = {Run(feeds, ()): number for number, feeds in enumerate(self.batches.feeds)}
        self._probes = Probes(self.batches.probe, self.partitioned.output)

    @property
    def nodes(self) -> Collection[ir.Node]:
        return self.partitioned.holes

    def run(self, executor: Executor, in_place: Mapping[str, str]) -> dict[Site, float]:
        """Returns the damage of each measured site that the probe reached."""
        self._resume()
        runs = self._runs()
        executor.run(self.partitioned.model, self.partitioned.provider, runs, Caches(in_place=in_place), hook=self)
        for run in self._runs():
            self.finish(run)
        return self._probes.damage

    def _runs(self) -> list[Run]:
        return [*self._numbers, *(self._probes.runs if self.measured else ())]

    def _resume(self) -> None:
        snapshot = self.store.load_snapshot(self.partitioned.values(), self.scratch)
        if snapshot is None:
            return
        holes = {site.name: node for node, site in self.partitioned.holes.items()}
        self.resumes_after = holes[snapshot.after]
        for name in snapshot.forks:
            self._probes.fork(self.partitioned.holes[holes[name]])
        for run, values in zip(self._runs(), snapshot.values, strict=True):
            run.values = dict(values)

    def compute(self, node: ir.Node, visits: Sequence[Visit]) -> list[Run]:
        site = self.partitioned.holes[node]
        arrays = [dict(zip(site.inputs, visit.inputs, strict=True)) for visit in visits]
        tokens, counts = self._tokens(site, visits, arrays)
        outcome = self.fit(site, tokens)
        endings, forks, first = [], [], 0
        for visit, inputs, count in zip(visits, arrays, counts, strict=True):
            if not visit.needs_result:
                continue
            endings.append((visit.run, inputs, outcome.quantized[first : first + count]))
            if visit.run is self._probes.base and site in self.measured:
                forks.append(self._probes.fork(site))
                endings.append((forks[0], inputs, outcome.exact))
            first += count

        @np.errstate(all="ignore")
        def give_result(run: Run, inputs: Mapping[ir.Value, Held], rows: np.ndarray) -> None:
            result = site.result(inputs, rows).astype(self.partitioned.result_type(site), copy=False)
            run.values[self.partitioned.results[site]] = spill(result, self.scratch)

        _side_by_side(give_result, endings, max((rows.nbytes for _, _, rows in endings), default=0))
        return forks

    def passed(self, node: ir.Node) -> None:
        if not isinstance(self.partitioned.holes[node], MoeSite):  # the others take less time than saving every run
            return
        forks = [site.name for site in self._probes.forks.values()]
        self.store.save_snapshot(self.partitioned.holes[node], forks, self._runs(), self.partitioned.values)

    def finish(self, run: Run) -> None:
        self._probes.finish(run)

    def _tokens(self, site: Site, visits: Sequence[Visit], arrays: Sequence[Mapping]) -> tuple[Tokens, list[int]]:
        """Those of all visits in one row, and how many each brought."""
        counts = [inputs[site.x].size // site.columns for inputs in arrays]
        x = np.empty((sum(counts), site.columns), np.float32)
        places = [slice(stop - count, stop) for stop, count in zip(np.cumsum(counts), counts, strict=True)]
        fitted, held_out, quantized, exact, is_finite = np.zeros((5, len(x)), bool)

        def bring(inputs: Mapping[ir.Value, Held], rows: slice) -> np.ndarray:
            x[rows], mixing = site.routed(inputs)
            is_finite[rows] = np.isfinite(x[rows]).all(axis=1)
            return mixing

        mixings = _side_by_side(bring, zip(arrays, places, strict=True), 4 * site.columns * max(counts))
        base_mixing = np.empty(0)
        for number, (visit, rows) in enumerate(zip(visits, places, strict=True)):
            quantized[rows] = visit.needs_result
            if visit.run in self._numbers:
                fitted[rows], held_out[rows] = self._roles(visit.run, counts[number])
            elif visit.run is self._probes.base:
                base_mixing, exact[rows] = mixings[number], site in self.measured
            elif mixings[number].shape == base_mixing.shape:
                mixings[number] = base_mixing
        mixing = np.concatenate(mixings).astype(np.float32, copy=False)
        is_spoilt = ~(is_finite & np.isfinite(mixing).all(axis=1))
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


def _side_by_side(work: Callable[..., Any], tasks: Iterable[tuple], nbytes: int) -> list[Any]:
    """Each task holds a few arrays of `nbytes`. Beside a GPU, converting them on one core would set the pace."""
    with ThreadPoolExecutor(max(1, min(thread_count(), _BYTES_AT_ONCE // max(1, nbytes)))) as pool:
        return list(pool.map(lambda task: work(*task), tasks))
