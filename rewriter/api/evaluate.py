"""`onnx_qmoe.evaluate`."""

from __future__ import annotations

import os
from collections.abc import Sequence

from onnx_qmoe.checks.evaluation.evaluator import Evaluator
from onnx_qmoe.checks.evaluation.placing import Placer
from onnx_qmoe.checks.evaluation.samples import Data
from onnx_qmoe.checks.evaluation.subject import Subject
from onnx_qmoe.command import Command
from onnx_qmoe.errors import UsageError
from onnx_qmoe.exporting.export import original_of
from onnx_qmoe.exporting.locating import Request
from onnx_qmoe.io.folders import Source
from onnx_qmoe.io.load import ModelLike
from onnx_qmoe.io.scratch import scratch_folder
from onnx_qmoe.options import FeedMap, PathLike
from onnx_qmoe.planning.settings import report_path, size_option
from onnx_qmoe.progress import ProgressCallback
from onnx_qmoe.proof.analysis import analyse
from onnx_qmoe.proof.prover import Prover
from onnx_qmoe.report.evaluation import Evaluation
from onnx_qmoe.report.page import render_evaluation
from onnx_qmoe.targets import PROVIDERS, ProviderName


class _EvalCommand(Command):
    evaluation: Evaluation

    def report_text(self, is_page: bool) -> str:
        self.evaluation.seconds = self.seconds
        if is_page:
            return render_evaluation(self.evaluation)
        return self.evaluation.to_json()


def evaluate(
    before: ModelLike,
    after: ModelLike | Sequence[ModelLike],
    *more: ModelLike,
    text: PathLike | None = None,
    text_column: str | None = None,
    inputs: PathLike | FeedMap | None = None,
    provider: ProviderName | None = None,
    report: PathLike | None = None,
    revision: str | None = None,
    adapter: PathLike | None = None,
    progress: ProgressCallback | None = None,
    force: bool = False,
    max_memory: int | str | None = None,
    gpu_memory: int | str | None = None,
) -> Evaluation:
    """Compare models from any tool with their original: size, KL, top-1 agreement, perplexity, speed and memory.

    A model that cannot be measured is an answer, not an exception: read `Evaluation.ok` and each model's `error`.
    """
    if isinstance(after, str) or not isinstance(after, Sequence):
        after = [after]
    afters = [*after, *more]
    if not afters:
        raise UsageError("give at least one model to compare with the original")
    if provider not in (None, *PROVIDERS):
        raise UsageError(f"--provider must be one of {', '.join(PROVIDERS)}, not '{provider}'")
    if text is not None and inputs is not None:
        raise UsageError("--text and --inputs both say what to compare on; give one of them")
    if text is None and text_column is not None:
        raise UsageError("--text-column names a column of --text, which is not given")
    if text is not None and os.fspath(text).lower().endswith(".npz"):  # as --calibration takes it
        text, inputs = None, text
    limit, request = size_option("max_memory", max_memory), Request.of(before, revision, adapter)
    card = size_option("gpu_memory", gpu_memory)

    with (
        _EvalCommand("eval", before, report_path(report), progress, force=force) as command,
        scratch_folder() as scratch,
    ):
        sources = [Source(model) for model in afters]
        command.outputs.protect(text, inputs, *(source.folder for source in sources))
        models = [command.load_for_comparison(source.only_model()) for source in sources]
        models.insert(
            0,
            command.load_for_comparison(original_of(command, before, request, models[0], scratch, limit).only_model()),
        )
        labels = ["the original", *(f"model {number}" for number in range(1, len(models)))]
        subjects = [Subject(model, label) for model, label in zip(models, labels, strict=True)]
        original, *others = subjects
        for subject in others:
            subject.require_comparable(original)
        result = command.evaluation = Evaluation(original.figures, [subject.figures for subject in others])

        found = analyse(original.loaded.model, Prover(command.runtime))
        data = Data(subjects, found, text, text_column, inputs)
        placer = Placer(original, found, PROVIDERS.get(provider or ""), command.runtime)
        placer.place(others)
        for subject in others:
            subject.configure(card)
        Evaluator(original, others, data, placer, result, command.progress).run(limit, command.runtime, scratch)
        failed = [subject for subject in others if subject.figures.error]
        if failed:
            result.exit_status, result.error = 1, f"{failed[0].label} has no figures: {failed[0].figures.error}"
    result.seconds = result.seconds or command.seconds
    return result
