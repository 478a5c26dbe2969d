"""Ordinary files give the same result as a clean one; bad ones give one clear error and change nothing."""

import errno
import os
import random
import shutil
import signal
import subprocess
import traceback
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import (
    COMMAND,
    change_tensor,
    cli,
    errors_by_token,
    inputs_for,
    posix_only,
    rewrite_exactly,
    save,
    snapshot,
    tensor_named,
)
from onnx import numpy_helper
from synthetic import Spec, make_model, write_model

import onnx_qmoe
from onnx_qmoe.io import datafile, staging

SPEC = Spec(bias=True, residual=False)
CORRUPT_FILES = int(os.environ.get("ONNX_QMOE_DAMAGE", "80"))


def external(folder, name="model.onnx", location="model.onnx.data", model=None, **options):
    (folder / location).parent.mkdir(parents=True, exist_ok=True)
    return save(
        model or make_model(SPEC),
        folder / name,
        save_as_external_data=True,
        location=location,
        size_threshold=64,
        **options,
    )


def edited(change):
    def make(folder):
        change(model := make_model(SPEC))
        return save(model, folder / "model.onnx")

    return make


def hub_snapshot(folder):
    source, revision = external(folder / "blobs"), folder / "snapshots" / "0da7" / "onnx"
    revision.mkdir(parents=True)
    for file, blob in ((source, "aa11"), (source.with_name("model.onnx.data"), "bb22")):
        file.rename(file.with_name(blob))
        (revision / file.name).symlink_to(f"../../../blobs/{blob}")
    return revision / "model.onnx"


def hard_links(folder):
    for file in list(external(folder / "first").parent.iterdir()):
        (folder / file.name).hardlink_to(file)
    return folder / "model.onnx"


def read_only(folder):
    for path in (*external(folder).parent.iterdir(), folder):
        path.chmod(0o555)
    return folder / "model.onnx"


def typed_fields(model):
    for tensor in model.graph.initializer:
        array = numpy_helper.to_array(tensor)
        tensor.CopyFrom(onnx.helper.make_tensor(tensor.name, tensor.data_type, array.shape, array.ravel().tolist()))


def listed_as_inputs(model):
    model.graph.input.extend(
        onnx.helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in model.graph.initializer
    )


def ir_version_3(model):
    listed_as_inputs(model)
    model.ir_version = 3


def renamed(name):
    return lambda model: [setattr(node, "name", name) for node in model.graph.node]


def unsorted(model):
    model.graph.node.reverse()


def rejected_by_the_checker(model):
    model.graph.name = ""
    model.graph.output[0].type.tensor_type.ClearField("shape")


ORDINARY = {
    "external data": external,
    "hub snapshot": hub_snapshot,
    "hard links": hard_links,
    "read-only folder": read_only,
    "data in a sub-folder": lambda folder: external(folder, location="weights/all.bin"),
    "spaces, accents and capitals": lambda folder: external(folder / "Mes Modèles", "Été [v2].ONNX", "Été données.bin"),
    "typed fields": edited(typed_fields),
    "initializers listed as inputs": edited(listed_as_inputs),
    "IR version 3": edited(ir_version_3),
    "unnamed nodes": edited(renamed("")),
    "duplicate node names": edited(renamed("node")),
    "unsorted nodes": edited(unsorted),
    "rejected by the checker": edited(rejected_by_the_checker),
}


@pytest.fixture(scope="module")
def clean_result(run, tmp_path_factory):
    rewrite_exactly(make_model(SPEC), out := tmp_path_factory.mktemp("clean") / "model.onnx")
    return run(out, inputs_for(SPEC))["y"]


@posix_only
@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_files_give_the_same_result(name, clean_result, run, tmp_path, out):
    source = ORDINARY[name](tmp_path / "in")
    before = snapshot(tmp_path / "in")
    assert rewrite_exactly(source, out, no_validate=False).validation.verdict == "passed"
    assert (run(out, inputs_for(SPEC))["y"] == clean_result).all()
    assert snapshot(tmp_path / "in") == before
    assert sorted(path.name for path in out.parent.iterdir()) == ["model.onnx", "model.onnx.data"]


def test_a_bare_file_name(tmp_path, monkeypatch):
    monkeypatch.chdir(external(tmp_path).parent)
    assert onnx_qmoe.rewrite("model.onnx").output == "model.qmoe.onnx"
    set_location(tmp_path / "model.onnx", "../outside.data")
    with pytest.raises(onnx_qmoe.InputError, match="outside its folder"):
        onnx_qmoe.inspect("model.onnx")


