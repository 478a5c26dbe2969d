"""However a run is stopped, it leaves nothing in the temporary folder, or the next run clears it."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from helpers import COMMAND, sampled

import onnx_qmoe
from onnx_qmoe.io.scratch import scratch_folder

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs signals and terminals")
RELEASE = Path(__file__).parents[3] / "fixtures" / "release"
MODELS = [RELEASE / "float.onnx", RELEASE / "cpu.onnx"]

# The command line, which waits for a line on stdin once it has a temporary folder.
PAUSING = """
import os, pathlib, signal, sys
from onnx_qmoe import progress
from onnx_qmoe.cli.main import main

begin, temporary, paused = progress.Forecast._begin, pathlib.Path(os.environ["TMPDIR"]), []
others = set(temporary.iterdir())

def pause(*arguments):
    if not paused and set(temporary.iterdir()) - others:
        paused.append(os.write(1, b"paused\\n"))
        sys.stdin.readline()
    begin(*arguments)

progress.Forecast._begin = pause
for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):  # whatever the test's own shell ignores
    signal.signal(number, signal.SIG_DFL)
{setup}
main()
"""
AGAIN_DURING_THE_CLEAN_UP = """
import shutil
remove = shutil.rmtree
shutil.rmtree = lambda *arguments, **options: signal.raise_signal(signal.SIGTERM) or remove(*arguments, **options)
"""


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def paused(command, setup="", stderr=subprocess.PIPE):
    arguments = [sys.executable, "-c", PAUSING.format(setup=setup), command, *MODELS]
    pipe = subprocess.PIPE
    process = subprocess.Popen(arguments, stdin=pipe, stdout=pipe, stderr=stderr, text=True, start_new_session=True)
    assert process.stdout.readline() == "paused\n"
    return process


@pytest.mark.parametrize(
    ("command", "name"), sampled([("eval", "SIGHUP"), ("validate", "SIGQUIT"), ("eval", "SIGUSR1")], 3)
)
def test_a_signal_to_the_whole_group_cleans_up_despite_a_second(command, name, temporary):
    process = paused(command, AGAIN_DURING_THE_CLEAN_UP)
    children = psutil.Process(process.pid).children()
    os.killpg(process.pid, signal.Signals[name])
    _, errors = process.communicate()
    assert process.returncode == 128 + signal.Signals[name]
    assert errors.splitlines()[-1].startswith("error: stopped by a signal") and "Traceback" not in errors
    assert not any(temporary.iterdir()) and not any(child.is_running() for child in children)


@pytest.mark.parametrize(("setup", "status"), [("", 129), ("signal.signal(signal.SIGHUP, signal.SIG_IGN)", 0)])
def test_a_terminal_that_closes_ends_the_run_unless_that_is_ignored(setup, status, temporary):
    ours, theirs = os.openpty()
    process = paused("validate", setup, stderr=theirs)
    os.close(theirs)
    os.close(ours)
    process.send_signal(signal.SIGHUP)
    process.communicate()
    assert process.returncode == status and not any(temporary.iterdir())


def test_a_closed_pipe_changes_neither_the_work_nor_the_status(temporary, out):
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*COMMAND, "rewrite", MODELS[0], "-o", out], stdout=writing, stderr=writing)
    os.close(writing)
    assert done.returncode == 0 and out.exists() and not any(temporary.iterdir())


def test_results_that_a_full_disk_loses_are_a_failed_write():
    with Path("/dev/full").open("w") as full:
        done = subprocess.run([*COMMAND, "inspect", MODELS[0], "--json"], stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 2 and done.stderr.startswith(b"error: cannot write to standard output")


def test_the_next_run_clears_what_a_killed_one_left_but_not_a_live_ones(temporary):
    (temporary / "onnx-qmoe-checkout").mkdir()
    (temporary / "onnx-qmoe-linked.qmoe-partial").symlink_to(temporary.parent)
    (temporary.parent / "scratch").mkdir()
    others = set(temporary.iterdir())
    process = paused("eval")
    [live] = set(temporary.iterdir()) - others
    onnx_qmoe.inspect(MODELS[0])
    assert live.exists()
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    onnx_qmoe.inspect(MODELS[0])
    assert set(temporary.iterdir()) == others and (temporary.parent / "scratch").exists()


def test_another_users_folder_and_one_not_yet_locked_stay(temporary, monkeypatch):
    (starting := temporary / "onnx-qmoe-starting.qmoe-partial").mkdir()
    onnx_qmoe.inspect(MODELS[0])
    assert starting.exists()
    (starting / "scratch").mkdir()
    monkeypatch.setattr(os, "geteuid", lambda: starting.stat().st_uid + 1)
    onnx_qmoe.inspect(MODELS[0])
    assert starting.exists()


def test_an_interrupt_during_the_usual_clean_up_waits_for_it(temporary, monkeypatch):
    remove = shutil.rmtree

    def interrupted(*_, **__):
        monkeypatch.setattr(shutil, "rmtree", remove)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), scratch_folder():
        monkeypatch.setattr(shutil, "rmtree", interrupted)
    assert not any(temporary.iterdir())


LOST_IN_A_FINALIZER = """
import signal, time
from onnx_qmoe.cli.signals import Signals

class Spilled:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

Signals().install()
try:
    Spilled()
    while True:
        time.sleep(0.01)
except KeyboardInterrupt:
    print("stopped")
"""


def test_a_signal_that_comes_during_a_finalizer_still_stops_the_run():
    done = subprocess.run([sys.executable, "-c", LOST_IN_A_FINALIZER], capture_output=True, timeout=60)
    assert (done.stdout, done.stderr) == (b"stopped\n", b"")
