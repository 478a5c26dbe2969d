"""Judges decoded weights against the originals by what their format should cost, and names the likely fault."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from onnx_qmoe.cupy_kernels.cpu.decoder import row_sums
from onnx_qmoe.cupy_kernels.cpu.encoder import plainly_rounded
from onnx_qmoe.cupy_kernels.layout import decode
from onnx_qmoe.cupy_kernels.scheme import Scheme
from onnx_qmoe.io.arrays import read_weight
from onnx_qmoe.ops.site import QuantizedNode, Site, StoredProjection
from onnx_qmoe.ops.stored_codes import global_scale, source_coding
from onnx_qmoe.rules.graph.views import Weight
from onnx_qmoe.rules.moe.layer import Linear
from onnx_qmoe.text import plural

HEADROOM = 1.75  # over plain rounding
HEADROOM_WITH_FEEDBACK = 2.5  # GPTQ trades weight error for output error
_ROW_HEADROOM = 2  # times that, for one row
_ROUNDING = 5e-3  # of a bfloat16 scale or bias
_E4M3_ERROR = 0.036  # of a rounded scale, at most in the mean
_NEGLIGIBLE_ROW = 1e-4  # of the mean row's squares
_SAMPLED_EXPERTS, _SAMPLED_ROWS = 4, 16
_WEIGHTS_AT_ONCE = 1 << 22
_EXPLAINED = 3  # faulty experts a site that get a diagnosis
_DIAGNOSED_ROWS = 1024  # a fault of the whole matrix shows in its first rows


class Cost(NamedTuple):
    """What plain rounding does to some weights."""

    error: float  # relative
    rows: np.ndarray | float  # the same for each row
    gain_spread: float = 0.0  # how far chance moves the gain: far, where one weight outweighs the rest


class WeightCheck(NamedTuple):
    errors: list[float]  # of each expert
    expected: float
    faults: list[tuple[int, str]]  # of the first few faulty experts


def _error(sums: np.ndarray) -> np.ndarray:
    """Computes the relative error from sums whose last axis is that of `row_sums`."""
    energy, lost = sums[..., 0], sums[..., 1]
    return np.sqrt(np.where(lost == 0, 0, lost / energy))


def _is_sound(sums: np.ndarray, cost: Cost, headroom: float) -> np.ndarray:
    """Says for each matrix whether it is close enough to its original, and as large."""
    total = sums.sum(axis=-2)
    shift = np.where(total[..., 0] > 0, total[..., 2] / total[..., 0], 0)
    # A least-squares scale shrinks the weights by error^2; other methods by less.
    slack = 0.015 + (cost.error * headroom / HEADROOM) ** 2 + 3 * cost.gain_spread
    is_as_large = (-(cost.error**2) - slack <= shift) & (shift <= slack)
    return is_as_large & (_error(total) <= headroom * cost.error + _ROUNDING)


def _damaged_rows(sums: np.ndarray, cost: Cost, headroom: float) -> np.ndarray:
    energy, lost, overlap = np.moveaxis(sums, -1, 0)
    floor = _NEGLIGIBLE_ROW * energy.mean(axis=-1, keepdims=True)
    is_close = lost <= (_ROW_HEADROOM * headroom * cost.rows + _ROUNDING) ** 2 * energy + floor
    # With two bits, a row of zeros is hardly further off than a sound one, but it has lost its size.
    has_shrunk = (energy > floor) & (energy + overlap < (0.5 - np.square(cost.rows)) * energy)
    return ~is_close | has_shrunk


@np.errstate(all="ignore")
def check_weights(found: QuantizedNode, site: Site, sums: list[np.ndarray], headroom: float) -> WeightCheck:
    """Judges every matrix by the [E, N, 3] `sums` of each projection.

    A sample of rows gives the usual cost of rounding. A matrix that exceeds it is judged again, by its own cost.
    """
    squares, usual_costs = [], []
    suspects: dict[tuple[int, int, int], tuple[np.ndarray, Cost]] = {}
    for which, (stored, originals) in enumerate(zip(found.projections, found.originals(site), strict=True)):
        parts = len(originals[0])
        for part in range(parts):
            own = sums[which][:, stored.scheme.rows_of_part(part, parts, stored.shape[0])]
            usual = _usual_cost([each[part].matrix for each in originals], found, which)
            is_suspect = ~_is_sound(own, usual, headroom) | _damaged_rows(own, usual, headroom).any(axis=1)
            suspects |= {(int(expert), which, part): (own[expert], usual) for expert in np.flatnonzero(is_suspect)}
            squares.append(np.square(_error(own.sum(axis=1))))
            usual_costs.append(usual.error)
    faults: dict[int, str] = {}
    for place in sorted(suspects):
        if place[0] in faults or len(faults) >= _EXPLAINED:
            continue
        fault = _fault(found, site, place, *suspects[place], headroom)
        if fault is not None:
            faults[place[0]] = fault
    faults = dict(_bias_faults(found, site)) | faults
    others = ""
    if len(faults) >= _EXPLAINED:
        count = len({*faults, *(expert for expert, _, _ in suspects)})
        others = f" (up to {count} of {found.experts} experts are wrong)"
    listed = [(expert, faults[expert] + others) for expert in sorted(faults)[:_EXPLAINED]]
    return WeightCheck(np.sqrt(np.mean(squares, axis=0)).tolist(), float(np.median(usual_costs)), listed)


def _usual_cost(matrices: list[Weight], found: QuantizedNode, which: int) -> Cost:
    """Rounds the first rows of a few experts, and returns their median cost."""
    chosen = matrices[:: max(1, len(matrices) // _SAMPLED_EXPERTS)]
    sample = np.concatenate([read_weight(matrix.taken(0, slice(_SAMPLED_ROWS))) for matrix in chosen])
    sums = row_sums(plainly_rounded(sample, found.projections[which].scheme), sample)
    errors = _error(sums[sums[:, 0] > 0])
    if not len(errors):
        return Cost(0.0, 0.0)
    error = float(np.median(errors))
    return Cost(error, error)


def _own_cost(matrix: Weight, scheme: Scheme, chosen: np.ndarray, rows: int, usual: Cost) -> Cost:
    """Rounds the `chosen` rows of a matrix that is padded to `rows`, and returns their cost."""
    sums, spread = np.zeros((rows, 3)), 0.0
    step = max(1, _WEIGHTS_AT_ONCE // matrix.shape[1])
    if scheme.needs_whole_matrix:
        step = len(chosen)
    for some in np.split(chosen, range(step, len(chosen), step)):
        original = read_weight(matrix.taken(0, some))
        rounded = plainly_rounded(original, scheme)
        sums[some] = row_sums(rounded, original)
        spread += np.square(np.multiply(rounded - original, original, dtype=np.float64)).sum()
    total = sums.sum(axis=0)
    return Cost(float(_error(total)), np.fmax(_error(sums), usual.error), math.sqrt(spread) / (total[0] or 1))


def _is_cleared_by_a_sample(matrix: Weight, scheme: Scheme, sums: np.ndarray, usual: Cost, headroom: float) -> bool:
    """Whether rounding only the doubtful rows and a sample of the others shows the matrix to be sound."""
    every = np.arange(matrix.shape[0])
    doubtful = every[_damaged_rows(sums, usual, headroom)[: len(every)]]
    if scheme.needs_whole_matrix or len(doubtful) >= len(every) // 4:
        return False
    sampled = _own_cost(matrix, scheme, every[:: max(1, len(every) // _SAMPLED_ROWS // 2)], len(sums), usual)
    if not _is_sound(sums, sampled._replace(gain_spread=0), headroom):
        return False
    cost = usual
    if len(doubtful):
        cost = _own_cost(matrix, scheme, doubtful, len(sums), usual)
    return not _damaged_rows(sums, cost, headroom).any()


def _fault(
    found: QuantizedNode, site: Site, place: tuple[int, int, int], sums: np.ndarray, usual: Cost, headroom: float
) -> str | None:
    """Says what is wrong with a suspect matrix, or returns None if its own cost of rounding explains its error."""
    expert, which, part = place
    matrix, scheme = found.originals(site)[which][expert][part].matrix, found.projections[which].scheme
    if _is_cleared_by_a_sample(matrix, scheme, sums, usual, headroom):
        return None
    cost = _own_cost(matrix, scheme, np.arange(matrix.shape[0]), len(sums), usual)
    if scheme.codec.scales_whole_matrix and _differ_in_global_scale(found.originals(site)[which][expert]):
        cost = Cost(max(cost.error, _E4M3_ERROR), np.fmax(cost.rows, _E4M3_ERROR), _E4M3_ERROR / 2)
    role, total = found.roles()[which][part], sums.sum(axis=0)
    costs = f"where {found.precision} costs {cost.error:.1%}"
    if not _is_sound(sums, cost, headroom):
        error = float(_error(total))
        amount = f"is {error:.1%} off" if math.isfinite(error) else "is unusable"
        return f"its {role} matrix {amount}, {costs}: {_likely_cause(found, site, *place, 1 + total[2] / total[0])}"
    rows = np.flatnonzero(_damaged_rows(sums, cost, headroom))
    if not len(rows):
        return None
    amount = f"row {rows[0]} of its {role} matrix is {min(_error(sums[rows[0]]), 99):.0%} off, {costs}"
    return f"{amount}: the codes or scales of {plural(len(rows), 'row')} are damaged"


def _differ_in_global_scale(parts: Sequence[Linear]) -> bool:
    """Whether a quantized gate and up must have their blocks' scales rounded again, to share one."""
    return all(source_coding(each.matrix) for each in parts) and len({global_scale(each.matrix) for each in parts}) > 1


