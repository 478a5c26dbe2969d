"""Every cell of the format table, against ONNX Runtime."""

import itertools
import typing

import onnx
import pytest
from helpers import attributes_of, errors_by_token, find_nodes, inputs_for, sampled
from synthetic import Spec, make_model

import onnx_qmoe
from onnx_qmoe.targets import PROVIDERS, TARGETS, ProviderName, TargetName
from onnx_qmoe.targets.formats import FORMATS, FormatName, block_name

SPEC = Spec("gathered-weights", hidden=256, inner=320, bias=True, dtype="fp16", residual=False)
LARGEST_ERROR = {2: 0.8, 3: 0.45, 4: 0.26, 8: 0.07}


def cells(target):
    return [
        pytest.param(target, chosen, block, zeros, id=f"{target}-{chosen.name}-{block_name(block)}{'-zeros' * zeros}")
        for chosen, zeros in itertools.product(FORMATS.values(), (False, True))
        for block in TARGETS[target].blocks(chosen, zeros)
    ]


def rewritten(out, target, chosen, block, zeros):
    options = {"target": target, "format": chosen.name, "block_size": block_name(block), "zero_points": zeros}
    return onnx_qmoe.rewrite(make_model(SPEC), out, **options).validation


def assert_runs(run, out, provider, chosen):
    got, expected = run(out, inputs_for(SPEC), provider)["y"], run(make_model(SPEC), inputs_for(SPEC))["y"]
    assert sorted(errors_by_token(got, expected))[-3] < LARGEST_ERROR[chosen.bits]


@pytest.mark.parametrize(("target", "chosen", "block", "zeros"), sampled(cells("cpu"), 3))
def test_on_the_cpu(target, chosen, block, zeros, run, out):
    validation = rewritten(out, target, chosen, block, zeros)
    assert (validation.verdict, validation.stand_ins) == ("passed", [])
    assert_runs(run, out, "cpu", chosen)


@pytest.mark.gpu
@pytest.mark.parametrize(("target", "chosen", "block", "zeros"), cells("cuda") + cells("portable"))
def test_on_cuda(target, chosen, block, zeros, run, out):
    validation = rewritten(out, target, chosen, block, zeros)
    assert (validation.verdict, validation.provider) == ("passed", "cuda")
    if chosen.in_pypi_builds:
        assert (validation.stand_ins, validation.qmoe_nodes_on_gpu) == ([], 1)
        for provider in TARGETS[target].providers:
            assert_runs(run, out, provider.name, chosen)


@pytest.mark.parametrize(("name", "block"), [("fp8", None), ("fp8", "channel"), ("wfp4afp8", None)])
def test_formats_that_no_kernel_has_checked_say_so(name, block, out):
    report = onnx_qmoe.rewrite(make_model(SPEC), out, target="cuda", format=name, block_size=block)
    assert report.validation.layers[0].kernel is None and report.validation.layers[0].wiring < 0.01
    assert any(f"no QMoE kernel has checked {name}" in line for line in report.validation.stand_ins)


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"target": "cuda", "block_size": 16}, "use --block-size 32, or --target cpu"),
        ({"target": "cpu", "block_size": 48}, "use --block-size 32"),
        ({"target": "portable", "format": "mxfp4"}, "use --format int4, or --target cuda, or --target cpu"),
        ({"target": "cpu", "format": "fp8"}, "use --format int8, or --target cuda"),
        ({"target": "cpu", "format": "nvfp4", "block_size": 32}, "use --block-size 16"),
        ({"target": "cpu", "format": "int3", "zero_points": True}, "leave out --zero-points"),
        ({"target": "cuda", "block_size": "channel", "zero_points": True}, "use --block-size 128"),
        ({"target": "cuda", "layer_format": "0=int4:16"}, "use --block-size 32"),
    ],
)
def test_what_a_target_cannot_run_is_refused_before_the_model_is_read(options, remedy):
    with pytest.raises(onnx_qmoe.UsageError, match=remedy):
        onnx_qmoe.rewrite("no-such-file.onnx", **options)


@pytest.mark.parametrize(
    ("target", "name", "levels"), [("cpu", "int4", {4}), ("cpu", "int8", {None}), ("portable", "int4", {None})]
)
def test_only_int4_for_the_cpu_asks_for_int8_activations(target, name, levels, export, out):
    onnx_qmoe.rewrite(export("mixtral-mobius-fp32"), out, target=target, format=name, no_validate=True)
    nodes = [node for op in ("QMoE", "MatMulNBits") for node in find_nodes(onnx.load(out), op)]
    assert {next((a.i for a in node.attribute if a.name == "accuracy_level"), None) for node in nodes} == levels


@pytest.mark.parametrize(
    ("target", "name", "slow"),
    [("cuda", "nvfp4", True), ("cpu", "nvfp4", True), ("cpu", "mxfp4", True), ("cuda", "mxfp4", False)],
)
def test_a_slow_combination_is_warned_of(target, name, slow):
    notes = onnx_qmoe.inspect(make_model(), target=target, format=name).notes
    assert any("times as long" in note for note in notes) == slow


def test_too_many_experts_for_cuda():
    model = make_model(Spec("fused-moe", experts=513, hidden=32, inner=32))
    assert onnx_qmoe.inspect(model, target="cuda").layers[0].remedy == "use --target cpu"
    assert onnx_qmoe.inspect(model, target="cpu").ok


def test_the_typed_names_are_the_tables():
    for names, table in ((FormatName, FORMATS), (TargetName, TARGETS), (ProviderName, PROVIDERS)):
        assert typing.get_args(names) == tuple(table)


@pytest.mark.parametrize("target", TARGETS)
def test_no_limit_is_written_as_an_infinite_one(target, out):
    onnx_qmoe.rewrite(make_model(), out, target=target, no_validate=True)
    assert attributes_of(find_nodes(onnx.load(out), "QMoE")[0])["swiglu_limit"] == float("inf")
