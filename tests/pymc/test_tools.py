"""The trace, the start, refusals, and leapwatch's other tools on a translated model."""

import inspect
import pickle
import re
import subprocess
import sys

import arviz as az
import jax
import numpy as np
import numpyro.infer
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpyro.infer.util import potential_energy

import leapwatch as lw
from leapwatch._compat.jax import all_equations, enable_x64
from tests import ROOT
from tests.models import pymc as models
from tests.models.small import KEY
from tests.pymc.runs import sampled


@pytest.fixture(scope="module")
def source():
    return models.hierarchy()


@pytest.fixture(scope="module")
def mcmc(source):
    return sampled(lw.timed(lw.from_pymc(source)), draws=100)


def test_the_trace_has_pymcs_names_labels_and_data(mcmc):
    trace = lw.to_arviz(mcmc)
    assert set(trace.posterior.data_vars) == {"mu", "tau", "z", "theta"}
    assert set(trace.gradients.data_vars) == {"mu", "tau", "z"}
    for array in (trace.posterior["theta"], trace.gradients["z"], trace.observed_data["y"]):
        assert list(array["school"].values) == models.SCHOOLS
    np.testing.assert_array_equal(trace.observed_data["y"], models.EFFECTS)
    np.testing.assert_array_equal(trace.constant_data["errors"], models.ERRORS)
    np.testing.assert_allclose(np.exp(trace.unconstrained_posterior["tau"]), trace.posterior["tau"])
    assert trace.sample_stats.attrs["model_library"] == "pymc"
    assert mcmc.sampler.model.timing.gradient.seconds > 0


def test_pymc_takes_the_trace_from_a_file(source, mcmc, tmp_path):
    lw.to_arviz(mcmc).to_netcdf(tmp_path / "trace.nc")
    for trace in (lw.to_arviz(mcmc), az.from_netcdf(tmp_path / "trace.nc")):
        predicted = pm.sample_posterior_predictive(trace, source, progressbar=False, random_seed=0)
        residuals = (predicted.posterior_predictive["y"] - trace.posterior["theta"]) / models.ERRORS
        assert float(residuals.std()) == pytest.approx(1, abs=0.1)
        pm.compute_log_likelihood(trace, model=source, progressbar=False)
        ours = lw.to_arviz(mcmc, log_likelihood=True).log_likelihood["y"]
        assert ours.dims == ("chain", "draw", "school")
        np.testing.assert_allclose(trace.log_likelihood["y"], ours)


def located(values):
    with pm.Model(coords={"row": range(len(values))}) as source:
        pm.Normal("y", pm.Normal("mu", 0, 100), observed=pm.Data("seen", values, dims="row"))
    return source


def test_each_run_reads_the_data_and_an_earlier_run_keeps_its_own():
    source = located(np.full(4, 2.0))
    model = lw.timed(lw.from_pymc(source))
    before, after = sampled(model, draws=100, chains=1), sampled(model, draws=100, chains=1)
    pm.set_data({"seen": np.full(6, 12.0)}, source, coords={"row": list("abcdef")})
    after.run(KEY)
    for run, values in [(before, [2] * 4), (after, [12] * 6)]:
        trace = lw.to_arviz(run, log_likelihood=True)
        assert float(trace.posterior["mu"].mean()) == pytest.approx(values[0], abs=0.3)
        assert trace.observed_data["y"].values.tolist() == values
        assert float(trace.log_likelihood["y"].mean()) > -2


def test_a_shared_variable_that_only_a_logp_names_is_followed_like_any_data():
    centre = pytensor.shared(1.0)
    with pm.Model() as source:
        pm.CustomDist("x", logp=lambda value: -((value - centre) ** 2))
    model = lw.from_pymc(source)
    fixed = model.with_data_fixed()
    centre.set_value(3.0)
    assert [potential_energy(each, (), {}, {"x": 0.0}) for each in (model, fixed)] == [9, 1]


def test_an_array_constant_inside_a_scan_outlasts_the_first_trace():
    with pm.Model() as source:
        x = pm.Normal("x", shape=2)
        steps = {"outputs_info": x, "n_steps": 3, "return_updates": False}
        path = pytensor.scan(lambda last: last * np.array([1.0, 2.0]), **steps)
        pm.Potential("end", -path[-1].sum())
    model = lw.from_pymc(source)
    slope = jax.grad(lambda x: potential_energy(model, (), {}, {"x": x}))
    assert jax.jit(slope)(np.zeros(2)).tolist() == [1, 8]


