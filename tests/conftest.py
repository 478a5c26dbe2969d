import functools
import gc
import importlib.util

import pytest
from build_cases import build
from helpers import EXPORTS, WILD, WILD_CASES
from hypothesis import settings

from onnx_qmoe import command
from onnx_qmoe.api import rewrite
from onnx_qmoe.cupy_kernels.cuda.driver import find_driver
from onnx_qmoe.errors import QMoEError
from onnx_qmoe.execution.child import ChildFailure
from onnx_qmoe.execution.runtime import Runtime
from onnx_qmoe.exporting.exporter import Exporter
from onnx_qmoe.targets import PROVIDERS

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(config, items):
    if find_driver() is None or importlib.util.find_spec("cupy") is None:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU and CuPy"))
    if PROVIDERS["webgpu"].why_absent() and config.option.markexpr != "integration":  # in CI, that is a failure
        for item in items:
            if item.get_closest_marker("webgpu"):
                item.add_marker(pytest.mark.skip(reason="needs the WebGPU plugin"))


def pytest_collection_finish():
    gc.freeze()  # or every full collection would scan all the modules and tests again
    gc.set_threshold(1 << 17)  # as the command does, for graphs of many objects


@pytest.fixture(scope="session")
def export(tmp_path_factory):
    """The model.onnx of a real export, built once. Tests must not change it."""
    root = tmp_path_factory.mktemp("exports")
    return functools.cache(lambda name: build((WILD if name in WILD_CASES else EXPORTS) / name, root / name))


@pytest.fixture(scope="session")
def runtime():
    with Runtime() as started:
        yield started


class Lent(Runtime):
    def __exit__(self, *_):
        self.close()


@pytest.fixture(scope="session", autouse=True)
def one_child_process():
    """Starting ONNX Runtime takes longer than most tests. Those that run the command line still start their own."""
    with pytest.MonkeyPatch.context() as patch:
        lent = Lent()
        for module in (command, rewrite):
            patch.setattr(module, "Runtime", lambda: lent)
        yield
        Runtime.__exit__(lent)


@pytest.fixture(scope="session")
def run(runtime):
    """Runs a model file or proto as it is, and returns its outputs."""

    def run_model(model, feeds, provider="cpu"):
        runtime.open(model.SerializeToString() if hasattr(model, "SerializeToString") else model, PROVIDERS[provider])
        return runtime.run(feeds)

    return run_model


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out" / "model.onnx"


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
