"""Makes a model's inputs from their names, types and shapes."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from onnx_qmoe.errors import InputError
from onnx_qmoe.execution.runtime import Feeds
from onnx_qmoe.execution.spilled import Held
from onnx_qmoe.io.folders import genai_decoder
from onnx_qmoe.rules.graph.constants import stored
from onnx_qmoe.rules.graph.nodes import attribute, operand
from onnx_qmoe.rules.graph.shapes import width
from onnx_qmoe.rules.graph.walks import remembering
from onnx_qmoe.text import some_names

_PAST = re.compile(r"^(past_key_values|past|cache_params|cache)[._]")
_PRESENT = re.compile(r"^(output[._])?(present_key_values|past_key_values|present|new|cache_params|cache)[._]")
_HELPER = "mask|position|cache|type|logits_to_keep"
_IMAGE_GRID = "image_grid_thw"
_OPEN_AXIS = 4  # for an axis that is neither the batch nor the sequence
_UNKNOWN_VOCABULARY = 2


class CannotMakeInput(Exception):
    def __init__(self, name: str | None, why: str) -> None:
        super().__init__(f"cannot make the input '{name}': {why}")


def _declared_sizes(value: ir.Value) -> list[int | None] | None:
    if value.shape is None:
        return None
    return list(map(_declared_size, value.shape))


def _declared_size(size: int | ir.SymbolicDim) -> int | None:
    if isinstance(size, int):
        return size
    if str(size.value).isdecimal():  # some exporters give a fixed axis its size as a name
        return int(str(size.value))
    return None


def _users(value: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    """Yields the nodes that read a value, through reshapes and casts."""
    for node, index in value.uses():
        if index == 0 and node.op_type in ("Reshape", "Cast", "Identity", "Unsqueeze", "Squeeze", "Flatten"):
            yield from _users(node.outputs[0])
        else:
            yield node, index


def _vocabulary(value: ir.Value) -> int | None:
    """Returns the rows of the smallest table that the value indexes."""
    lookups = [node for node, index in _users(value) if node.op_type.startswith("Gather") and index == 1]
    tables = [stored(operand(node, 0)) for node in lookups]
    return min((table.shape.numpy()[0] for table in tables if table is not None and len(table.shape) > 1), default=None)


def _head_size(attention: ir.Node) -> int | None:
    heads = attribute(attention, "num_heads")
    query_width = heads and width(operand(attention, 0))
    if not query_width:
        return None
    if attention.inputs[1] is None:  # the keys and values are packed behind the queries
        heads += 2 * attribute(attention, "kv_num_heads", heads)
    return query_width // heads


class FeedMaker:
    """Makes one model's inputs. It reads what it needs at once, so that the model may change afterwards."""

    def __init__(self, model: ir.Model, folder: Path | None) -> None:
        inputs = [value for value in model.graph.inputs if not value.is_initializer()]
        self._optional = {value.name for value in model.graph.inputs if value.is_initializer()}
        self._shapes = {value.name or "": _declared_sizes(value) for value in inputs}
        self._types = {value.name or "": value.dtype for value in inputs if isinstance(value.type, ir.TensorType)}
        self._vocabularies = {value.name or "": _vocabulary(value) for value in inputs}
        self._caches = [name for name in self._shapes if _PAST.match(name)]
        outputs = {_PRESENT.sub("", value.name or ""): value.name or "" for value in model.graph.outputs}
        suffixes = {past: _PAST.sub("", past) for past in self._caches}
        self._presents = {past: outputs[suffix] for past, suffix in suffixes.items() if suffix in outputs}
        self._windows: dict[str, int] = {}
        self._head_sizes: dict[str, int] = {}
        with remembering():
            for value in inputs:
                if value.name in self._caches:
                    self._read_attention(value, folder)
        ids = [name for name in self._shapes if name.endswith("input_ids") or self._is_token_input(name)]
        self.ids_name = min(ids, key=lambda name: name != "input_ids", default=None)
        self.vocabulary = self._vocabularies.get(self.ids_name or "")
        # A sliding-window cache is updated in place: CUDA insists, and the CPU leaves the rest of a copy unset.
        self.in_place = {self._presents[past]: past for past in self._windows if past in self._presents}

    def _is_token_input(self, name: str) -> bool:
        return bool(self._vocabularies[name]) and not re.search("position|type|mask", name)

    def _read_attention(self, cache: ir.Value, folder: Path | None) -> None:
        name = cache.name or ""
        for node in cache.consumers():
            if attribute(node, "sliding_window_cache"):
                self._windows[name] = attribute(node, "local_window_size", 0)
            head_size = _head_size(node)
            if head_size is not None:
                self._head_sizes[name] = head_size
        if name not in self._head_sizes:
            configured = genai_decoder(folder).get("head_size")
            if isinstance(configured, int):
                self._head_sizes[name] = configured

    @property
    def has_cache(self) -> bool:
        return bool(self._caches) and len(self._presents) == len(self._caches)

    @property
    def carry(self) -> dict[str, str]:
        """Each cache output, and the input that takes it in the next step."""
        return {present: past for past, present in self._presents.items()}

    @functools.cached_property
    def fixed_past(self) -> int | None:
        """The length of its caches, if the model fixes that."""
        shapes = [self._shapes[name] for name in self._caches if self._is_key_or_value(name)]
        return next((shape[2] for shape in shapes if shape and shape[2]), None)

    def batch_shape(self, batch: int, length: int) -> tuple[int, int]:
        """Returns the given sizes, or those that the model fixes."""
        leading = self.ids_name or next((name for name in self._shapes if name not in self._caches), "")
        fixed = [*(self._shapes.get(leading) or []), None, None]
        if self.ids_name and len(fixed) == 3:  # one row of tokens, with no batch axis
            return 1, fixed[0] or length
        return fixed[0] or batch, fixed[1] or length

    def leads_with_the_batch(self, name: str) -> bool:
        """Whether an input's first axis is the batch. It is not for positions that come several a token."""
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
        """Makes the feeds for these [B, S] tokens after `past` others, apart from those that are given."""
        given, random = given or {}, np.random.default_rng(seed)
        feeds = {}
        for name in self._shapes:
            if name in self._caches and not with_caches:
                continue
            if name in given:
                feeds[name] = given[name]
            else:
                feeds[name] = self._make(name, ids, self.fixed_past or past, random)
        return self.typed(feeds | {name: array for name, array in given.items() if name in self._optional})

    def typed(self, feeds: Mapping[str, Any]) -> Feeds:
        """Casts feeds to the types that the model declares."""
        types = {name: dtype.numpy() for name, dtype in self._types.items() if dtype}
        return {name: np.array(array, types.get(name)) for name, array in feeds.items()}

    def complete(self, given: Mapping[str, Any], label: str) -> Feeds:
        """Adds the masks, positions and empty caches that the user's feeds leave out."""
        unknown = sorted(set(given) - {*self._shapes, *self._optional})
        if unknown:
            raise InputError(
                f"{label}: the model has no input '{unknown[0]}'; its inputs are {some_names(self._shapes)}"
            )
        for name, array in given.items():
            if np.asarray(array).dtype.kind in "USOcM" or np.asarray(array).dtype == np.dtype("V2"):
                raise InputError(f"{label}: '{name}' does not hold numbers; store bfloat16 as float32")
        for name in self._shapes:
            if name not in given and name not in self._caches and not re.search(_HELPER, name):
                raise InputError(f"{label} lacks the input '{name}'; add it")
        if self.ids_name in given:
            ids = np.atleast_2d(self.leading(given))
        else:
            ids = np.zeros((*self.leading(given).shape, 1, 1)[:2], np.int64)
        try:
            return self.make(ids, self.length_so_far(given) - ids.shape[1], given)
        except CannotMakeInput as error:
            raise InputError(f"{label}: {error}; add it") from None

    def leading(self, feeds: Mapping[str, Any]) -> np.ndarray:
        """Returns the input that shows the batch and the length: the token ids, or else the first."""
        if self.ids_name is not None and self.ids_name in feeds:
            return np.asarray(feeds[self.ids_name])
        return np.asarray(next(iter(feeds.values()), 0))

    def length_so_far(self, feeds: Mapping[str, Any]) -> int:
        """Counts the past and the new tokens of a sequence together."""
        mask_shape = np.shape(feeds.get("attention_mask", 0))
        if len(mask_shape) == 2:
            return mask_shape[1]
        pasts = [np.shape(feeds[name]) for name in self._caches if name in feeds and self._is_key_or_value(name)]
        past = max((shape[2] for shape in pasts if len(shape) == 4), default=0)
        return past + np.atleast_2d(self.leading(feeds)).shape[1]

    def token_count(self, feeds: Feeds) -> int:
        if self.ids_name is None:
            return math.prod(self.leading(feeds).shape[:-1])
        return self.leading(feeds).size

    def defined_part(self, name: str | None, output: Held, feeds: Mapping[str, Any]) -> Held:
        """Cuts a sliding-window cache to the tokens so far. Its other rows hold whatever was in memory."""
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
            sizes = [guess if size is None else size for size, guess in zip(known, guesses, strict=False)]
            if len(sizes) < len(known) or None in sizes:
                raise CannotMakeInput(name, "the model does not say how large its axes are")
            return [size or 0 for size in sizes]

        if name in self._caches:
            if not self._is_key_or_value(name):
                return np.zeros(shaped(batch, *[None] * len(known)))
            return np.zeros(shaped(batch, None, self._windows.get(name, past), self._head_sizes.get(name)))
        if name == _IMAGE_GRID:  # one image, with 16 patches for each row of the batch
            return np.array([[1, 4, 4 * batch]])
        if name == "pixel_values" and _IMAGE_GRID in self._shapes:
            return random.standard_normal(shaped(16 * batch, None))
        if "mask" in name:
            middle = (1, length)[max(0, 4 - len(known)) :]
            return _mask(shaped(*(batch, *middle, past + length)[-len(known) :]), dtype)
        if "position" in name and dtype.is_integer():
            shape = shaped(*(3, batch, length)[-len(known) :])
            return np.broadcast_to(past + np.arange(math.prod(shape[-1:])).reshape(shape[-1:]), shape)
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
    if dtype.is_floating_point():
        return np.where(allowed, 0, float(ml_dtypes.finfo(dtype.numpy()).min))
    return allowed
