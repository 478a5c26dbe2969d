"""What the analyses say of a random small graph holds when ONNX Runtime runs it."""

import contextlib

import numpy as np
import onnx_ir as ir
import onnxruntime
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

from onnx_qmoe.rules.graph.constants import constant, splat_value
from onnx_qmoe.rules.graph.shapes import dims, dtype_of
from onnx_qmoe.rules.graph.walks import remembering
from onnx_qmoe.rules.moe.bounds import bounds
from onnx_qmoe.rules.moe.sparsity import support_along

FLOAT, INT64, BOOL = ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.BOOL
TOKENS, EXPERTS, END = (5, 11), 8, 2**63 - 1
OPTIONS = onnxruntime.SessionOptions()
OPTIONS.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
OPTIONS.intra_op_num_threads, OPTIONS.log_severity_level = 1, 4


class Rejected(Exception):
    """ONNX Runtime does not run the node, or its result is of no use."""


class RandomGraph:
    """Runs each node as it is added, once for each number of tokens. No result has a declared shape or type."""

    def __init__(self, random):
        self.random, self.pick = random, random.choice
        self.graph = ir.Graph([], [], nodes=[])
        self.arrays, self.results = {}, []
        self._numbers = np.random.default_rng(0)

    def input(self, *sizes, low=-2.0, high=2.0):
        arrays = [self._numbers.uniform(low, high, (tokens, *sizes)).astype(np.float32) for tokens in TOKENS]
        return self._input(arrays, ["tokens", *sizes])

    def _input(self, arrays, shape):
        value = ir.val(f"v{len(self.arrays)}", ir.DataType.from_numpy(arrays[0].dtype), shape)
        self.graph.inputs.append(value)
        self.arrays[value] = arrays
        return value

    def stored(self, numbers):
        if isinstance(numbers, ir.Value):
            return numbers
        array = np.asarray(numbers)
        if array.dtype == np.float64:
            array = array.astype(np.float32)
        value = ir.Value(name=f"v{len(self.arrays)}", const_value=ir.tensor(array))
        self.graph.register_initializer(value)
        self.arrays[value] = [array] * len(TOKENS)
        return value

    def stored_or_fed(self, numbers):
        array = np.asarray(numbers)
        if self.pick([False, False, True]):
            return self._input([array] * len(TOKENS), array.shape)
        return self.stored(array)

    def axis(self, value):
        rank = max(self.arrays[value][0].ndim, 1)
        return self.random.randrange(-rank, rank)

    def order(self, value):
        return self.random.sample(range(self.arrays[value][0].ndim), self.arrays[value][0].ndim) or [0]

    def other(self):
        return self.pick(self.results)

    def __call__(self, op, *inputs, outputs=1, output=0, **attributes):
        node = ir.node(op, list(map(self.stored, inputs)), attributes, num_outputs=outputs)
        for index, value in enumerate(node.outputs):
            value.name = f"v{len(self.arrays)}_{index}"
        runs = self._run(node)
        if not all(0 < array.size < 5000 and not np.isnan(array).any() for run in runs for array in run):
            raise Rejected
        self.graph.append(node)
        self.arrays.update(zip(node.outputs, zip(*runs, strict=True), strict=True))
        self.results += node.outputs
        return node.outputs[output]

    def _run(self, node):
        feeds = [{value.name: self.arrays[value][run] for value in node.inputs} for run in range(len(TOKENS))]
        types = {name: helper.np_dtype_to_tensor_dtype(array.dtype) for name, array in feeds[0].items()}
        inputs = [helper.make_tensor_value_info(name, dtype, None) for name, dtype in types.items()]
        outputs = [helper.make_empty_tensor_value_info(value.name) for value in node.outputs]
        graph = helper.make_graph([ir.to_proto(node)], "node", inputs, outputs)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
        try:
            session = onnxruntime.InferenceSession(model.SerializeToString(), OPTIONS, ["CPUExecutionProvider"])
            return [session.run(None, feed) for feed in feeds]
        except Exception as error:  # its errors have no common base
            raise Rejected from error

    def grow(self, steps, count):
        """Apply steps to earlier results, most often to the latest ones."""
        for _ in range(count):
            with contextlib.suppress(Rejected):
                self.pick(steps)(self, self.pick(self.results[-self.pick([1, 3, 99]) :]))

    def __repr__(self):
        return str(self.graph)


def sliced(g, value):
    start, stop = g.pick([0, 1, -1, -2, 3, -20]), g.pick([1, 2, -1, END, -END])
    bounds = [start], [stop], [g.axis(value)], [g.pick([1, 1, 2, -1])]
    return g("Slice", value, *map(g.stored_or_fed, bounds))


