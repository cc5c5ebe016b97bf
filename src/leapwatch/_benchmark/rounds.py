"""Time pieces of work in rounds, until their estimates settle or the budget ends."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from leapwatch._timing import clock
from leapwatch._timing.running import Estimate, RunningEstimate

# Hundreds of times the cost of the one dispatch that a round takes.
_ROUND_SECONDS = 0.02
_MAX_GROWTH = 100
# The loop's counter is an int32.
_MAX_COUNT = 2**30

Work = Callable[[int], object]


@dataclass(frozen=True)
class Budget:
    """How long to measure: ``rounds`` if given, or else until settled, within ``seconds``."""

    seconds: float
    rounds: int | None = None
    cold_rounds: int = 1
    # Three rounds can agree by luck, or all fall within one burst of other work on the machine.
    least_rounds: int = 10


@dataclass(frozen=True)
class Timed:
    """An estimate, and the standard deviation of the rounds that it is the mean of."""

    estimate: Estimate
    spread: float


class _Series:
    """The rounds of one piece of work."""

    def __init__(self, work: Work, budget: Budget) -> None:
        self._work, self._budget = work, budget
        self._running = RunningEstimate(budget.cold_rounds, decay=1.0)
        self._count = 1
        self._spent = 0.0
        self._rounds: list[float] = []
        # A program's first call moves its data to the device, which can outlast the whole budget.
        work(0)

    def run_round(self) -> None:
        count, start = self._count, clock.now()
        self._work(count)
        seconds = clock.now() - start
        self._spent += seconds
        # Any round can lengthen the next. If one slow call set the length for good, a round's
        # fixed cost would weigh more on this work than on the work that it is compared with.
        growth = _ROUND_SECONDS / max(seconds, _ROUND_SECONDS / _MAX_GROWTH)
        self._count = min(max(round(count * growth), count), _MAX_COUNT)
        if seconds < _ROUND_SECONDS / 4 and count < _MAX_COUNT:
            # Too short to tell the work from its dispatch.
            return
        self._running.add(count, seconds)
        self._rounds.append(seconds / count)

    @property
    def _warm(self) -> list[float]:
        return self._rounds[self._budget.cold_rounds :]

    @property
    def exhausted(self) -> bool:
        if self._budget.rounds is not None:
            return len(self._warm) >= self._budget.rounds
        return self._spent >= self._budget.seconds and bool(self._rounds)

    @property
    def settled(self) -> bool:
        enough = self._budget.rounds is None and len(self._warm) >= self._budget.least_rounds
        return enough and self.result.estimate.settled

    @property
    def result(self) -> Timed:
        estimate = self._running.estimate
        assert estimate is not None
        return Timed(estimate, statistics.stdev(self._warm) if len(self._warm) > 1 else math.inf)


def time_in_turns(
    works: Sequence[Work], budget: Budget, say: Callable[[str], None] = lambda text: None
) -> list[Timed]:
    """Time each ``work(count)``, which must return only once it has done ``count`` evaluations.

    They take turns to the end, so that a change in the machine's speed hits all alike.
    """
    series = [_Series(work, budget) for work in works]
    turn = 0
    while not all(one.exhausted or one.settled for one in series):
        turn += 1
        say(f"round {turn}")
        for one in series:
            if not one.exhausted:
                one.run_round()
    return [one.result for one in series]


def difference(whole: Estimate, part: Estimate) -> Estimate:
    """What is left of ``whole`` without ``part``; zero where noise makes that negative."""
    return Estimate(
        seconds=max(whole.seconds - part.seconds, 0.0),
        stderr=math.hypot(whole.stderr, part.stderr),
        count=min(whole.count, part.count),
        settled=whole.settled and part.settled,
        is_upper_bound=whole.is_upper_bound and not part.is_upper_bound,
    )
