"""Checks one layer: every expert's weights, its node on the provider, and its place in the model."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_qmoe.files.arrays import read_mlp
from onnx_qmoe.machine import thread_count
from onnx_qmoe.reference import Mlp, token_errors
from onnx_qmoe.report import Failure, LayerCheck
from onnx_qmoe.validation import kernel, weights
from onnx_qmoe.validation.kernel import KernelProbe
from onnx_qmoe.validation.pairing import Pair
from onnx_qmoe.validation.weights import Fit
from onnx_qmoe.validation.whole import Observed

_EXPLAINED = 3  # faulty experts a layer that get a diagnosis
_BYTES_AT_ONCE = 1 << 30
_FLOAT16_RANGE = (2.0**-14, 65504.0)
_FLOOR = -5e3  # logits below this mark experts that were not chosen


class _ExpertResult(NamedTuple):
    fits: dict[str, Fit]
    bad_bias: str | None
    shares: list[tuple[np.ndarray, np.ndarray]]  # for each set of tokens: which use this expert, and what it adds
    sizes: tuple[float, float]  # on real tokens: the smallest typical and the largest magnitude at any stage


@dataclasses.dataclass
class LayerResult:
    check: LayerCheck
    failures: list[Failure] = dataclasses.field(default_factory=list)
    beyond_float16: bool = False
    worst_token: float = 0.0  # the largest error of one token's output, in units of a typical token's output


class LayerChecker:
    def __init__(self, pair: Pair, probe: KernelProbe, observed: Sequence[Observed], headroom: float) -> None:
        self.headroom = headroom
        self.pair, self.found, self.layer, self.observed = pair, pair.found, pair.layer, observed
        self.result = LayerResult(LayerCheck(pair.entry.index, pair.layer.name, structure=pair.entry.proof.error))
        self.token_sets = [(probe.x, probe.mixing, False)]
        if observed:
            x, mixing = (
                np.concatenate([getattr(each.original, name) for each in observed]) for name in ("x", "mixing")
            )
            x = np.pad(x, ((0, 0), (0, probe.x.shape[1] - x.shape[1])))
            self.token_sets.append((x, mixing, self.layer.routing.scales_input))

    def fail(self, check: str, message: str, expert: int | None = None) -> None:
        self.result.failures.append(Failure(check, message, self.pair.entry.index, expert))  # type: ignore[arg-type]

    def run(self, kernel_outputs: Mapping[str, np.ndarray], provider: str) -> LayerResult:
        each_bytes = 16 * (math.prod(self.found.fc1.shape) + math.prod(self.found.fc2.shape))
        with ThreadPoolExecutor(max(1, min(thread_count(), _BYTES_AT_ONCE // each_bytes))) as pool:
            experts = list(pool.map(self._expert, range(self.found.experts)))
        expected = [np.zeros_like(x) for x, _, _ in self.token_sets]
        with np.errstate(all="ignore"):
            for expert in experts:
                for total, (tokens, share) in zip(expected, expert.shares, strict=True):
                    total[tokens] += share
            self._judge_weights(experts)
            for name, outputs in kernel_outputs.items():
                self._judge_kernel(name, outputs, np.concatenate([expected[0], expected[0][:1]]))
            if self.observed:
                self._judge_wiring(expected[1][:, : self.layer.hidden], experts, provider)
        return self.result

    def _expert(self, index: int) -> _ExpertResult:
        decoded = self.found.mlp(index)
        fits, bad_bias = {}, None
        for role, got, wanted in weights.sides(decoded, read_mlp(self.layer.experts[index], self.layer.activation)):
            fits[role] = weights.fit_of(
                got.matrix, wanted.matrix, (self.found.fc2 if role == "down" else self.found.fc1).scheme, self.headroom
            )
            bad_bias = role if weights.bias_differs(got, wanted) else bad_bias
        shares, sizes = [], (math.inf, 0.0)
        for x, mixing, scales_input in self.token_sets:
            tokens = np.flatnonzero(mixing[:, index])
            share = np.zeros((len(tokens), x.shape[1]), np.float32)
            decoded.add_share(share, x[tokens], mixing[tokens, index], scales_input)
            shares.append((tokens, share))
        if self.observed and len(tokens) and self.found.dtype == ir.DataType.FLOAT16 != self.layer.dtype:
            sizes = _magnitudes(decoded, x[tokens])
        return _ExpertResult(fits, bad_bias, shares, sizes)

    def _judge_weights(self, experts: Sequence[_ExpertResult]) -> None:
        check = self.result.check
        check.quantization = [float(np.sqrt(np.mean([fit.error**2 for fit in e.fits.values()]))) for e in experts]
        check.expected_quantization = float(np.median([fit.expected for e in experts for fit in e.fits.values()]))
        faulty = [(i, e) for i, e in enumerate(experts) if e.bad_bias or not all(f.is_sound for f in e.fits.values())]
        for index, expert in faulty[:_EXPLAINED]:
            others = f" ({len(faulty)} of {len(experts)} experts are wrong)" if len(faulty) > 1 else ""
            role, fit = next(((role, fit) for role, fit in expert.fits.items() if not fit.is_sound), (None, None))
            if role is None or fit is None:
                self.fail("quantization", f"its {expert.bad_bias} bias differs from the original's{others}", index)
            else:
                cause = weights.likely_cause(self.found, self.layer, index, role, fit)
                amount = f"is {fit.error:.1%} off" if math.isfinite(fit.error) else "is unusable"
                costs = f"where {self.found.precision} costs {fit.expected:.1%}"
                self.fail("quantization", f"its {role} matrix {amount}, {costs}: {cause}{others}", index)

    def _judge_kernel(self, provider: str, outputs: np.ndarray, expected: np.ndarray) -> None:
        in_range = np.abs(expected).max(axis=1) < (1e4 if self.found.dtype == ir.DataType.FLOAT16 else 1e30)
        if not in_range.any():
            return
        errors = np.where(in_range, token_errors(outputs, np.nan_to_num(expected), kernel.noise_floor(self.found)), 0)
        limit = kernel.tolerance(self.found, provider)
        self.result.check.kernel = max(float(errors.max()), self.result.check.kernel or 0)
        if np.median(errors) > limit or errors.max() > 3 * limit:
            mixing = self.token_sets[0][1]
            wrong = (errors[: len(mixing)] > limit)[:, None]
            suspects = np.flatnonzero(((mixing > 0) <= wrong).all(axis=0))
            cause = "the provider does not compute what the node's attributes and layout say"
            message = f"on {provider} its output is {min(errors.max(), 99):.1%} off its own decoded weights: {cause}"
            self.fail("kernel", message, int(suspects[0]) if len(suspects) == 1 else None)

    def _judge_wiring(self, expected: np.ndarray, experts: Sequence[_ExpertResult], provider: str) -> None:
        check, hidden, mixing = self.result.check, self.layer.hidden, self.token_sets[1][1]
        if any(
            each.guided_y.size != each.original.y.size or each.guided_logits.size != each.original.mixing.size
            for each in self.observed
        ):
            self.fail("wiring", "inside the model its output or its logits have another size than the original's")
            return
        got, original, addend, guided, free = (
            np.concatenate([pick(each).reshape(len(each.original.x), -1) for each in self.observed])
            for pick in (
                lambda each: each.guided_y,
                lambda each: each.original.y,
                lambda each: each.original.addend,
                lambda each: each.guided_logits,
                lambda each: each.free_logits,
            )
        )
        usable = np.isfinite(original).all(axis=1)
        same, tied = _same_choice(guided, mixing, self.found.k)
        judged = usable & ((same & ~tied) | ~np.isfinite(guided.max(axis=1)))
        check.routing_flips = int((~_same_choice(free, mixing, self.found.k)[0] & usable).sum())
        rerouted = int((usable & ~same & ~tied).sum())
        # Rounding moves a few tokens across a router's threshold; a fault moves most of them.
        if rerouted > 1 + len(mixing) * (0.05 if self.layer.dtype == ir.DataType.FLOAT else 0.3):
            self.fail(
                "wiring", f"on the original's own input it sends {rerouted} of {len(mixing)} tokens to other experts"
            )
        if tied.sum() > 1 + 0.7 * len(mixing):
            self.fail(
                "wiring",
                f"its logits tie for {tied.sum()} of {len(mixing)} tokens, and the providers break ties differently",
            )
        if not judged.any():
            return
        norms = np.linalg.norm((original - addend)[judged].astype(np.float64), axis=1)
        lost = np.linalg.norm((got - original)[judged].astype(np.float64), axis=1)
        check.output = float(np.median(lost / np.maximum(norms, 1e-300)))
        self.result.worst_token = float(lost.max() / (np.median(norms) or math.inf))
        errors = token_errors(got[judged], (expected + addend)[judged].reshape(-1, hidden))
        check.wiring = float(np.median(errors))
        limit = max(kernel.tolerance(self.found, provider), 2 * kernel.ROUNDING[self.layer.dtype])
        if np.mean(errors > limit) <= 0.25 and errors.max() <= 0.3:
            return
        smallest, largest = (
            float(np.median([e.sizes[0] for e in experts if e.sizes[1]] or [1])),
            max(e.sizes[1] for e in experts),
        )
        if largest > _FLOAT16_RANGE[1] or smallest < _FLOAT16_RANGE[0]:
            self.result.beyond_float16 = True
            self.fail("wiring", f"its activations ({smallest:.1e} to {largest:.1e}) do not fit the node's float16")
        else:
            amount = f"{min(errors.max(), 99):.1%} off its decoded weights under the original routing"
            self.fail(
                "wiring",
                f"inside the model its output is up to {amount}: its input, logits or mixing weights are wrong",
            )


def _magnitudes(mlp: Mlp, x: np.ndarray) -> tuple[float, float]:
    with np.errstate(all="ignore"):
        hidden = mlp.hidden(x)
        stages = [np.abs(stage) for stage in (x, mlp.up(x), (mlp.gate or mlp.up)(x), hidden, mlp.down(hidden))]
    return min(float(stage.mean()) for stage in stages), max(
        float(np.nan_to_num(stage, nan=np.inf).max()) for stage in stages
    )


def _same_choice(logits: np.ndarray, mixing: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """For each token: whether QMoE's top k hold the original's experts, and whether a tie leaves that open."""
    ordered = -np.sort(-logits, axis=1)
    threshold = ordered[:, k - 1 : k]
    same = ((mixing <= 1e-6 * mixing.max(axis=1, keepdims=True)) | (logits >= threshold)).all(axis=1)
    tied = (ordered[:, k : k + 1] == threshold).any(axis=1) & (threshold[:, 0] > _FLOOR)
    return same, tied
