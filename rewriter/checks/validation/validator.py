"""The validator's steps in order."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Self

import numpy as np
import onnx_ir as ir

from onnx_qmoe.checks.validation.kernel import lacking_formats, run_kernels
from onnx_qmoe.checks.validation.matching import Matching, match_models
from onnx_qmoe.checks.validation.original import Reference, run_original
from onnx_qmoe.checks.validation.pairing import Opaque, Pair
from onnx_qmoe.checks.validation.quantized import Observed, QuantizedModel
from onnx_qmoe.checks.validation.sites import Evidence, SiteResult, check_sites
from onnx_qmoe.checks.validation.weights import HEADROOM, HEADROOM_WITH_FEEDBACK
from onnx_qmoe.execution.cutting import reachable_graphs
from onnx_qmoe.execution.memory import MemoryBudget, MemoryEstimate, Resources, estimate_run, uncut_bytes
from onnx_qmoe.execution.placement import usable_providers, with_fallbacks
from onnx_qmoe.execution.runtime import ALL_CORES
from onnx_qmoe.execution.samples import ShortSamples
from onnx_qmoe.execution.segments import Executor
from onnx_qmoe.io.load import Loaded
from onnx_qmoe.io.metadata import recorded_options
from onnx_qmoe.machine import thread_count
from onnx_qmoe.ops.site import QuantizedNode, Replacement, Site
from onnx_qmoe.options import FeedMap, PathLike
from onnx_qmoe.planning.candidates import Analysis
from onnx_qmoe.progress import Phase, ProgressCallback
from onnx_qmoe.report.records import Validation
from onnx_qmoe.rules.graph.shapes import width
from onnx_qmoe.rules.graph.walks import remembering
from onnx_qmoe.targets.target import Provider

_BYTES_A_FORCED_NUMBER = 20  # of a site's output: overriding it takes several copies
_STANDS_OUT = 50  # times the median layer's worst token
_RUNNING, _SITES = "validating: running both models", "validating: kernels and weights"
PHASES = ((_RUNNING, 0.6), (_SITES, 0.5))  # and how long each takes, beside quantizing


class Original(NamedTuple):
    """A float model that others are checked against, and what it is run on."""

    analysis: Analysis
    samples: ShortSamples

    @classmethod
    def of(cls, loaded: Loaded, analysis: Analysis, inputs: PathLike | FeedMap | None) -> Original:
        return cls(analysis, ShortSamples(loaded, analysis.float_layers, inputs))


class Validated(NamedTuple):
    validation: Validation
    too_narrow: set[int]  # the layers whose activations do not fit float16


def estimate_validation(
    samples: ShortSamples,
    nodes: Sequence[Replacement | QuantizedNode],
    providers: Sequence[Provider],
    opaque: Sequence[Opaque] = (),
) -> list[MemoryEstimate]:
    """Estimates the memory for the original's run, and then for each provider's, before any weight is read."""
    widths = [node.projections[-1].shape[0] for node in nodes]
    with remembering():
        widths += [width(each.original) or 0 for each in opaque if each.original]
    activations = max(samples.activations, _BYTES_A_FORCED_NUMBER * samples.tokens * max(widths, default=0))
    estimates = [estimate_run(samples.loaded.model, providers[0], activations, host=uncut_bytes(nodes))]
    for provider in providers:
        heaviest = max((_node_bytes(node, provider) for node in nodes), default=0)
        estimates.append(MemoryEstimate(0, provider, heaviest, activations))
    return estimates


def _node_bytes(node: Replacement | QuantizedNode, provider: Provider) -> float:
    has_kernel = with_fallbacks(provider)[-1].runs(node.precision)
    if provider.free_memory is None and not has_kernel:  # it runs as a float32 decode
        return 8 * node.experts * sum(math.prod(each.shape) for each in node.projections)
    return 3 * sum(each.scheme.nbytes(node.experts, each.shape) for each in node.projections)


class _Meter:
    """Counts the bytes of the models that have run, also while no phase shows them."""

    def __init__(self, progress: ProgressCallback | None) -> None:
        self._progress, self._phase = progress, Phase(None, "")
        self.done = 0

    def show(self, name: str, total: int) -> None:
        self._phase = Phase(self._progress, name, total, "B")

    def counter(self, model: Loaded) -> Callable[[float], None]:
        """Returns the function that advances by a share of the model."""

        def advance(share: float) -> None:
            nbytes = int(model.nbytes * share)
            if nbytes:
                self.done += nbytes
                self._phase.advance(nbytes)

        return advance


class Validator:
    """Checks one model against its original, which it leaves as it is."""

    def __init__(self, original: Original, resources: Resources) -> None:
        self.before, self.analysis, self.samples = original.samples.loaded, original.analysis, original.samples
        self._resources, self.progress = resources, resources.progress
        self.result = Validation()
        self._budget = MemoryBudget(0)
        self._executor = Executor(resources.runtime, self._budget, resources.scratch)
        self._background = ThreadPoolExecutor(1)
        self._early: Future[Reference] | None = None
        self._runs_on: list[Provider] = []
        self._meter = _Meter(resources.progress)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._early is not None and not self._early.done():
            self._executor.interrupt()
        self._background.shutdown()
        self._executor.release()

    def begin(self, replacements: Sequence[Replacement]) -> int:
        """Starts to run the original while the replacements are being written, if there is memory for both.

        Returns the bytes of the budget that the writer must leave to that run.
        """
        run = self._prepare(replacements[0].target.providers, replacements)
        watched = self._watched([each.site for each in replacements], [])
        provider, half = self._runs_on[0], self._budget.host // 2
        if provider.free_memory is not None:
            self._early = self._background.submit(self._run_original, watched, self._budget.host)
            return 0
        if max(run.host, run.activations + max(run.heaviest, self._budget.segment_limit(provider))) > half:
            return 0
        # It takes half of the cores too, since the runtime's threads busy-wait for one that has lost its core.
        self._early = self._background.submit(self._run_original, watched, half, max(1, thread_count() // 2))
        return half

    def _prepare(
        self, declared: Sequence[Provider], nodes: Sequence[Replacement | QuantizedNode], opaque: Sequence[Opaque] = ()
    ) -> MemoryEstimate:
        """Chooses the providers and the budget. Returns the estimate for the original's run."""
        self._runs_on, notes = usable_providers(self._resources.runtime, declared)
        self.result.provider = self._runs_on[0].name
        self.result.stand_ins += notes
        estimates = estimate_validation(self.samples, nodes, self._runs_on, opaque)
        self._executor.budget = self._budget = self._resources.memory.budget(*estimates)
        return estimates[0]

    def run(self, after: Loaded, provider: str | None = None) -> Validated:
        """Runs every check. It changes `after`, which must be a private copy."""
        Phase(self.progress, "validating: matching the models")
        matching = match_models(self.before.model, self.analysis, after.model, provider, self.result)
        if not self._runs_on:
            self._prepare(matching.providers, [pair.found for pair in matching.pairs], matching.opaque)
        reference = self._finish_early_run()
        formats = {pair.found.precision.format for pair in matching.pairs}
        lacking = lacking_formats(formats, self._runs_on[0], self._executor, self.result)
        observed: Mapping[Pair, Sequence[Observed]] = {}
        if matching.is_complete:
            observed = self._run_models(after, matching, reference, decode=bool(lacking))
        calibrated = bool(recorded_options(after.model).get("calibration"))
        sites = self._check_sites(matching, observed, lacking, HEADROOM_WITH_FEEDBACK if calibrated else HEADROOM)
        layers = [each for pair, each in sites.items() if pair.layer is not None]
        self._conclude(sites.values(), layers)
        if not self.result.failures and not calibrated:
            self.result.advice += _advice(layers)
        return Validated(self.result, {layer.check.index for layer in layers if layer.beyond_float16})

    def _finish_early_run(self) -> Reference | None:
        """Waits for the run that `begin` has started, and returns it if it has succeeded."""
        if self._early is None:
            return None
        self._meter.show("validating: running the original", max(0, self.before.nbytes - self._meter.done))
        reference = self._early.result()
        if not reference.steps:  # it may succeed with the writer's memory
            return None
        return reference

    def _watched(self, sites: Sequence[Site], opaque: Sequence[Opaque]) -> set[ir.Value]:
        """Lists the original's values that teacher forcing needs, or none if a run cannot keep them all."""
        replaced = [*(site.y for site in sites), *(each.original for each in opaque)]
        reachable = reachable_graphs(self.before.model)
        if not all(value is not None and value.graph in reachable for value in replaced):
            return set()
        return {*filter(None, replaced), *(value for site in sites for value in site.watched)}

    def _run_original(self, watched: set[ir.Value], host_bytes: int, threads: int = ALL_CORES) -> Reference:
        executor = self._executor
        executor.budget, executor.threads = dataclasses.replace(self._budget, host=host_bytes), threads
        try:
            return run_original(self.samples, watched, self._runs_on[0], executor, self._meter.counter(self.before))
        finally:
            executor.budget, executor.threads = self._budget, ALL_CORES

    def _run_models(
        self, after: Loaded, matching: Matching, reference: Reference | None, decode: bool
    ) -> Mapping[Pair, Sequence[Observed]]:
        """Runs the original, unless `reference` holds all that is needed, and then the quantized model."""
        pairs, opaque = matching.pairs, matching.opaque
        watched = self._watched([pair.site for pair in pairs], opaque)
        if reference is not None and watched <= set(reference.watched):
            self._meter.show(_RUNNING, after.nbytes)
        else:
            self._meter.show(_RUNNING, self.before.nbytes + after.nbytes)
            reference = self._run_original(watched, self._budget.host)
        self.result.stand_ins += reference.fallbacks
        self.result.skipped += reference.skipped
        self.result.inputs = self.samples.kind
        if not reference.steps:
            return {}
        forcing = {pair.site.y: pair.output for pair in pairs if pair.output}
        forcing |= {each.original: each.output for each in opaque if each.original}
        if not watched or len(forcing) != len(pairs) + len(opaque):
            forcing = {}
        quantized = QuantizedModel(after, self.samples, matching, self._runs_on[0], self._executor, self.result)
        return quantized.run(reference.steps, forcing, decode, self._meter.counter(after))

    def _check_sites(
        self, matching: Matching, observed: Mapping[Pair, Sequence[Observed]], lacking: set[str], headroom: float
    ) -> dict[Pair, SiteResult]:
        """Runs the QMoE nodes alone, and then judges every site.

        Other nodes need no such run, since every token reaches all of their weights.
        """
        phase = Phase(self.progress, _SITES, len(matching.layers) + len(matching.pairs), "checks")
        probes = run_kernels(matching.layers, self._runs_on, lacking, self._executor, self.result, phase)
        self._executor.release()  # processes that share a GPU take turns, and the comparison would wait at every chunk
        evidence = Evidence(matching, probes, observed, self._runs_on[0], headroom)
        return check_sites(evidence, self._resources.device, self._budget, phase)

    def _conclude(self, sites: Iterable[SiteResult], layers: Sequence[SiteResult]) -> None:
        result = self.result
        result.layers = [layer.check for layer in layers]
        # A site's own fault explains the whole model's, so it comes first.
        result.failures = [failure for site in sites for failure in site.failures] + result.failures
        result.stand_ins = list(dict.fromkeys(result.stand_ins))
        result.skipped = list(dict.fromkeys(result.skipped))
        if result.failures:
            result.verdict = "failed"
        elif result.skipped:
            result.verdict = "partial"
        else:
            result.verdict = "passed"


def _advice(layers: Sequence[SiteResult]) -> Iterator[str]:
    """Points out the layers whose worst token is far off the others'."""
    usual = float(np.median([layer.worst_token for layer in layers] or [0]))
    for layer in layers:
        if layer.worst_token > max(_STANDS_OUT * usual, 1):
            index = layer.check.index
            yield (
                f"layer {index} stands out: its worst token's error is {layer.worst_token / (usual or 1):.0f} times "
                f"the usual; try --layer-format {index}=int8, or --calibration auto"
            )
