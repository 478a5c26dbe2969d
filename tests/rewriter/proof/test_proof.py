"""A graph that is almost an MoE layer gives a right rewrite or a refusal, never another function."""

import dataclasses
import os
import random

import numpy as np
import onnx
import pytest
from helpers import (
    change_tensor,
    errors_by_token,
    find_nodes,
    inputs_for,
    insert_after,
    rewrite_exactly,
    sampled,
    set_attributes,
)
from onnx import numpy_helper
from synthetic import FORMS, Spec, make_model

import onnx_qmoe
from onnx_qmoe.execution.runtime import Runtime, RuntimeFailure
from onnx_qmoe.io.tensors import FileTensor

EDITS_PER_FORM = int(os.environ.get("ONNX_QMOE_EDITS", "40"))


def reason_for(model):
    report = onnx_qmoe.inspect(model)
    assert report.exit_status == 3
    return report.layers[0].reason


def user_of(model, name):
    return next(node for node in model.graph.node if name in node.input)


def test_one_odd_expert_among_128():
    model = make_model(Spec(experts=128, hidden=32, inner=32))
    find_nodes(model, "Sigmoid")[77].op_type = "Tanh"
    assert "is not an activation that QMoE has" in reason_for(model)


def test_a_factor_on_one_expert_is_kept(run, out):
    model = make_model(spec := Spec(residual=False))
    insert_after(model, user_of(model, "layers.0.experts.2.down").output[0], "Mul", np.float32(1.5))
    rewrite_exactly(model, out)
    assert errors_by_token(*(run(each, inputs_for(spec))["y"] for each in (out, model))).max() < 0.04


def test_weights_that_can_be_negative():
    assert "can be negative" in reason_for(make_model(Spec(router="signed")))


@pytest.mark.parametrize("form", [form for form in FORMS if form != "fused-moe"])
@pytest.mark.parametrize("op", ["Sigmoid", "MatMul"])
def test_an_inner_value_that_is_used_elsewhere(form, op):
    model = make_model(Spec(form))
    model.graph.node.append(onnx.helper.make_node("Abs", [find_nodes(model, op)[-1].output[0]], ["extra"], "spy"))
    model.graph.output.append(onnx.helper.make_tensor_value_info("extra", onnx.TensorProto.FLOAT, None))
    assert "also used by Abs 'spy'" in reason_for(model)


def test_a_clamp_that_no_probe_would_reach():
    model = make_model(Spec("gathered-weights"))
    insert_after(model, find_nodes(model, "Squeeze")[-1].output[0], "Min", np.float32(1e4))
    assert "Min" in reason_for(model)


def test_wrong_wiring_is_refused_with_the_difference():
    model = make_model(Spec("sorted-groups"))
    ranges = find_nodes(model, "Range")
    ranges[1].output[0], ranges[2].output[0] = ranges[2].output[0], ranges[1].output[0]
    assert "from a weighted sum of the chosen experts" in reason_for(model)


def test_experts_in_another_order_are_followed(run, out):
    spec = Spec(residual=False)
    first, _, third, _ = find_nodes(model := make_model(spec), "Equal")
    first.input[1], third.input[1] = third.input[1], first.input[1]
    rewrite_exactly(model, out)
    assert errors_by_token(*(run(each, inputs_for(spec))["y"] for each in (out, model))).max() < 0.04


def test_the_proof_runs_once_for_layers_wired_alike_and_reads_no_weights(tmp_path, monkeypatch):
    from synthetic import write_model

    opened, real_open = [], Runtime.open
    monkeypatch.setattr(
        Runtime, "open", lambda self, model, *a, **k: opened.append(len(model)) or real_open(self, model, *a, **k)
    )
    monkeypatch.setattr(FileTensor, "numpy", lambda self: pytest.fail(f"read {self.name}"))
    path = write_model(Spec(layers=5, experts=8, hidden=512, inner=512, dtype="fp16"), tmp_path / "model.onnx")
    report = onnx_qmoe.inspect(path)
    assert [layer.status for layer in report.layers] == ["accepted"] * 5
    assert len(opened) == 1 and opened[0] < report.layers[0].cost.bytes_before / 100


