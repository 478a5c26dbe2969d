"""The shipped recipes, and our pass among Olive's own. Run by `make test-heavy`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from helpers import cli, find_nodes

import onnx_qmoe

pytestmark = pytest.mark.heavy
EXAMPLES = Path(__file__).parents[1] / "examples"
OURS = {"type": "OnnxQMoERewrite"}
K_QUANT = {"type": "OnnxKQuantQuantization", "block_size": 32, "save_as_external_data": True}
NF4 = {"type": "OnnxBnb4Quantization", "precision": "nf4", "save_as_external_data": True}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A checkpoint, and its export as mobius and a careful user make it."""
    import mobius
    from checkpoints import write_checkpoint
    from mobius.integrations.ort_genai import write_ort_genai_config

    root = tmp_path_factory.mktemp("olive")
    checkpoint = str(write_checkpoint("qwen3_moe", root / "checkpoint", num_hidden_layers=2))
    package = mobius.build(checkpoint, dtype="f32")
    package.save(root / "export", progress_bar=False)
    write_ort_genai_config(package, root / "export", local_config_dir=checkpoint)
    (root / "olive_config.json").write_text(cli("olive-config").stdout)
    return root


@pytest.fixture
def recipe(made, tmp_path, monkeypatch):
    shutil.copytree(made, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CI", "1")  # no telemetry
    return json.loads((EXAMPLES / "olive_recipe.json").read_text())


def run(recipe, *passes):
    import olive

    if passes:
        recipe["passes"] = {f"step{index}": dict(each) for index, each in enumerate(passes)}
    olive.run(recipe, package_config="olive_config.json")
    return onnx.load("olive-output/model.onnx")


def answer():
    return subprocess.check_output([sys.executable, EXAMPLES / "generate.py", "olive-output", "Hello"], text=True)


@pytest.mark.integration
def test_the_shipped_recipe_gives_a_folder_that_answers(recipe):
    for name in ("notes.txt", "tokenizer.notes.txt", "USE_POLICY.md", "additional_chat_templates/tools.jinja"):
        Path("export", name).parent.mkdir(exist_ok=True)
        Path("export", name).write_text("mine")
    before = Path("export/genai_config.json").read_bytes()
    model = run(recipe)
    assert len(find_nodes(model, "QMoE")) == 2 and find_nodes(model, "MatMulNBits")
    assert answer().strip()
    assert Path("export/genai_config.json").read_bytes() == before and not list(Path("olive-output").glob("*notes.txt"))
    assert (
        Path("olive-output/USE_POLICY.md").exists()
        and Path("olive-output/additional_chat_templates/tools.jinja").exists()
    )
    files = [file for file in Path("olive-output").rglob("*") if file.is_file()]
    assert [file.name for file in files if bytes(Path.cwd()) in file.read_bytes()] == ["model_config.json"]


def test_the_config_follows_a_model_that_olive_renames(recipe):
    Path("export/model.onnx").rename("export/decoder.onnx")
    config = Path("export/genai_config.json")
    config.write_text(config.read_text().replace("model.onnx", "decoder.onnx"))
    recipe["input_model"]["model_path"] = "export/decoder.onnx"
    run(recipe, OURS)
    assert answer().strip()


def test_the_second_recipe_starts_from_a_hugging_face_model(recipe):
    recipe = json.loads((EXAMPLES / "olive_from_hugging_face.json").read_text())
    recipe["input_model"]["model_path"] = "checkpoint"
    assert len(find_nodes(run(recipe), "QMoE")) == 2
    assert answer().strip() and Path("olive-output/README.md").exists()


@pytest.mark.parametrize("start", ["checkpoint", "export"])
def test_a_folder_of_several_models_keeps_its_layout(start, recipe):
    import olive
    from checkpoints import write_checkpoint

    recipe["passes"] = {"experts": dict(OURS)}
    recipe["input_model"] = {"type": "HfModel", "model_path": str(write_checkpoint("qwen3_5_moe", Path("vision")))}
    if start == "export":  # as Olive's MobiusBuilder gives it
        onnx_qmoe.convert("vision", "unused", keep_export=(root := Path("parts").resolve()), no_validate=True)
        parts = [path.parent for path in root.glob("*/model.onnx")]
        own = {"type": "ONNXModel", "onnx_file_name": "model.onnx", "model_attributes": {"additional_files": []}}
        recipe["input_model"] = {
            "type": "CompositeModel",
            "model_path": str(root),
            "model_components": [own | {"model_path": str(part)} for part in parts],
            "model_component_names": [part.name for part in parts],
            "model_attributes": {"no_flatten": True, "additional_files": [str(file) for file in root.glob("*.*")]},
        }
    olive.run(recipe, package_config="olive_config.json")
    assert find_nodes(onnx.load("olive-output/decoder/model.onnx"), "QMoE") and answer().strip()


@pytest.mark.parametrize(
    ("passes", "operator"),
    [((OURS, K_QUANT), "MatMulNBits"), ((K_QUANT, OURS), "MatMulNBits"), ((OURS, NF4), "MatMulBnb4")],
    ids=["then k-quant", "after k-quant", "then NF4"],
)
def test_our_pass_composes(passes, operator, recipe):
    if passes[0] is not OURS:  # Olive's own passes carry only the files that are listed
        files = [str(file.resolve()) for file in Path("export").iterdir() if ".onnx" not in file.name]
        recipe["input_model"]["model_attributes"] = {"additional_files": files}
    model = run(recipe, *passes)
    assert len(find_nodes(model, "QMoE")) == 2 and 9 <= len(find_nodes(model, operator)) <= 11
    assert onnx_qmoe.evaluate("export", "olive-output").models[0].kl < 0.1
    assert answer().strip()


def test_nf4_experts_are_refused_with_the_order(recipe):
    with pytest.raises(ValueError, match=r"NF4.*OnnxQMoERewrite.* first, and OnnxBnb4Quantization after"):
        run(recipe, NF4, OURS)
