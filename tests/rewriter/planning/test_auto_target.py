"""`--target auto` follows what ONNX Runtime can run, not what the driver lists."""

import re
import threading

import onnx_ir as ir
import pytest
from synthetic import make_model

import onnx_qmoe
from onnx_qmoe.cupy_kernels.cuda.driver import Driver, find_driver
from onnx_qmoe.planning import auto_target
from onnx_qmoe.targets import cuda


def every_report(out, **options):
    (as_a_pass := onnx_qmoe.QMoEPass(device="cpu", **options))(ir.from_proto(make_model()))
    rewritten = onnx_qmoe.rewrite(make_model(), out, device="cpu", no_validate=True, force=True, **options)
    return rewritten, onnx_qmoe.inspect(make_model(), **options), as_a_pass.report


@pytest.mark.skipif(bool(find_driver()), reason="needs a provider that does not start")
@pytest.mark.parametrize(("major", "cause"), [(12, "needs a CUDA 13 driver"), (13, "does not start|both installed")])
def test_a_gpu_that_the_runtime_cannot_use_is_passed_over(major, cause, out, monkeypatch):
    for module in (cuda, auto_target):
        monkeypatch.setattr(module, "find_driver", lambda: Driver(major, ("Some GPU",)))
    for options, target in (({}, "portable"), ({"block_size": 16}, "cpu")):
        for report in every_report(out, **options):
            [note] = [note for note in report.notes if "did not pick cuda" in note]
            assert report.options["target"] == target and re.search(cause, note)


def test_the_runtime_is_asked_while_the_graph_loads(monkeypatch):
    loading = threading.Event()
    monkeypatch.setattr(auto_target, "why_unusable", lambda *_: None if loading.wait(20) else "it was asked first")
    assert onnx_qmoe.inspect(make_model(), progress=lambda _: loading.set()).options["target"] == "cuda"
    with pytest.raises(onnx_qmoe.UsageError, match="the cuda target cannot run"):
        onnx_qmoe.inspect(make_model(), block_size=16)


@pytest.mark.gpu
def test_a_gpu_that_runs_is_picked(out):
    assert [report.options["target"] for report in every_report(out)] == ["cuda"] * 3
    assert not find_driver().old_gpus
