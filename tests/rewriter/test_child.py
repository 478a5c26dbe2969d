"""The one kind of child process."""

import subprocess
import sys

import psutil
import pytest

from onnx_qmoe.execution.child import Child, ChildCrash, ChildFailure, ChildTimeout

BUSY = """
import os, time
from onnx_qmoe import Progress

def work(progress):
    progress(Progress(str(os.getpid())))
    time.sleep(600)
"""
PARENT = """
from onnx_qmoe.execution.child import Child
import os, sys
sys.path.append(os.getcwd())
Child().call("busy", "work", progress=lambda state: print(state.phase, flush=True))
"""


def test_a_busy_child_ends_with_its_killed_parent(tmp_path):
    (tmp_path / "busy.py").write_text(BUSY)
    with subprocess.Popen([sys.executable, "-c", PARENT], stdout=subprocess.PIPE, cwd=tmp_path) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    for _ in range(300):
        if not psutil.wait_procs([child], timeout=0.1)[1] or child.status() == psutil.STATUS_ZOMBIE:
            return
    child.kill()
    pytest.fail("it outlived its parent")


def test_it_goes_on_after_an_error_a_crash_and_a_timeout():
    with Child() as child:
        with pytest.raises(ChildFailure, match=r"math domain error|nonnegative"):
            child.call("math", "sqrt", -1)
        with pytest.raises(ChildCrash, match="status 3"):
            child.call("os", "_exit", 3)
        with pytest.raises(ChildTimeout), child.within(0.2):
            child.call("time", "sleep", 600)
        assert child.call("math", "sqrt", 4) == 2
