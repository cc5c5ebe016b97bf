import gc
import pickle
import subprocess
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from numpyro.infer import HMC, NUTS, SA, init_to_value
from numpyro.infer.util import potential_energy

import leapwatch as lw
from leapwatch._compat.arviz import groups_of
from leapwatch._compat.jax import enable_x64
from leapwatch._driver.history import History
from leapwatch._replay.api import replay
from leapwatch._replay.trajectory import Integrator
from leapwatch._sampling.mcmc import state_before

CENTRE = np.array([1.0, 2.0, 3.0], np.float32)


def funnel(centre):
    scale = numpyro.sample("scale", dist.LogNormal(0, 1))
    with numpyro.plate("city", 3):
        numpyro.sample("x", dist.Normal(centre, scale))


def bowl(z):
    return 0.5 * jnp.sum((z / np.array([1.0, 3.0], np.float32)) ** 2)


def fixed_hmc(potential, size, steps, **options):
    fixed = {"step_size": size, "num_steps": steps, "adapt_step_size": False}
    return HMC(potential_fn=potential, trajectory_length=None, **fixed, **options)


def sample(kernel, *args, init=None, **options):
    options = {"num_warmup": 60, "num_samples": 30, "progress_bar": False, **options}
    mcmc = lw.MCMC(kernel, **options)
    mcmc.run(jax.random.key(1), *args, init_params=init)
    return mcmc


def assert_replays_its_draws(mcmc):
    """Hold the replay of every draw against the trace."""
    trace = groups_of(lw.to_arviz(mcmc))
    stats, paths = trace["sample_stats"], []
    for chain, draw in np.ndindex(stats["lp"].shape):
        path = replay(mcmc, chain=chain, draw=draw)
        recorded = {name: x.values[chain, draw] for name, x in stats.items()}
        steps, error = path["stats"]["step"].values, path["stats"]["energy_error"].values
        assert len(steps) - 1 == path.attrs["n_steps"] == recorded["n_steps"]
        assert (np.diff(steps) == 1).all()
        assert path.attrs["matches_run"]
        assert path.attrs["diverging"] == recorded["diverging"]
        assert path.attrs["step_size"] == pytest.approx(recorded["step_size"])
        at = path.attrs["chosen_step"] - steps[0]
        for ours, theirs in ("position", "unconstrained_posterior"), ("gradients", "gradients"):
            assert len(path[ours].data_vars) == len(trace[theirs].data_vars)
            for site, x in trace[theirs].items():
                name = "step_" if site == "step" else site
                assert path[ours][name].dims[1:] == x.dims[2:]
                assert path[ours][name].dtype == x.dtype
                found, wanted = path[ours][name].values[at], x.values[chain, draw]
                np.testing.assert_allclose(found, wanted, rtol=2e-3, atol=2e-3)
        for name in ("lp", "energy"):
            assert path["stats"][name].values[at] == pytest.approx(recorded[name], abs=2e-3)
        # NUTS averages over all its steps, so this fails if any is wrong, extra or missing.
        judged = error[steps != 0] if "tree_depth" in stats else error[-1:]
        rate = np.nan_to_num(np.exp(-np.maximum(judged, 0))).mean()
        assert rate == pytest.approx(recorded["acceptance_rate"], abs=2e-3)
        paths.append(path)
    assert any(path.attrs["chosen_step"] for path in paths)
    return paths


@pytest.fixture(scope="module")
def thinned():
    # Steps that are too long for the neck, from a start in the wide part.
    fixed = {"step_size": 0.6, "adapt_step_size": False, "adapt_mass_matrix": False}
    start = init_to_value(values={"scale": 2.0, "x": CENTRE + 1})
    kernel = NUTS(lw.timed(funnel), init_strategy=start, **fixed)
    return sample(kernel, CENTRE, num_samples=102, thinning=5, num_chains=2, jit_model_args=True)


@pytest.fixture(scope="module")
def small():
    return sample(fixed_hmc(bowl, 0.7, 4, dense_mass=True), init=np.ones(2, np.float32))


@pytest.fixture(scope="module")
def integrator(small):
    return Integrator(small.sampler, small._request.arguments)


def test_replay_has_the_recorded_steps_and_draw_in_a_thinned_run(thinned):
    paths = assert_replays_its_draws(thinned)
    assert [path.attrs["iteration"] for path in paths[:2]] == [66, 71]
    assert any(path["stats"]["step"][0] < 0 < path["stats"]["step"][-1] for path in paths)


