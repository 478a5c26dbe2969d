"""Makes a model's inputs from their names, types and shapes."""

from __future__ import annotations

import math
import os
import re
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from onnx_qmoe.errors import InputError
from onnx_qmoe.execution.client import Feeds
from onnx_qmoe.execution.spilled import Held
from onnx_qmoe.io.folders import genai_decoder
from onnx_qmoe.io.load import Loaded
from onnx_qmoe.rules.graph.constants import stored
from onnx_qmoe.rules.graph.nodes import attribute, operand, remembering
from onnx_qmoe.rules.graph.shapes import width
from onnx_qmoe.text import first_line

_PAST = re.compile(r"^(past_key_values|past|cache_params|cache)[._]")
_PRESENT = re.compile(r"^(output[._])?(present_key_values|past_key_values|present|new|cache_params|cache)[._]")
_HELPER = "mask|position|cache|type|logits_to_keep"
_OPEN_AXIS = 4  # for an axis that is neither the batch nor the sequence
_UNKNOWN_VOCABULARY = 2


class CannotMakeInput(Exception):
    def __init__(self, name: str | None, why: str) -> None:
        super().__init__(f"cannot make the input '{name}': {why}")


def read_npz(path: str | os.PathLike[str]) -> Feeds:
    """Never unpickles."""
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


def _sizes(value: ir.Value) -> list[int | None] | None:
    """Some exporters give a fixed axis its size as a name."""
    if value.shape is None:
        return None
    named = [size if isinstance(size, int) else size.value for size in value.shape]
    return [int(size) if str(size).isdecimal() else None for size in named]  # type: ignore[arg-type]


def _users(value: ir.Value, depth: int = 4) -> list[tuple[ir.Node, int]]:
    """Through reshapes, casts and the branches of an If."""
    found = []
    for node, index in value.uses():
        passes_on = node.op_type in ("Reshape", "Cast", "Identity", "Unsqueeze", "Squeeze", "Flatten") and not index
        found += _users(node.outputs[0], depth - 1) if passes_on and depth else [(node, index)]
    return found


def _vocabulary(value: ir.Value) -> int | None:
    tables = [
        stored(operand(node, 0)) for node, index in _users(value) if node.op_type.startswith("Gather") and index == 1
    ]
    return min((table.shape.numpy()[0] for table in tables if table is not None and len(table.shape) > 1), default=None)


