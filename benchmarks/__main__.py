"""Prints the tables of docs/performance.md and docs/formats.md for this machine."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import graphs, kernels, latency, real_size, throughput
from onnx_qmoe.cupy_kernels.cuda.driver import find_driver

NAMES = ("real-size", "kernels", "throughput", "graphs", "latency", "formats")

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of {', '.join(NAMES)}; default: all")
parser.add_argument("--gigabytes", type=float, default=20 if find_driver() else 12, help="the largest input")
parser.add_argument("--only", help="throughput: only the cases that contain this text")
parser.add_argument("--folder", type=Path, help="where to write the models; default: the temporary folder")
parser.add_argument("--source", type=Path, help="real-size: the 61 GB model, if it is built already")
arguments = parser.parse_args()
if unknown := set(arguments.names) - set(NAMES):
    parser.error(f"no benchmark is called {unknown.pop()}")

print("GPU:", driver.gpus[0] if (driver := find_driver()) else "none")
with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
    for name in arguments.names or NAMES:
        if name == "kernels" and driver:
            kernels.main()
        elif name == "real-size" and driver:
            real_size.on_a_gpu(Path(scratch), arguments.source)
        elif name == "real-size":
            real_size.on_the_cpu(Path(scratch))
        elif name == "throughput":
            throughput.main(Path(scratch), arguments.gigabytes, arguments.only)
        elif name == "graphs":
            graphs.main(Path(scratch))
        elif name in ("latency", "formats"):
            (latency.forms if name == "latency" else latency.formats)(Path(scratch))
