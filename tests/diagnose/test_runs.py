"""`diagnose` on real runs, from every kind of source."""

import dataclasses
import subprocess
import sys

import arviz as az
import blackjax
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from numpyro.infer import NUTS, SA, DiscreteHMCGibbs

import leapwatch as lw
from leapwatch._compat.arviz import groups_of
from leapwatch._diagnose import bottleneck
from leapwatch._diagnose import sampled as model_module
from leapwatch._diagnose.api import read_and_diagnose
from leapwatch._findings.table import TABLE
from tests.models.diagnose import FAULTY
from tests.models.traces import kinds, normal, text, trace

KEY = jax.random.key(0)
FIRST, SECOND = "<a&$>", "θ/b"


def sampled(kernel, *, make=lw.MCMC, init_params=None, **options):
    mcmc = make(kernel, **{"num_warmup": 300, "num_samples": 300, **options}, progress_bar=False)
    mcmc.run(KEY, init_params=init_params)
    return mcmc


def narrow_ridge():
    first = numpyro.sample(FIRST, dist.Normal(0, 0.01))
    numpyro.sample(SECOND, dist.Normal(first, 2e-4))
    numpyro.sample("free", dist.Normal(0, 1))
    numpyro.deterministic("constant", jnp.array(2.5))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("diagnose")


@pytest.fixture(scope="module")
def ridge_run(folder):
    kernel = NUTS(narrow_ridge, init_strategy=numpyro.infer.init_to_median)
    return sampled(kernel, num_chains=2, num_samples=600, thinning=2, checkpoint=folder / "run")


def cost(mcmc):
    return float(lw.diagnose(lw.to_arviz(mcmc)).summary[2].split()[-5].replace(",", ""))


def test_every_source_gives_the_same_findings(ridge_run, folder):
    exported = lw.to_arviz(ridge_run)
    exported.to_netcdf(str(folder / "trace.nc"))
    expected = lw.diagnose(ridge_run)
    assert "Not looked at" not in text(expected)
    assert {FIRST, SECOND} == set(expected.findings[-1].sites)
    from_disk = az.from_netcdf(str(folder / "trace.nc"))
    xr.DataTree.from_dict(groups_of(exported)).to_zarr(folder / "zarr", consolidated=False)
    table = lw.gradient_summary(ridge_run)
    for source in (exported, from_disk, folder / "trace.nc", str(folder / "run"), folder / "zarr"):
        assert lw.gradient_summary(source).sort_index().equals(table.sort_index())
        assert lw.to_arviz(source).gradients["free"].equals(exported.gradients["free"])
        for plot in (lw.plot_timing, lw.plot_gradients, lw.plot_gradient_norm):
            figure = plot(source)
            assert figure.axes
            plt.close(figure)
        report = lw.diagnose(source)
        assert list(map(str, report.findings)) == list(map(str, expected.findings))
        assert set(report.summary[2:4]) <= set(expected.summary)
        assert "the model's code" in report.summary[-1]
    assert list(lw.gradient_summary(ridge_run, SECOND).index) == [SECOND]


@pytest.fixture(scope="module")
def cured(ridge_run):
    return sampled(NUTS(narrow_ridge, **lw.diagnose(lw.to_arviz(ridge_run)).findings[-1].fix))


def test_the_fix_cures_a_ridge_that_numpyros_regularisation_would_not(ridge_run, cured):
    assert not lw.diagnose(lw.to_arviz(cured)).findings
    assert cost(cured) < cost(ridge_run) / 10


@pytest.fixture(autouse=True)
def _no_remembered_reports(monkeypatch):
    monkeypatch.setattr("leapwatch._diagnose.api._reports", {})


def pretend_slow(mcmc, monkeypatch, per_gradient):
    paid = lw.Estimate(per_gradient, 0.0, 1000, True)
    slow = lw.Timing(paid, None, paid, sampling_seconds=2 * bottleneck._LONG_SECONDS)
    monkeypatch.setattr(type(mcmc._run), "timing", slow)
    return paid


