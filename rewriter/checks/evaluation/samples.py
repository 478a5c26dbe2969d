"""What the models are compared on. It depends on the models and the data alone, never on the memory limit."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnx_qmoe.checks.evaluation.speed import PROMPT
from onnx_qmoe.checks.evaluation.subject import Subject
from onnx_qmoe.checks.validation.samples import Samples, built_in_text, bytes_a_token
from onnx_qmoe.datasets.documents import read_documents
from onnx_qmoe.datasets.sequences import TokenizedText
from onnx_qmoe.errors import InputError
from onnx_qmoe.execution.client import Feeds
from onnx_qmoe.execution.feeds import CannotMakeInput, read_npz
from onnx_qmoe.execution.metrics import USUAL_LENGTH
from onnx_qmoe.execution.tokenizer import find_tokenizer
from onnx_qmoe.options import FeedMap, PathLike
from onnx_qmoe.planning.candidates import Analysis

NO_TOKEN = -1
_MOST_TOKENS, _DRAWN_TOKENS = 8192, 2048
_LENGTHS = (USUAL_LENGTH, 128, 32, 16)  # the shorter ones are for an original that fails on the longer
_LAST_TOKENS, _THEIR_CONTEXT = 256, 32  # for models that give logits for the last token only
_BYTES_A_RUN = 2 << 30  # of activations, unless the shortest sequence needs more
_ATTENTION_BYTES_A_TOKEN = 256 << 10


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
    """Only each row's last token counts."""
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
        logits = 12 * (self._maker.vocabulary or 0) * (self._original.logits is not None)
        self._bytes_a_token = max(bytes_a_token(self._original.loaded, analysis), logits) + _ATTENTION_BYTES_A_TOKEN
        self.longest = next((n for n in _LENGTHS if n * self._bytes_a_token <= _BYTES_A_RUN), _LENGTHS[-1])
        self._notes: list[str] = []
        self._given: list[Sample] = []
        self._start: list[int] = []
        self.ids: list[int] = []  # empty unless the model predicts tokens, or reads the user's text
        if inputs is not None:
            self._read_feeds(inputs)
        elif text is not None:
            folder = self._tokenizer_folder()
            self._tokenize(read_documents(Path(text), text_column, folder), os.fspath(text), folder)
        elif self._original.predicts_tokens:
            self._read_our_text()
        else:
            self._origin = "made-up inputs"
            self._notes.append("the inputs are made up; --inputs FEEDS.npz gives figures for your own")
        if inputs is None:
            self._check_fixed_caches()

    def _check_fixed_caches(self) -> None:
        """Such a cache is fed as zeros, which the model attends to."""
        for subject in self._subjects:
            if subject.maker.fixed_past != self._maker.fixed_past:
                raise InputError(
                    f"the caches of {subject.label} and the original differ in a fixed length, so the two would not "
                    "see the same context; compare exports with the same shapes"
                )
        if length := self._maker.fixed_past:
            self._notes.append(
                f"the caches are fixed at {length} tokens, so each sequence follows that many blank ones"
            )

    def _tokenizer_folder(self) -> Path | None:
        folders = [subject.loaded.folder for subject in self._subjects]
        return next((folder for folder in folders if find_tokenizer(folder)), folders[0])

    def _tokenize(self, documents: Sequence[str], label: str, folder: Path | None) -> None:
        text = TokenizedText(documents, label, self._maker, folder)
        if len(text.start) + len(text) < 2 or not len(text):
            raise InputError(f"{label} has only {len(text)} tokens; add more text")
        self._origin, self._start, self.ids = label, text.start, text.ids

    def _read_our_text(self) -> None:
        with contextlib.suppress(InputError):
            self._tokenize([built_in_text()], "the built-in text", self._tokenizer_folder())
            return
        self._origin = "random tokens"
        vocabulary = self._maker.vocabulary or self._original.width or 2
        self.ids = np.random.default_rng(0).integers(vocabulary, size=_DRAWN_TOKENS).tolist()
        self._notes.append(
            "no tokenizer.json beside the models gives their tokens, so these are random and the figures say little "
            "about text; add the tokenizer, or pass --inputs FEEDS.npz"
        )

    def _read_feeds(self, inputs: PathLike | FeedMap) -> None:
        self._origin = "the given inputs" if isinstance(inputs, Mapping) else os.fspath(inputs)
        given: Mapping[str, Any] = inputs if isinstance(inputs, Mapping) else read_npz(inputs)
        feeds = {name: np.asarray(array) for name, array in given.items()}
        complete = self._maker.complete(feeds, self._origin)
        if not self._maker.token_count(complete):
            raise InputError(f"{self._origin} holds no tokens")
        if not self._original.predicts_tokens:
            self._given = [Sample(feeds)]
            return
        self._given = [self._of_tokens(rows) for rows in self._in_runs(feeds)]
        self.ids = complete[self._maker.ids_name or ""].ravel().tolist()

    def _in_runs(self, feeds: Feeds) -> Iterator[Feeds]:
        """A sequence at a time, where every input has a row for each."""
        ids = feeds[self._maker.ids_name or ""]
        leads = [array.shape[:1] == ids.shape[:1] and self._maker.leads_with_the_batch(n) for n, array in feeds.items()]
        if ids.ndim < 2 or not all(leads):
            yield feeds
            return
        rows = self._maker.batch_shape(1, 1)[0]
        for first in range(0, len(ids), rows):
            yield {name: array[first : first + rows] for name, array in feeds.items()}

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
        tokens = min(self.longest, max(PROMPT, len(self._start) + len(self.ids)))
        if self._given:
            tokens = self._maker.token_count(self.feeds(self._original, self._given[0]))
            tokens = max(tokens, min(self.longest, PROMPT)) if self.ids else tokens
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
        """Each asks less of the original than the one before."""
        if self._given:
            samples = [_last_of(each) for each in self._given] if last_token_only else self._given
            yield SampleSet(samples, self._origin, list(self._notes))
        elif not self.ids:
            yield from self._made_up()
        elif last_token_only:
            yield self._last_tokens()
        else:
            fixed = min(subject.maker.batch_shape(1, _LENGTHS[0])[1] for subject in self._subjects)
            for length in dict.fromkeys(min(length, fixed, self.longest) for length in _LENGTHS):
                yield self._passages(length)

    def _made_up(self) -> Iterator[SampleSet]:
        try:
            for attempt in Samples(self._original.loaded, self._analysis, None).attempts():
                yield SampleSet([Sample(feeds) for feeds in attempt.prefills], self._origin, list(self._notes))
        except CannotMakeInput as error:
            raise InputError(f"{self._original.label}: {error}; pass --inputs FEEDS.npz") from None

    def _passages(self, length: int) -> SampleSet:
        """The text in order; of a long one, evenly spread parts."""
        if length < 2:
            raise InputError("a model takes one token a run, which gives it no context; pass --inputs FEEDS.npz")
        new, notes = length - len(self._start), list(self._notes)
        firsts = np.arange(0, len(self.ids), new)
        if len(firsts) > (most := _MOST_TOKENS // length):
            firsts = np.linspace(0, len(self.ids) - new, most).astype(int)
            notes.append(f"the text is longer than {_MOST_TOKENS:,} tokens, so evenly spread parts of it were used")
        if length < min(_LENGTHS[0], len(self.ids)):
            notes.append(f"the sequences have {length} tokens, since a model cannot take {_LENGTHS[0]} at once")
        rows = [self._start + self.ids[first : first + new] for first in firsts]
        samples = [_passage(self._maker.ids_name or "", row) for row in rows if len(row) > 1]
        if len(samples) > 1 and samples[-1].given[self._maker.ids_name or ""].size < length:
            samples[-1].is_remainder = True
        if not self._original.predicts_tokens:
            samples = [dataclasses.replace(each, counted=None, following=None) for each in samples]
        return SampleSet(samples, self._origin, notes)

    def _last_tokens(self) -> SampleSet:
        fixed = {subject.maker.batch_shape(1, 0)[1] for subject in self._subjects} - {0}
        context = min(fixed, default=min(_THEIR_CONTEXT, self.longest)) - len(self._start)
        first = context if fixed else 1  # padding would take the last token's place
        if len(fixed) > 1 or not 0 < first < len(self.ids):
            raise InputError("a model gives the last token's logits only, and its fixed length fits no passage")
        count = min(_LAST_TOKENS, len(self.ids) - first)
        samples = []
        for end in map(math.floor, np.linspace(first, len(self.ids) - 1, count)):
            row = self._start + self.ids[max(0, end - context) : end]
            samples.append(_last_of(_passage(self._maker.ids_name or "", row), self.ids[end]))
        return SampleSet(samples, self._origin, list(self._notes))
