"""examples/web and the webgpu target in onnxruntime-web, in a headless Chromium. Needs npm and chromium on PATH."""

import functools
import http.server
import re
import shutil
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest
from helpers import change_tensor, errors_by_token
from synthetic import Spec, make_model

import onnx_qmoe
from onnx_qmoe.execution.feeds import FeedMaker
from onnx_qmoe.io.load import load
from onnx_qmoe.targets import webgpu
from onnx_qmoe.targets.formats import FORMATS, block_name

pytestmark = pytest.mark.heavy
# The browser's software adapter, which has no float16.
FLAGS = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"]
OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
CELLS = [(name, block_name(block)) for name, chosen in FORMATS.items() for block in webgpu.TARGET.blocks(chosen)]
RUN = """async ([url, counts]) => {
    const { open, feedsFor } = await import("./model.js");
    const session = await open(url), results = [];
    for (const count of counts) {
        const { x } = feedsFor(session, Array(count).fill(0));
        results.push([x.dims, [...x.data], [...(await session.run({ x })).y.data]]);
    }
    await session.release();
    return results;
}"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    if not (shutil.which("npm") and shutil.which("chromium")):
        pytest.skip("needs npm and chromium")
    folder = tmp_path_factory.mktemp("browser") / "web"
    example = Path(__file__).parents[1] / "examples" / "web"
    shutil.copytree(example, folder, ignore=shutil.ignore_patterns("model", "node_modules"))
    subprocess.run([shutil.which("npm"), "install", "--no-audit", "--ignore-scripts"], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def page(site):
    from playwright.sync_api import sync_playwright

    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, sync_playwright() as playwright:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS + OFFLINE)
        opened = browser.new_page(base_url=f"http://127.0.0.1:{server.server_port}")
        opened.set_default_timeout(600_000)
        opened.goto("/")
        yield opened
        server.shutdown()


def shown(page, model):
    page.goto(f"/?model={model}")
    status = page.locator("#status", has_text=re.compile("Done|Failed")).inner_text()
    return status, dict(zip(*(page.locator(tag).all_inner_texts() for tag in ("dt", "dd")), strict=True))


def errors_beside_the_cpu(page, run, site, path):
    """For a prefill and for one token."""
    for dims, x, y in page.evaluate(RUN, [path.relative_to(site).as_posix(), [21, 1]]):
        expected = run(path, {"x": np.float32(x).reshape(dims)})["y"]
        yield errors_by_token(np.reshape(y, dims), expected).max()


@pytest.mark.parametrize(
    ("name", "options"),
    [("mixtral-mobius-fp32", {"max_shard_size": "200kB"}), ("deepseekv3-optimum-fp32", {"dense": "int8"})],
)
def test_the_page_shows_the_cpus_answer_and_the_time(name, options, page, site, export, run):
    path = site / name / "model.onnx"
    onnx_qmoe.rewrite(export(name), path, target="webgpu", no_validate=True, **options)
    assert path.with_name("model.onnx_data_2").exists() == ("max_shard_size" in options)
    status, results = shown(page, f"{name}/model.onnx")
    assert status == "Done."
    assert all(re.fullmatch(r"[\d.]+ ms", results[step]) for step in ("Loading", "First run", "Second run"))
    expected = run(path, FeedMaker(load(path).model, None).make(np.arange(1, 9)[None]))["logits"][0, -1]
    tokens, logits = np.array(re.findall(r"(\d+) \((\S+)\)", results["Top 5"]), float).T
    assert np.allclose(logits, expected[tokens.astype(int)], rtol=0.03)
    assert np.allclose(logits, np.sort(expected)[:-6:-1], rtol=0.03)


def test_the_page_says_what_is_missing_as_text(page):
    assert shown(page, "<b>none.onnx")[0] == "Failed: there is no model at <b>none.onnx"


@pytest.mark.parametrize(("name", "block"), CELLS)
def test_every_cell_of_the_target(name, block, page, site, run):
    """Below block 128, H gets the kernels with int8 dot products and I the others."""
    spec = Spec("gathered-weights", hidden=120, inner=168, bias=True, router="sigmoid", residual=False)
    path = site / f"{name}-{block}" / "model.onnx"
    onnx_qmoe.rewrite(make_model(spec), path, target="webgpu", format=name, block_size=block, no_validate=True)
    assert max(errors_beside_the_cpu(page, run, site, path)) < 0.04


def test_int8_in_blocks_of_32_is_wrong_here_too(page, site, run):
    spec, path = Spec("gathered-weights", inner=192, residual=False), site / "wrong" / "model.onnx"
    onnx_qmoe.rewrite(make_model(spec), path, target="cpu", format="int8", no_validate=True)
    prefill, decoding = errors_beside_the_cpu(page, run, site, path)
    assert prefill > 0.3 and decoding < 0.04


def test_tied_logits_go_to_the_experts_that_top_k_takes(page, site, run):
    model, path = make_model(Spec("gathered-weights", residual=False)), site / "tied" / "model.onnx"
    change_tensor(model, next(each.name for each in model.graph.initializer if "router" in each.name), np.zeros_like)
    onnx_qmoe.rewrite(model, path, target="webgpu", format="int8", no_validate=True)
    for dims, x, y in page.evaluate(RUN, ["tied/model.onnx", [5, 1]]):
        assert errors_by_token(np.reshape(y, dims), run(model, {"x": np.float32(x).reshape(dims)})["y"]).max() < 0.05
