"""An output holds what the model needs and its licences, and nothing else of its folder."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import inputs_for, posix_only, save, snapshot
from synthetic import Spec, make_model

import onnx_qmoe
from onnx_qmoe.genai.companions import companions
from onnx_qmoe.io import earlier, folders
from onnx_qmoe.io.load import load
from onnx_qmoe.io.needed import is_private

MODEL = {"onnx/model.onnx", "onnx/model.onnx.data"}
NEEDED = """
    tokenizer.json tokenizer_config.json tokenizer.model tokenizer.model.v3 spiece.model sentencepiece.bpe.model
    qwen.tiktoken tekken.json vocab.json vocab.txt merges.txt source.spm special_tokens_map.json added_tokens.json
    config.json generation_config.json preprocessor_config.json video_preprocessor_config.json audio_processor.json
    chat_template.jinja chat_template.json additional_chat_templates/tool_use.jinja tokenizer/vocab.json
    onnx/config.json 1_Pooling/config.json modules.json speech.onnx_adapter adapters/sql/adapter_model.safetensors
    adapters/sql/adapter_config.json README.md .gitattributes
    LICENSE LICENSE.txt license.md LICENCE LICENSE-MODEL LICENSE.DeepSeek MODEL_LICENSE LICENSE-2.0 COPYING
    COPYING.LESSER NOTICE Notice.txt NOTICE.md ThirdPartyNotices.txt USE_POLICY.md USAGE_POLICY LICENSES/MIT.txt
    nvidia-open-model-license.pdf onnx/LICENSE
""".split()  # noqa: SIM905
PRIVATE = """
    .env .netrc id_rsa token credentials.json notes.txt train.jsonl chats.csv feeds.npz export.py run.log
    tokenizer_notes.txt tokenizer.json.bak ._tokenizer.json README.md.bak license.key LICENSE_KEY.txt LICENSE.py
    drivers_license.pdf eviction_notice.txt model_config.json footprint.json run_history.txt training_args.bin
    model.safetensors adapters/sql/optimizer.pt wandb/run/config.json data/README.md onnx/.env prompts/ours.jinja