def test_a_refused_layer_stops_the_rewrite_unless_partial_or_excluded(out):
    model = make_model(Spec(layers=3))
    find_nodes(model, "Sigmoid")[5].op_type = "Tanh"
    with pytest.raises(onnx_qmoe.RefusedError, match="1 of 3 MoE layers refused; --allow-partial"):
        onnx_qmoe.rewrite(model, out)
    for options, status in (
        ({"allow_partial": True}, "refused"),
        ({"exclude": "layers.1.*"}, "excluded"),
        ({"exclude": ["1"]}, "excluded"),
    ):
        report = onnx_qmoe.rewrite(model, out, force=True, **options)
        assert [layer.status for layer in report.layers] == ["accepted", status, "accepted"]
        assert len(find_nodes(onnx.load(out), "QMoE")) == 2 and report.validation.verdict == "passed"


def test_a_quantized_model_is_told_from_a_dense_one(out):
    onnx_qmoe.rewrite(make_model(), out, no_validate=True)
    assert "already quantized" in onnx_qmoe.inspect(out).error


def random_edit(model, chance):
    nodes = list(model.graph.node)
    node, kind = chance.choice(nodes), chance.randrange(7)
    earlier = [name for other in nodes[: nodes.index(node)] for name in other.output]
    if kind == 0:
        swaps = [
            ("Add", "Sub", "Mul", "Max", "Min", "Div"),
            ("Sigmoid", "Tanh", "Relu", "Softmax"),
            ("Equal", "Less", "Greater"),
            ("ReduceSum", "ReduceMax", "ReduceMean"),
        ]
        node.op_type = chance.choice(next((group for group in swaps if node.op_type in group), [node.op_type]))
    elif kind == 1:
        node.input[:] = node.input[::-1]
    elif kind == 2:
        slot = chance.randrange(len(node.input))
        alike = [name for name in earlier if name.split("_")[0] == node.input[slot].split("_")[0]]
        node.input[slot] = chance.choice(alike or earlier or ["x"])
    elif kind == 3:
        insert_after(model, node.output[0], chance.choice(["Neg", "Abs", "Relu", "Identity", "Tanh", "Floor"]))
    elif kind == 4:
        insert_after(
            model, node.output[0], chance.choice(["Mul", "Add", "Min", "Max"]), np.float32(chance.choice([-1, 0.3, 2]))
        )
    elif kind == 5:
        private = numpy_helper.from_array(np.int64(0), "edited")
        small = [
            (slot, t)
            for slot, name in enumerate(node.input)
            for t in model.graph.initializer
            if t.name == name and "constant" in name
        ]
        for slot, tensor in chance.sample(small, min(1, len(small))):
            private.CopyFrom(tensor)
            private.name = node.input[slot] = "edited"
            model.graph.initializer.append(private)
            change_tensor(model, "edited", lambda array: (array + chance.choice([-1, 1])).astype(array.dtype))
    elif settings := [setting for setting in node.attribute if setting.type == onnx.AttributeProto.INT]:
        set_attributes(node, **{chance.choice(settings).name: chance.choice([0, 1, -1])})


@pytest.mark.parametrize("form", sampled(FORMS, 2))
def test_random_edits_never_give_another_function(form, run, out):
    outcomes = [outcome_of(form, seed, run, out) for seed in range(EDITS_PER_FORM)]
    assert outcomes.count("rewritten") >= 2 and (form == "fused-moe" or outcomes.count("refused") >= 4)


def outcome_of(form, seed, run, out):
    chance = random.Random(f"{form} {seed}")
    spec = Spec(form, hidden=64, inner=chance.choice([32, 64]), bias=chance.random() < 0.5, residual=False)
    spec = dataclasses.replace(
        spec,
        activation=chance.choice(["swiglu", "swiglu_clamped", "relu"]),
        router=chance.choice(["softmax", "renormalized"]),
    )
    model = make_model(spec)
    before = model.SerializeToString()
    random_edit(model, chance)
    if model.SerializeToString() == before:
        return "unchanged"
    try:
        expected = run(model, feeds := inputs_for(spec, (4, 9)))["y"]
    except RuntimeFailure:
        expected = None
    try:
        rewrite_exactly(model, out, block_size="channel", force=True)
    except (onnx_qmoe.RefusedError, onnx_qmoe.InputError):
        return "refused"
    if expected is None or not np.isfinite(expected).all():
        return "broken"
    got = run(out, feeds)["y"]
    assert got.shape == expected.shape, (seed, spec)
    if find_nodes(model, "Floor") or not expected.any():  # a step in the output magnifies any rounding
        return "rewritten"
    floor = 0.2 * np.linalg.norm(expected, axis=-1).max()
    assert (
        np.linalg.norm(got - expected, axis=-1) <= 0.05 * np.maximum(np.linalg.norm(expected, axis=-1), floor)
    ).all(), (seed, spec)
    return "rewritten"
