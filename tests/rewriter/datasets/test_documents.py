import csv
import gzip
import io
import json
import lzma
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from onnx_qmoe import InputError, UsageError
from onnx_qmoe.datasets import chats, documents
from onnx_qmoe.datasets.documents import read_documents

TEXTS = ['First, a "quoted" word;\nthen a second line.', "Zwölf Boxkämpfer, 你好 🙂", "The end"]
ROWS = [{"id": f"a{number}", "text": text} for number, text in enumerate(TEXTS)]
TURNS = [{"role": "user", "content": "Add 2 and 3.\n\nBriefly"}, {"role": "assistant", "content": "It is 5."}]
TEMPLATE = "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def table(rows, delimiter=","):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([list(rows[0]), *(row.values() for row in rows)])
    return file.getvalue()


def parquet(rows):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return file.getvalue()


def read(tmp_path, name, content, *arguments):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_documents(tmp_path / name, *arguments)


FILES = {
    "a.jsonl": lines(ROWS),
    "a.NDJSON": b"\xef\xbb\xbf" + lines(ROWS).replace(b"\n", b"\r\n\r\n"),
    "nulls.jsonl": lines([None, ROWS[0], {"id": "b", "text": None}, {}, *ROWS[1:]]),
    "a.jsonl.gz": gzip.compress(lines(ROWS)),
    "a.json.xz": lzma.compress(lines(ROWS)),
    "array.json": json.dumps(ROWS, indent=2, ensure_ascii=False).encode("utf-16"),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": "1", "data": ROWS}),
    "other-name.jsonl": lines({"url": "http://a.b", "body": text} for text in TEXTS),
    "a.csv": table(ROWS),
    "excel.csv": "\ufeffMy export\r\n\r\n" + table(ROWS, ";").replace("text", " Text ") + ";\r\n",
    "one-column.csv": table([{"sentence": text} for text in TEXTS]),
    "a.tsv": table(ROWS, "\t"),
    "a.parquet": parquet([*({**row, "image": b"\xff"} for row in ROWS), {"id": "b", "text": None}]),
}


@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_same_documents(name, tmp_path):
    assert read(tmp_path, name, FILES[name]) == TEXTS


def test_a_folder_gives_its_texts_in_order(tmp_path):
    (tmp_path / "b").mkdir()
    for name, text in zip(("a.md", "b/a.txt", "c.txt", "._c.txt", "d.png"), [*TEXTS, "\0", "\0"], strict=True):
        (tmp_path / name).write_text(text, encoding="utf-8")
    assert read_documents(tmp_path) == TEXTS


def test_half_an_emoji_is_replaced(tmp_path):
    assert read(tmp_path, "a.jsonl", r'{"text": "cut \ud83d here"}') == ["cut \ufffd here"]


CHATS = {
    "messages.jsonl": lines([{"messages": TURNS}]),
    "parts.jsonl": lines([{"messages": [t | {"content": [{"type": "text", "text": t["content"]}]} for t in TURNS]}]),
    "sharegpt.json": json.dumps(
        [{"conversations": [{"from": a, "value": t["content"]} for a, t in zip(("human", "gpt"), TURNS, strict=True)]}]
    ),
    "alpaca.json": json.dumps([{"instruction": "Add 2 and 3.", "input": "Briefly", "output": "It is 5."}]),
    "bare.json": json.dumps(TURNS),
    "cells.csv": table([{"messages": json.dumps(TURNS)}]),
    "messages.parquet": parquet([{"messages": TURNS}]),
}


@pytest.mark.parametrize("name", CHATS)
def test_chats_go_through_the_template(name, tmp_path):
    assert read(tmp_path, name, CHATS[name], None, tmp_path) == ["Add 2 and 3.\n\nBriefly\n\nIt is 5."]
    settings = {"chat_template": TEMPLATE, "bos_token": {"content": "<s>"}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert read_documents(tmp_path / name, None, tmp_path) == ["<s><user>Add 2 and 3.\n\nBriefly<assistant>It is 5."]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages.__class__.__mro__ }}", "is unsafe"),
        ("{% for %}", "Expected an expression"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "does not end"),
    ],
)
def test_a_bad_template_is_named(template, cause, tmp_path, monkeypatch):
    if cause == "does not end":
        monkeypatch.setattr(chats, "_MOST_SECONDS", 0.5)
    (tmp_path / "chat_template.jinja").write_text(template)
    with pytest.raises(InputError, match=f"chat_template.jinja.*{cause}"):
        read(tmp_path, "a.jsonl", lines([{"messages": TURNS}]), None, tmp_path)


