"""Float16 scales in a float32 model."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from helpers import change_tensor, errors_by_token, find_nodes, inputs_for, tensor_named
from onnx import TensorProto, helper, numpy_helper
from synthetic import Spec, make_model

import onnx_qmoe

SPEC = Spec("fused-moe", layers=2, bias=True)


def scale_types(path):
    model = onnx.load(path)
    return [tensor_named(model, f"qmoe/layer{layer}/fc2_scales").data_type for layer in range(SPEC.layers)]


def unoptimized(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"]).run(None, feeds)[0]


@pytest.mark.parametrize("options", [{}, {"format": "int8"}, {"format": "int2", "zero_points": True}], ids=str)
def test_they_are_right_with_the_optimizer_and_without(options, run, out):
    report = onnx_qmoe.rewrite(make_model(SPEC), out, target="cpu", **options)
    assert scale_types(out) == [TensorProto.FLOAT16] * 2 and report.layers[0].dtype == "float32"
    assert errors_by_token(unoptimized(out, inputs_for(SPEC)), run(out, inputs_for(SPEC))["y"]).max() < 0.05


@pytest.mark.parametrize("factor", [1e-6, 1e7])
def test_a_layer_whose_scales_do_not_fit_keeps_float32(factor, out):
    model = make_model(SPEC)
    change_tensor(model, "layers.1.experts.down", lambda array: array * np.float32(factor))
    assert onnx_qmoe.rewrite(model, out, target="cpu").validation.verdict == "passed"
    assert scale_types(out) == [TensorProto.FLOAT16, TensorProto.FLOAT]
    in_memory = onnx_qmoe.QMoEPass(target="cpu")(ir.from_proto(model)).model
    assert onnx_qmoe.validate(model, ir.to_proto(in_memory)).validation.verdict == "passed"


def test_repack_keeps_them(out, tmp_path):
    onnx_qmoe.rewrite(make_model(Spec("fused-moe", layers=2)), out, target="cpu")
    onnx_qmoe.repack(out, portable := tmp_path / "portable.onnx", target="portable")
    onnx_qmoe.repack(portable, back := tmp_path / "back.onnx", target="cpu")
    scales = [[t for t in onnx.load(each).graph.initializer if t.name.endswith("fc2_scales")] for each in (out, back)]
    assert [t.raw_data for t in scales[0]] == [t.raw_data for t in scales[1]]


def test_why_matmul_nbits_keeps_its_own_type(export, out):
    """Behind a Cast that is not folded, the CPU's kernel reads its scales as zeros."""
    onnx_qmoe.rewrite(export("mixtral-mobius-fp32"), out, dense="int8", target="cpu", no_validate=True)
    node = find_nodes(model := onnx.load(out), "MatMulNBits")[0]
    codes, scales = (tensor_named(model, name) for name in node.input[1:])
    assert scales.data_type == TensorProto.FLOAT
    halved = numpy_helper.from_array(numpy_helper.to_array(scales).astype(np.float16), "halved")
    cast = helper.make_node("Cast", ["halved"], [scales.name], to=TensorProto.FLOAT)
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in (node.input[0], node.output[0]))
    model.graph.CopyFrom(helper.make_graph([cast, node], "alone", [x], [y], [codes, halved]))
    assert not unoptimized(model.SerializeToString(), {x.name: np.ones((2, 128), np.float32)}).any()
