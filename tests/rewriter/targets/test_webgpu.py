"""The webgpu target. Tests marked `webgpu` run on the real provider; `make test-webgpu` sets it up."""

import dataclasses
import json
import os

import numpy as np
import onnx
import onnx_ir as ir
import psutil
import pytest
from helpers import errors_by_token, find_nodes, inputs_for, save, set_attributes
from synthetic import Spec, make_model

import onnx_qmoe
from onnx_qmoe.execution.feeds import FeedMaker
from onnx_qmoe.execution.runtime import Runtime, RuntimeFailure
from onnx_qmoe.execution.text import find_tokenizer
from onnx_qmoe.io.load import load
from onnx_qmoe.ops.qmoe.guards import remove_guards
from onnx_qmoe.targets import PROVIDERS, webgpu
from onnx_qmoe.targets.formats import FORMATS, block_name

CELLS = [(name, block_name(block)) for name, chosen in FORMATS.items() for block in webgpu.TARGET.blocks(chosen)]
# The provider picks a kernel by the block, by the type, by the rows of an expert, and by whether K divides by 128.
ODD = Spec("gathered-weights", hidden=168, inner=200, bias=True, dtype="fp16", residual=False)
EVEN = dataclasses.replace(ODD, hidden=256, inner=128, dtype="fp32", bias=False)
SMALL = Spec("gathered-weights", dtype="fp16", residual=False)
SIGMOID = dataclasses.replace(SMALL, router="sigmoid")
CAPTURING = dataclasses.replace(webgpu.PROVIDER, options={"enableGraphCapture": "1"})


def write(spec, out, **options):
    onnx_qmoe.rewrite(make_model(spec), out, **{"target": "webgpu", "no_validate": True} | options)
    return out


def error_beside_the_cpu(run, path, spec, tokens):
    feeds = inputs_for(spec, (1, tokens))
    return errors_by_token(run(path, feeds, "webgpu")["y"], run(path, feeds)["y"]).max()


@pytest.fixture
def without_plugin(monkeypatch):
    monkeypatch.setattr(webgpu, "_PLUGIN", "a_plugin_that_is_not_installed")


@pytest.mark.webgpu
@pytest.mark.parametrize("spec", [ODD, EVEN], ids=["odd-fp16", "even-fp32"])
@pytest.mark.parametrize(("name", "block"), CELLS)
def test_every_cell_in_prefill_and_in_decoding(name, block, spec, run, runtime, out):
    write(spec, out, format=name, block_size=block)
    assert "QMoE" in runtime.open(out, webgpu.PROVIDER).taken
    for tokens in (21, 1):
        assert error_beside_the_cpu(run, out, spec, tokens) < 0.04


@pytest.mark.webgpu
@pytest.mark.parametrize(
    ("name", "hidden", "inner", "experts"),
    [("int4", 2880, 2880, 2), ("int8", 2048, 768, 44)],
    ids=["gpt-oss", "qwen3-above-one-binding"],
)
def test_real_sizes(name, hidden, inner, experts, run, out):
    spec = Spec("fused-moe", experts=experts, hidden=hidden, inner=inner, dtype="fp16", residual=False)
    write(spec, out, format=name, method="rtn")
    for tokens in (5, 1):
        assert error_beside_the_cpu(run, out, spec, tokens) < 0.04


@pytest.mark.webgpu
@pytest.mark.parametrize(("name", "inner", "wrong"), [("int8", 192, True), ("int8", 128, False), ("int4", 192, False)])
def test_the_rule_behind_its_silent_fault(name, inner, wrong, run, out):
    """int8 in blocks of 32 without int8 dot products. Decoding does not show it."""
    spec = dataclasses.replace(SMALL, hidden=128, inner=inner)
    model = ir.load(write(spec, out, target="cpu", format=name, block_size=32))
    remove_guards(model)
    ir.save(model, out)
    assert error_beside_the_cpu(run, out, spec, 1) < 0.04
    assert (error_beside_the_cpu(run, out, spec, 21) > 0.3) == wrong


