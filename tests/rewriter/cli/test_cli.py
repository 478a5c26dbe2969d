import json
import subprocess
import sys
from unittest import mock

import onnx
import pytest
from helpers import change_tensor, cli, sampled, save
from synthetic import Spec, make_model

import onnx_qmoe
from onnx_qmoe.cupy_kernels.cuda.driver import Driver, find_driver
from onnx_qmoe.quantization import device as machine
from onnx_qmoe.targets import cuda


@pytest.fixture
def source(tmp_path):
    return save(make_model(Spec(hidden=72)), tmp_path / "model.onnx")


def test_rewrite_then_validate_with_their_statuses(source):
    result = cli("rewrite", source)
    assert result.returncode == 0
    for expected in ("1 of 1 rewritten", "size", "time", "device", "cosine", "passed"):
        assert expected in result.stdout
    assert "quantizing" in result.stderr and "quantizing" not in result.stdout
    output = source.with_name("model.qmoe.onnx")
    quiet = cli("validate", source, output, "--quiet")
    assert (quiet.returncode, quiet.stdout, quiet.stderr) == (0, "", "")
    change_tensor(model := onnx.load(output), "qmoe/layer0/fc2_scales", abs)
    failed = cli("validate", source, save(model, source.with_name("broken.onnx")))
    assert failed.returncode == 1 and "layer 0, expert 0" in failed.stdout and "FAILED" in failed.stdout


def test_inspect_predicts_the_rewrite(source, out):
    content = json.loads(cli("inspect", source, "--json", "--target", "cuda").stdout)
    layer = content["layers"][0]
    assert [layer[key] for key in ("form", "experts", "top_k", "hidden", "padded_hidden")] == [
        "masked-loop",
        4,
        2,
        72,
        128,
    ]
    each = 3 * 72 * 128
    assert [content["cost"][key] for key in ("parameters", "active_parameters", "flops_before")] == [
        4 * each,
        2 * each,
        8 * each,
    ]
    assert content["bytes_after"] == pytest.approx(onnx_qmoe.rewrite(source, out, target="cuda").bytes_after, rel=0.1)
    assert "72->128" in cli("inspect", source, "--target", "cuda").stdout


def test_a_refusal_gives_status_3_a_remedy_and_a_report(export, tmp_path, out):
    result = cli("rewrite", export("deepseekv3-optimum_dropped-fp32"), "-o", out, "--report", tmp_path / "report.json")
    assert result.returncode == 3 and "export again with" in result.stdout and not out.parent.exists()
    assert json.loads((tmp_path / "report.json").read_text())["layers"][0]["status"] == "refused"


@pytest.mark.parametrize(
    "arguments",
    sampled(
        [
            ["missing.onnx"],
            ["--block-size", "big"],
            ["--format", "int5"],
            ["--target", "cuda", "--block-size", "16"],
            ["--device", "tpu"],
            ["--device", "cuda:99"],
            ["--method", "gptq"],
            ["--report", "report.txt"],
            ["--layer-format", "int8"],
            ["--max-size", "1kB"],
        ],
        3,
    ),
    ids=" ".join,
)
def test_bad_usage_gives_one_line_and_status_2(arguments, source):
    result = cli("rewrite", *([] if arguments[0].endswith(".onnx") else [source]), *arguments, "-q", cwd=source.parent)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith("error: ") and result.stderr.count("\n") == 1
    assert [path.name for path in source.parent.iterdir()] == ["model.onnx"]


def test_names_cannot_drive_the_terminal(tmp_path):
    model = make_model(Spec("fused-moe"))
    for item in (*model.graph.initializer, *model.graph.node):
        item.name = item.name.replace("layers", "[red]\x1b[2J\n")
    for node in model.graph.node:
        node.input[:] = [name.replace("layers", "[red]\x1b[2J\n") for name in node.input]
    printed = cli("inspect", save(model, tmp_path / "model.onnx")).stdout
    assert "\x1b" not in printed and "[red]\\x1b[2J\\n.0.experts" in printed


def test_help_and_import_load_nothing_heavy():
    heavy = {"numpy", "onnx", "cupy", "onnxruntime", "olive"}
    check = f"import sys, onnx_qmoe.cli.main; sys.exit(len({heavy} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
    assert "Examples:" in cli("rewrite", "--help").stdout and onnx_qmoe.__version__ in cli("--version").stdout


def test_a_gpu_without_cupy_is_explained(monkeypatch):
    monkeypatch.setattr(machine, "find_driver", lambda: Driver(12, ("Some GPU",)))
    monkeypatch.setattr(machine.importlib.util, "find_spec", lambda name: None)
    device = machine.choose_device("auto")
    assert device.gpu is None and "cupy-cuda12x" in device.note
    with pytest.raises(onnx_qmoe.UsageError, match="cuda12 extra"):
        machine.choose_device("cuda")


def test_a_gpu_that_cuda_13_cannot_compile_for_gets_the_cuda12_extra(monkeypatch):
    cupy = mock.Mock(**{"cuda.nvrtc.getVersion.return_value": (13, 0)})
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(machine.importlib.util, "find_spec", lambda name: cupy)
    monkeypatch.setattr(machine, "find_driver", lambda: Driver(13, ("V100",), frozenset({0})))
    device = machine.choose_device("auto")
    assert device.gpu is None and "cannot compile for a V100" in device.note and "cuda12 extra" in device.note


def test_a_cuda_12_driver_validates_a_fallback_and_says_so(source, out, monkeypatch):
    monkeypatch.setattr(cuda, "find_driver", lambda: Driver(12, ("Some GPU",)))
    stand_ins = onnx_qmoe.rewrite(source, out, target="cuda").validation.stand_ins
    assert "needs a CUDA 13 driver" in stand_ins[0] and "unpacked copy" in stand_ins[1]


def test_defaults_follow_the_machine(source, out):
    report = onnx_qmoe.rewrite(source, out, no_validate=True)
    assert report.options["target"] == ("cuda" if find_driver() else "portable")
    assert (report.options["format"], report.options["block_size"], report.options["method"]) == ("int4", 32, "search")
