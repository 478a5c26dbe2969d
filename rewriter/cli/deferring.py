"""Puts off imports that our dependencies make at once and the commands hardly ever need."""

from __future__ import annotations

import contextlib
import importlib
import sys
import types
from collections.abc import Iterator
from typing import Any

# Arithmetic on symbolic sizes and onnxscript's optimizer: together half of the time that all imports take.
RARELY_USED = ("sympy", "onnx_ir._symbolic_shapes", "onnxscript.optimizer")


class _Deferred(types.ModuleType):
    """Stands for a module, and imports it when one of its attributes is asked for."""

    def __getattr__(self, name: str) -> Any:
        self.step_aside()
        return getattr(importlib.import_module(self.__name__), name)

    def step_aside(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]


@contextlib.contextmanager
def deferring(*names: str) -> Iterator[None]:
    """For the command line only, where the process is our own. importlib's LazyLoader loads on `import name`."""
    placeholders = {name: _Deferred(name) for name in names if name not in sys.modules}
    sys.modules.update(placeholders)
    try:
        yield
    finally:
        for placeholder in placeholders.values():
            placeholder.step_aside()
