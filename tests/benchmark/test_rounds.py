"""The benchmark's timing logic and progress display, on a fake clock."""

import io
import itertools
import math
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from leapwatch import Estimate
from leapwatch._benchmark.rounds import Budget, difference, time_in_turns
from leapwatch._benchmark.sites import narrow_down
from leapwatch._display.task_bar import TaskBar


def work(clock, costs, dispatch=0.0):
    """Work whose rounds take ``costs`` seconds per evaluation, one after another."""
    costs = iter(costs)
    return lambda count: clock.advance(dispatch + (count and count * next(costs)))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40)
@given(cost=st.floats(1e-8, 0.1), dispatch=st.floats(0, 40e-6))
def test_dispatch_does_not_reach_the_estimate(fake_clock, cost, dispatch):
    [timed] = time_in_turns([work(fake_clock, itertools.repeat(cost), dispatch)], Budget(2.0))
    assert timed.estimate.seconds == pytest.approx(cost, rel=0.01)
    assert timed.estimate.settled


def test_cold_rounds_are_left_out_and_the_rest_are_counted(fake_clock):
    budget = Budget(seconds=0.001, rounds=3, cold_rounds=2)
    [timed] = time_in_turns([work(fake_clock, [9, 9, 1, 2, 3])], budget)
    assert (timed.estimate.seconds, timed.estimate.count, timed.spread) == (2, 3, 1)


def test_moving_the_data_at_the_first_call_is_not_timed(fake_clock):
    transfers = iter([50.0])
    [timed] = time_in_turns(
        [lambda count: fake_clock.advance(next(transfers, 0) + count * 0.01)],
        Budget(seconds=1.0, cold_rounds=0),
    )
    assert timed.estimate.seconds == pytest.approx(0.01)


def test_steady_work_ends_long_before_the_budget(fake_clock):
    start = fake_clock()
    time_in_turns([work(fake_clock, itertools.repeat(50e-6))], Budget(60.0))
    assert fake_clock() - start < 0.3


def test_work_that_never_settles_ends_with_the_budget(fake_clock):
    start = fake_clock()
    [timed] = time_in_turns([work(fake_clock, itertools.cycle([0.01, 0.2]))], Budget(2.0))
    assert 2.0 <= fake_clock() - start <= 2.2
    assert not timed.estimate.settled


def test_one_evaluation_past_the_budget_is_a_bound(fake_clock):
    [timed] = time_in_turns([work(fake_clock, [30.0])], Budget(2.0))
    assert (str(timed.estimate), timed.spread) == ("≤ 30 s", math.inf)


def test_a_machine_that_slows_down_slows_all_rows_alike(fake_clock):
    slowing = (0.01 * 1.02**step for step in itertools.count())
    one, other = time_in_turns([work(fake_clock, slowing)] * 2, Budget(2.0, rounds=20))
    assert other.estimate.seconds / one.estimate.seconds == pytest.approx(1.02)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40)
@given(cost=st.floats(20e-6, 500e-6), stall=st.floats(0, 0.05))
def test_a_slow_first_call_does_not_make_one_of_two_equals_slower(fake_clock, cost, stall):
    # Each round pays a millisecond to refill the caches, which weighs more on a short round.
    costs = itertools.chain([cost + stall], itertools.repeat(cost))
    works = [work(fake_clock, each, dispatch=1e-3) for each in (costs, itertools.repeat(cost))]
    stalled, other = time_in_turns(works, Budget(2.0))
    assert stalled.estimate.seconds == pytest.approx(other.estimate.seconds, rel=0.02)


def test_a_difference_is_never_negative():
    assert difference(Estimate(1, 3, 9, True), Estimate(2, 4, 5, True)) == Estimate(0, 5, 5, True)


@given(count=st.integers(1, 500), data=st.data())
def test_one_heavy_site_among_many_is_found_in_few_compilations(count, data):
    names = tuple(f"s{i}" for i in range(count))
    heavy, asked = data.draw(st.sampled_from(names)), []

    def cost(group):
        asked.append(group)
        return Estimate(len(group) + 10 * count * (heavy in group), 0, 1, True)

    rows = narrow_down(names, cost)
    assert rows[0].sites == (heavy,)
    assert rows[0].share > 0.9
    assert sum(row.share for row in rows) == pytest.approx(1)
    assert sorted(site for row in rows for site in row.sites) == sorted(names)
    assert len(asked) <= 22


class Terminal(io.StringIO):
    def isatty(self):
        return True


def show(monkeypatch, clock, stream, pause, enabled=True):
    monkeypatch.setattr(sys, "stderr", stream)
    with TaskBar("benchmark", 2, enabled) as bar:
        bar.stage("sites")
        clock.advance(pause)
        bar.say("σ\x1b[2J")
        bar.say("next")
    return stream.getvalue()


def test_a_log_gets_plain_lines_and_only_on_long_work(monkeypatch, fake_clock):
    assert show(monkeypatch, fake_clock, io.StringIO(), 1) == ""
    line = "benchmark [20 s] 1/2 sites: σ\\x1b[2J\n"
    assert show(monkeypatch, fake_clock, io.StringIO(), 20) == line


def test_a_terminal_gets_one_line_that_is_cleared(monkeypatch, fake_clock):
    shown = show(monkeypatch, fake_clock, Terminal(), 1)
    assert "1/2 sites: σ\\x1b[2J" in shown
    assert "\n" not in shown
    assert shown.rstrip("\r").rsplit("\r", 1)[1].isspace()


@pytest.mark.parametrize("stream", [Terminal, io.StringIO])
def test_a_disabled_bar_prints_nothing(monkeypatch, fake_clock, stream):
    assert show(monkeypatch, fake_clock, stream(), 20, enabled=False) == ""


def test_a_delayed_bar_is_silent_for_quick_work_and_then_names_the_stage(capsys):
    with TaskBar("diagnose", 2, delay=600) as bar:
        bar.stage("reading")
        assert capsys.readouterr().err == ""
        bar._timer.function()
    assert "1/2 reading" in capsys.readouterr().err
