"""The manual against the code."""

import dataclasses
import re
import shutil
from pathlib import Path

import pytest

import onnx_qmoe
from onnx_qmoe.options import OPTIONS, flag
from onnx_qmoe.targets import TARGETS
from onnx_qmoe.targets.formats import FORMATS, block_name

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "fixtures" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def test_the_table_of_formats_is_the_codes():
    for chosen in FORMATS.values():
        for zeros in (False, True):
            cells = [", ".join(map(block_name, target.blocks(chosen, zeros))) or "-" for target in TARGETS.values()]
            row = f"| `{chosen.name}`{' with zero points' * zeros} | {' | '.join(cells)} |"
            assert (row in page("formats.md")) == (set(cells) != {"-"}), row


def test_every_flag_and_report_key_is_described():
    assert [name for name in OPTIONS if f"| `{flag(name)}" not in page("cli.md")] == []
    keys = [field.name for field in dataclasses.fields(onnx_qmoe.Report)]
    assert [key for key in keys if f"`{key}`" not in page("validation.md")] == []


def test_the_python_examples_run(export, tmp_path, monkeypatch):
    shutil.copytree(export("mixtral-mobius-fp32").parent, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    for example in re.findall(r"```python\n(.*?)```", page("python.md"), re.DOTALL):
        exec(example, {})
    assert Path("int8/model.onnx").exists() and Path("passed.onnx").exists()


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.relative_to(ROOT).as_posix())
def test_links_lead_somewhere(path):
    for file, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", path.read_text(encoding="utf-8")):
        target = path.parent / file if file else path
        headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
