"""With transformers and onnxruntime-genai, on tiny checkpoints. Run by `make test-heavy`."""

import json
import shutil
import signal
import subprocess

import onnx
import psutil
import pytest
from genai_folder import read_config
from helpers import COMMAND, cli, snapshot

import onnx_qmoe
from onnx_qmoe.io.earlier import EXPORT_RECORD

pytestmark = pytest.mark.heavy


def write(family, folder, **settings):
    from checkpoints import write_checkpoint

    return write_checkpoint(family, folder, **settings)


def change_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def change_weights(folder, change):
    from safetensors.torch import load_file, save_file

    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def float_error(checkpoint, tmp_path):
    """Converts, and compares the float export with transformers."""
    from conversations import conversation_errors

    onnx_qmoe.convert(checkpoint, tmp_path / "out", target="cpu", dense=None, keep_export=tmp_path / "export")
    return max(conversation_errors(tmp_path / "export", checkpoint).values())


in_this_process = pytest.mark.usefixtures("one_exporter")


@pytest.mark.integration
def test_a_checkpoint_converts_and_generates(tmp_path):
    checkpoint = write("qwen3_moe", tmp_path / "secret")
    before = snapshot(checkpoint)
    report = onnx_qmoe.convert(checkpoint, tmp_path / "out", target="cpu")
    assert report.validation.verdict == "passed" and report.dense_matrices
    assert all(layer.calibration for layer in report.layers)
    assert report.generation.verdict == "agrees" and report.generation.answer
    assert not any("left out" in note or "cannot make a tiny model" in note for note in report.notes)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "secret"] and snapshot(checkpoint) == before
    assert not any(
        b"secret" in content or bytes(tmp_path) in content for content in snapshot(tmp_path / "out").values()
    )


@in_this_process
def test_cuda_gets_a_float16_export_and_its_options(tmp_path):
    checkpoint = write("qwen3_moe", tmp_path / "in", original_format=False, norm_topk_prob=True)
    (checkpoint / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 9]}))
    report = onnx_qmoe.convert(
        checkpoint, tmp_path / "out", target="cuda", dense="int4", keep_export=tmp_path / "export"
    )
    config = read_config(tmp_path / "out")
    options = config["model"]["decoder"]["session_options"]
    assert options["provider_options"][0]["cuda"]["enable_cuda_graph"] == options["ep.cuda.fpa_intb_gemm"] == "1"
    assert config["search"]["past_present_share_buffer"] and config["model"]["eos_token_id"] == [2, 9]
    operators = [
        node.op_type for node in onnx.load(tmp_path / "out" / "model.onnx", load_external_data=False).graph.node
    ]
    layer = ["MatMulNBits", "GroupQueryAttention", "MatMulNBits", "Skip", "Reshape", "MatMul", "Reshape", "QMoE"]
    assert " ".join([*layer, "Reshape", "Skip"]) in " ".join(operators).replace(
        "SimplifiedLayerNormalization", ""
    ).replace("Constant ", "")
    assert report.layers[0].source_dtype == "float16" and onnx_qmoe.validate(tmp_path / "export", tmp_path / "out").ok


