import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from helpers import find_nodes, rewrite_exactly, save, snapshot
from synthetic import Spec, make_model, write_model

import onnx_qmoe
from onnx_qmoe.ops import splice

EXAMPLES = Path(__file__).parents[3] / "examples"


def test_every_kind_of_input_gives_the_same_bytes_and_is_left_alone(tmp_path, capfd):
    proto = make_model(Spec(layers=2))
    onnx.helper.set_model_props(proto, {"author": "someone"})
    path, original, results = save(proto, tmp_path / "model.onnx"), proto.SerializeToString(), []
    in_memory = ir.load(path)
    for number, source in enumerate((path, str(path), proto, in_memory)):
        assert onnx_qmoe.rewrite(source, tmp_path / str(number) / "model.onnx").validation.verdict == "passed"
        results.append(snapshot(tmp_path / str(number)))
    assert all(result == results[0] for result in results)
    assert proto.SerializeToString() == original and ir.to_proto(in_memory) == ir.to_proto(ir.load(path))
    assert capfd.readouterr() == ("", "")
    metadata = {entry.key: entry.value for entry in onnx.load(tmp_path / "0" / "model.onnx").metadata_props}
    assert metadata["author"] == "someone" and json.loads(metadata["onnx_qmoe"])["version"] == onnx_qmoe.__version__
    assert not any(tmp_path.name.encode() in content for content in results[0].values())


def test_progress_counts_the_bytes(out):
    states = []
    report = rewrite_exactly(make_model(), out, progress=states.append)
    last = [state for state in states if state.phase == "quantizing"][-1]
    assert last.done == last.total >= report.cost.bytes_before and last.unit == "B"


def test_mistakes_raise_our_own_errors():
    for call in (
        lambda: onnx_qmoe.rewrite("m.onnx", blocksize=3),
        lambda: onnx_qmoe.rewrite(make_model()),
        lambda: onnx_qmoe.inspect("m.onnx", force=True),
    ):
        with pytest.raises(onnx_qmoe.UsageError):
            call()
    assert all(getattr(onnx_qmoe, name) for name in onnx_qmoe.__all__)


def test_layer_format_fixes_layers(out):
    report = onnx_qmoe.rewrite(make_model(Spec(layers=3)), out, layer_format=["layers.1.*=int8:64", "2=int2", "9=int8"])
    assert [(layer.format, layer.block_size) for layer in report.layers] == [("int4", 32), ("int8", 64), ("int2", 32)]
    assert any("'9' matches no layer" in note for note in report.notes)


def test_the_pass_keeps_weights_lazy_and_matches_rewrite(tmp_path, out, monkeypatch):
    source, streams, real = write_model(Spec(layers=2, bias=True), tmp_path / "model.onnx"), [], splice.stream
    monkeypatch.setattr(splice, "stream", lambda *arguments: streams.append(real(*arguments)))
    step = onnx_qmoe.QMoEPass(target="cpu")
    result = ir.passes.PassManager([step], steps=2)(ir.load(source))
    assert result.modified and not streams
    ir.save(result.model, saved := tmp_path / "pass.onnx", external_data="pass.data")
    onnx_qmoe.rewrite(source, out, target="cpu", no_validate=True)
    ours, theirs = ({t.name: t.raw_data for t in onnx.load(path).graph.initializer} for path in (saved, out))
    assert ours == theirs and len(streams) == 4


def untidy(model):
    """With what loading puts right: repeated names, and a function to inline."""
    for node in model.graph.node:
        node.name = "node"
    model.graph.node.insert(0, onnx.helper.make_node("Squash", ["x"], ["unused"], "call", domain="local"))
    body = [onnx.helper.make_node("Sigmoid", ["x"], ["y"])]
    model.functions.append(onnx.helper.make_function("local", "Squash", ["x"], ["y"], body, model.opset_import))
    model.opset_import.append(onnx.helper.make_opsetid("local", 1))
    return ir.from_proto(model)


