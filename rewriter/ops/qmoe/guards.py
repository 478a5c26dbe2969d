"""logits -> Guard(logits): an identity that keeps a model from loading where its QMoE nodes would give garbage.

ONNX Runtime moves to another provider by itself when one does not start, so a warning would not reach the user.
"""

from __future__ import annotations

import re
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from onnx_qmoe.editing.builder import MICROSOFT, Builder, unused_prefix
from onnx_qmoe.rules.graph.nodes import nodes_of, op_of, operand
from onnx_qmoe.targets import PROVIDERS
from onnx_qmoe.targets.target import Provider, Target

# The runtime's error quotes the name of the node, or its attribute.
_NAME = re.compile(r"qmoe\d*/guard: this model (?P<verb>runs only|does not run) on (?P<label>[^;]+);")
_REMEDY = "onnx-qmoe can write it for another target"
_REDUCTIONS_FROM = 16  # the opset


def add_guard(model: ir.Model, target: Target, misreaders: Collection[Provider]) -> None:
    """Keep these providers from loading the model. One guard is enough: a session makes every kernel as it loads."""
    node = next(node for node in nodes_of(model.graph) if op_of(node) == "com.microsoft.QMoE")
    if all(any(is_stopped(each, provider) for each in nodes_of(model.graph)) for provider in misreaders):
        return
    build, logits = Builder(model, unused_prefix(model, "qmoe")), operand(node, 1)
    [home, *others] = target.providers
    if home.own_identity and not others:
        message = f"this model runs only on {home.label}; {_REMEDY}"
        guarded = build.op(home.own_identity, logits, domain=MICROSOFT)
    elif home.takes_unknown_reductions and not others and model.opset_imports[""] >= _REDUCTIONS_FROM:
        message = f"this model runs only on {home.label}; {_REMEDY}"
        guarded = _scatter_no_rows(build, logits, reduction=message)
    else:
        [misreader] = misreaders
        assert misreader.refuses_column_major_pooling
        message = f"this model does not run on {misreader.label}; {_REMEDY}"
        guarded = _pool_single_values(build, logits)
    assert node.graph is not None
    added = build.take_nodes()
    for number, each in enumerate(added):
        each.name = f"{build.prefix}guard: {message} ({number})"
    node.graph.insert_before(node, added)
    node.replace_input_with(1, guarded)


def _scatter_no_rows(build: Builder, logits: ir.Value, reduction: str) -> ir.Value:
    """Write an identity whose `reduction` is a message, which the other providers quote as they refuse it."""
    zero = build.constant([0])
    no_rows = build.op("Slice", logits, zero, zero)
    return build.op("ScatterND", logits, build.constant(np.zeros((0, 1))), no_rows, reduction=reduction)


def _pool_single_values(build: Builder, logits: ir.Value) -> ir.Value:
    """Write an identity that the provider loads, and then fails to run. It is the last resort."""
    axis = build.constant([0])
    pooled = build.op("MaxPool", build.op("Unsqueeze", logits, axis), kernel_shape=[1], storage_order=1)
    return build.op("Squeeze", pooled, axis)


def behind_guards(value: ir.Value) -> ir.Value:
    """Return the value that any guards in front of this one pass on."""
    node = value.producer()
    if node is None or not is_guard(node):
        return value
    return behind_guards(operand(node, 0))


def is_guard(node: ir.Node) -> bool:
    return _NAME.match(node.name or "") is not None


def is_stopped(node: ir.Node | None, provider: Provider) -> bool:
    """Whether the node belongs to a guard against this provider."""
    if node is None:
        return False
    found = _NAME.match(node.name or "")
    if found is None:
        return False
    if found["verb"] == "runs only":
        return found["label"] != provider.label
    return found["label"] == provider.label


def remove_guards(model: ir.Model, against: Collection[Provider] = PROVIDERS.values()) -> bool:
    """Take out the guards against any of these providers, and say whether there was one."""
    guards = [node for node in nodes_of(model.graph) if any(is_stopped(node, provider) for provider in against)]
    for node in reversed(guards):
        if node.inputs:
            ir.convenience.replace_all_uses_with(node.outputs[0], operand(node, 0))
        assert node.graph is not None
        node.graph.remove(node, safe=True)
    return bool(guards)
