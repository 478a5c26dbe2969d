"""Faults that masks, other faults or other names could hide, and sound files that could be taken for faulty."""

import numpy as np
import onnx
import pytest
from helpers import change_tensor, drawn, find_nodes, nodes_of, on_token_ids, rename_output, sampled, save, then
from onnx import helper, numpy_helper
from synthetic import Spec, make_model
from tokenizer_file import write_tokenizer

import onnx_qmoe


def from_another_tool(model, out, **options):
    onnx_qmoe.rewrite(model, out, target="cpu", no_validate=True, **options)
    other = onnx.load(out)
    del other.metadata_props[:]
    return other


@pytest.mark.parametrize("name", ["logits", "y"])
@pytest.mark.parametrize(
    "added",
    sampled(
        [
            *(np.r_[np.zeros(500), np.full(12, fill)] for fill in (-100, -1e4, -1e9, -3e38, -np.inf)),
            np.r_[np.zeros(40), np.full(472, -1e9)],
            np.r_[np.zeros(511), 1e6],
        ],
        2,
    ),
    ids=lambda added: f"{np.count_nonzero(added)}x{added[-1]:g}",
)
def test_huge_entries_hide_no_scrambled_head(added, name, out):
    model = then(make_model(Spec()), "MatMul", drawn(64, 512))
    head = model.graph.initializer[-1].name
    other = from_another_tool(rename_output(then(model, "Add", added), name), out)
    assert onnx_qmoe.validate(model, other).validation.verdict == "passed"
    change_tensor(other, head, lambda weights: weights[::-1].copy())
    assert "something else changed" in onnx_qmoe.validate(model, other).error


def test_an_offset_of_all_logits_hides_none_either(out):
    model = then(make_model(Spec()), "MatMul", drawn(64, 512))
    head = model.graph.initializer[-1].name
    other = from_another_tool(rename_output(then(model, "Add", 1000.0), "logits"), out)
    change_tensor(other, head, lambda weights: weights[::-1].copy())
    assert not onnx_qmoe.validate(model, other).ok


@pytest.mark.parametrize("dense", [None, "int4"])
@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
@pytest.mark.parametrize("fault", ["left out", "zeroed"])
def test_a_small_bias_that_is_gone_fails(fault, dtype, dense, out):
    model = then(then(make_model(Spec(dtype=dtype)), "MatMul", drawn(64, 64)), "Add", 0.1 * drawn(64, seed=2))
    bias = model.graph.initializer[-1].name
    other = from_another_tool(then(model, "Tanh"), out, dense=dense)
    if fault == "zeroed":
        change_tensor(other, bias, lambda vector: vector * 0)
    else:
        other.graph.node[-1].input[0] = other.graph.node[-2].input[0]
    assert f"the bias '{bias}' is gone" in onnx_qmoe.validate(model, other).error


def test_a_changed_vector_gets_no_leeway_for_quantizing(out):
    model = then(make_model(Spec()), "Mul", 1 + drawn(64))
    other = from_another_tool(model, out)
    change_tensor(other, model.graph.initializer[-1].name, lambda vector: vector * 1.05)
    assert "something else changed" in onnx_qmoe.validate(model, other).error


def test_a_bias_that_a_pass_has_folded_is_not_gone(out):
    first, second = drawn(64), drawn(64, seed=2)
    model = then(then(make_model(Spec()), "Add", first), "Add", second)
    other = from_another_tool(then(then(make_model(Spec()), "Identity"), "Add", first + second), out)
    assert onnx_qmoe.validate(model, other).validation.verdict == "passed"


@pytest.mark.parametrize("number", [np.nan, np.inf])
@pytest.mark.parametrize("after", ["Identity", "MatMul"])
def test_numbers_that_are_not_finite_never_agree(number, after, out):
    model = then(make_model(Spec()), "Mul", np.r_[number, np.ones(63)])
    weight = model.graph.initializer[-1].name
    rename_output(then(model, after, *[drawn(64, 64)] * (after == "MatMul")), "logits")
    with pytest.raises(onnx_qmoe.ValidationError, match=f"'{weight}' is not finite") as raised:
        onnx_qmoe.rewrite(model, out, target="cpu")
    [check] = raised.value.report.validation.outputs
    assert check.non_finite and check.top1_agreement < 0.6 and not np.isfinite([check.kl, check.cosine]).any()
    assert not out.exists()


