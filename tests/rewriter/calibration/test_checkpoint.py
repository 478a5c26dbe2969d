import errno
import json
import shutil

import numpy as np
import onnx
import pytest
from helpers import change_tensor, sampled, save, snapshot
from synthetic import Spec, make_model

import onnx_qmoe
from onnx_qmoe.calibration import checkpoint
from onnx_qmoe.calibration.store import Store

SPEC = Spec("fused-moe", layers=3, hidden=64, inner=64)
FEEDS = [{"x": np.random.default_rng(0).standard_normal((8, 32, 64), np.float32)}]
EXTERNAL = {"save_as_external_data": True, "location": "m.data"}
# With bytes to spare, the probe takes part.
OPTIONS = {"calibration": FEEDS, "target": "cpu", "device": "cpu", "no_validate": True, "max_size": "1MB"}


class Stop(BaseException):
    pass


def rewrite(model, out, stop_at=None, **options):
    """The report, and how many experts were fitted."""
    fitted = []

    def watch(state):
        if state.unit == "experts" and state.done:
            if len(fitted) == stop_at:
                raise Stop
            fitted.append(state)

    return onnx_qmoe.rewrite(model, out, progress=watch, **OPTIONS | options), len(fitted)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken") / "model.onnx"
    report, steps = rewrite(make_model(SPEC), out)
    assert steps == SPEC.layers and report.layers[0].format == "int8"
    return snapshot(out.parent), [layer.calibration for layer in report.layers], steps


@pytest.mark.parametrize("stop_at", [0, 2])
def test_a_stopped_run_continues_to_the_same_bytes(stop_at, unbroken, tmp_path, out):
    with pytest.raises(Stop):
        rewrite(make_model(SPEC), out, stop_at, checkpoint=tmp_path / "kept")
    assert not out.parent.exists()
    report, steps = rewrite(make_model(SPEC), out, checkpoint=tmp_path / "kept")
    assert (snapshot(out.parent), [layer.calibration for layer in report.layers], steps + stop_at) == unbroken
    assert any("continued" in note for note in report.notes) == bool(stop_at)


@pytest.mark.gpu
def test_a_run_on_a_gpu_continues_to_the_same_bytes(tmp_path, out):
    model, options = make_model(SPEC), {"device": "cuda", "target": "cuda"}
    _, all_steps = rewrite(model, tmp_path / "unbroken" / out.name, **options)
    with pytest.raises(Stop):
        rewrite(model, out, 2, checkpoint=tmp_path / "kept", **options)
    _, steps = rewrite(model, out, checkpoint=tmp_path / "kept", **options)
    assert snapshot(out.parent) == snapshot(tmp_path / "unbroken") and steps < all_steps


@pytest.mark.parametrize("kept", sampled([True, False], 2))
def test_a_full_disk_leaves_only_the_checkpoint(kept, unbroken, tmp_path, out, monkeypatch):
    write, options = Store._write, {"checkpoint": tmp_path / "kept"} if kept else {}

    def fill_up(store, path, *arguments):
        write(store, path, *arguments)
        if path.name.startswith("layer1-int8"):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(onnx_qmoe.OutputError) as raised:
        patch.setattr(Store, "_write", fill_up)
        rewrite(make_model(SPEC), out, **options)
    assert f"{options.get('checkpoint', out)}: No space left" in str(raised.value)
    assert [path.name for path in tmp_path.iterdir()] == ["kept"] * kept
    assert rewrite(make_model(SPEC), out, **options)[1] == unbroken[2] - kept
    assert snapshot(out.parent) == unbroken[0]


def test_a_folder_from_other_work_is_refused_and_kept(tmp_path, out):
    folder, model = tmp_path / "kept", make_model(SPEC)
    source = save(onnx.ModelProto.FromString(model.SerializeToString()), tmp_path / "a" / "m.onnx", **EXTERNAL)
    change_tensor(model, "layers.2.experts.down", lambda array: np.where(array == array.max(), 0, array))
    tuned = save(model, tmp_path / "b" / "m.onnx", **EXTERNAL)
    with pytest.raises(Stop):
        rewrite(source, out, 1, checkpoint=folder)
    before = snapshot(folder)
    for model, options, cause in (
        (tuned, {}, "another model"),
        (source, {"block_size": 64}, "another --block-size"),
        (source, {"calibration": [{"x": FEEDS[0]["x"][::-1]}]}, "another calibration set"),
        (source, {"checkpoint": tmp_path / "a"}, "holds other files"),
    ):
        with pytest.raises(onnx_qmoe.UsageError, match=cause):
            rewrite(model, out, **{"checkpoint": folder} | options)
    assert snapshot(folder) == before and not out.parent.exists()


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """A checkpoint with a manifest, records, codes and a snapshot. Tests must not change it."""
    root = tmp_path_factory.mktemp("stopped")
    with pytest.raises(Stop):
        rewrite(make_model(SPEC), root / "model.onnx", 1, checkpoint=root / "kept")
    return root / "kept"


