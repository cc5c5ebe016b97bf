"""Runs with ``tune=True``, and the kernel that `tune` returns."""

import contextlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import numpyro.infer
import pytest
from numpyro import sample
from numpyro.infer import HMC, NUTS, BarkerMH, DiscreteHMCGibbs
from numpyro.infer.util import ParamInfo

import leapwatch as lw
from leapwatch._driver.results import state_of
from leapwatch._model.model import Model
from leapwatch._sampling.collapse import Collapse
from leapwatch._sampling.mcmc import request_of
from leapwatch._warmup import adaptation, plan
from leapwatch._warmup.kernel import tuned_copy
from leapwatch._warmup.moved import as_moved
from tests.models.diagnose import EFFECTS, ERRORS, schools
from tests.models.small import KEY, assert_identical, bowl

SIZES = {"num_warmup": 1000, "num_samples": 1000, "num_chains": 4, "progress_bar": False}


def run(kernel, *args, start=None, **options):
    mcmc = lw.MCMC(kernel, **{"tune": True, **SIZES, **options})
    mcmc.run(KEY, *args, init_params=start)
    return mcmc


@pytest.fixture(scope="module")
def mcmc():
    return run(NUTS(schools))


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


def test_warmup_ends_early_and_says_what_it_changed(mcmc):
    trace = lw.to_arviz(mcmc)
    assert trace.warmup_sample_stats.sizes["draw"] == trace.posterior.attrs["tuning_steps"] < 200
    report = lw.diagnose(mcmc)
    assert (report.trustworthy, report.findings) == (True, ())
    assert 'Non-centre "theta", which narrows with "tau"' in str(report)


def test_gradients_and_replays_are_in_the_models_own_variables(mcmc):
    trace, path = lw.to_arviz(mcmc), lw.replay(mcmc, draw=3)
    position, stored = (
        {s: x.values[0, 3] for s, x in g.items()}
        for g in (trace.unconstrained_posterior, trace.gradients)
    )
    lp, gradient = jax.jit(jax.value_and_grad(Model(schools, (), {}).density))(position)
    assert trace.sample_stats["lp"][0, 3] == pytest.approx(float(lp), abs=1e-3)
    assert path.attrs["matches_run"]
    for site in position:
        np.testing.assert_allclose(stored[site], gradient[site], rtol=1e-2, atol=1e-3)
        chosen = path["position"][site].sel(step=path.attrs["chosen_step"])
        np.testing.assert_allclose(chosen, position[site], atol=1e-3)


def test_a_checkpoint_resumes_in_warmup_bit_for_bit(mcmc, tmp_path):
    for at in (7, 20):

        def stop(progress, at=at):
            if progress.iteration >= at:
                raise lw.StopSampling

        assert run(NUTS(schools), checkpoint=tmp_path, callbacks=stop, progress_rate=3).stop_reason
    assert_identical(run(NUTS(schools), checkpoint=tmp_path).get_samples(), mcmc.get_samples())
    assert lw.open_trace(tmp_path).posterior.attrs["tuning_steps"] < 200
    with pytest.raises(ValueError, match="tune was True"):
        run(NUTS(schools), checkpoint=tmp_path, tune=False)


def test_warmup_and_then_run_sample_through_the_same_transform():
    mcmc = lw.MCMC(NUTS(schools), tune=True, **SIZES)
    mcmc.warmup(KEY)
    mcmc = pickle.loads(pickle.dumps(mcmc))
    mcmc.run(jax.random.key(1))
    assert np.mean(mcmc.get_samples()["tau"]) == pytest.approx(3.6, abs=0.4)


def test_a_tuned_kernel_pickles_and_runs_under_numpyro_from_dispersed_starts():
    kernel = NUTS(schools)
    tuned = pickle.loads(pickle.dumps(lw.tune(kernel, KEY, progress_bar=False)))
    assert kernel._sample_fn is None
    assert tuned.changes[0].startswith('Non-centre "theta"')
    assert [trial.kept for trial in tuned.trials][-2:] == [False, True]
    assert "window 1" in str(tuned)
    stock = numpyro.infer.MCMC(
        tuned.kernel, **SIZES | {"num_warmup": 150, "chain_method": "vectorized"}
    )
    stock.run(KEY)
    assert np.mean(stock.get_samples()["tau"]) == pytest.approx(3.6, abs=0.4)
    tuned.kernel._model = lambda: sample("mu", dist.Normal().expand([2]))
    with pytest.raises(ValueError, match='tuned where "mu" had shape'):
        jax.eval_shape(lambda key: tuned.kernel.init(key, 10), KEY)


