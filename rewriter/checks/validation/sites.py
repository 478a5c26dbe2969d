"""Checks each site: every expert's weights, its node on the provider, and its place in the model."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_qmoe.checks.validation.dequantizing import Decoded, DecodingPool, Tokens
from onnx_qmoe.checks.validation.kernel import KernelProbe
from onnx_qmoe.checks.validation.matching import Matching
from onnx_qmoe.checks.validation.pairing import Pair
from onnx_qmoe.checks.validation.quantized import Observed
from onnx_qmoe.checks.validation.weights import check_weights
from onnx_qmoe.execution.memory import MemoryBudget, uncut_bytes
from onnx_qmoe.execution.metrics import channel_error, row_norms, token_errors
from onnx_qmoe.execution.spilled import Held, token_rows
from onnx_qmoe.numerics.reference import Traffic
from onnx_qmoe.ops.site import MOST_INPUT_ERROR, ROUNDING
from onnx_qmoe.progress import Phase
from onnx_qmoe.quantization.device import Device
from onnx_qmoe.report.records import Failure, LayerCheck
from onnx_qmoe.targets.target import Provider

_FLOAT16_SMALLEST, _FLOAT16_LARGEST = 2.0**-14, 65504.0
_FLOOR = -5e3  # logits below this mark experts that were not chosen
_MOST_NUMBERS = 1 << 21  # of y: a head is so wide that only its first tokens are judged
_BYTES_A_SITE = 64 * _MOST_NUMBERS  # while it is judged
_LOOSEST_OUTPUT = 0.6


@dataclasses.dataclass
class SiteResult:
    check: LayerCheck
    failures: list[Failure] = dataclasses.field(default_factory=list)
    beyond_float16: bool = False
    worst_token: float = 0.0  # the largest error of one token's output, in units of a typical token's output


class Evidence(NamedTuple):
    """What the earlier steps have found, and what the sites are judged by."""

    matching: Matching
    probes: Mapping[Pair, KernelProbe]
    observed: Mapping[Pair, Sequence[Observed]]
    provider: Provider  # that the models ran on
    headroom: float  # of the weights' error over plain rounding's


def check_sites(evidence: Evidence, device: Device, budget: MemoryBudget, phase: Phase) -> dict[Pair, SiteResult]:
    """Checks several sites at once, as far as a quarter of the memory holds them. The rest is for decoding."""
    pairs = evidence.matching.pairs
    further = max(0, min(device.threads - 1, budget.host // 4 // _BYTES_A_SITE))
    for_decoding = dataclasses.replace(budget, host=budget.host - further * _BYTES_A_SITE)
    checkers, results = ThreadPoolExecutor(1 + further), {}
    try:
        with DecodingPool(device, for_decoding, uncut_bytes(pair.found for pair in pairs)) as pool:
            checked = checkers.map(lambda pair: _SiteChecker(pair, evidence, pool).run(), pairs)
            for pair, result in zip(pairs, checked, strict=True):
                results[pair] = result
                phase.advance()
    finally:
        checkers.shutdown(cancel_futures=True)
    return results


class _SiteChecker:
    """Checks one site."""

    def __init__(self, pair: Pair, evidence: Evidence, pool: DecodingPool) -> None:
        self.pair, self.found, self.site = pair, pair.found, pair.site
        self.evidence, self.provider, self.pool = evidence, evidence.provider, pool
        self.result = SiteResult(LayerCheck(self.site.index, self.site.match.name, self.site.structure_error))
        self._steps: list[tuple[Observed, slice]] = []  # with the tokens of each that are judged

    def fail(self, check: str, message: str, expert: int | None = None) -> None:
        self.result.failures.append(self.pair.failure(check, message, expert))

    @np.errstate(all="ignore")
    def run(self) -> SiteResult:
        traffic, probe = self._read(self.evidence.observed.get(self.pair, ())), self.evidence.probes.get(self.pair)
        tokens = self._tokens(traffic, probe)
        decoded = self.pool.decode(self.found, self.site, tokens)
        weights = check_weights(self.found, self.site, decoded.sums, self.evidence.headroom)
        self.result.check.quantization, self.result.check.expected_quantization = weights.errors, weights.expected
        for expert, fault in weights.faults:
            self.fail("quantization", fault, expert)
        if probe is not None:
            for provider, outputs in probe.outputs.items():
                self._judge_kernel(provider, outputs, decoded.output[-len(probe.x) :], probe.mixing)
            if probe.failure:
                self.fail("kernel", probe.failure)
        if traffic is None:
            return self.result
        if self.site.looks_up:
            rows = self.found.projections[0].decoded_rows(traffic.x.ravel().astype(np.int64))
            decoded = Decoded(decoded.sums, rows, np.abs(rows).mean(axis=1), np.abs(rows).max(axis=1))
        self._judge_wiring(traffic, tokens, decoded)
        return self.result

    def _read(self, observed: Sequence[Observed]) -> Traffic | None:
        """Chooses the tokens of each step that are judged, and returns what they were in the original."""
        is_linear = not self.found.has_experts and not self.site.looks_up
        parts, left = [], _MOST_NUMBERS
        for step in observed:
            y = step.original[self.site.y]
            if not y.size:
                continue
            if not self._has_the_originals_sizes(step):
                self.fail("wiring", "inside the model its output or its logits have another size than the original's")
                return None
            if is_linear and left <= 0:
                break
            arrays, rows = {value: step.original[value] for value in self.site.watched}, slice(None)
            if is_linear:
                rows = slice(max(1, left // y.shape[-1]))
                by_token = [value for value, array in arrays.items() if value is self.site.x or array.size == y.size]
                arrays |= {value: token_rows(arrays[value], rows) for value in by_token}
            traffic = self.site.traffic({value: np.asarray(array, np.float32) for value, array in arrays.items()})
            parts.append(traffic._replace(y=traffic.y.reshape(traffic.addend.shape)))
            self._steps.append((step, rows))
            left -= traffic.y.size
        if not parts:
            return None
        return Traffic(*map(np.concatenate, zip(*parts, strict=True)))

    def _has_the_originals_sizes(self, step: Observed) -> bool:
        y = step.original[self.site.y]
        if step.forced_y.size != y.size:
            return False
        return step.forced_logits is None or step.forced_logits.size == y.size // y.shape[-1] * self.found.experts

    def _tokens(self, traffic: Traffic | None, probe: KernelProbe | None) -> Tokens:
        """Joins what goes through the decoded weights: first the model's tokens, then the probe's."""
        width = self.found.projections[0].shape[1]
        parts = [(np.zeros((0, width), np.float32), np.zeros((0, self.found.experts), np.float32))]
        if traffic is not None and not self.site.looks_up:
            x, mixing = traffic.x, traffic.mixing
            if self.site.scales_input:
                x, mixing = x * mixing.sum(axis=1, keepdims=True), (mixing != 0).astype(np.float32)
            parts.append((np.pad(x, ((0, 0), (0, width - x.shape[1]))), mixing))
        if probe is not None:
            parts.append((probe.x, probe.mixing))
        x, mixing = (np.concatenate(each, dtype=np.float32) for each in zip(*parts, strict=True))
        return Tokens(x, mixing)

    def _rows(self, arrays: Iterable[Held | None], width: int) -> np.ndarray:
        """Joins the judged tokens of one array from each step."""
        steps = zip(arrays, self._steps, strict=True)
        cut = [token_rows(array, rows).reshape(-1, width) for array, (_, rows) in steps if array is not None]
        return np.concatenate(cut, dtype=np.float32)

    def _judge_kernel(self, provider: Provider, outputs: np.ndarray, expected: np.ndarray, mixing: np.ndarray) -> None:
        expected = np.concatenate([expected, expected[:1]])
        ceiling, floor = 1e30, 0.0
        if self.found.dtype == ir.DataType.FLOAT16:  # a row below the floor has no relative precision left
            ceiling, floor = 1e4, math.sqrt(expected.shape[1]) * _FLOAT16_SMALLEST
        in_range = np.abs(expected).max(axis=1) < ceiling
        if not in_range.any():
            return
        errors = np.where(in_range, token_errors(outputs, np.nan_to_num(expected), floor), 0)
        limit = self.found.tolerance(provider)
        self.result.check.kernel = max(float(errors.max()), self.result.check.kernel or 0)
        if np.median(errors) > limit or errors.max() > 3 * limit:
            amount = f"on {provider.name} its output is {min(errors.max(), 99):.1%} off its own decoded weights"
            cause = "the provider does not compute what the node's attributes and layout say"
            self.fail("kernel", f"{amount}: {cause}", _only_suspect(mixing, errors[: len(mixing)] > limit))

    def _judge_routing(self, mixing: np.ndarray, usable: np.ndarray) -> np.ndarray:
        """Compares the node's choice of experts with the original's, and returns the tokens on which they agree."""
        forced = self._rows([step.forced_logits for step, _ in self._steps], self.found.experts)
        free = self._rows([step.free_logits for step, _ in self._steps], self.found.experts)
        same, tied = _same_choice(forced, mixing, self.found.k)
        if free.shape == mixing.shape:  # a free run may take another branch
            self.result.check.routing_flips = int((~_same_choice(free, mixing, self.found.k)[0] & usable).sum())
        if self.site.dtype != ir.DataType.FLOAT:  # a sparse mixer's weights have thresholds too
            same &= _same_weights(forced, mixing)
        rerouted, count = int((usable & ~same & ~tied).sum()), len(mixing)
        # Rounding moves a few tokens across a router's threshold; a fault moves most of them.
        movable_share = 0.05 if self.site.dtype == ir.DataType.FLOAT else 0.3
        if rerouted > 1 + movable_share * count:
            self.fail("wiring", f"on the original's own input it sends {rerouted} of {count} tokens to other experts")
        if tied.sum() > 1 + 0.7 * count:
            message = f"its logits tie for {tied.sum()} of {count} tokens, and the providers break ties differently"
            self.fail("wiring", message)
        if self.site.routes_by_logits:
            # A dropped token has every logit at the floor: the node may pick any experts, and counts for nothing.
            usable = usable & ~(forced.max(axis=1) <= _FLOOR)
        return usable & ((same & ~tied) | ~np.isfinite(forced.max(axis=1)))

    def _judge_wiring(self, traffic: Traffic, tokens: Tokens, decoded: Decoded) -> None:
        """Compares the node's teacher-forced output with that of its decoded weights, and with the original's."""
        check, matching, width = self.result.check, self.evidence.matching, traffic.y.shape[1]
        usable = np.isfinite(traffic.y).all(axis=1)
        if self.found.has_experts:
            usable = self._judge_routing(traffic.mixing, usable)
        if not usable.any():
            return
        judged = np.flatnonzero(usable)
        got = self._rows([step.forced_y for step, _ in self._steps], width)[judged]
        original, addend = traffic.y[judged], traffic.addend[judged]
        norms, lost = row_norms(original - addend), row_norms(got - original)
        check.output = float(np.median(lost / np.maximum(norms, 1e-300)))
        self.result.worst_token = float(lost.max() / (np.median(norms) or math.inf))

        expected = decoded.output[judged, :width] + addend
        errors = token_errors(got, expected)
        check.wiring = float(np.median(errors))
        typical, largest = float(np.median(decoded.typical[judged])), float(decoded.largest[judged].max())
        if self._is_narrowed and largest:
            check.float16_headroom = _FLOAT16_LARGEST / largest
        limit = max(self.found.tolerance(self.provider), 2 * ROUNDING[self.site.dtype], matching.leeway)
        is_wrong = _are_beyond(errors, limit)

        block = self.found.input_block(self.provider)
        if block is not None and (is_wrong or channel_error(got - addend, expected - addend) > MOST_INPUT_ERROR):
            # One large channel coarsens its whole block, and a matrix that ignores that channel magnifies the loss.
            rounded = self.pool.decode(self.found, self.site, tokens._replace(input_block=block))
            output = rounded.output[judged, :width] + addend
            is_wrong = _are_beyond(errors - 2 * np.nan_to_num(token_errors(output, expected), posinf=0), limit)
            self._judge_int8_input(min(channel_error(each - addend, expected - addend) for each in (output, got)))
        if is_wrong:
            self._fail_wiring(float(errors.max()), typical, largest)
        elif block is not None and self._is_on_a_fallback:  # whose rounding is not the file's
            self._judge_against_original(expected, original)
        else:
            self._judge_against_original(got, original)

    @property
    def _is_narrowed(self) -> bool:
        return self.found.dtype == ir.DataType.FLOAT16 and self.site.dtype != ir.DataType.FLOAT16

    @property
    def _is_on_a_fallback(self) -> bool:
        return self.provider not in self.evidence.matching.providers

    def _judge_int8_input(self, cost: float) -> None:
        if cost > max(MOST_INPUT_ERROR, self.result.check.expected_quantization or 0) and not self._is_on_a_fallback:
            message = f"its kernel rounds activations to int8, which changes its output by {min(cost, 99):.0%}"
            self.fail("wiring", f"{message} on these inputs; calibrate on inputs like them")

    def _fail_wiring(self, error: float, typical: float, largest: float) -> None:
        if self._is_narrowed and (largest > _FLOAT16_LARGEST or typical < _FLOAT16_SMALLEST):
            self.result.beyond_float16 = True
            self.fail("wiring", f"its activations ({typical:.1e} to {largest:.1e}) do not fit the node's float16")
            return
        amount = f"{min(error, 99):.1%} off its decoded weights under the original routing"
        cause = "its input, logits or mixing weights are wrong"
        self.fail("wiring", f"inside the model its output is up to {amount}: {cause}")

    def _judge_against_original(self, output: np.ndarray, original: np.ndarray) -> None:
        """Catches weights that were misread alike when they were written and when they were compared."""
        check = self.result.check
        limit = max(_LOOSEST_OUTPUT, 4 * (check.expected_quantization or 0))
        if not self.result.failures and np.median(token_errors(output, original)) > limit:
            amount = f"on the original's own input it is {check.output:.0%} off"
            self.fail("wiring", f"{amount}, more than quantizing explains")


def _are_beyond(errors: np.ndarray, limit: float) -> bool:
    return bool(np.mean(errors > limit) > 0.25 or errors.max() > 0.3)


def _only_suspect(mixing: np.ndarray, is_wrong: np.ndarray) -> int | None:
    """Returns the expert all of whose tokens are wrong, if there is just one."""
    suspects = np.flatnonzero(~(mixing[~is_wrong] > 0).any(axis=0))
    if len(suspects) != 1:
        return None
    return int(suspects[0])


def _same_choice(logits: np.ndarray, mixing: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Says for each token whether QMoE's top k hold the original's experts, and whether a tie leaves that open."""
    ordered = -np.sort(-logits, axis=1)
    threshold = ordered[:, k - 1 : k]
    same = ((mixing <= 1e-6 * mixing.max(axis=1, keepdims=True)) | (logits >= threshold)).all(axis=1)
    tied = (ordered[:, k : k + 1] == threshold).any(axis=1) & (threshold[:, 0] > _FLOOR)
    return same, tied


def _same_weights(logits: np.ndarray, mixing: np.ndarray) -> np.ndarray:
    """Says for each token whether the logits share out the weight among the original's experts about as it does."""
    weights = np.where(mixing > 0, np.exp(logits - logits.max(axis=1, keepdims=True)), 0)
    shares = [each / each.sum(axis=1, keepdims=True) for each in (weights, mixing)]
    return ~(np.abs(shares[0] - shares[1]).max(axis=1) > 0.05)
