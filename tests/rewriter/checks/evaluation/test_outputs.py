"""What an output holds decides its figures."""

import numpy as np
import pytest
from helpers import drawn, on_token_ids, rename_output, sampled, save, then
from onnx import helper
from synthetic import Spec, make_model
from tokenizer_file import write_tokenizer

import onnx_qmoe

VOCABULARY = 100
IDS = np.random.default_rng(0).integers(VOCABULARY, size=(2, 20))


def headed(width, gain, *last, name="logits", declared=True):
    model = then(on_token_ids(make_model(Spec()), drawn(VOCABULARY, 64) * 10), "MatMul", gain * drawn(64, width))
    for op_type in last:
        then(model, op_type)
    if declared:
        model.graph.output[0].type.tensor_type.shape.dim[-1].dim_value = width
    return rename_output(model, name)


def log_softmax(logits):
    return logits - np.log(np.exp(logits.astype(np.float64)).sum(axis=-1, keepdims=True))


@pytest.mark.parametrize("declared", [True, False])
def test_one_score_has_no_kl_but_an_error(declared):
    [figures] = onnx_qmoe.evaluate(*(headed(1, sign, declared=declared) for sign in (1, -1))).models
    assert (figures.kl, figures.top1, figures.relative_error) == (None, None, pytest.approx(2))


def test_scores_that_do_not_compete_have_none_either():
    [figures] = onnx_qmoe.evaluate(*(headed(VOCABULARY, gain, "Sigmoid", name="probs") for gain in (1, 0.5))).models
    assert figures.kl is None and figures.relative_error > 0.1


@pytest.mark.parametrize("ends", [("Softmax", "Softmax"), ("LogSoftmax", "Softmax"), ("Softmax", "Identity")])
@pytest.mark.parametrize("name", sampled(["probs", "logits"], 2))
def test_probabilities_give_the_figures_of_their_logits(ends, name):
    inputs = {"input_ids": IDS}
    expected = onnx_qmoe.evaluate(headed(VOCABULARY, 1), headed(VOCABULARY, 0.5), inputs=inputs)
    models = [headed(VOCABULARY, gain, end, name=name) for gain, end in zip((1, 0.5), ends, strict=True)]
    got = onnx_qmoe.evaluate(*models, inputs=inputs)
    assert got.models[0].kl == pytest.approx(expected.models[0].kl, rel=1e-4) and got.models[0].kl > 0.05
    assert got.original.perplexity == pytest.approx(expected.original.perplexity, rel=1e-4)


def test_a_classifier_gets_the_errors_that_a_softmax_would_hide():
    shifted = then(headed(5, 1), "Add", 3.0)
    shifted.graph.output[0].type.tensor_type.shape.dim[-1].dim_value = 5
    [figures] = onnx_qmoe.evaluate(headed(5, 1), shifted).models
    assert figures.kl < 1e-9 and figures.relative_error > 1


def test_every_output_of_such_a_model_counts():
    models = [headed(5, 1), headed(5, 1)]
    for model, op_type in zip(models, ("Identity", "Neg"), strict=True):
        model.graph.node.append(helper.make_node(op_type, ["logits"], ["end_logits"]))
        model.graph.output.add().CopyFrom(model.graph.output[0])
        model.graph.output[1].name = "end_logits"
    assert onnx_qmoe.evaluate(*models).models[0].relative_error == pytest.approx(2)


def test_the_second_half_of_each_whole_sequence_is_scored_as_llama_perplexity_does(run, tmp_path):
    models = [save(headed(VOCABULARY, gain), tmp_path / f"{gain}.onnx") for gain in (1, 0.5)]
    write_tokenizer(tmp_path)
    ids = np.random.default_rng(0).integers(36, size=2 * 512 + 300)
    (tmp_path / "text.txt").write_text("".join(np.base_repr(each, 36).lower() for each in ids))
    result = onnx_qmoe.evaluate(*models, text=tmp_path / "text.txt")

    windows = ids[:1024].reshape(2, 512)
    before, after = (log_softmax(run(path, {"input_ids": windows})["logits"])[:, 256:511] for path in models)
    assert result.models[0].kl_second_half == pytest.approx((np.exp(before) * (before - after)).sum(axis=-1).mean())
    for figures, logs in ((result.original, before), (result.models[0], after)):
        surprise = -np.take_along_axis(logs, windows[:, 257:, None], axis=-1)
        assert figures.perplexity_second_half == pytest.approx(np.exp(surprise.mean()))
