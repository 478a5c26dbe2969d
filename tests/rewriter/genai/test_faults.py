import json

import pytest

from onnx_qmoe.genai.config import GenaiConfig
from onnx_qmoe.genai.faults import faults_of

WORDS = {"type": "BPE", "vocab": {"<s>": 0, "</s>": 1, "<end>": 2, "a": 3}, "merges": []}
SOUND = {"model": {"decoder": {}, "eos_token_id": [1], "pad_token_id": 0}, "search": {"top_k": 50}}
CASES = {
    "top_k of 1": {"genai_config.json": SOUND | {"search": {"top_k": 1}}},
    "asks: temperature=0.6": {"generation_config.json": {"temperature": 0.6, "top_k": 50}},
    "add 2 to the eos_token_id": {"tokenizer_config.json": {"eos_token": {"content": "<end>"}}},
    "add 7 to the eos_token_id": {"generation_config.json": {"eos_token_id": [1, 7]}},
    "no pad_token_id": {"genai_config.json": SOUND | {"model": {"decoder": {}, "eos_token_id": 1}}},
    "list of chat templates": {"tokenizer_config.json": {"chat_template": [{"name": "default", "template": "a"}]}},
    "transformers another": {"tokenizer_config.json": {"chat_template": "a"}, "chat_template.jinja": "b"},
}


def faults(folder, files, adds_bos=False):
    tokenizer = {"version": "1.0", "added_tokens": [], "model": WORDS}
    if adds_bos:
        bos, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
        special = {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}}
        steps = {
            "single": [bos, text],
            "pair": [text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": special,
        }
        tokenizer["post_processor"] = {"type": "TemplateProcessing", **steps}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    for name, content in ({"genai_config.json": SOUND, "tokenizer_config.json": {"eos_token": "</s>"}} | files).items():
        (folder / name).write_text(json.dumps(content))
    return faults_of(GenaiConfig(folder))


@pytest.mark.parametrize("words", CASES)
def test_each_fault_is_named_alone(words, tmp_path):
    [fault] = faults(tmp_path, CASES[words])
    assert words in fault


def test_a_base_models_bos_is_named_and_a_sound_folder_has_nothing(tmp_path):
    assert not faults(tmp_path, {}) and "BOS" in faults(tmp_path, {}, adds_bos=True)[0]
