import re

import numpy as np
import onnx
import pytest
from helpers import attributes_of, change_tensor, cli, drawn, find_nodes, sampled, save, snapshot
from onnx import helper, numpy_helper
from synthetic import Spec, make_model
from tokenizer_file import write_tokenizer

import onnx_qmoe
from onnx_qmoe.calibration import sampling
from onnx_qmoe.planning import budget
from onnx_qmoe.report.summary import notes

HIDDEN = 256


@pytest.fixture(scope="module")
def model():
    """Eight layers, of which one is loud, and two products after them, of which one hardly counts."""
    model = make_model(Spec("fused-moe", layers=8, hidden=HIDDEN, inner=64, gains=(1, 0.02)))
    change_tensor(model, "layers.7.experts.down", lambda array: array * 50)
    random, graph = np.random.default_rng(0), model.graph
    for name, gain in (("loud", 1), ("faint", 1e-3)):
        matrix = random.standard_normal((HIDDEN, HIDDEN), np.float32) * np.float32(gain / 16)
        graph.initializer.append(numpy_helper.from_array(matrix, name))
        graph.node.append(helper.make_node("MatMul", ["y", name], [f"{name}_y"]))
    graph.node.append(helper.make_node("Add", ["loud_y", "faint_y"], ["z"]))
    graph.output[0].name = "z"
    return model


def formats(report):
    return {site.name: site.format for site in report.dense}


def test_auto_gives_int4_only_to_what_adds_little(model, out):
    report = onnx_qmoe.rewrite(model, out, dense="auto", target="cpu")
    assert formats(report) == {"loud": "int8", "faint": "int4"} and report.validation.verdict == "passed"
    assert {(layer.format, layer.block_size, layer.zero_points) for layer in report.layers} == {("int4", 32, False)}
    assert formats(onnx_qmoe.inspect(model, dense="auto", target="cpu")) == {"loud": "int8", "faint": "int8"}


