"""With mobius and onnxruntime-genai, on tiny checkpoints and a Hub of our own. Run by `make test-heavy`."""

import hashlib
import http.server
import json
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
from genai_folder import read_config
from helpers import COMMAND, cli, snapshot

import onnx_qmoe
from onnx_qmoe.exporting import needs
from onnx_qmoe.io.earlier import EXPORT_RECORD

pytestmark = pytest.mark.heavy
NAME, COMMIT = "owner/tiny-moe", "1" * 40


def write(family, folder, **settings):
    from checkpoints import write_checkpoint

    return write_checkpoint(family, folder, **settings)


def change_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    "family", [pytest.param("qwen3_moe", marks=pytest.mark.integration), "mixtral", "olmoe", "gpt_oss", "deepseek_v3"]
)
def test_a_family_converts_and_generates(family, tmp_path):
    checkpoint = write(family, tmp_path / "secret")
    before = snapshot(checkpoint)
    report = onnx_qmoe.convert(checkpoint, tmp_path / "out", target="cpu")
    assert report.validation.verdict == "passed" and report.dense_matrices
    assert report.generation.verdict == "agrees" and report.generation.answer
    assert not any("mobius's export is not exact" in note or "not compared" in note for note in report.notes)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "secret"] and snapshot(checkpoint) == before
    assert not any(
        b"secret" in content or bytes(tmp_path) in content for content in snapshot(tmp_path / "out").values()
    )


def test_cuda_gets_a_float16_export_and_its_options(tmp_path):
    checkpoint = write("qwen3_moe", tmp_path / "in", original_format=False)
    (checkpoint / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 9]}))
    report = onnx_qmoe.convert(checkpoint, tmp_path / "out", target="cuda", keep_export=tmp_path / "export")
    config = read_config(tmp_path / "out")
    options = config["model"]["decoder"]["session_options"]
    assert options["provider_options"][0]["cuda"]["enable_cuda_graph"] == options["ep.cuda.fpa_intb_gemm"] == "1"
    assert config["search"]["past_present_share_buffer"] and config["model"]["eos_token_id"] == [2, 9]
    assert report.layers[0].source_dtype == "float16" and onnx_qmoe.validate(tmp_path / "export", tmp_path / "out").ok


@pytest.mark.parametrize("is_recorded", [True, False], ids=["our export", "an export of 0.1.0"])
def test_an_export_kept_over_another_gives_only_its_own_files(is_recorded, tmp_path):
    first, second = (write(family, tmp_path / family) for family in ("mixtral", "olmoe"))
    for name in ("LICENSE", "USE_POLICY.md"):
        (first / name).write_text("The first model's terms")
    (second / "chat_template.jinja").unlink()
    (second / "LICENSE-MODEL").write_text("The second model's terms")
    (second / "NOTICE.txt").write_text("what the users have asked for and what they were told " * 50)
    settings = json.loads((second / "tokenizer_config.json").read_text())
    (second / "tokenizer_config.json").write_text(json.dumps(settings | {"name_or_path": str(second)}))
    output, kept = tmp_path / "out", tmp_path / "kept"
    options = {"keep_export": kept, "force": True, "target": "cpu", "dense": None, "no_validate": True}
    onnx_qmoe.convert(first, output, **options)
    if not is_recorded:
        (kept / EXPORT_RECORD).unlink()
    (kept / "USE_POLICY.md").write_text("Changed by the user")
    (kept / "backup.onnx").write_text("The user's too")

    report = onnx_qmoe.convert(second, output, calibration=second / "NOTICE.txt", **options)
    model = {"model.onnx", "model.onnx.data", "genai_config.json", "tokenizer.json", "tokenizer_config.json"}
    assert {path.name for path in output.iterdir()} == model | {"LICENSE-MODEL", "README.md"}
    assert not any(bytes(tmp_path) in content for content in snapshot(output).values())
    others = {"USE_POLICY.md", "backup.onnx"}
    if not is_recorded:
        others |= {"LICENSE", "chat_template.jinja"}
    assert {path.name for path in kept.iterdir()} == model | others | {"LICENSE-MODEL", EXPORT_RECORD}
    assert any("not from this export" in note and note.endswith(", ".join(sorted(others))) for note in report.notes)


