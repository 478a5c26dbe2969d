"""What `convert` says before it needs torch, and what `rewrite` says of a checkpoint."""

import importlib.util
import json

import pytest
from helpers import cli, snapshot

import onnx_qmoe
from onnx_qmoe.exporting import needs
from onnx_qmoe.exporting.checkpoint import Checkpoint
from onnx_qmoe.targets.target import PLAIN_EXPORT

CONFIG = {"model_type": "mixtral", "num_local_experts": 8}
HEADER = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
WEIGHTS = len(HEADER).to_bytes(8, "little") + HEADER + bytes(4)


def write(folder, files):
    folder.mkdir()
    for name, content in ({"config.json": CONFIG, "model.safetensors": WEIGHTS} | files).items():
        if content is not None:
            (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return folder


BAD = {
    "no config": ({"config.json": None}, 2, "no config.json"),
    "broken config": ({"config.json": b"{"}, 2, "cannot read config.json"),
    "dense": ({"config.json": {"model_type": "llama", "num_experts": None}}, 3, "no experts"),
    "quantized": ({"config.json": CONFIG | {"quantization_config": {"quant_method": "awq"}}}, 3, "quantized, with awq"),
    "pickled": ({"model.safetensors": None, "pytorch_model.bin": b"PK"}, 2, "only safetensors"),
    "cut off": ({"model.safetensors": WEIGHTS[:-1]}, 2, "cut off"),
    "pointer": ({"model.safetensors": b"version https://git-lfs.github.com/spec/v1"}, 2, "git lfs pull"),
    "lost shard": ({"model.safetensors.index.json": {"weight_map": {"w": "b.safetensors"}}}, 2, "no b.safetensors"),
    "shard outside": ({"model.safetensors.index.json": {"weight_map": {"w": "../b"}}}, 2, "outside its folder"),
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


def test_the_disk_and_the_memory_are_counted(tmp_path, monkeypatch):
    checkpoint = Checkpoint("owner/huge", tmp_path, sizes={"a": 2 * 10**15}, absent=["a"])
    with pytest.raises(onnx_qmoe.OutputError, match=r"for the download, .* for the float export, .* for the output"):
        needs.require_disks(checkpoint, needs.Outline(10**15), PLAIN_EXPORT, 4, tmp_path / "a", tmp_path / "b" / "c")
    with pytest.raises(onnx_qmoe.UsageError, match="--max-memory is too small"):
        needs.require_memory(checkpoint, needs.Outline(1), 10**6)
    monkeypatch.setattr(needs, "free_memory", lambda: 4 * 10**9)
    needs.require_memory(checkpoint, needs.Outline(10**15, largest_matrix=10**6), None)
    with pytest.raises(onnx_qmoe.UsageError, match="of memory"):
        needs.require_memory(checkpoint, needs.Outline(10**15, largest_matrix=10**9), None)