def require_refusal(folder, out, cause):
    before = snapshot(folder)
    with pytest.raises(onnx_qmoe.QMoEError, match=cause) as raised:
        rewrite(make_model(SPEC), out, checkpoint=folder)
    assert raised.value.exit_status == 2 and str(raised.value).startswith(f"--checkpoint: {folder} ")
    assert "another folder" in str(raised.value) and snapshot(folder) == before and not out.parent.exists()


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


DAMAGE = {
    "flipped": flip_a_bit,
    "cut off": lambda file: file.write_bytes(file.read_bytes()[:-1]),
    "missing": lambda file: file.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("files", ["checkpoint.json", "*/records.json", "*/layer0-int8*", "*/snapshot-*/*"])
def test_a_damaged_checkpoint_is_named_and_kept(files, damage, stopped, tmp_path, out):
    folder = shutil.copytree(stopped, tmp_path / "kept")
    DAMAGE[damage](min(folder.glob(files)))
    require_refusal(folder, out, "is damaged")


def test_a_moved_checkpoint_continues_despite_damage_to_unfinished_work(stopped, unbroken, tmp_path, out):
    folder = shutil.copytree(stopped, tmp_path / "moved")
    unfinished = list(folder.glob("*/layer1-int8*"))
    for file in unfinished:
        flip_a_bit(file)
    rewrite(make_model(SPEC), out, checkpoint=folder)
    assert unfinished and snapshot(out.parent) == unbroken[0]


def test_a_finished_site_that_is_stopped_while_it_is_fitted_again_is_no_damage(unbroken, tmp_path, out, monkeypatch):
    write = Store._write

    def stop(*_):
        raise Stop

    def write_other_codes(store, path, array, *offset):  # as a GPU might
        write(store, path, np.zeros_like(array), *offset)
        raise Stop

    for method, replacement in (("save_snapshot", stop), ("_write", write_other_codes)):
        with monkeypatch.context() as patch, pytest.raises(Stop):
            patch.setattr(Store, method, replacement)
            rewrite(make_model(SPEC), out, checkpoint=tmp_path / "kept")
    rewrite(make_model(SPEC), out, checkpoint=tmp_path / "kept")
    assert snapshot(out.parent) == unbroken[0]


def test_damage_during_the_run_is_found(tmp_path, out):
    def spoil(state):
        if state.phase == "quantizing" and not state.done:
            flip_a_bit(min(tmp_path.glob("kept/*/layer0-int8*")))

    with pytest.raises(onnx_qmoe.InputError, match=r"--checkpoint: .* during this run"):
        onnx_qmoe.rewrite(make_model(SPEC), out, progress=spoil, checkpoint=tmp_path / "kept", **OPTIONS)


def test_a_checkpoint_of_an_older_version_is_named_and_kept(stopped, tmp_path, out):
    folder = shutil.copytree(stopped, tmp_path / "kept")
    manifest = json.loads((folder / "checkpoint.json").read_text()) | {"version of onnx-qmoe": "0.1.0"}
    del manifest["checksum"], manifest["stores"]
    (folder / "checkpoint.json").write_text(json.dumps(manifest))
    require_refusal(folder, out, r"another version of onnx-qmoe, 0\.1\.0")


def test_work_under_another_name_is_not_begun_again_in_silence(stopped, tmp_path, out, monkeypatch):
    folder = shutil.copytree(stopped, tmp_path / "kept")
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "formats_digest", lambda _: "other")
        require_refusal(folder, out, "begun in other formats")
    next(folder.glob("model0-*")).rename(folder / "model0-renamed")
    require_refusal(folder, out, "is missing")
