"""For the same key, our draws are NumPyro's, bit for bit."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro import infer
from numpyro.infer.mcmc import MCMCKernel

import leapwatch as lw
from leapwatch._compat.jax import enable_x64
from tests.models.small import KEY, Y, assert_identical, bowl, mixture, normal


class WalkState(NamedTuple):
    u: jax.Array
    rng_key: jax.Array


class RandomWalk(MCMCKernel):
    """A user's own kernel, with its own names and no count of evaluations."""

    sample_field = "u"

    def init(self, rng_key, num_warmup, init_params, model_args, model_kwargs):
        return WalkState(jnp.zeros((*rng_key.shape, 2)), rng_key)

    def sample(self, state, model_args, model_kwargs):
        def move(u, key):
            key, jump, accept = jax.random.split(key, 3)
            new = u + jax.random.normal(jump, u.shape)
            better = jnp.log(jax.random.uniform(accept)) < bowl(u) - bowl(new)
            return WalkState(jnp.where(better, new, u), key)

        return (jax.vmap(move) if state.rng_key.shape else move)(*state)


def subsampled(y=Y):
    loc = numpyro.sample("loc", dist.Normal(0, 3))
    with numpyro.plate("row", len(y), subsample_size=3):
        numpyro.sample("y", dist.Normal(loc, 1), obs=numpyro.subsample(jnp.asarray(y), 0))


def draw_side(rng_key, gibbs_sites, hmc_sites):
    return {"side": dist.Bernoulli(0.4).sample(rng_key)}


KERNELS = {
    "NUTS": lambda: infer.NUTS(normal),
    "HMC": lambda: infer.HMC(normal, trajectory_length=1.0),
    "BarkerMH": lambda: infer.BarkerMH(normal),
    "SA": lambda: infer.SA(normal),
    "AIES": lambda: infer.AIES(normal),
    "ESS": lambda: infer.ESS(normal),
    "HMCGibbs": lambda: infer.HMCGibbs(infer.HMC(mixture), draw_side, ["side"]),
    "DiscreteHMCGibbs": lambda: infer.DiscreteHMCGibbs(infer.NUTS(mixture)),
    "MixedHMC": lambda: infer.MixedHMC(infer.HMC(mixture, trajectory_length=1.0)),
    "HMCECS": lambda: infer.HMCECS(infer.HMC(subsampled)),
    "own": RandomWalk,
}
if hasattr(infer, "Gibbs"):
    KERNELS["Gibbs"] = lambda: infer.Gibbs(
        [(infer.DiscreteGibbs(mixture), ["side"]), (infer.HMC(mixture), None)]
    )
# What each is timed by: gradients, plain evaluations, or only iterations.
UNITS = {"SA": "value", "AIES": "value", "ESS": None, "Gibbs": None, "own": None}
NUMPYROS_OWN_WARNING = pytest.mark.filterwarnings("ignore:Some donated buffers were not usable")


def assert_same_results(ours, theirs):
    for grouped in (False, True):
        assert_identical(ours.get_samples(grouped), theirs.get_samples(grouped))
        assert_identical(ours.get_extra_fields(grouped), theirs.get_extra_fields(grouped))


def both(kernel, **options):
    options = {"num_warmup": 30, "num_samples": 20, "progress_bar": False, **options}
    stock = {k: v for k, v in options.items() if k != "progress_rate"}
    if stock.get("chain_method", "parallel") == "parallel":
        # What NumPyro falls back to on one device.
        stock["chain_method"] = "sequential"
    return lw.MCMC(kernel(), **options), infer.MCMC(kernel(), **stock)


def run_both(kernel, *args, run=None, **options):
    pair = both(kernel, **options)
    for mcmc in pair:
        mcmc.run(KEY, *args, **(run or {}))
    assert_same_results(*pair)
    return pair


@pytest.mark.parametrize("name", KERNELS)
def test_each_kernel_gives_numpyros_draws(name):
    ensemble = {"num_chains": 4, "chain_method": "vectorized"} if name in ("AIES", "ESS") else {}
    ours, _ = run_both(KERNELS[name], progress_rate=7, **ensemble)
    unit = UNITS.get(name, "gradient")
    assert (ours.timing.gradient is not None) == (unit == "gradient")
    assert (ours.timing.value is not None) == (unit == "value")
    assert ours.timing.iteration.seconds > 0
    assert ours.timing.compilations == 1
    assert lw.to_arviz(ours).posterior.sizes["draw"] == 20


