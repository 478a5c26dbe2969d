"""The facts about ONNX Runtime's QMoE that the product leans on. If one changes, so should the product."""

import numpy as np
import pytest
from helpers import errors_by_token
from onnx import helper, numpy_helper

import onnx_qmoe
from onnx_qmoe import targets
from onnx_qmoe.numerics.reference import top_k_softmax
from onnx_qmoe.ops.qmoe.routing import FLOOR

E, H, K = 4, 64, 2
RANDOM = np.random.default_rng(0)
FIRST, LAST = (
    onnx_qmoe.quantize((RANDOM.standard_normal((E, n, H)) / 8).astype(np.float16), device="cpu") for n in (2 * H, H)
)
X = RANDOM.standard_normal((12, H)).astype(np.float16)
LOGITS = RANDOM.standard_normal((12, E)).astype(np.float16)
PROVIDERS = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
ALL_PROVIDERS = [*PROVIDERS, pytest.param("webgpu", marks=pytest.mark.webgpu)]


def node(dtype=np.float16, router_weights=None, **changes):
    arrays = {"w1": FIRST.codes, "s1": FIRST.scales.astype(dtype), "w2": LAST.codes, "s2": LAST.scales.astype(dtype)}
    inputs = ["x", "logits", "w1", "s1", "", "w2", "s2"]
    if router_weights is not None:
        arrays["mix"], inputs = router_weights, [*inputs, *[""] * 7, "mix"]
    attributes = (
        FIRST.attributes
        | {"k": K, "activation_type": "swiglu", "swiglu_fusion": 1, "normalize_routing_weights": 1}
        | changes
    )
    qmoe = helper.make_node(
        "QMoE", inputs, ["y"], domain="com.microsoft", **{n: v for n, v in attributes.items() if v is not None}
    )
    x, logits, y = (
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), None)
        for n in ("x", "logits", "y")
    )
    graph = helper.make_graph(
        [qmoe], "qmoe", [x, logits], [y], list(map(numpy_helper.from_array, arrays.values(), arrays))
    )
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)], ir_version=10
    )


def expected(mixing):
    both = np.einsum("enh,th->ten", FIRST.dequantize(), X.astype(np.float32))
    hidden = both[..., ::2] / (1 + np.exp(-both[..., ::2])) * both[..., 1::2]
    return np.einsum("te,ehi,tei->th", mixing, LAST.dequantize(), hidden)


def error(run, provider, model, mixing=None, logits=LOGITS):
    mixing = top_k_softmax(logits.astype(np.float32), K, True) if mixing is None else mixing
    return errors_by_token(run(model, {"x": X, "logits": logits}, provider)["y"], expected(mixing)).max()


@pytest.mark.parametrize("provider", ALL_PROVIDERS)
def test_raw_weights_with_signed_scales_run(run, provider):
    assert (FIRST.scales < 0).any()
    assert error(run, provider, node()) < 5e-3


@pytest.mark.parametrize("provider", ALL_PROVIDERS)
def test_minus_infinity_logits_are_harmless(run, provider):
    logits = np.tile(np.float16([-np.inf, 0.5, -1e4, -1e4]), (12, 1))
    assert error(run, provider, node(), logits=logits) < 5e-3


@pytest.mark.parametrize("provider", ALL_PROVIDERS)
def test_ties_go_to_the_highest_index_only_on_the_cpu(run, provider):
    lowest = np.tile([0.5, 0.5, 0, 0], (12, 1))
    assert error(run, provider, node(), lowest if provider != "cpu" else lowest[:, ::-1], np.zeros_like(LOGITS)) < 5e-3


@pytest.mark.parametrize("provider", PROVIDERS)
def test_the_cpu_ignores_unnormalized_routing(run, provider):
    """So does WebGPU's plugin before 0.5."""
    mixing = top_k_softmax(LOGITS.astype(np.float32), K, normalized=provider != "cuda")
    assert error(run, provider, node(normalize_routing_weights=0), mixing) < 5e-3


@pytest.mark.parametrize("provider", PROVIDERS)
def test_the_sparse_mixer_is_ignored(run, provider):
    assert error(run, provider, node(use_sparse_mixer=1)) < 5e-3


@pytest.mark.parametrize("provider", PROVIDERS)
def test_router_weights_count_only_on_the_cpu(run, provider):
    assert (error(run, provider, node(router_weights=np.ones_like(LOGITS))) < 5e-3) == (provider == "cuda")


@pytest.mark.parametrize("provider", ALL_PROVIDERS)
def test_unmarked_raw_weights_are_misread_on_cuda(run, provider):
    assert (error(run, provider, node(weights_prepacked=None)) > 0.5) == (provider == "cuda")


@pytest.mark.gpu
def test_a_float32_node_leaves_the_gpu(runtime):
    assert runtime.open(node(np.float32).SerializeToString(), targets.PROVIDERS["cuda"]).fallen == ["QMoE"]


@pytest.mark.parametrize("provider", ALL_PROVIDERS)
def test_an_infinite_limit_is_the_same_as_none(run, provider):
    for rows in (slice(None), slice(1)):
        feeds = {"x": 8 * X[rows], "logits": LOGITS[rows]}
        explicit, missing = (run(node(swiglu_limit=limit), feeds, provider)["y"] for limit in (np.inf, None))
        assert np.isfinite(missing).all() and np.array_equal(explicit, missing)


@pytest.mark.parametrize("provider", ALL_PROVIDERS)
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_clip_makes_a_floor_of_every_number(run, provider, dtype):
    """Only a NaN may stay, and a token with a NaN score has no answer in the original either."""
    x, y = (helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), [8]) for name in "xy")
    floor = numpy_helper.from_array(np.array(FLOOR, dtype), "floor")
    graph = helper.make_graph([helper.make_node("Clip", ["x", "floor", "floor"], ["y"])], "clip", [x], [y], [floor])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    got = run(model, {"x": np.array([-np.inf, np.inf, -6e4, 6e4, 0, 1, FLOOR, np.nan], dtype)}, provider)["y"]
    assert (got[:-1] == FLOOR).all()
    assert got[-1] == FLOOR or (np.isnan(got[-1]) and provider != "webgpu")
