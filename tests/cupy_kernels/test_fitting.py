import dataclasses

import numpy as np
import pytest
from kernel_cases import SCHEMES, gaussian

from onnx_qmoe.cupy_kernels import fitting
from onnx_qmoe.cupy_kernels.arrays import FLOAT32, to_host
from onnx_qmoe.cupy_kernels.cpu.encoder import NumpyEncoder
from onnx_qmoe.cupy_kernels.feedback import factorize, round_with_feedback
from onnx_qmoe.cupy_kernels.grids.minifloat import E2M1_VALUES
from onnx_qmoe.cupy_kernels.layout import decode
from onnx_qmoe.cupy_kernels.rounding import fit_scales
from onnx_qmoe.cupy_kernels.scheme import Scheme
from onnx_qmoe.cupy_kernels.tuning import tune

FITTED = [name for name, scheme in SCHEMES.items() if scheme.codec.can_be_calibrated]


@pytest.fixture(params=["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def xp(request):
    return __import__(request.param)


def correlated(tokens, columns, seed=0):
    basis = np.random.default_rng(0).standard_normal((16, columns))
    random = np.random.default_rng(seed)
    return (random.standard_normal((tokens, 16)) @ basis + random.standard_normal((tokens, columns))).astype(np.float32)


def statistics_of(xp, x, scheme, count=1):
    rows = fitting.weighted(xp.asarray(x), xp.ones(len(x), np.float32))
    return fitting.learn(xp.stack([rows.T @ rows] * count), [len(x)] * count, [rows[:200]] * count, scheme)


@pytest.mark.parametrize(
    ("scheme", "steps"),
    [
        (Scheme(scale_type=FLOAT32), np.arange(-8, 8)),
        (Scheme(block=None, scale_type=FLOAT32), np.arange(-8, 8)),
        (Scheme("nvfp4", block=16), E2M1_VALUES),
    ],
)
def test_feedback_equals_gptq_as_published(xp, scheme, steps):
    x = correlated(400, 160) * np.linspace(30, 1, 160) ** 2
    weights, hessian = gaussian((160, 12))[None], x.T @ x
    feedback = factorize(xp.asarray(hessian[None], np.float32), scheme)
    rounded = round_with_feedback(xp.asarray(weights), feedback, scheme)
    got, order = to_host(rounded.steps)[0], to_host(feedback.order)[0, ::-1]

    energy = np.diag(hessian)[order].reshape(-1, scheme.block or 160)
    assert (np.diff(energy) < 0).all() and (np.diff(energy.sum(axis=1)) < 0).all()
    upper = np.linalg.cholesky(np.linalg.inv(hessian[np.ix_(order, order)])).T
    left = weights[0][order].astype(np.float64)
    scales = to_host(rounded.scaling.scales)[0].repeat(scheme.block or 160, axis=0)[order]
    for column in range(160):
        nearest = steps[np.abs((left[column] / scales[column])[:, None] - steps).argmin(axis=1)]
        assert (nearest == got[order[column]]).all()
        error = left[column] - nearest * scales[column]
        left[column:] -= np.outer(upper[column, column:] / upper[column, column], error)
    np.testing.assert_allclose(to_host(feedback.costs)[0, ::-1], np.diag(upper) ** -2, rtol=1e-3)


@pytest.mark.parametrize("name", FITTED)
def test_each_round_of_tuning_lowers_the_error(xp, name):
    scheme, weights, losses = SCHEMES[name], gaussian((256, 64))[None], []
    statistics = statistics_of(xp, correlated(600, 256), scheme)
    with np.errstate(all="ignore"):
        rounded = round_with_feedback(xp.asarray(weights), statistics.feedback, scheme)
        for _ in range(3):
            errors = (to_host(rounded.weights()) - weights)[0].astype(np.float64)
            losses.append((errors * (to_host(statistics.hessians)[0] @ errors)).sum(axis=0))
            tune(xp.asarray(weights), rounded, statistics.hessians, scheme, rounds=1)
    assert (np.diff(losses, axis=0) <= 1e-4 * losses[0]).all() and losses[-1].sum() < 0.995 * losses[0].sum()


@pytest.mark.parametrize("name", FITTED)
def test_the_bytes_hold_the_weights_that_were_judged(xp, name):
    scheme, x = SCHEMES[name], correlated(600, 256)
    weights = np.stack([gaussian((256, 64)), gaussian((256, 64))[::-1] * 3])
    weights[0, :, 5] = 0
    with np.errstate(all="ignore"):
        fitted = fitting.best_rounding(xp.asarray(weights), scheme, statistics_of(xp, x, scheme, 2), tuning_rounds=1)
        plain = fitting.plain_rounding(xp.asarray(weights), scheme)
    decoded = decode(fitted.rounded.packed(scheme), (64, 256), scheme).swapaxes(1, 2)
    np.testing.assert_allclose(decoded, to_host(fitted.decoded), rtol=1e-6)
    fresh = correlated(200, 256, seed=1)
    ours, usual = (np.linalg.norm(fresh @ (each - weights)) for each in (decoded, to_host(plain.decoded)))
    assert fitted.beats_plain_search.all() and ours < 0.6 * usual


@pytest.mark.parametrize("name", FITTED)
def test_where_nothing_is_gained_the_encoders_bytes_are_kept(name):
    scheme, weights = SCHEMES[name], gaussian((64, 256))
    statistics = fitting.learn(np.eye(256, dtype=np.float32)[None], [256], [np.ones((1, 256), np.float32)], scheme)
    with np.errstate(all="ignore"):
        fitted = fitting.best_rounding(weights.T[None].copy(), scheme, statistics)
    assert not fitted.beats_plain_search.any()
    expected = NumpyEncoder().quantize([[weights]], weights.shape, scheme).arrays()
    got = fitted.rounded.packed(scheme).arrays()
    assert {key: each.tobytes() for key, each in got.items()} == {key: each.tobytes() for key, each in expected.items()}


def test_an_attention_sink_does_not_spoil_the_other_tokens(xp):
    x, weights, scheme = correlated(2000, 128), gaussian((128, 64))[None], Scheme(scale_type=FLOAT32)
    with_sinks = x.copy()
    with_sinks[300::100, :3] *= 1e5
    errors = []
    for inputs in (x, with_sinks):
        decoded = to_host(fitting.best_rounding(xp.asarray(weights), scheme, statistics_of(xp, inputs, scheme)).decoded)
        errors.append([np.linalg.norm(rows @ (decoded - weights)) for rows in (x, with_sinks[300::100])])
    assert errors[1][0] < 1.15 * errors[0][0] and errors[1][1] < 0.75 * errors[0][1]


@pytest.mark.parametrize("value", [0, np.inf, 1e18])
def test_inputs_that_teach_nothing_give_sound_weights(xp, value):
    weights = gaussian((64, 32))[None]
    with np.errstate(all="ignore"):
        statistics = statistics_of(xp, np.full((40, 64), value, np.float32), Scheme())
        decoded = to_host(fitting.best_rounding(xp.asarray(weights), Scheme(), statistics, 1).decoded)
    assert np.linalg.norm(decoded - weights) < 0.17 * np.linalg.norm(weights)


@pytest.mark.gpu
@pytest.mark.parametrize("name", FITTED)
def test_the_feedback_kernel_agrees_with_its_reference(name):
    import cupy

    scheme, x = dataclasses.replace(SCHEMES[name], layout="raw"), correlated(600, 512)
    weights = np.stack([gaussian((512, 300)) * size for size in (1, 2, 3)])
    feedback = statistics_of(np, x, scheme, 3).feedback
    expected = round_with_feedback(weights, feedback, scheme).steps
    got = round_with_feedback(cupy.asarray(weights), type(feedback)(*map(cupy.asarray, feedback)), scheme).steps
    assert (got.get() == expected).all(axis=1).mean() > 0.8  # one flipped tie changes the rest of its row


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in FITTED if SCHEMES[name].codec.is_integer])
def test_the_search_kernel_agrees_with_its_reference(name):
    import cupy

    weights = np.stack([gaussian((512, 300)) * size for size in (1e-3, 1, 30)])
    weights[0, :, 5], weights[1, 7, 7] = 0, np.inf
    importance = np.random.default_rng(0).lognormal(size=(3, 512)).astype(np.float32)
    with np.errstate(all="ignore"):
        expected = fit_scales(weights, SCHEMES[name], importance)
    got = fit_scales(cupy.asarray(weights), SCHEMES[name], cupy.asarray(importance))
    is_same = np.isclose(got.scales.get(), expected.scales, rtol=1e-5, atol=0, equal_nan=True)
    if expected.zeros is not None:
        is_same &= got.zeros.get() == expected.zeros
    assert is_same.mean() > 0.98 and not got.scales[0, :, 5].any() and np.isnan(got.scales[1, 0, 7].item())


@pytest.mark.gpu
@pytest.mark.parametrize("columns", [32, 64, 224])
def test_the_factor_kernel_agrees_with_its_reference(columns):
    import cupy

    hessians = np.stack([x.T @ x / 600 + np.eye(columns) for x in (correlated(600, columns, n) for n in range(3))])
    expected, got = (factorize(xp.asarray(hessians, np.float32), Scheme()) for xp in (np, cupy))
    assert np.allclose(np.triu(got.shares.get()), np.triu(expected.shares), atol=1e-3)
    assert np.allclose(got.costs.get(), expected.costs, rtol=1e-3)
