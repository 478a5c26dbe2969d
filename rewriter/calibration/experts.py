"""Quantizes a layer's experts with their inputs in mind, keeping only what wins on held-out tokens."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnx_qmoe.calibration.activations import Tokens
from onnx_qmoe.cupy_kernels import feedback
from onnx_qmoe.cupy_kernels.feedback import Grid, Rounded
from onnx_qmoe.cupy_kernels.layout import decode
from onnx_qmoe.cupy_kernels.scheme import Array, Packed
from onnx_qmoe.cupy_kernels.twin import NumpyLane, assemble
from onnx_qmoe.files.arrays import read_weight
from onnx_qmoe.qmoe.plan import Plan
from onnx_qmoe.reference import activate
from onnx_qmoe.stream import not_finite

# The share of the Hessian's diagonal that is added again. Held-out tokens choose for each matrix: an
# expert that serves a few near-identical tokens wants the least, one that saw few tokens the most.
SHRINKAGES = (0.01, 0.3, 1.5)
_PRIOR_TOKENS = 256  # how many tokens' worth of the whole layer's inputs each expert's statistics get
_SAMPLED_TOKENS = 512  # that stand for the layer where an expert has to be run on them
_HELD_OUT_PRIOR = 1 / 16  # the same for the held-out tokens, as a share of the above
_MOST_DRIFT = 2.0  # times plain search's weight error; beyond that a matrix is fitted to its data alone
_DAMPING = 1e-3  # of the median input's energy


class Quantized(NamedTuple):
    packed: tuple[Packed, Packed]
    improved: int  # how many of the two beat plain search
    tokens: np.ndarray  # those of the measured batches that use this expert
    change: np.ndarray  # what quantizing adds to the layer's result for them


@dataclasses.dataclass
class _Rows:
    """Tokens that one expert is run on, and the square root of what each one's error counts."""

    x: Array
    weights: Array


