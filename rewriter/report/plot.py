"""Each model's loss against its bytes, as inline SVG."""

from __future__ import annotations

import html
import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

from onnx_qmoe.report.comparison import name_of
from onnx_qmoe.report.evaluation import Evaluation
from onnx_qmoe.text import printable

_WIDTH, _HEIGHT = 760, 400
_LEFT, _RIGHT, _TOP, _BOTTOM = 84, 730, 20, 345
_LINE, _CHARACTER, _LONGEST_NAME = 16, 7, 36
_WIDEST_LINEAR = 30  # times between the least loss and the most
_UNITS = {"GB": 1e9, "MB": 1e6, "kB": 1e3, "B": 1}


class _Point(NamedTuple):
    number: int
    name: str
    nbytes: int
    loss: float
    spread: float


def _ticks(low: float, high: float) -> list[float]:
    """About five round numbers that take in both ends."""
    rough = (high - low) / 5
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [step * count for count in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _scale(ticks: Sequence[float], start: float, end: float) -> Callable[[float], float]:
    return lambda value: round(start + (end - start) * (value - ticks[0]) / (ticks[-1] - ticks[0]), 1)


def _loss_axis(points: Sequence[_Point]) -> tuple[list[float], Callable[[float], float]]:
    """Logarithmic where one poor model would flatten the others."""
    least, most = min(point.loss for point in points), max(point.loss + point.spread for point in points)
    if least <= 0 or most < _WIDEST_LINEAR * least:
        ticks = _ticks(0, 1.1 * most or 1)
        return ticks, _scale(ticks, _BOTTOM, _TOP)
    powers = range(math.floor(math.log10(least)), math.ceil(math.log10(most)) + 1)
    ticks, scale = [10.0**power for power in powers], _scale(powers, _BOTTOM, _TOP)
    return ticks, lambda loss: scale(math.log10(max(loss, ticks[0])))


def _short_name(name: str, names: Sequence[str]) -> str:
    """Without the folders that all share, and the file name that most models have."""
    short = PurePath(name.removesuffix(f"{os.sep}model.onnx"))
    for folder in short.parents:
        if all(PurePath(each).is_relative_to(folder) for each in names):
            short = short.relative_to(folder)
            break
    text = str(short)
    return text if len(text) <= _LONGEST_NAME else f"...{text[3 - _LONGEST_NAME :]}"


def _words(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{html.escape(printable(text))}</text>'


def _line(kind: str, x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<line class="{kind}" x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}"/>'


def _marks(points: Sequence[_Point], across: Callable[[float], float], up: Callable[[float], float]) -> Iterator[str]:
    taken: list[tuple[float, float, float]] = []  # each label's left, right and baseline
    for point in sorted(points, key=lambda point: point.loss):
        x, y = across(point.nbytes), up(point.loss)
        yield _line("spread", x, up(max(0, point.loss - point.spread)), x, up(point.loss + point.spread))
        yield f'<circle cx="{x}" cy="{y}" r="4"><title>{html.escape(printable(point.name))}</title></circle>'
        name = _short_name(point.name, [each.name for each in points])
        label, baseline = f"{point.number}: {name}", y - 6
        is_right = x + _CHARACTER * len(label) < _RIGHT
        start = x + 8 if is_right else x - 8
        left, right = sorted((start, start + _CHARACTER * len(label) * (1 if is_right else -1)))
        for other_left, other_right, other_baseline in taken:
            if left < other_right and other_left < right:
                baseline = min(baseline, other_baseline - _LINE)
        if baseline < y - 6:
            yield _line("leader", x, y, start, baseline)
        taken.append((left, right, baseline))
        yield _words(start, baseline, label, "start" if is_right else "end")


def loss_against_bytes(evaluation: Evaluation) -> str:
    """Empty if no model has figures. The original is left out: it would squeeze the others into a corner."""
    points = []
    for number, model in enumerate(evaluation.models, 1):
        loss = model.relative_error if model.kl is None else model.kl
        if loss is not None and math.isfinite(loss):
            points.append(_Point(number, name_of(model), model.bytes, loss, model.kl_standard_error or 0))
    if not points:
        return ""
    least, most = min(point.nbytes for point in points), max(point.nbytes for point in points)
    margin = max(0.08 * (most - least), 0.02 * most, 1)
    sizes = _ticks(max(0, least - margin), most + margin)
    across, (losses, up) = _scale(sizes, _LEFT, _RIGHT), _loss_axis(points)
    unit = next(name for name, nbytes in _UNITS.items() if nbytes <= sizes[-1])
    title = "KL, nats a token" if any(model.kl is not None for model in evaluation.models) else "relative error"

    parts = []
    for tick in sizes:
        parts.append(_line("grid", across(tick), _TOP, across(tick), _BOTTOM))
        parts.append(_words(across(tick), _BOTTOM + 18, f"{tick / _UNITS[unit]:g}"))
    for tick in losses:
        parts.append(_line("grid", _LEFT, up(tick), _RIGHT, up(tick)))
        parts.append(_words(_LEFT - 8, up(tick) + 4, f"{tick:g}", "end"))
    parts.append(_words((_LEFT + _RIGHT) / 2, _HEIGHT - 10, f"size, {unit}"))
    parts.append(f'<g transform="rotate(-90)">{_words(-(_TOP + _BOTTOM) / 2, 14, title)}</g>')
    parts += _marks(points, across, up)
    opening = f'<svg class="plot" viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{title}, against size">'
    return f"{opening}{''.join(parts)}</svg>"
