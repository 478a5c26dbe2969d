"""Rewrite float mixture-of-experts ONNX graphs into ONNX Runtime's QMoE operator.

The names in `__all__` are the public interface; every submodule is internal.
"""

from __future__ import annotations

import importlib
import logging
from typing import TYPE_CHECKING, Any

from onnx_qmoe.errors import InputError, OutputError, QMoEError, RefusedError, UsageError, ValidationError
from onnx_qmoe.options import Options
from onnx_qmoe.progress import Progress
from onnx_qmoe.report.evaluation import Evaluation
from onnx_qmoe.report.records import Report
from onnx_qmoe.version import __version__

if TYPE_CHECKING:
    from onnx_qmoe.api.convert import convert
    from onnx_qmoe.api.evaluate import evaluate
    from onnx_qmoe.api.inspect import inspect
    from onnx_qmoe.api.passes import QMoEPass
    from onnx_qmoe.api.quantize import Quantized, quantize
    from onnx_qmoe.api.repack import repack
    from onnx_qmoe.api.rewrite import rewrite
    from onnx_qmoe.api.validate import validate

# A public function is the one of its name in api/NAME.py. These classes are in a module of another name.
_MODULES = {"Quantized": "quantize", "QMoEPass": "passes"}

__all__ = [
    "Evaluation",
    "InputError",
    "Options",
    "OutputError",
    "Progress",
    "QMoEError",
    "QMoEPass",
    "Quantized",
    "RefusedError",
    "Report",
    "UsageError",
    "ValidationError",
    "__version__",
    "convert",
    "evaluate",
    "inspect",
    "quantize",
    "repack",
    "rewrite",
    "validate",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    """Imports api/ on first use, so that `onnx-qmoe --help` does not wait for ONNX."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.api.{_MODULES.get(name, name)}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
