"""A mask from the k-th score keeps every expert that ties with it."""

import numpy as np
import pytest
from helpers import errors_by_token, inputs_for, rewrite_exactly
from onnx import TensorProto
from synthetic import Spec, Writer, make_model


class MaskFromTheKth(Writer):
    def masked_loop(self, x):
        op, logits = self.op, self.op("Cast", self.logits(x), to=TensorProto.FLOAT)
        top, _ = op("TopK", logits, self.constant([self.spec.k]), outputs=2)
        losers = op("Less", logits, self.along("ReduceMin", top, -1))
        gates = op("Softmax", op("Where", losers, self.constant(-np.inf, np.float32), logits))
        columns = self.split(op("Cast", gates, to=self.type), self.spec.experts, -1)
        return op("Sum", *(op("Mul", self.mlp(x, f"experts.{e}"), gate) for e, gate in enumerate(columns)))

    def logits(self, x):
        """The CPU computes float16 in float32, so the ties have to be made."""
        return self.op("Floor", super().logits(x))


@pytest.mark.parametrize(("experts", "k"), [(8, 8), (40, 32)])
def test_16_bit_scores_that_tie_keep_their_experts(experts, k, run, out):
    spec = Spec(experts=experts, hidden=32, inner=32, dtype="fp16", residual=False)
    model = make_model(spec, writer=MaskFromTheKth)
    report = rewrite_exactly(model, out, no_validate=False)
    assert errors_by_token(*(run(each, inputs_for(spec, (2, 200)))["y"] for each in (out, model))).max() < 0.06
    assert (report.layers[0].top_k, report.validation.verdict) == (k, "passed")
    assert any("QMoE's k is larger" in note for note in report.notes)
