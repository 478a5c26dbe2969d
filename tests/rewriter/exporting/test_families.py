"""One family of each kind of layer holds conversations as transformers does. `benchmarks.families` takes them all."""

import json

import pytest
from genai_folder import read_config

import onnx_qmoe

pytestmark = pytest.mark.heavy
KINDS = {
    "norms of queries and keys": "qwen3_moe",
    "sinks, windows and biases": "gpt_oss",
    "latent attention": "deepseek_v3",
    "the delta rule, n-grams and sparse attention": "qwen4_moe_text",
    "a decay for each channel": "kimi_linear",
    "Mamba-2": "nemotron_h",
    "Mamba-1": "jamba",
    "convolutions alone": "lfm2_moe",
    "heads of two sizes, and GeGLU": "gemma4_text",
    "complex tables and chunks": "llama4_text",
    "a sparse mixer": "phimoe",
    "vision": "qwen3_5_moe",
}
IN_CI = ("gpt_oss", "deepseek_v3", "qwen4_moe_text", "nemotron_h")
EVERY_EXPERT = {"num_experts_per_tok": 8, "num_experts_per_token": 8, "top_k_experts": 8, "topk_group": 2}


def converted(family, tmp_path, target, **options):
    from checkpoints import text_settings, write_checkpoint

    # In 16 bits a drawn router tips often, and changes every later token. So there it takes all experts, if it can.
    usual = text_settings(family.replace("qwen3_5_moe", "qwen3_5_moe_text"))
    can_take_all = target != "cpu" and family not in ("llama4_text", "phimoe")
    changes = {key: most for key, most in EVERY_EXPERT.items() if can_take_all and key in usual}
    checkpoint = write_checkpoint(family, tmp_path / "in", **changes)
    report = onnx_qmoe.convert(checkpoint, tmp_path / "out", target=target, effort="fast", format="int8", **options)
    assert report.validation.verdict == "passed" and report.generation.verdict == "agrees"
    return report


@pytest.mark.usefixtures("one_exporter")
@pytest.mark.parametrize("family", KINDS.values())
def test_with_no_flag_every_layer_is_calibrated_on_text(family, tmp_path):
    from checkpoints import write_checkpoint

    report = onnx_qmoe.convert(write_checkpoint(family, tmp_path / "in"), tmp_path / "out")
    assert report.validation.verdict == "passed" and all(layer.calibration for layer in report.layers)
    assert any("tokens of the built-in text" in note for note in report.notes)


@pytest.mark.usefixtures("one_exporter")
@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[pytest.mark.integration] * (name in IN_CI)) for name in KINDS.values()]
)
def test_the_float_export_is_exact_in_turns_chunks_and_padded_batches(family, tmp_path):
    from conversations import conversation_errors

    converted(family, tmp_path, "cpu", dense=None, keep_export=tmp_path / "export")
    errors = conversation_errors(tmp_path / "export", tmp_path / "in")
    assert max(errors.values()) < 1e-4 and ("padded_batch" in errors) == (family != KINDS["vision"])


@pytest.mark.gpu
@pytest.mark.parametrize("family", KINDS.values())
def test_it_generates_on_cuda_with_and_without_a_cuda_graph(family, tmp_path):
    from conversations import conversation_errors

    report, folder = converted(family, tmp_path, "cuda", dense="int8"), tmp_path / "out"
    config = read_config(folder)
    [options] = config["model"]["decoder"]["session_options"]["provider_options"]
    assert report.generation.provider == "cuda"
    if options["cuda"].pop("enable_cuda_graph", None):
        assert max(conversation_errors(folder, tmp_path / "in").values()) < 0.1
        (folder / "genai_config.json").write_text(json.dumps(config))
    else:
        assert family in ("qwen4_moe_text", KINDS["vision"])
    errors = conversation_errors(folder, tmp_path / "in")
    assert max(errors.values()) < 0.1 and ("padded_batch" in errors) == (family != KINDS["vision"])


@pytest.mark.gpu
@pytest.mark.parametrize(("target", "stretch", "dtype"), [("portable", 1, "float32"), ("cuda", 1e5, "bfloat16")])
def test_the_other_types_generate_on_cuda(target, stretch, dtype, tmp_path):
    from checkpoints import tiny_model, write_tokenizer

    model = tiny_model("qwen3_next")
    model.model.layers[1].mlp.shared_expert.up_proj.weight.data *= stretch
    model.model.layers[1].mlp.shared_expert.down_proj.weight.data /= stretch
    model.save_pretrained(tmp_path / "in")
    write_tokenizer(tmp_path / "in")
    report = onnx_qmoe.convert(tmp_path / "in", tmp_path / "out", target=target, format="int8", dense="int8")
    assert (report.layers[0].source_dtype, report.validation.provider) == (dtype, "cuda")
    assert (report.validation.verdict, report.generation.verdict) == ("passed", "agrees")


@pytest.mark.webgpu
@pytest.mark.usefixtures("one_exporter")
@pytest.mark.parametrize("family", sorted(set(KINDS.values()) - {"nemotron_h"}))  # its QMoE lacks a plain activation
def test_it_decodes_on_webgpu(family, tmp_path, runtime):
    import numpy as np
    from conversations import TOKENS, error, load_reference

    from onnx_qmoe.checks.smoke import plain_logits
    from onnx_qmoe.genai.config import GenaiConfig
    from onnx_qmoe.targets import PROVIDERS

    assert converted(family, tmp_path, "webgpu", dense=None).validation.provider == "webgpu"
    chunks = [TOKENS[:13], *TOKENS[13:20, None]]
    logits = plain_logits(runtime, GenaiConfig(tmp_path / "out"), PROVIDERS["webgpu"], chunks)
    assert error(load_reference(tmp_path / "in"), np.stack(logits), TOKENS[:21]) < 0.1


@pytest.mark.usefixtures("one_exporter")
def test_an_image_gives_the_logits_of_transformers(tmp_path):
    import numpy as np
    import onnxruntime_genai as genai
    import torch
    import transformers
    from checkpoints import SPECIAL_TOKENS, write_checkpoint
    from conversations import answer, error, load_reference, start
    from PIL import Image

    checkpoint, file = write_checkpoint(KINDS["vision"], tmp_path / "in"), tmp_path / "image.png"
    sizes = {"patch_size": 16, "size": {"shortest_edge": 1024, "longest_edge": 100_000}}
    (checkpoint / "preprocessor_config.json").write_text(json.dumps(sizes | {"image_std": [0.5, 0.4, 0.3]}))
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (70, 107, 3), np.uint8)).save(file)
    report = onnx_qmoe.convert(checkpoint, tmp_path / "out", target="cpu", keep_export=tmp_path / "export")
    assert report.validation.verdict == "passed" and len(list(tmp_path.glob("out/*/model.onnx"))) == 3

    model = genai.Model(str(tmp_path / "export"))
    generator, prompt = start(model), "Is <|vision_start|><|image_pad|><|vision_end|> a cat?"
    generator.set_inputs(model.create_multimodal_processor()(prompt, images=genai.Images.open(str(file))))
    logits, sequence = answer(generator, 7)[0], generator.get_sequence(0)
    image = transformers.Qwen2VLImageProcessorPil.from_pretrained(checkpoint)(Image.open(file), return_tensors="pt")
    is_image = torch.tensor(sequence[None, :-1] == SPECIAL_TOKENS.index("<|image_pad|>")).int()
    assert error(load_reference(checkpoint), logits, sequence, **image, mm_token_type_ids=is_image) < 1e-4
