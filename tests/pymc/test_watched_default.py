"""``pm.sample`` on PyMC's own sampler and on nutpie, watched and tuned.

The tests of nutpie need it installed. CI runs them with ``-k nutpie``.
"""

import functools
import inspect
import json
import pickle
import subprocess
import sys
from types import SimpleNamespace

import arviz as az
import bambi as bmb
import jax
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from pymc import sample
from pytensor.graph import Op

import leapwatch as lw
from leapwatch._backends.pymc.agreement import require_agreement
from leapwatch._compat.arviz import groups_of
from leapwatch._compat.pymc import STEPS
from leapwatch._sampling.mcmc import request_of
from tests.models import noise

pytestmark = pytest.mark.filterwarnings("ignore")
SEEN = np.array([1.0, 2.5, 1.5])
SIZES = {"draws": 40, "tune": 40, "chains": 2, "cores": 1, "random_seed": 0}
SIZES |= {"compute_convergence_checks": False}
TUNED = {"draws": 400, "tune": 200, "target_accept": 0.9, "initvals": {"mean": np.full(3, 5.0)}}
CLOCKS = ["perf_counter_diff", "perf_counter_start", "process_time_diff"]


def located():
    """Each mean's posterior is N(seen / 2, 1 / 2), and the rate's is its prior."""
    with pm.Model(coords={"place": ["a", "b", "c"]}) as model:
        mean, _ = pm.Normal("mean", dims="place"), pm.Gamma("rate", 4, 2)
        pm.Deterministic("double", 2 * mean, dims="place")
        pm.Deterministic("is_high", mean > 1, dims="place")
        pm.Normal("y", mean, observed=pm.Data("seen", SEEN, dims="place"), dims="place")
    return model


@pytest.fixture(scope="module", params=["own", "nutpie"])
def fits(request):
    """A model, the way to fit it, and what that gives with no watch."""
    model, sampler = located(), "pymc"
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "nutpie":
            sampler, nutpie = "nutpie", pytest.importorskip("nutpie")
            compiled = functools.cache(nutpie.compile_pymc_model)
            patch.setattr(nutpie, "compile_pymc_model", compiled)
        # This name was imported before any watch began.
        fit = functools.partial(sample, model=model, nuts_sampler=sampler, **SIZES)
        yield SimpleNamespace(model=model, fit=fit, plain=fit(progressbar=False), sampler=sampler)


@pytest.fixture(scope="module")
def watched(fits):
    with lw.watch() as runs:
        trace = fits.fit()
    (run,) = runs
    return trace, run


@pytest.fixture(scope="module")
def tuned(fits, tmp_path_factory):
    folder, was_double = tmp_path_factory.mktemp("checkpoint"), jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", False)
    with lw.watch(tune=True, checkpoint=folder) as runs:
        trace = fits.fit(**TUNED)
    is_double = jax.config.jax_enable_x64
    yield SimpleNamespace(trace=trace, run=runs[0], folder=folder, is_double=is_double)
    jax.config.update("jax_enable_x64", was_double)


def assert_same_trace(first, second):
    first, second = groups_of(first), groups_of(second)
    assert list(first) == list(second)
    for name, group in first.items():
        pair = [each.drop_vars(CLOCKS, errors="ignore") for each in (group, second[name])]
        xr.testing.assert_equal(*pair)
        assert group.attrs.keys() == second[name].attrs.keys()
        settings = [json.loads(g.attrs.get("inference_library_settings", "0")) for g in pair]
        assert settings[0] == settings[1]


def outline(trace):
    """All but the numbers."""
    return type(trace), {
        name: (
            {key: (x.dims, x.dtype) for key, x in group.data_vars.items()},
            {dim: list(x.values) for dim, x in group.coords.items() if dim != "draw"},
            set(group.attrs),
        )
        for name, group in groups_of(trace).items()
    }


def has_timing(fits):
    nutpie = sys.modules.get("nutpie")
    return (
        fits.sampler == "pymc" or "progress_callback" in inspect.signature(nutpie.sample).parameters
    )


def test_a_watched_fit_gives_the_trace_that_it_would_have_given(fits, watched):
    assert_same_trace(watched[0], fits.plain)