@pytest.mark.webgpu
@pytest.mark.parametrize(
    "changes",
    [
        {"activation": "reglu"},
        {"activation": "relu2"},
        {"router": "softmax"},
        {"router": "sigmoid", "k": 3},
        {"router": "repeating"},
        {"router": "dropping"},
        {"gains": (3000.0, 3000.0)},
    ],
    ids=str,
)
def test_activations_routers_and_ranges_validate(changes, out):
    spec = dataclasses.replace(SMALL, dtype="fp32", **changes)
    validation = onnx_qmoe.rewrite(make_model(spec), out, target="webgpu", inputs=inputs_for(spec)).validation
    assert (validation.verdict, validation.provider, validation.stand_ins) == ("passed", "webgpu", [])
    assert validation.qmoe_nodes_on_gpu == 1


@pytest.mark.webgpu
@pytest.mark.parametrize("name", ["int4", pytest.param("int8", marks=pytest.mark.integration)])
def test_dense_linears_run_there_too(name, export, runtime, out):
    report = onnx_qmoe.rewrite(export("qwen3moe-mobius_cuda-fp16"), out, target="webgpu", format=name, dense=name)
    assert (report.validation.verdict, report.validation.provider) == ("passed", "webgpu")
    assert runtime.open(out, webgpu.PROVIDER).taken.count("MatMulNBits") > 0


@pytest.mark.webgpu
@pytest.mark.parametrize(
    "changes",
    [{}, {"router": "sigmoid"}, {"router": "repeating"}, {"hidden": 40}, {"form": "fused-moe", "router": "softmax"}],
    ids=str,
)
def test_the_glue_allows_graph_capture(changes, runtime, out):
    assert "QMoE" in runtime.open(write(dataclasses.replace(SMALL, **changes), out), CAPTURING).taken


@pytest.mark.webgpu
def test_a_portable_file_allows_graph_capture_once_repacked(runtime, out, tmp_path):
    portable = write(SIGMOID, tmp_path / "portable.onnx", target="portable")
    with pytest.raises(RuntimeFailure, match="graph capture"):
        runtime.open(portable, CAPTURING)
    assert onnx_qmoe.repack(portable, out, target="webgpu").validation.provider == "webgpu"
    assert "QMoE" in runtime.open(out, CAPTURING).taken


@pytest.mark.integration
@pytest.mark.webgpu
def test_a_cuda_file_fails_on_the_provider(out):
    validation = onnx_qmoe.validate(make_model(SMALL), write(SMALL, out, target="cuda"), provider="webgpu").validation
    assert validation.verdict == "failed" and any("packed for CUDA" in each.message for each in validation.failures)


@pytest.mark.webgpu
def test_a_node_that_falls_to_the_cpu_is_seen(runtime, out):
    assert "QMoE" in runtime.open(write(SMALL, out, target="cpu", format="mxfp4"), webgpu.PROVIDER).fallen
    assert not onnx_qmoe.validate(make_model(SMALL), out, provider="webgpu").ok


@pytest.mark.webgpu
@pytest.mark.heavy
@pytest.mark.skipif("ONNX_QMOE_GRANITE" not in os.environ, reason="needs an export of the trained Granite")
def test_granite_gives_the_cpus_answer(runtime, tmp_path):
    folder, answers = tmp_path / "granite", {}
    onnx_qmoe.rewrite(os.environ["ONNX_QMOE_GRANITE"], folder, target="webgpu", max_shard_size="1GB", no_validate=True)
    maker, tokenizer = FeedMaker(load(folder / "model.onnx").model, folder), find_tokenizer(folder)
    prompt = tokenizer.encode("The capital of France is").ids
    for provider in ("cpu", "webgpu"):
        assert runtime.open(folder / "model.onnx", PROVIDERS[provider]).taken.count("QMoE") == 24
        feeds, tokens = maker.make(np.array([prompt])), []
        for _ in range(4):
            outputs = runtime.run(feeds)
            tokens.append(int(outputs["logits"][0, -1].argmax()))
            caches = {past: outputs[present] for present, past in maker.carry.items()}
            feeds = maker.make(np.array([tokens[-1:]]), len(prompt) + len(tokens) - 1, caches)
        answers[provider] = tokenizer.decode(tokens)
    assert answers["webgpu"] == answers["cpu"] and "Paris" in answers["cpu"]


