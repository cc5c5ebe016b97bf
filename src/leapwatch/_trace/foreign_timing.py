"""Another sampler's record of its time, as the attributes that our own traces have."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from leapwatch._record.attributes import write_timing
from leapwatch._timing.meter import pool_timings
from leapwatch._timing.running import Estimate
from leapwatch._timing.timing import Timing
from leapwatch._types import Options

# A figure is marked as rough unless the clock ticked this often.
_TICKS = 20


class Spent(NamedTuple):
    """One chain's work in one phase. ``gradients`` is 0 where they were not counted."""

    seconds: float
    iterations: int
    gradients: int

    def plus(self, other: "Spent", sign: int = 1) -> "Spent":
        return Spent(
            self.seconds + sign * other.seconds,
            self.iterations + sign * other.iterations,
            self.gradients + sign * other.gradients,
        )

    def minus(self, other: "Spent") -> "Spent":
        return self.plus(other, -1)


def timing_attributes(chains: Sequence[Mapping[str, Spent]], tick: float = 0.0) -> Options:
    """Each chain gives its phases by name, and ``tick`` is the resolution of their clock.

    Nothing records which chains ran at once, so the run's seconds are the sum of theirs.
    """
    each = [chain_timing(phases, tick) for phases in chains]
    return write_timing(pool_timings(each, float("inf"), 0.0), each)


def chain_timing(phases: Mapping[str, Spent], tick: float) -> Timing:
    # The overall rate leaves out a phase whose gradients are not known.
    known = [spent for spent in phases.values() if spent.gradients] or list(phases.values())
    rates: Options = {name: _rates([s], tick) for name, s in phases.items() if s.iterations}
    return replace(
        _rates(known, tick),
        warmup_seconds=phases["warmup"].seconds if "warmup" in phases else 0.0,
        sampling_seconds=phases["sampling"].seconds,
        **rates,
    )


def _rates(parts: Sequence[Spent], tick: float) -> Timing:
    seconds, iterations, gradients = map(sum, zip(*parts, strict=True))

    def per(count: int) -> Estimate | None:
        if not count:
            return None
        settled, is_bound = seconds >= _TICKS * tick, seconds < tick
        return Estimate(max(seconds, tick) / count, tick / count, count, settled, is_bound)

    mean = gradients / iterations if gradients else None
    return Timing(gradient=per(gradients), iteration=per(iterations), gradients_per_iteration=mean)
