"""A running estimate of seconds per unit of work, in constant memory."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from leapwatch._pickles import stored
from leapwatch._report.text import duration, encodable

# A round's weight shrinks by this factor at each later round, so the figure follows drift.
DECAY = 0.9
# Settled means that the error and the last two moves are all within this share of the figure.
_STEADY = 0.05
_MIN_ROUNDS = 3
# Past this share of the measured time, the instrument's own cost makes the figure a bound.
_OVERHEAD_SHARE = 0.1


@stored
@dataclass(frozen=True)
class Estimate:
    """Seconds per gradient, evaluation or iteration.

    It prints as ``51 µs``, as ``~51 µs`` until it has settled, and as ``≤ 51 µs`` if it is a bound.

    Attributes:
        seconds: The figure. During a run recent rounds weigh most; after it, all weigh alike.
        stderr: Its standard error; infinite after a single round.
        count: How many gradients, evaluations or iterations were timed.
        settled: Whether the figure has stopped moving.
        is_upper_bound: Whether measuring cost so much that the truth may be well below.
    """

    seconds: float
    stderr: float
    count: int
    settled: bool
    is_upper_bound: bool = False

    def __str__(self) -> str:
        mark = "≤ " if self.is_upper_bound else "" if self.settled else "~"
        return encodable(mark + duration(self.seconds))


class RunningEstimate:
    """Total seconds ÷ total count over rounds of work, with old rounds fading out."""

    def __init__(self, cold_rounds: int = 1, decay: float = DECAY) -> None:
        """A ``decay`` of 1 gives plain totals."""
        self._cold_rounds = cold_rounds
        self._decay = decay
        self._cold: Estimate | None = None
        self._rounds = self._total = self._steady_rounds = 0
        self._count = self._seconds = self._overhead = 0.0
        # Sums under the squared weights, from which the residuals' variance follows.
        self._cc = self._cs = self._ss = 0.0

    def add(self, count: int, seconds: float, overhead: float = 0.0) -> None:
        """Take in one round. Up to ``overhead`` of its seconds were the cost of measuring."""
        if count <= 0:
            return
        if self._cold_rounds > 0:
            self._cold_rounds -= 1
            self._cold = Estimate(seconds / count, math.inf, count, False, is_upper_bound=True)
            return
        before = self._seconds / self._count if self._rounds else math.inf
        keep = self._decay
        self._count = keep * self._count + count
        self._seconds = keep * self._seconds + seconds
        self._overhead = keep * self._overhead + overhead
        self._cc = keep**2 * self._cc + count * count
        self._cs = keep**2 * self._cs + count * seconds
        self._ss = keep**2 * self._ss + seconds * seconds
        self._rounds += 1
        self._total += count
        after = self._seconds / self._count
        moved = abs(after - before) > _STEADY * after
        self._steady_rounds = 0 if moved else self._steady_rounds + 1

    @property
    def estimate(self) -> Estimate | None:
        """The figure now. While there are only cold rounds, the last of them as a bound."""
        if not self._rounds:
            return self._cold
        ratio = self._seconds / self._count
        # The usual variance of a ratio of sums, corrected for the effective number of rounds.
        residual = max(self._ss - 2 * ratio * self._cs + ratio**2 * self._cc, 0.0)
        spare = self._count**2 - self._cc
        stderr = math.sqrt(residual / spare) if self._rounds > 1 and spare > 0 else math.inf
        steady = self._steady_rounds >= _MIN_ROUNDS - 1 and stderr <= _STEADY * ratio
        bound = self._overhead > _OVERHEAD_SHARE * self._seconds
        return Estimate(ratio, stderr, self._total, steady, bound)


def pool(estimates: Iterable[Estimate | None]) -> Estimate | None:
    """Join independent estimates, such as those of several chains, weighted by their counts."""
    parts = [e for e in estimates if e is not None]
    if not parts:
        return None
    count = sum(e.count for e in parts)
    return Estimate(
        seconds=sum(e.seconds * e.count for e in parts) / count,
        stderr=math.hypot(*(e.stderr * e.count for e in parts)) / count,
        count=count,
        settled=all(e.settled for e in parts),
        is_upper_bound=any(e.is_upper_bound for e in parts),
    )
