import numpy as np
import onnx
import onnx_ir as ir
import pytest
from helpers import attributes_of, change_tensor, errors_by_token, feeds_of, find_nodes, sampled

import onnx_qmoe

TARGETS = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("webgpu", marks=pytest.mark.webgpu)]


def merged_nodes(model):
    linears = {node.output[0]: node for node in find_nodes(model, "MatMulNBits")}
    return [(linears[split.input[0]], split) for split in find_nodes(model, "Split") if split.input[0] in linears]


@pytest.mark.parametrize(
    ("name", "groups"),
    sampled(
        [
            ("mixtral-mobius-fp32", [3]),
            ("qwen2_moe-dynamo-batched_mm-noopt-fp32", [3, 2]),  # Gemms with biases, and a shared expert
            ("qwen3moe-optimum_merged-fp32", [3, 3]),  # two branches
        ],
        3,
    ),
)
def test_siblings_become_one_node(name, groups, export, run, out):
    report = onnx_qmoe.rewrite(export(name), out, format="int8", dense="int8", target="cpu")
    assert [len(split.output) for _, split in merged_nodes(onnx.load(out))][: len(groups)] == groups
    got, expected = (run(each, feeds_of(name))["logits"] for each in (out, export(name)))
    assert report.validation.verdict == "passed" and np.median(errors_by_token(got, expected)) < 0.04


@pytest.mark.parametrize("target", TARGETS)
def test_merged_linears_run_on_every_provider(target, export, out):
    report = onnx_qmoe.rewrite(export("qwen3moe-mobius_cuda-fp16"), out, dense="int4", target=target)
    assert len(merged_nodes(onnx.load(out))) == 2 and report.validation.verdict == "passed"


def test_the_branches_of_an_if_share_the_merged_tensors(export, out):
    onnx_qmoe.rewrite(export("qwen3moe-optimum_merged-fp32"), out, dense="int4", no_validate=True)
    (one, _), (other, _) = merged_nodes(onnx.load(out))
    assert one.input[1:] == other.input[1:]


def test_the_pass_fills_a_merged_tensor_as_the_stream_does(export, out):
    onnx_qmoe.rewrite(source := export("mixtral-mobius-fp32"), out, dense="int4", target="portable", no_validate=True)
    model = onnx_qmoe.QMoEPass(dense="int4", target="portable")(ir.load(source)).model
    written = ir.load(out).graph.initializers
    names = [name for name in written if name.startswith("qmoe/dense")]
    assert names and all(
        model.graph.initializers[n].const_value.tobytes() == written[n].const_value.tobytes() for n in names
    )


@pytest.mark.parametrize("fault", ["swapped outputs", "a damaged sibling"])
def test_each_sibling_is_validated(fault, export, out):
    onnx_qmoe.rewrite(source := export("mixtral-mobius-fp32"), out, dense="int8", target="cpu", no_validate=True)
    linear, split = merged_nodes(model := onnx.load(out))[0]
    if fault == "swapped outputs":
        split.output[1], split.output[2] = split.output[2], split.output[1]
    else:
        change_tensor(model, linear.input[1], lambda codes: codes[-1].fill(0))
    assert "the weights of MatMulNBits" in onnx_qmoe.validate(source, model).error


@pytest.mark.parametrize(("target", "level"), [("cpu", 4), ("portable", 4), ("cuda", None)])
def test_int8_linears_take_the_cpus_fast_kernel(target, level, export, out):
    onnx_qmoe.rewrite(export("mixtral-mobius-fp32"), out, dense="int8", target=target, no_validate=True)
    assert {attributes_of(node).get("accuracy_level") for node in find_nodes(onnx.load(out), "MatMulNBits")} == {level}
