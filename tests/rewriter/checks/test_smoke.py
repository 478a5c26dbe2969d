"""With onnxruntime-genai. Run by `make test-heavy`."""

import json

import pytest
from genai_folder import read_config, write_config, write_folder

import onnx_qmoe
from onnx_qmoe.checks import smoke
from onnx_qmoe.genai.config import GenaiConfig
from onnx_qmoe.genai.tuning import Tuner

pytestmark = pytest.mark.heavy


@pytest.fixture
def folder(export, tmp_path):
    return write_folder(export("mixtral-mobius-fp32"), tmp_path / "in", "llama")


def rewrite(folder, **options):
    return onnx_qmoe.rewrite(folder, folder.with_name("out"), **{"target": "cpu"} | options)


def edit(folder, change):
    config = read_config(folder)
    change(config["model"])
    write_config(folder, config)


def test_rewrite_and_validate_end_by_generating(folder):
    edit(folder, lambda model: model.update(type="brand_new_moe"))
    for report in (rewrite(folder), onnx_qmoe.validate(folder, folder.with_name("out"))):
        generation = report.generation
        assert generation.verdict == "agrees" and generation.same_tokens == len(generation.tokens) > 1
    assert read_config(folder.with_name("out"))["model"]["type"] == "decoder"


@pytest.mark.parametrize("case", ["gptoss-genai_cpu-fp32", "qwen35moe-genai_cpu-fp32", "gemma4-genai_cpu-fp32"])
def test_the_builders_own_folders_need_no_change(case, export, tmp_path):
    report = onnx_qmoe.rewrite(export(case).parent, tmp_path / "out", target="cpu")
    assert report.generation.verdict == "agrees" and not report.config_changes


def test_a_folder_that_never_loaded_is_only_warned_of(folder):
    edit(folder, lambda model: model.update(unknown_key=1))
    report = rewrite(folder)
    assert report.generation.verdict == "does not load" and any("as it does on the input" in n for n in report.notes)


def test_a_folder_that_we_broke_fails(folder, monkeypatch):
    def spoil(self, _):
        self._config.put(self._config.model, "unknown_key", 1, "model")

    monkeypatch.setattr(Tuner, "tune", spoil)
    with pytest.raises(onnx_qmoe.ValidationError, match=r"does not load.*unknown_key") as caught:
        rewrite(folder)
    assert caught.value.report.validation.verdict == "failed" and not folder.with_name("out").exists()


def test_other_tokens_fail(folder, monkeypatch):
    real = smoke.plain_logits

    def after_another_prompt(runtime, config, provider, chunks):
        is_output = config.folder.name == "out"
        return real(runtime, config, provider, [[7] * 30, *chunks[1:]] if is_output else chunks)

    monkeypatch.setattr(smoke, "plain_logits", after_another_prompt)
    with pytest.raises(onnx_qmoe.ValidationError, match="differs from plain ONNX Runtime"):
        rewrite(folder)


def test_what_cannot_run_here_is_not_tried(folder):
    assert "onnxruntime-genai-cuda" in rewrite(folder, target="cuda").generation.reason
    edit(folder, lambda model: model["decoder"]["session_options"].update(custom_ops_library="theirs.so"))
    generation = rewrite(folder, force=True).generation
    assert generation.verdict == "not tried" and "custom_ops_library" in generation.reason


def test_the_cpu_stands_in_for_another_provider(folder):
    report = rewrite(folder, target="webgpu")
    assert (report.generation.verdict, report.generation.provider) == ("agrees", "cpu")
    assert "webgpu" in GenaiConfig.providers(GenaiConfig(folder.with_name("out")).decoder)
    assert any("in place of the provider" in note for note in report.notes)


def test_a_tokenizer_class_that_it_lacks_is_replaced(tmp_path, folder):
    from checkpoints import write_tokenizer

    write_tokenizer(folder)
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "BrandNewTokenizer"}))
    report = rewrite(folder)
    assert any("tokenizer_class" in change for change in report.config_changes)
    assert not any("tokenizer" in note for note in report.notes)
