"""What `convert` says before it needs torch, and what `rewrite` says of a checkpoint."""

import importlib.util
import json
import shutil

import pytest
from helpers import cli, snapshot

import onnx_qmoe
from onnx_qmoe.exporting import needs
from onnx_qmoe.exporting.checkpoint import Checkpoint
from onnx_qmoe.exporting.tensors import patterns_for

CONFIG = {"model_type": "mixtral", "num_local_experts": 8}
HEADER = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
WEIGHTS = len(HEADER).to_bytes(8, "little") + HEADER + bytes(4)


def write(folder, files):
    folder.mkdir()
    for name, content in ({"config.json": CONFIG, "model.safetensors": WEIGHTS} | files).items():
        if content is not None:
            (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return folder


def index_of(shard):
    return {"model.safetensors": None, "model.safetensors.index.json": {"weight_map": {"w": shard}}}


def quantized(**settings):
    return {"config.json": CONFIG | {"quantization_config": settings}}


def adapter(**settings):
    files = {"adapter_config.json": {"peft_type": "LORA"} | settings, "adapter_model.safetensors": WEIGHTS}
    return files | {"config.json": None, "model.safetensors": None}


BAD = {
    "no config": ({"config.json": None}, 2, "no config.json"),
    "broken config": ({"config.json": b"{"}, 2, "cannot read config.json"),
    "dense": (
        {"config.json": {"model_type": "llama", "num_experts": None}},
        3,
        "no experts.*onnxruntime_genai.models.builder",
    ),
    "an unknown method": (quantized(quant_method="hqq"), 3, "quantized with hqq"),
    "an unknown layout": (quantized(quant_method="awq", version="GEMV"), 3, "awq with version GEMV"),
    "Marlin's layout": (quantized(quant_method="gptq", checkpoint_format="marlin"), 3, "marlin"),
    "rotated inputs": (
        quantized(quant_method="compressed-tensors", transform_config={"u": {"apply": [{"location": "input"}]}}),
        3,
        "location input",
    ),
    "a method in a file of its own": ({"hf_quant_config.json": {"quantization": {"quant_algo": "W4A8_AWQ"}}}, 3, "AWQ"),
    "no LoRA": (adapter(peft_type="IA3"), 3, "the method IA3"),
    "a changed base": (adapter(init_lora_weights="pissa"), 3, "pissa, which changes the base"),
    "a pickled adapter": (adapter() | {"adapter_model.safetensors": None}, 2, "only safetensors"),
    "pickled": ({"model.safetensors": None, "pytorch_model.bin": b"PK"}, 2, "only safetensors"),
    "cut off": ({"model.safetensors": WEIGHTS[:-1]}, 2, "cut off"),
    "pointer": ({"model.safetensors": b"version https://git-lfs.github.com/spec/v1"}, 2, "git lfs pull"),
    "lost shard": (index_of("b.safetensors"), 2, "no b.safetensors"),
    "shard outside": (index_of("../b"), 2, "outside its folder"),
    "weights outside": ({"config.json": CONFIG | {"transformers_weights": "../b"}}, 2, "outside its folder"),
    "wrong sizes": ({"model.safetensors": WEIGHTS.replace(b"[1]", b"[2]")}, 2, "no safetensors file"),
    "an export": ({"model.safetensors": None, "model.onnx": b"x"}, 2, "onnx-qmoe rewrite"),
    "GGUF": ({"model.safetensors": None, "model.gguf": b"GGUF"}, 2, "GGUF file"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_checkpoint_gets_its_cause(case, tmp_path):
    files, status, words = BAD[case]
    folder = write(tmp_path / "in", files)
    with pytest.raises(onnx_qmoe.QMoEError, match=words) as caught:
        onnx_qmoe.convert(folder, tmp_path / "out")
    assert caught.value.exit_status == status and list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize(
    ("output", "options", "words"),
    [
        ("in", {"force": True}, "never overwritten"),
        ("mine", {"force": True}, "holds files but no model"),
        ("out", {"keep_export": "in", "force": True}, "never overwritten"),
        ("out", {"keep_export": "out/export"}, "neither inside the other"),
        ("out", {"report": "in/config.json", "force": True}, "part of the input"),
        ("out", {"calibration": "absent.txt"}, "absent.txt does not exist"),
    ],
)
def test_the_outputs_are_checked_first(output, options, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "in", {}), write(tmp_path / "mine", {})
    before = snapshot(tmp_path)
    with pytest.raises(onnx_qmoe.QMoEError, match=words):
        onnx_qmoe.convert("in", output, **options)
    assert snapshot(tmp_path) == before


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(onnx_qmoe.UsageError, match=r"\[export\]"):
        onnx_qmoe.convert("owner/model", tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_the_command_gives_one_line(tmp_path):
    result = cli("convert", tmp_path / "absent", "-o", tmp_path / "out")
    assert result.returncode == 2 and "does not exist" in result.stderr and result.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("in", "Hugging Face checkpoint"),
        ("in/model.safetensors", "safetensors"),
        ("in/m.gguf", "GGUF"),
        ("a/b", "name"),
    ],
)
def test_rewrite_sends_a_checkpoint_to_convert(name, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "in", {"m.gguf": b"GGUF\3\0\0\0"})
    with pytest.raises(onnx_qmoe.InputError, match=f"{words}.*onnx-qmoe convert"):
        onnx_qmoe.rewrite(name)


@pytest.mark.parametrize(
    ("files", "taken"),
    [
        (index_of("a.safetensors"), "a.safetensors"),
        (index_of("a.safetensors") | {"model.safetensors": WEIGHTS}, "model.safetensors"),
        ({"config.json": CONFIG | {"transformers_weights": "b.safetensors"}}, "b.safetensors"),
    ],
    ids=["an index", "a stale index", "a file that the config names"],
)
def test_the_weights_are_those_that_transformers_takes(files, taken, tmp_path):
    assert Checkpoint("in", write(tmp_path / "in", files)).weight_files() == [taken]


def test_tensors_are_summed_up_in_globs_that_match_no_others():
    unused = ["tower.0.w", "tower.1.w", "layers.0.indexer.w", "layers.1.indexer.w", "layers.2.mlp.w", "bias"]
    patterns = patterns_for(unused, ["layers.0.mlp.w", "layers.1.mlp.w"])
    assert patterns == ["tower.*", "layers.*.indexer.*", "layers.2.*", "bias"]


def test_the_disk_and_the_memory_are_counted(tmp_path):
    share = shutil.disk_usage(tmp_path).free * 2 // 5
    wanted = [(what, tmp_path / what / "new", share) for what in ("the download", "the output", "the float export")]
    needs.require_disks("owner/huge", wanted[:2])
    with pytest.raises(onnx_qmoe.OutputError, match=r"for the download, .* for the output, .* for the float export"):
        needs.require_disks("owner/huge", wanted)
    with pytest.raises(onnx_qmoe.UsageError, match="--max-memory is too small"):
        onnx_qmoe.convert(write(tmp_path / "in", {}), tmp_path / "out", max_memory="300MiB")
