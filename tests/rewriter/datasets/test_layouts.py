"""Tables and JSON as people and their tools lay them out."""

import csv
import io
import json

import pyarrow
import pytest

from onnx_qmoe import InputError
from onnx_qmoe.datasets import documents
from onnx_qmoe.datasets.documents import read_documents

TEXTS = [f"On day {day}, the river rose, and the fields were under water." for day in range(12)]


def read(tmp_path, name, content, *arguments):
    if not isinstance(content, str):
        content = json.dumps(content)
    (tmp_path / name).write_bytes(content.encode())
    return read_documents(tmp_path / name, *arguments)


def table(header, row, delimiter=","):
    """In `row`, N stands for the row's number and T for its text."""
    file = io.StringIO()
    rows = [[{"N": n, "T": text}.get(cell, cell) for cell in row.split(",")] for n, text in enumerate(TEXTS)]
    csv.writer(file, delimiter=delimiter).writerows([header.split(","), *rows])
    return file.getvalue()


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("title", ["", "My export\r\n\r\n", "Messages\r\n", "Exported by Ann, on 3 May 2024.\r\n"])
@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("id,type,content", "N,text,T"),
        ("type,body", "text,T"),
        ("from,body", "Ann Lee,T"),
        ("role,content", "user,T"),
        (",text", "N,T"),
        ("Sent at,Mood,Message", "3 May 2024,very good,T"),
    ],
)
def test_tables_under_titles(header, row, title, delimiter, tmp_path):
    assert read(tmp_path, "a.csv", title + table(header, row, delimiter)) == TEXTS


TABLES = {
    "unusual name": table("id,type,abstract", "N,text,T"),
    "unusual name under a title": "My export;;\n;;\n" + table("id,type,abstract", "N,text,T", ";"),
    "flat role": table("role,bio", "site engineer,T"),
    "no header": table("", "N,text,T").removeprefix('""'),
    "numbered columns": table(",0", "N,T"),
    "a remark among numbers": table("score,abstract", "N,T").replace("\n3,", "\nsee note,"),
    "separator hint": "sep=;\n" + table("id,text", "N,T", ";"),
    "doubled line ends": table("id,text", "N,T").replace("\r\n", "\r\r\n"),
    "spaces after commas": table("id, text", "N,T").replace(',"', ', "'),
    "one column without quotes": "\n".join(["text", *TEXTS]),
    "one unusual column without quotes": "\n".join(["abstract", *TEXTS]),
    "one column without a header": "\n".join(TEXTS),
    "a row that ends early": table("id,text", "N,T") + "a12\r\n",
    "one column under a title with a comma": "Export, May 2024\n" + table("text", "T"),
    "one unusual column under a title": "My export\n\n" + table("abstract", "T"),
    "a title as wide as the table": "Exported by,Ann\n\n" + table("id,abstract", "N,T"),
    "a title with a comma": "Export, May 2024\n" + table("id,abstract", "N,T"),
    "joined": table("id,text", "N,T").replace("\n5,", "\n\ufeffid,text\r\n5,"),
}


@pytest.mark.parametrize("name", TABLES)
def test_other_tables(name, tmp_path):
    assert read(tmp_path, "a.csv", TABLES[name]) == TEXTS


def test_a_long_name_can_be_asked_for(tmp_path):
    question = "What did you think of the trip?"
    assert read(tmp_path, "a.csv", table(f"id,{question},text", "N,T,no no", ";"), question) == TEXTS


