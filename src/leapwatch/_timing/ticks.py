"""Estimates from the times at which evaluations happen, in a loop that we do not drive."""

import statistics
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from leapwatch._timing import clock
from leapwatch._timing.meter import pool_rates
from leapwatch._timing.running import DECAY, RunningEstimate, pool
from leapwatch._timing.timing import Timing, Unit

_ROUND_SECONDS = 0.1
# An interval this many times the usual one, and over _PAUSE_SECONDS, may be a pause between runs.
_PAUSE_FACTOR = 20
_PAUSE_SECONDS = 0.02
# What an interval takes beyond this many times its round's median may be time outside the loop.
_SPIKE_FACTOR = 1.5
# What Python may take between two iterations. NumPyro's bar takes up to about half of this.
_PYTHON_SECONDS = 2e-3
# What a call within NUTS's tree was measured to add to each step at which it is not due.
_IN_TREE_SECONDS = 10e-6
# With fewer gradients an iteration, the intervals within iterations are too few to stand for all.
_FEWEST_STEPS = 2


class Compilations:
    """A tally of the compiler's activity, by which an interval is known to contain some."""

    def __init__(self) -> None:
        self.programs = 0
        self.events = 0


@dataclass(frozen=True)
class Source:
    """One place in a traced program from which ticks come.

    Attributes:
        in_loop: Whether it is in a compiled loop. Elsewhere every interval holds some Python.
        floor: What a tick costs.
        stepped: Whether Python starts each iteration of the sampler.
        marked: Whether the program also tells where its iterations begin.
    """

    unit: Unit
    in_loop: bool
    floor: float
    stepped: bool = False
    marked: bool = False


class _Rounds:
    """Gathers single intervals into rounds, which start short so that a figure comes early."""

    def __init__(self) -> None:
        self.recent, self.total = RunningEstimate(), RunningEstimate(decay=1.0)
        self.usual = float("inf")
        self._size = 1
        self._count, self._seconds, self._overhead = 0, 0.0, 0.0
        self._doubtful: list[tuple[int, float]] = []

    def add(self, count: int, seconds: float, overhead: float, doubtful: bool) -> bool:
        """Take in one interval, and say whether it completed a round.

        A ``doubtful`` one may span a return to Python. That shows only as a spike among the others,
        so spikes count as the cost of measuring.
        """
        self._count += count
        self._seconds += seconds
        self._overhead += overhead
        if doubtful:
            self._doubtful.append((count, seconds))
        if self._count < self._size and self._seconds < _ROUND_SECONDS:
            return False
        self._size = 2 * self._count
        self.flush()
        return True

    def flush(self) -> None:
        if self._count:
            rates = [seconds / count for count, seconds in self._doubtful]
            limit = _SPIKE_FACTOR * statistics.median_low(rates or [0.0])
            spikes = sum(max(seconds - limit * count, 0.0) for count, seconds in self._doubtful)
            for estimate in (self.recent, self.total):
                estimate.add(self._count, self._seconds, self._overhead + spikes)
            self.usual = self._seconds / self._count
            self._count, self._seconds, self._overhead = 0, 0.0, 0.0
            self._doubtful.clear()


class _Stream:
    """The ticks of one device. Devices run side by side, so their intervals must not mix."""

    def __init__(self) -> None:
        self.rounds = {"gradient": _Rounds(), "value": _Rounds(), "across Python": _Rounds()}
        self.source: Source | None = None
        self.time, self.count, self.events = 0.0, 0, 0
        self.at_mark = self._paused = False
        # The leapfrog step of the last tick that told it.
        self.step = 0
        self._iterations = self._steps = 0
        self._recent_iterations = self._recent_steps = 0.0

    def close_interval(self, source: Source, now: float, events: int, span: int) -> bool:
        """Time the ``span`` steps since the last tick, and say whether that completed a round."""
        last, seconds = self.source, now - self.time
        crossed, self.at_mark = self.at_mark, False
        if span <= 0:
            # A new chain has begun.
            return False
        count = self.count * span
        if source.marked:
            self._iterations += crossed
            self._steps += span
            self._recent_iterations += crossed
            self._recent_steps += span
        if last is None or last.in_loop != source.in_loop or self.events != events:
            return False
        through_python = last.stepped and (crossed or not last.marked)
        rounds = self.rounds["across Python" if through_python and last.marked else last.unit]
        long = seconds > _PAUSE_SECONDS and seconds > _PAUSE_FACTOR * rounds.usual * count
        # One long interval is a pause. Two in a row are the new cost.
        skip, self._paused = long and not self._paused, long
        if skip:
            return False
        overhead = last.floor + through_python * _PYTHON_SECONDS
        overhead += last.stepped * (span - 1) * _IN_TREE_SECONDS
        if last.marked and self.count > 1:
            # Of vectorized chains, all but one may be computing a gradient only to throw it away.
            overhead = seconds = seconds * self.count
        elif not last.in_loop or last.unit != source.unit:
            overhead = seconds
        return rounds.add(count, seconds, overhead, crossed or not last.marked)

    def fade(self) -> None:
        self._recent_iterations *= DECAY
        self._recent_steps *= DECAY

    def timing(self, totals: bool) -> Timing:
        gradient, value, across = (
            (rounds.total if totals else rounds.recent).estimate for rounds in self.rounds.values()
        )
        if not self._iterations:
            return Timing(gradient, value)
        steps = self._steps / self._iterations
        if not totals and self._recent_iterations >= 1:
            steps = self._recent_steps / self._recent_iterations
        if steps < _FEWEST_STEPS or gradient is None:
            gradient = pool([gradient, across])
        iteration = gradient and replace(
            gradient,
            seconds=gradient.seconds * steps,
            stderr=gradient.stderr * steps,
            count=self._iterations,
        )
        return Timing(gradient, value, iteration, steps)


