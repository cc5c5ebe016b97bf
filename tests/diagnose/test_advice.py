"""Advice that comes from the model, and runs as it is printed."""

import dataclasses
import pickle

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import LocScaleReparam

import leapwatch as lw
from leapwatch._diagnose.sampled import SampledDensity
from leapwatch._findings.evidence import Evidence
from leapwatch._inspection import reparam
from leapwatch._inspection.reparam import NonCentring
from leapwatch._inspection.target import Target
from leapwatch._model.model import Model
from leapwatch._model.structure import Structure
from tests.models import check
from tests.models.diagnose import FAULTY, Case
from tests.models.small import KEY
from tests.models.traces import kinds, text


def examined(name, **changes):
    case = dataclasses.replace(FAULTY[name], chains=2, **changes)
    report = lw.diagnose(case.run(), progress_bar=False)
    assert case.is_answered_by(report), report
    return case, report


def run_printed_code(report, **names):
    lines = [
        line
        for line in str(report).splitlines()
        if line.startswith(("from ", "import ", "model = "))
    ]
    exec("\n".join(lines), names)
    return names


@pytest.mark.parametrize("name", ["centred walk", "log-normal slopes"])
def test_the_printed_cure_of_a_funnel_runs_and_is_not_undone(name):
    case, report = examined(name)
    assert report.trustworthy is False
    cured = run_printed_code(report, model=case.model, finding=report.findings[0])["model"]
    after = lw.diagnose(dataclasses.replace(case, model=cured).run())
    assert "funnel" not in kinds(after)
    assert (
        pickle.loads(pickle.dumps(report)).findings[0].reparam.keys()
        == report.findings[0].reparam.keys()
    )


def test_strong_data_are_told_to_centre_and_are_promised_no_dense_mass():
    _, report = examined("well-measured groups")
    assert "Centre it" in report.findings[0].message
    assert not any(finding.fix or finding.reparam for finding in report.findings)


def test_a_horseshoe_is_left_non_centred_and_gets_a_smaller_step():
    _, report = examined("horseshoe")
    assert report.findings[0].fix["target_accept_prob"] > 0.8
    assert "slab" in text(report)
    assert "funnel" not in kinds(report)


def test_a_straight_ridge_keeps_its_fix_and_says_that_only_the_sum_is_known():
    _, report = examined("crossed effects")
    assert "dense_mass" in report.findings[0].fix
    assert "only the sum" in report.findings[0].message


@pytest.mark.filterwarnings("ignore:Missing a plate statement")
@pytest.mark.parametrize(
    "name", ["column against row", "sudden switch", "rounded probabilities", "separable"]
)
def test_a_fault_in_the_model_hides_the_geometry_that_it_causes(name):
    _, report = examined(name, warmup=200, draws=200)
    assert not {"funnel", "correlation", "scale", "max-depth", "precision"} & set(kinds(report))
    assert not any(finding.fix for finding in report.findings)
    assert report.bottleneck == "code"


def test_a_wall_gets_no_smaller_step_and_no_funnel():
    def model():
        a, b = sample("a", dist.Normal()), sample("b", dist.Normal())
        numpyro.factor("order", jnp.where(a < b + 0.1 * a**2, 0.1 * (a + b), -1e6))

    report = lw.diagnose(Case(model, chains=2, starts={"a": -np.ones(2), "b": np.ones(2)}).run())
    assert "jump in the density" in report.findings[0].message
    assert not any(finding.fix for finding in report.findings)
    assert not {"funnel", "correlation"} & set(kinds(report))


def test_chains_that_are_lost_far_out_are_blamed_on_their_start():
    case = check.FAULTY["safety_bound"]
    far = {"height": np.full(2, 1.0), "rate": np.full(2, 1.0)}
    mcmc = Case(case.model, args=case.args, chains=2, warmup=10, draws=60, starts=far).run()
    assert kinds(lw.diagnose(mcmc))[0] == "bad-init"


