"""What warmup decides and says, from arrays alone."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leapwatch._driver import history
from leapwatch._warmup import plan, words
from leapwatch._warmup.judge import judge
from leapwatch._warmup.metric import fit_linear
from leapwatch._warmup.modes import is_negligible
from leapwatch._warmup.plan import Allowance, Move
from leapwatch._warmup.refit import refit
from leapwatch._warmup.state import Learning, Level, Rows, Tuning
from leapwatch._warmup.steps import careful_steps, safe_steps
from leapwatch._warmup.transform import Space, to_standard
from leapwatch._warmup.wires import BlockWires, Wiring

BUDGET = Allowance(chains=4, size=5, most=1000, depth=10, target=0.8)
LATE = Learning(number=9, stage=8)


def window(length, correlation=0.0, rate=0.85, divergences=0, steps=5, skew=0.0):
    """What is seen of four autoregressive chains of a standard normal, or of a skewed one."""
    v = np.random.default_rng(0).normal(size=(4, length, 5))
    for i in range(1, length):
        v[:, i] = correlation * v[:, i - 1] + np.sqrt(1 - correlation**2) * v[:, i]
    slope, ones = v + skew * (v**2 - 1), np.ones((4, length))
    diverging = (np.arange(4 * length) < divergences).reshape(4, length)
    rows = Rows(v, slope, (v**2).sum(2) / 2, steps * ones, rate * ones, diverging, ones)
    return judge(rows, v, slope, depth=10, is_early=False)


def after_trial(seen, learning=LATE, room=1.0, length=plan.LONG_TRIAL):
    return plan.after_trial(seen, learning, np.array([8.0]), room, length, BUDGET)


@pytest.mark.parametrize(
    ("seen", "move"),
    [
        (window(12), Move.END),
        (window(12, skew=1.5), Move.EXTEND),
        (window(60, skew=1.5), Move.END),
        (window(60, divergences=1), Move.CUT),
        (window(60, rate=0.6), Move.RESTEP),
        (window(60, correlation=0.6), Move.END),
        (window(60, correlation=0.99), Move.LEARN),
        (window(12, steps=63), Move.LEARN),
        (window(12)._replace(fall=3), Move.EXTEND),
        (window(12)._replace(fall=9), Move.LEARN),
        (window(60, rate=0.75), Move.END),
        (window(60, rate=0.75, skew=3), Move.RESTEP),
    ],
)
def test_warmup_ends_only_after_a_trial_that_did_well(seen, move):
    assert after_trial(seen) is move


def test_a_trial_is_longer_after_divergences_and_is_judged_before_any_draw_is_forgotten():
    def length(divergences, began=100):
        return plan.trial_length(np.array([9] * plan.FIRST_LONG + divergences), began, BUDGET)

    assert length([]) == length([0, 1]) == length([5, 0, 0, 0]) == plan.LONG_TRIAL
    assert (length([1, 0, 1]), length([2], began=900)) == (720, 400)
    seen, pauses = window(12), [112]
    while after_trial(seen, length=720) is Move.EXTEND:
        pauses.append(plan.longer_trial(100, seen, BUDGET).pause)
        seen = seen._replace(draws=4 * (pauses[-1] - 100))
    assert pauses == [112, 160, 220, 280]


def test_a_bent_posterior_gets_half_the_rejections_that_a_normal_one_may_have():
    normal, bent = (careful_steps(np.array([0.1]), 0.8, bend, 5)[0] for bend in (0.3, 1))
    assert (normal, bent**2) == pytest.approx((0.1, 0.1**2 / 2))


def test_a_transform_that_keeps_failing_is_left_for_the_next_level_and_the_last_is_kept():
    failing, tired = window(60, divergences=3), LATE._replace(failures=2)
    assert after_trial(failing, tired) is Move.STEP_BACK
    assert after_trial(failing, tired._replace(level=Level.BEST)) is Move.END
    assert plan.score(failing) > 3 * plan.score(window(60))


def test_a_conditional_map_that_passes_is_kept_however_well_an_earlier_trial_seemed_to_do():
    beaten = [plan.is_beaten(window(60), LATE._replace(level=level), 0.1) for level in Level]
    assert [level for level in Level if beaten[level]] == [Level.LINEAR, Level.DIAGONAL]


def test_a_slow_kernel_is_repeated_but_takes_no_more_gradients_than_one_deepest_tree():
    assert plan.repeats(window(60), BUDGET, 1) == 0
    assert [plan.repeats(window(60, 0.2, skew=skew), BUDGET, 1) for skew in (0, 3)] == [0, 1]
    assert plan.repeats(window(60, correlation=0.8), BUDGET, 1) >= 3
    assert plan.repeats(window(60, correlation=0.8, steps=400), BUDGET, 1) == 1
    assert plan.repeats(window(60, correlation=0.8, divergences=1), BUDGET, 1) == 0


def test_no_window_in_which_the_step_adapts_ends_warmup_and_a_dead_one_drops_the_transform():
    def after(seen):
        return plan.after_learning(seen, LATE, np.array([8.0]), np.inf, 100, BUDGET)

    assert after(window(24)) is Move.TRY
    assert after(window(24, rate=0.0)) is Move.RECOVER


@settings(max_examples=50)
@given(st.integers(1, 300), st.integers(1, 16), st.integers(0, 14), st.data())
def test_no_window_is_empty_or_goes_past_num_warmup(most, chains, stage, data):
    budget, done = BUDGET._replace(most=most, chains=chains), data.draw(st.integers(0, most - 1))
    for own in (plan.learning_window(stage, done, budget), plan.trial_window(done, 48, budget)):
        assert done < own.pause <= most


@settings(max_examples=50)
@given(st.floats(0.01, 2), st.floats(0, 1), st.integers(1, 1000))
def test_a_higher_target_never_lengthens_the_step_and_no_tree_comes_full_circle(step, bend, size):
    usual, careful = (safe_steps(np.array([step]), t, bend, size)[0] for t in (0.8, 0.99))
    assert 0 < careful <= usual <= step
    lengths = usual * (2.0 ** np.arange(12) - 1)
    assert size < 20 or np.abs(lengths - 2 * np.pi).min() > 0.5


@pytest.mark.parametrize(("height", "is_lost"), [(0, False), (-10, False), (-40, True)])
def test_a_mode_is_negligible_by_its_mass_however_low_its_density(height, is_lost):
    # A ridge: each column alone is narrow, and the whole is wide. The others' mode has mass one.
    size, dtype = 30, np.dtype(float)
    precision = np.linalg.inv(1e-2 * np.eye(size) + 1e8)
    level = (size * np.log(2 * np.pi) - np.linalg.slogdet(precision)[1]) / 2 - height

    def evaluate(x):
        return level + x @ precision @ x / 2, precision @ x

    at = np.random.default_rng(0).normal(0, 0.1, size)
    assert is_negligible(evaluate, at, np.full(size, 0.1), 0, lambda x: False, dtype) == is_lost


def test_a_wide_direction_is_found_from_fewer_draws_than_columns():
    size, rng = 200, np.random.default_rng(0)
    wide, v = np.full(size, size**-0.5), rng.normal(size=(160, size))
    x, slope = (v + (sd - 1) * np.outer(v @ wide, wide) for sd in (10, 1 / 10))
    old = Space(None, None, np.zeros(size), Wiring()).identity().linear
    standard = to_standard(fit_linear(x, slope, old, True), x, slope)[0]
    assert (standard @ wide).std() < 1.6


def test_a_chain_in_a_mode_of_its_own_gets_its_own_scales_if_the_others_are_far_off():
    widths = np.array([200, 2, 1, 1])[:, None, None]
    v, ones = np.random.default_rng(0).normal(size=(4, 20, 5)), np.ones((4, 20))
    rows = Rows(v * widths, v / widths, 1000 * (widths[..., 0] > 1) * ones, *[ones] * 4)
    seen = judge(rows, rows.x, rows.slope, depth=10, is_early=False)
    space = Space(None, None, np.zeros(5), Wiring())
    probe = SimpleNamespace(space=space, each_from_model=lambda centring, *both: both)
    found = refit(probe, [space.identity()] * 4, rows, LATE, seen, seen.stranded)
    assert np.allclose([own.linear.scale for own in found], [[200], [1], [1], [1]])


def changes(weak):
    """For a site whose two halves have a scale each, and of which the data say little if weak."""
    blocks = [BlockWires(np.arange(2 + i, 12, 2), np.array([[i]]), False, False) for i in (0, 1)]
    space = Space(None, None, {"tau": np.zeros(2), "z": np.zeros((5, 2))}, Wiring({}, blocks))
    transform = space.identity()
    for i, fit in enumerate(transform.centring.blocks):
        moving = np.where(np.isin(blocks[i].columns - 2, weak), 0.1, 10)
        transform.centring.blocks[i] = fit._replace(powers=np.ones((1, 1)), moving=moving)
    # A recentred column's scale is in no units of the user's.
    transform.linear.scale[5] = 1e-4
    rows = Rows.latest(np.ones((1, 4, Rows.width(12))), 4, 4)
    return list(words.changes(space, Tuning(transform, *[None] * 3, Learning(), *[None] * 3), rows))


def test_each_change_is_listed_once_with_the_elements_that_it_touched():
    (whole,), (part,), (none,) = changes([]), changes([0, 3, 9]), changes(range(10))
    assert whole.startswith('Centre "z", which the data pin down together with "tau".')
    assert 'little about "z"[0, 0], "z"[1, 1] and "z"[4, 1]. By hand: non-centre those' in part
    assert none == 'Let the width of "z" follow "tau".'


@pytest.mark.parametrize(
    ("first", "subject"), [(1, '"mu" and "theta", which narrow'), (2, '"theta", which narrows')]
)
def test_the_verb_agrees_with_the_sites_that_are_named(first, subject):
    block = BlockWires(np.arange(first, 5), np.array([[0]]), True, False)
    space = Space(None, None, {"a": 0.0, "mu": 0.0, "theta": np.zeros(3)}, Wiring({}, [block]))
    transform = space.identity()
    (fit,) = transform.centring.blocks
    transform.centring.blocks[0] = fit._replace(powers=np.ones((1, 1)), moving=10 * fit.fixed)
    rows = Rows.latest(np.ones((1, 4, Rows.width(5))), 4, 4)
    (said,) = words.changes(space, Tuning(transform, *[None] * 3, Learning(), *[None] * 3), rows)
    assert said.startswith(f'Non-centre {subject} with "a".')


def test_the_states_of_many_meetings_take_bounded_memory_and_a_lost_one_is_named():
    state = np.zeros(1_000_000, np.float32)
    kept = history.History(state)
    for iteration in range(10, 400, 10):
        kept.branch(iteration, state)
    assert sorted(kept.known) == [0, 360, 370, 380, 390]
    with pytest.raises(ValueError, match="before iteration 360 were not kept"):
        kept.state_after(355, None, 0)
