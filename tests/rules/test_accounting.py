"""Whatever decides a token's weight stays in the graph, or is understood, or the layer is refused."""

import collections
import functools
import os
import random

import numpy as np
import onnx
import pytest
from helpers import find_nodes, inputs_for, insert_after, rewrite_exactly, sampled
from limits import LARGEST_THRESHOLD, Editor, draw_limit
from synthetic import FORMS, Spec, make_model

import onnx_qmoe
from onnx_qmoe.execution.runtime import RuntimeFailure

EDITS_PER_LAYER = int(os.environ.get("ONNX_QMOE_LIMITS", "3"))
SPEC = Spec(hidden=32, inner=32, residual=False)


def tokens(batch, sequence, hidden=32, alike=False):
    """Tokens that are alike crowd the same experts."""
    x = np.random.default_rng(batch).standard_normal((batch, sequence, hidden), np.float32)
    return {"x": x[:1, :1] + 0.05 * x if alike else x}


def agrees(got, expected):
    sizes = np.linalg.norm(expected, axis=-1)
    errors = np.linalg.norm(got - expected, axis=-1) if got.shape == expected.shape else np.inf
    return bool(np.all(errors <= 0.06 * np.maximum(sizes, 0.2 * sizes.max())))


LIMITS = {
    "a running count of hits": (lambda e, hits: e.op("LessOrEqual", e.counts(hits, 1), 64), (1, 400)),
    "the position": (lambda e, _: e.op("Less", e.positions("x", 1, 3), 512), (2, 600)),
    "the sequence length": (lambda e, _: e.op("Less", e.size("x", 1), 1024), (1, 1030)),
    "the batch row": (lambda e, _: e.op("Less", e.positions("x", 0, 3), 2), (4, 5)),
    "a capacity from the batch": (
        lambda e, hits: e.op("Less", e.counts(hits, 1), e.op("Mul", e.size("x", 0), 300)),
        (1, 900),
    ),
}


@pytest.mark.parametrize("experts", [slice(None), slice(2, 3)], ids=["every expert", "one expert"])
@pytest.mark.parametrize("name", LIMITS)
def test_a_limit_on_the_weights_is_kept(name, experts, run, out):
    (condition, shape), model = LIMITS[name], make_model(SPEC)
    for weight in [node.output[0] for node in find_nodes(model, "ReduceSum")[1:]][experts]:
        edit = Editor(model, weight)
        edit.keep(condition(edit, edit.old))
    report = rewrite_exactly(model, out, no_validate=False)
    assert (report.layers[0].top_k, report.validation.verdict) == (2, "passed")
    expected = run(model, tokens(*shape))["y"]
    assert not agrees(run(make_model(SPEC), tokens(*shape))["y"], expected)
    assert agrees(run(out, tokens(*shape))["y"], expected)


def test_a_capacity_in_the_mask_of_a_nonzero_loop_is_kept(run, out):
    model = make_model(Spec("nonzero-loop", hidden=32, inner=32, residual=False))
    for hits in [node.output[0] for node in find_nodes(model, "Equal")]:
        edit = Editor(model, hits)
        edit.keep(edit.op("LessOrEqual", edit.counts(edit.old, 0), 64), np.bool_)
    assert rewrite_exactly(model, out).layers[0].top_k == 2
    assert agrees(*(run(each, tokens(2, 300))["y"] for each in (out, model)))


@pytest.mark.parametrize(
    ("form", "after", "op", "inputs"),
    [
        ("nonzero-loop", "Transpose", "Slice", ([0], [300], [0])),
        ("nonzero-loop", "Slice", "Min", (5000,)),
        ("nonzero-loop", "Slice", "Mod", (100_000,)),
        ("sorted-groups", "Range", "Slice", ([0], [20_000], [0])),
        ("sorted-groups", "Div", "Clip", (0, 4096)),
    ],
)
def test_a_limit_on_the_rows_is_refused_by_name(form, after, op, inputs):
    model = make_model(Spec(form))
    insert_after(model, find_nodes(model, after)[-1].output[0], op, *inputs)
    layer = onnx_qmoe.inspect(model).layers[0]
    assert layer.status == "refused" and f"_before_{op}'" in layer.reason


def test_a_fault_in_one_pair_of_slot_and_expert_is_kept(run, out):
    model = make_model(Spec(experts=64, k=8, hidden=32, inner=32, residual=False, router="sigmoid"))
    edit = Editor(model, find_nodes(model, "Cast")[37].output[0])
    edit.keep(edit.spares_a_pair(find_nodes(model, "TopK")[0].output[1], 5, 37, 8))
    assert rewrite_exactly(model, out).layers[0].top_k == 8
    assert agrees(*(run(each, tokens(2, 400))["y"] for each in (out, model)))


@pytest.mark.parametrize(("slot", "expert"), [(0, 0), (5, 37), (7, 63), (3, 20)])
def test_the_probes_reach_every_pair_of_slot_and_expert(slot, expert):
    model = make_model(Spec("gathered-weights", experts=64, k=8, hidden=32, inner=32))
    chosen = find_nodes(model, "GatherND")[0].input[1]
    edit = Editor(model, chosen)
    ids = edit.op("Reshape", edit.old, [-1, 8])
    moved = edit.op("Where", edit.spares_a_pair(ids, slot, expert, 8), ids, (expert + 1) % 64)
    edit.finish(edit.op("Reshape", moved, [-1, 1]))
    find_nodes(model, "GatherND")[1].input[1] = edit.old  # so that no one value is the router's choice
    assert "on the probe 'every expert in every slot'" in onnx_qmoe.inspect(model).layers[0].reason