PRIORS = {
    "normal": lambda s: dist.Normal(1.0, s).expand([3]),
    "one event": lambda s: dist.Laplace(jnp.arange(3.0), s).to_event(1),
    "student": lambda s: dist.StudentT(4, 0, s).expand([3]),
    "log-normal": lambda s: dist.LogNormal(1.0, s).expand([3]),
    "affine": lambda s: dist.TransformedDistribution(
        dist.Normal(), dist.transforms.AffineTransform(1, s)
    ),
    "multivariate": lambda s: dist.MultivariateNormal(jnp.ones(2), s * (jnp.eye(2) + 1)).expand(
        [2]
    ),
    "walks": lambda s: dist.GaussianRandomWalk(s * jnp.arange(1, 3), 4),
}


def non_centring(body):
    model = Model(lambda: body(sample("s", dist.HalfNormal())), (), {})
    shapes = model.survey.layout.shapes
    return NonCentring.of(model, "x", {k: np.full(v, 0.4, np.float32) for k, v in shapes.items()})


@pytest.mark.parametrize("name", PRIORS)
def test_each_family_is_non_centred_and_then_has_no_scale_in_its_prior(name):
    change = non_centring(lambda s: sample("x", PRIORS[name](s)))
    changed = Model(handlers.reparam(change.model.fn, change.config()), (), {})
    assert not any(Structure(changed).scales.values())


@pytest.mark.parametrize(
    "body",
    [
        lambda s: sample("x", dist.HalfNormal(s)),
        lambda s: sample("x", dist.TruncatedNormal(0, s, low=-1)),
        lambda s: sample("x", dist.Gamma(s, 1)),
        lambda s: scan(lambda x, _: (sample("x", dist.Normal(x, s)), None), 0.0, None, 3),
    ],
)
def test_no_change_of_variables_is_offered_where_none_works(body):
    assert non_centring(body) is None


def test_a_change_of_variables_that_alters_the_posterior_is_refused(monkeypatch):
    class Careless(LocScaleReparam):
        def __call__(self, name, fn, obs):
            return None, 2 * super().__call__(name, fn, obs)[1]

    monkeypatch.setattr(reparam, "LocScaleReparam", Careless)
    assert non_centring(lambda s: sample("x", PRIORS["normal"](s))) is None


def test_a_blackjax_run_gets_blackjaxs_arguments_and_they_help():
    def run(**fix):
        def log_density(at):
            return -0.5 * (at["b"] / 0.01) ** 2 - 0.5 * ((at["a"] - at["b"]) / 2e-4) ** 2

        options = {"num_warmup": 300, "num_samples": 300, "progress_bar": False, **fix}
        return lw.run_blackjax(blackjax.nuts, log_density, {"a": 0.0, "b": 0.0}, KEY, **options)

    report = lw.diagnose(run())
    assert "NUTS(" not in text(report)
    assert "NumPyro" not in text(report)
    cured = run(**report.findings[-1].fix)
    assert not lw.diagnose(cured).findings
    assert cured.timing.sampling.gradients_per_iteration < 10


@pytest.mark.parametrize("name", ["unrolled_filter", "schools"])
def test_a_long_compilation_points_to_a_loop_only_if_there_is_one(name, monkeypatch):
    case = (check.FAULTY | check.SOUND)[name]
    mcmc = Case(lambda: sample("x", dist.Normal()), chains=1, draws=100).run()
    monkeypatch.setattr(SampledDensity, "_target", Target(case.model, case.args, {}))
    monkeypatch.setattr(SampledDensity, "evidence", lambda _, run: Evidence(run))
    monkeypatch.setattr(type(jax.config), "jax_compilation_cache_dir", None)
    second = lw.Estimate(1e-6, 0.0, 9, True)
    monkeypatch.setattr(
        type(mcmc._run), "timing", lw.Timing(second, None, second, compile_seconds=60)
    )
    report = lw.diagnose(mcmc)
    assert report.bottleneck == "compile"
    assert kinds(report) == ([] if name == "schools" else ["compile"])
    assert ('\njax.config.update("jax_compilation_cache_dir"' in str(report)) == (name == "schools")
