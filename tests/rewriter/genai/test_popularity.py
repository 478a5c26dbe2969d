"""The file of popular experts."""

import struct

import numpy as np
from genai_folder import read_config, write_folder

import onnx_qmoe
from onnx_qmoe.genai.popularity import KEY

FUSED = "qwen3moe-mobius_cuda-fp16"  # 2 layers of 16 experts


def test_a_calibrated_folder_ranks_its_experts_by_their_tokens(export, tmp_path):
    folder, out = write_folder(export(FUSED), tmp_path / "in"), tmp_path / "out"
    np.savez(tmp_path / "tokens.npz", input_ids=np.random.default_rng(0).integers(3, 60, (2, 32)))
    options = {"target": "cuda", "no_validate": True}
    report = onnx_qmoe.rewrite(folder, out, calibration=tmp_path / "tokens.npz", **options)
    content = (out / read_config(out)["model"]["decoder"]["session_options"][KEY]).read_bytes()
    assert content[:4] == b"STRP" and struct.unpack("<5I", content[4:24]) == (1, 2, 16, 32, 32)
    pairs = list(struct.iter_unpack("<2H", content[24:]))
    counts = [report.layers[layer].calibration.tokens_per_expert[expert] for layer, expert in pairs]
    assert len(set(pairs)) == 32 and counts == sorted(counts, reverse=True) and counts[0] > counts[-1]

    onnx_qmoe.rewrite(folder, tmp_path / "int8", calibration=tmp_path / "tokens.npz", format="int8", **options)
    assert KEY not in read_config(tmp_path / "int8")["model"]["decoder"]["session_options"]