def test_gradients_and_lp_are_those_of_the_model_at_every_step(thinned):
    path = replay(thinned, draw=0)
    position = {name: x.values for name, x in path["position"].data_vars.items()}
    log_density = jax.value_and_grad(lambda z: -potential_energy(funnel, (CENTRE,), {}, z))
    lp, gradients = jax.jit(jax.vmap(log_density))(position)
    np.testing.assert_allclose(path["stats"]["lp"], lp, rtol=1e-5)
    for name, gradient in gradients.items():
        np.testing.assert_allclose(path["gradients"][name], gradient, rtol=1e-4, atol=1e-4)


def test_each_transition_starts_at_the_previous_draw(small):
    for draw, path in enumerate(assert_replays_its_draws(small)[1:]):
        start = path["position"]["Param:0"].sel(step=0)
        np.testing.assert_array_equal(start, small.get_samples()[draw])
        assert path["stats"]["energy_error"].sel(step=0) == 0
        assert path.attrs["divergence"] == "none"


def test_every_divergence_is_found_even_if_thinned_out(thinned):
    stats = groups_of(lw.to_arviz(thinned))["sample_stats"].isel(chain=1)
    count = int(stats["n_divergences"].sum())
    paths = [replay(thinned, chain=1, divergence=i) for i in range(count)]
    iterations = np.array([path.attrs["iteration"] for path in paths])
    assert (np.diff(iterations) > 0).all()
    draws = np.maximum(iterations - 62, 0) // 5
    np.testing.assert_array_equal(np.bincount(draws, minlength=20), stats["n_divergences"])
    kept = [path.attrs["draw"] for path in paths if "draw" in path.attrs]
    assert kept == np.flatnonzero(stats["diverging"].values).tolist()
    assert len(kept) < count
    for path in paths:
        error = path["stats"]["energy_error"]
        assert path.attrs["divergence"] == "energy-error"
        assert error["step"][~(error <= 1000)].values.tolist() == [path.attrs["divergent_step"]]
    assert replay(thinned, chain=-1, divergence=-1).identical(paths[-1])


def test_a_non_finite_density_is_told_from_a_non_finite_gradient():
    def walled(z):
        # Above 1 the root is not taken, but its gradient is still NaN.
        root = jnp.where(z < 1, jnp.sqrt(1 - z), 0.0)
        return jnp.where(z < -1, jnp.inf, 0.5 * z**2 + 0.01 * root)

    kernel = fixed_hmc(walled, 0.3, 6)
    mcmc = sample(kernel, init=np.float32(0), num_warmup=0, num_samples=40, gradients=False)
    causes = set()
    for i in range(int(mcmc.get_extra_fields()["diverging"].sum())):
        path = replay(mcmc, divergence=i)
        end = path.sel(step=path.attrs["divergent_step"])
        causes.add(path.attrs["divergence"])
        if end["position"]["Param:0"] < -1:
            assert path.attrs["divergence"] == "non-finite-lp"
            assert end["stats"]["lp"] == -np.inf
        else:
            assert path.attrs["divergence"] == "non-finite-gradient"
            assert np.isnan(end["gradients"]["Param:0"])
    assert causes == {"non-finite-lp", "non-finite-gradient"}


def test_overflow_from_too_long_a_step_is_an_energy_error():
    kernel = fixed_hmc(lambda z: jnp.exp(z) + jnp.exp(-z), 10, 5)
    path = replay(sample(kernel, init=np.float32(2), num_warmup=0), divergence=0)
    assert path["stats"]["lp"].sel(step=1) == -np.inf
    assert path.attrs["divergence"] == "energy-error"
    assert [path.attrs[name] for name in ("chosen_step", "divergent_step", "n_steps")] == [0, 1, 5]


def test_a_wall_that_only_a_runaway_trajectory_reaches_is_not_blamed():
    kernel = fixed_hmc(lambda z: jnp.where(abs(z) > 20, jnp.inf, 0.5 * z**2), 3, 4)
    path = replay(sample(kernel, init=np.float32(5), num_warmup=0), divergence=0)
    assert 50 < path["stats"]["energy_error"].sel(step=1) < 1000
    assert path["stats"]["lp"].sel(step=2) == -np.inf
    assert (path.attrs["divergence"], path.attrs["divergent_step"]) == ("energy-error", 2)