def renumbered(model, shift):
    """As an exporter names things after one more node: every value and node by a counter."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    kept = {value.name for value in copy.graph.output}
    outputs = [name for node in nodes_of(copy.graph) for name in node.output if name and name not in kept]
    names = {name: f"val_{number + shift}" for number, name in enumerate(outputs)}
    for node in nodes_of(copy.graph):
        for ends in (node.input, node.output):
            ends[:] = [names.get(name, name) for name in ends]
    for value in copy.graph.value_info:
        value.name = names.get(value.name, value.name)
    return copy


@pytest.mark.parametrize("dense", [None, "auto"])
@pytest.mark.parametrize(("name", "shift"), sampled([("mixtral-mobius-fp32", 1), ("qwen3moe-optimum-fp32", 7)], 2))
def test_a_second_export_with_other_counted_names_passes(name, shift, dense, export, out):
    model = onnx.load(export(name))
    onnx_qmoe.rewrite(renumbered(model, 0), out, target="cpu", dense=dense, no_validate=True)
    validation = onnx_qmoe.validate(renumbered(model, shift), out).validation
    assert (validation.verdict, [line for line in validation.advice if "differ" in line]) == ("passed", [])

    damaged = onnx.load(out)
    norm = next(tensor.name for tensor in damaged.graph.initializer if "input_layernorm" in tensor.name)
    change_tensor(damaged, norm, lambda weight: weight * 1.01)
    assert norm in onnx_qmoe.validate(renumbered(model, shift), damaged).error


def with_siblings(joined):
    model, parts = make_model(Spec()), [drawn(64, width, seed=width) for width in (64, 32, 16)]
    if joined:
        return then(then(model, "MatMul", np.hstack(parts)), "Tanh")
    then(model, "Tanh")
    last = model.graph.node.pop()
    for name, weights in zip("qkv", parts, strict=True):
        model.graph.initializer.append(numpy_helper.from_array(weights.astype(np.float32), f"{name}_weights"))
        model.graph.node.append(helper.make_node("MatMul", [last.input[0], f"{name}_weights"], [name]))
    model.graph.node.append(helper.make_node("Concat", list("qkv"), ["qkv"], axis=-1))
    model.graph.node.append(helper.make_node("Relu", ["qkv"], ["positive"]))
    model.graph.node.append(helper.make_node("Min", ["qkv", "positive"], ["same"]))
    model.graph.node.append(helper.make_node("Tanh", ["same"], ["y"]))
    return model


@pytest.mark.parametrize("joined", [False, True])
def test_exports_that_join_linears_differently_are_paired_by_their_weights(joined, out):
    onnx_qmoe.rewrite(with_siblings(joined), out, target="cpu", dense="int4", no_validate=True)
    assert onnx_qmoe.validate(with_siblings(not joined), out).validation.verdict == "passed"
    damaged = onnx.load(out)
    change_tensor(damaged, find_nodes(damaged, "MatMulNBits")[0].input[1], lambda codes: codes[-1].fill(0))
    assert "the weights of MatMulNBits" in onnx_qmoe.validate(with_siblings(not joined), damaged).error


def test_an_export_that_takes_positions_is_checked_against_one_that_does_not(out):
    other = from_another_tool(model := make_model(Spec()), out)
    other.graph.input.append(
        helper.make_tensor_value_info("position_ids", onnx.TensorProto.INT64, ["batch", "sequence"])
    )
    assert onnx_qmoe.validate(model, other).validation.verdict == "passed"


def test_validation_and_eval_weigh_a_first_token_alike(tmp_path):
    """Its logits are twenty times as sharp, so it loses far more than the others."""
    model = then(on_token_ids(make_model(Spec()), drawn(100, 64) * 10), "MatMul", drawn(64, 100) / 20)
    constants = {"one": np.array(1), "ones": np.ones(1, np.float32), "gain": np.array(20, np.float32)}
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in constants.items())
    model.graph.node.extend(
        [
            helper.make_node("Shape", ["y"], ["shape"]),
            helper.make_node("Expand", ["ones", "shape"], ["all_ones"]),
            helper.make_node("CumSum", ["all_ones", "one"], ["counts"]),
            helper.make_node("Equal", ["counts", "ones"], ["is_first"]),
            helper.make_node("Where", ["is_first", "gain", "ones"], ["gains"]),
            helper.make_node("Mul", ["y", "gains"], ["logits"]),
        ]
    )
    model.graph.output[0].name = "logits"
    write_tokenizer(save(model, tmp_path / "in" / "model.onnx").parent)
    [check] = onnx_qmoe.rewrite(tmp_path / "in", tmp_path / "out", target="cpu").validation.outputs
    [figures] = onnx_qmoe.evaluate(tmp_path / "in", tmp_path / "out").models
    assert check.worst_token_kl > 20 * check.kl and check.kl == pytest.approx(figures.kl, rel=0.3)
