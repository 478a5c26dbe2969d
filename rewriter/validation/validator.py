"""The validator's steps in order."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_qmoe.files.load import Loaded
from onnx_qmoe.files.metadata import recorded_options
from onnx_qmoe.ops.qmoe.node import QmoeNode, qmoe_nodes, read_qmoe
from onnx_qmoe.ops.qmoe.stand_ins import host_has_kernel
from onnx_qmoe.planning.candidates import Survey
from onnx_qmoe.progress import Phase, ProgressCallback
from onnx_qmoe.report.records import Failure, Validation
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.nodes import describe, remembering
from onnx_qmoe.runtime.client import Feeds, Runtime, RuntimeFailure
from onnx_qmoe.runtime.models import why_unusable
from onnx_qmoe.targets import HOST
from onnx_qmoe.targets.target import Provider
from onnx_qmoe.validation.kept import check_kept
from onnx_qmoe.validation.kernel import KernelProbe, run_alone
from onnx_qmoe.validation.pairing import Namesakes, Pair, pair_layers, pair_others
from onnx_qmoe.validation.providers import claimed_providers
from onnx_qmoe.validation.sites import SiteChecker, SiteResult
from onnx_qmoe.validation.weights import HEADROOM, HEADROOM_WITH_FEEDBACK
from onnx_qmoe.validation.whole import WholeModel

_STANDS_OUT = 50  # times the median layer's worst token


class Validator:
    """Changes the two loaded models, which must be private copies."""

    def __init__(self, runtime: Runtime, scratch: Path, progress: ProgressCallback | None) -> None:
        self.runtime, self.scratch, self.progress = runtime, scratch, progress
        self.result = Validation()
        self.beyond_float16: set[int] = set()
        self._runs_on: list[Provider] = []
        self._lacking: set[str] = set()  # formats that this runtime has no kernel for

    def fail(self, check: Any, message: str, layer: int | None = None) -> None:
        self.result.failures.append(Failure(check, message, layer))

    def run(
        self, before: Loaded, survey: Survey, after: Loaded, feeds: Feeds | None, provider: str | None = None
    ) -> Validation:
        Phase(self.progress, "validating: matching the models")
        with remembering(survey.memos):
            layers = self._pair_layers(before.model, survey, after.model)
            in_before = Namesakes(after.model, before.model)
            others, opaque = pair_others(after.model, in_before)
            leeway = check_kept(before.model, after.model, in_before, [*layers, *others], opaque, self.result)
        claimed = claimed_providers(after.model, layers, provider)
        self._choose_providers(claimed)
        pairs = [pair for pair in (*layers, *others) if self._node_holds(pair, claimed)]

        phase = Phase(self.progress, "validating: kernels", len(pairs), "sites")
        probes = {}
        for pair in pairs:
            if isinstance(pair.found, QmoeNode):  # every token of a run reaches all of any other node's weights
                probes[pair] = self._run_kernels(pair, pair.found)
            phase.advance()

        Phase(self.progress, "validating: running both models")
        whole = WholeModel(before, after, self.runtime, self.scratch, self.result, decode=bool(self._lacking))
        if len(pairs) == self.result.qmoe_nodes + len(others):
            whole.run(pairs, opaque, feeds, leeway)
        self.runtime.close()

        phase, results = Phase(self.progress, "validating: weights", len(pairs), "sites"), {}
        calibrated = bool(recorded_options(after.model).get("calibration"))
        for pair in pairs:
            checker = SiteChecker(pair, probes.get(pair), whole.observed[pair], self._runs_on[0])
            results[pair] = checker.run(HEADROOM_WITH_FEEDBACK if calibrated else HEADROOM, leeway)
            phase.advance()
        return self._conclude(results, calibrated)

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

    def _choose_providers(self, claimed: Sequence[Provider]) -> None:
        for provider in claimed:
            if provider not in HOST.providers and (obstacle := why_unusable(self.runtime, provider)):
                self.result.stand_ins.append(f"nothing ran on {provider.label}: {obstacle}")
            else:
                self._runs_on.append(provider)
        self._runs_on = self._runs_on or list(HOST.providers)
        self.result.provider = self._runs_on[0].name

    def _node_holds(self, pair: Pair, claimed: Sequence[Provider]) -> bool:
        differences = list(pair.found.differences(pair.site))
        for fault in (*pair.found.silent_faults(claimed), *differences):
            self.result.failures.append(pair.failure("node", fault))
        return not differences

    def _run_kernels(self, pair: Pair, found: QmoeNode) -> KernelProbe:
        probe, chosen = KernelProbe.covering(found), found.precision.format
        for provider in self._runs_on:
            if chosen.name in self._lacking or (provider in HOST.providers and not host_has_kernel(found)):
                continue
            scratch = Path(tempfile.mkdtemp(dir=self.scratch))
            try:
                probe.outputs[provider] = run_alone(found, probe, provider, self.runtime, scratch)
            except RuntimeFailure as failure:
                if chosen.in_pypi_builds:
                    self.fail("kernel", f"it does not run on {provider.name}: {failure}", pair.layer)
                    return probe
                self._lacking.add(chosen.name)
                self.result.stand_ins.append(f"the installed ONNX Runtime cannot run {chosen.name}: {failure}")
            self.runtime.close()
            shutil.rmtree(scratch, ignore_errors=True)
        if not probe.outputs:
            what = f"{chosen.name} with {found.activation}" if chosen.in_pypi_builds else chosen.name
            self.result.stand_ins.append(f"no QMoE kernel has checked {what}: only a float decode of the weights")
        return probe

    def _conclude(self, results: dict[Pair, SiteResult], calibrated: bool) -> Validation:
        layers = [each for pair, each in results.items() if pair.layer is not None]
        result = self.result
        result.layers = [layer.check for layer in layers]
        # A site's own fault explains the whole model's, so it comes first.
        result.failures = [failure for each in results.values() for failure in each.failures] + result.failures
        result.stand_ins = list(dict.fromkeys(result.stand_ins))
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