@functools.cache
def numpyros_two_chains(name, is_vectorized):
    method = "vectorized" if is_vectorized else "sequential"
    _, theirs = both(KERNELS[name], num_chains=2, chain_method=method, thinning=3)
    theirs.run(KEY)
    return theirs


@pytest.mark.parametrize("method", ["parallel", "sequential", "vectorized"])
@pytest.mark.parametrize("name", ["NUTS", "own"])
def test_each_chain_method_gives_numpyros_draws_and_last_state(name, method):
    ours, _ = both(KERNELS[name], num_chains=2, chain_method=method, thinning=3)
    ours.run(KEY)
    theirs = numpyros_two_chains(name, is_vectorized=method == "vectorized")
    assert_same_results(ours, theirs)
    assert_identical(ours.last_state, theirs.last_state)
    assert ours.timing.compilations == 1
    assert len(ours.chain_timings) == 2
    if method == "vectorized" and name == "NUTS":
        assert 0 < ours.timing.lockstep_waste < 1


def coin():
    chance = numpyro.sample("chance", dist.Beta(2, 2))
    numpyro.sample("heads", dist.Binomial(20, chance), obs=6)


def waits():
    numpyro.sample("wait", dist.Gamma(2.0, 1.0).expand([3]))


@pytest.mark.usefixtures("numpyros_bar")
@pytest.mark.parametrize("model", [coin, waits])
def test_where_numpyros_bar_changes_the_last_bits_ours_are_those_with_the_bar(model):
    def kernel():
        return infer.HMC(model, num_steps=5, trajectory_length=None)

    run_both(kernel, num_warmup=150, num_chains=4, progress_bar=True)


def test_extra_fields_can_add_positions_and_drop_sites():
    fields = ("num_steps", "z.scale", "~z.loc", "adapt_state.step_size", "z_grad")
    ours, _ = run_both(KERNELS["HMC"], run={"extra_fields": fields})
    assert set(ours.get_samples()) == {"scale", "variance"}


def test_a_mass_matrix_for_some_sites_is_used_and_left_as_it_was_given():
    def kernel():
        masses.append({("scale",): jnp.array([0.5])})
        return infer.HMC(normal, trajectory_length=1.0, inverse_mass_matrix=masses[-1])

    masses = []
    run_both(kernel, num_chains=2)
    assert list(masses[0]) == [("scale",)]


def test_potential_fn_init_params_postprocess_fn_and_zero_warmup():
    run_both(
        lambda: infer.HMC(potential_fn=bowl, step_size=0.5, trajectory_length=1.0),
        run={"init_params": {"é": np.ones((2, 3))}},
        num_warmup=0,
        num_chains=2,
        chain_method="vectorized",
        postprocess_fn=lambda z: {"twice": 2 * z["é"]},
    )


def test_warmup_then_runs_that_go_on_from_each_other():
    pair = both(KERNELS["BarkerMH"], thinning=4)
    for mcmc in pair:
        mcmc.warmup(jax.random.PRNGKey(0), collect_warmup=True)
    assert_same_results(*pair)
    for seed in (1, 2):
        for mcmc in pair:
            mcmc.run(jax.random.PRNGKey(seed))
            mcmc.post_warmup_state = mcmc.last_state
        assert_same_results(*pair)


def test_a_model_with_no_latent_site_runs():
    def fixed():
        numpyro.deterministic("two", jnp.float32(2))
        numpyro.sample("y", dist.Normal(), obs=1.0)

    run_both(lambda: infer.HMC(fixed))


