"""`--kv-cache`: a scale for each channel of the keys and values, from what the written model puts in its caches."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnx_qmoe.calibration import data
from onnx_qmoe.errors import InputError, ValidationError
from onnx_qmoe.execution.comparison import Comparison
from onnx_qmoe.execution.decoding import two_steps
from onnx_qmoe.execution.feeds import CannotMakeInput, FeedMaker
from onnx_qmoe.execution.memory import Resources, estimate_run
from onnx_qmoe.execution.placement import first_that_runs, usable_providers
from onnx_qmoe.execution.runtime import Feeds, RuntimeFailure
from onnx_qmoe.execution.segments import Caches, Executor, Run
from onnx_qmoe.io.load import load
from onnx_qmoe.ops.kv_cache import BITS, cached_attention, presents_of, quantize_caches
from onnx_qmoe.ops.qmoe.fallbacks import adapt
from onnx_qmoe.planning.plan import Plan
from onnx_qmoe.progress import Phase
from onnx_qmoe.quantization.writer import write_graph
from onnx_qmoe.report.records import OutputCheck, Report
from onnx_qmoe.rules.graph.nodes import attribute, optional_operand
from onnx_qmoe.rules.graph.shapes import width
from onnx_qmoe.targets.target import Provider

_RUNS = 8
_HEADROOM = {8: 1.25, 4: 0.8}  # times the largest value seen. With 16 steps, to clip a few costs less than wider ones.
_LARGEST_ERROR = 0.5  # of the median token's logits
_COSINES = 7  # their place among GroupQueryAttention's inputs

Scales = dict[str | None, np.ndarray]


def quantize_written_caches(plan: Plan, path: Path, resources: Resources, report: Report) -> None:
    """Changes a validated file, and raises if its attention then fails or is far off."""
    Phase(resources.progress, "calibrating: the caches")
    name, model = plan.settings.kv_cache or "", load(path).model
    provider = usable_providers(resources.runtime, plan.settings.target.providers)[0][0]
    adapt(model, provider)

    def in_float(batches: data.Batches) -> tuple[Scales, np.ndarray]:
        feeds = [each for number, each in enumerate(batches.feeds) if not data.is_held_out(number, len(batches.feeds))]
        scales = _scales(executor, model, provider, feeds[:: max(1, len(feeds) // _RUNS)][:_RUNS], BITS[name])
        return scales, _through_the_caches(executor, model, provider, batches.probe)

    budget = resources.memory.budget(estimate_run(model, provider))
    try:
        with Executor(resources.runtime, budget, resources.scratch) as executor:
            success = first_that_runs([provider], lambda: cache_batches(plan), lambda _: in_float)
            (scales, before), batches = success.result, success.attempt
            quantize_caches(model, name, scales)
            after = _through_the_caches(executor, model, provider, batches.probe)
    except (RuntimeFailure, CannotMakeInput) as failure:
        raise InputError(f"--kv-cache {name} does not run on {provider.label} with this model: {failure}") from None
    report.notes.append(_judged(Comparison([(after, before)], are_logits=True).check("caches", name), batches.origin))
    written = load(path)
    quantize_caches(written.model, name, scales)
    write_graph(written)


def cache_batches(plan: Plan) -> list[data.Batches]:
    """Reads the calibration set, or else our own text."""
    maker = FeedMaker(plan.loaded.model, plan.loaded.folder)
    settings = dataclasses.replace(plan.settings, calibration=plan.settings.calibration or "auto")
    most = data.Limits(settings.effort.most_tokens)
    attempts = data.load_batches(dataclasses.replace(plan, settings=settings), maker, most)
    if not attempts or maker.ids_name is None:
        raise InputError("--kv-cache takes its scales from text, so it needs a model of token ids with its tokenizer")
    return attempts


def _scales(executor: Executor, model: ir.Model, provider: Provider, feeds: Sequence[Feeds], bits: int) -> Scales:
    maker, nodes = FeedMaker(model, None), cached_attention(model)
    largest = {present: np.zeros(()) for node in nodes for present in presents_of(node)}

    def finish(run: Run) -> None:
        for value in largest:
            cache = maker.defined_part(value.name, run.values.pop(value), run.feeds)
            largest[value] = np.maximum(largest[value], np.abs(np.asarray(cache, np.float32)).max(axis=(0, 2)))

    runs = [Run(each, list(largest)) for each in feeds]
    executor.run(model, provider, runs, Caches(in_place=maker.in_place), finish=finish)
    for node in nodes:
        keys = presents_of(node)[0]
        largest[keys] = _at_any_position(node, largest[keys])
    step = _HEADROOM[bits] / (2 ** (bits - 1) - 1)
    return {value.name: step * np.maximum(each, 1e-3 * each.max() + 1e-20) for value, each in largest.items()}


def _at_any_position(node: ir.Node, largest: np.ndarray) -> np.ndarray:
    """A rotary embedding turns each pair of channels into one another, the slowest only after the text's end."""
    cosines, size = optional_operand(node, _COSINES), largest.shape[1]
    half = (cosines and width(cosines)) or size // 2
    partners = np.arange(size)
    partners[: 2 * half] = np.roll(partners[: 2 * half], half)
    if attribute(node, "rotary_interleaved"):
        partners[: 2 * half] = np.arange(2 * half) ^ 1
    return np.maximum(largest, largest[:, partners])


def _through_the_caches(executor: Executor, model: ir.Model, provider: Provider, probe: Feeds) -> np.ndarray:
    maker, logits = FeedMaker(model, None), model.graph.outputs[0]
    first, second = two_steps(model, maker, maker.leading(probe)[:1], logits)
    executor.run(model, provider, [first, second], Caches(maker.carry, maker.in_place))
    return np.array(second.values[logits])


def _judged(check: OutputCheck, origin: str) -> str:
    if not check.median_token_error <= _LARGEST_ERROR:
        raise ValidationError(
            f"validation failed: {check.name} caches put the logits {check.median_token_error:.0%} off"
        )
    cost = f"a KL of {check.kl or 0:.3g} on {check.tokens} tokens"
    return f"the {check.name} caches have scales from {origin}, and add {cost}; `eval` measures it on more"
