"""Whatever a rewrite should leave alone is compared, whether or not a run would show the change."""

import tracemalloc

import numpy as np
import onnx
import onnx_ir as ir
import onnxscript.optimizer
import pytest
from helpers import change_tensor, find_nodes, insert_after, nodes_of, sampled, set_attributes, tensor_named
from onnx_ir.passes import common
from synthetic import Spec, make_model

import onnx_qmoe
from onnx_qmoe.checks.validation.tensors import worst_rows
from onnx_qmoe.io.tensors import FileTensor

SPEC = Spec(layers=2, experts=8, router="softmax")
CHANGED = "something else changed, outside the experts"


@pytest.fixture(scope="module")
def models(export, tmp_path_factory):
    """The original's path, and a fresh copy of its rewrite."""
    folder = tmp_path_factory.mktemp("kept")
    onnx.save(make_model(SPEC), folder / "float.onnx")

    def pair(name=None):
        before, after = export(name) if name else folder / "float.onnx", folder / f"{name}.onnx"
        if not after.exists():
            onnx_qmoe.rewrite(before, after, target="cpu", no_validate=True)
        return before, onnx.load(after)

    return pair


def kept_failures(before, after):
    return [each.message for each in onnx_qmoe.validate(before, after).validation.failures if CHANGED in each.message]


def from_another_tool(model):
    del model.metadata_props[:]
    return model


def last(model, op_type):
    return [node for node in find_nodes(model, op_type) if not node.name.startswith("qmoe/")][-1]


def one_step_up(array):
    array.flat[-1] = np.nextafter(array.flat[-1], np.inf, dtype=array.dtype)


def rewire(model):
    last(model, "MatMul").input[1] = find_nodes(model, "MatMul")[0].input[1]


def change_k(model):
    last(model, "TopK").input[1] = "three"
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.int64([3]), "three"))


def drop_softmax(model):
    softmax = last(model, "Softmax")
    last(model, "MatMul").output[0] = softmax.output[0]
    model.graph.node.remove(softmax)


def clip_in_the_glue(model):
    node = find_nodes(model, "Log")[-1]
    at = list(model.graph.node).index(node)
    model.graph.node.insert(at, onnx.helper.make_node("Relu", [node.input[0]], ["positive"]))
    model.graph.node[at + 1].input[0] = "positive"


