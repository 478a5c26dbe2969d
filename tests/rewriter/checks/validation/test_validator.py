"""The validator must fail each known fault and name its cause, and pass what is sound."""

import json
import os
import signal

import numpy as np
import onnx
import pytest
from helpers import (
    change_tensor,
    find_nodes,
    inputs_for,
    insert_after,
    save,
    set_attributes,
    tensor_named,
)
from onnx import numpy_helper
from synthetic import Spec, make_model
from tokenizer_file import write_tokenizer

import onnx_qmoe
from onnx_qmoe.checks.validation import kernel
from onnx_qmoe.execution.runtime import Runtime, RuntimeFailure
from onnx_qmoe.report import summary
from onnx_qmoe.targets import PROVIDERS

SPEC = Spec(layers=2, experts=8, bias=True, router="softmax")
CODES, SCALES, BIAS = (f"qmoe/layer1/fc1_{name}" for name in ("codes", "scales", "bias"))


@pytest.fixture(scope="module")
def before(tmp_path_factory):
    return save(make_model(SPEC), tmp_path_factory.mktemp("float") / "model.onnx")


@pytest.fixture(scope="module")
def rewritten(before, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rewritten")

    def fresh(target="portable", **options):
        path = folder / f"{target}{''.join(map(str, options.values()))}.onnx"
        if not path.exists():
            onnx_qmoe.rewrite(before, path, target=target, no_validate=True, **options)
        return onnx.load(path)

    return fresh


def last_node(model):
    return find_nodes(model, "QMoE")[-1]


def tensor_fault(name, change):
    return lambda model: change_tensor(model, name, change)


def in_expert(expert, change):
    def edit(array):
        array[expert] = change(array[expert])

    return edit


def zero_a_row(scales):
    scales[5, 40] = 0


def swap_experts(model):
    for tensor in [tensor for tensor in model.graph.initializer if tensor.name.startswith("qmoe/layer1/")]:
        change_tensor(model, tensor.name, lambda array: array[[0, 1, 5, 3, 4, 2, 6, 7]])


def swap_gate_and_up(model):
    for name in (CODES, SCALES):
        change_tensor(model, name, lambda array: array[:, np.arange(array.shape[1]) ^ 1])


def add_router_weights(model):
    node = last_node(model)
    node.input.extend([""] * (14 - len(node.input)) + [node.input[1]])


def drop_total_weight(model):
    node = next(node for node in model.graph.node if node.name.startswith("qmoe/layer1/Mul"))
    node.op_type = "Identity"
    del node.input[1:]


def attribute_fault(**changes):
    return lambda model: set_attributes(last_node(model), **changes)


FAULTS = {
    "swapped nibbles": (
        tensor_fault(CODES, lambda codes: codes << 4 | codes >> 4),
        "nibbles of each byte are swapped",
        0,
    ),
    "abs of scales": (tensor_fault(SCALES, np.abs), "scales have lost their signs", 0),
    "two experts swapped": (swap_experts, "holds the weights of expert 5", 2),
    "gate and up swapped": (swap_gate_and_up, "gate and up are swapped", 0),
    "one expert zeroed": (tensor_fault(SCALES, in_expert(6, np.zeros_like)), "all zeros", 6),
    "one expert scaled": (tensor_fault(SCALES, in_expert(3, lambda scales: scales * 1.05)), "scaled by 1.05", 3),
    "one expert NaN": (tensor_fault(SCALES, in_expert(7, lambda scales: scales * np.nan)), "NaN", 7),
    "one row zeroed": (tensor_fault(SCALES, zero_a_row), "row 20 of its gate matrix", 5),
    "one bias lost": (tensor_fault(BIAS, in_expert(4, np.zeros_like)), "bias differs", 4),
    "wrong k": (attribute_fault(k=3), "its k is 3", None),
    "wrong alpha": (attribute_fault(activation_alpha=1.702), "alpha 1.702", None),
    "a clamp that the original lacks": (attribute_fault(swiglu_limit=30.0), "limit 30", None),
    "raw marked as prepacked": (attribute_fault(weights_prepacked=1), "layout mark is wrong: the bytes are raw", 0),
    "raw without a mark": (attribute_fault(weights_prepacked=None), "layout mark is wrong: the bytes are raw", 0),
    "router_weights": (add_router_weights, "router_weights input is ignored", None),
    "not normalized": (attribute_fault(normalize_routing_weights=0), "renormalises anyway", None),
    "sparse mixer": (attribute_fault(use_sparse_mixer=1), "use_sparse_mixer", None),
    "plain activation with fusion": (attribute_fault(activation_type="relu"), "relu activation with these", None),
    "a limit of zero": (attribute_fault(swiglu_limit=0.0), "swiglu activation with these", None),
    "total weight dropped": (drop_total_weight, "mixing weights are wrong", None),
    "logits negated": (
        lambda m: insert_after(m, last_node(m).input[1], "Neg"),
        "tokens to other experts|logits tie",
        None,
    ),
    "NaN logits": (
        lambda m: insert_after(m, last_node(m).input[1], "Mul", np.float16("nan")),
        "other experts|wrong",
        None,
    ),
    "tied logits": (lambda m: insert_after(m, last_node(m).input[1], "Mul", np.float16(0)), "tie", None),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_fails_and_is_named(name, before, rewritten):
    damage, cause, expert = FAULTS[name]
    damage(model := rewritten())
    report = onnx_qmoe.validate(before, model)
    assert (report.exit_status, report.validation.verdict) == (1, "failed")
    named = [f for f in report.validation.failures if any(part in f.message for part in cause.split("|"))]
    assert named, report.validation.failures
    assert (named[0].layer, named[0].expert) == (1, expert)
    assert all(failure.layer != 0 for failure in report.validation.failures)


def test_a_change_outside_the_experts_fails(before, rewritten):
    insert_after(model := rewritten(), "y", "Mul", np.float32(1.02))
    assert "something else changed" in onnx_qmoe.validate(before, model).error


@pytest.mark.parametrize(
    ("target", "options", "provider", "cause"),
    [
        ("cuda", {"format": "int8"}, "cpu", "packed for CUDA"),
        ("cpu", {}, "cuda", "moves to the CPU"),
        ("cpu", {"zero_points": True, "block_size": 64}, "cuda", "odd number of blocks"),
    ],
)
def test_a_model_for_another_provider_fails(target, options, provider, cause, before, rewritten):
    report = onnx_qmoe.validate(before, rewritten(target, **options), provider=provider)
    assert any(cause in failure.message for failure in report.validation.failures)


def test_prepacked_bytes_marked_raw_fail(before, rewritten):
    set_attributes(last_node(model := rewritten("cuda")), weights_prepacked=0)
    assert "the bytes are prepacked" in onnx_qmoe.validate(before, model).error


@pytest.mark.parametrize("target", ["cuda", "portable", "cpu"])
def test_a_sound_model_passes_without_our_metadata_or_marks(target, before, rewritten):
    model = rewritten(target)
    del model.metadata_props[:]
    for node in find_nodes(model, "QMoE"):
        set_attributes(node, weights_prepacked=None)
    validation = onnx_qmoe.validate(before, model).validation
    assert validation.verdict == "passed"
    for layer in validation.layers:
        rounding = 0.025 if target == "cpu" else 3e-3  # that target's activations are rounded to int8
        assert layer.structure < 1e-5 and layer.kernel < rounding and layer.wiring < rounding
        assert len(layer.quantization) == SPEC.experts and all(0.07 < error < 0.09 for error in layer.quantization)


def test_another_models_weights_fail(rewritten):
    other = make_model(SPEC)
    change_tensor(other, "layers.0.experts.2.down", lambda array: np.random.default_rng(9).permutation(array))
    failure = onnx_qmoe.validate(other, rewritten()).validation.failures[0]
    assert (failure.check, failure.layer, failure.expert) == ("quantization", 0, 2)


def test_a_float_model_is_not_taken_for_a_quantized_one(before):
    assert onnx_qmoe.validate(before, before).exit_status == 3


def test_prefill_and_decode_run_on_text_when_there_is_a_tokenizer(export, tmp_path, out):
    source = save(onnx.load(export("mixtral-mobius-fp32")), tmp_path / "in" / "model.onnx")
    assert onnx_qmoe.rewrite(source, out).validation.inputs == "drawn"
    write_tokenizer(source.parent)
    validation = onnx_qmoe.validate(source, out).validation
    logits = [check for check in validation.outputs if check.name == "logits"]
    assert (validation.inputs, [check.step for check in logits]) == ("text", ["prefill", "decode"])
    assert logits[0].tokens >= 512 and validation.ran_whole
    assert 0 < logits[0].kl < logits[0].worst_token_kl and 0.5 < logits[0].top1_agreement <= 1


def with_a_strange_input(model):
    model.graph.input.append(onnx.helper.make_tensor_value_info("offset", onnx.TensorProto.INT64, [1]))
    model.graph.node.insert(0, onnx.helper.make_node("Cast", ["offset"], ["shift"], to=onnx.TensorProto.FLOAT))
    model.graph.node[-1].input[0] = "shift"
    return model


def test_inputs_that_cannot_be_made_are_asked_for(out):
    validation = onnx_qmoe.rewrite(model := with_a_strange_input(make_model()), out).validation
    assert validation.verdict == "partial" and validation.layers[0].kernel is not None and not validation.outputs
    assert "'offset'" in validation.skipped[0] and "--inputs" in validation.skipped[0]
    assert onnx_qmoe.validate(model, out, inputs=inputs_for(Spec()) | {"offset": [3]}).validation.verdict == "passed"
    with pytest.raises(onnx_qmoe.InputError, match="lacks the input 'offset'"):
        onnx_qmoe.validate(model, out, inputs=inputs_for(Spec()))
    with pytest.raises(onnx_qmoe.InputError, match="fails on the given inputs"):
        onnx_qmoe.validate(model, out, inputs={"x": np.zeros((1, 2, 5)), "offset": [3]})


@pytest.mark.parametrize(("target", "dtype"), [("cuda", "bfloat16"), ("auto", "float32|bfloat16"), ("portable", None)])
@pytest.mark.parametrize(
    "gains", [(400, 1), (1e-5, 1e9), (1, 1e-8)], ids=["activations overflow", "scales overflow", "scales underflow"]
)
def test_values_beyond_float16_get_a_wider_type_or_a_refusal(gains, target, dtype, out):
    model = make_model(Spec(gains=gains, residual=False))
    if dtype is None:
        with pytest.raises(onnx_qmoe.RefusedError, match="do not fit float16"):
            onnx_qmoe.rewrite(model, out, target=target)
        assert not out.parent.exists()
        return
    report = onnx_qmoe.rewrite(model, out, target=target)
    assert report.layers[0].dtype in dtype.split("|") and report.validation.outputs[0].median_token_error < 0.2


def test_a_layer_that_stands_out_is_pointed_at(out):
    spec = Spec(layers=3, k=1, router="softmax")
    model, feeds = make_model(spec), inputs_for(spec, (4, 16))
    change_tensor(model, "layers.2.experts.3.down", lambda array: array * 2000)
    advice = onnx_qmoe.rewrite(model, out, target="cpu", inputs=feeds).validation.advice
    assert len(advice) == 1 and "--layer-format 2=int8" in advice[0]


def test_an_abort_in_the_runtime_becomes_a_message(before):
    with Runtime() as runtime:
        runtime.open(before, PROVIDERS["cpu"])
        os.kill(runtime._process.pid, signal.SIGABRT)
        with pytest.raises(RuntimeFailure, match="aborted"):
            runtime.run(inputs_for(SPEC))
        runtime.open(before, PROVIDERS["cpu"])
        assert runtime.run(inputs_for(SPEC))["y"].shape == (3, 7, SPEC.hidden)


def test_reports_are_written_on_failure_and_keep_names_as_text(before, rewritten, tmp_path):
    hostile, source, model = "<script>alert(1)</script>\x1b[2J", onnx.load(before), rewritten()
    for each in (source, model):
        each.graph.output[0].name = each.graph.node[-1].output[0] = hostile
    tensor_named(model, SCALES).CopyFrom(numpy_helper.from_array(np.full((8, 256, 2), np.nan, np.float16), SCALES))
    for name in ("report.html", "report.json"):
        onnx_qmoe.validate(source, model, report=tmp_path / name)
    page, content = (tmp_path / "report.html").read_text(), json.loads((tmp_path / "report.json").read_text())
    assert (
        "<script" not in page
        and "\x1b" not in page
        and "&lt;script&gt;" in page
        and "http" not in page.replace("http-equiv", "")
    )
    assert page.count("<td style") == 2 * SPEC.experts and "FAILED" in page
    assert (content["report_version"], content["exit_status"]) == (1, 1)
    assert (
        content["validation"]["outputs"][0]["name"] == hostile
        and content["validation"]["layers"][1]["quantization"][0] is None
    )


@pytest.mark.parametrize("options", [{"format": "int2"}, {"format": "nvfp4"}, {"block_size": "channel"}], ids=str)
def test_a_zeroed_row_fails_in_any_format(options, before, rewritten):
    model = rewritten(**options)
    change_tensor(
        model,
        SCALES,
        lambda scales: scales.view(np.uint8)[5, 40:41].fill(0) if scales.ndim == 3 else zero_a_row(scales),
    )
    assert "row 20 of its gate matrix" in onnx_qmoe.validate(before, model).error


@pytest.mark.parametrize("method", ["rtn", "search"])
@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "int4", "int2"])
def test_one_huge_weight_is_no_fault(name, method, out):
    model = make_model(Spec(gains=(0.16, 0.22)))  # weights of 0.02
    change_tensor(model, "layers.0.experts.1.down", lambda array: array.flat.__setitem__(77, 7.2))
    assert onnx_qmoe.rewrite(model, out, target="cpu", format=name, method=method).validation.verdict == "passed"