@posix_only
@pytest.mark.heavy
def test_thousands_of_data_files_under_a_limit_on_descriptors(tmp_path):
    import resource

    model = make_model(Spec(experts=400, hidden=32, inner=32, bias=True))
    source = save(
        model,
        tmp_path / "in" / "model.onnx",
        save_as_external_data=True,
        all_tensors_to_one_file=False,
        size_threshold=64,
    )
    assert len(list(source.parent.iterdir())) > 2400
    result = cli("rewrite", source, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024)))
    assert result.returncode == 0 and "passed" in result.stdout, result.stdout + result.stderr


def test_all_zero_experts(run, out):
    model = make_model(spec := Spec(residual=False))
    for role in ("gate", "up", "down"):
        change_tensor(model, f"layers.0.experts.1.{role}", np.zeros_like)
    assert rewrite_exactly(model, out, target="portable", no_validate=False).validation.verdict == "passed"
    assert errors_by_token(*(run(each, inputs_for(spec))["y"] for each in (out, model))).max() < 0.05


def set_location(path, location=None, **entries):
    model = onnx.load(path, load_external_data=False)
    for entry in tensor_named(model, "layers.0.experts.2.up").external_data:
        entry.value = str(({"location": location} | entries).get(entry.key) or entry.value)
    path.write_bytes(model.SerializeToString())
    return path


def misspelt_offset(folder):
    path = external(folder)
    path.write_bytes(path.read_bytes().replace(b"offset", b"offsit"))
    return path


def with_bytes(content):
    def make(folder):
        path = save(make_model(SPEC), folder / "model.onnx")
        path.write_bytes(content(path.read_bytes()) if callable(content) else content)
        return path

    return make


def with_data(change):
    def make(folder):
        change(external(folder).with_name("model.onnx.data"))
        return folder / "model.onnx"

    return make


def moved_outside(data):
    data.symlink_to(data.rename(data.parent.with_name("elsewhere.data")))


def with_weight(value, name="layers.0.experts.2.down"):
    return edited(lambda model: change_tensor(model, name, lambda array: array.flat.__setitem__(7, value)))


def with_dims(*dims):
    return edited(lambda model: tensor_named(model, "layers.0.experts.2.up").dims.__setitem__(slice(None), dims))


def cycle(model):
    model.graph.node[0].input[0] = "y"