def sizes(g, value):
    """A shape vector, as exporters compute them."""
    shape = g("Shape", value)
    spellings = [
        lambda: shape,
        lambda: g("Concat", g("Slice", shape, [0], [g.pick([1, 2])]), [g.pick([-1, 2])], axis=0),
        lambda: g("Gather", shape, g.order(value)),
        lambda: sliced(g, shape),
        lambda: g("Where", g("Equal", shape, g.pick([-1, 4, EXPERTS])), 1, shape),
        lambda: g("Cast", g("Cast", shape, to=g.pick([FLOAT, BOOL])), to=INT64),
        lambda: g.stored_or_fed(g.pick([[-1], [0, -1], [-1, 2], [0, 2, -1], [-1, 1, 4], [3, 1, 1]])),
    ]
    return g.pick(spellings)()


def top(g, value, output):
    return g("TopK", value, g.stored_or_fed([g.pick([1, 2, 3])]), axis=g.axis(value), outputs=2, output=output)


def reduced(g, value):
    return g(g.pick(["ReduceSum", "ReduceMax"]), value, [g.axis(value)], keepdims=g.pick([0, 1]))


def of_known_rank(value):
    """Inference knowingly assumes that an operand of unknown rank broadcasts no other one."""
    if dims(value) is None:
        raise Rejected
    return value


MOVES = [
    sliced,
    reduced,
    lambda g, v: g("Transpose", v, perm=g.order(v)),
    lambda g, v: g("Unsqueeze", v, g.pick([[0], [1], [-1], [-1, 0]])),
    lambda g, v: g("Squeeze", v, [g.axis(v)]),
    lambda g, v: g("Flatten", v, axis=g.axis(v)),
    lambda g, v: g("Reshape", v, sizes(g, v)),
    lambda g, v: g("Expand", v, sizes(g, g.other())),
    lambda g, v: g("Gather", v, g.pick([0, -1, [1], [0, 0]]), axis=g.axis(v)),
    lambda g, v: g("Split", v, axis=g.axis(v), num_outputs=2, outputs=2, output=g.pick([0, 1])),
]
EQUATIONS = ["ab,ab->a", "ab,cb->ac", "ab,ac->abc", "abc,ab->ac", "abc,ac->ab", "...a,...a->...", "ab,cb"]
SHAPING = [
    *MOVES,
    lambda g, v: g("ConstantOfShape", sizes(g, v)),
    lambda g, v: g("Tile", v, [g.pick([1, 2]) for _ in g.order(v)]),
    lambda g, v: g("Concat", v, g.pick([v, g.other()]), axis=g.axis(v)),
    lambda g, v: g(g.pick(["Add", "Less", "MatMul"]), of_known_rank(v), of_known_rank(g.other())),
    lambda g, v: g(g.pick(["MatMul", "Gemm"]), v, np.ones((g.pick([4, EXPERTS]), 3))),
    lambda g, v: g("Einsum", v, g.pick([v, g.other()]), equation=g.pick(EQUATIONS)),
    lambda g, v: g("ArgMax", v, axis=g.axis(v), keepdims=g.pick([0, 1])),
    lambda g, v: g("OneHot", top(g, v, 1), 12, [0.0, 1.0], axis=g.axis(v)),
    lambda g, v: g("GatherND", v, g("Transpose", g("NonZero", v))),
]
NUMBERS = [-1.5, 0.0, 0.5, 2.0, 2.5]
ARITHMETIC = [
    reduced,
    lambda g, v: g(g.pick(["Sigmoid", "Softmax", "Relu", "Abs", "Sqrt", "Neg", "Reciprocal"]), v),
    lambda g, v: g(g.pick(["Add", "Sub", "Mul", "Div", "Min", "Max"]), v, g.pick(NUMBERS)),
    lambda g, v: g("Pow", v, g.pick([2.0, 3.0])),
    lambda g, v: g(g.pick(["Add", "Sub", "Mul", "Min", "Max"]), v, g.other()),
    lambda g, v: g("Clip", v, g.pick(NUMBERS), g.pick(NUMBERS)),
    lambda g, v: g("Mod", g("Abs", v), g.pick([0.5, 2.0]), fmod=1),
    lambda g, v: g("Cast", g("Mod", top(g, v, 1), 3), to=FLOAT),
    lambda g, v: g("Cast", g("Cast", v, to=g.pick([INT64, BOOL, ir.DataType.INT8])), to=FLOAT),
    lambda g, v: g("Cast", g("Cast", g("Sub", top(g, v, 1), 2), to=ir.DataType.UINT32), to=FLOAT),
    lambda g, v: g("Where", g("Less", v, 0.5), v, g.pick([*NUMBERS, g.other()])),
    lambda g, v: g("Expand", g.pick(NUMBERS), g("Shape", v)),
    lambda g, v: g("CumSum", v, g.axis(v)),
    lambda g, v: g("ScatterElements", v, top(g, v, 1), top(g, v, 0), reduction=g.pick(["none", "add", "mul"])),
]


