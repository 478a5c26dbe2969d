"""Each form with other activations, routers, sizes and opsets than the real exports have."""

import dataclasses
import itertools

import numpy as np
import onnx
import pytest
from helpers import errors_by_token, find_nodes, inputs_for, insert_after, rewrite_exactly, sampled
from synthetic import FORMS, GATED, PLAIN, Spec, Writer, make_model

import onnx_qmoe

DECOMPOSED = [form for form in FORMS if form != "fused-moe"]
SPECS = {
    **{form: Spec(form, layers=2, bias=True, activation="swiglu_clamped") for form in FORMS},
    **{f"{form}-opset14": Spec(form, opset=14, router="sigmoid") for form in DECOMPOSED},
    **{f"{form}-fixed-batch": Spec(form, fixed_batch=(1, 3), experts=16, router="softmax") for form in FORMS},
    **{f"{form}-top1": Spec(form, k=1, router="softmax", activation="silu", opset=24) for form in FORMS},
    **{name: Spec("gathered-weights", activation=name, bias=True) for name in (*GATED, *PLAIN)},
    "padded": Spec(hidden=72, inner=40, bias=True),
    "padded-fused": Spec("fused-moe", hidden=72, inner=40, bias=True),
    "k-equals-e": Spec(k=4, router="softmax"),
    "k-equals-e-gathered": Spec("gathered-weights", k=4, router="sigmoid"),
    "repeated-ids": Spec(router="repeating"),
    "repeated-ids-sorted": Spec("sorted-groups", router="repeating"),
    "dropped-ids": Spec(router="dropping", bias=True),
    "ids-that-wrap": Spec("gathered-weights", router="dropping"),
    "shared-first": Spec(shared_first=True),
    "shared-first-nonzero": Spec("nonzero-loop", shared_first=True),
    "layers-back-to-back": Spec(layers=2, residual=False, k=4),
    "512-experts": Spec(experts=512, k=8, hidden=32, inner=32),
}
ROUTINGS = ("k-equals-e", "k-equals-e-gathered", "dropped-ids", "masked-loop-opset14")


@pytest.mark.parametrize("name", sampled(SPECS, 2))
def test_rewrite_computes_the_same_function(name, run, out):
    spec = dataclasses.replace(SPECS[name], residual=SPECS[name].residual and SPECS[name].layers > 1)
    model, feeds = make_model(spec), inputs_for(spec)
    report = rewrite_exactly(model, out)
    assert [(layer.form, layer.activation) for layer in report.layers] == [(spec.form, spec.activation)] * spec.layers
    errors = errors_by_token(run(out, feeds)["y"], run(model, feeds)["y"])
    assert np.quantile(errors, 1 if spec.layers == 1 else 0.8) < 0.04
    onnx.checker.check_model(out)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("name", [*FORMS, *GATED, *PLAIN, "padded", *ROUTINGS, "512-experts"])
def test_rewrite_validates_on_cuda(name, dtype, out):
    spec = dataclasses.replace(SPECS[name], dtype=dtype, opset=24)
    validation = onnx_qmoe.rewrite(make_model(spec), out, format="int8").validation
    assert (validation.verdict, validation.qmoe_nodes_on_gpu) == ("passed", spec.layers)


@pytest.mark.parametrize(
    ("activation", "target", "exact"),
    [
        ("geglu_tanh", "cuda", True),
        ("geglu_tanh", "cpu", False),
        ("reglu", "cpu", True),
        ("relu2", "portable", True),
        ("gelu", "cpu", False),
    ],
)
def test_an_inexact_substitute_is_measured(activation, target, exact):
    error = onnx_qmoe.inspect(make_model(Spec(activation=activation)), target=target).layers[0].substitute_error
    assert error is None if exact else 1e-5 < error < 0.02


OWN_TOP_K = {"TopK", "Log", "ConstantOfShape", "ScatterElements"}


@pytest.mark.parametrize(
    ("spec", "target", "glue"),
    [
        (Spec("fused-moe"), "cpu", set()),
        (Spec(dtype="fp16"), "cuda", set()),
        (Spec(dtype="fp16", router="softmax"), "cuda", {"Softmax", "TopK", "ReduceSum", "Mul"}),
        # Rounded logits would pick other experts, and the CPU breaks ties the other way: the model's TopK stays.
        (Spec(), "cuda", OWN_TOP_K | {"Softmax", "Cast"}),
        (Spec(), "cpu", OWN_TOP_K | {"Softmax"}),
        (Spec(dtype="fp16"), "portable", OWN_TOP_K | {"Softmax", "Cast"}),
        # Normalised and scaled: the total is a constant.
        (Spec(dtype="fp16", router="sigmoid"), "cuda", OWN_TOP_K | {"Sigmoid", "Mul"}),
        (Spec(dtype="bf16", router="sigmoid"), "cuda", OWN_TOP_K | {"Sigmoid", "Mul", "ReduceSum", "Div", "Cast"}),
    ],
)
def test_routing_is_as_short_as_it_can_be(spec, target, glue, out):
    rewrite_exactly(make_model(spec), out, target=target)
    ops = {node.op_type for node in onnx.load(out).graph.node if not any("_scales" in name for name in node.input[:1])}
    assert ops - {"MatMul", "QMoE", "Add", "Constant", "Reshape", "Shape", "BitmaskDropout"} == glue


