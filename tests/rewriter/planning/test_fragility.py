"""Sites whose inputs or weights do not bear the rounding that most do."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from helpers import (
    attributes_of,
    change_tensor,
    drawn,
    errors_by_token,
    find_nodes,
    inputs_for,
    save,
    set_attributes,
    then,
)
from onnx import helper, numpy_helper
from synthetic import Spec, make_model

import onnx_qmoe

SPEC = Spec()
FEEDS = inputs_for(SPEC, (2, 40))
GAINS = np.r_[300.0, np.ones(63)]


def with_a_large_channel(weight_of_it):
    """A product that takes it, and an ordinary one after that."""
    weights = drawn(64, 64)
    weights[0] *= weight_of_it
    return then(then(then(make_model(SPEC), "Mul", GAINS), "MatMul", weights), "MatMul", drawn(64, 64, seed=2))


def experts_ignoring_a_channel(is_large=True):
    model = make_model(Spec(residual=False))
    for tensor in list(model.graph.initializer):
        if list(tensor.dims) in ([64, SPEC.inner], [64, SPEC.experts]):
            change_tensor(model, tensor.name, lambda weights: weights[0].fill(0))
    if is_large:
        model.graph.initializer.append(numpy_helper.from_array(GAINS.astype(np.float32), "gains"))
        model.graph.node.insert(0, helper.make_node("Mul", ["raw", "gains"], ["x"]))
        model.graph.input[0].name = "raw"
    return model


def levels(path, op_type="MatMulNBits"):
    return [attributes_of(node).get("accuracy_level") for node in find_nodes(onnx.load(path), op_type)]


def error_of(run, path, model, feeds=FEEDS):
    return np.median(errors_by_token(run(path, feeds)["y"], run(model, feeds)["y"]))


@pytest.mark.parametrize("target", ["cpu", "portable"])
@pytest.mark.parametrize("options", [{}, {"no_validate": True}, {"calibration": [FEEDS]}], ids=list)
def test_only_the_product_that_a_large_channel_coarsens_keeps_its_input_in_float(target, options, run, out):
    model = with_a_large_channel(0)
    report = onnx_qmoe.rewrite(model, out, dense="int8", format="int8", target=target, **options)
    assert levels(out) == [None, 4] and error_of(run, out, model) < 0.02
    assert any("a slower kernel" in note for note in report.notes)


@pytest.mark.parametrize("dense", ["int8", "auto"])
def test_a_product_whose_small_weights_matter_stays_in_float(dense, run, out):
    model = with_a_large_channel(1 / 300)
    report = onnx_qmoe.rewrite(model, out, dense=dense, format="int8", target="cpu")
    assert len(report.dense) == report.dense_matrices == 1 and error_of(run, out, model) < 0.02
    assert any("left in float" in note for note in report.notes)


def test_the_pass_measures_too(run, out):
    model = with_a_large_channel(0)
    passed = onnx_qmoe.QMoEPass(dense="int8", format="int8", target="cpu")(ir.from_proto(model)).model
    assert levels(save(ir.to_proto(passed), out)) == [None, 4]


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_auto_leaves_in_float_a_product_whose_errors_the_model_magnifies(target, out):
    model = then(then(then(make_model(SPEC), "MatMul", drawn(64, 64) * 30), "Sin"), "MatMul", drawn(64, 64, seed=2))
    report = onnx_qmoe.rewrite(model, out, dense="auto", format="int8", target=target, no_validate=True)
    assert len(report.dense) == 1 and "change the model's output too much" in " ".join(report.notes)
    assert model.graph.initializer[-2].name in [tensor.name for tensor in onnx.load(out).graph.initializer]


@pytest.mark.parametrize(
    ("options", "block", "most"),
    [
        ({}, 32, 0.17),
        ({"format": "int8"}, "channel", 0.02),
        ({"format": "int8", "target": "portable"}, "channel", 0.02),
    ],
    ids=str,
)
def test_experts_that_a_large_channel_coarsens_get_a_kernel_that_does_not_round(options, block, most, run, out):
    model = experts_ignoring_a_channel()
    report = onnx_qmoe.rewrite(model, out, **{"target": "cpu"} | options)
    assert (report.layers[0].block_size, levels(out, "QMoE")) == (block, [None])
    assert error_of(run, out, model, {"raw": FEEDS["x"]}) < most


def test_for_webgpu_that_is_a_block_of_16(out):
    assert onnx_qmoe.rewrite(experts_ignoring_a_channel(), out, target="webgpu").layers[0].block_size == 16


def test_the_users_inputs_are_the_ones_measured(out, tmp_path):
    model, large = experts_ignoring_a_channel(is_large=False), {"x": FEEDS["x"] * GAINS}
    onnx_qmoe.rewrite(model, tmp_path / "drawn.onnx", target="cpu")
    onnx_qmoe.rewrite(model, out, target="cpu", inputs=large)
    assert levels(tmp_path / "drawn.onnx", "QMoE") + levels(out, "QMoE") == [4, None]
    assert "rounds activations to int8" in onnx_qmoe.validate(model, tmp_path / "drawn.onnx", inputs=large).error


def test_the_validator_does_not_forgive_rounding_that_costs_much(out):
    model = with_a_large_channel(0)
    onnx_qmoe.rewrite(model, out, dense="int8", format="int8", target="cpu", no_validate=True)
    rounding = onnx.load(out)
    set_attributes(find_nodes(rounding, "MatMulNBits")[0], accuracy_level=4)
    assert "rounds activations to int8" in onnx_qmoe.validate(model, rounding).error


def test_what_the_cpu_would_round_does_not_fail_a_cuda_file(out):
    assert onnx_qmoe.rewrite(experts_ignoring_a_channel(), out, target="cuda", format="int8").layers[0].block_size == 64


def test_a_model_that_cannot_be_run_rounds_nothing(out):
    model = then(make_model(SPEC), "MatMul", drawn(64, 64))
    model.graph.input.append(helper.make_tensor_value_info("key", onnx.TensorProto.STRING, [1]))
    report = onnx_qmoe.rewrite(model, out, dense="int8", target="cpu")
    assert levels(out) + levels(out, "QMoE") == [None, None] and "slower kernels" in " ".join(report.notes)


def test_the_budget_counts_the_rounding_of_activations(out, tmp_path):
    """Blocks of 128 are smallest, and let a fairly large channel coarsen four times as many others."""
    blocks = []
    for gain in (1.0, 40.0):
        weights = drawn(256, 512, seed=2)
        weights[0] = 0
        model = then(make_model(Spec(residual=False)), "Tile", [1, 1, 4])
        then(then(model, "Mul", np.r_[gain, np.ones(255)]), "MatMul", weights)
        [site] = onnx_qmoe.rewrite(model, out, dense="auto", target="cpu", no_validate=True, force=True).dense
        blocks.append((site.format, site.block_size))
    assert blocks == [("int8", 128), ("int8", 32)]


@pytest.mark.gpu
def test_a_gpu_measures_as_the_cpu_does(out):
    onnx_qmoe.rewrite(with_a_large_channel(0), out, dense="int8", target="cpu", device="cuda")
    assert (levels(out, "QMoE"), levels(out)) == ([4], [None, 4])
    onnx_qmoe.rewrite(experts_ignoring_a_channel(), out, target="cpu", device="cuda", force=True)
    assert levels(out, "QMoE") == [None]