def deeply_nested(folder):
    def field(number, payload):
        length, size = b"", len(payload)
        while size > 127:
            length, size = length + bytes([size & 127 | 128]), size >> 7
        return bytes([number << 3 | 2]) + length + bytes([size]) + payload

    graph = b""
    for _ in range(500):  # a graph in an attribute in a node in a graph
        graph = field(1, field(5, field(6, graph)))
    return with_bytes(field(7, graph))(folder)


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
BAD = {
    "missing": (lambda folder: folder.mkdir() or folder / "model.onnx", "does not exist"),
    "empty": (with_bytes(b""), "is empty"),
    "cut off": (with_bytes(lambda whole: whole[: len(whole) // 2]), "cut off"),
    "text": (with_bytes(b"<html>404</html>"), "not an ONNX model"),
    "LFS pointer": (with_bytes(LFS), "git lfs pull"),
    "LFS pointer for the data": (with_data(lambda data: data.write_bytes(LFS)), "git lfs pull"),
    "safetensors": (with_bytes((60).to_bytes(8, "little") + b'{"w":{"dtype":"F32"}}'), "safetensors"),
    "GGUF": (with_bytes(b"GGUF\3\0\0\0"), "GGUF"),
    ".ort": (with_bytes(b"\x14\0\0\0ORTM\0\0"), ".ort format"),
    "missing data": (with_data(Path.unlink), "'model.onnx.data', which is missing"),
    "short data": (with_data(lambda data: os.truncate(data, 5000)), "has only 5 kB"),
    "offset past the end": (lambda folder: set_location(external(folder), offset=10**12), "has only"),
    "negative offset": (lambda folder: set_location(external(folder), offset=-8), "not valid ONNX|has only"),
    "misspelt offset": (misspelt_offset, "unknown key 'offsit'"),
    "wrong length": (lambda folder: set_location(external(folder), length=12), "declares 12 bytes"),
    "shape too large for its bytes": (with_dims(64, 129), "does not hold what"),
    "absurd shape": (with_dims(2**40, 2**40), "impossible shape"),
    "negative shape": (with_dims(-1, 128), "impossible shape"),
    "data above the folder": (
        lambda folder: set_location(external(folder), "../in/model.onnx.data"),
        "outside its folder",
    ),
    "absolute data path": (
        lambda folder: set_location(external(folder), folder / "model.onnx.data"),
        "outside its folder",
    ),
    "data linked outside": (with_data(moved_outside), "outside its folder"),
    "NaN weight": (with_weight(np.nan), "'layers.0.experts.2.down' holds NaN"),
    "infinite weight": (with_weight(-np.inf, "layers.0.experts.3.up"), "'layers.0.experts.3.up' holds NaN, infinite"),
    "NaN bias": (with_weight(np.nan, "layers.0.experts.1.up.bias"), "'layers.0.experts.1.up.bias' holds NaN"),
    "cycle": (edited(cycle), "cycle"),
    "dangling input": (edited(lambda model: model.graph.node.pop(0)), "nothing computes"),
    "deep nesting": (deeply_nested, "nested too deeply"),
}


@posix_only
@pytest.mark.parametrize("name", BAD)
def test_bad_files_get_a_clear_error(name, tmp_path, out):
    make, cause = BAD[name]
    source = make(tmp_path / "in")
    before = snapshot(tmp_path)
    with pytest.raises(onnx_qmoe.InputError, match=cause) as raised:
        onnx_qmoe.rewrite(source, out)
    assert "\n" not in str(raised.value) and ";" in str(raised.value)
    assert snapshot(tmp_path) == before


@posix_only
@pytest.mark.parametrize(
    "alias", ["model.onnx", "model.onnx.data", "sub/../model.onnx", "soft.onnx", "hard.onnx", "data-link.onnx", "."]
)
def test_the_input_is_never_the_output(alias, tmp_path):
    source = external(tmp_path)
    (tmp_path / "sub").mkdir()
    (tmp_path / "soft.onnx").symlink_to(source)
    (tmp_path / "hard.onnx").hardlink_to(source)
    (tmp_path / "data-link.onnx.data").symlink_to(tmp_path / "model.onnx.data")
    before = snapshot(tmp_path)
    with pytest.raises(onnx_qmoe.OutputError, match="never overwritten"):
        onnx_qmoe.rewrite(source, tmp_path / alias, force=True)
    assert snapshot(tmp_path) == before


def test_a_path_through_a_missing_folder_cannot_reach_the_input(tmp_path):
    source = external(tmp_path)
    before = snapshot(tmp_path)
    with pytest.raises(onnx_qmoe.OutputError, match="never overwritten"):
        onnx_qmoe.rewrite(source, tmp_path / "missing" / ".." / "model.onnx", force=True)
    assert snapshot(tmp_path) == before


def test_the_report_is_never_an_input(tmp_path):
    source = external(tmp_path, location="weights.json")
    with pytest.raises(onnx_qmoe.OutputError, match="never overwritten"):
        onnx_qmoe.rewrite(source, report=tmp_path / "weights.json")


def test_an_existing_output_needs_force_and_survives_a_failed_run(out):
    rewrite_exactly(make_model(), out)
    before = snapshot(out.parent)
    with pytest.raises(onnx_qmoe.OutputError, match="--force"):
        rewrite_exactly(make_model(), out)
    change_tensor(spoilt := make_model(), "layers.0.experts.0.up", lambda array: array * np.nan)
    with pytest.raises(onnx_qmoe.InputError):
        rewrite_exactly(spoilt, out, force=True)
    assert snapshot(out.parent) == before
    rewrite_exactly(make_model(), out, force=True, format="int4")
    assert snapshot(out.parent).keys() == before.keys() and snapshot(out.parent) != before


def test_too_little_disk_is_found_before_the_work(out, monkeypatch):
    phases = []
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(10**9, 10**9 - 5000, 5000))
    with pytest.raises(onnx_qmoe.OutputError, match="has 5 kB free"):
        onnx_qmoe.rewrite(make_model(), out, progress=lambda state: phases.append(state.phase))
    assert "quantizing" not in phases and not out.parent.exists()


def test_a_write_that_fails_halfway(out, monkeypatch):
    writes, real = iter(range(99)), datafile._write

    def failing(*arguments):
        if next(writes) > 1:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(*arguments)

    monkeypatch.setattr(datafile, "_write", failing)
    with pytest.raises(onnx_qmoe.OutputError, match="No space left"):
        onnx_qmoe.rewrite(make_model(), out)
    assert not out.parent.exists()


def heed_interrupts():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore them


def start_and_wait_for(line, *arguments):
    process = subprocess.Popen(
        [*COMMAND, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=heed_interrupts,
    )
    assert any(seen.startswith(line) for seen in process.stderr)
    return process


@pytest.fixture(scope="module")
def slow_model(tmp_path_factory):
    return write_model(
        Spec("fused-moe", experts=16, hidden=1024, inner=512, dtype="fp16"),
        tmp_path_factory.mktemp("slow") / "model.onnx",
    )


@posix_only
@pytest.mark.parametrize(
    ("phase", "stop"), [("quantizing", signal.SIGINT), ("validating: kernels and weights", signal.SIGTERM)]
)
def test_an_interrupt_cleans_up_and_stops_the_child(phase, stop, slow_model, out):
    import psutil

    process = start_and_wait_for(phase, "rewrite", slow_model, "-o", out, "--device", "cpu")
    children = psutil.Process(process.pid).children()
    process.send_signal(stop)
    _, errors = process.communicate()
    assert process.returncode == 128 + stop and "Traceback" not in errors
    assert children and not any(child.is_running() for child in children)
    assert not out.parent.exists()


@posix_only
def test_two_runs_do_not_mix_and_a_killed_one_is_cleared(slow_model, out):
    process = start_and_wait_for("quantizing", "rewrite", slow_model, "-o", out, "--device", "cpu")
    process.send_signal(signal.SIGSTOP)
    with pytest.raises(onnx_qmoe.OutputError, match="another run is writing"):
        rewrite_exactly(make_model(), out, force=True)
    process.kill()
    process.communicate()
    assert [path.suffix for path in out.parent.iterdir()] == [".qmoe-partial"]
    rewrite_exactly(make_model(), out)
    assert sorted(path.name for path in out.parent.iterdir()) == ["model.onnx", "model.onnx.data"]


def test_an_output_that_appears_meanwhile_is_kept(out):
    def other_run(state):
        if state.phase.startswith("finding") and not out.exists():
            rewrite_exactly(make_model(), out)

    with pytest.raises(onnx_qmoe.OutputError, match="--force"):
        onnx_qmoe.rewrite(make_model(), out, progress=other_run)
    assert '"int8"' in onnx.load(out).metadata_props[0].value


def test_at_every_moment_of_publishing_the_name_holds_a_whole_model_or_none(out, monkeypatch):
    rewrite_exactly(make_model(), out)
    states, real = [], Path.replace

    def state():
        return out.exists() and (out.read_bytes(), staging.data_path(out).read_bytes())

    old = state()
    monkeypatch.setattr(Path, "replace", lambda self, target: states.append(real(self, target) and state()))
    rewrite_exactly(make_model(), out, format="int4", force=True)
    assert len(states) >= 3 and set(states) == {False, state()} and state() != old


def corrupt(content, chance):
    content = bytearray(content)
    for _ in range(chance.choice([1, 1, 2, 5])):
        at, kind = chance.randrange(len(content)), chance.random()
        if kind < 0.9:
            content[at] = chance.choice(
                [content[at] ^ 1 << chance.randrange(8), chance.randrange(20), chance.randrange(256)]
            )
        else:
            del content[at : at + chance.choice([1, 40, len(content) // 2])]
    return bytes(content)


def test_random_corruption_ends_in_a_status(export, tmp_path, out):
    names = [
        "handwritten-dynamo-einsum-fp32",
        "gptoss-genai_cpu-fp32",
        "granitehybrid-mobius-fp32",
        "mixtral-hfonnx-default-fp32",
    ]
    sources = [external(tmp_path / name, model=onnx.load(export(name))) for name in names]
    sources += [
        external(tmp_path / form, model=make_model(Spec(form, bias=True)))
        for form in ("nonzero-loop", "gathered-weights", "fused-moe")
    ]
    graphs, statuses, crashes = [path.read_bytes() for path in sources], set(), []
    for seed in range(CORRUPT_FILES):
        source = sources[seed % len(sources)]
        source.write_bytes(corrupt(graphs[seed % len(sources)], random.Random(seed)))
        try:
            statuses.add(onnx_qmoe.rewrite(source, out).exit_status)
            shutil.rmtree(out.parent)
        except onnx_qmoe.QMoEError as error:
            statuses.add(error.exit_status)
        except Exception as error:
            crashes.append(f"seed {seed}: {error!r} at {traceback.extract_tb(error.__traceback__)[-1]}")
        assert not out.parent.exists()
    assert not crashes, "\n".join(crashes)
    assert statuses >= {0, 2, 3}


@pytest.mark.parametrize("option", ["inputs", "calibration"])
def test_feeds_are_never_unpickled(option, tmp_path, out):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "sprung",)

    np.savez(tmp_path / "feeds.npz", x=np.array([Trap()]))
    with pytest.raises(onnx_qmoe.InputError, match="plain arrays"):
        onnx_qmoe.rewrite(make_model(), out, **{option: tmp_path / "feeds.npz"})
    assert not (tmp_path / "sprung").exists()
