"""The change of variables keeps the posterior, and is found from draws and gradients alone."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree
from numpyro import sample
from numpyro.infer import NUTS
from numpyro.infer.util import potential_energy

from leapwatch._backends.numpyro.centring import Centring, Offset, Parent, to_model, to_sampler
from leapwatch._backends.numpyro.tuned import TunedNUTS
from leapwatch._compat.jax import enable_x64
from leapwatch._compat.numpyro import potential_of
from leapwatch._model.model import Model
from leapwatch._tune import mass
from leapwatch._tune.centring import propose
from leapwatch._tune.draws import Draws
from leapwatch._tune.offsets import find_offsets
from leapwatch._tune.original import Original
from tests.models.diagnose import neal, schools
from tests.models.small import KEY


def awkward():
    """The child comes before its parents, one is a simplex, and a bound is itself sampled."""
    z = sample("z", dist.Normal().expand([3, 2]))
    scales = sample("échelle", dist.HalfNormal(1).expand([2]))
    shares = sample("shares", dist.Dirichlet(np.ones(4)))
    top = sample("top", dist.Uniform(0, scales[0]))
    sample("y", dist.Normal(z * scales + top, shares[:2]), obs=np.ones((3, 2)))


WIRINGS = {
    schools: [("theta", Parent("tau", 0, (1,)), Parent("mu", 0, (1,)))],
    neal: [("x", Parent("v", 0, (1,)), None), ("v", Parent("x", 3, ()), None)],
    awkward: [
        ("z", Parent("échelle", None, (1, 2)), Parent("top", 0, (1, 1))),
        ("échelle", Parent("shares", 2, (1,)), Parent("top", 0, (1,))),
        ("z", Parent("shares", None, (3, 1)), None),
    ],
}


def random_centrings(model, rng):
    shapes = Model(model, (), {}).survey.layout.shapes
    centrings = [
        Centring(
            site,
            scale,
            loc,
            *(rng.uniform(-0.6, 0.6, s) for s in (scale.shape, *[shapes[site]] * 3)),
        )
        for site, scale, loc in WIRINGS[model]
    ]
    if model is awkward:
        weights = rng.normal(size=(6, 3)), rng.normal(size=(1, 3))
        centrings.insert(1, Offset("shares", ("z", "top"), tuple(w / 5 for w in weights)))
    return centrings, shapes


@pytest.mark.parametrize("model", WIRINGS)
@settings(max_examples=8)
@given(seed=st.integers(0, 2**31))
def test_the_tuned_density_is_the_users_times_the_jacobian(model, seed):
    rng = np.random.default_rng(seed)
    with enable_x64():
        centrings, shapes = random_centrings(model, rng)
        kernel = TunedNUTS(model, centrings=centrings, starts=None)
        jax.eval_shape(lambda: kernel.init(KEY, 10))
        u = {site: jnp.asarray(rng.normal(size=shape)) for site, shape in shapes.items()}
        flat, unravel = ravel_pytree(u)
        # The Jacobian here is autodiff's, and owes nothing to the formula under test.
        jacobian = jax.jacfwd(lambda v: ravel_pytree(to_model(centrings, unravel(v))[0])[0])(flat)
        x = to_model(centrings, u)[0]
        expected = potential_energy(model, (), {}, x) - np.linalg.slogdet(jacobian)[1]
        np.testing.assert_allclose(potential_of(kernel, (), {})(u), expected, rtol=1e-9, atol=1e-9)
        np.testing.assert_allclose(ravel_pytree(to_sampler(centrings, x))[0], flat, atol=1e-9)


@pytest.mark.parametrize("model", WIRINGS)
def test_stored_gradients_are_carried_over_as_autodiff_would_give_them(model):
    rng = np.random.default_rng(0)
    with enable_x64():
        centrings, shapes = random_centrings(model, rng)
        density = Model(model, (), {}).density

        def changed(u):
            x, volume = to_model(centrings, u)
            return density(x) + volume

        x = {site: rng.normal(size=(5, *shape)) for site, shape in shapes.items()}
        draws = Draws(x, jax.device_get(jax.jit(jax.vmap(jax.grad(density)))(x)))
        moved = draws.in_sampler_space(centrings)
        expected = jax.jit(jax.vmap(jax.grad(changed)))(moved.x)
    for site in shapes:
        np.testing.assert_allclose(moved.g[site], expected[site], rtol=1e-7, atol=1e-9)
        np.testing.assert_allclose(
            moved.in_model_space(centrings).g[site], draws.g[site], atol=1e-7
        )
        np.testing.assert_array_equal(
            draws.in_sampler_space([c.switched_off() for c in centrings]).x[site], x[site]
        )


def hierarchy(errors, centred):
    """Exact draws of a hierarchy whose data are all 1, and whose mu and log tau are normal."""
    rng = np.random.default_rng(1)
    mu, s, z = (
        rng.normal(0, 1, (800, 1)),
        rng.normal(0, 0.7, (800, 1)),
        rng.normal(size=(800, len(errors))),
    )

    def conditional(mu, s):
        precision = jnp.exp(-2 * s) + errors**-2.0
        return (mu * jnp.exp(-2 * s) + errors**-2.0) / precision, precision**-0.5

    def density(p):
        theta = p["own"] if centred else p["mu"] + jnp.exp(p["s"]) * p["own"]
        terms = dist.Normal(*conditional(p["mu"], p["s"])).log_prob(theta) + p["s"] * (not centred)
        return terms.sum() - p["mu"] ** 2 / 2 - (p["s"] / 0.7) ** 2 / 2 - p["other"] ** 2 / 2

    mean, sd = conditional(mu, s)
    theta = np.asarray(mean + sd * z)
    own = theta if centred else (theta - mu) / np.exp(s)
    x = {"mu": mu[:, 0], "other": rng.normal(size=800), "own": own, "s": s[:, 0]}
    return Draws.pooled([Draws(x, jax.device_get(jax.vmap(jax.grad(density))(x)))])


def test_only_the_elements_with_weak_data_are_non_centred():
    (found,), (whole,) = propose(hierarchy(np.repeat([100.0, 0.01], 5), centred=True))
    assert (found.site, found.scale.site, found.loc.site) == ("own", "s", "mu")
    np.testing.assert_allclose(found.power, np.repeat([1, 0], 5), atol=0.1)
    assert (whole.power == 1).all()


def test_a_site_that_was_non_centred_by_hand_is_centred_where_the_data_are_strong():
    found, _ = propose(hierarchy(np.repeat([100.0, 0.01], 5), centred=False))
    assert (found[0].site, found[0].scale.site) == ("own", "s")
    np.testing.assert_allclose(found[0].power, np.repeat([0, -1], 5), atol=0.1)


def test_an_intercept_takes_up_the_mean_of_its_effects():
    def model():
        effects = sample("effects", dist.Normal(0, sample("sd", dist.HalfNormal())).expand([4]))
        intercept, slope = sample("intercept", dist.Normal()), sample("slope", dist.Normal())
        sample("y", dist.Normal(intercept + effects + slope * np.arange(4)), obs=np.ones(4))

    rng = np.random.default_rng(0)
    x = {site: rng.normal(size=300) for site in ("intercept", "sd", "slope")}
    x["effects"] = rng.normal(size=(300, 4))
    x["intercept"] = x["intercept"] / 100 - x["effects"].mean(1)
    (found,) = find_offsets(Draws(x, x), Original(NUTS(model), (), {}, None))
    assert found.wiring == ("intercept", ("effects",))
    np.testing.assert_allclose(found.weights[0], -0.25, atol=0.01)


def normal_draws(covariance, count, seed=0):
    x = np.random.default_rng(seed).multivariate_normal(
        np.full(len(covariance), 7.0), covariance, count
    )
    g = -np.linalg.solve(covariance, (x - 7).T).T
    return Draws(*({"a": v[:, 0], "b": v[:, 1], "c": v[:, 2:]} for v in (x, g)))


RIDGE = (0.999 + 0.001 * np.eye(6)) * np.outer(*[np.logspace(-3, 3, 6)] * 2)


@given(seed=st.integers(0, 100))
@settings(max_examples=10)
def test_a_straight_ridge_is_left_to_the_mass_matrix(seed):
    assert propose(normal_draws(RIDGE, 400, seed)) == ((), ())


def test_a_few_draws_give_a_normals_covariance():
    draws = normal_draws(RIDGE, 20)
    (found,) = mass.from_gradients(draws, mass.dense_block(draws, False), 1e-16).values()
    scales = np.sqrt(np.diag(RIDGE))
    ratios = np.linalg.eigvals(
        np.linalg.solve(*(m / np.outer(scales, scales) for m in (RIDGE, found)))
    )
    assert 1 / 1.6 < ratios.real.min() <= ratios.real.max() < 1.6


def test_a_matrix_can_be_factorised_in_the_samplers_precision():
    draws = normal_draws(1 + 1e-11 * np.eye(6), 100)
    (found,) = mass.from_gradients(draws, (("a", "b", "c"),), np.finfo(np.float32).eps).values()
    state = NUTS(
        potential_fn=jnp.sum, dense_mass=True, inverse_mass_matrix=jnp.asarray(found)
    ).init(KEY, 1, jnp.ones(6))
    assert np.isfinite(state.adapt_state.mass_matrix_sqrt).all()


def test_ten_thousand_dimensions_get_no_square_matrix():
    small, rng = normal_draws(RIDGE, 50), np.random.default_rng(0)
    wide = rng.normal(size=(50, 10_000))
    draws = Draws(small.x | {"wide": wide}, small.g | {"wide": -9 * wide})
    found = mass.from_gradients(draws, mass.dense_block(draws, False), 1e-7)
    assert {k: v.shape for k, v in found.items()} == {("a", "b", "c"): (6, 6), ("wide",): (10_000,)}
    assert mass.dense_block(draws, whole_only=True) == ()
