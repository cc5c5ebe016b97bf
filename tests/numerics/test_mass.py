"""The numerical tools, on normal distributions, whose mass is known."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leapwatch._numerics.curvature import hessian
from leapwatch._numerics.descent import descend
from leapwatch._numerics.laplace import least_log_mass, log_mass


def normal(seed, size):
    """Its potential and slope, its precision, and its log mass."""
    rng = np.random.default_rng(seed)
    root = (np.eye(size) + rng.normal(size=(size, size)) / 10) * 10 ** rng.uniform(-2, 2, size)
    precision = root.T @ root
    mass = (size * np.log(2 * np.pi) - np.linalg.slogdet(precision)[1]) / 2
    return lambda x: (x @ precision @ x / 2, precision @ x), precision, mass


@settings(max_examples=20)
@given(st.integers(0, 2**32), st.integers(1, 5))
def test_laplaces_estimate_is_exact_from_any_point_and_descent_finds_the_mode(seed, size):
    evaluate, _, mass = normal(seed, size)
    x, steps = np.ones(size), np.full(size, 0.01)
    potential, slope = evaluate(x)
    curvature = hessian(lambda x: evaluate(x)[1], x, steps)
    assert log_mass(potential, curvature, slope) == pytest.approx(mass, abs=1e-3)
    assert evaluate(descend(evaluate, x, steps, 200))[0] < 0.01


def test_the_bound_from_draws_lies_just_below_the_mass():
    _, precision, mass = normal(0, 4)
    x = np.random.default_rng(0).multivariate_normal(np.zeros(4), np.linalg.inv(precision), 20_000)
    slopes = x @ precision
    assert mass - 0.5 < least_log_mass(np.sum(x * slopes, axis=1) / 2, slopes) < mass


def test_a_flat_direction_has_no_bound_on_its_mass():
    assert log_mass(0.0, np.diag([1.0, 0.0])) == np.inf
