"""The change of variables has an inverse and a Jacobian, whatever its numbers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro import sample

from leapwatch._compat.jax import all_equations, enable_x64
from leapwatch._model.model import Model
from leapwatch._model.program import compile_quickly, feeding
from leapwatch._warmup.centring import fit_centring
from leapwatch._warmup.leapfrog import tuned_leapfrog
from leapwatch._warmup.metric import fit_linear
from leapwatch._warmup.probe import Probe
from leapwatch._warmup.state import LinearMap
from leapwatch._warmup.transform import Space, from_standard, to_standard
from leapwatch._warmup.wires import Wiring
from leapwatch._warmup.wiring import find_wiring
from tests.models import noise
from tests.models.small import bowl

SMALL = [f"small{i}" for i in range(4)]


def everything():
    scales = sample("scales", dist.HalfNormal(1).expand([2]))
    tau, step, spread = (sample(name, dist.HalfNormal(1)) for name in ("tau", "step", "spread"))
    outer = sample("outer", dist.StudentT(4, 0, tau).expand([2]))
    inner = sample("inner", dist.LogNormal(outer, scales))
    factor = scales[:, None] * jnp.array([[1, 0], [0.6, 0.8]])
    pairs = sample("pairs", dist.MultivariateNormal(outer, scale_tril=factor).expand([3]))
    weights = sample("weights", dist.Normal(0, tau).expand([3]))
    walk = sample("walk", dist.GaussianRandomWalk(step, 4))
    by_hand = spread * sample("z", dist.Normal().expand([3]))
    level = sample("level", dist.Normal(0, 3))
    means = [jnp.log(inner), pairs.ravel(), level + noise(0, 5, 3) @ weights, walk, by_hand]
    sample("y", dist.Normal(jnp.concatenate(means), 0.5), obs=noise(1, 20))
    for i in range(4):
        small = sample(f"small{i}", dist.Normal(outer[0], tau).expand([1 + i % 2]))
        sample(f"near{i}", dist.Normal(small, 0.5), obs=noise(i, len(small)))


@pytest.fixture(scope="module", autouse=True)
def _float64():
    with enable_x64(True):
        yield


@functools.cache
def probed():
    model = Model(everything, (), {})
    like = {site: np.empty(shape) for site, shape in model.survey.layout.shapes.items()}
    probe = Probe(Space(lambda z: -model.density(z), model, like, Wiring()), np.dtype(float), False)
    space = probe.space
    space.wiring = find_wiring(probe)
    jacobian = jax.jacfwd(lambda transform, y: space.to_model(transform, y)[0], 1)
    return probe, compile_quickly(jacobian)


def fitted(seed):
    probe, rng = probed()[0], np.random.default_rng(seed)
    size = probe.space.layout.size
    with np.errstate(all="ignore"):
        return fit_centring(probe, rng.normal(size=size) / 2, np.ones(size), rng)


def test_each_kind_of_effect_is_found():
    space = probed()[0].space
    kinds = {
        "outer": "coupled",
        "inner": "independent",
        "pairs": "correlated",
        "weights": "coupled",
        **dict.fromkeys(SMALL, "independent"),
    }
    assert set(SMALL) <= set(space.wiring.joined) <= {*SMALL, "inner"}
    assert {site: own.kind for site, own in space.wiring.effects.items()} == kinds
    assert "level" in space.layout.owners[space.wiring.effects["weights"].rivals]
    blocks = {
        (
            *set(space.layout.owners[b.columns]),
            *space.layout.owners[b.drivers[0]],
            b.centred,
            b.coupled,
        )
        for b in space.wiring.blocks
    }
    assert blocks == {("walk", "step", True, True), ("z", "spread", False, False)}


@settings(max_examples=15)
@given(st.integers(0, 2**32))
def test_the_inverse_and_the_log_jacobian_are_right(seed):
    (probe, jacobian), transform = probed(), fitted(seed)
    admitted, gaps = probe.admit(transform), []
    for y in np.random.default_rng(seed).normal(size=(2, probe.space.layout.size)):
        x = probe.to_model(admitted, y)
        back, _, volume = probe.from_model(admitted, x, x)
        np.testing.assert_allclose(back, y, atol=1e-8)
        gaps.append(np.linalg.slogdet(jacobian(admitted, y))[1] - volume)
    # Only a basis, whose volume is constant, is left out.
    constant = sum(np.linalg.slogdet(b.basis)[1] for b in transform.blocks if b.basis is not None)
    np.testing.assert_allclose(gaps, constant, atol=1e-8)


def test_every_product_of_the_map_asks_for_full_precision():
    space = probed()[0].space
    bare = Space(bowl, space.model, space.unflatten(np.zeros(space.layout.size)), space.wiring)
    leapfrog, at = (
        tuned_leapfrog(bare, space.identity().in_use(), False),
        np.zeros(space.layout.size),
    )
    program = jax.make_jaxpr(leapfrog)(0.1, at, (at, at, 0.0, at))
    needed = feeding(program.eqns, program.jaxpr.outvars)
    products = [e for e in all_equations(needed) if e.primitive.name == "dot_general"]
    assert len(products) > 8
    assert all("HIGHEST" in str(e.params["precision"]) for e in products)


def test_given_their_scales_normal_effects_become_standard_normal():
    probe, admitted = probed()[0], probed()[0].admit(fitted(0))
    y = noise(2, probe.space.layout.size)
    x = probe.to_model(admitted, y)
    slope = probe.from_model(admitted, x, probe.slope(x))[1]
    columns = probe.space.layout.columns(["pairs", "weights", "walk", "z", *SMALL])
    np.testing.assert_allclose(slope[columns], y[columns], atol=0.02)


@given(st.integers(0, 2**32), st.integers(2, 6))
def test_the_linear_map_has_an_inverse_and_whitens_a_normal_from_any_few_points(seed, size):
    rng = np.random.default_rng(seed)
    root = rng.normal(size=(size, size)) + 0.1 * np.eye(size)
    precision, x = root @ root.T + 1e-3 * np.eye(size), rng.normal(size=(4 * size, size))
    x -= x.mean(0)
    old = LinearMap(rng.normal(size=size), np.ones(size), np.zeros((size, size)), np.ones(size))
    transform = fit_linear(x, x @ precision, old, True)
    np.testing.assert_allclose(
        from_standard(transform, to_standard(transform, x, x)[0]), x, atol=1e-8
    )
    forward = from_standard(transform, np.eye(size)) - transform.shift
    values = np.linalg.eigvalsh(forward @ precision @ forward.T)
    assert 0.49 < values.min() <= values.max() < 2.01


@pytest.mark.parametrize(("size", "rank"), [(18, 18), (200, 32), (1200, 32)])
def test_a_map_of_many_directions_takes_those_in_use_in_turn_to_the_same_end(size, rank):
    rng, in_turn = np.random.default_rng(0), compile_quickly(from_standard)
    directions, v = np.linalg.qr(rng.normal(size=(size, rank)))[0].T, rng.normal(size=size)
    for count in range(rank + 1):
        is_used = np.arange(rank) < count
        stretch = np.exp(rng.normal(size=rank) * is_used)
        linear = LinearMap(np.zeros(size), np.ones(size), directions * is_used[:, None], stretch)
        np.testing.assert_allclose(in_turn(linear, v), from_standard(linear, v), atol=1e-12)


def whitened_walk(outcome):
    step, sd = (sample(name, dist.HalfNormal(1)) for name in ("step", "sd"))
    level = jnp.cumsum(step * sample("z", dist.Normal().expand([9])))
    sample("y", outcome(level, sd), obs=np.array([1.0, 3, 2, 6, 9, 4, 4, 0, 1]))


@pytest.mark.parametrize("is_normal", [True, False])
def test_the_conditional_map_has_its_jacobian_and_standardises_the_block_at_any_scale(is_normal):
    outcome = dist.Normal if is_normal else lambda level, sd: dist.Poisson(sd * jnp.exp(level))
    model = Model(whitened_walk, (outcome,), {})
    like = {site: np.empty(shape) for site, shape in model.survey.layout.shapes.items()}
    space = Space(lambda z: -model.density(z), model, like, Wiring())
    space.wiring = find_wiring(Probe(space, np.dtype(float), False))
    assert (space.wiring.latent.columns.tolist(), space.wiring.latent.is_normal) == (
        list(range(2, 11)),
        is_normal,
    )
    centring = space.with_conditional(space.identity().centring, np.zeros(11))

    def forward(y):
        x, volume = space.to_model(centring, y)
        return x, (x, volume)

    @compile_quickly
    def measure(y):
        jacobian, (x, volume) = jax.jacfwd(forward, has_aux=True)(y)
        curvature = jacobian.T @ jax.hessian(space.potential)(x) @ jacobian
        slope = jax.grad(space.potential)(x) @ jacobian
        return jacobian, volume, space.from_model(centring, x).value, slope, curvature

    for scales in ([0, 0], [-3, 1], [1, -3]):
        y = np.r_[scales, np.zeros(9)]
        jacobian, volume, back, slope, curvature = jax.device_get(measure(y))
        assert np.linalg.slogdet(jacobian)[1] == pytest.approx(volume)
        np.testing.assert_allclose(back, y, atol=1e-8)
        np.testing.assert_allclose(slope[2:], 0, atol=0.01)
        np.testing.assert_allclose(curvature[2:, 2:], np.eye(9), atol=1e-6)