class FeedMaker:
    """Reads what it needs from the model at once, so that the model may change afterwards."""

    def __init__(self, model: ir.Model, folder: Path | None) -> None:
        inputs = [value for value in model.graph.inputs if not value.is_initializer()]
        self._optional = {value.name for value in model.graph.inputs if value.is_initializer()}
        self._shapes = {value.name or "": _sizes(value) for value in inputs}
        self._types = {value.name or "": value.dtype for value in inputs if isinstance(value.type, ir.TensorType)}
        self._vocabularies = {value.name or "": _vocabulary(value) for value in inputs}
        by_suffix = {_PRESENT.sub("", value.name or ""): value.name or "" for value in model.graph.outputs}
        self._caches = [value.name or "" for value in inputs if _PAST.match(value.name or "")]
        self._presents = {past: by_suffix[key] for past in self._caches if (key := _PAST.sub("", past)) in by_suffix}
        self._windows: dict[str, int] = {}
        self._head_sizes: dict[str, int | None] = {}
        with remembering():
            for value in inputs:
                self._read_attention(value, folder)
        ids = [name for name in self._shapes if name.endswith("input_ids") or self._is_token_input(name)]
        self.ids_name = "input_ids" if "input_ids" in ids else next(iter(ids), None)
        self.vocabulary = self._vocabularies.get(self.ids_name or "")
        # A sliding-window cache is updated in place: CUDA insists, and the CPU leaves the rest of a copy unset.
        self.in_place = {self._presents[past]: past for past in self._windows if past in self._presents}

    def _is_token_input(self, name: str) -> bool:
        return bool(self._vocabularies[name]) and not re.search("position|type|mask", name)

    def _read_attention(self, value: ir.Value, folder: Path | None) -> None:
        name = value.name or ""
        for node, _ in value.uses() if name in self._caches else ():
            if attribute(node, "sliding_window_cache"):
                self._windows[name] = attribute(node, "local_window_size", 0)
            if (heads := attribute(node, "num_heads")) and (query := width(operand(node, 0))):
                packed = node.inputs[1] is None
                self._head_sizes[name] = query // (heads + 2 * attribute(node, "kv_num_heads", heads) * packed)
        if name in self._caches and name not in self._head_sizes:
            configured = genai_decoder(folder).get("head_size")
            self._head_sizes[name] = configured if isinstance(configured, int) else None

    @property
    def has_cache(self) -> bool:
        return bool(self._caches) and len(self._presents) == len(self._caches)

    @property
    def carry(self) -> dict[str, str]:
        """Each cache output, and the input that takes it in the next step."""
        return {present: past for past, present in self._presents.items()}

    @property
    def fixed_past(self) -> int | None:
        """The length of its caches, if the model fixes that."""
        shapes = [self._shapes[name] for name in self._caches if self._is_key_or_value(name)]
        return next((shape[2] for shape in shapes if shape and shape[2]), None)

    def batch_shape(self, batch: int, length: int) -> tuple[int, int]:
        """The given sizes, unless the model fixes its own."""
        leading = self.ids_name or next((name for name in self._shapes if name not in self._caches), "")
        fixed = [*(self._shapes.get(leading) or []), None, None]
        if self.ids_name and len(fixed) == 3:  # one row of tokens, with no batch axis
            return 1, fixed[0] or length
        return fixed[0] or batch, fixed[1] or length

    def leads_with_the_batch(self, name: str) -> bool:
        """Not so the positions of a model with several for each token: their first axis is fixed."""
        first = (self._shapes.get(name) or [None])[0]
        return first in (None, self.batch_shape(0, 0)[0])

    def draw_ids(self, batch: int, length: int, random: np.random.Generator) -> np.ndarray:
        return random.integers(self.vocabulary or _UNKNOWN_VOCABULARY, size=self.batch_shape(batch, length))

    def make(
        self,
        ids: np.ndarray,
        past: int = 0,
        given: Mapping[str, Any] | None = None,
        seed: int = 0,
        with_caches: bool = True,
    ) -> Feeds:
        """Feeds for these [B, S] tokens after `past` others, apart from those that are given."""
        given, random = dict(given or {}), np.random.default_rng(seed)
        past = self.fixed_past or past
        names = [name for name in self._shapes if with_caches or name not in self._caches]
        made = {name: given[name] if name in given else self._make(name, ids, past, random) for name in names}
        return self.typed(made | {name: array for name, array in given.items() if name in self._optional})

    def typed(self, feeds: Mapping[str, Any]) -> Feeds:
        return {
            name: np.asarray(array).astype(dtype.numpy()) if (dtype := self._types.get(name)) else np.asarray(array)
            for name, array in feeds.items()
        }

    def complete(self, given: Mapping[str, Any], label: str) -> Feeds:
        """The user's feeds, with any masks, positions and empty caches that they leave out."""
        if unknown := sorted(set(given) - {*self._shapes, *self._optional}):
            raise InputError(f"{label}: the model has no input '{unknown[0]}'; its inputs are {_some(self._shapes)}")
        for name, array in given.items():
            if np.asarray(array).dtype.kind in "USOcM" or np.asarray(array).dtype == np.dtype("V2"):
                raise InputError(f"{label}: '{name}' does not hold numbers; store bfloat16 as float32")
        first = np.asarray(given[self.ids_name or ""] if self.ids_name in given else next(iter(given.values()), 0))
        ids = np.atleast_2d(first) if self.ids_name in given else np.zeros((*first.shape, 1, 1)[:2], np.int64)
        helpers = [name for name in self._shapes if name in self._caches or re.search(_HELPER, name)]
        if missing := [name for name in self._shapes if name not in given and name not in helpers]:
            raise InputError(f"{label} lacks the input '{missing[0]}'; add it")
        try:
            return self.make(ids, self.length_so_far(given) - ids.shape[1], given)
        except CannotMakeInput as error:
            raise InputError(f"{label}: {error}; add it") from None

    def length_so_far(self, feeds: Mapping[str, Any]) -> int:
        """The past and the new tokens together."""
        if np.ndim(mask := feeds.get("attention_mask", 0)) == 2:
            return np.shape(mask)[1]
        pasts = [np.shape(feeds[name]) for name in self._caches if name in feeds and self._is_key_or_value(name)]
        new = feeds.get(self.ids_name or "", next(iter(feeds.values()), 0))
        return max((shape[2] for shape in pasts if len(shape) == 4), default=0) + np.atleast_2d(new).shape[1]

    def token_count(self, feeds: Feeds) -> int:
        return math.prod(feeds[self.ids_name].shape if self.ids_name else next(iter(feeds.values())).shape[:-1])

    def defined_part(self, name: str | None, output: Held, feeds: Mapping[str, Any]) -> Held:
        """Past the tokens so far, the rows of a sliding-window cache hold whatever was in memory."""
        if name not in self.in_place or len(output.shape) != 4:
            return output
        return np.asarray(output)[:, :, : self.length_so_far(feeds)]

    def _is_key_or_value(self, name: str) -> bool:
        return len(self._shapes[name] or ()) == 4 and not re.search("conv|ssm|recurrent|state", _PAST.sub("", name))

    def _make(self, name: str, ids: np.ndarray, past: int, random: np.random.Generator) -> np.ndarray:
        known, dtype, (batch, length) = self._shapes[name], self._types.get(name), ids.shape
        if dtype is None or known is None or dtype == ir.DataType.STRING:
            raise CannotMakeInput(name, "it is not a numeric tensor of declared rank")

        def shaped(*guesses: int | None) -> list[int]:
            sizes = [size if size is not None else guess for size, guess in zip(known, guesses, strict=False)]
            if len(sizes) < len(known) or None in sizes:
                raise CannotMakeInput(name, "the model does not say how large its axes are")
            return [size or 0 for size in sizes]

        if name in self._caches:
            if not self._is_key_or_value(name):
                return np.zeros(shaped(batch, *[None] * len(known)))
            return np.zeros(shaped(batch, None, self._windows.get(name, past), self._head_sizes[name]))
        if "mask" in name:
            middle = (1, length)[max(0, 4 - len(known)) :]
            return _mask(shaped(*(batch, *middle, past + length)[-len(known) :]), dtype)
        if "position" in name and dtype.is_integer():
            shape = shaped(*(3, batch, length)[-len(known) :])
            return np.broadcast_to(past + np.arange(shape[-1] if shape else 1).reshape(shape[-1:]), shape)
        if dtype == ir.DataType.BOOL and "cache" in name:
            return np.full(shaped(*[1] * len(known)), past > 0)
        if dtype.is_floating_point():
            return random.standard_normal(shaped(*[batch, length, *[_OPEN_AXIS] * len(known)][: len(known) - 1], None))
        shape = shaped(*(batch, length)[-len(known) :])
        if name == self.ids_name:
            return ids.reshape(shape)
        if "type" in name or "logits_to_keep" in name:  # to keep none means all
            return np.zeros(shape)
        if name.endswith("input_ids") or self._vocabularies[name]:
            return random.integers(self._vocabularies[name] or _UNKNOWN_VOCABULARY, size=shape)
        raise CannotMakeInput(name, "nothing shows which integers it takes")


def _mask(shape: list[int], dtype: ir.DataType) -> np.ndarray:
    if len(shape) <= 2:
        return np.ones(shape)
    allowed = np.broadcast_to(np.tri(shape[-2], shape[-1], shape[-1] - shape[-2], dtype=bool), shape)
    return np.where(allowed, 0, float(ml_dtypes.finfo(dtype.numpy()).min)) if dtype.is_floating_point() else allowed


def given_feeds(inputs: Any, loaded: Loaded) -> Feeds | None:
    """From the option `inputs`."""
    if inputs is None:
        return None
    maker = FeedMaker(loaded.model, loaded.folder)
    if isinstance(inputs, Mapping):
        return maker.complete(inputs, "inputs")
    return maker.complete(read_npz(inputs), os.fspath(inputs))


def _some(names: Mapping[str, object]) -> str:
    return ", ".join(list(names)[:6]) + (", ..." if len(names) > 6 else "")
