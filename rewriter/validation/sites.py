"""Checks one site: every expert's weights, its node on the provider, and its place in the model."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_qmoe.files.arrays import read_affine
from onnx_qmoe.machine import thread_count
from onnx_qmoe.numerics.measures import token_errors
from onnx_qmoe.numerics.reference import add_share
from onnx_qmoe.ops.qmoe.site import MoeSite
from onnx_qmoe.ops.site import ROUNDING
from onnx_qmoe.report.records import Failure, LayerCheck
from onnx_qmoe.targets.target import Provider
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
    fits: dict[tuple[int, int], Fit]  # by projection and part
    bad_bias: str | None
    shares: list[tuple[np.ndarray, np.ndarray]]  # for each set of tokens: which use this expert, and what it adds
    sizes: tuple[float, float]  # on real tokens: the smallest typical and the largest magnitude at any stage


@dataclasses.dataclass
class SiteResult:
    check: LayerCheck
    failures: list[Failure] = dataclasses.field(default_factory=list)
    beyond_float16: bool = False
    worst_token: float = 0.0  # the largest error of one token's output, in units of a typical token's output


class SiteChecker:
    def __init__(self, pair: Pair, probe: KernelProbe | None, observed: Sequence[Observed], provider: Provider) -> None:
        self.pair, self.found, self.site = pair, pair.found, pair.site
        self.probe, self.observed, self.provider = probe, observed, provider
        structure = self.site.proof.error if isinstance(self.site, MoeSite) else None
        self.result = SiteResult(LayerCheck(self.site.index, self.site.match.name, structure))
        self.originals = self.found.originals(self.site)
        self.token_sets = [(probe.x, probe.mixing, False)] if probe else []
        if observed:
            x = np.concatenate([each.original.x for each in observed])
            x = np.pad(x, ((0, 0), (0, self.found.projections[0].shape[1] - x.shape[1])))
            self.token_sets.append(
                (x, np.concatenate([each.original.mixing for each in observed]), self.site.scales_input)
            )

    def fail(self, check: str, message: str, expert: int | None = None) -> None:
        self.result.failures.append(self.pair.failure(check, message, expert))

    def run(self, headroom: float, leeway: float) -> SiteResult:
        each_bytes = 16 * sum(math.prod(projection.shape) for projection in self.found.projections)
        with ThreadPoolExecutor(max(1, min(thread_count(), _BYTES_AT_ONCE // each_bytes))) as pool:
            experts = list(pool.map(functools.partial(self._expert, headroom), range(self.found.experts)))
        expected = [np.zeros((len(x), self.found.projections[-1].shape[0]), np.float32) for x, _, _ in self.token_sets]
        with np.errstate(all="ignore"):
            for expert in experts:
                for total, (tokens, share) in zip(expected, expert.shares, strict=True):
                    total[tokens] += share
            self._judge_weights(experts)
            for provider, outputs in self.probe.outputs.items() if self.probe else ():
                self._judge_kernel(provider, outputs, np.concatenate([expected[0], expected[0][:1]]))
            if self.observed:
                self._judge_wiring(expected[-1][:, : self.observed[0].original.addend.shape[1]], experts, leeway)
        return self.result

    def _expert(self, headroom: float, index: int) -> _ExpertResult:
        fits, bad_bias = {}, None
        stages: list[np.ndarray] = []
        for which, (stored, roles) in enumerate(zip(self.found.projections, self.found.roles(), strict=True)):
            for part, got in enumerate(weights.decoded_parts(stored, index, len(roles))):
                wanted = read_affine(self.originals[which][index][part])
                fits[which, part] = weights.fit_of(got.matrix, wanted.matrix, stored.scheme, headroom)
                bad_bias = roles[part] if weights.bias_differs(got, wanted) else bad_bias
        affines = [stored.affine(index) for stored in self.found.projections]

        def expert(rows: np.ndarray) -> np.ndarray:
            stages[:] = [rows, affines[0](rows)]
            for affine in affines[1:]:
                stages.append(self.found.activate(stages[-1]))
                stages.append(affine(stages[-1]))
            return stages[-1]

        shares, sizes = [], (math.inf, 0.0)
        for x, mixing, scales_input in self.token_sets:
            tokens = np.flatnonzero(mixing[:, index])
            shares.append((tokens, np.zeros((len(tokens), len(affines[-1].matrix)), np.float32)))
            add_share(shares[-1][1], expert, x[tokens], mixing[tokens, index], scales_input)
        if self.observed and len(tokens):
            magnitudes = [np.nan_to_num(np.abs(stage), nan=np.inf) for stage in stages]
            sizes = min(float(each.mean()) for each in magnitudes), max(float(each.max()) for each in magnitudes)
        return _ExpertResult(fits, bad_bias, shares, sizes)

    def _judge_weights(self, experts: Sequence[_ExpertResult]) -> None:
        check = self.result.check
        check.quantization = [float(np.sqrt(np.mean([fit.error**2 for fit in e.fits.values()]))) for e in experts]
        check.expected_quantization = float(np.median([fit.expected for e in experts for fit in e.fits.values()]))
        faulty = [(i, e) for i, e in enumerate(experts) if e.bad_bias or not all(f.is_sound for f in e.fits.values())]
        for index, expert in faulty[:_EXPLAINED]:
            others = f" ({len(faulty)} of {len(experts)} experts are wrong)" if len(faulty) > 1 else ""
            place, fit = next(((at, fit) for at, fit in expert.fits.items() if not fit.is_sound), ((0, 0), None))
            if fit is None:
                self.fail("quantization", f"its {expert.bad_bias} bias differs from the original's{others}", index)
            else:
                role, cause = (
                    self.found.roles()[place[0]][place[1]],
                    weights.likely_cause(self.found, self.site, index, *place, fit),
                )
                amount = f"is {fit.error:.1%} off" if math.isfinite(fit.error) else "is unusable"
                costs = f"where {self.found.precision} costs {fit.expected:.1%}"
                self.fail("quantization", f"its {role} matrix {amount}, {costs}: {cause}{others}", index)

    def _judge_kernel(self, provider: Provider, outputs: np.ndarray, expected: np.ndarray) -> None:
        in_range = np.abs(expected).max(axis=1) < (1e4 if self.found.dtype == ir.DataType.FLOAT16 else 1e30)
        if not in_range.any():
            return
        errors = np.where(in_range, token_errors(outputs, np.nan_to_num(expected), kernel.noise_floor(self.found)), 0)
        limit = self.found.tolerance(provider)
        self.result.check.kernel = max(float(errors.max()), self.result.check.kernel or 0)
        if np.median(errors) > limit or errors.max() > 3 * limit:
            mixing = self.token_sets[0][1]
            wrong = (errors[: len(mixing)] > limit)[:, None]
            suspects = np.flatnonzero(((mixing > 0) <= wrong).all(axis=0))
            cause = "the provider does not compute what the node's attributes and layout say"
            message = (
                f"on {provider.name} its output is {min(errors.max(), 99):.1%} off its own decoded weights: {cause}"
            )
            self.fail("kernel", message, int(suspects[0]) if len(suspects) == 1 else None)

    def _rows(self, name: str) -> np.ndarray:
        return np.concatenate(
            [operator.attrgetter(name)(each).reshape(len(each.original.x), -1) for each in self.observed]
        )

    def _judge_routing(self, usable: np.ndarray) -> np.ndarray:
        """The tokens for which the node chose as the original did."""
        check, mixing = self.result.check, self.token_sets[-1][1]
        guided, free = self._rows("guided_logits"), self._rows("free_logits")
        same, tied = _same_choice(guided, mixing, self.found.k)
        judged = usable & ((same & ~tied) | ~np.isfinite(guided.max(axis=1)))
        check.routing_flips = int((~_same_choice(free, mixing, self.found.k)[0] & usable).sum())
        rerouted = int((usable & ~same & ~tied).sum())
        # Rounding moves a few tokens across a router's threshold; a fault moves most of them.
        if rerouted > 1 + len(mixing) * (0.05 if self.site.dtype == ir.DataType.FLOAT else 0.3):
            self.fail(
                "wiring", f"on the original's own input it sends {rerouted} of {len(mixing)} tokens to other experts"
            )
        if tied.sum() > 1 + 0.7 * len(mixing):
            self.fail(
                "wiring",
                f"its logits tie for {tied.sum()} of {len(mixing)} tokens, and the providers break ties differently",
            )
        return judged

    def _judge_wiring(self, expected: np.ndarray, experts: Sequence[_ExpertResult], leeway: float) -> None:
        check, routes = self.result.check, self.found.logits is not None
        for each in self.observed:
            if each.guided_y.size != each.original.y.size or (
                routes and each.guided_logits.size != each.original.mixing.size
            ):
                self.fail("wiring", "inside the model its output or its logits have another size than the original's")
                return
        got, original, addend = map(self._rows, ("guided_y", "original.y", "original.addend"))
        judged = np.isfinite(original).all(axis=1)
        judged = self._judge_routing(judged) if routes else judged
        if not judged.any():
            return
        norms = np.linalg.norm((original - addend)[judged].astype(np.float64), axis=1)
        lost = np.linalg.norm((got - original)[judged].astype(np.float64), axis=1)
        check.output = float(np.median(lost / np.maximum(norms, 1e-300)))
        self.result.worst_token = float(lost.max() / (np.median(norms) or math.inf))
        errors = token_errors(got[judged], (expected + addend)[judged])
        check.wiring = float(np.median(errors))
        limit = max(self.found.tolerance(self.provider), 2 * ROUNDING[self.site.dtype], leeway)
        if np.mean(errors > limit) <= 0.25 and errors.max() <= 0.3:
            return
        smallest, largest = (
            float(np.median([e.sizes[0] for e in experts if e.sizes[1]] or [1])),
            max(e.sizes[1] for e in experts),
        )
        is_narrowed = self.found.dtype == ir.DataType.FLOAT16 != self.site.dtype
        if is_narrowed and (largest > _FLOAT16_RANGE[1] or smallest < _FLOAT16_RANGE[0]):
            self.result.beyond_float16 = True
            self.fail("wiring", f"its activations ({smallest:.1e} to {largest:.1e}) do not fit the node's float16")
        else:
            amount = f"{min(errors.max(), 99):.1%} off its decoded weights under the original routing"
            self.fail(
                "wiring",
                f"inside the model its output is up to {amount}: its input, logits or mixing weights are wrong",
            )


def _same_choice(logits: np.ndarray, mixing: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """For each token: whether QMoE's top k hold the original's experts, and whether a tie leaves that open."""
    ordered = -np.sort(-logits, axis=1)
    threshold = ordered[:, k - 1 : k]
    same = ((mixing <= 1e-6 * mixing.max(axis=1, keepdims=True)) | (logits >= threshold)).all(axis=1)
    tied = (ordered[:, k : k + 1] == threshold).any(axis=1) & (threshold[:, 0] > _FLOOR)
    return same, tied
