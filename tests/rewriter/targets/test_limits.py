"""Where a format that a target has still runs slowly, or not at all."""

import dataclasses

import numpy as np
import onnx
import pytest
from helpers import attributes_of, change_tensor, find_nodes, inputs_for, sampled, set_attributes
from synthetic import Spec, make_model

import onnx_qmoe
from onnx_qmoe.execution.runtime import Runtime, RuntimeFailure
from onnx_qmoe.targets import PROVIDERS, cuda

SMALL = Spec("gathered-weights", hidden=256, inner=256, dtype="fp16")
INT2 = {
    "direct": (SMALL, {}, None),
    "direct, odd k": (dataclasses.replace(SMALL, k=3), {"block_size": 128}, None),
    "zero points": (SMALL, {"zero_points": True}, "zero points"),
    "block 16": (SMALL, {"block_size": 16}, "blocks of 16"),
    "block 256": (SMALL, {"block_size": 256}, "blocks of 256"),
    "geglu": (dataclasses.replace(SMALL, activation="geglu"), {}, "any activation but SwiGLU"),
    "many experts": (dataclasses.replace(SMALL, experts=257, hidden=64, inner=64), {}, None),
}


def limit_scratch(monkeypatch, nbytes):
    support = cuda.PROVIDER.formats["int2"]
    direct = dataclasses.replace(support.direct, scratch_bytes=nbytes)
    monkeypatch.setitem(cuda.PROVIDER.formats, "int2", dataclasses.replace(support, direct=direct))


@pytest.mark.parametrize("name", INT2)
def test_int2_that_cuda_dequantizes_is_warned_of_and_refused_only_where_it_fails(name, monkeypatch):
    spec, options, cause = INT2[name]
    model, needed = make_model(spec), 2 * spec.experts * 3 * spec.hidden * spec.inner
    limit_scratch(monkeypatch, needed)
    report = onnx_qmoe.inspect(model, target="cuda", format="int2", **options)
    assert report.ok and [note.split(",")[0] for note in report.notes] == ([f"with {cause}"] if cause else [])
    limit_scratch(monkeypatch, needed - 1)
    assert onnx_qmoe.inspect(model, target="cuda", format="int2", **options).ok == (cause is None)
    assert onnx_qmoe.inspect(model, target="cpu", format="int2", **options).ok


def test_auto_moves_to_the_cpu_and_validate_fails_what_cuda_would(out, monkeypatch):
    monkeypatch.setattr(cuda, "find_driver", lambda: None)
    options = {"format": "int2", "zero_points": True}
    onnx_qmoe.rewrite(make_model(SMALL), out, no_validate=True, **options)
    limit_scratch(monkeypatch, 1)
    assert "dequantizes a whole int2 layer" in onnx_qmoe.validate(make_model(SMALL), out).error
    assert onnx_qmoe.inspect(make_model(SMALL), **options).options["target"] == "cpu"


@pytest.mark.gpu
def test_cuda_dequantizes_just_those(out, monkeypatch):
    monkeypatch.setenv("ORT_QMOE_INT_DEQUANT_MAX_SCRATCH_BYTES", "1")
    dequantized = {}
    with Runtime() as runtime:
        for name, (spec, options, _) in INT2.items():
            onnx_qmoe.rewrite(
                make_model(spec), out, target="cuda", format="int2", no_validate=True, force=True, **options
            )
            runtime.open(out, PROVIDERS["cuda"])
            try:
                for shape in ((1, 1), (3, 100)):
                    runtime.run(inputs_for(spec, shape))
            except RuntimeFailure as failure:
                dequantized[name] = "scratch" in str(failure)
    assert dequantized == {name: True for name, (_, _, cause) in INT2.items() if cause}


def as_fp8(out, bias):
    model = make_model(dataclasses.replace(SMALL, bias=bias))
    assert onnx_qmoe.rewrite(model, out, target="cuda", format="fp8").validation.verdict == "passed"
    return model, onnx.load(out)


def add_input(model, index, array):
    [node] = find_nodes(model, "QMoE")
    node.input.extend([""] * (index + 1 - len(node.input)))
    node.input[index] = f"input_{index}"
    model.graph.initializer.append(onnx.numpy_helper.from_array(array, node.input[index]))


def test_block_fp8_with_a_bias_is_interleaved(out):
    assert attributes_of(find_nodes(as_fp8(out, bias=True)[1], "QMoE")[0])["swiglu_fusion"] == 1


REJECTED = {
    "no fc1 bias": lambda model: add_input(model, 4, np.zeros((SMALL.experts, 2 * SMALL.inner), np.float16)),
    "no global scales": lambda model: add_input(model, 15, np.ones(SMALL.experts, np.float32)),
    "expert_weight_bits=8": lambda model: set_attributes(find_nodes(model, "QMoE")[0], expert_weight_bits=None),
    "fc2_codes of type": lambda model: change_tensor(model, "qmoe/layer0/fc2_codes", lambda a: a.view(np.uint8)),
}


@pytest.mark.parametrize("cause", sampled(REJECTED, 2))
def test_an_fp8_node_that_the_operator_rejects_fails(cause, out):
    original, quantized = as_fp8(out, bias=False)
    REJECTED[cause](quantized)
    failures = onnx_qmoe.validate(original, quantized).validation.failures
    assert any(failure.check == "node" and cause in failure.message for failure in failures)
