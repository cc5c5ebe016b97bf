"""Findings, ESS and forecasts during a run; `Converged`; and diagnosing an unfinished run."""

import io
import re

import arviz as az
import blackjax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro import infer

import leapwatch as lw
from leapwatch._compat.arviz import groups_of
from leapwatch._display.bar import Bar
from leapwatch._display.health import stall_warning
from leapwatch._display.screens import Log
from leapwatch._driver.loop import Loop
from leapwatch._driver.loop_cache import LoopCache
from leapwatch._driver.state import RunState, Schedule
from leapwatch._geometry.progress import least_ess
from leapwatch._sampling.watcher import Watcher
from leapwatch._timing.forecast import Forecast
from leapwatch._timing.progress import EffectiveDraws
from tests.display.test_bar import TIMING, progress
from tests.models.small import KEY, assert_identical, bowl
from tests.models.traces import kinds, slow, text

LOOPS = {}
# So long that a gradient is costly even in a tree of 1,023, and a chunk is one iteration.
ITERATION = 0.2
START = {"a": jnp.zeros(2), "b": jnp.zeros((2, 2))}


def narrow(z):
    return bowl([z["a"], z["b"] / jnp.array([1, 1e-5])])


def curable(z):
    return bowl([z["a"], z["b"] / jnp.array([0.1, 300])])


def ridge(z):
    return bowl([z["a"], z["b"][0], (z["b"][1] - z["a"]) / 0.005])


def apart(z):
    return bowl([(jnp.abs(z["a"]) - 20), z["b"]])


@pytest.fixture
def slowly(fake_clock, monkeypatch):
    """Makes every iteration take `ITERATION` seconds."""
    advance = Loop.advance

    def at_price(*args):
        chunk = advance(*args)
        fake_clock.advance(ITERATION * chunk.iterations)
        return chunk._replace(seconds=ITERATION * chunk.iterations)

    monkeypatch.setattr(Loop, "advance", at_price)
    monkeypatch.setattr("leapwatch._driver.placement.cores", lambda: 1)
    # On this clock a save would follow every few iterations.
    monkeypatch.setattr("leapwatch._checkpoint.checkpoint._MIN_INTERVAL", 10.0)


def sample(potential, start=START, **options):
    options = {"num_warmup": 300, "num_samples": 100, "progress_bar": False, **options}
    mcmc = lw.MCMC(infer.NUTS(potential_fn=potential), num_chains=2, **options)
    mcmc._loops = LOOPS.setdefault(potential, LoopCache())
    mcmc.run(KEY, init_params=start)
    return mcmc


def first_findings(heard):
    return next(((p.iteration, p.findings) for p in heard if p.findings), (None, ()))


def stop_at(iteration):
    def stop(progress):
        if progress.iteration >= iteration:
            raise lw.StopSampling("enough")

    return stop


@pytest.mark.parametrize(("potential", "kind"), [(narrow, "scale"), (ridge, "correlation")])
def test_the_cause_is_named_early_in_warmup_once_and_no_draw_changes(
    slowly, potential, kind, capsys
):
    heard = []
    mcmc = sample(potential, callbacks=heard.append, progress_bar=True)
    iteration, (finding, *_) = first_findings(heard)
    assert iteration <= 150
    assert (finding.kind, "b" in finding.sites) == (kind, True)
    assert finding.index == ((1,) if kind == "scale" else None)
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "Likely cause" in line]
    assert re.match(r"Likely cause, from \d+ warmup iterations: .* the run needs about \d", line)
    assert_identical(mcmc.get_samples(), sample(potential).get_samples())


def test_nothing_is_said_of_a_scale_that_adaptation_cures(slowly):
    heard = []
    sample(curable, callbacks=heard.append)
    assert max(p.stats["n_steps"].max() for p in heard) > 500
    assert first_findings(heard) == (None, ())


def test_chains_that_disagree_are_found_in_warmup(slowly):
    heard = []
    sample(apart, START | {"a": jnp.array([-20.0, 20.0])}, callbacks=heard.append)
    iteration, findings = first_findings(heard)
    assert iteration < 300
    assert "separate modes" in findings[0].message


