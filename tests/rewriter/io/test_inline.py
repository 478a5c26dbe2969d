"""Weights inside the graph file stay on the disk, and give the same result."""

import random

import onnx
import pytest
from google.protobuf.message import DecodeError
from helpers import save, snapshot
from synthetic import Spec, make_model

import onnx_qmoe
from onnx_qmoe.io import inline
from onnx_qmoe.io.load import load
from onnx_qmoe.io.tensors import FileTensor, tensors_of


def as_numbers(model):
    for tensor in model.graph.initializer:
        array = onnx.numpy_helper.to_array(tensor)
        tensor.CopyFrom(onnx.helper.make_tensor(tensor.name, tensor.data_type, array.shape, array.ravel().tolist()))
    return model


def as_constants(model):
    nodes = [onnx.helper.make_node("Constant", [], [each.name], value=each) for each in model.graph.initializer]
    nodes += model.graph.node
    model.graph.CopyFrom(onnx.helper.make_graph(nodes, "constants", model.graph.input, model.graph.output))
    return model


MODELS = {
    "raw": lambda _: make_model(Spec(dtype="fp16")),
    "numbers": lambda _: as_numbers(make_model()),
    "constants": lambda _: as_constants(make_model()),
    "branches": lambda export: onnx.load(export("qwen3moe-optimum_merged-fp32")),
}


@pytest.mark.parametrize("name", MODELS)
def test_weights_stay_in_the_file(name, export, tmp_path, monkeypatch):
    source = save(MODELS[name](export), tmp_path / "model.onnx")
    onnx_qmoe.rewrite(source, tmp_path / "held" / "model.onnx", no_validate=True)
    monkeypatch.setattr(inline, "_SMALL_FILE", 0)
    large = [tensor for tensor in tensors_of(load(source).model) if tensor.nbytes >= inline._SMALL_FIELD]
    assert large and all(isinstance(tensor, FileTensor) for tensor in large)
    assert onnx_qmoe.rewrite(source, tmp_path / "read" / "model.onnx").validation.verdict == "passed"
    assert snapshot(tmp_path / "read") == snapshot(tmp_path / "held")


def restored(model, content):
    for tensor in model.graph.initializer:
        place = {entry.key: entry.value for entry in tensor.external_data}
        if place.get("location") == inline.OWN_FILE:
            tensor.raw_data = content[int(place["offset"]) :][: int(place["length"])]
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    return model


def outcome(parse):
    try:
        return parse()
    except DecodeError:
        return None


def test_a_corrupt_file_reads_as_protobuf_reads_it(tmp_path, monkeypatch):
    monkeypatch.setattr(inline, "_SMALL_FILE", 0)
    model, chance, path = make_model(Spec(experts=2)), random.Random(0), tmp_path / "model.onnx"
    whole, parsed = model.SerializeToString(), 0
    starts = [whole.index(each.raw_data) for each in model.graph.initializer if len(each.raw_data) > 1000]
    for trial in range(300):
        content, at = bytearray(whole), chance.choice([*starts, 40]) - chance.randrange(1, 40)
        content[at] ^= 1 << chance.randrange(8)
        path.write_bytes(content := bytes(content if trial % 10 else content[:at]))
        expected = outcome(lambda content=content: onnx.ModelProto.FromString(content))
        got = outcome(lambda content=content: restored(inline.parse_without_weights(path), content))
        assert got == expected, trial
        parsed += got is not None
    assert 0 < parsed < 300
