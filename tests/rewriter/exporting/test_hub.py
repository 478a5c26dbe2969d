"""Names on a Hugging Face Hub of our own. Run by `make test-heavy`."""

import hashlib
import http.server
import json
import re
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path
from unittest.mock import Mock

import pytest
from helpers import cli, snapshot

import onnx_qmoe
from onnx_qmoe.exporting import needs
from onnx_qmoe.text import size

pytestmark = pytest.mark.heavy
NAME, ADAPTER, COMMIT, OTHER_COMMIT = "owner/tiny-moe", "owner/lora", "1" * 40, "2" * 40


def write(family, folder, **settings):
    from checkpoints import write_checkpoint

    return write_checkpoint(family, folder, **settings)


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        server, name = self.server, self.path.rpartition("/")[2]
        is_other = re.search(f"/(v2|refs%2Fpr%2F1|{OTHER_COMMIT})", self.path)
        status, body, headers = 200, b"", {"X-Repo-Commit": OTHER_COMMIT if is_other else COMMIT}
        folder = server.adapter if ADAPTER in self.path else server.folder
        if server.failures:
            status = server.failures.pop(0)
            headers = {"Retry-After": 0, "X-Error-Message": "Invalid credentials in Authorization header"}
        elif NAME not in self.path and ADAPTER not in self.path:
            status, headers = 404, {"X-Error-Code": "RepoNotFound"}
        elif "/v9" in self.path:
            status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
        elif self.path.startswith("/api/"):
            files = [{"rfilename": file.name} for file in folder.iterdir()]
            body = json.dumps({"id": NAME, "siblings": files}).encode()
        elif server.is_gated:
            status, headers = 401, {"X-Error-Code": "GatedRepo"}
        else:
            body = (folder / name).read_bytes()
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
        server.adapter, server.failures = tmp_path / "adapter", []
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
        ("minimax", 3, "minimax, which is not supported: in model.layers.1.self_attn, it computes across tokens"),
        ("ergo", 3, "changes the experts' outputs"),
    ],
)
def test_an_obstacle_gets_one_line_and_no_download(case, status, words, hub, tmp_path, monkeypatch):
    hub.is_gated = case == "gated"
    if status == 3:
        shutil.rmtree(hub.folder)
        write(case, hub.folder)
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        if case == "no network":
            monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{unheard.getsockname()[1]}")
        result = cli("convert", "owner/other" if case == "unknown" else NAME, "-o", tmp_path / "out", "-q")
    assert result.returncode == status and words in result.stderr and result.stderr.count("\n") == 1
    assert "model.safetensors" not in hub.fetched and not list(tmp_path.glob("*out*"))


def test_inspect_predicts_a_conversion_without_its_download(hub, tmp_path):
    report = json.loads(cli("inspect", NAME, "--json", "--target", "cpu", "--dense", "int8").stdout)
    download = size((hub.folder / "model.safetensors").stat().st_size)
    assert "model.safetensors" not in hub.fetched and f"it downloads {download}" in report["notes"][-1]
    converted = onnx_qmoe.convert(NAME, tmp_path / "out", target="cpu", dense="int8", effort="fast")
    assert len(report["layers"]) == 4 and report["bytes_after"] == pytest.approx(converted.bytes_after, rel=0.03)


def test_a_full_disk_is_seen_before_the_download(hub, tmp_path, monkeypatch):
    usage = shutil.disk_usage(Path())
    monkeypatch.setattr(needs.shutil, "disk_usage", lambda _: usage._replace(free=10**6))
    with pytest.raises(onnx_qmoe.OutputError, match="for the download"):
        onnx_qmoe.convert(NAME, tmp_path / "out")
    assert "model.safetensors" not in hub.fetched


def hub_call(function, *arguments, **options):
    from onnx_qmoe.execution.child import Child

    with Child() as child:
        return child.call("onnx_qmoe.exporting.hub", function, *arguments, **options)