def test_a_quick_run_and_a_run_that_nobody_watches_are_not_analysed(
    monkeypatch, request, fake_clock
):
    looks = []
    monkeypatch.setattr(Watcher, "_find", lambda _: looks.append(1))
    sample(narrow, callbacks=id)
    request.getfixturevalue("slowly")
    sample(narrow, callbacks=lw.TimeLimit(1e9))
    assert not looks
    sample(narrow, callbacks=id)
    assert looks


def test_the_analysis_keeps_to_its_share_of_the_time(slowly, fake_clock, monkeypatch):
    looks = []
    monkeypatch.setattr(Watcher, "_find", lambda _: looks.append(fake_clock.advance(0.1)))
    timing = sample(narrow, callbacks=id).timing
    assert 2 <= len(looks) <= 1 + 0.01 * (timing.warmup_seconds + timing.sampling_seconds) / 0.1


def test_a_blackjax_run_is_explained_as_it_goes(slowly):
    heard, sizes = [], {"num_warmup": 200, "num_samples": 1, "progress_bar": False}
    start = {"a": 0.0, "b": jnp.zeros(2)}
    lw.run_blackjax(blackjax.nuts, lambda z: -ridge(z), start, KEY, callbacks=heard.append, **sizes)
    assert first_findings(heard)[1][0].kind == "correlation"


@pytest.mark.parametrize("save_warmup", [False, True])
def test_a_run_stopped_in_warmup_is_diagnosed_from_any_source(slowly, save_warmup, tmp_path):
    options = {"save_warmup": save_warmup, "checkpoint": tmp_path, "num_samples": 5000}
    # Within a chunk, time is shared out by gradients, whose counts hang on rounding.
    mcmc = sample(ridge, callbacks=stop_at(140), progress_rate=1, **options)
    for source in (mcmc, lw.to_arviz(mcmc), tmp_path):
        report = lw.diagnose(source)
        assert (kinds(report), report.bottleneck, report.trustworthy) == (
            ["correlation"],
            "geometry",
            None,
        )
        wait = float(re.search(r"the rest needs about ([\d.]+) min", text(report))[1])
        assert wait == pytest.approx(2 * (5300 - 140) * ITERATION / 60, rel=0.1)
        assert "Each gradient is also costly" in text(report)
    kernel = infer.NUTS(potential_fn=ridge, **report.findings[0].fix)
    cured = lw.MCMC(kernel, num_warmup=300, num_samples=100, num_chains=2, progress_bar=False)
    cured.run(KEY, init_params=START)
    assert cured.timing.sampling.gradients_per_iteration < 20


def test_a_checkpoint_is_diagnosed_while_it_is_being_written(slowly, tmp_path):
    reports = []

    def look(progress):
        if progress.iteration >= 150 and not reports:
            reports.append(lw.diagnose(tmp_path))

    sample(narrow, callbacks=look, checkpoint=tmp_path)
    assert kinds(reports[0])[0] == "scale"
    assert not [group for group in groups_of(lw.open_trace(tmp_path)) if "recent" in group]


def test_a_slow_trajectory_is_not_blamed_on_a_solver():
    costly = lw.Timing(lw.Estimate(0.02, 0.0, 9, True), None, lw.Estimate(0.1, 0.0, 9, True))
    assert "1023 gradients" in stall_warning(0, 15, costly)
    assert "loop inside the model" in stall_warning(0, 15, TIMING)


