"""Chooses each layer's format by damage per byte."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from onnx_qmoe.qmoe.formats import FORMATS, Precision

Key = TypeVar("Key", bound=Hashable)

DEFAULT_HEADROOM = 0.08  # of the experts' bytes


class Choice(NamedTuple):
    precision: Precision
    nbytes: int
    damage: float


def alternatives(usual: Precision, target: str) -> list[Precision]:
    """Other widths and blocks that run as fast. Zero points are kept only where the user asked for them."""
    blocks = {"int8": (128, 32), "int4": (32, 64, 128), "int3": (32, 128), "int2": (32, 128)}
    others = [Precision(FORMATS[name], block, usual.zero_points) for name, sizes in blocks.items() for block in sizes]
    return [usual, *(other for other in others if other != usual and other.runs_on(target))]


def allocate(options: Mapping[Key, Sequence[Choice]], budget: int) -> dict[Key, Choice] | None:
    """Start from each layer's smallest choice, and keep taking the step that mends most damage for each byte."""
    chosen = {key: min(choices, key=lambda choice: choice.nbytes) for key, choices in options.items()}
    if (spare := budget - sum(choice.nbytes for choice in chosen.values())) < 0:
        return None
    while steps := [
        ((now.damage - choice.damage) / max(1, choice.nbytes - now.nbytes), key, choice)
        for key, now in chosen.items()
        for choice in options[key]
        if choice.damage < now.damage and choice.nbytes - now.nbytes <= spare
    ]:
        _, key, choice = max(steps, key=lambda step: step[0])
        spare -= choice.nbytes - chosen[key].nbytes
        chosen[key] = choice
    return chosen