@pytest.fixture(scope="module")
def awkward():
    """Enumeration, block mass, forward mode, sequential chains and a separate warmup."""

    def model():
        shares = numpyro.sample("a/b", dist.ImproperUniform(dist.constraints.simplex, (), (3,)))
        shift = numpyro.sample("step", dist.Normal(0, 1))
        numpyro.sample("c", dist.Normal(0, 1))
        side = numpyro.sample("side", dist.Bernoulli(0.3), infer={"enumerate": "parallel"})
        numpyro.sample("y", dist.Normal(shift + side + shares[0], 1), obs=1.0)

    kernel = NUTS(model, dense_mass=[("step", "a/b")], forward_mode_differentiation=True)
    options = {"num_chains": 2, "chain_method": "sequential", "progress_bar": False}
    mcmc = lw.MCMC(kernel, num_warmup=40, num_samples=10, **options)
    mcmc.warmup(jax.random.key(0))
    mcmc.run(jax.random.key(1))
    return mcmc


def test_enumeration_block_mass_and_forward_mode_after_a_separate_warmup(awkward):
    assert assert_replays_its_draws(awkward)[0].attrs["iteration"] == 0


def test_names_that_xarray_cannot_take_are_changed(awkward):
    position = replay(awkward, draw=0)["position"]
    assert set(position.data_vars) == {"a::b", "step_", "c"}
    assert position["a::b"].dims == ("step", "a::b_unconstrained_dim_0")


def test_vectorized_hmc_in_double_precision_is_replayed_in_it_from_outside():
    with enable_x64(True):
        kernel = HMC(potential_fn=lambda z: z**2, trajectory_length=2.0)
        options = {"num_samples": 10, "num_chains": 2, "chain_method": "vectorized"}
        mcmc = sample(kernel, init=np.ones(2), **options)
    paths = assert_replays_its_draws(mcmc)
    for path, drawn in zip(paths, np.asarray(mcmc.get_samples()), strict=True):
        assert path.attrs["n_steps"] * path.attrs["step_size"] == pytest.approx(2.0)
        assert path.attrs["chosen_step"] in (0, path.attrs["n_steps"])
        chosen = path["position"]["Param:0"].sel(step=path.attrs["chosen_step"])
        assert chosen.item() == pytest.approx(drawn, abs=1e-12)


def test_a_stopped_run_and_its_resumption(tmp_path):
    def stop(progress):
        if progress.iteration >= 27:
            raise lw.StopSampling

    def run(**options):
        # Steps this large diverge every time.
        kernel = HMC(potential_fn=jnp.square, step_size=9, trajectory_length=45)
        shared = {"num_warmup": 0, "num_samples": 40, "thinning": 10, "checkpoint": tmp_path}
        return sample(kernel, init=np.float32(1), progress_rate=1, **shared, **options)

    stopped = run(callbacks=stop)
    past_last_draw = replay(stopped, divergence=-1)
    assert past_last_draw.attrs["iteration"] == 26
    with pytest.raises(ValueError, match="chain 0 has 2 draws"):
        replay(stopped, draw=2)
    resumed = run()
    assert replay(resumed, divergence=26).identical(past_last_draw)
    assert replay(resumed, draw=0).identical(replay(stopped, draw=0))
    assert replay(resumed, divergence=-1).identical(replay(resumed, draw=3))


def test_a_pickled_run_gives_the_same_path_and_is_freed_afterwards(small):
    path = replay(small, draw=7)
    loaded = pickle.loads(pickle.dumps(small))
    assert replay(loaded, draw=7).identical(path)
    alive = weakref.ref(loaded)
    del loaded
    gc.collect()
    assert alive() is None


def test_further_replays_compile_nothing(thinned, caplog):
    replay(thinned, draw=0)
    with jax.log_compiles():
        lengths = {replay(thinned, chain=1, draw=draw).attrs["n_steps"] for draw in range(20)}
        replay(thinned, chain=1, divergence=0)
        assert not caplog.records
        jax.jit(lambda x: x + 1)(1.0)
        assert caplog.records
    assert len(lengths) > 1


def test_replay_leaves_a_timed_models_figures_alone(thinned):
    replay(thinned, draw=1)
    assert thinned.sampler.model.timing == thinned.timing


