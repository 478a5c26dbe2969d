"""Runs the quantized model on the original's inputs, and compares their outputs.

Quantization noise grows from layer to layer and flips routers, so the plain outputs cannot tell a fault
from it. The quantized model is therefore also run *guided*: each quantized operator's result is recorded
and then replaced by the original's. Every layer sees the original's input, and the outputs must agree
up to rounding.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_qmoe.checks.validation.matching import Matching
from onnx_qmoe.checks.validation.original import Step
from onnx_qmoe.checks.validation.pairing import Opaque, Pair
from onnx_qmoe.cupy_kernels.cpu.encoder import widen
from onnx_qmoe.errors import InputError
from onnx_qmoe.execution.comparison import Comparison
from onnx_qmoe.execution.feeds import FeedMaker
from onnx_qmoe.execution.memory import TooLarge, whole_footprint
from onnx_qmoe.execution.runtime import Placement, RuntimeFailure
from onnx_qmoe.execution.samples import ShortSamples
from onnx_qmoe.execution.segments import Caches, Executor, Run
from onnx_qmoe.execution.spilled import Held
from onnx_qmoe.execution.taps import Override, Taps
from onnx_qmoe.io.load import Loaded
from onnx_qmoe.io.tensors import tensors_of
from onnx_qmoe.ops.qmoe.fallbacks import adapt
from onnx_qmoe.ops.site import ROUNDING
from onnx_qmoe.report.records import Failure, Validation
from onnx_qmoe.rules.graph.nodes import FLOAT_TYPES, describe
from onnx_qmoe.rules.graph.shapes import dtype_of
from onnx_qmoe.rules.graph.walks import remembering
from onnx_qmoe.targets.target import Provider
from onnx_qmoe.text import size

_UNGUIDED_LIMIT = 0.75
_OPAQUE_LIMIT = 0.6
_LARGEST_SEARCHED = 1 << 22  # numbers of a tensor

Outputs = Mapping[str, Held]
Guide = Mapping[ir.Value, ir.Value]  # from each replaced value to what stands for it


class Observed(NamedTuple):
    """One site in one step."""

    original: Mapping[ir.Value, Held]  # the values that the site watches
    guided_y: Held
    guided_logits: Held | None
    free_logits: Held | None


def _observe(
    pair: Pair,
    own: ir.Value,
    logits: ir.Value | None,
    steps: Sequence[Step],
    free: Sequence[Run],
    guided: Sequence[Run],
) -> Iterator[Observed]:
    for step, free_run, guided_run in zip(steps, free, guided, strict=True):
        if own in guided_run.values and pair.site.y in step.values:  # else its branch was not taken
            seen = [run.values.get(logits) if logits else None for run in (guided_run, free_run)]
            yield Observed(step.values, guided_run.values[own], *seen)


def _cause_in(original: ir.Model, outputs: Sequence[Held]) -> str:
    """The end of a message, if the original's own output is not finite either."""
    if all(np.isfinite(widen(np.atleast_1d(np.asarray(each))).max(axis=-1)).all() for each in outputs):
        return ""
    for tensor in tensors_of(original):
        if (
            tensor.dtype in FLOAT_TYPES
            and 0 < tensor.size <= _LARGEST_SEARCHED
            and not widen(tensor.numpy()).max() < np.inf
        ):
            return f", as the original's has: its tensor '{tensor.name}' is not finite; check it and export again"
    return ", as the original's has; check its weights, or pass valid inputs as --inputs FEEDS.npz"