def funnel(z):
    return z[0] ** 2 / 18 + jnp.sum(z[1:] ** 2 * jnp.exp(-z[0]) + z[0]) / 2


def test_one_chain_of_a_bare_potential_gets_the_tails_of_neals_funnel():
    mcmc = run(NUTS(potential_fn=funnel), start=np.full(10, 0.5), num_chains=1, num_samples=8000)
    tails = np.quantile(mcmc.get_samples()[:, 0], [0.01, 0.99])
    np.testing.assert_allclose(tails, [-6.98, 6.98], atol=0.5)


def test_vectorized_hmc_is_tuned_too():
    precision = np.linalg.inv(0.995 + 0.005 * np.eye(3))
    kernel, start = HMC(potential_fn=lambda x: x @ precision @ x / 2), np.arange(12.0).reshape(4, 3)
    draws = run(kernel, start=start, chain_method="vectorized").get_samples(True)
    np.testing.assert_allclose(np.cov(draws.reshape(-1, 3).T), np.linalg.inv(precision), atol=0.15)
    assert np.corrcoef(draws[0, 1:, 0], draws[0, :-1, 0])[0, 1] < 0.4


def mirrored(shift):
    sample("y", dist.Normal(sample("c", dist.Normal(0, 3)) ** 2, 0.1), obs=1 + shift)
    sample("narrow", dist.Normal(0, 1e-5))


def test_two_modes_stay_in_sight_after_tuning_and_on_other_data():
    before = run(NUTS(mirrored), 0.0, num_chains=8, num_samples=200, jit_model_args=True)
    tuned = lw.tune(NUTS(mirrored), KEY, run=before, progress_bar=False)
    after = run(tuned.kernel, 1.0, tune=False, num_chains=8, num_samples=200, jit_model_args=True)
    assert isinstance(after.sampler, NUTS)
    assert tuned.changes
    for mcmc in (before, after):
        report = lw.diagnose(lw.to_arviz(mcmc))
        assert report.trustworthy is False
        assert "separate modes" in report.findings[0].message


def test_tune_reports_a_mode_that_its_chains_missed():
    def model():
        x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), (2,)))
        other = 40 - jnp.sum(x**2) / 0.02
        numpyro.factor("modes", jnp.logaddexp(-jnp.sum((x - 1.2) ** 2) / 2e-4, other))

    start = numpyro.infer.init_to_value(values={"x": jnp.full(2, 1.2)})
    [finding] = lw.tune(NUTS(model, init_strategy=start), KEY, progress_bar=False).findings
    assert "No chain has reached a mode" in finding.message


@pytest.mark.parametrize("depth", [30, 500])
def test_a_chain_stranded_far_below_the_others_is_restarted_and_that_is_said(depth):
    def pit(x):
        return jnp.minimum(jnp.sum(x**2), 2 * depth + jnp.sum((x - 100) ** 2)) / 2

    mcmc = run(NUTS(potential_fn=pit), start=np.array([[0.0, 1], [1, 0], [1, 1], [100, 100]]))
    assert np.abs(mcmc.get_samples()).max() < 6
    assert "Restart 1 chain" in str(lw.diagnose(mcmc))


def test_a_wide_mode_of_equal_mass_keeps_its_chains_though_its_density_is_far_lower():
    def sides(z):
        width = jnp.where(z[0] > 0, 1, 0.005)
        return (jnp.abs(z[0]) - 2) ** 2 / 0.02 + jnp.sum((z[1:] / width) ** 2 / 2 + jnp.log(width))

    start = np.full((4, 41), 0.004)
    start[:, 0] = -2, 2, -2, 2
    kernel = NUTS(potential_fn=sides, max_tree_depth=6)
    mcmc = run(kernel, start=start, num_warmup=300, num_samples=20)
    assert np.sign(mcmc.get_samples(True)[:, -1, 0]).tolist() == [-1, 1, -1, 1]


def test_a_start_that_initialize_model_gave_is_taken_also_with_a_checkpoint(tmp_path):
    start = ParamInfo(np.full(3, 50.0), np.float32(3750), np.full(3, 50.0))
    sizes = {"num_chains": 1, "num_warmup": 4, "num_samples": 4, "save_warmup": True}
    mcmc = run(NUTS(potential_fn=bowl), start=start, checkpoint=tmp_path, **sizes)
    assert state_of(mcmc).rows["warmup"].rows(0)["draws"]["Param:0"][0].min() > 5