@pytest.mark.parametrize("discards", [True, False])
def test_a_watched_fit_keeps_the_transformed_values_that_it_would_have_kept(fits, discards):
    def fit():
        kept = {"idata_kwargs": {"include_transformed": True}, "discard_tuned_samples": discards}
        return fits.fit(progressbar=False, **kept)

    plain = fit()
    with lw.watch():
        assert_same_trace(fit(), plain)


def test_a_watched_run_has_each_draws_gradient_for_the_data_that_it_saw(fits):
    with lw.watch() as runs:
        trace = fits.fit(progressbar=False)
    pm.set_data({"seen": SEEN + 10}, fits.model)
    try:
        ours = lw.to_arviz(runs[0])
    finally:
        pm.set_data({"seen": SEEN}, fits.model)
    mean, rate = trace.posterior["mean"], trace.posterior["rate"]
    np.testing.assert_allclose(ours.posterior["rate"], rate)
    np.testing.assert_allclose(ours.gradients["mean"], SEEN - 2 * mean, atol=1e-12)
    np.testing.assert_allclose(ours.gradients["rate"], 4 - 2 * rate, atol=1e-12)
    np.testing.assert_array_equal(ours.observed_data["y"], SEEN)
    assert list(ours.gradients["place"]) == ["a", "b", "c"]


def test_the_timing_counts_the_samplers_own_gradients_and_seconds(fits, watched):
    trace, run = watched
    stats, timing = trace.sample_stats, run.timing.sampling
    if not has_timing(fits):
        assert run.timing.gradient is None
        return
    assert (timing.gradient.count, timing.iteration.count) == (stats["n_steps"].sum(), 80)
    if "perf_counter_diff" in stats:
        own = stats["perf_counter_diff"].sum() / stats["n_steps"].sum()
        assert timing.gradient.seconds == pytest.approx(float(own))


def test_our_bar_takes_the_place_of_theirs_and_obeys_progressbar(fits, capfd):
    with lw.watch():
        fits.fit(progressbar=False)
        assert "/grad" not in capfd.readouterr().err
        fits.fit()
    out, err = capfd.readouterr()
    assert ("/grad" in err) == has_timing(fits)
    assert not out.strip()


def test_a_watched_run_goes_into_the_tools_and_leaves_float32_on(watched, tmp_path):
    run = pickle.loads(pickle.dumps(watched[1]))
    jax.config.update("jax_enable_x64", False)
    report = lw.save_report(run, tmp_path / "report.html", progress_bar=False)
    assert "the model" not in str(report).partition("Not looked at")[2]
    assert "summed over chains" not in str(report)
    assert not jax.config.jax_enable_x64
    assert lw.plot_gradient_norm(run).axes[0].has_data()
    lw.to_arviz(run).to_netcdf(str(file := tmp_path / "run.nc"))
    assert lw.gradient_summary(file).equals(lw.gradient_summary(watched[1]))
    assert lw.diagnose(file).trustworthy == report.trustworthy


@pytest.mark.parametrize("option", ["checkpoint", "callbacks"])
def test_an_option_that_their_sampler_lacks_is_refused(fits, option, tmp_path):
    given = {"checkpoint": tmp_path, "callbacks": lw.TimeLimit(60)}[option]
    with lw.watch(**{option: given}), pytest.raises(RuntimeError, match=r"not started.*--tune"):
        fits.fit()


def test_a_tuned_fit_has_the_form_of_theirs(fits, tuned):
    assert outline(tuned.trace) == outline(fits.plain)
    assert tuned.trace.posterior.sizes["draw"] == 400


def test_a_tuned_fit_is_our_samplers_and_has_the_right_posterior(tuned):
    ours, posterior = lw.to_arviz(tuned.run), tuned.trace.posterior
    assert (ours.posterior.attrs["tuned"], ours.posterior.attrs["target_accept_prob"]) == (1, 0.9)
    assert posterior.attrs["tuning_steps"] == ours.posterior.attrs["tuning_steps"]
    np.testing.assert_allclose(request_of(tuned.run).init_params["mean"], 5, atol=1)
    np.testing.assert_allclose(posterior["rate"], ours.posterior["rate"], 1e-12)
    np.testing.assert_array_equal(tuned.trace.sample_stats["n_steps"], ours.sample_stats["n_steps"])
    np.testing.assert_allclose(posterior["double"].mean(("chain", "draw")), SEEN, atol=0.25)
    assert float(posterior["mean"].var(("chain", "draw")).mean()) == pytest.approx(0.5, rel=0.2)
    assert float(posterior["rate"].mean()) == pytest.approx(2, abs=0.2)


