"""Compares a traced graph with transformers: a tiny model step by step, and each kind of layer on the real weights."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnx_qmoe.checks.smoke import SmokeTest, plain_logits, step_errors
from onnx_qmoe.editing.copying import ModelCopy, live_nodes, remove_made_dead
from onnx_qmoe.execution.feeds import FeedMaker
from onnx_qmoe.execution.metrics import row_norms, token_errors
from onnx_qmoe.execution.runtime import Runtime
from onnx_qmoe.execution.segments import Executor, Run
from onnx_qmoe.exporting.float_model import boundary_nodes, fused
from onnx_qmoe.exporting.graph import IMAGE_GRID, LOGITS, PIXELS, Image, Reference, TracedDecoder
from onnx_qmoe.genai.config import GenaiConfig
from onnx_qmoe.genai.package import Genai
from onnx_qmoe.genai.tokenizer import Prompt
from onnx_qmoe.ops.qmoe.fallbacks import adapt
from onnx_qmoe.report.summary import percent
from onnx_qmoe.rules.graph.nodes import operand
from onnx_qmoe.targets import plain_target
from onnx_qmoe.targets.target import Export, Provider, Target

_CHUNKS = (7, 6)  # of the tiny model's prompt; the other tokens follow one by one
_TOLERANCES = {"float32": 1e-3, "float16": 0.02, "bfloat16": 0.08}
_SHARE = 0.75  # of the tokens must agree: rounding may tip a router for the others


def tiny_model_fault(folder: Path, expected: Reference, runtime: Runtime, scratch: Path) -> str | None:
    """Says what the folder of a tiny float32 model gets wrong, in ONNX Runtime or in onnxruntime-genai."""
    config, [host] = GenaiConfig(folder), plain_target().providers
    tokens = expected.tokens[: config.model["context_length"]]
    ends = [*itertools.accumulate(_CHUNKS), *range(sum(_CHUNKS) + 1, len(tokens) + 1)]
    steps = [tokens[start:end] for start, end in itertools.pairwise([0, *ends])]
    logits = plain_logits(runtime, config, host, steps)
    errors = np.array(step_errors(logits, [expected.logits[end - 1] for end in ends]))
    if not errors.max() <= _TOLERANCES["float32"]:
        first = ends[int(np.argmin(errors <= _TOLERANCES["float32"]))]
        return f"on a tiny model, the graph's logits are up to {percent(errors.max())} off, from token {first} on"
    with Genai(scratch) as genai:
        if genai.obstacle:
            return None
        result = SmokeTest(genai, runtime).run(config, host, Prompt(None, list(tokens[: _CHUNKS[0]])))
    if result.verdict != "agrees":
        return f"onnxruntime-genai cannot serve a tiny model of it ({result.reason})"
    return None


def vision_fault(tower: ir.Model, image: Image, how: Export, provider: Provider, executor: Executor) -> str | None:
    model = ModelCopy(tower, {}).model
    adapt(model, provider)
    run = Run({PIXELS: image.pixels, IMAGE_GRID: image.grid}, model.graph.outputs)
    executor.run(model, provider, [run])
    error = float(token_errors(np.asarray(run.values[model.graph.outputs[0]], np.float32), image.features).max())
    if not error <= 2 * _TOLERANCES[how.dtype]:  # it is not cut into layers
        return f"on its own weights, the graph of the vision tower is {percent(error)} off"
    return None


class LayerCheck:
    """One part of each kind, cut out of the graph so that it starts from the hidden states that transformers had."""

    def __init__(self, traced: TracedDecoder, how: Export, target: Target, provider: Provider) -> None:
        self._how, self._provider = how, provider
        self.model = model = traced.graph.model()
        self._labels = [*(boundary.label for boundary in traced.boundaries), "the head"]
        kinds = [boundary.kind for boundary in traced.boundaries]
        were_live, nodes = live_nodes(model), boundary_nodes(model, traced)
        logits = model.graph.outputs[0]
        model.graph.outputs.clear()
        for index, node in enumerate(nodes):
            passed = node.outputs[0]
            given = ir.Value(name=f"given{index}", type=passed.type, shape=passed.shape)
            model.graph.inputs.append(given)
            passed.replace_all_uses_with(given)
            passed.name = f"computed{index}"
            if kinds.index(kinds[index]) == index and not operand(node, 0).is_graph_input():
                model.graph.outputs.append(passed)
        model.graph.outputs.append(logits)
        remove_made_dead(model, were_live)
        adapt(fused(model, (), target), provider)

    def fault(self, expected: Reference, executor: Executor) -> str | None:
        given = {f"given{index}": states for index, states in enumerate(expected.boundaries)}
        run = Run(FeedMaker(self.model, None).make(np.array([expected.tokens]), given=given), self.model.graph.outputs)
        executor.run(self.model, self._provider, [run])
        got = {value.name: np.asarray(array, np.float32) for value, array in run.values.items()}
        for index, error in self._errors(got, [*expected.boundaries, expected.logits]).items():
            if not error <= _TOLERANCES[self._how.attention_dtype]:
                return f"on its own weights, the graph of {self._labels[index]} is {percent(error)} off"
        return None

    def _errors(self, got: Mapping[str | None, np.ndarray], expected: Sequence[np.ndarray]) -> dict[int, float]:
        """A layer's error is relative to what it adds to its input, which is often far smaller than that."""
        errors, count = {}, expected[-1].shape[0]
        for index, wanted in enumerate(expected):
            name = LOGITS if index == len(expected) - 1 else f"computed{index}"
            if name not in got:
                continue
            sizes = row_norms(wanted.reshape(count, -1))
            if index and expected[index - 1].shape == wanted.shape:
                # The sum is rounded too, which a share of its size allows for.
                sizes = np.minimum(sizes, row_norms((wanted - expected[index - 1]).reshape(count, -1)) + sizes / 10)
            lost = row_norms(got[name].reshape(count, -1) - wanted.reshape(count, -1))
            errors[index] = float(np.quantile(lost / np.maximum(sizes, 1e-30), _SHARE))
        return errors
