"""What the models are compared on. It depends on the models and the data alone, never on the memory limit."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from onnx_qmoe.checks.evaluation.speed import PROMPT
from onnx_qmoe.checks.evaluation.subject import Subject
from onnx_qmoe.datasets.documents import read_documents
from onnx_qmoe.errors import InputError
from onnx_qmoe.execution.feeds import CannotMakeInput
from onnx_qmoe.execution.memory import ATTENTION_BYTES_A_TOKEN, BYTES_A_LOGIT, bytes_a_token
from onnx_qmoe.execution.metrics import USUAL_LENGTH
from onnx_qmoe.execution.runtime import Feeds
from onnx_qmoe.execution.samples import ShortSamples, read_given, split_rows
from onnx_qmoe.execution.text import TokenizedText, find_tokenizer, tokenize, tokenize_built_in
from onnx_qmoe.options import FeedMap, PathLike
from onnx_qmoe.planning.candidates import Analysis

NO_TOKEN = -1
_MOST_TOKENS, _DRAWN_TOKENS = 8192, 2048
_LENGTHS = (USUAL_LENGTH, 128, 32, 16)  # the shorter ones are for an original that fails on the longer
_LAST_TOKENS, _THEIR_CONTEXT = 256, 32  # for models that give logits for the last token only
_BYTES_A_RUN = 2 << 30  # of activations, unless the shortest sequence needs more


@dataclasses.dataclass
class Sample:
    """One run. The arrays have an entry for each token of `shape`, and are None unless the model predicts tokens."""

    given: Feeds  # in the original's names
    counted: np.ndarray | None = None  # padding does not count
    following: np.ndarray | None = None  # the token that comes next, or NO_TOKEN
    is_passage: bool = False  # one row of tokens, which each model takes in its own sizes
    is_remainder: bool = False  # the end of a text, too short for a whole sequence


@dataclasses.dataclass
class SampleSet:
    samples: list[Sample]
    origin: str
    notes: list[str]


def _passage(name: str, ids: Sequence[int]) -> Sample:
    return Sample({name: np.array([ids])}, np.ones((1, len(ids)), bool), np.array([[*ids[1:], NO_TOKEN]]), True)


def _last_of(sample: Sample, following: int | None = None) -> Sample:
    """Returns the sample with only each row's last token counting."""
    assert sample.counted is not None and sample.following is not None
    counted, ahead = sample.counted.copy(), sample.following.copy()
    counted[:, :-1] = False
    if following is not None:
        ahead[:, -1] = following
    return dataclasses.replace(sample, counted=counted, following=ahead)