DAMAGE = {
    "one bit of a weight": (lambda m: change_tensor(m, last(m, "MatMul").input[1], one_step_up), "differs by"),
    "another layer's weights": (rewire, "differs by"),
    "an attribute": (lambda m: set_attributes(last(m, "TopK"), sorted=0), "sorted=0 instead of 1"),
    "a constant": (change_k, "'three' differs"),
    "another operator": (lambda m: setattr(last(m, "Softmax"), "op_type", "Hardmax"), "Hardmax"),
    "a node bypassed": (lambda m: last(m, "TopK").input.__setitem__(0, last(m, "Softmax").input[0]), "reads MatMul"),
    "a node dropped": (drop_softmax, "comes from MatMul"),
    "a limit out of reach": (
        lambda m: insert_after(m, last(m, "MatMul").output[0], "Min", np.float32(1e4)),
        "comes from Min",
    ),
    "a node before the glue": (clip_in_the_glue, "has no Relu"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_router_fails(name, models):
    (before, after), (damage, cause) = models(), DAMAGE[name]
    damage(after)
    assert any(cause in message for message in kept_failures(before, after))


def tables_of(model):
    rotary = next(node for node in nodes_of(model.graph) if node.op_type in ("RotaryEmbedding", "GroupQueryAttention"))
    stored = {tensor.name for tensor in model.graph.initializer if len(tensor.dims) == 2}
    embedding = next(node.input[0] for node in find_nodes(model, "Gather") if node.input[0] in stored)
    return {"embedding": embedding, "rotary": next(name for name in rotary.input if name in stored)}


@pytest.mark.parametrize("table", ["embedding", "rotary"])
@pytest.mark.parametrize(("is_ours", "gain", "fails"), [(True, 1.001, True), (False, 1.001, False), (False, -1, True)])
def test_one_changed_row_of_a_table(table, is_ours, gain, fails, models):
    before, after = models("gptoss-genai_cpu-fp32")
    name = tables_of(after)[table]
    row = tensor_named(after, name).dims[0] - 2
    change_tensor(after, name, lambda array: array.__setitem__(row, array[row] * gain))
    validation = onnx_qmoe.validate(before, after if is_ours else from_another_tool(after)).validation
    said = [failure.message for failure in validation.failures] if fails else validation.advice
    assert validation.verdict == ("failed" if fails else "passed")
    assert any(name in line and f"in row {row}" in line for line in said)


@pytest.mark.parametrize(("gain", "verdict"), [(1.001, "passed"), (1.02, "failed")])
def test_another_tools_difference_may_be_rounding(gain, verdict, models):
    before, after = models("mixtral-mobius-fp32")
    insert_after(after, "logits", "Mul", np.float32(gain))
    validation = onnx_qmoe.validate(before, from_another_tool(after)).validation
    assert validation.verdict == verdict and any("'logits' comes from Mul" in line for line in validation.advice)


@pytest.mark.parametrize(("gain", "verdict"), [(1.02, "passed"), (-1, "failed")])
def test_its_router_may_differ_by_the_formats_cost(gain, verdict, models):
    before, after = models()
    change_tensor(after, last(after, "MatMul").input[1], lambda array: array * np.float32(gain))
    validation = onnx_qmoe.validate(before, from_another_tool(after)).validation
    assert validation.verdict == verdict and "differs by" in validation.advice[0]


def test_a_change_inside_a_branch_fails(models):
    before, after = models("qwen3moe-optimum_merged-fp32")
    set_attributes(last(after, "TopK"), sorted=0)
    assert kept_failures(before, after)


def rename(model):
    for number, node in enumerate(model.graph.all_nodes()):
        for value in (value for value in node.outputs if value.name and not value.is_graph_output()):
            if not any(user.name.startswith("qmoe/") for user in (node, *value.consumers())):
                value.name = f"renamed_{number}_{value.index()}"


HARMLESS = ir.passes.Sequential(
    common.IdentityEliminationPass(),
    common.LiftConstantsToInitializersPass(size_limit=0),
    common.DeduplicateInitializersPass(),
    common.CommonSubexpressionEliminationPass(),
    common.AddDefaultAttributesPass(),
    common.RemoveUnusedNodesPass(),
)


@pytest.mark.parametrize(
    ("later", "is_silent"), sampled([(HARMLESS, True), (rename, True), (onnxscript.optimizer.optimize, False)], 3)
)
def test_a_later_pass_is_no_damage_and_hides_none(later, is_silent, models):
    before, after = models("qwen3moe-optimum-fp32")
    later(model := ir.from_proto(after))
    validation = onnx_qmoe.validate(before, after := ir.to_proto(model)).validation
    assert validation.verdict == "passed" and (not validation.advice) == is_silent
    change_tensor(after, next(each.name for each in after.graph.initializer if "embed" in each.name), one_step_up)
    assert kept_failures(before, after)


def test_defaults_that_the_runtime_spells_out_are_no_damage(models):
    before, after = models("gptoss-genai_cpu-fp32")
    set_attributes(last(after, "GroupQueryAttention"), causal=1)
    assert onnx_qmoe.validate(before, after).ok


def test_an_unused_input_that_a_later_pass_dropped_is_no_damage(tmp_path):
    before = make_model(SPEC)
    before.graph.input.append(onnx.helper.make_tensor_value_info("unused", onnx.TensorProto.FLOAT, [1]))
    onnx.save(before, tmp_path / "float.onnx")
    onnx_qmoe.rewrite(tmp_path / "float.onnx", tmp_path / "ours.onnx", target="cpu", no_validate=True)
    after = onnx.load(tmp_path / "ours.onnx")
    assert after.graph.input.pop().name == "unused"
    onnx.save(after, tmp_path / "pruned.onnx")
    validation = onnx_qmoe.validate(tmp_path / "float.onnx", tmp_path / "pruned.onnx").validation
    assert (validation.failures, validation.verdict, validation.ran_whole) == ([], "passed", True)


def test_tensors_are_compared_in_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("onnx_qmoe.checks.validation.tensors.thread_count", lambda: 1)
    array = np.ones((20000, 1000), np.float32)
    array.tofile(tmp_path / "old")
    array[12345] = 1.5
    array.tofile(tmp_path / "new")
    old, new = (FileTensor(tmp_path / name, 0, ir.tensor(array)) for name in ("old", "new"))
    tracemalloc.start()
    rows, peak = worst_rows([(old, new), (old, old)]), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows == [(pytest.approx(0.5), 12345), None] and peak < array.nbytes / 2
