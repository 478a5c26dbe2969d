"""Quantized checkpoints, against what their own libraries decode."""

import json
import re

import numpy as np
import pytest

import onnx_qmoe
from onnx_qmoe.exporting.checkpoint import Checkpoint
from onnx_qmoe.exporting.quantized.reading import float_views
from onnx_qmoe.io.arrays import read_view
from onnx_qmoe.io.load import load
from onnx_qmoe.ops.qmoe.node import qmoe_nodes, read_qmoe

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("one_exporter")]
# What the experts become on `cpu` and on `cuda`, with the block; * if they keep their codes.
FATES = {
    "fp8 by block": ("int4 32", "int4 32"),
    "fp8 with e8m0 scales": ("int4 32", "int4 32"),
    "fp8 in blocks that do not divide": ("int4 32", "int4 32"),
    "fp8 by channel": ("int4 32", "int4 32"),
    "fp8 by tensor": ("int4 32", "int4 32"),
    "mxfp8": ("int4 32", "int4 32"),
    "int8 by channel": ("int8 256*", "int8 256*"),
    "packed int4": ("int4 64*", "int4 32*"),
    "packed int4 with zero points": ("int4 32*", "int4 32*"),
    "packed int8": ("int8 64*", "int8 64*"),
    "packed int6": ("int4 32", "int4 32"),
    "compressed-tensors' nvfp4": ("int4 32", "nvfp4 16"),
    "compressed-tensors' mxfp4": ("int4 32", "mxfp4 32*"),
    "ModelOpt's nvfp4": ("int4 32", "nvfp4 16"),
    "ModelOpt's mxfp4": ("int4 32", "mxfp4 32*"),
    "gptq": ("int4 64*", "int4 32*"),
    "gptq with zero points": ("int4 64*", "int4 64*"),
    "gptq v2": ("int4 64*", "int4 64*"),
    "gptq with desc_act": ("int4 32", "int4 32"),
    "gptq in 2 bits": ("int2 64*", "int2 64*"),
    "gptq in 3 bits": ("int4 32*", "int4 32*"),
    "gptq in 8 bits": ("int8 64*", "int8 64*"),
    "awq": ("int4 64*", "int4 64*"),
    "nested nf4": ("int4 32", "int4 32"),
    "fp4 in blocks that span rows": ("int4 32", "int4 32"),
}


def weights_of(folder):
    checkpoint = Checkpoint("it", folder)
    views = float_views(checkpoint.stored_tensors(), checkpoint.quantization())
    return {name: read_view(view).astype(np.float32) for name, view in views.items()}


def assert_decodes_to(folder, twin):
    ours = weights_of(folder)
    for name, expected in weights_of(twin).items():
        np.testing.assert_allclose(ours[name], expected, rtol=1e-5, atol=1e-9, err_msg=name)


def worst_expert_error(folder, twin):
    """Decodes the first QMoE node, and compares it with the twin's first layer."""
    first, second = read_qmoe(qmoe_nodes(load(folder / "model.onnx").model)[0]).projections
    weights, errors = weights_of(twin), []
    for expert in range(first.experts):
        fc1, fc2 = first.affine(expert).matrix, second.affine(expert).matrix
        for name, got in {"gate": fc1[::2], "up": fc1[1::2], "down": fc2}.items():
            wanted = weights[f"model.layers.0.mlp.experts.{expert}.{name}_proj.weight"]
            errors.append(np.linalg.norm(got[: len(wanted), : wanted.shape[1]] - wanted) / np.linalg.norm(wanted))
    return max(errors)


@pytest.mark.parametrize("name", FATES)
def test_each_format_is_decoded_converted_and_kept_where_it_runs_fast(name, tmp_path):
    from published import write_published

    checkpoint, twin = write_published(name, tmp_path, moe_intermediate_size=128)
    assert_decodes_to(checkpoint, twin)
    for target, fate in zip(("cpu", "cuda"), FATES[name], strict=True):
        report = onnx_qmoe.convert(
            checkpoint, tmp_path / target, target=target, effort="fast", dense="auto" if target == "cpu" else None
        )
        layer, error = report.layers[0], worst_expert_error(tmp_path / target, twin)
        assert f"{layer.format} {layer.block_size}{'*' * layer.is_exact}" == fate and layer.source_format
        assert report.validation.verdict == "passed" and (target == "cuda" or report.generation.verdict == "agrees")
        assert error < (5e-4 if layer.is_exact else 0.04 if layer.format == "nvfp4" else 0.13)


def test_nvfp4_with_one_global_scale_is_exact_and_mxfp4_fits_it(tmp_path):
    import published

    def with_one_peak(weight):
        weight[0, 0] = 1
        return published.modelopt_nvfp4(weight)

    checkpoint, twin = published.write_published("ModelOpt's mxfp4", tmp_path)
    report = onnx_qmoe.convert(checkpoint, tmp_path / "restated", target="cpu", format="nvfp4")
    assert report.layers[0].is_exact and worst_expert_error(tmp_path / "restated", twin) == 0
    settings = published.FORMATS["ModelOpt's nvfp4"][1]
    checkpoint = published.quantize_checkpoint(
        twin, tmp_path / "nvfp4", lambda key: with_one_peak if "experts" in key else None, settings
    )
    report = onnx_qmoe.convert(checkpoint, tmp_path / "out", target="cpu", format="nvfp4")
    assert report.layers[0].is_exact and worst_expert_error(tmp_path / "out", twin) < 1e-6
    assert any(re.search(r"left out.*\.input_scale", note) for note in report.notes)


