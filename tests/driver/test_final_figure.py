"""After a run, every figure is a total."""

import io
import json
from contextlib import redirect_stdout

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpyro import infer

import leapwatch as lw
from leapwatch._driver.loop import Loop
from leapwatch._driver.loop_cache import LoopCache
from leapwatch._timing import clock
from leapwatch._timing.pauses import Pauses
from leapwatch._timing.ticks import Compilations, Source, Ticks
from tests.models.small import KEY, bowl

STEPS = 4
LOOPS = LoopCache()


@pytest.fixture
def priced(fake_clock, monkeypatch):
    """Runs 200 + 800 iterations, in which a gradient costs ``price(iterations so far)``."""

    def run(price, **options):
        advance = Loop.advance

        def at_price(loop, state, *args):
            chunk = advance(loop, state, *args)
            seconds = chunk.spent * price(int(state.i)) if chunk.spent else 0.0
            fake_clock.advance(seconds)
            return chunk._replace(seconds=seconds)

        kernel = infer.HMC(potential_fn=bowl, num_steps=STEPS, trajectory_length=None)
        # With a callback no chunk runs ahead, so only one thread moves the clock at a time.
        options = {"progress_bar": False, "progress_rate": 10, "callbacks": id, **options}
        mcmc = lw.MCMC(kernel, num_warmup=200, num_samples=800, **options)
        mcmc._loops = LOOPS
        with monkeypatch.context() as patch:
            patch.setattr(Loop, "advance", at_price)
            mcmc.run(KEY, init_params=jnp.ones(2))
        return mcmc

    return run


def slow_end(iteration):
    return 2e-3 if iteration < 200 else 1e-3 if iteration < 980 else 40e-3


def test_a_slow_last_second_does_not_become_the_runs_figure(priced, capsys):
    heard = []
    mcmc = priced(slow_end, callbacks=heard.append, progress_bar=True)
    timing, trace = mcmc.timing, lw.to_arviz(mcmc)
    stats = trace.sample_stats
    sampling = float(stats["perf_counter_diff"].sum() / stats["n_gradients"].sum())
    assert timing.sampling.gradient.seconds == pytest.approx(sampling)
    assert timing.warmup.gradient.seconds == pytest.approx(2e-3)
    assert timing.gradient.seconds == pytest.approx(0.2 * 2e-3 + 0.8 * sampling, rel=1e-3)
    assert stats.attrs["seconds_per_gradient"] == timing.gradient.seconds
    assert timing.sampling.gradients_per_iteration == pytest.approx(STEPS)
    assert heard[-1].timing.gradient.seconds > 2 * sampling
    assert timing.drift[0] == pytest.approx(1e-3)
    assert timing.drift[1] > 20e-3

    shown, figure = str(timing.sampling.gradient), lw.plot_timing(trace)
    assert f"{shown} while sampling" in figure.axes[1].get_title("left")
    plt.close(figure)
    report = " ".join(lw.diagnose(trace).summary)
    assert f"= {shown} per gradient" in report
    assert "drifted" in report
    last_line, closing = capsys.readouterr().err.splitlines()[-2:]
    assert f"{shown}/grad × 4" in last_line
    assert f"took {timing.gradient} (2.0 ms in warmup, {shown} in sampling)" in closing
    assert "drifted" in closing


def test_a_steady_cost_is_not_called_drift_and_prints_as_a_summary(priced):
    timing = priced(lambda _: 1e-3).timing
    assert str(timing).splitlines()[:3] == [
        f"{name}: 1.0 ms/grad × 4 = 4.0 ms/it" for name in ("Overall", "Warmup", "Sampling")
    ]
    assert "warmup 800 ms, sampling 3.2 s" in str(timing)
    assert "drift" not in str(timing)
    assert str(lw.Timing()) == "Nothing has been timed."


def test_a_resumed_runs_totals_cover_both_processes(priced, tmp_path):
    def stop(progress):
        if progress.iteration >= 500:
            raise lw.StopSampling

    half = priced(lambda _: 1e-3, checkpoint=tmp_path, callbacks=stop).chain_timings[0].iteration
    whole = priced(lambda _: 3e-3, checkpoint=tmp_path)
    expected = 3e-3 - 2e-3 * half.count / 1000
    assert whole.timing.gradient.seconds == pytest.approx(expected, rel=0.01)
    assert priced(None, checkpoint=tmp_path).timing.gradient == whole.timing.gradient
    attrs = lw.open_trace(tmp_path).sample_stats.attrs
    assert attrs["seconds_per_gradient"] == whole.timing.gradient.seconds
    assert "sampling" not in json.loads(attrs["leapwatch_timing"])


@pytest.fixture
def process(monkeypatch):
    """The clocks by which a pause is noticed."""
    times = {"steady": 0.0, "busy": 0.0}
    for name in times:
        monkeypatch.setattr(clock, name, lambda name=name: times[name])
    return times


def test_a_suspension_counts_as_no_gradients_time(priced, process):
    def price(iteration):
        if 500 <= iteration < 510 and not process["steady"]:
            process["steady"] += 3600
            return 1e-3 + 3600 / (10 * STEPS)
        return 1e-3

    mcmc = priced(price)
    assert mcmc.timing.gradient.seconds == pytest.approx(1e-3)
    assert mcmc.timing.sampling_seconds == pytest.approx(3.2, rel=0.02)
    assert lw.to_arviz(mcmc).sample_stats["perf_counter_diff"].max() == pytest.approx(4e-3)


def test_a_solver_that_holds_the_interpreter_is_no_pause(process):
    pauses = Pauses()
    process.update(steady=5.0, busy=5.0)
    assert pauses.seconds() == 0
    process.update(steady=9.0)
    assert pauses.seconds() == 4


def test_a_wrapper_gives_totals_too(fake_clock):
    live = []
    ticks = Ticks(Compilations(), live.append)
    for cost in np.repeat([1e-3, 10e-3], [9000, 100]):
        ticks.tick(Source("gradient", in_loop=True, floor=0.0))
        fake_clock.advance(cost)
    assert ticks.timing().gradient.seconds == pytest.approx(10 / 9100, rel=0.01)
    assert live[-1].gradient.seconds > 2e-3


@pytest.mark.parametrize("encoding", ["cp1252", "gbk", "ascii"])
def test_results_print_on_any_code_page(encoding):
    bound = lw.Estimate(3e-5, 0.0, 9, True, is_upper_bound=True)
    finding = lw.Finding("funnel", 'Site "θ😀" is 3× too steep, at −1.')
    stream = io.TextIOWrapper(io.BytesIO(), encoding)
    with redirect_stdout(stream):
        print(bound, lw.Timing(bound, None, bound), finding, flush=True)
        print(lw.Report((finding,), None, ("≤ 30 µs",)), flush=True)
    assert stream.buffer.getvalue().decode(encoding).count("<= 30 us") == 3
