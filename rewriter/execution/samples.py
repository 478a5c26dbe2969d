"""What a model is run on: the user's feeds, text, or drawn inputs. No memory limit changes them."""

from __future__ import annotations

import functools
import math
import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onnx_qmoe.errors import InputError
from onnx_qmoe.execution.decoding import Decoder
from onnx_qmoe.execution.feeds import CannotMakeInput, FeedMaker
from onnx_qmoe.execution.memory import bytes_a_token
from onnx_qmoe.execution.runtime import Feeds
from onnx_qmoe.execution.text import TokenizedText, tokenize_built_in
from onnx_qmoe.io.load import Loaded
from onnx_qmoe.options import FeedMap, PathLike
from onnx_qmoe.rules.moe.layer import MoeLayer
from onnx_qmoe.text import first_line

_TOKENS, _LENGTH = 512, 32  # of the short samples
_FEWEST_TOKENS_A_RUN, _MOST_RUNS = 4, 128
_BYTES_A_RUN = 320 << 20  # of activations, unless the fewest tokens need more
_MADE_UP_PAST = 4


def read_npz(path: str | os.PathLike[str]) -> Feeds:
    """Reads the arrays of an .npz file, and never unpickles."""
    try:
        with Path(path).open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise ValueError("it is not a zip archive")
            file.seek(0)
            with np.load(file, allow_pickle=False) as archive:
                feeds = {name: archive[name] for name in archive.files}
        if not feeds or not all(isinstance(array, np.ndarray) for array in feeds.values()):
            raise ValueError("it holds no arrays, or something else too")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error, NotImplementedError) as error:
        raise InputError(
            f"{path} is not an .npz of plain arrays ({first_line(error, 100)}); write it with numpy.savez"
        ) from None
    return feeds


class Given(NamedTuple):
    """The user's own feeds, which may lack masks, positions and caches."""

    label: str
    arrays: Feeds


def read_given(source: PathLike | FeedMap, label: str = "inputs") -> Given:
    """Reads an .npz file, or takes a mapping, which then goes by `label`."""
    if isinstance(source, Mapping):
        return Given(label, {name: np.asarray(array) for name, array in source.items()})
    return Given(os.fspath(source), read_npz(source))


def split_rows(feeds: Feeds, maker: FeedMaker, rows: int) -> Iterator[Feeds]:
    """Cuts feeds into runs of so many sequences, if every input has a row for each and the model allows it."""
    leading = maker.leading(feeds)
    have_rows = [each.shape[:1] == leading.shape[:1] and maker.leads_with_the_batch(n) for n, each in feeds.items()]
    if leading.ndim < 2 or not all(have_rows):
        yield feeds
        return
    rows, _ = maker.batch_shape(rows, 1)
    for first in range(0, len(leading), rows):
        yield {name: array[first : first + rows] for name, array in feeds.items()}


def drawn_feeds(maker: FeedMaker, rows: int, length: int, runs: int, past: int = 0) -> list[Feeds]:
    """Draws every input of some runs."""
    random = np.random.default_rng(0)
    return [maker.make(maker.draw_ids(rows, length, random), past, seed=run) for run in range(runs)]


class Steps(NamedTuple):
    prefills: list[Feeds]
    decode: Feeds | None  # the token after the first prefill, without the caches that it gives


class ShortSamples:
    """A few hundred tokens in short rows and a decode step: enough to reach every part of a float model."""

    def __init__(self, loaded: Loaded, layers: Iterable[MoeLayer], inputs: PathLike | FeedMap | None = None) -> None:
        self.loaded, self.maker = loaded, FeedMaker(loaded.model, loaded.folder)
        self.given: Feeds | None = None
        if inputs is not None:
            label, arrays = read_given(inputs)
            self.given = self.maker.complete(arrays, label)
        self._bytes_a_token = bytes_a_token(loaded.model, layers, self.maker.vocabulary)
        fitting = min(_TOKENS, max(_FEWEST_TOKENS_A_RUN, _BYTES_A_RUN // self._bytes_a_token))
        self._tokens_a_run = 2 ** int(math.log2(fitting))

    @functools.cached_property
    def _text(self) -> TokenizedText | None:
        return tokenize_built_in("comparison", self.maker, self.loaded.folder)

    @property
    def kind(self) -> str:
        if self.given is not None:
            return "given"
        if self._text is not None:
            return "text"
        return "drawn"

    @property
    def tokens(self) -> int:
        """The most tokens in one run. A model that fixes its sizes may take more than we would give it."""
        if self.given is not None:
            return self.maker.token_count(self.given)
        return max(self._tokens_a_run, math.prod(self.maker.batch_shape(1, min(_LENGTH, self._tokens_a_run))))

    @property
    def activations(self) -> int:
        """The bytes that one run needs."""
        return self.tokens * self._bytes_a_token

    def attempts(self) -> Iterator[Steps]:
        """Yields samples that ask ever less of the model: some take one sequence only, and some no empty cache."""
        if self.given is not None:
            yield self._with_decode([self.given], None)
            return
        length = min(_LENGTH, self._tokens_a_run)
        most = self._tokens_a_run // length
        wishes = [(most, 0), (min(most, 2), 0), (1, 0), (min(most, 2), _MADE_UP_PAST)]
        for shape, past in dict.fromkeys((self.maker.batch_shape(rows, length), past) for rows, past in wishes):
            yield self._steps(*shape, past)

    def _steps(self, rows: int, length: int, past: int) -> Steps:
        runs = min(_MOST_RUNS, math.ceil(_TOKENS / (rows * length)))
        if self._text is None:
            return self._with_decode(drawn_feeds(self.maker, rows, length, runs, past), None)
        first, *body = self._text.start + self._text.ids
        starts = np.arange(rows * runs)[:, None] * max(length - 1, len(body) // (rows * runs))
        ids = np.hstack([np.full_like(starts, first), np.take(body, starts + np.arange(length), mode="wrap")])
        prefills = [self.maker.make(each, past, seed=run) for run, each in enumerate(np.split(ids[:, :-1], runs))]
        return self._with_decode(prefills, ids[:rows, -1:])

    def _with_decode(self, prefills: list[Feeds], following: np.ndarray | None) -> Steps:
        maker, first = self.maker, prefills[0]
        if not maker.has_cache:
            return Steps(prefills, None)
        if following is None:
            rows = len(np.atleast_2d(maker.leading(first)))
            following = maker.draw_ids(rows, 1, np.random.default_rng(1))[:, :1]
        try:
            return Steps(prefills, Decoder(maker, maker.length_so_far(first)).feeds(following))
        except (CannotMakeInput, ValueError):  # its sizes are fixed
            return Steps(prefills, None)
