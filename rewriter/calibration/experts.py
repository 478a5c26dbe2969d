"""Fits a site's experts to the tokens that reach them, and computes what the fitted site makes of those tokens."""

from __future__ import annotations

import dataclasses
import functools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from onnx_qmoe.calibration.matrices import read_bias
from onnx_qmoe.calibration.workspace import Workspace, pieces
from onnx_qmoe.cupy_kernels import fitting
from onnx_qmoe.cupy_kernels.arrays import CACHED_WEIGHTS, FLOAT16, FLOAT32, Array, Packed, to_host
from onnx_qmoe.cupy_kernels.cpu.encoder import NumpyEncoder
from onnx_qmoe.cupy_kernels.layout import decode
from onnx_qmoe.machine import thread_count
from onnx_qmoe.numerics.reference import rounded_to_int8
from onnx_qmoe.ops.site import Replacement

_PRIOR_TOKENS = 256  # how many tokens' worth of the whole layer's inputs each expert's statistics get
_JUDGES = 128  # the most held-out tokens of its own that judge an expert
_PRIOR_JUDGES = 32  # those of the whole layer, which count half

# Takes (projection, first expert, first row, the codes).
CodeSink = Callable[[int, int, int, Packed], None]


class Tokens(NamedTuple):
    """What reaches a site. The masks are [T]."""

    x: Array  # [T, H], where the fitting runs
    mixing: np.ndarray  # [T, E]
    fitted: np.ndarray  # those that it is fitted to
    held_out: np.ndarray  # those that judge the fit
    quantized: np.ndarray  # those for which the quantized site's result is wanted
    exact: np.ndarray  # those for which the float site's is
    input_blocks: np.ndarray | None = None  # in which each projection takes a token rounded to int8; 0 for as it is
    takes_float16: bool = False  # whether the model takes the quantized result in that type

    def in_float(self) -> Tokens:
        """Asks for the float site's result in place of the quantized one's."""
        return self._replace(exact=self.quantized, quantized=np.zeros_like(self.quantized))


class Method(NamedTuple):
    name: str  # as --method has it
    tuning_rounds: int = 0


PLAIN = Method("rtn")


class Outcome(NamedTuple):
    quantized: Array  # a row for each token that wants it; it may still be on the GPU
    exact: np.ndarray
    improved: int  # matrices that beat plain search