def test_a_listing_that_fails_for_a_while_is_tried_again(hub):
    hub.failures = [503, 429]
    assert hub_call("find", NAME, None).published() == (NAME, COMMIT) and not hub.failures


@pytest.mark.parametrize(
    ("status", "words"), [(401, "rejects your token"), (403, "denies access"), (429, "rate"), (503, "unavailable")]
)
def test_a_failure_is_named_even_if_the_cache_has_the_config(status, words, hub):
    hub_call("find", NAME, None)
    hub.failures = [status] * 9
    with pytest.raises(onnx_qmoe.InputError, match=rf"{words}.*HTTP {status}"):
        hub_call("find", NAME, None)
    assert (len(hub.failures) > 5) == (status < 429)


def test_a_revision_is_fetched_and_recorded(hub, tmp_path):
    assert hub_call("find", NAME, "refs/pr/1").folder.name == OTHER_COMMIT
    with pytest.raises(onnx_qmoe.InputError, match="no revision 'v9'"):
        hub_call("find", NAME, "v9")
    onnx_qmoe.convert(NAME, tmp_path / "out", revision="v2", target="cpu", dense=None)
    card = (tmp_path / "out" / "README.md").read_text()
    assert f"at commit `{OTHER_COMMIT}`" in card and f"convert {NAME} --revision {OTHER_COMMIT}" in card


def test_a_published_adapter_finds_its_base_on_the_hub_but_not_on_this_disk(hub, tmp_path):
    import torch
    from safetensors.torch import save_file

    hub.adapter.mkdir()
    module = "base_model.model.model.layers.0.self_attn.q_proj"
    tensors = {f"{module}.lora_A.weight": torch.ones(1, 128), f"{module}.lora_B.weight": torch.ones(128, 1) / 99}
    save_file(tensors, hub.adapter / "adapter_model.safetensors")
    config, settings = hub.adapter / "adapter_config.json", {"peft_type": "LORA"}
    config.write_text(json.dumps(settings | {"base_model_name_or_path": NAME}))
    onnx_qmoe.convert(ADAPTER, tmp_path / "out", target="cpu", dense=None)
    card = (tmp_path / "out" / "README.md").read_text()
    assert f"base_model: {ADAPTER}" in card and f"{NAME} --revision {COMMIT} --adapter {ADAPTER}" in card
    config.write_text(json.dumps(settings | {"base_model_name_or_path": str(hub.folder)}))
    with pytest.raises(onnx_qmoe.InputError, match="name it, and add --adapter"):
        onnx_qmoe.convert(ADAPTER, tmp_path / "other", revision="v2")


def test_xets_two_reports_count_each_byte_once(monkeypatch):
    import huggingface_hub
    from huggingface_hub.utils._xet_progress_reporting import XetDownloadProgressReporter

    from onnx_qmoe.exporting.checkpoint import Checkpoint
    from onnx_qmoe.exporting.hub import download

    def through_xet(*_, tqdm_class, **__):
        report = Mock(total_bytes=100, total_bytes_completed=40, total_transfer_bytes_completed=30)
        report.total_bytes_completion_rate = report.total_transfer_bytes_completion_rate = 1.0
        with XetDownloadProgressReporter(reconstruction_desc="", log_level=0, tqdm_class=tqdm_class) as reporter:
            reporter.update_progress(report)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", through_xet)
    states = []
    download(Checkpoint(NAME, Path(), sizes={"w": 100}, absent=["w"]), states.append)
    assert states[-1].done == 40


def test_inspect_expects_the_codes_that_the_config_announces(hub, tmp_path):
    from published import write_published

    hub.folder, _ = write_published("gptq in 8 bits", tmp_path, moe_intermediate_size=128)
    expected = onnx_qmoe.inspect(NAME, target="cpu").layers[0]
    converted = onnx_qmoe.convert(NAME, tmp_path / "out", target="cpu").layers[0]
    assert (expected.format, expected.cost) == ("int8", converted.cost)