class Ticks:
    """Takes a tick at each evaluation, and calls ``on_round`` about ten times a second."""

    def __init__(self, compiler: Compilations, on_round: Callable[[Timing], None]) -> None:
        self._compiler, self._on_round = compiler, on_round
        self._lock = threading.Lock()
        self._streams: defaultdict[int, _Stream] = defaultdict(_Stream)
        self._earlier = Timing()
        self._compilations = 0
        self._programs_at_trace: int | None = None
        self._restarts = False

    def traced(self, restarts: bool) -> None:
        """Note that a new program is on its way, and whether the figures start anew with it."""
        self._restarts |= restarts
        if self._programs_at_trace is None:
            self._programs_at_trace = self._compiler.programs

    def mark(self, count: int = 1, device: int = 0) -> None:
        """Note that the next tick is the first of an iteration."""
        with self._lock:
            self._stream(device).at_mark = True

    def step(self, source: Source, sent: ArrayLike, device: int = 0) -> None:
        """Tick at a leapfrog step of which the program tells the number.

        At an iteration's first step, ``sent`` is minus the length of the iteration before.
        Vectorized chains each tell their own, and if Python steps them they call at every step.
        """
        now, told = clock.now(), np.asarray(sent)
        with self._lock:
            stream = self._stream(device)
            if told.ndim and source.stepped:
                stream.at_mark, span = bool(np.all(told <= 0)), 1
            else:
                step = int(min(told.flat))
                stream.at_mark, span = step <= 0, abs(step) - stream.step
                stream.step = max(step, 0)
        self._tick(source, told.size, device, now, span)

    def tick(self, source: Source, count: int = 1, device: int = 0) -> None:
        """Note that ``count`` evaluations start now, and time those of the tick before."""
        self._tick(source, count, device, clock.now(), span=1)

    def _tick(self, source: Source, count: int, device: int, now: float, span: int) -> None:
        events, timing = self._compiler.events, None
        with self._lock:
            stream = self._stream(device)
            round_ended = stream.close_interval(source, now, events, span)
            stream.source, stream.time, stream.count, stream.events = source, now, count, events
            if round_ended:
                stream.fade()
                timing = self._timing(totals=False)
        if timing:
            self._on_round(timing)
        # Our own work is left out of the next interval.
        stream.time = clock.now()

    def add_call(self, seconds: float) -> None:
        """Take in a plain call that was timed from start to finish."""
        with self._lock:
            self._streams[0].rounds["value"].add(1, seconds, seconds, doubtful=False)

    def timing(self) -> Timing:
        """Totals since the latest run began."""
        with self._lock:
            return self._totals()

    def _stream(self, device: int) -> _Stream:
        if self._programs_at_trace is not None:
            if self._restarts:
                self._earlier = self._totals()
                self._streams.clear()
            self._compilations += self._compiler.programs > self._programs_at_trace
            self._programs_at_trace, self._restarts = None, False
        return self._streams[device]

    def _totals(self) -> Timing:
        for stream in self._streams.values():
            for rounds in stream.rounds.values():
                rounds.flush()
        found = self._timing(totals=True)
        # A program that ran only once leaves no interval.
        return replace(
            found if found.gradient or found.value else self._earlier,
            compilations=self._compilations,
        )

    def _timing(self, totals: bool) -> Timing:
        return pool_rates([stream.timing(totals) for stream in self._streams.values()])
