"""How the steps tell a caller where they are."""

from __future__ import annotations

import dataclasses
import threading
import time
from collections.abc import Callable, Iterable
from typing import TypeAlias


@dataclasses.dataclass(frozen=True)
class Progress:
    """`done` of `total` units of one phase. `total` is 0 where it is not known."""

    phase: str
    done: int = 0
    total: int = 0
    unit: str = ""
    seconds_left: float | None = None  # an estimate for the whole run, once there is one
    is_notice: bool = False  # whether `phase` is a sentence that stays true, and no step


ProgressCallback: TypeAlias = Callable[[Progress], None]


class Phase:
    """Counts one phase's work, from any thread."""

    def __init__(self, callback: ProgressCallback | None, name: str, total: int = 0, unit: str = "") -> None:
        self._callback = callback
        self._state = Progress(name, 0, total, unit)
        self._lock = threading.Lock()
        self.advance(0)

    def advance(self, units: int = 1) -> None:
        with self._lock:
            self._state = dataclasses.replace(self._state, done=self._state.done + units)
            if self._callback is not None:
                self._callback(self._state)


class _Stopwatch:
    """Times the steps of one phase, as (seconds, share of the phase).

    The slowest step is left out of the rate, since the first to need a kernel waits some 12 s for its compilation.
    """

    def __init__(self, work: float, now: float) -> None:
        self.work = work
        self.share = 0.0
        self.steady_seconds = self.steady_share = 0.0
        self._slowest = (0.0, 0.0)
        self._last_time = now

    def record(self, share: float, now: float) -> None:
        if share <= self.share:
            return
        step = (now - self._last_time, share - self.share)
        self._last_time, self.share = now, share
        (seconds, gain), self._slowest = sorted((step, self._slowest))
        self.steady_seconds += seconds
        self.steady_share += gain


class Forecast:
    """A callback that adds the time left, from the pace so far and the work that is expected."""

    def __init__(self, callback: ProgressCallback | None, clock: Callable[[], float] = time.monotonic) -> None:
        self._callback, self._clock = callback, clock
        self._expected: list[tuple[str, float]] = []
        self._said: set[str] = set()
        self._phases = [_Stopwatch(0, clock())]  # the last is the current one

    def expect(self, phases: Iterable[tuple[str, float]]) -> None:
        """Announces later phases in order, each with its work in any one unit."""
        self._expected += phases

    def notify(self, sentence: str) -> None:
        """Says something once, however often the steps come to it."""
        if self._callback is not None and sentence not in self._said:
            self._said.add(sentence)
            self._callback(Progress(sentence, is_notice=True))

    def __call__(self, state: Progress) -> None:
        if not state.done:
            self._begin(state.phase)
        elif state.total:
            self._phases[-1].record(min(state.done / state.total, 1), self._clock())
        if self._callback is not None:
            self._callback(dataclasses.replace(state, seconds_left=self._seconds_left()))

    def _begin(self, phase: str) -> None:
        """Starts timing a phase, and drops the announced phases that were skipped before it."""
        work = 0.0
        for position, (name, announced) in enumerate(self._expected):
            if name == phase:
                work = announced
                del self._expected[: position + 1]
                break
        self._phases.append(_Stopwatch(work, self._clock()))

    def _seconds_left(self) -> float | None:
        current, pace = self._phases[-1], self._pace()
        if current.steady_share:
            left = (1 - current.share) * current.steady_seconds / current.steady_share
        elif pace is not None:
            left = (1 - current.share) * current.work * pace
        else:
            return None
        if pace is not None:
            left += pace * sum(work for _, work in self._expected)
        return left

    def _pace(self) -> float | None:
        """Returns the seconds that a unit of the announced work takes, once that has been measured."""
        timed = [phase for phase in self._phases if phase.work and phase.steady_share]
        if not timed:
            return None
        return sum(phase.steady_seconds for phase in timed) / sum(phase.work * phase.steady_share for phase in timed)
