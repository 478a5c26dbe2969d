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


class Forecast:
    """A callback that adds the time left, from the pace so far and the work that is expected."""

    def __init__(self, callback: ProgressCallback | None, clock: Callable[[], float] = time.monotonic) -> None:
        self._callback, self._clock = callback, clock
        self._expected: list[tuple[str, float]] = []
        self._work, self._began = 0.0, 0.0  # of the current phase
        self._past_work, self._past_seconds = 0.0, 0.0

    def expect(self, phases: Iterable[tuple[str, float]]) -> None:
        """Later phases in order, each with its work in any one unit."""
        self._expected += phases

    def __call__(self, state: Progress) -> None:
        now = self._clock()
        if not state.done:
            self._begin(state.phase, now)
        share, elapsed = state.done / state.total if state.total else 0.0, now - self._began
        work_done = self._past_work + share * self._work
        left = elapsed * (1 - share) / share if share else None
        if work_done:
            pace = (self._past_seconds + elapsed * bool(self._work)) / work_done
            left = (pace * self._work if left is None else left) + pace * sum(work for _, work in self._expected)
        if self._callback is not None:
            self._callback(dataclasses.replace(state, seconds_left=left))

    def _begin(self, phase: str, now: float) -> None:
        if self._work:
            self._past_work += self._work
            self._past_seconds += now - self._began
        self._work, self._began = 0.0, now
        while not self._work and any(name == phase for name, _ in self._expected):
            name, work = self._expected.pop(0)
            self._work = work if name == phase else 0.0
