"""Models that are not the one meant, and chains that are not where the posterior is."""

import dataclasses
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import NUTS

import leapwatch as lw
from leapwatch._inspection.target import Target
from tests.models import later, noise
from tests.models.detectors import found_at
from tests.models.diagnose import Case
from tests.models.meant import CASES
from tests.models.small import KEY
from tests.models.traces import kinds, text


def examined(name, **changes):
    case = dataclasses.replace(CASES[name], **{"warmup": 300, "draws": 300, **changes})
    report = case.diagnose(case.run())
    assert case.is_answered_by(report), report
    return case, report


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("explicit_infinity", "high=None"),
        ("one_minus_cdf", "log_ndtr"),
        ("outcome_left_out", "obs="),
        ("counts_in_the_millions", "In float64 the scatter is gone"),
    ],
)
def test_check_names_the_cause_and_its_cure(name, words):
    report = lw.check(CASES[name].model)
    assert CASES[name].is_answered_by(report), report
    assert words in text(report)
    assert "jnp.where" not in text(report)


def test_a_prior_that_rules_out_the_fit_opens_the_report():
    _, report = examined("line_far_from_zero", chains=2, draws=500)
    assert text(report).startswith("This is probably not the model that you meant")


def test_a_parameter_that_has_run_off_into_rounding_noise_is_named():
    target = Target(CASES["no_overdispersion"].model, (), {})
    finding, *_ = found_at(target, np.array([2.5, 0.4, 16]) + 0.01 * noise(0, 8, 3))
    assert (finding.kind, finding.sites[0]) == ("precision", "phi")
    assert '"phi" has run off' in finding.message


@pytest.mark.filterwarnings("ignore:Continuous inference poorly handles")
@pytest.mark.parametrize("name", ["wave", "bearing_due_south"])
def test_a_missed_part_of_the_posterior_is_distrusted_and_the_fix_finds_it(name):
    case, report = examined(name)
    assert report.trustworthy is False
    assert case.truth(case.following(report.findings[0]).run().get_samples())


@pytest.mark.parametrize(("height", "trusted"), [(40, False), (-20, True)])
def test_a_mode_that_no_chain_found_is_sought_and_counts_only_if_it_has_mass(height, trusted):
    def model():
        x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), (2,)))
        other = height - jnp.sum(x**2) / 0.02
        numpyro.factor("modes", jnp.logaddexp(-jnp.sum((x - 1.2) ** 2) / 2e-4, other))

    report = lw.diagnose(Case(model, chains=2, starts={"x": np.full((2, 2), 1.2)}).run())
    assert report.trustworthy is trusted
    assert ("No chain has reached a mode" in text(report)) != trusted


def test_a_path_that_rounds_ordered_values_into_one_is_not_blamed_on_the_model():
    def model():
        loc = numpyro.sample("loc", dist.ImproperUniform(dist.constraints.ordered_vector, (), (2,)))
        numpyro.factor("prior", dist.Normal(3, 1).log_prob(loc).sum())

    target = Target(model, (), {})
    assert target.is_rounded_off_support(np.array([3, -30], np.float32))
    assert not target.is_rounded_off_support(np.array([3, -3], np.float32))

    kernel = NUTS(model, step_size=8.0, adapt_step_size=False)
    mcmc = lw.MCMC(kernel, num_warmup=0, num_samples=200, progress_bar=False)
    mcmc.run(KEY, init_params={"loc": jnp.array([3.0, 0.5])})
    assert "nonfinite-value" not in kinds(lw.diagnose(mcmc))


def test_chains_that_never_arrive_are_told_so_early_in_warmup():
    reached = [0, 0]

    def stop(progress):
        reached[progress.chain] = progress.iteration
        if min(reached) >= 125:
            raise lw.StopSampling

    kernel = NUTS(CASES["raw_units_and_heavy_tails"].model, max_tree_depth=6)
    sizes = {"num_warmup": 1000, "num_samples": 1000, "num_chains": 2, "progress_rate": 25}
    mcmc = lw.MCMC(kernel, callbacks=stop, progress_bar=False, **sizes)
    mcmc.run(KEY)
    report = lw.diagnose(mcmc, progress_bar=False)
    assert (kinds(report)[0], report.bottleneck) == ("scale", "geometry")
    assert "have not reached the posterior" in report.findings[0].message
    assert report.findings[0].sites[0] == "slopes"
    with warnings.catch_warnings(action="error"):
        jax.eval_shape(lambda key: NUTS(kernel.model, **report.findings[0].fix).init(key, 9), KEY)


def test_a_mask_that_hides_every_observation_leaves_no_data():
    case = later.FAULTY["everything_masked"]
    assert "A mask hides every observation" in lw.check(case.model).findings[0].message
    assert not lw.check(later.SOUND["some_rows_masked"].model).findings


def test_a_coarsely_rounded_term_is_not_taken_for_a_clamped_one():
    target = Target(later.FAULTY["twenty_million_trials"].model, (), {})
    positions = np.linspace(-3e-4, 3e-4, 8)[:, None]
    assert [finding.kind for finding in found_at(target, positions)] == ["precision"]


def test_a_subsampled_plate_is_told_to_drop_its_subsample_size():
    def model():
        level = numpyro.sample("level", dist.Normal())
        with numpyro.plate("rows", 100, subsample_size=5):
            numpyro.sample("y", dist.Normal(level), obs=np.zeros(5))

    with pytest.raises(ValueError, match=r"^A plate has a subsample_size.*drop it"):
        lw.MCMC(NUTS(model), num_warmup=1, num_samples=1, progress_bar=False).run(KEY)
