"""Run mypy on the three source folders, put together as the one package that they install as."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

with tempfile.TemporaryDirectory() as scratch:
    for folder, place in (("rewriter", ""), ("rules", "rules"), ("cupy_kernels", "cupy_kernels")):
        shutil.copytree(ROOT / folder, Path(scratch, "onnx_qmoe", place), ignore=shutil.ignore_patterns("__pycache__"))
    settings = ["--config-file", str(ROOT / "pyproject.toml"), "--cache-dir", str(ROOT / ".mypy_cache")]
    sys.exit(subprocess.run([sys.executable, "-m", "mypy", *settings, "-p", "onnx_qmoe"], cwd=scratch).returncode)
