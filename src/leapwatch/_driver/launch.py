"""Initialises chains and compiles their loop, side by side, and times both."""

import logging
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from typing import Any

from jax.sharding import Sharding

from leapwatch._compat.signals import is_from_signal_handler
from leapwatch._driver.loop import Loop, Sampler
from leapwatch._driver.loop_cache import LoopCache
from leapwatch._driver.placement import Placement, cores, place
from leapwatch._timing import clock
from leapwatch._timing.timing import Timing
from leapwatch._types import ChainState, PyTree
from leapwatch._wrapper.wrapper import tracing

_log = logging.getLogger("leapwatch")


@dataclass
class Job:
    """A run that is ready to start: for each state, its loop and its copy of the data."""

    sampler: Sampler
    states: list[ChainState]
    loops: list[Loop]
    data: list[Any]
    placement: Placement
    timing: Timing
    cache: LoopCache

    def __post_init__(self) -> None:
        self._others: dict[Sharding, Loop] = {}

    def loop_for(self, index: int, state: ChainState) -> Loop:
        """The loop that steps this state. It may have to be compiled, so call it in one thread."""
        loop = self.loops[index]
        if not self.sampler.other or not (other := self.sampler.other(state)):
            return loop
        if loop.sharding not in self._others:
            began = clock.now()
            with tracing():
                future = self.cache.request(Loop(other, state, self.data[index], loop.sharding))
            self._others[loop.sharding] = future.result()
            self.cache.share()
            self.note_compiling(clock.now() - began)
        return self._others[loop.sharding]

    def note_compiling(self, seconds: float) -> None:
        total = self.timing.compile_seconds + seconds
        self.timing = replace(
            self.timing, compilations=self.cache.compilations, compile_seconds=total
        )

    def free_buffers(self) -> None:
        for loop in (*self.loops, *self._others.values()):
            loop.free_buffers()


@dataclass(frozen=True)
class Setup:
    """How to make a `Job`.

    Attributes:
        starts: For each state, a function that makes it. They are called in order, one at a time.
        sampler: Gives the sampler, once there is a first state.
        data: The arrays that go to the loop as arguments.
        inputs: Every array that the user gave, which decides the devices.
        parallel: Whether chains may run at the same time.
        precompile: Gives a sampler and the shapes of its state without initialising, so that the
            loop can compile meanwhile. If it guesses wrong or fails, we only lose that head start.
        is_shareable: Whether the sampler's fingerprint can be trusted by other objects too.
    """

    starts: Sequence[Callable[[], ChainState]]
    sampler: Callable[[ChainState], Sampler]
    data: PyTree = ()
    inputs: PyTree = ()
    parallel: bool = True
    precompile: Callable[[], tuple[Sampler, ChainState]] | None = None
    is_shareable: bool = True


def launch(setup: Setup, cache: LoopCache, on_stage: Callable[[str], None], began: float) -> Job:
    """Make the job. All time since ``began`` that is not compilation counts as initialisation."""
    compiling: list[list[float]] = []

    def request(sampler: Sampler, state: ChainState, placement: Placement) -> list[Future[Loop]]:
        span = [clock.now()] * 2
        compiling.append(span)
        loops = {
            sharding: cache.request(Loop(sampler, state, setup.data, sharding))
            for sharding in dict.fromkeys(placement.shardings)
        }
        for loop in loops.values():
            loop.add_done_callback(lambda _: span.append(clock.now()))
        return [loops[sharding] for sharding in placement.shardings]

    on_stage("initialising")
    cache.begin_run(setup.is_shareable)
    count = len(setup.starts)
    if setup.precompile and not cache and cores() > 1:
        try:
            with warnings.catch_warnings(action="ignore"):
                request(*setup.precompile(), place(count, setup.parallel, setup.inputs))
        # The model can raise anything. If it is truly at fault, it does so again just below.
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            _log.info("The loop could not be compiled ahead of initialisation: %r", error)

    first = setup.starts[0]()
    sampler = setup.sampler(first)
    placement = place(count, setup.parallel, (setup.inputs, first))
    if count == 1:
        on_stage("compiling")
    futures = request(sampler, first, placement)
    cache.keep_only(futures)
    states = [first, *(start() for start in setup.starts[1:])]

    on_stage("compiling")
    wait(futures)
    if any(future.exception() for future in futures):
        cache.keep_only([])
    loops = [future.result() for future in futures]
    cache.share()
    placement = placement.safe_for(loops[0].hazards)
    data = {id(loop): loop.admit_data(setup.data) for loop in set(loops)}
    states = [loop.admit(state) for loop, state in zip(loops, states, strict=True)]
    compile_seconds = _covered([(span[0], max(span)) for span in compiling])
    compile_seconds += sampler.pooling.compile_seconds() if sampler.pooling else 0.0
    timing = Timing(
        compilations=cache.compilations,
        init_seconds=max(clock.now() - began - compile_seconds, 0.0),
        compile_seconds=compile_seconds,
    )
    each = [data[id(loop)] for loop in loops]
    return Job(sampler, states, loops, each, placement, timing, cache)


def _covered(spans: list[tuple[float, float]]) -> float:
    """The time that lies in at least one of these spans, which come in order of their starts."""
    total, reached = 0.0, -float("inf")
    for start, end in spans:
        total += max(end - max(start, reached), 0.0)
        reached = max(reached, end)
    return total
