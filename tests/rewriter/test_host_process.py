"""The library leaves its host's process alone."""

import gc
import logging
import os
import warnings

import pytest
from synthetic import Spec, make_model

import onnx_qmoe


def test_no_setting_of_the_process_changes_even_for_a_moment(out, monkeypatch):
    onnx_qmoe.rewrite(make_model(), out)  # what libraries do on import is their own
    for owner, names in ((gc, ("disable", "freeze", "set_threshold")), (warnings, ("simplefilter", "filterwarnings"))):
        for name in names:
            monkeypatch.setattr(owner, name, lambda *_, name=name, **__: pytest.fail(f"{name} was called"))
    monkeypatch.setattr(logging.Logger, "setLevel", lambda *_: pytest.fail("a log level was set"))
    environment = dict(os.environ)
    report = onnx_qmoe.rewrite(make_model(Spec(experts=2)), out, calibration="auto", force=True)
    monkeypatch.undo()
    assert report.validation.verdict == "passed" and dict(os.environ) == environment


@pytest.mark.gpu
def test_cupys_own_pool_keeps_its_blocks(out):
    import cupy

    cupy.zeros(1 << 20)  # freed at once, into the pool
    held = cupy.get_default_memory_pool().total_bytes()
    onnx_qmoe.rewrite(make_model(), out, calibration="auto", device="cuda")
    assert cupy.get_default_memory_pool().total_bytes() == held > 0
