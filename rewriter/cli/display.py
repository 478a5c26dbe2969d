"""Progress on stderr and results on stdout. Nothing is read as markup, so text from a model stays text."""

from __future__ import annotations

import contextlib
import re
import sys
import time
from collections.abc import Iterator
from typing import TextIO

import click

from onnx_qmoe.errors import RefusedError
from onnx_qmoe.progress import Progress, ProgressCallback
from onnx_qmoe.report import comparison, summary
from onnx_qmoe.report.evaluation import Evaluation
from onnx_qmoe.report.records import Report, Validation
from onnx_qmoe.text import duration, printable, size

_SECONDS_BETWEEN_LINES = 10
_LISTED_FAILURES = 8
_LABEL_WIDTH = 12
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def _write(text: str, output: TextIO | None) -> None:
    """Writes escapes for what the stream cannot encode."""
    if output is None:  # it was closed before we started
        return
    encoding = output.encoding or "utf-8"
    click.echo(text.encode(encoding, "backslashreplace").decode(encoding), output, nl=False)


def say(line: str = "", err: bool = False) -> None:
    """Prints a line, with escapes for control characters."""
    _write(f"{printable(line)}\n", sys.stderr if err else sys.stdout)


def stream(text: str) -> None:
    """Prints a piece of a model's answer, with its lines and tabs, and escapes for other control characters."""
    _write(_CONTROL.sub(lambda found: printable(found[0]), text), sys.stdout)


def _status(state: Progress, seconds: float) -> str:
    parts = []
    if state.total:
        parts.append(_amount(state, seconds))
    if state.seconds_left is not None:
        parts.append(f"about {duration(state.seconds_left)} left in all")
    return "; ".join(parts)


def _amount(state: Progress, seconds: float) -> str:
    if state.unit == "%":
        return f"{state.done}%"
    if state.unit != "B":
        return f"{state.done}/{state.total} {state.unit}"
    amount = f"{size(state.done)} of {size(state.total)}"
    if state.done and seconds:
        amount += f", {size(state.done / seconds)}/s"
    return amount


@contextlib.contextmanager
def showing_progress(quiet: bool) -> Iterator[ProgressCallback | None]:
    if quiet:
        yield None
    elif sys.stderr is not None and sys.stderr.isatty():
        with _bar() as callback:
            yield callback
    else:
        yield _Lines()


class _Lines:
    """Shows progress as plain lines, for a log or a pipe."""

    def __init__(self) -> None:
        self._started = self._shown = time.monotonic()

    def __call__(self, state: Progress) -> None:
        now = time.monotonic()
        if not state.done:
            self._started = self._shown = now
            say(state.phase, err=True)
        elif now - self._shown > _SECONDS_BETWEEN_LINES or (state.done == state.total and state.unit == "B"):
            self._shown = now
            say(f"{state.phase}: {_status(state, now - self._started)}", err=True)


@contextlib.contextmanager
def _bar() -> Iterator[ProgressCallback]:
    from rich import progress
    from rich.console import Console

    label, amount = (
        progress.TextColumn(field, markup=False) for field in ("{task.description}", "{task.fields[amount]}")
    )
    columns = (label, progress.BarColumn(), amount)
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:

        def show(state: Progress) -> None:
            if state.is_notice:
                bar.console.print(state.phase, markup=False, highlight=False)
                return
            if not state.done:
                for finished in bar.task_ids:
                    bar.remove_task(finished)
                bar.add_task(state.phase, total=state.total or None, amount="")
            task = bar.tasks[-1]
            bar.update(task.id, completed=state.done, amount=_status(state, task.elapsed or 0))

        yield show


def _labelled(label: str, text: str) -> None:
    say(f"{label:<{_LABEL_WIDTH}}{text}")


def _table(table: summary.Table, indent: int = 0) -> None:
    if len(table) < 2:
        return
    rows = [[printable(cell) for cell in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        say(" " * indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _validation(validation: Validation) -> None:
    figures = summary.layer_figures(validation)
    if figures:
        _labelled("worst layer", figures)
    _table(summary.output_table(validation), _LABEL_WIDTH)
    failures = summary.failures(validation)
    for failure in failures[:_LISTED_FAILURES]:
        _labelled("failure", failure)
    if len(failures) > _LISTED_FAILURES:
        _labelled("failure", f"and {len(failures) - _LISTED_FAILURES} more; --report lists them all")


def _evaluation(evaluation: Evaluation) -> None:
    _table(comparison.table(evaluation))
    say()
    method = comparison.method(evaluation)
    if method:
        _labelled("compared on", method)
    for remark in comparison.remarks(evaluation):
        _labelled("note", remark)


def show_report(report: Report | Evaluation) -> None:
    if isinstance(report, Evaluation):
        _evaluation(report)
        return
    parts = report.models or [report]
    for part in parts:
        if len(parts) > 1:
            _labelled("model", part.input or "")
        if report.command == "inspect" and part.layers:
            _table(summary.layer_table(part))
            say()
        for refusal in summary.refusals(part):
            _labelled("refused", refusal)
        if len(parts) > 1 and part.validation is not None:
            _validation(part.validation)
    if report.exit_status == RefusedError.exit_status and report.command != "inspect":
        return
    for name, value in summary.facts(report):
        _labelled(name, value)
    if len(parts) == 1 and report.validation is not None:
        _validation(report.validation)
    if report.command != "inspect":
        _labelled("validation", summary.verdict(report))
    caveats = [line for part in parts if part.validation for line in summary.caveats(part.validation)]
    for note in dict.fromkeys([*caveats, *summary.notes(report)]):
        _labelled("note", note)