ROWS = [{"id": number, "type": "text", "abstract": text} for number, text in enumerate(TEXTS)]
GRID = [list(row.values()) for row in ROWS]
LAYOUTS = {
    "columns": {name: {row["id"]: row[name] for row in ROWS} for name in ROWS[0]},
    "columns with labels": {name: {f"r{row['id']}": row[name] for row in ROWS} for name in ROWS[0]},
    "one column": {"text": dict(enumerate(TEXTS))},
    "one unnamed column": {"0": dict(enumerate(TEXTS))},
    "index": dict(enumerate(ROWS)),
    "split": {"columns": list(ROWS[0]), "index": list(range(12)), "data": GRID},
    "table": {"schema": {"fields": [{"name": name} for name in ROWS[0]]}, "data": ROWS},
    "values": GRID,
    "values under a header": [["id", "type", "content"], *GRID],
    "series": dict(enumerate(TEXTS)),
    "split series": {"name": None, "index": list(range(12)), "data": TEXTS},
    "lists": {"id": list(range(12)), "text": TEXTS},
    "wrapped strings": {"version": None, "data": TEXTS},
    "wrapped twice": {"message": "All is well", "result": {"count": 12, "items": ROWS}},
    "splits": {"train": ROWS[:9], "test": ROWS[9:]},
    "nested rows": {"features": [{"name": "text"}], "rows": [{"row_idx": 1, "row": {"text": t}} for t in TEXTS]},
    "joined arrays": json.dumps(ROWS[:5]) + "\n" + json.dumps(ROWS[5:]),
    "not a number": [{"text": float("nan")}, *({"text": text} for text in TEXTS)],
    "tags": [{"tags": ["bad weather", "rivers"], "abstract": text} for text in TEXTS],
    "flat role": [{"role": "site engineer", "bio": text} for text in TEXTS],
    "one role": [{"role": "user", "content": [{"type": "text", "text": text}]} for text in TEXTS],
    "mail": [{"from": "Ann Lee", "to": "Bob Roy", "body": text} for text in TEXTS],
    "a count of messages": [{"messages": 3, "body": text} for text in TEXTS],
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_json_layouts(name, tmp_path):
    assert read(tmp_path, "a.json", LAYOUTS[name]) == TEXTS


def test_a_single_record_is_not_taken_for_its_list(tmp_path):
    assert read(tmp_path, "a.json", {"abstract": TEXTS[0], "tags": ["rain", "rivers"]}) == TEXTS[:1]


@pytest.mark.parametrize("name", ["one column", "index", "split", "table", "values", "series", "lists"])
@pytest.mark.parametrize("limit", [500, 523, 547])
def test_a_layout_that_the_limit_cuts_gives_its_whole_texts(name, limit, tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "MOST_CHARACTERS", limit)
    found = read(tmp_path, "a.json", LAYOUTS[name])
    assert len(found) > 2 and found == TEXTS[: len(found)]


def test_columns_beyond_the_limit_are_not_passed_over(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "MOST_CHARACTERS", 500)
    with pytest.raises(InputError, match="stored by column, and too large to read past 'title'"):
        read(tmp_path, "a.json", {"title": dict(enumerate(TEXTS)), "text": dict(enumerate(TEXTS))})


def test_a_saved_hugging_face_data_set(tmp_path):
    rows = pyarrow.Table.from_pylist([row | {"image": {"bytes": b"\xff", "path": "a cat.png"}} for row in ROWS])
    with pyarrow.ipc.new_stream(tmp_path / "data-00000-of-00001.arrow", rows.schema) as writer:
        writer.write_table(rows)
    for name in ("dataset_info.json", "state.json", "README.md"):
        (tmp_path / name).write_text('{"description": "About these data"}')
    assert read_documents(tmp_path) == TEXTS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (
            table("id,question,answer", "N,T,T"),
            "'id', 'question', 'answer', and the text may be in 'question', 'answer'",
        ),
        (table("text,content", "yes,T"), "may be in 'text', 'content'"),
        (table("text,Text", "T,T"), "may be in 'text.0', 'text.1'"),
        (table("id,type", "N,text"), "'id', 'type', and none has prose"),
        (table("from", "Ann Lee"), "'from', and none has prose"),
        ("My export\n" + table("", "N,T").removeprefix('""'), "line 1: one name stands over several columns"),
        ('id\ttext\n1\t"Stop, he said\n2\tand so on\n', "line 2: a cell starts with a quote"),
    ],
    ids=range(7),
)
def test_an_ambiguous_table_is_refused_with_its_cause(content, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, "a.csv", content)
