"""Checks one site: every expert's weights, its node on the provider, and its place in the model."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnx_qmoe.checks.validation.dequantizing import Decoded, DecodingPool, Tokens, collect
from onnx_qmoe.checks.validation.kernel import KernelProbe, noise_floor
from onnx_qmoe.checks.validation.matching import Matching
from onnx_qmoe.checks.validation.pairing import Pair
from onnx_qmoe.checks.validation.quantized import Observed
from onnx_qmoe.checks.validation.weights import check_weights
from onnx_qmoe.execution.metrics import channel_error, token_errors
from onnx_qmoe.execution.spilled import Held, token_rows
from onnx_qmoe.numerics.reference import Traffic
from onnx_qmoe.ops.site import MOST_INPUT_ERROR, ROUNDING
from onnx_qmoe.report.records import Failure, LayerCheck
from onnx_qmoe.targets.target import Provider

_FLOAT16_RANGE = (2.0**-14, 65504.0)
_FLOOR = -5e3  # logits below this mark experts that were not chosen
_MOST_NUMBERS = 1 << 21  # of y: a head is so wide that only its first tokens are judged
_LOOSEST_OUTPUT = 0.6


@dataclasses.dataclass
class SiteResult:
    check: LayerCheck
    failures: list[Failure] = dataclasses.field(default_factory=list)
    beyond_float16: bool = False
    worst_token: float = 0.0  # the largest error of one token's output, in units of a typical token's output


class SiteChecker:
    """Making one starts the pool's threads on its weights, and `finish` judges what they found."""

    def __init__(
        self,
        pair: Pair,
        probe: KernelProbe | None,
        observed: Sequence[Observed],
        provider: Provider,
        pool: DecodingPool,
    ) -> None:
        self.pair, self.found, self.site, self.probe, self.provider = pair, pair.found, pair.site, probe, provider
        self.result = SiteResult(LayerCheck(self.site.index, self.site.match.name, self.site.structure_error))
        self.observed, self.traffic = self._read(observed)
        width, sets = self.found.projections[0].shape[1], []
        if self.traffic is not None and not self.site.looks_up:
            x, mixing = self.traffic.x, self.traffic.mixing
            if self.site.scales_input:
                x, mixing = x * mixing.sum(axis=1, keepdims=True), (mixing != 0).astype(np.float32)
            sets.append((np.pad(x, ((0, 0), (0, width - x.shape[1]))), mixing))
        sets.append((probe.x, probe.mixing) if probe else (np.zeros((0, width)), np.zeros((0, self.found.experts))))
        x, mixing = (np.concatenate(each, dtype=np.float32) for each in zip(*sets, strict=True))
        self._tokens = Tokens(x, mixing)
        self._pool, self._groups = pool, pool.start(self.found, self.site, self._tokens)

    def fail(self, check: str, message: str, expert: int | None = None) -> None:
        self.result.failures.append(self.pair.failure(check, message, expert))

    def _read(self, observed: Sequence[Observed]) -> tuple[list[tuple[Observed, slice]], Traffic | None]:
        """The tokens of each step that are judged, and what they were in the original."""
        used, parts, left = [], [], _MOST_NUMBERS
        for each in (each for each in observed if each.original[self.site.y].size):
            y, logits = each.original[self.site.y], each.guided_logits
            logits_fit = logits is None or logits.size == y.size // y.shape[-1] * self.found.experts
            if each.guided_y.size != y.size or not logits_fit:
                self.fail("wiring", "inside the model its output or its logits have another size than the original's")
                return [], None
            is_product = self.found.logits is None and not self.site.looks_up
            if left <= 0 and is_product:
                break
            rows = slice(max(1, left // y.shape[-1]) if is_product else None)
            arrays = {value: each.original[value] for value in self.site.watched}
            by_token = [value for value, array in arrays.items() if value is self.site.x or array.size == y.size]
            arrays |= {value: token_rows(arrays[value], rows) for value in by_token if rows.stop}
            traffic = self.site.traffic({value: np.asarray(array, np.float32) for value, array in arrays.items()})
            parts.append(traffic._replace(y=traffic.y.reshape(traffic.addend.shape)))
            used.append((each, rows))
            left -= traffic.y.size
        return used, Traffic(*map(np.concatenate, zip(*parts, strict=True))) if parts else None

    def _rows(self, arrays: Sequence[Held | None], width: int) -> np.ndarray:
        cut = (
            token_rows(array, rows) for array, (_, rows) in zip(arrays, self.observed, strict=True) if array is not None
        )
        return np.concatenate([each.reshape(-1, width) for each in cut], dtype=np.float32)

    @np.errstate(all="ignore")
    def finish(self, headroom: float, matching: Matching) -> SiteResult:
        decoded, check = collect(self._groups, self.found, self._tokens), self.result.check
        check.quantization, check.expected_quantization, faults = check_weights(
            self.found, self.site, decoded.sums, headroom
        )
        for expert, fault in faults:
            self.fail("quantization", fault, expert)
        if (probe := self.probe) is not None:
            for provider, outputs in probe.outputs.items():
                self._judge_kernel(provider, outputs, decoded.output[-len(probe.x) :], probe.mixing)
            if probe.failure:
                self.fail("kernel", probe.failure)
        if self.traffic is not None and self.site.looks_up:
            rows = self.found.projections[0].decoded_rows(self.traffic.x.ravel().astype(np.int64))
            decoded = Decoded(decoded.sums, rows, np.abs(rows).mean(axis=1), np.abs(rows).max(axis=1))
        if self.traffic is not None:
            self._judge_wiring(self.traffic, decoded, matching)
        return self.result

    def _judge_kernel(self, provider: Provider, outputs: np.ndarray, expected: np.ndarray, mixing: np.ndarray) -> None:
        expected = np.concatenate([expected, expected[:1]])
        in_range = np.abs(expected).max(axis=1) < (1e4 if self.found.dtype == ir.DataType.FLOAT16 else 1e30)
        if not in_range.any():
            return
        errors = np.where(in_range, token_errors(outputs, np.nan_to_num(expected), noise_floor(self.found)), 0)
        limit = self.found.tolerance(provider)
        self.result.check.kernel = max(float(errors.max()), self.result.check.kernel or 0)
        if np.median(errors) > limit or errors.max() > 3 * limit:
            wrong = (errors[: len(mixing)] > limit)[:, None]
            suspects = np.flatnonzero(((mixing > 0) <= wrong).all(axis=0))
            cause = "the provider does not compute what the node's attributes and layout say"
            message = (
                f"on {provider.name} its output is {min(errors.max(), 99):.1%} off its own decoded weights: {cause}"
            )
            self.fail("kernel", message, int(suspects[0]) if len(suspects) == 1 else None)

    def _judge_routing(self, mixing: np.ndarray, usable: np.ndarray) -> np.ndarray:
        """The tokens for which the node chose as the original did."""
        guided = self._rows([each.guided_logits for each, _ in self.observed], self.found.experts)
        free = self._rows([each.free_logits for each, _ in self.observed], self.found.experts)
        same, tied = _same_choice(guided, mixing, self.found.k)
        if free.shape == mixing.shape:  # a free run may take another branch
            self.result.check.routing_flips = int((~_same_choice(free, mixing, self.found.k)[0] & usable).sum())
        rerouted, count = int((usable & ~same & ~tied).sum()), len(mixing)
        # Rounding moves a few tokens across a router's threshold; a fault moves most of them.
        if rerouted > 1 + count * (0.05 if self.site.dtype == ir.DataType.FLOAT else 0.3):
            self.fail("wiring", f"on the original's own input it sends {rerouted} of {count} tokens to other experts")
        if tied.sum() > 1 + 0.7 * count:
            message = f"its logits tie for {tied.sum()} of {count} tokens, and the providers break ties differently"
            self.fail("wiring", message)
        if self.site.routes_by_logits:
            # A dropped token has every logit at the floor: the node may pick any experts, and counts for nothing.
            usable = usable & ~(guided.max(axis=1) <= _FLOOR)
        return usable & ((same & ~tied) | ~np.isfinite(guided.max(axis=1)))

    def _judge_wiring(self, traffic: Traffic, decoded: Decoded, matching: Matching) -> None:
        check, (count, width) = self.result.check, traffic.y.shape
        judged = np.isfinite(traffic.y).all(axis=1)
        if self.found.logits is not None:
            judged = self._judge_routing(traffic.mixing, judged)
        if not judged.any():
            return
        got = self._rows([each.guided_y for each, _ in self.observed], width)[judged]
        original, addend = traffic.y[judged], traffic.addend[judged]
        norms = np.linalg.norm((original - addend).astype(np.float64), axis=1)
        lost = np.linalg.norm((got - original).astype(np.float64), axis=1)
        check.output = float(np.median(lost / np.maximum(norms, 1e-300)))
        self.result.worst_token = float(lost.max() / (np.median(norms) or math.inf))
        expected = decoded.output[:count, :width][judged] + addend
        errors = token_errors(got, expected)
        check.wiring = float(np.median(errors))
        typical = float(np.median(decoded.typical[:count][judged]))
        largest = float(decoded.largest[:count][judged].max())
        is_narrowed = self.found.dtype == ir.DataType.FLOAT16 != self.site.dtype
        if is_narrowed and largest:
            check.float16_headroom = _FLOAT16_RANGE[1] / largest
        limit = max(self.found.tolerance(self.provider), 2 * ROUNDING[self.site.dtype], matching.leeway)
        is_wrong = _are_beyond(errors, limit)
        block, is_stand_in = self.found.input_block(self.provider), self.provider not in matching.providers
        meant = expected if block is not None and is_stand_in else got  # a stand-in's rounding is not the file's
        if block is not None and (is_wrong or channel_error(got - addend, expected - addend) > MOST_INPUT_ERROR):
            # One large channel coarsens its whole block, and a matrix that ignores that channel magnifies the loss.
            rounded = self._with_int8_input(block)[:count, :width][judged] + addend
            is_wrong = _are_beyond(errors - 2 * np.nan_to_num(token_errors(rounded, expected), posinf=0), limit)
            cost = min(channel_error(each - addend, expected - addend) for each in (rounded, got))
            if cost > max(MOST_INPUT_ERROR, check.expected_quantization or 0) and not is_stand_in:
                message = f"its kernel rounds activations to int8, which changes its output by {min(cost, 99):.0%}"
                self.fail("wiring", f"{message} on these inputs; calibrate on inputs like them")
        if is_wrong:
            self.result.beyond_float16 = is_narrowed and (largest > _FLOAT16_RANGE[1] or typical < _FLOAT16_RANGE[0])
            if self.result.beyond_float16:
                self.fail("wiring", f"its activations ({typical:.1e} to {largest:.1e}) do not fit the node's float16")
            else:
                amount = f"{min(errors.max(), 99):.1%} off its decoded weights under the original routing"
                cause = "its input, logits or mixing weights are wrong"
                self.fail("wiring", f"inside the model its output is up to {amount}: {cause}")
        elif not self.result.failures and self._is_far_off(np.median(token_errors(meant, original))):
            # This holds even if the weights were misread alike when they were written and when they were compared.
            self.fail(
                "wiring", f"on the original's own input it is {check.output:.0%} off, more than quantizing explains"
            )

    def _with_int8_input(self, block: int) -> np.ndarray:
        """What the decoded weights make of the tokens once each block of them is rounded, as the kernels do it."""
        rounded = self._tokens._replace(input_block=block)
        return collect(self._pool.start(self.found, self.site, rounded), self.found, rounded).output

    def _is_far_off(self, error: np.floating) -> bool:
        return bool(error > max(_LOOSEST_OUTPUT, 4 * (self.result.check.expected_quantization or 0)))


def _are_beyond(errors: np.ndarray, limit: float) -> bool:
    return bool(np.mean(errors > limit) > 0.25 or errors.max() > 0.3)


def _same_choice(logits: np.ndarray, mixing: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """For each token: whether QMoE's top k hold the original's experts, and whether a tie leaves that open."""
    ordered = -np.sort(-logits, axis=1)
    threshold = ordered[:, k - 1 : k]
    same = ((mixing <= 1e-6 * mixing.max(axis=1, keepdims=True)) | (logits >= threshold)).all(axis=1)
    tied = (ordered[:, k : k + 1] == threshold).any(axis=1) & (threshold[:, 0] > _FLOOR)
    return same, tied
