"""A tuned run is of the model that NumPyro would sample, and its states serve NumPyro."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, handlers, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import NUTS
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import initialize_model

import leapwatch as lw
from leapwatch._model.model import Model
from leapwatch._model.program import compile_quickly
from leapwatch._warmup.kernel import tuned_copy
from tests.models.small import KEY, Y

PARALLEL = {"enumerate": "parallel"}


def level():
    return sample("level", dist.Normal(0, 3))


def observe(mean):
    sample("y", dist.Normal(deterministic("mean", mean), 1), obs=Y)


def drawn_param():
    observe(level() + numpyro.param("w", lambda key: 3 * jax.random.normal(key)))


def constrained_param():
    observe(level() * numpyro.param("w", 2.0, constraint=dist.constraints.positive))


def mutable():
    observe(level() + numpyro.primitives.mutable("held", {"offset": 1.5})["offset"])


def own_key():
    observe(level() + jax.random.normal(numpyro.prng_key()))


def walk():
    def step(last, _):
        return (sample("state", dist.Normal(last, 1)),) * 2

    observe(scan(step, level(), None, length=len(Y))[1])


def enumerated():
    mean = level()
    with numpyro.plate("row", len(Y)):
        observe(mean + 4 * sample("side", dist.Bernoulli(0.3), infer=PARALLEL))


def masked():
    mean = level()
    with handlers.mask(mask=Y > 0):
        observe(mean)


def scaled():
    with handlers.scale(scale=2.5):
        observe(level())


def factor():
    numpyro.factor("penalty", -(level() ** 4))


@handlers.reparam(config={"effect": LocScaleReparam(0)})
def reparameterised():
    observe(sample("effect", dist.Normal(level(), 2)))


def dependent_support():
    low = level()
    observe(sample("inside", dist.Uniform(low, low + 1)))


def enumerated_without_a_plate():
    observe(level() + 4 * sample("side", dist.Bernoulli(0.5), infer=PARALLEL))


def unbounded_count():
    observe(level() + sample("count", dist.Poisson(2.0)))


def enumerated_in_turn():
    observe(level() + sample("side", dist.Bernoulli(0.5), infer={"enumerate": "sequential"}))


def point_mass():
    observe(sample("fixed", dist.Delta(level())))


def invalid_probability():
    level()
    sample("y", dist.Bernoulli(jnp.exp(0.5), validate_args=True), obs=1)


def invalid_through_a_latent():
    weights = jnp.exp(level()) * jnp.array([1.0, 2.0])
    numpyro.factor("y", dist.Categorical(weights, validate_args=True).log_prob(1))


@functools.cache
def kept_offset():
    return jnp.sum(jnp.asarray(Y))


def keeps_what_it_computed():
    observe(level() + kept_offset())


def as_numpyro_has(model):
    return initialize_model(jax.random.split(KEY)[1], model, dynamic_args=True, validate_grad=False)


def prepared(model):
    kernel = tuned_copy(NUTS(model))
    kernel.prepare(KEY, (), {})
    return kernel


@pytest.mark.parametrize(
    "model",
    [
        *(drawn_param, constrained_param, mutable, own_key, walk, enumerated, masked, scaled),
        *(factor, reparameterised, dependent_support),
    ],
)
def test_the_density_and_the_deterministics_are_numpyros(model):
    theirs, kernel, rng = as_numpyro_has(model), prepared(model), np.random.default_rng(0)
    space = kernel.space((), {}, theirs.param_info.z)

    @compile_quickly
    def both(x):
        z = space.unflatten(x)
        ours = space.potential(x), kernel.postprocess_fn((), {})(z)
        return ours, (theirs.potential_fn()(z), theirs.postprocess_fn()(z))

    for x in rng.normal(size=(3, space.layout.size)):
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), *both(x))


@pytest.mark.parametrize(
    "model",
    [
        *(enumerated_without_a_plate, unbounded_count, enumerated_in_turn, point_mass),
        *(invalid_probability, invalid_through_a_latent),
    ],
)
def test_a_model_that_numpyro_refuses_is_refused_in_the_same_words(model):
    mcmc = lw.MCMC(NUTS(model), num_warmup=10, num_samples=10, tune=True, progress_bar=False)
    with warnings.catch_warnings(action="ignore"):
        with pytest.raises((RuntimeError, ValueError)) as theirs:
            as_numpyro_has(model)
        with pytest.raises(theirs.type) as ours:
            mcmc.run(KEY)
    assert str(ours.value).startswith(str(theirs.value))


def test_what_a_model_keeps_from_its_first_run_is_a_real_array():
    prepared(keeps_what_it_computed)
    assert float(kept_offset()) == pytest.approx(np.sum(Y))


def test_the_reading_of_a_model_gives_its_density_and_its_draws_one_key():
    model, position = Model(own_key, (), {}), {"level": 0.5}
    term = model.sample_sites(position)["y"]["fn"]
    assert model.draw_of(position)["mean"] == term.loc
