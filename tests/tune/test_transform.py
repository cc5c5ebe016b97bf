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
from leapwatch._warmup.kernel import tuned_potential
from leapwatch._warmup.metric import fit_linear
from leapwatch._warmup.probe import Probe
from leapwatch._warmup.transform import Space, from_standard, to_standard
from leapwatch._warmup.wiring import find_wiring
from tests.models import noise
from tests.models.small import bowl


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


@pytest.fixture(scope="module", autouse=True)
def _float64():
    with enable_x64(True):
        yield


@functools.cache
def probed():
    model = Model(everything, (), {})
    like = {site: np.empty(shape) for site, shape in model.survey.layout.shapes.items()}
    probe = Probe(Space(lambda z: -model.density(z), model, like, {}), np.dtype(float), False)
    space = probe.space
    space.wiring = find_wiring(probe)
    probe.prepare(space.identity())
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
    }
    assert space.wiring["effects"] == kinds
    assert "level" in space.layout.owners[space.wiring["rivals"]["weights"]]
    blocks = {
        (
            *set(space.layout.owners[b["columns"]]),
            *space.layout.owners[b["drivers"][0]],
            b["centred"],
            b["coupled"],
        )
        for b in space.wiring["blocks"]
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
    constant = sum(np.linalg.slogdet(b["basis"])[1] for b in transform["blocks"] if "basis" in b)
    np.testing.assert_allclose(gaps, constant, atol=1e-8)


def test_every_product_of_the_map_asks_for_full_precision():
    space = probed()[0].space
    bare = Space(bowl, space.model, space.unflatten(np.zeros(space.layout.size)), space.wiring)
    potential = tuned_potential(bare, space.identity())
    program = jax.make_jaxpr(jax.grad(potential))(np.zeros(space.layout.size))
    needed = feeding(program.eqns, program.jaxpr.outvars)
    products = [e for e in all_equations(needed) if e.primitive.name == "dot_general"]
    assert len(products) > 8
    assert all("HIGHEST" in str(e.params["precision"]) for e in products)


def test_given_their_scales_normal_effects_become_standard_normal():
    probe, admitted = probed()[0], probed()[0].admit(fitted(0))
    y = noise(2, probe.space.layout.size)
    x = probe.to_model(admitted, y)
    slope = probe.from_model(admitted, x, probe.slope(x))[1]
    columns = probe.space.layout.columns(["pairs", "weights", "walk", "z"])
    np.testing.assert_allclose(slope[columns], y[columns], atol=0.02)


@given(st.integers(0, 2**32), st.integers(2, 6))
def test_the_linear_map_has_an_inverse_and_whitens_a_normal_from_any_few_points(seed, size):
    rng = np.random.default_rng(seed)
    root = rng.normal(size=(size, size)) + 0.1 * np.eye(size)
    precision, x = root @ root.T + 1e-3 * np.eye(size), rng.normal(size=(4 * size, size))
    x -= x.mean(0)
    old = {"scale": np.ones(size), "directions": np.zeros((size, size)), "stretch": np.ones(size)}
    transform = fit_linear(x, x @ precision, old, True) | {"shift": rng.normal(size=size)}
    np.testing.assert_allclose(
        from_standard(transform, to_standard(transform, x, x)[0]), x, atol=1e-8
    )
    forward = from_standard(transform, np.eye(size)) - transform["shift"]
    values = np.linalg.eigvalsh(forward @ precision @ forward.T)
    assert 0.49 < values.min() <= values.max() < 2.01
