"""How `inspect` grows with the graph, against only loading it."""

from __future__ import annotations

import gc
from pathlib import Path

import onnx_ir as ir

import onnx_qmoe
from benchmarks.common import median_seconds, show
from fixtures.synthetic import Spec, write_model


def main(folder: Path) -> None:
    gc.set_threshold(1 << 20)  # as the command does
    rows = [["layers", "nodes", "onnx_ir.load, s", "inspect, s", "ratio"]]
    for layers in (12, 24, 48):
        spec = Spec("masked-loop", layers, experts=128, k=8, hidden=32, inner=32, dtype="fp16")
        path = write_model(spec, folder / "graphs" / "model.onnx")
        seconds = []
        for work in (ir.load, onnx_qmoe.inspect):
            times = []
            for _ in range(3):
                gc.collect()  # the last run's graph
                times.append(median_seconds(lambda work=work, path=path: work(path), 1, warm_ups=0))
            seconds.append(sorted(times)[1])
        rows.append(
            [layers, len(ir.load(path).graph), *(f"{each:.2f}" for each in (*seconds, seconds[1] / seconds[0]))]
        )
    show("Layers of 128 looped experts", rows)
