"""A file is right on every provider that loads it, whichever target it was written for."""

import dataclasses

import numpy as np
import onnx
import pytest
from helpers import errors_by_token, find_nodes, inputs_for
from synthetic import Spec, make_model

import onnx_qmoe
from onnx_qmoe.execution.runtime import RuntimeCrash, RuntimeFailure
from onnx_qmoe.io.load import load
from onnx_qmoe.ops.qmoe.guards import is_guard
from onnx_qmoe.targets import PROVIDERS, TARGETS
from onnx_qmoe.targets.formats import FORMATS, block_name

# Neither size divides by 128, and each has an odd number of blocks of 32.
ODD = Spec("gathered-weights", hidden=96, inner=160, dtype="fp16", residual=False)
CELLS = [
    (target.name, name, block_name(block), zeros)
    for target in TARGETS.values()
    for name, chosen in FORMATS.items()
    for zeros in (False, True)
    for block in target.blocks(chosen, zeros)
    if chosen.in_pypi_builds and block != 256
]
COSTS = {"int8": 0.05, "int3": 0.55, "int2": 0.95}
ELSEWHERE = [
    pytest.param(provider, *cell, marks=marks)
    for provider, marks in {"cpu": (), "cuda": pytest.mark.gpu, "webgpu": pytest.mark.webgpu}.items()
    for cell in CELLS
    if PROVIDERS[provider] not in TARGETS[cell[0]].providers
]


def write(out, spec=ODD, **options):
    onnx_qmoe.rewrite(make_model(spec), out, no_validate=True, **options)
    return out


def guards_in(path):
    return [node for node in load(path).model.graph if is_guard(node)]


@pytest.mark.parametrize(("provider", "target", "name", "block", "zeros"), ELSEWHERE)
def test_no_provider_gives_garbage(provider, target, name, block, zeros, run, runtime, out):
    write(out, target=target, format=name, block_size=block, zero_points=zeros, method="rtn")
    for tokens in (21, 1):
        feeds = inputs_for(ODD, (1, tokens))
        expected = run(make_model(ODD), feeds)["y"]
        try:
            got = run(out, feeds, provider)["y"]
        except RuntimeFailure as failure:
            assert not isinstance(failure, RuntimeCrash)
        else:
            assert np.median(errors_by_token(got, expected)) < COSTS.get(name, 0.35)


@pytest.mark.parametrize("dtype", ["fp16", "fp32", "bf16"])
@pytest.mark.parametrize("name", ["int4", "int8", "mxfp4"])
def test_the_cpu_names_the_cause_as_it_refuses_to_load_a_cuda_file(name, dtype, runtime, out):
    write(out, dataclasses.replace(ODD, dtype=dtype, layers=2), target="cuda", format=name)
    assert len(guards_in(out)) == 1
    # With bfloat16, the first node that it lacks may be one of the model's own.
    with pytest.raises(RuntimeFailure, match=None if dtype == "bf16" else "this model runs only on CUDA"):
        runtime.open(out, PROVIDERS["cpu"])


@pytest.mark.parametrize("target", ["portable", "cpu", "webgpu"])
@pytest.mark.parametrize(
    "options", [{}, {"format": "int8"}, {"layer_format": "0=int8"}, {"zero_points": False, "max_size": "1GB"}], ids=str
)
def test_defaults_need_no_guard(target, options, out):
    assert guards_in(write(out, target=target, **options)) == []


@pytest.mark.parametrize("opset", [13, 18])
@pytest.mark.parametrize(
    ("provider", "target"),
    [("cpu", "cpu"), ("cpu", "portable"), pytest.param("cuda", "portable", marks=pytest.mark.gpu)],
)
def test_a_guard_against_webgpu_changes_nothing_elsewhere(provider, target, opset, run, out, tmp_path):
    spec = dataclasses.replace(ODD, opset=opset)
    report = onnx_qmoe.rewrite(make_model(spec), out, target=target, format="int8", block_size=32)
    assert report.validation.verdict == "passed" and guards_in(out)
    onnx.checker.check_model(out)
    model = onnx.load(out)
    [node] = find_nodes(model, "QMoE")
    node.input[1] = next(each for each in guards_in(out) if each.inputs).inputs[0].name
    assert np.array_equal(*(run(each, inputs_for(spec), provider)["y"] for each in (out, model)))


@pytest.mark.integration
@pytest.mark.webgpu
@pytest.mark.parametrize(("target", "cause"), [("cpu", "only on the CPU"), ("cuda", "only on CUDA")])
def test_webgpu_names_the_cause_as_it_refuses_to_load(target, cause, runtime, out):
    with pytest.raises(RuntimeFailure, match=cause):
        runtime.open(write(out, target=target, format="int8", block_size=32), PROVIDERS["webgpu"])


@pytest.mark.webgpu
@pytest.mark.parametrize(("target", "opset"), [("cpu", 13), ("portable", 18)])
def test_where_nothing_stops_webgpu_from_loading_it_refuses_to_run(target, opset, run, out):
    write(out, dataclasses.replace(ODD, opset=opset), target=target, format="int8", block_size=32)
    with pytest.raises(RuntimeFailure, match="does not run on WebGPU"):
        run(out, inputs_for(ODD), "webgpu")


def test_repacking_takes_the_guard_out_and_puts_it_back(run, out, tmp_path):
    cuda, again = write(tmp_path / "cuda.onnx", target="cuda", format="int8"), tmp_path / "again.onnx"
    assert "guard keeps it from loading" in str(onnx_qmoe.validate(make_model(ODD), cuda, provider="cpu").validation)
    onnx_qmoe.repack(cuda, out, target="cpu")
    assert errors_by_token(*(run(each, inputs_for(ODD))["y"] for each in (out, make_model(ODD)))).max() < 0.05
    onnx_qmoe.repack(out, again, target="cuda")
    assert [len(guards_in(each)) for each in (cuda, out, again)] == [1, 0, 1]
    assert onnx_qmoe.validate(cuda, out).validation.verdict == "passed"


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_the_guard_allows_cuda_graphs_and_offload(dtype, runtime, out):
    write(out, Spec("gathered-weights", hidden=128, inner=128, dtype=dtype), target="cuda")
    capturing = dataclasses.replace(PROVIDERS["cuda"], options={"enable_cuda_graph": "1"})
    placement = runtime.open(out, capturing, entries={"session.moe.offload.mode": "required"})
    assert {"BitmaskDropout", "QMoE"} <= set(placement.taken)