@in_this_process
@pytest.mark.parametrize("is_recorded", [True, False], ids=["our export", "an export of 0.1.0"])
def test_an_export_kept_over_another_gives_only_its_own_files(is_recorded, tmp_path):
    first, second = (write(family, tmp_path / family) for family in ("mixtral", "olmoe"))
    for name in ("LICENSE", "USE_POLICY.md"):
        (first / name).write_text("The first model's terms")
    (second / "chat_template.jinja").unlink()
    (second / "LICENSE-MODEL").write_text("The second model's terms")
    (second / "NOTICE.txt").write_text("what the users have asked for and what they were told " * 50)
    settings = json.loads((second / "tokenizer_config.json").read_text())
    (second / "tokenizer_config.json").write_text(json.dumps(settings | {"name_or_path": str(second)}))
    output, kept = tmp_path / "out", tmp_path / "kept"
    options = {"keep_export": kept, "force": True, "target": "cpu", "dense": None, "no_validate": True}
    onnx_qmoe.convert(first, output, **options)
    if not is_recorded:
        (kept / EXPORT_RECORD).unlink()
    (kept / "USE_POLICY.md").write_text("Changed by the user")
    (kept / "backup.onnx").write_text("The user's too")

    report = onnx_qmoe.convert(second, output, calibration=second / "NOTICE.txt", **options)
    model = {"model.onnx", "model.onnx.data", "genai_config.json", "tokenizer.json", "tokenizer_config.json"}
    model |= {"config.json", "generation_config.json"}
    assert {path.name for path in output.iterdir()} == model | {"LICENSE-MODEL", "README.md"}
    assert not any(bytes(tmp_path) in content for content in snapshot(output).values())
    others = {"USE_POLICY.md", "backup.onnx"}
    if not is_recorded:
        others |= {"LICENSE", "chat_template.jinja"}
    assert {path.name for path in kept.iterdir()} == model | others | {"LICENSE-MODEL", EXPORT_RECORD}
    assert any("not from this export" in note and note.endswith(", ".join(sorted(others))) for note in report.notes)


@in_this_process
def test_gpt_oss_as_it_is_published_keeps_its_values_and_gets_fused_attention(tmp_path):
    from checkpoints import write_mxfp4_gpt_oss

    report = onnx_qmoe.convert(write_mxfp4_gpt_oss(tmp_path / "in"), tmp_path / "out", target="cuda")
    assert report.layers[0].source_dtype == "float16" and 'enable_cuda_graph: "1"' in " ".join(report.config_changes)
    assert all(layer.is_exact and layer.format == "mxfp4" for layer in report.layers)
    assert max(error for layer in report.validation.layers for error in layer.quantization) < 1e-3


@in_this_process
def test_mxfp4_is_decoded_as_transformers_does(tmp_path):
    import torch
    from checkpoints import write_mxfp4_gpt_oss
    from safetensors.torch import load_file
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    from onnx_qmoe.exporting.quantized.reading import float_views
    from onnx_qmoe.exporting.tensors import tensors_in
    from onnx_qmoe.exporting.tracing.stored import Stored

    file, name = write_mxfp4_gpt_oss(tmp_path) / "model.safetensors", "model.layers.1.mlp.experts.down_proj"
    expected = convert_moe_packed_tensors(*(load_file(file)[f"{name}_{part}"] for part in ("blocks", "scales")))
    assert torch.equal(Stored(float_views(tensors_in(file), {})[name], frozenset()).read(), expected.float())


YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 1.0}
SETTINGS = {
    "clipped projections": ("olmoe", {"clip_qkv": 0.5}),
    "dense layers among the others": ("qwen3_moe", {"mlp_only_layers": [1, 2]}),
    "YaRN and narrow values": (
        "deepseek_v3",
        {"v_head_dim": 16, "rope_parameters": YARN | {"original_max_position_embeddings": 32}},
    ),
    "a window": ("mixtral", {"sliding_window": 8}),
    "a tied head": ("granitemoe", {"tie_word_embeddings": True}),
}


@in_this_process
@pytest.mark.parametrize("case", SETTINGS)
def test_a_setting_reaches_the_graph(case, tmp_path):
    family, settings = SETTINGS[case]
    assert float_error(write(family, tmp_path / "in", **settings), tmp_path) < 1e-4


@in_this_process
def test_tied_weights_are_stored_once_and_latents_are_cached(tmp_path):
    checkpoint = write("deepseek_v3", tmp_path / "in", tie_word_embeddings=True)
    onnx_qmoe.convert(checkpoint, tmp_path / "out", target="cpu", dense=None)
    graph = onnx.load(tmp_path / "out" / "model.onnx", load_external_data=False).graph
    decoder = read_config(tmp_path / "out")["model"]["decoder"]
    assert sum(272 in tensor.dims for tensor in graph.initializer) == 1
    assert (decoder["num_key_value_heads"], decoder["head_size"]) == (1, 32 + 16)


