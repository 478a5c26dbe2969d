"""The evaluation's steps in order: the original once, then each model against what it left on disk."""

from __future__ import annotations

import contextlib
import functools
import math
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from onnx_qmoe.checks.evaluation import speed
from onnx_qmoe.checks.evaluation.placing import Placer
from onnx_qmoe.checks.evaluation.samples import Data, Sample, SampleSet
from onnx_qmoe.checks.evaluation.scores import LastTokenOnly, Logits, NoDistribution, Score, counted_logits
from onnx_qmoe.checks.evaluation.subject import Subject, Unmeasurable
from onnx_qmoe.errors import InputError, OutputError, UsageError
from onnx_qmoe.execution.comparison import Comparison
from onnx_qmoe.execution.decoding import two_steps
from onnx_qmoe.execution.memory import Memory, TooLarge, estimate_run, whole_footprint
from onnx_qmoe.execution.placement import first_that_runs, with_fallbacks
from onnx_qmoe.execution.runtime import Feeds, LoadFailure, Placement, Runtime, RuntimeFailure
from onnx_qmoe.execution.segments import Caches, Executor, Run
from onnx_qmoe.execution.spilled import Held
from onnx_qmoe.ops.kv_cache import has_quantized_caches
from onnx_qmoe.progress import Forecast, Phase
from onnx_qmoe.report.evaluation import Evaluation
from onnx_qmoe.report.records import OutputCheck
from onnx_qmoe.targets.target import Provider
from onnx_qmoe.text import size

_ORIGINAL = "evaluating: running the original"
_PERCENT = 100


class _Results:
    """What one model gave. The original keeps its logits; the others' are scored and dropped as they come."""

    def __init__(
        self, subject: Subject, samples: Sequence[Sample], data: Data, scratch: Path, reference: _Results | None = None
    ) -> None:
        self.subject, self.samples, self._scratch = subject, samples, scratch
        self.feeds: list[Feeds] = [data.feeds(subject, sample) for sample in samples]
        self.reference = reference
        self._has_no_distribution: bool = reference is not None and reference._has_no_distribution
        self._score = Score()
        self._logits: dict[int, Logits] = {}
        self._outputs: dict[int, list[Held]] = {}

    def take(self, number: int, outputs: Mapping[str, Held]) -> None:
        subject = self.subject
        missing = [name for name in subject.compared if name not in outputs]
        if missing:
            raise Unmeasurable(f"its output '{missing[0]}' is no tensor that follows from its inputs")
        if not subject.only_logits or self._has_no_distribution:
            self._outputs[number] = [outputs[name] for name in subject.compared]
        if subject.logits is None or self._has_no_distribution:
            return
        try:
            self._take_logits(number, outputs[subject.logits])
        except NoDistribution:
            if self.reference is not None and subject.only_logits:
                raise Unmeasurable("its logits are no distribution, and the original's are") from None
            self._has_no_distribution, self._logits = True, {}
            self._outputs[number] = [outputs[name] for name in subject.compared]

    def _take_logits(self, number: int, array: Held) -> None:
        subject = self.subject
        fed = np.shape(self.feeds[number].get(subject.maker.ids_name or "", ()))
        logits = counted_logits(array, self.samples[number], fed)
        if self.reference is None:
            self._score.add(logits)
            self._logits[number] = logits.compacted(self._scratch)
        else:
            self._score.add(logits, self.reference._logits[number])

    @property
    def tokens(self) -> int:
        """The number of tokens or rows that are compared, for the original."""
        if self._logits:
            return sum(len(logits.rows) for logits in self._logits.values())
        return sum(math.prod(outputs[0].shape[:-1]) for outputs in self._outputs.values())

    def record(self) -> None:
        figures = self.subject.figures
        if self.subject.logits is not None and not self._has_no_distribution:
            self._score.record(figures)
        if self._outputs and self.reference is not None:
            figures.outputs = list(self._output_checks(self.reference))
            figures.relative_error = max((check.relative_error for check in figures.outputs), default=None)

    def _output_checks(self, reference: _Results) -> Iterator[OutputCheck]:
        for index, name in enumerate(self.subject.compared):
            pairs = [(got[index], reference._outputs[number][index]) for number, got in self._outputs.items()]
            if any(got.shape != expected.shape for got, expected in pairs):
                raise Unmeasurable(f"its output '{name}' differs in shape from the original's")
            numbers = [pair for pair in pairs if pair[0].size and pair[0].dtype.kind not in "OU"]
            if not numbers:
                continue
            check = Comparison(numbers).check("run", name)
            if check.non_finite:
                raise Unmeasurable(f"its output '{name}' holds NaN or infinite values, or the original's does")
            yield check