class Data:
    """Reads the text or the feeds at once, so that a bad file is refused before any work."""

    def __init__(
        self,
        subjects: Sequence[Subject],
        analysis: Analysis,
        text: PathLike | None,
        text_column: str | None,
        inputs: PathLike | FeedMap | None,
    ) -> None:
        self._subjects, self._original, self._analysis = subjects, subjects[0], analysis
        self._maker = self._original.maker
        self._bytes_a_token = bytes_a_token(self._original.loaded.model, analysis.float_layers)
        if self._original.logits is not None:
            self._bytes_a_token = max(self._bytes_a_token, BYTES_A_LOGIT * (self._maker.vocabulary or 0))
        self._bytes_a_token += ATTENTION_BYTES_A_TOKEN
        self.longest = next((n for n in _LENGTHS if n * self._bytes_a_token <= _BYTES_A_RUN), _LENGTHS[-1])
        self._notes: list[str] = []
        self._given: list[Sample] = []
        self.text = TokenizedText([], [])  # empty unless the model predicts tokens, or reads the user's text
        if inputs is not None:
            self._read_feeds(inputs)
        elif text is not None:
            folder = self._tokenizer_folder()
            self._origin = os.fspath(text)
            self.text = tokenize(read_documents(Path(text), text_column, folder), self._origin, self._maker, folder)
            if len(self.text.row(0, 2)) < 2:
                raise InputError(f"{self._origin} has only {len(self.text)} tokens; add more text")
        elif self._original.predicts_tokens:
            self._read_our_text()
        else:
            self._origin = "made-up inputs"
            self._notes.append("the inputs are made up; --inputs FEEDS.npz gives figures for your own")
        if inputs is None:
            self._check_fixed_caches()

    def _check_fixed_caches(self) -> None:
        """Refuses caches of different fixed lengths. Such a cache is fed as zeros, which the model attends to."""
        for subject in self._subjects:
            if subject.maker.fixed_past != self._maker.fixed_past:
                raise InputError(
                    f"the caches of {subject.label} and the original differ in a fixed length, so the two would not "
                    "see the same context; compare exports with the same shapes"
                )
        length = self._maker.fixed_past
        if length:
            self._notes.append(
                f"the caches are fixed at {length} tokens, so each sequence follows that many blank ones"
            )

    def _tokenizer_folder(self) -> Path | None:
        folders = [subject.loaded.folder for subject in self._subjects]
        return next((folder for folder in folders if find_tokenizer(folder)), folders[0])

    def _read_our_text(self) -> None:
        text = tokenize_built_in("comparison", self._maker, self._tokenizer_folder())
        if text is not None:
            self._origin, self.text = "the built-in text", text
            return
        self._origin = "random tokens"
        vocabulary = self._maker.vocabulary or self._original.width or 2
        self.text = TokenizedText([], np.random.default_rng(0).integers(vocabulary, size=_DRAWN_TOKENS).tolist())
        self._notes.append(
            "no tokenizer.json beside the models gives their tokens, so these are random and the figures say little "
            "about text; add the tokenizer, or pass --inputs FEEDS.npz"
        )

    def _read_feeds(self, inputs: PathLike | FeedMap) -> None:
        self._origin, feeds = read_given(inputs, "the given inputs")
        complete = self._maker.complete(feeds, self._origin)
        if not self._maker.token_count(complete):
            raise InputError(f"{self._origin} holds no tokens")
        if not self._original.predicts_tokens:
            self._given = [Sample(feeds)]
            return
        self._given = [self._of_tokens(rows) for rows in split_rows(feeds, self._maker, 1)]
        self.text = TokenizedText([], self._maker.leading(complete).ravel().tolist())

    def _of_tokens(self, feeds: Feeds) -> Sample:
        ids = np.atleast_2d(feeds[self._maker.ids_name or ""]).astype(np.int64)
        counted, following = np.ones(ids.shape, bool), np.full(ids.shape, NO_TOKEN)
        mask = feeds.get("attention_mask")
        if mask is not None and mask.ndim == 2 and mask[:, -ids.shape[1] :].shape == ids.shape:
            counted = mask[:, -ids.shape[1] :] != 0
        following[:, :-1] = np.where(counted[:, 1:], ids[:, 1:], NO_TOKEN)
        return Sample(feeds, counted, following)

    @property
    def activations(self) -> int:
        """The bytes that one run needs."""
        tokens = min(self.longest, max(PROMPT, len(self.text.start) + len(self.text)))
        if self._given:
            tokens = self._maker.token_count(self.feeds(self._original, self._given[0]))
            if self.text:
                tokens = max(tokens, min(self.longest, PROMPT))
        return self._bytes_a_token * tokens

    def feeds(self, subject: Subject, sample: Sample) -> Feeds:
        name = self._maker.ids_name or ""
        if not sample.is_passage:
            return subject.feeds(sample.given, name)
        try:
            return subject.maker.make(subject.fitted(sample.given[name][0]))
        except (CannotMakeInput, ValueError) as error:
            raise InputError(f"{subject.label}: {error}; pass --inputs FEEDS.npz") from None

    def attempts(self, last_token_only: bool) -> Iterator[SampleSet]:
        """Yields samples that ask ever less of the original."""
        if self._given:
            samples = self._given
            if last_token_only:
                samples = list(map(_last_of, samples))
            yield SampleSet(samples, self._origin, list(self._notes))
        elif not self.text:
            yield from self._made_up()
        elif last_token_only:
            yield self._last_tokens()
        else:
            fixed = min(subject.maker.batch_shape(1, _LENGTHS[0])[1] for subject in self._subjects)
            for length in dict.fromkeys(min(length, fixed, self.longest) for length in _LENGTHS):
                yield self._passages(length)

    def _made_up(self) -> Iterator[SampleSet]:
        try:
            for attempt in ShortSamples(self._original.loaded, self._analysis.float_layers).attempts():
                yield SampleSet([Sample(feeds) for feeds in attempt.prefills], self._origin, list(self._notes))
        except CannotMakeInput as error:
            raise InputError(f"{self._original.label}: {error}; pass --inputs FEEDS.npz") from None

    def _passages(self, length: int) -> SampleSet:
        """Cuts the text in order, or evenly spread parts of a long one."""
        if length < 2:
            raise InputError("a model takes one token a run, which gives it no context; pass --inputs FEEDS.npz")
        text, notes, most = self.text, list(self._notes), _MOST_TOKENS // length
        if len(text) > most * text.step(length):
            rows = text.spread(length, most).tolist()
            notes.append(f"the text is longer than {_MOST_TOKENS:,} tokens, so evenly spread parts of it were used")
        else:
            rows = [text.row(first, length) for first in range(0, len(text), text.step(length))]
        if length < min(_LENGTHS[0], len(text)):
            notes.append(f"the sequences have {length} tokens, since a model cannot take {_LENGTHS[0]} at once")
        samples = [_passage(self._maker.ids_name or "", row) for row in rows if len(row) > 1]
        if len(samples) > 1 and samples[-1].given[self._maker.ids_name or ""].size < length:
            samples[-1].is_remainder = True
        if not self._original.predicts_tokens:
            samples = [dataclasses.replace(each, counted=None, following=None) for each in samples]
        return SampleSet(samples, self._origin, notes)

    def _last_tokens(self) -> SampleSet:
        fixed = {subject.maker.batch_shape(1, 0)[1] for subject in self._subjects} - {0}
        context = min(fixed, default=min(_THEIR_CONTEXT, self.longest)) - len(self.text.start)
        first = 1
        if fixed:  # padding would take the last token's place
            first = context
        if len(fixed) > 1 or not 0 < first < len(self.text.ids):
            raise InputError("a model gives the last token's logits only, and its fixed length fits no passage")
        count = min(_LAST_TOKENS, len(self.text.ids) - first)
        samples = []
        for end in map(math.floor, np.linspace(first, len(self.text.ids) - 1, count)):
            row = self.text.start + self.text.ids[max(0, end - context) : end]
            samples.append(_last_of(_passage(self._maker.ids_name or "", row), self.text.ids[end]))
        return SampleSet(samples, self._origin, list(self._notes))