def test_a_tuned_fit_leaves_float32_on_and_keeps_its_own_draws_in_float64(tuned):
    assert not tuned.is_double
    assert tuned.run.get_samples(group_by_chain=True)["rate"].dtype == np.float64


def test_what_comes_after_a_tuned_fit_works(tuned):
    # PyMC 5 cannot sample a model again after its posterior predictive, so this is another.
    model, trace = located(), tuned.trace.isel(draw=slice(100))
    pm.compute_log_likelihood(trace, model=model, progressbar=False)
    assert az.loo(trace, pointwise=True).pareto_k.size == 3
    drawn = pm.sample_posterior_predictive(trace, model, progressbar=False, random_seed=0)
    np.testing.assert_allclose(drawn.posterior_predictive["y"].mean(), SEEN.mean() / 2, atol=0.3)


def test_a_tuned_fit_resumes_from_its_checkpoint_and_honours_var_names(fits, tuned):
    with lw.watch(tune=True, checkpoint=tuned.folder):
        again = fits.fit(**TUNED, var_names=["mean", "rate"])
    assert [path.name for path in tuned.folder.glob("*.zarr")] == ["fit_0001.zarr"]
    assert "double" not in again.posterior
    xr.testing.assert_equal(again.posterior["rate"], tuned.trace.posterior["rate"])


def test_a_tuned_fit_that_is_stopped_in_warmup_says_that_it_has_no_draws(fits, tuned):
    def stop(progress):
        raise lw.StopSampling("enough")

    with lw.watch(tune=True, callbacks=stop), pytest.raises(RuntimeError, match=r"warmup \(enough"):
        fits.fit(**TUNED)


def test_a_fit_that_cannot_start_tuned_is_their_samplers(fits, monkeypatch, capfd):
    def shifted(model, points, lp, gradient):
        require_agreement(model, points, lp, gradient | {"rate": gradient["rate"] + 1e-3})

    monkeypatch.setattr("leapwatch._watch.pymc.tuned.require_agreement", shifted)
    with lw.watch(tune=True) as runs:
        assert_same_trace(fits.fit(progressbar=False), fits.plain)
    assert 'the gradient of "rate" differs between JAX and PyMC' in capfd.readouterr().err
    assert len(runs) == 1


def test_bambi_predicts_from_a_tuned_fit_that_a_stopper_has_ended():
    data = pd.DataFrame({"x": 5 + noise(0, 30)})
    data["y"] = 1 + 2 * data["x"] + 0.1 * noise(1, 30)
    model = bmb.Model("y ~ x", data)

    def stop(progress):
        if progress.phase == "sampling":
            raise lw.StopSampling

    options = SIZES | {"draws": 10**5, "tune": 150, "chains": 1, "discard_tuned_samples": False}
    with lw.watch(tune=True, callbacks=stop) as runs:
        trace = model.fit(**options, idata_kwargs={"log_likelihood": True})
    assert 0 < trace.posterior.sizes["draw"] < 10**5
    assert trace.warmup_posterior.sizes["draw"] == trace.posterior.attrs["tuning_steps"]
    assert trace.log_likelihood["y"].shape[2:] == (30,)
    ours = lw.to_arviz(runs[0]).posterior
    np.testing.assert_allclose(ours["Intercept"], trace.posterior["Intercept"], atol=1e-9)
    model.predict(trace, data=pd.DataFrame({"x": [6.0]}))
    assert float(trace.posterior["mu"].mean()) == pytest.approx(13, abs=0.2)


class Negative(Op):
    """It has a gradient, and no JAX form."""

    itypes = otypes = (pt.dscalar,)

    def perform(self, node, inputs, outputs):
        outputs[0][0] = np.array(-inputs[0])

    def grad(self, inputs, slopes):
        return [-slopes[0]]


