"""Qwen3-30B-A3B's shapes as a GGUF file of drawn Q4_0 blocks, which routes as our drawn checkpoint does."""

from __future__ import annotations

import math
from pathlib import Path

import gguf
import numpy as np

from benchmarks.common import QWEN3_30B
from benchmarks.routing import EXPERTS, HEAD, HIDDEN, KEYS, QUERIES, ROUTINGS, Routing, router, steering_weights

Q4_0, BLOCK, BLOCK_BYTES = gguf.GGMLQuantizationType.Q4_0, 32, 18
INNER, VOCABULARY = QWEN3_30B.inner, 151936
LAYER_BYTES = 3 * EXPERTS * HIDDEN * INNER // BLOCK * BLOCK_BYTES  # of its experts
SETTINGS = {
    "context_length": 40960, "embedding_length": HIDDEN, "feed_forward_length": 6144, "head_count": QUERIES // HEAD,
    "head_count_kv": KEYS // HEAD, "key_length": HEAD, "value_length": HEAD, "expert_count": EXPERTS,
    "expert_used_count": QWEN3_30B.k, "expert_feed_forward_length": INNER, "layer_norm_rms_eps": 1e-6,
    "rope_freq_base": 1e6, "vocab_size": VOCABULARY, "tokenizer_model": "none",
}  # fmt: skip
MATRICES = {
    "attn_q": (QUERIES, HIDDEN), "attn_k": (KEYS, HIDDEN), "attn_v": (KEYS, HIDDEN), "attn_output": (HIDDEN, QUERIES),
    "ffn_gate_exps": (EXPERTS, INNER, HIDDEN), "ffn_up_exps": (EXPERTS, INNER, HIDDEN),
    "ffn_down_exps": (EXPERTS, HIDDEN, INNER),
}  # fmt: skip
NORMS = {"attn_norm": HIDDEN, "attn_q_norm": HEAD, "attn_k_norm": HEAD, "ffn_norm": HIDDEN}


def draw_gguf(path: Path, layers: int) -> None:
    random = np.random.default_rng(0)
    halves = random.integers(1, 16, (VOCABULARY * HIDDEN // BLOCK, BLOCK_BYTES), np.uint8)
    pool = halves << 4 | halves[::-1]
    pool[:, :2] = np.array([0.004], np.float16).view(np.uint8)

    def drawn(*shape: int) -> np.ndarray:
        blocks = math.prod(shape) // BLOCK
        return pool[random.integers(len(pool) - blocks + 1) :][:blocks].reshape(*shape[:-1], -1)

    steering = steering_weights()
    embedding = gguf.quantize(steering["embedding"], Q4_0)
    tensors = {"token_embd": np.resize(embedding, (VOCABULARY, embedding.shape[1]))}
    tensors |= {"output": drawn(VOCABULARY, HIDDEN), "output_norm": np.ones(HIDDEN, np.float32)}
    for layer in range(layers):
        tensors |= {f"blk.{layer}.{name}": drawn(*shape) for name, shape in MATRICES.items()}
        tensors |= {f"blk.{layer}.{name}": np.ones(size, np.float32) for name, size in NORMS.items()}
        tensors[f"blk.{layer}.ffn_gate_inp"] = router(layer, ROUTINGS["granite"])
    for theirs, ours in {"q": "q", "k": "k", "v": "v", "output": "o"}.items():
        tensors[f"blk.0.attn_{theirs}"] = gguf.quantize(steering[ours], Q4_0)
    tensors["blk.0.attn_q_norm"] = steering["q_norm"]

    writer = gguf.GGUFWriter(path, "qwen3moe")
    for key, value in (SETTINGS | {"block_count": layers}).items():
        getattr(writer, f"add_{key}")(value)
    for name, array in tensors.items():
        writer.add_tensor(f"{name}.weight", array, raw_dtype=Q4_0 if array.dtype == np.uint8 else None)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def reroute_gguf(path: Path, routing: Routing) -> None:
    for tensor in gguf.GGUFReader(path, "r+").tensors:
        if tensor.name.endswith("ffn_gate_inp.weight"):
            tensor.data[...] = router(int(tensor.name.split(".")[1]), routing)
