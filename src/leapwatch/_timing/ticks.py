"""Estimates from the times at which evaluations happen, in a loop that we do not drive."""

import math
import statistics
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace

from leapwatch._timing import clock
from leapwatch._timing.running import Estimate, RunningEstimate, pool
from leapwatch._timing.timing import Timing, Unit

_ROUND_SECONDS = 0.1
# An interval this many times the usual one, and over _PAUSE_SECONDS, may be a pause between runs.
_PAUSE_FACTOR = 20
_PAUSE_SECONDS = 0.02
# What an interval takes beyond this many times its round's median may be time outside the loop.
_SPIKE_FACTOR = 1.5


class Compilations:
    """A tally of the compiler's activity, by which an interval is known to contain some."""

    def __init__(self) -> None:
        self.programs = 0
        self.seconds = 0.0
        self.events = 0


@dataclass(frozen=True)
class Source:
    """One place in a traced program from which ticks come.

    Only in a compiled loop is the time between two ticks free of Python's, so any other is a bound.
    """

    unit: Unit
    in_loop: bool
    floor: float


class _Rounds:
    """Gathers single intervals into rounds, which start short so that a figure comes early.

    A compiled loop may be one iteration's leapfrog steps, with Python between the iterations. That
    shows only as spikes among the intervals, so those count as the cost of measuring.
    """

    def __init__(self) -> None:
        self.running = RunningEstimate()
        self.total = RunningEstimate(decay=1.0)
        self.usual = float("inf")
        self._size = 1
        self._count, self._seconds, self._overhead = 0, 0.0, 0.0
        self._intervals: list[float] = []

    def add(self, count: int, seconds: float, overhead: float) -> bool:
        """Take in one interval, and say whether it completed a round."""
        self._count += count
        self._seconds += seconds
        self._overhead += overhead
        self._intervals.append(seconds)
        if self._count < self._size and self._seconds < _ROUND_SECONDS:
            return False
        self._size = 2 * self._count
        self.flush()
        return True

    def restart_total(self) -> None:
        self.flush()
        self.total = RunningEstimate(decay=1.0)

    def estimate(self, total: bool) -> Estimate | None:
        recent, whole = self.running.estimate, self.total.estimate
        if not (total and whole and recent) or math.isinf(whole.stderr):
            return recent
        return replace(whole, count=recent.count, settled=recent.settled or whole.settled)

    def flush(self) -> None:
        if self._count:
            limit = _SPIKE_FACTOR * statistics.median_low(self._intervals)
            spikes = sum(seconds - limit for seconds in self._intervals if seconds > limit)
            for estimate in (self.running, self.total):
                estimate.add(self._count, self._seconds, self._overhead + spikes)
            self.usual = self._seconds / self._count
            self._count, self._seconds, self._overhead = 0, 0.0, 0.0
            self._intervals.clear()


class _Stream:
    """The ticks of one device. Devices run side by side, so their intervals must not mix."""

    def __init__(self) -> None:
        self.rounds: dict[Unit, _Rounds] = {"gradient": _Rounds(), "value": _Rounds()}
        self.source: Source | None = None
        self.time = 0.0
        self.count = 0
        self.events = 0
        self.paused = False


class Ticks:
    """Takes a tick at each evaluation, and calls ``on_round`` about ten times a second."""

    def __init__(self, compiler: Compilations, on_round: Callable[[Timing], None]) -> None:
        self._compiler = compiler
        self._on_round = on_round
        self._lock = threading.Lock()
        self._streams: dict[int, _Stream] = {}
        self._compilations = 0
        self._compile_seconds = 0.0
        self._seen = (compiler.programs, compiler.seconds)
        self._fresh_trace = False

    def traced(self) -> None:
        """Note that a new program is on its way: what compiles from now to its first tick is it."""
        if not self._fresh_trace:
            self._seen = (self._compiler.programs, self._compiler.seconds)
            self._fresh_trace = True

    def tick(self, source: Source, count: int = 1, device: int = 0) -> None:
        """Note that ``count`` evaluations start now, and time those of the tick before."""
        now = clock.now()
        with self._lock:
            stream = self._streams.get(device) or self._streams.setdefault(device, _Stream())
            if self._fresh_trace:
                self._note_compilation()
            round_ended = self._close_interval(stream, source, now)
            stream.source, stream.time, stream.count = source, now, count
            stream.events = self._compiler.events
            timing = self._timing() if round_ended else None
        if timing is not None:
            self._on_round(timing)
            stream.time = clock.now()

    def add_call(self, seconds: float) -> None:
        """Take in a plain call that was timed from start to finish."""
        with self._lock:
            self._streams.setdefault(0, _Stream()).rounds["value"].add(1, seconds, seconds)

    def timing(self) -> Timing:
        """Totals since the latest program began to run."""
        with self._lock:
            for stream in self._streams.values():
                for rounds in stream.rounds.values():
                    rounds.flush()
            return self._timing(totals=True)

    def _note_compilation(self) -> None:
        programs, seconds = self._seen
        self._compilations += self._compiler.programs > programs
        self._compile_seconds += self._compiler.seconds - seconds
        self._fresh_trace = False
        for stream in self._streams.values():
            for rounds in stream.rounds.values():
                rounds.restart_total()

    def _close_interval(self, stream: _Stream, source: Source, now: float) -> bool:
        last = stream.source
        if last is None or last.in_loop != source.in_loop:
            return False
        if stream.events != self._compiler.events:
            return False
        rounds = stream.rounds[last.unit]
        seconds = now - stream.time
        long = seconds > _PAUSE_SECONDS and seconds > _PAUSE_FACTOR * rounds.usual * stream.count
        # One long interval is a pause. Two in a row are the new cost.
        skip, stream.paused = long and not stream.paused, long
        if skip:
            return False
        exact = last.in_loop and last.unit == source.unit
        return rounds.add(stream.count, seconds, last.floor if exact else seconds)

    def _timing(self, totals: bool = False) -> Timing:
        streams = self._streams.values()
        return Timing(
            gradient=pool(s.rounds["gradient"].estimate(totals) for s in streams),
            value=pool(s.rounds["value"].estimate(totals) for s in streams),
            compilations=self._compilations,
            compile_seconds=self._compile_seconds,
        )
