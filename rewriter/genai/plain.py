"""Runs a folder's models step by step in plain ONNX Runtime, as onnxruntime-genai would."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from onnx_qmoe.execution.client import Feeds, Runtime, RuntimeFailure
from onnx_qmoe.execution.feeds import CannotMakeInput, FeedMaker
from onnx_qmoe.execution.metrics import capped_norms, relative_errors
from onnx_qmoe.genai.config import GenaiConfig
from onnx_qmoe.io.load import Loaded
from onnx_qmoe.targets.target import Provider


def plain_logits(
    runtime: Runtime, config: GenaiConfig, provider: Provider, prompt: Sequence[int], following: Sequence[int]
) -> list[np.ndarray]:
    """After the prompt, and after each token that follows it. Raises RuntimeFailure."""
    steps = [np.array([prompt]), *(np.array([[token]]) for token in following)]
    try:
        given: list[Feeds] = [{}] * len(steps)
        if "embedding" in config.models:
            given = list(_embedded(runtime, config.models["embedding"], provider, steps))
        return list(_decoded(runtime, config, provider, steps, given))
    except CannotMakeInput as error:
        raise RuntimeFailure(str(error)) from None
    finally:
        runtime.close()


def _embedded(runtime: Runtime, embedding: Loaded, provider: Provider, steps: list[np.ndarray]) -> Iterator[Feeds]:
    """Text alone: the features of images and sound have no rows."""
    maker = FeedMaker(embedding.model, embedding.folder)
    features = {
        value.name or "": np.zeros([size if isinstance(size, int) else 0 for size in value.shape])
        for value in embedding.model.graph.inputs
        if value.shape is not None and value.dtype is not None and value.dtype.is_floating_point()
    }
    runtime.open(Path(embedding.path or ""), provider)
    for ids in steps:
        yield runtime.run(maker.make(ids, given=features))


def _decoded(
    runtime: Runtime, config: GenaiConfig, provider: Provider, steps: list[np.ndarray], given: list[Feeds]
) -> Iterator[np.ndarray]:
    decoder, past = config.models["decoder"], 0
    maker = FeedMaker(decoder.model, config.folder)
    if not maker.has_cache:
        raise RuntimeFailure("its caches cannot be told from their names")
    logits = config.decoder.get("outputs", {}).get("logits", "logits")
    runtime.open(Path(decoder.path or ""), provider)
    for ids, embedded in zip(steps, given, strict=True):
        feeds = maker.make(ids, past, embedded, with_caches=not past)
        yield runtime.run(feeds, maker.in_place, [logits], maker.carry)[logits][0, -1].astype(np.float32)
        past += ids.size


def step_errors(logits: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> list[float]:
    got, wanted = (np.stack([each.ravel() for each in side]).astype(np.float32) for side in (logits, expected))
    return relative_errors(*capped_norms(got, wanted, are_logits=True)).tolist()
