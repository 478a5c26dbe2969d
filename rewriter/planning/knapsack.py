"""Picks one choice for each site, by the error that each should add: its `total` times the site's sensitivity."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from onnx_qmoe.ops.site import Site
from onnx_qmoe.planning.choices import Choice

_SIZES = 1 << 16  # that are told apart between the smallest model and the largest

Options = Mapping[Site, Sequence[Choice]]
Sensitivity = Mapping[Site, float]
Chosen = dict[Site, Choice]


def error_of(chosen: Mapping[Site, Choice], sensitivity: Sensitivity) -> float:
    return sum(sensitivity[site] * choice.total for site, choice in chosen.items())


def least_bytes(options: Options) -> int:
    return sum(min(choice.nbytes for choice in each) for each in options.values())


def within(options: Options, sensitivity: Sensitivity, most_bytes: float) -> Chosen:
    """Finds the least error that fits, by dynamic programming. So more bytes never give more of it."""
    ranked = {site: sorted(each, key=lambda choice: choice.nbytes) for site, each in options.items()}
    unit = 1 + sum(each[-1].nbytes - each[0].nbytes for each in ranked.values()) // _SIZES
    costs = {site: [-((each[0].nbytes - one.nbytes) // unit) for one in each] for site, each in ranked.items()}
    spare = max(0, min(int(most_bytes - least_bytes(options)) // unit, sum(each[-1] for each in costs.values())))
    least, picks = np.zeros(spare + 1), {}  # for the sites so far, by the units that they may take
    for site, each in ranked.items():
        errors = np.full((len(each), spare + 1), np.inf)
        for row, choice, cost in zip(errors, each, costs[site], strict=True):
            row[cost:] = least[: len(row[cost:])] + sensitivity[site] * choice.total
        least, picks[site] = errors.min(axis=0), errors.argmin(axis=0).astype(np.uint8)
    chosen = {}
    for site in reversed(ranked):
        pick = picks[site][spare]
        chosen[site], spare = ranked[site][pick], spare - costs[site][pick]
    return chosen


def _upgrades(options: Options, sensitivity: Sensitivity) -> Iterator[Chosen]:
    """Yields each site's smallest choice, and then step by step whatever saves most error for each byte."""
    chosen = {site: min(each, key=lambda choice: (choice.nbytes, choice.total)) for site, each in options.items()}
    while True:
        yield chosen
        best, step = 0.0, {}
        for site, now in chosen.items():
            for choice in options[site]:
                gain = sensitivity[site] * (now.total - choice.total) / max(1, choice.nbytes - now.nbytes)
                if gain > best:
                    best, step = gain, {site: choice}
        if not step:
            return
        chosen = chosen | step


def harmless(options: Options, sensitivity: Sensitivity, bound: float) -> Chosen:
    """Upgrades until the error is within the bound, or nothing is left to upgrade."""
    for chosen in _upgrades(options, sensitivity):
        if error_of(chosen, sensitivity) <= bound:
            break
    return chosen


def at_the_knee(options: Options, sensitivity: Sensitivity, weights: int) -> Chosen:
    """Upgrades while the error falls at a pace that would halve it with one more bit a weight.

    `weights` counts those of all the sites.
    """
    steps = _upgrades(options, sensitivity)
    now = next(steps)
    for then in steps:
        bits = 8 * sum(then[site].nbytes - now[site].nbytes for site in now) / weights
        if error_of(then, sensitivity) > 0.5**bits * error_of(now, sensitivity):
            break
        now = then
    return now
