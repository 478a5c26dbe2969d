"""The user's calibration data, as batches of feeds."""

from __future__ import annotations

import codecs
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnx_qmoe.errors import InputError
from onnx_qmoe.runtime.client import Feeds
from onnx_qmoe.runtime.feeds import CannotMakeInput, FeedMaker, read_npz
from onnx_qmoe.runtime.tokenizer import encode, find_tokenizer

MOST_TOKENS = 1 << 14
SEQUENCE_LENGTHS = (512, 128, 32)
HELD_OUT_EVERY = 6  # sequences
_FEWEST_TOKENS = 16
_MOST_CHARACTERS = 1 << 20  # a larger text is sampled before it is tokenized
_PIECES = 64


def read_text(path: Path) -> list[str]:
    """The documents of a .jsonl file, or a .txt file as one."""
    try:
        data = path.read_bytes()
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8")
    documents = list(_records(text, path)) if path.suffix.lower() == ".jsonl" else [text]
    if not (documents := [document.strip() for document in documents if document.strip()]):
        raise InputError(f"{path} holds no text; give some thousands of words, or use --calibration auto")
    return documents


def _records(text: str, path: Path) -> Iterator[str]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                document = json.loads(line)["text"]
            except (ValueError, KeyError, TypeError, RecursionError):
                document = None
            if not isinstance(document, str):
                raise InputError(f'{path}, line {number}: each line must be a JSON object with a "text" string')
            yield document


def start_of_text(tokenizer: Any, vocabulary: int | None) -> list[int]:
    """The special tokens, if any, that the tokenizer puts first."""
    empty, word = (encode(tokenizer, text, vocabulary) or [] for text in ("", "a"))
    return empty[:1] if empty[:1] == word[:1] else []


def _from_text(path: Path, maker: FeedMaker, folder: Path | None, longest: int) -> list[Feeds]:
    text = "\n\n".join(read_text(path))
    tokenizer = find_tokenizer(folder)
    if tokenizer is None or maker.ids_name is None:
        lack = "no usable tokenizer.json lies beside the model" if tokenizer is None else "the model takes no token ids"
        raise InputError(f"{path} is text, but {lack}; give feeds in an .npz file, or use --calibration auto")
    if len(text) > _MOST_CHARACTERS:
        starts = range(0, len(text), len(text) // _PIECES + 1)
        text = "\n\n".join(text[start : start + _MOST_CHARACTERS // _PIECES] for start in starts)
    if (ids := encode(tokenizer, text, maker.vocabulary)) is None:
        raise InputError(
            f"the tokenizer beside the model fails on {path}, or gives ids that the model has no embedding for"
        )
    start = start_of_text(tokenizer, maker.vocabulary)
    ids = ids[len(start) :]
    batch, length = maker.batch_shape(1, min(longest, max(_FEWEST_TOKENS, len(ids) // HELD_OUT_EVERY)))
    new = max(1, length - len(start))
    if (count := min(len(ids) // new, max(batch, MOST_TOKENS // length)) // batch * batch) == 0:
        raise InputError(
            f"{path} has only {len(ids)} tokens, and calibration needs at least {batch * new}; add more text"
        )
    firsts = np.linspace(0, len(ids) - new, count).astype(int)
    rows = np.array([(start + ids[first : first + new])[-length:] for first in firsts])
    return [maker.make(rows[first : first + batch]) for first in range(0, count, batch)]


def _in_batches(feeds: Mapping[str, Any], maker: FeedMaker) -> Iterator[Mapping[str, Any]]:
    """Cuts many samples along their first axis into runs of about one sequence's worth of tokens."""
    shapes = [np.shape(array) for array in feeds.values()]
    if not shapes or any(len(shape) < 2 or shape[0] != shapes[0][0] for shape in shapes):
        yield feeds
        return
    rows = maker.batch_shape(
        max(1, min(SEQUENCE_LENGTHS[0] // max(1, shapes[0][1]), shapes[0][0] // HELD_OUT_EVERY)), 1
    )[0]
    for first in range(0, shapes[0][0], rows):
        yield {name: np.asarray(array)[first : first + rows] for name, array in feeds.items()}


def token_count(feeds: Feeds, maker: FeedMaker) -> int:
    shape = feeds[maker.ids_name].shape if maker.ids_name else next(iter(feeds.values())).shape[:-1]
    return math.prod(shape)


def load_batches(
    source: str | Sequence[Any], maker: FeedMaker, folder: Path | None, longest: int = SEQUENCE_LENGTHS[0]
) -> list[Feeds]:
    try:
        if isinstance(source, str) and Path(source).suffix.lower() in (".txt", ".jsonl"):
            return _from_text(Path(source), maker, folder, longest)
    except CannotMakeInput as error:
        raise InputError(f"calibration: {error}; give feeds in an .npz file") from None
    if isinstance(source, str) and Path(source).suffix.lower() != ".npz":
        raise InputError(f"--calibration takes a .txt, .jsonl or .npz file, or auto; not '{source}'")
    label, samples = (source, [read_npz(source)]) if isinstance(source, str) else ("calibration", source)
    batches, tokens = [], 0
    for sample in samples:
        if not isinstance(sample, Mapping) or not sample:
            raise InputError("each item of calibration must map input names to arrays")
        for feeds in _in_batches(sample, maker):
            if tokens < MOST_TOKENS:
                batches.append(maker.complete(feeds, label))
                tokens += token_count(batches[-1], maker)
    if not tokens:
        raise InputError(f"{label} holds no tokens")
    return batches
