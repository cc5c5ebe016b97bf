import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leapwatch as lw
from leapwatch._compat.jax import enable_x64
from tests.models.small import KEY

SCALES = np.array([0.1, 1.0, 10.0], np.float32)
START = {"x": jnp.ones(3)}


def log_density(position):
    return -jnp.sum((position["x"] / SCALES) ** 2) / 2


@pytest.fixture(scope="module")
def nuts():
    wrapped, heard = lw.timed_density(log_density), []
    run = lw.run_blackjax(
        blackjax.nuts,
        wrapped,
        lambda key: {"x": jax.random.normal(key, (3,))},
        KEY,
        num_warmup=300,
        num_samples=600,
        num_chains=2,
        callbacks=heard.append,
    )
    return run, wrapped, heard


def test_nuts_adapts_and_samples_the_target(nuts):
    run, _, _ = nuts
    trace = lw.to_arviz(run)
    np.testing.assert_allclose(np.std(run.get_samples()["x"], axis=0), SCALES, rtol=0.15)
    np.testing.assert_allclose(trace.inverse_mass_matrix["x"] / SCALES**2, 1, atol=0.6)
    np.testing.assert_allclose(trace.gradients["x"], -trace.posterior["x"] / SCALES**2, rtol=1e-5)
    assert trace.posterior["x"].shape == (2, 600, 3)
    assert trace.sample_stats.attrs["sampler"] == "blackjax.nuts"


def test_callbacks_and_the_wrapper_hear_of_the_run(nuts):
    run, wrapped, heard = nuts
    draws = [p.draws["x"] for p in heard if p.chain == 1 and p.phase == "sampling"]
    np.testing.assert_array_equal(np.concatenate(draws), run.get_samples(chain=1)["x"])
    assert run.timing.compilations == 1
    assert wrapped.timing.gradient == run.timing.gradient is not None


def test_diagnose_takes_the_result(nuts):
    assert lw.diagnose(nuts[0]).findings == ()


def test_warmup_and_draws_are_those_of_blackjax_itself():
    settings = {"num_integration_steps": 3}
    with enable_x64():
        start = {"x": jnp.ones(3)}
        run = lw.run_blackjax(
            blackjax.hmc, log_density, start, KEY, num_warmup=30, num_samples=20, **settings
        )
        warmup_key, sampling_key, _ = jax.random.split(jax.random.split(KEY, 1)[0], 3)
        adaptation = blackjax.window_adaptation(blackjax.hmc, log_density, **settings)
        (state, parameters), _ = adaptation.run(warmup_key, start, 30)
        _, (states, _) = blackjax.util.run_inference_algorithm(
            sampling_key, blackjax.hmc(log_density, **parameters), 20, initial_state=state
        )
        np.testing.assert_allclose(run.get_samples()["x"], states.position["x"], rtol=1e-6)
    assert len(np.unique(states.position["x"][:, 0])) > 5


def test_an_integrator_of_higher_order_counts_all_its_gradients():
    run = lw.run_blackjax(
        blackjax.hmc,
        log_density,
        START,
        KEY,
        num_warmup=0,
        num_samples=10,
        step_size=0.05,
        num_integration_steps=4,
        integrator=blackjax.mcmc.integrators.yoshida,
    )
    assert run.timing.gradients_per_iteration == pytest.approx(12)


def test_other_kernels_are_timed_by_the_iteration_and_can_be_stopped(capsys):
    def stop(progress):
        if progress.phase == "sampling":
            raise lw.StopSampling("enough")

    run = lw.run_blackjax(
        blackjax.mala,
        lambda x: -jnp.sum(x**2) / 2,
        np.zeros(2, int),
        jax.random.PRNGKey(0),
        num_warmup=5,
        num_samples=10**6,
        step_size=0.5,
        callbacks=stop,
    )
    assert run.stop_reason == "enough"
    assert 0 < len(run.get_samples()) < 10**6
    assert run.timing.gradient is None
    assert "An iteration took" in capsys.readouterr().err


def test_a_built_kernel_or_an_impossible_start_is_refused_with_the_fix():
    sizes = {"num_warmup": 5, "num_samples": 5}
    built = blackjax.mala(log_density, 0.1)
    with pytest.raises(TypeError, match=r"run_blackjax\(blackjax.nuts"):
        lw.run_blackjax(built, log_density, START, KEY, **sizes)
    with pytest.raises(ValueError, match="not finite at the starting position"):
        lw.run_blackjax(blackjax.mala, jnp.log, -1.0, KEY, step_size=0.1, **sizes)


@pytest.mark.skipif(not hasattr(blackjax, "mhmc"), reason="this BlackJAX has no mhmc")
def test_multinomial_hmc_is_adapted_and_timed_by_the_gradient():
    sizes = {"num_warmup": 300, "num_samples": 10, "num_integration_steps": 8}
    run = lw.run_blackjax(blackjax.mhmc, log_density, START, KEY, **sizes)
    masses = lw.to_arviz(run).inverse_mass_matrix["x"].values[0]
    assert masses[2] > 100 * masses[0]
    assert run.timing.gradients_per_iteration == pytest.approx(8)


def test_a_rejected_proposal_leaves_the_energy_of_the_start():
    sizes = {"num_warmup": 0, "num_samples": 200, "num_integration_steps": 3, "step_size": 1.0}
    run = lw.run_blackjax(blackjax.hmc, log_density, {"x": jnp.zeros(3)}, KEY, **sizes)
    stats = lw.to_arviz(run).sample_stats
    assert stats["acceptance_rate"].max() < 1e-3
    # What is left is the kinetic energy of three standard normal momenta.
    assert float((stats["energy"] + stats["lp"]).mean()) == pytest.approx(1.5, abs=0.3)
