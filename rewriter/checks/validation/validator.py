"""The validator's steps in order."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Self

import numpy as np
import onnx_ir as ir

from onnx_qmoe.checks.validation.dequantizing import DecodingPool
from onnx_qmoe.checks.validation.kernel import KernelProbe
from onnx_qmoe.checks.validation.kernel_runs import lacking_formats, run_kernels
from onnx_qmoe.checks.validation.matching import Matching, match_models
from onnx_qmoe.checks.validation.original import Reference, run_original
from onnx_qmoe.checks.validation.pairing import Opaque, Pair
from onnx_qmoe.checks.validation.quantized import Observed, QuantizedModel
from onnx_qmoe.checks.validation.sites import SiteChecker, SiteResult
from onnx_qmoe.checks.validation.weights import HEADROOM, HEADROOM_WITH_FEEDBACK
from onnx_qmoe.execution.cutting import reachable_graphs
from onnx_qmoe.execution.memory import MemoryBudget, MemoryEstimate, Resources, estimate_run, uncut_bytes
from onnx_qmoe.execution.placement import usable_providers, with_fallbacks
from onnx_qmoe.execution.samples import ShortSamples
from onnx_qmoe.execution.segments import Executor
from onnx_qmoe.io.load import Loaded
from onnx_qmoe.io.metadata import recorded_options
from onnx_qmoe.ops.site import QuantizedNode, Replacement, Site
from onnx_qmoe.options import FeedMap, PathLike
from onnx_qmoe.planning.candidates import Analysis
from onnx_qmoe.progress import Phase
from onnx_qmoe.report.records import Validation
from onnx_qmoe.targets.target import Provider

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
    samples: ShortSamples, nodes: Sequence[Replacement | QuantizedNode], providers: Sequence[Provider]
) -> list[MemoryEstimate]:
    """Estimates the memory for the original's run and for each provider's, before any weight is read."""
    estimates = [estimate_run(samples.loaded.model, providers[0], samples.activations, host=uncut_bytes(nodes))]
    for provider in providers:
        heaviest = max((_node_bytes(node, provider) for node in nodes), default=0)
        estimates.append(MemoryEstimate(0, provider, heaviest, samples.activations))
    return estimates


def _node_bytes(node: Replacement | QuantizedNode, provider: Provider) -> float:
    has_kernel = with_fallbacks(provider)[-1].runs(node.precision)
    if provider.free_memory is None and not has_kernel:  # it runs as a float32 decode
        return 8 * node.experts * sum(math.prod(each.shape) for each in node.projections)
    return 3 * sum(each.scheme.nbytes(node.experts, each.shape) for each in node.projections)


class Validator:
    """Checks one model against its original, which it leaves as it is."""

    def __init__(self, original: Original, resources: Resources) -> None:
        self.before, self.analysis, self.samples = original.samples.loaded, original.analysis, original.samples
        self._resources, self.progress = resources, resources.progress
        self.result = Validation()
        self._executor = Executor(resources.runtime, MemoryBudget(0), resources.scratch)
        self._background = ThreadPoolExecutor(1)
        self._reference: Future[Reference] | None = None
        self._runs_on: list[Provider] = []
        self._running: Phase | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._reference is not None and not self._reference.done():
            self._executor.interrupt()
        self._background.shutdown()
        self._executor.release()

    def begin(self, replacements: Sequence[Replacement]) -> None:
        """Starts to run the original while the replacements are being written, if the provider has its own memory."""
        self._prepare(replacements[0].target.providers, replacements)
        if self._runs_on[0].free_memory is not None:
            watched = self._watched([each.site for each in replacements], [])
            self._reference = self._background.submit(self._run_original, watched)

    def _prepare(self, declared: Sequence[Provider], nodes: Sequence[Replacement | QuantizedNode]) -> None:
        self._runs_on, notes = usable_providers(self._resources.runtime, declared)
        self.result.provider = self._runs_on[0].name
        self.result.stand_ins += notes
        self._executor.budget = self._resources.memory.budget(*estimate_validation(self.samples, nodes, self._runs_on))

    def run(self, after: Loaded, provider: str | None = None) -> Validated:
        """Runs every check. It changes `after`, which must be a private copy."""
        Phase(self.progress, "validating: matching the models")
        matching = match_models(self.before.model, self.analysis, after.model, provider, self.result)
        if not self._runs_on:
            self._prepare(matching.providers, [pair.found for pair in matching.pairs])
        if self._reference is not None:  # it has the runtime
            Phase(self.progress, "validating: running the original")
            self._reference.result()
        formats = {pair.found.precision.format for pair in matching.pairs}
        lacking = lacking_formats(formats, self._runs_on[0], self._executor, self.result)
        observed: Mapping[Pair, Sequence[Observed]] = {}
        if matching.is_complete:
            observed = self._run_models(after, matching, decode=bool(lacking))
        calibrated = bool(recorded_options(after.model).get("calibration"))
        sites = self._check_sites(matching, observed, lacking, HEADROOM_WITH_FEEDBACK if calibrated else HEADROOM)
        too_narrow = {
            each.check.index for pair, each in sites.items() if pair.layer is not None and each.beyond_float16
        }
        return Validated(self._conclude(sites, calibrated), too_narrow)

    def _watched(self, sites: Sequence[Site], opaque: Sequence[Opaque]) -> set[ir.Value]:
        """Empty unless every replaced value can be seen, and so put into the quantized model."""
        replaced = [*(site.y for site in sites), *(each.original for each in opaque)]
        reachable = reachable_graphs(self.before.model)
        if not all(value is not None and value.graph in reachable for value in replaced):
            return set()
        return {*filter(None, replaced), *(value for site in sites for value in site.watched)}

    def _advance(self, nbytes: int, share: float) -> None:
        if self._running is not None and int(nbytes * share):
            self._running.advance(int(nbytes * share))

    def _run_original(self, watched: set[ir.Value]) -> Reference:
        advance = functools.partial(self._advance, self.before.nbytes)
        return run_original(self.samples, watched, self._runs_on[0], self._executor, advance)

    def _run_models(self, after: Loaded, matching: Matching, decode: bool) -> Mapping[Pair, Sequence[Observed]]:
        pairs, opaque = matching.pairs, matching.opaque
        watched = self._watched([pair.site for pair in pairs], opaque)
        reference = None if self._reference is None else self._reference.result()
        is_ready = reference is not None and watched <= set(reference.watched)
        self._running = Phase(self.progress, _RUNNING, after.nbytes + self.before.nbytes * (not is_ready), "B")
        if reference is None or not is_ready:
            reference = self._run_original(watched)
        self.result.stand_ins += reference.fallbacks
        self.result.skipped += reference.skipped
        self.result.inputs = self.samples.kind
        if not reference.steps:
            return {}
        guide = {pair.site.y: pair.output for pair in pairs if pair.output}
        guide |= {each.original: each.output for each in opaque if each.original}
        is_guided = bool(watched) and len(guide) == len(pairs) + len(opaque)
        quantized = QuantizedModel(after, self.samples, matching, self._runs_on[0], self._executor, self.result)
        advance = functools.partial(self._advance, after.nbytes)
        return quantized.run(reference.steps, guide if is_guided else None, decode, advance)

    def _check_sites(
        self, matching: Matching, observed: Mapping[Pair, Sequence[Observed]], lacking: set[str], headroom: float
    ) -> dict[Pair, SiteResult]:
        """Only QMoE nodes run alone: every token of a run reaches all of any other node's weights."""
        nodes = [pair.found for pair in matching.layers]
        probes = {found: KernelProbe.covering(found) for found in nodes}
        phase, results = Phase(self.progress, _SITES, len(nodes) + len(matching.pairs), "checks"), {}
        run_kernels(probes, self._runs_on, lacking, self._executor, self.result, phase)
        self._executor.release()  # processes that share a GPU take turns, and the comparison would wait at every chunk
        with DecodingPool(
            self._resources.device, self._executor.budget, uncut_bytes(pair.found for pair in matching.pairs)
        ) as pool:
            probe_of: dict[QuantizedNode, KernelProbe] = dict(probes.items())
            checkers = (
                SiteChecker(pair, probe_of.get(pair.found), observed.get(pair, ()), self._runs_on[0], pool)
                for pair in matching.pairs
            )
            for checker in _one_ahead(checkers):
                results[checker.pair] = checker.finish(headroom, matching)
                phase.advance()
        return results

    def _conclude(self, results: dict[Pair, SiteResult], calibrated: bool) -> Validation:
        layers = [each for pair, each in results.items() if pair.layer is not None]
        result = self.result
        result.layers = [layer.check for layer in layers]
        # A site's own fault explains the whole model's, so it comes first.
        result.failures = [failure for each in results.values() for failure in each.failures] + result.failures
        result.stand_ins = list(dict.fromkeys(result.stand_ins))
        result.skipped = list(dict.fromkeys(result.skipped))
        result.verdict = "failed" if result.failures else "partial" if result.skipped else "passed"
        usual = float(np.median([layer.worst_token for layer in layers] or [0]))
        standing_out = [layer for layer in layers if layer.worst_token > max(_STANDS_OUT * usual, 1)]
        for layer in standing_out if not result.failures and not calibrated else ():
            index = layer.check.index
            result.advice.append(
                f"layer {index} stands out: its worst token's error is {layer.worst_token / (usual or 1):.0f} times "
                f"the usual; try --layer-format {index}=int8, or --calibration auto"
            )
        return result


def _one_ahead(checkers: Iterator[SiteChecker]) -> Iterator[SiteChecker]:
    """Starts the next before giving one, so the threads do not wait while it is judged."""
    current = next(checkers, None)
    while current is not None:
        following = next(checkers, None)
        yield current
        current = following