def test_gpt_oss_as_it_is_published_falls_back_to_float32(tmp_path):
    from checkpoints import write_mxfp4_gpt_oss

    report = onnx_qmoe.convert(write_mxfp4_gpt_oss(tmp_path / "in"), tmp_path / "out", target="cuda", format="mxfp4")
    assert report.layers[0].source_dtype == "float32" and any("does not run" in note for note in report.notes)
    assert max(error for layer in report.validation.layers for error in layer.quantization) < 1e-3


def test_deepseek_as_it_is_published_with_yarn_and_narrow_values(tmp_path, monkeypatch):
    from export_case import SIZES

    monkeypatch.setitem(SIZES, "v_head_dim", 16)
    checkpoint = write("deepseek_v3", tmp_path / "in")
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 1.0}
    change_config(checkpoint, rope_parameters=rope | {"original_max_position_embeddings": 32})
    report = onnx_qmoe.convert(checkpoint, tmp_path / "out", target="cpu")
    assert report.generation.verdict == "agrees" and not any("not exact" in note for note in report.notes)


@pytest.mark.parametrize("limit", ["sliding_window", "max_position_embeddings"])
def test_the_context_ends_at_a_limit_that_mobius_leaves_out(limit, tmp_path):
    checkpoint = write("mixtral", tmp_path / "in")
    change_config(checkpoint, **{limit: 100})
    onnx_qmoe.convert(checkpoint, tmp_path / "out", target="cpu")
    config = read_config(tmp_path / "out")
    assert config["model"]["context_length"] == config["search"]["max_length"] == 100


def test_a_model_with_vision_becomes_a_folder_of_three(tmp_path):
    from checkpoints import write_vision_model

    write_vision_model(tmp_path / "in")
    (tmp_path / "in" / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.125] * 3}))
    report = onnx_qmoe.convert(tmp_path / "in", tmp_path / "out", target="cpu")
    assert report.generation.verdict == "agrees" and len(list(tmp_path.glob("out/*/model.onnx"))) == 3
    assert "0.125" in (tmp_path / "out" / "processor_config.json").read_text()


def test_values_beyond_float16_get_a_float32_export(tmp_path):
    from safetensors.torch import load_file, save_file

    file = write("qwen3_moe", tmp_path / "in") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["model.layers.0.self_attn.o_proj.weight"] *= 1e5
    save_file(tensors, file)
    report = onnx_qmoe.convert(file, tmp_path / "out", target="cuda")
    assert report.layers[0].source_dtype == "float32" and report.validation.outputs[0].relative_error > 0