def test_a_long_healthy_run_has_its_model_timed_alone(cured, monkeypatch):
    pretend_slow(cured, monkeypatch, per_gradient=3600)
    report = lw.diagnose(cured)
    assert report.bottleneck is None
    assert "The model alone takes" in text(report)
    assert "The rest was not measured" in text(report)


def test_a_slice_of_a_trace_keeps_its_chain_numbers(ridge_run):
    part = lw.to_arviz(ridge_run).sel(chain=[1], draw=slice(100, None))
    assert "1 chain of 200 draws" in text(lw.diagnose(part))


def test_a_foreign_trace_says_what_it_lacks(ridge_run):
    draws = {"free": np.asarray(ridge_run.get_samples(group_by_chain=True)["free"])}
    summary = lw.diagnose(trace(draws)).summary[-1]
    assert "time (not recorded)" in summary
    assert "geometry and bias (no gradients)" in summary


def small(name, **changes):
    return dataclasses.replace(FAULTY[name], chains=1, warmup=300, draws=400, **changes)


def test_a_nan_behind_divergences_is_found_and_a_smaller_step_is_not_advised():
    case = small("negative variance")
    report = lw.diagnose(case.run())
    assert (kinds(report)[:2], report.bottleneck) == (["nonfinite-value", "divergences"], "code")
    assert "sqrt" in report.findings[0].message
    assert not report.findings[1].fix
    assert "target_accept_prob" not in text(report)


def test_an_overflow_on_a_steep_slope_is_an_energy_error_and_not_a_fault_in_the_code():
    def cliff():
        x = numpyro.sample("x", dist.Normal(0, 1))
        numpyro.factor("cliff", -jnp.exp(1e4 * (x - 1)))

    mcmc = sampled(NUTS(cliff, init_strategy=numpyro.infer.init_to_feasible))
    paths = [lw.replay(mcmc, divergence=i) for i in range(8)]
    assert any(np.isinf(path["stats"]["lp"]).any() for path in paths)
    causes = {path.attrs["divergence"] for path in paths}
    assert causes == {"energy-error"}
    top = lw.diagnose(mcmc).findings[0]
    assert (top.kind, top.sites, top.fix["target_accept_prob"]) == ("divergences", ("x",), 0.99)


def test_numpyros_own_mcmc_has_its_gradient_checked():
    mcmc = sampled(NUTS(FAULTY["stopped gradient"].model), make=numpyro.infer.MCMC)
    report = lw.diagnose(mcmc)
    assert (report.findings[0].kind, report.findings[0].sites[0]) == ("wrong-gradient", "mean")
    assert report.bottleneck == "code"
    assert "time (not recorded)" in text(report)


def potential(z):
    return 0.5 * (z[0] / 0.01) ** 2 + 0.5 * ((z[1] - z[0]) / 2e-4) ** 2


@pytest.fixture(scope="module")
def cured_potential():
    start = jnp.full(2, 0.001)
    report = lw.diagnose(sampled(NUTS(potential_fn=potential), init_params=start))
    assert "a potential_fn has no model to check" in text(report)
    return sampled(NUTS(potential_fn=potential, **report.findings[-1].fix), init_params=start)


def test_the_fix_suits_a_potential_of_a_bare_array(cured_potential):
    assert not lw.diagnose(cured_potential).findings
    assert cost(cured_potential) < 20


@pytest.mark.parametrize(("share", "expected"), [(0.9, "code"), (0.1, None)])
def test_only_the_models_share_makes_the_bottleneck_code(
    cured_potential, monkeypatch, share, expected
):
    paid = pretend_slow(cured_potential, monkeypatch, per_gradient=1e-3)

    def gradient_cost(log_density, position, forward):
        (z,) = position.values()
        assert log_density(position) == pytest.approx(-potential(z))
        return dataclasses.replace(paid, seconds=share * paid.seconds)

    monkeypatch.setattr(model_module, "gradient_cost", gradient_cost)
    assert lw.diagnose(cured_potential).bottleneck == expected


