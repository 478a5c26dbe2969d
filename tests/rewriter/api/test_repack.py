import numpy as np
import onnx
import pytest
from helpers import attributes_of, change_tensor, errors_by_token, find_nodes, inputs_for, set_attributes
from synthetic import Spec, make_model

import onnx_qmoe

SPEC = Spec("fused-moe", dtype="fp16", bias=True, activation="swiglu_clamped", residual=False)


def weights_of(path):
    return [tensor.raw_data for tensor in onnx.load(path).graph.initializer if "/fc" in tensor.name]


@pytest.fixture
def rewritten(tmp_path):
    def write(target, spec=SPEC, **options):
        onnx_qmoe.rewrite(
            make_model(spec), path := tmp_path / f"{target}.onnx", target=target, no_validate=True, **options
        )
        return path

    return write


@pytest.mark.parametrize(
    "options", [{}, {"format": "int8", "block_size": "channel"}, {"zero_points": True}, {"format": "mxfp4"}], ids=str
)
@pytest.mark.parametrize(("source", "target"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_repacking_gives_the_bytes_of_a_direct_rewrite(source, target, options, rewritten, out):
    spec = (
        Spec("fused-moe", dtype="fp16", bias=True)
        if options.get("format") != "mxfp4"
        else Spec("fused-moe", dtype="fp16")
    )
    assert onnx_qmoe.repack(rewritten(source, spec, **options), out, target=target).validation.verdict == "passed"
    assert weights_of(out) == weights_of(rewritten(target, spec, **options))


def test_fusion_2_becomes_fusion_1_so_that_the_cpu_runs_it(rewritten, out):
    model = onnx.load(original := rewritten("portable"))
    for name in ("codes", "scales", "bias"):
        change_tensor(
            model, f"qmoe/layer0/fc1_{name}", lambda array: np.concatenate([array[:, ::2], array[:, 1::2]], axis=1)
        )
    set_attributes(find_nodes(model, "QMoE")[0], swiglu_fusion=2)
    onnx_qmoe.repack(model, out, target="cpu")
    assert attributes_of(find_nodes(onnx.load(out), "QMoE")[0])["swiglu_fusion"] == 1
    assert weights_of(out) == weights_of(original)


def test_a_float32_model_is_padded_and_cast_for_cuda(rewritten, run, out):
    source = rewritten("cpu", spec := Spec(hidden=96, inner=32, router="softmax", residual=False))
    report = onnx_qmoe.repack(source, out, target="portable")
    assert (report.layers[0].padded_hidden, report.layers[0].dtype) == (128, "float16") and "rounded" in report.notes[0]
    # The cpu target rounds its activations to int8.
    assert errors_by_token(*(run(each, inputs_for(spec))["y"] for each in (out, source))).max() < 0.025


def test_an_unmarked_layout_is_asked_for(rewritten, out):
    set_attributes(find_nodes(model := onnx.load(rewritten("cuda")), "QMoE")[0], weights_prepacked=None)
    with pytest.raises(onnx_qmoe.UsageError, match="--source-layout"):
        onnx_qmoe.repack(model, out, target="portable")
    onnx_qmoe.repack(model, out, target="portable", source_layout="cuda")
    assert weights_of(out) == weights_of(rewritten("portable"))


def test_what_cannot_be_lossless_is_refused(rewritten, out):
    with pytest.raises(onnx_qmoe.RefusedError, match="has no geglu"):
        onnx_qmoe.repack(rewritten("cuda", Spec(activation="geglu_tanh")), out, target="cpu")
    with pytest.raises(onnx_qmoe.RefusedError, match="no QMoE node"):
        onnx_qmoe.repack(make_model(), out, target="cpu")


def test_the_branches_of_an_if_keep_sharing_their_weights(export, tmp_path, out):
    onnx_qmoe.rewrite(
        export("qwen3moe-optimum_merged-fp32"), source := tmp_path / "cuda.onnx", target="cuda", no_validate=True
    )
    onnx_qmoe.repack(source, out, target="portable")
    assert len(weights_of(out)) == 4


def test_tokens_over_capacity_raise_no_alarm(export, out, tmp_path):
    onnx_qmoe.rewrite(export("switch_own-ts"), first := tmp_path / "portable.onnx", target="portable", no_validate=True)
    assert onnx_qmoe.repack(first, out, target="cpu").validation.verdict == "passed"
