"""The validator's steps in order."""

from __future__ import annotations

import functools
import itertools
import queue
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from onnx_qmoe.files.load import Loaded
from onnx_qmoe.files.metadata import recorded_options
from onnx_qmoe.ops.qmoe.node import QmoeNode, qmoe_nodes, read_qmoe
from onnx_qmoe.ops.qmoe.stand_ins import host_has_kernel
from onnx_qmoe.ops.site import QuantizedNode, Replacement, Site
from onnx_qmoe.planning.candidates import Survey
from onnx_qmoe.planning.memory import Memory
from onnx_qmoe.progress import Phase, ProgressCallback
from onnx_qmoe.quantization.device import Device
from onnx_qmoe.report.records import Failure, Validation
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.nodes import describe, remembering
from onnx_qmoe.runtime.client import Runtime, RuntimeFailure
from onnx_qmoe.runtime.cutting import reachable_graphs
from onnx_qmoe.runtime.room import Room, TooLarge
from onnx_qmoe.runtime.segments import Executor
from onnx_qmoe.targets import HOST
from onnx_qmoe.targets.target import Provider
from onnx_qmoe.validation.decoding import DecodingPool
from onnx_qmoe.validation.kept import check_kept
from onnx_qmoe.validation.kernel import KernelProbe, run_alone, why_unsupported
from onnx_qmoe.validation.needs import uncut_bytes, validation_needs
from onnx_qmoe.validation.original import Reference, run_original
from onnx_qmoe.validation.pairing import Namesakes, Opaque, Pair, pair_layers, pair_others
from onnx_qmoe.validation.providers import claimed_providers, usable_providers
from onnx_qmoe.validation.quantized import Observed, QuantizedModel
from onnx_qmoe.validation.samples import Samples
from onnx_qmoe.validation.sites import SiteChecker, SiteResult
from onnx_qmoe.validation.weights import HEADROOM, HEADROOM_WITH_FEEDBACK

_STANDS_OUT = 50  # times the median layer's worst token
_KERNELS, _RUNNING, _WEIGHTS = "validating: kernels", "validating: running both models", "validating: weights"
PHASES = ((_KERNELS, 0.15), (_RUNNING, 0.6), (_WEIGHTS, 0.4))  # and how long each takes, beside quantizing


