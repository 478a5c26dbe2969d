"""Adapters, against PEFT."""

import json

import numpy as np
import pytest

import onnx_qmoe
from onnx_qmoe.checks.smoke import plain_logits
from onnx_qmoe.genai.config import GenaiConfig
from onnx_qmoe.targets import PROVIDERS

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("one_exporter")]
ATTENTION, EXPERTS = ["q_proj", "v_proj"], ["experts.gate_up_proj", "experts.down_proj"]
TOKENS = [5, 9, 271, 33, 100, 7]
CASES = {
    "attention": ("qwen3_moe", {"target_modules": ATTENTION}),
    "experts": ("qwen3_moe", {"target_modules": ATTENTION, "target_parameters": [*EXPERTS, "gate.weight"]}),
    "transposed experts": ("gpt_oss", {"target_modules": [], "target_parameters": EXPERTS}),
    "one square stack": ("granitemoe", {"target_modules": [], "target_parameters": EXPERTS[:1]}),
    "the names of transformers 4": ("mixtral", {"target_modules": ["w1", "w2", "w3"]}),
    "rsLoRA and patterns": (
        "qwen3_moe",
        {
            "target_modules": ATTENTION,
            "target_parameters": EXPERTS,
            "use_rslora": True,
            "rank_pattern": {"v_proj": 2, "down_proj": 3},
            "alpha_pattern": {r"1\.self_attn\.q_proj": 3, "gate_up_proj": 5},
        },
    ),
    "DoRA": ("qwen3_moe", {"target_modules": [*ATTENTION, "embed_tokens", "lm_head"], "use_dora": True}),
    "biases": ("gpt_oss", {"target_modules": ATTENTION, "lora_bias": True, "bias": "lora_only"}),
    "whole modules": ("qwen3_moe", {"target_modules": ATTENTION, "modules_to_save": ["lm_head", "input_layernorm"]}),
    "a tied embedding alone": ("granitemoe", {"target_modules": ["embed_tokens"]}),
    "trained tokens": ("granitemoe", {"target_modules": ATTENTION, "trainable_token_indices": [5, 271]}),
    "added tokens": ("granitemoe", {"target_modules": ATTENTION}),
    "added and trained tokens": ("qwen3_moe", {"target_modules": ATTENTION, "trainable_token_indices": [5, 279]}),
}


def train(case, tmp_path):
    """Saves a base and an adapter with drawn weights, and returns PEFT's model."""
    import peft
    import torch
    from checkpoints import write_checkpoint
    from conversations import load_reference

    family, settings = CASES[case]
    changes = {"num_hidden_layers": 2, "tie_word_embeddings": family == "granitemoe"}
    model = load_reference(write_checkpoint(family, tmp_path / "base", **changes))
    if "added" in case:
        model.resize_token_embeddings(280)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, **settings)).eval()
    for parameter in filter(lambda each: each.requires_grad, model.parameters()):
        parameter.data += torch.randn_like(parameter) / 10
    model.save_pretrained(tmp_path / "adapter")
    return model


def error_against(model, export, runtime):
    import torch

    expected = model(input_ids=torch.tensor([TOKENS])).logits[0, -1].detach().numpy()
    [logits] = plain_logits(runtime, GenaiConfig(export), PROVIDERS["cpu"], [TOKENS])
    return np.linalg.norm(logits - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("case", CASES)
def test_an_adapter_finds_its_base_and_is_merged_as_peft_does_it(case, tmp_path, runtime):
    model, export = train(case, tmp_path), tmp_path / "export"
    report = onnx_qmoe.convert(tmp_path / "adapter", tmp_path / "out", target="cpu", keep_export=export)
    assert (report.validation.verdict, report.generation.verdict) == ("passed", "agrees")
    assert error_against(model, export, runtime) < 1e-4
    if "alone" not in case:  # there PEFT's merge changes the head too, which is not the model that was trained
        assert error_against(model.merge_and_unload(), export, runtime) < 1e-4
    assert any(site.kind == "tied" for site in report.dense) == (CASES[case][0] == "granitemoe" and "alone" not in case)


def test_an_adapter_for_separate_experts_is_merged(tmp_path, runtime):
    """transformers 4 had a module for each expert, and its adapters name those."""
    import torch
    from checkpoints import write_checkpoint
    from conversations import load_reference
    from safetensors.torch import save_file

    base, folder = write_checkpoint("mixtral", tmp_path / "base"), tmp_path / "adapter"
    model, tensors = load_reference(base), {}
    for expert, weights in enumerate(model.model.layers[1].mlp.experts.gate_up_proj.data):
        name = f"base_model.model.model.layers.1.block_sparse_moe.experts.{expert}.w3"
        a, b = tensors[f"{name}.lora_A.weight"], tensors[f"{name}.lora_B.weight"] = (
            torch.randn(2, 128),
            torch.randn(64, 2),
        )
        weights[64:] += b @ a / 20
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 0.1}))
    onnx_qmoe.convert(base, tmp_path / "out", adapter=folder, target="cpu", keep_export=tmp_path / "export")
    assert error_against(model, tmp_path / "export", runtime) < 1e-4
    assert (
        onnx_qmoe.validate(base, tmp_path / "out", adapter=folder).ok
        and not onnx_qmoe.validate(base, tmp_path / "out").ok
    )
    with pytest.raises(onnx_qmoe.InputError, match="name it, and add --adapter"):
        onnx_qmoe.convert(folder, tmp_path / "other")
    with pytest.raises(onnx_qmoe.InputError, match="tensors that fit no weight"):
        onnx_qmoe.convert(write_checkpoint("olmoe", tmp_path / "olmoe"), tmp_path / "other", adapter=folder)


def test_an_adapter_brings_its_tokenizer_and_no_path_reaches_the_card(tmp_path):
    import transformers

    train("added tokens", tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "base")
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(tmp_path / "adapter")
    onnx_qmoe.convert(tmp_path / "base", tmp_path / "out", adapter=tmp_path / "adapter", target="cpu", dense=None)
    card = (tmp_path / "out" / "README.md").read_text()
    assert "<new>" in (tmp_path / "out" / "tokenizer.json").read_text()
    assert "--adapter ADAPTER" in card and str(tmp_path) not in card
