"""The timing logic, on a fake clock."""

import math
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leapwatch._report.text import duration, printable
from leapwatch._timing.meter import Meter, pool_timings
from leapwatch._timing.running import Estimate, RunningEstimate, pool
from leapwatch._timing.ticks import Compilations, Source, Ticks
from leapwatch._timing.timing import Timing

GRADIENT = Source("gradient", in_loop=True, floor=1e-6)


def fed(*rounds):
    running = RunningEstimate()
    for count, seconds in rounds:
        running.add(count, seconds)
    return running


def test_a_slow_first_round_leaves_the_estimate_unmoved():
    assert fed((1, 5.0), (100, 0.1)).estimate.seconds == pytest.approx(1e-3)


def test_a_cold_round_alone_is_marked_as_a_bound():
    assert str(fed((1, 5.0)).estimate) == "≤ 5.0 s"


def test_the_figure_is_provisional_until_it_stops_moving():
    running = fed((1, 1.0), (100, 0.1))
    assert str(running.estimate) == "~1.0 ms"
    for _ in range(2):
        running.add(100, 0.1)
    assert str(running.estimate) == "1.0 ms"


def test_a_real_doubling_is_followed_and_unsettles_the_figure():
    running = fed(*[(100, 0.1)] * 50, (100, 0.2))
    assert not running.estimate.settled
    for _ in range(40):
        running.add(100, 0.2)
    assert running.estimate.seconds == pytest.approx(2e-3, rel=0.01)
    assert running.estimate.settled


def test_the_standard_error_is_that_of_a_mean_when_nothing_fades():
    running = RunningEstimate(cold_rounds=0, decay=1.0)
    for seconds in (1.0, 2.0, 3.0, 6.0):
        running.add(1, seconds)
    assert running.estimate.stderr == pytest.approx(math.sqrt(14 / 3 / 4))


def test_memory_does_not_grow_with_the_rounds():
    short, long = (len(pickle.dumps(fed(*[(7, 0.1)] * n))) for n in (10_000, 20_000))
    assert long <= short + 2


@given(st.lists(st.tuples(st.integers(1, 10**6), st.floats(1e-6, 1e3)), min_size=2, max_size=30))
def test_the_figure_lies_between_the_cheapest_and_the_dearest_round(rounds):
    estimate = fed(*rounds).estimate
    costs = [seconds / count for count, seconds in rounds[1:]]
    assert min(costs) * 0.999 <= estimate.seconds <= max(costs) * 1.001
    assert estimate.count == sum(count for count, _ in rounds[1:])
    assert estimate.stderr >= 0


def test_pooling_weighs_by_count_and_keeps_the_weakest_flags():
    joined = pool([Estimate(1.0, 0.0, 3, True), None, Estimate(5.0, 0.0, 1, False, True)])
    assert joined == Estimate(2.0, 0.0, 4, False, True)


def test_chains_that_overlap_do_not_count_their_seconds_twice():
    meter = Meter("gradient")
    meter.add("warmup", 10, 100, 1.0, 0.0)
    meter.add("sampling", 10, 70, 3.0, 0.0)
    timing = pool_timings([meter.timing(Timing())] * 2, running=4.0, postprocess=0.0)
    assert (timing.warmup_seconds, timing.sampling_seconds) == (1.0, 3.0)
    assert timing.gradients_per_iteration == pytest.approx(7)


def test_a_moments_warmup_does_not_make_a_long_runs_total_a_bound():
    meter = Meter("gradient")
    for _ in range(2):
        meter.add("warmup", 10, 100, 2e-4, 1e-4)
    meter.add("sampling", 10_000, 100_000, 0.1, 1e-4)
    total = meter.totals(meter.timing(Timing()))
    assert total.warmup.gradient.is_upper_bound
    assert not total.gradient.is_upper_bound
    assert total.gradient.seconds == pytest.approx(0.1002 / 100_100)


@pytest.fixture
def loop(fake_clock):
    """Ticks, and a function that runs gradients of a given cost past them."""
    compiler = Compilations()
    ticks = Ticks(compiler, lambda timing: None)

    def run(gradients, seconds, source=GRADIENT, compiles=0.0, **where):
        if compiles:
            ticks.traced(restarts=False)
            compiler.programs += 1
            compiler.events += 1
            fake_clock.advance(compiles)
        for _ in range(gradients):
            ticks.tick(source, **where)
            fake_clock.advance(seconds)
        return ticks.timing()

    return run


