"""A finished run survives a power cut, and a cut while it publishes loses nothing."""

import errno
import itertools
import os
import shutil
import stat
import sys
import threading
from pathlib import Path

import pytest
from helpers import sampled, save, snapshot
from synthetic import make_model

import onnx_qmoe
from onnx_qmoe.io import staging, syncing

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds a descriptor's file in /proc")


def path_of(descriptor):
    return Path(f"/proc/self/fd/{descriptor}").readlink()


def files_of(folder):
    return {path.as_posix(): content for path, content in snapshot(folder).items() if content is not False}


def rewrite(source, output, **options):
    return onnx_qmoe.rewrite(source, output, **{"no_validate": True, "target": "cpu"} | options)


@pytest.fixture
def source(tmp_path):
    save(make_model(), tmp_path / "export" / "onnx" / "model.onnx")
    (tmp_path / "export" / "config.json").write_text("{}")
    return tmp_path / "export"


class Disk:
    """What a power cut leaves under `root`: each file and each folder as it was when it was last synced."""

    def __init__(self, root, monkeypatch):
        self.root, self.synced, self.held = root, {}, []
        for path in (root, *root.rglob("*")):
            self.sync(path)
        monkeypatch.setattr(os, "fsync", lambda descriptor: self.sync(path_of(descriptor)))

    def inode(self, path):
        self.held.append(os.open(path, os.O_RDONLY))  # so that no later file gets its number
        return os.fstat(self.held[-1]).st_ino

    def entries(self, folder):
        return {path.name: (self.inode(path), path.is_dir()) for path in folder.iterdir()}

    def sync(self, path):
        if path.is_relative_to(self.root):
            self.synced[self.inode(path)] = self.entries(path) if path.is_dir() else path.read_bytes()

    def after_a_cut(self, lucky=None):
        """The folder `lucky` has reached the disk by itself."""
        synced = self.synced | ({lucky.stat().st_ino: self.entries(lucky)} if lucky else {})

        def walk(folder, prefix):
            for name, (inode, is_folder) in synced.get(folder, {}).items():
                if is_folder:
                    yield from walk(inode, f"{prefix}{name}/")
                else:
                    yield prefix + name, synced.get(inode, b"")

        return dict(walk(self.root.stat().st_ino, ""))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for descriptor in self.held:
            os.close(descriptor)


@pytest.mark.parametrize("given", [".", "onnx/model.onnx"])
def test_a_finished_run_is_on_the_disk(given, source, tmp_path, monkeypatch):
    (root := tmp_path / "disk").mkdir()
    with Disk(root, monkeypatch) as disk:
        for options in ({"max_shard_size": "20kB"}, {"format": "int8", "force": True}):
            rewrite(source / given, root / "new" / "er" / "out", report=root / "a" / "b" / "report.json", **options)
            assert disk.after_a_cut() == files_of(root)


def test_a_cut_while_publishing_leaves_a_whole_model_or_none_and_loses_nothing(source, tmp_path, monkeypatch):
    rewrite(source, output := tmp_path / "disk" / "out")
    old, cuts, move = files_of(output), [], staging._move
    with Disk(output, monkeypatch) as disk:

        def move_and_cut(origin, target):
            move(origin, target)
            cuts.extend((disk.after_a_cut(), disk.after_a_cut(target.parent)))

        monkeypatch.setattr(staging, "_move", move_and_cut)
        rewrite(source, output, force=True, format="int8")
    names = "onnx/model.onnx", "onnx/model.onnx.data"
    whole = [[files[name] for name in names] for files in (old, files_of(output))]
    assert cuts
    for cut in cuts:
        assert names[0] not in cut or [cut.get(name) for name in names] in whole
        assert set(old.values()) <= set(cut.values())
        assert any(name.endswith("journal.json") and content for name, content in cut.items())


@pytest.mark.parametrize("replaces", sampled([True, False], 2))
def test_any_sync_that_fails_is_a_failed_write(replaces, source, tmp_path, monkeypatch):
    (root := tmp_path / "disk").mkdir()
    options = {"report": root / "report.json", "force": True}
    if replaces:
        rewrite(source, root / "out", format="int8", **options)
    before, failed = snapshot(root), set()
    monkeypatch.setattr(syncing.Writeback, "start", lambda _: None)
    for first_failure in itertools.count():
        calls = itertools.count()

        def fsync(descriptor, calls=calls, first_failure=first_failure):
            if path_of(descriptor).is_relative_to(root) and next(calls) >= first_failure:
                failed.add(path_of(descriptor).name)
                raise OSError(errno.EIO, "Input/output error")

        monkeypatch.setattr(os, "fsync", fsync)
        try:
            rewrite(source, root / "out", **options)
            break
        except onnx_qmoe.OutputError as error:
            assert "Input/output error" in str(error) and snapshot(root) == before
    assert failed >= {"model.onnx", "model.onnx.data", "config.json", "report.json", "disk"}


@pytest.mark.parametrize("fails", [False, True])
def test_the_data_is_synced_during_the_work_and_a_failure_there_counts(fails, out, monkeypatch):
    synced = threading.Event()

    def fsync(descriptor):
        if path_of(descriptor).suffix == ".data" and not synced.is_set():
            synced.set()
            if fails:  # only once, as on Linux
                raise OSError(errno.EIO, "Input/output error")

    def wait_for_it(state):
        assert state.phase != "quantizing" or synced.wait(60)

    monkeypatch.setattr(os, "fsync", fsync)
    try:
        rewrite(make_model(), out, progress=wait_for_it)
    except onnx_qmoe.OutputError as error:
        assert "Input/output error" in str(error)
    assert out.exists() != fails


@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOTSUP, errno.EACCES])
def test_a_file_system_that_cannot_sync_a_folder(code, source, tmp_path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fsync)
    rewrite(source, tmp_path / "out")
    assert rewrite(source, tmp_path / "out", force=True).ok


def test_a_run_that_is_killed_while_it_undoes_its_publishing_loses_nothing(out, monkeypatch):
    rewrite(make_model(), out)
    before, move = snapshot(out.parent), staging._move

    def move_once(origin, target):
        move(origin, target)
        raise SystemExit

    with pytest.raises(SystemExit), monkeypatch.context() as patch, staging.staged(out) as stage:
        shutil.copyfile(out, stage.result)
        staging.data_path(stage.result).write_text("new")
        stage.publish()
        patch.setattr(staging, "_move", move_once)
        raise OSError
    staging.check_writable(out)
    assert snapshot(out.parent) == before
