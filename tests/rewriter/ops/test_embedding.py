import numpy as np
import onnx
import onnx_ir as ir
import pytest
from helpers import array_named, change_tensor, errors_by_token, find_nodes, save, tensor_named
from onnx import TensorProto, helper, numpy_helper
from synthetic import Spec, make_model

import onnx_qmoe

TARGETS = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("webgpu", marks=pytest.mark.webgpu)]
VOCABULARY = 101
IDS = {"input_ids": np.array([[0, 5, 100, -1], [7, 7, 33, 64]])}


def language_model(head="own", hidden=64, dtype="fp32", declares_ids=True):
    """An embedding, a layer and a head, which is its `own`, a `copy` of the table, or the table `transposed`."""
    model, random = make_model(Spec("fused-moe", hidden=hidden, dtype=dtype)), np.random.default_rng(0)
    graph, kind = model.graph, model.graph.input[0].type.tensor_type.elem_type
    table, other = random.standard_normal((2, VOCABULARY, hidden)).astype(helper.tensor_dtype_to_np_dtype(kind))
    graph.initializer.append(numpy_helper.from_array(table, "table"))
    graph.node.insert(0, helper.make_node("Gather", ["table", "input_ids"], ["x"]))
    if head == "transposed":
        graph.node.append(helper.make_node("Transpose", ["table"], ["head"]))
    else:
        graph.initializer.append(numpy_helper.from_array((table if head == "copy" else other).T.copy(), "head"))
    graph.node.append(helper.make_node("MatMul", ["y", "head"], ["logits"]))
    shape = ["batch", "length"] if declares_ids else None
    graph.input[0].CopyFrom(helper.make_tensor_value_info("input_ids", TensorProto.INT64, shape))
    graph.output[0].CopyFrom(helper.make_tensor_value_info("logits", kind, ["batch", "length", VOCABULARY]))
    graph.output.append(helper.make_tensor_value_info("x", kind, ["batch", "length", hidden]))
    return model


def tables_in(path):
    return [tensor.name for tensor in onnx.load(path).graph.initializer if VOCABULARY in tensor.dims]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("hidden", [64, 80])
@pytest.mark.parametrize(("head", "tables"), [("own", 2), ("copy", 1), ("transposed", 1)])
def test_the_embedding_is_quantized_and_a_tied_table_is_stored_once(head, tables, hidden, target, run, out):
    model = language_model(head, hidden, "fp16" if target == "cuda" else "fp32")
    report = onnx_qmoe.rewrite(model, out, dense="auto", target=target)
    assert report.validation.verdict == "passed" and not report.validation.advice
    assert [name.split("/")[-1] for name in tables_in(out)] == ["codes", "scales"] * tables
    assert [site.kind for site in report.dense] == (["tied"] if tables == 1 else ["product", "embedding"])
    expected = array_named(model, "table")[IDS["input_ids"]]
    assert errors_by_token(run(out, IDS, target)["x"], expected).max() < 0.01


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("head", ["own", "copy"])
def test_a_tight_size_puts_the_table_in_int4(head, target, run, out):
    model = language_model(head, 256, "fp16")
    with pytest.raises(onnx_qmoe.UsageError, match="the least that works") as refusal:
        onnx_qmoe.rewrite(model, out, dense="auto", target=target, max_size=1)
    report = onnx_qmoe.rewrite(model, out, dense="auto", target=target, max_size=str(refusal.value).split()[-1])
    assert {site.format for site in report.dense} == {"int4"} and report.validation.verdict == "passed"
    errors = errors_by_token(run(out, IDS, target)["x"], array_named(model, "table")[IDS["input_ids"]])
    assert errors.min() > 0.03 and errors.max() < 0.15


def test_a_head_that_differs_in_one_number_is_not_tied():
    model = language_model("copy")
    change_tensor(model, "head", lambda head: head.__setitem__((63, 100), 0.5))
    assert [site.kind for site in onnx_qmoe.inspect(model, dense="auto").dense] == ["product", "embedding"]


def test_ids_of_unknown_rank_are_served(run, out):
    onnx_qmoe.rewrite(model := language_model("copy", declares_ids=False), out, dense="auto", target="cpu", inputs=IDS)
    assert errors_by_token(run(out, IDS)["x"], array_named(model, "table")[IDS["input_ids"]]).max() < 0.01


@pytest.mark.parametrize("options", [{}, {"dense": "int8"}, {"dense": "auto", "exclude": "table"}], ids=str)
def test_only_auto_takes_the_embedding(options, out):
    onnx_qmoe.rewrite(model := language_model(), out, target="cpu", **options)
    assert np.array_equal(array_named(onnx.load(out), "table"), array_named(model, "table"))


def test_a_table_that_must_stay_for_another_reader_is_not_stored_again():
    model = language_model("transposed")
    find_nodes(model, "MatMul")[-1].CopyFrom(
        helper.make_node("Einsum", ["y", "head"], ["logits"], equation="bsh,hv->bsv")
    )
    assert onnx_qmoe.inspect(model, dense="auto").dense == []


@pytest.mark.parametrize("head", ["own", "copy"])
def test_a_damaged_row_that_no_run_reads_fails_validation(head, out):
    onnx_qmoe.rewrite(model := language_model(head), out, dense="auto", target="cpu", no_validate=True)
    result = onnx.load(out)
    change_tensor(result, find_nodes(result, "GatherBlockQuantized")[0].input[0], lambda codes: codes[90].fill(3))
    failures = onnx_qmoe.validate(model, result, inputs=IDS).validation.failures
    assert any("its embedding matrix" in failure.message for failure in failures)


def test_the_pass_gives_what_inspect_says(run, tmp_path):
    source = save(language_model("copy"), tmp_path / "in.onnx")
    ir.save(onnx_qmoe.QMoEPass(dense="auto", target="portable")(ir.load(source)).model, result := tmp_path / "out.onnx")
    [site] = onnx_qmoe.inspect(source, dense="auto", target="portable").dense
    written = [tensor_named(onnx.load(result), name) for name in tables_in(result)]
    assert site.format == "int8" and site.bytes_after == sum(len(tensor.raw_data) for tensor in written)
    assert onnx_qmoe.validate(source, result).validation.verdict == "passed"


def test_an_id_beyond_the_table_is_bad_calibration_data(out):
    with pytest.raises(onnx_qmoe.InputError, match="no embedding for the id 500"):
        onnx_qmoe.rewrite(language_model(), out, dense="auto", calibration=[{"input_ids": np.full((1, 40), 500)}])
