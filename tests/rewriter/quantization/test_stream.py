"""The stream gives the same bytes however it is cut, and on any device."""

import pytest
from helpers import sampled
from synthetic import Spec, make_model, write_model

import onnx_qmoe
from onnx_qmoe.cupy_kernels.cpu.encoder import NumpyEncoder
from onnx_qmoe.quantization import stream
from onnx_qmoe.targets import TARGETS
from onnx_qmoe.targets.formats import FORMATS

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("form", ["masked-loop", "sorted-groups", "gathered-weights", "fused-moe"])
def test_chunking_and_the_device_do_not_change_the_bytes(form, device, tmp_path, monkeypatch):
    source = write_model(Spec(form, experts=3, hidden=328, inner=520, dtype="fp16"), tmp_path / "model.onnx")
    options = {"target": "cuda", "method": "rtn", "no_validate": True}
    onnx_qmoe.rewrite(source, tmp_path / "whole.onnx", device="cpu", **options)
    for name in ("CHUNK_BYTES", "_CPU_CHUNK_BYTES"):
        monkeypatch.setattr(stream, name, 50_000)
    onnx_qmoe.rewrite(source, tmp_path / "chunked.onnx", device=device, **options)
    assert (tmp_path / "whole.onnx.data").read_bytes() == (tmp_path / "chunked.onnx.data").read_bytes()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("target", sampled(["cuda", "cpu"], 2))
def test_every_format_can_be_cut_into_chunks(target, device, tmp_path, monkeypatch):
    source = write_model(Spec("fused-moe", experts=3, hidden=256, inner=320, dtype="fp16"), tmp_path / "model.onnx")
    cases = [
        {"format": name, "block_size": blocks[-1] or "channel", "zero_points": zero_points}
        for name, chosen in FORMATS.items()
        for zero_points in (False, True)
        if (blocks := TARGETS[target].blocks(chosen, zero_points))
    ]

    def written(case):
        options = {"target": target, "device": device, "method": "rtn", "no_validate": True, "force": True}
        onnx_qmoe.rewrite(source, tmp_path / "out.onnx", **options, **case)
        return (tmp_path / "out.onnx.data").read_bytes()

    whole = list(map(written, cases))
    for name in ("CHUNK_BYTES", "_CPU_CHUNK_BYTES"):
        monkeypatch.setattr(stream, name, 50_000)
    assert [case for case, expected in zip(cases, whole, strict=True) if written(case) != expected] == []


def test_running_out_of_memory_gives_smaller_chunks_and_then_a_message(out, monkeypatch):
    model, real, budget = make_model(Spec("fused-moe", experts=8, hidden=256, inner=512)), NumpyEncoder.staging, 3 << 20

    def staging(self, size):
        if size > budget:
            raise MemoryError
        return real(self, size)

    monkeypatch.setattr(NumpyEncoder, "staging", staging)
    assert onnx_qmoe.rewrite(model, out, device="cpu").validation.verdict == "passed"
    budget = 0
    with pytest.raises(onnx_qmoe.UsageError, match="out of memory even for small chunks"):
        onnx_qmoe.rewrite(model, out, device="cpu", force=True)