class Evaluator:
    """Measures every model. Its findings go into `result`, and into each subject's figures."""

    def __init__(
        self,
        original: Subject,
        others: Sequence[Subject],
        data: Data,
        placer: Placer,
        result: Evaluation,
        progress: Forecast,
    ) -> None:
        self._original, self._data, self._placer = original, data, placer
        self._result, self._progress = result, progress
        named = {subject: f"model {number} of {len(others)}" for number, subject in enumerate(others, 1)}
        self._others = {subject: name for subject, name in named.items() if not subject.figures.error}

    def run(self, limit: int | None, runtime: Runtime, scratch: Path) -> None:
        if not self._others:
            return
        subjects = [self._original, *self._others]
        memory = Memory(limit, [subject.loaded for subject in subjects], uses_cupy=False)
        activations = self._data.activations
        budget = memory.budget(*(estimate_run(each.loaded.model, each.provider, activations) for each in subjects))
        self._progress.expect([(_ORIGINAL, 2.0)])
        for name in self._others.values():
            self._progress.expect([(f"evaluating: timing {name}", 0.4), (f"evaluating: running {name}", 1.0)])
        with Executor(runtime, budget, scratch) as executor, contextlib.ExitStack() as last:
            last.callback(executor.restart)  # after Ctrl-C too, without waiting for a run to end
            last_token_only = self._original.predicts_tokens and any(s.declares_last_token_only for s in subjects)
            try:
                self._measure_all(executor, last_token_only)
            except LastTokenOnly:  # its graph did not say so
                self._measure_all(executor, last_token_only=True)

    def _measure_all(self, executor: Executor, last_token_only: bool) -> None:
        notes = {subject: list(subject.figures.notes) for subject in self._others}
        reference = self._run_original(executor, last_token_only)
        if last_token_only:
            self._result.notes.append(
                "a model gives logits for the last token only, so all were judged on the last token of each sequence; "
                "an export with all logits gives closer figures"
            )
        try:
            for subject in self._others:
                subject.figures.error = None
                try:
                    self._measure(subject, reference, executor)
                except Unmeasurable as problem:
                    self._fail(subject, str(problem))
                except RuntimeFailure as failure:
                    self._fail(subject, f"it does not run on {subject.provider.label}: {failure}")
        except LastTokenOnly:
            for subject, earlier in notes.items():
                subject.figures.notes = earlier
            raise

    def _fail(self, subject: Subject, why: str) -> None:
        """Records the error and drops the speed, which is no figure to choose by for a model that does not work."""
        figures = subject.figures
        figures.error = why
        figures.prefill_tokens_per_second = figures.decode_tokens_per_second = None
        figures.peak_memory = figures.gpu_memory = None

    def _run_original(self, executor: Executor, last_token_only: bool) -> _Results:
        """Runs the original on its provider, or on the fallback if that fails."""
        original, provider = self._original, self._original.provider

        def place(on: Provider) -> Callable[[SampleSet], _Results]:
            if on is not provider:
                self._placer.settle(original, on)
            return functools.partial(self._try_original, executor)

        try:
            success = first_that_runs(with_fallbacks(provider), lambda: self._data.attempts(last_token_only), place)
        except TooLarge as failure:
            raise UsageError(f"there is not enough memory to run {original.label}: {failure}") from None
        except LoadFailure as failure:
            raise InputError(f"{original.label} does not load in ONNX Runtime: {failure}") from None
        except RuntimeFailure as failure:
            raise InputError(f"{original.label} fails on the inputs: {failure}; pass valid ones as --inputs") from None
        except Unmeasurable as problem:
            raise InputError(f"{original.label} cannot be the original: {problem}") from None
        if success.provider is not provider:
            original.figures.notes.append(f"{provider.label} fails on it: {success.failures[-1]}")
        self._result.inputs, self._result.notes = success.attempt.origin, success.attempt.notes
        self._result.tokens, self._result.sequences = success.result.tokens, len(success.attempt.samples)
        return success.result

    def _try_original(self, executor: Executor, attempt: SampleSet) -> _Results:
        reference = _Results(self._original, attempt.samples, self._data, executor.scratch)
        for subject in self._others:  # a model whose inputs cannot be made is refused before the work
            self._data.feeds(subject, attempt.samples[0])
        self._require_disk(attempt.samples, executor.scratch)
        _run_in_segments(reference, executor, self._phase(_ORIGINAL))
        reference.record()
        return reference

    def _phase(self, name: str) -> Callable[[float], None]:
        """Starts a phase, and returns the function that advances it by a share."""
        phase, done = Phase(self._progress, name, _PERCENT, "%"), 0.0

        def advance(share: float) -> None:
            nonlocal done
            before, done = done, done + _PERCENT * share
            if round(done) > round(before):
                phase.advance(round(done) - round(before))

        return advance

    def _require_disk(self, samples: Sequence[Sample], scratch: Path) -> None:
        tokens = sum(int(sample.counted.sum()) for sample in samples if sample.counted is not None)
        needed, free = 4 * tokens * (self._original.width or 0), shutil.disk_usage(scratch).free
        if needed > free:
            raise OutputError(
                f"the original's logits need {size(needed)} in {scratch.parent}, which has {size(free)} free; "
                "set TMPDIR to a larger disk, or give less text"
            )

    def _measure(self, subject: Subject, reference: _Results, executor: Executor) -> None:
        results = _Results(subject, reference.samples, self._data, executor.scratch, reference)
        why_untimed = subject.why_untimed or self._why_too_large(subject, executor)
        why_untimed = why_untimed or self._time(subject, results.feeds[0], executor)
        if why_untimed:
            subject.figures.notes.append(f"speed and memory were not measured: {why_untimed}")
        advance = self._phase(f"evaluating: running {self._others[subject]}")
        if has_quantized_caches(subject.loaded.model) and subject.only_logits:
            executor.restart()
            _run_through_the_caches(results, executor, advance)
        elif why_untimed:
            _run_in_segments(results, executor, advance)
        else:
            _run_whole(results, executor, advance)
        results.record()

    def _why_too_large(self, subject: Subject, executor: Executor) -> str | None:
        needed = whole_footprint(subject.provider, subject.loaded.model)
        lacking = needed - executor.budget.for_weights(subject.provider)
        free_memory = subject.provider.free_memory
        if lacking <= 0 or (free_memory and subject.least_gpu_bytes <= free_memory()):
            return None
        return f"it ran in segments, since loading it whole may take {size(lacking)} more than --max-memory allows"

    def _time(self, subject: Subject, feeds: Feeds, executor: Executor) -> str | None:
        """Loads a model whole, times it and leaves it open. Returns why it does not load, if it does not."""
        Phase(self._progress, f"evaluating: timing {self._others[subject]}")
        free_memory = subject.provider.free_memory or (lambda: 0)
        executor.restart()  # the peak is that of a process that has done nothing else
        free = free_memory()
        loaded, runtime = subject.loaded, executor.runtime
        entries = {"session.intra_op.allow_spinning": "1", **subject.session_options}  # ONNX Runtime's default
        try:
            _require_placed(executor.open_whole(loaded.model, loaded.file, subject.provider, entries))
        except RuntimeFailure as failure:
            return f"it ran in segments, since ONNX Runtime does not load it whole: {failure}"
        if self._original.predicts_tokens:
            speed.time_generation(subject, runtime, self._data.text.ids, self._data.longest)
        else:
            speed.time_one_run(subject, runtime, feeds)
        subject.figures.peak_memory = runtime.peak_memory()
        if subject.provider.free_memory is not None:
            subject.figures.gpu_memory = max(0, free - free_memory())
        return None


