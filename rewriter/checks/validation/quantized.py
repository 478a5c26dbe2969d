"""Runs the quantized model on the original's inputs, and compares their outputs.

Quantization noise grows from layer to layer and flips routers, so the plain outputs cannot tell a fault
from it. The quantized model is therefore also run with *teacher forcing*: each quantized operator's result is
recorded and then replaced by the original's. Every layer sees the original's input, and the outputs must agree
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
from onnx_qmoe.execution.metrics import in_blocks
from onnx_qmoe.execution.runtime import Placement, RuntimeFailure
from onnx_qmoe.execution.samples import ShortSamples
from onnx_qmoe.execution.segments import Caches, Executor, Run
from onnx_qmoe.execution.spilled import Held, row_width, token_rows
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

_FREE_LIMIT = 0.75  # for a model that cannot be teacher-forced
_OPAQUE_LIMIT = 0.6
_LARGEST_SEARCHED = 1 << 22  # numbers of a tensor

Outputs = Mapping[str, Held]


class Observed(NamedTuple):
    """One site in one step."""

    original: Mapping[ir.Value, Held]  # the values that the site watches
    forced_y: Held
    forced_logits: Held | None = None
    free_logits: Held | None = None


class _Result(NamedTuple):
    """One step of the original, and the quantized model's outputs for the same inputs."""

    step: Step
    outputs: Outputs


def _by_kind(results: Sequence[_Result]) -> Iterator[tuple[str, list[_Result]]]:
    """Groups the prefills, and the decode steps."""
    for kind, group in itertools.groupby(results, lambda result: result.step.name):
        yield kind, list(group)


def _observe(
    pair: Pair,
    own: ir.Value,
    logits: ir.Value | None,
    steps: Sequence[Step],
    free: Sequence[Run],
    forced: Sequence[Run],
) -> Iterator[Observed]:
    for step, free_run, forced_run in zip(steps, free, forced, strict=True):
        if own not in forced_run.values or pair.site.y not in step.values:  # its branch was not taken
            continue
        if logits is None:
            yield Observed(step.values, forced_run.values[own])
        else:
            yield Observed(
                step.values, forced_run.values[own], forced_run.values.get(logits), free_run.values.get(logits)
            )


