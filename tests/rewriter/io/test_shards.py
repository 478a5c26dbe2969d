"""--max-shard-size, and everything that guards the user's files with it."""

import dataclasses
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import cli, inputs_for, save, snapshot
from synthetic import Spec, make_model

import onnx_qmoe
from onnx_qmoe.io import staging
from onnx_qmoe.targets import TARGETS, webgpu

SPEC = Spec("gathered-weights", layers=3)
MODEL = make_model(SPEC)


def write(out, size, model=MODEL, **options):
    return onnx_qmoe.rewrite(model, out, max_shard_size=size, **{"target": "cpu", "no_validate": True} | options)


def names_in(folder):
    return {path.name for path in folder.iterdir()}


def names_of(count):
    return {"model.onnx", "model.onnx_data", *(f"model.onnx_data_{number}" for number in range(1, count))}


@pytest.mark.parametrize("target", TARGETS)
def test_shards_hold_the_same_tensors_within_the_size(target, out, tmp_path):
    report = write(out, "50kB", target=target)
    count = len(names_in(out.parent)) - 1
    assert count > 3 and names_in(out.parent) == names_of(count)
    assert all(0 < path.stat().st_size <= 50_000 for path in out.parent.glob("*_data*"))
    assert report.bytes_after == sum(path.stat().st_size for path in out.parent.iterdir())
    assert any(note.endswith(f"use_external_data_format: {count}") for note in report.notes)
    write(tmp_path / "whole.onnx", None, target=target)
    assert onnx.load(out) == onnx.load(tmp_path / "whole.onnx")


@pytest.mark.heavy
def test_a_sharded_model_validates_runs_and_repacks_from_the_command_line(run, out, tmp_path):
    assert write(out, 50_000, no_validate=False).validation.verdict == "passed"
    repacked = tmp_path / "repacked" / "model.onnx"
    assert cli("repack", out, "-o", repacked, "--target", "cpu", "--max-shard-size", "1MB").returncode == 0
    assert names_in(repacked.parent) == names_of(1)
    assert np.array_equal(*(run(path, inputs_for(SPEC))["y"] for path in (out, repacked)))


def test_a_larger_tensor_gets_a_file_to_itself_and_a_warning(out):
    notes = write(out, "20kB").notes
    assert [path.stat().st_size for path in out.parent.glob("*_data*") if path.stat().st_size > 20_000] == [32768] * 3
    assert any("3 tensors above --max-shard-size" in note for note in notes)


def test_more_shards_than_transformers_js_takes_are_warned_of(out):
    notes = write(out, 1, make_model(dataclasses.replace(SPEC, layers=21))).notes
    assert any("105 shards, and Transformers.js takes at most 100" in note for note in notes)


@pytest.mark.parametrize(("size", "warned"), [(None, True), ("1MB", True), ("50kB", False)])
def test_a_file_that_no_browser_reads_is_warned_of(size, warned, out, monkeypatch):
    monkeypatch.setitem(vars(webgpu.PROVIDER), "limits", webgpu.PROVIDER.limits._replace(file_bytes=60_000))
    assert any("browsers read no file" in note for note in write(out, size, target="webgpu").notes) == warned


@pytest.mark.parametrize("size", ["0", "-1", "large", ""])
def test_a_bad_size_is_refused_before_the_model_is_read(size, out):
    for function in (onnx_qmoe.rewrite, onnx_qmoe.repack):
        with pytest.raises(onnx_qmoe.UsageError, match="--max-shard-size takes a size"):
            function("no-such-file.onnx", out, target="cpu", max_shard_size=size)


@pytest.mark.parametrize("name", ["model.onnx_data", "model.onnx_data_2"])
def test_a_shards_name_is_guarded_before_the_work(name, out):
    out.parent.mkdir()
    out.with_name(name).write_text("mine")
    phases = []
    with pytest.raises(onnx_qmoe.OutputError, match=f"{name} exists; pass --force"):
        write(out, "50kB", progress=lambda progress: phases.append(progress.phase))
    assert snapshot(out.parent) == {Path(name): b"mine"} and "quantizing" not in phases


@pytest.mark.parametrize("name", ["model.onnx_data", "model.onnx_data_2"])
def test_not_even_force_overwrites_the_inputs_data(name, out):
    source = save(MODEL, out.with_name("float.onnx"), save_as_external_data=True, location=name)
    before = snapshot(out.parent)
    with pytest.raises(onnx_qmoe.OutputError, match="never overwritten"):
        write(out, "50kB", source, force=True)
    assert snapshot(out.parent) == before


@pytest.mark.parametrize("is_folder", [False, True])
def test_force_leaves_no_stale_data_and_takes_nothing_else(is_folder, out, tmp_path):
    source = save(MODEL, tmp_path / "in" / "model.onnx")
    source, output = (source.parent, out.parent) if is_folder else (source, out)
    write(output, None, source)
    out.with_name("model.onnx_data_99").write_text("mine")
    write(output, "50kB", source, force=True)
    assert "model.onnx.data" not in names_in(out.parent) and "model.onnx_data_3" in names_in(out.parent)
    assert any(note.endswith("format: 2") for note in write(output, "150kB", source, force=True).notes)
    assert names_in(out.parent) == names_of(2) | {"model.onnx_data_99"}
    write(output, None, source, force=True)
    assert names_in(out.parent) == {"model.onnx", "model.onnx.data", "model.onnx_data_99"}


def test_a_failure_halfway_through_publishing_brings_the_old_shards_back(out, monkeypatch):
    write(out, "50kB")
    before, move = snapshot(out.parent), staging._move

    def fail_on_the_second_shard(source, target):
        if source.parent.name == "result" and source.name == "model.onnx_data_1":
            raise OSError("the disk is gone")
        move(source, target)

    monkeypatch.setattr(staging, "_move", fail_on_the_second_shard)
    with pytest.raises(onnx_qmoe.OutputError, match="the disk is gone"):
        write(out, "150kB", format="int8", force=True)
    assert snapshot(out.parent) == before


def test_a_shard_never_takes_the_name_of_data_that_another_model_needs(export, out, tmp_path):
    save(MODEL, tmp_path / "in" / "model.onnx")
    dense = onnx.load(export("llama-optimum-fp32"))
    save(dense, tmp_path / "in" / "encoder.onnx", save_as_external_data=True, location="model.onnx_data_1")
    with pytest.raises(onnx_qmoe.InputError, match="onnx_data_1 is needed as it is"):
        write(out.parent, "50kB", tmp_path / "in")
    assert not out.parent.exists()