""".split()  # noqa: SIM905


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


def rewrite(folder, **options):
    """The names in the output, and the notes."""
    report = onnx_qmoe.rewrite(folder, **{"no_validate": True, "target": "cpu"} | options)
    names = {path.as_posix() for path, content in snapshot(Path(report.output)).items() if content is not False}
    return names - MODEL, "\n".join(report.notes)


@pytest.fixture
def folder(tmp_path):
    return save(make_model(), tmp_path / "export" / "onnx" / "model.onnx").parents[1]


@pytest.mark.parametrize("private", [PRIVATE[:2], PRIVATE[:15], PRIVATE[15:]], ids=["few", "some", "others"])
def test_only_what_is_needed_is_copied_and_the_rest_is_named(private, folder):
    write(folder, {name: name for name in NEEDED + private})
    names, notes = rewrite(folder)
    assert names == set(NEEDED) and all(name in notes for name in private)


def test_many_files_are_named_briefly(folder):
    write(folder, {f"data/{number}.txt": "" for number in range(300)} | {".env": ""})
    assert "was not copied: .env, data\n" in rewrite(folder)[1] + "\n"


@pytest.mark.parametrize("given", ["export", "export/onnx/.."])
def test_what_the_configs_name_is_copied(given, folder, monkeypatch):
    vision = {"config_filename": "eyes/steps.json", "adapter_filename": "./eyes.weights", "filename": "../secret"}
    configs = {
        "genai_config.json": {"model": {"decoder": {}, "vision": vision}},
        "tokenizer_config.json": {
            "vocab_file": "words.dat",
            "auto_map": {"AutoTokenizer": ["tokenization_own.Own", None]},
            "added_tokens_decoder": {"7": {"content": "notes.txt"}},
            "chat_template": "x" * 5000,
        },
        "config.json": {"auto_map": {"AutoConfig": "shape.Own", "AutoModel": "modeling.Own"}, "train": "notes.txt"},
        "tokenization_own.py": "from .pieces import split",
    }
    named = dict.fromkeys(("eyes/steps.json", "eyes.weights", "words.dat", "pieces.py", "shape.py"), "")
    write(folder, configs | named | dict.fromkeys(("notes.txt", "modeling.py", "../secret"), ""))
    monkeypatch.chdir(folder.parent)
    assert rewrite(given, output="out")[0] == {*configs, *named}


def test_the_weights_of_a_compiled_model_are_copied(folder):
    node = onnx.helper.make_node(
        "EPContext", ["x"], ["y"], domain="com.microsoft", embed_mode=0, ep_cache_context="npu.bin"
    )
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in "xy")
    save(onnx.helper.make_model(onnx.helper.make_graph([node], "compiled", [x], [y])), folder / "vision.onnx")
    write(folder, {"npu.bin": "weights"})
    assert rewrite(folder)[0] == {"vision.onnx", "npu.bin"}


@posix_only
def test_the_runs_own_files_are_not_copied_whatever_they_are_called(folder):
    np.savez(folder / "adapter.npz", **inputs_for(Spec(), (4, 32)))
    np.savez(folder / "adapter_inputs.npz", **inputs_for(Spec()))
    (link := folder.parent / "link.npz").symlink_to(folder / "adapter.npz")
    (folder / "vocab.json").touch()
    options = {"calibration": link, "inputs": folder / "adapter_inputs.npz", "report": folder / "vocab.json"}
    names, notes = rewrite(folder, no_validate=False, **options)
    assert not names and "adapter.npz" in notes


@pytest.mark.parametrize(
    ("private", "left"),
    [
        ("README.md", {"README.md"}),
        ("texts", {"texts/vocab.txt", "texts/LICENSE"}),
        *((needed, set()) for needed in ("words.txt", "tokenizer.json", ".", "..")),
    ],
)
def test_calibration_text_stays_behind_unless_the_model_needs_it(private, left, folder):
    files = dict.fromkeys(("README.md", "texts/vocab.txt", "texts/LICENSE", "words.txt", "tokenizer.json"), "")
    write(folder, files | {"tokenizer_config.json": {"vocab_file": "words.txt"}})
    found = folders.Source(folder, [folder / private]).side_files(
        [], [load(folder / "onnx" / "model.onnx")], is_sharded=False
    )
    assert files.keys() - {file.relative_to(folder).as_posix() for file in found.files} == left


def test_calibrating_on_the_current_folder_takes_nothing_from_a_model_outside_it(folder, monkeypatch):
    write(folder, {"LICENSE": "", "../texts/a.txt": ""})
    monkeypatch.chdir(folder.parent / "texts")
    assert not is_private(Path("../export/LICENSE"), [Path()], Path("../export"))


def test_local_paths_are_left_out_of_configs(folder, tmp_path):
    kept = {"_name_or_path": "owner/model", "bos_token": "/s"}
    origins = {"name_or_path": "C:\\Users\\ann\\model", "special_tokens_map_file": "/home/ann/map.json"}
    configs = {
        "config.json": {"_name_or_path": "/home/ann/model", "text_config": {"_name_or_path": "~/ann"}},
        "tokenizer_config.json": kept | origins,
        "generation_config.json": kept,
    }
    write(folder, configs)
    rewrite(folder, output=(output := tmp_path / "out"))
    assert json.loads((output / "config.json").read_text()) == {"text_config": {}}
    assert json.loads((output / "tokenizer_config.json").read_text()) == kept
    assert (output / "generation_config.json").read_bytes() == (folder / "generation_config.json").read_bytes()
    (folder / "config.json").unlink()
    assert "config.json" not in rewrite(folder, output=output, force=True)[0]


def test_force_removes_the_private_files_that_an_earlier_release_copied(folder, monkeypatch):
    write(folder, {".env": "KEY=1", "notes.txt": "mine", "config.json": "{}"})
    with monkeypatch.context() as patch:
        patch.setattr(folders, "needed_files", lambda _, files, *__: set(files))
        assert ".env" in rewrite(folder)[0]
    write(folder.with_name("export-qmoe"), {"notes.txt": "edited there"})
    assert rewrite(folder, force=True)[0] == {"config.json", "notes.txt"}


def test_a_kept_export_is_known_by_its_record(folder):
    save(make_model(), folder / "vision" / "model.onnx", save_as_external_data=True, location="model.onnx.data")
    write(folder, {"LICENSE": "theirs", "NOTICE": "theirs"})
    earlier.record_export(folder)
    write(folder, {"NOTICE": "edited", "notes.txt": "mine"})
    present = {path for path in folder.rglob("*") if path.is_file()}
    assert present - earlier.stale_files(folder, present, []) == {folder / "NOTICE", folder / "notes.txt"}


def test_a_lone_model_takes_its_companions_from_the_same_list(folder):
    taken = ("tokenizer.json", "spiece.model", "USE_POLICY.md", "additional_chat_templates/tool_use.jinja")
    write(home := folder / "onnx", dict.fromkeys((*taken, ".env", "README.md", "tokenizer.notes", "vocab.txt"), ""))
    assert set(companions(home / "model.onnx", [home / "vocab.txt"])) == set(map(Path, taken))
