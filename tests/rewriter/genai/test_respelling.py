"""A template that is spelt again says the same in Jinja, and in onnxruntime-genai's engine."""

import json

import pytest

from onnx_qmoe.datasets.sandbox import environment, without_training_marks
from onnx_qmoe.genai.respelling import Unspellable, respelt, without_spaces_after
from onnx_qmoe.genai.samples import CHATS

VARIABLES = {"pad_token": "<pad>"}
TEMPLATES = {
    "white space around blocks": "  {% for m in messages %}\n    {# note #}\n  {{ m.role }}\n\n  {% endfor %}\n'\\\"",
    "a token that it is not given": "{{ pad_token }}{{ messages[0].content }}",
    "filters that it lacks": "{{ messages|first|tojson(ensure_ascii=False)|replace('o', '0')|trim('{') }}",
    "methods that it lacks": "{{ '-'.join(messages[0].keys()) }}{{ messages[-1].content.replace('?', '!') }}",
    "tests that it lacks": "{{ 'a' if x is undefined and 3 is odd and 'a' is sequence and not 1 is true }}",
    "numbers as attributes": "{{ messages.0.role ~ 1 ~ (2 < 3 <= 3) }}{{ messages[::-1][1:] | length }}",
    "tools as they are given": "{% if tools is none %}none{% else %}{{ tools | tojson }}{% endif %}",
    "marks for training": "{% for m in messages %}\n  {% generation %}\n{{ m.role }}{% endgeneration %}\n{% endfor %}",
    "macros and namespaces": (
        "{% macro twice(x, by=2) %}{{ x * by }}{% endmacro %}{% set ns = namespace(n=0) %}"
        "{% for m in messages if m.role not in ('system',) %}{% set ns.n = ns.n + 1 %}{% if loop.index > 2 %}"
        "{% break %}{% elif loop.first %}{{ twice('a').strip() }}{% else %}b{% endif %}{% else %}c{% endfor %}"
        "{% set text %}{{ ns.n }}{% endset %}{{ {'k': text}['k'] }}"
    ),
}


def rendered(source, sample, **variables):
    template = environment().from_string(without_training_marks(source))
    return template.render(messages=sample.messages, tools=sample.tools, **variables)


@pytest.mark.parametrize("case", TEMPLATES)
def test_jinja_reads_both_alike(case):
    again = respelt({"default": TEMPLATES[case]}, VARIABLES)
    for sample in CHATS:
        assert rendered(again, sample) == rendered(TEMPLATES[case], sample, **VARIABLES)


@pytest.mark.heavy
@pytest.mark.integration
@pytest.mark.parametrize("case", TEMPLATES)
def test_onnxruntime_genai_reads_the_new_one_alike(case, tmp_path):
    from checkpoints import write_tokenizer

    from onnx_qmoe.genai.worker import tokenize

    write_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(respelt({"default": TEMPLATES[case]}, VARIABLES), encoding="utf-8")
    model = {"type": "decoder", "context_length": 1, "vocab_size": 1, "decoder": {}}
    (tmp_path / "genai_config.json").write_text(json.dumps({"model": model}))
    texts = [text for text, _ in tokenize(str(tmp_path), CHATS)]
    assert texts == [rendered(TEMPLATES[case], sample, **VARIABLES) for sample in CHATS]


def test_tools_choose_the_template_of_that_name():
    both = respelt({"default": "plain", "tool_use": "{{ tools | length }} tool", "rag": "other"}, {})
    assert [rendered(both, sample) for sample in (CHATS[0], CHATS[-1])] == ["plain", "1 tool"]


def test_one_space_goes_after_each_special_token():
    assert rendered(without_spaces_after(respelt({"default": "<s>  a</s> b c"}, {}), ["<s>", "</s>"]), CHATS[0]) == (
        "<s> a</s>b c"
    )


def test_a_construct_without_a_counterpart_is_not_guessed_at():
    with pytest.raises(Unspellable):
        respelt({"default": "{{ dict(**messages[0]) }}"}, {})