def test_an_export_that_is_wrong_is_refused(tmp_path):
    checkpoint = write("deepseek_v3", tmp_path / "in")
    change_config(checkpoint, scoring_func="softmax")  # which mobius obeys, and transformers does not
    with pytest.raises(onnx_qmoe.RefusedError, match="mobius exports it wrongly"):
        onnx_qmoe.convert(checkpoint, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [checkpoint]


@pytest.mark.parametrize("model_type", ["mixtral", "their_own_moe"])
def test_no_code_of_the_model_runs(model_type, tmp_path):
    checkpoint = write("mixtral", tmp_path / "in")
    (checkpoint / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = dict.fromkeys(("AutoConfig", "AutoModelForCausalLM"), "theirs.Anything")
    change_config(checkpoint, model_type=model_type, auto_map=classes)
    (checkpoint / "tokenizer.json").unlink()
    result = cli("convert", ".", "-o", tmp_path / "out", "--dense", "none", input="y\n" * 9, cwd=checkpoint)
    assert not (tmp_path / "ran").exists() and result.returncode == (0 if model_type == "mixtral" else 3)
    assert "has no tokenizer.json" in result.stdout or "we run no code" in result.stderr


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_leaves_no_export_and_no_process(stop, tmp_path):
    checkpoint = write("mixtral", tmp_path / "in")
    command = [*COMMAND, "convert", checkpoint, "-o", tmp_path / "out", "--no-validate"]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("exporting"))
        children = process.children()
        process.send_signal(stop)
    _, alive = psutil.wait_procs(children, timeout=10)
    assert children and all(child.status() == psutil.STATUS_ZOMBIE for child in alive)
    if stop == signal.SIGKILL:
        (tmp_path / "out").mkdir()  # as if it had been killed after publishing
        subprocess.run(command, check=True)
        shutil.rmtree(tmp_path / "out")
    assert list(tmp_path.iterdir()) == [checkpoint]


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        server, name = self.server, self.path.rpartition("/")[2]
        status, body, headers = 200, b"", {"X-Repo-Commit": COMMIT}
        if NAME not in self.path:
            status, headers = 404, {"X-Error-Code": "RepoNotFound"}
        elif self.path.startswith("/api/"):
            files = [{"rfilename": file.name} for file in server.folder.iterdir()]
            body = json.dumps({"id": NAME, "sha": COMMIT, "siblings": files}).encode()
        elif server.is_gated:
            status, headers = 401, {"X-Error-Code": "GatedRepo"}
        else:
            body = (server.folder / name).read_bytes()
        self.send_response(status)
        for key, value in (headers | {"ETag": hashlib.sha256(body).hexdigest(), "Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.server.fetched.append(self.path.rpartition("/")[2])
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.fetched, server.is_gated = write("olmoe", tmp_path / "repository"), [], False
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        for name in ("HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        yield server
        server.shutdown()


def test_a_name_becomes_a_folder_for_upload_and_later_needs_no_network(hub, tmp_path, monkeypatch):
    import yaml

    (hub.folder / "README.md").write_text("---\nlicense: apache-2.0\n---\nTheir card")
    (hub.folder / "LICENSE").write_text("Their terms")
    (hub.folder / "USE_POLICY.md").write_text("What it may be used for")
    (hub.folder / "pytorch_model.bin").write_text("The same weights again")
    states = []
    onnx_qmoe.convert(NAME, output := tmp_path / "out", progress=states.append)
    downloaded = [state for state in states if state.phase == "downloading"][-1]
    assert downloaded.done == downloaded.total and "pytorch_model.bin" not in hub.fetched
    card = (output / "README.md").read_text()
    expected = {"base_model": NAME, "base_model_relation": "quantized", "license": "apache-2.0"}
    assert yaml.safe_load(card.split("---\n")[1]).items() >= expected.items() and (output / "LICENSE").exists()
    assert (output / "USE_POLICY.md").exists()
    example = re.search(r"```python\n(.*?)```", card, re.DOTALL)[1]
    assert subprocess.check_output([sys.executable, "-c", example], cwd=output).strip()

    before = snapshot(output)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    snapshot_folder = next(tmp_path.glob("home/hub/models--*/snapshots/*"))
    for source in (NAME, snapshot_folder):
        onnx_qmoe.convert(source, output, force=True)
        assert snapshot(output) == before


@pytest.mark.parametrize(
    ("case", "status", "words"),
    [
        ("gated", 2, "is gated; accept its terms"),
        ("unknown", 2, "check the name"),
        ("no network", 2, "cannot reach the Hugging Face Hub"),
        ("family", 3, "glm4_moe, which is not supported"),
    ],
)
def test_an_obstacle_gets_one_line_and_no_download(case, status, words, hub, tmp_path, monkeypatch):
    hub.is_gated = case == "gated"
    if case == "family":
        shutil.rmtree(hub.folder)
        write("glm4_moe", hub.folder)
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        if case == "no network":
            monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{unheard.getsockname()[1]}")
        result = cli("convert", "owner/other" if case == "unknown" else NAME, "-o", tmp_path / "out", "-q")
    assert result.returncode == status and words in result.stderr and result.stderr.count("\n") == 1
    assert "model.safetensors" not in hub.fetched and not list(tmp_path.glob("*out*"))


def test_a_full_disk_is_seen_before_the_download(hub, tmp_path, monkeypatch):
    usage = shutil.disk_usage(Path())
    monkeypatch.setattr(needs.shutil, "disk_usage", lambda _: usage._replace(free=10**6))
    with pytest.raises(onnx_qmoe.OutputError, match="for the download"):
        onnx_qmoe.convert(NAME, tmp_path / "out")
    assert "model.safetensors" not in hub.fetched
