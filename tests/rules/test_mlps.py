"""Other ways to write an expert: fused and newer operators, scaled activations, the weight on the left."""

import dataclasses

import numpy as np
import onnx
import pytest
from helpers import errors_by_token, find_nodes, inputs_for, rewrite_exactly
from synthetic import Spec, Writer, make_model

import onnx_qmoe

MICROSOFT = "com.microsoft"


class Operators(Writer):
    """Each activation as one operator. Without `fused`, as its schema spells it out."""

    fused = True

    def activate_fused(self, both):
        if self.fused and self.spec.activation == "swiglu_clamped":
            return self.op("SwiGLU", both, domain=MICROSOFT, activation_alpha=1.702, activation_beta=1.0, limit=1.5)
        return super().activate_fused(both)

    def activate(self, g, up):
        name, op = self.spec.activation, self.op
        if not self.fused:
            return super().activate(g, up)
        if name == "swiglu_clamped":
            return op("SwiGLU", g, up, domain=MICROSOFT, activation_alpha=1.702, activation_beta=1.0, limit=1.5)
        if name == "swiglu":
            return op("SwiGLU", g, up)
        if name == "silu":
            return op("Swish", g)
        return op("GeGLU", g, up, approximate="tanh" if name == "geglu_tanh" else "none")

    def gathered_weights(self, x):
        """The down projection takes a row for each slot."""
        if not self.fused or self.spec.opset < 29:
            return super().gathered_weights(x)
        op, spec, (_, ids, weights) = self.op, self.spec, self.route(x)
        up = self.first("experts.up", spec.experts, self.fused_rows, spec.hidden)
        both = op(
            "GroupedMatMul", x, up, ids, self.weight("experts.up.bias", (spec.experts, self.fused_rows), 0.5), transB=1
        )
        hidden = self.reshape(self.activate_fused(both), -1, spec.inner)
        down = self.last("experts.down", spec.experts, spec.hidden, spec.inner)
        bias = self.weight("experts.down.bias", (spec.experts, spec.hidden), 0.5)
        return self.weighted_sum(op("GroupedMatMul", hidden, down, self.reshape(ids, -1, 1), bias, transB=1), weights)


class SpelledOut(Operators):
    fused = False


OPERATORS = {
    "Swish": Spec(activation="silu", opset=24),
    "SwiGLU": Spec(opset=28),
    "com.microsoft.SwiGLU": Spec(activation="swiglu_clamped"),
    "com.microsoft.SwiGLU-of-one-input": Spec("dense", activation="swiglu_clamped"),
    "GeGLU": Spec(activation="geglu", opset=29),
    "GeGLU-tanh": Spec("sorted-groups", activation="geglu_tanh", opset=29),
    "GroupedMatMul": Spec("gathered-weights", opset=29),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_means_what_its_schema_spells_out(name, run, out):
    spec = dataclasses.replace(OPERATORS[name], bias=True, residual=False)
    report = rewrite_exactly(make_model(spec, writer=Operators), out, no_validate=False)
    assert report.layers[0].activation == spec.activation
    assert report.validation.verdict == "passed" or spec.opset >= 28  # where ONNX Runtime cannot run the original
    rewritten = onnx.load(out)
    rewritten.opset_import[0].version = 24  # ONNX Runtime does not load the newest
    reference = make_model(dataclasses.replace(spec, opset=24), writer=SpelledOut)
    assert errors_by_token(*(run(each, inputs_for(spec))["y"] for each in (rewritten, reference))).max() < 0.04


class WeightOnTheLeft(Writer):
    """GPT-OSS as onnxruntime-genai's builder writes it for targets that have no MoE operator."""

    def layer(self, x):
        op, spec, unsqueeze = self.op, self.spec, lambda value, axis=-1: self.along("Unsqueeze", value, axis)
        top, ids = op("TopK", self.logits(x), self.constant([spec.k]), outputs=2, axis=-1)
        weights = op("Softmax", op("Cast", top, to=onnx.TensorProto.FLOAT), axis=-1)

        def project(columns, name, stack, height):
            bias = op("Gather", self.weight(f"{name}.bias", (spec.experts, height), 0.5), ids)
            return op("Add", op("MatMul", op("Gather", stack, ids), columns), unsqueeze(bias))

        columns = unsqueeze(op("Expand", unsqueeze(x, 2), self.constant([1, 1, spec.k, 1])))
        both = project(columns, "up", self.first("up", spec.experts, 2 * spec.inner, spec.hidden), 2 * spec.inner)
        gate, up = (op("Slice", both, *map(self.constant, ([start], [2**63 - 1], [3], [2]))) for start in (0, 1))
        down = self.last("down", spec.experts, spec.hidden, spec.inner)
        outputs = op("Cast", project(self.activate(gate, up), "down", down, spec.hidden), to=onnx.TensorProto.FLOAT)
        total = self.along("ReduceSum", op("Mul", outputs, unsqueeze(unsqueeze(weights))), 2, keepdims=0)
        return op("Cast", self.along("Squeeze", total, -1), to=self.type)


class QuickGelu(Writer):
    def activate(self, g, up):
        return self.op("Mul", self.op("QuickGelu", g, domain=MICROSOFT), self.number(0.75))


class EndsInSkipNorm(Writer):
    """The last Add of the sum, fused into the norm that follows."""

    def layer(self, x):
        super().layer(x)
        terms = self.nodes.pop().input
        scale = self.weight("norm", (self.spec.hidden,), 1.0)
        return self.op("SkipLayerNormalization", *terms, scale, domain=MICROSOFT)


WRITERS = {
    "left": (WeightOnTheLeft, Spec(activation="swiglu_clamped")),
    "left-fp16": (WeightOnTheLeft, Spec(activation="swiglu_clamped", dtype="fp16")),
    "quick-gelu": (QuickGelu, Spec("gathered-weights", activation="silu", bias=True)),
    "skip-norm": (EndsInSkipNorm, Spec(shared_first=True)),
}


@pytest.mark.parametrize("provider", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", WRITERS)
def test_another_spelling_computes_the_same(name, provider, run, out):
    writer, spec = WRITERS[name]
    model = make_model(dataclasses.replace(spec, residual=False), writer=writer)
    report = onnx_qmoe.rewrite(model, out, format="int8", target=provider)
    assert report.validation.verdict == "passed" and len(find_nodes(onnx.load(out), "QMoE")) == 1
    errors = errors_by_token(run(out, inputs_for(spec), provider)["y"], run(model, inputs_for(spec))["y"])
    assert np.quantile(errors, 1 if spec.dtype == "fp32" else 0.9) < 0.04