class Validator:
    """Checks one model against `before`, which it leaves as it is."""

    def __init__(
        self,
        samples: Samples,
        memory: Memory,
        device: Device,
        runtime: Runtime,
        scratch: Path,
        progress: ProgressCallback | None,
    ) -> None:
        self.before, self.survey, self.samples = samples.loaded, samples.survey, samples
        self.memory, self.device, self.runtime, self.progress = memory, device, runtime, progress
        self.result = Validation()
        self.beyond_float16: set[int] = set()
        self._executor = Executor(runtime, Room(0), scratch)
        self._background = ThreadPoolExecutor(1)
        self._reference: Future[Reference] | None = None
        self._runs_on: list[Provider] = []
        self._leeway = 0.0  # how far known differences outside the sites may move a result
        self._running: Phase | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._reference is not None and not self._reference.done():
            self._executor.interrupt()
        self._background.shutdown()
        self._executor.release()

    def begin(self, replacements: Sequence[Replacement]) -> None:
        """A provider with memory of its own can run the original while the replacements are being written."""
        self._prepare(replacements[0].target.providers, replacements)
        if self._runs_on[0].free_memory is not None:
            watched = self._watched([each.site for each in replacements], [])
            self._reference = self._background.submit(self._run_original, watched)

    def _prepare(self, claimed: Sequence[Provider], nodes: Sequence[Replacement | QuantizedNode]) -> None:
        self._runs_on, notes = usable_providers(self.runtime, claimed)
        self.result.provider = self._runs_on[0].name
        self.result.stand_ins += notes
        self._executor.room = self.memory.room(*validation_needs(self.samples, nodes, self._runs_on))

    def fail(self, check: Any, message: str, layer: int | None = None) -> None:
        self.result.failures.append(Failure(check, message, layer))

    def run(self, after: Loaded, provider: str | None = None) -> Validation:
        """Changes `after`, which must be a private copy."""
        Phase(self.progress, "validating: matching the models")
        with remembering(self.survey.memos):
            layers = self._pair_layers(self.before.model, self.survey, after.model)
            in_before = Namesakes(after.model, self.before.model)
            others, opaque = pair_others(after.model, in_before)
            self._leeway = check_kept(
                self.before.model, after.model, in_before, [*layers, *others], opaque, self.result
            )
        claimed = claimed_providers(after.model, layers, provider)
        if not self._runs_on:
            self._prepare(claimed, [pair.found for pair in (*layers, *others)])
        pairs = [pair for pair in (*layers, *others) if self._node_holds(pair, claimed)]
        if self._reference is not None:  # it has the runtime
            Phase(self.progress, "validating: running the original")
            self._reference.result()

        lacking = self._lacking_formats(pairs)
        probes = self._run_kernels(pairs, lacking)
        observed: Mapping[Pair, Sequence[Observed]] = {}
        if len(pairs) == self.result.qmoe_nodes + len(others):
            observed = self._run_models(after, pairs, opaque, decode=bool(lacking))
        self._executor.release()
        calibrated = bool(recorded_options(after.model).get("calibration"))
        return self._conclude(self._check_sites(pairs, probes, observed, calibrated), calibrated)

    def _pair_layers(self, before: ir.Model, survey: Survey, after: ir.Model) -> list[Pair]:
        sites = [layer.site for layer in survey.layers if layer.site]
        # From an earlier, partial rewrite, or the source of a repack.
        for index, node in enumerate(qmoe_nodes(before), len(survey.layers)):
            try:
                sites.append(read_qmoe(node).as_site(index))
            except Mismatch as mismatch:
                self.fail("node", f"the original's {describe(node)}: {mismatch.reason}")
        found = []
        for node in qmoe_nodes(after):
            self.result.qmoe_nodes += 1
            try:
                found.append(read_qmoe(node))
            except Mismatch as mismatch:
                self.fail("node", f"{describe(node)}: {mismatch.reason}", self.result.qmoe_nodes - 1)
        pairs = pair_layers(sites, found, Namesakes(before, after))
        refusal = next((layer.refusal for layer in survey.layers if layer.refusal), None)
        for each in found if len(found) == self.result.qmoe_nodes else ():
            if all(pair.found is not each for pair in pairs):
                why = f"; one of them is refused: {refusal.reason}" if refusal else ""
                self.fail("structure", f"{describe(each.node)} stands for none of the original's MoE layers{why}")
        return pairs

    def _node_holds(self, pair: Pair, claimed: Sequence[Provider]) -> bool:
        differences = list(pair.found.differences(pair.site))
        for fault in (*pair.found.silent_faults(claimed), *differences):
            self.result.failures.append(pair.failure("node", fault))
        return not differences

    def _lacking_formats(self, pairs: Sequence[Pair]) -> set[str]:
        """Those that this build of the runtime has no kernel for."""
        lacking, provider = set[str](), self._runs_on[0]
        for chosen in {pair.found.precision.format for pair in pairs}:
            if chosen.in_pypi_builds or chosen.name not in provider.formats:
                continue
            if why := why_unsupported(chosen, provider, self._executor):
                self.result.stand_ins.append(f"the installed ONNX Runtime cannot run {chosen.name}: {why}")
                lacking.add(chosen.name)
        return lacking

    def _run_kernels(self, pairs: Sequence[Pair], lacking: set[str]) -> dict[Pair, KernelProbe]:
        """For QMoE only: every token of a run reaches all of any other node's weights."""
        nodes = {pair: pair.found for pair in pairs if isinstance(pair.found, QmoeNode)}
        phase, idle = Phase(self.progress, _KERNELS, len(nodes), "layers"), queue.SimpleQueue[Runtime]()
        for runtime in self._executor.started:
            idle.put(runtime)

        def run(pair: Pair) -> KernelProbe:
            runtime = idle.get()
            try:
                return self._run_kernel(pair, nodes[pair], lacking, runtime)
            finally:
                idle.put(runtime)
                phase.advance()

        pool = ThreadPoolExecutor(len(self._executor.started))
        try:
            return dict(zip(nodes, pool.map(run, nodes), strict=True))
        finally:
            pool.shutdown(cancel_futures=True)

    def _run_kernel(self, pair: Pair, found: QmoeNode, lacking: set[str], runtime: Runtime) -> KernelProbe:
        probe, chosen = KernelProbe.covering(found), found.precision.format
        for provider in self._runs_on:
            if chosen.name in lacking or (provider in HOST.providers and not host_has_kernel(found)):
                continue
            try:
                probe.outputs[provider] = run_alone(found, probe, provider, self._executor, runtime)
            except TooLarge as failure:
                self.result.skipped.append(f"the QMoE kernel on {provider.label}: {failure}")
            except RuntimeFailure as failure:
                self.fail("kernel", f"it does not run on {provider.name}: {failure}", pair.layer)
                return probe
        if not probe.outputs:
            what = f"{chosen.name} with {found.activation}" if chosen.in_pypi_builds else chosen.name
            self.result.stand_ins.append(f"no QMoE kernel has checked {what}: only a float decode of the weights")
        return probe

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

    def _run_models(
        self, after: Loaded, pairs: Sequence[Pair], opaque: Sequence[Opaque], decode: bool
    ) -> Mapping[Pair, Sequence[Observed]]:
        watched = self._watched([pair.site for pair in pairs], opaque)
        reference = None if self._reference is None else self._reference.result()
        is_ready = reference is not None and watched <= set(reference.watched)
        self._running = Phase(self.progress, _RUNNING, after.nbytes + self.before.nbytes * (not is_ready), "B")
        if reference is None or not is_ready:
            reference = self._run_original(watched)
        self.result.stand_ins += reference.stand_ins
        self.result.skipped += reference.skipped
        self.result.inputs = self.samples.kind
        if not reference.steps:
            return {}
        guide = {pair.site.y: pair.output for pair in pairs if pair.output}
        guide |= {each.original: each.output for each in opaque if each.original}
        is_guided = bool(watched) and len(guide) == len(pairs) + len(opaque)
        quantized = QuantizedModel(after, self.samples, self._runs_on[0], self._executor, self.result, self._leeway)
        advance = functools.partial(self._advance, after.nbytes)
        quantized.run(reference.steps, pairs, opaque, guide if is_guided else None, decode, advance)
        return quantized.observed

    def _check_sites(
        self,
        pairs: Sequence[Pair],
        probes: Mapping[Pair, KernelProbe],
        observed: Mapping[Pair, Sequence[Observed]],
        calibrated: bool,
    ) -> dict[Pair, SiteResult]:
        phase, results, room = Phase(self.progress, _WEIGHTS, len(pairs), "sites"), {}, self._executor.room
        nbytes = min(room.host, room.gpu) if room.gpu and self.device.gpu is not None else room.host
        with DecodingPool(self.device, nbytes, uncut_bytes(pair.found for pair in pairs)) as pool:
            checkers = (SiteChecker(p, probes.get(p), observed.get(p, ()), self._runs_on[0], pool) for p in pairs)
            # Each is started before the last is judged, so the threads do not wait for that.
            for checker, _ in itertools.pairwise(itertools.chain(checkers, [None])):
                assert checker is not None
                results[checker.pair] = checker.finish(HEADROOM_WITH_FEEDBACK if calibrated else HEADROOM, self._leeway)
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
        self.beyond_float16 = {layer.check.index for layer in layers if layer.beyond_float16}
        usual = float(np.median([layer.worst_token for layer in layers] or [0]))
        standing_out = [layer for layer in layers if layer.worst_token > max(_STANDS_OUT * usual, 1)]
        for layer in standing_out if not result.failures and not calibrated else ():
            index = layer.check.index
            result.advice.append(
                f"layer {index} stands out: its worst token's error is {layer.worst_token / (usual or 1):.0f} times "
                f"the usual; try --layer-format {index}=int8, or --calibration auto"
            )
        return result
