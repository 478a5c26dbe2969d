"""onnx-ir's reader, made faster: 100,000 values have a few dozen types, and each is read once."""

from __future__ import annotations

import onnx
import onnx_ir as ir


def deserialize(proto: onnx.ModelProto) -> ir.Model:
    """Changes `proto`."""
    graph = proto.graph
    computed = {name for node in graph.node for name in node.output} - {output.name for output in graph.output}
    plain: dict[str, bytes] = {}
    others = []
    for info in graph.value_info:
        if info.name in computed and info.type.HasField("tensor_type") and len(info.ListFields()) == 2:
            plain[info.name] = info.type.SerializeToString()
        else:
            others.append(info)
    graph.ClearField("value_info")
    graph.value_info.extend(others)
    model = ir.serde.deserialize_model(proto)

    samples = {each: _value_of_type(each) for each in set(plain.values())}
    for node in model.graph:
        for value in node.outputs:
            if value.name in plain:
                sample = samples[plain[value.name]]
                value.shape = sample.shape  # it is frozen, and so can be shared
                if (kind := sample.type) is not None and kind.dtype is not None:
                    value.type = ir.TensorType(kind.dtype, denotation=kind.denotation)
    return model


def _value_of_type(serialized: bytes) -> ir.Value:
    return ir.serde.deserialize_value_info_proto(onnx.ValueInfoProto(type=onnx.TypeProto.FromString(serialized)), None)
