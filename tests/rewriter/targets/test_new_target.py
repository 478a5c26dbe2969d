"""A target is one record and one line of `TARGETS`: this one is known to no other code."""

import dataclasses

import onnx
import pytest
from helpers import find_nodes
from synthetic import Spec, make_model

import onnx_qmoe
from onnx_qmoe.options import CHOICES
from onnx_qmoe.targets import PROVIDERS, TARGETS, default_target, use_target_that
from onnx_qmoe.targets.formats import FORMATS, Precision
from onnx_qmoe.targets.target import Provider, Support, Target

PROVIDER = Provider(
    name="npu",
    label="the NPU",
    runtime_name="NpuExecutionProvider",
    accelerator="npu",
    formats={"int4": Support((32,)), "int3": Support((256,))},
    types=("float16",),
    multiple=256,
    silent_faults=lambda node: iter(()),
    fallback=PROVIDERS["cpu"],
    experts=range(1, 9),
    why_absent=lambda: "this machine has no NPU",
)
TARGET = Target("npu", (PROVIDER,))
ONLY_HERE = Precision(FORMATS["int3"], 256)


@pytest.fixture(autouse=True)
def new_target(monkeypatch):
    monkeypatch.setitem(TARGETS, "npu", TARGET)
    # These are derived from TARGETS on import.
    monkeypatch.setitem(PROVIDERS, "npu", PROVIDER)
    monkeypatch.setitem(CHOICES, "target", ("auto", *TARGETS))


def test_a_model_is_written_for_it_and_validated_on_its_fallback(out):
    report = onnx_qmoe.rewrite(make_model(), out, target="npu")
    assert (report.layers[0].padded_hidden, report.validation.verdict) == (256, "passed")
    assert "nothing ran on the NPU: this machine has no NPU" in report.validation.stand_ins
    assert len(find_nodes(onnx.load(out), "QMoE")) == 1


def test_its_limits_refuse_a_layer():
    [layer] = onnx_qmoe.inspect(make_model(Spec("fused-moe", experts=9)), target="npu").layers
    assert "QMoE on the NPU runs 1 to 8 experts" in layer.reason and layer.remedy == "use --target cpu"


def test_remedies_name_it():
    assert use_target_that(lambda target: target.runs(ONLY_HERE)) == "use --target npu"
    with pytest.raises(onnx_qmoe.UsageError, match="or --target npu"):
        onnx_qmoe.inspect(make_model(), target="cpu", format="int3", block_size=256)


def test_auto_takes_it_only_if_it_has_a_rank(monkeypatch):
    assert default_target([ONLY_HERE]).name == "portable"
    monkeypatch.setitem(TARGETS, "npu", dataclasses.replace(TARGET, auto_rank=4))
    assert default_target([ONLY_HERE]).name == "npu"
