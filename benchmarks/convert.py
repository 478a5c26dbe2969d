"""`convert` on a GPU at real size, with drawn weights, and how fast its folder answers beside a peer's.

    python -m benchmarks.convert qwen WORK [--layers N] [--llama-bench BINARY] [--effort default|best] [--free 16GiB]
    python -m benchmarks.convert qwen-fp8|gpt-oss WORK [--layers N] [--size KEY=N]

WORK keeps the models, for the next run and for benchmarks.offload; Qwen3-30B-A3B's checkpoint has 61 GB. llama.cpp's
model takes the gguf package. GPT-OSS's peer is onnxruntime-genai's builder.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import tokenizers
import torch
import transformers

from benchmarks import answering
from benchmarks.answering import Feeder, llama_speeds
from benchmarks.common import COMMAND, gib, measure, show
from benchmarks.routing import ROUTINGS, router, steering_weights
from benchmarks.throughput import gpu_bytes_reader, leaving_free
from fixtures.checkpoints import SPECIAL_TOKENS, write_tokenizer
from onnx_qmoe.execution.text import built_in_text
from onnx_qmoe.exporting.checkpoint import INDEX, Checkpoint
from onnx_qmoe.exporting.tracing.models import tensors_of
from onnx_qmoe.genai.config import GenaiConfig
from onnx_qmoe.genai.conversation import load
from onnx_qmoe.options import CHOICES
from onnx_qmoe.planning.settings import size_option

POOL, SHARDS, WORDS = 1 << 25, 16, 6500
QWEN = {
    "num_hidden_layers": 48, "num_key_value_heads": 4, "head_dim": 128, "norm_topk_prob": True, "eos_token_id": 2,
    "max_position_embeddings": 40960, "rope_theta": 1e6,
}  # fmt: skip
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
CONFIGS = {
    "qwen": ("qwen3_moe", QWEN),
    "qwen-fp8": ("qwen3_moe", QWEN),
    "gpt-oss": ("gpt_oss", {"num_hidden_layers": 24, "num_local_experts": 32}),
}
TYPES = {"uint8": "U8", "bfloat16": "BF16", "float32": "F32", "float8_e4m3fn": "F8_E4M3"}


def routing_weights(layers: int) -> dict[str, np.ndarray]:
    """The tensors that make Qwen's shapes route like Granite. One that is too short is repeated."""
    steering, attention = steering_weights(), "model.layers.0.self_attn"
    made = {"model.embed_tokens.weight": steering["embedding"], f"{attention}.q_norm.weight": steering["q_norm"]}
    made |= {f"{attention}.{name}_proj.weight": steering[name] for name in "qkvo"}
    made |= {f"model.layers.{layer}.mlp.gate.weight": router(layer, ROUTINGS["granite"]) for layer in range(layers)}
    return {key: each.astype(ml_dtypes.bfloat16) for key, each in made.items()}


def learn_words(file: Path) -> None:
    """Makes the built-in text about as many tokens as a real tokenizer does, so that `best` adds to it."""
    tokenizer, alphabet = tokenizers.Tokenizer.from_file(str(file)), tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=WORDS, special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([built_in_text("calibration")], trainer)
    tokenizer.save(str(file))


