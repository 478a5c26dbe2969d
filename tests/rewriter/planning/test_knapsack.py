import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnx_qmoe.planning.choices import Choice
from onnx_qmoe.planning.knapsack import at_the_knee, error_of, least_bytes, within

CHOICES = st.builds(Choice, st.none(), st.integers(1, 500), st.floats(0, 10), st.just(0.0))
OPTIONS = st.lists(st.lists(CHOICES, min_size=1, max_size=4), min_size=1, max_size=4).map(lambda x: dict(enumerate(x)))
SENSITIVITY = {0: 1.0, 1: 30.0, 2: 0.2, 3: 4.0}


def size(chosen):
    return sum(choice.nbytes for choice in chosen.values())


@given(OPTIONS, st.integers(0, 1500))
def test_no_other_choice_that_fits_is_better(options, spare):
    limit = least_bytes(options) + spare
    every = [dict(enumerate(each)) for each in itertools.product(*options.values())]
    least = min(error_of(each, SENSITIVITY) for each in every if size(each) <= limit)
    chosen = within(options, SENSITIVITY, limit)
    assert size(chosen) <= limit and error_of(chosen, SENSITIVITY) == pytest.approx(least)


@given(OPTIONS, st.lists(st.integers(0, 15 * 10**9), min_size=2, max_size=2))
def test_more_bytes_never_give_more_error_in_a_large_model(options, spares):
    options = {site: [one._replace(nbytes=one.nbytes * 9_999_991) for one in each] for site, each in options.items()}
    limits = [least_bytes(options) + spare for spare in sorted(spares)]
    smaller, larger = (within(options, SENSITIVITY, limit) for limit in limits)
    assert size(smaller) <= limits[0] and size(larger) <= limits[1]
    assert error_of(larger, SENSITIVITY) <= error_of(smaller, SENSITIVITY) * (1 + 1e-12)


def test_the_knee_takes_cheap_steps_everywhere_and_dear_ones_only_for_a_sensitive_site():
    bits_and_errors = {4: 1.0, 4.25: 0.6, 8: 0.004}
    options = {
        site: [Choice(bits, int(100 * bits), error, 0) for bits, error in bits_and_errors.items()] for site in range(20)
    }
    sensitivity = dict.fromkeys(options, 1.0) | {3: 20.0}
    chosen = at_the_knee(options, sensitivity, weights=800 * len(options))
    assert {site: choice.precision for site, choice in chosen.items()} == dict.fromkeys(options, 4.25) | {3: 8}
    assert at_the_knee(options, {site: each * 1e-6 for site, each in sensitivity.items()}, 800 * len(options)) == chosen