@given(st.lists(st.integers(0, 3000), max_size=12), st.sampled_from([1, 10, 30_000]))
def test_the_window_holds_the_latest_rows_and_stays_small(chunks, width):
    run, done = RunState(Schedule(2, 0, 50_000), {}), 0
    for count in chunks:
        rows = np.arange(done, done := done + count)
        draws = {"x": np.broadcast_to(rows[:, None], (count, width))}
        run.watch(0, {"draws": draws, "stats": {"perf_counter_diff": rows}})
        run.tallies[0].iteration = done
        held = run.latest_rows()[0]["draws"]["x"][:, 0].tolist()
        assert held == list(range(done - min(done // 2, 1000 if width < 1000 else 50), done))
        assert run.latest.arrays["draws"]["x"].size <= 2 * max(1e6, 100 * width)


@pytest.mark.parametrize("draws", [500, 30_000])
@pytest.mark.parametrize("persistence", [0.3, 0.97])
def test_the_live_ess_is_near_arvizs(draws, persistence):
    x = np.random.default_rng(0).normal(size=(4, draws, 60))
    x[..., 41] = slow(persistence, draws=draws)
    ess, is_bound = least_ess({"x": x})
    assert is_bound
    assert ess == pytest.approx(float(az.ess(x[..., 41])), rel=0.3)


def test_the_bar_shows_the_ess_and_warns_once_of_too_few(fake_clock):
    bar = Bar(Log(stream := io.StringIO()), 1, 2000)
    for ess, done in [(1, 0.1), (40, 0.3), (12, 0.4), (13, 0.5)]:
        fake_clock.advance(60)
        bar.note_ess(EffectiveDraws(ess, False, 2.5, done))
        bar(progress(int(2000 * done)))
    assert "least ESS ~40, ~2.5 effective draws/s" in stream.getvalue()
    assert re.findall(r"will end with an ESS of about (\d+)", stream.getvalue()) == ["30"]


def test_a_sampling_run_reports_its_ess_to_the_bar(slowly, capsys):
    sample(curable, num_samples=800, progress_bar=True)
    assert re.search(r"least ESS ~[\d,]+, ~[\d.]+ effective draws/s", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("cores", "in_order", "wait"), [(1, True, 3500), (1, False, 2000), (2, False, 1000)]
)
def test_the_time_remaining_allows_for_queued_chains_and_shrinking_trees(
    fake_clock, cores, in_order, wait
):
    forecast = Forecast(4, 1000, in_order)
    for iteration in range(10, 501, 10):
        # Until the mass matrix has adapted, an iteration takes five times as long.
        seconds = iteration + 4 * min(iteration, 100) * (not in_order)
        for chain in range(1 if in_order else 4):
            fake_clock.advance((50 if iteration <= 100 and not in_order else 10) / cores)
            forecast.update(chain, "warmup", iteration, lw.Timing(warmup_seconds=seconds))
    assert forecast.whole() == pytest.approx(wait, rel=0.05)


@pytest.mark.parametrize("method", ["parallel", "sequential", "vectorized"])
def test_converged_stops_all_chains_at_one_length_once_arviz_is_content(method):
    kernel = infer.HMC(
        potential_fn=bowl, step_size=0.2, num_steps=3, trajectory_length=None, adapt_step_size=False
    )
    sizes = {"num_warmup": 10, "num_samples": 10**7, "num_chains": 3, "thinning": 2}
    mcmc = lw.MCMC(
        kernel, chain_method=method, callbacks=lw.Converged(500), progress_bar=False, **sizes
    )
    mcmc.run(KEY, init_params=jnp.ones(3))
    draws = np.asarray(mcmc.get_samples(group_by_chain=True))
    assert mcmc.stop_reason.startswith("converged")
    assert {len(mcmc.get_samples(chain=i)) for i in range(3)} == {draws.shape[1]}
    trace = lw.to_arviz(mcmc)
    assert (
        500 <= min(float(az.ess(trace, method=kind)["Param:0"]) for kind in ("bulk", "tail")) < 750
    )
    assert float(az.rhat(trace)["Param:0"]) <= 1.01


def test_converged_never_stops_chains_that_disagree_and_works_under_blackjax():
    start = START | {"a": jnp.array([-20.0, 20.0])}
    assert sample(apart, start, num_samples=1500, callbacks=lw.Converged(50)).stop_reason is None
    sizes = {"num_warmup": 50, "num_samples": 10**6, "step_size": 0.5, "progress_bar": False}
    run = lw.run_blackjax(
        blackjax.mala, lambda x: -bowl(x), 0.0, KEY, callbacks=lw.Converged(), **sizes
    )
    assert run.stop_reason.startswith("converged")


def test_converged_refuses_what_it_cannot_do():
    with pytest.raises(ValueError, match="rhat above 1"):
        lw.Converged(rhat=0.01)
    with pytest.raises(TypeError, match="Pass it to callbacks itself"):
        sample(apart, callbacks=lambda progress: lw.Converged()(progress))
