"""Every real export in fixtures/ meets its case.json."""

import functools

import numpy as np
import onnx
import pytest
from helpers import CASES, EXPORTS, change_tensor, errors_by_token, find_nodes, rewrite_exactly, sampled, save

import onnx_qmoe
from onnx_qmoe.execution.feeds import FeedMaker
from onnx_qmoe.execution.memory import MemoryBudget
from onnx_qmoe.execution.segments import Executor
from onnx_qmoe.io.load import load
from onnx_qmoe.ops.qmoe.fallbacks import adapt
from onnx_qmoe.targets import PROVIDERS

REWRITTEN = [name for name, case in CASES.items() if case["expect"] == "rewrite"]
# ONNX Runtime's CUDA provider has no blocked FP8 DequantizeLinear.
ORIGINAL_NEEDS_THE_CPU = "qwen3moe-optimum_fp8-fp32"
WEBGPU_LACKS = {
    **{name: "bfloat16" for name in REWRITTEN if CASES[name]["dtype"] == "bf16"},
    **dict.fromkeys(("gemma4-genai_cpu-fp32", "gptoss-genai_cpu-fp32"), "sliding_window_cache"),
    **dict.fromkeys(("handwritten-dynamo-vision-fp32", "switch-torchscript-fp32"), "only gated activations"),
}


def first_output(runtime, path, name, provider, scratch):
    model = load(path).model
    feeds = dict(np.load(EXPORTS / name / "feeds.npz"))
    in_place, stand_ins = FeedMaker(model, path.parent).in_place, adapt(model, PROVIDERS[provider])
    where = PROVIDERS[provider]
    placed = Executor(runtime, MemoryBudget(0), scratch).open_whole(model, None if stand_ins else path, where)
    assert (provider == "cpu" or not stand_ins) and "QMoE" not in placed.fallen
    return next(iter(runtime.run(FeedMaker(model, path.parent).typed(feeds), in_place).values()))


def assert_computes_the_same(name, first_output_of, out, original):
    """Judged against what the experts add: beside a residual stream, even their absence can be within 5%."""
    case, silenced = CASES[name], onnx.load(out)
    before_cast = {node.output[0]: node.input[0] for node in find_nodes(silenced, "Cast")}
    for scales in {node.input[6] for node in find_nodes(silenced, "QMoE")}:
        change_tensor(silenced, before_cast.get(scales, scales), np.zeros_like)
    got, without = map(first_output_of, (out, save(silenced, out.with_name("silenced.onnx"))))
    errors, effect = errors_by_token(got, original), errors_by_token(without, original)
    assert np.median(errors) <= 0.15 * np.median(effect)
    # With several layers or few bits, rounding sends some tokens to other experts.
    assert np.mean(errors <= 0.045) >= (1 if case["moe_layers"] == 1 and case["dtype"] == "fp32" else 0.7)


@pytest.mark.parametrize("name", REWRITTEN)
def test_int8_on_the_cpu_matches_the_original(name, export, runtime, out, tmp_path):
    case, report = CASES[name], rewrite_exactly(export(name), out)
    before, after = (onnx.load(path, load_external_data=False) for path in (export(name), out))
    branches = 2 if find_nodes(before, "If") else 1
    assert len(find_nodes(after, "QMoE")) == len(report.layers) == case["moe_layers"] * branches
    for layer in report.layers:
        found = layer.experts, layer.top_k, layer.hidden, layer.intermediate
        assert found == (case["experts"], case["top_k"], case["hidden"], case["intermediate"])

    def float_weights(model):
        tensors = [*model.graph.initializer, *(a.t for node in find_nodes(model, "Constant") for a in node.attribute)]
        return sum(np.prod(t.dims) for t in tensors if len(t.dims) > 1 and "qmoe/" not in t.name)

    assert float_weights(before) - float_weights(after) >= report.cost.parameters
    assert len([t for t in after.graph.initializer if t.data_type == onnx.TensorProto.UINT8]) == 2 * case["moe_layers"]
    assert (list(after.graph.input), list(after.graph.output)) == (list(before.graph.input), list(before.graph.output))
    assert {f.name for f in after.functions} == {f.name for f in before.functions}
    on_cpu = functools.partial(first_output, runtime, name=name, provider="cpu", scratch=tmp_path)
    assert_computes_the_same(name, on_cpu, out, on_cpu(export(name)))


@pytest.mark.parametrize("name", sampled(REWRITTEN, 3))
def test_cuda_target_validates_with_made_inputs(name, export, out):
    validation = onnx_qmoe.rewrite(export(name), out, target="cuda").validation
    assert validation.verdict == "passed"
    assert all(layer.wiring is not None for layer in validation.layers)
    if validation.provider == "cuda":
        assert validation.qmoe_nodes_on_gpu == validation.qmoe_nodes
    else:
        assert any("nothing ran on CUDA" in line for line in validation.stand_ins)


@pytest.mark.gpu
@pytest.mark.parametrize("name", REWRITTEN)
def test_int8_on_cuda_matches_the_original(name, export, runtime, out, tmp_path):
    rewrite_exactly(export(name), out, target="cuda", device="cuda")
    expected = first_output(runtime, export(name), name, "cpu" if name == ORIGINAL_NEEDS_THE_CPU else "cuda", tmp_path)
    on_cuda = functools.partial(first_output, runtime, name=name, provider="cuda", scratch=tmp_path)
    assert_computes_the_same(name, on_cuda, out, expected)


@pytest.mark.webgpu
@pytest.mark.parametrize("name", [name for name in REWRITTEN if name not in WEBGPU_LACKS])
def test_int8_on_webgpu_matches_the_original(name, export, runtime, out, tmp_path):
    rewrite_exactly(export(name), out, target="webgpu")
    on_webgpu = functools.partial(first_output, runtime, name=name, provider="webgpu", scratch=tmp_path)
    assert_computes_the_same(name, on_webgpu, out, first_output(runtime, export(name), name, "cpu", tmp_path))


@pytest.mark.parametrize(("name", "lack"), WEBGPU_LACKS.items())
def test_the_others_are_refused_for_what_webgpu_lacks(name, lack, export):
    assert lack in onnx_qmoe.inspect(export(name), target="webgpu").error


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("deepseekv3-optimum_dropped-fp32", "among 16 experts, but the graph holds 8"),
        ("granitemoe-torchscript_baked-fp32", "fixed how many tokens each expert gets"),
        ("handwritten-dynamo-choice-fp32", "nothing shows that each token uses a fixed top k"),
        ("llama-optimum-fp32", "looks like a dense model"),
    ],
)
def test_refusals_say_why_and_write_nothing(name, reason, export, out):
    assert CASES[name]["expect"] != "rewrite"
    with pytest.raises(onnx_qmoe.RefusedError, match=reason) as raised:
        onnx_qmoe.rewrite(export(name), out, allow_partial=True)
    assert not out.parent.exists()
    assert all(layer.remedy and layer.node and layer.cost.bytes_before for layer in raised.value.report.layers)


def test_routed_attention_is_reported_and_left_alone(export):
    report = onnx_qmoe.inspect(export("jetmoe-dynamo-default-fp32"))
    assert report.ok
    assert any("262 kB of routed attention" in note for note in report.notes)


def test_a_probe_that_the_original_cannot_run_is_reported(export, out):
    report = onnx_qmoe.rewrite(export("mixtral-torchscript-fp32"), out)
    assert "a single token" in report.layers[0].skipped_probes
