import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from leapwatch._inspection.differences import mismatch
from leapwatch._inspection.origin import find_origin

floats = st.floats(-3, 3, width=32)


def compare(value, slope, at):
    def function(x):
        return float(np.float32(value(float(x[0])))), np.array([slope(float(x[0]))], np.float32)

    position = np.array([at], np.float32)
    return mismatch(function, position, function(position)[1], np.ones(1))


@given(floats, floats, floats, st.floats(0, 1e7), st.floats(0.1, 300))
@example(0.0, 0.0, 0.0, 0.0, 221.0)
@example(1.0, -1.0, -1.0, 1e6, 201.0)
def test_a_true_slope_passes_despite_kinks_jumps_waves_and_rounding(at, kink, jump, offset, pace):
    def value(x):
        return offset + 3 * abs(x - kink) + 2 * (x > jump) + np.sin(pace * x)

    def slope(x):
        return 3 * np.sign(x - kink) + pace * np.cos(pace * x)

    assert compare(value, slope, at) is None


@given(floats, st.floats(-3, 0.9) | st.floats(1.1, 10))
def test_a_scaled_slope_is_convicted_with_its_factor(at, factor):
    found = compare(np.exp, lambda x: factor * np.exp(x), at)
    assert found.claimed / found.measured == pytest.approx(factor, abs=1e-3, rel=0.01)


def origin_of(function, index=()):
    return find_origin(function, np.array([1.0, -2.0, -3.0], np.float32), index)


def test_the_origin_is_not_an_earlier_nan_that_was_discarded():
    def function(x):
        unused = jnp.where(x > 0, jnp.sqrt(x), 0)
        return jnp.sum(unused + jnp.log(x + 2.5))

    origin = origin_of(function)
    assert (origin.function, origin.operands) == ("log", (-0.5,))


def test_the_origin_follows_its_own_element_through_a_shuffle():
    assert origin_of(lambda x: jnp.log(x)[np.array([2, 0, 1])], (0,)).operands == (-3,)


@pytest.mark.parametrize(("reverse", "operand"), [(False, -2), (True, -3)])
def test_the_origin_in_a_scan_is_the_step_at_which_the_carry_failed(reverse, operand):
    def function(x):
        def step(total, value):
            return jnp.tanh(total) + jnp.log(value), total

        _, before = jax.lax.scan(step, 0.0, jnp.append(x, 1.0), reverse=reverse)
        return before[0 if reverse else -1]

    assert origin_of(function).operands == (operand,)


def test_the_origin_is_found_in_the_branch_that_ran():
    def function(x):
        return jax.lax.cond(x[0] > 0, lambda: jnp.exp(100 * x[0]), lambda: jnp.log(x[1]))

    origin = origin_of(function)
    assert origin.function == "exp"
    assert origin.is_overflow
