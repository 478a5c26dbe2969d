"""Tries several roundings of some matrices, and keeps for each the one that does best on held-out tokens."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from onnx_qmoe.cupy_kernels import feedback
from onnx_qmoe.cupy_kernels.feedback import Grid, Rounded
from onnx_qmoe.cupy_kernels.scheme import Array, Packed, Scheme

# The share of the Hessian's diagonal that is added again. Held-out tokens choose for each matrix: an
# expert that serves a few near-identical tokens wants the least, one that saw few tokens the most.
SHRINKAGES = (0.01, 0.3, 1.5)
_MOST_DRIFT = 2.0  # times plain search's weight error; beyond that a matrix is fitted to its data alone
_DAMPING = 1e-3  # of the median input's energy


class Fitted(NamedTuple):
    packed: Packed
    decoded: Array  # [K, N]
    beats_plain_search: bool


def best_rounding(
    weights: Array,
    scheme: Scheme,
    hessians: Array,
    judges: Sequence[int],
    loss: Callable[[int, Array], Array],
    with_feedback: bool,
) -> list[Fitted]:
    """For [B, K, N] NumPy or CuPy weights. `loss` judges a member's decoded weights on its number of `judges`."""
    count = len(weights)
    diagonal = np.arange(hessians.shape[1], like=weights)
    hessians = np.nan_to_num(hessians, posinf=0, neginf=0)
    energy = hessians[:, diagonal, diagonal]
    typical = np.sort(energy, axis=1)[:, len(diagonal) * 3 // 4, None]
    hessians[:, diagonal, diagonal] = energy = (
        energy + _DAMPING * typical + 1e-8 * energy.max(axis=1, keepdims=True) + 1e-30
    )
    grid = feedback.fit_grid(weights, scheme, energy / energy.max(axis=1, keepdims=True))
    plain = feedback.round_to_nearest(weights, feedback.fit_grid(weights, scheme), scheme)
    if with_feedback:
        tiled = [np.concatenate([array] * len(SHRINKAGES)) for array in (weights, hessians, *grid)]
        shrinkage = np.asarray(SHRINKAGES, np.float32, like=weights).repeat(count)
        tried = feedback.round_with_feedback(tiled[0], tiled[1], shrinkage, Grid(*tiled[2:]), scheme)
    else:
        tried = feedback.round_to_nearest(weights, grid, scheme)
    results = []
    for member in range(count):
        options: list[Rounded] = [plain.member(member), *map(tried.member, range(member, len(tried.steps), count))]
        decoded = [option.weights()[0] for option in options]
        drifts = [np.square(each - weights[member]).sum() for each in decoded]
        losses, drifts = feedback.to_host(
            np.stack([np.stack([loss(member, each) for each in decoded]), np.stack(drifts)])
        )
        losses = np.where(np.isfinite(losses) & (drifts <= _MOST_DRIFT**2 * drifts[0]), losses, np.inf)
        losses[0] *= 1 - max(judges[member], 1) ** -0.5  # the fewer the tokens, the clearer a win must be
        best = int(np.argmin(np.nan_to_num(losses, posinf=np.inf)))
        results.append(Fitted(options[best].packed(scheme), decoded[best], best > 0))
    return results
