"""transformers' attention hook -> GroupQueryAttention, with the window that the model's own mask has."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

from onnx_qmoe.editing.builder import MICROSOFT
from onnx_qmoe.exporting.tracing.recorder import Untraceable
from onnx_qmoe.exporting.tracing.states import States

_HEAD_MULTIPLE = 8
_MASKED_TOKENS = 4  # in the input from which a model builds its mask; the mask's function serves any length


class Mask(NamedTuple):
    """A causal mask. With a `limit`, it is one only for that many tokens."""

    window: int | None = None
    limit: int | None = None

    @property
    def dtype(self) -> torch.dtype:
        raise Untraceable("it computes a mask of its own, which GroupQueryAttention cannot take")


def masks_from(create: Callable[..., Any]) -> Callable[..., Any]:
    """Makes one of transformers' `create_..._mask` functions work on a short real input."""

    def create_short(*args: Any, **kwargs: Any) -> Any:
        with _disable_current_modes():
            short = {"inputs_embeds": torch.zeros(1, _MASKED_TOKENS, 1), "position_ids": None}
            return create(*args, **kwargs | {key: short[key] for key in short.keys() & kwargs.keys()})

    return create_short


def describe_mask(context: int, mask_function: Callable[..., torch.Tensor], **_: Any) -> Mask | None:
    """Finds out from a mask's function which keys each query sees, anywhere in the context, if it is causal."""
    zero, places = torch.zeros((), dtype=torch.int64), torch.arange(context)

    def sees_last(count: int, query: int) -> bool:
        seen = mask_function(zero, zero, torch.tensor(query), places)
        return torch.equal(seen, (places <= query) & (places > query - count))

    reach = int(mask_function(zero, zero, places, zero).cumprod(0).sum())  # the queries that see the first key
    if not reach or not all(sees_last(reach, query) for query in (0, reach // 2, reach - 1)):
        return None
    if reach == context:
        return Mask()
    if all(sees_last(reach, min(query, context - 1)) for query in (reach, reach + 1, 2 * reach + 1, context)):
        return Mask(window=reach)
    return Mask(limit=reach)


def attend(
    states: States,
    dtype: torch.dtype,
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any = None,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    indices: torch.Tensor | None = None,
    position_ids: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [batch, heads, tokens, size], and returns [batch, tokens, heads, size]."""
    r, (batch, heads, length, size) = states.recorder, query.shape
    for name, given in others.items():
        if isinstance(given, torch.Tensor):
            raise Untraceable(f"its attention takes {name}, which GroupQueryAttention lacks")
    if (batch, length, key.shape[2]) != (states.batch, states.length, states.length):
        raise Untraceable("its attention has other keys than those of the tokens")
    mask, why = attention_mask, "its attention goes by chunks after that"
    if indices is not None and not r.is_open(indices.shape[-1]):
        mask, why = Mask(limit=_budget(module, indices)), "its attention is sparse after that"
    if not isinstance(mask, Mask):
        raise Untraceable("its attention has a mask of its own, or is not causal")

    # Keys and values have one width there.
    width = -(-max(size, value.shape[-1]) // _HEAD_MULTIPLE) * _HEAD_MULTIPLE
    rows = [
        torch.nn.functional.pad(x.transpose(1, 2), (0, width - x.shape[-1])).flatten(2) for x in (query, key, value)
    ]
    pasts = states.cache(key.shape[1], width, dtype)
    inputs = [*(r.value(each, dtype) for each in rows), *pasts, *states.attention_lengths]
    sinks = []
    if s_aux is not None:
        sinks = [None, None, None, None, r.value(s_aux.reshape(heads), dtype)]
    result, *presents = r.ops(
        "GroupQueryAttention",
        *inputs,
        *sinks,
        outputs=3,
        domain=MICROSOFT,
        num_heads=heads,
        kv_num_heads=key.shape[1],
        scale=float(scaling or size**-0.5),
        softcap=float(softcap or 0),
        local_window_size=mask.window or -1,
    )
    states.keep_cache(pasts, presents)
    if mask.limit is not None:
        r.limits[result] = mask.limit, why
    output = r.traced(result, (batch, length, heads * width), dtype).to(query.dtype)
    return output.unflatten(2, (heads, width))[..., : value.shape[-1]], None


def _budget(module: torch.nn.Module, indices: torch.Tensor) -> int:
    """Returns the context in which an indexer picks every token. Its list may have spare places for a last group."""
    return min(indices.shape[-1], getattr(getattr(module, "indexer", None), "token_budget", indices.shape[-1]))