def test_a_changed_model_is_noticed_and_a_new_run_is_followed():
    scale = [1.0]
    kernel = HMC(potential_fn=lambda z: (z / scale[0]) ** 2, num_steps=3, trajectory_length=None)
    mcmc = sample(kernel, init=np.float32(1), num_samples=10)
    start = state_before(mcmc, 0, 0)
    scale[0] = 0.5
    with pytest.warns(RuntimeWarning, match="iteration 65 of chain 0 is not the path that the run"):
        assert not replay(mcmc, draw=5).attrs["matches_run"]
    # As after loading a pickle, the sampler's loop is now made from the changed model.
    mcmc._job, mcmc._histories = None, [History(start)]
    with pytest.raises(ValueError, match="does not give what the run recorded"):
        replay(mcmc, draw=9)
    mcmc.run(jax.random.key(2), init_params=np.float32(1))
    assert_replays_its_draws(mcmc)


@pytest.mark.parametrize(
    ("field", "change", "complaint"),
    [
        ("z", lambda z: z + 0.5, "does not pass through"),
        ("accept_prob", lambda rate: rate - 0.05, "acceptance rate"),
        ("diverging", np.logical_not, "only the run diverged"),
    ],
)
def test_a_path_is_held_against_all_that_the_run_knows(small, integrator, field, change, complaint):
    before, after = state_before(small, 0, 70), state_before(small, 0, 71)
    assert integrator.retrace(before, after).mismatch is None
    changed = after._replace(**{field: change(np.asarray(getattr(after, field)))})
    assert complaint in integrator.retrace(before, changed).mismatch


def test_a_replay_can_be_saved(thinned, tmp_path):
    path = replay(thinned, chain=1, divergence=0)
    path.to_netcdf(tmp_path / "path.nc", engine="h5netcdf")
    with xr.open_datatree(tmp_path / "path.nc", engine="h5netcdf") as loaded:
        assert loaded.identical(path)


@pytest.mark.parametrize(
    ("which", "message"),
    [
        ({}, "either draw= or divergence="),
        ({"draw": 0, "divergence": 0}, "either draw= or divergence="),
        ({"draw": 30}, "draw=30, but chain 0 has 30 draws after warmup. Choose from 0 to 29"),
        ({"draw": -31}, "draw=-31, but"),
        ({"draw": 0, "chain": 1}, r"chain=1, but the run has 1 chain\."),
        ({"divergence": 0}, "chain 0 has no divergences after warmup"),
        ({"draw": 1.0}, "draw must be one integer"),
        ({"draw": [1]}, "draw must be one integer"),
        ({"divergence": True}, "divergence must be one integer"),
    ],
)
def test_a_transition_that_is_not_there_is_refused(small, which, message):
    with pytest.raises(ValueError, match=message):
        replay(small, **which)


def test_what_cannot_be_replayed_is_refused(small):
    sizes = {"num_warmup": 1, "num_samples": 1}
    for run, message in [
        (numpyro.infer.MCMC(NUTS(funnel), **sizes), r"a plain numpyro\.infer\.MCMC"),
        (lw.to_arviz(small), "Sample with leapwatch.MCMC, and pass that object"),
        (lw.MCMC(SA(funnel), **sizes), "Only NUTS and HMC .* used SA"),
        (lw.MCMC(NUTS(funnel), **sizes), r"Call mcmc\.run"),
    ]:
        with pytest.raises(ValueError, match=message):
            replay(run, draw=0)


def test_chains_on_their_own_devices_and_no_early_imports():
    script = """
import sys
import jax
jax.config.update("jax_num_cpu_devices", 2)
import numpy as np
from numpyro.infer import HMC
import leapwatch as lw
import leapwatch._plots.api
from leapwatch._replay.api import replay
assert not {"arviz", "xarray", "matplotlib"} & set(sys.modules)
kernel = HMC(potential_fn=lambda z: z**2, num_steps=3, trajectory_length=None, step_size=0.3)
mcmc = lw.MCMC(kernel, num_warmup=0, num_samples=5, num_chains=2, progress_bar=False)
mcmc.run(jax.random.key(0), init_params=np.ones(2, np.float32))
for (chain, draw), drawn in np.ndenumerate(mcmc.get_samples(group_by_chain=True)):
    path = replay(mcmc, chain=chain, draw=draw)
    assert abs(path["position"]["Param:0"].sel(step=path.attrs["chosen_step"]) - drawn) < 1e-5
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
