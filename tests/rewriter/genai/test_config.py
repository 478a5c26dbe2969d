"""What `rewrite` makes of genai_config.json, with or without onnxruntime-genai."""

import json
import shutil

import onnx_ir as ir
import pytest
from genai_folder import read_config, write_config, write_folder
from helpers import snapshot

import onnx_qmoe
from onnx_qmoe.genai import package
from onnx_qmoe.genai.config import GenaiConfig
from onnx_qmoe.genai.model_types import fix_model_type
from onnx_qmoe.genai.tuning import capture_obstacle, session_options
from onnx_qmoe.io.load import load
from onnx_qmoe.planning.offload import is_offload_option
from onnx_qmoe.targets import PROVIDERS

FUSED, PLAIN = "qwen3moe-mobius_cuda-fp16", "mixtral-mobius-fp32"  # with and without GroupQueryAttention
FAST_MATMULS, MATMULS = "ep.cuda.fpa_intb_gemm", PROVIDERS["cuda"].serving.matmul_options


@pytest.fixture
def make(export, tmp_path):
    return lambda case, *given, **named: write_folder(export(case), tmp_path / "in", *given, **named)


def rewrite(folder, **options):
    output = folder.with_name("out")
    report = onnx_qmoe.rewrite(folder, output, **{"target": "cuda", "no_validate": True, "force": True} | options)
    return report, read_config(output)


def session(config, part="decoder"):
    return config["model"][part]["session_options"]


def beside_offload(config):
    return {key: value for key, value in session(config).items() if not is_offload_option(key)}


def test_cuda_gets_its_provider_a_graph_and_fast_matmuls(make):
    folder = make(FUSED)
    before = snapshot(folder)
    report, config = rewrite(folder, dense="int4")
    providers = [{"cuda": {"enable_cuda_graph": "1"}}]
    assert beside_offload(config) == {"log_id": "mine", "provider_options": providers, **MATMULS}
    assert config["search"] == {"past_present_share_buffer": True, "chunk_size": 4096}
    assert config["model"]["type"] == "qwen3"
    changed = ("type", "provider_options", "enable_cuda_graph", "past_present_share_buffer", *MATMULS)
    changed += (*report.offload.session_options, "chunk_size", "runtime_profiles")
    assert all(key in line for key, line in zip(changed, report.config_changes, strict=True))
    assert snapshot(folder) == before
    assert report.bytes_after == sum(map(len, snapshot(folder.with_name("out")).values()))


def test_fast_matmuls_stay_off_if_one_has_a_k_that_they_fail_on():
    def options(*sizes):
        x = ir.val("x", ir.DataType.FLOAT16)
        nodes = [ir.node("MatMulNBits", [x, x, x], {"K": size}, domain="com.microsoft") for size in sizes]
        return session_options(ir.Model(ir.Graph([x], [], nodes=nodes), ir_version=10), PROVIDERS["cuda"])

    assert options(64, 192) == MATMULS and options(64, 32) == {}


@pytest.mark.parametrize(
    ("name", "shape", "is_captured"),
    [("past.9.recurrent", ["b", 1, 1, 1], True), ("position_ids", [3, "b", "s"], False)],
    ids=["a recurrent state", "the positions of a model with vision"],
)
def test_which_other_inputs_a_cuda_graph_takes(name, shape, is_captured, export):
    model = load(export(FUSED)).model
    model.graph.inputs.append(ir.val(name, ir.DataType.FLOAT16, shape))
    model.graph.append(ir.node("Neg", [model.graph.inputs[-1]]))
    assert (capture_obstacle(model, PROVIDERS["cuda"]) is None) == is_captured


def test_options_that_the_graph_cannot_use_stay_out(make):
    report, config = rewrite(make(PLAIN))
    assert beside_offload(config) == {"log_id": "mine", "provider_options": [{"cuda": {}}]} and not config["search"]
    assert any("enable_cuda_graph stays off, since not every cache" in note for note in report.notes)


