"""Quantizes a site's experts with their inputs in mind, keeping only what wins on held-out tokens."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from onnx_qmoe.calibration.activations import Tokens
from onnx_qmoe.cupy_kernels import feedback
from onnx_qmoe.cupy_kernels.cpu.encoder import NumpyEncoder, assemble
from onnx_qmoe.cupy_kernels.fitting import Fitted, best_rounding
from onnx_qmoe.cupy_kernels.layout import decode
from onnx_qmoe.cupy_kernels.scheme import Array, Packed
from onnx_qmoe.files.arrays import read_weight
from onnx_qmoe.ops.site import Replacement
from onnx_qmoe.quantization.stream import not_finite

_PRIOR_TOKENS = 256  # how many tokens' worth of the whole layer's inputs each expert's statistics get
_SAMPLED_TOKENS = 512  # that stand for the layer where an expert has to be run on them
_HELD_OUT_PRIOR = 1 / 16  # the same for the held-out tokens, as a share of the above


class Quantized(NamedTuple):
    packed: list[Packed]  # one a projection
    improved: int  # how many of them beat plain search
    tokens: np.ndarray  # those of the measured batches that use this expert
    change: np.ndarray  # what quantizing adds to the layer's result for them


@dataclasses.dataclass
class _Rows:
    """Tokens that one expert is run on, and the square root of what each one's error counts."""

    x: Array
    weights: Array


class SiteQuantizer:
    """`xp` is CuPy or NumPy. `measured` marks the tokens for which the change in the result is wanted."""

    def __init__(self, replacement: Replacement, tokens: Tokens, measured: np.ndarray, method: str, xp: Any) -> None:
        self.replacement, self.tokens, self.measured, self.method, self.xp = replacement, tokens, measured, method, xp
        self.x = xp.asarray(np.pad(tokens.x, ((0, 0), (0, replacement.projections[0].shape[1] - tokens.x.shape[1]))))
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
        _, every, shape, scheme = self.replacement.projections[which]
        linears = every[expert]
        matrix = assemble([read_weight(linear.matrix) for linear in linears], shape, scheme)
        if not np.isfinite(matrix).all():
            raise not_finite([linear.matrix for linear in linears])
        biases = [
            np.zeros((0, 1), np.float32) if each.bias is None else read_weight(each.bias)[:, None] for each in linears
        ]
        return matrix, assemble(biases, (shape[0], 1), scheme)

    def _through(self, rows: Array, matrices: Sequence[Array], biases: Sequence[Array], first: int = 0) -> Array:
        """Through the projections from number `first` on. The last bias is the same before and after, so left out."""
        for which, matrix in enumerate(matrices, first):
            rows = rows @ matrix
            if which + 1 < len(self.replacement.projections):
                rows = self.replacement.activate(rows + biases[which])
        return rows

    def quantize(self, experts: Sequence[int]) -> list[Quantized]:
        xp, projections = self.xp, self.replacement.projections
        read = [[self._read(expert, which) for expert in experts] for which in range(len(projections))]
        stacks = [xp.stack([xp.asarray(matrix).T for matrix, _ in each]).copy() for each in read]
        biases = [[xp.asarray(each[member][1].T) for each in read] for member in range(len(experts))]
        if projections[0].scheme.grid == "int" and self.method != "rtn":
            results = self._calibrated(experts, stacks, biases)
        else:
            results = [self._plain([matrix for matrix, _ in each], which) for which, each in enumerate(read)]
        quantized = []
        for member, expert in enumerate(experts):
            packed, decoded, wins = zip(*(result[member] for result in results), strict=True)
            tokens = np.flatnonzero(self.measured & (self.tokens.mixing[:, expert] != 0))
            x, originals = self.x[xp.asarray(tokens)], [stack[member] for stack in stacks]
            change = self._through(x, decoded, biases[member]) - self._through(x, originals, biases[member])
            change = feedback.to_host(change)[:, : self.replacement.width] * self.tokens.mixing[tokens, expert, None]
            quantized.append(Quantized(list(packed), sum(wins), tokens, change))
        return quantized

    def _plain(self, matrices: Sequence[np.ndarray], which: int) -> list[Fitted]:
        _, _, shape, scheme = self.replacement.projections[which]
        packed = [NumpyEncoder().quantize([[matrix]], shape, scheme) for matrix in matrices]
        return [Fitted(each, self.xp.asarray(decode(each, shape, scheme)[0].T), False) for each in packed]

    def _calibrated(
        self, experts: Sequence[int], stacks: Sequence[Array], biases: Sequence[Sequence[Array]]
    ) -> list[list[Fitted]]:
        """Each projection is fitted to, and judged on, what the quantized ones before it really give it."""
        held = [self._rows(expert, held_out=True) for expert in experts]
        wanted = [self._through(rows.x, [stack[m] for stack in stacks], biases[m]) for m, rows in enumerate(held)]
        results: list[list[Fitted]] = []

        def reaching(member: int, x: Array) -> Array:
            return self._through(x, [each[member].decoded for each in results], biases[member])

        def hessian(member: int) -> Array:
            rows = self._rows(experts[member], held_out=False, with_prior=bool(results))
            weighted = reaching(member, rows.x) * rows.weights
            return weighted.T @ weighted if results else weighted.T @ weighted + self.prior

        def loss(member: int, matrix: Array) -> Array:
            matrices = [matrix, *(stack[member] for stack in stacks[len(results) + 1 :])]
            result = self._through(inputs[member], matrices, biases[member], len(results))
            return np.square((result - wanted[member]) * held[member].weights).sum()

        with_feedback = self.method == "gptq"
        for stack, projection in zip(stacks, self.replacement.projections, strict=True):
            inputs = [reaching(member, rows.x) for member, rows in enumerate(held)]
            hessians = self.xp.stack([hessian(member) for member in range(len(experts))])
            results.append(
                best_rounding(stack, projection.scheme, hessians, [len(rows.x) for rows in held], loss, with_feedback)
            )
        return results