def test_a_mixed_checkpoint_gives_its_twins_logits_and_says_what_is_exact(tmp_path):
    from checkpoints import write_checkpoint
    from conversations import conversation_errors
    from published import FORMATS, LINEAR, quantize_checkpoint

    def writer_for(key):
        if not LINEAR.fullmatch(key) or re.search(r"layers\.1\.(mlp\.experts\.3|self_attn\.k)", key):
            return None
        if "self_attn" in key:
            return FORMATS["packed int8"][0]
        return FORMATS["fp8 by channel" if "layers.2" in key else "packed int4"][0]

    twin, settings = write_checkpoint("qwen3_moe", tmp_path / "twin"), FORMATS["packed int4"][1]
    checkpoint = quantize_checkpoint(twin, tmp_path / "in", writer_for, settings | {"format": "mixed-precision"})
    report = onnx_qmoe.convert(checkpoint, tmp_path / "out", target="cpu", keep_export=tmp_path / "export")
    assert max(conversation_errors(tmp_path / "export", twin).values()) < 1e-4
    assert [layer.is_exact for layer in report.layers] == [True, False, False, True]
    assert sum(site.is_exact for site in report.dense) == 15
    calibrated = onnx_qmoe.convert(
        checkpoint, tmp_path / "calibrated", target="cpu", calibration="auto", checkpoint=tmp_path / "kept"
    )
    assert calibrated.layers[0].is_exact and worst_expert_error(tmp_path / "calibrated", twin) < 1e-6
    assert onnx_qmoe.validate(checkpoint, tmp_path / "out").validation.verdict == "passed"


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "granitemoe"])
def test_fused_experts_are_decoded(family, tmp_path):
    import torch
    from checkpoints import write_checkpoint
    from conversations import conversation_errors
    from published import FORMATS, quantize_checkpoint

    writer, settings = FORMATS["fp8 in blocks that do not divide"]
    twin = write_checkpoint(family, tmp_path / "twin", original_format=family == "granitemoe", num_hidden_layers=2)
    stacks = {name for name, tensor in Checkpoint("", twin).stored_tensors().items() if len(tensor.shape) == 3}
    checkpoint = quantize_checkpoint(twin, tmp_path / "in", lambda key: writer if key in stacks else None, settings)
    with torch.no_grad():
        report = onnx_qmoe.convert(checkpoint, tmp_path / "out", target="cpu", keep_export=tmp_path / "export")
    assert max(conversation_errors(tmp_path / "export", twin).values()) < 1e-4
    assert report.layers[0].source_format == "fp8"


@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text"])
def test_experts_that_a_quantizer_has_made_linear_layers_are_stacked_again(family, tmp_path):
    from checkpoints import write_checkpoint
    from published import FORMATS, quantize_checkpoint
    from safetensors.torch import load_file, save_file

    def halves(fused):
        return (fused[..., ::2], fused[..., 1::2]) if family == "gpt_oss" else fused.chunk(2, -1)

    fused = write_checkpoint(family, tmp_path / "fused", num_hidden_layers=2)
    twin, tensors = write_checkpoint(family, tmp_path / "twin", num_hidden_layers=2), {}
    for name, tensor in load_file(fused / "model.safetensors").items():
        scope, _, part = name.partition(".experts.")
        if not part:
            tensors[name] = tensor
            continue
        parts = dict(zip(("gate", "up"), halves(tensor), strict=True)) if "gate" in part else {"down": tensor}
        kind = "bias" if "bias" in part else "weight"
        for role, stack in parts.items():
            tensors |= {
                f"{scope}.experts.{n}.{role}_proj.{kind}": each.t().clone().contiguous() for n, each in enumerate(stack)
            }
    save_file(tensors, twin / "model.safetensors")
    writer, settings = FORMATS["packed int4"]
    checkpoint = quantize_checkpoint(
        twin, tmp_path / "in", lambda key: writer if re.search("experts.*weight", key) else None, settings
    )
    assert onnx_qmoe.convert(checkpoint, tmp_path / "out", target="cpu", dense=None).layers[0].is_exact
    assert onnx_qmoe.validate(fused, tmp_path / "out").validation.verdict == "passed"


@pytest.mark.parametrize("family", ["kimi_k2", "theirs_moe"])
def test_a_family_that_names_another_is_taken_unless_it_has_settings_of_its_own(family, tmp_path):
    from checkpoints import write_checkpoint

    file = write_checkpoint("deepseek_v3", tmp_path / "in") / "config.json"
    own = {"scoring_func": "sigmoid" if family == "kimi_k2" else "softmax", "topk_method": "noaux_tc", "seq_aux": True}
    own["auto_map"] = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
    file.write_text(json.dumps(json.loads(file.read_text()) | own | {"model_type": family}))
    if family == "kimi_k2":
        assert onnx_qmoe.convert(file.parent, tmp_path / "out", target="cpu").generation.verdict == "agrees"
        return
    with pytest.raises(onnx_qmoe.RefusedError, match=r"only its own code reads.*scoring_func"):
        onnx_qmoe.convert(file.parent, tmp_path / "out", target="cpu")
