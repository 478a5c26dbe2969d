"""A model's logits against the original's. They are large, so they stay in files and are read a few rows at a time."""

from __future__ import annotations

import functools
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onnx_qmoe.checks.evaluation.samples import NO_TOKEN, Sample
from onnx_qmoe.checks.evaluation.subject import Unmeasurable
from onnx_qmoe.execution.metrics import in_blocks, kl_divergence, log_probabilities
from onnx_qmoe.execution.spilled import Held, spill, token_rows
from onnx_qmoe.report.evaluation import ModelFigures


class LastTokenOnly(Exception):
    """A model gave one row of logits for a whole sequence."""


class Logits(NamedTuple):
    """The logits of one run."""

    array: Held
    rows: np.ndarray  # that count, along all axes but the last
    following: np.ndarray  # the token after each of them, or NO_TOKEN
    has_context: np.ndarray  # not so a sequence's first token
    in_second_half: np.ndarray  # of a whole sequence, and with a token after it: those that llama-perplexity scores

    def read(self, part: slice) -> np.ndarray:
        rows = self.rows[part]
        return token_rows(self.array, slice(rows[0], rows[-1] + 1))[rows - rows[0]]

    def compacted(self, folder: Path) -> Logits:
        """Moves them to a file, without the other rows if only one counts."""
        if len(self.rows) == 1:
            return self._replace(array=spill(self.read(slice(1)), folder), rows=np.zeros(1, int))
        if isinstance(self.array, np.ndarray):
            return self._replace(array=spill(self.array, folder))
        return self


def counted_logits(array: Held, sample: Sample, fed: tuple[int, ...]) -> Logits:
    """Finds the rows that count. `fed` is the shape of the ids that went in, which a model may fix as larger."""
    if not array.shape or not array.size:
        raise Unmeasurable("its logits are empty")
    if array.shape[-1] == 1:
        raise NoDistribution
    count = math.prod(array.shape[:-1])
    if sample.counted is None or sample.following is None:
        return Logits(array, np.arange(count), np.full(count, NO_TOKEN), *np.zeros((2, count), bool))
    batch, length = (1, *fed)[-2:]
    sequences, places = np.nonzero(sample.counted)
    following = sample.following[sample.counted]
    positions = places - sample.counted.argmax(axis=1)[sequences]
    halves = sample.counted.sum(axis=1)[sequences] // 2
    marks = positions > 0, (positions >= halves) & (halves > 0) & (following != NO_TOKEN) & (not sample.is_remainder)
    if following.max(initial=0) >= array.shape[-1]:
        raise Unmeasurable(f"it has {array.shape[-1]} logits a token, fewer than the tokens that it was given need")
    if count == batch * length:
        return Logits(array, sequences * length + places, following, *marks)
    if count != batch:
        raise Unmeasurable(f"its logits have the shape {list(array.shape)}, for tokens of the shape {list(fed)}")
    if (places != length - 1).any():
        raise LastTokenOnly
    return Logits(array, sequences, following, *marks)


class _Tokens(NamedTuple):
    kl: np.ndarray
    same_top: np.ndarray
    surprise: np.ndarray  # NaN without a next token


class NoDistribution(Exception):
    """The rows hold one score, or scores that do not compete."""


def _log_probabilities(logits: Logits, part: slice) -> np.ndarray:
    # In float32, rounding alone would give a KL of about 1e-7, which is what int8 costs a small model.
    result = log_probabilities(logits.read(part), np.float64)
    if result is None:
        raise NoDistribution
    if np.isnan(result).any():
        raise Unmeasurable("its logits hold NaN or infinite values")
    return result


@np.errstate(all="ignore")
def _block(got: Logits, expected: Logits | None, part: slice) -> _Tokens:
    own, following = _log_probabilities(got, part), got.following[part]
    surprise = np.where(following == NO_TOKEN, np.nan, -own[np.arange(len(own)), following])
    if expected is None:
        return _Tokens(np.empty(0), np.empty(0), surprise)
    wanted = _log_probabilities(expected, part)
    return _Tokens(kl_divergence(wanted, own), own.argmax(axis=1) == wanted.argmax(axis=1), surprise)


@np.errstate(over="ignore")
def _perplexity(surprise: np.ndarray) -> float | None:
    known = surprise[~np.isnan(surprise)]
    if not len(known):
        return None
    return float(np.exp(known.mean()))


class Score:
    """Sums up one model's logits, and keeps only a few numbers a token."""

    def __init__(self) -> None:
        self._blocks: list[_Tokens] = []
        self._has_context: list[bool] = []
        self._in_second_half: list[bool] = []

    def add(self, got: Logits, expected: Logits | None = None) -> None:
        """Scores one run. The original has nothing to be compared with, and gets only its perplexity."""
        width = got.array.shape[-1]
        if expected is not None and (len(got.rows), width) != (len(expected.rows), expected.array.shape[-1]):
            shapes = f"{list(got.array.shape)}, and the original's {list(expected.array.shape)}"
            raise Unmeasurable(f"its logits have the shape {shapes}")
        self._blocks += in_blocks(functools.partial(_block, got, expected), len(got.rows), width)
        self._has_context += got.has_context.tolist()
        self._in_second_half += got.in_second_half.tolist()

    def record(self, figures: ModelFigures) -> None:
        if not self._blocks:
            raise Unmeasurable("every token of the inputs is masked")
        kl, same_top, surprise = map(np.concatenate, zip(*self._blocks, strict=True))
        if not np.isfinite(kl).all():
            raise Unmeasurable("its KL is infinite: it rules out tokens that the original allows")
        figures.perplexity = _perplexity(surprise)
        figures.perplexity_second_half = _perplexity(surprise[self._in_second_half])
        if len(kl) and any(self._in_second_half):
            figures.kl_second_half = float(kl[self._in_second_half].mean())
        if len(kl):
            figures.kl, figures.kl_p99 = float(kl.mean()), float(np.percentile(kl, 99))
            figures.top1 = float(same_top.mean())
        if len(kl) and any(self._has_context):
            figures.kl_past_first_token = float(kl[self._has_context].mean())
        if len(kl) > 1:
            figures.kl_standard_error = float(kl.std(ddof=1) / math.sqrt(len(kl)))
