import csv
import json

import pytest

from onnx_qmoe import InputError
from onnx_qmoe.datasets.documents import read_documents

ASKED, ANSWERED = "Add 2 and 3", "It's 5"
CHAT = f"<user>{ASKED}<assistant>{ANSWERED}"


def turns(speaker="role", key="content", roles=("user", "assistant"), wrap=str):
    return [{speaker: role, key: wrap(text)} for role, text in zip(roles, (ASKED, ANSWERED), strict=True)]


def read(tmp_path, rows, suffix=".jsonl", text_column=None):
    (tmp_path / "chat_template.jinja").write_text("{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}")
    path = tmp_path / f"a{suffix}"
    with path.open("w", newline="") as file:
        if suffix == ".csv":
            csv.writer(file).writerows([list(rows[0]), *(row.values() for row in rows)])
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    return read_documents(path, text_column, tmp_path)


GEMINI = turns(key="parts", roles=("user", "model"), wrap=lambda text: [{"inline_data": {}}, {"text": text}])
SHAPES = {
    "text": [{"messages": turns(key="text")}],
    "gemini": [{"contents": GEMINI}],
    "strings as parts": [{"messages": turns(key="parts", wrap=lambda text: [text])}],
    "parts in content": [{"messages": turns(wrap=lambda text: {"content_type": "text", "parts": [text]})}],
    "an image": [{"messages": turns(wrap=lambda text: [{"type": "image_url"}, {"type": "text", "text": text}])}],
    "a tool call": [{"messages": [*turns(), {"role": "assistant", "tool_calls": [{}]}]}],
    "other names": [{"id": "a1", "dialog": turns("Speaker", "Utterance", ("Human", "AI"))}],
    "a turn a record": turns(),
    "a turn of text a record": turns(key="text"),
    "a turn of parts a record": GEMINI,
    "a list a line": [turns()],
    "pandas": [{"messages": {"0": turns()}}],
}


@pytest.mark.parametrize("name", SHAPES)
def test_every_shape_gives_the_same_chat(name, tmp_path):
    assert read(tmp_path, SHAPES[name]) == [CHAT]


@pytest.mark.parametrize(
    "cell", [json.dumps(GEMINI), str(turns()), str(turns()).replace("}, {", "}\n {")], ids=["json", "python", "numpy"]
)
def test_a_chat_in_a_cell(cell, tmp_path):
    assert read(tmp_path, [{"id": 1, "dialog": cell}], ".csv") == [CHAT]


def test_turns_are_grouped_by_their_chat(tmp_path):
    rows = [{"conversation_id": number, **turn} for turn in turns() for number in (1, 2)]
    assert read(tmp_path, rows, ".csv") == [CHAT, CHAT]


def test_a_named_column_is_read_as_plain_text(tmp_path):
    assert read(tmp_path, turns(), text_column="content") == [ASKED, ANSWERED]


def test_a_turn_with_unknown_keys_is_not_dropped(tmp_path):
    with pytest.raises(InputError, match="line 1: a turn has 'role', 'said', but none of 'content'"):
        read(tmp_path, [{"messages": turns(key="said")}])