@pytest.mark.parametrize("target", ["cpu", "portable"])
def test_tied_logits_choose_as_top_k_does(target, run, out):
    model = make_model(spec := Spec(residual=False))
    insert_after(model, find_nodes(model, "Softmax")[0].input[0], "Relu")
    rewrite_exactly(model, out, target=target)
    assert errors_by_token(*(run(each, inputs_for(spec))["y"] for each in (out, model))).max() < 0.04


@pytest.mark.parametrize("op", ["Mul", "Add", "Pow"])
@pytest.mark.parametrize("after", ["TopK", "Div"])
def test_weights_that_are_changed_on_their_way(op, after, run, out):
    model = make_model(spec := Spec(router="sigmoid", residual=False))
    insert_after(model, find_nodes(model, after)[0].output[0], op, np.float32(3))
    rewrite_exactly(model, out)
    assert errors_by_token(*(run(each, inputs_for(spec))["y"] for each in (out, model))).max() < 0.04


def test_weights_as_constant_nodes(run, out):
    spec = Spec("gathered-weights", residual=False)
    model = make_model(spec)
    for tensor in model.graph.initializer:
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], [tensor.name], value=tensor))
    del model.graph.initializer[:]
    report = rewrite_exactly(model, out)
    assert report.bytes_after < report.bytes_before / 3
    assert errors_by_token(*(run(each, inputs_for(spec))["y"] for each in (out, model))).max() < 0.04


def test_layers_inside_local_functions(run, out):
    spec = Spec(residual=False)
    model = make_model(spec)
    weights, opsets = (
        [tensor.name for tensor in model.graph.initializer],
        [*model.opset_import, onnx.helper.make_opsetid("local", 1)],
    )
    for node in find_nodes(model, "Sigmoid"):
        node.domain, node.op_type = "local", "Squash"
    functions = {
        "Block": (["x", *weights], list(model.graph.node)),
        "Squash": (["x"], [onnx.helper.make_node("Sigmoid", ["x"], ["y"])]),
        "Unrelated": (["x"], [onnx.helper.make_node("Neg", ["x"], ["y"])]),
    }
    model.functions.extend(
        onnx.helper.make_function("local", name, ins, ["y"], body, opsets) for name, (ins, body) in functions.items()
    )
    del model.graph.node[:]
    calls = [("Block", ["x", *weights], ["inner"]), ("Unrelated", ["inner"], ["y"])]
    model.graph.node.extend(onnx.helper.make_node(*call, domain="local") for call in calls)
    model.opset_import.append(opsets[-1])
    rewrite_exactly(model, out)
    assert [function.name for function in onnx.load(out).functions] == ["Unrelated"]
    assert errors_by_token(*(run(each, inputs_for(spec))["y"] for each in (out, model))).max() < 0.04


@pytest.mark.parametrize("level", ["BASIC", "EXTENDED"])
@pytest.mark.parametrize(
    "spec",
    [
        Spec("masked-loop", activation="geglu", bias=True, opset=20),
        Spec("gathered-weights", activation="swiglu_clamped", bias=True),
        Spec("sorted-groups", activation="geglu_tanh", bias=True),
        Spec("nonzero-loop", activation="relu", bias=True),
        Spec("nonzero-loop", activation="gelu", bias=True),
        Spec("dense", dtype="fp16"),
        Spec("masked-loop", dtype="fp16", activation="swiglu_clamped"),
    ],
    ids=lambda spec: f"{spec.form}-{spec.activation}-{spec.dtype}",
)
def test_after_onnxruntimes_optimizer(spec, level, run, out, tmp_path):
    import onnxruntime

    spec, options = dataclasses.replace(spec, residual=False), onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_ENABLE_{level}")
    options.optimized_model_filepath = str(optimized := tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(make_model(spec).SerializeToString(), options, ["CPUExecutionProvider"])
    rewrite_exactly(optimized, out)
    assert errors_by_token(*(run(each, inputs_for(spec))["y"] for each in (out, optimized))).max() < 0.04


@pytest.mark.parametrize("same", [True, False])
def test_weights_that_are_stored_again_for_each_slot(same, run, out):
    class EachSlot(Writer):
        def masked_loop(self, x):
            op, (_, ids, weights), terms = self.op, self.route(x), []
            for slot, e in itertools.product(range(self.spec.k), range(self.spec.experts)):
                self.random = np.random.default_rng(e if same or e != 2 else 9 + slot)
                own_ids, own_weights = (op("Gather", each, self.constant([slot]), axis=-1) for each in (ids, weights))
                mask = op("Cast", op("Equal", own_ids, self.constant(e)), to=self.type)
                terms.append(op("Mul", self.mlp(x, f"slot.{slot}.{e}"), op("Mul", mask, own_weights)))
            return op("Sum", *terms)

    model = make_model(spec := Spec(bias=True, residual=False), writer=EachSlot)
    if same:
        assert rewrite_exactly(model, out).layers[0].experts == spec.experts
        assert errors_by_token(*(run(each, inputs_for(spec))["y"] for each in (out, model))).max() < 0.04
    else:
        assert "different branches are routed as expert 2" in onnx_qmoe.inspect(model).layers[0].reason