def short_chats(count):
    return [
        {"messages": [{"role": "user", "content": f"Is {number} odd?"}, {"role": "assistant", "content": "Maybe."}]}
        for number in range(count)
    ]


def test_many_chats_are_sampled_evenly_before_they_are_rendered(tmp_path, monkeypatch):
    (tmp_path / "chat_template.jinja").write_text("A long system prompt. " * 100 + TEMPLATE)
    rendered, render = [], chats.render
    monkeypatch.setattr(chats, "render", lambda some, folder: rendered.extend(some) or render(some, folder))
    texts = read(tmp_path, "a.jsonl", lines(short_chats(5000)), None, tmp_path)
    assert len(rendered) < 1200 and sum(map(len, texts)) > 1 << 20
    assert "Is 49" in texts[-1]


def test_many_chats_that_fit_the_sample_are_all_kept(tmp_path):
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    texts = read(tmp_path, "a.jsonl", lines(short_chats(3000)), None, tmp_path)
    assert texts == [f"<user>Is {number} odd?<assistant>Maybe." for number in range(3000)]


SHORT_CHATS = {
    "a.jsonl": lines,
    "a.json": lambda rows: json.dumps({"data": rows}),
    "a.csv": lambda rows: table([{"messages": json.dumps(row["messages"])} for row in rows]),
    "a.parquet": parquet,
}


@pytest.mark.parametrize("name", SHORT_CHATS)
def test_reading_short_records_takes_bounded_memory(name, tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "MOST_CHARACTERS", 1 << 20)
    monkeypatch.setattr(documents, "MOST_PARSED_BYTES", 1 << 19)
    content = SHORT_CHATS[name](short_chats(10_000))
    read(tmp_path, name, content)  # so that imports do not count
    tracemalloc.start()
    try:
        texts = read_documents(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 12 << 20
    finally:
        tracemalloc.stop()
    assert len(texts) > 200 and texts[-1] == f"Is {len(texts) - 1} odd?\n\nMaybe."


def test_an_ambiguous_column_must_be_named(tmp_path):
    rows = [{"id": "a1", "title": "A title", "body": text} for text in TEXTS]
    with pytest.raises(InputError, match=r"'title', 'body'; .* --text-column"):
        read(tmp_path, "a.csv", table(rows))
    assert read_documents(tmp_path / "a.csv", "body") == TEXTS
    with pytest.raises(UsageError, match="no column 'content'; it has 'id', 'title', 'body'"):
        read_documents(tmp_path / "a.csv", "content")


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "wrapped.json", "a.csv", "a.txt.gz"])
def test_only_the_start_of_a_huge_file_is_read(name, tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "MOST_CHARACTERS", 1000)
    rows = ROWS * 2000
    forms = {"a.jsonl": lines(rows).decode(), "a.csv": table(rows), "wrapped.json": json.dumps({"data": rows})}
    text = forms.get(name, json.dumps(rows, indent=1))
    content = text.encode() + b"\xff\xff"  # reading that far would fail
    found = read(tmp_path, name, gzip.compress(content) if name.endswith(".gz") else content)
    assert 200 < sum(map(len, found)) <= 1000 and (name == "a.txt.gz" or set(found) == set(TEXTS))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", lines(ROWS) + b"{oops}\n", "line 4: this is not JSON"),
        ("a.json", json.dumps(ROWS)[:-1], "cut short"),
        ("a.txt.gz", gzip.compress(b"some text")[:-9], "cannot read"),
        ("a.parquet", b"PAR1", "as Parquet"),
        ("a.csv", "id,text\n1,one, two\n", "line 2: there are 3 cells"),
        ("a.pdf", b"%PDF", "cannot tell what"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_a_broken_file_is_refused_with_its_cause(name, content, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, name, content)
