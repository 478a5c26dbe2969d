"""How a trained model routes, and weights that make a drawn model route like it when it is fed random tokens.

    python -m benchmarks.routing [FOLDER]     # measures Granite on the CPU, or a drawn folder on the GPU

A drawn model's hidden state has three parts: the token, an average of the recent tokens, and a constant. The embedding
and the first layer's attention write them so loudly that no later layer matters. A router then reads the token alone,
which is uniform, or all three, which makes some experts popular and makes neighbouring tokens agree.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import onnxruntime

from benchmarks.common import QWEN3_30B, show
from onnx_qmoe.execution.feeds import FeedMaker
from onnx_qmoe.genai.config import GenaiConfig
from onnx_qmoe.io.load import serialize
from onnx_qmoe.ops.qmoe.node import qmoe_nodes

GRANITE, LENGTH, FAR = "ibm-granite/granite-3.1-1b-a400m-instruct", 512, 64
HEADER = ["Model", "Picks of the busiest quarter", "Repeats of the last token's", f"of {FAR} tokens before"]
HIDDEN, EXPERTS, HEAD, QUERIES, KEYS = QWEN3_30B.hidden, QWEN3_30B.experts, 128, 4096, 512
TOKEN, RECENT, CONSTANT = slice(0, 1024), slice(1024, 1536), slice(1536, HIDDEN)
LOUDNESS, DISTINCT_TOKENS = 64, 1 << 14
SHARPNESS = 1.5  # of the attention, which falls off as a power of the distance


class Routing(NamedTuple):
    """How much a router reads of each part, beside the token's 1."""

    recent: float
    constant: float


ROUTINGS = {"granite": Routing(7.5, 1.55), "uniform": Routing(0.0, 0.0)}  # fitted to Granite's first two figures


def figures(picks: np.ndarray, experts: int) -> list[str]:
    """Takes [layers, sequences, tokens, k]. Repeats are counted from what chance gives, as 0, to all, as 100%."""
    chosen, k = (picks[..., None] == np.arange(experts)).any(axis=-2), picks.shape[-1]
    loads = np.sort(chosen.mean(axis=(1, 2)), axis=1) / k
    shares = [loads[:, -experts // 4 :].sum(axis=1).mean()]
    for distance in (1, FAR):
        repeated = (chosen[:, :, distance:] & chosen[:, :, :-distance]).sum(axis=-1).mean() / k
        shares.append((repeated - k / experts) / (1 - k / experts))
    return [f"{share:.1%}" for share in shares]


def router(layer: int, routing: Routing) -> np.ndarray:
    random = np.random.default_rng([1, layer])
    matrix = random.standard_normal((EXPERTS, HIDDEN), np.float32) / 32
    matrix[:, RECENT] *= routing.recent
    matrix[:, CONSTANT] *= routing.constant
    return matrix


def steering_weights() -> dict[str, np.ndarray]:
    """The embedding's distinct rows, and the first layer's attention. Its queries and keys know only the position."""
    random = np.random.default_rng(2)
    shapes = {"embedding": DISTINCT_TOKENS, "q": QUERIES, "k": KEYS, "v": KEYS}
    made = {name: np.zeros((rows, HIDDEN), np.float32) for name, rows in shapes.items()}
    made["embedding"][:, TOKEN] = LOUDNESS * random.standard_normal(made["embedding"][:, TOKEN].shape)
    made["embedding"][:, CONSTANT] = LOUDNESS
    made["q"][:, CONSTANT] = made["k"][:, CONSTANT] = 1 / 512
    made["v"][:, TOKEN] = random.standard_normal(made["v"][:, TOKEN].shape) / 32
    made["o"] = np.zeros((HIDDEN, QUERIES), np.float32)
    made["o"][RECENT] = LOUDNESS * random.standard_normal(made["o"][RECENT].shape) / QUERIES**0.5
    return made | {"q_norm": np.full(HEAD, SHARPNESS, np.float32)}


def reroute(folder: Path, routing: Routing) -> None:
    """Overwrites the routers of a folder that was converted from a drawn checkpoint."""
    stored = GenaiConfig(folder).models["decoder"].model.graph.initializers
    for layer in range(sum(name.endswith("mlp.gate.weight") for name in stored)):
        tensor = stored[f"model.layers.{layer}.mlp.gate.weight"].const_value
        assert tensor.shape == (HIDDEN, EXPERTS)
        with (folder / tensor.location).open("r+b") as file:
            file.seek(tensor.offset)
            file.write(router(layer, routing).T.astype(tensor.dtype.numpy()).tobytes())


def folder_figures(folder: Path, provider: str = "CUDAExecutionProvider") -> list[str]:
    """Runs a folder on random tokens, and reads what its QMoE nodes are given."""
    config = GenaiConfig(folder)
    model = config.models["decoder"].model
    feeds, logits = FeedMaker(model, folder), [node.inputs[1] for node in qmoe_nodes(model)]
    for value in logits:
        value.dtype = ir.DataType.FLOAT16
        model.graph.outputs.append(value)
    with tempfile.NamedTemporaryFile(dir=folder) as graph:
        graph.write(serialize(model).SerializeToString())
        graph.flush()
        session = onnxruntime.InferenceSession(graph.name, providers=[provider])
    tokens = np.random.default_rng(0).integers(config.model["vocab_size"], size=(3, 1, LENGTH))
    scores = np.array([session.run([each.name for each in logits], feeds.make(ids)) for ids in tokens], np.float32)
    return figures(np.argsort(scores.swapaxes(0, 1))[..., -QWEN3_30B.k :], EXPERTS)


def granite_figures() -> list[str]:
    import torch
    import transformers

    from benchmarks.quality import texts

    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    model, picks = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32), []
    for layer in model.model.layers:
        layer.block_sparse_moe.router.register_forward_hook(lambda _, __, routed: picks.append(routed[-1].numpy()))
    tokens = [tokenizer(text[len(text) // 2 :][: 10 * LENGTH]).input_ids[:LENGTH] for text in texts(1)]
    with torch.inference_mode():
        model.model(torch.tensor(tokens))
    by_sequence = np.reshape(picks, (len(picks), len(tokens), LENGTH, -1))
    return figures(by_sequence, model.config.num_local_experts)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.routing", description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?")
    folder = parser.parse_args().folder
    if folder is None:
        show("Routing", [HEADER, [GRANITE, *granite_figures()]])
    else:
        onnxruntime.preload_dlls()
        show("Routing", [HEADER, [folder, *folder_figures(folder)]])


if __name__ == "__main__":
    main()