@pytest.mark.parametrize(
    ("options", "search"),
    [
        ({"enable_cuda_graph": "0"}, {}),
        ({"device_id": "1"}, {"past_present_share_buffer": False}),
        ({}, {"num_beams": 4}),
    ],
)
def test_the_users_settings_stay(options, search, make):
    folder = make(FUSED, "llama", [{"CUDA": options}], **search)
    config = read_config(folder)
    session(config).update({**MATMULS, FAST_MATMULS: "0", "session.moe.offload.mode": "disabled"})
    write_config(folder, config)
    report, _ = rewrite(folder, dense="int4")
    assert (folder.with_name("out") / "genai_config.json").read_bytes() == (folder / "genai_config.json").read_bytes()
    assert not report.config_changes and any("enable_cuda_graph" in note for note in report.notes)


@pytest.mark.parametrize(("target", "providers"), [("cpu", []), ("portable", []), ("webgpu", [{"webgpu": {}}])])
def test_a_folder_that_the_cpu_runs_keeps_to_it(target, providers, make):
    assert session(rewrite(make(PLAIN), target=target)[1])["provider_options"] == providers


def test_the_other_models_of_a_folder_are_not_captured(make, export):
    folder = make(FUSED, "qwen3_vl_moe")
    config = read_config(folder)
    for part in ("vision", "embedding"):
        shutil.copytree(export("llama-optimum-fp32").parent, folder / part)
        config["model"][part] = {"filename": f"{part}/model.onnx"}
    config["model"]["vision"]["session_options"] = {}
    write_config(folder, config)
    _, config = rewrite(folder)
    parts = ("decoder", "vision", "embedding")
    options = [session(config, part)["provider_options"][0]["cuda"].get("enable_cuda_graph") for part in parts]
    assert options == ["1", None, "0"] and config["model"]["type"] == "qwen3_vl"


@pytest.mark.parametrize(
    ("own", "known", "expected"),
    [
        ("granitemoe", None, "granite"),
        ("qwen3_5_moe", None, "qwen3_5_moe_text"),
        ("brand_new", None, "brand_new"),
        ("brand_new", {"decoder"}, "decoder"),
        ("mixtral", {"mixtral", "mistral"}, "mixtral"),
        ("mixtral", {"decoder"}, "decoder"),
        ("mixtral", set(), "mixtral"),
    ],
)
def test_the_installed_package_decides_the_type(own, known, expected, tmp_path):
    write_config(tmp_path, {"model": {"type": own, "decoder": {"filename": "model.onnx"}}})
    config = GenaiConfig(tmp_path)
    fix_model_type(config, None if known is None else known.__contains__)
    assert (config.model["type"], len(config.changes)) == (expected, own != expected)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_an_editor_saved_is_made_readable(encoding, make):
    folder = make(PLAIN, "llama")
    config = read_config(folder)
    (folder / "genai_config.json").write_text(json.dumps(config), encoding=encoding)
    rewrite(folder, target="cpu")
    assert json.loads((folder.with_name("out") / "genai_config.json").read_text(encoding="utf-8")) == config


@pytest.mark.parametrize("text", ["{", "[]", '{"model": {"decoder": {"session_options": {"provider_options": [3]}}}}'])
def test_a_broken_config_is_copied_and_named(text, make):
    folder = make(PLAIN)
    (folder / "genai_config.json").write_text(text)
    report = onnx_qmoe.rewrite(folder, folder.with_name("out"), no_validate=True)
    assert (folder.with_name("out") / "genai_config.json").read_text() == text
    assert any("genai_config.json is left as it is" in note for note in report.notes)


def test_what_is_missing_is_named(make, monkeypatch):
    monkeypatch.setattr(package, "is_installed", lambda: False)
    folder = make(PLAIN)
    (folder / "tokenizer.json").unlink()
    report, _ = rewrite(folder, target="cpu", no_validate=False)
    assert any("has no tokenizer.json" in note for note in report.notes)
    assert (report.generation.verdict, report.generation.reason) == ("not tried", "onnxruntime-genai is not installed")


def test_a_single_file_has_its_options_printed(export, out):
    notes = onnx_qmoe.rewrite(export(FUSED), out, target="cuda", dense="int4", no_validate=True).notes
    assert any(f"{FAST_MATMULS}=1" in note and "enable_cuda_graph=1" in note for note in notes)