def test_the_pass_raises_on_a_refusal_and_changes_nothing():
    model = untidy(make_model(Spec(router="signed")))
    before = ir.to_proto(model)
    with pytest.raises(onnx_qmoe.RefusedError, match="can be negative"):
        onnx_qmoe.QMoEPass()(model)
    assert ir.to_proto(model) == before


def test_the_pass_changes_nothing_unless_it_says_so():
    model = untidy(make_model())
    graph, before = model.graph, ir.to_proto(model)
    assert not onnx_qmoe.QMoEPass(exclude="0")(model).modified and ir.to_proto(model) == before
    assert onnx_qmoe.QMoEPass()(model).modified and "QMoE" in {node.op_type for node in graph}


def test_the_pipeline_example(export, tmp_path):
    subprocess.run(
        [sys.executable, EXAMPLES / "pipeline.py", export("mixtral-mobius-fp32"), tmp_path / "out.onnx"], check=True
    )
    assert len(find_nodes(onnx.load(tmp_path / "out.onnx"), "QMoE")) == 1


@pytest.mark.parametrize(("operator", "columns"), [("QMoE", 96), ("MatMulNBits", 100)])
@pytest.mark.parametrize(
    "options", [{}, {"format": "int8", "zero_points": True}, {"format": "int2", "block_size": 16}], ids=str
)
def test_quantize_gives_what_matmul_nbits_takes(operator, columns, options, run):
    weights, x = np.random.default_rng(0).standard_normal((2, 24, columns), np.float32)
    result = onnx_qmoe.quantize(weights, operator=operator, **options)
    bits = result.attributes.get("bits") or result.attributes["expert_weight_bits"]
    assert np.linalg.norm(result.dequantize() - weights) < 1.6 * 2.0**-bits * np.linalg.norm(weights)
    if operator == "QMoE":
        assert result.codes.shape == (24, columns * bits // 8)
        return
    arrays = {
        name: array for name in ("codes", "scales", "zero_points") if (array := getattr(result, name)) is not None
    }
    node = onnx.helper.make_node(operator, ["x", *arrays], ["y"], domain="com.microsoft", **result.attributes)
    ends = [[onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)] for name in "xy"]
    graph = onnx.helper.make_graph([node], "g", *ends, list(map(onnx.numpy_helper.from_array, arrays.values(), arrays)))
    model = onnx.helper.make_model(
        graph, opset_imports=[onnx.helper.make_opsetid(*d) for d in (("", 21), ("com.microsoft", 1))], ir_version=10
    )
    np.testing.assert_allclose(run(model, {"x": x})["y"], x @ result.dequantize().T, atol=1e-3)


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        (128, {"layout": "cuda"}),
        (40, {"block_size": "channel"}),
        (128, {"format": "mxfp4", "layout": "cuda"}),
        (48, {"format": "nvfp4"}),
        (200, {"format": "fp8"}),
    ],
    ids=str,
)
def test_quantize_takes_stacks_and_dlpack(columns, options):
    class OnlyDlpack:
        def __dlpack__(self, **settings):
            return weights.__dlpack__(**settings)

        def __dlpack_device__(self):
            return weights.__dlpack_device__()

    weights = np.random.default_rng(0).standard_normal((3, columns, 16)).astype(np.float16).swapaxes(1, 2)
    decoded = onnx_qmoe.quantize(OnlyDlpack(), **options).dequantize()
    assert decoded.shape == weights.shape and np.abs(decoded - weights).mean() < 0.1


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.ones((4, 33), np.float32), "multiples of"),
        (np.ones(64), "must be"),
        (np.ones((4, 32), int), "floats"),
        (np.full((4, 32), np.nan), "NaN"),
    ],
)
def test_quantize_rejects_what_it_cannot_take(array, cause):
    with pytest.raises(onnx_qmoe.InputError, match=cause):
        onnx_qmoe.quantize(array)
