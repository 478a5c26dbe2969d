"""One pass over the model, in which each site is fitted to what the quantized sites before it produce."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnx_qmoe.calibration.data import HELD_OUT_EVERY, Batches, is_held_out
from onnx_qmoe.calibration.experts import PLAIN, Method, Outcome, SiteFitter, Tokens
from onnx_qmoe.calibration.sensitivity import Probes
from onnx_qmoe.calibration.store import Store
from onnx_qmoe.calibration.workspace import Workspace
from onnx_qmoe.cupy_kernels.arrays import Array, to_host
from onnx_qmoe.editing.copying import ModelCopy
from onnx_qmoe.execution.cutting import reachable_graphs
from onnx_qmoe.execution.feeds import FeedMaker
from onnx_qmoe.execution.segments import Caches, Executor, Run, Visit
from onnx_qmoe.execution.spilled import Held, spill
from onnx_qmoe.ops.qmoe.fallbacks import adapt
from onnx_qmoe.ops.site import Replacement, Site
from onnx_qmoe.planning.plan import Plan
from onnx_qmoe.progress import ProgressCallback
from onnx_qmoe.rules.graph.nodes import graphs_of
from onnx_qmoe.rules.graph.shapes import dtype_of
from onnx_qmoe.rules.graph.walks import remembering
from onnx_qmoe.targets.target import Provider


class PartitionedGraph:
    """The model with a hole where each site was. ONNX Runtime runs what is left, and the fitter fills the holes.

    A hole's inputs are its site's. A site in the body of a loop stays as it is, and gets no calibration.
    """

    def __init__(self, plan: Plan, provider: Provider) -> None:
        original = plan.loaded.model
        reachable = reachable_graphs(original)
        sites = [each.site for each in plan.replacements if each.site.y.graph in reachable]
        producers = {site.y.producer(): site.inputs for site in sites}
        copy = ModelCopy(original, {node: inputs for node, inputs in producers.items() if node})
        self.model, self.provider = copy.model, provider
        self.results = {site: copy.values[site.y] for site in sites if site.y in copy.values}
        self.holes: dict[ir.Node, Site] = {}
        for site, result in self.results.items():
            node = result.producer()
            if node is not None:
                node.op_type, self.holes[node] = "Hole", site
                node.attributes.clear()
        adapt(self.model, provider)
        outputs = self.model.graph.outputs
        self.output = next((value for value in outputs if "logits" in (value.name or "")), outputs[0])
        with remembering(plan.analysis.memos):
            self._types = {site: dtype_of(site.y) or site.dtype for site in sites}

    def result_type(self, site: Site) -> np.dtype:
        dtype = self._types[site]
        if dtype == ir.DataType.BFLOAT16 and "bfloat16" not in self.provider.types:
            return np.dtype(np.float32)
        return dtype.numpy()

    def values(self) -> Sequence[ir.Value]:
        """Lists them in an order that every process agrees on. Names would not do: an If's branches may share them."""
        found: list[ir.Value] = []
        for graph in graphs_of(self.model.graph):
            found += [*graph.inputs, *(value for node in graph for value in node.outputs)]
        return found


@dataclasses.dataclass(frozen=True)
class Setup:
    """One attempt at a pass: the model on a provider, its data, and where the sites are computed."""

    partitioned: PartitionedGraph
    batches: Batches
    maker: FeedMaker
    executor: Executor
    workspace: Workspace
    progress: ProgressCallback | None

    def fitter(self, replacement: Replacement, tokens: Tokens, method: Method = PLAIN) -> SiteFitter:
        return SiteFitter(replacement, tokens, method, self.workspace, self.executor.scratch)

    def run(
        self, fit: Callable[[Site, Tokens], Outcome], measured: Collection[Site] = (), store: Store | None = None
    ) -> dict[Site, float]:
        """Passes the data through the model. Returns the sensitivity of each measured site that the probe reached."""
        scratch, partitioned = self.executor.scratch, self.partitioned
        hook = _SequentialPass(
            partitioned, self.batches, measured, fit, store or Store(scratch, lasting=False), self.workspace, scratch
        )
        hook.resume()
        caches = Caches(in_place=self.maker.in_place)
        self.executor.run(
            partitioned.model, partitioned.provider, hook.runs(), caches, finish=hook.probes.finish, hook=hook
        )
        for run in hook.runs():
            hook.probes.finish(run)
        return hook.probes.sensitivity


