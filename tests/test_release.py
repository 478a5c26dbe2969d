"""What the release at commit 7c588f2 promised, against fixtures/release, which that commit wrote."""

import dataclasses
import inspect
import json
import shutil
import typing
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import cli, errors_by_token

import onnx_qmoe
from onnx_qmoe.cli.main import cli as commands
from onnx_qmoe.cli.olive_config import PASS_ENTRY
from onnx_qmoe.options import OPTIONS

RELEASE = Path(__file__).parents[1] / "fixtures" / "release"
INTERFACE = json.loads((RELEASE / "interface.json").read_text())
TARGETS = ("cuda", "portable", "cpu")
FEEDS = {"x": np.random.default_rng(0).standard_normal((2, 5, 64)).astype(np.float16)}


def test_public_names_and_exit_statuses():
    assert set(INTERFACE["names"]) <= set(onnx_qmoe.__all__)
    assert {name: getattr(onnx_qmoe, name).exit_status for name in INTERFACE["errors"]} == INTERFACE["errors"]


@pytest.mark.parametrize("name", INTERFACE["functions"])
def test_functions_keep_their_arguments_and_need_no_new_one(name):
    now = {
        each.name: [each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(getattr(onnx_qmoe, name)).parameters.values()
    }
    released = INTERFACE["functions"][name]
    assert [item for item in now.items() if item[0] in released] == list(released.items())
    assert all(kind == "KEYWORD_ONLY" and default for key, (kind, default) in now.items() if key not in released)


def test_options_keep_their_defaults():
    assert (
        json.loads(json.dumps({name: OPTIONS[name].default for name in INTERFACE["options"]})) == INTERFACE["options"]
    )


@pytest.mark.parametrize("command", INTERFACE["commands"])
def test_flags_keep_their_names_choices_and_defaults(command):
    now = {parameter.opts[0]: parameter for parameter in commands.commands[command].params}
    for name, released in INTERFACE["commands"][command].items():
        flag = now.pop(name)
        assert set(released["names"]) <= set(flag.opts) and released["repeats"] == flag.multiple
        assert set(released["choices"]) <= set(getattr(flag.type, "choices", ()))
        assert released["default"] == (flag.default if isinstance(flag.default, (str, bool)) else None)
    assert not any(flag.required for flag in now.values())


def records_in(annotation, found):
    if dataclasses.is_dataclass(annotation) and annotation.__name__ not in found:
        found[annotation.__name__] = [field.name for field in dataclasses.fields(annotation)]
        parts = typing.get_type_hints(annotation).values()
    else:
        parts = typing.get_args(annotation)
    for part in parts:
        records_in(part, found)
    return found


def test_records_keep_their_fields_in_order():
    now = records_in(onnx_qmoe.Report | onnx_qmoe.Progress | onnx_qmoe.Quantized, {})
    assert {name: now[name][: len(fields)] for name, fields in INTERFACE["fields"].items()} == INTERFACE["fields"]


def test_a_released_command_line_writes_the_released_keys(tmp_path):
    flags = "--target cpu --device cpu --format int8 --block-size 64 --method rtn --dense int8 --allow-partial -q"
    result = cli("rewrite", RELEASE / "float.onnx", "-o", "m.onnx", "--report", "r.json", *flags.split(), cwd=tmp_path)
    assert result.returncode == 0
    report, fields = json.loads((tmp_path / "r.json").read_text()), INTERFACE["fields"]
    assert report["report_version"] == 1 and set(fields["Report"]) <= set(report)
    assert set(fields["Layer"]) <= set(report["layers"][0]) and set(fields["Validation"]) <= set(report["validation"])
    assert set(options_in(RELEASE / "cpu.onnx")) <= set(report["options"])


def options_in(path):
    return json.loads(next(each.value for each in onnx.load(path).metadata_props if each.key == "onnx_qmoe"))["options"]


@pytest.mark.parametrize("target", TARGETS)
def test_a_released_model_validates(target):
    assert onnx_qmoe.validate(RELEASE / "float.onnx", RELEASE / f"{target}.onnx").validation.verdict == "passed"


@pytest.mark.parametrize("source", TARGETS)
@pytest.mark.parametrize("target", TARGETS)
def test_a_released_model_repacks(source, target, run, out):
    assert onnx_qmoe.repack(RELEASE / f"{source}.onnx", out, target=target).validation.verdict == "passed"
    assert options_in(out).items() >= (options_in(RELEASE / f"{source}.onnx") | {"target": target}).items()
    assert onnx_qmoe.validate(RELEASE / "float.onnx", out).validation.verdict == "passed"
    if target != "cuda":
        assert errors_by_token(*(run(path, FEEDS)["y"] for path in (out, RELEASE / "portable.onnx"))).max() < 0.05


def test_the_olive_entry_keeps_its_module_and_providers():
    for key, released in INTERFACE["olive"].items():
        assert PASS_ENTRY[key] == released if isinstance(released, str) else set(released) <= set(PASS_ENTRY[key])


@pytest.mark.heavy
def test_a_stored_olive_config_runs(tmp_path, monkeypatch):
    import olive

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CI", "1")  # no telemetry
    Path("export").mkdir()
    shutil.copyfile(RELEASE / "float.onnx", "export/model.onnx")
    package = json.loads(cli("olive-config").stdout)
    package["passes"]["OnnxQMoERewrite"] = INTERFACE["olive"]
    recipe = json.loads((RELEASE / "olive_recipe.json").read_text())
    stored = {name: default for name, default in INTERFACE["options"].items() if name != "force"}
    recipe["passes"]["experts"] |= stored | {"onnx_qmoe_version": "0.1.0"}
    olive.run(recipe, package_config=package)
    assert "QMoE" in {node.op_type for node in onnx.load("olive-output/model.onnx").graph.node}
