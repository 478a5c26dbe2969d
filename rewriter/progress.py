"""How the steps tell a caller where they are."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable
from typing import TypeAlias


@dataclasses.dataclass(frozen=True)
class Progress:
    """`done` of `total` units of one phase. `total` is 0 where it is not known."""

    phase: str
    done: int = 0
    total: int = 0
    unit: str = ""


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
