"""The figures for one output of the two models, token by token."""

from __future__ import annotations

import numpy as np

from onnx_qmoe.numerics.measures import kl_divergence, log_softmax, token_errors
from onnx_qmoe.report.records import OutputCheck


def as_tokens(array: np.ndarray) -> np.ndarray:
    return np.atleast_1d(array).astype(np.float64).reshape(-1, (array.shape or (1,))[-1])


def compare(step: str, name: str, got: np.ndarray, expected: np.ndarray) -> OutputCheck:
    got, expected = as_tokens(got), as_tokens(expected)
    finite = np.isfinite(expected)
    non_finite = int((finite & ~np.isfinite(got)).sum())
    usable = finite & np.isfinite(got)
    logits = [np.where(usable, side, -1e30) for side in (got, expected)] if "logits" in name else None
    got, expected = np.where(usable, got, 0), np.where(usable, expected, 0)
    errors = token_errors(got, expected)
    dots, sizes = (got * expected).sum(axis=1), [np.square(side).sum(axis=1) for side in (got, expected)]
    cosines = np.where(sizes[0] * sizes[1] > 0, dots / np.sqrt(np.maximum(sizes[0] * sizes[1], 1e-300)), errors == 0)
    total = np.sqrt(sizes[0].sum() * sizes[1].sum())
    check = OutputCheck(
        step=step,
        name=name,
        tokens=len(errors),
        relative_error=float(np.linalg.norm(got - expected) / (np.sqrt(sizes[1].sum()) or 1)),
        median_token_error=float(np.median(errors)),
        worst_token_error=float(errors.max()),
        cosine=float(dots.sum() / total) if total else float(not errors.any()),
        worst_token_cosine=float(cosines.min()),
        largest_difference=float(np.abs(got - expected).max()),
        non_finite=non_finite,
    )
    if logits is not None:
        after, before = logits
        divergence = kl_divergence(log_softmax(before), after)
        check.kl, check.worst_token_kl = float(divergence.mean()), float(divergence.max())
        check.top1_agreement = float((after.argmax(axis=1) == before.argmax(axis=1)).mean())
    return check
