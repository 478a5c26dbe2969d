"""A converted folder reads, stops, pads and samples as its checkpoint does."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
from genai_folder import read_config

import onnx_qmoe
from onnx_qmoe.execution.text import built_in_text
from onnx_qmoe.genai.samples import CHATS, PLAIN, TEXTS

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("one_exporter")]
SPECIAL = ["<pad>", "<s>", "</s>", "<|done|>"]
TEMPLATE = "{{ bos_token }}{% for m in messages %} [{{ m.role }}] {{ m.content }}<|done|>{% endfor %}"


def trained(style):
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

    """Its merges run across words and digits, so that any other splitting shows."""
    is_bytes = style != "sentencepiece"
    tokenizer = Tokenizer(models.BPE(byte_fallback=not is_bytes))
    whole = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(" *[^ ]+"), "isolated"), whole])
    tokens, alphabet = SPECIAL, pre_tokenizers.ByteLevel.alphabet()
    if not is_bytes:
        lines = pre_tokenizers.Split("\n", "isolated")  # as in SentencePiece, no piece has a line's end
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(), lines])
        tokens, alphabet = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256))], []
    trainer = trainers.BpeTrainer(vocab_size=900, special_tokens=tokens, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([built_in_text("comparison")[:9000], *[TEXTS[2].text] * 50], trainer)
    content = json.loads(tokenizer.to_str())
    tokenizer = Tokenizer.from_str(json.dumps(content | {"added_tokens": content["added_tokens"][: len(SPECIAL)]}))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    if style == "digits":
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), tokenizer.pre_tokenizer])
    if style == "lower case":
        tokenizer.normalizer = normalizers.Lowercase()
    if not is_bytes:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        tokenizer.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        )
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def write(folder, style="bytes", files=(), **settings):
    from checkpoints import write_checkpoint

    write_checkpoint("qwen3_moe", folder, vocab_size=1024, num_hidden_layers=1, pad_token_id=None)
    (folder / "chat_template.jinja").unlink()
    trained(style).save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "TokenizersBackend", "bos_token": "<s>", "eos_token": "</s>"} | settings
    for name, content in {"tokenizer_config.json": settings, **dict(files)}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def convert(tmp_path, **options):
    return onnx_qmoe.convert(tmp_path / "in", tmp_path / "out", target="cpu", format="int8", dense=None, **options)


def assert_same_tokens(tmp_path, template=None):
    import onnxruntime_genai as genai
    import transformers

    theirs, ours = transformers.AutoTokenizer.from_pretrained(tmp_path / "in"), genai.Tokenizer(str(tmp_path / "out"))
    for sample in (each for each in TEXTS if each.kind == PLAIN):
        assert ours.encode(sample.text).tolist() == theirs.encode(sample.text, add_special_tokens=False)
    for sample in CHATS:
        tools = {"tools": json.dumps(sample.tools)} if sample.tools else {}
        wanted = theirs.apply_chat_template(sample.messages, sample.tools, None, template, True, return_dict=False)
        assert ours.encode(ours.apply_chat_template(json.dumps(sample.messages), **tools)).tolist() == wanted


@pytest.mark.parametrize("style", [pytest.param("bytes", marks=pytest.mark.integration), "digits", "sentencepiece"])
def test_each_kind_of_tokenizer_gives_the_same_tokens(style, tmp_path):
    write(tmp_path / "in", style, chat_template=TEMPLATE, tokenizer_class="PreTrainedTokenizerFast")
    report = convert(tmp_path)
    assert report.text.verdict == "agrees" and {"plain text", "chats", "tools", "stop tokens"} <= set(report.text.same)
    assert_same_tokens(tmp_path)
    model = read_config(tmp_path / "out")["model"]
    assert (model["eos_token_id"], model["pad_token_id"]) == ([2, 3], 1023)


NAMED = [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": "T" + TEMPLATE}]
PLACES = {
    "a list": ({"chat_template": NAMED}, {}),
    "a folder": ({}, {"chat_template.jinja": TEMPLATE, "additional_chat_templates/tool_use.jinja": "T" + TEMPLATE}),
    "two that differ": ({"chat_template": "old" + TEMPLATE}, {"chat_template.jinja": TEMPLATE}),
    "a processor's": ({}, {"chat_template.json": {"chat_template": TEMPLATE}}),
    "more of Jinja": ({"chat_template": "{{ pad_token | upper }}" + TEMPLATE, "pad_token": "<pad>"}, {}),
}


@pytest.mark.parametrize("case", PLACES)
def test_the_template_is_the_one_that_transformers_takes(case, tmp_path):
    settings, files = PLACES[case]
    write(tmp_path / "in", files=files, **settings)
    assert not any("tool" in each for each in convert(tmp_path).text.differences)
    assert_same_tokens(tmp_path, TEMPLATE if "processor" in case else None)


def test_what_cannot_be_mended_fails_the_run_unless_it_is_in_tools(tmp_path):
    write(tmp_path / "in", "lower case")
    with pytest.raises(onnx_qmoe.ValidationError, match="would not read text as transformers does, in prose"):
        convert(tmp_path)
    assert not (tmp_path / "out").exists() and convert(tmp_path, no_validate=True).text.verdict == "differs"
    write(tmp_path / "in", chat_template="{% if tools %}{{ 'a' | center(5) }}{% endif %}" + TEMPLATE)
    check = convert(tmp_path, force=True).text
    assert check.verdict == "agrees" and any(each.startswith("a list of tools: it fails") for each in check.differences)


def test_a_base_model_keeps_its_bos_its_sampling_and_its_config(tmp_path):
    asked = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "min_p": 0.1}
    write(tmp_path / "in", files={"generation_config.json": asked})
    assert any(note.endswith("without the checkpoint's min_p") for note in convert(tmp_path).notes)
    search, folder = read_config(tmp_path / "out")["search"], tmp_path / "out"
    assert [search[key] for key in ("do_sample", "temperature", "top_p", "top_k")] == [True, 0.6, 0.9, 50]
    assert json.loads((folder / "config.json").read_text())["model_type"] == "qwen3_moe"
    example = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]
    start = subprocess.check_output([sys.executable, "-c", f"{example}\nprint(prompt.tolist().count(1))"], cwd=folder)
    assert start.split()[-1] == b"1"


@pytest.mark.parametrize("family", ["gemma4_text", "qwen3_next", "granitemoe"])
def test_the_last_tokens_logits_are_those_of_the_whole_head(family, tmp_path):
    import onnxruntime_genai as genai
    from checkpoints import PAD, write_checkpoint
    from conversations import TOKENS, answer, start

    checkpoint = write_checkpoint(family, tmp_path / "in")
    batch = np.stack([np.pad(TOKENS[:5], (0, 6), constant_values=PAD), np.pad(TOKENS[:9], (0, 2), constant_values=PAD)])
    logits, options = {}, {"target": "cpu", "dense": "int8", "no_validate": True}
    for which in ("last", "all"):
        onnx_qmoe.convert(checkpoint, tmp_path / which, logits=which, **options)
        model = genai.Model(str(tmp_path / which))
        two, one = start(model, batch_size=2), start(model)
        two.append_tokens(batch)
        one.append_tokens(TOKENS[:7])
        one.append_tokens(TOKENS[7:20])
        assert one.get_output("logits").shape[1] == (1 if which == "last" else 13)
        logits[which] = np.concatenate([answer(two, 3), answer(one, 3)])
    np.testing.assert_allclose(logits["last"], logits["all"], atol=1e-4)
    last, whole = onnx_qmoe.evaluate(checkpoint, tmp_path / "last", tmp_path / "all").models
    assert last.kl == pytest.approx(whole.kl) and onnx_qmoe.validate(checkpoint, tmp_path / "last").ok


GROWTH = """
import re, sys, numpy, onnxruntime_genai as genai
def bytes_of(key): return 1024 * int(re.search(key + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
model = genai.Model(sys.argv[1])
generator = genai.Generator(model, genai.GeneratorParams(model))
before = bytes_of("VmRSS")
for turn in range(2):
    generator.append_tokens(numpy.arange(10, 8202, dtype="int32"))
    generator.generate_next_token()
print(bytes_of("VmHWM") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads its peak in /proc")
def test_long_prompts_at_qwens_vocabulary_take_little_beyond_the_cache(tmp_path):
    from checkpoints import write_checkpoint

    sizes = {"vocab_size": 151_936, "max_position_embeddings": 32_768, "num_hidden_layers": 2}
    checkpoint = write_checkpoint("qwen3_moe", tmp_path / "in", **sizes)
    onnx_qmoe.convert(checkpoint, tmp_path / "out", target="cpu", dense="int8", context=16_400, no_validate=True)
    growth = int(subprocess.check_output([sys.executable, "-c", GROWTH, tmp_path / "out"]))
    assert growth < 300 << 20
