"""`convert` on a GPU at real size, with drawn weights, and how fast its folder answers beside a peer's.

    python -m benchmarks.convert qwen WORK [--layers N] [--llama-bench BINARY --gguf Q4_0.gguf]
    python -m benchmarks.convert qwen-fp8|gpt-oss WORK [--layers N]

WORK keeps the checkpoint for the next run; Qwen3-30B-A3B's has 61 GB. GPT-OSS's peer is onnxruntime-genai's builder.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import onnxruntime_genai as genai
import torch
import transformers

from benchmarks.common import COMMAND, gib, measure, show
from benchmarks.throughput import gpu_bytes_reader
from fixtures.checkpoints import write_tokenizer
from onnx_qmoe.exporting.checkpoint import INDEX, Checkpoint
from onnx_qmoe.exporting.tracing.models import tensors_of

DEPTH, DECODED, PROMPT, ROUNDS = 256, 128, 1024, 3
POOL, SHARDS = 1 << 25, 16
QWEN = {
    "num_hidden_layers": 48, "num_key_value_heads": 4, "head_dim": 128, "norm_topk_prob": True, "eos_token_id": 2,
    "max_position_embeddings": 40960,
}  # fmt: skip
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
CONFIGS = {
    "qwen": ("qwen3_moe", QWEN),
    "qwen-fp8": ("qwen3_moe", QWEN),
    "gpt-oss": ("gpt_oss", {"num_hidden_layers": 24, "num_local_experts": 32}),
}
TYPES = {"uint8": "U8", "bfloat16": "BF16", "float32": "F32", "float8_e4m3fn": "F8_E4M3"}


@torch.inference_mode()
def draw(name: str, layers: int | None, folder: Path) -> None:
    """Each tensor is cut from one pool of drawn numbers, so this goes at the pace of the disk."""
    folder.mkdir(parents=True, exist_ok=True)
    family, settings = CONFIGS[name]
    settings = settings | {"num_hidden_layers": layers or settings["num_hidden_layers"], "bos_token_id": 1}
    config = transformers.AutoConfig.for_model(family, **settings | {"eos_token_id": 2, "pad_token_id": 0})
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    write_tokenizer(folder)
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
                for first in range(0, shapes[key].numel(), POOL):
                    piece = pool_of(key)[random.integers(POOL) :][: min(POOL, shapes[key].numel() - first)]
                    file.write(piece.view(np.uint8).data)
        return dict.fromkeys(keys, f"{number}.safetensors")

    with ThreadPoolExecutor(SHARDS) as threads:
        files = {key: file for shard in threads.map(write_shard, range(SHARDS)) for key, file in shard.items()}
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))


def speeds(folder: Path) -> list[float]:
    """Returns tokens a second in onnxruntime-genai: for a prompt, and for decoding after DEPTH tokens."""
    model, tokens = genai.Model(str(folder)), np.random.default_rng(0).integers(10, 100_000, PROMPT).astype(np.int32)

    def seconds(prompt: int, count: int) -> tuple[float, float]:
        settings = genai.GeneratorParams(model)
        settings.set_search_options(max_length=2 * PROMPT, min_length=2 * PROMPT, do_sample=False)
        generator, times = genai.Generator(model, settings), [time.perf_counter()]
        generator.append_tokens(tokens[:prompt])
        for _ in range(count + 1):
            generator.generate_next_token()
            generator.get_next_tokens()
            times.append(time.perf_counter())
        return times[1] - times[0], statistics.median(np.diff(times[1:]))

    prefill = min(seconds(PROMPT, 1)[0] for _ in range(ROUNDS + 1))
    return [round(PROMPT / prefill), round(1 / statistics.median(seconds(DEPTH, DECODED)[1] for _ in range(ROUNDS)))]


def llama_speeds(binary: Path, gguf: Path) -> list[float]:
    def bench(*flags: object) -> float:
        command = [binary, "-m", gguf, "-ngl", 99, "-fa", "on", "-ub", PROMPT, "-r", ROUNDS, "-o", "json", *flags]
        return round(json.loads(subprocess.check_output(list(map(str, command))))[0]["avg_ts"])

    return [bench("-p", PROMPT, "-n", 0), bench("-p", 0, "-n", DECODED, "-d", DEPTH)]


def builder_speeds(checkpoint: Path, scratch: Path) -> list[float]:
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "int4", "-e", "cuda", "-c", scratch]
    options = ["--extra_options", "enable_cuda_graph=true", "hf_token=false"]
    subprocess.run(
        [*builder, "-i", checkpoint, "-o", scratch / "built", *options], check=True, stdout=subprocess.DEVNULL
    )
    return speeds(scratch / "built")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.convert", description=__doc__)
    parser.add_argument("name", choices=CONFIGS)
    parser.add_argument("work", type=Path)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--llama-bench", type=Path)
    parser.add_argument("--gguf", type=Path)
    arguments = parser.parse_args()
    checkpoint = arguments.work / f"{arguments.name}-{arguments.layers or 'whole'}"
    if not (checkpoint / INDEX).exists():
        draw(arguments.name, arguments.layers, checkpoint)
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "folder")
        run = measure([*COMMAND, "convert", checkpoint, "-o", output, "--dense", "int4"], gpu_bytes_reader())
        print(*(f"{at:6.1f} {line}" for at, line in run.phases), sep="\n")
        show(
            "convert --dense int4",
            [["s", "private, GiB", "GPU, GiB"], [round(run.seconds), gib(run.private), gib(run.gpu)]],
        )
        rows = [["Tokens a second", f"Prefill of {PROMPT}", f"Decode after {DEPTH}"], ["Ours", *speeds(output)]]
        print(*rows[-1], flush=True)
        if arguments.llama_bench:
            rows.append(["llama.cpp", *llama_speeds(arguments.llama_bench, arguments.gguf)])
        if arguments.name == "gpt-oss":
            rows.append(["onnxruntime-genai's builder", *builder_speeds(checkpoint, Path(scratch))])
        show("Answers", rows)


if __name__ == "__main__":
    main()
