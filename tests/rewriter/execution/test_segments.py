"""However a graph is cut, it gives what it gives whole."""

import numpy as np
import pytest
from helpers import EXPORTS
from synthetic import Spec, write_model

from onnx_qmoe.execution import memory
from onnx_qmoe.execution.cutting import Cutter
from onnx_qmoe.execution.feeds import FeedMaker
from onnx_qmoe.execution.memory import MemoryBudget
from onnx_qmoe.execution.runtime import Runtime
from onnx_qmoe.execution.segments import Caches, Executor, Run
from onnx_qmoe.io.load import load
from onnx_qmoe.targets import PROVIDERS

PROVIDER_NAMES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
KINDS = [
    "mixtral-mobius-fp32",  # caches
    "qwen3_moe-hfonnx-default-kv-fp32",  # masks and rotary tables for all layers, made from a cache's length
    "qwen3moe-optimum_merged-fp32",  # the whole model in the branches of an If
    "olmoe-hfonnx-grouped_mm-noopt-fp32",  # sequences of tensors
    "switch-torchscript-fp32",  # an encoder
    "granitehybrid-mobius-fp32",  # functions and recurrent state
    "gptoss-genai_cpu-fp32",  # a cache that is updated in place
]


@pytest.fixture
def executor(runtime, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_USUAL_SEGMENT", 150_000)
    monkeypatch.setattr(memory, "_USUAL_GPU_SEGMENT", 150_000 // 2)  # a weight counts twice on the host
    with Executor(runtime, MemoryBudget(8 << 30, 8 << 30), tmp_path) as made:
        yield made


@pytest.fixture
def opened(monkeypatch):
    models, real = [], Runtime.open
    monkeypatch.setattr(
        Runtime, "open", lambda self, model, *a, **k: models.append(model) or real(self, model, *a, **k)
    )
    return models


def assert_same(run, expected, maker):
    assert {value.name for value in run.values} == set(expected)
    for value, array in run.values.items():
        got, wanted = (maker.defined_part(value.name, x, run.feeds) for x in (array, expected[value.name]))
        np.testing.assert_allclose(np.asarray(got), wanted, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("provider", PROVIDER_NAMES)
@pytest.mark.parametrize("name", KINDS)
def test_prefill_and_decode_match_the_whole_model(
    name, provider, workers, export, executor, runtime, opened, monkeypatch
):
    if workers > 1 and name not in KINDS[1:3]:
        pytest.skip("starting processes is slow, and two graphs show it")
    monkeypatch.setattr(MemoryBudget, "workers", lambda *_: workers)
    model, provider = load(path := export(name)).model, PROVIDERS[provider]
    maker = FeedMaker(model, path.parent)
    ids = maker.draw_ids(2, 9, np.random.default_rng(0))
    runs = [prefill := Run(maker.make(ids), model.graph.outputs)]
    if maker.has_cache:
        runs.append(Run(maker.make(ids[:, :1], ids.shape[1], with_caches=False), model.graph.outputs, prefill))
    executor.run(model, provider, runs, Caches(maker.carry, maker.in_place))
    assert len(opened) >= 3

    runtime.open(path, provider)
    assert_same(prefill, first := runtime.run(prefill.feeds, maker.in_place), maker)
    for decode in runs[1:]:
        caches = {past: first[present] for present, past in maker.carry.items()}
        assert_same(decode, runtime.run(decode.feeds | caches, maker.in_place), maker)


def test_a_decode_step_loads_no_segment_again(export, executor, opened):
    model = load(export("mixtral-mobius-fp32")).model
    maker = FeedMaker(model, None)
    prefill = Run(dict(np.load(EXPORTS / "mixtral-mobius-fp32" / "feeds.npz")), model.graph.outputs)
    ids, past = prefill.feeds["input_ids"][:, :1], maker.length_so_far(prefill.feeds)
    decode = Run(maker.make(ids, past, with_caches=False), model.graph.outputs, prefill)
    executor.run(model, PROVIDERS["cpu"], [prefill, decode], Caches(maker.carry))
    assert len(decode.values) == len(model.graph.outputs) and len(opened) == len(set(opened)) > 3


def test_segments_keep_to_the_limit_and_end_between_layers(tmp_path):
    model = load(write_model(Spec(layers=6), tmp_path / "model.onnx")).model
    layer = sum(value.const_value.nbytes for value in model.graph.initializers.values()) / 6
    segments = Cutter(model, model.graph.outputs, lambda tensor: tensor.nbytes).cut(2.5 * layer)
    assert [(round(each.footprint / layer), len(each.inputs)) for each in segments] == [(2, 1)] * 3


def test_a_graph_of_many_light_nodes_is_cut_too(tmp_path):
    model = load(write_model(Spec(layers=6, experts=32, hidden=8, inner=8), tmp_path / "model.onnx")).model
    segments = Cutter(model, model.graph.outputs, lambda tensor: tensor.nbytes).cut(1 << 30)
    assert len(model.graph) > 2000 >= max(len(each.nodes) for each in segments) and len(segments) == 2


def test_large_values_wait_on_disk_and_go_with_their_run(tmp_path, executor):
    model = load(write_model(Spec(layers=4), tmp_path / "in" / "model.onnx")).model
    run = Run({"x": np.ones((4, 128, 64), np.float32)}, model.graph.outputs)
    executor.run(model, PROVIDERS["cpu"], [run])
    assert [path.stat().st_size for path in tmp_path.iterdir() if path.is_file()] == [4 * 128 * 64 * 4]
    run.values.clear()
    assert not [path for path in tmp_path.iterdir() if path.is_file()]
