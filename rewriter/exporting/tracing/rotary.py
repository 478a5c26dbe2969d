"""A rotary embedding -> tables that its own code has computed, and RotaryEmbedding where that does the same."""

from __future__ import annotations

import bisect
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

from onnx_qmoe.editing.builder import MICROSOFT
from onnx_qmoe.exporting.tracing.recorder import Traced
from onnx_qmoe.exporting.tracing.states import States
from onnx_qmoe.exporting.tracing.stored import onnx_type

TABLES = "rotary."  # the start of their names
_PROBED = 5  # positions
_ROWS_AT_ONCE = 1 << 14


@dataclasses.dataclass(eq=False)
class _Table:
    """One result of a rotary module, as a function of the positions."""

    rows: Callable[[torch.Tensor], torch.Tensor]  # [1, positions, ...]
    length: int  # within which a row does not depend on the sequence's length


class _Rotation(NamedTuple):
    columns: slice  # of the module's tables, which may hold each angle twice
    is_interleaved: bool  # whether it pairs neighbours, or the two halves
    separates: bool  # whether it then moves the first of each pair to the front

    def applied(self, x: torch.Tensor, waves: Sequence[torch.Tensor]) -> torch.Tensor:
        """Rotates [1, tokens, heads, size]."""
        cos, sin = (each[..., None, self.columns] for each in waves)
        turned, rest = x.tensor_split([2 * cos.shape[-1]], dim=-1)
        a, b = turned.chunk(2, dim=-1)
        if self.is_interleaved:
            a, b = turned[..., ::2], turned[..., 1::2]
        pairs = [a * cos - b * sin, b * cos + a * sin]
        if self.is_interleaved and not self.separates:
            pairs = [torch.stack(pairs, dim=-1).flatten(-2)]
        return torch.cat([*pairs, rest], dim=-1)