@pytest.mark.parametrize(
    ("options", "blocks"),
    [
        ({}, [32, 32]),
        ({"format": "int8"}, [64, 64]),
        ({"layer_format": "1=int8"}, [32, 64]),
        ({"block_size": 128, "layer_format": "1=int8"}, [128, 128]),
    ],
)
def test_the_default_block_is_the_targets(options, blocks):
    report = onnx_qmoe.inspect(make_model(Spec(layers=2)), target="webgpu", **options)
    assert [layer.block_size for layer in report.layers] == blocks


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"format": "int8", "block_size": 32}, "use --block-size 64"),
        ({"layer_format": "0=int8:32"}, "use --block-size 64"),
        ({"zero_points": True}, "leave out --zero-points"),
        ({"format": "int2"}, "use --format int4"),
        ({"format": "nvfp4"}, "use --format int4"),
        ({"format": "fp8"}, "use --format int8"),
    ],
)
def test_other_formats_are_refused_before_the_model_is_read(options, remedy):
    with pytest.raises(onnx_qmoe.UsageError, match=remedy):
        onnx_qmoe.rewrite("no-such-file.onnx", target="webgpu", **options)


@pytest.mark.parametrize(
    ("changes", "reason"), [({"activation": "relu"}, "only gated activations"), ({"dtype": "bf16"}, "in bfloat16")]
)
def test_layers_that_it_cannot_run_are_refused(changes, reason, out):
    with pytest.raises(onnx_qmoe.RefusedError, match=reason):
        write(Spec(**changes), out)
    assert not out.parent.exists()


@pytest.mark.parametrize(("hidden", "block", "padded"), [(96, 32, 128), (64, 64, 128), (64, "channel", 64)])
def test_h_is_padded_to_whole_workgroups_and_two_blocks(hidden, block, padded):
    report = onnx_qmoe.inspect(make_model(Spec(hidden=hidden)), target="webgpu", block_size=block)
    assert report.layers[0].padded_hidden == padded


def test_the_glue_has_no_constant_of_shape_whether_written_or_repacked(without_plugin, run, out, tmp_path):
    portable = write(SIGMOID, tmp_path / "portable.onnx", target="portable")
    onnx_qmoe.repack(portable, out, target="webgpu")
    paths = [portable, out, write(SIGMOID, tmp_path / "written.onnx")]
    assert [len(find_nodes(onnx.load(path), "ConstantOfShape")) for path in paths] == [1, 0, 0]
    first, *others = (run(path, inputs_for(SIGMOID))["y"] for path in paths)
    assert all(np.array_equal(first, other) for other in others)


@pytest.mark.parametrize(("own", "used"), [(None, "1"), ("4", "4")])
def test_the_software_driver_gets_one_thread_unless_the_user_says(own, used, monkeypatch):
    monkeypatch.delenv("LP_NUM_THREADS", raising=False)
    if own:
        monkeypatch.setenv("LP_NUM_THREADS", own)
    others = set(psutil.Process().children())
    with Runtime():
        [child] = set(psutil.Process().children()) - others
        assert child.environ()["LP_NUM_THREADS"] == used


