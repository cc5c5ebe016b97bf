"""What the benchmark's compiled programs compute, judged by their results and not by a clock."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro.contrib.control_flow import scan
from numpyro.infer import init_to_uniform

from leapwatch._benchmark.agreement import disagreement, probe_points
from leapwatch._benchmark.programs import Calls, Repeats
from leapwatch._benchmark.sites import site_names, terms_of
from leapwatch._benchmark.subject import from_density, from_model


def counted(calls):
    """The identity, whose passes leave a mark. The compiler is free to hoist or drop them."""

    def mark(name, x):
        return jax.pure_callback(lambda x: calls.append(name) or x, x, x)

    @jax.custom_vjp
    def identity(x):
        return mark("forward", x)

    identity.defvjp(lambda x: (mark("forward", x), None), lambda _, g: (mark("backward", g),))
    return identity


@pytest.mark.parametrize(("mode", "backward"), [("value", 0), ("reverse", 7)])
def test_every_repeat_evaluates_every_parameter(mode, backward):
    calls = []
    tap = counted(calls)
    loop = Repeats(
        lambda p: jnp.sum(tap(p["a"]) ** 2) + tap(p["b"]) ** 3, {"a": 1.0, "b": 2.0}, mode
    )
    loop.run(7)
    assert (calls.count("forward"), calls.count("backward")) == (14, 2 * backward)


@pytest.mark.parametrize("mode", ["value", "reverse", "forward"])
def test_repeats_leave_the_position_as_it_was_even_where_results_are_not_finite(mode):
    position = np.array([-1.0, 0.0, 4.0], np.float32)
    last, value, _ = Repeats(lambda x: jnp.sum(jnp.sqrt(x)), position, mode).run(5)
    assert np.isnan(value)
    np.testing.assert_array_equal(last, position)


def test_peak_memory_follows_the_scratch_space_and_leaves_out_the_data():
    data = jnp.arange(1e6)

    def density(x):
        window = jax.lax.dynamic_slice(data, (x.astype(int),), (2000,))
        return jnp.sum(jnp.sin(jnp.cumsum(window * x)))

    calls = Calls(density, 1.0, "reverse")
    assert 2000 * 4 <= calls.peak_bytes < data.nbytes


def subject_of(model):
    return from_model(model, (), {}, init_to_uniform, forward=False)


def test_a_site_is_charged_for_the_work_it_needs_and_no_other():
    calls = []
    tap = counted(calls)

    def model():
        scale = numpyro.sample("σ", dist.Exponential(1.0))
        shared = tap(scale)
        numpyro.sample("y", dist.Normal(0.0, shared), obs=1.0)
        numpyro.factor("penalty", -(shared**2))

    subject = subject_of(model)
    assert site_names(subject) == ("σ", "y", "penalty")
    for site, passes in [("σ", 0), ("y", 2), ("penalty", 2)]:
        loop = Repeats(terms_of(subject, {site}), subject.position, "reverse")
        calls.clear()
        loop.run(1)
        assert len(calls) == passes


def test_the_terms_of_a_scan_add_up_to_the_density():
    def model():
        def step(level, y):
            level = numpyro.sample("level", dist.Exponential(1 / level))
            numpyro.sample("y", dist.Normal(level, 1.0), obs=y)
            return level, None

        scan(step, jnp.ones(()), jnp.ones(3))

    subject = subject_of(model)
    assert site_names(subject) == ("level", "y")
    level, y = (jax.jit(terms_of(subject, {name}))(subject.position) for name in ("level", "y"))
    residuals = np.exp(subject.position["level"]) - 1
    assert y == pytest.approx(-0.5 * np.sum(residuals**2 + np.log(2 * np.pi)), rel=1e-5)
    np.testing.assert_allclose(level + y, jax.jit(subject.density)(subject.position), rtol=1e-5)


def test_an_enumerated_chain_has_one_row_for_each_site_that_the_user_wrote():
    def model():
        mean = numpyro.sample("mean", dist.Normal(0.0, 1.0))

        def step(state, y):
            moves = dist.Categorical(jnp.array([[0.9, 0.1], [0.2, 0.8]])[state])
            state = numpyro.sample("state", moves, infer={"enumerate": "parallel"})
            numpyro.sample("y", dist.Normal(mean * state, 1.0), obs=y)
            return state, None

        scan(step, 0, jnp.ones(3))

    subject = subject_of(model)
    assert site_names(subject) == ("mean", "state", "y")
    x = subject.position["mean"]
    _, gradient = Repeats(terms_of(subject, {"y"}), subject.position, "reverse").at(
        subject.position
    )
    # Without the chain's own term, each step is an even mixture of the two states.
    second = 1 / (1 + np.exp(0.5 * (1 - x) ** 2 - 0.5))
    assert gradient["mean"] == pytest.approx(3 * second * (1 - x), rel=1e-4)


@pytest.mark.parametrize("make", [list, np.array, jnp.array, "Series"])
def test_a_position_may_be_any_kind_of_array(make):
    make = pytest.importorskip("pandas").Series if make == "Series" else make
    subject = from_density(lambda p: p["x"] @ p["x"], (), {}, {"x": make([1, 2])})
    assert subject.position["x"].dtype.kind == "f"
    assert subject.position["x"].tolist() == [1, 2]


def results(gradient, values=(-40.0, -50.0), dtype=np.float32):
    return [(dtype(value), {"x": np.array(gradient, dtype)}) for value in values]


@given(st.lists(st.floats(-1e6, 1e6).filter(lambda x: abs(x) > 1e-6), min_size=1, max_size=5))
def test_rounding_agrees_and_one_percent_does_not(gradient):
    assert disagreement(results(gradient), results(gradient, dtype=np.float64)) is None
    assert "gradient['x']" in disagreement(results(gradient), results(np.multiply(gradient, 1.01)))


def test_a_constant_offset_a_jump_and_a_nan_are_told_apart():
    assert disagreement(results([1]), results([1], values=(-41, -51))) is None
    assert "gradient agrees" in disagreement(results([1]), results([1], values=(-41, -52)))
    assert "not finite" in disagreement(results([np.nan]), results([np.nan]))


def test_the_second_point_leaves_zero_and_keeps_signs():
    _, neighbour = probe_points(np.array([0.0, 1e-9, -3.0]))
    assert np.sign(neighbour).tolist() == [1, 1, -1]
