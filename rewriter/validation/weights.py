"""Decoded weights against the originals, judged by what their format should cost."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from onnx_qmoe.cupy_kernels.cpu.encoder import rounding_cost
from onnx_qmoe.cupy_kernels.scheme import Scheme
from onnx_qmoe.files.arrays import read_weight
from onnx_qmoe.numerics.reference import Affine
from onnx_qmoe.ops.site import QuantizedNode, Site, StoredProjection

_SAMPLED_ROWS = 32
HEADROOM = 1.75  # over plain rounding
HEADROOM_WITH_FEEDBACK = 2.5  # GPTQ trades weight error for output error
_ROUNDING = 5e-3  # of a bfloat16 scale or bias


class Fit(NamedTuple):
    error: float  # relative
    expected: float  # what plain rounding to the format costs on these weights
    gain: float  # 1 if the decoded weights are as large as the originals, along their direction
    headroom: float = HEADROOM

    @property
    def is_sound(self) -> bool:
        # A least-squares scale shrinks the weights by error^2; other methods by less.
        slack = 0.015 + (self.expected * self.headroom / HEADROOM) ** 2
        return (
            self.error <= self.headroom * self.expected + _ROUNDING
            and -(self.expected**2) - slack <= self.gain - 1 <= slack
        )


def _dot(left: np.ndarray, right: np.ndarray) -> float:
    return float(np.einsum("ij,ij->i", left, right).sum(dtype=np.float64))


def fit_of(decoded: np.ndarray, original: np.ndarray, scheme: Scheme, headroom: float = HEADROOM) -> Fit:
    """`decoded` may be padded."""
    rows, columns = original.shape
    with np.errstate(all="ignore"):
        unit = np.float32(1 / max(float(np.abs(original[:: max(1, rows // 8)]).max()), 1e-30))  # keeps squares in range
        if not 1e-9 < unit < 1e9:
            decoded, wanted = decoded * unit, original * unit
        else:
            wanted = original
        inner = decoded[:rows, :columns]
        energy, difference = _dot(wanted, wanted), inner - wanted
        stray = _dot(decoded[rows:], decoded[rows:]) + _dot(decoded[:rows, columns:], decoded[:rows, columns:])
        lost = _dot(difference, difference) + stray
        if not energy:
            return Fit(0.0 if lost == 0 else math.inf, 0.0, 1.0)
        error, gain = math.sqrt(lost / energy), 1 + _dot(difference, wanted) / energy
    fit = Fit(error, rounding_cost(original[:: max(1, rows // _SAMPLED_ROWS)], scheme), gain, headroom)
    return fit if fit.is_sound else fit._replace(expected=rounding_cost(original, scheme))


def decoded_parts(stored: StoredProjection, expert: int, parts: int) -> list[Affine]:
    matrix, bias = stored.affine(expert)
    cuts = (stored.scheme.rows_of_part(part, parts, len(matrix)) for part in range(parts))
    return [Affine(matrix[rows], None if bias is None else bias[rows]) for rows in cuts]


def bias_differs(decoded: Affine, original: Affine) -> bool:
    got, wanted = np.zeros((2, len(decoded.matrix)))
    got[:] = 0 if decoded.bias is None else decoded.bias
    wanted[: len(original.matrix)] = 0 if original.bias is None else original.bias
    return not (np.abs(got - wanted) <= _ROUNDING * np.abs(wanted) + 1e-7).all()


def _resembles(decoded: np.ndarray, original: np.ndarray) -> bool:
    decoded = decoded[: original.shape[0], : original.shape[1]]
    with np.errstate(all="ignore"):
        return (
            decoded.shape == original.shape
            and _dot(decoded, original) ** 2 > 0.6 * _dot(decoded, decoded) * _dot(original, original) > 0
        )


def likely_cause(found: QuantizedNode, site: Site, expert: int, which: int, part: int, fit: Fit) -> str:
    """Tries the usual faults on a matrix that does not fit."""
    stored, originals = found.projections[which], found.originals(site)[which]
    scheme, parts, wanted = stored.scheme, len(originals[0]), read_weight(originals[expert][part].matrix)
    siblings = [each.matrix for each in decoded_parts(stored, expert, parts)]
    decoded = siblings.pop(part)
    if not np.isfinite(decoded).all():
        return "its scales are NaN or infinite"
    if not decoded.any():
        return "it is all zeros"
    if _resembles(decoded, wanted):
        return (
            f"it is scaled by {fit.gain:.2f}" if abs(fit.gain - 1) > 0.02 else "some of its codes or scales are damaged"
        )
    guesses = {"gate and up are swapped": siblings[0]} if siblings else {}
    if scheme.grid == "int" and scheme.bits in (4, 8) and not any(size % 64 for size in stored.shape):
        other = dataclasses.replace(scheme, layout="raw" if scheme.layout == "sm80" else "sm80")
        mark = f"the layout mark is wrong: the bytes are {'prepacked' if other.layout == 'sm80' else 'raw'}"
        guesses[mark] = decoded_parts(dataclasses.replace(stored, scheme=other), expert, parts)[part].matrix
    if scheme.bits == 4:
        swap = {"raw": 1, "sm80": 8}.get(scheme.layout, 0)  # the column that shares a byte with column 0
        guesses["the nibbles of each byte are swapped"] = decoded[:, np.arange(decoded.shape[1]) ^ swap]
    for cause, guess in guesses.items():
        if _resembles(guess, wanted):
            return cause
    if _resembles(np.abs(decoded) - np.abs(decoded).mean(), np.abs(wanted) - np.abs(wanted).mean()):
        return "its scales have lost their signs"
    for index, linears in enumerate(originals):
        if _resembles(decoded, read_weight(linears[part].matrix)):
            return f"it holds the weights of expert {index}"
    return "these are not the original's weights, or not in the order that its attributes say"
