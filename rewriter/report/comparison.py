"""An evaluation in words and a table, for the terminal and for the page."""

from __future__ import annotations

from collections.abc import Callable

from onnx_qmoe.report.evaluation import Evaluation, ModelFigures
from onnx_qmoe.report.summary import Table, percent
from onnx_qmoe.text import plural, size


def _shown(figure: float | None, form: Callable[[float], str] = "{:.3g}".format) -> str:
    return "-" if figure is None else form(figure)


def _rate(tokens: float) -> str:
    return f"{tokens:,.0f}" if tokens >= 100 else f"{tokens:.3g}"


def _kl(model: ModelFigures) -> str:
    if model.kl_standard_error is None:
        return _shown(model.kl)
    return f"{model.kl:.3g} +/- {model.kl_standard_error:.2g}"


def _ran_on(model: ModelFigures) -> str:
    if model.error or model.provider is None:
        return "-"
    return f"{model.provider}, as a copy" if model.stand_ins else model.provider


_COLUMNS: dict[str, Callable[[ModelFigures], str]] = {
    "size": lambda model: size(model.bytes),
    "KL": _kl,
    "KL p99": lambda model: _shown(model.kl_p99),
    "KL, 2nd half": lambda model: _shown(model.kl_second_half),
    "top-1": lambda model: percent(model.top1),
    "perplexity": lambda model: _shown(model.perplexity, "{:,.3f}".format),
    "perplexity, 2nd half": lambda model: _shown(model.perplexity_second_half, "{:,.3f}".format),
    "relative error": lambda model: percent(model.relative_error),
    "prefill/s": lambda model: _shown(model.prefill_tokens_per_second, _rate),
    "decode/s": lambda model: _shown(model.decode_tokens_per_second, _rate),
    "memory": lambda model: _shown(model.peak_memory, size),
    "GPU memory": lambda model: _shown(model.gpu_memory, size),
    "ran on": _ran_on,
}


def numbered(evaluation: Evaluation) -> dict[str, ModelFigures]:
    return {"original": evaluation.original} | {str(n): model for n, model in enumerate(evaluation.models, 1)}


def name_of(model: ModelFigures) -> str:
    return model.path or "(in memory)"


def table(evaluation: Evaluation) -> Table:
    """Without the columns that no model has."""
    models = numbered(evaluation)
    columns = {title: cell for title, cell in _COLUMNS.items() if any(cell(each) != "-" for each in models.values())}
    rows = [[number, name_of(model), *(cell(model) for cell in columns.values())] for number, model in models.items()]
    return [["", "model", *columns], *rows]


def method(evaluation: Evaluation) -> str | None:
    if evaluation.inputs is None:
        return None
    return f"{evaluation.inputs}: {evaluation.tokens:,} tokens in {plural(evaluation.sequences, 'sequence')}"


def remarks(evaluation: Evaluation) -> list[str]:
    lines = list(evaluation.notes)
    for number, model in numbered(evaluation).items():
        label = f"model {number}" if number.isdecimal() else "the original"
        lines += [f"{label} has no figures: {model.error}"] if model.error else []
        lines += [f"{label}: {note}" for note in model.notes]
    return lines