@torch.inference_mode()
def draw(name: str, layers: int | None, folder: Path, **sizes: int) -> None:
    """Each tensor is cut from one pool of drawn numbers, so this goes at the pace of the disk."""
    folder.mkdir(parents=True, exist_ok=True)
    family, settings = CONFIGS[name]
    settings = settings | sizes | {"num_hidden_layers": layers or settings["num_hidden_layers"], "bos_token_id": 1}
    config = transformers.AutoConfig.for_model(family, **settings | {"eos_token_id": 2, "pad_token_id": 0})
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    write_tokenizer(folder)
    learn_words(folder / "tokenizer.json")
    shapes = {key: each.shape for key, each in tensors_of(Checkpoint(name, folder, absent=["all"]), config).items()}
    for key in [key for key in shapes if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:  # in MXFP4
        experts, columns, rows = shapes.pop(key)
        shapes[f"{key}_scales"] = torch.Size([experts, rows, columns // 32])
        shapes[f"{key}_blocks"] = torch.Size([experts, rows, columns // 32, 16])
        config.quantization_config = {"quant_method": "mxfp4"}
    if name == "qwen-fp8":
        for key in [key for key in shapes if key.endswith("proj.weight")]:
            shapes[f"{key}_scale_inv"] = torch.Size(-(-size // 128) for size in shapes[key])
        config.quantization_config = FP8
    config.save_pretrained(folder)
    pool = (np.random.default_rng(0).standard_normal(2 * POOL, np.float32) / 50).astype(ml_dtypes.bfloat16)

    codes = np.random.default_rng(0).integers(0, 256, 2 * POOL, np.uint8)
    pools = {"_blocks": codes, "_scales": 118 + codes % 2, "norm.weight": np.ones_like(pool)}
    if name == "qwen-fp8":
        pools["proj.weight"] = (pool.astype(np.float32) * 2048).astype(ml_dtypes.float8_e4m3fn)
        pools["_scale_inv"] = np.full(2 * POOL, 1 / 2048, np.float32)

    fixed = routing_weights(config.num_hidden_layers) if name == "qwen" else {}

    def pool_of(key: str) -> np.ndarray:
        return next((each for ending, each in pools.items() if key.endswith(ending)), pool)

    def write_shard(number: int) -> dict[str, str]:
        keys, random, header, end = list(shapes)[number::SHARDS], np.random.default_rng(number), {}, 0
        for key in keys:
            start, end = end, end + pool_of(key).itemsize * shapes[key].numel()
            header[key] = {
                "dtype": TYPES[pool_of(key).dtype.name],
                "shape": shapes[key],
                "data_offsets": [start, end],
            }
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with (folder / f"{number}.safetensors").open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for key in keys:
                if key in fixed:
                    file.write(np.resize(fixed[key], shapes[key].numel()).view(np.uint8).data)
                    continue
                for first in range(0, shapes[key].numel(), POOL):
                    piece = pool_of(key)[random.integers(POOL) :][: min(POOL, shapes[key].numel() - first)]
                    file.write(piece.view(np.uint8).data)
        return dict.fromkeys(keys, f"{number}.safetensors")

    with ThreadPoolExecutor(SHARDS) as threads:
        files = {key: file for shard in threads.map(write_shard, range(SHARDS)) for key, file in shard.items()}
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))


def speeds(folder: Path) -> list[object]:
    """Returns the paces, and the seconds of the first prompt, in which ONNX Runtime chooses its kernels."""
    config = GenaiConfig(folder)
    feeder, started = Feeder(load(config, {}), config, 2 * answering.PROMPT), time.perf_counter()
    feeder.start()
    first = time.perf_counter() - started
    return [*feeder.speeds(), feeder.generation(), round(first, 1)]


def build(checkpoint: Path, output: Path, experts: str) -> None:
    """Runs onnxruntime-genai's builder, which like `convert` gives logits only for the last token."""
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "int4", "-e", "cuda"]
    options = ["--extra_options", "enable_cuda_graph=true", "prune_lm_head=true", "hf_token=false"]
    options.append(f"moe_quant_type={experts}")
    os.environ.setdefault("USE_HUB_KERNELS", "0")  # or on a GPU, transformers asks for a package to fetch them
    with tempfile.TemporaryDirectory() as cache:
        measure([*builder, "-c", cache, "-i", checkpoint, "-o", output, *options])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.convert", description=__doc__)
    parser.add_argument("name", choices=CONFIGS)
    parser.add_argument("work", type=Path)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--size", action="append", default=[], metavar="KEY=N", help="Another size for the config.")
    parser.add_argument("--effort", choices=CHOICES["effort"], default="fast", help="Only fast's folder is timed.")
    parser.add_argument("--free", metavar="SIZE", help="Leave `convert` only so much of the GPU.")
    parser.add_argument("--llama-bench", type=Path)
    arguments = parser.parse_args()
    checkpoint = arguments.work / f"{arguments.name}-{arguments.layers or 'whole'}"
    output, gguf = checkpoint.with_suffix(".folder"), checkpoint.with_suffix(".gguf")
    if not (checkpoint / INDEX).exists():
        sizes = {key: int(value) for key, value in (each.split("=") for each in arguments.size)}
        draw(arguments.name, arguments.layers, checkpoint, **sizes)
    flags = ["--effort", arguments.effort]
    if arguments.effort == "fast":
        flags += ["--dense", "int4"]
    with leaving_free(size_option("free", arguments.free)):
        run = measure([*COMMAND, "convert", checkpoint, "-o", output, "--force", *flags], gpu_bytes_reader(), every=0.2)
    print(*(f"{at:6.1f} {line}" for at, line in run.phases), sep="\n")
    show(
        " ".join(["convert", *flags]),
        [["s", "private, GiB", "GPU, GiB"], [round(run.seconds), gib(run.private), gib(run.gpu)]],
    )
    if arguments.effort != "fast":
        return
    rows = [["Tokens a second", *answering.HEADER, "Greedy answer", "First prompt, s"], ["Ours", *speeds(output)]]
    if arguments.llama_bench:
        from benchmarks.drawn_gguf import draw_gguf

        if not gguf.exists():
            draw_gguf(gguf, arguments.layers or QWEN["num_hidden_layers"])
        rows.append(["llama.cpp", *llama_speeds(arguments.llama_bench, gguf)[0], "", ""])
    if arguments.name == "gpt-oss":
        for experts in ("mxfp4", "int4"):
            built = checkpoint.with_suffix(f".{experts}")
            if not built.exists():
                build(checkpoint, built, experts)
            rows.append([f"onnxruntime-genai's builder, {experts}", *speeds(built)])
    show("Answers", rows)


if __name__ == "__main__":
    main()
