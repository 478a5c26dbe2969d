"""The tracer on small functions, against torch; and tensors that stay on the disk."""

import functools

import numpy as np
import pytest

from onnx_qmoe.io.load import serialize
from onnx_qmoe.targets import PROVIDERS

pytestmark = [pytest.mark.heavy, pytest.mark.integration]
BATCH, LENGTH = 1009, 16411


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    with torch.inference_mode():
        yield torch


def traced(function, torch):
    from onnx_qmoe.exporting.tracing.decoder import finished
    from onnx_qmoe.exporting.tracing.recorder import Recorder
    from onnx_qmoe.exporting.tracing.tracer import Tracer

    recorder, shape = Recorder({BATCH: "batch", LENGTH: "length"}), (BATCH, LENGTH, 6)
    with Tracer(recorder):
        y = function(recorder.traced(recorder.input("x", shape, torch.float32), shape, torch.float32), torch)
    y.value.name = "y"
    recorder.model.graph.outputs.append(y.value)
    finished(recorder)
    return recorder.model


def written_through_slices(x, torch):
    y = x * 2
    y[..., 1::2] = x[..., :3]
    y[..., 0] += 1
    return y


def with_an_unused_sum_over_tokens(x, torch):
    x.cumsum(1)
    return x + 1


EXACT = {
    "rows and back": lambda x, torch: x.reshape(-1, 3).mul(2).view(x.shape),
    "heads": lambda x, torch: x.unflatten(2, (2, 3)).transpose(1, 2).softmax(-1).transpose(1, 2).flatten(2),
    "zeros of an open size": lambda x, torch: torch.zeros(x.shape).scatter(-1, x.topk(2).indices, 1.0),
    "negative quotients": lambda x, torch: (x * 9).long() // 4 + (x * 9).long() % 4,
    "maxima": lambda x, torch: x.cummax(-1).values + x.max(-1, keepdim=True).indices,
    "decomposed": lambda x, torch: torch.nn.functional.rms_norm(x, [6]) + torch.nn.functional.leaky_relu(x),
    "writes": written_through_slices,
    "dead code": with_an_unused_sum_over_tokens,
}


@pytest.mark.parametrize("case", EXACT)
def test_the_graph_computes_what_torch_does_at_any_size(case, torch, runtime):
    runtime.open(serialize(traced(EXACT[case], torch)).SerializeToString(), PROVIDERS["cpu"])
    for shape in ((1, 1, 6), (2, 5, 6)):
        x = np.random.default_rng(0).standard_normal(shape, np.float32)
        np.testing.assert_allclose(runtime.run({"x": x})["y"], EXACT[case](torch.tensor(x), torch), atol=1e-5)


def with_a_stale_view(x, torch):
    y = x * 2
    flat = y.view(-1, 6)
    y.add_(1)
    return flat * 2


REFUSED = {
    "a sum over tokens": (lambda x, torch: x.cumsum(1), "across tokens"),
    "a shift": (lambda x, torch: torch.cat([x[:, -1:], x[:, :-1]], dim=1), "across tokens"),
    "a mean over the batch": (lambda x, torch: x - x.mean(0), "across tokens"),
    "counted positions": (lambda x, torch: x * torch.arange(x.shape[1])[:, None], "counts the tokens"),
    "a branch": (lambda x, torch: x if x.sum() > 0 else -x, "depend on the data"),
    "a stale view": (with_a_stale_view, "another view"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_a_decoder_step_cannot_do_is_refused(case, torch):
    from onnx_qmoe.exporting.tracing.recorder import Untraceable

    with pytest.raises(Untraceable, match=REFUSED[case][1]):
        traced(REFUSED[case][0], torch)


MOVES = {
    "stacked and joined": lambda a, b, torch: torch.cat([torch.stack([a, b]), torch.stack([b, a])], dim=1)[1],
    "columns joined": lambda a, b, torch: torch.cat([a, b], dim=1),
    "interleaved": lambda a, b, torch: a.view(2, -1, 4).transpose(0, 1).contiguous().view(-1, 4),
    "cut and widened": lambda a, b, torch: a.chunk(2, dim=1)[1].t().float()[:, 3::2],
}


@pytest.mark.parametrize("case", MOVES)
def test_a_stored_tensor_moves_as_a_real_one_and_reads_nothing(case, torch, tmp_path):
    from safetensors.torch import save_file

    from onnx_qmoe.exporting.quantized.reading import float_views
    from onnx_qmoe.exporting.tensors import tensors_in
    from onnx_qmoe.exporting.tracing.stored import Stored

    move, file = functools.partial(MOVES[case], torch=torch), tmp_path / "model.safetensors"
    real = {name: torch.randn(2000, 4).bfloat16() for name in "ab"}
    save_file(real, file)
    stored = {name: Stored(view, frozenset()) for name, view in float_views(tensors_in(file), {}).items()}
    file.rename(tmp_path / "away")
    moved = move(**stored)
    (tmp_path / "away").rename(file)
    assert torch.equal(moved.read(), move(**real))