def _bias_faults(found: QuantizedNode, site: Site) -> Iterator[tuple[int, str]]:
    for stored, originals, roles in zip(found.projections, found.originals(site), found.roles(), strict=True):
        biases = stored.bias(range(found.experts))
        for expert, linears in enumerate(originals):
            for part, linear in enumerate(linears):
                if biases is None and linear.operand_bias is None:
                    continue
                got, wanted = np.zeros((2, stored.shape[0] // len(linears)))
                if biases is not None:
                    got[:] = biases[expert, stored.scheme.rows_of_part(part, len(linears), stored.shape[0])]
                if linear.bias is not None:
                    wanted[: linear.shape[0]] = read_weight(linear.bias)
                if not (np.abs(got - wanted) <= _ROUNDING * np.abs(wanted) + 1e-7).all():
                    yield expert, f"its {roles[part]} bias differs from the original's"


def first_rows(stored: StoredProjection, expert: int, parts: int) -> list[np.ndarray]:
    """Decodes the first rows of one expert's matrix, and splits them into its parts."""
    scheme, rows = stored.scheme, range(stored.shape[0])
    if scheme.can_be_cut:
        rows = rows[:_DIAGNOSED_ROWS]
    matrix = decode(stored.packed(range(expert, expert + 1), rows), (len(rows), stored.shape[1]), scheme)[0]
    return [matrix[scheme.rows_of_part(part, parts, len(rows))] for part in range(parts)]


@np.errstate(all="ignore")
def likeness(decoded: np.ndarray, original: np.ndarray) -> float:
    """Returns the squared cosine of two matrices, over the rows and columns that both have."""
    rows, columns = np.minimum(decoded.shape, original.shape)
    left, right = (each[:rows, :columns].astype(np.float64).ravel() for each in (decoded, original))
    return float(np.nan_to_num((left @ right) ** 2 / (left @ left) / (right @ right)))


def _resembles(decoded: np.ndarray, original: np.ndarray) -> bool:
    return likeness(decoded, original) > 0.6


def _likely_cause(found: QuantizedNode, site: Site, expert: int, which: int, part: int, gain: float) -> str:
    """Tries the usual faults on a matrix that does not fit its original."""
    stored, originals = found.projections[which], found.originals(site)[which]
    parts = len(originals[0])
    decoded = first_rows(stored, expert, parts)[part]

    def original(index: int) -> np.ndarray:
        return read_weight(originals[index][part].matrix.taken(0, slice(len(decoded))))

    wanted = original(expert)
    if not np.isfinite(decoded).all():
        return "its scales are NaN or infinite"
    if not decoded.any():
        return "it is all zeros"
    if _resembles(decoded, wanted):
        if abs(gain - 1) > 0.02:
            return f"it is scaled by {gain:.2f}"
        return "some of its codes or scales are damaged"
    for cause, reading in _other_readings(stored, expert, part, parts):
        if _resembles(reading, wanted):
            return cause
    if _resembles(np.abs(decoded) - np.abs(decoded).mean(), np.abs(wanted) - np.abs(wanted).mean()):
        return "its scales have lost their signs"
    for index in range(len(originals)):
        if _resembles(decoded, original(index)):
            return f"it holds the weights of expert {index}"
    return "these are not the original's weights, or not in the order that its attributes say"


def _other_readings(stored: StoredProjection, expert: int, part: int, parts: int) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the faults of order that a matrix may have, each with the rows that undoing it gives."""
    scheme, siblings = stored.scheme, first_rows(stored, expert, parts)
    decoded = siblings.pop(part)
    if siblings:
        yield "gate and up are swapped", siblings[0]
    if scheme.codec.packed_layout == "sm80" and not any(size % 64 for size in stored.shape):
        other, name = dataclasses.replace(scheme, layout="sm80"), "prepacked"
        if scheme.layout == "sm80":
            other, name = dataclasses.replace(scheme, layout="raw"), "raw"
        reading = first_rows(dataclasses.replace(stored, scheme=other), expert, parts)[part]
        yield f"the layout mark is wrong: the bytes are {name}", reading
    if scheme.bits == 4:
        swap = {"raw": 1, "sm80": 8}.get(scheme.layout, 0)  # the column that shares a byte with column 0
        yield "the nibbles of each byte are swapped", decoded[:, np.arange(decoded.shape[1]) ^ swap]
