"""What `tune` keeps, rejects, refuses and reports."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample
from numpyro.infer import HMC, NUTS, BarkerMH

import leapwatch as lw
from leapwatch._driver import loop_cache
from leapwatch._tune import mass, pilots, search
from leapwatch._tune.draws import Draws
from leapwatch._tune.pilots import Pilots
from leapwatch._tune.trial import Trial
from tests.models.diagnose import detectors, well_measured_groups
from tests.models.small import KEY, assert_identical, bowl

LOOPS = loop_cache.SharedLoops()
PRECISION = np.linalg.inv(0.995 + 0.005 * np.eye(3)).astype(np.float32)
START = np.zeros(3, np.float32)


@pytest.fixture(autouse=True)
def loops_kept_between_tests(_no_shared_loops, monkeypatch):
    monkeypatch.setattr(loop_cache, "shared", LOOPS)


def ridge(x):
    return x @ PRECISION @ x / 2


def tune(potential, start=START, **options):
    kernel = NUTS(potential_fn=potential)
    return kernel, lw.tune(kernel, KEY, init_params=start, progress_bar=False, **options)


def sampled(kernel, *args):
    mcmc = lw.MCMC(kernel, num_warmup=200, num_samples=1000, num_chains=2, progress_bar=False)
    mcmc.run(KEY, *args)
    return mcmc


def test_a_ridge_gets_a_dense_matrix_and_the_same_key_the_same_kernel(fake_clock):
    (kernel, first), (_, again) = tune(ridge), tune(ridge)
    assert kernel._sample_fn is None
    assert first.trials == again.trials
    assert_identical(first.kernel._inverse_mass_matrix, again.kernel._inverse_mass_matrix)
    mcmc = sampled(first.kernel)
    np.testing.assert_allclose(np.cov(mcmc.get_samples().T), np.linalg.inv(PRECISION), atol=0.15)
    assert lw.to_arviz(mcmc).sample_stats["n_steps"].mean() < 8


def test_a_kernel_that_nothing_beats_comes_back_as_it_is():
    kernel, tuned = tune(bowl)
    assert tuned.kernel is kernel
    assert not tuned.changes
    assert not tuned.findings
    assert "Nothing beat the kernel given" in str(tuned)


def test_a_candidate_that_is_worse_is_rejected(monkeypatch):
    wrong = np.diag([1e3, 1, 1e-3])
    monkeypatch.setattr(mass, "from_gradients", lambda draws, *_: {tuple(draws.x): wrong})
    kernel, tuned = tune(ridge)
    assert tuned.kernel is kernel
    assert [trial.kept for trial in tuned.trials] == [True, False]
    assert "abandoned" in str(tuned)


def test_a_candidate_under_which_a_solver_fails_is_abandoned(monkeypatch):
    def fail(*_):
        raise jax.errors.JaxRuntimeError("The maximum number of solver steps was reached.")

    monkeypatch.setattr(pilots, "Driver", lambda *_, **__: SimpleNamespace(run=fail))
    kernel, tuned = tune(ridge)
    assert tuned.kernel is kernel
    assert tuned.trials[1].ess is None


def test_a_first_pilot_that_never_moves_is_cured():
    frozen = NUTS(potential_fn=ridge, step_size=1e4, adapt_step_size=False, adapt_mass_matrix=False)
    tuned = lw.tune(frozen, KEY, init_params=START, progress_bar=False)
    assert np.std(sampled(tuned.kernel).get_samples()) > 0.5


def trial(divergences=0, cost=1.0):
    x = {"x": np.random.default_rng(0).normal(size=1000)}
    return Trial(None, Draws(x, x), 4, 7000, divergences, cost)


def test_divergences_and_costly_gradients_count_against_a_trial_but_timing_noise_does_not():
    assert trial(divergences=5).gain_over(trial()) < 1 / search.CHANCE
    assert trial(cost=3.0).gain_over(trial()) == pytest.approx(1 / 3)
    assert trial(cost=1.2).gain_over(trial()) == 1


def test_a_funnel_within_one_bare_vector_is_straightened():
    def funnel(z):
        return z[0] ** 2 / 18 + jnp.sum(z[1:] ** 2 * jnp.exp(-z[0]) + z[0]) / 2

    _, tuned = tune(funnel, np.full(6, 0.5, np.float32))
    assert np.std(sampled(tuned.kernel).get_samples()[:, 0]) == pytest.approx(3, rel=0.1)


def test_hmc_gets_a_trajectory_length_that_suits_its_new_matrix():
    kernel = HMC(potential_fn=lambda p: ridge(p["x"]))
    tuned = lw.tune(kernel, KEY, init_params={"x": START}, progress_bar=False)
    assert not isinstance(tuned.kernel, NUTS)
    draws = np.asarray(sampled(tuned.kernel).get_samples()["x"][:, 0])
    assert np.corrcoef(draws[1:], draws[:-1])[0, 1] < 0.3


def test_separate_modes_are_reported_and_stay_in_sight():
    def two_wells(x):
        return 50 * jnp.sum((x[:1] ** 2 - 1) ** 2) + bowl(x[1:])

    kernel, tuned = tune(two_wells)
    assert tuned.kernel is kernel
    assert "separate modes" in str(tuned)
    assert tuned.findings[0].kind == "poor-mixing"


def test_chains_are_started_away_from_a_mode_that_holds_nothing():
    def pit(x):
        return (
            50 * (x[0] ** 2 - 1) ** 2 - 30 * jnp.tanh(5 * x[0]) * (jnp.abs(x[0]) > -1) + bowl(x[1:])
        )

    _, tuned = tune(pit, np.array([-0.6, 0, 0], np.float32))
    assert "next to no probability" in " ".join(tuned.summary)
    assert (sampled(tuned.kernel).get_samples()[:, 0] > 0).all()


def test_it_starts_from_a_run_that_was_stopped_in_warmup():
    def stop(progress):
        if progress.iteration >= 200:
            raise lw.StopSampling

    sizes = {"num_warmup": 1000, "num_samples": 1000, "progress_rate": 100}
    run = lw.MCMC(NUTS(potential_fn=ridge), callbacks=stop, progress_bar=False, **sizes)
    run.run(KEY, init_params=START)
    _, tuned = tune(ridge, None, run=run)
    assert tuned.trials[0].name == "the run given"
    assert "dense" in tuned.changes[0]
    with pytest.raises(ValueError, match="not this model's"):
        tune(bowl, run=run)


@pytest.mark.parametrize("reason", ["interrupted", "time limit of 60 s reached"])
def test_cut_short_it_returns_the_best_so_far(reason, monkeypatch, fake_clock):
    run, done = Pilots.run, []

    def once(*args):
        if done and reason == "interrupted":
            raise KeyboardInterrupt
        fake_clock.advance(100 * len(done))
        done.append(run(*args))
        return done[-1]

    monkeypatch.setattr(Pilots, "run", once)
    monkeypatch.setattr(search, "_NEEDS_DENSE", np.inf)
    _, tuned = tune(ridge, time_limit=60)
    assert tuned.stop_reason == reason
    assert [(t.name, t.kept) for t in tuned.trials] == [("as given", False), ("dense mass", True)]
    assert reason in " ".join(tuned.summary)


def test_with_no_time_it_returns_the_kernel_given():
    kernel, tuned = tune(ridge, time_limit=0)
    assert (tuned.kernel, tuned.trials, tuned.gradients) == (kernel, (), 0)


def test_a_model_that_was_non_centred_by_hand_is_centred():
    tuned = lw.tune(NUTS(well_measured_groups), KEY, progress_bar=False)
    assert tuned.changes[0].startswith('Centre "z"')
    assert {finding.kind for finding in tuned.findings} <= {"divergences"}


def test_an_unidentified_model_is_reported_even_if_it_can_be_sampled():
    tuned = lw.tune(NUTS(detectors), KEY, progress_bar=False)
    assert tuned.findings[0].kind == "unidentified"


def test_an_improper_model_is_reported_and_not_tuned():
    def flat():
        slope = sample("slope", dist.ImproperUniform(dist.constraints.real, (), ()))
        sample("y", dist.Bernoulli(logits=slope * np.array([-1.0, 1, 2])), obs=np.array([0, 1, 1]))

    kernel = NUTS(flat)
    tuned = lw.tune(kernel, KEY, progress_bar=False)
    assert (tuned.kernel, tuned.findings[0].kind) == (kernel, "improper")


def test_wrong_numbers_are_refused_with_the_finding():
    def model(y):
        sample("y", dist.Normal(sample("mean", dist.Normal())), obs=y)

    with pytest.raises(ValueError, match=r"no tuning can cure: \[bad-data\]"):
        lw.tune(NUTS(model), KEY, model_args=(np.array([1.0, np.nan]),), progress_bar=False)
    with pytest.raises(ValueError, match="not finite at init_params"):
        tune(lambda x: jnp.sum(jnp.log(x)))


@pytest.mark.parametrize(
    ("kernel", "options", "message"),
    [
        (BarkerMH(potential_fn=bowl), {}, "takes NUTS.*not BarkerMH"),
        (detectors, {}, "takes NUTS.*not function"),
        (NUTS(potential_fn=bowl), {}, "needs init_params"),
        (NUTS(detectors), {"model_args": np.ones(2)}, "must be a tuple"),
        (NUTS(detectors), {"time_limit": -1}, "zero or more seconds"),
    ],
)
def test_a_wrong_argument_is_named(kernel, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lw.tune(kernel, jax.random.PRNGKey(0), **options)