def test_bfloat16_dot_products_are_rounding_for_the_4_bit_floats(before, rewritten, monkeypatch):
    real, noise = kernel.run_alone, np.random.default_rng(0).normal(1, 0.005, SPEC.hidden)
    monkeypatch.setattr(kernel, "run_alone", lambda *arguments: real(*arguments) * noise)
    assert onnx_qmoe.validate(before, rewritten("cpu", format="nvfp4")).ok
    assert not onnx_qmoe.validate(before, rewritten("cpu", block_size="channel")).ok


@pytest.mark.parametrize("nth", [1, 2, 3], ids=["in segments", "whole", "alone"])
def test_a_crash_on_the_quantized_model_is_a_failure(nth, out, monkeypatch):
    opened, real = [], Runtime.open

    def open_and_die(self, *arguments, **options):
        placement = real(self, *arguments, **options)
        opened.extend(op for op in placement.taken if op == "QMoE")
        if "QMoE" in placement.taken and len(opened) == nth:
            self.kill()  # as for want of memory, which leaves no message
        return placement

    monkeypatch.setattr(Runtime, "open", open_and_die)
    with pytest.raises(onnx_qmoe.ValidationError, match="aborted"):
        onnx_qmoe.rewrite(make_model(), out, target="cpu")
    assert not out.exists()


