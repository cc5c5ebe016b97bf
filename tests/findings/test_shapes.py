"""Detectors that read the model, at exact or hand-made draws."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import sample

from leapwatch._findings.draws import correlation, funnel
from leapwatch._findings.evidence import Evidence
from leapwatch._findings.outcome import PASSED, Failed, NotRun
from leapwatch._findings.shape import (
    centred,
    latent_normal,
    missed_mode,
    non_centred,
    prior_conflict,
    shared_variance,
    symmetry,
)
from leapwatch._inspection.target import Target
from leapwatch._report.phrasebook import Draft, Phrasebook
from leapwatch._report.report import Kind
from tests.models import noise
from tests.models.detectors import diagnosis_of, evidence_of, found_at
from tests.models.diagnose import FAULTY
from tests.models.meant import CASES

SHAPE = (4, 300)
FLAT = dist.ImproperUniform(dist.constraints.real, (), ())


def message_of(outcome):
    return Phrasebook("NUTS").word(outcome.findings[0]).message


def neal():
    sample("x", dist.Normal(0, jnp.exp(sample("v", dist.Normal(0, 1.5)))).expand([3]))


def in_neals_funnel(lowest=-np.inf):
    v = 1.5 * noise(0, 40_000)
    v = v[v > lowest][:4000].reshape(4, 1000)
    return {"v": v, "x": np.exp(v)[..., None] * noise(1, 4, 1000, 3)}


def test_a_funnel_that_the_chains_have_covered_is_no_finding():
    found = diagnosis_of(neal, in_neals_funnel())
    assert (found.findings, found.verdict.trustworthy) == ((), True)


def test_a_funnel_whose_neck_is_missing_is_found_without_any_divergence():
    found = diagnosis_of(neal, in_neals_funnel(lowest=-1.5))
    assert (found.findings[0].kind, found.findings[0].sites) == ("funnel", ("x", "v"))
    assert "a funnel's neck is undersampled" in str(found.verdict)


def test_a_tuned_run_is_tested_for_a_funnel_in_its_samplers_variables():
    run = evidence_of(neal, in_neals_funnel(lowest=-1.5), tuned=1).run
    assert isinstance(funnel.detect(Evidence(run)), NotRun)
    left = funnel.detect(Evidence(run, as_moved=lambda run: run))
    assert "Tuning could not remove it" in message_of(left)
    z = np.concatenate([run.x[..., :1], run.x[..., 1:] / np.exp(run.x[..., :1])], axis=2)
    non_centred_run = replace(run, x=z, g=-z)
    assert funnel.detect(Evidence(run, as_moved=lambda _: non_centred_run)) is PASSED


@pytest.mark.parametrize(("width", "is_found"), [(0.2, True), (1e-4, False)])
def test_a_higher_peak_counts_by_its_mass_and_not_its_height(width, is_found):
    def model():
        x = sample("x", FLAT.expand([4]))
        # A peak 25 above the chains' mode, with a slope that leads up to it from afar.
        other = 25 - 4 * jnp.log1p(jnp.sum(x**2) / width**2) - 9 * jnp.sum(x**2)
        numpyro.factor("modes", jnp.logaddexp(-jnp.sum((x - 1.2) ** 2) / (2 * 0.05**2), other))

    outcome = missed_mode.detect(evidence_of(model, {"x": 1.2 + 0.05 * noise(0, *SHAPE, 4)}))
    assert isinstance(outcome, Failed) == is_found


@pytest.mark.parametrize(("weight", "is_trapped"), [(0.0, False), (-12.0, True)])
def test_a_chain_is_trapped_by_its_modes_mass_and_not_its_height(weight, is_trapped):
    def model():
        x = sample("x", FLAT.expand([41]))
        narrow, wide = (dist.Normal(at, sd).log_prob(x).sum() for at, sd in ((-9, 0.01), (9, 1)))
        numpyro.factor("modes", jnp.logaddexp(narrow, wide + weight))

    x = noise(0, 4, 1000, 41)
    x[:2], x[2:] = -9 + 0.01 * x[:2], 9 + x[2:]
    (finding,) = diagnosis_of(model, {"x": x}).findings
    assert "separate modes" in finding.message
    assert (finding.chains, bool(finding.fix)) == (((2, 3), True) if is_trapped else ((), False))


@pytest.mark.parametrize(("centre", "is_found"), [(0.0, True), (13.8, False)])
def test_a_prior_that_shifts_the_posterior_by_many_sds_is_a_conflict(centre, is_found):
    def model():
        sample("y", dist.Normal(sample("mean", dist.Normal(centre, 1)), 1), obs=14.0)

    exact = (centre + 14) / 2 + noise(0, *SHAPE) / np.sqrt(2)
    outcome = prior_conflict.detect(evidence_of(model, {"mean": exact}))
    assert isinstance(outcome, Failed) == is_found
    assert not is_found or "holds it below" in message_of(outcome)


@pytest.mark.parametrize(("half", "is_found"), [(300, True), (0.005, False)])
def test_a_prior_that_the_data_cannot_move_is_judged_by_a_trial_without_it(half, is_found):
    """A rate was given where a scale was meant, after Turing.jl#1639."""
    dose = np.geomspace(10, 6000, 12)
    y = dose / (half + dose) + 0.05 * noise(0, 12)

    def model():
        curve = dose / (sample("half", dist.Gamma(2, 400)) + dose)
        sample("y", dist.StudentT(3, curve, 0.05), obs=y)

    # The likelihood is flat where the prior has its mass.
    exact = np.log(np.random.default_rng(0).gamma(2, 1 / 400, SHAPE))
    outcome = prior_conflict.detect(evidence_of(model, {"half": exact}))
    assert isinstance(outcome, Failed) == is_found
    assert not is_found or "In a trial" in message_of(outcome)


