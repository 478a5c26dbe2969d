"""Turns each signal that would end the process into a KeyboardInterrupt, so that the run cleans up first."""

from __future__ import annotations

import _thread
import signal
import sys
import threading
from typing import NamedTuple

# Not those of a crash, after which no code can be trusted. Python makes an OSError of SIGPIPE and SIGXFSZ.
_EVERYWHERE = ("INT", "TERM", "HUP", "QUIT", "BREAK", "ABRT", "ALRM", "VTALRM", "PROF", "USR1", "USR2", "XCPU")
_ON_LINUX = ("IO", "PWR", "STKFLT")
_WORDS = {signal.SIGINT.value: "interrupted", signal.SIGTERM.value: "terminated"}
_SECONDS_TO_RETRY = 0.05


class Stop(NamedTuple):
    message: str
    status: int


def _terminating_signals() -> list[int]:
    names, numbers = list(_EVERYWHERE), list[int]()
    if sys.platform == "linux":
        names += _ON_LINUX
        numbers += range(signal.SIGRTMIN, signal.SIGRTMAX + 1)
    return numbers + [getattr(signal, f"SIG{name}") for name in names if hasattr(signal, f"SIG{name}")]


class Signals:
    """Handles the terminating signals, and remembers the first that came."""

    def __init__(self) -> None:
        self._first: int | None = None

    def install(self) -> None:
        """Handles each signal but those that are ignored, as under nohup or in a shell's background job."""
        for number in _terminating_signals():
            if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                signal.signal(number, self._interrupt)
        sys.unraisablehook = self._repeat_a_lost_interrupt

    def ignore(self) -> None:
        """Ignores the signals from now on, since the exit status is settled."""
        for number in _terminating_signals():
            if signal.getsignal(number) == self._interrupt:
                signal.signal(number, signal.SIG_IGN)

    @property
    def stop(self) -> Stop | None:
        """How the process is to end, if a signal has come."""
        if self._first is None:
            return None
        message = _WORDS.get(self._first, f"stopped by a signal: {signal.strsignal(self._first)}")
        return Stop(message, 128 + self._first)

    def _interrupt(self, number: int, _: object) -> None:
        if self._first is None:
            self._first = number
        elif sys.exception() is not None:
            return  # the clean-up is under way, and a closing terminal signals twice
        raise KeyboardInterrupt

    def _repeat_a_lost_interrupt(self, lost: sys.UnraisableHookArgs) -> None:
        """Raises an interrupt again if it came in a finalizer, where Python drops it."""
        if self._first is None or lost.exc_type is not KeyboardInterrupt:
            sys.__unraisablehook__(lost)
            return
        threading.Timer(_SECONDS_TO_RETRY, _thread.interrupt_main, [self._first]).start()
