"""A report as one self-contained HTML page. Everything that comes from a model is escaped."""

from __future__ import annotations

import html
import math
from collections.abc import Iterable, Sequence
from importlib import resources

from onnx_qmoe.report import comparison, summary
from onnx_qmoe.report.evaluation import Evaluation
from onnx_qmoe.report.plot import loss_against_bytes
from onnx_qmoe.report.records import LayerCheck, Report, Validation
from onnx_qmoe.text import printable

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_BAR_REM = 10


def _text(content: object) -> str:
    return html.escape(printable(str(content)))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are HTML."""
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    head = "".join(f"<th>{_text(name)}</th>" for name in header)
    return f"<div class=scroll><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>" if body else ""


def _text_table(table: summary.Table) -> str:
    return _table(table[0], ([_text(cell) for cell in row] for row in table[1:]))


def _section(title: str, content: str) -> str:
    return f"<h2>{_text(title)}</h2>{content}" if content else ""


def _bullets(lines: Sequence[str]) -> str:
    return f"<ul>{''.join(f'<li>{_text(line)}</li>' for line in lines)}</ul>" if lines else ""


def _colour(ratio: float) -> str:
    """Pale to blue up to what the format should cost, then through to red at twice that."""
    if not ratio <= 1.4:
        return "#cf222e" if not ratio < 1.75 else "#e8912d"
    return f"hsl(208 60% {96 - 62 * min(max(ratio - 0.5, 0) / 0.9, 1):.0f}%)"


def _heat_map(layers: Sequence[LayerCheck]) -> str:
    widest = max((len(layer.quantization) for layer in layers), default=0)
    if not widest:
        return ""
    step = max(1, 2 ** math.ceil(math.log2(widest / 16)))
    head = "".join(f"<th>{expert if expert % step == 0 else ''}</th>" for expert in range(widest))
    rows = []
    for layer in layers:
        cells = (
            f'<td style="background:{_colour(error / max(layer.expected_quantization or 0, 5e-3))}" '
            f'title="layer {layer.index}, expert {expert}: {summary.percent(error)}"></td>'
            for expert, error in enumerate(layer.quantization)
        )
        rows.append(f"<tr><th>{layer.index}</th>{''.join(cells)}</tr>")
    key = " ".join(f'<span class=swatch style="background:{_colour(r)}"></span> {r:g}' for r in (0.6, 0.9, 1.2, 1.5, 2))
    about = f"<p>A row a layer, a column an expert. The colour is the error over what plain rounding costs: {key}</p>"
    return f"{about}<table class=heat><thead><tr><th></th>{head}</tr></thead><tbody>{''.join(rows)}</tbody></table>"


def _layer_errors(validation: Validation) -> str:
    finite = [layer.output for layer in validation.layers if layer.output and math.isfinite(layer.output)]
    rows = []
    for layer in validation.layers:
        length = _BAR_REM * (layer.output or 0) / max(finite) if layer.output in finite else 0
        figures = (
            layer.structure,
            layer.kernel,
            layer.wiring,
            max(layer.quantization, default=None),
            layer.expected_quantization,
        )
        bar = f'<span class=bar style="width:{length:.1f}rem"></span>{summary.percent(layer.output)}'
        flips = "-" if layer.routing_flips is None else str(layer.routing_flips)
        rows.append([str(layer.index), *map(summary.percent, figures), flips, bar])
    header = ("layer", "structure", "kernel", "wiring", "worst expert", "plain rounding", "routing flips", "output")
    return _table(header, rows)


def _model(report: Report) -> str:
    parts = [
        _section("Layers", _text_table(summary.layer_table(report))),
        _section("Refused", _bullets(summary.refusals(report))),
    ]
    if (validation := report.validation) is not None:
        parts += [
            _section("Failures", _bullets(summary.failures(validation))),
            _section("What ran, and what did not", _bullets(summary.caveats(validation))),
            _section("Outputs", _text_table(summary.output_table(validation))),
            _section("Error by layer", _layer_errors(validation)),
            _section("Weight error by expert", _heat_map(validation.layers)),
        ]
    return "".join(parts)


def render_page(report: Report) -> str:
    passed = report.validation is not None and report.validation.verdict == "passed"
    tone = "bad" if not report.ok else "good" if passed else "warn"
    facts = "".join(f"<tr><th>{_text(name)}</th><td>{_text(value)}</td></tr>" for name, value in summary.facts(report))
    models = "".join(f"<h1>{_text(part.input)}</h1>{_model(part)}" for part in report.models) or _model(report)
    return _document(
        report.command,
        f'<p><span class="verdict {tone}">{_text(summary.verdict(report))}</span></p>'
        f"{f'<p>{_text(report.error)}</p>' if report.error else ''}<table>{facts}</table>"
        f"{_section('Notes', _bullets(summary.notes(report)))}{models}",
    )


def render_evaluation(evaluation: Evaluation) -> str:
    method, plot = comparison.method(evaluation), loss_against_bytes(evaluation)
    parts = [
        f"<p>Compared on {_text(method)}.</p>" if method else "",
        f"<div class=figures>{_text_table(comparison.table(evaluation))}</div>",
        _section("Loss against size", plot and f"<p>Lower and further left is better.</p>{plot}"),
        _section("Notes", _bullets(comparison.remarks(evaluation))),
    ]
    return _document(evaluation.command, "".join(parts))


def _document(command: str, body: str) -> str:
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    return (
        '<!doctype html><html lang=en><meta charset=utf-8><meta name=viewport content="width=device-width">'
        f'<meta http-equiv=Content-Security-Policy content="{_POLICY}"><title>onnx-qmoe {command}</title>'
        f"<style>{style}</style><h1>onnx-qmoe {command}</h1>{body}</html>\n"
    )