def test_a_float32_model_is_sampled_where_jax_works_in_float64():
    with pytensor.config.change_flags(floatX="float32"), pm.Model() as source:
        rate = pm.HalfNormal("rate")
        steps = {"outputs_info": pt.ones((), "float32"), "n_steps": 2, "return_updates": False}
        path = pytensor.scan(lambda last, rate: last * rate, non_sequences=rate, **steps)
        pm.Normal("y", path[-1], 0.1, observed=4)
    with enable_x64(True):
        draws = sampled(lw.from_pymc(source), draws=100, chains=1).get_samples()
    assert float(draws["rate"].mean()) == pytest.approx(2, abs=0.05)


def test_a_trace_that_first_sees_new_data_leaves_nothing_of_its_own_behind():
    source = located(np.zeros(2))
    model = lw.from_pymc(source)
    pm.set_data({"seen": np.full(2, 3.0)}, source)
    slope = jax.grad(lambda mu: potential_energy(model, (), {}, {"mu": mu}))
    assert jax.jit(slope)(0.0) == slope(0.0) == -6


def test_a_run_of_a_transformed_variable_can_be_pickled():
    with pm.Model() as source:
        pm.HalfCauchy("tau", 5)
    mcmc = sampled(lw.from_pymc(source), draws=10)
    loaded = pickle.loads(pickle.dumps(mcmc))
    np.testing.assert_array_equal(loaded.get_samples()["tau"], mcmc.get_samples()["tau"])


def test_a_pickled_model_keeps_its_data_and_names_no_private_module():
    source = located(np.zeros(2))
    model = lw.from_pymc(source).with_data_fixed()
    before = potential_energy(model, (), {}, {"mu": 0.0})
    pm.set_data({"seen": np.ones(2)}, source)
    stored = pickle.dumps(model)
    assert not re.findall(rb"leapwatch\.\w+", stored)
    assert potential_energy(pickle.loads(stored), (), {}, {"mu": 0.0}) == before


@pytest.mark.parametrize("given", [{"posterior_samples": {"mu": np.zeros(3)}}, {"num_samples": 3}])
def test_predictive_is_refused_and_never_gives_the_observations_back(given):
    with pytest.raises(NotImplementedError, match=r"pm\.sample_posterior_predictive"):
        numpyro.infer.Predictive(lw.from_pymc(located(np.zeros(2))), **given)(KEY)


def test_a_checkpoint_gives_the_run_back_with_its_dims(source, mcmc, tmp_path):
    for _ in range(2):
        again = sampled(lw.from_pymc(source), draws=100, checkpoint=tmp_path)
        np.testing.assert_array_equal(again.get_samples()["theta"], mcmc.get_samples()["theta"])
    assert lw.open_trace(tmp_path).posterior["theta"].dims == ("chain", "draw", "school")


def test_chains_start_apart_and_within_one_of_pymcs_initial_point():
    with pm.Model() as source:
        pm.Normal("far", 1e6, 1)
        pm.Gamma("given", 2, 1, initval=500)
    model, still = lw.from_pymc(source), {"step_size": 1e-9, "adapt_step_size": False}
    ours = sampled(model, draws=1, chains=4, kernel=still | {"max_tree_depth": 1}).get_samples()
    theirs = numpyro.infer.util.initialize_model(KEY, model, init_strategy=model.init_strategy)
    assert len(set(ours["far"].round(3).tolist())) == 4
    for far, given in [(ours["far"], np.log(ours["given"])), map(theirs.param_info.z.get, ours)]:
        assert np.abs(far - 1e6).max() < 1
        assert np.abs(given - np.log(500)).max() < 1


@pytest.mark.filterwarnings("ignore:.*Out-of-support values")
def test_a_run_that_cannot_start_says_why():
    with pm.Model() as source:
        pm.Poisson("y", pm.Exponential("rate", 1), observed=[1, -2])
    with pytest.raises(RuntimeError, match="outside the support of Poisson"):
        sampled(lw.from_pymc(source), draws=5, chains=1)


def test_bounds_that_depend_on_another_variable_hold_in_every_draw():
    trace = lw.to_arviz(sampled(lw.from_pymc(models.potential()), draws=50, chains=1))
    share = trace.posterior["inner"] / trace.posterior["outer"]
    np.testing.assert_allclose(np.log(share / (1 - share)), trace.unconstrained_posterior["inner"])
    assert not hasattr(trace, "observed_data")


def test_work_that_two_variables_share_is_done_once():
    with pm.Model() as source:
        signal = pt.sort(pm.Normal("x", shape=5))
        pm.Normal("a", signal, observed=np.zeros(5))
        pm.Poisson("b", pt.exp(signal), observed=np.ones(5))
    model = lw.from_pymc(source)
    program = jax.make_jaxpr(lambda x: potential_energy(model, (), {}, {"x": x}))(np.zeros(5))
    assert sum(e.primitive.name == "sort" for e in all_equations(program.eqns)) == 1


