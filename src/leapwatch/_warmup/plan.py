"""What warmup does after each window. It learns a transform, and then gives it a frozen trial.

A transform that passes is the one that samples. One that fails is mended a few times, and then the
next `Level` is tried. If none passes, warmup goes back to the one that did best.
"""

import enum
import math
from typing import NamedTuple

import numpy as np

from leapwatch._warmup.judge import Seen
from leapwatch._warmup.state import Learning, Level, WarmupWindow
from leapwatch._warmup.steps import share_of_misses, usual_step

# Each stage's draws over all chains, and its deepest tree. Chains that are still on their way
# repeat the last short one, this many times at most.
_SHORT = [(20, 3), (20, 3), (24, 3), (28, 4), (32, 4), (40, 5)]
_STAGES, _MOST_REPEATS = [*_SHORT, (48, 5), (64, 6), (96, 7), (128, 8), (192, 10)], 4
FIRST_LONG = len(_SHORT)
# No transform has a trial before this stage, and every one has by this, or by this share of warmup.
_FIRST_TRIED, _LAST_TRIED, _MOST_SPENT = 3, len(_STAGES) + 1, 0.5
# A trial's draws: for a posterior that is near normal, and for one with more than this bend.
SHORT_TRIAL, LONG_TRIAL, _NORMAL_BEND = 48, 240, 0.5
# After this many divergences in this many long windows before it, a trial takes this many draws.
# Five times in six, they show the rate of 0.25% at which a run is no longer trusted.
_WARNINGS, _RECENT, _WARY_TRIAL = 2, 3, 720
FEWEST_ITERATIONS = 4
# A good transform's gradients per effective draw, times the usual step.
_GOOD_COST = 7.5
# A window that costs more than this share of the two before shows that learning has levelled off.
_FLAT = 0.75
# A trial fails whose iterations each cost this many effective draws of the window before it, or
# whose scales are off by this.
_WORSE, _OFF = 3, 0.3
# So does one whose potential falls by this many sds. One chain in four often drifts by half of it.
_FALLING = 4
# It fails if it is rejected this many times as often as the target allows, or one chain by this.
_MOST_MISSES, _MOST_CHAIN_MISSES = 1.5, 2.5
# Its step is too short if it could be this many times as long.
_TOO_SHORT = 1.5
# Effective draws in a transition, which a trial overrates about twofold where they are few. Below
# the first a transform has failed, and below the second 4,000 may fall short of an ESS of 400.
_LEAST_EFFICIENCY, _SURE_EFFICIENCY = 0.06, 0.33
# An iteration makes up to this many transitions, to be worth this share of an effective draw.
_MOST_TRANSITIONS, _WANTED_EFFICIENCY = 8, 0.45
# Where the gradient bends, a trial may never have met the tail in which chains are slow. Tails have
# mixed up to ten times worse than it promised, so below this an iteration makes two at the least.
_SURE_IN_TAILS = 0.75
# However good it is, no draw may take the work of more plain gradients than this.
MOST_DRAW_WORK = 3000
# A score counts each divergence in a hundred draws as this much more cost.
_PER_PERCENT = 2
# How often a transform is mended before the next level has its turn.
_MOST_FAILURES = 2
# A level is given up if one of its long windows costs this many times the best score.
_HOPELESS = 2
# One that passes its trial is still given up at this many times.
_BEATEN = 2
# The draws that a new level needs.
_LEVEL_DRAWS = 500


class Move(enum.Enum):
    """What comes after a window."""

    LEARN = "fit the transform again, and run a window in which the step size adapts"
    TRY = "fit the transform again, and give it a trial"
    EXTEND = "go on with the trial"
    RESTEP = "begin the trial again, with the step size that this one points to"
    CUT = "begin the trial again, with a shorter step"
    RECOVER = "drop the transform, under which no chain can move"
    STEP_BACK = "go on to the next level"
    END = "sample with this kernel"


class Allowance(NamedTuple):
    """What a run is given: its chains and columns, ``num_warmup``, and the kernel's settings."""

    chains: int
    size: int
    most: int
    depth: int
    target: float

    def iterations(self, draws: int) -> int:
        return max(math.ceil(draws / self.chains), FEWEST_ITERATIONS)

    def has_room_for_a_level(self, done: int) -> bool:
        return self.most - done >= self.iterations(_LEVEL_DRAWS)


def after_learning(
    seen: Seen, learning: Learning, costs: np.ndarray, best: float, done: int, budget: Allowance
) -> Move:
    """``costs`` are those of the earlier windows, and ``best`` is the best score so far."""
    if seen.is_dead and learning.number:
        return Move.RECOVER
    is_late = learning.stage >= FIRST_LONG + 2
    if is_late and learning.level > Level.CONDITIONAL and seen.cost > _HOPELESS * best:
        return Move.STEP_BACK
    is_flat = is_late and seen.cost > _FLAT * costs[-2:].min(initial=np.inf) and seen.capped < 0.2
    # A chain that is still stranded by now is in a mode of its own.
    awaited = seen.behind & ~seen.stranded if is_late else seen.behind
    is_waiting = not seen.has_arrived or awaited.any()
    is_ready = learning.stage >= _FIRST_TRIED and (_is_good(seen, budget) or is_flat)
    is_overdue = learning.stage >= _LAST_TRIED or (is_late and done > _MOST_SPENT * budget.most)
    if (is_ready and not is_waiting) or is_overdue or (learning.failures and seen.has_arrived):
        return Move.TRY
    return Move.LEARN


