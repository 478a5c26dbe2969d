"""The validator's steps in order, and `onnx_qmoe.validate`."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx_ir as ir
from threadpoolctl import threadpool_limits

from onnx_qmoe.command import Command
from onnx_qmoe.errors import RefusedError, UsageError
from onnx_qmoe.files.folders import only_model
from onnx_qmoe.files.load import Loaded, ModelLike, load
from onnx_qmoe.options import FeedMap, PathLike
from onnx_qmoe.progress import Phase, ProgressCallback
from onnx_qmoe.qmoe.formats import PROVIDERS
from onnx_qmoe.qmoe.node import QmoeNode, qmoe_nodes, read_node
from onnx_qmoe.report import Failure, Report, Validation
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.nodes import describe, remembering
from onnx_qmoe.rules.moe.layer import Refusal
from onnx_qmoe.runtime import standins
from onnx_qmoe.runtime.client import Feeds, RuntimeFailure
from onnx_qmoe.runtime.feeds import FeedMaker, read_npz
from onnx_qmoe.runtime.models import why_no_cuda
from onnx_qmoe.settings import report_path
from onnx_qmoe.splice import recorded_options
from onnx_qmoe.survey import Entry, survey
from onnx_qmoe.validation import dense, kernel, nodes
from onnx_qmoe.validation.kernel import KernelProbe
from onnx_qmoe.validation.layers import LayerChecker, LayerResult
from onnx_qmoe.validation.pairing import Namesakes, Pair, pair_dense, pair_layers
from onnx_qmoe.validation.providers import providers_for
from onnx_qmoe.validation.weights import HEADROOM, HEADROOM_WITH_FEEDBACK
from onnx_qmoe.validation.whole import WholeModel

_STANDS_OUT = 50  # times the median layer's worst token


def validate(
    before: ModelLike,
    after: ModelLike,
    *,
    inputs: PathLike | FeedMap | None = None,
    provider: Literal["cuda", "cpu"] | None = None,
    report: PathLike | None = None,
    progress: ProgressCallback | None = None,
) -> Report:
    """Check a QMoE model, from any tool, against the float model that it was made from.

    A fault is an answer, not an exception: read `Report.ok` and `Report.validation`.
    """
    if provider not in (None, "cuda", "cpu"):
        raise UsageError(f"--provider must be cuda or cpu, not '{provider}'")
    with Command("validate", before, report_path(report), progress, raises=False) as command:
        original, quantized = (command.load(only_model(source)) for source in (before, after))
        command.report.output = None if quantized.path is None else str(quantized.path)
        command.report.bytes_before, command.report.bytes_after = original.nbytes, quantized.nbytes
        if not qmoe_nodes(quantized.model):
            raise RefusedError("AFTER has no QMoE node; give the float model first and the quantized one second")
        with tempfile.TemporaryDirectory(prefix="onnx-qmoe-") as scratch:
            feeds = given_feeds(inputs, original)
            command.conclude(Validator(command, Path(scratch)).run(original, quantized, feeds, provider))
    return command.report


def given_feeds(inputs: Any, loaded: Loaded) -> Feeds | None:
    if inputs is None:
        return None
    maker = FeedMaker(loaded.model, loaded.path and loaded.path.parent)
    if isinstance(inputs, Mapping):
        return maker.complete(inputs, "inputs")
    return maker.complete(read_npz(inputs), os.fspath(inputs))


class Validator:
    """Changes the two loaded models, which must be private copies."""

    def __init__(self, command: Command, scratch: Path) -> None:
        self.command, self.runtime, self.scratch = command, command.runtime, scratch
        self.result = Validation()
        self.beyond_float16: set[int] = set()
        self._runs_on: list[str] = []
        self._lacking: set[str] = set()  # formats that this runtime has no kernel for

    def fail(self, check: Any, message: str, layer: int | None = None) -> None:
        self.result.failures.append(Failure(check, message, layer))

    def run_files(self, before: ModelLike, after: Path, feeds: Feeds | None) -> Validation:
        return self.run(load(before), load(after), feeds, None)

    def run(self, before: Loaded, after: Loaded, feeds: Feeds | None, provider: str | None) -> Validation:
        result, progress = self.result, self.command.progress
        Phase(progress, "validating: matching the models")
        with remembering():
            pairs = self._pairs(before.model, after.model)
            others, unknown = pair_dense(after.model, Namesakes(after.model, before.model))
            matrices = {each.node: dense.original_matrix(each) for each in others}
        claimed = self._claimed_providers(after.model, pairs, provider)
        self._choose_providers(claimed)
        pairs = [pair for pair in pairs if self._node_holds(pair, claimed)]

        phase = Phase(progress, "validating: kernels", len(pairs), "layers")
        probes, outputs = {}, {}
        for pair in pairs:
            probe = probes[pair.entry.index] = KernelProbe.covering(pair.found)
            outputs[pair.entry.index] = self._run_kernels(pair, probe)
            phase.advance()

        Phase(progress, "validating: running both models")
        whole = WholeModel(before, after, self.runtime, self.scratch, result)
        whole.decode = bool(self._lacking)
        if len(pairs) == result.qmoe_nodes:
            whole.run(pairs, others, not unknown, feeds)
        self.runtime.close()

        phase, layers = Phase(progress, "validating: weights", len(pairs), "layers"), []
        options = recorded_options(after.model)
        headroom = HEADROOM_WITH_FEEDBACK if options.get("calibration") else HEADROOM
        with threadpool_limits(1):  # the experts run side by side instead
            for pair in pairs:
                index = pair.entry.index
                layers.append(
                    LayerChecker(pair, probes[index], whole.observed[index], headroom).run(
                        outputs[index], result.provider
                    )
                )
                phase.advance()
        faults = [dense.weight_fault(node, matrix) for node, matrix in matrices.items() if matrix is not None]
        faults += [dense.output_fault(node, error) for node, error in whole.dense_errors.items()]
        for fault in filter(None, faults):
            self.fail("quantization", fault)
        return self._conclude(layers, calibrated=bool(options.get("calibration")))

    def _pairs(self, before: ir.Model, after: ir.Model) -> list[Pair]:
        entries = survey(before, self.command.prover).entries
        for node in qmoe_nodes(before):  # from an earlier, partial rewrite, or the source of a repack
            try:
                entries.append(Entry(len(entries), read_node(node).as_layer()))
            except Mismatch as mismatch:
                self.fail("node", f"the original's {describe(node)}: {mismatch.reason}")
        found = []
        for node in qmoe_nodes(after):
            self.result.qmoe_nodes += 1
            try:
                found.append(read_node(node))
            except Mismatch as mismatch:
                self.fail("node", f"{describe(node)}: {mismatch.reason}", self.result.qmoe_nodes - 1)
        pairs = pair_layers(entries, found, Namesakes(before, after))
        refusal = next((entry.finding for entry in entries if isinstance(entry.finding, Refusal)), None)
        for each in found if len(found) == self.result.qmoe_nodes else ():
            if all(pair.found is not each for pair in pairs):
                why = f"; one of them is refused: {refusal.reason}" if refusal else ""
                self.fail("structure", f"{describe(each.node)} stands for none of the original's MoE layers{why}")
        return pairs

    def _claimed_providers(self, after: ir.Model, pairs: list[Pair], provider: str | None) -> tuple[str, ...]:
        """Where the model is meant to run: as the user says, as its metadata says, or as its nodes suggest."""
        recorded = PROVIDERS.get(str(recorded_options(after).get("target")))
        claimed: tuple[str, ...] = (provider,) if provider else recorded or providers_for(pairs)
        for pair in pairs:
            if pair.found.layout_is_unmarked and "cuda" in claimed:
                pair.found = pair.found.with_layout("sm80")
                pair.found.node.attributes["weights_prepacked"] = ir.AttrInt64("weights_prepacked", 1)  # for its twin
        return claimed

    def _choose_providers(self, claimed: tuple[str, ...]) -> None:
        obstacle = why_no_cuda(self.runtime) if "cuda" in claimed else None
        self._runs_on = ["cpu"] if obstacle else list(claimed)
        self.result.provider = self._runs_on[0]
        if obstacle:
            self.result.stand_ins.append(f"nothing ran on CUDA: {obstacle}")

    def _node_holds(self, pair: Pair, claimed: tuple[str, ...]) -> bool:
        for fault in nodes.silent_faults(pair.found, claimed):
            self.fail("node", fault, pair.entry.index)
        differences = list(nodes.differences(pair.found, pair.layer))
        for difference in differences:
            self.fail("node", difference, pair.entry.index)
        return not differences

    def _run_kernels(self, pair: Pair, probe: KernelProbe) -> dict[str, np.ndarray]:
        found, outputs = pair.found, {}
        for provider in self._runs_on:
            if found.format.name in self._lacking or (provider == "cpu" and not standins.cpu_has_kernel(found)):
                continue
            scratch = Path(tempfile.mkdtemp(dir=self.scratch))
            try:
                outputs[provider] = kernel.run_alone(found, probe, provider, self.runtime, scratch)
            except RuntimeFailure as failure:
                if found.format.in_pypi_builds:
                    self.fail("kernel", f"it does not run on {provider}: {failure}", pair.entry.index)
                    return {}
                self._lacking.add(found.format.name)
                self.result.stand_ins.append(f"the installed ONNX Runtime cannot run {found.format.name}: {failure}")
            self.runtime.close()
            shutil.rmtree(scratch, ignore_errors=True)
        if not outputs:
            self.result.stand_ins.append(
                f"no QMoE kernel has checked {_what(found)}: only a float decode of the weights"
            )
        return outputs

    def _conclude(self, layers: list[LayerResult], calibrated: bool) -> Validation:
        result = self.result
        result.layers = [layer.check for layer in layers]
        # A layer's own fault explains the whole model's, so it comes first.
        result.failures = [failure for layer in layers for failure in layer.failures] + result.failures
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


def _what(found: QmoeNode) -> str:
    return f"{found.format.name} with {found.activation}" if found.format.in_pypi_builds else found.format.name
