import bz2
import gzip
import tracemalloc

import pytest

from onnx_qmoe import InputError
from onnx_qmoe.datasets.decoding import read_start

WESTERN = "Le café était déjà fermé, à côté de l\u2019hôtel.\nIt cost £5 \u2013 “too much”."


def read(tmp_path, data, name="a.txt", limit=1 << 20):
    (tmp_path / name).write_bytes(data)
    return read_start(tmp_path / name, limit)


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be", "cp1252"]
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(encoding, line_end, tmp_path):
    assert read(tmp_path, WESTERN.replace("\n", line_end).encode(encoding)) == (WESTERN, False)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Река поднялась ночью, и поля были под водой", "cp1251"),
        ("川は一晩で増水し、朝には畑が水に浸かっていた。", "cp932"),
        ("Zwölf", "latin-1"),
        ("The river rose.\n" * 20_000 + WESTERN, "cp1252"),
        ("The river rose.\n" * 20_000 + "你好", "utf-8"),
        ('<meta charset="iso-8859-1"> café 你好', "utf-8"),
        ("\x1b[1mok\x1b[0m +AGE- ~{abcd~}", "utf-8"),
        ("%PDF- is how such a file starts", "utf-8"),
        ("cut \ud83d here", "utf-16"),
    ],
    ids=range(9),
)
def test_text_that_could_pass_for_another_encoding(text, encoding, tmp_path):
    assert read(tmp_path, text.encode(encoding, "surrogatepass")).text == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
@pytest.mark.parametrize("limit", [100, 101, 102])
def test_the_limit_counts_characters(encoding, limit, tmp_path):
    text = "a你🙂" * 500
    assert read(tmp_path, bz2.compress(text.encode(encoding)), "a.txt.bz2", limit) == (text[:limit], True)


def test_a_bomb_is_not_unpacked(tmp_path):
    read(tmp_path, b"imports")
    bomb = gzip.compress(b"word " * 200_000) * 1000
    tracemalloc.start()
    try:
        assert read(tmp_path, bomb, "a.gz", 1000) == ("word " * 200, True)
        assert tracemalloc.get_traced_memory()[1] < 50 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (WESTERN.encode() + b"\nna\xefve", "line 3: this is not UTF-8"),
        (b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "not UTF-8 text"),
    ],
    ids=["mixed", "binary"],
)
def test_what_would_be_garbled_is_refused(data, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, data)
