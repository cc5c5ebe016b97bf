"""The bar and the timing of a sampler that we only hear from."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from leapwatch._display.guarded import GuardedBar
from leapwatch._record.attributes import TRACE_FORMAT, write_timing
from leapwatch._timing import clock
from leapwatch._timing.meter import Meter, pool_timings
from leapwatch._timing.progress import Progress
from leapwatch._timing.timing import Timing
from leapwatch._trace.foreign_timing import Spent, chain_timing
from leapwatch._types import Options
from leapwatch._watch.block import bar_delay
from leapwatch._watch.pymc.fit import Fit


class Follower:
    """Make it as sampling begins. ``tick`` is the resolution of the sampler's clock."""

    def __init__(self, fit: Fit, total: int, in_order: bool, tick: float = 0.0) -> None:
        self._tick, self._began = tick, clock.now()
        self._before = Timing(compile_seconds=self._began - fit.began)
        self._meters = [Meter("gradient") for _ in range(fit.chains)]
        delay = bar_delay(fit.number)
        self._bar = GuardedBar(fit.chains, total, in_order, delay) if fit.shows_bar else None

    def note_first_draw(self) -> None:
        """Until now the sampler was starting its processes, which may compile again."""
        now = clock.now()
        self._before = replace(self._before, init_seconds=now - self._began)
        self._began = now

    def show(self, progress: Progress, spent: Spent) -> None:
        """``spent`` is the chain's work since it was last shown, and gives the timing."""
        if self._bar:
            meter = self._meters[progress.chain]
            # Work that the clock missed took less than one tick.
            seconds = max(spent.seconds, self._tick)
            meter.add(progress.phase, spent.iterations, spent.gradients, seconds, self._tick)
            self._bar(replace(progress, timing=meter.timing(self._before)))

    def finish(self, chains: Sequence[Mapping[str, Spent]], is_complete: bool) -> Options:
        """From each chain's work by phase, the trace's attributes."""
        running = clock.now() - self._began
        before = {name: getattr(self._before, name) for name in ("init_seconds", "compile_seconds")}
        each = [replace(chain_timing(phases, self._tick), **before) for phases in chains]
        timing = pool_timings(each, running, 0.0)
        # What the sampler does not clock is the passing on and storing of its draws.
        unclocked = running - timing.warmup_seconds - timing.sampling_seconds
        timing = replace(timing, postprocess_seconds=round(unclocked, 6))
        stop = {} if is_complete else {"stop_reason": "interrupted"}
        if self._bar:
            self._bar.finish(timing, stop.get("stop_reason"), each)
        return {"leapwatch_format": TRACE_FORMAT, **write_timing(timing, each), **stop}

    def close(self) -> None:
        if self._bar:
            self._bar.close()
