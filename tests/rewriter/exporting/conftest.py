import importlib

import pytest

from onnx_qmoe.errors import QMoEError
from onnx_qmoe.execution.child import ChildFailure
from onnx_qmoe.exporting.exporter import Exporter


@pytest.fixture
def one_exporter(monkeypatch):
    """Runs the exporter in the tests' process, since importing torch takes longer than a conversion."""

    def call(_, module, function, *arguments, **options):
        try:
            return getattr(importlib.import_module(module), function)(*arguments, **options)
        except QMoEError:
            raise
        except Exception as error:
            raise ChildFailure(str(error)) from error

    monkeypatch.setattr(Exporter, "call", call)
