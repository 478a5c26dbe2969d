"""ATen's operators in ONNX's. Any other is first decomposed into these by torch.

Each function takes the recorder, the result on the meta device, and the operator's own arguments.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from onnx_qmoe.exporting.tracing.recorder import Recorder, Untraceable
from onnx_qmoe.exporting.tracing.stored import onnx_type
from onnx_qmoe.rules.graph.nodes import attribute, operands, producer_of
from onnx_qmoe.rules.graph.operators import op_set

Translation = Callable[..., Any]
TRANSLATIONS: dict[str, Translation] = {}
BOOL, INT64 = ir.DataType.BOOL, ir.DataType.INT64

_SAME_NAME = op_set("Abs Ceil Cos Erf Exp Floor Log Neg Reciprocal Relu Round Sigmoid Sign Sin Sqrt Tanh")
_UNARY = {op.lower(): op for op in _SAME_NAME}
_BINARY = {"mul": "Mul", "maximum": "Max", "minimum": "Min"}
_COMPARISONS = {"eq": "Equal", "gt": "Greater", "ge": "GreaterOrEqual", "lt": "Less", "le": "LessOrEqual"}
_LOGICAL = {"and": "And", "or": "Or", "xor": "Xor", "not": "Not"}
_REDUCTIONS = {"sum": "ReduceSum", "mean": "ReduceMean", "amax": "ReduceMax", "amin": "ReduceMin"}


def _translates(names: str) -> Callable[[Translation], Translation]:
    def register(function: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(names.split(), function))
        return function

    return register


def _elementwise(op: str, r: Recorder, out: Tensor, *inputs: Any) -> ir.Value:
    return r.op(op, *(r.value(each, out.dtype) for each in inputs))


def _compared(op: str, r: Recorder, out: Tensor, x: Tensor, y: Any) -> ir.Value:
    dtype = torch.result_type(on_meta(x), on_meta(y))
    return r.op(op, r.value(x, dtype), r.value(y, dtype), dtype=BOOL)


def _logical(op: str, r: Recorder, out: Tensor, *inputs: Any) -> ir.Value:
    if out.dtype != torch.bool:
        op = f"Bitwise{op}"
    return _elementwise(op, r, out, *inputs)


def _reduced(op: str, r: Recorder, out: Tensor, x: Tensor, dim: Any = None, keepdim: bool = False, **_: Any) -> Any:
    if isinstance(dim, int):
        dim = [dim]
    axes = [r.fixed_axis(x, axis) for axis in dim or range(x.ndim)]
    return r.op(op, r.value(x, out.dtype), r.constant(axes), keepdims=int(keepdim))


TRANSLATIONS |= {name: functools.partial(_elementwise, op) for name, op in (_UNARY | _BINARY).items()}
TRANSLATIONS |= {name: functools.partial(_compared, op) for name, op in _COMPARISONS.items()}
TRANSLATIONS |= {name: functools.partial(_reduced, op) for name, op in _REDUCTIONS.items()}
for _kind in ("logical", "bitwise"):
    TRANSLATIONS |= {f"{_kind}_{name}": functools.partial(_logical, op) for name, op in _LOGICAL.items()}


def on_meta(given: Any) -> Any:
    """Returns a tensor of the same shape and type without numbers, and anything else as it is."""
    if isinstance(given, Tensor):
        return torch.empty(given.shape, dtype=given.dtype, device="meta")
    if isinstance(given, torch.device):
        return torch.device("meta")
    return given


def _times(r: Recorder, out: Tensor, x: Any, factor: float) -> ir.Value:
    if factor == 1:
        return r.value(x, out.dtype)
    return _elementwise("Mul", r, out, x, factor)


@_translates("add")
def _add(r: Recorder, out: Tensor, x: Any, y: Any, alpha: float = 1) -> ir.Value:
    return r.op("Add", r.value(x, out.dtype), _times(r, out, y, alpha))


@_translates("sub")
def _sub(r: Recorder, out: Tensor, x: Any, y: Any, alpha: float = 1) -> ir.Value:
    return r.op("Sub", r.value(x, out.dtype), _times(r, out, y, alpha))


@_translates("rsub")
def _reversed_sub(r: Recorder, out: Tensor, x: Any, y: Any, alpha: float = 1) -> ir.Value:
    return _sub(r, out, y, x, alpha)


@_translates("div")
def _div(r: Recorder, out: Tensor, x: Any, y: Any, rounding_mode: str | None = None) -> ir.Value:
    if rounding_mode == "floor":
        return _floor_divide(r, out, x, y)
    if rounding_mode is not None and out.is_floating_point():
        raise Untraceable("it truncates a quotient")
    return _elementwise("Div", r, out, x, y)


@_translates("floor_divide")
def _floor_divide(r: Recorder, out: Tensor, x: Any, y: Any) -> ir.Value:
    if out.is_floating_point():
        return r.op("Floor", _elementwise("Div", r, out, x, y))
    return r.op("Div", r.op("Sub", r.value(x, out.dtype), _remainder(r, out, x, y)), r.value(y, out.dtype))


@_translates("remainder")
def _remainder(r: Recorder, out: Tensor, x: Any, y: Any) -> ir.Value:
    if out.is_floating_point():
        raise Untraceable("it takes the remainder of a float")
    return _elementwise("Mod", r, out, x, y)


@_translates("pow")
def _pow(r: Recorder, out: Tensor, x: Any, y: Any) -> ir.Value:
    if isinstance(y, (int, float)) and y == 2:
        return _elementwise("Mul", r, out, x, x)
    return _elementwise("Pow", r, out, x, y)


@_translates("rsqrt")
def _rsqrt(r: Recorder, out: Tensor, x: Tensor) -> ir.Value:
    return r.op("Reciprocal", _elementwise("Sqrt", r, out, x))


@_translates("log1p")
def _log1p(r: Recorder, out: Tensor, x: Tensor) -> ir.Value:
    return r.op("Log", _add(r, out, x, 1))


@_translates("ne")
def _not_equal(r: Recorder, out: Tensor, x: Tensor, y: Any) -> ir.Value:
    return r.op("Not", _compared("Equal", r, out, x, y))


@_translates("silu")
def _silu(r: Recorder, out: Tensor, x: Tensor) -> ir.Value:
    return r.op("Mul", r.value(x), r.op("Sigmoid", r.value(x)))


@_translates("gelu")
def _gelu(r: Recorder, out: Tensor, x: Tensor, approximate: str = "none") -> ir.Value:
    return r.op("Gelu", r.value(x), approximate=approximate)


@_translates("softplus")
def _softplus(r: Recorder, out: Tensor, x: Tensor, beta: float = 1, threshold: float = 20) -> ir.Value:
    result = r.op("Softplus", _times(r, out, x, beta))
    if beta == 1:
        return result
    return r.op("Div", result, r.value(beta, out.dtype))


@_translates("clamp clamp_min")
def _clamp(r: Recorder, out: Tensor, x: Tensor, min: Any = None, max: Any = None) -> ir.Value:
    bounds = [None if bound is None else r.value(bound, out.dtype) for bound in (min, max)]
    value = r.value(x, out.dtype)
    if not any(isinstance(bound, Tensor) for bound in (min, max)):
        return r.op("Clip", value, *bounds)
    for op, bound in zip(("Max", "Min"), bounds, strict=True):
        if bound is not None:
            value = r.op(op, value, bound)
    return value


@_translates("clamp_max")
def _clamp_max(r: Recorder, out: Tensor, x: Tensor, max: Any) -> ir.Value:
    return _clamp(r, out, x, None, max)


@_translates("where")
def _where(r: Recorder, out: Tensor, condition: Tensor, x: Any, y: Any) -> ir.Value:
    sides = [r.value(side, out.dtype) for side in (x, y)]
    return r.op("Where", r.value(condition, torch.bool), *sides, dtype=onnx_type(out.dtype))


@_translates("masked_fill")
def _masked_fill(r: Recorder, out: Tensor, x: Tensor, mask: Tensor, fill: Any) -> ir.Value:
    return _where(r, out, mask, fill, x)


@_translates("_to_copy alias clone detach lift_fresh contiguous")
def _same_numbers(r: Recorder, out: Tensor, x: Tensor, *_: Any, **__: Any) -> ir.Value:
    return r.value(x, out.dtype)


@_translates("view _unsafe_view reshape squeeze unsqueeze")
def _reshape(r: Recorder, out: Tensor, x: Tensor, *_: Any) -> ir.Value:
    if out.dtype != x.dtype:
        raise Untraceable("it reads a tensor's bits as another type")
    return r.reshaped(x, out.shape)


@_translates("permute")
def _permute(r: Recorder, out: Tensor, x: Tensor, order: Sequence[int]) -> ir.Value:
    return r.transposed(x, order)


@_translates("transpose t")
def _transpose(r: Recorder, out: Tensor, x: Tensor, one: int = 0, other: int = -1) -> ir.Value:
    order = list(range(x.ndim))
    order[one], order[other] = order[other], order[one]
    return r.transposed(x, order)


@_translates("expand")
def _expand(r: Recorder, out: Tensor, x: Tensor, *_: Any, **__: Any) -> ir.Value:
    if x.shape == out.shape:
        return r.value(x)
    sizes = list(out.shape)
    for axis in range(-x.ndim, 0):
        if x.shape[axis] == sizes[axis] and type(x) is not Tensor:  # a constant has lost its open axes
            sizes[axis] = 1
    return r.expanded(r.value(x), sizes)


@_translates("copy")
def _copy(r: Recorder, out: Tensor, _: Tensor, x: Tensor, *__: Any) -> ir.Value:
    if x.shape == out.shape:
        return r.value(x, out.dtype)
    return r.expanded(r.value(x, out.dtype), out.shape)


@_translates("repeat")
def _repeat(r: Recorder, out: Tensor, x: Tensor, counts: Sequence[int]) -> ir.Value:
    return r.op("Tile", r.reshaped(x, [1] * (out.ndim - x.ndim) + [*x.shape]), r.sizes(counts))


def _filled(r: Recorder, out: Tensor, number: float) -> ir.Value:
    return r.expanded(r.value(number, out.dtype), out.shape)


@_translates("zeros zeros_like new_zeros zero empty empty_like new_empty")
def _zeros(r: Recorder, out: Tensor, *_: Any, **__: Any) -> ir.Value:
    return _filled(r, out, 0)


@_translates("ones ones_like new_ones")
def _ones(r: Recorder, out: Tensor, *_: Any, **__: Any) -> ir.Value:
    return _filled(r, out, 1)


@_translates("full full_like new_full fill")
def _full(r: Recorder, out: Tensor, *arguments: Any, **_: Any) -> ir.Value:
    return _filled(r, out, arguments[-1])


@_translates("slice")
def _slice(r: Recorder, out: Tensor, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    if out.shape == x.shape:
        return r.value(x)
    bounds = slice(start, end, step).indices(x.shape[r.fixed_axis(x, dim)])
    joined = producer_of(r.value(x), "Concat")
    if joined is not None and attribute(joined, "axis") == dim % x.ndim and step == 1:
        sizes = [part.meta.get("sizes", x.shape)[dim] for part in operands(joined)]
        for part, stop, size in zip(operands(joined), itertools.accumulate(sizes), sizes, strict=True):
            if bounds[:2] == (stop - size, stop) and sum(sizes) == x.shape[dim]:
                return part
    return r.op("Slice", r.value(x), *(r.constant([each]) for each in (*bounds[:2], dim, step)))


@_translates("select")
def _select(r: Recorder, out: Tensor, x: Tensor, dim: int, index: int) -> ir.Value:
    return r.op("Gather", r.value(x), r.constant(index), axis=r.fixed_axis(x, dim))


@_translates("split split_with_sizes")
def _split(r: Recorder, outs: Sequence[Tensor], x: Tensor, _: Any, dim: int = 0) -> Sequence[ir.Value]:
    if len(outs) == 1:
        return [r.value(x)]
    sizes = r.constant([out.shape[r.fixed_axis(x, dim)] for out in outs])
    return r.ops("Split", r.value(x), sizes, outputs=len(outs), axis=dim)


@_translates("unbind")
def _unbind(r: Recorder, outs: Sequence[Tensor], x: Tensor, dim: int = 0) -> Sequence[ir.Value]:
    return [_select(r, out, x, dim, index) for index, out in enumerate(outs)]


@_translates("cat")
def _cat(r: Recorder, out: Tensor, tensors: Sequence[Tensor], dim: int = 0) -> ir.Value:
    parts = [each for each in tensors if each.numel()]
    if len(parts) == 1:
        return r.value(parts[0], out.dtype)
    axes = [r.fixed_axis(part, dim) % out.ndim for part in parts]
    return r.op("Concat", *(r.value(part, out.dtype) for part in parts), axis=axes[0])


@_translates("constant_pad_nd")
def _pad(r: Recorder, out: Tensor, x: Tensor, pad: Sequence[int], value: float = 0) -> ir.Value:
    if not any(pad):
        return r.value(x)
    before, after = [0] * x.ndim, [0] * x.ndim
    for axis, (left, right) in zip(itertools.count(-1, -1), zip(pad[::2], pad[1::2], strict=True), strict=False):
        if left or right:
            before[r.fixed_axis(x, axis)], after[axis] = left, right
    return r.op("Pad", r.value(x), r.constant(before + after), r.value(value, out.dtype))


@_translates("embedding")
def _embedding(r: Recorder, out: Tensor, table: Tensor, ids: Tensor, *_: Any) -> ir.Value:
    return _index_select(r, out, table, 0, ids)


@_translates("index_select")
def _index_select(r: Recorder, out: Tensor, x: Tensor, dim: int, indices: Tensor) -> ir.Value:
    return r.op("Gather", r.value(x), r.value(indices), axis=r.fixed_axis(x, dim))


@_translates("index")
def _index(r: Recorder, out: Tensor, x: Tensor, indices: Sequence[Tensor | None]) -> ir.Value:
    given = {axis: each for axis, each in enumerate(indices) if each is not None}
    if len(given) != 1:
        raise Untraceable("it indexes several axes at once")
    return _index_select(r, out, x, *given.popitem())


@_translates("gather")
def _gather(r: Recorder, out: Tensor, x: Tensor, dim: int, index: Tensor, **_: Any) -> ir.Value:
    return r.op("GatherElements", r.value(x), r.value(index), axis=r.fixed_axis(x, dim))


@_translates("scatter")
def _scatter(r: Recorder, out: Tensor, x: Tensor, dim: int, index: Tensor, source: Any, reduce: str = "none") -> Any:
    if x.dtype == torch.bool or reduce == "multiply":
        raise Untraceable("it scatters in a way that ONNX Runtime lacks")
    updates = r.value(source, out.dtype)
    if not isinstance(source, Tensor):
        updates = r.expanded(updates, index.shape)
    return r.op("ScatterElements", r.value(x), r.value(index), updates, axis=r.fixed_axis(x, dim), reduction=reduce)


TRANSLATIONS["scatter_add"] = functools.partial(_scatter, reduce="add")


@_translates("one_hot")
def _one_hot(r: Recorder, out: Tensor, ids: Tensor, count: int) -> ir.Value:
    return r.cast(r.op("Equal", r.reshaped(ids, [*ids.shape, 1]), r.constant(range(count)), dtype=BOOL), INT64)


@_translates("topk")
def _top_k(r: Recorder, _: Any, x: Tensor, k: int, dim: int = -1, largest: bool = True, *__: Any) -> Any:
    return r.ops("TopK", r.value(x), r.constant([k]), outputs=2, axis=r.fixed_axis(x, dim), largest=int(largest))


@_translates("sort")
def _sort(r: Recorder, outs: Any, x: Tensor, dim: int = -1, descending: bool = False, **_: Any) -> Any:
    return _top_k(r, outs, x, x.shape[dim], dim, descending)


def _place(op: str, r: Recorder, out: Tensor, x: Tensor, dim: int, keepdim: bool = False) -> ir.Value:
    return r.op(op, r.value(x), dtype=INT64, axis=r.fixed_axis(x, dim), keepdims=int(keepdim))


def _extreme(which: str, r: Recorder, out: Any, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Tensor):
        return _elementwise(which, r, out, x, dim)
    if dim is None:
        return _reduced(f"Reduce{which}", r, out, x)
    return _reduced(f"Reduce{which}", r, out[0], x, dim, keepdim), _place(f"Arg{which}", r, out[1], x, dim, keepdim)


for _which in ("Max", "Min"):
    TRANSLATIONS[_which.lower()] = functools.partial(_extreme, _which)
    TRANSLATIONS[f"arg{_which.lower()}"] = functools.partial(_place, f"Arg{_which}")


@_translates("cumsum")
def _cumulative_sum(r: Recorder, out: Tensor, x: Tensor, dim: int, **_: Any) -> ir.Value:
    return r.op("CumSum", r.value(x, out.dtype), r.constant(r.fixed_axis(x, dim)))


@_translates("cummax")
def _cumulative_max(r: Recorder, outs: Sequence[Tensor], x: Tensor, dim: int) -> Sequence[ir.Value]:
    steps = r.ops("Split", r.value(x), outputs=x.shape[r.fixed_axis(x, dim)], axis=dim, num_outputs=x.shape[dim])
    values = itertools.accumulate(steps, lambda one, other: r.op("Max", one, other))
    return r.op("Concat", *values, axis=dim), r.untraceable("it uses the places of a running maximum")


@_translates("_softmax")
def _softmax(r: Recorder, out: Tensor, x: Tensor, dim: int, *_: Any) -> ir.Value:
    return r.op("Softmax", r.value(x, out.dtype), axis=r.fixed_axis(x, dim))


@_translates("layer_norm")
def _layer_norm(
    r: Recorder, out: Tensor, x: Tensor, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> ir.Value:
    if weight is None:
        weight = torch.ones(shape)
    inputs = [r.value(each, out.dtype) for each in (x, weight, bias) if each is not None]
    return r.op("LayerNormalization", *inputs, axis=r.fixed_axis(x, -len(shape)), epsilon=eps)


@_translates("matmul mm bmm")
def _matmul(r: Recorder, out: Tensor, x: Tensor, y: Tensor) -> ir.Value:
    r.fixed_axis(x, -1)
    return _elementwise("MatMul", r, out, x, y)


@_translates("linear")
def _linear(r: Recorder, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> ir.Value:
    result = _matmul(r, out, x, weight.t())
    if bias is None:
        return result
    return r.op("Add", result, r.value(bias, out.dtype))
