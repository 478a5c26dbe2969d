"""What each `--effort` spends on calibration."""

from __future__ import annotations

from typing import NamedTuple


class Effort(NamedTuple):
    name: str
    calibrates: bool  # on the built-in text, where no other is given
    most_tokens: int
    most_tokens_on_a_gpu: int
    tokens_a_column: int  # that are enough for the average expert; twice as many lower its error by a twenty-fifth
    tuning_rounds: int = 0  # a second gains about 1%
    samples: bool = False  # whether, on a GPU, the model writes what the built-in text lacks


FAST = Effort("fast", False, 1 << 14, 1 << 14, 3)
EFFORTS = {
    each.name: each
    for each in (
        FAST,
        Effort("default", True, 1 << 14, 1 << 15, 3),
        Effort("best", True, 1 << 16, 1 << 17, 32, tuning_rounds=1, samples=True),
    )
}
