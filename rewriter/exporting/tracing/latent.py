"""Latent attention -> attention of all heads over the one latent vector a token, which is all that the cache holds.

The matrix that would expand the latents multiplies the queries and the result instead.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class _Expanded(NamedTuple):
    key: Tensor
    value: Tensor
    latent: Tensor  # [batch, 1, tokens, rank]
    rotated: Tensor  # the part of a key that all heads share


class LatentAttention:
    def __init__(self, attend: Callable[..., tuple[Tensor, None]]) -> None:
        self._attend = attend
        self._expanded: dict[torch.nn.Module, _Expanded] = {}

    def expand(self, module: Any, expand_kv: Callable[..., Any], latent: Tensor, rotated: Tensor) -> Any:
        key, value = expand_kv(latent, rotated)
        self._expanded[module] = _Expanded(key, value, latent, rotated)
        return key, value

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        found = self._expanded.pop(module, None)
        if found is None or found.key is not key or found.value is not value or module.kv_b_proj.bias is not None:
            return self._attend(module, query, key, value, *args, **kwargs)
        plain = query.shape[-1] - found.rotated.shape[-1]
        to_keys, to_values = module.kv_b_proj.weight.unflatten(0, (query.shape[1], -1)).tensor_split([plain], dim=1)
        kwargs["scaling"] = kwargs.get("scaling") or query.shape[-1] ** -0.5
        query = torch.cat([query[..., :plain] @ to_keys, query[..., plain:]], dim=-1)
        key = torch.cat([found.latent, found.rotated], dim=-1)
        mixed, _ = self._attend(module, query, key, found.latent, *args, **kwargs)
        return (mixed.transpose(1, 2) @ to_values.transpose(1, 2)).transpose(1, 2), None