def test_rows_that_a_sliding_window_leaves_unset_are_not_compared(export, out, monkeypatch):
    real, random = Runtime.run_spilling, np.random.default_rng(0)

    def with_stale_rows(self, feeds, *arguments):
        results = {name: np.array(array) for name, array in real(self, feeds, *arguments)[0].items()}
        for name in results.keys() & {"present.0.key", "present.0.value"}:
            results[name][:, :, 33:] = random.standard_normal(results[name][:, :, 33:].shape)
        return [results]

    monkeypatch.setattr(Runtime, "run_spilling", with_stale_rows)
    assert onnx_qmoe.rewrite(export("gptoss-genai_cpu-fp32"), out).validation.verdict == "passed"


def test_float16_in_a_float32_model_is_named_with_its_headroom(out):
    model, feeds = make_model(Spec(residual=False)), inputs_for(Spec())
    report = onnx_qmoe.rewrite(model, out, target="portable", inputs=feeds)
    [note] = [line for line in summary.notes(report) if "float16" in line]
    assert "--target cpu keeps float32" in note and "times the largest value" in note
    # The activation is a product of two projections, so three times the input leaves about a ninth of the room.
    louder = onnx_qmoe.validate(model, out, inputs={"x": 3 * feeds["x"]})
    assert 6 < report.validation.layers[0].float16_headroom / louder.validation.layers[0].float16_headroom < 14
    assert any("not measured" in line for line in summary.notes(onnx_qmoe.inspect(model, target="portable")))
    assert not summary.notes(onnx_qmoe.inspect(model, target="cpu"))
