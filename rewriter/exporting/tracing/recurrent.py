"""Short convolutions -> CausalConvWithState; the delta rule and Mamba's scans -> LinearAttention.

Each function has the signature of the one in transformers that it stands for, behind the states.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.activations import ACT2FN

from onnx_qmoe.editing.builder import MICROSOFT
from onnx_qmoe.exporting.tracing.states import States

_BYTES_AN_ID = 3  # each is exact in any float type


def convolution(
    states: States,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    """The node's own state would end with a row's padding, so the earlier tokens go in with the input."""
    r, earlier = states.recorder, (weight.shape[-1] - 1) * dilation
    is_fused = activation in ("silu", "swish")
    weights = [r.value(each, states.dtype) for each in (weight.unsqueeze(1), bias) if each is not None]
    window, _state = r.ops(
        "CausalConvWithState",
        states.with_history(hidden_states, earlier),
        *weights,
        outputs=2,
        domain=MICROSOFT,
        dilation=dilation,
        activation="silu" if is_fused else "none",
    )
    result = r.traced(states.without_history(window, earlier), hidden_states.shape, states.dtype)
    if activation is not None and not is_fused:
        result = ACT2FN[activation](result)
    return result.to(hidden_states.dtype)


def _scan(
    states: States, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, rate: Tensor | None, scale: float
) -> Tensor:
    """All are [batch, tokens, heads, ...]. Padding neither decays the state nor adds to it."""
    r, (batch, length, heads, size) = states.recorder, value.shape

    def rows(x: Tensor) -> Tensor:
        return x.repeat_interleave(heads // x.shape[2], dim=2).flatten(2).to(states.dtype)

    past = states.past(heads, key.shape[-1], size)
    gates = [rows(decay).clamp(min=torch.finfo(states.dtype).min) * states.is_real]
    if rate is None:
        value = value * states.is_real[..., None]
    else:
        gates.append(rows(rate) * states.is_real)
    result, present = r.ops(
        "LinearAttention",
        *map(r.value, (rows(query), rows(key), rows(value), past, *gates)),
        outputs=2,
        domain=MICROSOFT,
        q_num_heads=heads,
        kv_num_heads=heads,
        update_rule="gated" if rate is None else "gated_delta",
        scale=scale,
    )
    states.keep_recurrent(past, r.traced(present, past.shape, states.dtype))
    return r.traced(result, (batch, length, heads * size), states.dtype).view(value.shape)


def delta_rule(
    states: States, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, None]:
    size = query.shape[-1]
    if options.get("use_qk_l2norm_in_kernel"):  # spelt as an RMS norm, which is one node
        query, key = (_rms_norm(x, 1e-6 / size, torch.full([size], size**-0.5)) for x in (query, key))
    return _scan(states, query, key, value, g, beta, size**-0.5).to(value.dtype), None


def _rms_norm(x: Tensor, epsilon: float, weight: Tensor) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + epsilon) * weight).to(x.dtype)


def mamba2_scan(states: States, module: Any, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, *_: Any, **__: Any) -> Tensor:
    dt = functional.softplus(dt.float() + module.dt_bias.float()).clamp(*module.time_step_limit)
    x = x.unflatten(2, (module.num_heads, -1))
    b, c = (each.unflatten(2, (module.n_groups, -1)) for each in (b, c))
    scanned = _scan(states, c, b, x * dt[..., None].to(x.dtype), -module.A_log.float().exp() * dt, None, 1.0)
    return (scanned + module.D[:, None] * x).flatten(2)


def mamba_scan(
    states: States, module: Any, x: Tensor, dt: Tensor, b: Tensor, c: Tensor, gate: Tensor, *_: Any, **__: Any
) -> Tensor:
    """Each channel is a head with values of one number. It takes and gives [batch, channels, tokens]."""
    x, dt, gate = (each.transpose(1, 2) for each in (x, dt.float(), gate))
    if module.dt_proj.bias is not None:
        dt = dt + module.dt_proj.bias.float()
    dt = functional.softplus(dt)[..., None]
    scanned = _scan(
        states, c[:, :, None], b[:, :, None], x[..., None] * dt, -module.A_log.float().exp() * dt, None, 1.0
    )
    return ((scanned.flatten(2) + module.D * x) * functional.silu(gate)).transpose(1, 2)


def ngrams(states: States, module: Any, forward: Callable[..., Tensor], ids: Tensor, *_: Any, **__: Any) -> Tensor:
    """Runs an n-gram embedding on each token with its predecessors, which start as end-of-sequence tokens."""
    r, count, units = states.recorder, module.context_len, 256 ** torch.arange(_BYTES_AN_ID)[:, None]
    digits = (ids[:, None] ^ module.eos_token_id) // units % 256
    window = states.with_history(digits, count)
    shifted = [
        r.traced(states.without_history(window, at, count - at), digits.shape, states.dtype) for at in range(count + 1)
    ]
    grams = (torch.stack(shifted, dim=-1).long() * units[..., None]).sum(dim=1) ^ module.eos_token_id
    return forward(grams.flatten(0, 1), None)[:, -1].unflatten(0, ids.shape)
