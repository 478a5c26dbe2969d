import json
import shutil

import onnx
import pytest
from helpers import find_nodes, posix_only, save, snapshot
from synthetic import Spec, make_model, write_model

import onnx_qmoe


@pytest.fixture
def folder(export, tmp_path):
    root = tmp_path / "model"
    write_model(Spec(), root / "decoder" / "model.onnx")
    save(
        make_model(Spec("fused-moe")),
        root / "onnx" / "draft.onnx",
        save_as_external_data=True,
        location="draft.onnx_data",
    )
    save(
        onnx.load(export("llama-optimum-fp32")),
        root / "vision" / "model.onnx",
        save_as_external_data=True,
        location="model.onnx.data",
    )
    shutil.copyfile(export("gptoss-genai_cpu-fp32").with_name("genai_config.json"), root / "genai_config.json")
    for name in (
        "tokenizer.json",
        "chat_template.jinja",
        ".gitattributes",
        "model.safetensors",
        "old.onnx.data",
        ".cache/lock",
    ):
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(name)
    return root


def test_moe_models_are_rewritten_and_the_rest_is_carried_over(folder):
    report = onnx_qmoe.rewrite(folder, target="cpu")
    before, after = snapshot(folder), snapshot(output := folder.with_name("model-qmoe"))
    carried = [
        ".gitattributes",
        "chat_template.jinja",
        "genai_config.json",
        "tokenizer.json",
        "vision/model.onnx",
        "vision/model.onnx.data",
    ]
    written = ["decoder/model.onnx", "decoder/model.onnx.data", "onnx/draft.onnx", "onnx/draft.onnx.data"]
    files = {path.as_posix(): content for path, content in after.items() if content}
    assert sorted(files) == sorted(carried + written)
    assert all(content == before[path] for path, content in after.items() if path.as_posix() in carried)
    assert all(find_nodes(onnx.load(output / name), "QMoE") for name in written[::2])
    assert [part.validation.verdict for part in report.models] == ["passed", "passed"]
    assert report.bytes_after == sum(map(len, files.values()))
    assert len([note for note in report.notes if "was not copied" in note]) == 2
    assert not any("genai_config.json" in note for note in report.notes)
    assert len(onnx_qmoe.inspect(folder).models) == 2


def test_a_provider_that_the_target_cannot_serve_is_warned_of(folder):
    assert any(
        "selects the cpu provider" in note for note in onnx_qmoe.rewrite(folder, target="cuda", no_validate=True).notes
    )
    config = json.loads((folder / "genai_config.json").read_text())
    config["model"]["decoder"]["session_options"]["provider_options"] = [{"cuda": {}}]
    (folder / "genai_config.json").write_text(json.dumps(config))
    assert not any(
        "provider" in note for note in onnx_qmoe.rewrite(folder, target="cuda", no_validate=True, force=True).notes
    )


@pytest.mark.parametrize("spelling", ["webgpu", "WebGPU", "WebGpuExecutionProvider"])
def test_a_folder_for_webgpu_is_sent_to_that_target(spelling, folder):
    config = json.loads((folder / "genai_config.json").read_text())
    config["model"]["decoder"]["session_options"]["provider_options"] = [{spelling: {}}]
    (folder / "genai_config.json").write_text(json.dumps(config))
    for target in ("portable", "webgpu"):
        notes = onnx_qmoe.rewrite(folder, target=target, no_validate=True, force=True).notes
        warnings = [note for note in notes if "genai_config.json" in note]
        assert ["use --target webgpu" in warning for warning in warnings] == [True] * (target == "portable")


def test_one_refused_model_stops_the_folder_unless_partial(folder):
    save(make_model(Spec(router="signed")), folder / "odd.onnx")
    with pytest.raises(onnx_qmoe.RefusedError, match=r"odd\.onnx"):
        onnx_qmoe.rewrite(folder)
    assert not folder.with_name("model-qmoe").exists()
    onnx_qmoe.rewrite(folder, allow_partial=True, no_validate=True)
    assert (folder.with_name("model-qmoe") / "odd.onnx").read_bytes() == (folder / "odd.onnx").read_bytes()


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("model", "never overwritten"),
        (".", "never overwritten"),
        ("model/out", "inside the input"),
        ("letters", "even --force keeps it"),
    ],
)
def test_force_never_replaces_the_input_or_a_folder_that_is_no_model(output, cause, folder):
    (folder.parent / "letters").mkdir()
    (folder.parent / "letters" / "to-keep.txt").write_text("Dear all")
    before = snapshot(folder.parent)
    with pytest.raises(onnx_qmoe.OutputError, match=cause):
        onnx_qmoe.rewrite(folder, folder.parent / output, force=True)
    assert snapshot(folder.parent) == before


@posix_only
def test_a_link_out_of_the_folder_is_not_followed(folder):
    (secret := folder.parent / "secret.txt").write_text("private")
    (folder / "notes.txt").symlink_to(secret)
    report = onnx_qmoe.rewrite(folder, no_validate=True)
    assert not (folder.with_name("model-qmoe") / "notes.txt").exists() and any(
        "notes.txt" in note for note in report.notes
    )


@posix_only
def test_linked_subfolders(folder):
    write_model(Spec(), folder.parent / "elsewhere" / "model.onnx")
    (folder.parent / "elsewhere" / "secret.txt").write_text("private")
    for name, target in {"outside": "../elsewhere", "inside": "vision", "loop": ".", "vision/up": "../.."}.items():
        (folder / name).symlink_to(target)
    report = onnx_qmoe.rewrite(folder, no_validate=True)
    output = folder.with_name("model-qmoe")
    for name in ("outside", "inside", "vision"):
        assert sorted(path.name for path in (output / name).iterdir()) == ["model.onnx", "model.onnx.data"]
    assert find_nodes(onnx.load(output / "outside" / "model.onnx"), "QMoE") and not (output / "loop").exists()
    assert any(note.startswith("outside links to a folder outside") for note in report.notes)


def test_data_shared_with_a_dense_model_is_refused_before_the_work(folder):
    model = onnx.load(folder / "decoder" / "model.onnx", load_external_data=False)
    weight = next(tensor for tensor in model.graph.initializer if tensor.external_data)
    output = onnx.helper.make_tensor_value_info("y", weight.data_type, weight.dims)
    node = onnx.helper.make_node("Neg", [weight.name], ["y"])
    model.graph.CopyFrom(onnx.helper.make_graph([node], "dense", [], [output], [weight]))
    (folder / "decoder" / "dense.onnx").write_bytes(model.SerializeToString())
    phases = []
    with pytest.raises(onnx_qmoe.InputError, match="takes its name"):
        onnx_qmoe.rewrite(folder, progress=lambda state: phases.append(state.phase))
    assert "quantizing" not in phases


@pytest.mark.parametrize(
    ("names", "served"),
    [(["CUDA"], True), (["CUDAExecutionProvider"], True), (["CPU", "cuda"], True), (["CPUExecutionProvider"], False)],
)
def test_a_provider_may_be_spelt_as_onnxruntime_genai_takes_it(names, served, tmp_path):
    write_model(Spec(), tmp_path / "in" / "model.onnx")
    options = {"provider_options": [{name: {}} for name in names]}
    (tmp_path / "in" / "genai_config.json").write_text(json.dumps({"model": {"decoder": {"session_options": options}}}))
    notes = onnx_qmoe.rewrite(tmp_path / "in", target="cuda", no_validate=True).notes
    assert ["selects the cpu provider" in note for note in notes if "genai" in note] == ([] if served else [True])
