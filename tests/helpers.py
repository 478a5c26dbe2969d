import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from synthetic import TYPES

import onnx_qmoe

EXPORTS = Path(__file__).parents[1] / "fixtures" / "exports"
CASES = {path.parent.name: json.loads(path.read_text()) for path in sorted(EXPORTS.glob("*/case.json"))}
WILD = EXPORTS.with_name("wild")
WILD_CASES = {path.parent.name: json.loads(path.read_text()) for path in sorted(WILD.glob("*/case.json"))}
COMMAND = [sys.executable, "-m", "onnx_qmoe"]
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs links, signals or resource limits")


def sampled(cases, every):
    """Parameters of a slow sweep. `make test` runs the first and one in `every`, and `make test-heavy` the others."""
    params = [
        case if hasattr(case, "marks") else pytest.param(*(case if type(case) is tuple else [case])) for case in cases
    ]
    return [
        pytest.param(*each.values, id=each.id, marks=[*each.marks, *[pytest.mark.heavy] * bool(number % every)])
        for number, each in enumerate(params)
    ]


def cli(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=120, **options)


def inputs_for(spec, shape=(3, 7)):
    x = np.random.default_rng(5).standard_normal((*(spec.fixed_batch or shape), spec.hidden))
    return {"x": x.astype(TYPES[spec.dtype])}


def errors_by_token(got, expected):
    got, expected = (array.astype(np.float64).reshape(-1, array.shape[-1]) for array in (got, expected))
    return np.linalg.norm(got - expected, axis=1) / np.maximum(np.linalg.norm(expected, axis=1), 1e-30)


def rewrite_exactly(model, out, **options):
    """With so little quantization error that a wrong function shows."""
    return onnx_qmoe.rewrite(model, out, **{"format": "int8", "target": "cpu", "no_validate": True} | options)


def nodes_of(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from nodes_of(attribute.g)


def find_nodes(model, op_type):
    return [node for node in nodes_of(model.graph) if node.op_type == op_type]


def attributes_of(node):
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def set_attributes(node, **changes):
    """None removes one."""
    merged = attributes_of(node) | changes
    del node.attribute[:]
    node.attribute.extend(
        onnx.helper.make_attribute(name, value) for name, value in merged.items() if value is not None
    )


def tensor_named(model, name):
    return next(tensor for tensor in model.graph.initializer if tensor.name == name)


def change_tensor(model, name, change):
    """`change` edits the array in place, or returns a new one."""
    array = numpy_helper.to_array(tensor_named(model, name)).copy()
    result = change(array)
    tensor_named(model, name).CopyFrom(numpy_helper.from_array(array if result is None else result, name))


def insert_after(model, value, op_type, *extra_inputs, **attributes):
    """Pass a value through one more node before anything uses it."""
    index, producer = next((i, node) for i, node in enumerate(model.graph.node) if value in node.output)
    producer.output[list(producer.output).index(value)] = inner = f"{value}_before_{op_type}"
    names = [f"{inner}_{number}" for number in range(len(extra_inputs))]
    model.graph.initializer.extend(map(numpy_helper.from_array, map(np.asarray, extra_inputs), names))
    model.graph.node.insert(index + 1, onnx.helper.make_node(op_type, [inner, *names], [value], inner, **attributes))


def save(model, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    onnx.save(copy, path, **options)
    return path


def snapshot(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in sorted(folder.rglob("*"))}


def array_named(model, name):
    return numpy_helper.to_array(tensor_named(model, name))


def feeds_of(name):
    return dict(np.load(EXPORTS / name / "feeds.npz"))


def then(model, op_type, *constants, **attributes):
    """Pass the first output through one more node, which may change its last axis. Floats take the model's type."""
    output = model.graph.output[0]
    dtype = onnx.helper.tensor_dtype_to_np_dtype(output.type.tensor_type.elem_type)
    arrays = [each.astype(dtype) if each.dtype.kind == "f" else each for each in map(np.asarray, constants)]
    index, producer = next((i, node) for i, node in enumerate(model.graph.node) if output.name in node.output)
    producer.output[0] = inner = f"after_{index}"
    names = [f"{op_type}_after_{index}_{'abc'[number]}" for number in range(len(arrays))]
    model.graph.initializer.extend(map(numpy_helper.from_array, arrays, names))
    model.graph.node.append(onnx.helper.make_node(op_type, [inner, *names], [output.name], **attributes))
    output.type.tensor_type.shape.dim[-1].Clear()
    return model


def rename_output(model, name):
    model.graph.node[-1].output[0] = model.graph.output[0].name = name
    return model


def drawn(*shape, seed=1):
    """Weights that keep the size of their input."""
    return np.random.default_rng(seed).standard_normal(shape) / np.sqrt(shape[0])


def on_token_ids(model, table):
    """Its input `x` becomes rows of the table."""
    model.graph.initializer.append(numpy_helper.from_array(table.astype(np.float32), "table"))
    model.graph.node.insert(0, onnx.helper.make_node("Gather", ["table", "input_ids"], ["x"]))
    ids = onnx.helper.make_tensor_value_info("input_ids", onnx.TensorProto.INT64, ["batch", "sequence"])
    model.graph.input[0].CopyFrom(ids)
    return model