def _has_finite_maxima(output: Held) -> bool:
    def is_finite(rows: slice) -> bool:
        return bool(np.isfinite(widen(token_rows(output, rows)).max(axis=1)).all())

    width = row_width(output)
    return not output.size or all(in_blocks(is_finite, output.size // width, width))


def _non_finite(comparison: Comparison) -> int:
    return comparison.check("", "").non_finite


def _why_not_finite(original: ir.Model) -> str:
    """Names the tensor that makes the original's own output NaN or infinite, if a small one does."""
    for tensor in tensors_of(original):
        is_searched = tensor.dtype in FLOAT_TYPES and 0 < tensor.size <= _LARGEST_SEARCHED
        if is_searched and not widen(tensor.numpy()).max() < np.inf:
            return f": its tensor '{tensor.name}' is not finite; check it and export again"
    return "; check its weights, or pass valid inputs as --inputs FEEDS.npz"


class QuantizedModel:
    """Runs and judges `after`, which must be a private copy since it is changed. Its findings go into `result`."""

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

    def fail(self, message: str) -> None:
        self.result.failures.append(Failure("model", message))

    def run(
        self,
        steps: Sequence[Step],
        forcing: Mapping[ir.Value, ir.Value],
        decode: bool,
        advance: Callable[[float], None],
    ) -> dict[Pair, list[Observed]]:
        """Runs the original's steps, and returns what each site gave under teacher forcing.

        `forcing` maps each replaced value to its counterpart, and is empty if they cannot be matched up.
        `decode` replaces the formats that this runtime lacks.
        """
        model, result = self.after.model, self.result
        steps = [dataclasses.replace(step, feeds=self._completed(step.feeds)) for step in steps]
        site_outputs = {new.name for new in forcing.values() if new in model.graph.outputs}
        overrides = self._override(forcing)
        logits = {pair: pair.found.logits for pair in self.matching.pairs if forcing and pair.found.logits}
        fallbacks = adapt(model, self.provider, decode)
        result.stand_ins += [f"the quantized model ran as {fallback}" for fallback in fallbacks]

        wanted = {*model.graph.outputs, *logits.values()}
        free = [Run({**step.feeds, **self.taps.feeds()}, wanted) for step in steps]
        forced = [self._forced_run(step, overrides, wanted) for step in steps if forcing]
        try:
            caches = Caches(in_place=self.maker.in_place)
            self._check_placement(self.executor.run(model, self.provider, [*free, *forced], caches, advance))
            self._compare_free(self._results(steps, free), is_the_only_run=not forcing)
            self._run_whole(self._results(steps, free), is_the_file=not fallbacks)
        except TooLarge as failure:
            result.skipped.append(f"the quantized model: {failure}")
            return {}
        except RuntimeFailure as failure:
            self.fail(f"the quantized model does not run on {self.provider.name}: {failure}")
            return {}
        if not forcing:
            result.skipped.append("each layer inside the model: the two graphs' values cannot be matched up")
            return {}

        for opaque in self.matching.opaque:
            assert opaque.original is not None
            got = [run.values.get(overrides[opaque.original].own) for run in forced]
            self._judge_opaque(opaque, got, [step.values.get(opaque.original) for step in steps])
        if not any(check.non_finite for check in result.outputs):
            compared = [value for value in self.original_outputs if value.name not in site_outputs]
            self._compare_forced(self._results(steps, forced), compared)
        return {
            pair: list(_observe(pair, overrides[pair.site.y].own, logits.get(pair), steps, free, forced))
            for pair in self.matching.pairs
        }

    def _completed(self, feeds: Mapping[str, Held]) -> Mapping[str, Held]:
        """Adds the positions or masks that this export takes, and the original does not."""
        names = {value.name or "" for value in self.after.model.graph.inputs if not value.is_initializer()}
        if names <= feeds.keys():
            return feeds
        with contextlib.suppress(InputError):  # the run then names what it lacks
            shared = {name: array for name, array in feeds.items() if name in names}
            return {**FeedMaker(self.after.model, self.after.folder).complete(shared, "the inputs"), **feeds}
        return feeds

    def _override(self, forcing: Mapping[ir.Value, ir.Value]) -> dict[ir.Value, Override]:
        with remembering():
            types = {old: dtype_of(new) or dtype_of(old) or ir.DataType.FLOAT for old, new in forcing.items()}
        return {old: self.taps.override(new, types[old]) for old, new in forcing.items()}

    def _forced_run(self, step: Step, overrides: Mapping[ir.Value, Override], wanted: set[ir.Value]) -> Run:
        given = {each.given: step.values[old] for old, each in overrides.items() if old in step.values}
        return Run({**step.feeds, **self.taps.feeds(given)}, wanted | {each.own for each in overrides.values()})

    def _results(self, steps: Sequence[Step], runs: Sequence[Run]) -> list[_Result]:
        outputs = self.after.model.graph.outputs
        return [
            _Result(step, {value.name or "": run.values[value] for value in outputs if value in run.values})
            for step, run in zip(steps, runs, strict=True)
        ]

    def _check_placement(self, placement: Placement) -> None:
        if self.provider.needs_device:
            self.result.qmoe_nodes_on_gpu = max(self.result.qmoe_nodes_on_gpu, placement.taken.count("QMoE"))
        if "QMoE" in placement.fallen:
            self.fail(f"{placement.fallen.count('QMoE')} of its QMoE nodes fell back to the CPU")

    def _comparison(self, value: ir.Value, results: Sequence[_Result]) -> Comparison | None:
        """Pairs one of the original's outputs with its namesake, or returns None if it is empty in every step."""
        name, pairs = value.name or "", []
        for step, outputs in results:
            if value not in step.values:
                continue
            if name not in outputs or outputs[name].shape != step.values[value].shape:
                raise RuntimeFailure(f"its output '{name}' is missing, or differs in shape from the original's")
            got, expected = (self.maker.defined_part(name, x, step.feeds) for x in (outputs[name], step.values[value]))
            if expected.size:
                pairs.append((got, expected))
        if not pairs:
            return None
        return Comparison(pairs, "logits" in name)

    def _compare_free(self, results: Sequence[_Result], is_the_only_run: bool) -> None:
        """Records the figures of every output. They are judged only loosely, and only without teacher forcing."""
        for (kind, group), value in itertools.product(_by_kind(results), self.original_outputs):
            comparison = self._comparison(value, group)
            if comparison is None:
                continue
            check = comparison.check(kind, value.name or "", self._made_the_rows)
            self.result.outputs.append(check)
            if check.non_finite:
                message = f"its output '{check.name}' has {check.non_finite} NaN or infinite values ({kind})"
                if not all(_has_finite_maxima(step.values[value]) for step, _ in group if value in step.values):
                    self.fail(f"{message}, as the original's has{_why_not_finite(self._original)}")
                    return  # every later output has the same cause
                self.fail(message)
            elif is_the_only_run and np.median(comparison.errors) > _FREE_LIMIT:
                error = np.median(comparison.errors)
                self.fail(f"its output '{check.name}' is {error:.0%} off, more than quantizing explains")

    def _compare_forced(self, results: Sequence[_Result], values: Sequence[ir.Value]) -> None:
        """Fails on the first of the outputs that is further off than rounding explains."""
        rounding = max(ROUNDING.get(pair.site.dtype, 0) for pair in self.matching.pairs)
        limit = max(self.matching.leeway, 3 * rounding)
        for (_, group), value in itertools.product(_by_kind(results), values):
            comparison = self._comparison(value, group)
            if comparison is None:
                continue
            share = np.mean(comparison.errors > limit)
            if share > 0.2:
                amount = f"over {limit:.1%} off for {share:.0%} of the tokens"
                cause = "even with the original's MoE outputs put in: something else changed"
                self.fail(f"its output '{value.name}' is {amount}, {cause}")
                return

    def _judge_opaque(self, opaque: Opaque, results: Sequence[Held | None], originals: Sequence[Held | None]) -> None:
        runs = zip(results, originals, strict=True)
        pairs = [(got, expected) for got, expected in runs if got is not None and expected is not None and got.size]
        if not pairs:
            return
        if any(got.shape != expected.shape for got, expected in pairs):
            self.fail(f"the result of {describe(opaque.node)} differs in shape from the original's")
            return
        error = np.median(Comparison(pairs).errors)
        if error > _OPAQUE_LIMIT:
            message = f"on the original's own input {describe(opaque.node)} is {min(error, 99):.0%} off"
            self.result.failures.append(Failure("quantization", f"{message}, more than quantizing explains"))

    def _run_whole(self, in_segments: Sequence[_Result], is_the_file: bool) -> None:
        """Runs the first step and the last in one piece and with the optimizer on, as a user loads the model."""
        model, budget = self.after.model, self.executor.budget
        if not budget.holds_whole(self.provider, model):
            needed = size(whole_footprint(self.provider, model) + budget.activations)
            why = f"whole, it takes {needed} of memory (see --max-memory)"
            self.result.stand_ins.append(f"the quantized model ran in segments; {why}")
            return
        chosen = [in_segments[index] for index in sorted({0, len(in_segments) - 1})]
        file, added = None, self.taps.feeds()
        if is_the_file and self.after.file is not None:
            file, added = self.after.file, {}
        self._check_placement(self.executor.open_whole(model, file, self.provider))
        whole = [
            _Result(step, self.executor.run_whole(model, {**step.feeds, **added}, self.maker.in_place))
            for step, _ in chosen
        ]
        self.executor.release()
        self.result.ran_whole = True
        self._compare_whole(whole, chosen)

    def _compare_whole(self, whole: Sequence[_Result], in_segments: Sequence[_Result]) -> None:
        """Fails if the first output is much further off than it was in segments."""
        value = self.original_outputs[0]
        ours, theirs = self._comparison(value, whole), self._comparison(value, in_segments)
        if ours is None or theirs is None:
            return
        error, usual = np.median(ours.errors), np.median(theirs.errors)
        if error > 2 * usual + 0.05 or (np.isinf(ours.errors).any() and _non_finite(ours) > _non_finite(theirs)):
            errors = f"{error:.1%} off, and {usual:.1%} in segments"
            self.fail(f"loaded whole with the optimizer on, its output '{value.name}' is {errors}")
