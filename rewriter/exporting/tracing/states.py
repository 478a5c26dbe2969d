"""What a decoder keeps from one step to the next, as the inputs and outputs that onnxruntime-genai feeds."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir
import torch

from onnx_qmoe.exporting.tracing.recorder import Recorder, Traced, Untraceable
from onnx_qmoe.exporting.tracing.stored import onnx_type

INT32 = ir.DataType.INT32
_TO_THE_END = 1 << 62


class _State(NamedTuple):
    past: Traced  # a placeholder, until it has an input
    present: Traced


class States:
    """The inputs of one step, of `batch` rows of `length` tokens, and the states that the hooks have asked for.

    A row may be padded on the right. Its states then end at its last real token.
    """

    def __init__(self, recorder: Recorder, batch: int, length: int, dtype: torch.dtype, is_spatial: bool) -> None:
        """Positions that are spatial have a time, a row and a column for each token."""
        self.is_spatial = is_spatial
        self.recorder, self.batch, self.length, self.dtype = recorder, batch, length, dtype
        self.ids = self._by_token("input_ids")
        self._mask = recorder.input("attention_mask", (batch, "total_sequence_length"), torch.int64)
        self.positions = self._by_token("position_ids", (3,) if is_spatial else ())
        self._caches: list[tuple[Sequence[ir.Value], Sequence[ir.Value]]] = []
        self._fixed: dict[str, list[_State]] = {"conv": [], "recurrent": []}

    def _by_token(self, name: str, leading: tuple[int, ...] = ()) -> Traced:
        shape = (*leading, self.batch, self.length)
        return self.recorder.traced(self.recorder.input(name, shape, torch.int64), shape, torch.int64)

    @functools.cached_property
    def _totals(self) -> ir.Value:
        """The number of real tokens in each row so far."""
        return self.recorder.sum(self.recorder.cast(self._mask, INT32), 1, keepdims=False)

    @functools.cached_property
    def attention_lengths(self) -> tuple[ir.Value, ir.Value]:
        """GroupQueryAttention's seqlens_k and total_sequence_length."""
        r = self.recorder
        total = r.op("Gather", r.op("Shape", self._mask), r.constant(1))
        return r.op("Sub", self._totals, r.constant(1, INT32)), r.cast(total, INT32)

    @functools.cached_property
    def _real(self) -> torch.Tensor:
        """[batch, length]: whether each token is real. Under graph capture the mask is longer than the sequence."""
        r, shape = self.recorder, (self.batch, self.length)
        positions = self.positions[0] if self.is_spatial else self.positions
        first = r.op("Slice", positions.value, *(r.constant([each]) for each in (0, 1, 1)))
        left = r.op("Sub", r.op("Unsqueeze", self._totals, r.constant([1])), r.cast(first, INT32))
        places = r.op("CumSum", r.expanded(r.constant(1, INT32), shape), r.constant(1))
        return r.traced(r.op("LessOrEqual", places, left, dtype=ir.DataType.BOOL), shape, torch.bool)

    @functools.cached_property
    def _counts(self) -> torch.Tensor:
        """[batch, 1]: the real tokens of this step."""
        r = self.recorder
        return r.traced(r.sum(r.value(self._real, torch.int32), 1), (self.batch, 1), torch.int32).long()

    @functools.cached_property
    def is_real(self) -> torch.Tensor:
        """[batch, length, 1]: one for a real token and zero for padding."""
        return self._real.to(self.dtype)[..., None]

    def cache(self, heads: int, size: int, dtype: torch.dtype) -> list[ir.Value]:
        """Adds the past keys and values of one attention."""
        shape = (self.batch, heads, "past_sequence_length", size)
        return [self.recorder.input(kind, shape, dtype) for kind in ("key", "value")]

    def keep_cache(self, pasts: Sequence[ir.Value], presents: Sequence[ir.Value]) -> None:
        self._caches.append((pasts, presents))

    def past(self, *shape: int) -> Traced:
        """Returns a state of a fixed size, which is zero before the first step."""
        placeholder = self.recorder.untraceable("a state is never written")
        return self.recorder.traced(placeholder, (self.batch, *shape), self.dtype)

    def keep_recurrent(self, past: Traced, present: Traced) -> None:
        self._fixed["recurrent"].append(_State(past, present))

    def with_history(self, x: torch.Tensor, count: int) -> ir.Value:
        """Returns [batch, channels, count + length]: `x` behind the `count` tokens that came before it."""
        r, past = self.recorder, self.past(x.shape[1], count)
        window = r.op("Concat", past.value, r.value(x, self.dtype), axis=2)
        places = (self._counts[..., None] + torch.arange(count)).expand(past.shape)
        present = r.op("GatherElements", window, r.value(places), axis=2)
        self._fixed["conv"].append(_State(past, r.traced(present, past.shape, self.dtype)))
        return window

    def without_history(self, window: ir.Value, start: int, stop: int = 0) -> ir.Value:
        """Drops `start` tokens from the front of such a window, and `stop` from its end."""
        r = self.recorder
        return r.op("Slice", window, *(r.constant([each]) for each in (start, -stop or _TO_THE_END, 2)))

    def connect(self) -> None:
        """Names each state's input and output."""
        if not self._caches:
            raise Untraceable("no layer has attention, without which onnxruntime-genai serves no model")
        for index, (pasts, presents) in enumerate(self._caches):
            for kind, past, present in zip(("key", "value"), pasts, presents, strict=True):
                assert past.shape is not None
                past.name, present.name = f"past_key_values.{index}.{kind}", f"present.{index}.{kind}"
                present.type = past.type
                present.shape = ir.Shape([*past.shape[:2], "total_sequence_length", past.shape[3]])
                self.recorder.model.graph.outputs.append(present)
        if any(self._fixed.values()):
            self._connect_fixed(len(self._caches))

    def _connect_fixed(self, first: int) -> None:
        """onnxruntime-genai feeds these in pairs, all of the same two shapes. A state of another is cut to fit."""
        shapes = {kind: _commonest_shape(states) for kind, states in self._fixed.items()}
        odd = [each for kind, states in self._fixed.items() for each in states if each.past.shape[1:] != shapes[kind]]
        sizes = [math.prod(each.past.shape[1:]) for each in odd]
        shapes["conv"] = shapes["conv"] or (1, 1)
        shapes["recurrent"] = shapes["recurrent"] or (1, 1, max(sizes, default=1))
        slots = {
            kind: [each for each in states if each.past.shape[1:] == shapes[kind]]
            for kind, states in self._fixed.items()
        }
        for state in odd:
            slots["recurrent"] += self._cut(state, shapes["recurrent"])
        for index, pair in enumerate(itertools.zip_longest(*slots.values()), first):
            for kind, state in zip(slots, pair, strict=True):
                self._connect_slot(f"{index}.{kind}", shapes[kind], state)

    def _cut(self, state: _State, shape: Sequence[int]) -> list[_State]:
        size, piece = math.prod(state.past.shape[1:]), math.prod(shape)
        pasts = [self.past(*shape) for _ in range(-(-size // piece))]
        joined = torch.cat([each.flatten(1) for each in pasts], dim=1)[:, :size].reshape(state.past.shape)
        state.past.value.replace_all_uses_with(joined.value)
        presents = torch.nn.functional.pad(state.present.flatten(1), (0, -size % piece)).split(piece, dim=1)
        return [_State(past, present.reshape(past.shape)) for past, present in zip(pasts, presents, strict=True)]

    def _connect_slot(self, name: str, shape: Sequence[int], state: _State | None) -> None:
        r = self.recorder
        past = r.input(f"past.{name}", (self.batch, *shape), self.dtype)
        if state is None:
            present = r.op("Identity", past)
        else:
            state.past.value.replace_all_uses_with(past)
            present = state.present.value
        present.name, present.type, present.shape = f"present.{name}", ir.TensorType(onnx_type(self.dtype)), past.shape
        r.model.graph.outputs.append(present)


def _commonest_shape(states: Sequence[_State]) -> tuple[int, ...]:
    counts = collections.Counter(tuple(each.past.shape[1:]) for each in states)
    return max(counts, key=counts.__getitem__, default=())