class _Total:
    """The sum over experts, for the tokens of one mask."""

    def __init__(
        self, wanted: np.ndarray, mixing: np.ndarray, width: int, dtype: np.dtype, workspace: Workspace, folder: Path
    ) -> None:
        self._rows, self._mixing, self._xp, self._dtype = np.cumsum(wanted) - 1, mixing, workspace.xp, dtype
        shape = int(wanted.sum()), width
        if len(mixing) > 1:
            self._array: Array = self._xp.zeros(shape, np.float32)
        elif dtype.itemsize * shape[0] * width <= workspace.largest_result:
            self._array = self._xp.zeros(shape, dtype)
        else:
            with tempfile.TemporaryFile(dir=folder) as file:
                for _ in range(shape[0]):  # a hole in a mapped file would be a crash once the disk is full
                    file.write(bytes(dtype.itemsize * width))
                file.flush()
                self._array = np.memmap(file, dtype, shape=shape)

    def result(self) -> Array:
        return self._array.astype(self._dtype, copy=False)

    def add(self, expert: int, tokens: np.ndarray, first_column: int, values: Array) -> None:
        columns = self._array[:, first_column : first_column + values.shape[1]]
        values *= self._xp.asarray(self._mixing[expert, tokens, None])
        values, rows = values[:, : columns.shape[1]], self._rows[tokens]
        if len(self._mixing) == 1:  # nothing else is added to these
            values = values.astype(self._dtype, copy=False)
            columns[rows] = to_host(values) if isinstance(columns, np.ndarray) else values
            return
        step = max(1, CACHED_WEIGHTS // max(1, values.shape[1]) if self._xp is np else len(rows))
        rows = self._xp.asarray(rows)
        for first in range(0, len(rows), step):
            columns[rows[first : first + step]] += values[first : first + step]


@dataclasses.dataclass
class _Flow:
    """Tokens on their way through one expert's projections."""

    expert: int
    tokens: np.ndarray
    rows: Array


class _Share(NamedTuple):
    """Some columns of one expert's result."""

    total: _Total
    expert: int
    tokens: np.ndarray
    first_column: int
    values: Array


class SiteFitter:
    """Fits one site. Each projection is fitted to, and judged on, what the quantized ones before it really give it."""

    def __init__(
        self, replacement: Replacement, tokens: Tokens, method: Method, workspace: Workspace, folder: Path
    ) -> None:
        self._replacement, self._tokens, self._method, self._workspace = replacement, tokens, method, workspace
        self._xp = xp = workspace.xp
        padding = replacement.projections[0].shape[1] - tokens.x.shape[1]
        self._x = tokens.x
        if padding:
            self._x = xp.pad(self._x, ((0, 0), (0, padding)))
        self._mixing = np.ascontiguousarray(tokens.mixing.T)  # [E, T]
        given_as = FLOAT16 if tokens.takes_float16 and xp is not np else FLOAT32  # the host narrows slowly
        self._quantized = _Total(tokens.quantized, self._mixing, replacement.width, given_as, workspace, folder)
        self._exact = _Total(tokens.exact, self._mixing, replacement.width, FLOAT32, workspace, folder)
        self._wins = np.ones((len(replacement.projections), replacement.experts), bool)  # over plain search
        can_learn = replacement.projections[0].scheme.codec.can_be_calibrated and not replacement.keeps_codes
        self._learns = method.name != "rtn" and can_learn and tokens.fitted.any()
        # Kept codes are rounded again only to measure how sensitive their site is.
        self._is_exact = replacement.keeps_codes and not tokens.exact.any()

        weights = tokens.mixing[tokens.fitted]
        self._typical_weight = float(np.abs(weights).sum() / max(1, np.count_nonzero(weights))) ** 0.5
        # A sample of the layer's tokens makes up for those that an expert has not seen.
        self._sample = self._judges = np.zeros(0, int)
        self._prior: Array | None = None
        if self._learns and replacement.experts > 1:
            random = np.random.default_rng(0)
            self._sample = random.permutation(np.flatnonzero(tokens.fitted))[:_PRIOR_TOKENS]
            self._judges = random.permutation(np.flatnonzero(tokens.held_out))[:_PRIOR_JUDGES]
            with threadpool_limits(thread_count(), "blas"):
                self._prior = self._layer_hessian()

    @np.errstate(all="ignore")
    def _layer_hessian(self) -> Array:
        tokens, total = np.flatnonzero(self._tokens.fitted), np.float32(0)
        weight = self._typical_weight * (_PRIOR_TOKENS / len(tokens)) ** 0.5
        for some in np.array_split(tokens, -(-len(tokens) // 4096)):
            rows = fitting.weighted(self._x[self._xp.asarray(some)], self._xp.full(len(some), weight, np.float32))
            total = rows.T @ rows + total
        return total

    def run(self, sink: CodeSink | None = None, advance: Callable[[int], None] = lambda _: None) -> Outcome:
        """Fits every expert. It rounds only if a `sink` wants the codes, or a token the quantized result."""
        loads = np.count_nonzero(self._mixing, axis=1) + len(self._sample) + len(self._judges)
        groups, threads = self._workspace.share_out(self._replacement, len(self._x), loads.tolist())
        if threads == 1:
            with threadpool_limits(thread_count(), "blas"):
                return self._gather(groups, (self._group(group, sink) for group in groups), advance)

        @np.errstate(all="ignore")
        def work(group: range) -> list[_Share]:
            with self._workspace.active():
                return list(self._group(group, sink))

        pool = ThreadPoolExecutor(threads)
        try:
            with threadpool_limits(thread_count() // threads, "blas"):
                return self._gather(groups, pool.map(work, groups), advance)
        finally:
            pool.shutdown(cancel_futures=True)

    @np.errstate(all="ignore")  # a candidate that overflows loses on the held-out tokens
    def _gather(
        self, groups: Sequence[range], results: Iterable[Iterable[_Share]], advance: Callable[[int], None]
    ) -> Outcome:
        """Adds the results up in the experts' order, so that every run gives the same sums."""
        for group, shares in zip(groups, results, strict=True):
            for share in shares:
                share.total.add(share.expert, share.tokens, share.first_column, share.values)
            advance(len(group))
        return Outcome(self._quantized.result(), to_host(self._exact.result()), int(self._wins.sum()))

    def _flow(self, expert: int, wanted: np.ndarray, with_samples: bool = False) -> _Flow:
        """Gathers an expert's tokens: the layer's sample, the fitted tokens, the others, and the layer's judges."""
        routed = wanted & (self._mixing[expert] != 0)
        parts = [np.flatnonzero(routed & self._tokens.fitted), np.flatnonzero(routed & ~self._tokens.fitted)]
        if with_samples:
            parts = [self._sample, *parts, self._judges]
        tokens = np.concatenate(parts)
        return _Flow(expert, tokens, self._as_taken(self._x[self._xp.asarray(tokens)], tokens))

    def _as_taken(self, rows: Array, tokens: np.ndarray) -> Array:
        """Rounds, in place, the rows of the tokens that ask for it."""
        if self._tokens.input_blocks is None:
            return rows
        blocks = self._tokens.input_blocks[tokens]
        for block in set(blocks.tolist()) - {0}:
            chosen = self._xp.asarray(np.flatnonzero(blocks == block))
            rows[chosen] = rounded_to_int8(rows[chosen], block)
        return rows

    def _group(self, experts: range, sink: CodeSink | None) -> Iterator[_Share]:
        tokens, inner = self._tokens, range(len(self._replacement.projections) - 1)
        wanted = tokens.fitted | tokens.held_out | tokens.quantized
        flows, exact = [], []
        if sink is not None or tokens.quantized.any():
            flows = [self._flow(expert, wanted, with_samples=True) for expert in experts]
        if tokens.exact.any():
            exact = [self._flow(expert, tokens.exact) for expert in experts]
        for which in inner:
            statistics = self._statistics(flows, which)
            by_piece = [products for _, products in self._project(experts, which, flows, exact, statistics, sink)]
            for flow, products in zip([*flows, *exact], zip(*by_piece, strict=True), strict=True):
                flow.rows = self._as_taken(self._activate(products), flow.tokens)
            del by_piece
        statistics = self._statistics(flows, len(inner))
        flows = list(map(self._only_wanted, flows))
        totals = [self._quantized] * len(flows) + [self._exact] * len(exact)
        for piece, results in self._project(experts, len(inner), flows, exact, statistics, sink):
            for total, flow, values in zip(totals, [*flows, *exact], results, strict=True):
                yield _Share(total, flow.expert, flow.tokens, piece.start, values)

    def _project(
        self,
        experts: range,
        which: int,
        flows: Sequence[_Flow],
        exact: Sequence[_Flow],
        statistics: fitting.Statistics | None,
        sink: CodeSink | None,
    ) -> Iterator[tuple[range, list[Array]]]:
        """Yields what each piece of rows makes of the `flows` once it is rounded, and of the `exact` ones as it is."""
        projection = self._replacement.projections[which]
        biases = {expert: read_bias(projection, expert, self._xp) for expert in experts}
        for piece in pieces(projection):
            weights = self._workspace.read_matrices(projection, experts, piece)
            decoded = weights
            if flows and self._is_exact:
                self._wins[which, experts] = False
            elif flows:
                pack, decoded, wins = self._round(weights, which, statistics)
                self._wins[which, experts] &= wins
                if sink is not None:
                    sink(which, experts.start, piece.start, pack())
            matrices = [*decoded[: len(flows)], *weights[: len(exact)]]
            products = []
            for flow, matrix in zip([*flows, *exact], matrices, strict=True):
                products.append(flow.rows @ matrix)
                if biases[flow.expert] is not None:
                    products[-1] += biases[flow.expert][piece.start : piece.stop]
            yield piece, products

    def _only_wanted(self, flow: _Flow) -> _Flow:
        own = slice(len(self._sample), len(flow.tokens) - len(self._judges))
        tokens, rows = flow.tokens[own], flow.rows[own]
        kept = np.flatnonzero(self._tokens.quantized[tokens])
        if len(kept) == len(tokens):
            return _Flow(flow.expert, tokens, rows)
        return _Flow(flow.expert, tokens[kept], rows[self._xp.asarray(kept)])

    def _activate(self, products: Sequence[Array]) -> Array:
        product = products[0]
        if len(products) > 1:
            product = np.concatenate(products, axis=1)
        step = max(1, CACHED_WEIGHTS // 2 // product.shape[1])
        if self._xp is not np or len(product) <= step:
            return self._replacement.activate(product)
        return np.concatenate([self._replacement.activate(product[n : n + step]) for n in range(0, len(product), step)])

    def _statistics(self, flows: Sequence[_Flow], which: int) -> fitting.Statistics | None:
        """Collects each expert's Hessian and held-out rows.

        A token counts by its routing weight. Its error does by the square, but then too few tokens would decide.
        """
        if not self._learns or not flows:
            return None
        xp, tokens, sampled = self._xp, self._tokens, len(self._sample)
        columns = flows[0].rows.shape[1]
        hessians, counts, judges = xp.empty((len(flows), columns, columns), np.float32), [], []
        for member, flow in enumerate(flows):
            own = np.arange(sampled, len(flow.tokens) - len(self._judges))
            weights = np.sqrt(np.abs(self._mixing[flow.expert, flow.tokens]))
            weights[:sampled] = self._typical_weight * (_PRIOR_TOKENS / max(1, sampled)) ** 0.5
            weights[sampled + len(own) :] = self._typical_weight * 0.5**0.5
            fitted = slice(0, sampled + np.count_nonzero(tokens.fitted[flow.tokens[own]]))
            if which == 0:  # the prior holds the sample
                fitted = slice(sampled, fitted.stop)
            rows = fitting.weighted(flow.rows, xp.asarray(weights))
            hessians[member] = rows[fitted].T @ rows[fitted]
            counts.append(int(fitted.stop))
            held_out = own[tokens.held_out[flow.tokens[own]]]
            spread = held_out[:: max(1, -(-len(held_out) // _JUDGES))]
            chosen = np.concatenate([spread, np.arange(sampled + len(own), len(flow.tokens))])
            judges.append(rows[xp.asarray(chosen)])
        if which == 0 and self._prior is not None:
            hessians += self._prior
        scheme = self._replacement.projections[which].scheme
        return fitting.learn(hessians, counts, judges, scheme if self._method.name == "gptq" else None)

    def _round(
        self, weights: Array, which: int, statistics: fitting.Statistics | None
    ) -> tuple[Callable[[], Packed], Array, np.ndarray]:
        """Returns what packs the codes, the weights that they stand for, and which matrices beat plain search."""
        _, _, shape, scheme = self._replacement.projections[which]
        if not scheme.codec.can_be_calibrated:  # its square blocks are the encoder's alone
            packed = NumpyEncoder().quantize([[matrix.T] for matrix in to_host(weights)], shape, scheme)
            decoded = self._xp.asarray(decode(packed, shape, scheme)).swapaxes(1, 2)
            return lambda: packed, decoded, np.zeros(len(weights), bool)
        if statistics is None:
            fitted = fitting.plain_rounding(weights, scheme)
        else:
            fitted = fitting.best_rounding(weights, scheme, statistics, self._method.tuning_rounds)
        return functools.partial(fitted.rounded.packed, scheme), fitted.decoded, fitted.beats_plain_search
