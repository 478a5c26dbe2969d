import json
import shlex

import pytest
from genai_folder import write_folder
from helpers import cli

import onnx_qmoe
from onnx_qmoe.genai.card import Origin, Published, render_card
from onnx_qmoe.genai.config import GenaiConfig
from onnx_qmoe.report.records import Generation


@pytest.fixture
def folder(export, tmp_path):
    return write_folder(export("mixtral-mobius-fp32"), tmp_path / "secret")


def rewrite(folder, **options):
    return onnx_qmoe.rewrite(folder, folder.with_name("out"), **{"no_validate": True, "force": True} | options)


def card_of(folder):
    return folder.with_name("out") / "README.md"


def test_the_card_has_the_figures_and_a_command_that_makes_the_same_model(folder):
    (folder / "config.json").write_text(json.dumps({"_name_or_path": "owner/model"}))
    report = rewrite(folder, no_validate=False, format="int8", layer_format="0=int4", dense="int4")
    card = card_of(folder).read_text()
    assert card.startswith("---\nbase_model: owner/model\nbase_model_relation: quantized\n")
    assert f"| {report.validation.outputs[0].kl:.3g} |" in card and "secret" not in card
    assert any("lacks the license" in note for note in report.notes)
    command = next(line for line in card.splitlines() if line.startswith("    onnx-qmoe"))
    places = {"EXPORT": folder, "FOLDER": folder.with_name("again")}
    assert cli(*(places.get(word, word) for word in shlex.split(command)[1:]), "--no-validate").returncode == 0
    data = [folder.with_name(name).joinpath("model.onnx.data").read_bytes() for name in ("out", "again")]
    assert data[0] == data[1]


@pytest.mark.parametrize("name", ["/home/me/run", "./run", "secret/run", "C:\\run", "a/b\nlicense: mit"])
def test_a_path_is_no_base_model(name, folder):
    (folder / "config.json").write_text(json.dumps({"_name_or_path": name}))
    rewrite(folder)
    assert "/run" not in card_of(folder).read_text() and "a/b" not in card_of(folder).read_text()


def test_text_from_the_model_stays_text(folder):
    report = rewrite(folder, no_validate=False)
    attack = "```\n<script>alert(1)</script>\x1b[2J\n# Heading"
    report.generation = Generation("agrees", None, "cpu", "0.18", "Hello", attack, [1], 1)
    front_matter = {"license": "no", "license_name": "x\nevil: 1", "license_link": "javascript:alert(1)"}
    card = render_card(
        report, Origin(Published("owner/model"), front_matter), {"exclude": [attack]}, GenaiConfig(folder)
    )
    assert [line[:4] for line in card.splitlines() if "script" in line] == ["    "] * 2
    assert 'license: "no"\nlibrary_name' in card and "\x1b" not in card


def test_the_users_readme_is_never_replaced(folder):
    rewrite(folder)
    rewrite(folder, format="int8")
    assert "int8" in card_of(folder).read_text()

    card_of(folder).write_text(edited := f"{card_of(folder).read_text()}My own words.\n")
    assert any("README.md is your own" in note for note in rewrite(folder).notes)
    (folder / "README.md").write_text("first")
    rewrite(folder)
    assert card_of(folder).read_text() == edited

    card_of(folder).unlink()
    rewrite(folder)
    (folder / "README.md").write_text("second")
    rewrite(folder)  # the copy was untouched, so it follows its original
    assert card_of(folder).read_text() == "second"
