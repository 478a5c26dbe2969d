"""The graph that a `cuda` folder has for a GPU that holds every expert."""

import re

import onnx
import onnxruntime
import pytest
from genai_folder import read_config, write_config, write_folder

import onnx_qmoe
from onnx_qmoe.genai.config import GenaiConfig
from onnx_qmoe.genai.folder import GenaiFolder
from onnx_qmoe.targets import TARGETS

FUSED, RESIDENT = "qwen3moe-mobius_cuda-fp16", "model.onnx.resident"


@pytest.fixture
def folder(export, tmp_path):
    return write_folder(export(FUSED), tmp_path / "in")


def rewrite(folder, out, **options):
    return onnx_qmoe.rewrite(folder, out, **{"target": "cuda", "no_validate": True} | options)


def test_it_differs_only_in_the_mark_and_is_taken_where_all_fits(folder, tmp_path):
    out = tmp_path / "out"
    whole = rewrite(folder, out).offload.whole_gpu_bytes
    [profile] = read_config(out)["runtime_profiles"]
    assert profile["overlay"] == {"model": {"decoder": {"filename": RESIDENT}}}
    assert profile["eligibility"]["minimum_free_device_memory_bytes"] == whole
    usual, resident = (onnx.load_from_string((out / name).read_bytes()) for name in ("model.onnx", RESIDENT))
    marks = [(node, each) for node in usual.graph.node for each in node.attribute if each.name == "weights_prepacked"]
    for node, mark in marks:
        node.attribute.remove(mark)
    assert len(marks) == 2
    assert (resident.graph.node, resident.graph.initializer) == (usual.graph.node, usual.graph.initializer)
    with pytest.raises(Exception, match="runs only on CUDA"):
        onnxruntime.InferenceSession(out / RESIDENT, providers=["CPUExecutionProvider"])


@pytest.mark.parametrize("options", [{"target": "cpu"}, {"format": "int8"}, {"format": "nvfp4"}])
def test_other_targets_and_formats_have_none(folder, tmp_path, options):
    rewrite(folder, tmp_path / "out", **options)
    assert "runtime_profiles" not in read_config(tmp_path / "out") and not (tmp_path / "out" / RESIDENT).exists()


@pytest.mark.parametrize("profiles, cuda", [([{"id": "mine"}], {}), (None, {"device_id": "1"})])
def test_the_users_profiles_and_device_rule_it_out(folder, tmp_path, profiles, cuda):
    config = read_config(folder)
    config["model"]["decoder"]["session_options"]["provider_options"] = [{"cuda": cuda}]
    write_config(folder, config | {"runtime_profiles": profiles})
    rewrite(folder, tmp_path / "out")
    assert read_config(tmp_path / "out")["runtime_profiles"] == profiles and not (tmp_path / "out" / RESIDENT).exists()


def test_one_that_comes_with_a_folder_is_written_again_or_removed(folder, tmp_path):
    out = tmp_path / "out"
    report = rewrite(folder, out)
    fresh = (out / RESIDENT).read_bytes()
    (out / RESIDENT).write_bytes(b"stale")
    GenaiFolder(out, TARGETS["cuda"], report, tmp_path).fix(None, None)
    assert (out / RESIDENT).read_bytes() == fresh and len(GenaiConfig(out).content["runtime_profiles"]) == 1
    GenaiFolder(out, TARGETS["cuda"], report, tmp_path).fix(None, report.offload.least_gpu_bytes)
    assert "runtime_profiles" not in read_config(out) and not (out / RESIDENT).exists()


def test_a_card_that_is_named_gets_the_graph_that_offloads(folder, tmp_path, monkeypatch):
    genai = pytest.importorskip("onnxruntime_genai")
    from onnx_qmoe.genai import conversation

    out, given = tmp_path / "out", {}
    rewrite(folder, out)
    monkeypatch.setattr(genai.Config, "add_model_data", lambda _, name, graph: given.update({name: graph}))
    monkeypatch.setattr(genai, "Model", lambda settings: None)
    monkeypatch.setattr(conversation, "load_gpu_libraries", lambda: None)
    conversation.load(GenaiConfig(out), {})
    assert not given
    conversation.load(GenaiConfig(out), {"session.moe.offload.device_expert_bytes": "1"})
    assert given == {RESIDENT: (out / "model.onnx").read_bytes()}


def test_a_limit_on_the_size_counts_it(folder, tmp_path):
    pins = ["0=int4", "1=int4"]
    with pytest.raises(onnx_qmoe.UsageError) as refusal:
        rewrite(folder, tmp_path / "out", max_size=1000, layer_format=pins)
    least = 1000 * int(re.search(r"(\d+)kB", str(refusal.value))[1])
    assert rewrite(folder, tmp_path / "out", max_size=least, layer_format=pins).bytes_after <= least
    assert (tmp_path / "out" / RESIDENT).exists()


def test_it_goes_with_the_output_that_is_replaced(folder, tmp_path):
    rewrite(folder, tmp_path / "out")
    rewrite(folder, tmp_path / "out", target="cpu", force=True)
    assert not (tmp_path / "out" / RESIDENT).exists()
