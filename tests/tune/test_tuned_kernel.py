"""The kernel that `tune` returns works wherever NumPyro's own does."""

import pickle

import jax
import numpy as np
import numpyro.infer
import pytest
from numpyro.infer import NUTS, Predictive, log_likelihood

import leapwatch as lw
from tests.models.diagnose import EFFECTS, ERRORS, neal, schools
from tests.models.small import KEY, assert_identical

SIZES = {"num_warmup": 200, "num_samples": 1000, "num_chains": 4, "progress_bar": False}


@pytest.fixture(scope="module")
def tuned():
    return lw.tune(NUTS(schools), KEY, progress_bar=False)


@pytest.fixture(scope="module")
def mcmc(tuned):
    mcmc = lw.MCMC(tuned.kernel, **SIZES)
    mcmc.run(KEY)
    return mcmc


def test_a_funnel_is_non_centred_and_the_change_is_put_in_words(tuned):
    assert tuned.changes[0].startswith(
        'Non-centre "theta": sample (theta − mu) ÷ exp(c × unconstrained(tau)) in its place'
    )
    assert sum(trial.kept for trial in tuned.trials) == 1
    assert not tuned.trials[0].kept
    for text in (str(tuned), tuned._repr_html_()):
        assert all(
            trial.name.replace("'", "&#x27;") in text.replace("'", "&#x27;")
            for trial in tuned.trials
        )


def test_the_draws_are_the_users_posterior_with_its_neck(mcmc):
    draws = mcmc.get_samples()
    assert draws.keys() == {"mu", "tau", "theta"}
    # With theta and mu integrated out, tau's posterior is a sum over a grid.
    tau = np.linspace(0.005, 60, 6000)
    variances = ERRORS**2 + tau[:, None] ** 2
    precision = (1 / variances).sum(1) + 1 / 25
    fit = (EFFECTS / variances).sum(1) ** 2 / precision - (EFFECTS**2 / variances).sum(1)
    weights = np.exp((fit - np.log(variances).sum(1) - np.log(precision)) / 2) / (25 + tau**2)
    weights /= weights.sum()
    assert np.mean(draws["tau"]) == pytest.approx(weights @ tau, abs=0.3)
    assert np.mean(draws["tau"] < 0.5) == pytest.approx(weights[tau < 0.5].sum(), abs=0.03)


def test_the_trace_has_the_users_names_and_says_where_its_gradients_are(mcmc):
    trace = lw.to_arviz(mcmc, log_likelihood=True)
    assert (
        trace.posterior["theta"].dims
        == trace.gradients["theta"].dims
        == ("chain", "draw", "school")
    )
    attrs = trace.sample_stats.attrs
    assert (attrs["sampler"], attrs["tuned"], attrs["gradient_space"]) == ("NUTS", 1, "tuned")
    expected = log_likelihood(schools, mcmc.get_samples(True), batch_ndims=2)["y"]
    np.testing.assert_allclose(trace.log_likelihood["y"], expected, rtol=1e-5)
    assert Predictive(mcmc.sampler.model, mcmc.get_samples())(KEY)["y"].shape == (4000, 8)


def test_it_can_be_replayed_and_diagnosed(mcmc):
    assert lw.replay(mcmc, draw=3).attrs["matches_run"]
    report = lw.diagnose(mcmc, progress_bar=False)
    assert {finding.kind for finding in report.findings} <= {"divergences"}


def test_numpyro_draws_the_same_from_a_pickled_copy(tuned, mcmc):
    copy = pickle.loads(pickle.dumps(tuned))
    assert str(copy) == str(tuned)
    stock = numpyro.infer.MCMC(copy.kernel, **SIZES | {"num_chains": 1})
    stock.run(jax.random.split(KEY, 4)[0])
    assert_identical(stock.get_samples(), mcmc.get_samples(chain=0))
    theirs, ours = (lw.to_arviz(run).gradients["theta"][0] for run in (stock, mcmc))
    assert np.median(np.abs(theirs - ours)) < 1e-3


def test_numpyro_can_vectorize_its_chains(tuned):
    sizes = SIZES | {"num_samples": 300, "chain_method": "vectorized"}
    stock = numpyro.infer.MCMC(pickle.loads(pickle.dumps(tuned.kernel)), **sizes)
    stock.run(KEY)
    assert np.mean(stock.get_samples()["mu"]) == pytest.approx(4.4, abs=0.6)


def test_other_shapes_of_data_are_refused(tuned):
    kernel = pickle.loads(pickle.dumps(tuned.kernel))
    kernel._model = neal
    with pytest.raises(ValueError, match='tuned where "mu" had shape'):
        kernel.init(KEY, 10)


def test_any_number_of_chains_start_apart_and_wider_than_the_posterior(tuned, mcmc):
    kernel = pickle.loads(pickle.dumps(tuned.kernel))
    starts = jax.jit(lambda keys: kernel.init(keys, 10).z)(jax.random.split(KEY, 300))["mu"]
    assert len(np.unique(starts)) > 290
    assert np.std(starts) > np.std(mcmc.get_samples()["mu"])


def test_init_params_are_in_the_models_own_variables(tuned):
    kernel = pickle.loads(pickle.dumps(tuned.kernel))
    given = {"mu": 1.0, "tau": 0.0, "theta": np.arange(8.0, dtype=np.float32)}
    state = kernel.init(KEY, 10, given)
    np.testing.assert_allclose(
        kernel.postprocess_fn((), {})(state.z)["theta"], given["theta"], atol=1e-5
    )


def test_a_checkpoint_resumes_and_tells_one_tuning_from_another(tuned, mcmc, tmp_path):
    def stop(progress):
        if progress.iteration >= 300:
            raise lw.StopSampling

    def run(kernel, **options):
        made = lw.MCMC(kernel, checkpoint=tmp_path, progress_rate=100, **SIZES, **options)
        made.run(KEY)
        return made

    assert run(tuned.kernel, callbacks=stop).stop_reason
    other = pickle.loads(pickle.dumps(tuned.kernel))
    other.centrings[0].power[0] += 0.1
    with pytest.raises(ValueError, match="other settings: centrings"):
        run(other)
    assert_identical(run(tuned.kernel).get_samples(), mcmc.get_samples())


def test_a_tuned_kernel_or_its_run_is_not_tuned_again(tuned, mcmc):
    with pytest.raises(ValueError, match="tuned already"):
        lw.tune(tuned.kernel, KEY)
    with pytest.raises(ValueError, match="run is of a tuned kernel"):
        lw.tune(NUTS(schools), KEY, run=mcmc)