def a_mask(g, scores):
    """A router's choice, in one of its spellings."""
    k = g.pick([1, 2, 3])
    ids = g("TopK", scores, [k], outputs=2, output=1, largest=g.pick([1, 1, 0]))
    best = ids.producer().outputs[0]
    comparison = g.pick(["Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal"])
    thresholds = [
        lambda: g("Gather", best, [g.pick([0, -1])], axis=-1),
        lambda: g("Slice", best, [-1], [END], [-1]),
        lambda: g(g.pick(["ReduceMin", "ReduceMax"]), g.pick([best, scores]), [-1]),
    ]
    spellings = [
        lambda: g("OneHot", ids, EXPERTS, g.pick([[0.0, 1.0], [0.0, 1.0], [0.5, 1.0]]), axis=g.pick([-1, -1, 1])),
        lambda: g("Gather", np.eye(EXPERTS), ids),
        lambda: g("Equal", g("Unsqueeze", ids, [-1]), np.arange(EXPERTS) // g.pick([1, 1, 2])),
        lambda: g("ScatterElements", g("Expand", g.pick([0.0, 0.0, 1.0]), g("Shape", scores)), ids, best, axis=-1),
        lambda: g("Hardmax", scores, axis=g.axis(scores)),
        lambda: g(comparison, *g.random.sample([scores, g.pick(thresholds)()], 2)),
        lambda: g("Not", g(comparison, scores, g.pick(thresholds)())),
    ]
    return g("Cast", g.pick(spellings)(), to=FLOAT)


def dense(g, like):
    """Positive numbers in the shape of another value."""
    return g("Expand", g.pick([0.5, 3.0]), g("Shape", like))


def selected(g, mask, background):
    condition = g.pick([lambda: g("Cast", mask, to=BOOL), lambda: g("Equal", mask, 0.0)])()
    return g("Where", condition, *g.random.sample([dense(g, mask), background], 2))


WEIGHTING = [
    *MOVES,
    reduced,
    lambda g, v: g(g.pick(["Add", "Mul", "Max"]), v, g.other()),
    lambda g, v: g(g.pick(["Add", "Mul", "Div"]), *g.random.sample([v, dense(g, v)], 2)),
    lambda g, v: g("Einsum", v, g.other(), equation=g.pick(EQUATIONS)),
    lambda g, v: g("MatMul", g("Unsqueeze", v, [-1]), g("Unsqueeze", g.other(), [-2])),
    lambda g, v: selected(g, v, g.pick([0.0, 0.0, v])),
    lambda g, v: g(g.pick(["Softmax", "Sigmoid"]), selected(g, v, g.pick([-1e9, -np.inf, -1.0]))),
    lambda g, v: g("Softmax", selected(g, g("Mul", v, g.other()), -1e9)),
]

graphs = st.randoms(use_true_random=True).map(RandomGraph)


@settings(max_examples=200)
@given(graphs)
def test_shapes_and_types(g):
    g("Identity", g.input(EXPERTS))
    g("Identity", g.input(3, 4))
    g.grow(SHAPING, 12)
    with remembering():
        for value in g.results:
            for array in g.arrays[value]:
                assert dtype_of(value) == ir.DataType.from_numpy(array.dtype)
                if dims(value) is not None:
                    assert len(dims(value)) == array.ndim, value
                    assert all(size in (None, real) for size, real in zip(dims(value), array.shape, strict=True)), value


@settings(max_examples=120)
@given(graphs)
def test_bounds_and_constants(g):
    g("Sigmoid", g.input(EXPERTS, low=-6, high=6))
    g("Identity", g.pick([g.input(EXPERTS), np.linspace(0.25, 3, EXPERTS)]))
    g.grow(ARITHMETIC, 12)
    with remembering():
        for value in g.results:
            (low, high), numbers = bounds(value), g.arrays[value][-1].astype(np.float64)
            if np.abs(numbers).max() > 1e15:  # a later cast to an integer would be undefined
                break
            assert not numbers.min() < low - 1e-5 * (1 + abs(low)), value
            assert not numbers.max() > high + 1e-5 * (1 + abs(high)), value
            for known in (constant(value), splat_value(value)):
                assert known is None or np.allclose(known, numbers), value


@settings(max_examples=300)
@given(graphs)
def test_the_number_of_non_zeros(g):
    masks = [a_mask(g, g.input(*g.pick([(EXPERTS,), (EXPERTS,), (2, EXPERTS)]))) for _ in range(2)]
    g.results[:] = masks
    g.grow(WEIGHTING, 8)
    with remembering():
        for value in g.results:
            array = g.arrays[value][-1]
            for axis in range(-min(array.ndim, 2), 0):
                support = support_along(value, axis)
                places = array.any(axis=tuple(range(axis + 1, 0)))
                assert support is None or places.sum(axis=-1).max() <= support.k, (value, axis)


def test_a_chain_of_any_length_is_followed():
    value = ir.Value(name="start", const_value=ir.tensor(np.float32(1)))
    for _ in range(3000):
        value = ir.node("Neg", [value]).outputs[0]
    assert (constant(value), bounds(value), dtype_of(value)) == (1, (1, 1), FLOAT)