class QuantizedModel:
    """Changes `after`, which must be a private copy. Its findings go into `result`."""

    def __init__(
        self,
        after: Loaded,
        samples: ShortSamples,
        matching: Matching,
        provider: Provider,
        executor: Executor,
        result: Validation,
    ) -> None:
        self.after, self.matching, self.provider = after, matching, provider
        self.executor, self.result = executor, result
        self.maker, self.original_outputs = samples.maker, list(samples.loaded.model.graph.outputs)
        self._original, self._made_the_rows = samples.loaded.model, samples.given is None
        self.taps = Taps(after.model)
        self._replaced: set[str | None] = set()  # the outputs that are a quantized operator's own result

    def fail(self, message: str) -> None:
        self.result.failures.append(Failure("model", message))

    def run(
        self, steps: Sequence[Step], guide: Guide | None, decode: bool, advance: Callable[[float], None]
    ) -> dict[Pair, list[Observed]]:
        """`decode` replaces the formats that this runtime lacks."""
        model, result = self.after.model, self.result
        steps = [dataclasses.replace(step, feeds=self._completed(step.feeds)) for step in steps]
        overrides = self._override(guide or {})
        logits = {pair: pair.found.logits for pair in self.matching.pairs if guide and pair.found.logits}
        stand_ins = adapt(model, self.provider, decode)
        result.stand_ins += [f"the quantized model ran as {stand_in}" for stand_in in stand_ins]

        wanted = {*model.graph.outputs, *logits.values()}
        free = [Run({**step.feeds, **self.taps.feeds()}, wanted) for step in steps]
        guided = [self._guided_run(step, overrides, wanted) for step in steps if guide]
        try:
            caches = Caches(in_place=self.maker.in_place)
            self._check_placement(self.executor.run(model, self.provider, [*free, *guided], caches, advance))
            self._compare_plainly(steps, list(map(self._outputs, free)), is_guided=bool(guide))
            self._run_whole(steps, list(map(self._outputs, free)), is_the_file=not stand_ins)
        except TooLarge as failure:
            result.skipped.append(f"the quantized model: {failure}")
            return {}
        except RuntimeFailure as failure:
            self.fail(f"the quantized model does not run on {self.provider.name}: {failure}")
            return {}
        if not guide:
            result.skipped.append("each layer inside the model: the two graphs' values cannot be matched up")
            return {}

        for opaque in self.matching.opaque:
            assert opaque.original is not None
            got = [run.values.get(overrides[opaque.original].own) for run in guided]
            self._judge_opaque(opaque, got, [step.values.get(opaque.original) for step in steps])
        if not any(check.non_finite for check in result.outputs):
            self._compare_guided(steps, list(map(self._outputs, guided)))
        return {
            pair: list(_observe(pair, overrides[pair.site.y].own, logits.get(pair), steps, free, guided))
            for pair in self.matching.pairs
        }

    def _completed(self, feeds: Mapping[str, Held]) -> Mapping[str, Held]:
        """With the positions or masks that this export takes, and the original does not."""
        names = {value.name or "" for value in self.after.model.graph.inputs if not value.is_initializer()}
        if names <= feeds.keys():
            return feeds
        with contextlib.suppress(InputError):  # the run then names what it lacks
            shared = {name: array for name, array in feeds.items() if name in names}
            return {**FeedMaker(self.after.model, self.after.folder).complete(shared, "the inputs"), **feeds}
        return feeds

    def _override(self, guide: Guide) -> dict[ir.Value, Override]:
        with remembering():
            types = {old: dtype_of(new) or dtype_of(old) or ir.DataType.FLOAT for old, new in guide.items()}
        self._replaced = {new.name for new in guide.values() if new in self.after.model.graph.outputs}
        return {old: self.taps.override(new, types[old]) for old, new in guide.items()}

    def _guided_run(self, step: Step, overrides: Mapping[ir.Value, Override], wanted: set[ir.Value]) -> Run:
        given = {each.given: step.values[old] for old, each in overrides.items() if old in step.values}
        return Run({**step.feeds, **self.taps.feeds(given)}, wanted | {each.own for each in overrides.values()})

    def _outputs(self, run: Run) -> Outputs:
        return {value.name or "": run.values[value] for value in self.after.model.graph.outputs if value in run.values}

    def _check_placement(self, placement: Placement) -> None:
        if self.provider.needs_device:
            self.result.qmoe_nodes_on_gpu = max(self.result.qmoe_nodes_on_gpu, placement.taken.count("QMoE"))
        if fallen := placement.fallen.count("QMoE"):
            self.fail(f"{fallen} of its QMoE nodes fell back to the CPU")

    def _comparison(self, value: ir.Value, steps: Sequence[Step], outputs: Sequence[Outputs]) -> Comparison | None:
        """None if there is nothing to compare."""
        pairs = []
        for step, got in zip(steps, outputs, strict=True):
            if (expected := step.values.get(value)) is None:
                continue
            name = value.name or ""
            if name not in got or got[name].shape != expected.shape:
                raise RuntimeFailure(f"its output '{value.name}' is missing, or differs in shape from the original's")
            got_part, expected_part = (
                self.maker.defined_part(value.name, x, step.feeds) for x in (got[name], expected)
            )
            pairs += [(got_part, expected_part)] if expected_part.size else []
        return Comparison(pairs, "logits" in (value.name or "")) if pairs else None

    def _compare_plainly(self, steps: Sequence[Step], outputs: Sequence[Outputs], is_guided: bool) -> None:
        for step_name, group in itertools.groupby(zip(steps, outputs, strict=True), lambda each: each[0].name):
            some_steps, some_outputs = zip(*group, strict=True)
            for value in self.original_outputs:
                name = value.name or ""
                comparison = self._comparison(value, some_steps, some_outputs)
                if comparison is None:
                    continue
                self.result.outputs.append(check := comparison.check(step_name, name, self._made_the_rows))
                if check.non_finite:
                    cause = _cause_in(
                        self._original, [step.values[value] for step in some_steps if value in step.values]
                    )
                    self.fail(f"its output '{name}' has {check.non_finite} NaN or infinite values ({step_name}){cause}")
                    if cause:  # every later output has the same one
                        return
                elif not is_guided and (error := np.median(comparison.errors)) > _UNGUIDED_LIMIT:
                    self.fail(f"its output '{name}' is {error:.0%} off, more than quantizing explains")

    def _compare_guided(self, steps: Sequence[Step], outputs: Sequence[Outputs]) -> None:
        rounding = max(ROUNDING.get(pair.site.dtype, 0) for pair in self.matching.pairs)
        limit = max(self.matching.leeway, 3 * rounding)
        for _, group in itertools.groupby(zip(steps, outputs, strict=True), lambda each: each[0].name):
            some_steps, some_outputs = zip(*group, strict=True)
            for value in (value for value in self.original_outputs if value.name not in self._replaced):
                comparison = self._comparison(value, some_steps, some_outputs)
                if comparison is not None and (share := np.mean(comparison.errors > limit)) > 0.2:
                    amount = f"over {limit:.1%} off for {share:.0%} of the tokens"
                    cause = "even with the original's MoE outputs put in: something else changed"
                    self.fail(f"its output '{value.name}' is {amount}, {cause}")
                    return

    def _judge_opaque(self, opaque: Opaque, results: Sequence[Held | None], originals: Sequence[Held | None]) -> None:
        runs = zip(results, originals, strict=True)
        pairs = [(got, expected) for got, expected in runs if got is not None and expected is not None and got.size]
        if any(got.shape != expected.shape for got, expected in pairs):
            self.fail(f"the result of {describe(opaque.node)} differs in shape from the original's")
        elif pairs and (error := np.median(Comparison(pairs).errors)) > _OPAQUE_LIMIT:
            message = f"on the original's own input {describe(opaque.node)} is {min(error, 99):.0%} off"
            self.result.failures.append(Failure("quantization", f"{message}, more than quantizing explains"))

    def _run_whole(self, steps: Sequence[Step], in_segments: Sequence[Outputs], is_the_file: bool) -> None:
        """As a user loads it, with the optimizer on: the first step and the last."""
        model, budget = self.after.model, self.executor.budget
        if not budget.holds_whole(self.provider, model):
            needed = size(whole_footprint(self.provider, model) + budget.activations)
            why = f"whole, it takes {needed} of memory (see --max-memory)"
            self.result.stand_ins.append(f"the quantized model ran in segments; {why}")
            return
        chosen = sorted({0, len(steps) - 1})
        some_steps, value = [steps[index] for index in chosen], self.original_outputs[0]
        file, added = None, self.taps.feeds()
        if is_the_file and self.after.path is not None:
            file, added = self.after.path, {}
        self._check_placement(self.executor.open_whole(model, file, self.provider))
        outputs = [self.executor.run_whole(model, {**step.feeds, **added}, self.maker.in_place) for step in some_steps]
        self.executor.release()
        self.result.ran_whole = True
        whole = self._comparison(value, some_steps, outputs)
        parts = self._comparison(value, some_steps, [in_segments[index] for index in chosen])
        if whole is not None and parts is not None:
            ours, theirs = np.median(whole.errors), np.median(parts.errors)
            if whole.check("", "").non_finite > parts.check("", "").non_finite or ours > 2 * theirs + 0.05:
                errors = f"{ours:.1%} off, and {theirs:.1%} in segments"
                self.fail(f"loaded whole with the optimizer on, its output '{value.name}' is {errors}")
