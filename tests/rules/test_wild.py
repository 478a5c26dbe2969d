"""Custom layers, broken traces and exports that another tool has processed: each meets its case.json."""

import numpy as np
import onnx
import pytest
from helpers import WILD_CASES, find_nodes, rewrite_exactly, sampled

import onnx_qmoe

REWRITTEN = [name for name, case in WILD_CASES.items() if case["expect"] == "rewrite"]
REASONS = {
    "choice_gather-ts": "its experts pick tokens",
    "molora-ts": "two products with no activation",
    "norm_inside-ts": "normalise inside",
    "old9-ts": "opset 9",
    "slot_if-ts": "15 of 16 branches",
    "smear-ts": "averages its experts' weights",
    "baked_numpy-ts": "trace fixed how many tokens each expert gets.*Slice .* cuts the sorted rows at 0, 34",
    "baked_unique-ts": "trace fixed which experts run",
    "baked_items-ts": "trace fixed which experts run.*TopK .* best of 8 scores",
    "baked_argmax-ts": "trace fixed which experts run.*ReduceMax .* best of 8 scores",
    "scattered_buffers-dynamo": "ScatterND .* writes the tokens into buffers",
    "linear_experts-ts": "one product each",
    "activation_last-ts": "no rule knows what Relu .* does to their outputs",
    "soft_moe-ts": "mixes the tokens",
    "sort_tensor_slices-ts": "keeps only one of each token's k results",
    "conv1x1-dynamo": "1x1 convolutions",
    "conv3x3-ts": "convolutions of size 3x3, which mix neighbouring positions",
    "deepseekref-ts": r"trace fixed how many tokens each expert gets.*Reshape .* the shape \[64\]",
    "guarded-script": "its experts are inside If",
    "lora-ts": "unmerged LoRA",
    "mixtral-ts-eager": "trace fixed how many experts get a token",
    "nllb_moe-ts": "among 8 experts, but the graph holds 2",
    "nomictolist-ts": "trace fixed which tokens each expert gets.*the rows 2, 12, 15",
    "post-masked-dynamic": "activations are quantized too",
    "scriptloop-script": "its experts are inside Loop",
    "threelayer-ts": "3 layers of weights",
    "wheremask-ts-opset12": "opset 12",
}


def feeds_for(path):
    """The case's own inputs, or drawn ones of several token counts."""
    if path.with_name("feeds.npz").exists():
        return [dict(np.load(path.with_name("feeds.npz")))]
    draw = np.random.default_rng(0).standard_normal
    return [{"x": draw((*shape, 64), np.float32)} for shape in ((1, 1), (3, 1), (1, 70), (4, 130))]


def assert_same_function(before, after, run, provider):
    for feeds in feeds_for(before):
        expected, got = (next(iter(run(*each).values())) for each in ((before, feeds), (after, feeds, provider)))
        sizes = np.linalg.norm(expected - feeds.get("x", 0), axis=-1)
        assert (np.linalg.norm(got - expected, axis=-1) <= 0.05 * np.maximum(sizes, 0.2 * sizes.max())).all()


@pytest.mark.parametrize("name", sampled(REWRITTEN, 2))
def test_a_rewrite_holds_at_other_token_counts(name, export, run, out):
    case, report = WILD_CASES[name], rewrite_exactly(export(name), out, no_validate=False)
    [layer] = report.layers
    assert (layer.experts, layer.top_k) == (case["experts"], case["top_k"])
    assert report.validation.verdict == "passed"
    assert not find_nodes(onnx.load(out), "NonZero")
    assert_same_function(export(name), out, run, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("name", REWRITTEN)
def test_a_rewrite_holds_on_cuda(name, export, run, out):
    validation = rewrite_exactly(export(name), out, target="cuda", no_validate=False).validation
    assert (validation.verdict, validation.qmoe_nodes_on_gpu) == ("passed", 1)
    assert_same_function(export(name), out, run, "cuda")


@pytest.mark.parametrize("name", [name for name, case in WILD_CASES.items() if case["expect"] in ("refuse", "either")])
def test_a_refusal_is_one_layer_with_its_true_reason(name, export, out):
    with pytest.raises(onnx_qmoe.RefusedError, match=REASONS[name]) as raised:
        onnx_qmoe.rewrite(export(name), out)
    [layer] = raised.value.report.layers
    assert layer.remedy and layer.cost.bytes_before


@pytest.mark.parametrize("name", [name for name, case in WILD_CASES.items() if case["expect"] == "none"])
def test_a_gate_or_a_classifier_is_no_router(name, export):
    assert "no MoE layer" in onnx_qmoe.inspect(export(name)).error


def with_packed_products(path, op_type):
    """As ONNX Runtime's quantizers leave it: they pass over a weight that a trace shares through an Identity."""
    model = onnx.load(path)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    sizes = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    for node in (node for node in find_nodes(model, "MatMul") if node.input[1] in sizes):
        (columns, rows), name = sizes[node.input[1]], node.output[0]
        codes, scales = np.zeros((rows, columns // 32, 16), np.uint8), np.ones(rows * columns // 32, np.float32)
        arrays = {f"{name}.codes": codes.ravel() if op_type == "MatMulBnb4" else codes, f"{name}.scales": scales}
        model.graph.initializer.extend(map(onnx.numpy_helper.from_array, arrays.values(), arrays))
        settings = {"domain": "com.microsoft", "K": columns, "N": rows, "block_size": 32}
        node.CopyFrom(onnx.helper.make_node(op_type, [node.input[0], *arrays], node.output, **settings))
    return model


@pytest.mark.parametrize(
    ("name", "op_type", "reason"),
    [
        ("widegemm-ts", "MatMulBnb4", "its experts are already NF4 or FP4"),
        ("slotloop-ts", "MatMulBnb4", "its experts are already NF4 or FP4"),
        ("slotloop-ts", "MatMulNBits", "a quantizer has changed its weights for only some"),
    ],
)
def test_what_a_quantizer_left_unreadable_is_named(name, op_type, reason, export):
    [layer] = onnx_qmoe.inspect(with_packed_products(export(name), op_type)).layers
    assert reason in layer.reason and "the float" in layer.remedy


def test_the_remedy_for_an_old_opset_works(export, run, out):
    converted = onnx.version_converter.convert_version(onnx.load(export("wheremask-ts-opset12")), 13)
    rewrite_exactly(converted, out)
    assert_same_function(export("wheremask-ts-opset12"), out, run, "cpu")


@pytest.mark.parametrize(
    ("name", "note"), [("kthvalue-dynamo", "tie exactly"), ("softdense-ts", "every expert still runs")]
)
def test_what_differs_or_stays_slow_is_noted(name, note, export):
    assert any(note in each for each in onnx_qmoe.inspect(export(name)).notes)
