"""An evaluation in words and a table, for the terminal and for the page."""

from __future__ import annotations

from collections.abc import Callable

from onnx_qmoe.report.evaluation import Evaluation, ModelFigures
from onnx_qmoe.report.summary import Table, or_dash, percent, three_digits
from onnx_qmoe.text import plural, size


def _rate(tokens: float) -> str:
    if tokens >= 100:
        return f"{tokens:,.0f}"
    return f"{tokens:.3g}"


def _kl(model: ModelFigures) -> str:
    if model.kl_standard_error is None:
        return or_dash(model.kl, three_digits)
    return f"{model.kl:.3g} +/- {model.kl_standard_error:.2g}"


def _ran_on(model: ModelFigures) -> str:
    if model.error or model.provider is None:
        return "-"
    if model.stand_ins:
        return f"{model.provider}, as a copy"
    return model.provider


_COLUMNS: dict[str, Callable[[ModelFigures], str]] = {
    "size": lambda model: size(model.bytes),
    "KL": _kl,
    "KL p99": lambda model: or_dash(model.kl_p99, three_digits),
    "KL, 2nd half": lambda model: or_dash(model.kl_second_half, three_digits),
    "top-1": lambda model: percent(model.top1),
    "perplexity": lambda model: or_dash(model.perplexity, "{:,.3f}".format),
    "perplexity, 2nd half": lambda model: or_dash(model.perplexity_second_half, "{:,.3f}".format),
    "relative error": lambda model: percent(model.relative_error),
    "prefill/s": lambda model: or_dash(model.prefill_tokens_per_second, _rate),
    "decode/s": lambda model: or_dash(model.decode_tokens_per_second, _rate),
    "memory": lambda model: or_dash(model.peak_memory, size),
    "GPU memory": lambda model: or_dash(model.gpu_memory, size),
    "ran on": _ran_on,
}


def _numbered(evaluation: Evaluation) -> dict[str, ModelFigures]:
    return {"original": evaluation.original} | {str(n): model for n, model in enumerate(evaluation.models, 1)}


def name_of(model: ModelFigures) -> str:
    return model.path or "(in memory)"


def table(evaluation: Evaluation) -> Table:
    """Makes a row for each model, and leaves out the columns in which none has a figure."""
    models = _numbered(evaluation)
    columns = {title: cell for title, cell in _COLUMNS.items() if any(cell(each) != "-" for each in models.values())}
    rows = [[number, name_of(model), *(cell(model) for cell in columns.values())] for number, model in models.items()]
    return [["", "model", *columns], *rows]


def method(evaluation: Evaluation) -> str | None:
    """Says what the models were compared on."""
    if evaluation.inputs is None:
        return None
    return f"{evaluation.inputs}: {evaluation.tokens:,} tokens in {plural(evaluation.sequences, 'sequence')}"


def remarks(evaluation: Evaluation) -> list[str]:
    lines = list(evaluation.notes)
    others = {f"model {number}": model for number, model in enumerate(evaluation.models, 1)}
    for label, model in {"the original": evaluation.original, **others}.items():
        if model.error:
            lines.append(f"{label} has no figures: {model.error}")
        lines += [f"{label}: {note}" for note in model.notes]
    return lines
