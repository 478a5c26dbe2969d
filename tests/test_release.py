"""What each release promised, against what it wrote into fixtures/release."""

import dataclasses
import inspect
import json
import shutil
import typing
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import cli, errors_by_token, snapshot

import onnx_qmoe
from onnx_qmoe.cli.main import cli as commands
from onnx_qmoe.cli.olive_config import PASS_ENTRY
from onnx_qmoe.options import OPTIONS

FIRST = Path(__file__).parents[1] / "fixtures" / "release"
V0_1 = FIRST / "0.1.0"
FLOAT = FIRST / "float.onnx"
INTERFACES = {folder.name: json.loads((folder / "interface.json").read_text()) for folder in (FIRST, V0_1)}
MODELS = [path for folder in (FIRST, V0_1) for path in sorted(folder.glob("*.onnx")) if path != FLOAT]
FEEDS = {"x": np.random.default_rng(0).standard_normal((2, 5, 64)).astype(np.float16)}


@pytest.fixture(params=INTERFACES)
def interface(request):
    return INTERFACES[request.param]


def name_of(path):
    return path.relative_to(FIRST).as_posix()


def test_public_names_and_exit_statuses(interface):
    assert set(interface["names"]) <= set(onnx_qmoe.__all__)
    assert {name: getattr(onnx_qmoe, name).exit_status for name in interface["errors"]} == interface["errors"]


def test_functions_keep_their_arguments_and_need_no_new_one(interface):
    for name, released in interface["functions"].items():
        now = {
            each.name: [each.kind.name, None if each.default is each.empty else repr(each.default)]
            for each in inspect.signature(getattr(onnx_qmoe, name)).parameters.values()
        }
        assert [item for item in now.items() if item[0] in released] == list(released.items())
        assert all(kind == "KEYWORD_ONLY" and default for key, (kind, default) in now.items() if key not in released)


def test_options_keep_their_defaults(interface):
    now = {name: OPTIONS[name].default for name in interface["options"]}
    assert json.loads(json.dumps(now)) == interface["options"]


def test_flags_keep_their_names_choices_and_defaults(interface):
    for command, flags in interface["commands"].items():
        now = {parameter.opts[0]: parameter for parameter in commands.commands[command].params}
        for name, released in flags.items():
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


def test_records_keep_their_fields_in_order(interface):
    now = records_in(onnx_qmoe.Report | onnx_qmoe.Progress | onnx_qmoe.Quantized | onnx_qmoe.Evaluation, {})
    assert {name: now[name][: len(fields)] for name, fields in interface["fields"].items()} == interface["fields"]


def keys_in(content, path=""):
    """Each key at any depth, with the type of its value unless that is null."""
    if isinstance(content, list):
        return set().union(*(keys_in(item, path) for item in content))
    if isinstance(content, dict):
        return set().union(*(keys_in(item, f"{path}/{key}") | {f"{path}/{key}"} for key, item in content.items()))
    return set() if content is None else {f"{path}: {type(content).__name__}"}


def test_released_command_lines_replace_their_outputs_and_write_the_released_keys(tmp_path):
    shutil.copytree(V0_1, tmp_path, dirs_exist_ok=True)
    flags = "--target cpu --device cpu --dense auto --allow-partial --force -q"
    assert (
        cli("rewrite", "export", "-o", "folder", "--report", "rewrite.json", *flags.split(), cwd=tmp_path).returncode
        == 0
    )
    onnx_qmoe.evaluate(tmp_path / "export", V0_1 / "folder", report=tmp_path / "eval.json")
    for name in ("rewrite.json", "eval.json"):
        now, released = (json.loads((folder / name).read_text()) for folder in (tmp_path, V0_1))
        assert now["report_version"] == 1 and now["seconds"] != released["seconds"]
        assert keys_in(released) - keys_in(now) == set()
    assert snapshot(tmp_path / "folder").keys() == snapshot(V0_1 / "folder").keys()


def test_a_released_folder_validates_and_a_released_page_is_known_as_ours(tmp_path):
    page = Path(shutil.copy(V0_1 / "validate.html", tmp_path))
    assert onnx_qmoe.validate(V0_1 / "export", V0_1 / "folder", report=page).validation.verdict == "passed"
    assert page.read_bytes() != (V0_1 / "validate.html").read_bytes()


def options_in(path):
    return json.loads(next(each.value for each in onnx.load(path).metadata_props if each.key == "onnx_qmoe"))["options"]


@pytest.mark.parametrize("model", MODELS, ids=name_of)
def test_a_released_model_validates(model):
    assert onnx_qmoe.validate(FLOAT, model).validation.verdict == "passed"


@pytest.mark.parametrize("model", MODELS, ids=name_of)
@pytest.mark.parametrize("target", ["cuda", "portable", "cpu"])
def test_a_released_model_repacks(model, target, run, out):
    assert onnx_qmoe.repack(model, out, target=target).validation.verdict == "passed"
    assert options_in(out).items() >= (options_in(model) | {"target": target}).items()
    assert onnx_qmoe.validate(FLOAT, out).validation.verdict == "passed"
    if target != "cuda":
        same_codes = model.with_name("portable-int8.onnx" if "int8" in model.name else "portable.onnx")
        assert errors_by_token(*(run(path, FEEDS)["y"] for path in (out, same_codes))).max() < 0.05


def test_the_olive_entry_keeps_its_module_and_providers(interface):
    for key, released in interface["olive"].items():
        assert PASS_ENTRY[key] == released if isinstance(released, str) else set(released) <= set(PASS_ENTRY[key])


@pytest.mark.heavy
def test_a_stored_olive_config_runs(interface, tmp_path, monkeypatch):
    import olive

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CI", "1")  # no telemetry
    Path("export").mkdir()
    shutil.copyfile(FLOAT, "export/model.onnx")
    package = json.loads(cli("olive-config").stdout)
    package["passes"]["OnnxQMoERewrite"] = interface["olive"]
    recipe = json.loads((FIRST / "olive_recipe.json").read_text())
    stored = {name: default for name, default in interface["options"].items() if name != "force"}
    recipe["passes"]["experts"] |= stored | {"onnx_qmoe_version": "0.1.0"}
    olive.run(recipe, package_config=package)
    assert "QMoE" in {node.op_type for node in onnx.load("olive-output/model.onnx").graph.node}