def no_jax_form():
    pm.Normal("y", Negative()(pm.Normal("x")), observed=1.0)


def nan_in_jax():
    # PyTensor drops the branch that is not taken, and JAX multiplies its NaN by zero.
    x = pm.Normal("x")
    pm.Potential("p", pt.switch(x < 100, 0.0, pt.sqrt(x - 100)))


def discrete():
    pm.Normal("y", pm.Normal("x") + pm.Bernoulli("coin", 0.5), observed=1.0)


@pytest.mark.parametrize(
    ("build", "options", "why"),
    [
        (no_jax_form, dict, "no JAX form"),
        (nan_in_jax, dict, "not finite in JAX"),
        (discrete, dict, 'the discrete "coin"'),
        (lambda: pm.Normal("x"), lambda: {"step": pm.Slice()}, "step="),
        (lambda: pm.Normal("x"), lambda: {"init": "adapt_full"}, "honour init="),
        (lambda: pm.Normal("x"), lambda: {"nuts": {"Emax": 50}}, "honour Emax="),
    ],
)
def test_what_cannot_be_tuned_is_watched_and_told_why(build, options, why, tmp_path, capfd):
    with pm.Model():
        build()
        fit = functools.partial(sample, nuts_sampler="pymc", progressbar=False, **SIZES)
        plain = fit(**options())
        with lw.watch(tune=True) as runs:
            assert_same_trace(fit(**options()), plain)
        (line,) = [x for x in capfd.readouterr().err.splitlines() if x.startswith("leapwatch")]
        assert why in line
        with lw.watch(tune=True, checkpoint=tmp_path), pytest.raises(RuntimeError, match=why):
            fit(**options())
        # The program may add to its model before the run is read.
        pm.Normal("later")
    np.testing.assert_array_equal(lw.to_arviz(runs[0]).posterior["x"], plain.posterior["x"])
    if "JAX" in why or build is discrete:
        report = lw.diagnose(runs[0], progress_bar=False)
        assert "the model in JAX" in str(report)
        assert not [f for f in report.findings if "gradient" in f.kind]


def test_the_programs_callback_is_called_and_its_interrupt_keeps_the_draws():
    def interrupt(trace, draw):
        if draw.draw_idx == 59:
            raise KeyboardInterrupt

    with lw.watch() as runs:
        trace = sample(model=located(), callback=interrupt, **SIZES)
    assert runs[0].stop_reason == "interrupted"
    xr.testing.assert_equal(lw.to_arviz(runs[0]).posterior["mean"], trace.posterior["mean"])


def test_a_sampler_that_cannot_be_watched_says_so_and_the_patches_are_undone(capfd):
    module, finders = pm.sampling.mcmc, list(sys.meta_path)
    before = [getattr(module, name) for name in STEPS]
    with located(), lw.watch() as runs:
        sample(step=pm.DEMetropolis(), progressbar=False, **SIZES | {"chains": 5, "draws": 2})
    assert "run 1 is not watched" in capfd.readouterr().err
    assert not runs
    assert (before, finders) == ([getattr(module, name) for name in STEPS], sys.meta_path)


PROGRAM = """
import sys
assert "pymc" not in sys.modules
import pymc as pm

with pm.Model() as model:
    pm.Normal("x")
    pm.sample(60, tune=40, chains=2, cores=2, mp_ctx="fork", compute_convergence_checks=False)
import leapwatch._watch.pymc.nutpie
assert "jaxlib" not in sys.modules

import jax
from leapwatch._backends.pymc.api import snapshot_of
from leapwatch._backends.pymc.model import PymcModel

PymcModel.confined(*snapshot_of(model))
assert not jax.config.jax_enable_x64
import pymc.sampling.jax
assert jax.config.jax_enable_x64
"""


def test_the_command_reports_on_a_parallel_fit_and_leaves_jax_to_the_program(tmp_path, monkeypatch):
    (tmp_path / "fit.py").write_text(PROGRAM)
    monkeypatch.setenv("PYTENSOR_FLAGS", "cxx=,mode=FAST_COMPILE")
    words = [sys.executable, "-m", "leapwatch", "run", "fit.py"]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "/grad" in done.stderr
    assert "leapwatch: run 1: " in done.stderr
    assert "failed" not in done.stderr