@dataclasses.dataclass(eq=False)
class _SequentialPass:
    """The executor's hook for the holes."""

    partitioned: PartitionedGraph
    batches: Batches
    measured: Collection[Site]
    fit: Callable[[Site, Tokens], Outcome]
    store: Store
    workspace: Workspace
    scratch: Path
    resumes_after: ir.Node | None = None

    def __post_init__(self) -> None:
        self._numbers = {Run(feeds, ()): number for number, feeds in enumerate(self.batches.feeds)}
        self.probes = Probes(self.batches.probe, self.partitioned.output)

    @property
    def nodes(self) -> Collection[ir.Node]:
        return self.partitioned.holes

    def runs(self) -> list[Run]:
        if not self.measured:
            return list(self._numbers)
        return [*self._numbers, *self.probes.runs]

    def resume(self) -> None:
        snapshot = self.store.load_snapshot(self.partitioned.values(), self.scratch)
        if snapshot is None:
            return
        holes = {site.name: node for node, site in self.partitioned.holes.items()}
        self.resumes_after = holes[snapshot.after]
        for run, values in zip(self.runs(), snapshot.values, strict=True):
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
            if visit.run is self.probes.base and site in self.measured:
                forks.append(self.probes.fork(site))
                endings.append((forks[0], inputs, outcome.exact))
            first += count

        @np.errstate(all="ignore")
        def give_result(run: Run, inputs: Mapping[ir.Value, Held], rows: Array) -> None:
            result = site.result(inputs, to_host(rows)).astype(self.partitioned.result_type(site), copy=False)
            run.values[self.partitioned.results[site]] = spill(result, self.scratch)

        self.workspace.each(give_result, endings, max((rows.nbytes for _, _, rows in endings), default=0))
        return forks

    def passed(self, node: ir.Node) -> None:
        if not self.partitioned.holes[node].has_experts:  # the others take less time than saving every run
            return
        self.store.save_snapshot(self.partitioned.holes[node], self.runs(), self.partitioned.values)

    def _tokens(self, site: Site, visits: Sequence[Visit], arrays: Sequence[Mapping]) -> tuple[Tokens, list[int]]:
        """Puts the tokens of all visits in one row, and counts how many each brought."""
        counts = [inputs[site.x].size // site.columns for inputs in arrays]
        x = self.workspace.xp.empty((sum(counts), site.columns), np.float32)
        places = [slice(stop - count, stop) for stop, count in zip(np.cumsum(counts), counts, strict=True)]
        fitted, held_out, quantized, exact = np.zeros((4, len(x)), bool)

        def bring(inputs: Mapping[ir.Value, Held], rows: slice) -> np.ndarray:
            own, mixing = site.routed(inputs)
            x[rows] = self.workspace.upload(own)
            return mixing

        largest = arrays[0][site.x].dtype.itemsize * site.columns * max(counts)
        mixings = self.workspace.each(bring, zip(arrays, places, strict=True), largest)
        base_mixing = np.empty(0)
        for number, (visit, rows) in enumerate(zip(visits, places, strict=True)):
            quantized[rows] = visit.needs_result
            if visit.run in self._numbers:
                fitted[rows], held_out[rows] = self._roles(visit.run, counts[number])
            elif visit.run is self.probes.base:
                base_mixing, exact[rows] = mixings[number], site in self.measured
            elif mixings[number].shape == base_mixing.shape:
                mixings[number] = base_mixing
        mixing = np.concatenate(mixings).astype(np.float32, copy=False)
        with np.errstate(all="ignore"):
            is_spoilt = ~np.isfinite(to_host(x.sum(axis=1)) + mixing.sum(axis=1))
        if is_spoilt.any():
            x[is_spoilt] = mixing[is_spoilt] = 0
        if site.scales_input:
            x *= self.workspace.upload(mixing.sum(axis=1, keepdims=True))
            mixing = (mixing != 0).astype(np.float32)
        is_routed = mixing.any(axis=1)
        tokens = Tokens(x, mixing, fitted & is_routed, held_out & is_routed, quantized, exact)
        return tokens._replace(takes_float16=self.partitioned.result_type(site) == np.float16), counts

    def _roles(self, run: Run, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Marks the tokens of a batch that are fitted to, and those that are held out. Padding is neither."""
        held_out = np.full(count, is_held_out(self._numbers[run], len(self._numbers)))
        if len(self._numbers) == 1:
            held_out[-max(1, count // HELD_OUT_EVERY) :] = True
        mask = np.asarray(run.feeds.get("attention_mask", ())).reshape(-1)
        if len(mask) != count:
            return ~held_out, held_out
        return (mask != 0) & ~held_out, (mask != 0) & held_out
