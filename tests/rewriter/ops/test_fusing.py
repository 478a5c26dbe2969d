"""Fused norms and attention compute what the nodes did that they replace."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnx_qmoe
from onnx_qmoe.checks.fusions import fuse_and_check
from onnx_qmoe.editing.copying import ModelCopy
from onnx_qmoe.execution.feeds import FeedMaker
from onnx_qmoe.io.load import load, serialize
from onnx_qmoe.ops import fusing
from onnx_qmoe.ops.qmoe.fallbacks import adapt
from onnx_qmoe.targets import PROVIDERS, TARGETS

SPELT_OUT = "qwen3_moe-hfonnx-default-kv-fp32"


def operators(model):
    return [node.op_type for node in model.graph if node.op_type != "Constant"]


def norm(ending, axis=-1, other="x"):
    return ir.from_onnx_text(f"""
        <ir_version: 10, opset_import: ["" : 18]>
        norm (float[b, s, 4] x, float[b, s, 4] z) => (float[b, s, 4] y)
        <float[4] w = {{1, 2, 3, 4}}, float two = {{2}}, float half = {{-0.5}},
         float e = {{1e-5}}, int64[1] axes = {{{axis}}}> {{
            square = Pow({other}, two)
            mean = ReduceMean(square, axes)
            shifted = Add(mean, e)
            root = Sqrt(shifted)
            {ending}
            y = Mul(w, unit)
        }}""")


DIVIDED = "unit = Div(x, root)"


@pytest.mark.parametrize(
    "ending", [DIVIDED, "f = Reciprocal(root) unit = Mul(f, x)", "f = Pow(shifted, half) unit = Mul(x, f)"]
)
def test_each_spelling_of_a_norm_becomes_one_node(ending, runtime):
    model = norm(ending)
    fuse_and_check(model, runtime)
    assert operators(model) == ["SimplifiedLayerNormalization"]


@pytest.mark.parametrize("change", [{"axis": 1}, {"other": "z"}], ids=["over the tokens", "of another value"])
def test_what_only_looks_like_a_norm_stays(change):
    assert not fusing.has_norms_to_fuse(norm(DIVIDED, **change))


@pytest.mark.parametrize("fault", [{"epsilon": 1e-6}, {"weight": None}], ids=str)
def test_a_wrong_fusion_is_caught(fault, runtime, monkeypatch):
    write = fusing._write_norm
    monkeypatch.setattr(fusing, "_write_norm", lambda build, match: write(build, match._replace(**fault)))
    with pytest.raises(onnx_qmoe.ValidationError, match="the fused norm gives another 'y'"):
        fuse_and_check(norm(DIVIDED), runtime)


def test_rewrite_fuses_only_with_dense_and_keeps_the_interface(export, tmp_path):
    source, graphs = export(SPELT_OUT), {}
    for dense in (None, "int8"):
        output = tmp_path / f"{dense}.onnx"
        onnx_qmoe.rewrite(source, output, target="cpu", dense=dense, no_validate=True)
        graphs[dense] = onnx.load(output, load_external_data=False).graph
    counts = [sum(node.op_type.startswith("Skip") for node in graph.node) for graph in graphs.values()]
    assert counts == [0, 4] and len({str([*graph.input, *graph.output]) for graph in graphs.values()}) == 1
    validation = onnx_qmoe.validate(source, output).validation
    assert validation.verdict == "passed" and not validation.advice


def attention():
    """The attention of Qwen3, with two heads of 16 that share their keys."""

    def prologue(name, heads):
        return f"""
            {name}0 = MatMul(x, w{name})
            {name}1 = Reshape({name}0, by_head)
            {name}2 = SimplifiedLayerNormalization<epsilon = 1e-6>({name}1, n{name})
            {name}3 = Reshape({name}2, flat)
            {name} = com.microsoft.RotaryEmbedding<num_heads = {heads}, rotary_embedding_dim = 16>(
                {name}3, position_ids, cos, sin)"""

    def declared(name, heads):
        by_head = ", ".join(f"float[b, s, {heads}, 16] {name}{step}" for step in "12")
        return by_head + "".join(f", float[b, s, {16 * heads}] {name}{step}" for step in ("0", "3", ""))

    shapes = {"wq": (8, 32), "wk": (8, 16), "wv": (8, 16), "nq": 16, "nk": 16, "cos": (9, 8), "sin": (9, 8)}
    random = np.random.default_rng(0)
    weights = [ir.tensor(random.standard_normal(shape, np.float32), name=name) for name, shape in shapes.items()]
    text = f"""
        <ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>
        attention (float[b, s, 8] x, int64[b, s] position_ids) => (float[b, s, 32] y)
        <int64[4] by_head = {{0, 0, -1, 16}}, int64[3] flat = {{0, 0, -1}}, int32[1] last = {{4}}, int32 total = {{5}},
         {declared("q", 2)}, {declared("k", 1)}> {{
            {prologue("q", 2)}
            {prologue("k", 1)}
            v = MatMul(x, wv)
            y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>(
                q, k, v, , , last, total)
        }}"""
    return load(ir.from_onnx_text(text, initializers=weights)).model


@pytest.mark.parametrize("target", ["cuda", "cpu"])
def test_attention_takes_in_what_the_target_runs(target, runtime):
    original = attention()
    model = ModelCopy(original, {}).model
    fusing.fuse_attention(model, model.graph.inputs[1], TARGETS[target], joins_projections=True)
    assert "RotaryEmbedding" not in operators(model)
    assert (operators(model) == ["MatMul", "GroupQueryAttention"]) == (target == "cuda")
    adapt(model, PROVIDERS["cpu"])
    feeds, results = FeedMaker(original, None).make(np.zeros((1, 5), int)), []
    for each in (original, model):
        runtime.open(serialize(each).SerializeToString(), PROVIDERS["cpu"])
        results.append(runtime.run(feeds)["y"])
    np.testing.assert_allclose(*results, atol=1e-4)
