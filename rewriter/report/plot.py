"""Lays out the plot of each model's loss against its size. evaluation.html.jinja draws it."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import NamedTuple

from onnx_qmoe.report.comparison import name_of
from onnx_qmoe.report.evaluation import Evaluation

_WIDTH, _HEIGHT = 760, 400
_LEFT, _RIGHT, _TOP, _BOTTOM = 84, 730, 20, 345
_LINE_HEIGHT, _CHARACTER_WIDTH, _LONGEST_NAME = 16, 7, 36
_WIDEST_LINEAR = 30  # the ratio of the largest loss to the smallest, up to which the axis is linear
_UNITS = {"GB": 1e9, "MB": 1e6, "kB": 1e3, "B": 1}


Scale = Callable[[float], float]  # from a value to a coordinate


class Line(NamedTuple):
    kind: str  # its CSS class
    x1: float
    y1: float
    x2: float
    y2: float


class Label(NamedTuple):
    x: float
    y: float
    text: str
    anchor: str = "middle"

    @property
    def extent(self) -> tuple[float, float]:
        """The left and right edge of a label that is anchored at its start or its end."""
        width = _CHARACTER_WIDTH * len(self.text)
        if self.anchor == "end":
            return self.x - width, self.x
        return self.x, self.x + width


class Mark(NamedTuple):
    """One model in the plot."""

    x: float
    y: float
    name: str
    spread: Line
    label: Label
    leader: Line | None  # to a label that had to move away


class Plot(NamedTuple):
    ticks: list[tuple[Line, Label]]
    size_title: Label
    loss_title: Label
    marks: list[Mark]
    view_box: str = f"0 0 {_WIDTH} {_HEIGHT}"


class _Point(NamedTuple):
    number: int
    name: str
    nbytes: int
    loss: float
    spread: float


def _ticks(low: float, high: float) -> list[float]:
    """Chooses about five round numbers that span both ends."""
    rough = (high - low) / 5
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [step * count for count in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _scale(ticks: Sequence[float], start: float, end: float) -> Scale:
    return lambda value: round(start + (end - start) * (value - ticks[0]) / (ticks[-1] - ticks[0]), 1)


def _loss_axis(points: Sequence[_Point]) -> tuple[list[float], Scale]:
    """Returns the ticks and the scale, which is logarithmic where one poor model would flatten the others."""
    least, most = min(point.loss for point in points), max(point.loss + point.spread for point in points)
    if least <= 0 or most < _WIDEST_LINEAR * least:
        ticks = _ticks(0, 1.1 * most or 1)
        return ticks, _scale(ticks, _BOTTOM, _TOP)
    powers = range(math.floor(math.log10(least)), math.ceil(math.log10(most)) + 1)
    ticks, scale = [10.0**power for power in powers], _scale(powers, _BOTTOM, _TOP)
    return ticks, lambda loss: scale(math.log10(max(loss, ticks[0])))


def _short_name(name: str, names: Sequence[str]) -> str:
    """Shortens a path by the folders that all of `names` share, and by the usual file name."""
    short = PurePath(name.removesuffix(f"{os.sep}model.onnx"))
    for folder in short.parents:
        if all(PurePath(each).is_relative_to(folder) for each in names):
            short = short.relative_to(folder)
            break
    text = str(short)
    if len(text) > _LONGEST_NAME:
        return f"...{text[3 - _LONGEST_NAME :]}"
    return text


def _beside(x: float, y: float, text: str) -> Label:
    """Puts a label to the right of a point, or to the left if it would leave the plot."""
    if x + _CHARACTER_WIDTH * len(text) < _RIGHT:
        return Label(x + 8, y - 6, text, "start")
    return Label(x - 8, y - 6, text, "end")


def _above(label: Label, others: Sequence[Label]) -> Label:
    """Moves a label up until it is above all others in its columns."""
    left, right = label.extent
    for other in others:
        other_left, other_right = other.extent
        if left < other_right and other_left < right:
            label = label._replace(y=min(label.y, other.y - _LINE_HEIGHT))
    return label


def _marks(points: Sequence[_Point], across: Scale, up: Scale) -> list[Mark]:
    marks: list[Mark] = []
    names = [point.name for point in points]
    for point in sorted(points, key=lambda point: point.loss):
        x, y = across(point.nbytes), up(point.loss)
        spread = Line("spread", x, up(max(0, point.loss - point.spread)), x, up(point.loss + point.spread))
        beside = _beside(x, y, f"{point.number}: {_short_name(point.name, names)}")
        label = _above(beside, [mark.label for mark in marks])
        leader = None
        if label != beside:
            leader = Line("leader", x, y, label.x, label.y)
        marks.append(Mark(x, y, point.name, spread, label, leader))
    return marks


def _points(evaluation: Evaluation) -> list[_Point]:
    """Lists the models that have a loss. The original is left out: it would squeeze the others into a corner."""
    points = []
    for number, model in enumerate(evaluation.models, 1):
        loss = model.kl
        if loss is None:
            loss = model.relative_error
        if loss is not None and math.isfinite(loss):
            points.append(_Point(number, name_of(model), model.bytes, loss, model.kl_standard_error or 0))
    return points


def loss_against_bytes(evaluation: Evaluation) -> Plot | None:
    """Lays out the plot, or returns None if no model has a loss."""
    points = _points(evaluation)
    if not points:
        return None
    least, most = min(point.nbytes for point in points), max(point.nbytes for point in points)
    margin = max(0.08 * (most - least), 0.02 * most, 1)
    sizes = _ticks(max(0, least - margin), most + margin)
    across = _scale(sizes, _LEFT, _RIGHT)
    losses, up = _loss_axis(points)
    unit = next(name for name, nbytes in _UNITS.items() if nbytes <= sizes[-1])
    measure = "relative error"
    if any(model.kl is not None for model in evaluation.models):
        measure = "KL, nats a token"

    ticks = []
    for size in sizes:
        x = across(size)
        ticks.append((Line("grid", x, _TOP, x, _BOTTOM), Label(x, _BOTTOM + 18, f"{size / _UNITS[unit]:g}")))
    for loss in losses:
        y = up(loss)
        ticks.append((Line("grid", _LEFT, y, _RIGHT, y), Label(_LEFT - 8, y + 4, f"{loss:g}", "end")))
    size_title = Label((_LEFT + _RIGHT) / 2, _HEIGHT - 10, f"size, {unit}")
    loss_title = Label(-(_TOP + _BOTTOM) / 2, 14, measure)  # in coordinates that are turned upright
    return Plot(ticks, size_title, loss_title, _marks(points, across, up))