def test_benchmark_gives_the_cost_of_each_of_pymcs_variables():
    result = lw.benchmark(lw.from_pymc(models.potential()), rounds=1, seconds=0.05)
    assert {site for row in result.sites for site in row.sites} == {"outer", "inner", "pull"}
    assert (result.dimension, result.dtype, result.is_finite) == (2, "float64", True)


def line_of(test, text):
    lines, first = inspect.getsourcelines(test)
    return f"test_tools.py:{first + next(i for i, line in enumerate(lines) if text in line)}"


def test_check_names_the_line_of_a_nan_gradient_in_pymcs_words():
    with pm.Model() as source:
        x = pm.Normal("x")
        root = pt.sqrt(x)
        pm.Normal("y", pm.math.switch(x > 0, root, 0), observed=1.0)
    (finding,) = lw.check(lw.from_pymc(source)).findings
    assert (finding.kind, finding.sites[0]) == ("nonfinite-gradient", "x")
    assert line_of(test_check_names_the_line_of_a_nan_gradient_in_pymcs_words, "sqrt") in str(
        finding
    )
    assert "pm.math.switch" in finding.message
    assert "jnp" not in finding.message


@pytest.mark.parametrize(
    ("build", "kind", "site"),
    [
        (lambda x: pm.Poisson("y", pt.exp(x), observed=[1, -2]), "bad-data", "y"),
        (lambda x: pm.Normal("y", x * np.array([1, np.nan]), observed=[0, 1]), "bad-data", "y"),
        (lambda x: pm.Normal("y", sigma=x, observed=[0.5, 1]), "nonfinite-value", "y"),
        (lambda x: pm.Normal("y", x > 0, observed=[0.5, 1]), "no-gradient", "x"),
        (lambda x: pm.Normal("y", x + 0 * pm.Flat("free"), observed=1), "improper", "free"),
    ],
)
def test_check_finds_faults(build, kind, site):
    with pm.Model() as source:
        build(pm.Normal("x"))
    finding = lw.check(lw.from_pymc(source)).findings[0]
    assert (finding.kind, finding.sites[0]) == (kind, site)
    assert not re.search(r"jnp|jax\.|dist\.|numpyro", finding.message)


def test_a_discrete_variable_is_refused_by_name():
    with pm.Model() as source:
        pm.Normal("y", pm.Poisson("größe", 3) + pm.Normal("x"), observed=1)
    with pytest.raises(ValueError, match='discrete "größe"'):
        lw.from_pymc(source)


class BlackBox(pytensor.graph.Op):
    itypes = otypes = (pt.dscalar,)

    def perform(self, node, inputs, outputs):
        outputs[0][0] = inputs[0]


def test_an_operation_with_no_jax_form_is_refused_by_name():
    with pm.Model() as source:
        pm.Normal("y", BlackBox()(pm.Normal("x")), observed=1)
    with pytest.raises(
        ValueError, match=r'"y" .* BlackBox, at test_tools.py:\d+, has no JAX form\.'
    ):
        lw.from_pymc(source)


def test_a_minibatch_is_refused():
    with pm.Model() as source:
        batch = pm.Minibatch(np.arange(9.0), batch_size=3)
        pm.Normal("y", pm.Normal("x"), observed=batch, total_size=9)
    with pytest.raises(ValueError, match='"y" depends on random numbers'):
        lw.from_pymc(source)


def test_what_is_no_model_is_refused():
    with pytest.raises(TypeError, match="pass what it returns"):
        lw.from_pymc(models.hierarchy)
    with pytest.raises(ValueError, match="no free variable"):
        lw.from_pymc(pm.Model())


def test_a_return_to_float32_is_refused(mcmc):
    with enable_x64(False), pytest.raises(RuntimeError, match="enable_x64"):
        lw.check(mcmc.sampler.model)


def test_a_float32_model_leaves_float64_on_and_a_float64_one_says_once_that_it_switches():
    code = """
import sys, jax, numpyro, leapwatch as lw
convert = lw.from_pymc
assert "pymc" not in sys.modules
import pymc as pm, pytensor
from tests.models.pymc import potential

numpyro.enable_x64()
with pytensor.config.change_flags(floatX="float32"), pm.Model() as single:
    pm.Normal("x")
    convert(single)
assert jax.numpy.zeros(1).dtype == "float64"
numpyro.enable_x64(False)
convert(single)
assert jax.numpy.zeros(1).dtype == "float32"
print("float64 model", file=sys.stderr)
convert(potential()), convert(potential())
assert (jax.numpy.zeros(1).dtype, jax.device_count()) == ("float64", 1)
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [part.count("now works in float64") for part in done.stderr.split("float64 model")] == [
        0,
        1,
    ]