def test_without_the_plugin_the_fallback_is_named(without_plugin, out):
    validation = onnx_qmoe.rewrite(make_model(SMALL), out, target="webgpu").validation
    assert (validation.verdict, validation.provider) == ("passed", "cpu")
    assert any("nothing ran on WebGPU" in line and "webgpu extra" in line for line in validation.stand_ins)


@pytest.mark.parametrize(
    ("changes", "options", "fault"),
    [
        ({}, {"target": "cuda"}, "packed for CUDA"),
        ({}, {"target": "cuda", "format": "int2"}, "has no int2"),
        ({}, {"target": "portable", "format": "int8", "block_size": 32}, "int8 in blocks of 32"),
        ({}, {"target": "portable", "zero_points": True}, "has no int4 block 32 with zero points"),
        ({}, {"target": "portable", "block_size": 64}, "H of one block"),
        ({"activation": "relu"}, {"target": "cpu"}, "no activation but SwiGLU"),
    ],
)
def test_files_for_other_targets_fail_even_on_the_fallback(changes, options, fault, without_plugin, out):
    spec = dataclasses.replace(SMALL, **changes)
    failures = onnx_qmoe.validate(make_model(spec), write(spec, out, **options), provider="webgpu").validation.failures
    assert any(fault in failure.message for failure in failures)


@pytest.mark.parametrize("changes", [{"swiglu_fusion": 2}, {"normalize_routing_weights": 0}])
def test_attributes_that_it_ignores_fail(changes, without_plugin, out):
    model = onnx.load(write(SMALL, out))
    set_attributes(find_nodes(model, "QMoE")[0], **changes)
    failures = onnx_qmoe.validate(make_model(SMALL), model).validation.failures
    assert any(next(iter(changes)) in failure.message and "WebGPU" in failure.message for failure in failures)


@pytest.mark.parametrize(("target", "warned"), [("webgpu", False), ("portable", True)])
def test_a_genai_config_that_selects_it_asks_for_its_target(target, warned, tmp_path):
    save(make_model(SMALL), tmp_path / "in" / "model.onnx")
    decoder = {"session_options": {"provider_options": [{"WebGPU": {}}]}}
    (tmp_path / "in" / "genai_config.json").write_text(json.dumps({"model": {"decoder": decoder}}))
    notes = onnx_qmoe.rewrite(tmp_path / "in", target=target, no_validate=True).notes
    assert any("use --target webgpu" in note for note in notes) == warned


def test_attention_that_it_lacks_is_refused_by_rewrite_and_by_repack(export, out, tmp_path):
    model = export("gptoss-genai_cpu-fp32")
    assert "sets sliding_window_cache" in onnx_qmoe.inspect(model, target="webgpu").error
    onnx_qmoe.rewrite(model, tmp_path / "cpu.onnx", target="cpu", no_validate=True)
    with pytest.raises(onnx_qmoe.RefusedError, match="sets sliding_window_cache"):
        onnx_qmoe.repack(tmp_path / "cpu.onnx", out, target="webgpu")


@pytest.mark.parametrize(("target", "warned"), [("webgpu", True), ("cpu", False)])
def test_more_experts_than_every_device_takes_are_warned_of(target, warned):
    report = onnx_qmoe.inspect(make_model(Spec("fused-moe", experts=257, hidden=32, inner=32)), target=target)
    assert report.ok and any("257 experts" in note for note in report.notes) == warned


@pytest.mark.parametrize(("limit", "named"), [(1 << 14, "1 tensor above"), (1 << 15, None)])
def test_a_tensor_above_the_buffer_limit_is_warned_of(limit, named, monkeypatch):
    """The float experts are larger still, but they go."""
    monkeypatch.setitem(vars(PROVIDERS["webgpu"]), "limits", webgpu.PROVIDER.limits._replace(tensor_bytes=limit))
    notes = [note for note in onnx_qmoe.inspect(make_model(SMALL), target="webgpu").notes if "buffer limit" in note]
    assert [named in note and "fc1_codes" in note for note in notes] == [True] * bool(named)
