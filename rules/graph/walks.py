"""The two ways through a graph: `walk` collects, and a `memoized` function recurses. Neither limits the depth."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeAlias, TypeVar, cast

Item = TypeVar("Item", bound=Hashable)
Analysis = TypeVar("Analysis", bound=Callable[..., Any])
Memos: TypeAlias = dict[Any, dict[Any, Any]]

NEARBY = 48  # a search for something that may be absent gives up after this many nodes
_CALLS_PER_STAGE = 64  # so many nested calls fit Python's stack

_memos: contextvars.ContextVar[Memos | None] = contextvars.ContextVar("memos", default=None)
_depth = contextvars.ContextVar("depth", default=0)


def walk(starts: Iterable[Item | None], step: Callable[[Item], Iterable[Item | None]]) -> Iterator[Item]:
    """Yield the starts and all that `step` leads to from them, each once: depth first, the last branch first."""
    pending, seen = list(starts), set()
    while pending:
        item = pending.pop()
        if item is not None and item not in seen:
            seen.add(item)
            yield item
            pending += step(item)


@contextlib.contextmanager
def remembering(memos: Memos | None = None) -> Iterator[None]:
    """Promise that the graph does not change within this block, so that `memoized` functions keep their answers.

    `memos` carries them from one block to a later one on the same graph.
    """
    token = _memos.set({} if memos is None else memos)
    try:
        yield
    finally:
        _memos.reset(token)


def memoized(function: Analysis) -> Analysis:
    """Keep a pure function's answers, and let it recurse along a chain of nodes of any length."""

    @functools.wraps(function)
    def remembered(*arguments: Hashable) -> Any:
        memos = _memos.get()
        if memos is None:
            with remembering():
                return remembered(*arguments)
        memo = memos.setdefault(function, {})
        if arguments in memo:
            return memo[arguments]
        depth = _depth.get()
        if depth == _CALLS_PER_STAGE:
            raise _Postponed(functools.partial(remembered, *arguments))
        token = _depth.set(depth + 1)
        try:
            memo[arguments] = function(*arguments)
        except _Postponed:
            if depth:
                raise
            _call_in_stages(functools.partial(remembered, *arguments))
        finally:
            _depth.reset(token)
        return memo[arguments]

    return cast(Analysis, remembered)


class _Postponed(Exception):
    """Unwinds the stack, so that a deeply nested call can be made from the top."""

    def __init__(self, call: Callable[[], object]) -> None:
        self.call = call


def _call_in_stages(call: Callable[[], object]) -> None:
    """Make the deepest calls first. When their callers are repeated, they find the answers in the memo."""
    pending = [call]
    while pending:
        try:
            pending[-1]()
        except _Postponed as postponed:
            pending.append(postponed.call)
        else:
            pending.pop()
