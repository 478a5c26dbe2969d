import dataclasses
import re
import subprocess
import sys
import time

import numpy as np
import onnx
import psutil
import pytest
from helpers import COMMAND
from onnx import TensorProto, helper, numpy_helper
from synthetic import Spec, make_model, write_model

import onnx_qmoe
from onnx_qmoe import machine
from onnx_qmoe.execution import memory
from onnx_qmoe.execution.samples import ShortSamples
from onnx_qmoe.io.load import load


def least_for(function, *arguments, **options):
    phases = []
    with pytest.raises(onnx_qmoe.UsageError, match="--max-memory is too small") as raised:
        function(*arguments, max_memory="1MB", progress=lambda state: phases.append(state.phase), **options)
    assert not {"quantizing", "validating: kernels and weights"} & set(phases)
    return int(re.search(r"at least (\d+)MiB", str(raised.value))[1])


def test_too_small_a_limit_names_the_least_that_works(tmp_path, out, monkeypatch):
    monkeypatch.setattr(memory, "_LEAST_WORK", 0)  # so that this small model's own needs decide
    source = write_model(Spec(layers=2), tmp_path / "model.onnx")
    for function, arguments, options in (
        (onnx_qmoe.rewrite, (source, out), {}),
        (onnx_qmoe.validate, (source, out), {}),
        (onnx_qmoe.repack, (out, tmp_path / "repacked.onnx"), {"target": "cpu"}),
    ):
        least = least_for(function, *arguments, **options)
        with pytest.raises(onnx_qmoe.UsageError, match="too small"):
            function(*arguments, max_memory=f"{least - 1}MiB", **options)
        assert function(*arguments, max_memory=f"{least}MiB", **options).validation.verdict == "passed"


def test_the_figures_do_not_depend_on_the_cuts(export, out, monkeypatch):
    whole = onnx_qmoe.rewrite(
        source := export("mixtral-mobius-fp32"), out, target="cpu", block_size="channel"
    ).validation
    monkeypatch.setattr(memory, "_USUAL_SEGMENT", 100_000)
    cut = onnx_qmoe.validate(source, out).validation
    for ours, theirs in zip(cut.outputs, whole.outputs, strict=True):
        got, expected = ([figure or 0 for figure in dataclasses.astuple(each)[2:]] for each in (ours, theirs))
        assert got == pytest.approx(expected, rel=1e-3, abs=1e-5)
    assert cut.verdict == "passed" and cut.layers[0].wiring == pytest.approx(whole.layers[0].wiring, abs=1e-5)


def test_only_a_node_that_does_not_fit_leaves_a_check_undone(out, monkeypatch):
    onnx_qmoe.rewrite(model := make_model(), out, target="cpu", no_validate=True)
    monkeypatch.setattr(memory, "free_memory", lambda: 1000)
    validation = onnx_qmoe.validate(model, out).validation
    assert validation.verdict == "partial" and all("one node needs" in line for line in validation.skipped)
    assert len(validation.layers[0].quantization) == 4


def test_a_containers_limit_counts_and_its_page_cache_does_not(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / "memory.stat").write_text("anon 1000\nfile 3000\n")
    assert machine.free_memory() > 1 << 20
    (tmp_path / "memory.max").write_text("5000\n")
    assert machine.free_memory() == 4000


def private_bytes(process):
    try:
        sizes = [each.memory_info() for each in (process, *process.children())]
    except psutil.Error:
        return 0
    return sum(size.rss - size.shared for size in sizes)


def peak_of(*arguments):
    """Runs a command, and returns its peak of private memory and what it printed."""
    process, peak = psutil.Popen([*COMMAND, *map(str, arguments)], stdout=subprocess.PIPE, text=True), 0
    while process.poll() is None:
        peak = max(peak, private_bytes(process))
        time.sleep(0.01)
    return peak, process.stdout.read()


on_linux = pytest.mark.skipif(sys.platform != "linux", reason="tells private memory from the page cache as Linux does")


@on_linux
def test_a_model_larger_than_the_limit_passes_within_it(tmp_path, out):
    spec = Spec("fused-moe", layers=7, experts=32, k=1, hidden=512, inner=512)
    source = write_model(spec, tmp_path / "model.onnx")
    options = ["--target", "cpu", "--device", "cpu", "--method", "rtn", "--format", "int8"]
    least = least_for(onnx_qmoe.rewrite, source, out, target="cpu", device="cpu", format="int8") << 20
    assert source.with_name("model.onnx.data").stat().st_size > least
    peak, printed = peak_of("rewrite", source, "-o", out, "--max-memory", least, *options)
    assert "passed" in printed and "ran in segments" in printed and least / 4 < peak <= least


def with_a_head(rows, declared_width, last="Tanh"):
    """Makes a language model whose logits are the operator `last` of its head's output."""
    model, random = make_model(), np.random.default_rng(0)
    graph, hidden = model.graph, Spec().hidden
    for name, shape in {"table": (rows, hidden), "head": (hidden, rows)}.items():
        graph.initializer.append(numpy_helper.from_array(random.standard_normal(shape, np.float32) / 8, name))
    graph.node.insert(0, helper.make_node("Gather", ["table", "input_ids"], ["x"]))
    graph.node.extend([helper.make_node("MatMul", ["y", "head"], ["z"]), helper.make_node(last, ["z"], ["logits"])])
    graph.input[0].CopyFrom(helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["b", "s"]))
    graph.output[0].CopyFrom(helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["b", "s", declared_width]))
    return model


@pytest.mark.parametrize("last", ["Tanh", "Unknown"], ids=["inferred", "from the vocabulary"])
def test_a_symbolic_width_of_the_logits_counts_as_a_declared_one(last):
    declared, symbolic = (ShortSamples(load(with_a_head(4096, width, last)), []) for width in (4096, "width"))
    assert symbolic.activations == declared.activations >= 512 * 4096 * 8


@on_linux
@pytest.mark.heavy
def test_a_wide_quantized_head_is_validated_within_the_least_limit(tmp_path, out):
    source = tmp_path / "model.onnx"
    onnx.save(with_a_head(1 << 16, "width"), source, save_as_external_data=True)
    least = least_for(onnx_qmoe.rewrite, source, out, target="cpu", device="cpu", dense="int4") << 20
    options = ["--target", "cpu", "--device", "cpu", "--method", "rtn", "--dense", "int4"]
    peak, printed = peak_of("rewrite", source, "-o", out, "--max-memory", least, *options)
    assert "passed" in printed and least / 4 < peak <= least < 640 << 20