def test_first_call_is_counted_as_compilation_not_as_a_gradient(loop):
    loop(1, 0.5, compiles=3.0)
    timing = loop(200, 1e-3)
    assert timing.gradient.seconds == pytest.approx(1e-3)
    assert timing.compilations == 1


def test_a_recompilation_in_mid_run_is_left_out_and_counted(loop):
    loop(200, 1e-3, compiles=3.0)
    # Too short to pass for a pause: only the compiler's own evidence can tell.
    timing = loop(5, 1e-3, compiles=0.01)
    assert timing.gradient.seconds == pytest.approx(1e-3)
    assert timing.compilations == 2


def test_the_live_figure_follows_a_doubling_and_even_a_hundredfold_rise(fake_clock):
    live = []
    ticks = Ticks(Compilations(), live.append)
    for gradients, seconds in [(3000, 1e-3), (3000, 2e-3), (200, 0.2)]:
        for _ in range(gradients):
            ticks.tick(GRADIENT)
            fake_clock.advance(seconds)
        assert live[-1].gradient.seconds == pytest.approx(seconds, rel=0.02)


def test_a_pause_between_runs_is_no_gradient(loop, fake_clock):
    loop(200, 1e-3)
    fake_clock.advance(60)
    assert loop(5, 1e-3).gradient.seconds == pytest.approx(1e-3)


def test_a_batched_tick_counts_each_of_its_gradients(loop):
    assert loop(200, 4e-3, count=4).gradient.seconds == pytest.approx(1e-3)


def test_a_figure_near_the_floor_or_outside_a_compiled_loop_is_a_bound(loop):
    assert not loop(200, 1e-3).gradient.is_upper_bound
    assert loop(10_000, 1e-3, Source("gradient", False, 1e-6)).gradient.is_upper_bound
    assert loop(200, 3e-6, Source("value", True, 1e-6)).value.is_upper_bound


@pytest.mark.parametrize(("gradient", "is_bound"), [(5e-5, True), (2e-4, True), (2e-3, False)])
def test_python_between_compiled_iterations_makes_a_cheap_figure_a_bound(
    fake_clock, gradient, is_bound
):
    ticks = Ticks(Compilations(), lambda timing: None)
    for _ in range(500):
        for _ in range(7):
            ticks.tick(GRADIENT)
            fake_clock.advance(gradient)
        fake_clock.advance(5e-4)
    found = ticks.timing().gradient
    assert found.is_upper_bound == is_bound
    assert (found.seconds > 1.35 * gradient) == is_bound


@pytest.mark.parametrize(
    ("stepped", "gradient", "is_bound"),
    [(True, 3e-5, True), (True, 2e-4, False), (False, 3e-5, False)],
)
def test_a_call_within_the_tree_makes_a_cheap_figure_a_bound_however_seldom_it_is_due(
    fake_clock, stepped, gradient, is_bound
):
    class SlowToRead:
        def __init__(self, step):
            self.step = step

        def __array__(self, dtype=None, copy=None):
            fake_clock.advance(1e-3)
            return np.array(self.step)

    ticks = Ticks(Compilations(), lambda timing: None)
    source = Source("gradient", in_loop=True, floor=1e-6, stepped=stepped, marked=True)
    for _ in range(100):
        for sent, steps in [(-15, 14), (14, 1)]:
            ticks.step(source, SlowToRead(sent))
            fake_clock.advance(steps * gradient)
    found = ticks.timing().gradient
    assert found.is_upper_bound == is_bound
    assert found.seconds == pytest.approx(gradient)


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(7.5e-8, "75 ns"), (1.2e-6, "1.2 µs"), (9.996e-4, "1.0 ms"), (270, "4.5 min"), (1e4, "2.8 h")],
)
def test_durations_take_the_unit_that_suits_them(seconds, text):
    assert duration(seconds) == text


@given(st.text())
def test_no_name_can_move_the_cursor(name):
    assert printable(name).isprintable()
