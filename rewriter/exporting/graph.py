"""What the exporter's process hands over."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_qmoe.io.load import deserialize_with_computed
from onnx_qmoe.io.tensors import Computed

LOGITS = "logits"
PIXELS, IMAGE_GRID, IMAGE_FEATURES = "pixel_values", "image_grid_thw", "image_features"


class Boundary(NamedTuple):
    """The hidden states before or after a layer, which an Identity node passes on."""

    value: str
    label: str  # of the part of the model that ends there
    kind: int  # the same for parts that have the same nodes


class TracedGraph(NamedTuple):
    """A float graph whose matrices point into the checkpoint."""

    serialized: bytes
    weights: Mapping[str, Computed]

    def model(self) -> ir.Model:
        return deserialize_with_computed(self.serialized, self.weights)


class Vision(NamedTuple):
    """A vision tower, and what onnxruntime-genai must know to feed it."""

    graph: TracedGraph
    model_type: str
    special_tokens: Mapping[str, int]
    patch: int  # pixels along a side
    merge: int  # patches along a side that become one token
    frames: int  # in a patch


class TracedDecoder(NamedTuple):
    graph: TracedGraph
    boundaries: Sequence[Boundary]
    context: int
    why_limited: str | None  # if the context is shorter than the model's own
    left_out: Sequence[str]  # globs for the checkpoint's tensors that the graph does not use
    vocabulary: int
    hidden_size: int
    special_tokens: Mapping[str, Any]  # under onnxruntime-genai's names
    vision: Vision | None


class Image(NamedTuple):
    pixels: np.ndarray
    grid: np.ndarray
    features: np.ndarray


class Reference(NamedTuple):
    """What transformers computes for one sequence."""

    tokens: Sequence[int]
    logits: np.ndarray
    boundaries: Sequence[np.ndarray] = ()
    largest: float = 0  # of the values that go into or come out of a linear layer or a whole layer
    image: Image | None = None