def test_each_phase_has_its_own_deepest_tree():
    kernel = NUTS(potential_fn=bowl, max_tree_depth=(1, 4), target_accept_prob=0.95)
    rows = state_of(run(kernel, start=np.ones(30), num_chains=1, num_samples=50)).rows
    warm, kept = (rows[phase].rows(0)["stats"] for phase in ("warmup", "sampling"))
    assert warm["tree_depth"].max() == 1 < kept["tree_depth"].max()
    np.testing.assert_array_equal(kept["reached_max_treedepth"], kept["tree_depth"] == 4)


@pytest.mark.parametrize("how", ["numpyro", "tuned"])
def test_another_object_goes_on_from_the_last_state(mcmc, how):
    sizes = SIZES | {"num_samples": 200, "chain_method": "vectorized"}
    other = lw.MCMC(NUTS(schools), tune=True, **SIZES)
    if how == "numpyro":
        other = numpyro.infer.MCMC(NUTS(schools), **sizes)
    other.post_warmup_state = pickle.loads(pickle.dumps(mcmc.last_state))
    other.run(KEY, extra_fields=("accept_prob", "adapt_state.step_size"))
    fields = other.get_extra_fields(True)
    assert np.mean(other.get_samples()["mu"]) == pytest.approx(4.4, abs=1.5)
    assert fields["accept_prob"].mean() > 0.7
    assert not np.ptp(fields["adapt_state.step_size"], axis=1).any()


def switched():
    side = sample("side", dist.Bernoulli(0.5))
    sample("level", dist.Normal(1.5 * side, 1))
    sample("narrow", dist.Normal(0, 1e-3))


@pytest.mark.filterwarnings("ignore:Some algorithms will automatically enumerate")
def test_a_tuned_kernel_serves_inside_a_gibbs_kernel():
    kernel = tuned_copy(NUTS(switched))
    linear = {"shift": np.zeros(2), "scale": np.array([1, 1e-3]), "stretch": np.ones(0)}
    transform = linear | {"directions": np.zeros((0, 2)), "effects": {}, "blocks": []}
    kernel.learned = {"shapes": {"level": (), "narrow": ()}, "wiring": {}, "transform": transform}
    gibbs = numpyro.infer.MCMC(
        DiscreteHMCGibbs(kernel), num_warmup=200, num_samples=8000, progress_bar=False
    )
    gibbs.run(KEY)
    draws = jax.device_get(gibbs.get_samples())
    noise = draws["level"] - 1.5 * draws["side"]
    np.testing.assert_allclose([draws["side"].mean(), noise.std()], [0.5, 1], atol=0.04)


def test_the_draws_can_be_had_in_the_variables_that_the_sampler_moved_in(mcmc):
    state, layout = state_of(mcmc), Model(schools, (), {}).survey.layout
    rows = state.rows["sampling"].rows(0)
    x, g = (
        np.column_stack([rows[group][site] for site in layout.shapes])
        for group in ("positions", "gradients")
    )
    y, slope = as_moved(request_of(mcmc).kernel, state.states[0], ((), {}), layout, x, g)
    np.testing.assert_allclose(y[:, :2], x[:, :2], atol=1e-5)
    np.testing.assert_allclose(slope[:, 2:], -y[:, 2:], atol=0.05)


def test_an_iteration_of_several_transitions_counts_them_all_and_replays_one(monkeypatch):
    monkeypatch.setattr(plan, "repeats", lambda *_: 2)
    mcmc = run(NUTS(schools), num_samples=300)
    stats = lw.to_arviz(mcmc).sample_stats
    assert np.mean(mcmc.get_samples()["tau"]) == pytest.approx(3.6, abs=0.4)
    assert (stats["n_gradients"] == stats["n_steps"]).all()
    assert stats["n_steps"].mean() > 2.5 * (2 ** stats["tree_depth"] - 1).mean()
    assert lw.replay(mcmc, draw=3).attrs["matches_run"]
    assert "Make 3 transitions for each draw" in lw.to_arviz(mcmc).posterior.attrs["tuning_changes"]


def test_a_tuned_kernel_that_only_diverges_gives_way_to_numpyros(monkeypatch, capsys):
    def with_a_huge_step(chains, *rest, final=adaptation.final):
        return [chain._replace(step=1e6) for chain in final(chains, *rest)]

    monkeypatch.setattr(adaptation, "final", with_a_huge_step)
    seen, sizes = [], {"num_warmup": 300, "num_samples": 3000, "num_chains": 2}
    mcmc = run(NUTS(schools), callbacks=seen.append, progress_rate=70, **sizes)
    assert "again without tuning, because chain" in capsys.readouterr().err
    assert_identical(mcmc.get_samples(), run(NUTS(schools), tune=False, **sizes).get_samples())
    assert mcmc.stop_reason is None
    assert "tuned" not in state_of(mcmc).sampler
    assert sum(len(each.stats["lp"]) for each in seen) < 2 * (3300 + 300 + 210)