@pytest.mark.parametrize("jit_model_args", [False, True])
@pytest.mark.parametrize("kernel", [infer.BarkerMH, infer.HMC])
def test_a_second_run_never_samples_the_old_data(kernel, jit_model_args):
    def located(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("loc", dist.Normal(0, 50))), obs=y)

    options = {"num_warmup": 200, "num_samples": 200, "jit_model_args": jit_model_args}
    mcmc = lw.MCMC(kernel(located), progress_bar=False, **options)
    data = np.zeros(20, np.float32)
    for centre in (0, 10):
        # Even the same array, changed in place.
        data[:] = centre
        mcmc.run(KEY, data)
        assert np.mean(mcmc.get_samples()["loc"]) == pytest.approx(centre, abs=0.3)
    if jit_model_args and kernel is infer.HMC:
        assert mcmc.timing.compilations == 0


def test_jit_model_args_keeps_integer_shapes_static():
    def sized(size, y):
        x = numpyro.sample("x", dist.Normal().expand([size]))
        numpyro.sample("y", dist.Normal(x.sum()), obs=y)

    ours, _ = both(lambda: infer.HMC(sized), jit_model_args=True)
    ours.run(KEY, 3, Y)
    assert ours.get_samples()["x"].shape == (20, 3)


def test_a_second_run_with_a_new_key_compiles_nothing():
    ours, theirs = both(KERNELS["HMC"])
    ours.run(KEY)
    for mcmc in (ours, theirs):
        mcmc.run(jax.random.key(5))
    assert_same_results(ours, theirs)
    assert ours.timing.compilations == 0


def test_float64_set_by_a_context_manager_reaches_the_threads():
    with enable_x64():
        ours, _ = run_both(RandomWalk, num_chains=2)
    assert ours.get_samples().dtype == np.float64


@NUMPYROS_OWN_WARNING
@pytest.mark.parametrize("transform", [jax.jit, jax.vmap])
def test_run_works_inside_a_transform(transform):
    def draws(cls, key):
        mcmc = cls(RandomWalk(), num_warmup=3, num_samples=5, progress_bar=False)
        mcmc.run(key)
        return mcmc.get_samples()

    key = KEY if transform is jax.jit else jax.random.split(KEY)
    ours, theirs = (transform(lambda k, c=c: draws(c, k))(key) for c in (lw.MCMC, infer.MCMC))
    assert_identical(ours, theirs)


@NUMPYROS_OWN_WARNING
def test_a_callable_chain_method_is_used():
    calls = []

    def method(fn):
        calls.append(fn)
        return jax.vmap(fn)

    run_both(RandomWalk, num_chains=3, chain_method=method)
    assert len(calls) == 2


@pytest.fixture(scope="module")
def walk():
    """Our sampler, to be resized between runs, and NumPyro's every iteration of two chains."""
    ours, theirs = both(RandomWalk, num_warmup=0, num_samples=70, num_chains=2)
    theirs.run(KEY)
    return ours, np.asarray(theirs.get_samples(group_by_chain=True))


@settings(max_examples=40)
@given(
    warmup=st.integers(0, 20),
    thinning=st.integers(1, 5),
    samples=st.integers(5, 50),
    chunk=st.integers(1, 30),
    stop_after=st.integers(1, 40),
)
def test_any_sizes_chunks_and_stop_give_a_prefix_of_numpyros_draws(
    walk, warmup, thinning, samples, chunk, stop_after
):
    shared, every_iteration = walk
    heard = []

    def stopper(progress):
        heard.append(progress)
        if len(heard) == stop_after:
            raise lw.StopSampling

    sizes = {"num_warmup": warmup, "num_samples": samples, "thinning": thinning, "num_chains": 2}
    ours = lw.MCMC(
        RandomWalk(), progress_bar=False, progress_rate=chunk, callbacks=stopper, **sizes
    )
    # Sharing the compiled loop keeps forty examples quick.
    ours._loops = shared._loops
    ours.run(KEY)
    # Like NumPyro, we keep the last iteration and every `thinning`-th before it.
    kept = np.arange(warmup + samples - 1, warmup + thinning - 2, -thinning)[::-1]
    for chain in range(2):
        done = max((p.iteration for p in heard if p.chain == chain), default=0)
        expected = every_iteration[chain, kept[kept < done]]
        np.testing.assert_array_equal(ours.get_samples(chain=chain), expected)
    finished = sum(p.iteration == warmup + samples for p in heard) == 2
    assert ours.stop_reason == (None if finished else "stopped by a callback")
    assert finished or len(heard) >= stop_after
