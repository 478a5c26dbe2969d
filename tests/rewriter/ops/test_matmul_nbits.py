import numpy as np
import onnx
import pytest
from helpers import find_nodes, tensor_named
from onnx import numpy_helper

import onnx_qmoe

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "name",
    [
        "qwen2moe-mobius_cpu-fp32",
        "qwen3_moe-dynamo-batched_mm-kv-fp16",
        "qwen2_moe-dynamo-batched_mm-noopt-fp32",
        "gptoss-optimum-fp32",
    ],
)
def test_dense_quantizes_all_but_routers_and_gates(name, device, export, out):
    report = onnx_qmoe.rewrite(export(name), out, dense="int4", target=device, device=device)
    model = onnx.load(out)
    assert report.validation.verdict == "passed" and len(find_nodes(model, "MatMulNBits")) == report.dense_matrices >= 5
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
    scales = tensor_named(model := onnx.load(out), "qmoe/dense1/scales")
    scales.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(scales) * np.float32(1.1), scales.name))
    assert "the weights of MatMulNBits" in onnx_qmoe.validate(source, model).error