@pytest.mark.parametrize("chunk", [1, 7, 100, 400])
@pytest.mark.parametrize(("longest", "collapses"), [(99, False), (100, True)])
def test_only_a_long_stretch_of_divergences_is_a_collapse(chunk, longest, collapses):
    diverging, collapse = (
        np.repeat([False, True, False, True, False], [5, 99, 1, longest, 9]),
        Collapse(),
    )
    with contextlib.suppress(lw.StopSampling):
        for first in range(0, len(diverging), chunk):
            stats = {"diverging": diverging[first : first + chunk]}
            collapse(lw.Progress(0, "sampling", first, 1000, lw.Timing(), {}, stats=stats))
    assert bool(collapse.reason) == collapses


def latent_gp():
    x = np.linspace(0, 5, 12)
    length, sd = sample("length", dist.LogNormal(0, 0.5)), sample("sd", dist.LogNormal(-3, 1))
    root = jnp.linalg.cholesky(jnp.exp(-np.abs(x[:, None] - x) / length))
    sample("y", dist.Normal(root @ sample("z", dist.Normal().expand([12])), sd), obs=np.sin(x))


def test_a_whitened_latent_process_mixes_as_if_it_were_integrated_out(tmp_path):
    mcmc = run(NUTS(latent_gp), num_samples=400, checkpoint=tmp_path)
    assert "integrate" in lw.to_arviz(mcmc).posterior.attrs["tuning_changes"]
    assert mcmc.timing.compilations == 2
    assert lw.replay(mcmc, draw=3).attrs["matches_run"]
    # The exact posterior, on a grid of the two logarithms.
    x, grid = np.linspace(0, 5, 12), np.mgrid[-2:3:50j, -8:1:50j].reshape(2, -1)
    length, sd = np.exp(grid)[..., None, None]
    covariance = np.exp(-np.abs(x[:, None] - x) / length) + sd**2 * np.eye(12)
    misfit = np.linalg.solve(covariance, np.sin(x)) @ np.sin(x) + np.linalg.slogdet(covariance)[1]
    weights = np.exp(-(misfit + (grid[0] / 0.5) ** 2 + (grid[1] + 3) ** 2) / 2)
    for site, values in zip(("length", "sd"), grid, strict=True):
        draws, mean = np.log(mcmc.get_samples()[site]), np.average(values, weights=weights)
        spread = np.average((values - mean) ** 2, weights=weights) ** 0.5
        np.testing.assert_allclose([draws.mean(), draws.std()], [mean, spread], atol=0.12 * spread)
    longer = run(NUTS(latent_gp), num_samples=450, checkpoint=tmp_path)
    kept = jax.tree.map(lambda draws: draws[:, :400], longer.get_samples(True))
    assert_identical(kept, mcmc.get_samples(True))


def test_a_kernel_that_needs_no_change_comes_back_as_it_is_even_if_cut_short():
    kernel = NUTS(potential_fn=bowl)
    for limit, reason in ((None, None), (0, "time limit of 0 s reached")):
        tuned = lw.tune(kernel, KEY, init_params=np.zeros(3), time_limit=limit, progress_bar=False)
        assert (tuned.kernel, tuned.changes, tuned.stop_reason) == (kernel, (), reason)


@pytest.mark.filterwarnings("ignore:Out-of-support")
def test_wrong_numbers_are_refused_with_the_finding():
    def model(y):
        sample("y", dist.Normal(sample("mean", dist.Normal())), obs=y)

    with pytest.raises(ValueError, match=r"no tuning can cure: \[bad-data\]"):
        lw.tune(NUTS(model), KEY, model_args=(np.array([1.0, np.nan]),), progress_bar=False)


@pytest.mark.parametrize(
    ("kernel", "options", "message"),
    [
        (BarkerMH(potential_fn=bowl), {}, "takes NUTS.*not BarkerMH"),
        (schools, {}, "takes NUTS.*not function"),
        (NUTS(potential_fn=bowl), {"progress_bar": False}, "needs init_params"),
        (NUTS(schools), {"model_args": np.ones(2)}, "must be a tuple"),
        (NUTS(schools), {"time_limit": -1}, "zero or more seconds"),
    ],
)
def test_a_wrong_argument_is_named(kernel, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lw.tune(kernel, jax.random.PRNGKey(0), **options)