def after_trial(
    seen: Seen, learning: Learning, costs: np.ndarray, room: float, length: int, budget: Allowance
) -> Move:
    """``room`` is how many times as long the step could safely be. See also `trial_length`."""
    is_final = learning.level == Level.BEST
    allowed, is_long = 1 - budget.target, seen.draws >= LONG_TRIAL
    # A rate from few draws is rough.
    slack = math.sqrt(allowed / min(seen.draws, LONG_TRIAL))
    is_rejected = 1 - seen.rate > _MOST_MISSES * allowed * share_of_misses(seen.bend) + slack
    is_stuck = 1 - seen.least_rate > _MOST_CHAIN_MISSES * allowed + 2 * slack * budget.chains**0.5
    is_off = seen.misscaling > _OFF and learning.stage < FIRST_LONG
    is_worse = seen.steps > _WORSE * costs[-1:].min(initial=np.inf)
    # Where the gradient bends, a high rate in the bulk is no reason for a longer step.
    is_short = room > _TOO_SHORT and seen.bend < _NORMAL_BEND
    is_plain = seen.has_arrived and seen.bend < _NORMAL_BEND and length == LONG_TRIAL
    is_sure = is_plain and seen.efficiency > _WANTED_EFFICIENCY and _is_good(seen, budget)

    if not is_final and (is_off or is_worse or seen.fall > _FALLING) and not is_long:
        mend = Move.LEARN
    elif is_long and seen.efficiency < _LEAST_EFFICIENCY and not is_final:
        return Move.STEP_BACK if learning.failures else Move.LEARN
    elif seen.divergences or is_stuck:
        mend = Move.CUT
    elif is_rejected or (is_short and not learning.failures and not is_final):
        mend = Move.RESTEP
    elif seen.draws < length and not is_sure:
        return Move.EXTEND
    else:
        return Move.END
    # Scales that are still a little off, this early, are worth another window and no more.
    if learning.failures < _MOST_FAILURES or (learning.stage < FIRST_LONG and mend is Move.LEARN):
        return mend
    return Move.END if is_final else Move.STEP_BACK


def trial_length(divergences: np.ndarray, began: int, budget: Allowance) -> int:
    """The most draws that it takes. ``divergences`` are those of each earlier window."""
    if divergences[FIRST_LONG:][-_RECENT:].sum() < _WARNINGS:
        return LONG_TRIAL
    return max(min(_WARY_TRIAL, (budget.most - began) * budget.chains), LONG_TRIAL)


def is_doubtful(seen: Seen) -> bool:
    """Whether a long trial, passed or not, leaves it open that the run will be trusted."""
    return seen.draws >= LONG_TRIAL and seen.efficiency < _SURE_EFFICIENCY


def repeats(seen: Seen, budget: Allowance, work: float) -> int:
    """The further transitions that make each draw worth as much as a longer tree's would be.

    Together they take about as many gradients at the most as one tree is allowed. ``work`` is that
    of one gradient, in plain ones.
    """
    # More transitions of a kernel that has failed would only diverge more often.
    if seen.divergences:
        return 0
    wanted = math.ceil(_WANTED_EFFICIENCY / seen.efficiency)
    if seen.bend > _NORMAL_BEND and seen.efficiency < _SURE_IN_TAILS:
        wanted = max(wanted, 2)
    affordable = int(min(2**budget.depth - 1, MOST_DRAW_WORK / work) / seen.steps)
    return max(min(wanted, affordable, _MOST_TRANSITIONS), 1) - 1


def score(seen: Seen) -> float:
    """Gradients per effective draw, raised for divergences."""
    diverging = 1 + _PER_PERCENT * 100 * seen.divergences / seen.draws
    # A short trial cannot show how slow a chain is, so it gets no benefit of the doubt.
    efficiency = seen.efficiency * min(seen.draws / LONG_TRIAL, 1)
    return seen.steps / efficiency * diverging


def is_beaten(seen: Seen, learning: Learning, best: float) -> bool:
    """A simpler level that passes may still cost far more than an earlier one that nearly did.

    The conditional map is never given up so. It reaches necks that an earlier trial did not see.
    """
    return learning.level in (Level.LINEAR, Level.DIAGONAL) and score(seen) > _BEATEN * best


def next_stage(learning: Learning, seen: Seen) -> int:
    is_waiting = not seen.has_arrived and learning.stage >= FIRST_LONG - 1
    if is_waiting and (learning.number + 1) % _MOST_REPEATS:
        return learning.stage
    return learning.stage + 1


def learning_window(stage: int, done: int, budget: Allowance) -> WarmupWindow:
    draws, depth = _STAGES[min(stage, len(_STAGES) - 1)]
    length, left = budget.iterations(draws), budget.most - done
    if left < length + FEWEST_ITERATIONS:
        length, depth = left, budget.depth
    # The later the stage, the better the step size is known, and the more gently it adapts.
    start = done - 2 * max(stage - _FIRST_TRIED, 0)
    pause = done + max(length, 1)
    return WarmupWindow(done, pause, start, budget.most, min(depth, budget.depth), False)


def trial_window(began: int, draws: int, budget: Allowance) -> WarmupWindow:
    pause = min(began + budget.iterations(draws), budget.most)
    if budget.most - pause < FEWEST_ITERATIONS:
        pause = budget.most
    return WarmupWindow(began, pause, began, budget.most, budget.depth, True)


def longer_trial(began: int, seen: Seen, budget: Allowance) -> WarmupWindow:
    """It is judged after each stretch, so that one which fails ends soon."""
    return trial_window(began, (seen.draws // LONG_TRIAL + 1) * LONG_TRIAL, budget)


def _is_good(seen: Seen, budget: Allowance) -> bool:
    return seen.cost < _GOOD_COST / usual_step(budget.size) and seen.capped < 0.5
