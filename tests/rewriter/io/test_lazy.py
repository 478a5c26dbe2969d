"""Tensors that are put together as they are read give the same bytes in any piece, in a file and in the runtime."""

import pickle

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnx_qmoe.execution.cutting import Segment
from onnx_qmoe.execution.serializing import SegmentModel
from onnx_qmoe.io.lazy import Converted, Joined
from onnx_qmoe.io.tensors import file_tensor, read_bytes
from onnx_qmoe.rules.graph.views import View
from onnx_qmoe.targets import PROVIDERS

NUMBERS = np.random.default_rng(0).standard_normal((3, 32, 48)).astype(ml_dtypes.bfloat16)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    file = tmp_path_factory.mktemp("lazy") / "weights"
    file.write_bytes(bytes(6) + NUMBERS.tobytes())
    stack = View.of(file_tensor(file, 6, ir.DataType.BFLOAT16, NUMBERS.shape, "stack"))
    joined = View.of(Joined([stack.taken(0, 2), stack.taken(0, 0)], (64, 48)))
    turned = View.of(Joined([stack.taken(0, 1).transposed((1, 0)), stack.taken(0, 0)], (48, 64)))
    views = {
        "one expert": (stack.taken(0, 1), NUMBERS[1]),
        "joined and transposed": (joined.transposed((1, 0)), np.concatenate([NUMBERS[2], NUMBERS[0]]).T),
        "a transposed piece": (turned, np.concatenate([NUMBERS[1].T, NUMBERS[0]], axis=None).reshape(48, 64)),
        "some columns": (stack.taken(2, slice(5, 40, 2)), NUMBERS[..., 5:40:2]),
    }
    return {
        name: (pickle.loads(pickle.dumps(Converted(view, ir.DataType.FLOAT, "w"))), array.astype(np.float32))
        for name, (view, array) in views.items()
    }


@given(st.integers(0, 1500), st.integers(1, 1600))
def test_any_piece_can_be_read(cases, first, count):
    for tensor, array in cases.values():
        expected = array.ravel()[first : first + count]
        assert read_bytes(tensor, 4 * first, expected.nbytes).tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("case", "is_copied"),
    [("one expert", False), ("joined and transposed", False), ("a transposed piece", True), ("some columns", True)],
)
def test_the_runtime_reads_whole_runs_from_their_own_file(case, is_copied, cases, runtime, tmp_path):
    tensor, array = cases[case]
    weight = ir.Value(name="w", const_value=tensor)
    node = ir.node("Neg", [weight], outputs=[ir.Value(name="y")])
    graph = ir.Graph([], node.outputs, nodes=[node], initializers=[weight], opset_imports={"": 21})
    segment = Segment([node], [weight], [], list(node.outputs), ())
    built = SegmentModel(ir.Model(graph, ir_version=10), segment, {}, tmp_path / "spill")
    runtime.open(built.serialized, PROVIDERS["cpu"], built.data_folder)
    assert np.array_equal(runtime.run({})["y"], -array) and (tmp_path / "spill").exists() == is_copied


@pytest.mark.parametrize(("reader", "is_transposed"), [("MatMul", False), ("Add", True)])
def test_a_matrix_that_only_a_matmul_takes_is_never_transposed(reader, is_transposed, runtime, tmp_path):
    (tmp_path / "weights").write_bytes(NUMBERS[0].tobytes())
    stored = View.of(file_tensor(tmp_path / "weights", 0, ir.DataType.BFLOAT16, (32, 48), "w"))
    weight = ir.Value(name="w", const_value=Converted(stored.transposed((1, 0)), ir.DataType.FLOAT))
    x, rows = ir.Value(name="x"), np.eye(48, 32 if is_transposed else 48, dtype=np.float32)
    node = ir.node(reader, [x, weight], outputs=[ir.Value(name="y")])
    graph = ir.Graph([x], node.outputs, nodes=[node], initializers=[weight], opset_imports={"": 21, "com.microsoft": 1})
    segment = Segment([node], [weight], [x], list(node.outputs), ())
    built = SegmentModel(ir.Model(graph, ir_version=10), segment, {x: ir.DataType.FLOAT}, tmp_path / "spill")
    runtime.open(built.serialized, PROVIDERS["cpu"], built.data_folder)
    expected = getattr(np, reader.lower())(rows, NUMBERS[0].T.astype(np.float32))
    assert np.array_equal(runtime.run({"x": rows})["y"], expected)
    assert (b"\tTranspose" in built.serialized) == is_transposed