def test_the_probes_try_each_token_axis_alone(runtime, monkeypatch):
    shapes, real = set(), type(runtime).run
    monkeypatch.setattr(
        type(runtime), "run", lambda self, feeds: shapes.add(feeds["input0"].shape) or real(self, feeds)
    )
    onnx_qmoe.inspect(make_model(SPEC))
    assert {(batch > 1, sequence > 1) for batch, sequence, _ in shapes} == {(a, b) for a in (0, 1) for b in (0, 1)}


def as_inputs(model, names):
    for tensor in model.graph.initializer:
        if tensor.name in names:
            model.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    return model


@pytest.mark.parametrize("form", sampled(FORMS, 2))
def test_an_initializer_that_is_an_input_too_is_never_taken_for_a_constant(form, run, out):
    spec = Spec(form, hidden=32, inner=32, bias=True, activation="swiglu_clamped", router="sigmoid", residual=False)
    for tensor in make_model(spec).graph.initializer:
        if ".experts.1" in tensor.name or ".experts.2" in tensor.name:
            continue
        model = as_inputs(make_model(spec), [tensor.name])
        try:
            rewrite_exactly(model, out, force=True)
        except onnx_qmoe.RefusedError as error:
            assert f"'{tensor.name}' is a graph input as well" in str(error)
            assert "take it out of the graph's inputs" in error.report.layers[0].remedy
            continue
        assert any(tensor.name in node.input for node in onnx.load(out).graph.node) and "experts" not in tensor.name
        default = onnx.numpy_helper.to_array(tensor)
        feeds = inputs_for(spec) | {tensor.name: np.asarray(1 - default) if default.dtype.kind == "f" else default}
        assert agrees(*(run(each, feeds)["y"] for each in (out, model)))


def test_a_matmul_whose_weights_are_an_input_stays_in_float(out):
    model = as_inputs(make_model(Spec(shared_first=True)), ["layers.0.shared.up"])
    assert rewrite_exactly(model, out, dense="int8").dense_matrices == 2
    assert [value.name for value in onnx.load(out).graph.input] == ["x", "layers.0.shared.up"]


@pytest.mark.parametrize("ir_version", [3, 10])
def test_an_export_that_lists_every_initializer_is_rewritten_with_a_note(ir_version, out):
    model = make_model(SPEC)
    model = as_inputs(model, [tensor.name for tensor in model.graph.initializer])
    model.ir_version = ir_version
    report = rewrite_exactly(model, out, no_validate=False)
    assert any("lists every initializer as an input" in note for note in report.notes)
    assert [value.name for value in onnx.load(out).graph.input] == ["x"] and report.validation.verdict == "passed"


WILD = ("deepspeed-dynamo", "dispatcher-dynamo", "gshard-ts", "maskinput-ts", "perseq-dynamo", "repeatmask-dynamo")
WILD += ("accumulate-ts", "slotloop-ts", "softdense-ts", "sortslice-dynamo", "stackgather-dynamo", "widegemm-ts")
LAYERS = [*(form for form in FORMS if form != "fused-moe"), *WILD]
BEYOND = 2 * LARGEST_THRESHOLD + 50


def every_value(model, run, hidden):
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for node in model.graph.node for name in node.output)
    return [run(model, tokens(*shape, hidden)) for shape in ((3, 7), (5, 11))]


def outcome_of(model, hidden, run, out):
    try:
        rewrite_exactly(model, out, block_size="channel", force=True)
    except onnx_qmoe.RefusedError:
        return "refused"
    compared = 0
    for shape, alike in (((1, BEYOND), False), ((1, BEYOND), True), ((BEYOND, 1), False), ((3, 7), False)):
        try:
            expected = next(iter(run(model, feeds := tokens(*shape, hidden, alike)).values()))
        except RuntimeFailure:
            continue
        if np.isfinite(expected).all():
            compared += 1
            if not agrees(next(iter(run(out, feeds).values())), expected):
                return "wrong"
    return "rewritten" if compared else "broken"


@pytest.mark.parametrize("name", sampled(LAYERS, 2))
def test_drawn_limits_never_give_another_function(name, export, run, out):
    if name in WILD:
        make, hidden = functools.partial(without_residual, export(name)), 64
    else:
        make, hidden = functools.partial(make_model, Spec(name, hidden=32, inner=32, bias=True, residual=False)), 32
    seen, outcomes = every_value(make(), run, hidden), collections.Counter()
    for seed in range(EDITS_PER_LAYER):
        model = make()
        edit = draw_limit(model, seen, random.Random(f"{name} {seed}"))
        outcome = outcome_of(model, hidden, run, out)
        assert outcome != "wrong", (seed, edit)
        outcomes[outcome] += 1
    print(name, dict(outcomes))


def without_residual(path):
    """So that an error in the layer is not hidden beside x."""
    model = onnx.load(path)
    last = model.graph.node[-1]
    last.op_type = "Identity"
    last.input.remove("x")
    return model