class Rotary:
    def __init__(self, states: States, context: int) -> None:
        self._states, self._recorder, self._context = states, states.recorder, context
        self._tables: dict[ir.Value, _Table] = {}
        self._stored: dict[Hashable, list[ir.Value]] = {}

    def tables(
        self, forward: Callable[..., Any], x: torch.Tensor, position_ids: torch.Tensor, *args: Any, **kw: Any
    ) -> Any:
        """Stands for a rotary module, which takes a tensor for its type, and the tokens' positions."""

        def computed(positions: torch.Tensor) -> Any:
            with _disable_current_modes():
                return forward(torch.zeros(1), positions.expand(*position_ids.shape[:-2], 1, -1), *args, **kw)

        length = _stable_length(computed, self._context)
        examples, structure = tree_flatten(computed(torch.arange(1)))

        def table(index: int) -> _Table:
            return _Table(lambda positions: tree_leaves(computed(positions))[index], length)

        results = [self._looked_up(table(index), example, x.dtype) for index, example in enumerate(examples)]
        return tree_unflatten(results, structure)

    def _looked_up(self, table: _Table, example: torch.Tensor, dtype: torch.dtype) -> Traced:
        r, positions = self._recorder, self._states.positions
        if example.is_complex():
            value, dtype = r.untraceable("it computes with complex numbers"), example.dtype
        else:
            stored = self._store("table", lambda some: table.rows(some)[0], table.length, dtype)
            value = r.op("Gather", stored, positions.value, dtype=onnx_type(dtype))
        self._tables[value] = table
        return r.traced(value, (*positions.shape, *example.shape[2:]), dtype)

    def _store(
        self, name: str, rows: Callable[[torch.Tensor], torch.Tensor], length: int, dtype: torch.dtype
    ) -> ir.Value:
        """Adds a table. It is computed when the graph is saved, so only if the graph needs it."""

        def whole() -> ir.TensorProtocol:
            return ir.tensor(torch.cat([rows(some).to(dtype) for some in torch.arange(length).split(_ROWS_AT_ONCE)]))

        with _disable_current_modes():
            shape = ir.Shape([length, *rows(torch.arange(1)).shape[1:]])
        value = self._recorder.named(TABLES + name, ir.LazyTensor(whole, onnx_type(dtype), shape))
        if length < self._context:
            self._recorder.limits[value] = length, "its rotary embedding changes after that"
        return value

    def apply(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Stands for a function that rotates some tensors by tables. What it does is found by trying it."""
        traced = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Traced)]
        tables = [self._tables[each.value] for each in traced if each.value in self._tables]
        rotated = [each for each in traced if each.value not in self._tables]
        open_sizes = [self._states.batch, self._states.length]
        if not tables or any(x.ndim != 4 or [*filter(self._recorder.is_open, x.shape)] != open_sizes for x in rotated):
            return function(*args, **kwargs)
        with _disable_current_modes():
            probes = {id(each): self._probe(each) for each in traced}
            args_probed, kwargs_probed = tree_map_only(Traced, lambda each: probes[id(each)], (args, kwargs))
            results, structure = tree_flatten(function(*args_probed, **kwargs_probed))
            rotation = self._rotation_that_gives(results, [probes[id(x)] for x in rotated], rotated, tables)
        if rotation is None:
            return function(*args, **kwargs)
        return tree_unflatten([self._rotate(x, tables, rotation) for x in rotated], structure)

    def _probe(self, tensor: Traced) -> torch.Tensor:
        if tensor.value in self._tables:
            return self._tables[tensor.value].rows(torch.arange(_PROBED))
        sizes = {self._states.batch: 1, self._states.length: _PROBED}
        return torch.randn([sizes.get(size, size) for size in tensor.shape], generator=torch.Generator().manual_seed(0))

    def _rotation_that_gives(
        self, results: Sequence[Any], probes: Sequence[torch.Tensor], rotated: Sequence[Traced], tables: list[_Table]
    ) -> _Rotation | None:
        waves = _waves(tables, torch.arange(_PROBED))
        if len(waves) != 2 or waves[0].ndim != 3 or [each.shape for each in results] != [x.shape for x in probes]:
            return None
        width, axes = waves[0].shape[-1], [x.shape.index(self._states.length) for x in rotated]
        for columns, (is_interleaved, separates) in itertools.product(
            (slice(width // 2), slice(0, width, 2), slice(width)), ((False, False), (True, False), (True, True))
        ):
            rotation = _Rotation(columns, is_interleaved, separates)
            if all(
                2 * len(range(width)[columns]) <= x.shape[-1]
                and torch.allclose(rotation.applied(x.transpose(1, axis), waves), y.transpose(1, axis), atol=1e-5)
                for x, y, axis in zip(probes, results, axes, strict=True)
            ):
                return rotation
        return None

    def _rotate(self, x: Traced, tables: list[_Table], rotation: _Rotation) -> torch.Tensor:
        r, axis = self._recorder, x.shape.index(self._states.length)
        key = (*tables, rotation.columns.stop, rotation.columns.step, x.dtype)

        def store(name: str, which: int) -> ir.Value:
            def rows(positions: torch.Tensor) -> torch.Tensor:
                return _waves(tables, positions)[which][0, :, rotation.columns]

            return self._store(name, rows, tables[0].length, x.dtype)

        if key not in self._stored:
            self._stored[key] = [store("cos", 0), store("sin", 1)]
        cos, sin = self._stored[key]
        assert cos.shape is not None and isinstance(cos.shape[1], int)
        x, width = x.transpose(1, axis), 2 * cos.shape[1]
        if rotation.separates:
            x = x[..., torch.tensor([*range(0, width, 2), *range(1, width, 2), *range(width, x.shape[-1])])]
        rows = x.flatten(2)
        result = r.op(
            "RotaryEmbedding",
            *(rows.value, self._states.positions.value, cos, sin),
            domain=MICROSOFT,
            num_heads=x.shape[2],
            rotary_embedding_dim=width,
            interleaved=int(rotation.is_interleaved and not rotation.separates),
        )
        return r.traced(result, rows.shape, x.dtype).view(x.shape).transpose(1, axis)


def _waves(tables: Sequence[_Table], positions: torch.Tensor) -> list[torch.Tensor]:
    """Returns the cosines and the sines, which may be the parts of one complex table."""
    waves = [table.rows(positions) for table in tables]
    if len(waves) == 1 and waves[0].is_complex():
        return [waves[0].real, waves[0].imag]
    return waves


def _stable_length(computed: Callable[[torch.Tensor], Any], context: int) -> int:
    """Finds the longest sequence whose first rows are those of a short one. LongRoPE, for one, changes them."""

    def first_rows(length: int) -> list[torch.Tensor]:
        computed(torch.arange(2))  # a module may remember the longest sequence that it has seen
        return tree_leaves(tree_map(lambda each: each[:, :2], computed(torch.tensor([0, 1, length - 1]))))

    with _disable_current_modes():
        short = first_rows(2)
        return 1 + bisect.bisect(
            range(2, context + 1), False, key=lambda length: not all(map(torch.equal, short, first_rows(length)))
        )
