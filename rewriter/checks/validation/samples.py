"""The inputs that the two models are run on. They depend on the model alone, so no limit changes a figure."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from importlib import resources
from typing import NamedTuple

import numpy as np

from onnx_qmoe.execution.client import Feeds
from onnx_qmoe.execution.feeds import CannotMakeInput, FeedMaker
from onnx_qmoe.execution.tokenizer import encode, find_tokenizer
from onnx_qmoe.io.load import Loaded
from onnx_qmoe.planning.candidates import Analysis
from onnx_qmoe.rules.moe.layer import MoeLayer

_TOKENS, _LENGTH = 512, 32
_FEWEST_TOKENS_A_RUN, _MOST_RUNS = 4, 128
_BYTES_A_RUN = 320 << 20  # of activations, unless the fewest tokens need more
_LEAST_BYTES_A_TOKEN = 16 << 10


class Attempt(NamedTuple):
    prefills: list[Feeds]
    decode: Feeds | None  # the token after the first prefill, without the caches that it gives


def built_in_text() -> str:
    """What models are compared on. It shares nothing with the text of `--calibration auto`."""
    return resources.files(__package__).joinpath("text.txt").read_text(encoding="utf-8")


def bytes_a_token(loaded: Loaded, analysis: Analysis) -> int:
    """An estimate of the largest activations."""
    widths = [value.shape[-1] for value in loaded.model.graph.outputs if value.shape]
    most = max([_LEAST_BYTES_A_TOKEN, *(12 * width for width in widths if isinstance(width, int))])
    for layer in (each.finding for each in analysis.layers if isinstance(each.finding, MoeLayer)):
        if layer.form == "gathered-weights":  # it copies the chosen experts' matrices for each token
            most = max(most, 12 * layer.routing.k * layer.hidden * layer.intermediate)
        elif layer.region is not None:
            most = max(most, 4 * len(layer.experts) * (layer.hidden + 3 * layer.intermediate))
    return most


@dataclasses.dataclass
class Samples:
    loaded: Loaded
    analysis: Analysis
    given: Feeds | None

    def __post_init__(self) -> None:
        self.maker = FeedMaker(self.loaded.model, self.loaded.folder)
        self._bytes_a_token = bytes_a_token(self.loaded, self.analysis)
        fitting = min(_TOKENS, max(_FEWEST_TOKENS_A_RUN, _BYTES_A_RUN // self._bytes_a_token))
        self._tokens_a_run = 2 ** int(math.log2(fitting))
        self.kind = "drawn" if self.given is None else "given"

    @property
    def activations(self) -> int:
        """The bytes that one run needs."""
        tokens = self._tokens_a_run if self.given is None else self.maker.token_count(self.given)
        return tokens * self._bytes_a_token

    def attempts(self) -> Iterator[Attempt]:
        """Each asks less of the model: some take one sequence only, and some no empty cache."""
        if self.given is not None:
            yield self._attempt([self.given], None)
            return
        text, length = self._text(), min(_LENGTH, self._tokens_a_run)
        rows = self._tokens_a_run // length
        shapes = [(rows, 0), (min(rows, 2), 0), (1, 0), (min(rows, 2), 4)]
        for shape, past in dict.fromkeys((self.maker.batch_shape(batch, length), past) for batch, past in shapes):
            runs = min(_MOST_RUNS, -(-_TOKENS // math.prod(shape)))
            random = np.random.default_rng(0)
            ids = np.concatenate([self.maker.draw_ids(*shape, random) for _ in range(runs)])
            following = None
            if text:  # each row starts as a text does
                body = np.array(text[1:])
                starts = np.arange(len(ids))[:, None] * max(shape[1] - 1, len(body) // len(ids))
                rows_of_text = np.hstack(
                    [np.full_like(starts, text[0]), body.take(starts + np.arange(shape[1]), mode="wrap")]
                )
                ids, following = rows_of_text[:, :-1], rows_of_text[: shape[0], -1]
            prefills = [self.maker.make(each, past, seed=run) for run, each in enumerate(np.split(ids, runs))]
            yield self._attempt(prefills, following)

    def _text(self) -> list[int] | None:
        tokenizer = find_tokenizer(self.loaded.folder) if self.maker.ids_name else None
        ids = tokenizer and encode(tokenizer, built_in_text(), self.maker.vocabulary)
        if not ids or len(ids) < 2:
            return None
        self.kind = "text"
        return ids

    def _attempt(self, prefills: list[Feeds], following: np.ndarray | None) -> Attempt:
        maker, first = self.maker, prefills[0]
        if not maker.has_cache:
            return Attempt(prefills, None)
        if following is None:
            batch = len(np.atleast_2d(first.get(maker.ids_name or "", next(iter(first.values())))))
            following = maker.draw_ids(batch, 1, np.random.default_rng(1))[:, 0]
        try:
            return Attempt(prefills, maker.make(following[:, None], maker.length_so_far(first), with_caches=False))
        except (CannotMakeInput, ValueError):  # its sizes are fixed
            return Attempt(prefills, None)