def test_a_gibbs_run_is_judged_without_its_model():
    def switch():
        on = numpyro.sample("on", dist.Bernoulli(0.5))
        numpyro.sample("level", dist.Normal(0.5 * on, 1))

    report = lw.diagnose(sampled(DiscreteHMCGibbs(NUTS(switch))))
    assert not report.findings
    assert 'the geometry of "on" (no gradients)' in text(report)
    assert "the model's code" in text(report)


def test_a_gradient_free_run_is_costed_in_evaluations():
    kernel = SA(potential_fn=lambda z: 0.5 * jnp.sum(z**2))
    report = lw.diagnose(sampled(kernel, init_params=jnp.zeros(2), num_samples=2000))
    assert "evaluations per effective draw" in text(report)
    assert "no gradients" in text(report)


def test_a_run_stopped_in_warmup_still_has_its_model_checked():
    def stop(progress):
        raise lw.StopSampling("enough")

    report = lw.diagnose(sampled(NUTS(FAULTY["stopped gradient"].model), callbacks=stop))
    assert "0 draws (stopped early: enough)" in text(report)
    assert kinds(report) == ["wrong-gradient"]


def test_a_blackjax_run_is_diagnosed():
    start, sizes = {"z": jnp.full(2, 0.001)}, {"num_warmup": 300, "num_samples": 300}
    run = lw.run_blackjax(
        blackjax.nuts, lambda at: -potential(at["z"]), start, KEY, progress_bar=False, **sizes
    )
    report = lw.diagnose(run)
    assert (report.findings[-1].kind, report.findings[-1].sites) == ("correlation", ("z",))
    assert "per gradient ×" in text(report)


def test_what_is_not_a_run_is_refused(tmp_path):
    with pytest.raises(TypeError, match="not dict"):
        lw.diagnose(normal(np.eye(1))[0])
    with pytest.raises(FileNotFoundError, match="no netCDF file or checkpoint"):
        lw.diagnose(tmp_path / "missing.nc")
    with pytest.raises(ValueError, match=r"Call mcmc\.run"):
        lw.diagnose(lw.MCMC(NUTS(narrow_ridge), num_warmup=1, num_samples=1))
    with pytest.raises(ValueError, match=r"sel\(chain=\[0\]\)"):
        lw.diagnose(trace(*normal(np.eye(1))).sel(chain=0))


SOUND_RUN = """
import sys, jax, numpy as np, numpyro, numpyro.distributions as dist, numpyro.infer
before = set(sys.modules)
import leapwatch as lw

def model():
    mean = numpyro.sample("mean", dist.Normal(0, 5))
    numpyro.sample("y", dist.Normal(mean, 1), obs=np.linspace(-1, 1, 50))

mcmc = lw.MCMC(numpyro.infer.NUTS(model), num_warmup=200, num_samples=2000, progress_bar=False)
mcmc.run(jax.random.key(0))
events = []
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
print(lw.diagnose(mcmc).trustworthy, sum("backend_compile" in event for event in events))
heavy = {"arviz", "xarray", "pandas", "scipy.stats", "matplotlib", "zarr", "h5py"}
print(*heavy & (set(sys.modules) - before))
"""


def test_a_sound_run_is_judged_with_two_programs_and_no_heavy_import():
    result = subprocess.run([sys.executable, "-c", SOUND_RUN], capture_output=True, check=True)
    assert result.stdout.split() == [b"True", b"2"]


def test_a_report_is_reused_only_if_it_left_out_the_same_detectors(ridge_run):
    whole = lw.diagnose(ridge_run)
    assert lw.diagnose(ridge_run) is whole
    every = [row.name for row in TABLE]
    assert kinds(read_and_diagnose(ridge_run, False, ignoring=every)[1]) == []
    assert kinds(lw.diagnose(ridge_run)) == kinds(whole) != []
