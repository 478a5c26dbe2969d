"""Runs torch code on tensors without numbers, and writes each operator that it calls into a graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from onnx_qmoe.exporting.tracing.operators import TRANSLATIONS, on_meta
from onnx_qmoe.exporting.tracing.recorder import Recorder, Traced, Untraceable
from onnx_qmoe.exporting.tracing.stored import Stored, aten

_MOST_CALLS = 500_000  # beyond which the code must be looping over the tokens
_MOST_NUMBERS = 1 << 22  # of a constant with an open axis


class Tracer(TorchDispatchMode):  # type: ignore[misc]
    """What depends on no input is computed at once.

    It needs inference mode, in which composite operators arrive whole.
    """

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._calls = 0
        self._read: set[str] = set()  # the checkpoint's tensors that constants were computed from

    def used_keys(self) -> set[str]:
        """Names the checkpoint's tensors that the finished graph has."""
        return self._read.union(*{keys for value, keys in self._recorder.keys.items() if value.is_initializer()})

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        self._calls += 1
        if self._calls > _MOST_CALLS:
            raise Untraceable("it loops over the tokens")
        if self._is_constant(func, args, kwargs):
            return self._computed(func, args, kwargs)
        name = func.overloadpacket.__name__
        if name.endswith("_") and func._schema.is_mutable:
            return self._in_place(name, args, kwargs)
        if name not in TRANSLATIONS:
            decomposed = self._decomposed(func, args, kwargs)
            if decomposed is not NotImplemented:
                return decomposed
        return self._translated(func, args, kwargs)

    def _is_constant(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        leaves = tree_leaves((args, kwargs))
        if any(isinstance(each, Traced) for each in leaves):
            return False
        sizes = [size for each in args if isinstance(each, (list, tuple)) for size in each if isinstance(size, int)]
        sizes += [size for each in leaves if isinstance(each, torch.Tensor) for size in each.shape]
        if not any(map(self._recorder.is_open, sizes)):
            return True
        if not any(isinstance(each, torch.Tensor) for each in leaves):
            return False
        # Positions that the code counts itself stay real, so that the recorder can see what they change.
        results = tree_leaves(self._on_meta(func, args, kwargs))
        longest = max(self._recorder.open_axes)
        shapes = [each.shape for each in results if isinstance(each, torch.Tensor)]
        is_positional = all(size == longest for shape in shapes for size in shape if self._recorder.is_open(size))
        return is_positional and sum(map(math.prod, shapes)) <= _MOST_NUMBERS

    def _computed(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        stored = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Stored)]
        result = func(*args, **kwargs)
        if not any(isinstance(each, Stored) for each in tree_leaves(result)):
            self._read.update(*(each.keys for each in stored))
        return result

    def _decomposed(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with self:
            if func._can_decompose():
                return func.decompose(*args, **kwargs)
            if func in decomposition_table:
                return decomposition_table[func](*args, **kwargs)
        return NotImplemented

    @staticmethod
    def _on_meta(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        args, kwargs = tree_map(on_meta, (args, dict(kwargs)))
        if any(argument.name == "device" and argument.kwarg_only for argument in func._schema.arguments):
            kwargs = {**kwargs, "device": "meta"}
        try:
            return func(*args, **kwargs)
        except (NotImplementedError, RuntimeError) as error:
            if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags}:
                raise Untraceable(f"its control flow or its sizes depend on the data, through {func}") from error
            raise

    def _translated(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        recorder, name = self._recorder, func.overloadpacket.__name__
        result = self._on_meta(func, args, kwargs)
        outs = tree_leaves(result)
        if not all(isinstance(out, torch.Tensor) for out in outs):
            return result
        try:
            if name not in TRANSLATIONS or any(out.is_complex() for out in outs):
                raise Untraceable(f"{func} has no counterpart in ONNX")
            values = TRANSLATIONS[name](recorder, result, *args, **kwargs)
        except Untraceable as error:  # it matters only if an output needs it
            values = [recorder.untraceable(str(error)) for _ in outs]
        if isinstance(values, ir.Value):
            values = [values]
        tensors = [recorder.traced(value, out.shape, out.dtype) for value, out in zip(values, outs, strict=True)]
        if func.is_view and isinstance(args[0], Traced):
            for tensor in tensors:
                tensor.shared, tensor.writes = args[0].shared, args[0].shared.writes
            if name in _CUTS:
                tensors[0].cut_from = _CUTS[name](*args)
        if isinstance(result, torch.Tensor):
            return tensors[0]
        return tensors

    def _in_place(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Gives a new value to a tensor, and to one that it is cut from. Other views may no longer be read."""
        target = args[0]
        if not isinstance(target, Traced):
            raise Untraceable(f"it writes into a constant, with {name}")
        with self:
            result = getattr(aten, name.removesuffix("_"))(*args, **kwargs).to(target.dtype)
        if result.shape != target.shape:
            raise Untraceable(f"it changes a shape in place, with {name}")
        self._write(target, result)
        return target

    def _write(self, target: Traced, result: Traced) -> None:
        if target.cut_from is not None:
            whole, axis, cut = target.cut_from
            with self:
                joined = _with_part(whole, axis, cut, result.reshape(whole.narrow(axis, 0, len(cut)).shape))
            self._write(whole, joined)
        else:
            target.shared.writes += 1
        target.value, target.writes = result.value, target.shared.writes


def _with_part(whole: Traced, axis: int, cut: range, part: Traced) -> Traced:
    if cut.step == 1:
        before, _, after = whole.tensor_split([cut.start, cut.stop], axis)
        return torch.cat([before, part, after], axis)
    order = torch.arange(whole.shape[axis])
    order[list(cut)] = whole.shape[axis] + torch.arange(len(cut))
    return torch.cat([whole, part], axis).index_select(axis, order)


def _place_of_selection(whole: Traced, axis: int, index: int) -> tuple[Traced, int, range]:
    return _place_of_slice(whole, axis, index, index + 1 or None)


def _place_of_slice(whole: Traced, axis: int = 0, *bounds: int | None) -> tuple[Traced, int, range]:
    start, stop, step = (*bounds, None, None, None)[:3]
    return whole, axis, range(whole.shape[axis])[start:stop:step]


_CUTS: dict[str, Callable[..., Any]] = {"slice": _place_of_slice, "select": _place_of_selection}
