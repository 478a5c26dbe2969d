"""An output or a report replaces only what it may, and says so before the work."""

import errno
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from helpers import cli, inputs_for, posix_only, save, snapshot
from synthetic import Spec, make_model, write_model

import onnx_qmoe
from onnx_qmoe.io import staging

RELEASE = Path(__file__).parents[3] / "fixtures" / "release"


def write(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def files_of(folder):
    return {path.as_posix(): content for path, content in snapshot(folder).items() if content is not False}


def export_with(folder, *names):
    for name in names:
        if name.endswith(".onnx"):
            save(make_model(), folder / name)
        else:
            write(folder / name, f"{folder.name} {name}")
    return folder


def rewrite(source, output, **options):
    return onnx_qmoe.rewrite(source, output, **{"no_validate": True, "target": "cpu"} | options)


def repack(_, output, **options):
    return onnx_qmoe.repack(RELEASE / "cuda.onnx", output, target="cpu", no_validate=True, **options)


def validate(*_, **options):
    return onnx_qmoe.validate(RELEASE / "float.onnx", RELEASE / "cpu.onnx", **options)


def saving_meanwhile(path):
    def progress(state):
        if state.phase.startswith(("quantizing", "validating")):
            write(path, "saved meanwhile")

    return progress


def no_work(state):
    assert not state.phase.startswith(("quantizing", "validating"))


@pytest.fixture
def source(tmp_path):
    return export_with(tmp_path / "export", "model.onnx", "config.json")


def test_force_keeps_everything_else_in_a_folder(source, tmp_path):
    models = export_with(tmp_path / "models", "other/model.onnx", ".git/HEAD", "notes.txt", "config.json")
    rewrite(source, models / "earlier-qmoe")
    rewrite(source / "model.onnx", models / "single.onnx")
    before = files_of(models)
    report = rewrite(source, models, force=True)
    rewrite(source, tmp_path / "fresh")
    assert files_of(models) == before | files_of(tmp_path / "fresh")
    assert any("not from this run" in note for note in report.notes)


def test_force_removes_what_the_earlier_run_wrote_and_nothing_of_the_users(source, tmp_path):
    first = export_with(tmp_path / "first", "onnx/a.onnx", "b.onnx", "config.json", "template.jinja", "vocab.json")
    rewrite(first, output := tmp_path / "out")
    write(output / "vocab.json")
    write(output / "README.md")
    shutil.copyfile(output / "b.onnx", output / "backup.onnx")
    kept = {name: files_of(output)[name] for name in ("vocab.json", "README.md", "backup.onnx", "b.onnx.data")}
    rewrite(source, output, force=True)
    rewrite(source, tmp_path / "fresh")
    assert files_of(output) == files_of(tmp_path / "fresh") | kept
    assert not (output / "onnx").exists()


def test_force_onto_a_folder_of_the_release(source, tmp_path):
    (output := tmp_path / "out").mkdir()
    for name in ("cpu.onnx", "cpu.onnx.data", "cuda.onnx", "cuda.onnx.data"):
        shutil.copyfile(RELEASE / name, output / name)
    (source / "model.onnx").rename(source / "cpu.onnx")
    report = rewrite(source, output, force=True)
    assert onnx_qmoe.validate(source, output / "cpu.onnx").ok
    assert onnx_qmoe.validate(RELEASE / "float.onnx", output / "cuda.onnx").ok
    assert any(note.endswith("not from this run: cuda.onnx, cuda.onnx.data") for note in report.notes)


@pytest.mark.parametrize(("location", "is_kept"), [("model.onnx.data.2", False), ("another.onnx.data", True)])
def test_the_data_of_a_replaced_model_goes_if_it_is_its_own(location, is_kept, out):
    save(onnx.load(RELEASE / "cpu.onnx"), out, save_as_external_data=True, location=location)
    rewrite(make_model(), out, force=True)
    assert (out.parent / location).exists() == is_kept


@posix_only
def test_an_output_folder_may_be_a_link_but_nothing_is_written_through_one_inside_it(tmp_path):
    source = export_with(tmp_path / "export", "onnx/model.onnx")
    (tmp_path / "disk").mkdir()
    (output := tmp_path / "out").symlink_to(tmp_path / "disk")
    rewrite(source, output)
    assert output.is_symlink() and sorted(files_of(tmp_path / "disk")) == ["onnx/model.onnx", "onnx/model.onnx.data"]
    (output / "onnx").symlink_to((output / "onnx").rename(output / "moved"))
    with pytest.raises(onnx_qmoe.OutputError, match="where the output has a folder"):
        rewrite(source, output, force=True, progress=no_work)


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data", "report.json"])
@pytest.mark.parametrize("command", [rewrite, repack])
def test_a_file_saved_at_one_of_our_names_during_the_run_is_kept(command, name, force, out):
    saving = saving_meanwhile(out.with_name(name))
    with pytest.raises(onnx_qmoe.OutputError, match="saved during this run"):
        command(make_model(), out, force=force, report=out.with_name("report.json"), progress=saving)
    assert files_of(out.parent) == {name: b"saved meanwhile"}


def test_a_file_saved_into_the_output_folder_during_the_run_is_kept(source, tmp_path):
    rewrite(source, output := tmp_path / "out", progress=saving_meanwhile(tmp_path / "out" / "notes.txt"))
    before = files_of(output)
    assert sorted(before) == ["config.json", "model.onnx", "model.onnx.data", "notes.txt"]
    with pytest.raises(onnx_qmoe.OutputError, match="saved during this run"):
        rewrite(source, output, force=True, format="int8", progress=saving_meanwhile(output / "config.json"))
    assert files_of(output) == before | {"config.json": b"saved meanwhile"}


@pytest.mark.parametrize("killed", [False, True])
def test_publishing_that_stops_at_any_step_is_undone(killed, source, tmp_path, monkeypatch):
    rewrite(export_with(tmp_path / "first", "model.onnx", "old.onnx", "config.json", "vocab.txt"), tmp_path / "out")
    output, real = tmp_path / "out", staging._move
    write(output / "notes.txt")
    before = files_of(output)
    for stop in range(8):  # six files go, and three come
        steps = iter(range(stop, -1, -1))

        def failing(*paths, steps=steps):
            if next(steps, None) == 0:
                raise OSError(errno.EIO, "Input/output error")
            real(*paths)

        with monkeypatch.context() as patch:
            patch.setattr(staging, "_move", failing)
            if killed:
                patch.setattr(
                    staging.Stage, "discard", lambda stage: stage._journal.exists() or shutil.rmtree(stage._folder)
                )
            with pytest.raises(onnx_qmoe.OutputError, match="Input/output"):
                rewrite(source, output, force=True, format="int8")
        for name in {"model.onnx", "old.onnx"} & files_of(output).keys():
            assert files_of(output)[f"{name}.data"] == before[f"{name}.data"]
        if killed:
            with pytest.raises(onnx_qmoe.OutputError, match="pass --force"):
                rewrite(source, output)
        assert files_of(output) == before


def test_a_leftover_stage_does_not_excuse_replacing_a_file(out):
    (out.parent / f".{out.name}.abcdefgh{staging.SUFFIX}").mkdir(parents=True)
    write(staging.data_path(out))
    with pytest.raises(onnx_qmoe.OutputError, match="pass --force"):
        rewrite(make_model(), out)
    assert files_of(out.parent) == {"model.onnx.data": b"mine"}


@pytest.mark.parametrize("name", ["report.json", "report.html"])
@pytest.mark.parametrize("command", [rewrite, repack, validate])
def test_a_report_replaces_only_a_report_unless_forced(command, name, tmp_path):
    report = write(tmp_path / name, '{"mine": 1}')
    with pytest.raises(onnx_qmoe.OutputError, match="no report of ours"):
        command(make_model(), tmp_path / "a.onnx", report=report, progress=no_work)
    assert files_of(tmp_path) == {name: b'{"mine": 1}'}
    command(make_model(), tmp_path / "a.onnx", report=report, force=True)
    first = report.read_text()
    command(make_model(), tmp_path / "b.onnx", report=report)
    assert "mine" not in first and (command is validate or "b.onnx" in report.read_text())


def test_validate_has_a_force_flag(tmp_path):
    report = write(tmp_path / "report.json")
    assert cli("validate", RELEASE / "float.onnx", RELEASE / "cpu.onnx", "--report", report, "--force").returncode == 0
    assert json.loads(report.read_text())["command"] == "validate"


@pytest.mark.parametrize(("given", "name"), [("model.onnx", "config.json"), (".", "config.json"), (".", "vocab.json")])
def test_a_report_never_replaces_a_file_of_the_input(given, name, source, out):
    write(source / name)
    with pytest.raises(onnx_qmoe.OutputError, match="never overwritten"):
        rewrite(source / given, out, report=source / name, force=True)
    assert (source / name).read_text() == "mine"


@pytest.mark.parametrize("name", ["file/report.json", "folder.json"])
@pytest.mark.parametrize("command", [rewrite, repack, validate])
def test_an_unwritable_report_is_found_before_the_work(command, name, tmp_path, out):
    write(tmp_path / "file")
    (tmp_path / "folder.json").mkdir()
    with pytest.raises(onnx_qmoe.OutputError, match=r"\.json"):
        command(make_model(), out, report=tmp_path / name, force=True, progress=no_work)
    assert not out.parent.exists()


@pytest.mark.parametrize(("command", "name"), [(rewrite, "model.onnx"), (repack, "cuda.onnx")])
def test_an_output_that_ends_in_a_slash_is_a_folder(command, name, source, tmp_path):
    command(source / "model.onnx", f"{tmp_path}/new/")
    assert sorted(files_of(tmp_path / "new")) == [name, f"{name}.data"]


def test_outputs_with_a_long_common_beginning_do_not_block_each_other(tmp_path):
    first, second = (tmp_path / f"{'模' * 70}{number}.onnx" for number in (1, 2))
    with staging.staged(first):
        rewrite(make_model(), second)
        with pytest.raises(onnx_qmoe.OutputError, match="another run"):
            rewrite(make_model(), first)
    assert second.exists()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such names")
@pytest.mark.parametrize("given", [".", "mod\udce8le.onnx"])
def test_names_that_are_not_utf_8(given, tmp_path):
    write_model(Spec(), tmp_path / "plain" / "model.onnx")
    folder = (tmp_path / "plain").rename(tmp_path / "\udce9t\udce9")
    (folder / "model.onnx").rename(folder / "mod\udce8le.onnx")
    report = onnx_qmoe.rewrite(folder / given, report=folder / "report.html")
    assert report.validation.verdict == "passed"
    assert onnx_qmoe.validate(folder / given, report.output).validation.verdict == "passed"
    feeds = [inputs_for(Spec(), (4, 32))]
    assert onnx_qmoe.rewrite(folder / given, tmp_path / "out", calibration=feeds).validation.verdict == "passed"


INTERRUPTED_IMPORT = """
import signal, sys
from onnx_qmoe.cli.main import main

class Extension:  # as a compiled module reports whatever stops it
    def find_spec(self, name, *_):
        if name == "onnx":
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                raise ImportError("initialization failed") from None

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Extension())
main()
"""


def test_an_interrupt_during_the_imports_is_an_interrupt(source):
    result = subprocess.run(
        [sys.executable, "-c", INTERRUPTED_IMPORT, "rewrite", source], capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (128 + signal.SIGINT, "error: interrupted\n")