@pytest.mark.parametrize("target", ["cpu", "portable", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_max_size_needs_no_data_and_spends_on_the_sensitive_sites(target, model, out):
    limit = onnx_qmoe.inspect(model, dense="auto", target=target).bytes_after + 150_000
    report = onnx_qmoe.rewrite(model, out, dense="auto", target=target, max_size=limit)
    assert 0.95 * limit < report.bytes_after == sum(path.stat().st_size for path in out.parent.iterdir()) <= limit
    assert report.layers[7].format == formats(report)["loud"] == "int8"
    assert not any(layer.zero_points for layer in report.layers if target != "cpu")


@pytest.mark.parametrize("options", sampled([{"dense": "auto"}, {}, {"max_shard_size": "200kB"}], 3), ids=str)
def test_too_small_a_size_is_refused_at_once_with_the_least_that_works(options, model, out):
    phases = []
    with pytest.raises(onnx_qmoe.UsageError, match="--max-size is too small") as refusal:
        onnx_qmoe.rewrite(model, out, target="cpu", max_size="10kB", progress=phases.append, **options)
    assert not out.parent.exists() and not any(each.phase.startswith(("measuring", "quantizing")) for each in phases)
    assert ("--dense auto" in str(refusal.value)) == ("dense" not in options)
    least = int(re.search(r"(\d+)kB", str(refusal.value))[1])
    with pytest.raises(onnx_qmoe.UsageError, match="too small"):
        onnx_qmoe.rewrite(model, out, target="cpu", max_size=f"{least - 1}kB", **options)
    report = onnx_qmoe.rewrite(model, out, target="cpu", max_size=f"{least}kB", no_validate=True, **options)
    assert 900 * least < report.bytes_after <= 1000 * least


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_cuda_may_give_fc1_and_fc2_other_widths(device, out):
    model = make_model(Spec("fused-moe", hidden=256, inner=256, dtype="fp16"))
    sizes = {name: onnx_qmoe.inspect(model, target="cuda", format=name).bytes_after for name in ("int2", "int3")}
    limit = sizes["int2"] + (sizes["int3"] - sizes["int2"]) * 3 // 5
    report = onnx_qmoe.rewrite(model, out, target="cuda", device=device, max_size=limit)
    [node] = map(attributes_of, find_nodes(onnx.load(out), "QMoE"))
    assert (node["expert_weight_bits"], node["fc2_expert_weight_bits"], report.layers[0].down_format) == (2, 4, "int4")
    assert report.validation.verdict == "passed" and report.validation.qmoe_nodes_on_gpu == (device == "cuda")


@pytest.mark.heavy
@pytest.mark.parametrize("gain", [0.3, 10])
def test_the_default_size_is_capped_unless_that_ruins_the_model(gain, out, monkeypatch):
    monkeypatch.setattr(sampling, "_SAMPLED_LENGTH", 16)
    monkeypatch.setattr(sampling, "_SAMPLED_ROWS", 4)
    monkeypatch.setattr(budget, "_MOST_DEFAULT_BITS", 4.3)
    model = make_model(Spec("fused-moe", layers=4, experts=8, hidden=256, inner=128, gains=(1, 0.02)))
    change_tensor(model, "layers.0.experts.down", lambda array: array * np.float32(gain))
    cost = onnx_qmoe.rewrite(model, out, effort="default", dense="auto", target="cpu", no_validate=True).cost
    assert (8 * cost.bytes_after / cost.parameters <= 4.3) == (gain < 1)


@pytest.mark.heavy
def test_each_larger_size_is_used_and_gives_a_better_model(run, out):
    model, x = (
        make_model(Spec("fused-moe", layers=4, experts=4, hidden=256, inner=128)),
        {"x": drawn(2, 64, 256).astype(np.float32)},
    )
    weights, errors, used = 4 * 4 * 3 * 256 * 128, [], set()
    options = {"target": "cpu", "force": True, "no_validate": True}
    beside = onnx_qmoe.inspect(model, target="cpu").bytes_after - weights * 9 // 16 + 24_000
    for bits in (2.3, 2.9, 3.5, 4.4, 6.2, 8.2):
        limit = beside + int(weights * bits / 8)
        report = onnx_qmoe.rewrite(model, out, max_size=limit, **options)
        assert 0.85 * limit < report.bytes_after <= limit
        errors.append(np.linalg.norm(run(out, x)["y"] - run(model, x)["y"]))
        used |= {layer.format for layer in report.layers}
    assert (np.diff(errors) < 0).all() and used == {"int2", "int3", "int4", "int8"}


@pytest.mark.parametrize(("gain", "expected"), [(1, "int3"), (1e6, "int2")])
def test_the_cpu_gets_int3_only_where_float16_holds_the_values(gain, expected, out):
    model = make_model(Spec("fused-moe", hidden=256, inner=256))
    change_tensor(model, "layers.0.experts.down", lambda array: array * np.float32(gain) ** 0.5)
    change_tensor(model, "layers.0.experts.up", lambda array: array * np.float32(gain) ** 0.25)
    limit = onnx_qmoe.inspect(model, target="cpu", format="int3").bytes_after + 20_000
    assert onnx_qmoe.rewrite(model, out, target="cpu", max_size=limit, no_validate=True).layers[0].format == expected


def test_cuda_gets_nvfp4_for_a_size_and_never_by_default(out):
    model = make_model(Spec("fused-moe", hidden=256, inner=256, dtype="fp16"))
    change_tensor(model, "layers.0.experts.up", lambda array: array * np.abs(array / array.std()) ** 0.5)
    options = {"target": "cuda", "no_validate": True, "force": True}
    limit = onnx_qmoe.inspect(model, target="cuda").bytes_after + 20_000
    assert onnx_qmoe.rewrite(model, out, max_size=limit, **options).layers[0].format == "nvfp4"
    feeds = [{"x": drawn(2, 64, 256).astype(np.float32)}]
    assert onnx_qmoe.rewrite(model, out, calibration=feeds, **options).layers[0].format == "int4"


@pytest.mark.heavy
def test_a_model_that_cannot_run_gets_the_rule_and_a_note(model, out):
    unrunnable = onnx.ModelProto()
    unrunnable.CopyFrom(model)
    unrunnable.graph.node[-1].CopyFrom(helper.make_node("Unknown", ["loud_y", "faint_y"], ["z"], domain="theirs"))
    unrunnable.opset_import.append(helper.make_opsetid("theirs", 1))
    report = onnx_qmoe.rewrite(unrunnable, out, dense="auto", target="cpu", no_validate=True)
    assert set(formats(report).values()) == {"int8"} and any("follow a rule" in note for note in report.notes)
    limit = report.bytes_after * 9 // 10
    assert (
        onnx_qmoe.rewrite(unrunnable, out, dense="auto", max_size=limit, no_validate=True, force=True).bytes_after
        <= limit
    )


@pytest.fixture
def folder(export, tmp_path):
    root = tmp_path / "in"
    save(onnx.load(export("mixtral-mobius-fp32")), root / "decoder" / "model.onnx")
    save(onnx.load(export("llama-optimum-fp32")), root / "vision" / "model.onnx")
    write_tokenizer(root / "decoder")
    (root / "merges.txt").write_bytes(bytes(300_000))
    return root


def test_a_folders_size_counts_every_file_and_its_dense_parts_shrink(folder, tmp_path):
    before = snapshot(folder)
    report = onnx_qmoe.rewrite(folder, output := tmp_path / "out", dense="auto", target="cpu", max_size="1.2MB")
    assert sum(file.stat().st_size for file in output.rglob("*") if file.is_file()) <= 1_200_000
    assert [part.validation.verdict for part in report.models] == ["passed", "passed"] and snapshot(folder) == before
    vision = onnx.load(output / "vision" / "model.onnx")
    assert (
        find_nodes(vision, "GatherBlockQuantized") and attributes_of(find_nodes(vision, "MatMulNBits")[0])["bits"] == 8
    )


@pytest.mark.parametrize("dense", sampled([None, "int8", "auto"], 2))
def test_inspect_says_where_the_bytes_go(dense, export, out):
    source = export("qwen3moe-optimum-fp32")
    planned = onnx_qmoe.inspect(source, dense=dense, target="portable")
    assert 0.7 * planned.bytes_after < sum(planned.bytes_by_part.values()) < planned.bytes_after
    assert planned.bytes_by_part["experts"] == planned.cost.bytes_after
    assert ("float_products" in planned.bytes_by_part) == (dense is None)
    assert ("float_embeddings" in planned.bytes_by_part) == (dense != "auto")
    assert any("--dense auto shrinks it" in line for line in notes(planned)) == (dense is None)
    if dense != "auto":
        written = onnx_qmoe.rewrite(source, out, dense=dense, target="portable", no_validate=True)
        assert written.bytes_by_part == planned.bytes_by_part and 0 < written.bytes_after - planned.bytes_after < 1000


def test_the_summary_names_the_parts_and_the_memory(export):
    printed = cli("inspect", export("mixtral-mobius-fp32"), "--dense", "auto").stdout
    assert all(words in printed for words in ("an embedding in int8", "made of", "routers", "in memory"))