def test_a_uniform_prior_is_never_in_conflict():
    def model():
        sample("y", dist.Normal(sample("mean", dist.Uniform(0, 5)), 1), obs=np.full(9, 6.0))

    assert prior_conflict.detect(evidence_of(model, {"mean": 4 + noise(0, *SHAPE)})) is PASSED


def series(link=lambda state: state):
    """A non-centred autoregression that is seen through noise, after Stan forum topic 34415."""

    def model():
        rho, shock = sample("rho", dist.Beta(2, 2)), sample("shock", dist.HalfNormal())
        z = sample("z", dist.Normal().expand([20]))
        kicks = shock * z.at[0].divide(jnp.sqrt(1 - rho**2))
        state = jax.lax.scan(lambda last, kick: (rho * last + kick,) * 2, 0.0, kicks)[1]
        sample("y", dist.Normal(link(state), 0.01), obs=noise(0, 20))

    scalars = {"rho": noise(1, *SHAPE), "shock": 0.3 * noise(2, *SHAPE)}
    return evidence_of(model, scalars | {"z": 0.5 * noise(3, *SHAPE, 20)}, diverging=True)


def test_normal_values_under_a_normal_likelihood_are_to_be_integrated_out():
    assert "leaves 2 parameters" in message_of(latent_normal.detect(series()))
    assert latent_normal.detect(series(jnp.tanh)) is PASSED


def test_an_autocorrelation_is_no_scale_and_a_series_is_not_told_to_be_white_noise():
    outcome = non_centred.detect(series())
    assert outcome.findings[0].sites == ("z", "shock")
    assert "dist.Normal" not in message_of(outcome)
    assert "tune=True" in message_of(outcome)


def test_a_cholesky_factor_is_not_told_to_be_triangular():
    """Non-centred intercepts and slopes, as in bambi#1030."""

    def model():
        root = sample("corr", dist.LKJCholesky(2))
        effects = sample("z", dist.Normal().expand([8, 2])) @ root.T
        sample("y", dist.Normal(effects, 0.01), obs=noise(0, 8, 2))

    x = {"corr": noise(1, *SHAPE, 1), "z": noise(2, *SHAPE, 8, 2)}
    assert symmetry.detect(evidence_of(model, x, diverging=True)) is PASSED


