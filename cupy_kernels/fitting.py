"""Rounds matrices with their inputs in mind, and keeps plain search for those where that loses on held-out tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnx_qmoe.cupy_kernels.arrays import Array, block_sums, to_host
from onnx_qmoe.cupy_kernels.feedback import Feedback, factorize, round_with_feedback
from onnx_qmoe.cupy_kernels.rounding import Rounded, fit_scales, round_to_nearest
from onnx_qmoe.cupy_kernels.scheme import Scheme
from onnx_qmoe.cupy_kernels.tuning import tune

F = np.float32
# An attention sink's token has millions of times the energy of others, and would have its expert fitted to it alone.
MOST_TOKEN_ENERGY = 300  # times the energy that nine in ten stay below
_SHRINKAGE = 1.5  # of a typical input's energy, with as many tokens as inputs; it falls with the root of their number
_LEAST_DAMPING = 1e-3  # of each input's own energy, which keeps a Hessian positive definite in float32
_JUDGED_ROWS = 128  # a sample of at least so many decides for its matrix
_MOST_DRIFT = 2.0  # times plain search's weight error; beyond that a matrix is fitted to its data alone
_MOST_GAIN = 0.012  # by which it may grow or shrink beyond what rounding explains; validation allows a little more


class Statistics(NamedTuple):
    """What is known of the inputs of some matrices. Every row of a matrix shares it."""

    hessians: Array  # [B, K, K], damped
    feedback: Feedback | None
    judges: Sequence[Array]  # for each matrix, the weighted [T, K] inputs that were held out


class Fitted(NamedTuple):
    rounded: Rounded
    decoded: Array  # [B, K, N]
    beats_plain_search: np.ndarray  # [B]


def weighted(inputs: Array, weights: Array) -> Array:
    """Multiply [T, K] inputs by their [T] weights, and cap the energy of outlier tokens."""
    if not len(inputs):
        return inputs
    energy = block_sums(inputs.T, inputs.T, None) * np.square(weights)
    ceiling = np.sort(energy)[len(energy) * 9 // 10] * F(MOST_TOKEN_ENERGY)
    is_outlier = (energy > ceiling) & (ceiling > 0)
    return inputs * np.where(is_outlier, weights * np.sqrt(ceiling / energy), weights)[:, None]


def learn(hessians: Array, tokens: Sequence[int], judges: Sequence[Array], feedback_for: Scheme | None) -> Statistics:
    """Damp, in place, [B, K, K] second moments that were taken over that many `tokens` each, and factorise them.

    Correlations seen in few tokens are mostly noise, so the diagonal is raised. It goes by a typical input, since
    the mean belongs to a few massive ones.
    """
    columns = hessians.shape[1]
    diagonal = np.arange(columns, like=hessians)
    energy = hessians[:, diagonal, diagonal]
    largest = energy.max(axis=1)
    is_usable = np.isfinite(largest) & (largest > 1e-30)
    for member in np.flatnonzero(~to_host(is_usable)).tolist():
        hessians[member], energy[member], largest[member] = 0, 1, 1
    shrinkage = np.asarray(_SHRINKAGE * np.sqrt(columns / np.maximum(tokens, 1)), F, like=hessians)
    floor = shrinkage * np.sort(energy, axis=1)[:, columns * 5 // 8] + largest * F(1e-8)
    hessians[:, diagonal, diagonal] = energy = energy * F(1 + _LEAST_DAMPING) + floor[:, None]
    hessians /= energy.max(axis=1)[:, None, None]
    return Statistics(hessians, factorize(hessians, feedback_for) if feedback_for else None, judges)


def plain_rounding(weights: Array, scheme: Scheme) -> Fitted:
    """Round [B, K, N] weights as the encoders do."""
    rounded = round_to_nearest(weights, fit_scales(weights, scheme), scheme)
    return Fitted(rounded, rounded.weights(), np.zeros(len(weights), bool))


def best_rounding(weights: Array, scheme: Scheme, statistics: Statistics, tuning_rounds: int = 0) -> Fitted:
    """Round [B, K, N] weights with their inputs' statistics, or plainly where that does better."""
    if statistics.feedback is None:
        scaling = fit_scales(weights, scheme, statistics.hessians.diagonal(axis1=1, axis2=2))
        rounded = round_to_nearest(weights, scaling, scheme)
    else:
        rounded = round_with_feedback(weights, statistics.feedback, scheme)
        if tuning_rounds:
            tune(weights, rounded, statistics.hessians, scheme, tuning_rounds)
    decoded = rounded.weights()
    wins = _beats_plain_search(decoded, weights, scheme, statistics.judges)
    wins &= to_host(np.isfinite(rounded.scaling.scales).all(axis=(1, 2)))  # the judges see only some rows
    if not wins.all():
        losers = np.asarray(np.flatnonzero(~wins), like=weights)
        plain = plain_rounding(weights[losers], scheme)
        decoded[losers], rounded.steps[losers] = plain.decoded, plain.rounded.steps
        for array, plain_array in zip(rounded.scaling, plain.rounded.scaling, strict=True):
            if array is not None:
                array[losers] = plain_array
    return Fitted(rounded, decoded, wins)


def _beats_plain_search(decoded: Array, weights: Array, scheme: Scheme, judges: Sequence[Array]) -> np.ndarray:
    step = max(1, weights.shape[2] // _JUDGED_ROWS - 1) | 1  # odd, since gate and up rows alternate
    sample = weights[:, :, ::step].copy()
    changes = np.stack([decoded[:, :, ::step], plain_rounding(sample, scheme).decoded], axis=1) - sample[:, None]
    losses = np.stack([np.square(inputs @ both).sum(axis=1) for inputs, both in zip(judges, changes, strict=True)])
    sums = losses, np.square(changes).sum(axis=2), (changes * sample[:, None]).sum(axis=2)
    (loss, plain_loss), (drift, plain_drift), (shift, _) = (to_host(by_row).sum(axis=2).T for by_row in sums)
    size = to_host(np.square(sample).sum(axis=1)).sum(axis=1)
    is_as_large = np.abs(shift + plain_drift / 2) <= _MOST_GAIN * size + 2 * plain_drift
    margin = 1 - np.maximum([len(inputs) for inputs in judges], 1) ** -0.5 / 4  # few tokens need a clear win
    return (loss < plain_loss * margin) & (drift <= _MOST_DRIFT**2 * plain_drift) & is_as_large
