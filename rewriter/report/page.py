"""A report as one self-contained HTML page. The templates escape every value, so text from a model stays text."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from importlib import resources

import jinja2
from markupsafe import Markup

from onnx_qmoe.report import comparison, summary
from onnx_qmoe.report.evaluation import Evaluation
from onnx_qmoe.report.plot import loss_against_bytes
from onnx_qmoe.report.records import LayerCheck, Report
from onnx_qmoe.text import printable

_LONGEST_BAR_REM = 10
_MOST_COLUMN_LABELS = 16
_LEAST_EXPECTED_ERROR = 5e-3


def _source(name: str) -> str:
    """Reads a template without its line breaks and indentation, which would be most of a large heat map."""
    return re.sub(r"\n\s*", "", resources.files(__package__).joinpath(name).read_text(encoding="utf-8"))


def _without_control_characters(value: object) -> str:
    if isinstance(value, Markup):  # the output of a macro
        return value
    return printable(str(value))


_TEMPLATES = jinja2.Environment(
    loader=jinja2.FunctionLoader(_source),
    autoescape=True,
    finalize=_without_control_characters,
    undefined=jinja2.StrictUndefined,
)
_TEMPLATES.filters["percent"] = summary.percent


def render_page(report: Report) -> str:
    page = _TEMPLATES.get_template("report.html.jinja").render(
        report=report,
        summary=summary,
        tone=_tone,
        bars=_bars,
        column_labels=_column_labels,
        error_ratio=_error_ratio,
        colour=_colour,
    )
    return f"{page}\n"


def render_evaluation(evaluation: Evaluation) -> str:
    page = _TEMPLATES.get_template("evaluation.html.jinja").render(
        report=evaluation, comparison=comparison, plot=loss_against_bytes(evaluation)
    )
    return f"{page}\n"


def _tone(report: Report) -> str:
    """Returns the CSS class of the verdict."""
    if not report.ok:
        return "bad"
    if report.validation is not None and report.validation.verdict == "passed":
        return "good"
    return "warn"


def _bars(layers: Sequence[LayerCheck]) -> list[tuple[LayerCheck, float]]:
    """Pairs each layer with the length of the bar for its output's error, in rem."""
    errors = [_finite_or_zero(layer.output) for layer in layers]
    largest = max(errors) or 1
    return [(layer, _LONGEST_BAR_REM * error / largest) for layer, error in zip(layers, errors, strict=True)]


def _finite_or_zero(error: float | None) -> float:
    if error is None or not math.isfinite(error):
        return 0
    return error


def _column_labels(experts: int) -> list[str]:
    """Numbers the heat map's columns, leaving out some where there are many."""
    step = max(1, 2 ** math.ceil(math.log2(experts / _MOST_COLUMN_LABELS)))
    labels = [""] * experts
    labels[::step] = map(str, range(0, experts, step))
    return labels


def _error_ratio(error: float, layer: LayerCheck) -> float:
    """Divides an expert's error by that of plain rounding."""
    return error / max(layer.expected_quantization or 0, _LEAST_EXPECTED_ERROR)


def _colour(ratio: float) -> str:
    """Shades an error from pale to blue while it is near that of plain rounding, then orange, then red."""
    if ratio <= 1.4:
        depth = min(max(ratio - 0.5, 0) / 0.9, 1)
        return f"hsl(208 60% {96 - 62 * depth:.0f}%)"
    if ratio < 1.75:
        return "#e8912d"
    return "#cf222e"