def _require_placed(placement: Placement) -> None:
    if "QMoE" in placement.fallen:
        raise Unmeasurable(f"{placement.fallen.count('QMoE')} of its QMoE nodes fell back to the CPU")


def _run_in_segments(results: _Results, executor: Executor, advance: Callable[[float], None]) -> None:
    subject = results.subject
    model, in_place = subject.loaded.model, subject.maker.in_place
    wanted = [value for value in model.graph.outputs if value.name in subject.compared or value.name in in_place]
    runs = [Run(feeds, wanted) for feeds in results.feeds]

    def finish(run: Run) -> None:
        results.take(runs.index(run), {value.name or "": run.values[value] for value in wanted if value in run.values})
        run.values.clear()

    _require_placed(executor.run(model, subject.provider, runs, Caches(in_place=in_place), advance, finish))


def _run_through_the_caches(results: _Results, executor: Executor, advance: Callable[[float], None]) -> None:
    subject, maker, model = results.subject, results.subject.maker, results.subject.loaded.model
    [logits] = [value for value in model.graph.outputs if value.name == subject.logits]
    pairs = [two_steps(model, maker, maker.leading(feeds), logits) for feeds in results.feeds]

    def finish(run: Run) -> None:
        if run.follows is not None:
            steps = [np.asarray(each.values.pop(logits)) for each in (run.follows, run)]
            whole = np.concatenate(steps[subject.declares_last_token_only :], axis=1)
            results.take(pairs.index((run.follows, run)), {logits.name or "": whole})

    runs, caches = [run for pair in pairs for run in pair], Caches(maker.carry, maker.in_place)
    _require_placed(executor.run(model, subject.provider, runs, caches, advance, finish))


def _run_whole(results: _Results, executor: Executor, advance: Callable[[float], None]) -> None:
    """Runs the samples in the session that was timed."""
    subject = results.subject
    try:
        for number, feeds in enumerate(results.feeds):
            results.take(number, executor.run_whole(subject.loaded.model, feeds, subject.maker.in_place))
            advance(1 / len(results.feeds))
    finally:
        executor.restart()
