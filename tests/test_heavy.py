"""With the real exporters, Olive, onnxruntime-genai and the trained Granite. Run by `make test-heavy`."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import cli, errors_by_token, find_nodes, rewrite_exactly, save, snapshot
from synthetic import Spec, make_model

import onnx_qmoe
from onnx_qmoe.options import CONVERT_DEFAULTS

pytestmark = pytest.mark.heavy
EXAMPLES = Path(__file__).parents[1] / "examples"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def tool(name):
    return Path(sys.executable).with_name(name)


@pytest.mark.parametrize(
    ("family", "exporter", "optimize"),
    [
        ("ernie4_5_moe", "dynamo", True),
        ("longcat_flash", "dynamo", True),
        ("gpt_oss", "transformers", False),
        ("glm4_moe", "transformers", True),
        ("qwen3_moe", "mobius", True),
        ("longcat_flash", "mobius", True),
    ],
)
def test_fresh_exports(family, exporter, optimize, tmp_path, out):
    from export_case import export

    validation = rewrite_exactly(
        export(family, exporter, tmp_path / "in", optimize=optimize), out, no_validate=False
    ).validation
    assert validation.verdict == "passed" and validation.outputs[0].median_token_error < 0.045


@pytest.mark.parametrize(
    "name",
    ["qwen3moe-optimum-fp32", "gptoss-optimum-fp32", "switch-torchscript-fp32", "mixtral-hfonnx-default-fp32"],
)
def test_after_onnxslim(name, export, out):
    import onnxslim

    validation = rewrite_exactly(onnxslim.slim(onnx.load(export(name))), out, no_validate=False).validation
    assert validation.verdict == "passed" and validation.outputs[0].median_token_error < 0.045


def save_gpt_oss(folder):
    """As it is published: the builder quantizes from the MXFP4 tensors, and from nothing else."""
    import torch
    from export_case import save_checkpoint, tiny_model
    from safetensors.torch import load_file, save_file

    model, packed = tiny_model("gpt_oss", "fp32"), {}
    for name, weights in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            result = onnx_qmoe.quantize(weights.transpose(1, 2), format="mxfp4")
            weights.data.copy_(torch.from_numpy(result.dequantize()).transpose(1, 2))
            packed[f"{name}_blocks"] = torch.from_numpy(result.codes.reshape(*result.scales.shape, 16))
            packed[f"{name}_scales"] = torch.from_numpy(result.scales.view(np.uint8))
    save_checkpoint(model, folder)
    save_file(load_file(folder / "model.safetensors") | packed, folder / "both")
    (folder / "both").replace(folder / "model.safetensors")


@pytest.mark.parametrize(("provider", "float_type", "layout"), [("cpu", "fp32", "raw"), ("cuda", "fp16", "cuda")])
def test_the_genai_builders_own_qmoe_validates_and_repacks(provider, float_type, layout, tmp_path, out):
    from export_case import genai_command

    save_gpt_oss(tmp_path / "checkpoint")
    for precision in (float_type, "int4"):
        subprocess.run(genai_command(tmp_path / "checkpoint", tmp_path / precision, precision, provider), check=True)
    assert onnx_qmoe.validate(tmp_path / float_type, tmp_path / "int4").validation.verdict == "passed"
    repacked = onnx_qmoe.repack(tmp_path / "int4", out, target="portable", source_layout=layout)
    assert repacked.validation.verdict == "passed"


def test_quantize_takes_torch_tensors():
    import torch

    weights = torch.nn.Parameter(torch.randn(2, 8, 64, generator=torch.Generator().manual_seed(0)).bfloat16())
    assert np.abs(onnx_qmoe.quantize(weights).dequantize() - weights.detach().float().numpy()).mean() < 0.08


def test_granite_answers_in_onnxruntime_genai(tmp_path):
    if folder := os.environ.get("ONNX_QMOE_GRANITE"):  # an export to use again
        report = onnx_qmoe.rewrite(folder, tmp_path / "qmoe", target="cpu", **CONVERT_DEFAULTS)
    else:
        report = onnx_qmoe.convert(GRANITE, tmp_path / "qmoe", target="cpu")
    assert report.validation.inputs == "text" and report.bytes_after < 10**9
    assert report.generation.verdict == "agrees" and "Paris" in report.generation.answer
    answer = subprocess.check_output(
        [sys.executable, EXAMPLES / "generate.py", tmp_path / "qmoe", "What is the capital of France?"], text=True
    )
    assert "Paris" in answer


@pytest.fixture
def recipe(export, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CI", "1")  # no telemetry
    shutil.copytree(export("mixtral-mobius-fp32").parent, "export")
    Path("olive_config.json").write_text(cli("olive-config").stdout)
    return json.loads((EXAMPLES / "olive_recipe.json").read_text())


def run_olive(recipe, **settings):
    import olive

    recipe["passes"] = {"experts": recipe["passes"]["experts"] | settings}
    olive.run(recipe, package_config="olive_config.json")
    return {
        path.relative_to("olive-output").as_posix(): onnx.load(path, load_external_data=False)
        for path in Path("olive-output").rglob("*.onnx")
    }


def options_of(model):
    return json.loads(next(entry.value for entry in model.metadata_props if entry.key == "onnx_qmoe"))["options"]


def test_the_recipe_runs_our_pass_and_then_k_quant(recipe, run):
    command = [
        tool("olive"),
        "run",
        "--config",
        EXAMPLES / "olive_recipe.json",
        "--package-config",
        "olive_config.json",
    ]
    subprocess.run(command, check=True)
    model = onnx.load(result := Path("olive-output/model.onnx").resolve())
    assert len(find_nodes(model, "QMoE")) == 1 and len(find_nodes(model, "MatMulNBits")) >= 5
    validation = onnx_qmoe.validate("export", result).validation
    assert not validation.failures and not validation.advice
    feeds = dict(np.load("export/feeds.npz"))
    assert (
        np.median(
            errors_by_token(*(run(path, feeds)["logits"] for path in (result, Path("export/model.onnx").resolve())))
        )
        < 0.4
    )


def test_the_target_follows_the_accelerator_and_side_files_travel(recipe):
    from olive.hardware.accelerator import AcceleratorSpec
    from olive.model import ONNXModelHandler
    from olive.passes.olive_pass import create_pass_from_dict

    from onnx_qmoe.olive_pass import OnnxQMoERewrite

    recipe["input_model"]["model_attributes"] = {"additional_files": [str(Path("export/case.json").resolve())]}
    options = options_of(run_olive(recipe, format="int8", block_size="channel", layer_format=["9=int4"])["model.onnx"])
    assert (options["target"], options["format"], options["block_size"]) == ("cpu", "int8", "channel")
    assert Path("olive-output/case.json").exists()
    for provider in ("CUDAExecutionProvider", None):
        step = create_pass_from_dict(
            OnnxQMoERewrite, {}, disable_search=True, accelerator_spec=AcceleratorSpec("gpu", provider)
        )
        assert (
            options_of(onnx.load(step.run(ONNXModelHandler("export/model.onnx"), f"gpu-{provider}").model_path))[
                "target"
            ]
            == "cuda"
        )


def test_the_webgpu_provider_gets_its_target_and_shards(recipe):
    accelerators = [{"device": "gpu", "execution_providers": ["WebGpuExecutionProvider"]}]
    recipe |= {"systems": {"web": {"type": "LocalSystem", "accelerators": accelerators}}, "target": "web"}
    options = options_of(run_olive(recipe, format="int8", max_shard_size="300kB")["model.onnx"])
    assert (options["target"], options["block_size"]) == ("webgpu", 64)
    assert Path("olive-output/model.onnx_data_1").exists()
    assert onnx_qmoe.validate("export/model.onnx", "olive-output/model.onnx").ok


def test_data_configs_calibrate_and_validate(recipe):
    save(make_model(Spec()), Path("export/model.onnx"))
    dummy = {"input_names": ["x"], "input_shapes": [[24, 64]], "input_types": ["float32"], "max_samples": 12}
    recipe["data_configs"] = [
        {
            "name": "dummy",
            "type": "DummyDataContainer",
            "load_dataset_config": dummy,
            "dataloader_config": {"type": "default_dataloader", "batch_size": 2},
        }
    ]
    model = run_olive(recipe, data_config="dummy", validation_data_config="dummy", report="report.json")["model.onnx"]
    assert (
        options_of(model)["method"] == "gptq"
        and json.loads(Path("report.json").read_text())["validation"]["inputs"] == "given"
    )


def test_composite_models_pass_through(recipe, export):
    parts = {"decoder": Path("export/model.onnx").resolve(), "encoder": export("llama-optimum-fp32")}
    components = [{"type": "ONNXModel", "model_path": str(path)} for path in parts.values()]
    recipe["input_model"] = {
        "type": "CompositeModel",
        "model_components": components,
        "model_component_names": list(parts),
    }
    assert sorted(len(find_nodes(model, "QMoE")) for model in run_olive(recipe).values()) == [0, 1]


def test_the_report_replaces_no_other_file(recipe):
    with pytest.raises(ValueError, match="no report of ours"):
        run_olive(recipe, report="olive_config.json")
    assert "passes" in json.loads(Path("olive_config.json").read_text())


def test_a_failed_validation_fails_the_run(recipe, monkeypatch):
    from onnx_qmoe.ops.qmoe import activations

    real = activations.attributes
    monkeypatch.setattr(activations, "attributes", lambda *given: real(*given) | {"activation_alpha": 2.0})
    with pytest.raises(ValueError, match="validation failed: layer 0"):
        run_olive(recipe)
    assert not any(path.suffix == ".onnx" for path in snapshot(Path("olive-output")))