def long_rope(long_factor):
    factors = {"short_factor": [1.0] * 16, "long_factor": [long_factor] * 16, "short_mscale": 1.2, "long_mscale": 1.2}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 100}
    return {"rope_parameters": rope | factors}


@in_this_process
@pytest.mark.parametrize(
    ("family", "settings", "context"),
    [
        ("mixtral", {"max_position_embeddings": 100}, 100),
        ("phimoe", long_rope(1.0), 4096),
        ("olmoe", long_rope(2.0), 100),
        ("llama4_text", {"attention_chunk_size": 100}, 100),
        ("llama4_text", {"floor_scale": 100}, 99),
        ("deepseek_v32", {"index_topk": 100}, 100),
        ("qwen4_moe_text", {"indexer_budget": 100}, 100),
    ],
)
def test_the_context_ends_where_the_graph_stops_being_exact(family, settings, context, tmp_path):
    report = onnx_qmoe.convert(write(family, tmp_path / "in", **settings), tmp_path / "out", target="cpu", dense=None)
    config = read_config(tmp_path / "out")
    assert config["model"]["context_length"] == config["search"]["max_length"] == context
    assert any(f"context ends at {context}" in note for note in report.notes) == (family not in ("mixtral", "phimoe"))


@in_this_process
@pytest.mark.parametrize(("target", "dtype"), [("cuda", "bfloat16"), ("webgpu", "float32")])
def test_values_beyond_float16_inside_a_shared_expert_get_a_wider_type(target, dtype, tmp_path):
    def stretch(tensors):
        tensors["model.layers.1.mlp.shared_expert.up_proj.weight"] *= 1e5
        tensors["model.layers.1.mlp.shared_expert.down_proj.weight"] /= 1e5

    change_weights(write("qwen2_moe", tmp_path / "in"), stretch)
    report = onnx_qmoe.convert(tmp_path / "in", tmp_path / "out", target=target, dense=None)
    assert report.layers[0].source_dtype == dtype and report.validation.verdict == "passed"


@in_this_process
def test_each_tensor_is_used_or_named(tmp_path):
    change_weights(
        write("gemma4", tmp_path / "in"), lambda tensors: tensors.update({"mtp.w": tensors[min(tensors)] + 0})
    )
    report = onnx_qmoe.convert(tmp_path / "in", tmp_path / "out", target="cpu", dense=None)
    assert any(note.endswith(": model.embed_vision.*, model.vision_tower.*, mtp.*") for note in report.notes)


@in_this_process
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "lacks weights .*model.norm.weight"),
        (lambda tensors: tensors.update({"lm_head.weight": tensors["lm_head.weight"][:9].clone()}), "of shape"),
        (lambda tensors: tensors["model.norm.weight"].fill_(float("nan")), "not finite"),
    ],
)
def test_weights_that_do_not_make_the_model_are_bad_input(change, words, tmp_path):
    change_weights(write("mixtral", tmp_path / "in"), change)
    with pytest.raises(onnx_qmoe.InputError, match=words):
        onnx_qmoe.convert(tmp_path / "in", tmp_path / "out", target="cpu")


@in_this_process
def test_a_lost_window_is_caught_by_the_tiny_model(tmp_path, monkeypatch):
    from onnx_qmoe.exporting.tracing import attention, hooks

    monkeypatch.setattr(hooks, "describe_mask", lambda *_, **__: attention.Mask())
    checkpoint = write("mixtral", tmp_path / "in", sliding_window=1000)
    with pytest.raises(onnx_qmoe.RefusedError, match=r"on a tiny model.* from token 13 on"):
        onnx_qmoe.convert(checkpoint, tmp_path / "out", target="cpu")
    assert list(tmp_path.iterdir()) == [checkpoint]


