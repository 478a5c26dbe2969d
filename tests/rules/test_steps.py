"""However a threshold on a size, a position or a count is spelt, it stays in the graph or the layer is refused."""

import numpy as np
import onnx
import pytest
from helpers import errors_by_token, find_nodes, rewrite_exactly, sampled
from limits import Editor
from onnx import TensorProto
from spellings import LONG, SPELLINGS, again, tokens
from synthetic import Spec, make_model

import onnx_qmoe

SIZES = {"hidden": 32, "inner": 32, "residual": False}
ROWS = {"nonzero-loop": "Slice", "sorted-groups": "Div"}  # what gives the row numbers
NO_INDEX_OPERATOR = ("a_shift", "a_root", "an_offset_and_a_relu", "a_triangle")
NO_WEIGHT = ("a_shift", "a_triangle", "the_larger_of_two_by_a_sort")  # these are refused among the weights too


def inputs(batch, sequence, hidden=32):
    return {"x": np.random.default_rng(0).standard_normal((batch, sequence, hidden), np.float32)}


def wrong_tokens(run, model, other, feeds):
    got, expected = (next(iter(run(each, feeds).values())) for each in (model, other))
    sizes = np.linalg.norm(expected, axis=-1)
    return int(np.sum(~(np.linalg.norm(got - expected, axis=-1) <= 0.06 * np.maximum(sizes, 0.2 * sizes.max()))))


def editor_of_rows(form, expert=-1, **sizes):
    model = make_model(Spec(form, **SIZES | sizes))
    return Editor(model, find_nodes(model, ROWS[form])[expert].output[0])


def redirect(edit, beyond):
    """The rows for which `beyond` is not zero read the first token instead."""
    edit.finish(edit.op("Where", edit.op("Cast", beyond, to=TensorProto.BOOL), 0, edit.old))
    return edit.model


def refusal_of(model):
    [layer] = onnx_qmoe.inspect(model).layers
    assert layer.status == "refused"
    return layer.reason


@pytest.mark.parametrize("form", sampled(ROWS, 2))
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_threshold_among_the_rows_is_refused_by_name(name, form, run, out):
    edit = editor_of_rows(form)
    model, plain = redirect(edit, SPELLINGS[name](edit, edit.old)), make_model(Spec(form, **SIZES))
    assert not wrong_tokens(run, model, plain, inputs(1, 30)) and wrong_tokens(run, model, plain, inputs(1, LONG))
    if form == "nonzero-loop" and name in NO_INDEX_OPERATOR:  # the edited expert stays in the graph, whole
        assert rewrite_exactly(model, out).layers[0].experts == 3
        assert not wrong_tokens(run, out, model, inputs(1, LONG))
    else:
        assert "_edit_" in refusal_of(model)


@pytest.mark.parametrize("name", sampled([name for name in SPELLINGS if name not in NO_WEIGHT], 2))
def test_a_threshold_in_the_weights_is_kept(name, run, out):
    model = make_model(Spec(**SIZES))
    edit = Editor(model, find_nodes(model, "Div")[0].output[0])
    beyond = SPELLINGS[name](edit, edit.op("Range", 0, tokens(edit), 1))
    edit.keep(edit.op("Reshape", edit.op("Equal", beyond, 0), [1, -1, 1]))
    rewrite_exactly(model, out)
    assert not wrong_tokens(run, out, model, inputs(1, LONG))


def test_the_refusal_names_the_division_that_goes_too_far():
    edit = editor_of_rows("nonzero-loop", experts=16)
    model = redirect(edit, again(3, lambda value: edit.op("Div", value, 16), edit.old))
    assert f"Div '{find_nodes(model, 'Div')[2].name}' can put a step as late as 256" in refusal_of(model)


@pytest.mark.parametrize("divisor", [16, 40, 64])
@pytest.mark.parametrize("of", ["rows", "places"])
def test_the_probes_pass_a_near_step_for_every_expert(of, divisor):
    edit = editor_of_rows("nonzero-loop", expert=37, experts=64, k=8)
    numbers = edit.old if of == "rows" else edit.positions(edit.old, 0, 2)
    edit.finish(
        edit.op("Mod", edit.old, divisor)
        if of == "rows"
        else edit.op("Gather", edit.old, edit.op("Mod", edit.op("Reshape", numbers, [-1]), divisor))
    )
    reason = refusal_of(edit.model)
    assert "from a weighted sum" in reason and "_edit_Mod" in reason


