"""Build the sdist and a wheel from it, install that outside the checkout, and run the demo with it."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CASE = "qwen3moe-mobius_cuda-fp16"
SOURCES = {"rewriter": "", "rules": "rules", "cupy_kernels": "cupy_kernels"}

with tempfile.TemporaryDirectory() as scratch:
    site = Path(scratch, "site")

    def python(*arguments: object) -> str:
        command, environment = [sys.executable, *map(str, arguments)], os.environ | {"PYTHONPATH": str(site)}
        done = subprocess.run(command, cwd=scratch, env=environment, capture_output=True, text=True)
        return done.stdout if not done.returncode else sys.exit(done.stdout + done.stderr)

    python("-m", "build", "--outdir", "dist", ROOT)
    python("-m", "pip", "install", "--no-deps", "--target", site, next(Path(scratch, "dist").glob("*.whl")))
    for folder, place in SOURCES.items():
        for file in (file for file in (ROOT / folder).rglob("*.*") if "__pycache__" not in file.parts):
            if not (site / "onnx_qmoe" / place / file.relative_to(ROOT / folder)).exists():
                sys.exit(f"the wheel lacks {file.relative_to(ROOT)}")
    if not python("-c", "import onnx_qmoe.rules; print(onnx_qmoe.rules.__file__)").startswith(str(site)):
        sys.exit("the checkout was imported instead of the wheel")
    python(ROOT / "fixtures" / "build_cases.py", "demo", ROOT / "fixtures" / "exports" / CASE)
    print(python("-m", "onnx_qmoe", "rewrite", f"demo/{CASE}", "--report", "report.html"))
