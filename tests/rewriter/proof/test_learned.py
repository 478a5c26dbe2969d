import numpy as np
import onnx
import onnx_ir as ir
import pytest
from helpers import drawn, find_nodes, on_token_ids, save, then
from onnx import helper, numpy_helper
from synthetic import Spec, make_model

import onnx_qmoe
from onnx_qmoe.proof.learned import why_not_learned
from onnx_qmoe.rules.graph.views import View, Weight

ROWS, COLUMNS = np.mgrid[:256, :64]
RANDOM = np.random.default_rng(0)
COMPUTED = {
    "distances": -np.abs(ROWS - COLUMNS) / 4,
    "signed distances": (COLUMNS - ROWS / 4) / 4,
    "causal mask": np.where(COLUMNS > ROWS, -np.inf, 0),
    "finite mask": np.where(COLUMNS > ROWS, -1e9, 0),
    "biases with a mask": np.where(COLUMNS > ROWS, -1e9, drawn(256, 64)),
    "sinusoids": np.sin(ROWS / 1e4 ** (COLUMNS // 2 / 32) + COLUMNS % 2 * np.pi / 2),
    "windowed Fourier basis": np.hanning(256)[:, None] * np.cos(2 * np.pi * ROWS * COLUMNS / 256),
    "cosine transform": np.cos(np.pi * (ROWS + 0.5) * COLUMNS / 256),
    "filter bank": np.maximum(0, 1 - np.abs(ROWS - 3.7 * COLUMNS) / 4),
    "one-hot": (ROWS % 64 == COLUMNS) * 1.0,
    "signs": RANDOM.choice([-0.125, 0.125], (256, 64)),
}
LEARNED = {
    "normal": drawn(256, 64),
    "smallest": drawn(16, 16),
    "uniform": RANDOM.uniform(-1, 1, (256, 64)),
    "heavy tails": RANDOM.standard_t(2, (256, 64)),
    "pruned": drawn(256, 64) * (COLUMNS % 4 < 2),
    "unused rows": drawn(256, 64) * (ROWS < 200),
    "large channels": drawn(256, 64) * np.logspace(0, 3, 64),
    "low rank": drawn(256, 4) @ drawn(4, 64),
    "shared mean": drawn(256, 64) + 3 * drawn(256, 64, seed=2)[0],
}


def judged(matrix, dtype=np.float32):
    with np.errstate(over="ignore"):
        return [why_not_learned(Weight(View.of(ir.tensor(each.astype(dtype).copy())))) for each in (matrix, matrix.T)]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("name", COMPUTED)
def test_a_formulas_table_is_known(name, dtype):
    assert all(judged(COMPUTED[name], dtype))


@pytest.mark.parametrize("name", LEARNED)
def test_learned_weights_are_known(name):
    assert judged(LEARNED[name]) == [None, None]


@pytest.mark.parametrize("name", ["distances", "causal mask", "sinusoids"])
def test_a_gathered_table_that_is_no_embedding_stays_exact(name, run, out):
    model = on_token_ids(make_model(Spec()), drawn(256, 64))
    model.graph.initializer.append(numpy_helper.from_array(COMPUTED[name].astype(np.float32), "bias"))
    model.graph.node.append(helper.make_node("Gather", ["bias", "input_ids"], ["scores"]))
    model.graph.output.append(
        helper.make_tensor_value_info("scores", onnx.TensorProto.FLOAT, ["batch", "sequence", 64])
    )
    report = onnx_qmoe.rewrite(model, out, dense="auto", target="cpu")
    assert [site.name for site in report.dense] == ["table"] and "'bias' left in float" in " ".join(report.notes)
    assert np.array_equal(run(out, {"input_ids": np.arange(256)[None]})["scores"][0], COMPUTED[name].astype(np.float32))


def test_a_folders_front_end_is_copied_and_its_encoder_rounds_no_input(tmp_path):
    def linear(matrix):
        ends = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 9, 256])] for name in "xy"]
        graph = helper.make_graph([helper.make_node("Abs", ["x"], ["y"])], "part", *ends)
        return then(
            helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10), "MatMul", matrix
        )

    save(make_model(Spec()), tmp_path / "in" / "model.onnx")
    features = save(linear(COMPUTED["filter bank"]), tmp_path / "in" / "features.onnx")
    save(linear(LEARNED["normal"]), tmp_path / "in" / "encoder.onnx")
    onnx_qmoe.rewrite(tmp_path / "in", tmp_path / "out", dense="auto", target="cpu")
    assert (tmp_path / "out" / "features.onnx").read_bytes() == features.read_bytes()
    [node] = find_nodes(onnx.load(tmp_path / "out" / "encoder.onnx"), "MatMulNBits")
    assert "accuracy_level" not in [attribute.name for attribute in node.attribute]
