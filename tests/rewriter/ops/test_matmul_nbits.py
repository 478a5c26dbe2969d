import numpy as np
import onnx
import pytest
from helpers import attributes_of, change_tensor, find_nodes, insert_after, sampled, save, tensor_named
from onnx import numpy_helper

import onnx_qmoe

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "name",
    sampled(
        [
            "qwen2moe-mobius_cpu-fp32",
            "qwen3_moe-dynamo-batched_mm-kv-fp16",
            "qwen2_moe-dynamo-batched_mm-noopt-fp32",
            "gptoss-optimum-fp32",
        ],
        2,
    ),
)
def test_dense_quantizes_all_but_routers_and_gates(name, device, export, out):
    report = onnx_qmoe.rewrite(export(name), out, dense="int4", target=device, device=device)
    model = onnx.load(out)
    assert report.validation.verdict == "passed" and len(report.dense) == report.dense_matrices >= 5
    stored = {tensor.name: sorted(tensor.dims) for tensor in model.graph.initializer}
    left = [
        stored[node.input[1]][0]
        for op in ("MatMul", "Gemm")
        for node in find_nodes(model, op)
        if node.input[1] in stored
    ]
    assert report.layers[0].experts in left and set(left) <= {1, report.layers[0].experts}


def test_a_damaged_dense_matrix_fails_validation(export, out):
    onnx_qmoe.rewrite(source := export("mixtral-mobius-fp32"), out, dense="int8", no_validate=True)
    scales = tensor_named(model := onnx.load(out), "qmoe/dense3/scales")
    scales.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(scales) * np.float32(1.1), scales.name))
    assert "the weights of MatMulNBits" in onnx_qmoe.validate(source, model).error


def test_a_large_channel_is_no_false_alarm_and_hides_no_fault(export, out):
    model = onnx.load(export("mixtral-mobius-fp32"))
    is_large = np.arange(128) % 32 == 0
    change_tensor(model, "model.layers.0.input_layernorm.weight", lambda gains: gains * np.float32(40) ** is_large)
    for name in "qkv":
        change_tensor(model, f"model.layers.0.self_attn.{name}_proj.weight_t", lambda rows: rows * ~is_large[:, None])
    source = save(model, out.with_name("source.onnx"))
    assert onnx_qmoe.rewrite(source, out, dense="int8", target="cpu").validation.verdict == "passed"

    linear = find_nodes(miswired := onnx.load(out), "MatMulNBits")[0]
    insert_after(miswired, linear.input[0], "Mul", np.float32(1.5))
    failures = onnx_qmoe.validate(source, miswired).validation.failures
    assert "wiring" in {failure.check for failure in failures}


def test_a_mistyped_exclude_is_noted_and_a_right_one_is_followed(export):
    source = export("mixtral-mobius-fp32")
    every = onnx_qmoe.inspect(source, dense="int4").dense_matrices
    report = onnx_qmoe.inspect(source, dense="int4", exclude=["lm_head*", "lm_haed*"])
    assert report.dense_matrices == every - 1
    assert [note.split("'")[1] for note in report.notes if "matches no" in note] == ["lm_haed*"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["int4", "int8"])
@pytest.mark.parametrize(
    ("asked", "written"), sampled([(16, 16), (64, 64), (128, 128), (256, 256), ("channel", 32)], 4)
)
def test_dense_follows_the_block_size(asked, written, name, device, export, out):
    options = {"dense": name, "block_size": asked, "target": device, "format": "int2" if asked == 16 else "int4"}
    assert onnx_qmoe.rewrite(export("qwen3moe-mobius_cuda-fp16"), out, **options).validation.verdict == "passed"
    assert {attributes_of(node)["block_size"] for node in find_nodes(onnx.load(out), "MatMulNBits")} == {written}