def test_a_bambi_user_is_offered_tuning_in_place_of_an_edit():
    draft = Draft(Kind.CORRELATION, "A ridge.", edit="Use {zero_sum}.")
    assert Phrasebook("NUTS", "pymc").word(draft).message == "A ridge. Use pm.ZeroSumNormal."
    said = Phrasebook("NUTS", "bambi").word(draft).message
    assert ("ZeroSumNormal" in said, "tune=True" in said) == (False, True)


@pytest.mark.parametrize("has_predictor", [True, False])
def test_only_a_model_with_predictors_is_told_to_centre_them(has_predictor):
    x = 50 + noise(0, 20)

    def model():
        a, b = sample("a", FLAT), sample("b", FLAT)
        decay = jax.lax.scan(lambda u, _: (u - 0.1 * (a + 50 * b) * u,) * 2, jnp.ones(2), None, 10)
        sample("y", dist.Normal(a + b * x if has_predictor else decay[1].ravel()), obs=x)

    evidence = evidence_of(model, {"a": noise(1, *SHAPE), "b": noise(2, *SHAPE) / 50})
    assert bool(evidence.model.target.structure.predictors) == has_predictor


@pytest.mark.parametrize("log_spread", [0.0, 40.0])
def test_a_proper_posterior_is_not_called_improper_from_chains_that_are_lost(log_spread):
    def model():
        spread = sample("spread", dist.ImproperUniform(dist.constraints.positive, (), ()))
        sample("y", dist.Normal(0, spread), obs=100 * noise(0, 30))

    found = found_at(Target(model, (), {}), np.array([[log_spread]]))
    assert "improper" not in [finding.kind for finding in found]


def scattered(case):
    """Draws that ignore the data, and so look tied wherever the data pin something down."""
    shapes = Target(case.model, (), {}).layout.shapes
    x = {site: 0.5 * noise(i, 2, 100, *shape) for i, (site, shape) in enumerate(shapes.items())}
    return evidence_of(case.model, x, diverging=True)


@pytest.mark.parametrize(
    ("name", "detector", "words"),
    [
        ("non-centred walk", non_centred, "GaussianRandomWalk"),
        ("detectors", symmetry, 'only the product of "source" and "response"'),
        ("factors", symmetry, "lower triangular"),
        ("as_many_effects_as_rows", shared_variance, "only the sum of the variances"),
    ],
)
def test_a_cure_that_needs_a_rewrite_is_named(name, detector, words):
    case = (FAULTY | CASES)[name]
    outcome = detector.detect(scattered(case))
    assert case.is_answered_by(outcome)
    assert words in message_of(outcome)
    assert not (outcome.findings[0].fix)
    assert not (outcome.findings[0].reparam)


def test_correlated_effects_that_no_one_centring_suits_are_left_to_tuning():
    case = CASES["correlated_effects"]
    evidence = scattered(case)
    evidence.funnel = None
    outcome = centred.detect(evidence)
    assert case.is_answered_by(outcome)
    assert "tune=True" in message_of(outcome)


def test_a_ridge_of_cutpoints_and_an_intercept_is_called_a_difference():
    case, rng = CASES["ordinal_with_a_shift"], np.random.default_rng(0)
    shift = rng.normal(0, 7, SHAPE)
    cuts = np.array([-1.5, 0.1, -0.1, 0.2]) + rng.normal(0, 0.1, (*SHAPE, 4))
    cuts[..., 0] += shift
    x = {"cuts": cuts, "shift": shift, "slope": rng.normal(0.9, 0.1, SHAPE)}
    evidence = evidence_of(case.model, x)
    evidence.cost_per_draw = None
    outcome = correlation.detect(evidence)
    assert case.is_answered_by(outcome)
    assert 'only the difference "shift" − "cuts"' in message_of(outcome)