class LayerQuantizer:
    """`xp` is CuPy or NumPy. `measured` marks the tokens for which the change in the result is wanted."""

    def __init__(self, plan: Plan, tokens: Tokens, measured: np.ndarray, method: str, xp: Any) -> None:
        self.plan, self.tokens, self.measured, self.method, self.xp = plan, tokens, measured, method, xp
        self.x = xp.asarray(np.pad(tokens.x, ((0, 0), (0, plan.hidden - tokens.x.shape[1]))))
        real, random = tokens.mixing.any(axis=1), np.random.default_rng(0)
        self.typical = float(np.square(tokens.mixing).sum() / max(1, np.count_nonzero(tokens.mixing))) or 1.0
        fitted, held = (np.flatnonzero(real & (tokens.held_out == side)) for side in (False, True))
        self.samples = {
            False: random.permutation(fitted)[:_SAMPLED_TOKENS],
            True: random.permutation(held)[: _SAMPLED_TOKENS // 8],
        }
        rows = self.x[xp.asarray(fitted)]
        self.prior = rows.T @ rows * np.float32(_PRIOR_TOKENS * self.typical / max(1, len(fitted)))

    def _rows(self, expert: int, held_out: bool, with_prior: bool = True) -> _Rows:
        mixing = self.tokens.mixing[:, expert]
        own = np.flatnonzero((mixing != 0) & (self.tokens.held_out == held_out))
        sample = self.samples[held_out][: None if with_prior else 0]
        worth = _PRIOR_TOKENS * self.typical * (_HELD_OUT_PRIOR if held_out else 1) / max(1, len(sample))
        weights = np.concatenate([mixing[own], np.full(len(sample), worth**0.5, np.float32)])
        return _Rows(self.x[self.xp.asarray(np.concatenate([own, sample]))], self.xp.asarray(weights[:, None]))

    def _read(self, expert: int, which: int) -> tuple[np.ndarray, np.ndarray]:
        """The padded [N, K] matrix and its [N, 1] bias."""
        plan = self.plan
        linears, shape = plan.parts(plan.layer.experts[expert])[which], plan.shapes[which]
        matrix = assemble([read_weight(linear.matrix) for linear in linears], shape, plan.scheme)
        if not np.isfinite(matrix).all():
            raise not_finite([linear.matrix for linear in linears])
        biases = [
            np.zeros((0, 1), np.float32) if each.bias is None else read_weight(each.bias)[:, None] for each in linears
        ]
        return matrix, assemble(biases, (shape[0], 1), plan.scheme)

    def _hidden(self, x: Array, matrix: Array, bias: Array) -> Array:
        both, plan = x @ matrix + bias, self.plan
        if not plan.activation.gated:
            return activate(plan.activation, None, both)
        return activate(
            plan.activation, *(both[:, plan.scheme.rows_of_part(part, 2, both.shape[1])] for part in (0, 1))
        )

    def quantize(self, experts: Sequence[int]) -> list[Quantized]:
        xp, members = self.xp, range(len(experts))
        read = [[self._read(expert, which) for expert in experts] for which in (0, 1)]
        first, second = (xp.stack([xp.asarray(matrix).T for matrix, _ in each]).copy() for each in read)
        biases = [xp.asarray(bias.T) for _, bias in read[0]]
        if self.plan.scheme.grid == "int" and self.method != "rtn":
            results = self._calibrated(experts, first, second, biases)
        else:
            results = [self._plain([matrix for matrix, _ in each], which) for which, each in enumerate(read)]
        quantized = []
        for member, expert in zip(members, experts, strict=True):
            (packed1, decoded1, won1), (packed2, decoded2, won2) = (result[member] for result in results)
            tokens = np.flatnonzero(self.measured & (self.tokens.mixing[:, expert] != 0))
            x = self.x[xp.asarray(tokens)]
            change = (
                self._hidden(x, decoded1, biases[member]) @ decoded2
                - self._hidden(x, first[member], biases[member]) @ second[member]
            )
            change = feedback.to_host(change)[:, : self.plan.layer.hidden] * self.tokens.mixing[tokens, expert, None]
            quantized.append(Quantized((packed1, packed2), won1 + won2, tokens, change))
        return quantized

    def _plain(self, matrices: Sequence[np.ndarray], which: int) -> list[tuple[Packed, Array, bool]]:
        shape, scheme = self.plan.shapes[which], self.plan.scheme
        packed = [NumpyLane().quantize([[matrix]], shape, scheme) for matrix in matrices]
        return [(each, self.xp.asarray(decode(each, shape, scheme)[0].T), False) for each in packed]

    def _calibrated(
        self, experts: Sequence[int], first: Array, second: Array, biases: Sequence[Array]
    ) -> list[list[tuple[Packed, Array, bool]]]:
        members, held = range(len(experts)), [self._rows(expert, held_out=True) for expert in experts]
        judges = [len(rows.x) for rows in held]
        wanted = [self._hidden(held[m].x, first[m], biases[m]) @ second[m] for m in members]

        def loss(member: int, hidden: Array, down: Array) -> Array:
            return np.square((hidden @ down - wanted[member]) * held[member].weights).sum()

        def moments(rows: Array, weights: Array) -> Array:
            weighted = rows * weights
            return weighted.T @ weighted

        own = (self._rows(expert, held_out=False, with_prior=False) for expert in experts)
        hessians = self.xp.stack([moments(rows.x, rows.weights) + self.prior for rows in own])
        ups = self._best(
            first, hessians, judges, lambda m, up: loss(m, self._hidden(held[m].x, up, biases[m]), second[m])
        )
        # fc2 is fitted to, and judged on, what the quantized fc1 really gives it.
        own = (self._rows(expert, held_out=False) for expert in experts)
        hessians = self.xp.stack(
            [moments(self._hidden(rows.x, ups[m][1], biases[m]), rows.weights) for m, rows in enumerate(own)]
        )
        hidden = [self._hidden(held[m].x, ups[m][1], biases[m]) for m in members]
        return [ups, self._best(second, hessians, judges, lambda m, down: loss(m, hidden[m], down))]

    def _best(
        self, weights: Array, hessians: Array, judges: Sequence[int], loss: Callable[[int, Array], Array]
    ) -> list[tuple[Packed, Array, bool]]:
        """For each matrix: its bytes, its decoded [K, N] weights, and whether they beat plain search."""
        xp, scheme, count = self.xp, self.plan.scheme, len(weights)
        diagonal = xp.arange(hessians.shape[1])
        hessians = xp.nan_to_num(hessians, posinf=0, neginf=0)
        energy = hessians[:, diagonal, diagonal]
        typical = xp.sort(energy, axis=1)[:, len(diagonal) * 3 // 4, None]
        hessians[:, diagonal, diagonal] = energy = (
            energy + _DAMPING * typical + 1e-8 * energy.max(axis=1, keepdims=True) + 1e-30
        )
        grid = feedback.fit_grid(weights, scheme, energy / energy.max(axis=1, keepdims=True))
        plain = feedback.round_to_nearest(weights, feedback.fit_grid(weights, scheme), scheme)
        if self.method == "gptq":
            tiled = [xp.concatenate([array] * len(SHRINKAGES)) for array in (weights, hessians, *grid)]
            shrinkage = xp.asarray(np.repeat(np.array(SHRINKAGES, np.float32), count))
            tried = feedback.round_with_feedback(tiled[0], tiled[1], shrinkage, Grid(*tiled[2:]), scheme)
        else:
            tried = feedback.round_to_nearest(weights, grid, scheme)
        results = []
        for member in range(count):
            options: list[Rounded] = [plain.member(member), *map(tried.member, range(member, len(tried.steps), count))]
            decoded = [option.weights()[0] for option in options]
            drifts = [np.square(each - weights[member]).sum() for each in decoded]
            losses, drifts = feedback.to_host(
                xp.stack([xp.stack([loss(member, each) for each in decoded]), xp.stack(drifts)])
            )
            losses = np.where(np.isfinite(losses) & (drifts <= _MOST_DRIFT**2 * drifts[0]), losses, np.inf)
            losses[0] *= 1 - max(judges[member], 1) ** -0.5  # the fewer the tokens, the clearer a win must be
            best = int(np.argmin(np.nan_to_num(losses, posinf=np.inf)))
            results.append((options[best].packed(scheme), decoded[best], best > 0))
        return results