@in_this_process
def test_a_fault_that_only_the_real_weights_show_is_caught(tmp_path, monkeypatch):
    from onnx_qmoe.exporting.tracing.operators import TRANSLATIONS

    monkeypatch.setitem(TRANSLATIONS, "clamp", TRANSLATIONS["alias"])
    change_weights(
        write("olmoe", tmp_path / "in", clip_qkv=50.0), lambda t: t["model.layers.0.self_attn.v_proj.weight"].mul_(99)
    )
    with pytest.raises(onnx_qmoe.RefusedError, match=r"on its own weights, the graph of model\.layers\.0 is"):
        onnx_qmoe.convert(tmp_path / "in", tmp_path / "out", target="cpu")


@in_this_process
@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_validate_and_eval_take_the_checkpoint(target, tmp_path):
    checkpoint, other = write("qwen3_moe", tmp_path / "in"), write("qwen3_moe", tmp_path / "other")
    change_weights(other, lambda tensors: tensors["model.layers.2.mlp.experts.5.up_proj.weight"].neg_())
    onnx_qmoe.convert(checkpoint, tmp_path / "out", target=target, format="int8", no_validate=True)
    assert onnx_qmoe.validate(checkpoint, tmp_path / "out").validation.verdict == "passed"
    assert onnx_qmoe.validate(other, tmp_path / "out").validation.failures[0].expert == 5
    if target == "cpu":
        evaluation = onnx_qmoe.evaluate(checkpoint, tmp_path / "out")
        assert evaluation.original.path == str(checkpoint) and 0 < evaluation.models[0].kl < 0.05


@pytest.mark.parametrize("model_type", ["mixtral", "their_own_moe"])
def test_no_code_of_the_model_runs(model_type, tmp_path):
    checkpoint = write("mixtral", tmp_path / "in")
    (checkpoint / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = dict.fromkeys(("AutoConfig", "AutoModelForCausalLM"), "theirs.Anything")
    change_config(checkpoint, model_type=model_type, auto_map=classes)
    (checkpoint / "tokenizer.json").unlink()
    result = cli("convert", ".", "-o", tmp_path / "out", "--dense", "none", input="y\n" * 9, cwd=checkpoint)
    assert not (tmp_path / "ran").exists() and result.returncode == (0 if model_type == "mixtral" else 3)
    assert "has no tokenizer.json" in result.stdout or "we run no code" in result.stderr


@pytest.mark.parametrize("stop", ["SIGINT", "SIGKILL"])
def test_a_stopped_run_leaves_no_export_and_no_process(stop, tmp_path):
    checkpoint = write("mixtral", tmp_path / "in")
    command = [*COMMAND, "convert", checkpoint, "-o", tmp_path / "out", "--no-validate"]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("exporting"))
        children = process.children()
        process.send_signal(signal.Signals[stop])
    _, alive = psutil.wait_procs(children, timeout=10)
    assert children and all(child.status() == psutil.STATUS_ZOMBIE for child in alive)
    if stop == "SIGKILL":
        (tmp_path / "out").mkdir()  # as if it had been killed after publishing
        subprocess.run(command, check=True)
        shutil.rmtree(tmp_path / "out")
    assert list(tmp_path.iterdir()) == [checkpoint]


@in_this_process
def test_a_decoder_that_takes_embeddings_is_calibrated_on_text(tmp_path):
    report = onnx_qmoe.convert(write("qwen3_5_moe", tmp_path / "in"), tmp_path / "out", target="cpu")
    assert len(report.models) == 3 and any("tokens of the built-in text;" in note for note in report.notes)


@in_this_process
def test_fast_does_not_calibrate_and_the_card_says_so(tmp_path):
    report = onnx_qmoe.convert(write("qwen3_moe", tmp_path / "in"), tmp_path / "out", target="cpu", effort="fast")
    assert report.options["calibration"] is None and not any(layer.calibration for layer in report.layers)
    assert "--effort fast" in (tmp_path / "out" / "README.md").read_text()