def test_the_probes_try_each_size_that_a_comparison_singles_out():
    edit = editor_of_rows("sorted-groups")
    assert "_edit_Equal" in refusal_of(redirect(edit, edit.op("Equal", edit.size("x", 1), 2)))


def test_the_probes_pass_a_step_along_two_axes_at_once():
    edit = editor_of_rows("sorted-groups")
    both = edit.op("And", *(edit.op("Greater", edit.size("x", axis), 2) for axis in (0, 1)))
    assert "_edit_Greater" in refusal_of(redirect(edit, both))


def test_a_sort_key_with_a_fixed_multiple_is_refused():
    model = make_model(Spec("sorted-groups", **SIZES))
    sort = find_nodes(model, "TopK")[1]
    edit = Editor(model, sort.input[0])
    edit.finish(edit.op("Add", edit.op("Mul", edit.old, 4096), edit.positions(edit.old, 0, 1)))
    assert onnx_qmoe.inspect(model).layers[0].status == "refused"


def flat_size(e):
    return e.op("Mul", e.size("x", 0), e.size("x", 1))


def by_sequence(e, rows):
    return e.op("Add", e.op("Mul", e.op("Div", rows, tokens(e)), tokens(e)), e.op("Mod", rows, tokens(e)))


def with_a_spelt_remainder(e, rows):
    whole = e.op("Mul", e.op("Div", rows, 3), 3)
    return e.op("Add", whole, e.op("Sub", rows, whole))


HARMLESS = {
    "a wrapped index": lambda e, rows: e.op("Where", e.op("Less", rows, 0), e.op("Add", rows, flat_size(e)), rows),
    "a clamp at zero": lambda e, rows: e.op("Max", rows, 0),
    "a remainder by the tokens": lambda e, rows: e.op("Mod", rows, flat_size(e)),
    "batch row and position": by_sequence,
    "a spelt remainder": with_a_spelt_remainder,
    "times and by four": lambda e, rows: e.op("Div", e.op("Mul", rows, 4), 4),
    "through int32": lambda e, rows: e.op("Cast", e.op("Cast", rows, to=TensorProto.INT32), to=TensorProto.INT64),
    "through float32": lambda e, rows: e.op("Cast", e.op("Cast", rows, to=TensorProto.FLOAT), to=TensorProto.INT64),
    "a lookup in a range": lambda e, rows: e.op("Gather", e.op("Range", 0, flat_size(e), 1), rows),
}


@pytest.mark.parametrize("form", ROWS)
@pytest.mark.parametrize("name", HARMLESS)
def test_arithmetic_that_hides_nothing_is_rewritten(name, form, run, out):
    edit = editor_of_rows(form)
    edit.finish(HARMLESS[name](edit, edit.old))
    rewrite_exactly(edit.model, out)
    assert errors_by_token(*(run(each, inputs(3, 700))["y"] for each in (out, edit.model))).max() < 0.06


def test_a_weight_whose_sign_overflows_is_refused():
    model = make_model(Spec(**SIZES))
    edit = Editor(model, find_nodes(model, "Div")[0].output[0])
    narrow = edit.op("Cast", edit.positions("x", 1, 3), to=TensorProto.INT8)
    edit.finish(edit.op("Mul", edit.old, edit.op("Cast", narrow, to=TensorProto.FLOAT)))
    assert "can be negative" in refusal_of(model)


def round_trip(edit, to, factor=None):
    value = edit.op("Cast", edit.old, to=to)
    if factor is not None:
        value = edit.op("Add", edit.op("Mul", value, edit.constant(factor, np.float32)), edit.constant(0.9, np.float32))
        value = edit.op("Cast", value, to=TensorProto.INT64)
    return edit.op("CastLike", value, edit.old)


@pytest.mark.parametrize(
    ("to", "factor"), [(TensorProto.UINT8, None), (TensorProto.FLOAT16, None), (TensorProto.FLOAT, 0.999)]
)
def test_counts_that_give_two_tokens_one_place_are_refused(to, factor, export):
    model = onnx.load(export("deepspeed-dynamo"))
    edit = Editor(model, find_nodes(model, "CumSum")[0].output[0])
    edit.finish(round_trip(edit, to, factor))
    reason = refusal_of(model)
    assert "_edit_" in reason and "two tokens one place" in reason
